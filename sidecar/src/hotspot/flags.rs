//! The values of a VM's `-XX` flags.

use rustc_hash::FxHashMap;

use super::layout::names;
use super::structs::Structs;
use crate::target::Memory;

const MAX_FLAGS: u64 = 5000;

/// The address of each value.
#[derive(Default)]
pub struct Flags(FxHashMap<String, u64>);

impl Flags {
    pub fn read(structs: &Structs, memory: &dyn Memory) -> Self {
        let read = || {
            let (table, count) =
                (memory.u64(structs.find(names::FLAGS)?)?, memory.u64(structs.find(names::FLAG_COUNT)?)?);
            let (size, name, value) =
                (structs.find(names::FLAG_SIZE)?, structs.find(names::FLAG_NAME)?, structs.find(names::FLAG_VALUE)?);
            let flag = |row| Some((memory.c_string(memory.word(row, name)?)?, memory.word(row, value)?));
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
        memory.u8(*self.0.get(name)?).map(|value| value != 0)
    }
}
