//! Whatever yields samples: perf's rings, the BPF program's, waits, and `perf.data`. The pump puts the live ones in time order.

pub mod blocked;
mod brief_tasks;
pub mod counters;
mod cpu_rings;
mod cpus;
pub mod decode;
mod event;
pub mod exact;
pub mod function_probes;
mod governor;
mod ledger;
mod off_cpu;
mod pace;
mod per_cpu;
pub mod perf;
pub mod perf_data;
pub mod perf_event;
pub mod period;
mod probes;
mod pump;
mod request;
mod ring;
mod signals;
mod tracefs;
pub mod wakeups;

use std::os::fd::BorrowedFd;

pub use cpu_rings::Reservation;
pub use event::{Event, Loss, Timed};
pub use ledger::WaitFilter;
pub use off_cpu::OffCpu;
pub use pace::{Pace, Sleep};
pub use per_cpu::{MAX_TASK_EVENTS, PerCpu};
#[cfg(test)]
pub use probes::SourcePlan;
pub use probes::{
    AllocationProbe, ClockProbe, CountedProbe, Coverage, FunctionProbe, HaltProbes, NativeMemoryProbe, Probes,
};
pub use pump::{Batch, Bell, Controls, Demands, Mark, Pump, Timing};
pub use request::{FrameSize, Rate, Request, Scope, StackCopy};
pub use signals::Signals;

/// A ring should not get fuller than this part of it, so that a burst or a late drain still fits.
pub const HEADROOM: usize = 5;

/// All sources share one thread, so none may wait, except in [`Source::finish`].
pub trait Source: Send {
    /// Appends what has happened since the last call, in any order.
    fn drain(&mut self, out: &mut Vec<Timed>);

    /// Descriptors that become readable when a drain should not wait for the next tick.
    fn wakers(&self) -> Vec<BorrowedFd<'_>>;

    fn pace(&self) -> Pace {
        Pace::default()
    }

    /// Sets its wakers for the pump's next wait. It matters only to a source that has alarms.
    fn arm(&mut self, _sleep: Sleep) {}

    /// Stands in for a drain before a profile is cut, to account for waits that are still going on.
    fn flush(&mut self, _out: &mut Vec<Timed>) {}

    /// Stops sampling, and tells whether its last events take time to come. If so, it is drained until it is done.
    fn wind_down(&mut self, _out: &mut Vec<Timed>) -> bool {
        false
    }

    /// Stops, and appends all that is left.
    fn finish(&mut self, out: &mut Vec<Timed>);

    /// Whether its targets have ended.
    fn is_done(&self) -> bool;
}
