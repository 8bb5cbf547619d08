//! Where an entry of a procedure linkage table leads.

use object::LittleEndian as LE;
use object::elf::{self, Rela64, Sym64};

use super::elf::{Elf, Section};
use crate::core::model::{Address, Answers};

const MAX_ENTRY: u64 = 24;

pub enum Callee {
    Named(String),
    /// The function at this address picks one at load time.
    Chosen(Address),
    /// The part that leads to the dynamic linker.
    Resolver,
}

fn relocated(file: &Elf, section: &Section, slot: Address) -> Option<Callee> {
    let relocations: Vec<Rela64<LE>> = file.entries(section);
    let relocation = relocations.iter().find(|relocation| relocation.r_offset.get(LE) == slot)?;
    if file.arch.is_choosing(relocation.r_type(LE, false)) {
        return Some(Callee::Chosen(relocation.r_addend.get(LE) as u64));
    }
    let symbols = file.sections.get(section.link)?;
    let offset = u64::from(relocation.r_sym(LE, false)) * size_of::<Sym64<LE>>() as u64;
    let symbol: Sym64<LE> = file.array(symbols.offset.checked_add(offset)?, 1)?.pop()?;
    file.string(file.sections.get(symbols.link)?, symbol.st_name.get(LE)).map(Callee::Named)
}

/// `None` if the address is in no such table.
pub fn callee(file: &Elf, address: Address) -> Option<Callee> {
    let holds = |table: &Section| address.checked_sub(table.address).is_some_and(|offset| offset < table.size);
    let table = file.sections.iter().find(|table| table.name.contains("plt") && holds(table))?;
    let near = address.saturating_sub(MAX_ENTRY).max(table.address)..address.saturating_add(MAX_ENTRY);
    let skip = near.start - table.address;
    let mut code = Answers::default();
    code.push(near.start, &file.read(table.offset.checked_add(skip)?, (near.end - near.start).min(table.size - skip))?);
    let Some(slot) = file.arch.plt_slot(&code, table.address, table.entry_size, address) else {
        return Some(Callee::Resolver);
    };
    let mut sections = file.sections.iter().filter(|section| section.kind == elf::SHT_RELA).rev().take(4);
    Some(sections.find_map(|section| relocated(file, section, slot)).unwrap_or(Callee::Resolver))
}
