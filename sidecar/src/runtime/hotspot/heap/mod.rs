//! How references, strings and arrays lie in the heap. The collector may move an object at any time, so each step is
//! checked.

pub mod ask;
mod objects;
mod zgc;

pub use self::objects::{Age, Moving, Objects, Reference, View};
use super::classes::Classes;
use super::flags::Flags;
use super::layout::names;
use crate::core::model::{Address, Arch, Memory};

const MAX_NAME: i32 = 512;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    Plain,
    /// In 32 bits. Outside the heap, references are plain.
    Compressed {
        base: u64,
        shift: u32,
    },
    /// Generational ZGC's: an address stands above the one of bits 12 to 15 that is set.
    AboveColour,
    /// The same on aarch64: it stands above all four, of which one is clear (zAddress_aarch64.inline.hpp).
    AboveColours,
}

#[derive(Clone, Copy)]
pub struct Heap {
    pub thread_name: u64,
    /// The field that points back to the VM's own object for the thread.
    thread_peer: u64,
    pub string_value: u64,
    /// JDK 8 has none, and always keeps UTF-16.
    string_coder: Option<u64>,
    pub encoding: Encoding,
    /// ZGC uses an object's old place again before it mends the references to it.
    pub has_stale_references: bool,
    pub array_length: u64,
    pub array_data: u64,
}

impl Heap {
    /// `None` while the VM is starting.
    pub fn read(classes: Classes<'_>) -> Option<Self> {
        let Classes { structs, memory, .. } = classes;
        let field = |class, name| classes.field(classes.exported(class)?, name);
        let thread_name = field(names::THREAD_CLASS, "name")?;
        let flags = Flags::read(structs, memory);
        let flag = |name| flags.is_set(name, memory);
        let is_zgc = flag("UseZGC") == Some(true);
        let encoding = if flag("UseCompressedOops")? {
            let base = memory.u64(structs.find(names::OOP_BASE)?)?;
            Encoding::Compressed { base, shift: memory.i32(structs.find(names::OOP_SHIFT)?)? as u32 & 7 }
        } else if is_zgc && flag("ZGenerational").unwrap_or(structs.find(names::LOW_COLOURS).is_some()) {
            if structs.arch == Arch::Aarch64 { Encoding::AboveColours } else { Encoding::AboveColour }
        } else {
            Encoding::Plain
        };
        let (array_length, array_data) = match (flag("UseCompactObjectHeaders"), flag("UseCompressedClassPointers")) {
            (Some(true), _) => (8, 12),
            (Some(false), Some(false)) => (16, 20),
            (None, Some(false)) => (16, 24),
            _ => (12, 16),
        };
        Some(Self {
            thread_name,
            thread_peer: field(names::THREAD_CLASS, "eetop")?,
            string_value: field(names::STRING_CLASS, "value")?,
            string_coder: field(names::STRING_CLASS, "coder"),
            encoding,
            has_stale_references: is_zgc,
            array_length,
            array_data,
        })
    }

    pub fn reference_size(&self) -> u64 {
        if matches!(self.encoding, Encoding::Compressed { .. }) { 4 } else { 8 }
    }

    pub fn uncoloured(&self, pointer: u64) -> Address {
        match self.encoding {
            Encoding::AboveColour => pointer >> (13 + (pointer >> 12 | 16).trailing_zeros()),
            Encoding::AboveColours => pointer >> 16,
            Encoding::Plain | Encoding::Compressed { .. } => pointer,
        }
    }

    /// A reference in the heap, in full width and with its colour.
    fn pointer(&self, slot: Address, memory: &dyn Memory) -> Option<u64> {
        let Encoding::Compressed { base, shift } = self.encoding else { return memory.u64(slot) };
        let narrow = u64::from(memory.i32(slot)? as u32);
        Some(if narrow == 0 { 0 } else { base.wrapping_add(narrow << shift) })
    }

    /// The text of a string whose `value` is `array`.
    fn text(&self, string: Address, array: Address, memory: &dyn Memory) -> Option<String> {
        let length = memory.int(array, self.array_length).filter(|length| (1..MAX_NAME).contains(length))? as usize;
        let bytes = |length| memory.bytes(array.wrapping_add(self.array_data), length);
        let wide = |bytes: Vec<u8>| {
            String::from_utf16(&bytes.as_chunks().0.iter().map(|unit| u16::from_le_bytes(*unit)).collect::<Vec<_>>())
                .ok()
        };
        let text = match self.string_coder.map(|coder| memory.u8(string.wrapping_add(coder))) {
            None => wide(bytes(2 * length)?)?,
            Some(Some(0)) => bytes(length)?.into_iter().map(char::from).collect(),
            Some(Some(1)) => wide(bytes(length)?)?,
            Some(_) => return None,
        };
        (!text.contains('\0')).then_some(text)
    }

    /// `thread` is the Java object of the VM's `peer`.
    pub fn thread_name(&self, thread: Address, peer: Address, memory: &dyn Memory) -> Option<String> {
        memory.word(thread, self.thread_peer).filter(|found| *found == peer)?;
        let follow = |object: Address, field| Some(self.uncoloured(self.pointer(object.wrapping_add(field), memory)?));
        let string = follow(thread, self.thread_name)?;
        self.text(string, follow(string, self.string_value)?, memory)
    }
}
