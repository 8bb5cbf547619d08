//! Address and time in, name out: ELF and DWARF, the kernel, perf maps and jitdump files.

mod debug_file;
mod debuginfod;
mod demangle;
mod dwarf;
mod elf;
pub mod functions;
pub mod jit;
mod kernel;
mod module;
mod modules;
mod plt;
mod space;
mod table;

pub use debug_file::SearchPaths;
pub use debuginfod::wait_for_downloads;
pub use demangle::{demangle, without_parameters};
pub use elf::{Elf, Section};
pub use kernel::{Kernel, KernelNames};
pub use module::Module;
pub use modules::Modules;
pub use space::{AddressSpace, Region, SpaceView};
