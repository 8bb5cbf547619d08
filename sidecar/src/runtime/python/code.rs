//! From a code object to its function's name, file and lines. Its fields were copied with the sample, but most texts are
//! read later, and count only if the object is still there after that.

use std::rc::Rc;

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;
use stackweave_limits::Cache;

use super::layout::{BYTES_DATA, Layout, OBJECT_LENGTH, OBJECT_TYPE, STRING_STATE, TYPE_NAME};
use crate::core::model::{Address, Answers, Frame, Kind, Memory};

const MAX_TEXT: u64 = 4096;
const MAX_LINE_TABLE: u64 = 1 << 20;
/// Of all code objects together.
const MAX_LINE_RUNS: usize = 1 << 22;
const MAX_CODES: usize = 1 << 15;
/// Bits of a string's state.
const IS_COMPACT: u8 = 1 << 5;
const IS_ASCII: u8 = 1 << 6;

/// What tells a code object from all that have had its address.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Identity {
    address: Address,
    first_line: i32,
    version: i32,
    file: Address,
    name: Address,
    lines: Address,
}

#[derive(PartialEq, Eq, Hash)]
struct Function {
    name: String,
    file: String,
    first_line: u32,
}

struct Code {
    function: u32,
    /// For each run of instructions, the offset of its end, and its line or 0.
    lines: Vec<(u32, u32)>,
}

pub enum Found {
    Function {
        number: u32,
        line: u32,
    },
    /// The interpreter's own, which its tracebacks leave out too.
    Shim,
    Lost,
}

pub struct Codes {
    layout: Layout,
    wants_lines: bool,
    known: Cache<Identity, Rc<Code>, MAX_CODES>,
    /// How many have gone into `known` since it was last emptied.
    line_runs: usize,
    functions: IndexSet<Function, FxBuildHasher>,
}

/// A number in pieces of six bits, whose lowest bit is its sign.
fn signed_varint(bytes: &[u8]) -> i32 {
    let mut value = 0u32;
    for (byte, shift) in bytes.iter().zip((0..32).step_by(6)) {
        value |= u32::from(byte & 0x3f) << shift;
        if byte & 0x40 == 0 {
            break;
        }
    }
    if value & 1 == 0 { (value >> 1) as i32 } else { -((value >> 1) as i32) }
}

/// Each entry starts with the one byte that has its top bit set, with its form and its instructions (Objects/locations.md).
fn line_runs(table: &[u8], first_line: i32) -> Vec<(u32, u32)> {
    let (mut runs, mut line, mut end) = (Vec::<(u32, u32)>::new(), first_line, 0);
    for (at, first) in table.iter().enumerate().filter(|(_, byte)| **byte >= 0x80) {
        let form = first >> 3 & 15;
        line = line.wrapping_add(match form {
            10..=12 => i32::from(form) - 10,
            13 | 14 => signed_varint(&table[at + 1..]),
            _ => 0,
        });
        end += 2 * (u32::from(first & 7) + 1);
        let shown = if form == 15 { 0 } else { line.try_into().unwrap_or(0) };
        runs.pop_if(|(_, last)| *last == shown);
        runs.push((end, shown));
    }
    runs
}

impl Codes {
    pub fn new(layout: Layout, wants_lines: bool) -> Self {
        Self { layout, wants_lines, known: Cache::default(), line_runs: 0, functions: IndexSet::default() }
    }

    fn identity(&self, address: Address, memory: &dyn Memory) -> Option<Identity> {
        let fields = &self.layout.code;
        Some(Identity {
            address,
            first_line: memory.int(address, fields.first_line)?,
            version: fields.version.map_or(Some(0), |field| memory.int(address, field))?,
            file: memory.word(address, fields.file)?,
            name: memory.word(address, fields.name)?,
            lines: memory.word(address, fields.lines)?,
        })
    }

    fn text(&self, string: Address, memory: &dyn Memory) -> Option<String> {
        let length = memory.word(string, OBJECT_LENGTH).filter(|length| *length <= MAX_TEXT)?;
        let state = memory.u8(string.wrapping_add(STRING_STATE)).filter(|state| state & IS_COMPACT != 0)?;
        let width = Some(usize::from(state >> 2 & 7)).filter(|width| [1, 2, 4].contains(width))?;
        let data = if state & IS_ASCII != 0 { self.layout.ascii_data } else { self.layout.wide_data };
        let bytes = memory.bytes(string.wrapping_add(data), length as usize * width)?;
        let number = |unit: &[u8]| unit.iter().rev().fold(0, |number, byte| number << 8 | u32::from(*byte));
        Some(
            bytes
                .chunks(width)
                .map(|unit| char::from_u32(number(unit)).unwrap_or(char::REPLACEMENT_CHARACTER))
                .collect(),
        )
    }

