//! The walk through HotSpot's frames. It is a function of the registers, the stack and the VM's memory.
//!
//! A frame that has called Java is *settled*: it has its usual shape, and its return address must be a call site that
//! the VM knows. The frames on top may have any shape. For those [`shapes`] offers callers, and one is believed only
//! if settled frames follow from it.

mod continuation;
mod frozen;
mod interpreted;
mod settled;

use rustc_hash::FxHashMap;

use self::continuation::Entry;
use super::code::{CodeCache, Site};
use super::expiry::Unloading;
use super::layout::{self, Layout};
use super::methods::Naming;
use super::places::Places;
use super::shapes::{self, Activity};
use super::structs::Structs;
use super::symbols::Symbols;
use super::threads::Threads;
use super::virtual_threads::VirtualLayout;
use crate::core::arch::{Caller, Cursor, FP};
use crate::core::model::{Address, Memory, RawFrame, RuntimeFrame, Stop};
use crate::core::unwind::{Code, Step, Walk};

/// This many settled frames in a row are no accident.
const PROOF: usize = 3;
/// Unsettled frames in one attempt, with all their alternatives.
const MAX_TRIES: usize = 24;
/// No frame is larger.
const MAX_FRAME: u64 = 1 << 20;

/// How a part of the walk has ended that began with a guess.
enum Attempt {
    /// Its frames stand, whether or not it got to its end.
    Believed(Result<Step, Stop>),
    /// It failed too soon to be believed, and has been undone.
    Undone(Stop),
}

impl Attempt {
    /// For a guess that has no alternative.
    fn outcome(self) -> Result<Step, Stop> {
        match self {
            Self::Believed(outcome) => outcome,
            Self::Undone(stop) => Err(stop),
        }
    }
}

pub struct Walker {
    pub code: CodeCache,
    pub threads: Threads,
    /// The Java frame that called the native code which the walk is now in.
    pub anchor: Option<Cursor>,
    pub has_met_virtual_thread: bool,
    pub virtual_layout: Option<VirtualLayout>,
    layout: Layout,
    activities: FxHashMap<Address, Option<Activity>>,
    /// The number of frames that the walk had when this step began.
    step_start: usize,
    tries: usize,
    settled: usize,
}

fn is_above(caller: &Cursor, cursor: &Cursor) -> bool {
    // The interpreter pops a return address before it has made room for the locals.
    caller.sp().wrapping_add(16).wrapping_sub(cursor.sp()) < MAX_FRAME
}

/// `None` if what is in the register cannot be this frame's.
fn frame_pointer(cursor: &Cursor) -> Option<Address> {
    cursor.fp().filter(|fp| fp.wrapping_sub(cursor.sp()) < MAX_FRAME)
}

fn push(walk: &mut Walk<'_>, frames: &[RuntimeFrame]) {
    walk.frames.extend(frames.iter().copied().map(RawFrame::Runtime));
}

impl Walker {
    /// `None` while the VM is starting.
    pub fn new(
        structs: &Structs,
        layout: &Layout,
        memory: &dyn Memory,
        symbols: Symbols,
        naming: Naming,
    ) -> Option<Self> {
        let places = Places::read(structs, memory)?;
        let version = layout::version(structs, memory)?;
        let layout = layout.for_version(version);
        Some(Self {
            code: CodeCache::new(places, &layout, symbols, Unloading::find(structs, symbols, version, memory), naming),
            threads: Threads::new(structs, &layout),
            anchor: None,
            has_met_virtual_thread: false,
            virtual_layout: None,
            layout,
            activities: FxHashMap::default(),
            step_start: 0,
            tries: 0,
            settled: 0,
        })
    }

    /// Walks to the next native frame.
    pub fn step(&mut self, walk: &mut Walk<'_>) -> Result<Step, Stop> {
        self.step_start = walk.frames.len();
        self.tries = 0;
        self.settled = 0;
        self.anchor = None;
        let mut cursor = walk.cursor;
        if cursor.fp().is_none() {
            // The kernel does not tell a blocked thread's fp, but the VM noted it when the thread left Java.
            cursor.registers.set(FP, self.threads.anchored_fp(walk.around.thread, cursor.sp(), walk.around.memory));
        }
        self.unsettled(walk, cursor)
    }

