//! The VM's classes: where one is, and where its fields lie.

use super::layout::{Metadata, names};
use super::methods::{constant, symbol};
use super::stream::Stream;
use super::structs::Structs;
use crate::core::model::{Address, Memory};

const MAX_WELL_KNOWN: u64 = 256;
const MAX_BOOT_CLASSES: usize = 1 << 17;
const MAX_ANCESTORS: usize = 16;
/// Of `FieldInfo::FieldFlags`. An initial value, a generic type and a contention group each add a number.
const INJECTED: u32 = 0b10;
const OPTIONALS: u32 = 0b10101;

#[derive(Clone, Copy)]
pub struct Classes<'a> {
    pub structs: &'a Structs,
    pub layout: &'a Metadata,
    pub memory: &'a dyn Memory,
}

impl Classes<'_> {
    /// As in `java/lang/Thread`.
    pub fn name(&self, class: Address) -> Option<String> {
        symbol(self.layout, self.memory, self.memory.word(class, self.layout.class_name)?)
    }

    /// One that VMStructs names. Its place is known from the start, but is filled in later.
    pub fn exported(&self, names: &str) -> Option<Address> {
        self.memory.u64(self.structs.find(names)?).filter(|class| *class != 0)
    }

    /// One of those that the VM loads at its start, and that follow `Thread` in its table of them.
    pub fn well_known(&self, name: &str) -> Option<Address> {
        let first = self.structs.find(names::THREAD_CLASS)?;
        let mut all = (0..MAX_WELL_KNOWN).filter_map(|index| self.memory.word(first, 8 * index));
        all.find(|class| *class != 0 && self.name(*class).as_deref() == Some(name))
    }

    /// Any that the boot loader has loaded since `newest`, which is then set to the newest now. Pass 0 for all.
    pub fn loaded_since(&self, newest: &mut Address) -> Option<Vec<Address>> {
        let (structs, memory) = (self.structs, self.memory);
        let loader = memory.word(self.exported(names::THREAD_CLASS)?, structs.find("Klass::_class_loader_data")?)?;
        let (first, next) =
            (memory.word(loader, structs.find("ClassLoaderData::_klasses")?)?, structs.find("Klass::_next_link")?);
        let known = std::mem::replace(newest, first);
        let all = std::iter::successors(Some(first), |class| memory.word(*class, next)).take(MAX_BOOT_CLASSES);
        Some(all.take_while(|class| ![0, known].contains(class)).collect())
    }

    /// The address of the byte that tells how far a class has come on its way to being initialised.
    pub fn state(&self, class: Address) -> Option<Address> {
        Some(class.wrapping_add(self.structs.find("InstanceKlass::_init_state")?))
    }

    /// In bytes. The lowest bit of the layout helper is a flag.
    pub fn instance_size(&self, class: Address) -> Option<u64> {
        let helper = self.memory.int(class, self.structs.find("Klass::_layout_helper")?)?;
        (1..4096).contains(&helper).then_some(helper as u64 & !1)
    }

    /// The address of the reference to the `Class` object, which holds the static fields.
    pub fn mirror(&self, class: Address) -> Option<Address> {
        self.memory.word(class, self.structs.find("Klass::_java_mirror")?)
    }

    /// The offset of a field that a class declares or inherits.
    pub fn field(&self, class: Address, name: &str) -> Option<u64> {
        let parent = |class: &Address| self.memory.word(*class, self.structs.find("Klass::_super")?);
        let ancestors = std::iter::successors(Some(class), parent).take(MAX_ANCESTORS);
        ancestors.take_while(|class| *class != 0).find_map(|class| self.declared_field(class, name))
    }

    fn declared_field(&self, class: Address, name: &str) -> Option<u64> {
        let pool = self.memory.word(class, self.structs.find("InstanceKlass::_constants")?)?;
        match self.structs.find("InstanceKlass::_fields") {
            Some(field) => self.field_in_rows(class, self.memory.word(class, field)?, pool, name),
            None => {
                let array = self.memory.word(class, self.structs.find("InstanceKlass::_fieldinfo_stream")?)?;
                self.field_in_stream(array, pool, name)
            }
        }
    }

    /// An array is its length and then its elements. Up to JDK 20 each field has six `u2`: flags, name, type, initial
    /// value, and an offset above two tag bits.
    fn field_in_rows(&self, class: Address, array: Address, pool: Address, name: &str) -> Option<u64> {
        let memory = self.memory;
        let count = memory.short(class, self.structs.find("InstanceKlass::_java_fields_count")?)?;
        let mut rows = (0..u64::from(count.min(256))).map(|index| array.wrapping_add(4 + 12 * index));
        let name_in = |row| constant(self.layout, memory, pool, memory.short(row, 2)?);
        let row = rows.find(|row| name_in(*row).as_deref() == Some(name))?;
        Some(u64::from(memory.int(row, 8)? as u32 >> 2))
    }

    /// As fieldInfo.hpp has it. A field that the VM has injected has its name among the VM's own symbols.
    fn field_in_stream(&self, array: Address, pool: Address, name: &str) -> Option<u64> {
        let (layout, memory) = (self.layout, self.memory);
        let bytes = memory.bytes(array.wrapping_add(4), memory.i32(array)?.clamp(0, 4096) as usize)?;
        let mut stream = Stream::new(&bytes, layout.number_bias);
        let (declared, injected) = (stream.unsigned()?, stream.unsigned()?);
        for _ in 0..declared.saturating_add(injected) {
            let [index, _type, offset, _access, flags] = [(); 5].map(|()| stream.unsigned());
            let found = if flags? & INJECTED == 0 {
                constant(layout, memory, pool, index? as u16)
            } else {
                symbol(
                    layout,
                    memory,
                    memory.word(self.structs.find("Symbol::_vm_symbols[0]")?, 8 * u64::from(index?))?,
                )
            };
            if found.as_deref() == Some(name) {
                return offset.map(u64::from);
            }
            for _ in 0..(flags? & OPTIONALS).count_ones() {
                stream.unsigned()?;
            }
        }
        None
    }
}
