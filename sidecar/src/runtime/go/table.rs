//! Go's table of functions (runtime/symtab.go and symtabinl.go). It can have dozens of megabytes, so only the entries that
//! are wanted are read. All addresses are those that the file was linked for.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use stackweave_limits::Cache;

use super::locate::{Places, Version, places, quantum};
use crate::core::model::{Address, Arch, Memory};
use crate::core::symbol::Module;

const BLOCK: u64 = 256;
const MAX_BLOCKS: usize = 1 << 13;
const MAX_TEXT: usize = 2048;
const MAX_INLINED: usize = 64;
const MAX_VALUES: usize = 1 << 18;
/// The runtime's functions come first, or after a few thousand of the packages that it imports.
const MAX_SEARCHED: u64 = 1 << 13;
const CHECKED_TREES: usize = 16;

/// The fields of a `_func`.
const NAME: u64 = 4;
const FRAME_SIZES: u64 = 16;
const FILES: u64 = 20;
const LINES: u64 = 24;
const VALUE_TABLE_COUNT: u64 = 28;
const UNIT: u64 = 32;
/// internal/abi/symtab.go
const INLINING_TABLE: u64 = 2;
const INLINING_TREE: u64 = 3;
const IS_TOP_FRAME: u8 = 1;
const WRITES_SP: u8 = 2;

/// A file's contents by their linked addresses.
pub struct Image {
    module: Rc<Module>,
    blocks: RefCell<Cache<Address, Vec<u8>, MAX_BLOCKS>>,
}

impl Memory for Image {
    fn read(&self, mut address: Address, mut buffer: &mut [u8]) -> Option<()> {
        let (file, mut blocks) = (&self.module.file, self.blocks.borrow_mut());
        while !buffer.is_empty() {
            let start = address - address % BLOCK;
            let block = blocks.get_or_insert_with(start, || {
                let read = |offsets: Range<u64>| file.read(offsets.start, BLOCK.min(offsets.end - offsets.start));
                file.offsets_from(start).and_then(read).unwrap_or_default()
            });
            let Some(rest) = block.get((address - start) as usize..).filter(|rest| !rest.is_empty()) else {
                // A segment may start within a block.
                buffer.copy_from_slice(&file.read(file.offsets_from(address)?.start, buffer.len() as u64)?);
                return Some(());
            };
            let (part, later) = buffer.split_at_mut(buffer.len().min(rest.len()));
            part.copy_from_slice(&rest[..part.len()]);
            address = address.checked_add(part.len() as u64)?;
            buffer = later;
        }
        Some(())
    }
}

#[derive(Clone)]
pub struct Function {
    pub code: Range<Address>,
    /// Of its `_func`.
    entry: Address,
}

/// A function that runs at some pc, or has called there. Its texts are offsets in the table.
#[derive(Clone, Copy)]
pub struct Call {
    pub name: u32,
    pub file: Option<u32>,
    pub line: u32,
}

pub struct Table {
    pub image: Image,
    pub arch: Arch,
    pub places: Places,
    pub text: Range<Address>,
    /// What the functions' data count from. `None` if no word of the module's has proved to be that.
    data: Option<Address>,
}

