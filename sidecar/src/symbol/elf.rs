//! An ELF file, read piece by piece. It is never mapped: a file that shrinks under a mapping is a SIGBUS.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use object::elf::{self, CompressionHeader64, FileHeader64, ProgramHeader64, SectionHeader64, Sym64};
use object::read::elf::NoteIterator;
use object::{CompressedData, CompressionFormat, LittleEndian as LE, Pod, pod};

use crate::core::model::{Arch, FileImage};
use crate::core::unwind::Tables;

/// No section is read or inflated beyond this.
const MAX_SECTION: u64 = 1 << 30;

enum Bytes {
    File(File, u64),
    Image(Arc<dyn FileImage>),
}

#[derive(Clone, Debug)]
pub struct Section {
    pub name: String,
    pub kind: u32,
    pub address: u64,
    pub offset: u64,
    pub size: u64,
    pub link: usize,
    pub entry_size: u64,
    compressed: bool,
}

pub struct Elf {
    bytes: Bytes,
    segments: Vec<ProgramHeader64<LE>>,
    pub sections: Vec<Section>,
    pub entry: u64,
    pub(crate) arch: Arch,
}

impl FileImage for Elf {
    fn length(&self) -> u64 {
        self.length()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Option<()> {
        buffer.copy_from_slice(&self.read(offset, buffer.len() as u64)?);
        Some(())
    }
}

pub fn c_string(bytes: &[u8], offset: usize) -> &[u8] {
    let rest = bytes.get(offset..).unwrap_or_default();
    &rest[..memchr::memchr(0, rest).unwrap_or(rest.len())]
}

impl Elf {
    pub fn open(file: File) -> Option<Self> {
        let length = file.metadata().ok()?.len();
        Self::parse(Bytes::File(file, length))
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Option<Self> {
        Self::from_image(Arc::new(bytes))
    }

    pub(crate) fn from_image(image: Arc<dyn FileImage>) -> Option<Self> {
        Self::parse(Bytes::Image(image))
    }

    fn parse(bytes: Bytes) -> Option<Self> {
        let mut this = Self { bytes, segments: Vec::new(), sections: Vec::new(), entry: 0, arch: Arch::HOST };
        let header: FileHeader64<LE> = this.array(0, 1)?.pop()?;
        let ident = header.e_ident;
        if (ident.magic, ident.class, ident.data) != (elf::ELFMAG, elf::ELFCLASS64, elf::ELFDATA2LSB) {
            return None;
        }
        this.arch = Arch::of_elf(header.e_machine.get(LE)).unwrap_or(Arch::HOST);
        this.entry = header.e_entry.get(LE);
        this.segments = this.array(header.e_phoff.get(LE), header.e_phnum.get(LE).into()).unwrap_or_default();
        let headers: Vec<SectionHeader64<LE>> =
            this.array(header.e_shoff.get(LE), header.e_shnum.get(LE).into()).unwrap_or_default();
        let names = headers.get(usize::from(header.e_shstrndx.get(LE)));
        let names =
            names.and_then(|names| this.read(names.sh_offset.get(LE), names.sh_size.get(LE))).unwrap_or_default();
        let section = |header: &SectionHeader64<LE>| {
            let start = names.len().min(header.sh_name.get(LE) as usize);
            Section {
                name: String::from_utf8_lossy(c_string(&names[start..names.len().min(start + 64)], 0)).into_owned(),
                kind: header.sh_type.get(LE),
                address: header.sh_addr.get(LE),
                offset: header.sh_offset.get(LE),
                size: header.sh_size.get(LE),
                link: header.sh_link.get(LE) as usize,
                entry_size: header.sh_entsize.get(LE),
                compressed: header.sh_flags.get(LE) & u64::from(elf::SHF_COMPRESSED) != 0,
            }
        };
        this.sections = headers.iter().map(section).collect();
        Some(this)
    }

    pub fn try_clone(&self) -> Option<Self> {
        match &self.bytes {
            Bytes::File(file, _) => Self::open(file.try_clone().ok()?),
            Bytes::Image(image) => Self::from_image(image.clone()),
        }
    }

    pub fn file(&self) -> Option<&File> {
        match &self.bytes {
            Bytes::File(file, _) => Some(file),
            Bytes::Image(_) => None,
        }
    }

    pub fn length(&self) -> u64 {
        match &self.bytes {
            Bytes::File(_, length) => *length,
            Bytes::Image(image) => image.length(),
        }
    }

    pub fn read(&self, offset: u64, size: u64) -> Option<Vec<u8>> {
        offset.checked_add(size).filter(|end| *end <= self.length() && size <= MAX_SECTION)?;
        let mut bytes = vec![0; size as usize];
        match &self.bytes {
            Bytes::File(file, _) => file.read_exact_at(&mut bytes, offset).ok()?,
            Bytes::Image(image) => image.read_at(offset, &mut bytes)?,
        }
        Some(bytes)
    }

    pub fn array<T: Pod>(&self, offset: u64, count: u64) -> Option<Vec<T>> {
        let bytes = self.read(offset, count.checked_mul(size_of::<T>() as u64)?)?;
        pod::slice_from_all_bytes(&bytes).ok().map(<[T]>::to_vec)
    }

    pub fn entries<T: Pod>(&self, section: &Section) -> Vec<T> {
        self.array(section.offset, section.size / size_of::<T>() as u64).unwrap_or_default()
    }

    pub fn section(&self, name: &str) -> Option<&Section> {
        self.sections.iter().find(|section| section.name == name && section.kind != elf::SHT_NOBITS)
    }

    /// The memory that [`Self::contents`] would take.
    pub(super) fn size_of(&self, name: &str) -> u64 {
        let Some(section) = self.section(name) else { return 0 };
        let header = || self.array::<CompressionHeader64<LE>>(section.offset, 1)?.pop();
        section.compressed.then(header).flatten().map_or(section.size, |header| header.ch_size.get(LE))
    }

    /// The memory that [`Self::eh_frame`] would take, at most.
    pub(super) fn size_of_eh_frame(&self) -> u64 {
        let header = self.segments(elf::PT_GNU_EH_FRAME).next().map_or(0, |segment| segment.p_filesz.get(LE));
        let is_found_by_header = header > 0 && self.section(".eh_frame").is_none();
        header.saturating_add(if is_found_by_header { self.length() } else { self.size_of(".eh_frame") })
    }

    /// The memory that reading its symbols would take.
    pub(super) fn size_of_symbols(&self) -> u64 {
        let tables = self.sections.iter().filter(|section| matches!(section.kind, elf::SHT_SYMTAB | elf::SHT_DYNSYM));
        tables.fold(0, |sum, table| sum.saturating_add(table.size))
    }

    /// A section's contents, inflated if need be.
    pub fn contents(&self, name: &str) -> Option<Vec<u8>> {
        let section = self.section(name)?;
        let bytes = self.read(section.offset, section.size)?;
        if !section.compressed {
            return Some(bytes);
        }
        let (header, data) = pod::from_bytes::<CompressionHeader64<LE>>(&bytes).ok()?;
        let format = match header.ch_type.get(LE) {
            elf::ELFCOMPRESS_ZLIB => CompressionFormat::Zlib,
            elf::ELFCOMPRESS_ZSTD => CompressionFormat::Zstandard,
            _ => return None,
        };
        let uncompressed_size = Some(header.ch_size.get(LE)).filter(|size| *size <= MAX_SECTION)?;
        CompressedData { format, data, uncompressed_size }.decompress().ok().map(Into::into)
    }

    /// A string at an offset into a string table.
    pub fn string(&self, table: &Section, offset: u32) -> Option<String> {
        let left = table.size.checked_sub(offset.into())?;
        let read = |most: u64| self.read(table.offset.checked_add(offset.into())?, left.min(most));
        let bytes = read(256).filter(|bytes| bytes.contains(&0)).or_else(|| read(8192))?;
        Some(String::from_utf8_lossy(c_string(&bytes, 0)).into_owned())
    }

    fn segments(&self, kind: u32) -> impl Iterator<Item = &ProgramHeader64<LE>> {
        self.segments.iter().filter(move |segment| segment.p_type.get(LE) == kind)
    }

    fn extent(segment: &ProgramHeader64<LE>) -> Range<u64> {
        segment.p_offset.get(LE)..segment.p_offset.get(LE).saturating_add(segment.p_filesz.get(LE))
    }

    /// What was added to the linked addresses of a file whose `offset` is mapped, to be run, at `start`.
    pub fn bias(&self, start: u64, offset: u64) -> Option<u64> {
        // A mapping starts at a page boundary, which may lie in the segment before.
        let largest_page = if self.arch == Arch::Aarch64 { 64 << 10 } else { 4 << 10 };
        let covers = |segment: &&ProgramHeader64<LE>| {
            let extent = Self::extent(segment);
            (extent.start & !(largest_page - 1)..extent.end).contains(&offset)
        };
        let runs = |segment: &&ProgramHeader64<LE>| segment.p_flags.get(LE) & elf::PF_X != 0;
        let segment = self.segments(elf::PT_LOAD).filter(covers).max_by_key(runs)?;
        Some(start.wrapping_sub(offset).wrapping_add(segment.p_offset.get(LE)).wrapping_sub(segment.p_vaddr.get(LE)))
    }

    /// The file offsets from a linked address to the end of its segment.
    pub fn offsets_from(&self, address: u64) -> Option<Range<u64>> {
        self.segments(elf::PT_LOAD).find_map(|segment| {
            let (extent, skip) = (Self::extent(segment), address.checked_sub(segment.p_vaddr.get(LE))?);
            Some(extent.start.checked_add(skip)?..extent.end).filter(|offsets| !offsets.is_empty())
        })
    }

    pub fn build_id(&self) -> Option<String> {
        let in_section = self.section(".note.gnu.build-id").map(|section| (section.offset, section.size, 4));
        let in_segments = self.segments(elf::PT_NOTE);
        let in_segments =
            in_segments.map(|notes| (notes.p_offset.get(LE), notes.p_filesz.get(LE), notes.p_align.get(LE)));
        in_section.into_iter().chain(in_segments).take(8).find_map(|(offset, size, align)| {
            let bytes = self.read(offset, size.min(1 << 16))?;
            let mut notes = NoteIterator::<FileHeader64<LE>>::new(LE, align, &bytes).ok()?;
            loop {
                let note = notes.next().ok()??;
                if note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID {
                    return Some(note.desc().iter().take(64).map(|byte| format!("{byte:02x}")).collect());
                }
            }
        })
    }

    /// The symbol table of this kind, with its strings.
    pub fn symbol_table(&self, kind: u32) -> Option<(Vec<Sym64<LE>>, &Section)> {
        let table = self.sections.iter().find(|section| section.kind == kind)?;
        Some((self.entries(table), self.sections.get(table.link)?))
    }

    /// The exported symbols whose names start with `prefix`, with their linked addresses.
    pub fn exported(&self, prefix: &str) -> Vec<(String, u64)> {
        self.find(elf::SHT_DYNSYM, |name| name.starts_with(prefix.as_bytes()))
    }

    /// The same, of all symbols.
    pub(crate) fn symbols_from(&self, prefix: &str) -> Vec<(String, u64)> {
        self.find(elf::SHT_SYMTAB, |name| name.starts_with(prefix.as_bytes()))
    }

    /// Whether it is linked dynamically, and has no symbol with any of these in its name.
    pub(crate) fn imports_none_of(&self, parts: &[&str]) -> bool {
        let names = self.symbol_table(elf::SHT_DYNSYM).and_then(|(_, strings)| self.read(strings.offset, strings.size));
        let lacks_all =
            |names: Vec<u8>| parts.iter().all(|part| memchr::memmem::find(&names, part.as_bytes()).is_none());
        self.interpreter().is_some() && names.is_some_and(lacks_all)
    }

    /// The linked addresses of symbols, exported or not.
    pub fn addresses<const N: usize>(&self, names: [&str; N]) -> [Option<u64>; N] {
        let wanted = |name: &[u8]| names.iter().any(|wanted| wanted.as_bytes() == name);
        let found = [elf::SHT_SYMTAB, elf::SHT_DYNSYM].map(|kind| self.find(kind, wanted)).concat();
        names.map(|name| found.iter().find(|(found, _)| found == name).map(|(_, address)| *address))
    }

    /// Shows each function of both symbol tables, with its linked address and whether it only chooses another.
    pub(crate) fn each_function(&self, mut visit: impl FnMut(&str, u64, bool)) {
        for (symbols, strings) in
            [elf::SHT_SYMTAB, elf::SHT_DYNSYM].into_iter().filter_map(|kind| self.symbol_table(kind))
        {
            let strings = self.read(strings.offset, strings.size).unwrap_or_default();
            for symbol in symbols.iter().filter(|symbol| symbol.st_shndx.get(LE) != elf::SHN_UNDEF) {
                let name = std::str::from_utf8(c_string(&strings, symbol.st_name.get(LE) as usize));
                if let (Ok(name), kind @ (elf::STT_FUNC | elf::STT_GNU_IFUNC)) = (name, symbol.st_type()) {
                    visit(name.split('@').next().unwrap_or(name), symbol.st_value.get(LE), kind == elf::STT_GNU_IFUNC);
                }
            }
        }
    }

    /// Whether the page at this offset is mapped to be run.
    pub(crate) fn is_code_at(&self, offset: u64, page: u64) -> bool {
        let code = self.segments(elf::PT_LOAD).filter(|segment| segment.p_flags.get(LE) & elf::PF_X != 0);
        // The last page of code may be the first of the data's mapping too.
        code.map(Self::extent).any(|extent| {
            let (first, last) = (extent.start / page * page, extent.end / page * page);
            offset == first || (first..last).contains(&offset)
        })
    }

    /// The path of its dynamic linker.
    pub(crate) fn interpreter(&self) -> Option<String> {
        let extent = Self::extent(self.segments(elf::PT_INTERP).next()?);
        let bytes = self.read(extent.start, (extent.end - extent.start).min(4096))?;
        Some(String::from_utf8_lossy(c_string(&bytes, 0)).into_owned())
    }

    fn find(&self, kind: u32, wanted: impl Fn(&[u8]) -> bool) -> Vec<(String, u64)> {
        let Some((symbols, strings)) = self.symbol_table(kind) else { return Vec::new() };
        let strings = self.read(strings.offset, strings.size).unwrap_or_default();
        let found = symbols.iter().filter(|symbol| symbol.st_shndx.get(LE) != elf::SHN_UNDEF).filter_map(|symbol| {
            let start = strings.len().min(symbol.st_name.get(LE) as usize);
            let name = c_string(&strings[start..strings.len().min(start + 256)], 0);
            wanted(name).then(|| (String::from_utf8_lossy(name).into_owned(), symbol.st_value.get(LE)))
        });
        found.collect()
    }

    pub fn eh_frame(&self) -> Option<Tables> {
        let header = self.segments(elf::PT_GNU_EH_FRAME).next().and_then(|segment| {
            Some((self.read(segment.p_offset.get(LE), segment.p_filesz.get(LE))?, segment.p_vaddr.get(LE)))
        });
        let header = header.as_ref().map(|(bytes, address)| (bytes.as_slice(), *address));
        let (address, bytes) = match self.section(".eh_frame") {
            Some(section) => (section.address, self.contents(".eh_frame")?),
            // A file can do without section headers.
            None => {
                let (bytes, at) = header?;
                let bases = gimli::BaseAddresses::default().set_eh_frame_hdr(at);
                let parsed = gimli::EhFrameHdr::new(bytes, gimli::LittleEndian).parse(&bases, 8).ok()?;
                let address = parsed.eh_frame_ptr().direct().ok()?;
                let offsets = self.offsets_from(address)?;
                (address, self.read(offsets.start, offsets.end - offsets.start)?)
            }
        };
        Some(Tables::from_eh_frame(bytes, address, header))
    }
}
