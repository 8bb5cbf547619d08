//! Names by address and time. Addresses are reused, so a sample gets the name that its address had then.
//! Times are nanoseconds of the monotonic clock, as jitdump files have them.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;

use super::doubts::Doubts;

/// A target that names more than this at once is taken for broken, and further new addresses stay unnamed.
const MAX_LIVE: usize = 4 << 20;
const MAX_RETIRED: usize = 1 << 17;

#[derive(Clone)]
struct Entry {
    range: Range<u64>,
    name: Rc<str>,
    since: u64,
}

#[derive(Clone, Default)]
pub struct Store {
    /// By start. They do not overlap.
    live: BTreeMap<u64, Entry>,
    /// What was overwritten and when, oldest first.
    retired: VecDeque<(u64, Entry)>,
    /// Nothing is known of the time before this.
    horizon: u64,
    latest: u64,
    /// For the next entries, if they carry no times: when the code that they replace may or may not have been there.
    written: Option<Range<u64>>,
    doubts: Doubts,
}

impl Store {
    pub fn is_empty(&self) -> bool {
        self.live.is_empty()
    }

    pub(crate) fn set_written(&mut self, during: Option<Range<u64>>) {
        self.written = during;
    }

    /// Code at `range` has this name from `time` on. Time does not go back: an earlier one counts as the latest.
    pub fn insert(&mut self, range: Range<u64>, name: &str, time: u64) {
        if range.is_empty() {
            return;
        }
        self.latest = self.latest.max(time);
        while let Some((&start, _)) =
            self.live.range(..range.end).next_back().filter(|(_, old)| old.range.end > range.start)
            && let Some(old) = self.live.remove(&start)
        {
            // Code that starts where other code did has replaced it. Any other overlap may be a part of it.
            let end = if start == range.start { old.range.end.max(range.end) } else { range.end };
            for rest in [start..range.start, end..old.range.end].into_iter().filter(|rest| !rest.is_empty()) {
                self.live.insert(rest.start, Entry { range: rest, ..old.clone() });
            }
            let covered = start.max(range.start)..old.range.end.min(end);
            if let Some(written) = &self.written {
                self.doubts.add(covered.clone(), written);
            }
            if self.latest > old.since.max(self.horizon) {
                self.retired.push_back((self.latest, Entry { range: covered, ..old }));
            }
        }
        if self.live.len() < MAX_LIVE {
            self.live.insert(range.start, Entry { range, name: name.into(), since: self.latest });
        }
        if self.retired.len() > MAX_RETIRED {
            self.forget_before(self.retired[0].0);
        }
    }

    /// No sample from before `time` will be named any more.
    pub fn forget_before(&mut self, time: u64) {
        self.horizon = self.horizon.max(time);
        self.doubts.forget_before(time);
        self.retired.drain(..self.retired.partition_point(|(until, _)| *until <= time));
    }

    pub(crate) fn len(&self) -> usize {
        self.live.len()
    }

    /// Drops the names from before `time` that nobody else holds, and for which `is_needless` holds.
    pub(crate) fn evict(&mut self, time: u64, is_needless: impl Fn(&str) -> bool) {
        self.live
            .retain(|_, entry| entry.since >= time || Rc::strong_count(&entry.name) > 1 || !is_needless(&entry.name));
    }

    fn live_at(&self, address: u64) -> Option<&Entry> {
        self.live.range(..=address).next_back().map(|(_, entry)| entry).filter(|entry| entry.range.contains(&address))
    }

    /// What was at an address and was overwritten after `time`, oldest first.
    fn retired_at(&self, address: u64, time: u64) -> impl Iterator<Item = &Entry> {
        let later = self.retired.range(self.retired.partition_point(|(until, _)| *until <= time)..);
        later.map(|(_, entry)| entry).filter(move |entry| entry.range.contains(&address))
    }

    /// Whether the code at an address was replaced so near to `time` that [`Self::name`] is only the likelier name.
    pub(crate) fn is_in_doubt(&self, address: u64, time: u64) -> bool {
        self.doubts.has(address, time)
    }

    /// Code can run before its name is written, so an address that had no name yet gets its first one.
    pub fn name(&self, address: u64, time: u64) -> Option<&Rc<str>> {
        let live = self.live_at(address);
        if let Some(live) = live.filter(|live| live.since <= time) {
            return Some(&live.name);
        }
        let then = self.retired_at(address, time).next().or(live)?;
        (time >= self.horizon || then.since <= time).then_some(&then.name)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_answers_like_a_list_of_all_entries(
            starts in Just((0..30u64).collect::<Vec<_>>()).prop_shuffle(),
            sizes in prop::collection::vec(0..10u64, 0..30),
            horizon in 0..40u64,
        ) {
            // No entry starts where another, or the rest of one, does.
            let entries: Vec<(u64, u64)> = starts.iter().zip(sizes).map(|(start, size)| (2 * start, 2 * size + 1)).collect();
            let mut store = Store::default();
            for (time, (start, size)) in (1..).zip(&entries) {
                store.insert(*start..start + size, &time.to_string(), time);
            }
            store.forget_before(horizon);
            for (address, time) in (0..80).flat_map(|address| (0..42).map(move |time| (address, time))) {
                let here = (1..).zip(&entries).filter(|(_, (start, size))| (*start..start + size).contains(&address));
                let times: Vec<u64> = here.map(|(time, _)| time).collect();
                let expected = times.iter().rfind(|since| **since <= time).or(times.first()).map(u64::to_string);
                let found = store.name(address, time).map(|name| name.to_string());
                prop_assert!(found == expected || time < horizon && found.is_none());
            }
        }
    }

    #[test]
    fn only_replaced_code_is_in_doubt_and_only_around_its_replacement() {
        let mut store = Store::default();
        store.set_written(Some(0..10));
        store.insert(0..8, "first", 0);
        store.set_written(Some(20..30));
        store.insert(0..8, "second", 25);
        store.insert(8..16, "other", 25);
        store.set_written(Some(40..50));
        store.insert(0..8, "third", 40);
        let doubtful: Vec<u64> = (0..60).filter(|time| store.is_in_doubt(4, *time)).collect();
        assert_eq!(doubtful, (20..30).chain(40..50).collect::<Vec<_>>());
        assert!(!store.is_in_doubt(12, 25));
    }

    #[test]
    fn the_end_of_code_that_shorter_code_has_replaced_is_in_doubt_too() {
        let mut store = Store::default();
        store.insert(0..16, "first", 0);
        store.insert(32..48, "apart", 0);
        store.set_written(Some(20..30));
        for (range, name) in [(0..16, "second"), (0..8, "short"), (8..16, "in its rest"), (40..44, "inner")] {
            store.insert(range, name, 20);
        }
        let doubtful: Vec<u64> = (0..60).filter(|address| store.is_in_doubt(*address, 25)).collect();
        assert_eq!(doubtful, (0..16).chain(40..44).collect::<Vec<_>>());
    }

    #[test]
    fn superseded_entries_are_let_go() {
        let mut store = Store::default();
        (1..10_000).for_each(|time| store.insert(0..20_000 - time, &time.to_string(), time));
        assert_eq!([5, 6].map(|time| store.name(19_994, time).map(|name| &**name)), [Some("5"), None]);
        store.forget_before(10_000);
        assert_eq!((store.live.len(), store.retired.len()), (1, 0));
    }
}
