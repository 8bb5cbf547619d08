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

use crate::sample::period::out_of_step;
use crate::target::MILLISECOND;

const PERIOD: u64 = 100_000;
/// A wanted period below this needs no bursts.
pub const SHORTEST_SERVED: u64 = 5 * PERIOD;
const BURST: u64 = 2 * MILLISECOND;
/// The clock runs for at least this part of the time, and takes at least three samples for each wanted one.
const MAX_SPACING: u64 = 10;
/// If we are held up for longer, the ordinary clock's samples count again.
const MAX_DELAY: u64 = 100 * MILLISECOND;
const REMEMBERED: usize = 16;

pub fn period() -> u64 {
    out_of_step(PERIOD)
}

/// When the fast clock runs. It does no I/O.
pub struct Schedule {
    period: u64,
    /// All time, over the time for which the clock runs.
    spacing: u64,
    /// The latest, oldest first. The last may still be open, and then ends as late as it may.
    bursts: VecDeque<Range<u64>>,
    is_open: bool,
    /// The time that the bursts so far stand for.
    covered: Range<u64>,
    next_switch: u64,
}

impl Schedule {
    pub fn new(period: u64, wanted: u64, now: u64) -> Self {
        Self {
            period,
            spacing: (wanted / (3 * PERIOD)).clamp(2, MAX_SPACING),
            bursts: VecDeque::new(),
            is_open: false,
            covered: now..now,
            next_switch: now,
        }
    }

    pub fn next_switch(&self) -> u64 {
        self.next_switch
    }

    pub fn is_open(&self) -> bool {
        self.is_open
    }

    /// Notes that the clock was turned on or off, which took the time `during`.
    pub fn switch(&mut self, during: Range<u64>) {
        let (time, cost) = (during.start.midpoint(during.end), during.end - during.start);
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
            self.next_switch = self.covered.end.saturating_sub(pause / 2) + fastrand::u64(..=pause);
        }
    }

    /// The nanoseconds that a sample of the fast clock stands for.
    pub fn weight(&self) -> u64 {
        self.period * self.spacing
    }

    /// The same, or 0 for a sample from outside the bursts.
    pub fn weigh(&self, time: u64) -> u64 {
        if self.bursts.iter().any(|burst| burst.contains(&time)) { self.weight() } else { 0 }
    }

    /// Whether the bursts account for this time, so that the ordinary clock must not.
    pub fn covers(&self, time: u64) -> bool {
        let open = if self.is_open { MAX_DELAY * self.spacing } else { 0 };
        (self.covered.start..self.covered.end + open.max(MAX_DELAY)).contains(&time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::target::SECOND;

    #[test]
    fn late_switches_still_add_up_to_the_time_that_has_passed() {
        fastrand::seed(1);
        let (mut schedule, mut counted, mut running) = (Schedule::new(period(), 10 * MILLISECOND, 0), 0, 0);
        let mut delay = 0;
        for time in (0..20 * SECOND).step_by(schedule.period as usize) {
            if time >= schedule.next_switch() + delay {
                schedule.switch(time..time);
                delay = fastrand::u64(..3 * MILLISECOND);
            }
            counted += schedule.weigh(time);
            running += if schedule.is_open() { schedule.period } else { 0 };
            assert!(schedule.covers(time));
        }
        assert!(counted.abs_diff(20 * SECOND) < SECOND / 10 && running < 21 * SECOND / 10, "{counted} {running}");
        assert!(!schedule.covers(22 * SECOND));
    }
}
