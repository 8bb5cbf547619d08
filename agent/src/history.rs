//! What the signal handler remembers of each thread. Threads that share a slot only make it more careful.
#![deny(clippy::indexing_slicing, clippy::panic)]

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

const SLOTS: usize = 1024;
/// A thread that has a new root for good is believed after at most so many samples. On JDK 8 every walk can stop at the
/// same method handle for as long as its call lasts, which must not pass for a new root.
const MAX_VOTES: u64 = 4096;
/// A stack with more frames is cheaper to copy than to walk, by far.
const DEEP: usize = 256;

#[derive(Default)]
pub struct Past {
    /// The size at which its stack is likely to be deep, or 0.
    deep_size: AtomicUsize,
    root: AtomicUsize,
    votes: AtomicU64,
    last_cost: AtomicU64,
    rests_until: AtomicU64,
}

pub struct History(Box<[Past]>);

impl History {
    pub fn new() -> Self {
        Self(std::iter::repeat_with(Past::default).take(SLOTS).collect())
    }

    pub fn of(&self, tid: u32) -> Option<&Past> {
        self.0.get(tid as usize % SLOTS)
    }
}

impl Past {
    /// A walk that has gone astray ends early and gives no sign, but it does not end where most do.
    pub fn has_usual_root(&self, root: usize) -> bool {
        let votes = self.votes.load(Relaxed);
        if votes == 0 {
            self.root.store(root, Relaxed);
        }
        let is_usual = self.root.load(Relaxed) == root;
        self.votes.store(if is_usual { (votes + 1).min(MAX_VOTES) } else { votes.saturating_sub(1) }, Relaxed);
        is_usual && votes >= 2
    }

    pub fn count_frames(&self, frames: usize, stack_size: Option<usize>) {
        if frames > DEEP {
            self.deep_size.store(stack_size.map_or(0, |size| size / frames * DEEP), Relaxed);
        }
    }

    pub fn is_deep(&self, stack_size: usize) -> bool {
        (1..=stack_size).contains(&self.deep_size.load(Relaxed))
    }

    /// A walk of a deep stack can take longer than the period, and the thread would never get out of the handler.
    /// So it runs for as long as it was held. One slow walk does not count, as the thread may have been preempted.
    pub fn count_walk(&self, start: u64, end: u64) {
        let cost = end.saturating_sub(start);
        self.rests_until.store(end.saturating_add(self.last_cost.swap(cost, Relaxed).min(cost)), Relaxed);
    }

    pub fn is_resting(&self, now: u64) -> bool {
        now < self.rests_until.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_of_short_walks_is_no_new_root_but_a_lasting_one_is() {
        let (past, main, astray) = (Past::default(), 1, 2);
        let believed = |root, samples| (0..samples).filter(|_| past.has_usual_root(root)).count();
        assert_eq!(believed(main, 2000), 1998);
        assert_eq!(believed(astray, 1000), 0);
        assert_eq!(believed(main, 10_000), 10_000);
        assert_eq!(believed(astray, MAX_VOTES + 10), 8);
    }
}
