//! Blanks out what a tape does not need of the tables that are read whole.

use std::ops::Range;

use gimli::{BaseAddresses, CieOrFde, EhFrame, LittleEndian, UnwindSection};
use object::LittleEndian as LE;
use object::elf::{SHT_DYNSYM, SHT_NOTE, SHT_SYMTAB, Sym64};

use crate::core::model::Address;
use crate::core::symbol::Elf;

/// The starts of the names that a runtime looks for.
const LOOKED_UP: [&str; 7] = [
    "_PyRuntime",
    "_PyEval_EvalFrameDefault",
    "Py_Version",
    "gHotSpotVM",
    "_ZN12StubCodeDesc5_listE",
    "v8dbg_",
    "_ZN2v88internal7Version6major_E",
];
/// A smaller table is kept whole.
const SMALL: u64 = 2048;
/// How far a symbol with no size is taken to reach.
const SIZELESS: u64 = 4096;
/// The table of `.eh_frame_hdr` has its length here, and then pairs of 32-bit offsets.
const HEADER_COUNT: usize = 8;

fn span(offset: u64, size: u64) -> Range<usize> {
    offset as usize..(offset + size) as usize
}

/// Takes out what leads to debug information, which a machine may or may not have.
pub fn hide_debug_info(bytes: &mut [u8], file: &Elf) {
    for notes in file.sections.iter().filter(|section| section.kind == SHT_NOTE) {
        bytes[span(notes.offset, notes.size)].fill(0);
    }
    let Some(names) = file.section(".shstrtab") else { return };
    let names = &mut bytes[span(names.offset, names.size)];
    while let Some(at) = memchr::memmem::find(names, b"debug") {
        names[at] = b'_';
    }
}

/// Blanks a part of the file, but for the ranges of it that are kept.
fn keep_only(bytes: &mut [u8], part: Range<usize>, kept: &[Range<usize>]) {
    let part = &mut bytes[part];
    let whole = part.to_vec();
    part.fill(0);
    for range in kept {
        part[range.clone()].copy_from_slice(&whole[range.clone()]);
    }
}

fn prune_symbols(bytes: &mut [u8], file: &Elf, kind: u32, addresses: &[Address]) -> Option<()> {
    let table = file.sections.iter().find(|section| section.kind == kind && section.size > SMALL)?;
    let (symbols, strings) = file.symbol_table(kind)?;
    let text = file.read(strings.offset, strings.size)?;
    let (mut kept_symbols, mut kept_names) = (Vec::new(), Vec::new());
    for (index, symbol) in symbols.iter().enumerate() {
        let start = symbol.st_name.get(LE) as usize;
        let name = start..start + memchr::memchr(0, &text[start..])?;
        let size = if symbol.st_size.get(LE) == 0 { SIZELESS } else { symbol.st_size.get(LE) };
        let covers = |address: &Address| address.wrapping_sub(symbol.st_value.get(LE)) < size;
        if addresses.iter().any(covers) || LOOKED_UP.iter().any(|own| text[name.clone()].starts_with(own.as_bytes())) {
            kept_symbols.push(index * size_of::<Sym64<LE>>()..(index + 1) * size_of::<Sym64<LE>>());
            kept_names.push(name);
        }
    }
    keep_only(bytes, span(table.offset, table.size), &kept_symbols);
    keep_only(bytes, span(strings.offset, strings.size), &kept_names);
    Some(())
}

fn prune_unwind_tables(bytes: &mut [u8], file: &Elf, addresses: &[Address]) -> Option<()> {
    let (section, header) = (file.section(".eh_frame")?, file.section(".eh_frame_hdr")?);
    let contents = file.contents(".eh_frame")?;
    let bases = BaseAddresses::default().set_eh_frame(section.address);
    let eh_frame = EhFrame::new(&contents, LittleEndian);
    let (mut entries, mut kept, mut index) = (eh_frame.entries(&bases), Vec::new(), Vec::new());
    let extent = |offset: usize, length: usize| offset..offset + 4 + length;
    while let Some(entry) = entries.next().ok()? {
        let CieOrFde::Fde(partial) = entry else { continue };
        let fde = partial.parse(EhFrame::cie_from_offset).ok()?;
        if addresses.iter().any(|address| fde.contains(*address)) {
            kept.extend([extent(fde.offset(), fde.entry_len()), extent(fde.cie().offset(), fde.cie().entry_len())]);
            for address in [fde.initial_address(), section.address + fde.offset() as u64] {
                index.extend((address.wrapping_sub(header.address) as i32).to_le_bytes());
            }
        }
    }
    keep_only(bytes, span(section.offset, section.size), &kept);
    let table = &mut bytes[span(header.offset, header.size)][HEADER_COUNT..];
    table.fill(0);
    let counted = [&(index.len() as u32 / 8).to_le_bytes()[..], &index].concat();
    table[..counted.len()].copy_from_slice(&counted);
    Some(())
}

/// `addresses` are those that the file was linked for. A table that it lacks needs no pruning.
pub fn prune(bytes: &mut [u8], file: &Elf, addresses: &[Address]) {
    prune_symbols(bytes, file, SHT_SYMTAB, addresses);
    prune_symbols(bytes, file, SHT_DYNSYM, addresses);
    prune_unwind_tables(bytes, file, addresses);
}
