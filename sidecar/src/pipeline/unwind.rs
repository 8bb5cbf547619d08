//! The first step: from a sample and its process to raw frames.

use super::process::ProcessState;
use crate::core::arch::{Cursor, SP};
use crate::core::model::{
    Address, Frame, FrameAddress, NoMemory, Preferences, RawFrame, Reach, RuntimeFrame, Sample, Snapshot, Stack, Stop,
    Timestamp, TraceReport, UserStack, Walker,
};
use crate::core::symbol::SpaceView;
use crate::core::unwind::{Surroundings, Walk};

/// A sample with its user frames, innermost first.
pub struct Unwound<'a> {
    pub sample: &'a Sample,
    pub time: Timestamp,
    /// Whether it was taken after the instruction that it is due to.
    pub has_skid: bool,
    pub frames: &'a [RawFrame],
    pub report: TraceReport,
}

pub struct Unwinder {
    preferences: Preferences,
    frames: Vec<RawFrame>,
}

impl Unwinder {
    pub fn new(preferences: Preferences) -> Self {
        Self { preferences, frames: Vec::new() }
    }

    pub fn unwind<'a>(
        &'a mut self,
        process: &mut ProcessState,
        sample: &'a Sample,
        time: Timestamp,
        has_skid: bool,
    ) -> Unwound<'a> {
        self.frames.clear();
        let mut walker = SampleWalker { process, sample, time, has_skid };
        let report = match &sample.trace {
            Some(trace) => trace.unwind(&mut walker, self.preferences, &mut self.frames),
            None => {
                walker.walk(Reach::Whole, &mut self.frames);
                TraceReport::default()
            }
        };
        Unwound { sample, time, has_skid, frames: &self.frames, report }
    }
}

struct SampleWalker<'a> {
    process: &'a mut ProcessState,
    sample: &'a Sample,
    time: Timestamp,
    has_skid: bool,
}

/// The kernel's walk of the frame pointers starts with the pc.
fn push_chain(chain: &[Address], frames: &mut Vec<RawFrame>) {
    if let [pc, callers @ ..] = chain {
        frames.push(RawFrame::Code(FrameAddress::Interrupted(*pc)));
        frames.extend(callers.iter().map(|address| RawFrame::Code(FrameAddress::Return(*address))));
    }
}

impl SampleWalker<'_> {
    fn walk_copy(&mut self, snapshot: &Snapshot, reach: Reach, frames: &mut Vec<RawFrame>) {
        let ProcessState { view, space, jit, untabled, runtimes, threads, .. } = self.process;
        let memory = view.memory().unwrap_or(&NoMemory);
        let code = SpaceView { space, memory, jit: jit.store(), time: self.time.nanos() };
        let around = Surroundings {
            code: &code,
            memory,
            memory_time: view.memory_time().max(self.time),
            answers: &snapshot.answers,
            time: self.time,
            thread: threads.inner_tid(self.sample.tid, &**view),
            has_skid: self.has_skid,
        };
        let cursor = Cursor::interrupted(snapshot.registers);
        let stack = Stack { base: cursor.sp(), bytes: &snapshot.stack };
        let start = frames.len();
        Walk { cursor, stack, reach, around: &around, untabled, frames }.run(runtimes.instances(), &snapshot.chain);
        if snapshot.stack.is_empty() && matches!(frames[start..], [.., RawFrame::Gap(_)]) {
            // During an `exec` the registers are still the old program's, and its code is gone.
            let is_in_exec = self.sample.is_in_kernel() && space.at(cursor.pc()).is_none();
            frames.truncate(if is_in_exec { start } else { frames.len() - 1 });
            frames.push(RawFrame::Gap(Stop::NoStack));
        }
    }
}

impl Walker for SampleWalker<'_> {
    fn walk(&mut self, reach: Reach, frames: &mut Vec<RawFrame>) {
        match &self.sample.user {
            UserStack::None => {}
            UserStack::Missing => frames.push(RawFrame::Gap(Stop::NoStack)),
            UserStack::Chain(chain) => push_chain(chain, frames),
            UserStack::Copied(snapshot) if snapshot.registers.get(SP).is_some() => {
                self.walk_copy(snapshot, reach, frames);
            }
            UserStack::Copied(snapshot) => {
                push_chain(&snapshot.chain, frames);
                frames.push(RawFrame::Gap(Stop::NoStack));
            }
        }
    }

    fn knows_runtime(&self) -> bool {
        self.process.runtimes.ready_engines().next().is_some()
    }

    fn name(&mut self, frame: RuntimeFrame) -> Option<Frame> {
        self.process.runtimes.frame(frame)
    }
}
