//! x86-64: its registers, and what its instructions do to the stack.

mod machine;
pub mod plt;
pub mod prologue;
mod steady;
pub mod thread;
mod trace;

pub use machine::Machine;
pub use steady::{RunEnd, in_prologue, steady_run};
pub use trace::{Landmark, trace};

pub use super::{CALLEE_SAVED, Caller, FP, IP, SP, Traced, Value, Verdict};

/// A register's slot is its number in DWARF.
pub const RDX: u16 = 1;
pub const RBX: u16 = 3;
pub const R13: u16 = 13;
pub const R15: u16 = 15;

/// perf's number for the register in each slot.
pub const PERF_NUMBERS: [u64; 17] = [0, 3, 2, 1, 4, 5, 6, 7, 16, 17, 18, 19, 20, 21, 22, 23, 8];

/// The index of each in the kernel's `struct pt_regs`.
pub const SAVED_INDICES: [usize; 17] = [10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16];

/// By `orig_ax`, which is negative after any other way into the kernel.
pub fn is_in_system_call(saved: &[u64]) -> bool {
    saved.get(15).is_some_and(|number| *number as i64 >= 0)
}

/// The length of `syscall`, by which the kernel moves the pc back to restart a call.
pub const SYSCALL_LENGTH: u64 = 2;
