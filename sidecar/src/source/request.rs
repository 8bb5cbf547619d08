//! What a source of perf's is to sample, and where.

use std::path::PathBuf;
use std::time::Duration;

use super::exact::Exact;
use super::perf_event::PerfEvent;
use super::tracefs;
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

/// perf's copy of a stack. Its size is fixed when the event is opened, so any smaller one could cut a stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StackCopy {
    pub size: u32,
    pub frames: FrameSize,
}

impl StackCopy {
    /// The most that a perf record can hold.
    pub const MAX_SIZE: u32 = 65528;

    /// For an event whose samples need none.
    pub const NONE: Self = Self::fixed(8);

    pub const fn fixed(size: u32) -> Self {
        Self { size, frames: FrameSize::Any }
    }
}

/// What a tracepoint is for, with the offset of the field that matters in its record.
#[derive(Clone, Copy, Debug)]
pub enum Tracing {
    Waking { woken: usize },
    Timer { expiry: usize },
    CallEntry { argument: usize },
    CallExit,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub probe: Probe,
    pub event: PerfEvent,
    pub rate: Rate,
    pub copy: StackCopy,
    /// It takes the place of that copy, if the event allows.
    pub exact: Option<Exact>,
    /// One source of a recording follows mappings and names for all.
    pub side_band: bool,
    pub switches: bool,
    /// For `sched:sched_switch`, the offset of `prev_state` in its record.
    pub state_field: Option<usize>,
    /// With it, the samples come as events of their own.
    pub tracing: Option<Tracing>,
    /// Whether it is likely to get no samples, and should take little memory.
    pub is_standby: bool,
    /// How many sources of its scope share the kernel's memory, with this one.
    pub sharers: usize,
}

impl Request {
    /// Samples with whole copies of the stack, and nothing else.
    pub fn new(probe: Probe, event: PerfEvent, rate: Rate) -> Self {
        let copy = StackCopy::fixed(StackCopy::MAX_SIZE);
        Self {
            probe,
            event,
            rate,
            copy,
            exact: None,
            side_band: false,
            switches: false,
            state_field: None,
            tracing: None,
            is_standby: false,
            sharers: 1,
        }
    }

    /// Only the records of mappings, names, forks and exits.
    pub fn for_side_band() -> Self {
        Self { side_band: true, copy: StackCopy::NONE, ..Self::new(0, PerfEvent::dummy(), Rate::Period(1)) }
    }

    /// The entries to a system call, and the exits. `None` if the kernel lacks it, or tracefs cannot be read.
    pub fn for_call(call: &str, first_argument: &str) -> Option<[Self; 2]> {
        let [entry, exit] = ["enter", "exit"].map(|end| format!("syscalls:sys_{end}_{call}"));
        let argument = tracefs::offset(&entry, first_argument)?;
        let of = |name: &str, tracing| {
            let event = PerfEvent::parse(name, &[]).ok()?;
            Some(Self { copy: StackCopy::NONE, tracing: Some(tracing), ..Self::new(0, event, Rate::Period(1)) })
        };
        Some([of(&entry, Tracing::CallEntry { argument })?, of(&exit, Tracing::CallExit)?])
    }

    /// The time between samples, if the event is a clock.
    pub fn clock_period(&self) -> Option<Duration> {
        match self.rate {
            Rate::Period(period) if self.event.is_clock() => Some(Duration::from_nanos(period)),
            _ => None,
        }
    }

    /// Whether perf's rings hold only records that are rare, and that the pump should see at once.
    pub(super) fn wakes_for_each_record(&self) -> bool {
        self.exact.is_some() && !self.switches
    }

    /// The kernel's walk of the frame pointers is dear, so it is left out where it adds nothing.
    pub(super) fn wants_chain(&self) -> bool {
        self.copy.frames != FrameSize::Small
    }
}
