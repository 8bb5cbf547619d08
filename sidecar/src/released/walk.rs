//! The walk for one runtime, whose frames need not say whose they are.

use crate::core::arch::Cursor;
use crate::core::model::{self, FrameAddress, Memory, Reach, RuntimeId, Stack, Stop, Tier, Timestamp};
use crate::core::unwind::{self, CodeMap, Rule, Step};

/// A frame that only its runtime can name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RuntimeFrame {
    /// The runtime never gives one number two meanings.
    pub function: u32,
    pub position: i32,
    pub tier: Tier,
}

impl RuntimeFrame {
    pub(super) fn of(model::RuntimeFrame { function, position, tier, .. }: model::RuntimeFrame) -> Self {
        Self { function, position, tier }
    }

    pub(super) fn to_core(self) -> model::RuntimeFrame {
        let Self { function, position, tier } = self;
        model::RuntimeFrame { runtime: RuntimeId::default(), function, position, tier }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RawFrame {
    Code(FrameAddress),
    Runtime(RuntimeFrame),
    /// Frames are missing here. As the last one, it means that the root was not reached.
    Gap(Stop),
}

impl RawFrame {
    fn of(frame: &model::RawFrame) -> Self {
        match *frame {
            model::RawFrame::Code(address) => Self::Code(address),
            model::RawFrame::Runtime(frame) => Self::Runtime(RuntimeFrame::of(frame)),
            model::RawFrame::Gap(stop) => Self::Gap(stop),
            model::RawFrame::Traced(_) => unreachable!("no walk gives one"),
        }
    }

    fn to_core(self) -> model::RawFrame {
        match self {
            Self::Code(address) => model::RawFrame::Code(address),
            Self::Runtime(frame) => model::RawFrame::Runtime(frame.to_core()),
            Self::Gap(stop) => model::RawFrame::Gap(stop),
        }
    }
}

/// What a step may look at besides the stack.
pub struct Surroundings<'a> {
    pub code: &'a dyn CodeMap,
    pub memory: &'a dyn Memory,
    /// When the sample was taken.
    pub time: u64,
    /// The thread's id in its own pid namespace.
    pub thread: i32,
}

thread_local! {
    static NO_ANSWERS: &'static crate::core::model::Answers = Box::leak(Box::default());
}

impl<'a> Surroundings<'a> {
    pub(super) fn to_core(&self) -> unwind::Surroundings<'a> {
        let Self { code, memory, time, thread } = *self;
        unwind::Surroundings {
            code,
            memory,
            memory_time: Timestamp::from_nanos(time),
            is_running: false,
            first_segment: Stack { base: 0, bytes: &[] },
            answers: NO_ANSWERS.with(|answers| *answers),
            time: Timestamp::from_nanos(time),
            thread,
            has_skid: false,
            is_blocked: false,
            is_in_kernel: false,
        }
    }
}

/// What has been learnt of one process's code.
#[derive(Default)]
pub struct Untabled(unwind::Untabled);

impl Untabled {
    /// Call it when a file is mapped over other code.
    pub fn forget(&mut self) {
        *self = Self::default();
    }

    /// The caller, and whether it was found by the frame pointer.
    pub fn step(
        &mut self,
        cursor: &Cursor,
        stack: &Stack<'_>,
        around: &Surroundings<'_>,
    ) -> Result<(Cursor, bool), Stop> {
        self.0.step(cursor, stack, &around.to_core()).map(|step| (step.caller, step.is_by_frame_pointer))
    }

    /// The frame pointer of a function that has made a call, from the way in which its code leads up to that call.
    pub fn recover_frame_pointer(&mut self, cursor: &Cursor, rule: &Rule, code: &dyn Memory) -> Option<u64> {
        self.0.recover_frame_pointer(cursor, rule, code)
    }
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

/// An unwinder of the old shape in a walk of the core's.
struct Guest<'a> {
    unwinder: &'a mut dyn RuntimeUnwinder,
    around: &'a Surroundings<'a>,
    /// The walk's frames as of the last step.
    frames: Vec<RawFrame>,
}

impl unwind::RuntimeUnwinder for Guest<'_> {
    fn begin(&mut self, _: &unwind::Surroundings<'_>) {
        self.unwinder.begin(self.around);
    }

    fn claims(&self, cursor: &Cursor, _: &unwind::Surroundings<'_>) -> bool {
        self.unwinder.owns(cursor, self.around)
    }

    fn step(&mut self, walk: &mut unwind::Walk<'_>) -> Result<Step, Stop> {
        self.frames.extend(walk.frames[self.frames.len()..].iter().map(RawFrame::of));
        let mut untabled = Untabled(std::mem::take(walk.untabled));
        let frames = &mut self.frames;
        let mut own =
            Walk { cursor: walk.cursor, stack: walk.stack, around: self.around, untabled: &mut untabled, frames };
        let step = self.unwinder.step(&mut own);
        walk.cursor = own.cursor;
        *walk.untabled = untabled.0;
        walk.frames.truncate(self.frames.len());
        walk.frames.extend(self.frames[walk.frames.len()..].iter().map(|frame| frame.to_core()));
        step
    }

    fn resume(&mut self) -> Option<Cursor> {
        self.unwinder.resume()
    }
}

impl Walk<'_> {
    /// Runs `work` on a walk of the core's, and appends the frames that it finds.
    pub(super) fn in_core<T>(&mut self, reach: Reach, work: impl FnOnce(&mut unwind::Walk<'_>) -> T) -> T {
        let (around, mut frames) = (self.around.to_core(), Vec::new());
        let (cursor, stack, untabled) = (self.cursor, self.stack, &mut self.untabled.0);
        let mut walk = unwind::Walk { cursor, stack, reach, around: &around, untabled, frames: &mut frames };
        let outcome = work(&mut walk);
        self.cursor = walk.cursor;
        self.frames.extend(frames.iter().map(RawFrame::of));
        outcome
    }

    /// Walks to the root. `chain` is the kernel's walk of the frame pointers, which may reach past the copy.
    pub fn run(mut self, runtime: Option<&mut dyn RuntimeUnwinder>, chain: &[u64]) {
        let around = self.around;
        let mut guest = runtime.map(|unwinder| Box::new(Guest { unwinder, around, frames: Vec::new() }));
        self.in_core(Reach::Whole, |walk| walk.run(guest.as_mut_slice(), chain));
    }

    /// Walks only the frames on top that `stop_at` does not claim, and tells whether it got that far.
    pub fn run_until(&mut self, stop_at: impl Fn(&Cursor) -> bool) -> bool {
        self.in_core(Reach::Top, |walk| walk.run_until(stop_at))
    }
}
