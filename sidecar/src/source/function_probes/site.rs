//! A place to probe, and its perf event. That is of the PMU `uprobe` or `kprobe`, so nothing is left in tracefs.
//!
//! Such an event must not be inherited. The kernel would set it up anew in the target, with the target's rights and
//! with a pointer into our memory (`perf_uprobe_event_init`), and the target's `fork` or `pthread_create` would fail.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use perf_event::Counter;

use crate::core::advice::{Advice, Right};
use crate::core::model::Pid;
use crate::core::process::{Process, Root};
use crate::core::source::exact::{Action, Channel};
use crate::core::source::perf;
use crate::core::source::perf_event::{PerfEvent, pmu_number};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// By the file's device and inode.
    File {
        identity: (u64, u64),
        offset: u64,
    },
    Kernel(String),
}

#[derive(Clone)]
pub struct Site {
    pub place: Place,
    pub file: Option<Arc<File>>,
    pub action: Action,
}

/// One serves all threads of its process, since the kernel runs the program before it looks for the thread's events.
pub struct Probe {
    _link: OwnedFd,
    _event: Counter,
}

pub fn pmu_name(is_in_kernel: bool) -> &'static str {
    if is_in_kernel { "kprobe" } else { "uprobe" }
}

/// Refuses a host that cannot have such probes.
pub fn check(is_in_kernel: bool) -> Result<(), Advice> {
    let pmu = pmu_name(is_in_kernel);
    if pmu_number(pmu).is_none() {
        let option = format!("CONFIG_{}_EVENTS", pmu.to_uppercase());
        return Err(Advice::new(
            format!("this kernel has no {pmu}s"),
            format!("use one that is built with {option}; `stackweave list` shows the tracepoints that this one has"),
        ));
    }
    match Right::Mount.way() {
        Some(way) if !is_in_kernel => Err(Advice::new("uprobes take CAP_SYS_ADMIN", way)),
        _ => Ok(()),
    }
}

/// `name` is a file's path, or a function of the kernel.
pub fn open_event(name: &str, offset: u64, action: Action, tid: Pid) -> io::Result<Counter> {
    let name = CString::new(name)?;
    let kind = pmu_number(pmu_name(action.is_in_kernel)).ok_or(io::ErrorKind::Unsupported)?;
    let config = [action.is_return.into(), name.as_ptr() as u64, offset];
    perf::builder(&PerfEvent { kind, config, ..PerfEvent::default() }).observe_pid(tid).any_cpu().build()
}

impl Site {
    pub fn open(&self, process: Process, channel: &Channel) -> io::Result<Probe> {
        let (name, offset) = match (&self.place, &self.file) {
            (Place::Kernel(function), _) => (function.clone(), 0),
            (Place::File { offset, .. }, Some(file)) => (Root::path_of(file).display().to_string(), *offset),
            (Place::File { .. }, None) => return Err(io::ErrorKind::NotFound.into()),
        };
        let mut event = open_event(&name, offset, self.action, process.living_thread())?;
        let program = channel.probes().ok_or(io::ErrorKind::Unsupported)?;
        let link = program.attach(perf::descriptor(&event), self.action, process.0, channel.source())?;
        event.enable()?;
        Ok(Probe { _link: link, _event: event })
    }
}

/// The kernel waits for tens of milliseconds to close each, so they are closed side by side.
pub fn close_all(probes: impl IntoIterator<Item = impl Send + 'static>) -> Vec<std::thread::JoinHandle<()>> {
    let close = |probe| std::thread::Builder::new().name("unprobe".into()).stack_size(64 << 10).spawn(|| drop(probe));
    probes.into_iter().filter_map(|probe| close(probe).ok()).collect()
}
