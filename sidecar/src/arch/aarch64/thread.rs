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
use crate::core::arch::{Cursor, FP, IP, SP};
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
/// Where the record of its floating-point registers begins, and with what (`FPSIMD_MAGIC` and the record's size).
const FIRST_RECORD: u64 = 592;
const FIRST_RECORD_HEAD: u64 = 0x210_4650_8001;
const SECOND_ARGUMENT: Register = 1;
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

/// The start of the code to which a signal's handler returns, if the cursor is in it. From Linux 5.8 on that has no
/// unwind table (arch/arm64/kernel/vdso/sigreturn.S).
pub fn signal_return(cursor: &Cursor, code: &dyn Memory) -> Option<Address> {
    let distances: &[u64] = if cursor.interrupted { &[0, 4, 8] } else { &[0] };
    distances.iter().map(|back| cursor.pc().wrapping_sub(*back)).find(|start| code.u64(*start) == Some(SIGNAL_RETURN))
}

/// What the signal has interrupted whose frame is at `sp`. `rt_sigreturn` moves the sp away before it sets the pc.
pub fn interrupted_by_signal(sp: Address, stack: &Stack<'_>) -> Result<Cursor, Stop> {
    if stack.word(sp.wrapping_add(FIRST_RECORD))? != FIRST_RECORD_HEAD {
        return Err(Stop::NoCaller);
    }
    let saved = |register: Register| stack.slot(sp.wrapping_add(SAVED_REGISTERS as u64), register.into());
    let mut registers = Registers::unknown(Arch::Aarch64);
    for (slot, register) in (0..).zip(NUMBERS) {
        registers.set(slot, Some(saved(register)?));
    }
    Ok(Cursor::interrupted(registers))
}

/// The same, if the kernel has begun to give the thread a handler's registers. The link register is the last of them
/// (`setup_return` in arch/arm64/kernel/signal.c), so until then it leads to a frame that is not at the sp.
pub fn interrupted_by_delivery(cursor: &Cursor, stack: &Stack<'_>) -> Option<Cursor> {
    let interrupted = interrupted_by_signal(cursor.sp(), stack).ok()?;
    let is_set_early = |slot: u16| [FP, SP, IP].contains(&slot) || NUMBERS[usize::from(slot)] == SECOND_ARGUMENT;
    let is_kept = |slot| cursor.registers.get(slot) == interrupted.registers.get(slot);
    (0..=IP).all(|slot| is_set_early(slot) || is_kept(slot)).then_some(interrupted)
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

    #[test]
    fn a_handler_has_not_begun_while_the_link_register_is_the_interrupted_one() {
        let frame = |head: u64| -> Vec<u8> {
            [0; SAVED_REGISTERS / 8].into_iter().chain(100..135).chain([head]).flat_map(u64::to_le_bytes).collect()
        };
        let mut registers = Registers::of(Arch::Aarch64, NUMBERS.map(|number| 100 + u64::from(number)));
        for (slot, value) in [(SP, 0x1000), (FP, 0x2000), (IP, 0x3000)] {
            registers.set(slot, Some(value));
        }
        let interrupted_pc = |registers, head| {
            let stack = Stack { base: 0x1000, bytes: &frame(head) };
            interrupted_by_delivery(&Cursor::interrupted(registers), &stack).map(|cursor| cursor.pc())
        };
        assert_eq!(interrupted_pc(registers, FIRST_RECORD_HEAD), Some(132));
        assert_eq!(interrupted_pc(registers, 0), None);
        registers.set(super::super::LR, Some(0x4000));
        assert_eq!(interrupted_pc(registers, FIRST_RECORD_HEAD), None);
    }
}
