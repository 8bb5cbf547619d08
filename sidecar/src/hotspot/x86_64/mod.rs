//! HotSpot's frames on x86-64. The walk is a function of the registers, the stack and the VM's memory.
//!
//! ```text
//! compiled                            interpreted
//! | return address | sp + size - 8    | return address   | fp + 8
//! | caller's fp    | sp + size - 16   | caller's fp      | fp
//! | ...            | sp               | caller's own sp  | fp - 8
//!                                     | ...              |
//!                                     | Method*          | fp - 24
//! ```
//!
//! A frame that has called Java is *settled*: it has one of these shapes, and its return address must be a call site
//! that the VM knows. The frames on top may have any shape. For those [`shapes`] offers callers, and one is
//! believed only if settled frames follow from it.

mod continuation;
mod shapes;

use std::rc::Rc;

use rustc_hash::FxHashMap;

use self::shapes::Activity;
use super::code::{CodeCache, Site};
use super::layout::{self, Layout};
use super::places::Places;
use super::structs::Structs;
use super::threads::Threads;
use crate::target::Memory;
use crate::unwind::x86_64::{Caller, FP, R13, RBX};
use crate::unwind::{Code, Cursor, FrameAddress, RawFrame, RuntimeFrame, Step, Stop, Tier, Walk};

const SENDER_SP_SLOT: i64 = -1;
const METHOD_SLOT: i64 = -3;
const CALL_WRAPPER_SLOT: i64 = -6;
/// This many settled frames in a row are no accident.
const PROOF: usize = 3;
/// Unsettled frames in one attempt, with all their alternatives.
const MAX_TRIES: usize = 24;
const MAX_FRAMES: usize = 1 << 16;
/// No frame is larger.
const MAX_FRAME: u64 = 1 << 20;

pub struct Walker {
    pub code: CodeCache,
    pub threads: Threads,
    /// The Java frame that called the native code which the walk is now in.
    pub anchor: Option<Cursor>,
    /// Whether the sample was taken after the instruction that it is due to.
    pub has_skid: bool,
    pub has_met_virtual_thread: bool,
    layout: Layout,
    activities: FxHashMap<u64, Option<Activity>>,
    java_only: bool,
    tries: usize,
    settled: usize,
}

fn is_above(caller: &Cursor, cursor: &Cursor) -> bool {
    // The interpreter pops a return address before it has made room for the locals.
    caller.sp().wrapping_add(16).wrapping_sub(cursor.sp()) < MAX_FRAME
}

impl Walker {
    pub fn new(
        structs: &Structs,
        layout: &Layout,
        memory: &dyn Memory,
        stubs: Option<u64>,
        lines: bool,
    ) -> Option<Self> {
        let places = Places::read(structs, memory)?;
        let layout = layout.for_version(layout::version(structs, memory)?);
        Some(Self {
            code: CodeCache::new(places, &layout, stubs, lines),
            threads: Threads::new(structs, &layout),
            anchor: None,
            has_skid: false,
            has_met_virtual_thread: false,
            layout,
            activities: FxHashMap::default(),
            java_only: false,
            tries: 0,
            settled: 0,
        })
    }

    pub fn begin(&mut self) {
        self.anchor = None;
    }

    /// Walks to the next native frame.
    pub fn step(&mut self, walk: &mut Walk<'_>, java_only: bool) -> Result<Step, Stop> {
        (self.java_only, self.tries, self.settled, self.anchor) = (java_only, 0, 0, None);
        let mut cursor = walk.cursor;
        if cursor.fp().is_none() {
            // The kernel does not tell a blocked thread's rbp, but the VM noted it when the thread left Java.
            cursor.registers.set(FP, self.threads.anchored_fp(walk.around.thread, cursor.sp(), walk.around.memory));
        }
        self.unsettled(walk, cursor)
    }

