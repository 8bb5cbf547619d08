//! A limit on the memory that many things take together. A limit for each would not do: a target can have any
//! number of files, and a compressed megabyte can claim a gigabyte.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// Bytes that are shared out, on any thread.
pub struct Budget {
    limit: u64,
    taken: AtomicU64,
}

/// Dropping it gives its bytes back.
pub struct Lease {
    budget: &'static Budget,
    bytes: u64,
}

impl Budget {
    /// `limit` is in bytes.
    pub const fn new(limit: u64) -> Self {
        Self { limit, taken: AtomicU64::new(0) }
    }

    /// The limit, for messages.
    pub fn megabytes(&self) -> u64 {
        self.limit >> 20
    }

    /// `None` if so many bytes are not left.
    pub fn take(&'static self, bytes: u64) -> Option<Lease> {
        let grown = |taken: u64| taken.checked_add(bytes).filter(|total| *total <= self.limit);
        self.taken.fetch_update(Relaxed, Relaxed, grown).ok().map(|_| Lease { budget: self, bytes })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.budget.taken.fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_total_is_limited_and_what_is_given_back_serves_again() {
        static SMALL: Budget = Budget::new(100);
        let first = SMALL.take(60);
        assert!(first.is_some() && SMALL.take(60).is_none() && SMALL.take(u64::MAX).is_none());
        drop(first);
        assert!(SMALL.take(100).is_some());
    }
}
