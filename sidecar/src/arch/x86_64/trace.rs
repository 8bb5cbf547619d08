//! Finds a frame's caller by running its code forward, symbolically, to a point where the frame's shape is known.
//!
//! Every path through well-formed code agrees on where the return address is, so any one will do. That makes
//! prologues, epilogues, hand-written stubs and trampolines one case, with no byte patterns for each.

use std::ops::Range;

use iced_x86::{Decoder, DecoderError, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory};
use iced_x86::{Mnemonic, OpKind, Register};
use rustc_hash::{FxBuildHasher, FxHashSet};

use super::machine::number;
use super::{FP, Machine, Traced, Value, Verdict};
use crate::core::model::Memory;

/// A point of interest. The machine is in the state just before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Landmark {
    /// `mov rbp, rsp` with the old rbp just pushed: until here the code had no frame.
    Enter,
    /// The stack pointer is set to the rbp that the trace began with, so that was this code's frame.
    Leave,
    /// Memory is addressed by the rbp that the trace began with.
    FrameAccess,
    Call {
        returns_to: u64,
        target: Option<u64>,
    },
    Return,
    /// A jump out of the traced code, or to an address that is not in the instruction.
    Jump {
        target: Option<u64>,
        through: Option<Value>,
    },
}

/// Reads in aligned pieces, so that code at the end of a mapping can be read.
struct Window<'a> {
    code: &'a dyn Memory,
    start: u64,
    bytes: Vec<u8>,
    /// The next instructions, last first. Setting a decoder up costs as much as decoding one.
    ahead: Vec<Instruction>,
}

impl<'a> Window<'a> {
    const PIECE: u64 = 256;
    const MAX_AHEAD: usize = 24;

    fn new(code: &'a dyn Memory, start: u64) -> Self {
        let bytes = Vec::with_capacity(3 * Self::PIECE as usize);
        Self { code, start, bytes, ahead: Vec::with_capacity(Self::MAX_AHEAD) }
    }

    fn decode(&mut self, pc: u64) -> Option<Instruction> {
        if self.ahead.last().is_none_or(|next| next.ip() != pc) {
            self.decode_run(pc)?;
        }
        self.ahead.pop()
    }

    fn decode_run(&mut self, pc: u64) -> Option<()> {
        if pc.checked_sub(self.start).is_none_or(|offset| offset > self.bytes.len() as u64) || self.bytes.len() > 4096 {
            self.start = pc;
            self.bytes.clear();
        }
        self.ahead.clear();
        loop {
            let mut decoder = Decoder::with_ip(64, &self.bytes[(pc - self.start) as usize..], pc, DecoderOptions::NONE);
            while self.ahead.len() < Self::MAX_AHEAD {
                let instruction = decoder.decode();
                if decoder.last_error() != DecoderError::None {
                    break;
                }
                self.ahead.push(instruction);
                if instruction.flow_control() != FlowControl::Next {
                    break;
                }
            }
            if !self.ahead.is_empty() || decoder.last_error() != DecoderError::NoMoreBytes {
                self.ahead.reverse();
                return Some(());
            }
            let (known, end) = (self.bytes.len(), self.start.checked_add(self.bytes.len() as u64)?);
            self.bytes.resize(known + (Self::PIECE - end % Self::PIECE) as usize, 0);
            if self.code.read(end, &mut self.bytes[known..]).is_none() {
                self.bytes.truncate(known);
                return None;
            }
        }
    }
}

fn landmark(instruction: &Instruction, machine: &Machine, within: &Range<u64>) -> Option<Landmark> {
    let target = (instruction.op0_kind() == OpKind::NearBranch64).then(|| instruction.near_branch64());
    let first_fp = machine.get(FP) == Value::register(FP);
    let moves = |to, from| {
        instruction.mnemonic() == Mnemonic::Mov
            && (instruction.op0_register(), instruction.op1_register()) == (to, from)
    };
    match instruction.flow_control() {
        FlowControl::Return => Some(Landmark::Return),
        FlowControl::Call | FlowControl::IndirectCall if instruction.mnemonic() == Mnemonic::Call => {
            Some(Landmark::Call { returns_to: instruction.next_ip(), target })
        }
        FlowControl::UnconditionalBranch if target.is_some_and(|target| within.contains(&target)) => None,
        FlowControl::UnconditionalBranch | FlowControl::IndirectBranch => {
            Some(Landmark::Jump { target, through: number(instruction.op0_register()).map(|held| machine.get(held)) })
        }
        _ if !first_fp => None,
        _ if moves(Register::RBP, Register::RSP) && machine.top(0) == Value::register(FP) => Some(Landmark::Enter),
        _ if moves(Register::RSP, Register::RBP) || instruction.mnemonic() == Mnemonic::Leave => Some(Landmark::Leave),
        _ => (instruction.memory_base() == Register::RBP).then_some(Landmark::FrameAccess),
    }
}

