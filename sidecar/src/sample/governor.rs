//! Chooses an event's period while it runs, so that it costs little and misses nothing.

use rustc_hash::FxHashMap;

use super::Event;
use super::period::{Thinner, out_of_step, samples_in};
use crate::target::{MILLISECOND, Pid, SECOND};

/// A new thread starts with a full period, so one that lives for less is never sampled. While there are such,
/// the clock runs at this period and the surplus samples are dropped at random.
const FOR_BRIEF_TASKS: u64 = MILLISECOND;
const BRIEF_TASKS: u32 = 3;
const CALM: u64 = 3 * SECOND;
/// At that period each task still loses half a millisecond. That calls for bursts once so many tasks in a row have
/// ended within so long, and have had less CPU time each than this.
const CROWD: (u64, u64) = (10, SECOND / 4);
const CPU_FOR_EACH_TASK: u64 = 8 * MILLISECOND;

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
    /// The clock's periods for usual times and for brief tasks.
    usual_period: u64,
    brief_period: u64,
    thinner: Thinner,
    crowd: Crowd,
    last_crowd: Option<u64>,
    /// How many threads have ended within a millisecond of their start.
    pub fleeting_threads: u64,
}

/// Brief tasks that have ended one after the other, and the CPU time that was sampled meanwhile.
#[derive(Default)]
struct Crowd {
    since: u64,
    tasks: u64,
    nanoseconds: u64,
}

/// A period with a factor in common with a loop's number of events would see only some of them.
fn next_prime(from: u64) -> u64 {
    (from..)
        .find(|number| (2..).take_while(|factor| factor * factor <= *number).all(|factor| number % factor != 0))
        .unwrap_or(from)
}

impl Governor {
    pub fn new(rate: Rate, is_clock: bool, now: u64) -> Self {
        let period = match rate {
            Rate::Period(wanted) if is_clock => out_of_step(wanted),
            Rate::Period(period) => period,
            _ => 1,
        };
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
            usual_period: period,
            brief_period: period.min(out_of_step(FOR_BRIEF_TASKS)),
            thinner: Thinner::default(),
            crowd: Crowd::default(),
            last_crowd: None,
            fleeting_threads: 0,
        }
    }

    /// The weight of a sample that was taken at `period`. It is 0 for one to drop.
    pub fn weigh(&mut self, period: u64) -> u64 {
        self.events += period;
        self.crowd.nanoseconds = self.crowd.nanoseconds.saturating_add(period);
        match self.rate {
            Rate::Period(wanted) if self.is_clock && period == self.usual_period => samples_in(period, wanted),
            Rate::Period(wanted) if self.is_clock => self.thinner.samples_in(period, wanted),
            _ => period,
        }
    }

    /// What a brief task's first sample stands for. The time after its last sample is half a period on average, and
    /// would go uncounted.
    pub fn with_tail(&self, period: u64) -> u64 {
        if self.is_clock && period != self.usual_period { period + period / 2 } else { period }
    }

    /// How many of so many samples would have been kept, had each stood for `period`.
    pub fn wanted_of(&self, count: u64, period: u64) -> u64 {
        match self.rate {
            Rate::Period(wanted) if self.is_clock => count.saturating_mul(period).div_ceil(wanted),
            _ => count,
        }
    }

    pub fn observe(&mut self, event: &Event, time: u64) {
        match (event, self.rate) {
            (Event::Lost(_, count), _) => self.events += count * self.period,
            (Event::Fork { tid, .. }, Rate::Period(_)) if self.is_clock => _ = self.births.insert(*tid, time),
            // Events that wait for an `exec` have not seen the fork.
            (Event::Name { tid, exec: true, .. }, Rate::Period(_)) if self.is_clock => {
                self.births.entry(*tid).or_insert(time);
            }
            (Event::Exit { pid, tid }, Rate::Period(period)) => {
                let lifetime = self.births.remove(tid).map_or(u64::MAX, |birth| time.saturating_sub(birth));
                self.fleeting_threads += u64::from(pid != tid && lifetime < FOR_BRIEF_TASKS);
                if lifetime < period.saturating_mul(5) {
                    self.brief = if time < self.last_brief + SECOND { self.brief + 1 } else { 1 };
                    self.last_brief = time;
                    self.join_crowd(time);
                }
            }
            _ => {}
        }
    }

    fn join_crowd(&mut self, time: u64) {
        if time > self.crowd.since + CROWD.1 {
            self.crowd = Crowd { since: time, ..Crowd::default() };
        }
        self.crowd.tasks += 1;
        if self.crowd.tasks >= CROWD.0 && self.crowd.nanoseconds < self.crowd.tasks * CPU_FOR_EACH_TASK {
            self.last_crowd = Some(time);
        }
    }

    /// Whether tasks come and go so quickly that only a far faster clock would see them.
    pub fn wants_bursts(&self, now: u64) -> bool {
        self.last_crowd.is_some_and(|time| now < time + CALM)
    }

    /// A better period than the present one, if there is one.
    pub fn advise(&mut self, now: u64) -> Option<u64> {
        let elapsed = now.saturating_sub(self.since).max(MILLISECOND);
        let better = match self.rate {
            Rate::Period(period) if self.is_clock => {
                self.births.retain(|_, birth| now < *birth + 5 * period + SECOND / 10);
                let has_brief = self.brief >= BRIEF_TASKS && now < self.last_brief + CALM;
                Some(if has_brief { self.brief_period } else { self.usual_period })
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
