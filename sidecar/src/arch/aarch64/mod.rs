//! aarch64: its registers, and what its instructions do to the stack.
//!
//! A call leaves its return address in x30, the link register. A function that makes calls of its own stores that
//! beside its caller's frame pointer, as a *frame record*, which may lie anywhere in its frame (AAPCS64, 6.4.6).

pub mod instruction;
pub mod link;
mod machine;
pub mod plt;
pub mod prologue;
pub mod thread;
mod trace;

pub use self::machine::Machine;
pub use self::trace::{Landmark, trace};
use crate::core::model::{Address, Memory};

/// A register by its own number, which is also DWARF's, perf's and its index in `struct user_pt_regs`.
pub type Register = u8;

pub const FRAME_POINTER: Register = 29;
pub const LINK: Register = 30;
pub const STACK_POINTER: Register = 31;
/// It has the stack pointer's number in an instruction, and here the pc's, which no instruction names.
pub const ZERO: Register = 32;

/// The register in each slot: those that compilers and runtimes keep a frame's facts in.
pub const NUMBERS: [Register; 17] = [30, 3, 8, 19, 9, 12, 29, 31, 13, 16, 17, 1, 20, 21, 28, 22, 32];
pub const LR: u16 = 0;

/// The length of each.
pub const INSTRUCTION: u64 = 4;

/// A signed return address has its signature above these bits. The kernel maps nothing higher unless a program asks
/// for it (Documentation/arch/arm64/memory.rst).
pub const ADDRESS_MASK: u64 = (1 << 48) - 1;

pub fn slot(register: Register) -> Option<u16> {
    NUMBERS.iter().position(|number| *number == register).map(|slot| slot as u16)
}

/// `None` if the instruction before `pc` cannot be read.
pub fn follows_call(code: &dyn Memory, pc: Address) -> Option<bool> {
    Some(matches!(instruction::at(code, pc.checked_sub(INSTRUCTION)?)?, instruction::Instruction::Call(_)))
}

/// The kernel moves the pc of a call that it will restart back to its `svc`.
pub fn is_at_system_call(code: &dyn Memory, pc: Address) -> bool {
    let is_call = |address| instruction::at(code, address) == Some(instruction::Instruction::SystemCall);
    is_call(pc) || is_call(pc.wrapping_sub(INSTRUCTION))
}
