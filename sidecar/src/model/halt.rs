//! A time in which a process or an event loop did not get on with its work, as its source tells it.

use std::ops::Range;

use super::{Pid, Probe, Timestamp};

/// One that goes on is told again, with the blame for its newest part.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Halt {
    pub pid: Pid,
    /// 0 for the whole process.
    pub tid: Pid,
    pub period: Range<Timestamp>,
    pub kind: String,
    /// Whether it has lasted for `--min-block`.
    pub is_stall: bool,
    pub is_collection: bool,
    pub blames: Vec<Blame>,
}

/// The length of a period is to be shared among the samples that these threads have had in it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Blame {
    pub probe: Probe,
    pub period: Range<Timestamp>,
    pub threads: Vec<Pid>,
    /// It is to stand on top of their stacks.
    pub leaf: Option<String>,
}
