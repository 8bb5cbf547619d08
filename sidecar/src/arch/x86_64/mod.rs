//! x86-64: its registers, and what its instructions do to the stack.

mod machine;
pub mod plt;
pub mod prologue;
mod steady;
pub mod thread;
mod trace;

use iced_x86::{Decoder, DecoderOptions, Mnemonic};
pub use machine::Machine;
pub use steady::{RunEnd, in_prologue, steady_run};
pub use trace::{Landmark, trace};

pub use super::{CALLEE_SAVED, Caller, FP, IP, SP, Traced, Value, Verdict};
use crate::core::model::{Address, Memory};

/// A register's slot is its number in DWARF.
const RAX: u16 = 0;
pub const RDX: u16 = 1;
pub const RBX: u16 = 3;
const RSI: u16 = 4;
const RDI: u16 = 5;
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

/// Whether the bytes before `pc` can be a call. `None` if they cannot be read.
pub fn follows_call(code: &dyn Memory, pc: Address) -> Option<bool> {
    let before = code.u64(pc.checked_sub(8)?)?.to_le_bytes();
    let is_call = |length: usize| {
        let instruction = Decoder::new(64, &before[8 - length..], DecoderOptions::NONE).decode();
        instruction.mnemonic() == Mnemonic::Call && instruction.len() == length
    };
    // A direct call is the most common. Prefixes do not count, since a call is one without them too.
    Some([5, 2, 3, 4, 6, 7].into_iter().any(is_call))
}

/// The length of `syscall`, by which the kernel moves the pc back to restart a call.
pub const SYSCALL_LENGTH: u64 = 2;

#[cfg(test)]
mod tests {
    use super::trace::tests::Code;
    use super::*;

    fn ends_in_call(last: &[u8]) -> Option<bool> {
        follows_call(&Code(&[&[0x90; 8], last].concat()), 8 + last.len() as u64)
    }

    #[test]
    fn a_return_address_follows_a_call_of_any_form_and_no_padding() {
        let calls: [&[u8]; 6] = [
            &[0xe8, 1, 2, 3, 4],
            &[0x41, 0xff, 0xd3],
            &[0xff, 0x50, 8],
            &[0xff, 0x54, 0x24, 8],
            &[0xff, 0x15, 1, 2, 3, 4],
            &[0x43, 0xff, 0x94, 0xc8, 1, 2, 3, 4],
        ];
        assert_eq!(calls.map(ends_in_call), [Some(true); 6]);
        let others: [&[u8]; 4] = [&[0xc3], &[0xff, 0xe0], &[0xe9, 1, 2, 3, 4], &[0x0f, 0x1f, 0x44, 0, 0]];
        assert_eq!(others.map(ends_in_call), [Some(false); 4]);
    }
}
