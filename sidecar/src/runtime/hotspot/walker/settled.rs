//! Frames that have called Java, and so have their usual shapes.

use std::rc::Rc;

use super::continuation::Entry;
use super::{MAX_FRAME, PROOF, Walker, frame_pointer, push};
use crate::core::arch::{Caller, Cursor};
use crate::core::model::{Address, FrameAddress, RawFrame, Reach, Stop};
use crate::core::runtime::hotspot::code::Site;
use crate::core::runtime::hotspot::frame;
use crate::core::unwind::{Code, Step, Walk};

const MAX_FRAMES: usize = 1 << 16;

impl Walker {
    pub(super) fn is_settled(&mut self, caller: &Cursor, walk: &Walk<'_>) -> bool {
        let pc = caller.pc();
        self.code.call(pc, walk.around).is_some()
            || self.code.site(caller.address(), walk.around).is_some_and(|site| {
                site.is_call_site || site.blob.compiled.as_ref().is_some_and(|code| code.deopt_handlers.contains(&pc))
            })
    }

    /// Passes all the frames at known call sites that follow each other, with no more than three words of state.
    fn known_calls(&mut self, walk: &mut Walk<'_>, cursor: &mut Cursor) -> Result<(), Stop> {
        let (mut pc, mut sp) = (cursor.pc(), cursor.sp());
        while walk.frames.len() < MAX_FRAMES
            && let Some((frame_size, frames)) = self.code.call(pc, walk.around)
        {
            push(walk, frames);
            sp = sp.checked_add_signed(frame_size.into()).filter(|top| *top > sp).ok_or(Stop::Unwalkable)?;
            pc = self.layout.frame.return_address(&walk.stack, sp)?;
            self.settled += 1;
        }
        if sp != cursor.sp() {
            *cursor = self.layout.frame.caller_at(&walk.stack, sp)?;
        }
        Ok(())
    }

    pub(super) fn settled(&mut self, walk: &mut Walk<'_>, mut cursor: Cursor) -> Result<Step, Stop> {
        let stack = walk.stack;
        while walk.frames.len() < MAX_FRAMES {
            self.known_calls(walk, &mut cursor)?;
            let caller = if cursor.pc() == self.code.places.call_stub_return {
                return self.entry_frame(walk, frame_pointer(&cursor).ok_or(Stop::Unwalkable)?);
            } else if self.code.places.interpreter.contains(&cursor.pc()) {
                let fp = frame_pointer(&cursor).ok_or(Stop::Unwalkable)?;
                let method = self.interpreted_frame(walk, fp, None)?;
                walk.frames.push(RawFrame::Runtime(method));
                self.layout.frame.caller_above(&stack, fp, stack.slot(fp, frame::SENDER_SP_SLOT)?)?
            } else {
                let site = self.return_site(walk, &cursor)?;
                match &site.blob.compiled {
                    Some(_) if site.is_call_site => {
                        push(walk, &site.frames);
                        Caller::by_frame_size(site.blob.frame_size).apply(&cursor, &stack)?
                    }
                    _ if self.is_continuation_entry(&site) => {
                        let entry = if site.blob.compiled.is_some() { Entry::Returned } else { Entry::Barrier };
                        self.leave_continuation(walk, entry, cursor.sp())?
                    }
                    None if site.blob.name.to_ascii_lowercase().contains("upcall") => {
                        return self.unsettled(walk, cursor);
                    }
                    _ => return Err(Stop::Unwalkable),
                }
            };
            if caller.sp() <= cursor.sp() {
                return Err(Stop::Unwalkable);
            }
            self.settled += 1;
            cursor = caller;
        }
        Err(Stop::TooDeep)
    }

    /// Where a frame made its call, though it may await deoptimisation.
    pub(super) fn return_site(&mut self, walk: &Walk<'_>, cursor: &Cursor) -> Result<Rc<Site>, Stop> {
        let site = self.code.site(cursor.address(), walk.around).ok_or(Stop::Unwalkable)?;
        let Some(compiled) = site.blob.compiled.as_ref().filter(|code| code.deopt_handlers.contains(&cursor.pc()))
        else {
            return Ok(site);
        };
        let original = walk.stack.word(cursor.sp().wrapping_add_signed(compiled.original_pc.into()))?;
        self.code.site(FrameAddress::Return(original), walk.around).ok_or(Stop::Unwalkable)
    }

    /// Native code has called Java here. Its `JavaCallWrapper` holds the last Java frame before it, if there is one.
    fn entry_frame(&mut self, walk: &mut Walk<'_>, fp: Address) -> Result<Step, Stop> {
        let stack = walk.stack;
        let caller = self.layout.frame.native_caller(&stack, fp)?;
        let wrapper = stack.slot(fp, self.layout.frame.call_wrapper_slot)?;
        if wrapper.wrapping_sub(fp) >= MAX_FRAME || !matches!(walk.around.code.at(caller.pc()), Some(Code::File(_))) {
            return Err(Stop::Unwalkable);
        }
        self.settled += PROOF;
        let anchor = wrapper.wrapping_add(self.layout.wrapper_anchor);
        let [sp, pc, fp] = self.layout.anchor.map(|field| stack.word(anchor.wrapping_add(field)));
        self.anchor = match (sp?, pc?) {
            (0, _) => None,
            (sp, _) if sp <= wrapper => return Err(Stop::Unwalkable),
            (sp, 0) => Some(walk.cursor.at_return(self.layout.frame.return_address(&stack, sp)?, sp, fp.ok())),
            (sp, pc) => Some(walk.cursor.at_return(pc, sp, fp.ok())),
        };
        if walk.reach == Reach::RuntimeFrames {
            return Ok(self.anchor.take().map_or(Step::Root, Step::Caller));
        }
        walk.frames.push(RawFrame::Runtime(self.code.methods.call_stub()));
        Ok(Step::Caller(caller))
    }
}
