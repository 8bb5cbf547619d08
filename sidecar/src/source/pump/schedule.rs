//! When the pump wakes, passes a batch on, and ends a window. It is told the time, and does no I/O.

use std::time::Duration;

use crate::core::model::Timestamp;
use crate::core::source::{Pace, Sleep};

/// Where runtimes' data goes stale, samples are passed on this often.
pub const TICK: Duration = Duration::from_millis(5);
/// Without alarms, the samples of a process's last tick may lose names. So a tick is at most this part of the target's life.
const FEWEST_TICKS: u32 = 100;
/// Each batch starts with cold caches, so where nothing is in a hurry there are few.
const LONGEST_TICK: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug, Default)]
pub struct Timing {
    pub deadline: Option<Timestamp>,
    /// The length of each window of a continuous recording.
    pub window: Option<Duration>,
    pub first_window: Option<Duration>,
    /// How long the youngest of the processes that are there at the start has run by then.
    pub target_age: Duration,
}

/// What the next stage needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Demands {
    /// Whether what samples point to keeps for a while, so that they may come in fewer batches.
    pub may_delay: bool,
    /// It gets a batch this often, even an empty one.
    pub heartbeat: Option<Duration>,
}

impl Default for Demands {
    fn default() -> Self {
        Self { may_delay: false, heartbeat: Some(Duration::from_millis(25)) }
    }
}

pub struct Schedule {
    pub demands: Demands,
    start: Timestamp,
    target_age: Duration,
    deadline: Timestamp,
    window: Duration,
    next_window: Timestamp,
    last_tick: Timestamp,
    next_tick: Timestamp,
    last_batch: Timestamp,
    has_alarms: bool,
}

impl Schedule {
    pub fn new(timing: Timing, start: Timestamp) -> Self {
        let window = timing.window.unwrap_or(Duration::MAX);
        Self {
            demands: Demands::default(),
            start,
            target_age: timing.target_age,
            deadline: timing.deadline.unwrap_or(Timestamp::NEVER),
            window,
            next_window: start + timing.first_window.unwrap_or(window),
            last_tick: start,
            next_tick: start,
            last_batch: Timestamp::BOOT,
            has_alarms: false,
        }
    }

    fn next_heartbeat(&self) -> Timestamp {
        self.last_batch + self.demands.heartbeat.unwrap_or(Duration::MAX)
    }

    pub fn next_wake(&self) -> Timestamp {
        self.next_tick.min(self.deadline).min(self.next_window).min(self.next_heartbeat())
    }

    pub fn sleep(&self) -> Sleep {
        if self.next_tick == Timestamp::NEVER {
            Sleep::Indefinite
        } else if self.has_alarms {
            Sleep::Long
        } else {
            Sleep::Short
        }
    }

    pub fn is_over(&self, now: Timestamp) -> bool {
        now >= self.deadline
    }

    /// Whether a window ends now. If so, the next begins.
    pub fn turn_window(&mut self, now: Timestamp) -> bool {
        if now < self.next_window {
            return false;
        }
        // After a delay of about a window or more, the next is a whole one.
        let on_time = self.next_window + self.window;
        self.next_window = if on_time > now + TICK { on_time } else { now + self.window };
        // A last window of a moment is no use to anyone.
        now + TICK < self.deadline
    }

    fn tick_length(&self, now: Timestamp, pace: Pace) -> Duration {
        let longest = if !self.demands.may_delay {
            TICK
        } else if pace.has_alarms {
            LONGEST_TICK
        } else {
            LONGEST_TICK.min((now - self.start + self.target_age) / FEWEST_TICKS)
        };
        longest.min(pace.drain_interval).max(TICK)
    }

    /// Whether a tick has come, after a drain. Between two, the next can only come nearer.
    pub fn tick(&mut self, now: Timestamp, pace: Pace, has_events: bool) -> bool {
        self.has_alarms = pace.has_alarms;
        let length = self.tick_length(now, pace);
        self.next_tick = self.next_tick.min(self.last_tick + length);
        if now < self.next_tick && !pace.is_urgent {
            return false;
        }
        let needs_timer = has_events || !pace.has_alarms || pace.drain_interval != Duration::MAX;
        self.last_tick = now;
        self.next_tick = if needs_timer { now + length } else { Timestamp::NEVER };
        true
    }

