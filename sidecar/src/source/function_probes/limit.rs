//! Keeps probes from stalling their target. Each call traps into the kernel, sampled or not, so the only relief is to
//! take the probes out for a while. It does no I/O.

use std::time::Duration;

use crate::core::model::Timestamp;

/// At a microsecond or two each, these take about a twentieth of a core.
pub const CALLS_A_SECOND: u64 = 30_000;
/// So many may come at once.
const BURST: u64 = 300_000;
/// Probes come back once they could take so many calls. To take them out takes tens of milliseconds itself.
const WORTH_RESUMING: u64 = 60_000;

pub struct Limit {
    /// The calls that may still come. It is negative after more have.
    credit: f64,
    last_look: Timestamp,
    is_paused: bool,
    pub paused_for: Duration,
}

impl Limit {
    pub fn new(now: Timestamp) -> Self {
        Self { credit: BURST as f64, last_look: now, is_paused: false, paused_for: Duration::ZERO }
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// `calls` have come since the last look.
    pub fn observe(&mut self, calls: u64, now: Timestamp) {
        let elapsed = now - std::mem::replace(&mut self.last_look, now);
        if self.is_paused {
            self.paused_for += elapsed;
        }
        self.credit = (self.credit + elapsed.as_secs_f64() * CALLS_A_SECOND as f64).min(BURST as f64) - calls as f64;
        self.is_paused = self.credit < if self.is_paused { WORTH_RESUMING as f64 } else { 0.0 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hot_function_gets_its_share_of_calls_and_a_mild_one_all() {
        for (calls_a_tick, expected) in [(100, 2_000_000..2_000_001), (5000, 3_200_000..3_400_000)] {
            let (mut limit, mut seen) = (Limit::new(Timestamp::BOOT), 0);
            for tick in 1..=20_000 {
                let calls = if limit.is_paused() { 0 } else { calls_a_tick };
                seen += calls;
                limit.observe(calls, Timestamp::BOOT + Duration::from_millis(5 * tick));
            }
            assert!(expected.contains(&seen), "{seen}");
        }
    }
}
