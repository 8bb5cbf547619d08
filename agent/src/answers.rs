//! Copies what the sidecar has asked for with a stack, such as a virtual thread's frames in the heap.
//!
//! The collector may have unmapped what a stale pointer leads to, so the kernel does the reading. That is by `pread`,
//! since a seccomp filter might kill the process for `process_vm_readv`.
#![deny(clippy::indexing_slicing, clippy::panic)]

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use stackweave_wire::ask::{self, Step};
use stackweave_wire::record::REGISTERS;

use crate::arch::{FP, SP, TASK, thread_pointer};

pub const MAX_ANSWERS: usize = 256 << 10;

/// It depends only on the VM, so the first recording's serves all.
static ASK: OnceLock<Vec<Step>> = OnceLock::new();

pub fn set_ask(steps: Vec<Step>) {
    let _ = ASK.set(steps);
}

pub struct OwnMemory(Option<File>);

impl OwnMemory {
    pub fn open() -> Self {
        Self(File::open("/proc/self/mem").ok())
    }

    /// Returns the part of `room` that it has filled. Safe in a signal handler.
    pub fn answer<'a>(&self, registers: &[u64; REGISTERS], room: &'a mut [u8]) -> &'a [u8] {
        let (Some(steps), Some(memory)) = (ASK.get(), &self.0) else { return &[] };
        let thread = [registers[SP], registers[FP], registers[TASK], thread_pointer()];
        let read = |address, bytes: &mut [u8]| memory.read_at(bytes, address).is_ok_and(|length| length == bytes.len());
        let length = ask::run(steps, thread, &read, room);
        room.get(..length).unwrap_or_default()
    }
}
