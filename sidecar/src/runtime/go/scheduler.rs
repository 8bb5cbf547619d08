//! A thread of Go's has two stacks: that of the goroutine which it runs, and its own, on which the scheduler, the
//! collector, the vDSO and all C code run. The way from one to the other is in the heap (runtime/runtime2.go), and changes
//! with each switch, so it is copied with the sample.
//!
//! ```text
//! thread-local -> g -> m -> g0    the thread's own stack, and where Go has left it
//!                       `-> curg  the goroutine's
//! ```

use std::ops::Range;

use super::assembly::{Offsets, Slot};
use super::table::Table;
use crate::core::model::Operation::{Add, Copy, IfBelow, IfEqual, Load64, Set, Subtract};
use crate::core::model::{Address, Answers, Arch, Ask, AskBuilder, Base, Memory, Variable};

/// The fields of a `g`, which the compiler, the linker and cgo all know by number.
const STACK_LOW: u64 = 0;
const STACK_HIGH: u64 = 8;
const THREAD: u64 = 48;
const SAVED_SP: u64 = 56;
const SAVED_PC: u64 = 64;
/// Of an `m`.
const OWN_STACK: u64 = 0;

/// Exact capture itself takes a little more than this of a stack in the heap.
const CAPTURED_ANYWAY: u64 = 60 << 10;
const MAX_THREAD_STACK: u64 = 8 << 20;
const MAX_OWN_STACK_COPY: u64 = 64 << 10;
/// A function that calls the vDSO has a smaller frame.
const VDSO_FRAME: u64 = 128;

pub struct Scheduler {
    pub offsets: Offsets,
    is_in_register: bool,
    /// A copy here starts the answers.
    mark: Address,
}

/// A stack, and where it was left. The two are stale while it is in use.
#[derive(Clone)]
pub struct Parked {
    pub address: Address,
    pub stack: Range<Address>,
    pub sp: Address,
    pub pc: Address,
    pub link: Option<Address>,
}

/// A thread's two `g` in the instant of a sample.
#[derive(Default)]
pub struct Stacks {
    pub own: Option<Parked>,
    pub goroutine: Option<Parked>,
}

impl Parked {
    fn read(address: Address, offsets: &Offsets, answers: &Answers) -> Option<Self> {
        let field = |field| answers.word(address, field);
        Some(Self {
            address,
            stack: field(STACK_LOW)?..field(STACK_HIGH)?,
            sp: field(SAVED_SP)?,
            pc: field(SAVED_PC)?,
            link: offsets.link.and_then(field),
        })
    }
}

impl Scheduler {
    pub fn read(table: &Table, bias: u64) -> Option<Self> {
        Some(Self {
            offsets: Offsets::read(table, bias)?,
            is_in_register: table.arch == Arch::Aarch64,
            mark: table.places.module.wrapping_add(bias),
        })
    }

    /// One under which the ask finds a `g` of the first thread's.
    pub fn first_thread_pointer(&self, memory: &dyn Memory) -> Option<Address> {
        // In a library the runtime starts on a thread of its own.
        let Some(Slot::At(offset)) = self.offsets.slot else { return None };
        Some(memory.word(self.offsets.first_stack?, THREAD)?.wrapping_add(OWN_STACK).wrapping_sub(offset))
    }

    /// Copies both `g`, and what the sample's own copy lacks of their stacks.
    pub fn ask(&self) -> Ask {
        let [thread, own, goroutine, start, end_of_copy, scratch] = [0, 1, 2, 3, 4, 5].map(Variable);
        let mut ask = AskBuilder::default();
        let [end, off_goroutine, copy] = [(); 3].map(|()| ask.label());
        let otherwise = end;
        self.ask_for_thread(&mut ask, [thread, own, scratch], end);
        ask.step(Load64 { otherwise }, goroutine, thread, self.offsets.goroutine);
        ask.step(Set, scratch, Base::Zero, 8);
        ask.step(Copy { otherwise }, scratch, Base::Zero, self.mark);
        ask.step(Set, scratch, Base::Zero, self.offsets.link.unwrap_or(SAVED_PC) + 8);
        ask.step(Copy { otherwise }, scratch, own, 0);
        ask.step(IfEqual { then: end }, goroutine, Base::Zero, 0);
        ask.step(Copy { otherwise }, scratch, goroutine, 0);
        ask.step(Load64 { otherwise }, scratch, goroutine, STACK_LOW);
        ask.step(Load64 { otherwise }, end_of_copy, goroutine, STACK_HIGH);
        ask.step(Set, start, Base::StackPointer, 0);
        ask.step(IfBelow { then: off_goroutine }, start, scratch, 0);
        ask.step(IfBelow { then: off_goroutine }, end_of_copy, start, 0);

        self.ask_for_own_stack(&mut ask, own, [start, thread, scratch]);
        ask.step(Set, start, Base::StackPointer, CAPTURED_ANYWAY);
        ask.jump(copy);

        ask.place(off_goroutine);
        let parked = ask.label();
        ask.step(Load64 { otherwise }, start, thread, self.offsets.vdso_sp);
        ask.step(IfBelow { then: parked }, start, scratch, 0);
        ask.step(IfBelow { then: parked }, end_of_copy, start, 0);
        ask.step(Subtract, start, Base::Zero, VDSO_FRAME);
        ask.jump(copy);
        ask.place(parked);
        ask.step(Load64 { otherwise }, start, goroutine, SAVED_SP);
        ask.step(IfBelow { then: end }, start, scratch, 0);

        ask.place(copy);
        ask.step(IfBelow { then: end }, end_of_copy, start, 1);
        ask.step(Subtract, end_of_copy, start, 0);
        ask.step(Copy { otherwise }, end_of_copy, start, 0);
        ask.place(end);
        ask.finish()
    }

