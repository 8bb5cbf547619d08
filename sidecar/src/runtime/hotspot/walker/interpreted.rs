//! The interpreter's frames, whole or not.

use super::{Walker, frame_pointer, is_above};
use crate::core::arch::{Caller, Cursor, SP};
use crate::core::model::{Address, RawFrame, RuntimeFrame, Stop, Tier};
use crate::core::runtime::hotspot::frame::{METHOD_SLOT, SENDER_SP_SLOT};
use crate::core::runtime::hotspot::shapes::{self, Activity};
use crate::core::unwind::{Step, Walk};

/// The frame on top, in the interpreter.
struct Top {
    /// `None` between two methods.
    method: Option<RuntimeFrame>,
    caller: Cursor,
}

impl Walker {
    pub(super) fn in_interpreter(&mut self, walk: &mut Walk<'_>, cursor: Cursor) -> Result<Step, Stop> {
        let (pc, interpreter) = (cursor.pc(), self.code.places.interpreter.clone());
        let activity = *self
            .activities
            .entry(pc)
            .or_insert_with(|| shapes::activity(&self.layout.frame, pc, interpreter, walk.around.memory));
        let follow = |rule: Caller| rule.apply(&cursor, &walk.stack).ok().filter(|caller| is_above(caller, &cursor));
        let between_frames = |rule: Caller| {
            let mut caller = rule.apply(&cursor, &walk.stack).ok()?;
            // On aarch64 a callee's frame begins in the unused part of an interpreted caller's, above that one's own sp.
            if self.code.places.interpreter.contains(&caller.pc()) && is_above(&cursor, &caller) {
                caller.registers.set(SP, Some(cursor.sp().max(caller.sp())));
            }
            is_above(&caller, &cursor).then_some(caller)
        };
        let top = match activity.ok_or(Stop::Unwalkable)? {
            Activity::Leaving(rule) => Top { method: None, caller: between_frames(rule).ok_or(Stop::Unwalkable)? },
            Activity::Entering(rule) => {
                let caller = between_frames(rule).ok_or(Stop::Unwalkable)?;
                Top { method: self.entered_method(walk, &cursor), caller }
            }
            Activity::Dispatching(rule) => match follow(rule) {
                Some(caller) => Top { method: None, caller },
                None => self.running_frame(walk, &cursor)?,
            },
            Activity::Jumping(rule) if !self.runs_method_at_fp(walk, &cursor) => {
                Top { method: None, caller: follow(rule).ok_or(Stop::Unwalkable)? }
            }
            Activity::Running | Activity::Jumping(_) => self.running_frame(walk, &cursor)?,
        };
        walk.frames.extend(top.method.map(RawFrame::Runtime));
        self.try_settled(walk, top.caller).outcome()
    }

    /// By the bytecode pointer. A native method has none, and is still its frame's.
    fn runs_method_at_fp(&mut self, walk: &Walk<'_>, cursor: &Cursor) -> bool {
        let method = frame_pointer(cursor).and_then(|fp| walk.stack.slot(fp, METHOD_SLOT).ok());
        let code = method.and_then(|method| self.code.methods.get(method, walk.around)).map(|method| method.bytecodes);
        let pointer = cursor.registers.get(self.layout.frame.bytecode_register);
        code.zip(pointer).is_some_and(|(code, pointer)| code.contains(&pointer) || code.is_empty() && pointer == 0)
    }

    /// The fp is the frame's, but not all of its slots may have been pushed yet.
    fn running_frame(&mut self, walk: &Walk<'_>, cursor: &Cursor) -> Result<Top, Stop> {
        let fp = frame_pointer(cursor).ok_or(Stop::Unwalkable)?;
        let is_pushed = |slot: i64| fp.wrapping_add_signed(slot * 8) >= cursor.sp();
        let sender_sp = if is_pushed(SENDER_SP_SLOT) {
            walk.stack.slot(fp, SENDER_SP_SLOT).ok()
        } else {
            cursor.registers.get(self.layout.frame.sender_sp_register)
        };
        // A copy that ends early is the more telling cause.
        let caller = self.layout.frame.caller_above(&walk.stack, fp, sender_sp.unwrap_or(0))?;
        sender_sp.ok_or(Stop::Unwalkable)?;
        let method = if is_pushed(self.layout.frame.bytecode_slot) {
            Some(self.interpreted_frame(walk, fp, cursor.registers.get(self.layout.frame.bytecode_register))?)
        } else if is_pushed(METHOD_SLOT) {
            self.method_start(walk, walk.stack.slot(fp, METHOD_SLOT).ok())
        } else {
            self.entered_method(walk, cursor)
        };
        Ok(Top { method, caller })
    }

    fn entered_method(&mut self, walk: &Walk<'_>, cursor: &Cursor) -> Option<RuntimeFrame> {
        self.method_start(walk, cursor.registers.get(self.layout.frame.method_register))
    }

    fn method_start(&mut self, walk: &Walk<'_>, method: Option<Address>) -> Option<RuntimeFrame> {
        let function = self.code.methods.get(method?, walk.around)?.function;
        Some(self.code.methods.frame_at(function, 0, Tier::Interpreted))
    }

    /// `live` may be the bytecode pointer, which is saved in the frame only before calls.
    pub(super) fn interpreted_frame(
        &mut self,
        walk: &Walk<'_>,
        fp: Address,
        live: Option<Address>,
    ) -> Result<RuntimeFrame, Stop> {
        let method = self.code.methods.get(walk.stack.slot(fp, METHOD_SLOT)?, walk.around).ok_or(Stop::Unwalkable)?;
        let code = method.bytecodes;
        let saved = walk.stack.slot(fp, self.layout.frame.bytecode_slot)?;
        // During a collection JDK 8 keeps an index in place of the pointer.
        let pointer =
            live.into_iter().chain([saved, code.start.wrapping_add(saved)]).find(|pointer| code.contains(pointer));
        let bci = match pointer {
            Some(pointer) => pointer - code.start,
            None if code.is_empty() => 0,
            None => return Err(Stop::Unwalkable),
        };
        Ok(self.code.methods.frame_at(method.function, bci as i32, Tier::Interpreted))
    }
}
