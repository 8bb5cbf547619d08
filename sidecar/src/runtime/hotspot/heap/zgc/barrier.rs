//! [`Zgc::present_place`] as steps of an ask. They copy all that they read of the tables, and the sidecar finds the place
//! again from those copies. So where the two disagree, an object is missing, and is not mistaken.

use super::{COLOUR_SHIFT, GRANULE_SHIFT, INDEX_SHIFT, LOW_COLOURS, REMEMBERED, Tables, Zgc};
use crate::core::model::Operation::{
    Add, And, IfEqual, Load32, Load64, Multiply, Set, ShiftLeft, ShiftRight, Subtract, Xor,
};
use crate::core::model::{Address, AskBuilder, Base, Variable};
use crate::core::runtime::hotspot::heap::ask::{FOR_BARRIER, HeapAsk, LENGTH, OBJECT, SCRATCH};

/// What an address has above its offset in the heap.
const HIGH_BITS: Variable = FOR_BARRIER[0];
const FORWARDING: Variable = FOR_BARRIER[1];
const INDEX: Variable = FOR_BARRIER[2];
const HASH: Variable = FOR_BARRIER[3];
/// These three serve until the table is chosen.
const OTHER_COLOURS: Variable = HASH;
const OWN_BAD_COLOUR: Variable = FORWARDING;
const REMEMBERED_BITS: Variable = INDEX;
/// The bad colours besides a pointer's own, if just one generation has moved since it was made.
const IF_ONLY_YOUNG: [u64; 2] = [0b0011 << COLOUR_SHIFT, 0b1100 << COLOUR_SHIFT];
const IF_ONLY_OLD: [u64; 2] = [0b0101 << COLOUR_SHIFT, 0b1010 << COLOUR_SHIFT];

/// Where the steps go on once `OBJECT` is an address, and once it is an offset.
#[derive(Clone, Copy)]
struct Exits {
    with_address: usize,
    with_offset: usize,
}

/// As [`super::hash`].
fn write_hash(steps: &mut AskBuilder) {
    steps.step(Set, HASH, INDEX, 0);
    for (factor, addend, shift) in [(0x7fff, u64::MAX, 12), (5, 0, 4), (2057, 0, 16)] {
        steps.step(Multiply, HASH, Base::Zero, factor);
        if addend != 0 {
            steps.step(Add, HASH, Base::Zero, addend);
        }
        steps.step(And, HASH, Base::Zero, u32::MAX.into());
        steps.step(Set, SCRATCH, HASH, 0);
        steps.step(ShiftRight, SCRATCH, Base::Zero, shift);
        steps.step(Xor, HASH, SCRATCH, 0);
    }
}

/// Sets `FORWARDING` for the offset in `OBJECT`.
fn write_page_lookup(ask: &mut HeapAsk, table: Address) {
    ask.steps.step(Set, SCRATCH, OBJECT, 0);
    ask.steps.step(ShiftRight, SCRATCH, Base::Zero, GRANULE_SHIFT.into());
    ask.steps.step(ShiftLeft, SCRATCH, Base::Zero, 3);
    ask.copy(SCRATCH, table, 8, ask.end);
    ask.steps.step(Load64 { otherwise: ask.end }, FORWARDING, SCRATCH, table);
}

impl Zgc {
    fn write_single(&self, ask: &mut HeapAsk, table: Address, exits: Exits) {
        let colours @ [.., remapped] = self.high_colours();
        let steps = &mut ask.steps;
        steps.step(Load64 { otherwise: ask.end }, HIGH_BITS, Base::Zero, self.bad_mask);
        steps.step(Set, SCRATCH, OBJECT, 0);
        steps.step(And, SCRATCH, HIGH_BITS, 0);
        steps.step(IfEqual { then: exits.with_address }, SCRATCH, Base::Zero, 0);
        steps.step(Xor, HIGH_BITS, Base::Zero, u64::MAX);
        steps.step(And, HIGH_BITS, Base::Zero, colours.into_iter().sum());
        steps.step(And, OBJECT, Base::Zero, self.offset_mask);
        steps.step(IfEqual { then: exits.with_offset }, SCRATCH, Base::Zero, remapped);
        write_page_lookup(ask, table);
    }

