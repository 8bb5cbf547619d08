//! A running JVM, looked at from outside.

use stackweave_wire::control::VmHints;

use super::LIBRARY;
use super::flags::Flags;
use super::layout::{self, Layout};
use super::places::Places;
use super::structs::{Exports, Structs};
use crate::symbol::Elf;
use crate::target::{Mapping, Memory, Process, ProcessMemory};

/// More than lies before the call in the call stub.
const CALL_STUB_SIZE: u64 = 1024;

pub struct Jvm {
    pub process: Process,
    memory: ProcessMemory,
    structs: Structs,
}

impl Jvm {
    fn library(process: Process) -> Option<Mapping> {
        process.mappings().ok()?.into_iter().find(|mapping| mapping.executable && mapping.file_name() == LIBRARY)
    }

    /// Whether the process has loaded HotSpot.
    pub fn is_in(process: Process) -> bool {
        Self::library(process).is_some()
    }

    /// `None` if its tables cannot be read, or not yet.
    pub fn open(process: Process) -> Option<Self> {
        let library = Self::library(process)?;
        let file = Elf::open(library.open(process, process.root().ok().as_ref())?)?;
        let exports = Exports::of(&file, file.bias(library.range.start, library.offset)?);
        let memory = ProcessMemory::open(process).ok()?;
        Some(Self { process, structs: Structs::read(&exports, &memory)?, memory })
    }

    fn fresh(&self) -> &dyn Memory {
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
