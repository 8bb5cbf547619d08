//! What the instructions around a pc tell of its frame, where no unwind table does.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic};

use super::{Caller, FP, Landmark, Machine, SP, Value, Verdict, trace};
use crate::core::arch::Cursor;
use crate::core::model::{Address, Memory};

/// How far a function is thought to reach from any of its addresses. A longer jump leaves it.
const REACH: u64 = 1 << 16;
/// Instructions to follow in a function that may be only a prologue.
const OUTLINED_BUDGET: usize = 100;

/// Whether a function is a prologue out of line: it takes its return address away, and enters for its caller.
fn builds_callers_frame(code: &dyn Memory, start: Address) -> bool {
    let judge = |landmark, machine: &Machine| match landmark {
        Landmark::Enter => Verdict::Certain(machine.below_frame(16)),
        _ => Verdict::Continue,
    };
    let entered = trace(code, start, start..start.saturating_add(REACH), OUTLINED_BUDGET, judge).certain;
    entered.is_some_and(|caller| caller.pc == Value::memory(SP, 8))
}

/// The ways to the caller that at most `budget` instructions ahead of the pc show, in the order in which to try them.
pub fn callers(code: &dyn Memory, cursor: &Cursor, budget: usize) -> Vec<Caller> {
    let is_next = |address: Address| cursor.interrupted && address.wrapping_sub(cursor.pc()) <= 32;
    let judge = |landmark, machine: &Machine| match landmark {
        Landmark::Call { returns_to, target: Some(target) }
            if is_next(returns_to) && builds_callers_frame(code, target) =>
        {
            Verdict::Certain(machine.returning())
        }
        Landmark::Enter => Verdict::Certain(machine.below_frame(16)),
        Landmark::Leave => Verdict::Certain(Caller::BY_FRAME_POINTER),
        Landmark::Return => Verdict::Certain(machine.returning()),
        // In a frame that has made a call, the top of the stack may be a stale return address.
        Landmark::Jump { .. } if cursor.interrupted => Verdict::Possible(machine.returning()),
        _ => Verdict::Continue,
    };
    let pc = cursor.pc();
    let traced = trace(code, pc, pc.saturating_sub(REACH)..pc.saturating_add(REACH), budget, judge);
    traced.certain.into_iter().chain(traced.possible).collect()
}

/// The distance from the stack pointer up to the frame pointer, at the call in `function` that returns to `pc`.
pub fn frame_size_at_call(code: &dyn Memory, function: Range<Address>, pc: Address, budget: usize) -> Option<i32> {
    let mut exact = None;
    let mut at_other_calls = Vec::new();
    trace(code, function.start, function, budget, |landmark, machine| {
        if let Landmark::Call { returns_to, .. } = landmark
            && machine.get(FP) == Value::register(SP).plus(-8)
        {
            let size = machine.get(FP).above(machine.get(SP));
            if returns_to == pc {
                exact = Some(size);
                return Verdict::Certain(machine.returning());
            }
            at_other_calls.push(size);
        }
        Verdict::Continue
    });
    if let Some(size) = exact {
        return size;
    }
    // A call behind a jump table is not reached. The size is still sure if all the others agree on it.
    let first = *at_other_calls.first()?;
    if at_other_calls.iter().all(|size| *size == first) { first } else { None }
}

/// The address of the last instruction of `code`, which starts at `start`, if it runs on into the one after it.
pub fn last_instruction(code: &[u8], start: Address) -> Option<Address> {
    let last = Decoder::with_ip(64, code, start, DecoderOptions::NONE).into_iter().last()?;
    // What follows a jump, a return or padding was jumped to. After a call, the time was the callee's.
    let runs_on = matches!(last.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch);
    (runs_on && !last.is_invalid() && last.mnemonic() != Mnemonic::Nop).then(|| last.ip())
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_an_instruction_that_runs_on_comes_before_a_pc() {
        // add rbx, rax; div rcx; jmp +0; nop
        let code = [0x48, 0x01, 0xc3, 0x48, 0xf7, 0xf1, 0xeb, 0x00, 0x90];
        let before = |length: usize| super::last_instruction(&code[..length], 100);
        assert_eq!([0, 3, 5, 6, 8, 9].map(before), [None, Some(100), None, Some(103), None, None]);
    }
}