    /// Finds the `m` and its `g0`. C code may have anything in the register, so the two must lead to each other.
    fn ask_for_thread(&self, ask: &mut AskBuilder, [thread, own, scratch]: [Variable; 3], end: usize) {
        let [in_slot, found] = [(); 2].map(|()| ask.label());
        if self.is_in_register {
            ask.step(Load64 { otherwise: in_slot }, thread, Base::Task, THREAD);
            ask.step(Load64 { otherwise: in_slot }, own, thread, OWN_STACK);
            ask.step(Load64 { otherwise: in_slot }, scratch, own, THREAD);
            ask.step(IfEqual { then: found }, scratch, thread, 0);
        }
        ask.place(in_slot);
        let otherwise = end;
        match self.offsets.slot {
            Some(Slot::At(offset)) => ask.step(Set, scratch, Base::Zero, offset),
            Some(Slot::ToldAt(address)) => ask.step(Load64 { otherwise }, scratch, Base::Zero, address),
            None => ask.jump(end),
        }
        ask.step(Add, scratch, Base::ThreadPointer, 0);
        ask.step(Load64 { otherwise }, scratch, scratch, 0);
        ask.step(IfEqual { then: end }, scratch, Base::Zero, 0);
        ask.step(Load64 { otherwise }, thread, scratch, THREAD);
        ask.step(Load64 { otherwise }, own, thread, OWN_STACK);
        ask.place(found);
    }

    /// It has more than a few words only if C code has called back into Go. One that the C library has made ends at
    /// the thread pointer, which on x86-64 points to itself.
    fn ask_for_own_stack(&self, ask: &mut AskBuilder, own: Variable, [start, length, scratch]: [Variable; 3]) {
        let [done, by_bounds, bounded, copy] = [(); 4].map(|()| ask.label());
        ask.step(Load64 { otherwise: done }, start, own, SAVED_SP);
        if self.is_in_register {
            ask.step(Set, length, Base::ThreadPointer, 0);
        } else {
            ask.step(Load64 { otherwise: by_bounds }, length, Base::ThreadPointer, 0);
        }
        ask.step(Set, scratch, length, 0);
        ask.step(Subtract, length, start, 0);
        ask.step(Subtract, scratch, Base::ThreadPointer, 0);
        let is_descriptor = ask.label();
        ask.step(IfEqual { then: is_descriptor }, scratch, Base::Zero, 0);
        ask.jump(by_bounds);
        ask.place(is_descriptor);
        ask.step(IfBelow { then: bounded }, length, Base::Zero, MAX_THREAD_STACK);
        ask.place(by_bounds);
        ask.step(Load64 { otherwise: done }, length, own, STACK_HIGH);
        ask.step(Subtract, length, start, 0);
        ask.place(bounded);
        ask.step(IfBelow { then: copy }, length, Base::Zero, MAX_OWN_STACK_COPY);
        ask.step(Set, length, Base::Zero, MAX_OWN_STACK_COPY);
        ask.place(copy);
        ask.step(Copy { otherwise: done }, length, start, 0);
        ask.place(done);
    }

    pub fn stacks(&self, answers: &Answers) -> Stacks {
        let Some(mut starts) = answers.starts_after(self.mark) else { return Stacks::default() };
        let (own, goroutine) = (starts.next(), starts.next());
        let thread_of = |g: Option<Address>| answers.word(g?, THREAD);
        let goroutine = goroutine.filter(|_| thread_of(goroutine) == thread_of(own));
        let [own, goroutine] = [own, goroutine].map(|g| Parked::read(g?, &self.offsets, answers));
        Stacks { own, goroutine }
    }
}
