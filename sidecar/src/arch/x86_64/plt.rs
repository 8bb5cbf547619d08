//! The entries of a procedure linkage table.

use iced_x86::{Decoder, DecoderOptions, Mnemonic};

use crate::core::model::{Address, Memory};

/// The slot of the global offset table through which the entry with this address jumps. `entry_size` is the section's,
/// which some linkers leave at 0.
pub fn slot(code: &dyn Memory, table: Address, entry_size: u64, address: Address) -> Option<Address> {
    let size = if entry_size == 8 { 8 } else { 16 };
    let start = address - (address - table) % size;
    let entry = code.bytes(start, size as usize)?;
    let mut instructions = Decoder::with_ip(64, &entry, start, DecoderOptions::NONE).into_iter();
    let jump = instructions.find(|jump| jump.mnemonic() == Mnemonic::Jmp && jump.is_ip_rel_memory_operand())?;
    Some(jump.ip_rel_memory_address())
}