/// Follows the code in `within` from `start` for at most `budget` instructions, asking `judge` at each landmark.
pub fn trace(
    code: &dyn Memory,
    start: u64,
    within: Range<u64>,
    budget: usize,
    mut judge: impl FnMut(Landmark, &Machine) -> Verdict,
) -> Traced {
    let mut window = Window::new(code, start);
    let mut paths = vec![(start, Machine::new())];
    let mut seen = FxHashSet::with_capacity_and_hasher(budget.min(100), FxBuildHasher);
    let (mut factory, mut traced) = (InstructionInfoFactory::new(), Traced::default());
    while let Some((mut pc, mut machine)) = paths.pop() {
        while within.contains(&pc) && seen.insert(pc) {
            if seen.len() > budget {
                return Traced::default();
            }
            let Some(instruction) = window.decode(pc) else { break };
            let landmark = landmark(&instruction, &machine, &within);
            match landmark.map_or(Verdict::Continue, |landmark| judge(landmark, &machine)) {
                Verdict::Continue => {}
                Verdict::Certain(caller) => return Traced { certain: Some(caller), possible: Vec::new() },
                Verdict::Possible(caller) => {
                    traced.offer(caller);
                    break;
                }
            }
            pc = instruction.next_ip();
            match (landmark, instruction.flow_control()) {
                (Some(Landmark::Return | Landmark::Jump { .. }), _) => break,
                (_, FlowControl::Interrupt | FlowControl::Exception) => break,
                _ if instruction.mnemonic() == Mnemonic::Hlt => break,
                // A call of the next instruction is a way to push the pc.
                (Some(Landmark::Call { target, .. }), _) if target == Some(pc) => machine.push_opaque(),
                (Some(Landmark::Call { .. }), _) => machine.call(),
                (_, FlowControl::UnconditionalBranch) => pc = instruction.near_branch64(),
                (_, FlowControl::ConditionalBranch) => paths.push((instruction.near_branch64(), machine.clone())),
                _ => machine.execute(&instruction, &mut factory),
            }
        }
    }
    traced
}

#[cfg(test)]
pub(super) mod tests {
    use super::super::{Caller, SP};
    use super::*;

    pub struct Code<'a>(pub &'a [u8]);

    impl Memory for Code<'_> {
        fn read(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
            let padded = self.0.iter().skip(address as usize).chain(std::iter::repeat(&0xcc));
            for (to, from) in buffer.iter_mut().zip(padded) {
                *to = *from;
            }
            Some(())
        }
    }

    fn at_return(code: &[u8], start: u64) -> Option<Caller> {
        let judge = |landmark, machine: &Machine| match landmark {
            Landmark::Return => Verdict::Certain(machine.returning()),
            _ => Verdict::Continue,
        };
        trace(&Code(code), start, 0..code.len() as u64, 100, judge).certain
    }

    #[test]
    fn every_instruction_of_a_function_finds_the_return_address() {
        // push rbp; sub rsp, 16; L: dec ecx; jnz L; add rsp, 16; pop rbp; ret
        let code = [0x55, 0x48, 0x83, 0xec, 0x10, 0xff, 0xc9, 0x75, 0xfc, 0x48, 0x83, 0xc4, 0x10, 0x5d, 0xc3];
        let (frameless, sized) = (Caller::FRAMELESS, Caller::by_frame_size);
        for (pc, caller) in
            [(0, frameless), (1, sized(16)), (5, sized(32)), (7, sized(32)), (13, sized(16)), (14, frameless)]
        {
            assert_eq!(at_return(&code, pc), Some(caller), "at {pc}");
        }
    }

    #[test]
    fn a_realigned_stack_is_recovered_through_the_frame_pointer() {
        // push rbp; mov rbp, rsp; and rsp, -64; push rax; call +0x100; leave; ret
        let code = [0x55, 0x48, 0x89, 0xe5, 0x48, 0x83, 0xe4, 0xc0, 0x50, 0xe8, 0, 1, 0, 0, 0xc9, 0xc3];
        assert_eq!(at_return(&code, 0), Some(Caller::FRAMELESS));
        assert_eq!(at_return(&code, 8), Some(Caller::BY_FRAME_POINTER));
    }

    #[test]
    fn a_return_address_is_followed_through_a_register() {
        // pop rax; sub rsp, 24; push rax; ret
        let code = [0x58, 0x48, 0x83, 0xec, 0x18, 0x50, 0xc3];
        assert_eq!(at_return(&code, 0).unwrap().pc, Value::memory(SP, 0));
        assert_eq!(at_return(&code, 1).unwrap().pc, Value::register(0));
    }

    #[test]
    fn an_endless_loop_has_no_caller() {
        assert_eq!(at_return(&[0xeb, 0xfe], 0), None);
    }
}
