//! Follows references under any collector, and tells an object's class. It serves JDK 21 and later.

use std::cell::RefCell;

use rustc_hash::FxHashSet;

use super::Heap;
use super::zgc::Zgc;
use crate::core::model::{Address, Memory};
use crate::core::runtime::hotspot::classes::Classes;
use crate::core::runtime::hotspot::flags::Flags;

/// markWord.hpp
const COMPACT_CLASS_SHIFT: u32 = 42;
const FORWARDED: u64 = 0b11;

#[derive(Clone, Copy)]
enum Collector {
    /// It moves objects only while Java stands still.
    Stopping,
    /// An object's old copy points to its new one, and stays until no reference to it is left.
    Shenandoah,
    Z(Zgc),
}

#[derive(Clone, Copy)]
enum ClassPointer {
    Wide,
    Narrow { base: u64, shift: u32, is_in_mark: bool },
}

#[derive(Clone, Copy)]
pub struct Objects {
    pub heap: Heap,
    collector: Collector,
    class_pointer: ClassPointer,
    /// The addresses of the number of collections, and of whether one has stopped Java now.
    collections: Address,
    is_collecting: Address,
}

#[derive(Clone, Copy)]
pub struct Reference {
    /// 0 for null.
    pub address: Address,
    /// Whether the collector guarantees that the object is there, even if it is at work.
    pub is_sure: bool,
}

/// The references that have led to objects which ZGC was about to move. It uses their pages again as soon as it has.
#[derive(Default)]
pub struct Moving(RefCell<FxHashSet<u64>>);

#[derive(Clone, Copy)]
pub enum Age<'a> {
    /// The heap as it is now, with all of the collector's tables.
    Live(&'a Moving),
    /// The few objects that were copied with a sample.
    Copied,
}

#[derive(Clone, Copy)]
pub struct View<'a> {
    pub objects: &'a Objects,
    pub memory: &'a dyn Memory,
    pub age: Age<'a>,
}

impl Objects {
    /// `None` while the VM is starting.
    pub fn read(classes: Classes<'_>) -> Option<Self> {
        let (Classes { structs, memory, .. }, heap) = (classes, Heap::read(classes)?);
        let flags = Flags::read(structs, memory);
        let flag = |name| flags.is_set(name, memory);
        let collector = if heap.has_stale_references {
            Collector::Z(Zgc::read(heap.encoding, structs, memory)?)
        } else if flag("UseShenandoahGC") == Some(true) {
            Collector::Shenandoah
        } else {
            Collector::Stopping
        };
        let narrow = |part: &str| {
            structs.find(&format!("CompressedKlassPointers::_narrow_klass.{part}|CompressedKlassPointers::{part}"))
        };
        let class_pointer = if flag("UseCompressedClassPointers") == Some(false) {
            ClassPointer::Wide
        } else {
            ClassPointer::Narrow {
                base: memory.u64(narrow("_base")?)?,
                shift: memory.i32(narrow("_shift")?)? as u32 & 31,
                is_in_mark: flag("UseCompactObjectHeaders") == Some(true),
            }
        };
        let collected_heap = memory.u64(structs.find("Universe::_collectedHeap")?)?;
        let field = |names| Some(collected_heap.wrapping_add(structs.find(names)?));
        Some(Self {
            heap,
            collector,
            class_pointer,
            collections: field("CollectedHeap::_total_collections")?,
            is_collecting: field("CollectedHeap::_is_stw_gc_active|CollectedHeap::_is_gc_active")?,
        })
    }

    pub(super) fn zgc(&self) -> Option<Zgc> {
        if let Collector::Z(zgc) = self.collector { Some(zgc) } else { None }
    }

    /// The addresses under which one object can be read.
    pub fn aliases(&self, address: Address) -> [Address; 3] {
        if let Collector::Z(zgc) = &self.collector { zgc.aliases(address) } else { [address; 3] }
    }

    /// Addresses that were found under one epoch are void under another. `None` while a collection has stopped Java.
    pub fn epoch(&self, memory: &dyn Memory) -> Option<(i32, Option<u64>)> {
        let colours = self.zgc().and_then(|zgc| memory.u64(zgc.bad_mask));
        (memory.u8(self.is_collecting)? == 0).then_some((memory.i32(self.collections)?, colours))
    }
}

