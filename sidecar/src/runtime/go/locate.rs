//! Finds a file's `pcHeader` and its `moduledata` (runtime/symtab.go), which have no symbols once it is stripped.

use memchr::memmem;
use object::LittleEndian as LE;
use object::elf::{Rela64, SHT_RELA};

use crate::core::model::{Address, Arch};
use crate::core::symbol::{Elf, Section};

/// The first is the table's own, where it has one. The system's linker merges that of a position-independent file.
const TABLE_SECTIONS: [&str; 3] = [".gopclntab", ".data.rel.ro.gopclntab", ".data.rel.ro"];
const MODULE_SECTIONS: [&str; 2] = [".go.module", ".noptrdata"];
const SEARCH_STEP: u64 = 1 << 20;
const MAX_SEARCHED: u64 = 512 << 20;
const MAX_CANDIDATES: usize = 16;
const HEADER_WORDS: u64 = 9;
const MODULE_WORDS: usize = 48;
const TEXT_WORD: usize = 22;
/// Each release that adds a field before `gofunc` moves it: it is 38 in Go 1.18, 40 from 1.20 and 43 in 1.27.
const FIRST_GOFUNC_WORD: usize = 38;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Version {
    From1_18,
    From1_20,
}

/// The addresses here are those that the file was linked for.
pub struct Places {
    pub version: Version,
    pub function_count: u64,
    pub names: Address,
    pub units: Address,
    pub files: Address,
    pub values: Address,
    pub functions: Address,
    pub module: Address,
    pub text: Address,
    /// One of them is what a function's data count from.
    pub possible_data: Vec<Address>,
}

/// What follows the first byte of each magic number, up to the size of a pointer.
fn magic_tail(file: &Elf) -> [u8; 7] {
    [0xff, 0xff, 0xff, 0, 0, quantum(file.arch), 8]
}

/// The unit in which the tables count code.
pub fn quantum(arch: Arch) -> u8 {
    if arch == Arch::Aarch64 { 4 } else { 1 }
}

/// The addresses at which a header may start.
fn candidates(file: &Elf, section: &Section) -> Vec<Address> {
    if section.name.ends_with("pclntab") {
        return vec![section.address];
    }
    let mut found = Vec::new();
    for start in (0..section.size.min(MAX_SEARCHED)).step_by(SEARCH_STEP as usize) {
        let Some(bytes) = file.read(section.offset.wrapping_add(start), SEARCH_STEP.min(section.size - start)) else {
            break;
        };
        let tail = magic_tail(file);
        let aligned = memmem::find_iter(&bytes, &tail).filter(|at| at % 8 == 1);
        found.extend(aligned.take(MAX_CANDIDATES).map(|at| section.address.wrapping_add(start + at as u64 - 1)));
    }
    found.truncate(MAX_CANDIDATES);
    found
}

/// Some linkers leave a pointer of a position-independent file at 0, and tell its value only to the loader.
fn relocate(file: &Elf, section: &Section, words: &mut [u64]) {
    let Some(table) = file.sections.iter().filter(|table| table.kind == SHT_RELA).max_by_key(|table| table.size) else {
        return;
    };
    for relocation in file.entries::<Rela64<LE>>(table) {
        let index = relocation.r_offset.get(LE).wrapping_sub(section.address) / 8;
        if file.arch.is_relative(relocation.r_type(LE, false))
            && let Some(word) = words.get_mut(index as usize)
        {
            *word = relocation.r_addend.get(LE) as u64;
        }
    }
}

/// It starts with the addresses of the header and of the names.
fn module(file: &Elf, start: [Address; 2]) -> Option<(Address, Vec<u64>)> {
    let section =
        MODULE_SECTIONS.iter().find_map(|name| file.section(name)).filter(|found| found.size < MAX_SEARCHED)?;
    let mut words = file.entries::<u64>(section);
    let position = |words: &[u64]| words.windows(2).position(|pair| pair == start);
    if position(&words).is_none() {
        relocate(file, section, &mut words);
    }
    let index = position(&words)?;
    Some((section.address.wrapping_add(8 * index as u64), words.get(index..index + MODULE_WORDS)?.to_vec()))
}

fn places_at(file: &Elf, header: Address) -> Option<Places> {
    let words = file.array::<u64>(file.offsets_from(header)?.start, HEADER_WORDS)?;
    let version = match words[0].to_le_bytes() {
        [0xf0, tail @ ..] if tail == magic_tail(file) => Version::From1_18,
        [0xf1, tail @ ..] if tail == magic_tail(file) => Version::From1_20,
        _ => return None,
    };
    let [names, units, files, values, functions] = [4, 5, 6, 7, 8].map(|index| header.wrapping_add(words[index]));
    let (module, fields) = module(file, [header, names])?;
    Some(Places {
        version,
        function_count: words[1].min(u32::MAX.into()),
        names,
        units,
        files,
        values,
        functions,
        module,
        text: fields[TEXT_WORD],
        possible_data: fields[FIRST_GOFUNC_WORD..].to_vec(),
    })
}

pub fn places(file: &Elf) -> Option<Places> {
    let section = TABLE_SECTIONS.iter().find_map(|name| file.section(name))?;
    candidates(file, section).into_iter().find_map(|header| places_at(file, header))
}
