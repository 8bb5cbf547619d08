//! How soon a source must be drained again, and how long the pump then sleeps.

use std::time::Duration;

/// How the pump learns of what cannot wait, such as the samples of a process that may end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Attention {
    /// It has just happened, so the events are to be passed on now.
    Urgent,
    /// Only by looking.
    #[default]
    Polled,
    /// The source's wakers tell.
    Alarmed,
}

/// The default is as often as the pump ever ticks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    /// The longest time that its rings can go without a drain.
    pub drain_interval: Duration,
    pub attention: Attention,
}

impl Pace {
    /// That of a source that needs no timer at all.
    pub const ANY: Self = Self { drain_interval: Duration::MAX, attention: Attention::Alarmed };

    pub const fn every(drain_interval: Duration) -> Self {
        Self { drain_interval, attention: Attention::Polled }
    }

    /// The pace that serves both.
    pub fn and(self, other: Self) -> Self {
        Self {
            drain_interval: self.drain_interval.min(other.drain_interval),
            attention: self.attention.min(other.attention),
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
