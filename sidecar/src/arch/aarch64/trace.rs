//! Finds a frame's caller by running its code forward, symbolically, to a point where the frame's shape is known.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::instruction::{self, Access, Instruction};
use super::{FRAME_POINTER, INSTRUCTION, Machine, Register, STACK_POINTER};
use crate::core::arch::{Caller, FP, SP, Traced, Value, Verdict};
use crate::core::model::{Address, Memory};

/// Code is read in aligned pieces, so that the end of a mapping can be read.
const PIECE: u64 = 256;

/// A point of interest. The machine is in the state just before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Landmark {
    /// The frame pointer is set to a record of the one that the trace began with: until here the code had no frame.
    /// The caller's sp is right only if the record ends the frame.
    Enter(Caller),
    /// The stack pointer is set to the frame pointer that the trace began with, so that was this code's frame.
    Leave,
    /// Memory is addressed by the frame pointer that the trace began with.
    FrameAccess,
    /// Of two words on the stack.
    StorePair([Register; 2]),
    Call {
        returns_to: Address,
    },
    Return(Caller),
    /// Out of the traced code, or to the address in a register.
    Jump {
        through: Option<Value>,
    },
}

fn landmark(instruction: Instruction, pc: Address, machine: &Machine, within: &Range<Address>) -> Option<Landmark> {
    let has_first_fp = machine.is_unchanged(FRAME_POINTER);
    match instruction {
        Instruction::Return(register) => Some(Landmark::Return(machine.returning_to(register))),
        Instruction::Call(_) => Some(Landmark::Call { returns_to: pc + INSTRUCTION }),
        Instruction::Jump(target) if !within.contains(&target) => Some(Landmark::Jump { through: None }),
        Instruction::JumpThrough(register) => Some(Landmark::Jump { through: Some(machine.get(register)) }),
        Instruction::Store([Some(first), Some(second)], Access { base: STACK_POINTER, .. }) => {
            Some(Landmark::StorePair([first, second]))
        }
        Instruction::Add { to: FRAME_POINTER, from: STACK_POINTER, amount } if has_first_fp => {
            let caller = machine.above_record(machine.get(STACK_POINTER).plus(amount));
            (caller.pc.is_known() && is_record(caller)).then_some(Landmark::Enter(caller))
        }
        Instruction::Add { to: STACK_POINTER, from: FRAME_POINTER, amount: 0 } if has_first_fp => Some(Landmark::Leave),
        Instruction::Load(_, access) | Instruction::Store(_, access)
            if access.base == FRAME_POINTER && has_first_fp =>
        {
            Some(Landmark::FrameAccess)
        }
        _ => None,
    }
}

/// Whether the trace has stored it, or it was stored just before the trace began.
fn is_record(caller: Caller) -> bool {
    caller.fp == Value::register(FP) || caller.fp.is_loaded_through(SP)
}

struct Window<'a> {
    code: &'a dyn Memory,
    start: Option<Address>,
    bytes: [u8; PIECE as usize],
}

impl Window<'_> {
    fn decode(&mut self, pc: Address) -> Option<Instruction> {
        let start = pc - pc % PIECE;
        if self.start.replace(start) != Some(start) && self.code.read(start, &mut self.bytes).is_none() {
            self.start = None;
            return instruction::at(self.code, pc);
        }
        Some(instruction::decode(u32::from_le_bytes(*self.bytes[(pc - start) as usize..].first_chunk()?), pc))
    }
}

/// Follows the code in `within` from `start` for at most `budget` instructions, asking `judge` at each landmark.
pub fn trace(
    code: &dyn Memory,
    start: Address,
    within: Range<Address>,
    budget: usize,
    mut judge: impl FnMut(Landmark, &Machine) -> Verdict,
) -> Traced {
    let mut window = Window { code, start: None, bytes: [0; _] };
    let mut paths = vec![(start, Machine::new())];
    let (mut seen, mut traced) = (FxHashSet::default(), Traced::default());
    while let Some((mut pc, mut machine)) = paths.pop() {
        while within.contains(&pc) && pc < Address::MAX - INSTRUCTION && seen.insert(pc) {
            if seen.len() > budget {
                return Traced::default();
            }
            let Some(instruction) = window.decode(pc) else { break };
            match landmark(instruction, pc, &machine, &within)
                .map_or(Verdict::Continue, |landmark| judge(landmark, &machine))
            {
                Verdict::Continue => {}
                Verdict::Certain(caller) => return Traced { certain: Some(caller), possible: Vec::new() },
                Verdict::Possible(caller) => {
                    traced.offer(caller);
                    break;
                }
            }
            pc += INSTRUCTION;
            match instruction {
                Instruction::Return(_) | Instruction::JumpThrough(_) | Instruction::Trap => break,
                Instruction::Jump(target) => pc = target,
                Instruction::Branch(target) => paths.push((target, machine.clone())),
                _ => machine.execute(instruction),
            }
        }
    }
    traced
}