    fn write_generational(&self, ask: &mut HeapAsk, young: Address, old: Address, exits: Exits) {
        let steps = &mut ask.steps;
        let (in_old, chosen) = (steps.label(), steps.label());
        steps.step(Load64 { otherwise: ask.end }, OTHER_COLOURS, Base::Zero, self.bad_mask);
        steps.step(Set, REMEMBERED_BITS, OBJECT, 0);
        steps.step(And, REMEMBERED_BITS, Base::Zero, REMEMBERED);
        steps.step(Set, OWN_BAD_COLOUR, OBJECT, 0);
        if self.inverted != 0 {
            steps.step(Xor, OTHER_COLOURS, Base::Zero, self.inverted);
            steps.step(Xor, OWN_BAD_COLOUR, Base::Zero, self.inverted);
        }
        steps.step(And, OWN_BAD_COLOUR, OTHER_COLOURS, 0);
        steps.step(Xor, OTHER_COLOURS, OWN_BAD_COLOUR, 0);
        steps.step(And, OTHER_COLOURS, Base::Zero, LOW_COLOURS);

        if self.inverted != 0 {
            steps.step(ShiftRight, OBJECT, Base::Zero, 16);
            steps.step(IfEqual { then: exits.with_address }, OBJECT, Base::Zero, 0);
        } else {
            steps.step(ShiftRight, OBJECT, Base::Zero, COLOUR_SHIFT.into());
            let next_bit = steps.label_here();
            steps.step(IfEqual { then: exits.with_address }, OBJECT, Base::Zero, 0);
            steps.step(Set, SCRATCH, OBJECT, 0);
            steps.step(And, SCRATCH, Base::Zero, 1);
            steps.step(ShiftRight, OBJECT, Base::Zero, 1);
            steps.step(IfEqual { then: next_bit }, SCRATCH, Base::Zero, 0);
        }
        steps.step(IfEqual { then: exits.with_address }, OWN_BAD_COLOUR, Base::Zero, 0);

        steps.step(Set, HIGH_BITS, OBJECT, 0);
        steps.step(And, OBJECT, Base::Zero, self.offset_mask);
        steps.step(Subtract, HIGH_BITS, OBJECT, 0);
        for colours in IF_ONLY_OLD {
            steps.step(IfEqual { then: in_old }, OTHER_COLOURS, Base::Zero, colours);
        }
        write_page_lookup(ask, young);
        for colours in IF_ONLY_YOUNG {
            ask.steps.step(IfEqual { then: chosen }, OTHER_COLOURS, Base::Zero, colours);
        }
        ask.steps.step(IfEqual { then: in_old }, REMEMBERED_BITS, Base::Zero, REMEMBERED);
        ask.steps.step(IfEqual { then: in_old }, FORWARDING, Base::Zero, 0);
        ask.steps.jump(chosen);
        ask.steps.place(in_old);
        write_page_lookup(ask, old);
        ask.steps.place(chosen);
    }

    /// As [`Self::new_offset`], from its `FORWARDING` on.
    fn write_search(&self, ask: &mut HeapAsk, done: usize) {
        let (fields, otherwise) = (self.forwarding, ask.end);
        ask.steps.step(IfEqual { then: done }, FORWARDING, Base::Zero, 0);
        ask.copy(FORWARDING, 0, fields.entries, otherwise);
        ask.steps.step(Set, INDEX, OBJECT, 0);
        ask.steps.step(Load64 { otherwise }, SCRATCH, FORWARDING, fields.start);
        ask.steps.step(Subtract, INDEX, SCRATCH, 0);
        ask.steps.step(Load32 { otherwise }, SCRATCH, FORWARDING, fields.alignment_shift);
        ask.steps.step(ShiftRight, INDEX, SCRATCH, 0);
        write_hash(&mut ask.steps);

        let (next_probe, found) = (ask.steps.label_here(), ask.steps.label());
        ask.steps.step(Load32 { otherwise }, SCRATCH, FORWARDING, fields.length);
        ask.steps.step(And, HASH, SCRATCH, u64::MAX);
        ask.steps.step(Set, SCRATCH, HASH, 0);
        ask.steps.step(ShiftLeft, SCRATCH, Base::Zero, 3);
        ask.steps.step(Add, SCRATCH, FORWARDING, fields.entries);
        ask.copy(SCRATCH, 0, 8, otherwise);
        let (steps, entry) = (&mut ask.steps, LENGTH);
        steps.step(Load64 { otherwise }, entry, SCRATCH, 0);
        steps.step(IfEqual { then: done }, entry, Base::Zero, 0);
        steps.step(Set, SCRATCH, entry, 0);
        steps.step(ShiftRight, SCRATCH, Base::Zero, INDEX_SHIFT.into());
        steps.step(IfEqual { then: found }, SCRATCH, INDEX, 0);
        steps.step(Add, HASH, Base::Zero, 1);
        steps.jump(next_probe);

        steps.place(found);
        steps.step(Set, OBJECT, entry, 0);
        steps.step(And, OBJECT, Base::Zero, (1 << INDEX_SHIFT) - 1);
        steps.step(ShiftRight, OBJECT, Base::Zero, 1);
    }

    /// Replaces the pointer in `OBJECT` with its object's address, or with 0 for null.
    pub fn write_barrier(&self, ask: &mut HeapAsk) {
        let exits = Exits { with_address: ask.steps.label(), with_offset: ask.steps.label() };
        match self.tables {
            Tables::Single(table) => self.write_single(ask, table, exits),
            Tables::Generational { young, old } => self.write_generational(ask, young, old, exits),
        }
        self.write_search(ask, exits.with_offset);
        ask.steps.place(exits.with_offset);
        ask.steps.step(Add, OBJECT, HIGH_BITS, 0);
        ask.steps.place(exits.with_address);
    }
}
