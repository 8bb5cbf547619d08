//! Address and time in, name out: ELF and DWARF, the kernel, perf maps and jitdump files.

mod budget;
mod debug_file;
mod demangle;
mod dwarf;
mod elf;
pub mod jit;
mod kernel;
mod module;
mod space;
mod table;
mod x86_64;

use std::sync::Arc;

pub use debug_file::SearchPaths;
pub use demangle::{demangle, without_parameters};
pub use elf::Elf;
pub use kernel::{Kernel, KernelNames};
pub use module::{Module, Modules};
pub use space::{AddressSpace, Region, SpaceView};

use crate::unwind::Tier;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind {
    #[default]
    Native,
    Kernel,
    Java,
    JavaScript,
    Jit,
    /// No code: a process, a thread, a class that was allocated, or a gap.
    Marker,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Library {
    pub path: String,
    /// In hex, or empty.
    pub build_id: String,
}

impl Library {
    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Frame {
    pub name: String,
    pub kind: Kind,
    pub tier: Tier,
    pub file: String,
    /// 0 where it is not known.
    pub line: u32,
    pub library: Option<Arc<Library>>,
}

impl Frame {
    pub const TRUNCATED: &str = "[truncated]";
    pub const UNKNOWN: &str = "[unknown]";

    pub fn new(name: impl Into<String>, kind: Kind) -> Self {
        Self { name: name.into(), kind, ..Self::default() }
    }
}
