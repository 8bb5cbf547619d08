//! The walk from a sample's registers to its thread's first function.

use std::rc::Rc;

use super::x86_64::FP;
use super::{Cursor, FrameAddress, RawFrame, Rule, Stack, Stop, Surroundings, Untabled};
use crate::target::Memory;

const MAX_FRAMES: usize = 1 << 16;

/// What lies at an address.
pub enum Code {
    /// Code of a file, with its unwind rule if the file has one for it.
    File(Option<Rc<Rule>>),
    Generated,
}

/// The executable memory of a process.
pub trait CodeMap {
    fn at(&self, address: u64) -> Option<Code>;
    fn is_generated(&self, address: u64) -> bool;
    /// What a perf map or a jitdump file calls the code.
    fn jit_name(&self, address: u64) -> Option<&str>;
    /// The instructions, from files where possible: those outlive the process.
    fn bytes(&self) -> &dyn Memory;
}

pub enum Step {
    Caller(Cursor),
    Root,
}

/// A runtime that knows its own frames.
pub trait RuntimeUnwinder {
    /// Called before each walk.
    fn begin(&mut self, _around: &Surroundings<'_>) {}

    fn owns(&self, cursor: &Cursor, around: &Surroundings<'_>) -> bool;

    /// Pushes the frames at the cursor, innermost first, and moves to their caller.
    fn step(&mut self, walk: &mut Walk<'_>) -> Result<Step, Stop>;

    /// A frame further up from which the walk can go on, after it failed in code that is not the runtime's.
    fn resume(&mut self) -> Option<Cursor> {
        None
    }
}

pub struct Walk<'a> {
    pub cursor: Cursor,
    pub stack: Stack<'a>,
    pub around: &'a Surroundings<'a>,
    pub untabled: &'a mut Untabled,
    /// Innermost first.
    pub frames: &'a mut Vec<RawFrame>,
}

impl Walk<'_> {
    /// Walks to the root. `chain` is the kernel's walk of the frame pointers, which may reach past the copy.
    pub fn run(mut self, mut runtime: Option<&mut dyn RuntimeUnwinder>, chain: &[u64]) {
        let first_fp = self.cursor.fp();
        runtime.iter_mut().for_each(|runtime| runtime.begin(self.around));
        for _ in 0..MAX_FRAMES {
            let step = match &mut runtime {
                Some(runtime) if runtime.owns(&self.cursor, self.around) => runtime.step(&mut self),
                _ => self.native_step(),
            };
            let stop = match step {
                Ok(Step::Root) => return,
                Ok(Step::Caller(caller)) if self.frames.len() < MAX_FRAMES => {
                    self.cursor = caller;
                    continue;
                }
                Ok(Step::Caller(_)) => break,
                Err(stop) => stop,
            };
            if stop == Stop::CopyEnded && self.follow_chain(first_fp, chain) {
                return;
            }
            self.frames.push(RawFrame::Gap(stop));
            match runtime.as_mut().filter(|_| stop != Stop::CopyEnded).and_then(|runtime| runtime.resume()) {
                Some(cursor) if cursor.sp() > self.cursor.sp() => self.cursor = cursor,
                _ => return,
            }
        }
        self.frames.push(RawFrame::Gap(Stop::TooDeep));
    }

    /// Walks only the frames on top that `stop_at` does not claim, and tells whether it got that far.
    pub fn run_until(&mut self, stop_at: impl Fn(&Cursor) -> bool) -> bool {
        while !stop_at(&self.cursor) {
            match self.native_step() {
                Ok(Step::Caller(caller)) if self.frames.len() < MAX_FRAMES => self.cursor = caller,
                _ => return false,
            }
        }
        true
    }

    fn native_step(&mut self) -> Result<Step, Stop> {
        let address = self.cursor.address();
        let code = self.around.code.at(address.inside());
        if code.is_some() || self.cursor.interrupted {
            self.frames.push(RawFrame::Code(address));
        }
        let step = match code.ok_or(Stop::NoCaller)? {
            Code::File(Some(rule)) => {
                if rule.uses_frame_pointer() && self.cursor.fp().is_none() {
                    let fp = self.untabled.recover_frame_pointer(&self.cursor, &rule, self.around.code.bytes());
                    self.cursor.registers.set(FP, fp);
                }
                rule.step(&self.cursor, &self.stack)?
            }
            _ => Step::Caller(self.untabled.step(&self.cursor, &self.stack, self.around)?.0),
        };
        match step {
            // A signal's handler may have had a stack of its own, and a frameless function takes no room.
            Step::Caller(caller)
                if caller.sp() <= self.cursor.sp() && !caller.interrupted && !self.cursor.interrupted =>
            {
                Err(Stop::NoCaller)
            }
            step => Ok(step),
        }
    }

    /// Goes on along the kernel's chain for as long as each frame is known to keep a frame pointer.
    /// Returns whether that reached the root.
    fn follow_chain(&mut self, first_fp: Option<u64>, chain: &[u64]) -> bool {
        let keeps_fp = |address: FrameAddress| match self.around.code.at(address.inside()) {
            Some(Code::File(Some(rule))) => rule.uses_frame_pointer(),
            code => code.is_some(),
        };
        // The chain starts with the pc. Its next entry was read from the first frame pointer, and so on.
        let links = std::iter::successors(first_fp, |fp| self.stack.word(*fp).ok().filter(|next| next > fp));
        let Some(passed) = links.take(chain.len()).position(|fp| Some(fp) == self.cursor.fp()) else { return false };
        let mut address = self.cursor.address();
        for &next in chain.iter().skip(passed + 1) {
            if !keeps_fp(address) || self.around.code.at(next.wrapping_sub(1)).is_none() {
                break;
            }
            address = FrameAddress::Return(next);
            self.frames.push(RawFrame::Code(address));
        }
        matches!(self.around.code.at(address.inside()), Some(Code::File(Some(rule))) if rule.is_root())
    }
}
