//! Where an object is that ZGC may have moved. It mends a reference only when that is next used or marked, and until
//! then the reference's colour tells that its forwarding table has to be asked (zBarrier.inline.hpp, xBarrier.cpp).

mod barrier;

use super::Encoding;
use crate::core::model::{Address, Memory};
use crate::core::runtime::hotspot::structs::Structs;

const GRANULE_SHIFT: u32 = 21;
const MAX_PROBES: u64 = 4096;
/// The generations lie within so many bytes of the heap's own object.
const HEAP_REACH: u64 = 1 << 20;
const COLOUR_SHIFT: u32 = 12;
const LOW_COLOURS: u64 = 0xf << COLOUR_SHIFT;
const INDEX_SHIFT: u32 = 46;
/// A reference from one old object to another has both.
const REMEMBERED: u64 = 0b11 << 4;

/// Each is the address of an array with a forwarding, or null, for each granule.
#[derive(Clone, Copy)]
enum Tables {
    /// The ZGC of JDK 21 by default. The colour is in an address's high bits, and the heap is mapped for each.
    Single(Address),
    Generational {
        young: Address,
        old: Address,
    },
}

/// The offsets in a `ZForwarding`.
#[derive(Clone, Copy)]
struct Forwarding {
    start: u64,
    alignment_shift: u64,
    length: u64,
    entries: u64,
}

#[derive(Clone, Copy)]
pub struct Zgc {
    /// The address of the mask of the colours that are stale.
    pub bad_mask: Address,
    offset_mask: u64,
    /// The bits of a colour that are stored the other way round.
    inverted: u64,
    tables: Tables,
    forwarding: Forwarding,
}

#[derive(Clone, Copy)]
pub struct Place {
    pub address: Address,
    /// Then another object may take its place at any moment.
    pub is_about_to_move: bool,
}

impl Place {
    fn settled(address: Address) -> Self {
        Self { address, is_about_to_move: false }
    }

    fn with_high_bits(self, bits: u64) -> Self {
        Self { address: bits | self.address, ..self }
    }
}

/// As `ZHash::uint32_to_uint32`, which is Thomas Wang's.
fn hash(key: u32) -> u32 {
    let key = (!key).wrapping_add(key << 15);
    let key = (key ^ key >> 12).wrapping_mul(5);
    let key = (key ^ key >> 4).wrapping_mul(2057);
    key ^ key >> 16
}

/// VMStructs leaves the generations out. Each has its number, two pointers back into the heap's object, and its table.
fn find_generations(heap: Address, table_map: u64, structs: &Structs, memory: &dyn Memory) -> Option<Tables> {
    let inside = |name| Some(heap.wrapping_add(structs.find(name)?));
    let (allocator, page_table) = (inside("ZHeap::_page_allocator")?, inside("ZHeap::_page_table")?);
    let mut by_number = [None; 2];
    for at in (0..HEAP_REACH).step_by(8).map(|offset| heap.wrapping_add(offset)) {
        if memory.word(at, 8)? == allocator && memory.word(at, 16)? == page_table {
            *by_number.get_mut(usize::from(memory.u8(at)?))? = memory.word(at.wrapping_add(24), table_map);
        }
        if let [Some(young), Some(old)] = by_number {
            return Some(Tables::Generational { young, old });
        }
    }
    None
}

impl Zgc {
    pub fn read(encoding: Encoding, structs: &Structs, memory: &dyn Memory) -> Option<Self> {
        let is_generational = matches!(encoding, Encoding::AboveColour | Encoding::AboveColours);
        let inverted = if encoding == Encoding::AboveColours { LOW_COLOURS } else { 0 };
        let prefix = if is_generational { "Z" } else { "X" };
        let find = |name: &str| structs.find(&name.replace('#', prefix));
        let globals = memory.u64(find("#GlobalsForVMStructs::_instance_p")?)?;
        let global = |name: &str| memory.word(globals, find(&format!("#GlobalsForVMStructs::_#{name}"))?);
        let heap = memory.u64(find("Universe::_collectedHeap")?)?.wrapping_add(find("#CollectedHeap::_heap")?);
        let table_map = find("#ForwardingTable::_map")?.wrapping_add(find("#GranuleMapForForwarding::_map")?);
        let tables = if is_generational {
            find_generations(heap, table_map, structs, memory)?
        } else {
            Tables::Single(memory.word(heap.wrapping_add(find("XHeap::_forwarding_table")?), table_map)?)
        };
        let forwarding = Forwarding {
            start: find("#Forwarding::_virtual")?.wrapping_add(find("#VirtualMemory::_start")?),
            alignment_shift: find("#Forwarding::_object_alignment_shift")?,
            length: find("#Forwarding::_entries")?.wrapping_add(find("#AttachedArrayForForwarding::_length")?),
            entries: find("#Forwarding")?.checked_next_multiple_of(8)?,
        };
        let bad_mask = global(if is_generational { "PointerLoadBadMask" } else { "AddressBadMask" })?;
        Some(Self { bad_mask, offset_mask: memory.u64(global("AddressOffsetMask")?)?, inverted, tables, forwarding })
    }

    /// The three colours of the single generation: marked, in either of two ways, and remapped.
    fn high_colours(&self) -> [u64; 3] {
        [0, 1, 2].map(|bit| self.offset_mask.wrapping_add(1) << bit)
    }

    /// The addresses under which one object can be read.
    pub fn aliases(&self, address: Address) -> [Address; 3] {
        match self.tables {
            Tables::Single(_) => self.high_colours().map(|colour| colour | address & self.offset_mask),
            Tables::Generational { .. } => [address; 3],
        }
    }

    fn forwarding(&self, table: Address, offset: u64, memory: &dyn Memory) -> Option<Address> {
        memory.word(table, 8 * (offset >> GRANULE_SHIFT))
    }

