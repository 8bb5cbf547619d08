//! Whatever yields samples: perf's rings, waits, and `perf.data`. The pump puts the live ones in time order.

pub mod blocked;
mod brief_tasks;
mod copy_size;
pub mod counters;
mod cpu_rings;
pub mod decode;
mod event;
mod governor;
mod ledger;
mod off_cpu;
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

use std::os::fd::BorrowedFd;
use std::time::Duration;

pub use cpu_rings::Reservation;
pub use event::{Event, Loss, Timed};
pub use ledger::WaitFilter;
pub use off_cpu::OffCpu;
pub use per_cpu::PerCpu;
#[cfg(test)]
pub use probes::SourcePlan;
pub use probes::{AllocationProbe, ClockProbe, CountedProbe, Coverage, Probes};
pub use pump::{Batch, Controls, Mark, Pump, Timing};
pub use request::{FrameSize, Rate, Request, Scope, StackCopy};
pub use signals::Signals;

/// A ring should not get fuller than this part of it, so that a burst or a late drain still fits.
pub const HEADROOM: usize = 5;

/// How often a source must be drained. The default is as often as the pump ever does.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    /// The longest time that its rings can go without a drain.
    pub drain_interval: Duration,
    /// Whether it adapts to its samples, and so must see them soon, however long they could wait to be passed on.
    pub is_adapting: bool,
}

impl Pace {
    pub const ANY: Self = Self::every(Duration::MAX);

    pub const fn every(drain_interval: Duration) -> Self {
        Self { drain_interval, is_adapting: false }
    }

    /// The pace that serves both.
    pub fn and(self, other: Self) -> Self {
        Self {
            drain_interval: self.drain_interval.min(other.drain_interval),
            is_adapting: self.is_adapting || other.is_adapting,
        }
    }
}

/// All sources share one thread, so none may wait, except in [`Source::finish`].
pub trait Source: Send {
    /// Appends what has happened since the last call, in any order.
    fn drain(&mut self, out: &mut Vec<Timed>);

    /// Descriptors that become readable when a drain should not wait for the next tick.
    fn wakers(&self) -> Vec<BorrowedFd<'_>>;

    fn pace(&self) -> Pace {
        Pace::default()
    }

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
