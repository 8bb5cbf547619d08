//! The walk from a sample's registers to its thread's first function.

use super::{Code, Step, Surroundings, Untabled};
use crate::core::arch::{Cursor, Delivery, FP};
use crate::core::model::{Address, FrameAddress, RawFrame, Reach, Stack, Stop};

const MAX_FRAMES: usize = 1 << 16;

/// A runtime's part in a walk. What it does with a frame that it claims is up to it:
///
/// - In its generated code it pushes one frame, or several that are inlined, and finds the caller itself.
/// - In its interpreter's native function it pushes the frames that are being interpreted, and leaves the caller
///   to [`Walk::native_caller`].
/// - In a file for which it has tables of its own, it goes by those.
pub trait RuntimeUnwinder {
    /// Called before each walk.
    fn begin(&mut self, _around: &Surroundings<'_>) {}

    /// Whether the frame at the cursor is for [`Self::step`].
    fn claims(&self, cursor: &Cursor, around: &Surroundings<'_>) -> bool;

    /// Pushes the frames at the walk's cursor, innermost first, and finds their caller.
    fn step(&mut self, walk: &mut Walk<'_>) -> Result<Step, Stop>;

    /// A frame further up from which the walk can go on, after it failed in code that is not the runtime's.
    fn resume(&mut self) -> Option<Cursor> {
        None
    }
}

pub struct Walk<'a> {
    pub cursor: Cursor,
    pub stack: Stack<'a>,
    pub reach: Reach,
    pub around: &'a Surroundings<'a>,
    pub untabled: &'a mut Untabled,
    /// Innermost first.
    pub frames: &'a mut Vec<RawFrame>,
}

impl Walk<'_> {
    /// A frame goes to the first of `runtimes` that claims it. `chain` is the kernel's walk of the frame pointers.
    pub fn run<R: RuntimeUnwinder + ?Sized>(&mut self, runtimes: &mut [Box<R>], chain: &[Address]) {
        for runtime in runtimes.iter_mut() {
            runtime.begin(self.around);
        }
        let first_fp = self.cursor.fp();
        match self.cursor.arch().delivery(&self.cursor, &self.stack, self.around.is_in_kernel) {
            Some(Delivery::Interrupts(interrupted)) => self.move_to(interrupted),
            Some(Delivery::FrameOutOfReach) => {
                return self.frames.extend([RawFrame::Code(self.cursor.address()), RawFrame::Gap(Stop::NoCaller)]);
            }
            None => {}
        }
        match self.reach {
            Reach::Whole | Reach::RuntimeFrames => self.run_to_root(runtimes, first_fp, chain),
            Reach::Top => self.run_to_generated_code(runtimes),
        }
    }

    fn claimant<'r, R: RuntimeUnwinder + ?Sized>(&self, runtimes: &'r mut [Box<R>]) -> Option<&'r mut Box<R>> {
        runtimes.iter_mut().find(|runtime| runtime.claims(&self.cursor, self.around))
    }

    fn move_to(&mut self, caller: Cursor) {
        self.cursor = caller;
        if self.stack.word(caller.sp()).is_err() {
            self.stack = self.around.segment_at(caller.sp()).unwrap_or(self.stack);
        }
    }

    fn run_to_root<R: RuntimeUnwinder + ?Sized>(
        &mut self,
        runtimes: &mut [Box<R>],
        first_fp: Option<Address>,
        chain: &[Address],
    ) {
        for _ in 0..MAX_FRAMES {
            let step = match self.claimant(runtimes) {
                Some(runtime) => runtime.step(self),
                None => self.native_step(),
            };
            let stop = match step {
                Ok(Step::Root) => return,
                Ok(Step::Caller(caller)) if self.frames.len() < MAX_FRAMES => {
                    self.move_to(caller);
                    continue;
                }
                Ok(Step::Caller(_)) => break,
                Err(stop) => stop,
            };
            if stop == Stop::CopyEnded {
                if !self.follow_chain(first_fp, chain) {
                    self.frames.push(RawFrame::Gap(stop));
                }
                return;
            }
            self.frames.push(RawFrame::Gap(stop));
            match runtimes.iter_mut().find_map(|runtime| runtime.resume()) {
                Some(cursor) if cursor.sp() > self.cursor.sp() => self.cursor = cursor,
                _ => return,
            }
        }
        self.frames.push(RawFrame::Gap(Stop::TooDeep));
    }

    fn run_to_generated_code<R: RuntimeUnwinder + ?Sized>(&mut self, runtimes: &mut [Box<R>]) {
        let code = self.around.code;
        if !self.run_until(|cursor| code.is_generated(cursor.pc())) {
            self.frames.push(RawFrame::Gap(Stop::NoCaller));
        } else if let Some(runtime) = self.claimant(runtimes) {
            // It only adds its stub, so there is no caller to go on with or to miss.
            let _ = runtime.step(self);
        }
    }

    /// Walks native frames until `is_end` holds, and tells whether it got that far.
    pub fn run_until(&mut self, is_end: impl Fn(&Cursor) -> bool) -> bool {
        while !is_end(&self.cursor) {
            match self.native_step() {
                Ok(Step::Caller(caller)) if self.frames.len() < MAX_FRAMES => self.cursor = caller,
                _ => return false,
            }
        }
        true
    }

    /// Pushes the frame at the cursor as native code, and finds its caller.
    pub fn native_step(&mut self) -> Result<Step, Stop> {
        let address = self.cursor.address();
        let Some(code) = self.around.code.at(address.inside()) else {
            // A return address outside all code is no frame.
            self.frames.extend(self.cursor.interrupted.then_some(RawFrame::Code(address)));
            return Err(Stop::NoCaller);
        };
        // No call stands before a signal's return, and nothing after its system call, so it is named by its own bytes.
        if let Some(start) = self.signal_return(&code) {
            self.frames.push(RawFrame::Code(FrameAddress::Interrupted(start)));
            return self.cursor.arch().interrupted_by_signal(self.cursor.sp(), &self.stack).map(Step::Caller);
        }
        if !self.cursor.interrupted && self.is_planted(&code) {
            return Err(Stop::NoCaller);
        }
        let is_signal_frame = matches!(&code, Code::File(Some(rule)) if rule.is_signal_frame);
        self.frames.push(RawFrame::Code(if is_signal_frame {
            FrameAddress::Interrupted(self.cursor.pc())
        } else {
            address
        }));
        self.caller_in(code)
    }

    /// Whether the cursor's return address was put there by hand, as `makecontext` puts the first byte of a function
    /// under a coroutine (`__start_context` in glibc's makecontext.c). `before` is then padding or another function,
    /// and the frame pointer is a stale one that leads to some frame of the coroutine's maker.
    fn is_planted(&self, before: &Code) -> bool {
        let (pc, bytes) = (self.cursor.pc(), self.around.code.bytes());
        let may_start_function = match before {
            Code::File(Some(rule)) => rule.function_around(self.cursor.address().inside()).end == pc,
            Code::File(None) => true,
            Code::Generated => false,
        };
        may_start_function && self.cursor.arch().follows_call(bytes, pc) == Some(false)
    }

    /// The start of the return from a signal's handler, if the cursor is in that and it has no table.
    fn signal_return(&self, code: &Code) -> Option<Address> {
        let arch = self.cursor.arch();
        let is_possible = match code {
            Code::File(rule) => rule.is_none(),
            Code::Generated => arch.kernel_ends_signals(),
        };
        if is_possible { arch.signal_return(&self.cursor, self.around.code.bytes()) } else { None }
    }

    /// Assembly can keep its frame's address in a scratch register across a call to a leaf of its own, as OpenSSL's
    /// `aesni_gcm_encrypt` does. Its table then vouches that the leaf leaves the register alone.
    fn pass_on_frame_register(&self, caller: &mut Cursor) {
        if let Some(Code::File(Some(rule))) = self.around.code.at(caller.address().inside())
            && let Some(register) = rule.scratch_frame_register()
        {
            caller.registers.set(register, self.cursor.registers.get(register));
        }
    }

    /// The caller of the function at the cursor, by its file's tables or its instructions. It pushes no frame.
    pub fn native_caller(&mut self) -> Result<Step, Stop> {
        let code = self.around.code.at(self.cursor.address().inside()).ok_or(Stop::NoCaller)?;
        self.caller_in(code)
    }

    fn caller_in(&mut self, code: Code) -> Result<Step, Stop> {
        let step = match code {
            Code::File(Some(rule)) => {
                if rule.returns_by_link
                    && self.cursor.interrupted
                    && let Some(link) = self.cursor.arch().link_register()
                    && self.cursor.registers.get(link).is_none()
                {
                    let found = self.untabled.recover_link(&self.cursor, &rule, &self.stack, self.around);
                    self.cursor.registers.set(link, found);
                }
                if rule.goes_by_frame_pointer() && self.cursor.fp().is_none() {
                    let fp = self.untabled.recover_frame_pointer(&self.cursor, &rule, self.around.code.bytes());
                    self.cursor.registers.set(FP, fp);
                }
                rule.step(&self.cursor, &self.stack)?
            }
            _ => Step::Caller(self.untabled.step(&self.cursor, &self.stack, self.around)?.caller),
        };
        match step {
            // A signal's handler may have had a stack of its own, and a frameless function takes no room.
            Step::Caller(caller)
                if caller.sp() <= self.cursor.sp() && !caller.interrupted && !self.cursor.interrupted =>
            {
                Err(Stop::NoCaller)
            }
            Step::Caller(mut caller) if self.cursor.interrupted && !caller.interrupted => {
                self.pass_on_frame_register(&mut caller);
                Ok(Step::Caller(caller))
            }
            step => Ok(step),
        }
    }

    /// Goes on along the kernel's chain for as long as each frame is known to keep a frame pointer.
    /// Returns whether that reached the root.
    fn follow_chain(&mut self, first_fp: Option<Address>, chain: &[Address]) -> bool {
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
