//! A core file, of the kernel or of gcore: its threads, its mappings and its memory. It may be cut short, or be anything.

use std::ffi::OsStr;
use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::Result;
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::ReadCache;
use object::read::elf::{FileHeader, NoteIterator, ProgramHeader};

use super::view::{Machine, ProcessView};
use crate::core::advice::refuse;
use crate::core::model::{Address, Arch, FileImage, Mapping, Memory, Pid};

const MAX_NOTES: u64 = 256 << 20;
/// In `struct elf_prstatus` and `struct elf_prpsinfo` of include/linux/elfcore.h.
const STATUS_SIGNAL: usize = 12;
const STATUS_TID: usize = 32;
const STATUS_REGISTERS: usize = 112;
const MAX_REGISTERS: usize = 34;
const INFO_PID: usize = 24;
const INFO_NAME: Range<usize> = 40..56;
const AT_PAGESZ: u64 = 6;
const AT_SYSINFO_EHDR: u64 = 33;

pub struct CoreThread {
    pub tid: Pid,
    /// The kernel's `struct pt_regs`.
    pub saved: Vec<u64>,
}

struct Segment {
    range: Range<Address>,
    offset: u64,
    /// How many of its bytes were meant to be in the file.
    dumped: u64,
    is_executable: bool,
}

/// A mapping of a file, whose bytes are as a rule not in the core.
pub struct MappedFile {
    pub mapping: Mapping,
    /// `None` until it has been found, and found to be the same.
    pub image: Option<Arc<dyn FileImage>>,
}

pub struct CoreFile {
    file: File,
    pub arch: Arch,
    pub page_size: u64,
    /// Both are sorted by address.
    segments: Vec<Segment>,
    pub files: Vec<MappedFile>,
    pub pid: Pid,
    pub name: String,
    /// The one that has got the signal comes first.
    pub threads: Vec<CoreThread>,
    pub signal: i32,
    vdso: Option<Address>,
    pub missing_bytes: u64,
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word))
}

