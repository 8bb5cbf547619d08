//! Recognises a file that has V8, and reads the layout of its heap off its symbols.

use object::LittleEndian as LE;
use object::elf::{SHT_DYNSYM, SHT_SYMTAB};
use stackweave_node::code::{BYTECODE_SIZES_SYMBOL, CodeLayout};
use stackweave_node::launch::PROGRAMS;
use stackweave_node::layout::{Layout, MAJOR_VERSION_SYMBOL, SYMBOL_PREFIX};

use super::launch;
use crate::core::advice::Advice;
use crate::core::model::Address;
use crate::core::runtime::Host;
use crate::core::symbol::Elf;

/// No file with V8 in it is smaller.
const MIN_SIZE: u64 = 8 << 20;
const MAX_BYTECODE_SIZES: u64 = 3 * 256;

pub struct Layouts {
    /// Or what is wrong with this V8.
    pub heap: Result<Layout, String>,
    pub code: Option<CodeLayout>,
}

/// A variable that is 0 takes no room in the file.
fn variable(file: &Elf, address: Address) -> i32 {
    file.offsets_from(address).and_then(|offsets| file.array(offsets.start, 1)?.pop()).map_or(0, i32::from_le_bytes)
}

fn bytecode_sizes(file: &Elf) -> Option<Vec<u8>> {
    let [address] = file.addresses([BYTECODE_SIZES_SYMBOL]);
    let mut symbols = [SHT_DYNSYM, SHT_SYMTAB]
        .into_iter()
        .filter_map(|kind| file.symbol_table(kind))
        .flat_map(|(symbols, _)| symbols);
    let symbol = symbols.find(|symbol| Some(symbol.st_value.get(LE)) == address)?;
    file.read(file.offsets_from(address?)?.start, symbol.st_size.get(LE).min(MAX_BYTECODE_SIZES))
}

/// `None` if the file has no V8 of Node's.
pub fn layouts(host: &Host<'_>) -> Option<Layouts> {
    let (file, name) = (&host.module.file, host.module.library.name());
    if file.length() < MIN_SIZE {
        return None;
    }
    let symbols = file.exported(SYMBOL_PREFIX);
    if symbols.is_empty() && !PROGRAMS.contains(&name) && !name.starts_with("libnode.") {
        return None;
    }
    let major = file.exported(MAJOR_VERSION_SYMBOL).pop().map(|(_, address)| variable(file, address));
    let constants: Vec<_> = symbols.into_iter().map(|(name, address)| (name, variable(file, address))).collect();
    let sizes = if host.preferences.lines { bytecode_sizes(file) } else { None };
    let code = major.and_then(|major| CodeLayout::new(major, &constants, sizes.unwrap_or_default()));
    Some(Layouts { heap: Layout::new(major, &constants), code })
}

pub fn advice_without_heap(host: &Host<'_>, reason: &str) -> Advice {
    let words = [host.process.arguments(), host.process.environment()].concat();
    let mut missing = vec![launch::MAP_FLAG, "--interpreted-frames-native-stack"];
    missing.retain(|flag| !words.iter().any(|word| launch::has_flag(word, flag)));
    let name = host.module.library.name();
    if missing.is_empty() {
        return Advice::fact(format!(
            "JavaScript lacks its inlined functions and its lines, which only the memory of {name} tells: {reason}"
        ));
    }
    let cause = format!("JavaScript names cannot be read from the memory of {name}: {reason}");
    Advice::new(cause, format!("restart it with {}", missing.join(" ")))
}
