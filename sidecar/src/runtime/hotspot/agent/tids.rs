//! The agent knows threads by their ids in the JVM's pid namespace.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::core::model::Pid;
use crate::core::process::Process;

pub struct Tids {
    process: Process,
    is_in_our_namespace: bool,
    /// By the inner id.
    outer: FxHashMap<Pid, Pid>,
    /// Listing thousands of threads takes milliseconds, so it is not done for each that starts.
    may_search: bool,
}

impl Tids {
    pub fn new(process: Process) -> Self {
        let is_in_our_namespace = process.foreign_namespace("pid").is_none();
        Self { process, is_in_our_namespace, outer: FxHashMap::default(), may_search: true }
    }

    /// Lets the next id that is not known cause a search.
    pub fn allow_search(&mut self) {
        self.may_search = true;
    }

    /// Must be called while the thread lives.
    pub fn learn(&mut self, tid: Pid) {
        if !self.is_in_our_namespace
            && let Ok(status) = self.process.thread_status(tid)
        {
            self.outer.insert(status.inner_tid, tid);
        }
    }

    fn search(&mut self) {
        let present: FxHashSet<Pid> = self.process.threads().into_iter().collect();
        let known: FxHashSet<Pid> = self.outer.values().copied().collect();
        if known.len() > 2 * present.len() + 1000 {
            self.outer.retain(|_, tid| present.contains(tid));
        }
        for tid in present.difference(&known) {
            self.learn(*tid);
        }
    }

    pub fn outer(&mut self, inner: u32) -> Option<Pid> {
        let inner = inner as Pid;
        if self.is_in_our_namespace {
            return Some(inner);
        }
        if !self.outer.contains_key(&inner) && std::mem::take(&mut self.may_search) {
            self.search();
        }
        self.outer.get(&inner).copied()
    }
}
