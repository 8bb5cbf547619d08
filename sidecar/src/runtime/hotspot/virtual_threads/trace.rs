//! The stack of an unmounted virtual thread, as a sample carries it.

use super::chunk::Chunk;
use crate::core::model::{Frame, Kind, Preferences, RawFrame, Stop, Task, Trace, TraceReport, TracedFrame, Walker};

/// What the stacks of unmounted threads stand under.
pub const ROOT: &str = "[virtual threads]";
/// Stands below the frames of a virtual thread that waits and keeps its carrier.
pub const PINNED: &str = "[pinned]";
const RUNNABLE: &str = "[waiting for a carrier]";

pub struct FrozenStack {
    pub task: Task,
    pub is_runnable: bool,
    /// If so, its newest frame can be any. Otherwise it is the one that has yielded.
    pub is_preempted: bool,
    /// Newest first. `None` if they could not be read, and empty for a thread that has yet to run.
    pub chunks: Option<Vec<Chunk>>,
}

impl FrozenStack {
    /// For threads of which only the number is known.
    pub fn unknown() -> Self {
        Self { task: Task::default(), is_runnable: false, is_preempted: false, chunks: None }
    }
}

impl Trace for FrozenStack {
    fn size(&self) -> usize {
        size_of::<Self>() + self.chunks.iter().flatten().map(|chunk| chunk.bytes.len()).sum::<usize>()
    }

    fn unwind(&self, walker: &mut dyn Walker, _: Preferences, frames: &mut Vec<RawFrame>) -> TraceReport {
        if !walker.walk_trace(self, frames) {
            frames.push(RawFrame::Gap(Stop::Frozen));
        }
        TraceReport {
            leaf: self.is_runnable.then(|| Frame::new(RUNNABLE, Kind::Marker)),
            roots: vec![Frame::new(ROOT, Kind::Marker)],
            task: Some(self.task.clone()),
            ..TraceReport::default()
        }
    }

    fn name(&self, _: TracedFrame, _: Preferences) -> Option<Frame> {
        None
    }
}