    fn is_frame_of(&self, frame: Option<&RawFrame>, method: &str) -> bool {
        matches!(frame, Some(RawFrame::Runtime(frame)) if self.code.methods.is_named(Some(frame), method))
    }

    fn attempt(
        &mut self,
        walk: &mut Walk<'_>,
        part: impl FnOnce(&mut Self, &mut Walk<'_>) -> Result<Step, Stop>,
    ) -> Attempt {
        let length = walk.frames.len();
        self.settled = 0;
        match part(self, walk) {
            Err(stop) if self.settled < PROOF => {
                walk.frames.truncate(length);
                Attempt::Undone(stop)
            }
            outcome => Attempt::Believed(outcome),
        }
    }

    fn try_settled(&mut self, walk: &mut Walk<'_>, cursor: Cursor) -> Attempt {
        self.attempt(walk, |this, walk| this.settled(walk, cursor))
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
            match self.try_settled(walk, cursor) {
                Attempt::Believed(outcome) => return outcome,
                Attempt::Undone(cause) => stop = cause,
            }
        }
        let site = self.code.site(cursor.address(), walk.around).ok_or(stop)?;
        let is_stub = site.blob.compiled.is_none();
        if is_stub && self.is_continuation_entry(&site) {
            push(walk, &site.frames);
            let on_carrier = |this: &mut Self, walk: &mut Walk<'_>| {
                let carrier = this.leave_continuation(walk, Entry::Thawing, cursor.sp())?;
                this.settled(walk, carrier)
            };
            return self.attempt(walk, on_carrier).outcome();
        }
        let callers =
            site.callers.get_or_init(|| shapes::callers(&self.layout.frame, &site.blob, &cursor, walk.around.memory));
        self.push_unsettled(walk, &cursor, &site, callers);
        for rule in callers {
            let attempt = match rule.apply(&cursor, &walk.stack) {
                Err(cause) => Attempt::Undone(cause),
                Ok(caller) if !is_above(&caller, &cursor) => continue,
                Ok(mut caller) if is_stub => {
                    // The interpreter calls `Math.sin` or a CRC with no frame, and counts on the stub to keep this register.
                    let kept = self.layout.frame.sender_sp_register;
                    if self.code.places.interpreter.contains(&caller.pc()) {
                        caller.registers.set(kept, cursor.registers.get(kept));
                    }
                    self.attempt(walk, |this, walk| this.unsettled(walk, caller))
                }
                Ok(caller) => self.try_settled(walk, caller),
            };
            match attempt {
                Attempt::Believed(outcome) => return outcome,
                Attempt::Undone(Stop::CopyEnded) => stop = Stop::CopyEnded,
                Attempt::Undone(_) => {}
            }
        }
        Err(stop)
    }

    /// Pushes the stub, or the methods, of a frame that may be half built.
    fn push_unsettled(&mut self, walk: &mut Walk<'_>, cursor: &Cursor, site: &Site, callers: &[Caller]) {
        let Some(compiled) = &site.blob.compiled else { return push(walk, &site.frames) };
        if cursor.pc() >= compiled.stubs {
            // A trampoline, which the method itself has just called.
            return;
        }
        let whole = Caller::by_frame_size(site.blob.frame_size);
        if cursor.interrupted && callers.first().is_some_and(|rule| *rule != whole) {
            // No inlined code runs in a prologue or an epilogue.
            return push(walk, &site.frames[site.frames.len() - 1..]);
        }
        let address = cursor.address().due_to(walk.around.has_skid);
        if address != cursor.address()
            && let Some(frames) = self.code.frames(&site.blob, address, walk.around)
        {
            return push(walk, &frames);
        }
        push(walk, &site.frames);
    }
}