    /// An entry is the object's index in its old page in the top 18 bits, its new offset, and a bit that is set.
    fn new_offset(&self, table: Address, offset: u64, memory: &dyn Memory) -> Option<Place> {
        let forwarding = self.forwarding(table, offset, memory)?;
        if forwarding == 0 {
            return Some(Place::settled(offset));
        }
        let field = |field| memory.word(forwarding, field);
        let in_page = offset.checked_sub(field(self.forwarding.start)?)?;
        let index = in_page.checked_shr(field(self.forwarding.alignment_shift)? as u32)?;
        let mask = field(self.forwarding.length)?.checked_sub(1)? & u64::from(u32::MAX);
        for probe in 0..MAX_PROBES {
            let entry =
                field(self.forwarding.entries.wrapping_add(8 * ((u64::from(hash(index as u32)) + probe) & mask)))?;
            if entry & 1 == 0 {
                return Some(Place { address: offset, is_about_to_move: true });
            }
            if entry >> INDEX_SHIFT == index {
                return Some(Place::settled((entry & ((1 << INDEX_SHIFT) - 1)) >> 1));
            }
        }
        None
    }

    /// Where the object is now that `pointer` refers to. `address` is the pointer as the heap's encoding reads it.
    pub fn present_place(&self, pointer: u64, address: Address, memory: &dyn Memory) -> Option<Place> {
        let (bad, offset) = (memory.u64(self.bad_mask)?, address & self.offset_mask);
        if pointer & bad == 0 {
            return Some(Place::settled(address));
        }
        match self.tables {
            Tables::Single(table) => {
                let colours @ [.., remapped] = self.high_colours();
                let good = colours.into_iter().find(|colour| colour & bad == 0)?;
                let place = if pointer & remapped != 0 {
                    Place::settled(offset)
                } else {
                    self.new_offset(table, offset, memory)?
                };
                Some(place.with_high_bits(good))
            }
            Tables::Generational { young, old } => {
                // The place of a colour's bit is a number, whose low bit flips with each young relocation, and whose
                // high bit with each old one.
                let (pointer, bad) = (pointer ^ self.inverted, bad ^ self.inverted);
                let flips = (pointer >> COLOUR_SHIFT).trailing_zeros() ^ (!bad >> COLOUR_SHIFT).trailing_zeros();
                let is_young = match flips {
                    1 => true,
                    2 => false,
                    _ => pointer & REMEMBERED != REMEMBERED && self.forwarding(young, offset, memory)? != 0,
                };
                let table = if is_young { young } else { old };
                Some(self.new_offset(table, offset, memory)?.with_high_bits(address & !self.offset_mask))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::model::{Answers, Base, Operation};
    use crate::core::runtime::hotspot::heap::ask::{HeapAsk, OBJECT};

    #[test]
    fn a_stale_colour_asks_the_table_of_the_generation_that_has_moved_since() {
        const BASE: u64 = 1 << 44;
        let (young, old, page, bad_mask) = (0x1000, 0x2000, 0x3000, 0x4000);
        let forwarding = Forwarding { start: 0, alignment_shift: 8, length: 16, entries: 24 };
        let zgc = Zgc {
            bad_mask,
            offset_mask: BASE - 1,
            inverted: 0,
            tables: Tables::Generational { young, old },
            forwarding,
        };
        // The young generation has moved the fifth word of the second granule. Another object has taken its slot.
        let mut entries = [0; 8];
        entries[hash(5) as usize % 8] = 9 << 46 | 0x70 << 1 | 1;
        entries[(hash(5) as usize + 1) % 8] = 5 << 46 | 0x60_0000 << 1 | 1;
        let mut memory = Answers::default();
        let page_words = [&[2 << 20, 3, 8][..], &entries].concat();
        for (address, words) in [(young, &[0, page][..]), (old, &[0, 0]), (page, &page_words), (bad_mask, &[0xe000])] {
            memory.push(address, &words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>());
        }
        let place = |colour: u64, offset| zgc.present_place(colour, BASE | offset, &memory).map(|at| at.address - BASE);
        let (moved, stayed) = (0x20_0028, 0x20_0030);
        let by_colour = [0x1000, 0x2000, 0x4000, 0x8000, 0x8030].map(|colour| place(colour, moved).unwrap());
        assert_eq!(by_colour, [moved, 0x60_0000, moved, 0x60_0000, moved]);
        assert_eq!(place(0x2000, stayed), Some(stayed));

        // An ask comes to the same places, and copies enough to find them again.
        let colours = [0x1000u64, 0x2000, 0x4000, 0x8000].into_iter().flat_map(|colour| [colour, colour | REMEMBERED]);
        for (colour, offset) in colours.flat_map(|colour| [(colour, moved), (colour, stayed)]) {
            let mut ask = HeapAsk::of(Encoding::AboveColour, Some(zgc));
            ask.copy_colours();
            ask.steps.step(Operation::Set, OBJECT, Base::Zero, 0x5000);
            ask.follow(OBJECT, 0, ask.end);
            ask.copy(OBJECT, 0, 1, ask.end);
            let (mut heap, mut copies) = (memory.clone(), Answers::default());
            heap.push(0x5000, &((BASE | offset) << (colour.ilog2() + 1) | colour).to_le_bytes());
            for object in [moved, stayed, 0x60_0000] {
                heap.push(BASE | object, &[0]);
            }
            ask.finish().run([0; 4], &heap, &mut copies);
            let found = zgc.present_place(colour, BASE | offset, &copies).unwrap().address;
            assert_eq!([Some(found), copies.starts().last()], [place(colour, offset).map(|at| BASE | at); 2]);
        }
    }
}
