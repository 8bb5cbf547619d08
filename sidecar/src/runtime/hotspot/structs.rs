//! VMStructs: the tables in which HotSpot tells debuggers where its fields lie and how large its types are.

use rustc_hash::FxHashMap;

use crate::core::model::{Arch, Memory};
use crate::core::symbol::Elf;

const MAX_ENTRIES: u64 = 20_000;
const PREFIX: &str = "gHotSpotVM";

/// The addresses of the variables that lead to the tables.
pub struct Exports {
    addresses: FxHashMap<String, u64>,
    arch: Arch,
}

impl Exports {
    pub fn of(library: &Elf, bias: u64) -> Self {
        let found = library.exported(PREFIX).into_iter();
        let addresses =
            found.map(|(name, address)| (name[PREFIX.len()..].to_owned(), address.wrapping_add(bias))).collect();
        Self { addresses, arch: library.arch }
    }

    pub fn is_empty(&self) -> bool {
        self.addresses.is_empty()
    }
}

/// By `Type::field`, an offset or the address of a static field. By `Type`, its size. By its name, a constant.
#[derive(Clone)]
pub struct Structs {
    entries: FxHashMap<String, u64>,
    pub arch: Arch,
}

impl Structs {
    /// `None` until the library's initialisers have run.
    pub fn read(exports: &Exports, memory: &dyn Memory) -> Option<Self> {
        let variable = |name: &str| memory.u64(*exports.addresses.get(name)?);
        let rows = |table: &str, first_column: &str| {
            let (start, stride) = (variable(&format!("{table}s"))?, variable(&format!("{table}EntryArrayStride"))?);
            let name_at = variable(&format!("{table}Entry{first_column}Offset"))?;
            let rows = (0..MAX_ENTRIES).map(move |index| start.wrapping_add(index.wrapping_mul(stride)));
            let named = rows.map_while(move |row| Some((row, memory.c_string(memory.word(row, name_at)?)?)));
            (stride != 0).then_some(named)
        };
        let columns = ["FieldName", "IsStatic", "Offset", "Address"];
        let [name, is_static, offset, address] = columns.map(|column| variable(&format!("StructEntry{column}Offset")));
        let mut entries = FxHashMap::default();
        for (row, owner) in rows("Struct", "TypeName")? {
            let column = if memory.int(row, is_static?)? != 0 { address } else { offset };
            entries
                .insert(format!("{owner}::{}", memory.c_string(memory.word(row, name?)?)?), memory.word(row, column?)?);
        }
        let size = variable("TypeEntrySizeOffset")?;
        for (row, name) in rows("Type", "TypeName")? {
            entries.insert(name, memory.word(row, size)?);
        }
        if let Some((constants, value)) = rows("IntConstant", "Name").zip(variable("IntConstantEntryValueOffset")) {
            for (row, name) in constants {
                entries.entry(name).or_insert(memory.int(row, value)? as u64);
            }
        }
        (!entries.is_empty()).then_some(Self { entries, arch: exports.arch })
    }

    /// Takes alternatives, separated by `|`.
    pub fn find(&self, names: &str) -> Option<u64> {
        names.split('|').find_map(|name| self.entries.get(name).copied())
    }

    /// The error is the name.
    pub fn get(&self, names: &str) -> Result<u64, String> {
        self.find(names).ok_or_else(|| names.replace('|', " or "))
    }
}