    /// For events that could not wait, but came too late for their tick.
    pub fn hurry(&mut self, now: Timestamp) {
        self.next_tick = now;
    }

    pub fn wants_heartbeat(&self, now: Timestamp) -> bool {
        now >= self.next_heartbeat()
    }

    pub fn note_batch(&mut self, now: Timestamp) {
        self.last_batch = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POLLED: Pace = Pace::POLLED;

    fn at(milliseconds: u64) -> Timestamp {
        Timestamp::BOOT + Duration::from_millis(milliseconds)
    }

    fn relaxed() -> Schedule {
        Schedule { demands: Demands { may_delay: true, heartbeat: None }, ..Schedule::new(Timing::default(), at(0)) }
    }

    #[test]
    fn ticks_lengthen_with_the_recording_as_far_as_the_sources_allow() {
        let mut schedule = relaxed();
        let mut next_after = |now, pace| {
            assert!(schedule.tick(at(now), pace, true) && !schedule.tick(at(now + 4), pace, true));
            schedule.next_wake()
        };
        assert_eq!([100, 1000, 9000].map(|now| next_after(now, POLLED)), [at(105), at(1010), at(9030)]);
        assert_eq!(next_after(10_000, Pace::every(Duration::from_millis(12))), at(10_012));
        assert_eq!(next_after(11_000, Pace::default()), at(11_005));
        assert_eq!(next_after(12_000, Pace::ANY), at(12_400));
    }

    #[test]
    fn a_target_that_has_run_for_long_has_long_ticks_from_the_start() {
        let timing = Timing { target_age: Duration::from_secs(2), ..Timing::default() };
        let mut schedule = Schedule { demands: relaxed().demands, ..Schedule::new(timing, at(0)) };
        assert!(schedule.tick(at(100), POLLED, true));
        assert_eq!(schedule.next_wake(), at(121));
    }

    #[test]
    fn there_is_no_timer_while_nothing_happens_and_every_source_has_alarms() {
        let mut schedule = relaxed();
        let mut after = |now, pace, has_events| (schedule.tick(at(now), pace, has_events), schedule.sleep());
        assert_eq!(after(9000, Pace::ANY, true), (true, Sleep::Long));
        // A source that loses its alarms brings the tick forward, and does not put it off by getting them back.
        assert_eq!(after(9010, POLLED, true), (false, Sleep::Short));
        assert_eq!(after(9020, Pace::ANY, true), (false, Sleep::Long));
        assert_eq!(after(9030, POLLED, false), (true, Sleep::Short));
        assert_eq!(after(9031, Pace { is_urgent: true, ..POLLED }, true), (true, Sleep::Short));
        assert_eq!(after(9061, Pace::ANY, false), (true, Sleep::Indefinite));
        assert_eq!(schedule.next_wake(), Timestamp::NEVER);
        assert!(schedule.tick(at(60_000), Pace::ANY, true));
    }

    #[test]
    fn a_long_delay_is_followed_by_no_empty_window() {
        let mut schedule = Schedule::new(Timing { window: Some(Duration::from_secs(1)), ..Timing::default() }, at(0));
        let ends = [4500, 4501, 5499, 5500].map(|now| schedule.turn_window(at(now)));
        assert_eq!(ends, [true, false, false, true]);
    }

    #[test]
    fn windows_do_not_drift_and_none_ends_just_before_the_deadline() {
        let timing = Timing { deadline: Some(at(3002)), window: Some(Duration::from_secs(1)), ..Timing::default() };
        let mut schedule = Schedule::new(timing, at(0));
        let ends = [999, 1040, 1999, 2000, 3000].map(|now| schedule.turn_window(at(now)));
        assert_eq!(ends, [false, true, false, true, false]);
        assert!(!schedule.is_over(at(3001)) && schedule.is_over(at(3002)));
    }
}
