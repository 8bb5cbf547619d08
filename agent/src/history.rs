//! What the signal handler remembers of each thread. Threads that share a slot only make it more careful.
#![deny(clippy::indexing_slicing, clippy::panic)]

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

const SLOTS: usize = 1024;
/// A walk gives its root one vote, and takes [`OBJECTION`] from any other.
const MAX_VOTES: u64 = 4096;
const OBJECTION: u64 = 16;
/// The votes that a root needs. Until it has them, each stack is copied for the walker.
const QUORUM: u64 = 200;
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
    /// A walk that has gone astray ends early and gives no sign, but it does not end where nearly all do. A majority is not
    /// enough: on JDK 8 a hundred walks in a row, also a recording's first, can end at one method handle.
    pub fn has_usual_root(&self, root: usize) -> bool {
        let votes = self.votes.load(Relaxed);
        if votes == 0 {
            self.root.store(root, Relaxed);
        }
        if self.root.load(Relaxed) != root {
            self.votes.store(votes.saturating_sub(OBJECTION), Relaxed);
            return false;
        }
        self.votes.store((votes + 1).min(MAX_VOTES), Relaxed);
        votes >= 2
    }

    /// Until it is, the walker's frames come first.
    pub fn is_root_settled(&self) -> bool {
        self.votes.load(Relaxed) > QUORUM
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

    const MAIN: usize = 1;
    const ASTRAY: usize = 2;

    fn believed(past: &Past, root: usize, walks: usize) -> usize {
        (0..walks).filter(|_| past.has_usual_root(root) && past.is_root_settled()).count()
    }

    #[test]
    fn runs_of_short_walks_are_not_believed_even_if_they_are_the_most() {
        let past = Past::default();
        for _ in 0..100 {
            assert_eq!(believed(&past, ASTRAY, 150), 0);
            believed(&past, MAIN, 50);
        }
    }

    #[test]
    fn a_root_outlasts_a_few_short_walks_but_not_a_new_one() {
        let past = Past::default();
        believed(&past, MAIN, 1000);
        assert_eq!([believed(&past, ASTRAY, 10), believed(&past, MAIN, 10)], [0, 10]);
        assert!(believed(&past, 3, 1000) > 600);
    }
}
