//! What the C library and the kernel put on a thread's stack.
//!
//! The kernel copies until it meets a page that it cannot read, which is often far into the next mapping. glibc keeps
//! a thread's descriptor above its stack, and the descriptor starts like this:
//!
//! ```text
//! | its own address | dtv | its own address | ... | the stack protector's canary, whose low byte is 0 |
//! 0                 8     16                      40
//! ```

use super::{RAX, RDI, RDX, RSI, SYSCALL_LENGTH};
use crate::core::arch::{Cursor, SP};
use crate::core::model::{Address, Arch, Memory, Registers, Stack, Stop};

const ALIGNMENT: usize = 64;
/// Where a signal's frame has the interrupted sp and then the pc: from the handler's sp at its entry, and from the sp
/// at its `rt_sigreturn` (`struct rt_sigframe` in arch/x86/include/asm/sigframe.h).
pub const SAVED_AT: [usize; 2] = [168, 160];
/// Where the latter has its `struct sigcontext`, and the index in that of each slot's register.
const SIGNAL_CONTEXT: u64 = 40;
const CONTEXT_INDICES: [i64; 17] = [13, 12, 14, 11, 9, 8, 10, 15, 0, 1, 2, 3, 4, 5, 6, 7, 16];
/// The index of the code segment, and its value in a 64-bit program (`__USER_CS`).
const CODE_SEGMENT: i64 = 18;
const USER_CODE: u16 = 0x33;
/// The frame's `siginfo` follows its `struct ucontext`.
const CONTEXT_SIZE: u64 = 304;
const LAST_SIGNAL: u64 = 64;
/// `mov $15, %rax; syscall`, and the same with `%eax`.
const SIGNAL_RETURNS: [&[u8]; 2] = [b"\x48\xc7\xc0\x0f\0\0\0\x0f\x05", b"\xb8\x0f\0\0\0\x0f\x05"];
const LONGEST_RETURN: usize = SIGNAL_RETURNS[0].len();

fn is_descriptor(line: &[u8; ALIGNMENT], address: Address) -> bool {
    let word = |index: usize| u64::from_le_bytes(line.as_chunks().0[index]);
    word(0) == address && word(2) == address && word(1) != address && word(5) & 0xff == 0 && word(5) >> 48 != 0
}

/// How many of the bytes at `address` lie below a thread's descriptor, if they hold one.
pub fn below_descriptor(bytes: &[u8], address: Address) -> Option<usize> {
    let first = address.wrapping_neg() as usize % ALIGNMENT;
    let mut lines = bytes.get(first..)?.as_chunks().0.iter().zip((first..).step_by(ALIGNMENT));
    lines.find(|(line, offset)| is_descriptor(line, address.wrapping_add(*offset as u64))).map(|(_, offset)| offset)
}

/// The start of the code to which a signal's handler returns, if the cursor is in it. musl's has no unwind table
/// (src/signal/x86_64/restore.s), and a thread that is in the system call is past the end of glibc's.
pub fn signal_return(cursor: &Cursor, code: &dyn Memory) -> Option<Address> {
    let pc = cursor.pc();
    let mut around = [0; 2 * LONGEST_RETURN];
    code.read(pc.wrapping_sub(LONGEST_RETURN as u64), &mut around)?;
    for bytes in SIGNAL_RETURNS {
        let all = [0, bytes.len() - SYSCALL_LENGTH as usize, bytes.len()];
        let distances = if cursor.interrupted { &all[..] } else { &[0] };
        if let Some(back) = distances.iter().find(|back| around[LONGEST_RETURN - **back..].starts_with(bytes)) {
            return Some(pc.wrapping_sub(*back as u64));
        }
    }
    None
}

/// What the signal has interrupted whose frame is at `sp`. `rt_sigreturn` moves the sp away before it sets the pc.
pub fn interrupted_by_signal(sp: Address, stack: &Stack<'_>) -> Result<Cursor, Stop> {
    if stack.slot(sp.wrapping_add(SIGNAL_CONTEXT), CODE_SEGMENT)? as u16 != USER_CODE {
        return Err(Stop::NoCaller);
    }
    let mut registers = Registers::unknown(Arch::X86_64);
    for (slot, index) in (0..).zip(CONTEXT_INDICES) {
        registers.set(slot, Some(stack.slot(sp.wrapping_add(SIGNAL_CONTEXT), index)?));
    }
    Ok(Cursor::interrupted(registers))
}

/// Whether a handler's arguments point to a frame that is neither at the sp nor above it. The kernel sets them, then
/// the pc, and only then the sp (`x64_setup_rt_frame` in arch/x86/kernel/signal_64.c).
pub fn is_ahead_of_signal_frame(registers: &Registers, stack: &Stack<'_>) -> bool {
    let [Some(0), Some(signal), Some(info), Some(context), Some(sp)] =
        [RAX, RDI, RSI, RDX, SP].map(|slot| registers.get(slot))
    else {
        return false;
    };
    let has_arguments = (1..=LAST_SIGNAL).contains(&signal) && info.wrapping_sub(context) == CONTEXT_SIZE;
    has_arguments && (context < sp || interrupted_by_signal(context, stack).is_err())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_descriptor_ends_a_stack() {
        let stack = |words: [u64; 6]| -> Vec<u8> {
            [7; 9].into_iter().chain(words).chain([7; 9]).flat_map(u64::to_le_bytes).collect()
        };
        let canary = 0x1234_5678_9abc_de00;
        assert_eq!(below_descriptor(&stack([0x1040, 1, 0x1040, 0, 0, canary]), 0xff8), Some(72));
        // Empty lists point to themselves too.
        assert_eq!(below_descriptor(&stack([0x1040, 0x1040, 0x1040, 0, 0, canary]), 0xff8), None);
        assert_eq!(below_descriptor(&stack([0x1040, 1, 0x1040, 0, 0, 0x1000]), 0xff8), None);
    }

    #[test]
    fn a_handler_has_not_begun_until_the_sp_is_at_its_frame() {
        let mut frame = [0; 200];
        frame[192] = USER_CODE as u8;
        let is_ahead = |sp, info| {
            let mut registers = Registers::all([0; 17]);
            for (slot, value) in [(RDI, 10), (RSI, info), (RDX, 0x1008), (SP, sp)] {
                registers.set(slot, Some(value));
            }
            is_ahead_of_signal_frame(&registers, &Stack { base: sp, bytes: &frame })
        };
        assert!(is_ahead(0x2000, 0x1138));
        // The frame is on an alternate stack.
        assert!(is_ahead(0x100, 0x1138));
        assert!(!is_ahead(0x1000, 0x1138));
        assert!(!is_ahead(0x2000, 0x1140));
    }
}
