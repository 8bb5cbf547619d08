//! A thread, as perf's events know it.

use crate::core::model::Pid;

#[derive(Clone, Copy)]
pub struct Task {
    pub pid: Pid,
    pub tid: Pid,
}
