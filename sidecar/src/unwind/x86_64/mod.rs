//! x86-64: its registers, and what its instructions do to the stack.

mod machine;
mod steady;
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

/// The length of `syscall`, by which the kernel moves the pc back to restart a call.
pub const SYSCALL_LENGTH: u64 = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registers {
    values: [u64; 17],
    known: u32,
}

impl Registers {
    pub fn all(values: [u64; 17]) -> Self {
        Self { values, known: (1 << 17) - 1 }
    }

    pub fn get(&self, register: u16) -> Option<u64> {
        self.values.get(usize::from(register)).copied().filter(|_| self.known >> register & 1 == 1)
    }

    pub fn set(&mut self, register: u16, value: Option<u64>) {
        if let Some(slot) = self.values.get_mut(usize::from(register)) {
            *slot = value.unwrap_or(0);
            self.known = self.known & !(1 << register) | u32::from(value.is_some()) << register;
        }
    }

    pub fn only(&self, mask: u32) -> Self {
        Self { values: self.values, known: self.known & mask }
    }
}
