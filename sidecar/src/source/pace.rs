//! How soon a source must be drained again, and how long the pump then sleeps.

use std::time::Duration;

/// A process that ends takes along the names that its samples have yet to be given. So a source that would not tell of
/// such samples is drained at least this often.
const POLL_INTERVAL: Duration = Duration::from_millis(30);

/// The default is as often as the pump ever ticks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    /// The longest time that it can go without a drain.
    pub drain_interval: Duration,
    /// Whether its wakers tell of what cannot wait.
    pub has_alarms: bool,
    /// Whether its last drain has brought something of that kind.
    pub is_urgent: bool,
}

impl Pace {
    /// That of a source that needs no timer at all.
    pub const ANY: Self = Self { drain_interval: Duration::MAX, has_alarms: true, is_urgent: false };
    /// That of a source with no alarms, whose rings have room.
    pub const POLLED: Self = Self { drain_interval: POLL_INTERVAL, has_alarms: false, is_urgent: false };

    pub fn every(drain_interval: Duration) -> Self {
        Self { drain_interval: drain_interval.min(POLL_INTERVAL), ..Self::POLLED }
    }

    /// The pace that serves both.
    pub fn and(self, other: Self) -> Self {
        Self {
            drain_interval: self.drain_interval.min(other.drain_interval),
            has_alarms: self.has_alarms && other.has_alarms,
            is_urgent: self.is_urgent || other.is_urgent,
        }
    }
}

/// What the pump is about to do, and so what the sources have to wake it for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sleep {
    /// Only a ring that is filling up.
    Short,
    /// Also what cannot wait.
    Long,
    /// Anything.
    Indefinite,
}
