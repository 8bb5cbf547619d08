//! x86-64: its registers, and what its instructions do to the stack.

mod machine;
pub mod plt;
pub mod prologue;
mod steady;
pub mod thread;
mod trace;

pub use machine::{Caller, Machine, Value};
pub use steady::{RunEnd, in_prologue, steady_run};
pub use trace::{Landmark, Traced, Verdict, trace};

/// Registers go by DWARF's numbers.
pub const RDX: u16 = 1;
pub const RBX: u16 = 3;
pub const FP: u16 = 6;
pub const SP: u16 = 7;
pub const R13: u16 = 13;
pub const R15: u16 = 15;
pub const IP: u16 = 16;

/// rbx, rbp and r12 to r15.
pub const CALLEE_SAVED: u32 = 1 << RBX | 1 << FP | 0xf << 12;

/// perf's number for each of our registers.
pub const PERF_NUMBERS: [u64; 17] = [0, 3, 2, 1, 4, 5, 6, 7, 16, 17, 18, 19, 20, 21, 22, 23, 8];

/// The kernel's `struct pt_regs`, and the index in it of each of our registers.
pub type SavedRegisters = [u64; 21];
pub const SAVED_INDICES: [usize; 17] = [10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16];

pub const ELF_MACHINE: u16 = object::elf::EM_X86_64;

/// By `orig_ax`, which is negative after any other way into the kernel.
pub fn is_in_system_call(saved: &SavedRegisters) -> bool {
    saved[15] as i64 >= 0
}

/// The length of `syscall`, by which the kernel moves the pc back to restart a call.
pub const SYSCALL_LENGTH: u64 = 2;

/// perf's `sample_regs_user` for these registers.
pub fn perf_mask(registers: impl IntoIterator<Item = u16>) -> u64 {
    registers.into_iter().fold(0, |mask, register| mask | 1 << PERF_NUMBERS[usize::from(register)])
}

/// The numbers of the system calls in which an event loop waits.
pub const POLL_CALLS: [i64; 2] = [libc::SYS_epoll_wait, libc::SYS_epoll_pwait];
