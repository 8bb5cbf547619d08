//! The values of a VM's `-XX` flags.

use rustc_hash::FxHashMap;

use super::layout::names;
use super::structs::Structs;
use crate::core::model::Memory;

const MAX_FLAGS: u64 = 5000;

/// The bits of `JVMFlag::_flags` that tell who set it. They are 0 if nobody did, or an agent wrote to it.
const ORIGIN: i32 = 15;

#[derive(Clone, Copy)]
struct Flag {
    value: u64,
    /// The address of `_flags`.
    bits: Option<u64>,
}

#[derive(Default)]
pub struct Flags(FxHashMap<String, Flag>);

impl Flags {
    pub fn read(structs: &Structs, memory: &dyn Memory) -> Self {
        let read = || {
            let (table, count) =
                (memory.u64(structs.find(names::FLAGS)?)?, memory.u64(structs.find(names::FLAG_COUNT)?)?);
            let (size, name, value) =
                (structs.find(names::FLAG_SIZE)?, structs.find(names::FLAG_NAME)?, structs.find(names::FLAG_VALUE)?);
            let bits = structs.find(names::FLAG_BITS);
            let flag = |row: u64| {
                let flag = Flag { value: memory.word(row, value)?, bits: bits.map(|bits| row.wrapping_add(bits)) };
                Some((memory.c_string(memory.word(row, name)?)?, flag))
            };
            Some(
                (0..count.min(MAX_FLAGS))
                    .filter_map(|index| flag(table.wrapping_add(index.wrapping_mul(size))))
                    .collect(),
            )
        };
        Self(read().unwrap_or_default())
    }

    /// `None` if this VM has no such flag.
    pub fn is_set(&self, name: &str, memory: &dyn Memory) -> Option<bool> {
        memory.u8(self.0.get(name)?.value).map(|value| value != 0)
    }

    /// Whether `DebugNonSafepoints` was given at the start. async-profiler writes to the flag when it is attached,
    /// which does nothing for the code that was compiled before. `None` if it cannot be read, as when the JVM has ended.
    pub fn describes_every_pc(&self, memory: &dyn Memory) -> Option<bool> {
        const NAME: &str = "DebugNonSafepoints";
        let bits = self.0.get(NAME).and_then(|flag| memory.i32(flag.bits?));
        Some(self.is_set(NAME, memory)? && bits.is_none_or(|bits| bits & ORIGIN != 0))
    }
}
