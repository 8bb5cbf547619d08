//! The functions of one symbol table, by address. Names stay in the file until they are asked for.

use object::LittleEndian as LE;
use object::elf;

use super::elf::{Elf, Section};

/// More names than this for one address are not compared.
const MAX_ALIASES: usize = 16;

struct Entry {
    start: u64,
    size: u32,
    name: u32,
}

pub struct Table {
    entries: Vec<Entry>,
    strings: Section,
}

impl Table {
    pub fn read(file: &Elf, kind: u32) -> Option<Self> {
        let (mut symbols, strings) = file.symbol_table(kind)?;
        symbols.retain(|symbol| {
            let is_code = matches!(symbol.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC)
                || symbol.st_type() == elf::STT_NOTYPE
                    && !(file.arch.has_mapping_symbols()
                        && symbol.st_bind() == elf::STB_LOCAL
                        && symbol.st_size.get(LE) == 0)
                    && file
                        .sections
                        .get(usize::from(symbol.st_shndx.get(LE)))
                        .is_some_and(|section| section.name == ".text");
            is_code && symbol.st_shndx.get(LE) != elf::SHN_UNDEF
        });
        symbols.sort_unstable_by_key(|symbol| (symbol.st_value.get(LE), symbol.st_size.get(LE)));
        // A label inside a function is no function.
        let mut end = 0;
        symbols.retain(|symbol| {
            let (start, size) = (symbol.st_value.get(LE), symbol.st_size.get(LE));
            end = end.max(start.saturating_add(size));
            size > 0 || start >= end
        });
        let entries = symbols.iter().enumerate().map(|(index, symbol)| {
            let start = symbol.st_value.get(LE);
            // Assembly often has no size. Only in a full table is the next symbol known to be its end.
            let gap = || {
                let section = file.sections.get(usize::from(symbol.st_shndx.get(LE)))?;
                let next = symbols.get(index + 1).map_or(u64::MAX, |next| next.st_value.get(LE));
                next.min(section.address.saturating_add(section.size)).checked_sub(start)
            };
            let size = match symbol.st_size.get(LE) {
                0 if kind == elf::SHT_SYMTAB => gap().unwrap_or(0),
                size => size,
            };
            Entry { start, size: size.min(u32::MAX.into()) as u32, name: symbol.st_name.get(LE) }
        });
        Some(Self { entries: entries.collect(), strings: strings.clone() })
    }

    /// The innermost come first.
    fn covering(&self, address: u64) -> impl Iterator<Item = &Entry> {
        let before = &self.entries[..self.entries.partition_point(|entry| entry.start <= address)];
        before.iter().rev().take(MAX_ALIASES).filter(move |entry| address - entry.start < entry.size.into())
    }

    pub fn start(&self, address: u64) -> Option<u64> {
        self.covering(address).next().map(|entry| entry.start)
    }

    /// Of several names for one function, the one that a programmer would have written.
    pub fn name(&self, file: &Elf, address: u64) -> Option<String> {
        let mut covering = self.covering(address).peekable();
        let start = covering.peek()?.start;
        let names = covering.take_while(|entry| entry.start == start);
        let names = names.filter_map(|entry| file.string(&self.strings, entry.name)).filter(|name| !name.is_empty());
        let plain = names.map(|name| name.split('@').next().unwrap_or_default().to_owned());
        plain.min_by_key(|name| (name.bytes().take_while(|byte| *byte == b'_').count(), name.len(), name.clone()))
    }
}
