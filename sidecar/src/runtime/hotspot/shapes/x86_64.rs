//! The shapes on x86-64.

use std::ops::Range;

use super::{Activity, INTERPRETER_BUDGET, METHOD_BUDGET, STUB_BUDGET, StubKind};
use crate::core::arch::Cursor;
use crate::core::arch::x86_64::{
    Caller, FP, Landmark, Machine, R13, R15, RDX, RunEnd, SP, Value, Verdict, in_prologue, steady_run, trace,
};
use crate::core::model::Memory;
use crate::core::runtime::hotspot::blob::{Blob, Compiled};

const MAX_RUNS: usize = 12;
/// `push rbp; mov rbp, rsp`, as `MacroAssembler::enter` encodes them.
const ENTER: [u8; 4] = [0x55, 0x48, 0x8b, 0xec];

/// The interpreter and the adapters pass the caller's own sp in r13, as they extend its frame.
fn with_sender_sp(caller: Caller, machine: &Machine) -> Caller {
    Caller { sp: machine.get(R13), ..caller }
}

/// The quick way for most pcs: the code runs on to a call site or to the epilogue without moving the stack pointer.
fn is_plainly_whole(blob: &Blob, compiled: &Compiled, mut pc: u64, code: &dyn Memory) -> bool {
    let (body, mut runs) = (blob.code.start..blob.code.end.min(compiled.stubs), Vec::<Range<u64>>::new());
    while runs.len() < MAX_RUNS && body.contains(&pc) && !runs.iter().any(|run| run.contains(&pc)) {
        let known = compiled.next_whole(pc).map_or(u64::MAX, |stretch| stretch.start);
        if known > pc {
            let Some((run, end)) = steady_run(code, pc..known.min(body.end)) else { return false };
            runs.push(run);
            match end {
                RunEnd::Call { returns_to } if blob.is_call_site(returns_to) => {}
                RunEnd::Epilogue { frame_size } if frame_size == blob.frame_size => {}
                RunEnd::Epilogue { .. } => return false,
                RunEnd::Call { returns_to: next } | RunEnd::GoesOn(next) => {
                    pc = next;
                    continue;
                }
            }
        }
        for run in runs {
            compiled.add_whole(run);
        }
        return true;
    }
    false
}

pub fn of_method(blob: &Blob, compiled: &Compiled, cursor: &Cursor, code: &dyn Memory) -> Vec<Caller> {
    let pc = cursor.pc();
    // The entry's first instruction may have been overwritten with a jump since.
    if cursor.interrupted && (pc == compiled.verified_entry || pc >= compiled.stubs) {
        return vec![Caller::FRAMELESS];
    }
    if !compiled.is_native {
        if let Some(caller) = in_prologue(code, pc..compiled.frame_complete, blob.frame_size) {
            return vec![caller];
        }
        if is_plainly_whole(blob, compiled, pc, code) {
            return vec![Caller::by_frame_size(blob.frame_size)];
        }
    }
    let judge = |landmark, machine: &Machine| match landmark {
        Landmark::Return => Verdict::Certain(machine.returning()),
        Landmark::Call { returns_to, .. } if blob.is_call_site(returns_to) => {
            Verdict::Certain(machine.below_frame(blob.frame_size))
        }
        Landmark::Enter if compiled.is_native => Verdict::Certain(machine.below_frame(16)),
        // A switch's table.
        Landmark::Jump { target: None, through: None } if !compiled.is_native => {
            Verdict::Certain(machine.below_frame(blob.frame_size))
        }
        Landmark::Jump { .. } => Verdict::Possible(machine.returning()),
        _ => Verdict::Continue,
    };
    let traced = trace(code, pc, blob.code.start..blob.code.end.min(compiled.stubs), METHOD_BUDGET, judge);
    let mut callers: Vec<Caller> = traced.certain.into_iter().chain(traced.possible).collect();
    // A long loop with no call in it. A native wrapper's frame has its size at every call.
    if callers.is_empty() && pc >= compiled.frame_complete || compiled.is_native && !cursor.interrupted {
        callers.push(Caller::by_frame_size(blob.frame_size));
    }
    callers
}

