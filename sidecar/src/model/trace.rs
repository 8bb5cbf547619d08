//! What a runtime's own source adds to a sample: frames that were taken inside the process, in the same instant.

use std::any::Any;

use super::{Frame, RawFrame, Reach, RuntimeFrame, TracedFrame};

/// What the user wants of the runtimes' frames.
#[derive(Clone, Copy, Debug, Default)]
pub struct Preferences {
    pub lines: bool,
    pub source_maps: bool,
    /// Use two ways where there are two, and count how often they agree.
    pub cross_check: bool,
}

/// The stages pass a trace on unread. It decides itself what is to come from it, and what from the copied stack.
pub trait Trace: Any + Send + Sync {
    /// The bytes that it holds.
    fn size(&self) -> usize;

    /// Appends the sample's user frames, innermost first.
    fn unwind(&self, walker: &mut dyn Walker, preferences: Preferences, frames: &mut Vec<RawFrame>) -> TraceReport;

    /// Names a frame that [`Self::unwind`] has given.
    fn name(&self, frame: TracedFrame, preferences: Preferences) -> Option<Frame>;
}

/// The unwinder, for the sample that a trace belongs to.
pub trait Walker {
    /// Appends the frames of the copied stack, innermost first.
    fn walk(&mut self, reach: Reach, frames: &mut Vec<RawFrame>);

    /// Has a runtime append the frames of a stack that a trace holds itself, and tells whether one has.
    fn walk_trace(&mut self, trace: &dyn Any, frames: &mut Vec<RawFrame>) -> bool;

    /// Whether it can walk the frames of a runtime in this process.
    fn knows_runtime(&self) -> bool;

    fn name(&mut self, frame: RuntimeFrame) -> Option<Frame>;
}

/// A thread that its runtime schedules itself, on the kernel's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Task {
    /// 0 if it stands for several.
    pub id: u64,
    pub name: String,
}

/// What a trace tells besides its frames.
#[derive(Default)]
pub struct TraceReport {
    /// Stands on top of the stack, as the class of an allocation does.
    pub leaf: Option<Frame>,
    /// They stand below it, innermost first.
    pub roots: Vec<Frame>,
    /// Whose stack it is, if no thread carries that.
    pub task: Option<Task>,
    /// For the summary. `None` leaves the credit to the walker.
    pub engine: Option<&'static str>,
    /// Whether a sample of the kernel's has found the runtime's record of it, if it has looked for one.
    pub is_joined: Option<bool>,
    /// Whether the trace and the walker agree, if they were compared.
    pub agrees: Option<bool>,
}
