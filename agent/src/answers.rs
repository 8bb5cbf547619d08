//! Copies what the sidecar has asked for with a stack, such as a virtual thread's frames in the heap.
//!
//! The collector may have unmapped what a stale pointer leads to, so the kernel does the reading. That is by `pread`,
//! since a seccomp filter might kill the process for `process_vm_readv`.
#![deny(clippy::indexing_slicing, clippy::panic)]

use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};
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

/// Carries out an ask on `memory`, which is `/proc/self/mem`, and returns how much of `room` it has filled.
pub fn answer_from(memory: RawFd, steps: &[Step], registers: &[u64; REGISTERS], room: &mut [u8]) -> usize {
    // The C library's `pread` is a cancellation point (pthreads(7)), and would end a cancelled thread wherever it is.
    // SAFETY: the buffer has its stated length.
    let read = |address: u64, bytes: &mut [u8]| unsafe {
        libc::syscall(libc::SYS_pread64, memory, bytes.as_mut_ptr(), bytes.len(), address) == bytes.len() as i64
    };
    ask::run(steps, [registers[SP], registers[FP], registers[TASK], thread_pointer()], &read, room)
}

pub struct OwnMemory(Option<File>);

impl OwnMemory {
    pub fn open() -> Self {
        Self(File::open("/proc/self/mem").ok())
    }

    /// Returns the part of `room` that it has filled. Safe in a signal handler.
    pub fn answer<'a>(&self, registers: &[u64; REGISTERS], room: &'a mut [u8]) -> &'a [u8] {
        let (Some(steps), Some(memory)) = (ASK.get(), &self.0) else { return &[] };
        let length = answer_from(memory.as_raw_fd(), steps, registers, room);
        room.get(..length).unwrap_or_default()
    }
}
