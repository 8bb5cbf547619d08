//! The entries of a procedure linkage table.

use iced_x86::{Decoder, DecoderOptions, Mnemonic};

use crate::core::model::Address;

/// The relocation whose addend is a function that picks the callee at load time.
pub const CHOOSING_RELOCATION: u32 = object::elf::R_X86_64_IRELATIVE;

/// `declared` is the section's `sh_entsize`, which some linkers leave at 0.
pub fn entry_size(declared: u64) -> u64 {
    if declared == 8 { 8 } else { 16 }
}

/// The slot of the global offset table through which the entry at `address` jumps.
pub fn slot(entry: &[u8], address: Address) -> Option<Address> {
    let mut instructions = Decoder::with_ip(64, entry, address, DecoderOptions::NONE).into_iter();
    let jump = instructions.find(|jump| jump.mnemonic() == Mnemonic::Jmp && jump.is_ip_rel_memory_operand())?;
    Some(jump.ip_rel_memory_address())
}