    /// Both allocators write a pointer or null over the count of references of what is freed.
    fn is_still_there(&self, identity: &Identity, memory: &dyn Memory) -> Option<bool> {
        let mut bytes = vec![0; self.layout.code.instructions as usize];
        memory.read_once(identity.address, &mut bytes)?;
        let mut now = Answers::default();
        now.push(identity.address, &bytes);
        let references = now.u64(identity.address)?;
        let type_name = memory.c_string(memory.word(now.word(identity.address, OBJECT_TYPE)?, TYPE_NAME)?)?;
        let is_alive = references as u32 != 0 && (references >> 32) as u16 == 0 && type_name == "code";
        Some(is_alive && self.identity(identity.address, &now)? == *identity)
    }

    fn read(&mut self, identity: &Identity, copied: &dyn Memory, memory: &dyn Memory) -> Option<Code> {
        let [name, file] =
            [identity.name, identity.file].map(|string| (self.text(string, copied), self.text(string, memory)));
        let length =
            memory.word(identity.lines, OBJECT_LENGTH).filter(|length| self.wants_lines && *length <= MAX_LINE_TABLE);
        let table = length.and_then(|length| memory.bytes(identity.lines.wrapping_add(BYTES_DATA), length as usize));
        let is_there =
            self.is_still_there(identity, memory) == Some(true) && name.0.as_ref().is_none_or(|_| name.0 == name.1);
        let best = |(then, now): (Option<String>, Option<String>)| then.or(now.filter(|_| is_there));
        let function =
            Function { name: best(name)?, file: best(file)?, first_line: identity.first_line.try_into().ok()? };
        let lines = line_runs(&table.filter(|_| is_there).unwrap_or_default(), identity.first_line);
        Some(Code { function: self.functions.insert_full(function).0 as u32, lines })
    }

    fn code(&mut self, identity: Identity, copied: &dyn Memory, memory: &dyn Memory) -> Option<Rc<Code>> {
        let has_its_name = |code: &&Rc<Code>| {
            let name = &self.functions[code.function as usize].name;
            self.layout.code.version.is_some() || self.text(identity.name, copied).is_none_or(|then| then == *name)
        };
        if let Some(known) = self.known.get(&identity).filter(has_its_name) {
            return Some(known.clone());
        }
        let code = Rc::new(self.read(&identity, copied, memory)?);
        self.line_runs += code.lines.len();
        if self.line_runs > MAX_LINE_RUNS {
            self.known.clear();
            self.line_runs = 0;
        }
        self.known.insert(identity, code.clone());
        Some(code)
    }

    /// The function of the code object at `address`, and the line of one of its instructions if that is wanted and known.
    pub fn find(&mut self, address: Address, instruction: Address, copied: &dyn Memory, memory: &dyn Memory) -> Found {
        let Some(identity) = self.identity(address, copied) else { return Found::Lost };
        // `_Py_InitCleanup`, below each `__init__` from 3.13 on.
        if identity.name == identity.file && self.text(identity.name, memory).is_some_and(|name| name == "__init__") {
            return Found::Shim;
        }
        let Some(code) = self.code(identity, copied, memory) else { return Found::Lost };
        let offset = instruction.wrapping_sub(address.wrapping_add(self.layout.code.instructions));
        let run = code.lines.partition_point(|(end, _)| u64::from(*end) <= offset);
        Found::Function { number: code.function, line: code.lines.get(run).map_or(0, |(_, line)| *line) }
    }

    /// With a `line` of 0, it is at its first.
    pub fn frame(&self, number: u32, line: u32) -> Option<Frame> {
        let Function { name, file, first_line } = self.functions.get_index(number as usize)?;
        let line = if line == 0 { *first_line } else { line };
        Some(Frame { file: file.clone(), line, ..Frame::new(format!("{name} {file}:{first_line}"), Kind::Jit) })
    }

    pub fn evict(&mut self) {
        if self.functions.len() > MAX_CODES {
            self.functions.clear();
            self.known.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_entry_gives_its_line() {
        // A short one, one that goes a line on, one with no place, one without columns 100 on, and a long one 3 back.
        let table = [0x80, 0, 0xd9, 4, 9, 0xf8, 0xe8, 0x48, 3, 0xf2, 7, 0, 1, 1];
        assert_eq!(line_runs(&table, 10), [(2, 10), (6, 11), (8, 0), (10, 111), (16, 108)]);
    }
}
