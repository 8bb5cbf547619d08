//! All the processes of a recording, as they start, map code, rename their threads and end.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::detail::Detail;
use super::process::{ProcessState, Shared};
use super::summary::Summary;
use crate::core::arch::IP;
use crate::core::model::{Asks, Clock, Pid, Sample, Timestamp};
use crate::core::process::Machine;
use crate::core::runtime::{Durability, Runtime, Settings, Status};
use crate::core::source::Event;
use crate::core::symbol::Modules;

pub struct Processes {
    machine: Box<dyn Machine>,
    by_pid: FxHashMap<Pid, ProcessState>,
    shared: Shared,
}

impl Processes {
    pub fn new(
        machine: Box<dyn Machine>,
        runtimes: &'static [&'static dyn Runtime],
        clock: Rc<dyn Clock>,
        asks: Option<Box<dyn Asks>>,
        settings: Settings,
        detail: Detail,
    ) -> Self {
        let shared = Shared {
            modules: Modules::new(detail.search),
            runtimes,
            clock,
            asks,
            settings,
            preferences: detail.preferences,
            tells_threads_apart: detail.threads,
            batch: 0,
        };
        Self { machine, by_pid: FxHashMap::default(), shared }
    }

    pub fn meet(&mut self, pid: Pid) -> (&mut ProcessState, &mut Shared) {
        let process = self.by_pid.entry(pid).or_insert_with(|| {
            let view = self.machine.view(pid, None);
            let name = view.name().unwrap_or_else(|| if pid == 0 { "swapper".into() } else { format!("[pid={pid}]") });
            log::debug!("met process {pid} ({name})");
            let mut process = ProcessState::new(pid, name, view);
            process.remap(&mut self.shared);
            process
        });
        (process, &mut self.shared)
    }

    /// The process that something has happened in at `time`.
    fn seen(&mut self, pid: Pid, time: Timestamp) -> (&mut ProcessState, &mut Shared) {
        let (process, shared) = self.meet(pid);
        process.last_seen = time;
        (process, shared)
    }

    pub fn warm_up(&mut self, pid: Pid, summary: &mut Summary) {
        let (process, shared) = self.meet(pid);
        process.prepare(shared.clock.now(), shared, summary);
        process.warm_up();
        // Its first samples are younger than what has just been read.
        self.end_batch();
    }

    /// A sample's process, made ready for it.
    pub fn prepare(
        &mut self,
        sample: &Sample,
        time: Timestamp,
        summary: &mut Summary,
    ) -> (&mut ProcessState, &mut Shared) {
        let (process, shared) = self.seen(sample.pid, time);
        if !sample.stack_bytes().is_empty()
            && let Some(pc) = sample.registers().and_then(|registers| registers.get(IP))
            && process.space.at(pc).is_none()
        {
            process.remap(shared);
        }
        process.prepare(time, shared, summary);
        (process, shared)
    }

    fn replace(&mut self, pid: Pid, mut new: ProcessState, time: Timestamp, summary: &mut Summary) {
        log::debug!("met process {pid} ({}) at its start", new.name);
        new.last_seen = time;
        new.threads.seen(pid, time).name = Some(new.name.clone());
        if let Some(mut old) = self.by_pid.insert(pid, new) {
            old.report(summary);
            self.shared.end_asks(pid);
        }
    }

    pub fn follow(&mut self, event: Event, time: Timestamp, summary: &mut Summary) {
        match event {
            Event::Map { pid, mapping } => {
                let (process, shared) = self.seen(pid, time);
                process.map(*mapping, shared);
            }
            Event::Fork { pid, tid, parent, parent_tid } if pid == parent => {
                let threads = &mut self.seen(pid, time).0.threads;
                threads.start(tid, threads.kernel_name(parent_tid), time);
            }
            Event::Fork { pid, parent, parent_tid, .. } => {
                self.seen(parent, time);
                let parent = &self.by_pid[&parent];
                let name = parent.threads.kernel_name(parent_tid).unwrap_or_else(|| parent.name.clone());
                let child = parent.forked(pid, name, self.machine.view(pid, Some(&*parent.view)));
                self.replace(pid, child, time, summary);
            }
            Event::Exec { pid, name, .. } => {
                let view = self.machine.view(pid, self.by_pid.get(&pid).map(|old| &*old.view));
                self.replace(pid, ProcessState::new(pid, name, view), time, summary);
            }
            Event::Exit { pid, tid } => {
                if let Some(process) = self.by_pid.get_mut(&pid) {
                    process.exit(tid, time);
                }
            }
            Event::Rename { pid, tid, name } => self.seen(pid, time).0.rename(tid, name, time),
            Event::ThreadName { pid, tid, name } => self.seen(pid, time).0.threads.give_name(tid, name, time),
            _ => {}
        }
    }

    pub fn may_walk(&self, pid: Pid) -> bool {
        self.by_pid.get(&pid).is_none_or(ProcessState::may_walk)
    }

    pub fn recover_from_panic(&mut self, pid: Pid) {
        if let Some(process) = self.by_pid.get_mut(&pid) {
            process.recover_from_panic();
        }
    }

    pub fn runtimes_of(&self, pid: Pid) -> Vec<Status> {
        self.by_pid.get(&pid).map(|process| process.runtimes.statuses().collect()).unwrap_or_default()
    }

    /// Whether what their samples point to keeps for a while.
    pub fn are_all_lasting(&self) -> bool {
        let needed = if self.shared.asks.is_some() { Durability::WithAnswers } else { Durability::Lasting };
        self.by_pid.values().map(ProcessState::durability).min() >= Some(needed)
    }

    pub fn end_batch(&mut self) {
        self.shared.batch += 1;
    }

    /// Lets go of the processes and threads that have ended.
    pub fn sweep(&mut self, time: Timestamp, summary: &mut Summary) {
        self.by_pid.retain(|pid, process| {
            let stays = process.sweep(time);
            if !stays {
                process.report(summary);
                self.shared.end_asks(*pid);
            }
            stays
        });
    }

    pub fn report(&mut self, summary: &mut Summary) {
        for process in self.by_pid.values_mut() {
            process.report(summary);
        }
    }

    pub fn forget_profile(&mut self) {
        for process in self.by_pid.values_mut() {
            process.forget_profile();
        }
        self.shared.modules.release_unused();
    }
}
