//! Reads the name out of a `java.lang.Thread`. The collector may move it meanwhile, so each step is checked.

use super::flags::Flags;
use super::layout::{Metadata, names};
use super::methods::constant;
use super::stream::Stream;
use super::structs::Structs;
use crate::core::model::Memory;

const MAX_NAME: i32 = 512;

/// The offset of a field that a class declares.
fn field_offset(structs: &Structs, layout: &Metadata, memory: &dyn Memory, class: &str, wanted: &str) -> Option<u64> {
    let class = memory.u64(structs.find(class)?)?;
    let pool = memory.word(class, structs.find("InstanceKlass::_constants")?)?;
    let is_wanted = |index: u16| constant(layout, memory, pool, index).as_deref() == Some(wanted);
    // An array is its length and then its elements.
    if let Some(field) = structs.find("InstanceKlass::_fields") {
        // Each field has six `u2`: flags, name, type, initial value, and an offset above two tag bits.
        let (array, count) =
            (memory.word(class, field)?, memory.short(class, structs.find("InstanceKlass::_java_fields_count")?)?);
        let mut rows = (0..u64::from(count.min(256))).map(|index| array.wrapping_add(4 + 12 * index));
        return Some(u64::from(
            memory.int(rows.find(|row| memory.short(*row, 2).is_some_and(is_wanted))?, 8)? as u32 >> 2,
        ));
    }
    let array = memory.word(class, structs.find("InstanceKlass::_fieldinfo_stream")?)?;
    let bytes = memory.bytes(array.wrapping_add(4), memory.i32(array)?.clamp(0, 4096) as usize)?;
    let mut stream = Stream::new(&bytes, layout.number_bias);
    let (count, _injected) = (stream.unsigned()?, stream.unsigned()?);
    for _ in 0..count {
        let [name, _type, offset, _access, flags] = [(); 5].map(|()| stream.unsigned());
        if is_wanted(name? as u16) {
            return offset.map(u64::from);
        }
        // An initial value, a generic type and a contention group each add a number.
        for _ in 0..(flags? & 0b10101).count_ones() {
            stream.unsigned()?;
        }
    }
    None
}

pub struct Heap {
    thread_name: u64,
    /// The field that points back to the VM's own object for the thread.
    thread_peer: u64,
    string_value: u64,
    /// JDK 8 has none, and always keeps UTF-16.
    string_coder: Option<u64>,
    /// The base and the shift of compressed references.
    compression: Option<(u64, u32)>,
    /// ZGC uses an object's old place again before it mends the references to it.
    pub has_stale_references: bool,
    low_colours: bool,
    array_length: u64,
    array_data: u64,
}

impl Heap {
    /// The addresses of the classes are known from the start, but they are filled in later.
    pub fn read(structs: &Structs, layout: &Metadata, memory: &dyn Memory) -> Option<Self> {
        let field = |class, name| field_offset(structs, layout, memory, class, name);
        let thread_name = field(names::THREAD_CLASS, "name")?;
        let flags = Flags::read(structs, memory);
        let flag = |name| flags.is_set(name, memory);
        let compression =
            (memory.u64(structs.find(names::OOP_BASE)?)?, memory.i32(structs.find(names::OOP_SHIFT)?)? as u32 & 7);
        let (array_length, array_data) = match (flag("UseCompactObjectHeaders"), flag("UseCompressedClassPointers")) {
            (Some(true), _) => (8, 12),
            (Some(false), Some(false)) => (16, 20),
            (None, Some(false)) => (16, 24),
            _ => (12, 16),
        };
        Some(Self {
            thread_name,
            thread_peer: field(names::THREAD_CLASS, "eetop")?,
            has_stale_references: flag("UseZGC") == Some(true),
            string_value: field(names::STRING_CLASS, "value")?,
            string_coder: field(names::STRING_CLASS, "coder"),
            compression: flag("UseCompressedOops")?.then_some(compression),
            low_colours: flag("UseZGC") == Some(true)
                && flag("ZGenerational").unwrap_or(structs.find(names::LOW_COLOURS).is_some()),
            array_length,
            array_data,
        })
    }

    /// In generational ZGC an address stands above the one of bits 12 to 15 that is set.
    pub fn uncoloured(&self, pointer: u64) -> u64 {
        if self.low_colours { pointer >> (13 + (pointer >> 12 | 16).trailing_zeros()) } else { pointer }
    }

    fn reference(&self, object: u64, field: u64, memory: &dyn Memory) -> Option<u64> {
        match self.compression {
            Some((base, shift)) => Some(base.wrapping_add(u64::from(memory.int(object, field)? as u32) << shift)),
            None => Some(self.uncoloured(memory.word(object, field)?)),
        }
    }

    /// `thread` is the Java object of the VM's `peer`.
    pub fn thread_name(&self, thread: u64, peer: u64, memory: &dyn Memory) -> Option<String> {
        memory.word(thread, self.thread_peer).filter(|found| *found == peer)?;
        let string = self.reference(thread, self.thread_name, memory)?;
        let array = self.reference(string, self.string_value, memory)?;
        let length = memory.int(array, self.array_length).filter(|length| (1..MAX_NAME).contains(length))? as usize;
        let bytes = |length| memory.bytes(array.wrapping_add(self.array_data), length);
        let wide = |bytes: Vec<u8>| {
            String::from_utf16(&bytes.as_chunks().0.iter().map(|unit| u16::from_le_bytes(*unit)).collect::<Vec<_>>())
                .ok()
        };
        let name = match self.string_coder.map(|coder| memory.u8(string.wrapping_add(coder))) {
            None => wide(bytes(2 * length)?)?,
            Some(Some(0)) => bytes(length)?.into_iter().map(char::from).collect(),
            Some(Some(1)) => wide(bytes(length)?)?,
            Some(_) => return None,
        };
        (!name.contains('\0')).then_some(name)
    }
}
