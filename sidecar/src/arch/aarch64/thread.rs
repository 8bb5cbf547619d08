//! What the C library and the kernel put on a thread's stack.
//!
//! ```text
//! | stack | descriptor | dtv | thread-local storage |
//!         pthread_t    thread pointer
//! ```
//!
//! glibc's descriptor has its list of robust mutexes at 216 (nptl/descr.h). That is empty as a rule:
//!
//! ```text
//! | the address of the next word | its own address | -32 |
//! ```

use super::{NUMBERS, Register};
use crate::core::arch::Cursor;
use crate::core::model::{Address, Arch, Memory, Registers, Stack, Stop};

const ALIGNMENT: usize = 16;
const ROBUST_LIST: usize = 216;
const FUTEX_OFFSET: u64 = -32i64 as u64;
/// Those of glibc 2.17 to 2.42 lie between.
const GLIBC_SIZES: std::ops::Range<u64> = 0x680..0x1000;
const MUSL_SIZE: u64 = 200;
/// The first block of thread-local storage follows the dtv's place, but for its alignment.
const FIRST_BLOCK: std::ops::RangeInclusive<u64> = 16..=4096;

/// Where a signal's frame has x0 and the registers after it (`struct rt_sigframe` in arch/arm64/kernel/signal.c).
const SAVED_REGISTERS: usize = 312;
pub const SAVED_SP: usize = SAVED_REGISTERS + 8 * super::STACK_POINTER as usize;
/// `mov x8, #139; svc #0`
const SIGNAL_RETURN: u64 = 0xd400_0001_d280_1168;

pub fn below_descriptor(bytes: &[u8], address: Address) -> Option<usize> {
    let first = address.wrapping_neg() as usize % ALIGNMENT;
    let words: &[[u8; 8]] = bytes.get(first + ROBUST_LIST..)?.as_chunks().0;
    let is_list = |(words, offset): &(&[[u8; 8]], usize)| {
        let head = address.wrapping_add((offset + ROBUST_LIST + 8) as u64);
        words[2] == FUTEX_OFFSET.to_le_bytes() && words[..2] == [head.to_le_bytes(); 2]
    };
    words.windows(3).step_by(2).zip((first..).step_by(ALIGNMENT)).find(is_list).map(|(_, offset)| offset)
}

pub fn pointer(descriptor: Address, memory: &dyn Memory) -> Option<Address> {
    if memory.u64(descriptor)? == descriptor {
        return descriptor.checked_add(MUSL_SIZE);
    }
    let is_pointer = |pointer: &Address| {
        let dtv = memory.u64(*pointer).filter(|dtv| *dtv != 0);
        let first_block = dtv.and_then(|dtv| memory.word(dtv, 16));
        first_block.is_some_and(|block| FIRST_BLOCK.contains(&block.wrapping_sub(*pointer)))
    };
    GLIBC_SIZES.step_by(ALIGNMENT).map(|size| descriptor.wrapping_add(size)).find(is_pointer)
}

/// Whether the cursor is where a signal's handler returns to. From Linux 5.8 on that has no unwind table
/// (arch/arm64/kernel/vdso/sigreturn.S).
pub fn is_signal_return(cursor: &Cursor, code: &dyn Memory) -> bool {
    let starts_at = |address| code.u64(address) == Some(SIGNAL_RETURN);
    starts_at(cursor.pc()) || cursor.interrupted && [4, 8].iter().any(|back| starts_at(cursor.pc().wrapping_sub(*back)))
}

/// What the signal has interrupted whose frame is at `sp`.
pub fn interrupted_by_signal(sp: Address, stack: &Stack<'_>) -> Result<Cursor, Stop> {
    let saved = |register: Register| stack.slot(sp.wrapping_add(SAVED_REGISTERS as u64), register.into());
    let mut registers = Registers::unknown(Arch::Aarch64);
    for (slot, register) in (0..).zip(NUMBERS) {
        registers.set(slot, Some(saved(register)?));
    }
    Ok(Cursor::interrupted(registers))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_descriptor_ends_a_stack() {
        let stack =
            |list: [u64; 3]| -> Vec<u8> { [7; 36].into_iter().chain(list).flat_map(u64::to_le_bytes).collect() };
        assert_eq!(below_descriptor(&stack([0x1120, 0x1120, FUTEX_OFFSET]), 0xff8), Some(72));
        assert_eq!(below_descriptor(&stack([0x1120, 0x1120, 0]), 0xff8), None);
    }
}
