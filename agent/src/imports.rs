//! A loaded library, as `dl_iterate_phdr` shows it, and the words in which it keeps the functions that it imports.
#![deny(clippy::indexing_slicing, clippy::panic)]

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;

use libc::{Elf64_Phdr, Elf64_Sym, dl_phdr_info};

use crate::arch::{ABSOLUTE, GLOBAL_DATA, JUMP_SLOT};

const DT_PLTRELSZ: u64 = 2;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_RELA: u64 = 7;
const DT_RELASZ: u64 = 8;
const DT_RPATH: u64 = 15;
const DT_JMPREL: u64 = 23;
const DT_RUNPATH: u64 = 29;
const DT_RELACOUNT: u64 = 0x6fff_fff9;

#[repr(C)]
struct Relocation {
    offset: usize,
    kind: u32,
    symbol: u32,
    addend: i64,
}

pub struct Library<'a> {
    bias: usize,
    segments: &'a [Elf64_Phdr],
    /// How many libraries have ever been loaded and unloaded.
    pub generation: [u64; 2],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Call,
    /// The code takes the function's address from it.
    Address,
    /// It is a variable, into which the program may have put anything since.
    Data,
}

/// A word that the dynamic linker fills with the address of a symbol.
pub struct Binding {
    pub place: usize,
    pub is_protected: bool,
    pub value: usize,
    pub kind: Use,
    /// Whether it has yet to be bound, at its first call.
    pub is_lazy: bool,
}

/// The dynamic linker unloads none of them meanwhile. `visit` tells whether to go on.
pub fn each_library(mut visit: &mut dyn FnMut(&Library<'_>) -> bool) {
    unsafe extern "C" fn callback(info: *mut dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the dynamic linker describes a loaded library, and `visit` is what `each_library` has passed.
        unsafe {
            let info = &*info;
            let segments = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            let library =
                Library { bias: info.dlpi_addr as usize, segments, generation: [info.dlpi_adds, info.dlpi_subs] };
            (!(*visit.cast::<&mut dyn FnMut(&Library<'_>) -> bool>())(&library)).into()
        }
    }
    // SAFETY: the callback gets `visit` back only during this call.
    unsafe { libc::dl_iterate_phdr(Some(callback), (&raw mut visit).cast()) };
}

/// Looks at the program's own file, which is listed first (dl_iterate_phdr(3)).
pub fn of_program<T: Default>(look: impl Fn(&Library<'_>) -> T) -> T {
    let mut seen = T::default();
    each_library(&mut |program| {
        seen = look(program);
        false
    });
    seen
}

impl Library<'_> {
    fn ranges(&self, kind: u32) -> impl Iterator<Item = (Range<usize>, u32)> {
        self.segments.iter().filter(move |segment| segment.p_type == kind).map(|segment| {
            let start = self.bias.wrapping_add(segment.p_vaddr as usize);
            (start..start.wrapping_add(segment.p_memsz as usize), segment.p_flags)
        })
    }

    pub fn extent(&self) -> Range<usize> {
        let start = self.ranges(libc::PT_LOAD).map(|(range, _)| range.start).min();
        start.unwrap_or(0)..self.ranges(libc::PT_LOAD).map(|(range, _)| range.end).max().unwrap_or(0)
    }

    fn dynamic(&self, wanted: u64) -> Option<usize> {
        let (range, _) = self.ranges(libc::PT_DYNAMIC).next()?;
        // SAFETY: the segment is loaded.
        let entries = unsafe { std::slice::from_raw_parts(range.start as *const [u64; 2], range.len() / 16) };
        let [_, value] = entries.iter().take_while(|[tag, _]| *tag != 0).find(|[tag, _]| *tag == wanted)?;
        Some(*value as usize)
    }

    pub fn has_run_path(&self) -> bool {
        self.dynamic(DT_RUNPATH).is_some()
    }

    pub fn has_inherited_path(&self) -> bool {
        self.dynamic(DT_RPATH).is_some()
    }

    /// glibc adds the bias to such an entry unless the section is read-only (`dl_relocate_ld`).
    fn table(&self, tag: u64) -> Option<usize> {
        let (value, extent) = (self.dynamic(tag)?, self.extent());
        [value, value.wrapping_add(self.bias)].into_iter().find(|address| extent.contains(address))
    }

    fn relocations(&self, table: u64, size: u64) -> &[Relocation] {
        let (Some(start), Some(size)) = (self.table(table), self.dynamic(size)) else { return &[] };
        // SAFETY: the dynamic linker has read this very table.
        unsafe { std::slice::from_raw_parts(start as *const Relocation, size / size_of::<Relocation>()) }
    }

    /// The dynamic linker protects only the pages that lie wholly before the segment's end (`_dl_protect_relro`).
    fn is_protected(&self, place: usize) -> bool {
        // SAFETY: the call takes a number.
        let page = !(unsafe { libc::getauxval(libc::AT_PAGESZ) } as usize).wrapping_sub(1);
        self.ranges(libc::PT_GNU_RELRO).any(|(range, _)| (range.start & page..range.end & page).contains(&place))
    }

    /// Of the symbols that `choose` has a number for. The library must have been relocated.
    pub fn bindings(&self, choose: fn(&CStr) -> Option<usize>) -> impl Iterator<Item = (usize, Binding)> {
        let (tables, extent) = (self.table(DT_SYMTAB).zip(self.table(DT_STRTAB)), self.extent());
        let of_data = self.relocations(DT_RELA, DT_RELASZ).iter().skip(self.dynamic(DT_RELACOUNT).unwrap_or(0));
        of_data.chain(self.relocations(DT_JMPREL, DT_PLTRELSZ)).filter_map(move |relocation| {
            let (symbols, strings) = tables?;
            let kind = match relocation.kind {
                JUMP_SLOT => Use::Call,
                GLOBAL_DATA => Use::Address,
                ABSOLUTE if relocation.addend == 0 => Use::Data,
                _ => return None,
            };
            // SAFETY: the dynamic linker has looked this symbol up.
            let (symbol, name) = unsafe {
                let symbol = &*(symbols as *const Elf64_Sym).add(relocation.symbol as usize);
                (symbol, CStr::from_ptr((strings + symbol.st_name as usize) as *const _))
            };
            let (number, place) = (choose(name)?, self.bias.wrapping_add(relocation.offset));
            self.ranges(libc::PT_LOAD).find(|(range, flags)| range.contains(&place) && flags & libc::PF_W != 0)?;
            // SAFETY: it lies in a segment of data.
            let value = place.is_multiple_of(8).then(|| unsafe { (place as *const usize).read_volatile() })?;
            let is_own_definition = symbol.st_shndx != 0 && value == self.bias.wrapping_add(symbol.st_value as usize);
            let is_lazy = kind == Use::Call && extent.contains(&value) && !is_own_definition;
            Some((number, Binding { place, is_protected: self.is_protected(place), value, kind, is_lazy }))
        })
    }
}
