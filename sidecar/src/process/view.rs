//! A process as the later stages see it, whether it runs now or was recorded.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::SystemTime;

use super::{Process, Root};
use crate::core::model::{FileImage, Mapping, Memory, Pid, Timestamp};

/// Where the processes of a recording are.
pub trait Machine {
    /// `predecessor` is the same process before an `exec`, or its parent.
    fn view(&self, pid: Pid, predecessor: Option<&dyn ProcessView>) -> Box<dyn ProcessView>;
}

/// How to come by a mapped file.
pub enum FileOrigin<'a> {
    /// Through the process that has it mapped.
    Mapped(Process),
    /// By its path, unless the build id shows that the file there is another by now.
    Recorded { build_id: Option<&'a str> },
}

pub enum PerfMap<'a> {
    /// It may appear, grow or be replaced at any time.
    Growing { writer: Process, root: Option<&'a Root>, path: &'a Path, started: Option<SystemTime> },
    /// Nobody writes to it any more, nor to the jitdump files.
    Finished { path: &'a Path },
}

pub struct InheritedMap {
    pub writer: Process,
    pub path: PathBuf,
    pub started: Option<SystemTime>,
}

pub struct Jitdump {
    pub file: File,
    /// Nanoseconds by which its writer's clock is ahead.
    pub clock_offset: i64,
}

/// `pid` is in the process's own namespace, as the path is.
pub fn perf_map_path(pid: Pid) -> PathBuf {
    format!("/tmp/perf-{pid}.map").into()
}

/// A view answers what it can. By default it knows nothing, and the recording's events have to tell.
pub trait ProcessView {
    fn name(&self) -> Option<String> {
        None
    }

    fn arguments(&self) -> Vec<String> {
        Vec::new()
    }

    /// Each as `NAME=VALUE`.
    fn environment(&self) -> Vec<String> {
        Vec::new()
    }

    fn is_alive(&self) -> Option<bool> {
        None
    }

    /// Gets ready for the process's first sample. Most processes never have one, so this is not done sooner.
    fn open(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn memory(&self) -> Option<&dyn Memory> {
        None
    }

    /// Makes [`Self::memory`] no older than `time`.
    fn refresh(&self, _time: Timestamp) {}

    /// No byte that [`Self::memory`] gives was read before this.
    fn memory_time(&self) -> Timestamp {
        Timestamp::BOOT
    }

    /// Whether [`Self::memory`] is that of a running process, and may change until it is read.
    fn is_running(&self) -> bool {
        false
    }

    /// As they are now.
    fn mappings(&self) -> Vec<Mapping> {
        Vec::new()
    }

    /// The file system as the process sees it.
    fn root(&self) -> Option<&Rc<Root>> {
        None
    }

    /// The contents of a mapped file, if the view holds them itself.
    fn file_image(&self, _mapping: &Mapping) -> Option<Arc<dyn FileImage>> {
        None
    }

    fn file_origin(&self, _mapping: &Mapping) -> Option<FileOrigin<'_>> {
        None
    }

    fn perf_map(&self) -> Option<PerfMap<'_>> {
        None
    }

    /// The maps of those from whom it has been forked, and whose generated code it has, oldest first.
    fn inherited_perf_maps(&self) -> &[InheritedMap] {
        &[]
    }

    fn jitdump(&self, _mapping: &Mapping) -> Option<Jitdump> {
        None
    }

    fn has_thread(&self, _tid: Pid) -> Option<bool> {
        None
    }

    /// How often a thread has got a CPU.
    fn turns(&self, _tid: Pid) -> Option<u64> {
        None
    }

    /// The kernel's name for a thread.
    fn thread_name(&self, _tid: Pid) -> Option<String> {
        None
    }

    /// A thread's id in the process's own pid namespace.
    fn inner_tid(&self, tid: Pid) -> Pid {
        tid
    }
}
