//! How long a ring may be left alone, judged by how fast it has filled of late.

use crate::target::{MILLISECOND, SECOND};

/// A ring should not get fuller than this part of it, so that a burst or a late drain still fits.
pub const HEADROOM: usize = 5;
/// A shorter time between two drains says little of the rate.
const SHORTEST: u64 = 5 * MILLISECOND;
const MEMORY: u64 = SECOND;

pub struct Pace {
    size: usize,
    last_drain: u64,
    /// The least of late, and until when it counts.
    patience: u64,
    until: u64,
}

impl Pace {
    pub fn new(size: usize, now: u64) -> Self {
        Self { size, last_drain: now, patience: 0, until: now + MEMORY }
    }

    pub fn observe(&mut self, bytes: usize, now: u64) {
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.last_drain, now)).max(SHORTEST);
        let patience = elapsed.saturating_mul((self.size / HEADROOM) as u64) / bytes.max(1) as u64;
        if patience < self.patience {
            (self.patience, self.until) = (patience, now + MEMORY);
        } else if now >= self.until {
            // One quiet moment is no proof.
            (self.patience, self.until) =
                (patience.min(self.patience.saturating_mul(2).max(4 * SHORTEST)), now + MEMORY);
        }
    }

    pub fn patience(&self) -> u64 {
        self.patience
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patience_falls_at_once_and_comes_back_slowly() {
        let (mut pace, mut now) = (Pace::new(5000, 0), 0);
        let mut after = |drains: usize, bytes| {
            for _ in 0..drains {
                now += 10 * MILLISECOND;
                pace.observe(bytes, now);
            }
            pace.patience() / MILLISECOND
        };
        let steps = [(99, 250), (1, 250), (300, 250), (1, 5000), (99, 0), (1, 0)];
        assert_eq!(steps.map(|(drains, bytes)| after(drains, bytes)), [0, 20, 40, 2, 2, 20]);
    }
}
