//! Samples tasks that live for less than a millisecond, at a cost that does not show.
//!
//! A task's inherited clock starts with a full period (`inherit_event` in kernel/events/core.c), so what the task does
//! after its last sample is never seen. Only a clock of about 10 kHz sees most of a brief process, and that would slow
//! it by a third. So such a clock runs in short bursts, and each of its samples stands for the pause that follows too:
//!
//! ```text
//! |##|                  |##|              |##|
//! open and close        the next is due when the time so far is covered, give or take
//! ```

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use crate::core::model::{Timestamp, nanos};
use crate::core::source::period::out_of_step;

const PERIOD: Duration = Duration::from_micros(100);
/// A wanted period below this needs no bursts.
pub const SHORTEST_SERVED: Duration = PERIOD.saturating_mul(5);
const BURST: Duration = Duration::from_millis(2);
/// The clock runs for at least this part of the time, and takes at least three samples for each wanted one.
const MAX_SPACING: u32 = 10;
/// If we are held up for longer, the ordinary clock's samples count again.
const MAX_DELAY: Duration = Duration::from_millis(100);
const REMEMBERED: usize = 16;

pub fn period() -> Duration {
    out_of_step(PERIOD)
}

/// When the fast clock runs. It does no I/O.
pub struct Schedule {
    period: Duration,
    /// All time, over the time for which the clock runs.
    spacing: u32,
    /// The latest, oldest first. The last may still be open, and then ends as late as it may.
    bursts: VecDeque<Range<Timestamp>>,
    is_open: bool,
    /// The time that the bursts so far stand for.
    covered: Range<Timestamp>,
    next_switch: Timestamp,
}

impl Schedule {
    pub fn new(period: Duration, wanted: Duration, now: Timestamp) -> Self {
        Self {
            period,
            spacing: (wanted.div_duration_f64(3 * PERIOD) as u32).clamp(2, MAX_SPACING),
            bursts: VecDeque::new(),
            is_open: false,
            covered: now..now,
            next_switch: now,
        }
    }

    pub fn next_switch(&self) -> Timestamp {
        self.next_switch
    }

    pub fn is_open(&self) -> bool {
        self.is_open
    }

    /// Notes that the clock was turned on or off, which took the time `during`.
    pub fn switch(&mut self, during: Range<Timestamp>) {
        let cost = during.end - during.start;
        let time = during.start + cost / 2;
        self.is_open = !self.is_open;
        if self.is_open {
            if time > self.covered.end + MAX_DELAY {
                self.covered = time..time;
            }
            if self.bursts.len() == REMEMBERED {
                self.bursts.pop_front();
            }
            self.bursts.push_back(time..time + MAX_DELAY);
            self.next_switch = time + (10 * cost).clamp(BURST, MAX_DELAY / 2);
        } else if let Some(burst) = self.bursts.back_mut() {
            burst.end = burst.end.min(time);
            let stands_for = (burst.end - burst.start) * self.spacing;
            self.covered.end += stands_for;
            let pause = stands_for - (burst.end - burst.start);
            self.next_switch = self.covered.end - pause / 2 + Duration::from_nanos(fastrand::u64(..=nanos(pause)));
        }
    }

    /// The time that a sample of the fast clock stands for.
    pub fn weight(&self) -> Duration {
        self.period * self.spacing
    }

    /// The same, or 0 for a sample from outside the bursts.
    pub fn weigh(&self, time: Timestamp) -> Duration {
        if self.bursts.iter().any(|burst| burst.contains(&time)) { self.weight() } else { Duration::ZERO }
    }

    /// Whether the bursts account for this time, so that the ordinary clock must not.
    pub fn covers(&self, time: Timestamp) -> bool {
        let grace = if self.is_open { MAX_DELAY * self.spacing } else { MAX_DELAY };
        (self.covered.start..self.covered.end + grace).contains(&time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn late_switches_still_add_up_to_the_time_that_has_passed() {
        fastrand::seed(1);
        let (mut time, length) = (Timestamp::BOOT, Duration::from_secs(20));
        let mut schedule = Schedule::new(period(), Duration::from_millis(10), time);
        let [mut counted, mut running, mut delay] = [Duration::ZERO; 3];
        while time < Timestamp::BOOT + length {
            if time >= schedule.next_switch() + delay {
                schedule.switch(time..time);
                delay = Duration::from_nanos(fastrand::u64(..3_000_000));
            }
            counted += schedule.weigh(time);
            if schedule.is_open() {
                running += schedule.period;
            }
            assert!(schedule.covers(time));
            time += schedule.period;
        }
        assert!(counted.abs_diff(length).as_millis() < 100 && running.as_millis() < 2100, "{counted:?} {running:?}");
        assert!(!schedule.covers(time + Duration::from_secs(2)));
    }
}
