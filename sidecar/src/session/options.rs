//! What to record, whoever asked: the command line, a library's caller, or a target that has started us.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use crate::core::pipeline::Detail;
use crate::core::runtime;
use crate::core::source::WaitFilter;

#[derive(Clone, Debug, Default)]
pub enum Target {
    Command(Vec<OsString>),
    /// Pids or names.
    Processes(Vec<String>),
    Cgroup(PathBuf),
    #[default]
    All,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Capture {
    /// bpf where that works, and otherwise perf
    #[default]
    Auto,
    /// A BPF program copies the part that is in use, up to 1 MB; needs Linux 5.15 and root
    Bpf,
    /// perf copies a fixed 64 KB
    Perf,
}

/// When a flight recorder writes what it has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    /// In percent of a core, over a second.
    CpuAbove(f64),
    StallAbove(Duration),
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub target: Target,
    /// Whether running processes bring the descendants that they have already.
    pub children: bool,
    /// Empty for `cpu`.
    pub events: Vec<String>,
    pub frequency: Option<u64>,
    /// In the event's own unit.
    pub period: Option<u64>,
    /// Bytes between allocation samples, where `period` is another event's.
    pub alloc_interval: Option<u64>,
    /// The same for native memory.
    pub native_interval: Option<u64>,
    /// Shorter waits for locks are left out.
    pub shortest_lock_wait: Duration,
    pub user_only: bool,
    pub capture: Capture,
    pub stack_size: Option<u32>,
    pub tracepoint_filter: Option<String>,
    pub waits: WaitFilter,
    pub live: bool,
    pub duration: Option<Duration>,
    pub window: Option<Duration>,
    /// The length of the first window, where that is another.
    pub first_window: Option<Duration>,
    /// For a flight recorder, how much is kept.
    pub last: Option<Duration>,
    pub rules: Vec<Rule>,
    pub detail: Detail,
    pub runtimes: runtime::Settings,
}
