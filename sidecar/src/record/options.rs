//! What to record, whoever asked: the command line or the agent's options.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use super::Detail;
use crate::sample::Filter;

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
pub enum Engine {
    /// asgct for one JVM, and vm for the rest or where the agent cannot be had
    #[default]
    Auto,
    /// The agent calls AsyncGetCallTrace: any depth, and works without perf events
    Asgct,
    /// Stacks are walked from outside: nothing is loaded, and it costs the least
    Vm,
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub target: Target,
    /// Empty for `cpu`.
    pub events: Vec<String>,
    pub frequency: Option<u64>,
    pub period: Option<u64>,
    /// Bytes between allocation samples, where `period` is another event's.
    pub alloc_interval: Option<u64>,
    pub engine: Engine,
    pub user_only: bool,
    pub stack_size: Option<u32>,
    pub max_depth: Option<u16>,
    pub tracepoint_filter: Option<String>,
    pub waits: Filter,
    pub live: bool,
    /// Whether the tiers of Java frames are wanted, which `AsyncGetCallTrace` does not tell.
    pub tiers: bool,
    pub duration: Option<Duration>,
    pub window: Option<Duration>,
    /// Whether the target's own agent has started us. It waits for a connection, at its start and at its exit.
    pub is_for_agent: bool,
    pub detail: Detail,
}
