//! A step through code that has no unwind tables: JIT code, trampolines, assembly, musl.

use rustc_hash::FxHashMap;

use super::x86_64::{Caller, FP, Landmark, Machine, SP, Value, Verdict, trace};
use super::{Code, Cursor, FrameAddress, Rule, Stack, Stop, Surroundings};
use crate::target::{MILLISECOND, Memory};

/// Generated code is replaced without notice, so what was learnt of it is kept no longer than this.
const LIFETIME: u64 = 200 * MILLISECOND;
/// Generated code keeps a frame pointer, so only its first and last instructions need the trace.
const GENERATED_BUDGET: usize = 100;
const FILE_BUDGET: usize = 4000;
/// How far a function is thought to reach from any of its addresses. A longer jump leaves it.
const REACH: u64 = 1 << 16;

/// The caller of a frame that keeps a frame pointer.
pub fn frame_pointer_step(cursor: &Cursor, stack: &Stack<'_>) -> Result<Cursor, Stop> {
    match cursor.fp() {
        Some(fp) if fp >= cursor.sp() && fp % 8 == 0 => Caller::BY_FRAME_POINTER.apply(cursor, stack),
        _ => Err(Stop::NoCaller),
    }
}

/// What has been learnt of one process's code.
#[derive(Default)]
pub struct Untabled {
    generated: FxHashMap<FrameAddress, Vec<Caller>>,
    generated_since: u64,
    in_files: FxHashMap<FrameAddress, Vec<Caller>>,
    /// The distance from the stack pointer up to the frame pointer, by return address.
    frame_sizes: FxHashMap<u64, Option<i32>>,
}

/// Whether a function is a prologue out of line: it takes its return address away, and enters for its caller.
fn builds_callers_frame(code: &dyn Memory, start: u64) -> bool {
    let judge = |landmark, machine: &Machine| match landmark {
        Landmark::Enter => Verdict::Certain(machine.below_frame(16)),
        _ => Verdict::Continue,
    };
    let entered = trace(code, start, start..start.saturating_add(REACH), GENERATED_BUDGET, judge).certain;
    entered.is_some_and(|caller| caller.pc == Value::memory(SP, 8))
}

fn candidates(code: &dyn Memory, cursor: &Cursor, budget: usize) -> Vec<Caller> {
    let is_next = |address: u64| cursor.interrupted && address.wrapping_sub(cursor.pc()) <= 32;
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

impl Untabled {
    /// Call it when a file is mapped over other code.
    pub fn forget(&mut self) {
        *self = Self::default();
    }

    /// The caller, and whether it was found by the frame pointer.
    pub fn step(
        &mut self,
        cursor: &Cursor,
        stack: &Stack<'_>,
        around: &Surroundings<'_>,
    ) -> Result<(Cursor, bool), Stop> {
        if around.time > self.generated_since + LIFETIME {
            self.generated.clear();
            self.generated_since = around.time;
        }
        let (cache, budget) = match around.code.at(cursor.address().inside()) {
            Some(Code::Generated) => (&mut self.generated, GENERATED_BUDGET),
            _ => (&mut self.in_files, FILE_BUDGET),
        };
        let callers = cache.entry(cursor.address()).or_insert_with(|| candidates(around.code.bytes(), cursor, budget));
        let is_code = |caller: &Cursor| around.code.at(caller.pc().wrapping_sub(1)).is_some();
        for rule in callers.iter().filter(|rule| **rule != Caller::BY_FRAME_POINTER) {
            match rule.apply(cursor, stack) {
                Ok(caller) if is_code(&caller) => return Ok((caller, false)),
                Err(Stop::CopyEnded) => return Err(Stop::CopyEnded),
                _ => {}
            }
        }
        Some(frame_pointer_step(cursor, stack)?).filter(is_code).map(|caller| (caller, true)).ok_or(Stop::NoCaller)
    }

    /// The frame pointer of a function that has made a call, from the way in which its code leads up to that call.
    /// The kernel tells only the pc and the sp of a blocked thread.
    pub fn recover_frame_pointer(&mut self, cursor: &Cursor, rule: &Rule, code: &dyn Memory) -> Option<u64> {
        let (pc, inside) = (cursor.pc(), cursor.address().inside());
        let size = self.frame_sizes.entry(pc).or_insert_with(|| {
            let function =
                inside.wrapping_add_signed(rule.function.start)..inside.wrapping_add_signed(rule.function.end);
            let (mut exact, mut others) = (None, Vec::new());
            trace(code, function.start, function.clone(), 5 * FILE_BUDGET, |landmark, machine| {
                let Landmark::Call { returns_to, .. } = landmark else { return Verdict::Continue };
                if machine.get(FP) == Value::register(SP).plus(-8) {
                    let size = machine.get(FP).above(machine.get(SP));
                    if returns_to == pc {
                        exact = Some(size);
                        return Verdict::Certain(machine.returning());
                    }
                    others.push(size);
                }
                Verdict::Continue
            });
            // A call behind a jump table is not reached. The size is still sure if all the others agree on it.
            exact.unwrap_or_else(|| others.first().copied().filter(|first| others.iter().all(|size| size == first))?)
        });
        size.map(|size| cursor.sp().wrapping_add_signed(size.into()))
    }
}
