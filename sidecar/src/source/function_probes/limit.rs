//! Keeps probes from stalling their target. Each call traps into the kernel, sampled or not, so the only relief is to
//! take the probes out for a while. It does no I/O.

use std::time::Duration;

use crate::core::model::Timestamp;

/// Of one core.
const SHARE: f64 = 0.1;
/// So much of the target's time may go at once.
const BURST: Duration = Duration::from_millis(500);
/// Probes come back once they could take so much. To take them out takes tens of milliseconds itself.
const WORTH_RESUMING: Duration = Duration::from_millis(100);

pub struct Limit {
    /// Of one call.
    cost: Duration,
    /// The seconds that probes may still take. It is negative after they have taken more.
    credit: f64,
    last_look: Timestamp,
    is_paused: bool,
    pub paused_for: Duration,
}

impl Limit {
    pub fn new(cost: Duration, now: Timestamp) -> Self {
        Self { cost, credit: BURST.as_secs_f64(), last_look: now, is_paused: false, paused_for: Duration::ZERO }
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    pub fn calls_a_second(&self) -> u64 {
        (SHARE / self.cost.as_secs_f64()) as u64
    }

    /// `calls` have come since the last look.
    pub fn observe(&mut self, calls: u64, now: Timestamp) {
        let elapsed = now - std::mem::replace(&mut self.last_look, now);
        if self.is_paused {
            self.paused_for += elapsed;
        }
        self.credit = (self.credit + elapsed.as_secs_f64() * SHARE).min(BURST.as_secs_f64());
        self.credit -= calls as f64 * self.cost.as_secs_f64();
        self.is_paused = self.credit < if self.is_paused { WORTH_RESUMING.as_secs_f64() } else { 0.0 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hot_function_gets_a_tenth_of_the_time_and_a_mild_one_all_its_calls() {
        for (micros, calls_a_tick, expected) in
            [(2, 100, 2_000_000..2_000_001), (2, 2500, 5_100_000..5_300_000), (20, 250, 510_000..530_000)]
        {
            let (mut limit, mut seen) = (Limit::new(Duration::from_micros(micros), Timestamp::BOOT), 0);
            for tick in 1..=20_000 {
                let calls = if limit.is_paused() { 0 } else { calls_a_tick };
                seen += calls;
                limit.observe(calls, Timestamp::BOOT + Duration::from_millis(5 * tick));
            }
            assert!(expected.contains(&seen), "{seen}");
        }
    }
}