    fn unsettled(&mut self, walk: &mut Walk<'_>, cursor: Cursor) -> Result<Step, Stop> {
        let pc = cursor.pc();
        self.tries += 1;
        if self.tries > MAX_TRIES {
            return Err(Stop::Unwalkable);
        }
        if !self.code.contains(pc) {
            // The VM calls some of its stubs itself.
            let is_native = matches!(walk.around.code.at(pc.wrapping_sub(1)), Some(Code::File(_)));
            return if is_native { Ok(Step::Caller(cursor)) } else { Err(Stop::Unwalkable) };
        }
        if pc == self.code.places.call_stub_return && !cursor.interrupted {
            return self.settled(walk, cursor);
        }
        if self.code.places.interpreter.contains(&pc) {
            return self.in_interpreter(walk, cursor);
        }
        let mut stop = Stop::Unwalkable;
        if !cursor.interrupted && self.is_settled(&cursor, walk) {
            match self.attempt(walk, |this, walk| this.settled(walk, cursor)) {
                Ok(outcome) => return outcome,
                Err(cause) => stop = cause,
            }
        }
        let site = self.code.site(cursor.address(), walk.around).ok_or(stop)?;
        let compiled = site.blob.compiled.as_ref();
        if compiled.is_none() && self.is_continuation_entry(&site) {
            walk.frames.extend(site.frames.iter().copied().map(RawFrame::Runtime));
            return self.attempt(walk, |this, walk| {
                let carrier = this.leave_continuation(walk, &site, cursor.sp())?;
                this.settled(walk, carrier)
            })?;
        }
        let callers = site.callers.get_or_init(|| shapes::callers(&site.blob, &cursor, walk.around.memory));
        let is_whole = !cursor.interrupted
            || callers.first().is_none_or(|rule| *rule == Caller::by_frame_size(site.blob.frame_size));
        let address = cursor.address().due_to(self.has_skid);
        let before = match compiled {
            Some(_) if address != cursor.address() => site.blob.frames(address, &mut self.code.methods, walk.around),
            _ => None,
        };
        let frames = match compiled {
            // A trampoline, which the method itself has just called.
            Some(compiled) if pc >= compiled.stubs => &[][..],
            // No inlined code runs in a prologue or an epilogue.
            Some(_) if !is_whole => &site.frames[site.frames.len() - 1..],
            _ => before.as_deref().unwrap_or(&site.frames),
        };
        walk.frames.extend(frames.iter().copied().map(RawFrame::Runtime));
        for rule in callers {
            let outcome = rule.apply(&cursor, &walk.stack).and_then(|caller| match compiled {
                _ if !is_above(&caller, &cursor) => Err(Stop::Unwalkable),
                Some(_) => self.attempt(walk, |this, walk| this.settled(walk, caller)),
                None => self.attempt(walk, |this, walk| this.unsettled(walk, caller)),
            });
            match outcome {
                Ok(outcome) => return outcome,
                Err(Stop::CopyEnded) => stop = Stop::CopyEnded,
                Err(_) => {}
            }
        }
        Err(stop)
    }

