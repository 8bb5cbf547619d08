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
    /// When it was last seen that something may have been freed.
    freed_by: Timestamp,
}

impl Expiry {
    pub const OF_CODE: Self = Self { usual: OF_CODE, calm_since: Timestamp::NEVER, freed_by: Timestamp::BOOT };
    pub const OF_METHODS: Self = Self { usual: OF_METHODS, ..Self::OF_CODE };

    /// Whether what was read at `read_at` holds for a sample at `time`.
    #[inline]
    pub fn holds(self, read_at: Timestamp, time: Timestamp) -> bool {
        let is_recent = time < read_at + self.usual || read_at >= self.calm_since && time < read_at + BETWEEN_MARKINGS;
        is_recent && read_at >= self.freed_by
    }

    /// Whether a place that is found to have changed hands may have done so only after a sample at `time`.
    pub fn may_have_freed_since(self, time: Timestamp) -> bool {
        time < self.freed_by
    }
}

/// The address of a number that changes when something may have been freed.
#[derive(Clone, Copy)]
pub enum Counter {
    /// The epoch is odd during a marking. Neither is in VMStructs.
    Markings { epoch: Address, redefinitions: Address },
    /// For older and for stripped VMs, which are never known to be calm.
    Collections(Address),
}

pub struct Unloading {
    counter: Counter,
    count: Option<u64>,
    changed_by: Timestamp,
}

impl Unloading {
    pub fn new(counter: Counter) -> Self {
        Self { counter, count: None, changed_by: Timestamp::BOOT }
    }

    /// The expiry of code and that of methods, with `memory` as it is at `time`.
    pub fn observe(&mut self, memory: &dyn Memory, time: Timestamp) -> (Expiry, Expiry) {
        let count = match self.counter {
            Counter::Markings { epoch, .. } => memory.u64(epoch),
            Counter::Collections(collections) => memory.i32(collections).map(|count| count as u64),
        };
        if count.is_some() && count != self.count {
            self.count = count;
            self.changed_by = time;
        }
        let mut of_code = Expiry { freed_by: self.changed_by, ..Expiry::OF_CODE };
        let mut of_methods = Expiry { freed_by: self.changed_by, ..Expiry::OF_METHODS };
        if let Counter::Markings { redefinitions, .. } = self.counter
            && count.is_some_and(|epoch| epoch % 2 == 0)
        {
            of_code.calm_since = self.changed_by + AFTER_MARKING;
            if memory.u64(redefinitions) == Some(0) {
                of_methods.calm_since = of_code.calm_since;
            }
        }
        (of_code, of_methods)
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
        let mut unloading = Unloading::new(Counter::Markings { epoch: 0, redefinitions: 8 });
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
        // However recent it is, none holds past a marking.
        let mut memory = Answers::default();
        memory.push(0, &6u64.to_le_bytes());
        let (code, _) = unloading.observe(&memory, at(126));
        let just_before = at(126) - Duration::from_millis(1);
        assert!(!code.holds(just_before, at(126)) && code.may_have_freed_since(just_before));
    }
}
