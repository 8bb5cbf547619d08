//! All that is particular to a processor: registers, the stack that a handler runs on, and relocations.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod host;

pub(crate) use self::host::*;

/// The slots of a record's registers that mean the same on each.
pub const FP: usize = 6;
pub const SP: usize = 7;
pub const TASK: usize = 14;
pub const IP: usize = 16;