fn varint(memory: &dyn Memory, at: &mut Address) -> Option<u32> {
    let mut value = 0;
    for shift in (0..32).step_by(7) {
        let byte = memory.u8(*at)?;
        *at = at.wrapping_add(1);
        value |= u32::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

/// A table has pairs: by how much the value changes, from -1 and in zigzag form, and for how much code it holds.
fn value_at(memory: &dyn Memory, mut table: Address, offset: u64) -> Option<i32> {
    let (mut value, mut end) = (-1i32, 0);
    for index in 0..MAX_VALUES {
        let change = varint(memory, &mut table).filter(|change| *change != 0 || index == 0)?;
        value = value.wrapping_add((change >> 1) as i32 ^ -((change & 1) as i32));
        end += u64::from(varint(memory, &mut table)?);
        if offset < end {
            return Some(value);
        }
    }
    None
}

impl Table {
    /// `None` if the file's Go is older than 1.18, or has a layout that is unknown.
    pub fn read(module: &Rc<Module>) -> Option<Self> {
        let places = places(&module.file)?;
        let image = Image { module: module.clone(), blocks: RefCell::default() };
        let mut table = Self { image, arch: module.file.arch, places, text: 0..0, data: None };
        table.text = table.start_of(0)?..table.start_of(table.places.function_count)?;
        table.data = table.places.possible_data.iter().copied().find(|data| table.has_trees_at(*data));
        Some(table)
    }

    pub fn knows_inlining(&self) -> bool {
        self.data.is_some()
    }

    fn number(&self, base: Address, offset: u64) -> Option<u32> {
        self.image.int(base, offset).map(|number| number as u32)
    }

    fn start_of(&self, index: u64) -> Option<Address> {
        Some(self.places.text.wrapping_add(self.number(self.places.functions, 8 * index)?.into()))
    }

    fn function(&self, index: u64) -> Option<Function> {
        let entry = self.places.functions.wrapping_add(self.number(self.places.functions, 8 * index + 4)?.into());
        Some(Function { code: self.start_of(index)?..self.start_of(index + 1)?, entry })
    }

    pub fn function_at(&self, address: Address) -> Option<Function> {
        let (mut low, mut high) = (0, self.places.function_count);
        while high - low > 1 {
            let middle = low.midpoint(high);
            if self.start_of(middle)? <= address { low = middle } else { high = middle }
        }
        self.function(low).filter(|function| function.code.contains(&address))
    }

    fn first_functions(&self) -> impl Iterator<Item = Function> {
        (0..self.places.function_count.min(MAX_SEARCHED)).map_while(|index| self.function(index))
    }

    /// One of the runtime's that is written in assembly. Another of the same name may only adapt its arguments.
    pub fn assembly_function(&self, name: &str) -> Option<Function> {
        let is_it = |function: &Function| self.name_of(function).is_some_and(|own| own == name);
        self.first_functions().filter(|function| self.writes_sp(function)).find(is_it)
    }

    pub fn function_named(&self, name: &str) -> Option<Function> {
        self.first_functions().find(|function| self.name_of(function).is_some_and(|own| own == name))
    }

    fn text_at(&self, address: Address) -> Option<String> {
        let bytes = (0..MAX_TEXT as u64).map(|offset| self.image.u8(address.wrapping_add(offset)));
        let bytes: Vec<u8> = bytes.take_while(|byte| *byte != Some(0)).collect::<Option<_>>()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    pub fn name(&self, offset: u32) -> Option<String> {
        self.text_at(self.places.names.wrapping_add(offset.into()))
    }

    pub fn name_of(&self, function: &Function) -> Option<String> {
        self.name(self.number(function.entry, NAME)?)
    }

    pub fn file(&self, offset: u32) -> Option<String> {
        self.text_at(self.places.files.wrapping_add(offset.into()))
    }

    /// A `_func` ends in its flags, a spare byte and the number of its data. The offsets of its tables and data follow.
    fn end_of(&self, function: &Function) -> Address {
        function.entry.wrapping_add(if self.places.version == Version::From1_18 { 40 } else { 44 })
    }

    fn has_flag(&self, function: &Function, flag: u8) -> bool {
        self.image.u8(self.end_of(function).wrapping_sub(3)).is_some_and(|flags| flags & flag != 0)
    }

    pub fn is_top_frame(&self, function: &Function) -> bool {
        self.has_flag(function, IS_TOP_FRAME)
    }

    /// Whether it may move the sp by more than its table of frame sizes tells.
    pub fn writes_sp(&self, function: &Function) -> bool {
        self.has_flag(function, WRITES_SP)
    }

    /// `slot` has the offset of one of the function's tables.
    fn value(&self, function: &Function, slot: Address, address: Address) -> Option<u32> {
        let table = self.number(slot, 0).filter(|table| *table != 0)?;
        let offset = address.wrapping_sub(function.code.start) / u64::from(quantum(self.arch));
        value_at(&self.image, self.places.values.wrapping_add(table.into()), offset)?.try_into().ok()
    }

    /// The bytes between the sp and the return address, or where that is in a register at first, the caller's sp.
    pub fn frame_size(&self, function: &Function, address: Address) -> Option<u32> {
        self.value(function, function.entry.wrapping_add(FRAME_SIZES), address)
    }

    /// From the start of the functions' data. `None` if nothing is inlined into it.
    fn tree_offset(&self, function: &Function) -> Option<u64> {
        let (end, tables) = (self.end_of(function), u64::from(self.number(function.entry, VALUE_TABLE_COUNT)?));
        let has_tree = tables > INLINING_TABLE && u64::from(self.image.u8(end.wrapping_sub(1))?) > INLINING_TREE;
        self.number(end, 4 * (tables + INLINING_TREE)).filter(|offset| has_tree && *offset != u32::MAX).map(u64::from)
    }

    /// The name of an inlined function, and a pc that has the position of its call.
    fn inlined(&self, function: &Function, tree: Address, index: u32) -> Option<(u32, Address)> {
        let (size, name) = if self.places.version == Version::From1_18 { (20, 12) } else { (16, 4) };
        let entry = tree.wrapping_add(size * u64::from(index));
        let caller = function.code.start.wrapping_add(self.number(entry, name + 4)?.into());
        Some((self.number(entry, name)?, caller)).filter(|_| function.code.contains(&caller))
    }

    fn has_trees_at(&self, data: Address) -> bool {
        let starts_name = |offset: u32| {
            let address = self.places.names.wrapping_add(offset.into());
            address < self.places.units && (offset == 0 || self.image.u8(address.wrapping_sub(1)) == Some(0))
        };
        let with_tree = self.first_functions().filter_map(|function| Some((self.tree_offset(&function)?, function)));
        let mut has_real_name = false;
        for (offset, function) in with_tree.take(CHECKED_TREES) {
            match self.inlined(&function, data.wrapping_add(offset), 0) {
                Some((name, _)) if starts_name(name) => has_real_name |= name != 0,
                _ => return false,
            }
        }
        has_real_name
    }

    fn call(&self, function: &Function, name: u32, address: Address) -> Call {
        let value = |field| self.value(function, function.entry.wrapping_add(field), address);
        let in_units =
            self.number(function.entry, UNIT).zip(value(FILES)).map(|(unit, file)| u64::from(unit) + u64::from(file));
        let file =
            in_units.and_then(|index| self.number(self.places.units, 4 * index)).filter(|file| *file != u32::MAX);
        Call { name, file, line: value(LINES).unwrap_or(0) }
    }

    /// The function itself comes last, after those that are inlined at the address.
    pub fn calls(&self, function: &Function, mut address: Address) -> Option<Vec<Call>> {
        let mut calls = Vec::new();
        if let Some((data, offset)) = self.data.zip(self.tree_offset(function)) {
            let indices = self.end_of(function).wrapping_add(4 * INLINING_TABLE);
            while let Some(index) = self.value(function, indices, address) {
                let (name, caller) =
                    self.inlined(function, data.wrapping_add(offset), index).filter(|_| calls.len() < MAX_INLINED)?;
                calls.push(self.call(function, name, address));
                address = caller;
            }
        }
        calls.push(self.call(function, self.number(function.entry, NAME)?, address));
        Some(calls)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::model::Answers;

    #[test]
    fn a_value_holds_for_its_run_of_code_and_not_past_the_table_s_end() {
        let mut memory = Answers::default();
        // 0 for 4 bytes, 200 for 130, and 0 for 1.
        memory.push(0, &[2, 4, 0x90, 3, 0x82, 1, 0x8f, 3, 1, 0]);
        let values = [0, 3, 4, 133, 134, 135].map(|offset| value_at(&memory, 0, offset));
        assert_eq!(values, [Some(0), Some(0), Some(200), Some(200), Some(0), None]);
    }
}