pub fn of_stub(blob: &Blob, cursor: &Cursor, code: &dyn Memory) -> Vec<Caller> {
    let StubKind { replaces, unwinds, is_adapter } = StubKind::of(blob);
    let mut sized = (!cursor.interrupted && blob.frame_size > 0).then(|| Caller::by_frame_size(blob.frame_size));
    let mut others = Vec::new();
    let judge = |landmark, machine: &Machine| match landmark {
        Landmark::Call { .. } if blob.frame_size > 0 && sized.is_none() => {
            sized = Some(machine.below_frame(blob.frame_size));
            Verdict::Continue
        }
        _ if replaces => Verdict::Continue,
        Landmark::Return => Verdict::Certain(machine.returning()),
        // On the way into compiled code r13 is a scratch register, and the caller goes by its fp.
        Landmark::Jump { target: None, .. } if is_adapter => {
            others.push(machine.returning());
            Verdict::Certain(with_sender_sp(machine.returning(), machine))
        }
        // On the way to an exception's handler, the return address is popped: it is jumped to, or passed in rdx.
        Landmark::Jump { through: Some(handler), .. } if unwinds => {
            let popped = [machine.get(RDX), handler].into_iter().filter(|pc| pc.is_known());
            others.splice(..0, popped.map(|pc| Caller { pc, sp: machine.get(SP), fp: machine.get(FP) }));
            Verdict::Continue
        }
        Landmark::Jump { .. } => Verdict::Possible(machine.returning()),
        // Not certain, as a stub may push a word before it enters. It serves stubs that never return.
        Landmark::Enter | Landmark::Leave if others.is_empty() => {
            others.push(if landmark == Landmark::Enter { machine.below_frame(16) } else { Caller::BY_FRAME_POINTER });
            Verdict::Continue
        }
        _ => Verdict::Continue,
    };
    let traced = trace(code, cursor.pc(), blob.code.clone(), STUB_BUDGET, judge);
    traced.certain.into_iter().chain(others).chain(traced.possible).chain(sized).collect()
}

pub fn activity(pc: u64, interpreter: Range<u64>, code: &dyn Memory) -> Option<Activity> {
    // Between the two instructions, the code that lies ahead does not tell that the fp has been pushed.
    if code.bytes(pc.wrapping_sub(1), ENTER.len()).is_some_and(|bytes| bytes == ENTER) {
        return Some(Activity::Entering(Caller { sp: Value::register(R13), ..Caller::by_frame_size(16) }));
    }
    let mut found = None;
    trace(code, pc, interpreter, INTERPRETER_BUDGET, |landmark, machine| {
        found = match landmark {
            Landmark::Enter => Some(Activity::Entering(with_sender_sp(machine.below_frame(16), machine))),
            Landmark::Leave | Landmark::FrameAccess => Some(Activity::Running),
            Landmark::Return => Some(Activity::Leaving(machine.returning())),
            // A virtual thread that is preempted goes on where its thread, in r15, says. Another path will tell.
            Landmark::Jump { through: Some(pc), .. } if pc.is_loaded_through(R15) => None,
            Landmark::Jump { through: Some(pc), .. } if pc.is_known() => {
                Some(Activity::Leaving(Caller { pc, sp: machine.get(SP), fp: machine.get(FP) }))
            }
            Landmark::Jump { target: None, .. } if machine.get(FP) == Value::register(FP) => {
                let rule = with_sender_sp(machine.returning(), machine);
                Some(if rule.sp.is_known() { Activity::Dispatching(rule) } else { Activity::Running })
            }
            Landmark::Jump { .. } | Landmark::Call { .. } => None,
        };
        if found.is_some() { Verdict::Certain(Caller::FRAMELESS) } else { Verdict::Continue }
    });
    found
}
