//! Chooses how much stack the kernel copies.
//!
//! The kernel does not know where a stack ends, and a whole copy takes several microseconds of the target's time. At
//! high rates that is half of all the cost. So while every stack is shallow the copy is made smaller, and the first
//! that does not fit, which is marked as truncated, brings the full size back.

use crate::target::SECOND;

const PAGE: usize = 4096;
/// Stacks must have been shallow for so many samples and so long.
const FIRST_PROOF: (u64, u64) = (2000, SECOND / 2);
/// After each mistake it takes so much more, so that few stacks are ever cut.
const DISTRUST: u64 = 8;

pub struct CopySize {
    full: u32,
    size: u32,
    proof: (u64, u64),
    /// Since `since`.
    samples: u64,
    deepest: usize,
    since: u64,
}

impl CopySize {
    pub fn new(full: u32, now: u64) -> Self {
        Self { full, size: full, proof: FIRST_PROOF, samples: 0, deepest: 0, since: now }
    }

    pub fn observe(&mut self, stack_bytes: usize) {
        (self.samples, self.deepest) = (self.samples + 1, self.deepest.max(stack_bytes));
    }

    pub fn is_reduced(&self) -> bool {
        self.size < self.full
    }

    /// A better size than the present one, if there is one.
    pub fn advise(&mut self, now: u64) -> Option<u32> {
        if self.is_reduced() {
            return (self.deepest >= self.size as usize).then_some(self.full);
        }
        let fitting = Some((self.deepest * 5 / 4 + 2 * PAGE) as u32 & !(PAGE as u32 - 1));
        let fitting = fitting.filter(|size| *size <= self.full / 2);
        if fitting.is_none() {
            self.adopt(self.full, now);
        }
        fitting.filter(|_| self.samples >= self.proof.0 && now.saturating_sub(self.since) >= self.proof.1)
    }

    pub fn adopt(&mut self, size: u32, now: u64) {
        if size > self.size {
            self.proof = (self.proof.0.saturating_mul(DISTRUST), self.proof.1.saturating_mul(DISTRUST));
        }
        (self.size, self.samples, self.deepest, self.since) = (size, 0, 0, now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_copy_shrinks_on_proof_and_grows_on_the_first_doubt() {
        let (mut copy, mut time) = (CopySize::new(65528, 0), 0);
        let mut after_a_second_of = |stack_bytes| {
            (0..2500).for_each(|_| copy.observe(stack_bytes));
            time += SECOND;
            copy.advise(time).inspect(|size| copy.adopt(*size, time))
        };
        let sizes = [30_000, 9000, 16_000, 16 << 10, 4000].map(&mut after_a_second_of);
        assert_eq!(sizes, [None, Some(16 << 10), None, Some(65528), None]);
        assert_eq!((0..9).position(|_| after_a_second_of(4000) == Some(12 << 10)), Some(5));
    }
}
