//! The names that one process has published for its generated code, kept current and within bounds.

use std::rc::Rc;
use std::time::Duration;

use super::runtimes::Runtimes;
use super::summary::Summary;
use crate::core::advice::Advice;
use crate::core::model::{Address, Timestamp};
use crate::core::process::{Jitdump, PerfMap, ProcessView, Root};
use crate::core::runtime::PerfMapUse;
use crate::core::symbol::jit::{Feed, Store};

/// No sample comes later than this after its time.
pub const LATENESS: Duration = Duration::from_secs(3);
/// Past so many, names are evicted if a runtime can do without them, and if they are older than this.
const MAX_NAMES: usize = 1 << 15;
const MIN_AGE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct JitNames {
    feed: Feed,
    /// They read into the store of `feed`.
    ancestors: Vec<Feed>,
    /// The batch for which the files were last read.
    read_for: Option<u64>,
    has_new_jitdump: bool,
    /// The number of names that the last eviction has left.
    kept: usize,
    reported_skips: u64,
}

impl JitNames {
    /// A forked child starts with its parent's code.
    pub fn forked(&self) -> Self {
        Self { feed: self.feed.forked(), ..Self::default() }
    }

    pub fn has_map(&self) -> bool {
        self.feed.has_map()
    }

    pub fn store(&self) -> &Store {
        &self.feed.store
    }

    pub fn name(&self, address: Address, time: Timestamp) -> Option<&Rc<str>> {
        self.feed.store.name(address, time.nanos())
    }

    pub fn add_jitdump(&mut self, dump: Jitdump) {
        self.feed.add_jitdump(dump.file, dump.clock_offset);
        self.has_new_jitdump = true;
    }

    /// Reads what is new for a sample at `time`, once in a batch.
    pub fn update(&mut self, view: &dyn ProcessView, runtimes: &Runtimes, time: Timestamp, batch: u64) {
        let has_new_jitdump = std::mem::take(&mut self.has_new_jitdump);
        if self.read_for == Some(batch) && !has_new_jitdump {
            return;
        }
        let map_use = runtimes.perf_map_use();
        if map_use == PerfMapUse::Needless {
            return;
        }
        let is_first = self.read_for.replace(batch).is_none();
        match view.perf_map() {
            Some(PerfMap::Growing { writer, root, path, started }) => {
                if let Some(root) = root {
                    self.feed.look_for_map(writer, root, path, started);
                    self.follow_ancestors(view, root, is_first);
                }
                self.feed.store.forget_before((time - LATENESS).nanos());
                self.feed.read();
                self.bound(runtimes, time);
                if map_use == PerfMapUse::Ours {
                    self.feed.trim_map();
                }
            }
            Some(PerfMap::Finished { path }) if is_first => {
                if let Ok(file) = Root::open_own_file(path) {
                    self.feed.set_map(file);
                }
                self.feed.read_to_end();
            }
            Some(PerfMap::Finished { .. }) if has_new_jitdump => self.feed.read_to_end(),
            _ => {}
        }
    }

    /// A forked worker has its ancestors' code. Until it has a map of its own it goes on with theirs, to which PHP's
    /// workers write too.
    fn follow_ancestors(&mut self, view: &dyn ProcessView, root: &Root, is_first: bool) {
        if is_first {
            self.ancestors.resize_with(view.inherited_perf_maps().len(), Feed::default);
        } else if self.feed.has_map() {
            self.ancestors.clear();
        }
        for (feed, map) in self.ancestors.iter_mut().zip(view.inherited_perf_maps()) {
            feed.look_for_map(map.writer, root, &map.path, map.started);
            std::mem::swap(&mut feed.store, &mut self.feed.store);
            feed.read();
            std::mem::swap(&mut feed.store, &mut self.feed.store);
        }
    }

    /// A program that keeps making functions would grow our copy of its map without end.
    fn bound(&mut self, runtimes: &Runtimes, time: Timestamp) {
        if runtimes.any_generates_code() && self.feed.store.len() >= self.kept + MAX_NAMES.max(self.kept / 2) {
            self.feed.store.evict((time - MIN_AGE).nanos(), |name| runtimes.can_name(name));
            self.kept = self.feed.store.len();
        }
    }

    pub fn report(&mut self, process_name: &str, summary: &mut Summary) {
        if let Some(refusal) = self.feed.refusal.take() {
            summary.note(refusal);
        }
        let skipped = self.feed.skipped().saturating_sub(self.reported_skips);
        self.reported_skips = self.feed.skipped();
        if skipped > 0 {
            let cause = format!("{skipped} broken lines or records in the JIT map of `{process_name}` were skipped");
            summary.note(Advice::fact(cause));
        }
    }
}