impl View<'_> {
    /// Whether an object that it has found has been moved since, within one epoch.
    pub fn has_lost_object(&self) -> bool {
        let (Collector::Z(zgc), Age::Live(moving)) = (&self.objects.collector, self.age) else { return false };
        let stands = |pointer: &u64| {
            let place = zgc.present_place(*pointer, self.objects.heap.uncoloured(*pointer), self.memory);
            place.is_some_and(|place| place.is_about_to_move)
        };
        !moving.0.borrow().iter().all(stands)
    }

    /// Shenandoah can copy an object at any time after it was found.
    fn newest_copy(&self, object: Address) -> Option<Address> {
        let (Collector::Shenandoah, Age::Live(_)) = (&self.objects.collector, self.age) else { return Some(object) };
        let mark = self.memory.u64(object)?;
        Some(if mark & FORWARDED == FORWARDED && mark != FORWARDED { mark & !FORWARDED } else { object })
    }

    fn resolve(&self, pointer: u64) -> Option<Reference> {
        let address = self.objects.heap.uncoloured(pointer);
        let sure = |address| Some(Reference { address, is_sure: true });
        match (&self.objects.collector, self.age) {
            _ if address == 0 => sure(0),
            (Collector::Stopping, _) => Some(Reference { address, is_sure: false }),
            (Collector::Shenandoah, Age::Copied) => sure(address),
            (Collector::Shenandoah, Age::Live(_)) => sure(self.newest_copy(address)?),
            (Collector::Z(zgc), age) => {
                let place = zgc.present_place(pointer, address, self.memory)?;
                if let (Age::Live(moving), true) = (age, place.is_about_to_move) {
                    moving.0.borrow_mut().insert(pointer);
                    return sure(place.address);
                }
                Some(Reference { address: place.address, is_sure: !place.is_about_to_move })
            }
        }
    }

    pub fn reference(&self, object: Address, field: u64) -> Option<Reference> {
        self.resolve(self.objects.heap.pointer(object.wrapping_add(field), self.memory)?)
    }

    /// `None` for null too.
    pub fn follow(&self, object: Address, field: u64) -> Option<Address> {
        Some(self.reference(object, field)?.address).filter(|address| *address != 0)
    }

    /// The same for a reference that the VM keeps outside the heap.
    pub fn follow_handle(&self, handle: Address) -> Option<Address> {
        Some(self.resolve(self.memory.u64(handle)?)?.address).filter(|address| *address != 0)
    }

    pub fn class(&self, object: Address) -> Option<Address> {
        let ClassPointer::Narrow { base, shift, is_in_mark } = self.objects.class_pointer else {
            return self.memory.word(object, 8);
        };
        let narrow = match is_in_mark {
            true => self.memory.u64(self.newest_copy(object)?)? >> COMPACT_CLASS_SHIFT,
            false => u64::from(self.memory.int(object, 8)? as u32),
        };
        Some(base.wrapping_add(narrow << shift))
    }

    pub fn is_set(&self, object: Address, field: u64) -> Option<bool> {
        Some(self.memory.u8(object.wrapping_add(field))? != 0)
    }

    pub fn length(&self, array: Address) -> Option<u64> {
        self.memory.int(array, self.objects.heap.array_length)?.try_into().ok()
    }

    /// Whether an array that was found a while ago is still at its address. Shenandoah frees old copies within an epoch.
    pub fn is_in_place(&self, array: Address, length: u64) -> bool {
        let is_forwarded = matches!(self.objects.collector, Collector::Shenandoah)
            && self.resolve(array).is_none_or(|now| now.address != array);
        !is_forwarded && self.length(array) == Some(length)
    }

    pub fn element(&self, array: Address, index: u64) -> Option<Reference> {
        let (heap, size) = (&self.objects.heap, self.objects.heap.reference_size());
        self.reference(array, heap.array_data.next_multiple_of(size) + size * index)
    }

    /// The indices of the elements that are not null. The caller bounds `length`.
    pub fn occupied(&self, array: Address, length: u64) -> Option<Vec<u64>> {
        let (heap, size) = (&self.objects.heap, self.objects.heap.reference_size());
        let bytes =
            self.memory.bytes(array.wrapping_add(heap.array_data.next_multiple_of(size)), (length * size) as usize)?;
        let mut indices = Vec::new();
        for (word, first) in bytes.as_chunks().0.iter().zip((0..).step_by(8 / size as usize)) {
            if heap.uncoloured(u64::from_le_bytes(*word)) != 0 {
                let elements = word.chunks(size as usize).zip(first..);
                indices
                    .extend(elements.filter(|(bytes, _)| bytes.iter().any(|byte| *byte != 0)).map(|(_, index)| index));
            }
        }
        Some(indices)
    }

    /// `None` if it is empty, or if other text may have taken its place.
    pub fn string(&self, object: Address, field: u64) -> Option<String> {
        let heap = &self.objects.heap;
        let follow =
            |object, field| self.reference(object, field).filter(|to| to.is_sure || !heap.has_stale_references);
        let string = follow(object, field)?.address;
        heap.text(string, follow(string, heap.string_value)?.address, self.memory)
    }
}
