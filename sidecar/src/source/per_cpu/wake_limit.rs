//! Under exact capture, how soon what a source has read must be passed on, and what may wake the pump.
//!
//! A process that ends takes with it the names that have yet to be read. So a sample at a place that has been seen can
//! wait, and a novel one is passed on at once. So is the news that a thread has ended, which may be the first sign that
//! its process is about to. Where either keeps coming, waking for each would cost too much, and the pump ticks instead.

use std::time::Duration;

use crate::core::model::Timestamp;
use crate::core::source::{Event, Pace, Timed};

/// So many novel samples in a row each wake the pump. Each calm without one earns a few more.
const NOVEL_WAKES: u32 = 50;
const CALM: Duration = Duration::from_millis(50);
const EARNED_BY_CALM: u32 = 5;
/// A process that keeps starting threads or mapping files gets no more wake-ups for that in a second.
const SIDE_BAND_WAKES: u32 = 10;
/// In their place a tick lasts this part of the time since a process was last forked or ran `exec`, up to a limit.
const FEWEST_TICKS: u32 = 100;
const LONGEST_TICK: Duration = Duration::from_millis(200);

pub struct WakeLimit {
    pub pace: Pace,
    novel_wakes_left: u32,
    /// The drains with side-band records, in the second that ends then.
    side_band_wakes: u32,
    second_ends: Timestamp,
    last_birth: Timestamp,
    calm_since: Timestamp,
}

impl Default for WakeLimit {
    fn default() -> Self {
        Self {
            pace: Pace::ANY,
            novel_wakes_left: NOVEL_WAKES,
            side_band_wakes: 0,
            second_ends: Timestamp::BOOT,
            last_birth: Timestamp::BOOT,
            calm_since: Timestamp::BOOT,
        }
    }
}

impl WakeLimit {
    /// Whether a record of a mapping, a fork or an exit is to wake the pump.
    pub fn heeds_side_band(&self) -> bool {
        self.side_band_wakes < SIDE_BAND_WAKES
    }

    /// Takes what one drain has read.
    pub fn observe(&mut self, events: &[Timed], has_novel_sample: bool, now: Timestamp) {
        if now >= self.second_ends {
            self.second_ends = now + Duration::from_secs(1);
            self.side_band_wakes = 0;
        }
        let mut has_side_band = false;
        for timed in events {
            match timed.event {
                Event::Exec { .. } => self.last_birth = timed.time,
                Event::Fork { pid, parent, .. } if pid != parent => self.last_birth = timed.time,
                Event::Exit { .. } | Event::Map { .. } | Event::Fork { .. } | Event::Rename { .. } => {}
                _ => continue,
            }
            has_side_band = true;
        }
        let is_urgent = has_side_band && self.heeds_side_band() || has_novel_sample && self.novel_wakes_left > 0;
        self.side_band_wakes += u32::from(has_side_band);
        if has_novel_sample {
            self.novel_wakes_left = self.novel_wakes_left.saturating_sub(1);
            self.calm_since = now;
        } else if now - self.calm_since >= CALM {
            self.novel_wakes_left = NOVEL_WAKES.min(self.novel_wakes_left + EARNED_BY_CALM);
            self.calm_since = now;
        }
        self.pace = if self.novel_wakes_left > 0 && self.heeds_side_band() {
            Pace { is_urgent, ..Pace::ANY }
        } else {
            let drain_interval = LONGEST_TICK.min((now - self.last_birth) / FEWEST_TICKS);
            Pace { drain_interval, has_alarms: false, is_urgent }
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(milliseconds: u64) -> Timestamp {
        Timestamp::BOOT + Duration::from_secs(1000) + Duration::from_millis(milliseconds)
    }

    #[test]
    fn exits_are_urgent_until_they_are_many() {
        let mut wake_limit = WakeLimit::default();
        let mut after = |time, exits| {
            let events: Vec<Timed> = (0..exits).map(|tid| Event::Exit { pid: 1, tid }.at(at(time))).collect();
            wake_limit.observe(&events, false, at(time));
            wake_limit.pace
        };
        assert_eq!((0..30).filter(|time| after(*time, 1).is_urgent).count(), 10);
        assert_eq!([after(900, 0).has_alarms, after(1000, 0).has_alarms], [false, true]);
    }

    #[test]
    fn ticks_are_short_again_after_a_new_process_but_not_after_a_new_thread() {
        let mut wake_limit = WakeLimit { novel_wakes_left: 0, ..WakeLimit::default() };
        let mut after_fork = |pid| {
            wake_limit.observe(&[Event::Fork { pid, tid: 2, parent: 1, parent_tid: 1 }.at(at(0))], true, at(100));
            wake_limit.pace.drain_interval
        };
        assert_eq!([after_fork(1), after_fork(2)], [LONGEST_TICK, Duration::from_millis(1)]);
    }

    #[test]
    fn novel_samples_are_urgent_until_they_are_the_rule_and_again_after_a_calm() {
        let mut wake_limit = WakeLimit::default();
        let mut after = |time, is_novel| {
            wake_limit.observe(&[], is_novel, at(time));
            wake_limit.pace
        };
        assert_eq!((0..80).filter(|count| after(10 * count, true).is_urgent).count(), 50);
        assert_eq!(after(900, true).drain_interval, LONGEST_TICK);
        assert!(after(1000, false).has_alarms && after(1010, true).is_urgent);
    }
}
