//! For how long what has been read of the VM's code and methods can be believed.
//!
//! Both are freed, and their places used again. From JDK 20 on code is freed only at the end of a collector's marking
//! (`ClassUnloadingContext::free_code_blobs`), which `CodeCache::_gc_epoch` counts. So are methods, unless classes have
//! been redefined. Between two markings, then, few checks are needed, and they are a third of the cost of a sample.
//!
//! Before JDK 20 only the sweeper frees code. As a rule it takes one sweep to find code dead and another to free it
//! (`NMethodSweeper::process_compiled_method`).

use std::time::Duration;

use super::structs::Structs;
use super::symbols::Symbols;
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
    /// A sample from before this may be of something that has been freed since.
    in_use_until: Timestamp,
    /// The address of the counter by which those were set, and its low half then.
    counter: Option<(Address, u32)>,
}

impl Expiry {
    pub const OF_CODE: Self = Self {
        usual: OF_CODE,
        calm_since: Timestamp::NEVER,
        freed_by: Timestamp::BOOT,
        in_use_until: Timestamp::BOOT,
        counter: None,
    };
    pub const OF_METHODS: Self = Self { usual: OF_METHODS, ..Self::OF_CODE };

    /// Whether what was read at `read_at` holds for a sample at `time`.
    #[inline]
    pub fn holds(self, read_at: Timestamp, time: Timestamp) -> bool {
        let is_recent = time < read_at + self.usual || read_at >= self.calm_since && time < read_at + BETWEEN_MARKINGS;
        is_recent && read_at >= self.freed_by
    }

    /// The same for a method, whose bytes outlast it. If it may have been freed after the sample that led to it, at
    /// `seen_at`, its reading says nothing of who has its place later.
    pub fn holds_for_method(self, seen_at: Timestamp, read_at: Timestamp, time: Timestamp) -> bool {
        self.holds(read_at, time) && (time <= read_at || !self.may_have_freed_since(seen_at))
    }

    fn may_have_freed_since(self, time: Timestamp) -> bool {
        time < self.in_use_until
    }

    /// Whether a place that has just been found in other hands may have been the earlier holder's in a sample at `time`.
    /// The VM runs on while a batch is walked, and for long if the sidecar is preempted, so its counter is read anew.
    pub fn leaves_doubt(self, time: Timestamp, memory: &dyn Memory) -> bool {
        let has_moved = |(address, count): (Address, u32)| {
            let mut bytes = [0; 4];
            memory.read_once(address, &mut bytes).is_some() && u32::from_le_bytes(bytes) != count
        };
        self.may_have_freed_since(time) || self.counter.is_some_and(has_moved)
    }
}

/// The address of a number that changes when something may have been freed.
#[derive(Clone, Copy)]
enum Counter {
    /// The epoch is odd during a marking. Neither is in VMStructs.
    Markings { epoch: Address, redefinitions: Address },
    /// For older and for stripped VMs, which are never known to be calm.
    Collections(Address),
}

#[derive(Clone, Copy)]
struct Sweeper {
    /// The address of `NMethodSweeper::_traversals`, which counts the starts of sweeps.
    traversals: Address,
    /// In JDK 8 and 11 a sweep that has been counted can wait, and then free at once an unloaded class's OSR code.
    is_counted_early: bool,
}

/// A number of the VM's, and when it was last seen to change.
#[derive(Default)]
struct Watched {
    count: Option<u64>,
    changed_by: Timestamp,
    /// The same for the step before its last.
    last_but_one_by: Timestamp,
    /// What changed it was still at work then, and may free yet.
    is_unfinished: bool,
}

impl Watched {
    fn observe(&mut self, count: Option<u64>, time: Timestamp, is_at_work: impl FnOnce() -> bool) {
        if count.is_some() && (count != self.count || self.is_unfinished) {
            let is_one_step = self.count.map(|last| last.wrapping_add(1)) == count;
            let last_but_one_by = if is_one_step { self.changed_by } else { time };
            *self = Self { count, changed_by: time, last_but_one_by, is_unfinished: is_at_work() };
        }
    }
}

pub struct Unloading {
    counter: Counter,
    /// The flag of a collector's pause, in which it counts first and frees classes last.
    pause: Option<Address>,
    sweeper: Option<Sweeper>,
    collections: Watched,
    sweeps: Watched,
}

impl Unloading {
    pub fn find(structs: &Structs, symbols: Symbols, version: u32, memory: &dyn Memory) -> Option<Self> {
        let heap = structs.find("Universe::_collectedHeap").and_then(|place| memory.u64(place));
        let in_heap = |field| Some(heap?.wrapping_add(structs.find(field)?));
        let counter = match (symbols.gc_epoch, symbols.redefinitions) {
            (Some(epoch), Some(redefinitions)) => Counter::Markings { epoch, redefinitions },
            _ => Counter::Collections(in_heap("CollectedHeap::_total_collections")?),
        };
        let pause = in_heap("CollectedHeap::_is_stw_gc_active|CollectedHeap::_is_gc_active");
        let is_counted_early = version < 17;
        let sweeper = symbols.sweeper_traversals.map(|traversals| Sweeper { traversals, is_counted_early });
        Some(Self::new(counter, pause, sweeper))
    }

    fn new(counter: Counter, pause: Option<Address>, sweeper: Option<Sweeper>) -> Self {
        Self { counter, pause, sweeper, collections: Watched::default(), sweeps: Watched::default() }
    }

