//! For how long what has been read of the VM's code and methods can be believed.
//!
//! Both are freed, and their places used again. From JDK 20 on code is freed only at the end of a collector's marking
//! (`ClassUnloadingContext::free_code_blobs`), which `CodeCache::_gc_epoch` counts. So are methods, unless classes have
//! been redefined. Between two markings, then, few checks are needed, and they are a third of the cost of a sample.

use std::time::Duration;

use crate::core::model::{Address, Memory, Timestamp};

const OF_CODE: Duration = Duration::from_millis(100);
const OF_METHODS: Duration = Duration::from_millis(250);
const BETWEEN_MARKINGS: Duration = Duration::from_secs(10);
/// A concurrent collector frees for a moment after its marking.
const AFTER_MARKING: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Expiry {
    usual: Duration,
    /// Nothing has been freed since then.
    calm_since: Timestamp,
}

impl Expiry {
    pub const OF_CODE: Self = Self { usual: OF_CODE, calm_since: Timestamp::NEVER };
    pub const OF_METHODS: Self = Self { usual: OF_METHODS, calm_since: Timestamp::NEVER };

    /// Whether what was read at `read_at` holds for a sample at `time`.
    #[inline]
    pub fn holds(self, read_at: Timestamp, time: Timestamp) -> bool {
        time < read_at + self.usual || read_at >= self.calm_since && time < read_at + BETWEEN_MARKINGS
    }
}

/// The counters are not in VMStructs, so a stripped VM has none.
pub struct Unloading {
    /// It is odd during a marking.
    epoch_at: Address,
    redefinitions_at: Address,
    epoch: Option<u64>,
    calm_since: Timestamp,
}

impl Unloading {
    pub fn new(epoch_at: Address, redefinitions_at: Address) -> Self {
        Self { epoch_at, redefinitions_at, epoch: None, calm_since: Timestamp::NEVER }
    }

    /// The expiry of code and that of methods, with `memory` as it is at `time`.
    pub fn observe(&mut self, memory: &dyn Memory, time: Timestamp) -> (Expiry, Expiry) {
        let epoch = memory.u64(self.epoch_at).filter(|epoch| epoch % 2 == 0);
        if epoch != self.epoch {
            self.epoch = epoch;
            self.calm_since = if epoch.is_some() { time + AFTER_MARKING } else { Timestamp::NEVER };
        }
        let mut of_methods = Expiry::OF_METHODS;
        if memory.u64(self.redefinitions_at) == Some(0) {
            of_methods.calm_since = self.calm_since;
        }
        (Expiry { calm_since: self.calm_since, ..Expiry::OF_CODE }, of_methods)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::model::Answers;

    fn at(seconds: u64) -> Timestamp {
        Timestamp::BOOT + Duration::from_secs(seconds)
    }

    #[test]
    fn a_reading_lasts_long_only_if_nothing_can_have_been_freed_since() {
        let mut unloading = Unloading::new(0, 8);
        let mut holds = |read_at, now, counters: [u64; 2]| {
            let mut memory = Answers::default();
            memory.push(0, counters.map(u64::to_le_bytes).as_flattened());
            let (code, methods) = unloading.observe(&memory, at(now));
            [code, methods].map(|expiry| expiry.holds(at(read_at), at(now)))
        };
        assert_eq!(holds(100, 100, [2, 0]), [true; 2]);
        // A marking may have ended just before the first look.
        assert_eq!(holds(100, 102, [2, 0]), [false; 2]);
        assert_eq!([holds(102, 105, [2, 0]), holds(102, 112, [2, 0])], [[true; 2], [false; 2]]);
        assert_eq!(holds(112, 113, [2, 1]), [true, false]);
        assert_eq!([holds(112, 114, [3, 0]), holds(115, 118, [3, 0]), holds(118, 119, [4, 0])], [[false; 2]; 3]);
        assert_eq!(holds(121, 125, [4, 0]), [true; 2]);
    }
}