fn int_at(bytes: &[u8], offset: usize) -> Option<i32> {
    Some(i32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// `NT_FILE` has a count, a page's size, a start, an end and an offset in pages for each, and then their paths.
fn mapped_files(note: &[u8]) -> Option<Vec<MappedFile>> {
    let mut numbers = words(note);
    let (count, page) = (usize::try_from(numbers.next()?).ok()?, numbers.next()?);
    let paths = note.get(count.checked_mul(24)?.checked_add(16)?..)?.split(|byte| *byte == 0);
    let mut files = Vec::new();
    for path in paths.take(count) {
        let (range, offset) = (numbers.next()?..numbers.next()?, numbers.next()?.checked_mul(page)?);
        let path = OsStr::from_bytes(path).into();
        let mapping = Mapping { range, offset, executable: false, device: (0, 0), inode: 0, path };
        files.extend((!mapping.range.is_empty()).then_some(MappedFile { mapping, image: None }));
    }
    files.sort_by_key(|file| file.mapping.range.start);
    Some(files)
}

impl CoreFile {
    pub fn open(file: File) -> Result<Self> {
        let (length, cache) = (file.metadata()?.len(), ReadCache::new(file.try_clone()?));
        let header = FileHeader64::<LE>::parse(&cache).ok().filter(|header| header.e_type(LE) == elf::ET_CORE);
        let Some(header) = header else {
            refuse!(
                "it is not the core file of a 64-bit process",
                "unpack one that is compressed, as with `coredumpctl dump -o FILE`; `gcore PID` makes one"
            )
        };
        let Some(arch) = Arch::of_elf(header.e_machine(LE)) else {
            refuse!("it is from a processor that is neither x86-64 nor arm64", "read it with gdb")
        };
        let mut this = Self {
            file,
            arch,
            page_size: 4096,
            segments: Vec::new(),
            files: Vec::new(),
            pid: 0,
            name: String::new(),
            threads: Vec::new(),
            signal: 0,
            vdso: None,
            missing_bytes: 0,
        };
        for segment in header.program_headers(LE, &cache).unwrap_or_default() {
            let (offset, dumped) = segment.file_range(LE);
            let start = segment.p_vaddr(LE);
            this.missing_bytes = this.missing_bytes.max(offset.saturating_add(dumped).saturating_sub(length));
            match segment.p_type(LE) {
                elf::PT_NOTE if this.threads.is_empty() => {
                    this.read_notes(offset, dumped.min(length.saturating_sub(offset)))?
                }
                elf::PT_LOAD if segment.p_memsz(LE) > 0 => this.segments.push(Segment {
                    range: start..start.saturating_add(segment.p_memsz(LE)),
                    offset,
                    dumped,
                    is_executable: segment.p_flags(LE) & elf::PF_X != 0,
                }),
                _ => {}
            }
        }
        this.segments.sort_by_key(|segment| segment.range.start);
        let Some(first) = this.threads.first() else {
            refuse!(
                "it is cut short before its list of threads, which gcore writes last",
                "make it again, with room on the disk and `ulimit -c unlimited`"
            )
        };
        if this.pid <= 0 {
            this.pid = first.tid;
        }
        Ok(this)
    }

    fn read_notes(&mut self, offset: u64, size: u64) -> Result<()> {
        let mut bytes = vec![0; size.min(MAX_NOTES) as usize];
        self.file.read_exact_at(&mut bytes, offset.min(i64::MAX as u64))?;
        let mut notes = NoteIterator::<FileHeader64<LE>>::new(LE, 4, &bytes)?;
        while let Ok(Some(note)) = notes.next() {
            let content = note.desc();
            match note.n_type(LE) {
                _ if note.name() != elf::ELF_NOTE_CORE => {}
                elf::NT_PRSTATUS => self.add_thread(content).unwrap_or_default(),
                elf::NT_PRPSINFO => {
                    let name = content.get(INFO_NAME).and_then(|name| name.split(|byte| *byte == 0).next());
                    self.name = String::from_utf8_lossy(name.unwrap_or_default()).into_owned();
                    self.pid = int_at(content, INFO_PID).unwrap_or(0);
                }
                elf::NT_AUXV => {
                    let entries: Vec<u64> = words(content).collect();
                    let value =
                        |wanted| entries.as_chunks().0.iter().find(|[key, _]| *key == wanted).map(|[_, value]| *value);
                    self.vdso = value(AT_SYSINFO_EHDR);
                    self.page_size = value(AT_PAGESZ).filter(|size| size.is_power_of_two()).unwrap_or(self.page_size);
                }
                elf::NT_FILE => self.files = mapped_files(content).unwrap_or_default(),
                _ => {}
            }
        }
        Ok(())
    }

    fn add_thread(&mut self, status: &[u8]) -> Option<()> {
        let saved = words(status.get(STATUS_REGISTERS..)?).take(MAX_REGISTERS).collect();
        if self.threads.is_empty() {
            self.signal = int_at(status, STATUS_SIGNAL)? & 0xffff;
        }
        self.threads.push(CoreThread { tid: int_at(status, STATUS_TID)?.max(1), saved });
        Some(())
    }

    fn segment_at(&self, address: Address) -> Option<&Segment> {
        let after = self.segments.partition_point(|segment| segment.range.start <= address);
        self.segments[..after].last().filter(|segment| segment.range.contains(&address))
    }

    fn file_at(&self, address: Address) -> Option<&MappedFile> {
        let after = self.files.partition_point(|file| file.mapping.range.start <= address);
        self.files[..after].last().filter(|file| file.mapping.range.contains(&address))
    }

    /// `None` where the core has no segment. gcore leaves out those of files whose bytes it does not write.
    pub fn is_executable(&self, address: Address) -> Option<bool> {
        self.segment_at(address).map(|segment| segment.is_executable)
    }

    /// The bytes of one segment that the core itself holds, from `address` on, and no more than `limit`.
    pub fn dumped(&self, address: Address, limit: usize) -> Vec<u8> {
        let Some(segment) = self.segment_at(address) else { return Vec::new() };
        let skip = address - segment.range.start;
        let mut bytes = vec![0; segment.dumped.saturating_sub(skip).min(limit as u64) as usize];
        let length = self.file.read_at(&mut bytes, segment.offset.saturating_add(skip)).unwrap_or(0);
        bytes.truncate(length);
        bytes
    }

    /// Reads a part of `buffer` that lies in one segment or one file, and returns its length.
    fn read_some(&self, address: Address, buffer: &mut [u8]) -> Option<usize> {
        if let Some(segment) = self.segment_at(address)
            && let skip = address - segment.range.start
            && skip < segment.dumped
        {
            let length = (segment.dumped - skip).min(buffer.len() as u64) as usize;
            return self
                .file
                .read_exact_at(&mut buffer[..length], segment.offset.checked_add(skip)?)
                .ok()
                .map(|()| length);
        }
        let MappedFile { mapping, image } = self.file_at(address)?;
        let length = (mapping.range.end - address).min(buffer.len() as u64) as usize;
        image.as_ref()?.read_at(mapping.offset.checked_add(address - mapping.range.start)?, &mut buffer[..length])?;
        Some(length)
    }

    pub fn mappings(&self) -> Vec<Mapping> {
        let anonymous = self.segments.iter().filter(|segment| self.file_at(segment.range.start).is_none());
        let anonymous = anonymous.map(|segment| Mapping {
            range: segment.range.clone(),
            offset: 0,
            executable: segment.is_executable,
            device: (0, 0),
            inode: 0,
            path: if self.vdso == Some(segment.range.start) { "[vdso]" } else { "" }.into(),
        });
        self.files.iter().map(|file| file.mapping.clone()).chain(anonymous).collect()
    }
}

impl Memory for CoreFile {
    fn read(&self, mut address: Address, mut buffer: &mut [u8]) -> Option<()> {
        while !buffer.is_empty() {
            let length = self.read_some(address, buffer)?;
            address = address.checked_add(length as u64)?;
            buffer = &mut buffer[length..];
        }
        Some(())
    }
}

/// Its addresses are its offsets.
impl FileImage for CoreFile {
    fn length(&self) -> u64 {
        u64::MAX
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Option<()> {
        self.read(offset, buffer)
    }
}

/// The one process of a core, and the machine that has it.
#[derive(Clone)]
pub struct CoreProcess(pub Arc<CoreFile>);

impl Machine for CoreProcess {
    fn view(&self, _: Pid, _: Option<&dyn ProcessView>) -> Box<dyn ProcessView> {
        Box::new(self.clone())
    }
}

impl ProcessView for CoreProcess {
    fn name(&self) -> Option<String> {
        Some(self.0.name.clone())
    }

    fn memory(&self) -> Option<&dyn Memory> {
        Some(&*self.0)
    }

    fn mappings(&self) -> Vec<Mapping> {
        self.0.mappings()
    }

    fn file_image(&self, mapping: &Mapping) -> Option<Arc<dyn FileImage>> {
        if mapping.is_vdso() {
            return Some(Arc::new(self.0.dumped(mapping.range.start, 1 << 20)));
        }
        self.0.file_at(mapping.range.start)?.image.clone()
    }

    /// None of its threads will ever run again.
    fn turns(&self, _: Pid) -> Option<u64> {
        Some(0)
    }
}
