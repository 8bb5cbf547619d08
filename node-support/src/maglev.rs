//! The functions that stand at each call of Maglev's code. V8 13 keeps no positions for it, and those of V8 14 give the calls
//! in a peeled loop the place of its head. A call that can reach JavaScript can also be deoptimised, so its safepoint leads
//! to the interpreter's frames that the code stands for.
//!
//! The formats are those of translation-opcode.h and deoptimization-data.cc.

use crate::positions::varint;

/// Indices in the deoptimisation data.
pub const TRANSLATIONS: u64 = 0;
pub const BYTECODES: u64 = 2;

/// Of one translation.
const MAX_INSTRUCTIONS: usize = 1 << 13;

/// The first opcodes are an interpreter's frames, and those of JavaScript's builtins follow.
const LAST_INTERPRETED_FRAME: u8 = 1;
const LAST_SCRIPT_FRAME: u8 = 3;
const BEGIN: [u8; 2] = [14, 15];
/// It repeats instructions of an earlier translation. Each higher opcode is a short form, with the count in it.
const REPEAT: u8 = 44;

/// A frame that deoptimisation would build.
#[derive(Debug, PartialEq, Eq)]
pub struct Frame {
    /// An index among the literals.
    pub function: u64,
    /// An index among the bytecodes.
    pub bytecode: u64,
    /// In the bytecode. `None` at the function's entry.
    pub offset: Option<u32>,
}

/// The element of the deoptimisation data that tells where a point's translation starts.
pub fn translation_of(point: u32) -> u64 {
    // Each point has three elements after the data's first twelve, and this is the second.
    13 + 3 * u64::from(point)
}

#[derive(Clone, Copy)]
struct Instruction {
    opcode: u8,
    operands: [u32; 6],
}

struct Instructions<'a>(&'a [u8]);

impl Instructions<'_> {
    fn operand(&mut self) -> Option<u32> {
        let length = self.0.iter().take(5).position(|byte| *byte < 0x80)? + 1;
        Some(varint(self.0.split_off(..length)?) as u32)
    }

    fn next(&mut self) -> Option<Instruction> {
        let (opcode, mut operands) = (*self.0.split_off_first()?, [0; 6]);
        if opcode > REPEAT {
            operands[0] = u32::from(opcode - REPEAT - 1);
            return Some(Instruction { opcode: REPEAT, operands });
        }
        // The table in TranslationOpcodeOperandCount.
        let count = match opcode {
            0 => 6,
            1 | 7 => 4,
            2 | 3 | 6 | 8..=10 | 14 | 15 => 3,
            4 | 43 => 2,
            12 | 13 | 19 | 37 => 0,
            _ => 1,
        };
        for operand in &mut operands[..count] {
            *operand = self.operand()?;
        }
        Some(Instruction { opcode, operands })
    }
}

/// A signed operand has its sign in the lowest bit.
fn unless_negative(operand: u32) -> Option<u32> {
    (operand & 1 == 0).then_some(operand >> 1)
}

/// The frames of the translation at `start`, outermost first.
pub fn frames(translations: &[u8], start: usize) -> Option<Vec<Frame>> {
    let mut own = Instructions(translations.get(start..)?);
    let [distance, _, count, ..] = own.next().filter(|first| BEGIN.contains(&first.opcode))?.operands;
    let mut earlier = Instructions(translations.get(start.checked_sub(distance as usize)?..)?);
    earlier.next()?;
    let (mut frames, mut frames_left, mut repeats) = (Vec::new(), unless_negative(count)?, 0);
    for _ in 0..MAX_INSTRUCTIONS {
        if frames_left == 0 {
            return Some(frames);
        }
        let instruction = if repeats > 0 {
            repeats -= 1;
            earlier.next()?
        } else {
            let instruction = own.next()?;
            if instruction.opcode == REPEAT {
                repeats = instruction.operands[0];
                continue;
            }
            // It takes the place of one of the earlier translation's.
            earlier.next();
            instruction
        };
        if instruction.opcode <= LAST_INTERPRETED_FRAME {
            let [offset, function, bytecode, ..] = instruction.operands.map(unless_negative);
            frames.push(Frame { function: function?.into(), bytecode: bytecode?.into(), offset });
        }
        if instruction.opcode <= LAST_SCRIPT_FRAME {
            frames_left -= 1;
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_translation_has_its_own_frames_and_those_that_it_repeats() {
        let (literal, unused) = (38, 37);
        let first = [14, 0, 6, 6, 1, 6, 0, 0, 0, literal, 8, unused, 2, 38, 4, 0, 1, 0x90, 2, 2, 2, 0];
        // Its frame and its value, another value, the builtin's frame, and the entry of another function.
        let second = [15, first.len() as u8, 6, 6, REPEAT + 3, literal, 10, REPEAT, 1, 0, 3, 6, 4, 0, 0, 2];
        let translations = [&first[..], &second].concat();
        let outer = || Frame { function: 0, bytecode: 0, offset: Some(3) };
        assert_eq!(frames(&translations, 0).unwrap(), [outer(), Frame { function: 1, bytecode: 1, offset: Some(136) }]);
        assert_eq!(
            frames(&translations, first.len()).unwrap(),
            [outer(), Frame { function: 3, bytecode: 2, offset: None }]
        );
        assert_eq!(frames(&translations, 1), None);
        assert_eq!(frames(&translations[..translations.len() - 1], first.len()), None);
    }
}
