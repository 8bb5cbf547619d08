//! Where an entry of a procedure linkage table leads.

use object::LittleEndian as LE;
use object::elf::{self, Rela64, Sym64};

use super::elf::{Elf, Section};
use crate::core::arch::plt;
use crate::core::model::Address;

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
    if relocation.r_type(LE, false) == plt::CHOOSING_RELOCATION {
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
    let size = plt::entry_size(table.entry_size);
    let skip = (address - table.address) / size * size;
    let entry = file.read(table.offset.checked_add(skip)?, size)?;
    let Some(slot) = plt::slot(&entry, table.address + skip) else { return Some(Callee::Resolver) };
    let mut sections = file.sections.iter().filter(|section| section.kind == elf::SHT_RELA).rev().take(4);
    Some(sections.find_map(|section| relocated(file, section, slot)).unwrap_or(Callee::Resolver))
}
