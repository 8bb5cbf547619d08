//! Chooses an event's period while it runs, so that it costs little and misses nothing.

use rustc_hash::FxHashMap;

use super::Event;
use crate::target::{MILLISECOND, Pid, SECOND};

/// A new thread starts with a full period, so one that lives for less is never sampled. While there are such,
/// the clock runs at this period and the surplus samples are dropped at random.
const FOR_BRIEF_TASKS: u64 = MILLISECOND;
const BRIEF_TASKS: u32 = 3;
const CALM: u64 = 3 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rate {
    /// A sample for so many events, or nanoseconds of a clock.
    Period(u64),
    /// So many samples a second, by the kernel's own adjustment of a hardware counter's period.
    Frequency(u64),
    /// Every event, until that would be more than so many samples a second.
    AtMost(u64),
}

pub struct Governor {
    rate: Rate,
    is_clock: bool,
    pub period: u64,
    pub longest: u64,
    since: u64,
    events: u64,
    births: FxHashMap<Pid, u64>,
    brief: u32,
    last_brief: u64,
}

/// A period with a factor in common with a loop's number of events would see only some of them.
fn next_prime(from: u64) -> u64 {
    (from..)
        .find(|number| (2..).take_while(|factor| factor * factor <= *number).all(|factor| number % factor != 0))
        .unwrap_or(from)
}

impl Governor {
    pub fn new(rate: Rate, is_clock: bool, now: u64) -> Self {
        let period = if let Rate::Period(period) = rate { period } else { 1 };
        Self {
            rate,
            is_clock,
            period,
            longest: period,
            since: now,
            events: 0,
            births: FxHashMap::default(),
            brief: 0,
            last_brief: 0,
        }
    }

    /// The weight of a sample that was taken at `period`. It is 0 for one to drop.
    pub fn weigh(&mut self, period: u64) -> u64 {
        self.events += period;
        match self.rate {
            Rate::Period(wanted) if self.is_clock => (fastrand::u64(..wanted) < period).into(),
            _ => period,
        }
    }

    /// How many of so many samples would have been kept.
    pub fn wanted_of(&self, count: u64) -> u64 {
        match self.rate {
            Rate::Period(wanted) if self.is_clock => count.saturating_mul(self.period).div_ceil(wanted),
            _ => count,
        }
    }

    pub fn observe(&mut self, event: &Event, time: u64) {
        match (event, self.rate) {
            (Event::Lost(_, count), _) => self.events += count * self.period,
            (Event::Fork { tid, .. }, Rate::Period(_)) if self.is_clock => _ = self.births.insert(*tid, time),
            (Event::Exit { tid, .. }, Rate::Period(period)) => {
                let lifetime = self.births.remove(tid).map_or(u64::MAX, |birth| time.saturating_sub(birth));
                if lifetime < period.saturating_mul(5) {
                    self.brief = if time < self.last_brief + SECOND { self.brief + 1 } else { 1 };
                    self.last_brief = time;
                }
            }
            _ => {}
        }
    }

    /// A better period than the present one, if there is one.
    pub fn advise(&mut self, now: u64) -> Option<u64> {
        let elapsed = now.saturating_sub(self.since).max(MILLISECOND);
        let better = match self.rate {
            Rate::Period(period) if self.is_clock => {
                self.births.retain(|_, birth| now < *birth + 5 * period + SECOND / 10);
                let has_brief = self.brief >= BRIEF_TASKS && now < self.last_brief + CALM;
                Some(if has_brief { period.min(FOR_BRIEF_TASKS) } else { period })
            }
            Rate::AtMost(budget) => {
                // A burst may use a quarter of a second's samples at once.
                let is_over = self.events / self.period > budget / 4 + budget * elapsed / SECOND;
                if !is_over && elapsed < SECOND / 2 {
                    return None;
                }
                let fitting = (u128::from(self.events) * u128::from(SECOND) / u128::from(elapsed * budget)) as u64 + 1;
                (self.since, self.events) = (now, 0);
                (is_over || fitting * 3 <= self.period).then(|| next_prime(fitting.min(1 << 32)))
            }
            _ => None,
        };
        better.filter(|better| *better != self.period)
    }

    pub fn adopt(&mut self, period: u64) {
        (self.period, self.longest) = (period, self.longest.max(period));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_period_follows_the_rate_up_and_down() {
        let mut governor = Governor::new(Rate::AtMost(1000), false, 0);
        (0..1000).for_each(|_| _ = governor.weigh(1));
        assert_eq!(governor.advise(10 * MILLISECOND), Some(101));
        governor.adopt(101);
        assert_eq!([governor.advise(20 * MILLISECOND), governor.advise(SECOND)], [None, Some(1)]);
    }
}
