//! The first step: from a sample and its process to raw frames.

use std::any::Any;

use super::detail::Detail;
use super::process::ProcessState;
use crate::core::arch::{Cursor, SP, TASK};
use crate::core::model::{
    Address, Answers, Frame, FrameAddress, NoMemory, Preferences, RawFrame, Reach, RuntimeFrame, Sample, Snapshot,
    Stack, Stop, Task, Timestamp, TraceReport, UserStack, Walker,
};
use crate::core::runtime::Instance;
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
    tells_tasks_apart: bool,
    frames: Vec<RawFrame>,
}

impl Unwinder {
    pub fn new(detail: &Detail) -> Self {
        Self { preferences: detail.preferences, tells_tasks_apart: detail.threads, frames: Vec::new() }
    }

    pub fn unwind<'a>(
        &'a mut self,
        process: &mut ProcessState,
        sample: &'a Sample,
        time: Timestamp,
        has_skid: bool,
    ) -> Unwound<'a> {
        self.frames.clear();
        let late_answers = sample.snapshot().and_then(|snapshot| late_answers(snapshot, sample, process));
        let mut walker = SampleWalker { process, sample, late_answers, time, has_skid };
        let mut report = match &sample.trace {
            Some(trace) => trace.unwind(&mut walker, self.preferences, &mut self.frames),
            None => {
                walker.walk(Reach::Whole, &mut self.frames);
                TraceReport::default()
            }
        };
        if report.task.is_none() && self.tells_tasks_apart {
            report.task = walker.task();
        }
        Unwound { sample, time, has_skid, frames: &self.frames, report }
    }
}

struct SampleWalker<'a> {
    process: &'a mut ProcessState,
    sample: &'a Sample,
    /// They stand in for the sample's own.
    late_answers: Option<Answers>,
    time: Timestamp,
    has_skid: bool,
}

/// Nothing was asked of a thread that was read while it was blocked. If it still has not run, it can be asked now.
fn late_answers(snapshot: &Snapshot, sample: &Sample, process: &ProcessState) -> Option<Answers> {
    let (turns, memory) = (snapshot.turns?, process.view.memory()?);
    let cursor = Cursor::interrupted(snapshot.registers);
    // Such a copy ends at the thread's descriptor, unless it is the first thread's.
    let above_stack = cursor.sp().wrapping_add(snapshot.stack.len() as u64);
    let first_tid = (sample.tid == sample.pid).then(|| process.view.inner_tid(sample.tid));
    let mut answers = Answers::default();
    for instance in process.runtimes.iter() {
        if let Some(ask) = instance.ask() {
            let of_first = first_tid.and_then(|tid| instance.first_thread_pointer(tid, memory));
            let pointer = of_first.or_else(|| cursor.arch().thread_pointer(above_stack, memory)).unwrap_or(0);
            ask.run([cursor.sp(), 0, cursor.registers.get(TASK).unwrap_or(0), pointer], memory, &mut answers);
        }
    }
    (!answers.is_empty() && process.view.turns(sample.tid) == Some(turns)).then_some(answers)
}

/// The kernel's walk of the frame pointers starts with the pc.
fn push_chain(chain: &[Address], frames: &mut Vec<RawFrame>) {
    if let [pc, callers @ ..] = chain {
        frames.push(RawFrame::Code(FrameAddress::Interrupted(*pc)));
        frames.extend(callers.iter().map(|address| RawFrame::Code(FrameAddress::Return(*address))));
    }
}

impl SampleWalker<'_> {
    fn task(&mut self) -> Option<Task> {
        let answers = self.late_answers.as_ref().or(self.sample.snapshot().map(|snapshot| &snapshot.answers))?;
        self.process.runtimes.iter().find_map(|instance| instance.task(answers))
    }

    fn with_walk<T>(
        &mut self,
        snapshot: &Snapshot,
        reach: Reach,
        frames: &mut Vec<RawFrame>,
        run: impl FnOnce(&mut Walk<'_>, &mut [Box<dyn Instance>]) -> T,
    ) -> T {
        let ProcessState { view, space, jit, untabled, runtimes, threads, .. } = self.process;
        let memory = view.memory().unwrap_or(&NoMemory);
        let code = SpaceView { space, memory, jit: jit.store(), time: self.time.nanos() };
        let cursor = Cursor::interrupted(snapshot.registers);
        let stack = Stack { base: cursor.sp(), bytes: &snapshot.stack };
        let around = Surroundings {
            first_segment: stack,
            code: &code,
            memory,
            memory_time: view.memory_time().max(self.time),
            is_running: view.is_running(),
            answers: self.late_answers.as_ref().unwrap_or(&snapshot.answers),
            time: self.time,
            thread: threads.inner_tid(self.sample.tid, &**view),
            has_skid: self.has_skid,
            is_blocked: self.sample.is_blocked(),
            is_in_kernel: self.sample.is_in_kernel(),
        };
        run(&mut Walk { cursor, stack, reach, around: &around, untabled, frames }, runtimes.instances())
    }

    fn walk_copy(&mut self, snapshot: &Snapshot, reach: Reach, frames: &mut Vec<RawFrame>) {
        let start = frames.len();
        self.with_walk(snapshot, reach, frames, |walk, runtimes| walk.run(runtimes, &snapshot.chain));
        if snapshot.stack.is_empty() && matches!(frames[start..], [.., RawFrame::Gap(_)]) {
            // During an `exec` the registers are still the old program's, and its code is gone.
            let pc = Cursor::interrupted(snapshot.registers).pc();
            let is_in_exec = self.sample.is_in_kernel() && self.process.space.at(pc).is_none();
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

    fn walk_trace(&mut self, trace: &dyn Any, frames: &mut Vec<RawFrame>) -> bool {
        self.with_walk(&Snapshot::default(), Reach::Whole, frames, |walk, runtimes| {
            runtimes.iter_mut().any(|runtime| runtime.walk_trace(trace, walk))
        })
    }

    fn knows_runtime(&self) -> bool {
        self.process.runtimes.statuses().any(|status| status.is_ready && status.generates_code)
    }

    fn name(&mut self, frame: RuntimeFrame) -> Option<Frame> {
        self.process.runtimes.frame(frame)
    }
}
