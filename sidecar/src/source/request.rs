//! What a source of perf's is to sample, and where.

use std::path::PathBuf;
use std::time::Duration;

use super::perf_event::PerfEvent;
use crate::core::model::Probe;
use crate::core::process::{Process, cgroup};

#[derive(Clone, Debug)]
pub enum Scope {
    /// These processes, and all that they start.
    Processes(Vec<Process>),
    /// What this process and its children run from their next `exec` on.
    FromExec(Process),
    Cgroup(PathBuf),
    All,
}

impl Scope {
    /// The processes that are sampled from the start.
    pub fn present(&self) -> Vec<Process> {
        match self {
            Self::Processes(processes) => processes.clone(),
            Self::FromExec(_) => Vec::new(),
            Self::Cgroup(dir) => cgroup::members(dir),
            Self::All => Process::all().collect(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rate {
    /// A sample for so many events, or nanoseconds of a clock.
    Period(u64),
    /// So many samples a second, by the kernel's own adjustment of a hardware counter's period.
    Frequency(u64),
    /// Every event, until that would be more than so many samples a second.
    AtMost(u64),
}

/// What is known of the frames of a scope's programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameSize {
    Any,
    /// The kernel's walk of 127 frame pointers would end inside the copy.
    Small,
}

/// How much of the stack the kernel copies for a sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StackCopy {
    pub size: u32,
    /// Whether a fast clock may copy less while all stacks are shallow.
    pub may_shrink: bool,
    pub frames: FrameSize,
}

impl StackCopy {
    /// The most that a perf record can hold.
    pub const MAX_SIZE: u32 = 65528;

    pub const fn fixed(size: u32) -> Self {
        Self { size, may_shrink: false, frames: FrameSize::Any }
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    pub probe: Probe,
    pub event: PerfEvent,
    pub rate: Rate,
    pub copy: StackCopy,
    /// One source of a recording follows mappings and names for all.
    pub side_band: bool,
    pub switches: bool,
    /// For `sched:sched_switch`, the offset of `prev_state` in its record.
    pub state_field: Option<usize>,
    /// Whether it is likely to get no samples, and should take little memory.
    pub is_standby: bool,
}

impl Request {
    /// Samples with whole copies of the stack, and nothing else.
    pub fn new(probe: Probe, event: PerfEvent, rate: Rate) -> Self {
        let copy = StackCopy::fixed(StackCopy::MAX_SIZE);
        Self { probe, event, rate, copy, side_band: false, switches: false, state_field: None, is_standby: false }
    }

    /// The time between samples, if the event is a clock.
    pub fn clock_period(&self) -> Option<Duration> {
        match self.rate {
            Rate::Period(period) if self.event.is_clock() => Some(Duration::from_nanos(period)),
            _ => None,
        }
    }

    /// Above 1 kHz the copy is half of a sample's cost.
    pub(super) fn has_shrinking_copy(&self) -> bool {
        self.copy.may_shrink && self.clock_period().is_some_and(|period| period < Duration::from_millis(1))
    }

    /// The kernel's walk of the frame pointers is dear too, so a fast clock does without it where it adds nothing.
    pub(super) fn wants_chain(&self) -> bool {
        !(self.has_shrinking_copy() && self.copy.frames == FrameSize::Small)
    }
}
