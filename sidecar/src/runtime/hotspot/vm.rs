//! A running JVM, looked at from outside.

use stackweave_wire::control::VmHints;

use super::classes::Classes;
use super::flags::Flags;
use super::layout::{self, Layout, names};
use super::places::Places;
use super::structs::{Exports, Structs};
use super::threads::Threads;
use super::{LIBRARY, counters};
use crate::core::model::{Mapping, Memory};
use crate::core::process::core_file::CoreProcess;
use crate::core::process::{Process, ProcessMemory, ProcessView};
use crate::core::symbol::Elf;

/// More than lies before the call in the call stub.
const CALL_STUB_SIZE: u64 = 1024;

pub struct Jvm {
    pub process: Process,
    memory: ProcessMemory,
    structs: Structs,
}

impl Jvm {
    fn libraries(mappings: &[Mapping]) -> impl Iterator<Item = &Mapping> {
        mappings.iter().filter(|mapping| mapping.executable && mapping.file_name() == LIBRARY)
    }

    fn file(process: Process, library: &Mapping) -> Option<(Elf, u64)> {
        let file = Elf::open(library.open(process, process.root().ok().as_ref())?)?;
        let bias = file.bias(library.range.start, library.offset)?;
        Some((file, bias))
    }

    /// `None` if the file cannot be read.
    fn exports(process: Process, library: &Mapping) -> Option<Exports> {
        Self::file(process, library).map(|(file, bias)| Exports::of(&file, bias))
    }

    /// The VM's file, and what was added to the addresses that it was linked for.
    pub(super) fn library(process: Process) -> Option<(Elf, u64)> {
        Self::libraries(&process.mappings().ok()?).find_map(|library| Self::file(process, library))
    }

    /// Whether the process has loaded HotSpot. OpenJ9 has a library of the same name, but none of its tables.
    pub fn is_in(process: Process) -> bool {
        Self::is_among(process, &process.mappings().unwrap_or_default())
    }

    pub(super) fn is_among(process: Process, mappings: &[Mapping]) -> bool {
        Self::libraries(mappings).any(|library| match Self::exports(process, library) {
            Some(exports) => !exports.is_empty(),
            // The JDK has been upgraded under it, and only root could open the old file.
            None => counters::file(process).is_some(),
        })
    }

    /// `None` if its tables cannot be read, or not yet.
    pub fn open(process: Process) -> Option<Self> {
        let exports = Self::libraries(&process.mappings().ok()?)
            .find_map(|library| Self::exports(process, library).filter(|exports| !exports.is_empty()))?;
        let memory = ProcessMemory::open(process).ok()?;
        Some(Self { process, structs: Structs::read(&exports, &memory)?, memory })
    }

    /// Its `process` is only a number.
    pub(super) fn of_core(core: &CoreProcess) -> Option<Self> {
        let exports = Self::libraries(&core.mappings()).find_map(|library| {
            let file = Elf::from_image(core.file_image(library)?)?;
            Some(Exports::of(&file, file.bias(library.range.start, library.offset)?))
        })?;
        let memory = ProcessMemory::of_image(core.0.clone());
        Some(Self { process: Process(core.0.pid), structs: Structs::read(&exports, &memory)?, memory })
    }

    pub(super) fn fresh(&self) -> &ProcessMemory {
        self.memory.forget();
        &self.memory
    }

    pub fn version(&self) -> Option<u32> {
        layout::version(&self.structs, self.fresh())
    }

    pub fn flags<const N: usize>(&self, names: [&str; N]) -> [Option<bool>; N] {
        let flags = Flags::read(&self.structs, self.fresh());
        names.map(|name| flags.is_set(name, &self.memory))
    }

    pub(crate) fn describes_every_pc(&self) -> Option<bool> {
        Flags::read(&self.structs, self.fresh()).describes_every_pc(&self.memory)
    }

    /// Whether `java.lang.VirtualThread` has been initialised, as it is for the first of them.
    pub(crate) fn has_virtual_threads(&self) -> bool {
        let (structs, memory) = (&self.structs, self.fresh());
        let search = || {
            structs.find(names::VIRTUAL_THREAD)?;
            let layout = &Layout::new(structs).ok()?.for_version(layout::version(structs, memory)?).metadata;
            let classes = Classes { structs, layout, memory };
            let state = |class| memory.u8(classes.state(class)?);
            Some(
                state(classes.well_known("java/lang/VirtualThread")?)?
                    == state(classes.exported(names::THREAD_CLASS)?)?,
            )
        };
        search().unwrap_or(false)
    }

    /// `None` while the VM is starting, and if its layout is unknown.
    pub(super) fn threads(&self) -> Option<Threads> {
        let version = self.version().filter(|version| *version > 0)?;
        Some(Threads::new(&self.structs, &Layout::new(&self.structs).ok()?.for_version(version)))
    }

    /// The error names what the walker would miss.
    pub fn is_walkable(&self) -> Result<(), String> {
        Layout::new(&self.structs).map(drop)
    }

    /// `None` while the VM is starting, and if its layout is unknown.
    pub fn hints(&self) -> Option<VmHints> {
        let (layout, places) = (Layout::new(&self.structs).ok()?, Places::read(&self.structs, self.fresh())?);
        let last_java_sp = layout.thread_anchor.checked_add(layout.anchor[0])?.try_into().ok()?;
        // `AsyncGetCallTrace` is not safe in the call stub. Only stubs lie between it and the interpreter.
        let start = places.interpreter.start.min(places.call_stub_return.saturating_sub(CALL_STUB_SIZE));
        Some(VmHints { code_cache: places.all, interpreter: start..places.interpreter.end, last_java_sp })
    }
}
