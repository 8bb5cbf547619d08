//! The processes of a scope, as they start and end.

use std::time::Duration;

use rustc_hash::FxHashSet;

use super::busiest::Busiest;
use super::task::Task;
use crate::core::model::{Pid, Timestamp};
use crate::core::process::{Process, cgroup};
use crate::core::source::{Event, Scope};

pub const CENSUS_INTERVAL: Duration = Duration::from_millis(500);

/// How the scope's tasks come by their events.
pub enum Cover {
    /// Each has one for each CPU, and hands them down.
    EachTask,
    /// Those of the scope's own cgroup or CPUs serve all.
    Scope,
    /// The tasks are too many for their own, and so these see other processes too.
    WiderScope,
    /// They are too many, and nothing wider is allowed.
    Busiest(Busiest),
    /// They are too many, and their events would only have served their children.
    Nothing,
}

pub struct Family {
    pub scope: Scope,
    pub cover: Cover,
    /// Unless the cover is the scope's own.
    members: FxHashSet<Pid>,
    /// Of the members, since they were last listed.
    pub thread_count: usize,
    /// Whether a process has entered the scope's cgroup that no member has started.
    pub has_newcomers: bool,
    /// The inode of the scope's cgroup. Another of the same name needs other events.
    group: Option<u64>,
    next_census: Timestamp,
}

impl Family {
    pub fn new(scope: Scope) -> Self {
        let (cover, members) = match &scope {
            Scope::Processes(processes) => (Cover::EachTask, processes.clone()),
            Scope::FromExec(process) => (Cover::EachTask, vec![*process]),
            Scope::Cgroup(dir) if !cgroup::takes_events(dir) => (Cover::EachTask, cgroup::members(dir)),
            Scope::Cgroup(_) | Scope::All => (Cover::Scope, Vec::new()),
        };
        let members = members.into_iter().map(|process| process.0).collect();
        let group = if let Scope::Cgroup(dir) = &scope { cgroup::identity(dir) } else { None };
        Self { scope, cover, members, thread_count: 0, has_newcomers: false, group, next_census: Timestamp::BOOT }
    }

    pub fn members(&self) -> impl Iterator<Item = Process> {
        self.members.iter().copied().map(Process)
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
        matches!(self.cover, Cover::EachTask)
    }

    pub fn awaits_exec(&self, pid: Pid) -> bool {
        matches!(self.scope, Scope::FromExec(process) if process.0 == pid)
    }

    /// Whether the records of a process are wanted.
    pub fn includes(&self, pid: Pid) -> bool {
        pid > 0 && (!matches!(self.cover, Cover::WiderScope) || self.members.contains(&pid))
    }

    /// Whether a process is one of the scope's. A tracepoint that names a task also fires for it in any other.
    pub fn has_member(&self, pid: Pid) -> bool {
        pid > 0 && (self.members.contains(&pid) || matches!(self.cover, Cover::Scope))
    }

    pub fn observe(&mut self, event: &Event) {
        match *event {
            Event::Fork { pid, parent, .. } if self.members.contains(&parent) => {
                self.members.insert(pid);
                self.thread_count += 1;
            }
            Event::Exit { pid, .. } if self.members.contains(&pid) => {
                self.thread_count = self.thread_count.saturating_sub(1)
            }
            Event::Exec { pid, .. } if self.awaits_exec(pid) => self.scope = Scope::Processes(vec![Process(pid)]),
            // Its fork came before its events were enabled.
            Event::Exec { pid, .. } if matches!(self.scope, Scope::FromExec(_)) => {
                self.members.insert(pid);
            }
            _ => {}
        }
    }

    /// Whether its tasks can change with no record of that.
    pub fn needs_census(&self) -> bool {
        match self.cover {
            Cover::EachTask => matches!(self.scope, Scope::Cgroup(_) | Scope::FromExec(_)),
            Cover::WiderScope => matches!(self.scope, Scope::Cgroup(_)),
            Cover::Scope | Cover::Nothing => false,
            Cover::Busiest(_) => true,
        }
    }

    pub fn take_census(&mut self, now: Timestamp) {
        if now < self.next_census {
            return;
        }
        self.next_census = now + CENSUS_INTERVAL;
        self.members.retain(|pid| Process(*pid).path("stat").exists());
        // An event that awaits an exec is inherited, but tells of no fork (`perf_iterate_ctx` in kernel/events/core.c).
        if matches!(self.scope, Scope::FromExec(_)) && self.inherits_events() {
            self.thread_count = self.tasks().len();
        }
        if let Scope::Cgroup(dir) = &self.scope
            && self.needs_census()
        {
            for Process(pid) in cgroup::members(dir) {
                self.has_newcomers |= self.members.insert(pid);
            }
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
