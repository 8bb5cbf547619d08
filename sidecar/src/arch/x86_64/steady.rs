//! Short cuts for [`super::trace`], for straight code that leaves the stack pointer alone or builds a plain frame.

use std::ops::Range;

use iced_x86::{Code, Decoder, DecoderError, DecoderOptions, FlowControl, Instruction, Register};

use super::Caller;
use crate::core::model::Memory;

const MAX_RUN: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunEnd {
    /// At this address, by a jump or because the run is long or at the end of its range.
    GoesOn(u64),
    Call {
        returns_to: u64,
    },
    /// `add rsp, N; pop rbp`, which takes down a frame of this size, with its return address.
    Epilogue {
        frame_size: i32,
    },
}

fn decoder<'a>(code: &dyn Memory, within: &Range<u64>, bytes: &'a mut [u8; MAX_RUN]) -> Option<Decoder<'a>> {
    let length = within.end.checked_sub(within.start).filter(|length| *length > 0)?;
    let bytes = &mut bytes[..length.min(MAX_RUN as u64) as usize];
    code.read_once(within.start, bytes)?;
    Some(Decoder::with_ip(64, bytes, within.start, DecoderOptions::NONE))
}

/// Whether the next instruction may follow it, with the same stack pointer.
fn is_steady(instruction: &Instruction) -> bool {
    let operands = [instruction.op0_register(), instruction.op1_register()].map(Register::full_register);
    matches!(instruction.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch)
        && instruction.code() != Code::Hlt
        && !instruction.is_stack_instruction()
        && !operands.contains(&Register::RSP)
}

/// Runs from the start of `within`, past branches that need not be taken. Returns the addresses of the instructions
/// that have the stack pointer of the first, unless the last changes the stack or the flow in a way that is not known.
pub fn steady_run(code: &dyn Memory, within: Range<u64>) -> Option<(Range<u64>, RunEnd)> {
    let mut bytes = [0; MAX_RUN];
    let mut decoder = decoder(code, &within, &mut bytes)?;
    let (mut instruction, mut next) = (decoder.decode(), within.start);
    while is_steady(&instruction) {
        next = instruction.next_ip();
        decoder.decode_out(&mut instruction);
    }
    let end = match instruction.code() {
        _ if decoder.last_error() == DecoderError::NoMoreBytes && next > within.start => {
            return Some((within.start..next, RunEnd::GoesOn(next)));
        }
        Code::Jmp_rel8_64 | Code::Jmp_rel32_64 => RunEnd::GoesOn(instruction.near_branch64()),
        Code::Call_rel32_64 | Code::Call_rm64 => RunEnd::Call { returns_to: instruction.next_ip() },
        Code::Add_rm64_imm8 | Code::Add_rm64_imm32 if instruction.op0_register() == Register::RSP => {
            let (frame_size, pop) = ((instruction.immediate(1) as i32).checked_add(16)?, decoder.decode());
            (pop.code() == Code::Pop_r64 && pop.op0_register() == Register::RBP)
                .then_some(RunEnd::Epilogue { frame_size })?
        }
        _ => return None,
    };
    Some((within.start..next.checked_add(1)?, end))
}

/// The caller at the start of `within`, if that code is the rest of `push rbp; sub rsp, N` for a frame of this size.
pub fn in_prologue(code: &dyn Memory, within: Range<u64>, frame_size: i32) -> Option<Caller> {
    let (mut bytes, mut caller) = ([0; MAX_RUN], Caller::by_frame_size(16));
    for instruction in decoder(code, &within, &mut bytes)? {
        match (instruction.code(), instruction.op0_register()) {
            (Code::Push_r64, Register::RBP) if caller != Caller::FRAMELESS => caller = Caller::FRAMELESS,
            (Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32, Register::RSP) => {
                return (instruction.immediate(1).wrapping_add(16) == frame_size as u64).then_some(caller);
            }
            _ if is_steady(&instruction) => {}
            _ => return None,
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::super::trace::tests::Code;
    use super::*;

    /// mov [rsp - 8], eax; push rbp; sub rsp, 16; L: dec ecx; jnz L; call +0; jmp L; nop; add rsp, 16; pop rbp; ret
    const METHOD: [u8; 27] = [
        0x89, 0x44, 0x24, 0xf8, 0x55, 0x48, 0x83, 0xec, 0x10, 0xff, 0xc9, 0x75, 0xfc, 0xe8, 0, 0, 0, 0, 0xeb, 0xf5,
        0x90, 0x48, 0x83, 0xc4, 0x10, 0x5d, 0xc3,
    ];

    #[test]
    fn a_run_ends_where_the_stack_moves() {
        let run = |within| steady_run(&Code(&METHOD), within);
        assert_eq!(run(9..27), Some((9..14, RunEnd::Call { returns_to: 18 })));
        assert_eq!(run(18..27), Some((18..19, RunEnd::GoesOn(9))));
        assert_eq!(run(20..27), Some((20..22, RunEnd::Epilogue { frame_size: 32 })));
        assert_eq!([run(9..13), run(9..15)], [const { Some((9..13, RunEnd::GoesOn(13))) }; 2]);
        assert_eq!([run(0..27), run(5..27), run(25..27), run(26..27), run(13..15)], [const { None }; 5]);
    }

    #[test]
    fn a_prologue_has_no_frame_and_then_a_part_of_one() {
        let at = |pc, size| in_prologue(&Code(&METHOD), pc..9, size);
        assert_eq!([at(0, 32), at(4, 32)], [Some(Caller::FRAMELESS); 2]);
        assert_eq!([at(5, 32), at(0, 48), at(9, 32)], [Some(Caller::by_frame_size(16)), None, None]);
    }
}