    fn is_settled(&mut self, caller: &Cursor, walk: &Walk<'_>) -> bool {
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
            walk.frames.extend(frames.iter().copied().map(RawFrame::Runtime));
            sp = sp.checked_add_signed(frame_size.into()).filter(|top| *top > sp).ok_or(Stop::Unwalkable)?;
            pc = walk.stack.slot(sp, -1)?;
            self.settled += 1;
        }
        if sp != cursor.sp() {
            *cursor = Cursor::caller(pc, sp, walk.stack.slot(sp, -2).ok());
        }
        Ok(())
    }

    /// Runs a part of the walk. The outer error means that it was not believed, and has been undone.
    fn attempt(
        &mut self,
        walk: &mut Walk<'_>,
        part: impl FnOnce(&mut Self, &mut Walk<'_>) -> Result<Step, Stop>,
    ) -> Result<Result<Step, Stop>, Stop> {
        let length = walk.frames.len();
        self.settled = 0;
        match part(self, walk) {
            Err(stop) if self.settled < PROOF => {
                walk.frames.truncate(length);
                Err(stop)
            }
            outcome => Ok(outcome),
        }
    }

    fn in_interpreter(&mut self, walk: &mut Walk<'_>, cursor: Cursor) -> Result<Step, Stop> {
        let (pc, interpreter) = (cursor.pc(), self.code.places.interpreter.clone());
        let activity =
            *self.activities.entry(pc).or_insert_with(|| shapes::activity(pc, interpreter, walk.around.memory));
        let stack = walk.stack;
        let follow = |rule: Caller| rule.apply(&cursor, &stack).ok().filter(|caller| is_above(caller, &cursor));
        let (frame, caller) = match activity.ok_or(Stop::Unwalkable)? {
            Activity::Leaving(rule) => {
                let caller = follow(rule).ok_or(Stop::Unwalkable)?;
                return self.attempt(walk, |this, walk| this.settled(walk, caller))?;
            }
            Activity::Entering(rule) => (self.entered_method(walk, &cursor), follow(rule).ok_or(Stop::Unwalkable)?),
            Activity::Dispatching(rule) if follow(rule).is_some() => (None, follow(rule).ok_or(Stop::Unwalkable)?),
            Activity::Running | Activity::Dispatching(_) => {
                let fp = cursor.fp().filter(|fp| fp.wrapping_sub(cursor.sp()) < MAX_FRAME).ok_or(Stop::Unwalkable)?;
                let is_pushed = |slot: i64| fp.wrapping_add_signed(slot * 8) >= cursor.sp();
                let sp = if is_pushed(SENDER_SP_SLOT) {
                    stack.slot(fp, SENDER_SP_SLOT).ok()
                } else {
                    cursor.registers.get(R13)
                };
                let caller = Cursor::caller(stack.slot(fp, 1)?, sp.ok_or(Stop::Unwalkable)?, stack.word(fp).ok());
                let frame = match is_pushed(self.layout.bytecode_slot) {
                    true => Some(self.interpreted_frame(walk, fp, cursor.registers.get(R13))?),
                    false if is_pushed(METHOD_SLOT) => self.method_start(walk, stack.slot(fp, METHOD_SLOT).ok()),
                    false => self.entered_method(walk, &cursor),
                };
                (frame, caller)
            }
        };
        walk.frames.extend(frame.map(RawFrame::Runtime));
        self.attempt(walk, |this, walk| this.settled(walk, caller))?
    }

    fn entered_method(&mut self, walk: &Walk<'_>, cursor: &Cursor) -> Option<RuntimeFrame> {
        self.method_start(walk, cursor.registers.get(RBX))
    }

    fn method_start(&mut self, walk: &Walk<'_>, method: Option<u64>) -> Option<RuntimeFrame> {
        let function = self.code.methods.get(method?, walk.around)?.function;
        Some(RuntimeFrame { function, position: 0, tier: Tier::Interpreted })
    }

    /// `live` may be the bytecode pointer, which is saved in the frame only before calls.
    fn interpreted_frame(&mut self, walk: &Walk<'_>, fp: u64, live: Option<u64>) -> Result<RuntimeFrame, Stop> {
        let method = self.code.methods.get(walk.stack.slot(fp, METHOD_SLOT)?, walk.around).ok_or(Stop::Unwalkable)?;
        let (code, saved) = (method.bytecodes, walk.stack.slot(fp, self.layout.bytecode_slot)?);
        // During a collection JDK 8 keeps an index in place of the pointer.
        let pointer =
            live.into_iter().chain([saved, code.start.wrapping_add(saved)]).find(|pointer| code.contains(pointer));
        let bci = pointer.or(code.is_empty().then_some(code.start)).ok_or(Stop::Unwalkable)? - code.start;
        Ok(RuntimeFrame {
            function: method.function,
            position: self.code.methods.position(bci as i32),
            tier: Tier::Interpreted,
        })
    }

    fn settled(&mut self, walk: &mut Walk<'_>, mut cursor: Cursor) -> Result<Step, Stop> {
        let stack = walk.stack;
        while walk.frames.len() < MAX_FRAMES {
            self.known_calls(walk, &mut cursor)?;
            let (pc, sp) = (cursor.pc(), cursor.sp());
            let fp = cursor.fp().filter(|fp| fp.wrapping_sub(sp) < MAX_FRAME).ok_or(Stop::Unwalkable);
            let caller = if pc == self.code.places.call_stub_return {
                return self.entry_frame(walk, fp?);
            } else if self.code.places.interpreter.contains(&pc) {
                let fp = fp?;
                let frame = self.interpreted_frame(walk, fp, None)?;
                walk.frames.push(RawFrame::Runtime(frame));
                Cursor::caller(stack.slot(fp, 1)?, stack.slot(fp, SENDER_SP_SLOT)?, stack.word(fp).ok())
            } else {
                let site = self.return_site(walk, &cursor)?;
                match &site.blob.compiled {
                    Some(_) if site.is_call_site => {
                        walk.frames.extend(site.frames.iter().copied().map(RawFrame::Runtime));
                        Caller::by_frame_size(site.blob.frame_size).apply(&cursor, &stack)?
                    }
                    _ if self.is_continuation_entry(&site) => self.leave_continuation(walk, &site, sp)?,
                    None if site.blob.name.to_ascii_lowercase().contains("upcall") => {
                        return self.unsettled(walk, cursor);
                    }
                    _ => return Err(Stop::Unwalkable),
                }
            };
            if caller.sp() <= sp {
                return Err(Stop::Unwalkable);
            }
            self.settled += 1;
            cursor = caller;
        }
        Err(Stop::TooDeep)
    }

    /// Where a frame made its call, though it may await deoptimisation.
    fn return_site(&mut self, walk: &Walk<'_>, cursor: &Cursor) -> Result<Rc<Site>, Stop> {
        let site = self.code.site(cursor.address(), walk.around).ok_or(Stop::Unwalkable)?;
        let Some(compiled) = site.blob.compiled.as_ref().filter(|code| code.deopt_handlers.contains(&cursor.pc()))
        else {
            return Ok(site);
        };
        let original = walk.stack.word(cursor.sp().wrapping_add_signed(compiled.original_pc.into()))?;
        self.code.site(FrameAddress::Return(original), walk.around).ok_or(Stop::Unwalkable)
    }

    /// Native code has called Java here. Its `JavaCallWrapper` holds the last Java frame before it, if there is one.
    fn entry_frame(&mut self, walk: &mut Walk<'_>, fp: u64) -> Result<Step, Stop> {
        let stack = walk.stack;
        let caller = Cursor::caller(stack.slot(fp, 1)?, fp.wrapping_add(16), stack.word(fp).ok());
        let wrapper = stack.slot(fp, CALL_WRAPPER_SLOT)?;
        if wrapper.wrapping_sub(fp) >= MAX_FRAME || !matches!(walk.around.code.at(caller.pc()), Some(Code::File(_))) {
            return Err(Stop::Unwalkable);
        }
        self.settled += PROOF;
        let anchor = wrapper.wrapping_add(self.layout.wrapper_anchor);
        let [sp, pc, fp] = self.layout.anchor.map(|field| stack.word(anchor.wrapping_add(field)));
        self.anchor = match (sp?, pc?) {
            (0, _) => None,
            (sp, _) if sp <= wrapper => return Err(Stop::Unwalkable),
            (sp, 0) => Some(Cursor::caller(stack.slot(sp, -1)?, sp, fp.ok())),
            (sp, pc) => Some(Cursor::caller(pc, sp, fp.ok())),
        };
        if self.java_only {
            return Ok(self.anchor.take().map_or(Step::Root, Step::Caller));
        }
        walk.frames.push(RawFrame::Runtime(self.code.methods.call_stub()));
        Ok(Step::Caller(caller))
    }
}
