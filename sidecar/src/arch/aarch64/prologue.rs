//! What the instructions around a pc tell of its frame, where no unwind table does.

use std::ops::Range;

use super::instruction::{self, Instruction};
use super::{FRAME_POINTER, INSTRUCTION, Landmark, Machine, STACK_POINTER, trace};
use crate::core::arch::{Caller, Cursor, Value, Verdict};
use crate::core::model::{Address, Memory};

/// How far a function is thought to reach from any of its addresses. A longer jump leaves it.
const REACH: u64 = 1 << 16;

pub fn callers(code: &dyn Memory, cursor: &Cursor, budget: usize) -> Vec<Caller> {
    let (mut entered, mut has_left) = (None, false);
    let judge = |landmark, machine: &Machine| {
        let caller = match landmark {
            // The record may lie low in its frame, which only the way out tells.
            Landmark::Enter(caller) => {
                entered.get_or_insert(caller);
                return Verdict::Continue;
            }
            Landmark::Leave => {
                has_left = true;
                return Verdict::Continue;
            }
            Landmark::Return(caller) => caller,
            Landmark::Jump { through } if through != Some(Value::IN_CODE) => machine.returning(),
            _ => return Verdict::Continue,
        };
        // The stack pointer is lost where a variable number of arguments is dropped.
        if caller.pc == Caller::BY_FRAME_POINTER.pc && caller.sp.above(Caller::BY_FRAME_POINTER.sp).is_none() {
            Verdict::Certain(Caller::BY_FRAME_POINTER)
        } else if !caller.pc.is_known() {
            // The path has run past a call that does not return.
            Verdict::Continue
        } else if matches!(landmark, Landmark::Return(_)) || caller.pc == Caller::BY_FRAME_POINTER.pc {
            Verdict::Certain(caller)
        } else if cursor.interrupted {
            Verdict::Possible(caller)
        } else {
            Verdict::Continue
        }
    };
    let pc = cursor.pc();
    let traced = trace(code, pc, pc.saturating_sub(REACH)..pc.saturating_add(REACH), budget, judge);
    let possible = traced.possible.into_iter().filter(|_| !has_left);
    traced.certain.into_iter().chain(entered).chain(possible).collect()
}

pub fn frame_size_at_call(code: &dyn Memory, function: Range<Address>, pc: Address, budget: usize) -> Option<i32> {
    let mut size = None;
    trace(code, function.start, function, budget, |landmark, machine| {
        if landmark != (Landmark::Call { returns_to: pc }) {
            return Verdict::Continue;
        }
        size = machine.get(FRAME_POINTER).above(machine.get(STACK_POINTER));
        Verdict::Certain(machine.returning())
    });
    size
}

pub fn last_instruction(code: &[u8], start: Address) -> Option<Address> {
    use Instruction::{Call, Hint, Jump, JumpThrough, Return, Trap};
    let address = start.wrapping_add(code.len() as u64).wrapping_sub(INSTRUCTION);
    // What follows a jump, a return or padding was jumped to. After a call, the time was the callee's.
    match instruction::decode(u32::from_le_bytes(*code.last_chunk()?), address) {
        Call(_) | Jump(_) | JumpThrough(_) | Return(_) | Trap | Hint => None,
        _ => Some(address),
    }
}

#[cfg(test)]
mod tests {
    use super::super::LR;
    use super::*;
    use crate::core::arch::{FP, SP};
    use crate::core::model::{Answers, Arch};

    const FRAMELESS: Caller = Caller { pc: Value::register(LR), sp: Value::register(SP), fp: Value::register(FP) };

    /// At each instruction.
    fn first_callers(code: &[u32]) -> Vec<Option<Caller>> {
        let mut memory = Answers::default();
        memory.push(0, &code.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<u8>>());
        let at = |pc| Cursor { interrupted: true, ..Cursor::caller_on(Arch::Aarch64, 4 * pc as u64, 0, None) };
        (0..code.len()).map(|pc| callers(&memory, &at(pc), 100).first().copied()).collect()
    }

    #[test]
    fn a_record_at_the_bottom_of_its_frame_is_found_with_the_frame_s_size() {
        let code = [
            0xd503_233f, // paciasp
            0xa9bd_7bfd, // stp x29, x30, [sp, #-48]!
            0x9100_03fd, // mov x29, sp
            0x9400_0040, // bl .+0x100
            0xa8c3_7bfd, // ldp x29, x30, [sp], #48
            0xd503_23bf, // autiasp
            0xd65f_03c0, // ret
        ];
        let framed = Caller { pc: Value::memory(SP, 8), sp: Value::register(SP).plus(48), fp: Value::memory(SP, 0) };
        assert_eq!(
            first_callers(&code),
            [FRAMELESS, FRAMELESS, framed, framed, framed, FRAMELESS, FRAMELESS].map(Some)
        );
    }

    #[test]
    fn a_frame_of_any_size_goes_by_its_frame_pointer_and_may_end_in_a_tail_call() {
        let code = [
            0xa9bf_7bfd, // stp x29, x30, [sp, #-16]!
            0x9100_03fd, // mov x29, sp
            0xcb22_63ff, // sub sp, sp, x2
            0xd63f_0100, // blr x8
            0x9100_03bf, // mov sp, x29
            0xa8c1_7bfd, // ldp x29, x30, [sp], #16
            0xd61f_0220, // br x17
        ];
        let (pushed, whole) = (Caller::by_frame_size(16), Caller::BY_FRAME_POINTER);
        assert_eq!(first_callers(&code), [FRAMELESS, pushed, whole, whole, whole, pushed, FRAMELESS].map(Some));
    }

    #[test]
    fn a_switch_is_no_tail_call() {
        let code = [
            0x1000_0061, // adr x1, .+12
            0x8b20_8821, // add x1, x1, w0, sxtb #2
            0xd61f_0020, // br x1
        ];
        assert_eq!(first_callers(&code)[0], None);
    }
}
