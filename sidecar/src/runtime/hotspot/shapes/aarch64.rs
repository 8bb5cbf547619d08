//! The shapes on aarch64, where a frame that is not built yet, or no longer, has its return address in a register.

use std::ops::Range;

use super::{Activity, INTERPRETER_BUDGET, METHOD_BUDGET, STUB_BUDGET, StubKind};
use crate::core::arch::aarch64::{FRAME_POINTER, LR, Landmark, Machine, NUMBERS, Register, ZERO, trace};
use crate::core::arch::{Caller, Cursor, FP, SP, Value, Verdict};
use crate::core::model::{Address, Memory};
use crate::core::runtime::hotspot::blob::{Blob, Compiled};
use crate::core::runtime::hotspot::frame::Conventions;

const FRAMELESS: Caller = Caller { pc: Value::register(LR), sp: Value::register(SP), fp: Value::register(FP) };
/// Where an exception's handler is told the pc that has thrown it.
const THROWING_PC: Register = 3;

fn sender_sp_register(frame: &Conventions) -> Register {
    NUMBERS[usize::from(frame.sender_sp_register)]
}

/// The interpreter and the adapters pass the caller's own sp in a register, as they extend its frame.
fn with_sender_sp(caller: Caller, frame: &Conventions, machine: &Machine) -> Caller {
    Caller { sp: machine.get(sender_sp_register(frame)), ..caller }
}

pub fn of_method(blob: &Blob, compiled: &Compiled, cursor: &Cursor, code: &dyn Memory) -> Vec<Caller> {
    let pc = cursor.pc();
    // The entry's first instruction may have been overwritten with a jump since.
    if cursor.interrupted && (pc == compiled.verified_entry || pc >= compiled.stubs) {
        return vec![FRAMELESS];
    }
    let whole = Caller::by_frame_size(blob.frame_size);
    let judge = |landmark, machine: &Machine| match landmark {
        Landmark::Return(caller) if caller.pc.is_known() => Verdict::Certain(caller),
        Landmark::Call { returns_to } if blob.is_call_site(returns_to) => {
            Verdict::Certain(machine.below_frame(blob.frame_size))
        }
        Landmark::Enter(caller) if compiled.is_native => Verdict::Certain(caller),
        // A switch's table.
        Landmark::Jump { through: Some(Value::IN_CODE) } => Verdict::Certain(machine.below_frame(blob.frame_size)),
        Landmark::Jump { .. } => Verdict::Possible(machine.returning()),
        _ => Verdict::Continue,
    };
    let traced = trace(code, pc, blob.code.start..blob.code.end.min(compiled.stubs), METHOD_BUDGET, judge);
    let mut callers: Vec<Caller> = traced.certain.into_iter().chain(traced.possible).collect();
    callers.retain(|caller| caller.pc.is_known());
    // A long loop with no call in it. A native wrapper's frame has its size at every call.
    if callers.is_empty() && pc >= compiled.frame_complete || compiled.is_native && !cursor.interrupted {
        callers.push(whole);
    }
    callers
}

pub fn of_stub(frame: &Conventions, blob: &Blob, cursor: &Cursor, code: &dyn Memory) -> Vec<Caller> {
    let StubKind { replaces, unwinds, is_adapter } = StubKind::of(blob);
    let mut sized = (!cursor.interrupted && blob.frame_size > 0).then(|| Caller::by_frame_size(blob.frame_size));
    let mut others = Vec::new();
    let judge = |landmark, machine: &Machine| match landmark {
        Landmark::Call { .. } if blob.frame_size > 0 && sized.is_none() => {
            sized = Some(machine.below_frame(blob.frame_size));
            Verdict::Continue
        }
        _ if replaces => Verdict::Continue,
        Landmark::Return(caller) if caller.pc.is_known() => Verdict::Certain(caller),
        // On the way into compiled code the caller goes by its fp.
        Landmark::Jump { through: Some(_) } if is_adapter => {
            others.push(machine.returning());
            Verdict::Certain(with_sender_sp(machine.returning(), frame, machine))
        }
        Landmark::Jump { through: Some(_) } if unwinds => {
            others.splice(..0, [machine.returning_to(THROWING_PC), machine.returning()]);
            Verdict::Continue
        }
        Landmark::Jump { .. } => Verdict::Possible(machine.returning()),
        // Not certain, as a stub may push words before it enters. It serves stubs that never return.
        Landmark::Enter(caller) if others.is_empty() => {
            others.push(caller);
            Verdict::Continue
        }
        Landmark::Leave if others.is_empty() => {
            others.push(Caller::BY_FRAME_POINTER);
            Verdict::Continue
        }
        _ => Verdict::Continue,
    };
    let traced = trace(code, cursor.pc(), blob.code.clone(), STUB_BUDGET, judge);
    // A poll comes here by a signal, so the link register has some older call's address. The true one is stored only
    // just before the stub calls the VM (`generate_handler_blob` in sharedRuntime_aarch64.cpp).
    let has_call_ahead = cursor.interrupted && sized.is_some();
    if blob.name == "SafepointBlob" && has_call_ahead {
        return Vec::new();
    }
    traced.certain.into_iter().chain(others).chain(traced.possible).chain(sized).collect()
}

/// The interpreter sets the fp before it stores the caller's sp, beside a null (`generate_fixed_frame` in
/// templateInterpreterGenerator_aarch64.cpp).
pub fn activity(frame: &Conventions, pc: Address, interpreter: Range<Address>, code: &dyn Memory) -> Option<Activity> {
    let mut found = None;
    trace(code, pc, interpreter, INTERPRETER_BUDGET, |landmark, machine| {
        let has_first_fp = machine.is_unchanged(FRAME_POINTER);
        match landmark {
            Landmark::Enter(caller) => found = Some(Activity::Entering(with_sender_sp(caller, frame, machine))),
            Landmark::StorePair([ZERO, second]) if second == sender_sp_register(frame) && has_first_fp => {
                found = Some(Activity::Entering(with_sender_sp(Caller::BY_FRAME_POINTER, frame, machine)));
            }
            Landmark::Leave | Landmark::FrameAccess => found = Some(Activity::Running),
            Landmark::Return(caller) if caller.pc.is_known() => found = Some(Activity::Leaving(caller)),
            // Another path may tell more.
            Landmark::Jump { through: Some(_) } if has_first_fp => {
                found.get_or_insert(Activity::Jumping(with_sender_sp(machine.returning(), frame, machine)));
                return Verdict::Continue;
            }
            _ => return Verdict::Continue,
        }
        Verdict::Certain(FRAMELESS)
    });
    found
}
