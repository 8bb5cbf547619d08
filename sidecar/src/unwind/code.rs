//! What a step may look at besides the stack.

use std::rc::Rc;

use super::Rule;
use crate::core::model::{Address, Answers, Memory, Pid, Stack, Timestamp};

/// What lies at an address.
pub enum Code {
    /// Code of a file, with its unwind rule if the file has one for it.
    File(Option<Rc<Rule>>),
    Generated,
}

/// The executable memory of a process.
pub trait CodeMap {
    fn at(&self, address: Address) -> Option<Code>;
    fn is_generated(&self, address: Address) -> bool;
    /// What a perf map or a jitdump file calls the code.
    fn jit_name(&self, address: Address) -> Option<&str>;
    /// Whether other code has taken this code's place at about the sample's time, so that its name may be the other's.
    fn is_jit_name_in_doubt(&self, _address: Address) -> bool {
        false
    }
    /// The instructions, from files where possible: those outlive the process.
    fn bytes(&self) -> &dyn Memory;
}

pub struct Surroundings<'a> {
    pub code: &'a dyn CodeMap,
    /// As it is now, some time after the sample.
    pub memory: &'a dyn Memory,
    /// No byte of `memory` is older than this, nor is this before the sample.
    pub memory_time: Timestamp,
    /// Whether `memory` may change until it is read.
    pub is_running: bool,
    /// The sample's own copy of its stack.
    pub first_segment: Stack<'a>,
    /// What was copied with the stack because a runtime had asked for it.
    pub answers: &'a Answers,
    /// When the sample was taken.
    pub time: Timestamp,
    /// The thread's id in its own pid namespace.
    pub thread: Pid,
    /// Whether the sample was taken after the instruction that it is due to, as a timer's is.
    pub has_skid: bool,
    /// Whether the sample is that of a wait, and not of a preemption.
    pub is_blocked: bool,
    pub is_in_kernel: bool,
}

impl<'a> Surroundings<'a> {
    /// A copy that has a word at this address. A runtime that switches between stacks asks for the others.
    pub fn segment_at(&self, address: Address) -> Option<Stack<'a>> {
        if self.first_segment.word(address).is_ok() {
            return Some(self.first_segment);
        }
        self.answers.rest_at(address).filter(|bytes| bytes.len() >= 8).map(|bytes| Stack { base: address, bytes })
    }
}
