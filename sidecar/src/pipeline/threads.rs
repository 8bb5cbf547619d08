//! The threads of one process: their names, and whether they have ended.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::jit_names::LATENESS;
use crate::core::model::{Pid, Timestamp};
use crate::core::process::ProcessView;
use crate::core::profile::OwnerId;

/// Some sources tell of no exits, so a thread that has been quiet for this long is looked for.
const QUIET: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Thread {
    /// The kernel's name for it.
    pub name: Option<String>,
    /// Its runtime's name for it, which is whole.
    pub given_name: Option<String>,
    /// Its labels in the present profile, until a name changes.
    pub owner: Option<OwnerId>,
    pub next_naming: Timestamp,
    inner_tid: Option<Pid>,
    last_seen: Timestamp,
    has_ended: bool,
}

#[derive(Default)]
pub struct Threads(FxHashMap<Pid, Thread>);

impl Threads {
    /// The thread that something has happened in at `time`.
    pub fn seen(&mut self, tid: Pid, time: Timestamp) -> &mut Thread {
        let thread = self.0.entry(tid).or_default();
        thread.last_seen = time;
        thread
    }

    pub fn kernel_name(&self, tid: Pid) -> Option<String> {
        self.0.get(&tid)?.name.clone()
    }

    pub fn inner_tid(&mut self, tid: Pid, view: &dyn ProcessView) -> Pid {
        *self.0.entry(tid).or_default().inner_tid.get_or_insert_with(|| view.inner_tid(tid))
    }

    /// A thread starts with the name of the one that has made it.
    pub fn start(&mut self, tid: Pid, inherited_name: Option<String>, time: Timestamp) {
        let thread = self.seen(tid, time);
        if thread.has_ended {
            *thread = Thread { last_seen: time, ..Thread::default() };
        }
        if thread.name.is_none() {
            thread.name = inherited_name;
        }
    }

    pub fn rename(&mut self, tid: Pid, name: String, time: Timestamp) {
        let thread = self.seen(tid, time);
        // The kernel's may be only the start of the same name.
        thread.given_name.take_if(|given| !given.starts_with(&name));
        thread.name = Some(name);
        thread.owner = None;
        thread.next_naming = Timestamp::BOOT;
    }

    pub fn give_name(&mut self, tid: Pid, name: String, time: Timestamp) {
        let thread = self.seen(tid, time);
        thread.given_name = (!name.is_empty()).then_some(name);
        thread.owner = None;
    }

    pub fn end(&mut self, tid: Pid, time: Timestamp) {
        if let Some(thread) = self.0.get_mut(&tid) {
            thread.has_ended = true;
            thread.last_seen = time;
        }
    }

    pub fn is_running(&self, tid: Pid) -> bool {
        self.0.get(&tid).is_some_and(|thread| !thread.has_ended)
    }

    pub fn any_is_running(&self) -> bool {
        self.0.values().any(|thread| !thread.has_ended)
    }

    pub fn forget_owners(&mut self) {
        for thread in self.0.values_mut() {
            thread.owner = None;
        }
    }

    /// Lets go of those that have ended, once no sample of theirs can come.
    pub fn sweep(&mut self, view: &dyn ProcessView, time: Timestamp) {
        self.0.retain(|tid, thread| {
            if !thread.has_ended && time >= thread.last_seen + QUIET {
                thread.has_ended = view.has_thread(*tid) == Some(false);
                thread.last_seen = time;
            }
            !thread.has_ended || time < thread.last_seen + LATENESS
        });
    }
}
