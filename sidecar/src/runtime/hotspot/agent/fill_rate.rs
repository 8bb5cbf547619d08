//! How long a ring may be left alone, judged by how fast it has filled of late.

use std::time::Duration;

use crate::core::model::{Timestamp, nanos};
use crate::core::source::HEADROOM;

/// A shorter time between two drains says little of the rate.
const SHORTEST: Duration = Duration::from_millis(5);
const MEMORY: Duration = Duration::from_secs(1);

pub struct FillRate {
    ring_size: usize,
    last_drain: Timestamp,
    /// The least of late, and until when it counts.
    drain_interval: Duration,
    until: Timestamp,
}

impl FillRate {
    pub fn new(ring_size: usize, now: Timestamp) -> Self {
        Self { ring_size, last_drain: now, drain_interval: Duration::ZERO, until: now + MEMORY }
    }

    pub fn observe(&mut self, bytes: usize, now: Timestamp) {
        let elapsed = (now - self.last_drain).max(SHORTEST);
        self.last_drain = now;
        let room = (self.ring_size / HEADROOM) as u64;
        let fitting = Duration::from_nanos(nanos(elapsed).saturating_mul(room) / bytes.max(1) as u64);
        if fitting < self.drain_interval || now >= self.until {
            // One quiet moment is no proof, so it only doubles.
            self.drain_interval = fitting.min(self.drain_interval.saturating_mul(2).max(4 * SHORTEST));
            self.until = now + MEMORY;
        }
    }

    pub fn drain_interval(&self) -> Duration {
        self.drain_interval
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_falls_at_once_and_comes_back_slowly() {
        let mut now = Timestamp::BOOT;
        let mut rate = FillRate::new(5000, now);
        let mut after = |drains: usize, bytes| {
            for _ in 0..drains {
                now += Duration::from_millis(10);
                rate.observe(bytes, now);
            }
            rate.drain_interval().as_millis()
        };
        let steps = [(99, 250), (1, 250), (300, 250), (1, 5000), (99, 0), (1, 0)];
        assert_eq!(steps.map(|(drains, bytes)| after(drains, bytes)), [0, 20, 40, 2, 2, 20]);
    }
}
