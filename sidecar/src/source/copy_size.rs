//! Chooses how much stack the kernel copies.
//!
//! The kernel does not know where a stack ends, and a whole copy takes several microseconds of the target's time. At
//! high rates that is half of all the cost. So while every stack is shallow the copy is made smaller, and the first
//! that does not fit, which is marked as truncated, brings the full size back.

use std::time::Duration;

use crate::core::model::Timestamp;

const PAGE: usize = 4096;
/// Stacks must have been shallow for so many samples and so long.
const FIRST_SAMPLES: u64 = 2000;
const FIRST_TIME: Duration = Duration::from_millis(500);
/// After each mistake it takes so much more, so that few stacks are ever cut.
const BACKOFF: u32 = 8;

pub struct CopySize {
    full: u32,
    size: u32,
    needed_samples: u64,
    needed_time: Duration,
    /// Since `since`.
    samples: u64,
    deepest: usize,
    since: Timestamp,
}

impl CopySize {
    pub fn new(full: u32, now: Timestamp) -> Self {
        Self {
            full,
            size: full,
            needed_samples: FIRST_SAMPLES,
            needed_time: FIRST_TIME,
            samples: 0,
            deepest: 0,
            since: now,
        }
    }

    pub fn observe(&mut self, stack_bytes: usize) {
        self.samples += 1;
        self.deepest = self.deepest.max(stack_bytes);
    }

    pub fn is_reduced(&self) -> bool {
        self.size < self.full
    }

    /// A better size than the present one, if there is one.
    pub fn advise(&mut self, now: Timestamp) -> Option<u32> {
        if self.is_reduced() {
            return (self.deepest >= self.size as usize).then_some(self.full);
        }
        let fitting = (self.deepest * 5 / 4 + 2 * PAGE) as u32 & !(PAGE as u32 - 1);
        if fitting > self.full / 2 {
            self.adopt(self.full, now);
            return None;
        }
        (self.samples >= self.needed_samples && now - self.since >= self.needed_time).then_some(fitting)
    }

    pub fn adopt(&mut self, size: u32, now: Timestamp) {
        if size > self.size {
            self.needed_samples = self.needed_samples.saturating_mul(BACKOFF.into());
            self.needed_time = self.needed_time.saturating_mul(BACKOFF);
        }
        self.size = size;
        self.samples = 0;
        self.deepest = 0;
        self.since = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_copy_shrinks_on_proof_and_grows_on_the_first_doubt() {
        let mut time = Timestamp::BOOT;
        let mut copy = CopySize::new(65528, time);
        let mut after_a_second_of = |stack_bytes| {
            for _ in 0..2500 {
                copy.observe(stack_bytes);
            }
            time += Duration::from_secs(1);
            copy.advise(time).inspect(|size| copy.adopt(*size, time))
        };
        let sizes = [30_000, 9000, 16_000, 16 << 10, 4000].map(&mut after_a_second_of);
        assert_eq!(sizes, [None, Some(16 << 10), None, Some(65528), None]);
        assert_eq!((0..9).position(|_| after_a_second_of(4000) == Some(12 << 10)), Some(5));
    }
}
