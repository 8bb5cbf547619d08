//! The entries of a procedure linkage table. Each has `adrp x16; ldr x17, [x16, #N]; add x16; br x17`, and may have a
//! `bti` before that and an `autia1716` within.

use super::INSTRUCTION;
use super::instruction::{self, Access, Instruction};
use crate::core::model::{Address, Memory};

/// The slot through which the entry jumps whose first instruction is at `start`.
pub fn slot_of_entry(code: &dyn Memory, start: Address) -> Option<Address> {
    let start =
        if instruction::at(code, start)? == Instruction::Hint { start.checked_add(INSTRUCTION)? } else { start };
    match (instruction::at(code, start)?, instruction::at(code, start.checked_add(INSTRUCTION)?)?) {
        (Instruction::Page { to: 16, address }, Instruction::Load([Some(17), _], Access { base: 16, offset, .. })) => {
            Some(address.wrapping_add_signed(offset?.into()))
        }
        _ => None,
    }
}

/// That of the entry which has this address.
pub fn slot(code: &dyn Memory, address: Address) -> Option<Address> {
    let address = address - address % INSTRUCTION;
    (0..5).find_map(|back| slot_of_entry(code, address.checked_sub(back * INSTRUCTION)?))
}
