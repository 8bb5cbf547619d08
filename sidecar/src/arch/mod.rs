//! What depends on the processor. The stages use only the names that stand here, and never an architecture's folder.

mod cursor;
pub mod x86_64;

pub use cursor::Cursor;
pub use x86_64::{
    CALLEE_SAVED, Caller, ELF_MACHINE, FP, IP, POLL_CALLS, SP, SYSCALL_LENGTH, SavedRegisters, is_in_system_call,
    perf_mask, plt, prologue, thread,
};
