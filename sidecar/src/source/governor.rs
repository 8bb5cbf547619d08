//! Chooses an event's period while it runs, so that it costs little and misses nothing.

use std::time::Duration;

use super::brief_tasks::BriefTasks;
use super::period::{Thinner, out_of_step, samples_in};
use super::{Event, Rate, Request};
use crate::core::advice::Advice;
use crate::core::model::{Timestamp, nanos};
use crate::core::process::kernel_setting;

/// While there are brief tasks a clock runs at this period, and the surplus samples are dropped at random.
const FOR_BRIEF_TASKS: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tempo {
    Usual,
    /// A clock runs faster than was asked, to see brief tasks.
    Fast,
}

/// The events, or nanoseconds of a clock, between samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Period {
    pub events: u64,
    pub tempo: Tempo,
}

impl Period {
    fn usual(events: u64) -> Self {
        Self { events, tempo: Tempo::Usual }
    }

    pub fn fast(length: Duration) -> Self {
        Self { events: nanos(length), tempo: Tempo::Fast }
    }

    /// What a task's first sample stands for. A brief task's time after its last sample is half a period on average,
    /// and would go uncounted.
    pub fn with_tail(self) -> Self {
        match self.tempo {
            Tempo::Usual => self,
            Tempo::Fast => Self { events: self.events + self.events / 2, ..self },
        }
    }
}

struct Clock {
    wanted: Duration,
    /// Of a period that the kernel would not throttle, with two samples to spare in each tick, by which it counts.
    shortest: Duration,
    usual: Period,
    /// The usual one, if that is fast enough.
    for_brief_tasks: Period,
    thinner: Thinner,
    brief_tasks: BriefTasks,
}

/// Keeps a counted event below so many samples a second.
struct Budget {
    per_second: u64,
    since: Timestamp,
    events: u64,
    longest_period: u64,
}

enum Policy {
    Fixed,
    Clock(Box<Clock>),
    Budget(Budget),
}

pub struct Governor {
    policy: Policy,
    period: Period,
}

/// A period with a factor in common with a loop's number of events would see only some of them.
fn next_prime(from: u64) -> u64 {
    let is_prime = |number: &u64| {
        (2..).take_while(|factor| factor * factor <= *number).all(|factor| !number.is_multiple_of(factor))
    };
    (from..).find(is_prime).unwrap_or(from)
}

impl Clock {
    /// `most` is the rate at which the kernel throttles.
    fn new(wanted: Duration, most: i64) -> Self {
        let usual = Period::usual(nanos(out_of_step(wanted)));
        let shortest = Duration::from_secs(1) / (most - 2000).max(most / 3).clamp(1, u32::MAX.into()) as u32;
        let fast = Period::fast(out_of_step(FOR_BRIEF_TASKS.max(shortest)));
        let for_brief_tasks = if fast.events < usual.events { fast } else { usual };
        Self {
            wanted,
            shortest,
            usual,
            for_brief_tasks,
            thinner: Thinner::default(),
            brief_tasks: BriefTasks::new(wanted),
        }
    }

    fn weigh(&mut self, period: Period) -> u64 {
        let length = Duration::from_nanos(period.events);
        self.brief_tasks.add_cpu_time(length);
        match period.tempo {
            Tempo::Usual => samples_in(length, self.wanted),
            Tempo::Fast => self.thinner.samples_in(length, self.wanted),
        }
    }

    fn advise(&mut self, now: Timestamp) -> Period {
        self.brief_tasks.forget_long_lived(now);
        if self.brief_tasks.has_run(now) { self.for_brief_tasks } else { self.usual }
    }
}

impl Budget {
    fn advise(&mut self, period: u64, now: Timestamp) -> Option<Period> {
        let elapsed = (now - self.since).max(Duration::from_millis(1));
        let allowed = self.per_second as f64 * elapsed.as_secs_f64();
        // A burst may use a quarter of a second's samples at once.
        let is_over = self.events / period > self.per_second / 4 + allowed as u64;
        if !is_over && elapsed < Duration::from_millis(500) {
            return None;
        }
        let fitting = ((self.events as f64 / allowed) as u64).saturating_add(1).min(1 << 32);
        self.since = now;
        self.events = 0;
        (is_over || fitting * 3 <= period).then(|| Period::usual(next_prime(fitting)))
    }
}

impl Governor {
    pub fn new(request: &Request, now: Timestamp) -> Self {
        if let Some(wanted) = request.clock_period() {
            let clock = Clock::new(wanted, kernel_setting("perf_event_max_sample_rate").unwrap_or(i64::MAX));
            return Self { period: clock.usual, policy: Policy::Clock(Box::new(clock)) };
        }
        match request.rate {
            Rate::Period(events) => Self { policy: Policy::Fixed, period: Period::usual(events) },
            Rate::Frequency(_) => Self { policy: Policy::Fixed, period: Period::usual(1) },
            Rate::AtMost(per_second) => {
                let budget = Budget { per_second, since: now, events: 0, longest_period: 1 };
                Self { policy: Policy::Budget(budget), period: Period::usual(1) }
            }
        }
    }

