//! The agent knows threads by their ids in the JVM's pid namespace.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::target::{Pid, Process};

pub struct Tids {
    process: Process,
    /// `None` where the namespace is ours.
    outer: Option<FxHashMap<Pid, Pid>>,
    /// Listing thousands of threads takes milliseconds, so it is not done for each that starts.
    may_search: bool,
}

impl Tids {
    pub fn new(process: Process) -> Self {
        Self { process, outer: process.foreign_namespace("pid").map(|_| FxHashMap::default()), may_search: true }
    }

    /// Lets the next id that is not known cause a search.
    pub fn allow_search(&mut self) {
        self.may_search = true;
    }

    /// Must be called while the thread lives.
    pub fn learn(&mut self, tid: Pid) {
        if let Some(outer) = &mut self.outer {
            outer.extend(self.process.thread_status(tid).map(|status| (status.inner_tid, tid)));
        }
    }

    pub fn outer(&mut self, inner: u32) -> Option<Pid> {
        let (Some(outer), inner) = (&mut self.outer, inner as Pid) else { return Some(inner as Pid) };
        if !outer.contains_key(&inner) && std::mem::take(&mut self.may_search) {
            let (present, known): (FxHashSet<Pid>, FxHashSet<Pid>) =
                (self.process.threads().into_iter().collect(), outer.values().copied().collect());
            if known.len() > 2 * present.len() + 1000 {
                outer.retain(|_, tid| present.contains(tid));
            }
            present.difference(&known).for_each(|tid| self.learn(*tid));
        }
        self.outer.as_ref()?.get(&inner).copied()
    }
}
