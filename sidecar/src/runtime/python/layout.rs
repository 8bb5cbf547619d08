//! Where each version keeps what is read (Include/internal). From 3.13 on `_PyRuntime` starts with a table of the
//! offsets (pycore_debug_offsets.h), though the places in that table differ between versions too.

use crate::core::model::Address;
use crate::core::symbol::Elf;

/// The same in all of these versions.
pub const OBJECT_TYPE: u64 = 8;
pub const OBJECT_LENGTH: u64 = 16;
pub const TYPE_NAME: u64 = 24;
pub const BYTES_DATA: u64 = 32;
pub const STRING_STATE: u64 = 32;
pub const CODE_FLAGS: u64 = 48;
/// `CO_OPTIMIZED`, which the body of a module or a class lacks.
pub const IS_FUNCTION: u64 = 1;
/// A frame's owner is otherwise its thread, a generator or a frame object.
pub const FIRST_NATIVE_OWNER: u8 = 3;

const COOKIE: u64 = u64::from_le_bytes(*b"xdebugpy");
const TABLE_WORDS: u64 = 96;

/// How the frames of one native call of the interpreter are told from those of the next.
#[derive(Clone, Copy)]
pub enum Entry {
    /// The oldest has a flag at this offset. The native frame has a `_PyCFrame`.
    Flagged(u64),
    /// Below the oldest stands a frame that lies in the native frame, and whose owner is none of the usual three.
    OnStack { owner: u64 },
}

/// A `_PyCFrame`.
#[derive(Clone, Copy)]
pub struct NativeRecord {
    pub frame: u64,
    pub previous: u64,
}

#[derive(Clone, Copy)]
pub struct ThreadFields {
    /// In `_PyRuntime`, and in an interpreter.
    pub interpreters: u64,
    pub next_interpreter: u64,
    pub first: u64,
    pub next: u64,
    pub descriptor: u64,
    pub tid: u64,
    /// Its newest frame, or with a `record` the newest of those.
    pub current: u64,
    pub record: Option<NativeRecord>,
}

#[derive(Clone, Copy)]
pub struct FrameFields {
    pub previous: u64,
    pub code: u64,
    pub instruction: u64,
    pub entry: Entry,
}

#[derive(Clone, Copy)]
pub struct CodeFields {
    pub first_line: u64,
    /// A number that no other code object gets.
    pub version: Option<u64>,
    pub file: u64,
    pub name: u64,
    pub lines: u64,
    pub instructions: u64,
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub thread: ThreadFields,
    pub frame: FrameFields,
    pub code: CodeFields,
    /// Where the text starts in a string of ASCII, and in any other.
    pub ascii_data: u64,
    pub wide_data: u64,
}

const PYTHON_3_11: Layout = Layout {
    thread: ThreadFields {
        interpreters: 40,
        next_interpreter: 0,
        first: 16,
        next: 8,
        descriptor: 152,
        tid: 160,
        current: 56,
        record: Some(NativeRecord { frame: 8, previous: 16 }),
    },
    frame: FrameFields { previous: 48, code: 32, instruction: 56, entry: Entry::Flagged(68) },
    code: CodeFields { first_line: 72, version: None, file: 112, name: 128, lines: 136, instructions: 184 },
    ascii_data: 48,
    wide_data: 72,
};

const PYTHON_3_12: Layout = Layout {
    thread: ThreadFields {
        first: 72,
        descriptor: 136,
        tid: 144,
        record: Some(NativeRecord { frame: 0, previous: 8 }),
        ..PYTHON_3_11.thread
    },
    frame: FrameFields { previous: 8, code: 0, instruction: 56, entry: Entry::OnStack { owner: 70 } },
    code: CodeFields { first_line: 68, version: Some(92), instructions: 192, ..PYTHON_3_11.code },
    ascii_data: 40,
    wide_data: 56,
};

/// The words at which the table's parts on threads, frames and code objects start.
struct Parts {
    thread: usize,
    frame: usize,
    code: usize,
}

fn from_table(table: &[u64], parts: Parts) -> Result<Layout, String> {
    if table[0] != COOKIE {
        return Err("it does not tell its layout".into());
    }
    if table[2] != 0 {
        return Err("it is a free-threaded build".into());
    }
    let get = |index: usize| u64::from(table[index] as u16);
    let Parts { thread, frame, code } = parts;
    Ok(Layout {
        thread: ThreadFields {
            interpreters: get(5),
            next_interpreter: get(8),
            first: get(9),
            next: get(thread + 2),
            current: get(thread + 4),
            descriptor: get(thread + 5),
            tid: get(thread + 6),
            record: None,
        },
        frame: FrameFields {
            previous: get(frame + 1),
            code: get(frame + 2),
            instruction: get(frame + 3),
            entry: Entry::OnStack { owner: get(frame + 5) },
        },
        code: CodeFields {
            file: get(code + 1),
            name: get(code + 3),
            lines: get(code + 4),
            first_line: get(code + 5),
            instructions: get(code + 9),
            ..PYTHON_3_12.code
        },
        ..PYTHON_3_12
    })
}

fn words(file: &Elf, address: Address, count: u64) -> Option<Vec<u64>> {
    file.array(file.offsets_from(address)?.start, count)
}

impl Layout {
    /// Takes the linked addresses of `Py_Version` and `_PyRuntime`. The error says what is wrong with this Python.
    pub fn read(file: &Elf, version: Option<Address>, runtime: Address) -> Result<Self, String> {
        let version = version.and_then(|address| words(file, address, 1)).ok_or("it is older than 3.11")?[0];
        let table = || words(file, runtime, TABLE_WORDS).ok_or("it does not tell its layout");
        match (version >> 24, version >> 16 & 0xff) {
            (3, 11) => Ok(PYTHON_3_11),
            (3, 12) => Ok(PYTHON_3_12),
            (3, 13) => from_table(&table()?, Parts { thread: 19, frame: 28, code: 34 }),
            (3, 14) => from_table(&table()?, Parts { thread: 22, frame: 31, code: 39 }),
            (major, minor) => Err(format!("the layout of version {major}.{minor} is unknown")),
        }
    }
}