    pub fn period(&self) -> Period {
        self.period
    }

    /// Whether the period will stay as it is for as long as nothing happens.
    pub fn is_at_rest(&self) -> bool {
        match self.policy {
            Policy::Fixed => true,
            Policy::Clock(_) => self.period.tempo == Tempo::Usual,
            Policy::Budget(_) => self.period.events == 1,
        }
    }

    /// The weight of a sample that was taken at `period`. It is 0 for one to drop.
    pub fn weigh(&mut self, period: Period) -> u64 {
        match &mut self.policy {
            Policy::Fixed => period.events,
            Policy::Clock(clock) => clock.weigh(period),
            Policy::Budget(budget) => {
                budget.events += period.events;
                period.events
            }
        }
    }

    /// How many of so many samples would have been kept, had each been taken at `period`.
    pub fn wanted_of(&self, count: u64, period: Period) -> u64 {
        match &self.policy {
            Policy::Clock(clock) => count.saturating_mul(period.events).div_ceil(nanos(clock.wanted)),
            Policy::Fixed | Policy::Budget(_) => count,
        }
    }

    pub fn observe(&mut self, event: &Event, time: Timestamp) {
        match (&mut self.policy, event) {
            (Policy::Clock(clock), _) => clock.brief_tasks.observe(event, time),
            (Policy::Budget(budget), Event::Lost { count, .. }) => budget.events += count * self.period.events,
            _ => {}
        }
    }

    /// Whether a clock may run at this period.
    pub fn allows(&self, period: Duration) -> bool {
        matches!(&self.policy, Policy::Clock(clock) if period >= clock.shortest)
    }

    /// `None` unless the event is a clock.
    pub fn brief_tasks(&self) -> Option<&BriefTasks> {
        match &self.policy {
            Policy::Clock(clock) => Some(&clock.brief_tasks),
            Policy::Fixed | Policy::Budget(_) => None,
        }
    }

    /// A better period than the present one, if there is one.
    pub fn advise(&mut self, now: Timestamp) -> Option<Period> {
        let best = match &mut self.policy {
            Policy::Fixed => return None,
            Policy::Clock(clock) => clock.advise(now),
            Policy::Budget(budget) => budget.advise(self.period.events, now)?,
        };
        (best != self.period).then_some(best)
    }

    pub fn adopt(&mut self, period: Period) {
        self.period = period;
        if let Policy::Budget(budget) = &mut self.policy {
            budget.longest_period = budget.longest_period.max(period.events);
        }
    }

    /// Tells if a budget has left any event without a sample.
    pub fn note_on_period(&self, name: &str) -> Option<Advice> {
        let Policy::Budget(Budget { longest_period: period @ 2.., .. }) = self.policy else { return None };
        let cause = format!("`{name}` was frequent, so as few as 1 in {period} was sampled, and weighs for the others");
        Some(Advice::new(
            cause,
            "if none is lost and it is the only event, -F gives more stacks and -c 1 all; for waits, use -e offcpu",
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::source::perf_event::PerfEvent;

    fn at(milliseconds: u64) -> Timestamp {
        Timestamp::BOOT + Duration::from_millis(milliseconds)
    }

    #[test]
    fn the_period_follows_the_rate_up_and_down() {
        let mut governor = Governor::new(&Request::new(0, PerfEvent::switches(), Rate::AtMost(1000)), at(0));
        for _ in 0..1000 {
            governor.weigh(Period::usual(1));
        }
        assert_eq!(governor.advise(at(10)), Some(Period::usual(101)));
        governor.adopt(Period::usual(101));
        assert_eq!([governor.advise(at(20)), governor.advise(at(1000))], [None, Some(Period::usual(1))]);
    }

    #[test]
    fn a_fast_clock_stays_below_the_rate_at_which_the_kernel_throttles() {
        let hertz = |most| 1_000_000_000 / Clock::new(Duration::from_millis(10), most).for_brief_tasks.events;
        assert!(hertz(100_000) > 1000 && (300..400).contains(&hertz(1000)) && hertz(100) < 110);
    }

    #[test]
    fn a_clock_runs_fast_while_brief_tasks_come_and_go() {
        let mut governor = Governor::new(&Request::new(0, PerfEvent::clock(), Rate::Period(10_000_000)), at(0));
        for pid in 1..=3 {
            assert_eq!(governor.advise(at(100)), None);
            governor.observe(&Event::Fork { pid, tid: pid, parent: 9, parent_tid: 9 }, at(90));
            governor.observe(&Event::Exit { pid, tid: pid }, at(95));
        }
        let fast = governor.advise(at(100)).unwrap();
        assert!(fast.tempo == Tempo::Fast && fast.events < 1_000_000);
        governor.adopt(fast);
        assert_eq!(governor.advise(at(3000)), None);
        assert_eq!(governor.advise(at(3100)).map(|period| period.tempo), Some(Tempo::Usual));
    }
}
