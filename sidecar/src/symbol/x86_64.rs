//! What only x86-64's instructions tell: where an entry of the procedure linkage table leads, and what ran before a pc.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic};
use object::LittleEndian as LE;
use object::elf::{self, Rela64, Sym64};

use super::elf::Elf;

pub enum Callee {
    Named(String),
    /// The function at this address picks one at load time.
    Chosen(u64),
    /// The part that leads to the dynamic linker.
    Resolver,
}

/// Where the entry at `address` leads, if it is one.
pub fn linkage_entry(file: &Elf, address: u64) -> Option<Callee> {
    let holds = |start: u64, size| address.checked_sub(start).is_some_and(|offset| offset < size);
    let table = file.sections.iter().find(|table| table.name.contains("plt") && holds(table.address, table.size))?;
    let size = if table.entry_size == 8 { 8 } else { 16 };
    let skip = (address - table.address) / size * size;
    let code = file.read(table.offset.checked_add(skip)?, size)?;
    let callee = || {
        let mut instructions = Decoder::with_ip(64, &code, table.address + skip, DecoderOptions::NONE).into_iter();
        let jump = instructions.find(|jump| jump.mnemonic() == Mnemonic::Jmp && jump.is_ip_rel_memory_operand())?;
        file.sections.iter().filter(|section| section.kind == elf::SHT_RELA).rev().take(4).find_map(|section| {
            let relocations: Vec<Rela64<LE>> = file.entries(section);
            let relocation = relocations.iter().find(|slot| slot.r_offset.get(LE) == jump.ip_rel_memory_address())?;
            if relocation.r_type(LE, false) == elf::R_X86_64_IRELATIVE {
                return Some(Callee::Chosen(relocation.r_addend.get(LE) as u64));
            }
            let symbols = file.sections.get(section.link)?;
            let offset = u64::from(relocation.r_sym(LE, false)) * size_of::<Sym64<LE>>() as u64;
            let symbol: Sym64<LE> = file.array(symbols.offset.checked_add(offset)?, 1)?.pop()?;
            file.string(file.sections.get(symbols.link)?, symbol.st_name.get(LE)).map(Callee::Named)
        })
    };
    Some(callee().unwrap_or(Callee::Resolver))
}

/// The address of the last instruction of `code`, which starts at `start`, if it runs on into the one after it.
pub fn last_instruction(code: &[u8], start: u64) -> Option<u64> {
    let last = Decoder::with_ip(64, code, start, DecoderOptions::NONE).into_iter().last()?;
    // What follows a jump, a return or padding was jumped to. After a call, the time was the callee's.
    let runs_on = matches!(last.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch);
    (runs_on && !last.is_invalid() && last.mnemonic() != Mnemonic::Nop).then(|| last.ip())
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_an_instruction_that_runs_on_comes_before_a_pc() {
        // add rbx, rax; div rcx; jmp +0; nop
        let code = [0x48, 0x01, 0xc3, 0x48, 0xf7, 0xf1, 0xeb, 0x00, 0x90];
        let before = |length: usize| super::last_instruction(&code[..length], 100);
        assert_eq!([0, 3, 5, 6, 8, 9].map(before), [None, Some(100), None, Some(103), None, None]);
    }
}
