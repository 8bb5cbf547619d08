//! The processes of a scope, as they start and end.

use std::time::Duration;

use rustc_hash::FxHashSet;

use crate::core::model::{Pid, Timestamp};
use crate::core::process::{Process, cgroup};
use crate::core::source::{Event, Scope};

const CENSUS_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
pub struct Task {
    pub pid: Pid,
    pub tid: Pid,
}

pub struct Family {
    pub scope: Scope,
    /// Of a scope that names processes.
    members: FxHashSet<Pid>,
    /// The inode of the scope's cgroup. Another of the same name needs other events.
    group: Option<u64>,
    /// Whether the members have too many threads for events on each, so that the events see other processes too.
    pub is_sampled_widely: bool,
    next_census: Timestamp,
}

impl Family {
    pub fn new(scope: Scope) -> Self {
        let members = match &scope {
            Scope::Processes(processes) => processes.iter().map(|process| process.0).collect(),
            Scope::FromExec(process) => [process.0].into_iter().collect(),
            Scope::Cgroup(_) | Scope::All => FxHashSet::default(),
        };
        let group = if let Scope::Cgroup(dir) = &scope { cgroup::identity(dir) } else { None };
        Self { scope, members, group, is_sampled_widely: false, next_census: Timestamp::BOOT }
    }

    pub fn tasks(&self) -> Vec<Task> {
        let mut tasks = Vec::new();
        for &pid in &self.members {
            tasks.extend(Process(pid).threads().into_iter().map(|tid| Task { pid, tid }));
        }
        tasks
    }

    /// Whether each task has its own events. The clock of a CPU or a cgroup runs on from task to task instead, and so
    /// misses no brief one.
    pub fn inherits_events(&self) -> bool {
        !self.is_sampled_widely && matches!(self.scope, Scope::Processes(_) | Scope::FromExec(_))
    }

    pub fn awaits_exec(&self, pid: Pid) -> bool {
        matches!(self.scope, Scope::FromExec(process) if process.0 == pid)
    }

    /// Whether the records of a process are wanted.
    pub fn includes(&self, pid: Pid) -> bool {
        pid > 0 && (!self.is_sampled_widely || self.members.contains(&pid))
    }

    /// Whether a process is one of the scope's. A tracepoint that names a task also fires for it in any other.
    pub fn has_member(&self, pid: Pid) -> bool {
        pid > 0 && (self.members.contains(&pid) || matches!(self.scope, Scope::Cgroup(_) | Scope::All))
    }

    pub fn observe(&mut self, event: &Event) {
        match *event {
            Event::Fork { pid, parent, .. } if self.members.contains(&parent) => {
                self.members.insert(pid);
            }
            Event::Exec { pid, .. } if self.awaits_exec(pid) => self.scope = Scope::Processes(vec![Process(pid)]),
            // Its fork came before its events were enabled.
            Event::Exec { pid, .. } if matches!(self.scope, Scope::FromExec(_)) => {
                self.members.insert(pid);
            }
            _ => {}
        }
    }

    pub fn forget_ended(&mut self, now: Timestamp) {
        if now >= self.next_census {
            self.next_census = now + CENSUS_INTERVAL;
            self.members.retain(|pid| Process(*pid).path("stat").exists());
        }
    }

    pub fn has_ended(&self) -> bool {
        match &self.scope {
            Scope::Processes(_) | Scope::FromExec(_) => self.members.is_empty(),
            Scope::Cgroup(dir) => cgroup::identity(dir).is_none_or(|identity| Some(identity) != self.group),
            Scope::All => false,
        }
    }
}
