//! Where code was replaced at a time that is known only roughly, as a perf map's lines carry none.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

const MAX_PERIODS: usize = 1 << 12;

#[derive(Clone)]
struct Period {
    times: Range<u64>,
    /// From the start of each run of replaced addresses to its end. They do not overlap.
    replaced: BTreeMap<u64, u64>,
}

/// Oldest first.
#[derive(Clone, Default)]
pub struct Doubts(VecDeque<Period>);

impl Doubts {
    /// At any of `times`, `addresses` may have had the code before or that after.
    pub fn add(&mut self, mut addresses: Range<u64>, times: &Range<u64>) {
        if times.is_empty() {
            return;
        }
        if self.0.back().is_none_or(|last| last.times != *times) {
            if self.0.len() == MAX_PERIODS {
                self.0.pop_front();
            }
            self.0.push_back(Period { times: times.clone(), replaced: BTreeMap::new() });
        }
        let Some(Period { replaced, .. }) = self.0.back_mut() else { return };
        while let Some((&start, &end)) = replaced.range(..=addresses.end).next_back()
            && end >= addresses.start
        {
            replaced.remove(&start);
            addresses = start.min(addresses.start)..end.max(addresses.end);
        }
        replaced.insert(addresses.start, addresses.end);
    }

    pub fn has(&self, address: u64, time: u64) -> bool {
        let later = self.0.range(self.0.partition_point(|period| period.times.end <= time)..);
        later
            .filter(|period| period.times.contains(&time))
            .any(|period| period.replaced.range(..=address).next_back().is_some_and(|(_, end)| address < *end))
    }

    pub fn forget_before(&mut self, time: u64) {
        self.0.drain(..self.0.partition_point(|period| period.times.end <= time));
    }
}
