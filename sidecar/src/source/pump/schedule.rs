//! When the pump wakes, passes a batch on, and ends a window. It is told the time, and does no I/O.

use std::time::Duration;

use crate::core::model::Timestamp;

/// Runtimes' data goes stale, so samples are passed on this often.
pub const TICK: Duration = Duration::from_millis(5);
/// Each batch starts with cold caches, so where nothing is in a hurry there are fewer.
const SLOWEST_TICK: Duration = Duration::from_millis(30);
/// A process that ends takes the names of its last tick along, so a tick is at most this part of the time so far.
const FEWEST_TICKS: u32 = 100;
/// With nothing to pass on, the next stage is still woken this often, to look after its targets.
const IDLE_TICK: Duration = Duration::from_millis(25);

#[derive(Clone, Copy, Debug, Default)]
pub struct Timing {
    pub deadline: Option<Timestamp>,
    /// The length of each window of a continuous recording.
    pub window: Option<Duration>,
}

pub struct Schedule {
    start: Timestamp,
    deadline: Timestamp,
    window: Duration,
    next_window: Timestamp,
    next_tick: Timestamp,
    last_batch: Timestamp,
}

impl Schedule {
    pub fn new(timing: Timing, start: Timestamp) -> Self {
        let window = timing.window.unwrap_or(Duration::MAX);
        Self {
            start,
            deadline: timing.deadline.unwrap_or(Timestamp::NEVER),
            window,
            next_window: start + window,
            next_tick: start,
            last_batch: Timestamp::BOOT,
        }
    }

    pub fn next_wake(&self) -> Timestamp {
        self.next_tick.min(self.deadline).min(self.next_window)
    }

    pub fn is_over(&self, now: Timestamp) -> bool {
        now >= self.deadline
    }

    /// Whether a window ends now. If so, the next begins.
    pub fn turn_window(&mut self, now: Timestamp) -> bool {
        if now < self.next_window {
            return false;
        }
        self.next_window = (self.next_window + self.window).max(now + Duration::from_nanos(1));
        // A last window of a moment is no use to anyone.
        now + TICK < self.deadline
    }

    /// Whether a tick has come. If so, the next is at most `allowed` away.
    pub fn tick(&mut self, now: Timestamp, allowed: Duration) -> bool {
        if now < self.next_tick {
            return false;
        }
        self.next_tick = now + allowed.min((now - self.start) / FEWEST_TICKS).clamp(TICK, SLOWEST_TICK);
        true
    }

    pub fn wants_empty_batch(&self, now: Timestamp) -> bool {
        now >= self.last_batch + IDLE_TICK
    }

    pub fn note_batch(&mut self, now: Timestamp) {
        self.last_batch = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(milliseconds: u64) -> Timestamp {
        Timestamp::BOOT + Duration::from_millis(milliseconds)
    }

    #[test]
    fn ticks_lengthen_with_the_recording_as_far_as_the_sources_allow() {
        let mut schedule = Schedule::new(Timing::default(), at(0));
        let mut next_after = |now, allowed| {
            assert!(schedule.tick(at(now), allowed) && !schedule.tick(at(now + 4), allowed));
            schedule.next_wake()
        };
        assert_eq!([100, 1000, 9000].map(|now| next_after(now, Duration::MAX)), [at(105), at(1010), at(9030)]);
        assert_eq!(next_after(10_000, Duration::from_millis(12)), at(10_012));
        assert_eq!(next_after(11_000, Duration::ZERO), at(11_005));
    }

    #[test]
    fn windows_do_not_drift_and_none_ends_just_before_the_deadline() {
        let timing = Timing { deadline: Some(at(3002)), window: Some(Duration::from_secs(1)) };
        let mut schedule = Schedule::new(timing, at(0));
        let ends = [999, 1040, 1999, 2000, 3000].map(|now| schedule.turn_window(at(now)));
        assert_eq!(ends, [false, true, false, true, false]);
        assert!(!schedule.is_over(at(3001)) && schedule.is_over(at(3002)));
    }
}