    /// The expiry of code and that of methods, with `memory` as it is at `time`.
    pub fn observe(&mut self, memory: &dyn Memory, time: Timestamp) -> (Expiry, Expiry) {
        let (address, count) = match self.counter {
            Counter::Markings { epoch, .. } => (epoch, memory.u64(epoch)),
            Counter::Collections(collections) => (collections, memory.i32(collections).map(|count| count as u64)),
        };
        let counter = count.map(|count| (address, count as u32));
        self.collections.observe(count, time, || self.pause.and_then(|flag| memory.u8(flag)) == Some(1));
        let collected_by = self.collections.changed_by;
        let mut of_code = Expiry { freed_by: collected_by, in_use_until: collected_by, counter, ..Expiry::OF_CODE };
        let mut of_methods = Expiry { usual: OF_METHODS, ..of_code };
        if let Some(sweeper) = self.sweeper {
            self.sweeps.observe(memory.u64(sweeper.traversals), time, || false);
            let unloaded_by = if sweeper.is_counted_early { collected_by } else { Timestamp::BOOT };
            of_code.freed_by = self.sweeps.changed_by.max(collected_by);
            of_code.in_use_until = self.sweeps.last_but_one_by.max(unloaded_by);
            of_code.counter = self.sweeps.count.map(|count| (sweeper.traversals, count as u32));
        }
        if let Counter::Markings { redefinitions, .. } = self.counter
            && count.is_some_and(|epoch| epoch % 2 == 0)
        {
            of_code.calm_since = collected_by + AFTER_MARKING;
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

    fn memory_with<const N: usize>(counters: [u64; N]) -> Answers {
        let mut memory = Answers::default();
        memory.push(0, counters.map(u64::to_le_bytes).as_flattened());
        memory
    }

    fn observe<const N: usize>(unloading: &mut Unloading, now: u64, counters: [u64; N]) -> (Expiry, Expiry) {
        unloading.observe(&memory_with(counters), at(now))
    }

    #[test]
    fn a_reading_lasts_long_only_if_nothing_can_have_been_freed_since() {
        let mut unloading = Unloading::new(Counter::Markings { epoch: 0, redefinitions: 8 }, None, None);
        let mut holds = |read_at, now, counters: [u64; 2]| {
            let (code, methods) = observe(&mut unloading, now, counters);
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
        let (code, _) = observe(&mut unloading, 126, [6, 0]);
        let just_before = at(126) - Duration::from_millis(1);
        assert!(!code.holds(just_before, at(126)) && code.may_have_freed_since(just_before));
    }

    /// Whether code and methods may have been freed in the last second, by the collections, the pause and the sweeps.
    fn may_have_freed(unloading: &mut Unloading, now: u64, counters: [u64; 3]) -> [bool; 2] {
        let (code, methods) = observe(unloading, now, counters);
        [code, methods].map(|expiry| expiry.may_have_freed_since(at(now - 1)))
    }

    #[test]
    fn a_collection_frees_until_its_pause_ends() {
        let mut unloading = Unloading::new(Counter::Collections(0), Some(8), None);
        assert_eq!(may_have_freed(&mut unloading, 1, [5, 1, 0]), [true; 2]);
        assert_eq!(may_have_freed(&mut unloading, 2, [5, 1, 0]), [true; 2]);
        assert_eq!(may_have_freed(&mut unloading, 3, [5, 0, 0]), [true; 2]);
        assert_eq!(may_have_freed(&mut unloading, 4, [5, 0, 0]), [false; 2]);
        // A pause that does not count, as a young one is no marking.
        assert_eq!(may_have_freed(&mut unloading, 5, [5, 1, 0]), [false; 2]);
    }

    #[test]
    fn a_sample_s_code_outlasts_one_sweep_but_a_reading_of_it_does_not() {
        for is_counted_early in [false, true] {
            let sweeper = Sweeper { traversals: 16, is_counted_early };
            let mut unloading = Unloading::new(Counter::Collections(0), Some(8), Some(sweeper));
            assert_eq!(may_have_freed(&mut unloading, 1, [5, 0, 2]), [true; 2]);
            assert_eq!(may_have_freed(&mut unloading, 2, [6, 0, 2]), [is_counted_early, true]);
            assert_eq!(may_have_freed(&mut unloading, 3, [6, 0, 3]), [false; 2]);
            assert_eq!(may_have_freed(&mut unloading, 4, [6, 0, 5]), [true, false]);
            let (code, methods) = observe(&mut unloading, 5, [6, 0, 6]);
            assert_eq!([code, methods].map(|expiry| expiry.holds(at(5) - OF_CODE / 2, at(5))), [false, true]);
        }
    }

    #[test]
    fn what_the_vm_frees_while_a_batch_is_walked_leaves_doubt() {
        let sweeper = Sweeper { traversals: 16, is_counted_early: false };
        let mut unloading = Unloading::new(Counter::Collections(0), Some(8), Some(sweeper));
        observe(&mut unloading, 1, [5, 0, 2]);
        let (code, methods) = observe(&mut unloading, 3, [5, 0, 2]);
        let doubts =
            |counters: [u64; 3]| [code, methods].map(|expiry| expiry.leaves_doubt(at(2), &memory_with(counters)));
        assert_eq!(doubts([5, 0, 2]), [false; 2]);
        assert_eq!([doubts([5, 0, 4]), doubts([6, 0, 2])], [[true, false], [false, true]]);
    }

    #[test]
    fn a_method_that_is_read_after_it_may_have_been_freed_serves_only_earlier_samples() {
        let ms = |millis| at(1) + Duration::from_millis(millis);
        let expiry = Expiry { freed_by: ms(10), in_use_until: ms(10), ..Expiry::OF_METHODS };
        assert!(expiry.holds_for_method(ms(5), ms(10), ms(8)));
        assert!(!expiry.holds_for_method(ms(5), ms(10), ms(12)));
        assert!(expiry.holds_for_method(ms(12), ms(20), ms(25)));
    }
}
