//! The view of a running process, through `/proc`.

use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::SystemTime;

use super::view::{FileOrigin, InheritedMap, Jitdump, Machine, PerfMap, ProcessView, perf_map_path};
use super::{Process, ProcessMemory, Root};
use crate::core::model::{Mapping, Memory, Pid, Timestamp};

const MAX_FORKS: usize = 4;

pub struct ThisMachine;

impl Machine for ThisMachine {
    fn view(&self, pid: Pid, predecessor: Option<&dyn ProcessView>) -> Box<dyn ProcessView> {
        // It may have ended before we could open its root.
        let root = Process(pid).root().ok().map(Rc::new).or_else(|| predecessor?.root().cloned());
        Box::new(LiveProcess::new(Process(pid), root))
    }
}

pub struct LiveProcess {
    process: Process,
    root: Option<Rc<Root>>,
    memory: Option<ProcessMemory>,
    /// Its id in its own namespace.
    inner_pid: Pid,
    map_path: PathBuf,
    started: Option<SystemTime>,
    inherited_maps: Vec<InheritedMap>,
}

impl LiveProcess {
    pub fn new(process: Process, root: Option<Rc<Root>>) -> Self {
        Self {
            process,
            root,
            memory: None,
            inner_pid: process.0,
            map_path: perf_map_path(process.0),
            started: None,
            inherited_maps: Vec::new(),
        }
    }
}

impl ProcessView for LiveProcess {
    fn name(&self) -> Option<String> {
        self.process.name()
    }

    fn arguments(&self) -> Vec<String> {
        self.process.arguments()
    }

    fn environment(&self) -> Vec<String> {
        self.process.environment().unwrap_or_default()
    }

    fn is_alive(&self) -> Option<bool> {
        Some(self.process.is_alive())
    }

    fn open(&mut self) -> io::Result<()> {
        if let Ok(status) = self.process.status() {
            self.inner_pid = status.inner_tid;
            self.map_path = perf_map_path(status.inner_tid);
        }
        self.started = self.process.start_time();
        for writer in std::iter::successors(self.process.forked_from(), |child| child.forked_from()).take(MAX_FORKS) {
            let Ok(status) = writer.status() else { break };
            let map = InheritedMap { writer, path: perf_map_path(status.inner_tid), started: writer.start_time() };
            self.inherited_maps.insert(0, map);
        }
        // It may have changed its root since its `exec`.
        if let Ok(root) = self.process.root() {
            self.root = Some(Rc::new(root));
        }
        self.memory = Some(ProcessMemory::open(self.process)?);
        Ok(())
    }

    fn memory(&self) -> Option<&dyn Memory> {
        Some(self.memory.as_ref()?)
    }

    fn refresh(&self, time: Timestamp) {
        if let Some(memory) = &self.memory {
            memory.refresh(time.nanos());
        }
    }

    fn memory_time(&self) -> Timestamp {
        self.memory.as_ref().map_or(Timestamp::BOOT, ProcessMemory::cached_since)
    }

    fn is_running(&self) -> bool {
        true
    }

    fn mappings(&self) -> Vec<Mapping> {
        self.process.mappings().unwrap_or_default()
    }

    fn root(&self) -> Option<&Rc<Root>> {
        self.root.as_ref()
    }

    fn file_origin(&self, _: &Mapping) -> Option<FileOrigin<'_>> {
        Some(FileOrigin::Mapped(self.process))
    }

    fn perf_map(&self) -> Option<PerfMap<'_>> {
        let root = self.root.as_deref();
        Some(PerfMap::Growing { writer: self.process, root, path: &self.map_path, started: self.started })
    }

    fn inherited_perf_maps(&self) -> &[InheritedMap] {
        &self.inherited_maps
    }

    fn jitdump(&self, mapping: &Mapping) -> Option<Jitdump> {
        let file = mapping.open(self.process, self.root.as_deref())?;
        Some(Jitdump { file, clock_offset: self.process.clock_offset() })
    }

    fn has_thread(&self, tid: Pid) -> Option<bool> {
        Some(self.process.has_thread(tid))
    }

    fn turns(&self, tid: Pid) -> Option<u64> {
        Some(self.process.run_time(tid)?.turns)
    }

    fn thread_name(&self, tid: Pid) -> Option<String> {
        self.process.thread_name(tid)
    }

    fn inner_tid(&self, tid: Pid) -> Pid {
        if self.inner_pid == self.process.0 {
            return tid;
        }
        self.process.thread_status(tid).map_or(0, |status| status.inner_tid)
    }
}
