//! Follows references within an ask, so that what they lead to can be copied with a sample.

use super::Encoding;
use super::objects::Objects;
use super::zgc::Zgc;
use crate::core::model::Operation::{Add, Copy, IfEqual, Load32, Load64, Set, ShiftLeft};
use crate::core::model::{Ask, AskBuilder, Base, Variable};

/// Where a reference has led.
pub const OBJECT: Variable = Variable(0);
/// Following a reference overwrites these two.
pub const LENGTH: Variable = Variable(1);
pub const SCRATCH: Variable = Variable(2);
/// It leaves these alone.
pub const KEPT: [Variable; 3] = [Variable(3), Variable(4), Variable(5)];
/// Which call of ZGC's barrier is under way.
const CALL: Variable = Variable(6);
pub(super) const FOR_BARRIER: [Variable; 4] = [Variable(7), Variable(8), Variable(9), Variable(10)];

pub struct HeapAsk {
    pub steps: AskBuilder,
    /// The label of its end.
    pub end: usize,
    encoding: Encoding,
    zgc: Option<Zgc>,
    /// The label of ZGC's barrier, which is too long to repeat, and of where each call of it goes on.
    barrier: usize,
    returns: Vec<usize>,
}

impl HeapAsk {
    pub fn new(objects: &Objects) -> Self {
        Self::of(objects.heap.encoding, objects.zgc())
    }

    pub(super) fn of(encoding: Encoding, zgc: Option<Zgc>) -> Self {
        let mut steps = AskBuilder::default();
        let (end, barrier) = (steps.label(), steps.label());
        Self { steps, end, encoding, zgc, barrier, returns: Vec::new() }
    }

    /// Replaces a pointer in full width with its object's address.
    fn resolve(&mut self, if_null: usize) {
        if self.zgc.is_some() {
            self.steps.step(Set, CALL, Base::Zero, self.returns.len() as u64);
            self.steps.jump(self.barrier);
            self.returns.push(self.steps.label_here());
        }
        self.steps.step(IfEqual { then: if_null }, OBJECT, Base::Zero, 0);
    }

    /// Sets `OBJECT` by a reference in the heap.
    pub fn follow(&mut self, object: Variable, field: u64, otherwise: usize) {
        let Encoding::Compressed { base, shift } = self.encoding else {
            return self.follow_wide(object, field, otherwise);
        };
        self.steps.step(Load32 { otherwise }, OBJECT, object, field);
        self.steps.step(IfEqual { then: otherwise }, OBJECT, Base::Zero, 0);
        self.steps.step(ShiftLeft, OBJECT, Base::Zero, shift.into());
        self.steps.step(Add, OBJECT, Base::Zero, base);
    }

    fn follow_wide(&mut self, object: Variable, field: u64, otherwise: usize) {
        self.steps.step(Load64 { otherwise }, OBJECT, object, field);
        self.resolve(otherwise);
    }

    /// The same by a handle, which is a field of one of the VM's own objects.
    pub fn follow_handle(&mut self, owner: Variable, field: u64, otherwise: usize) {
        self.steps.step(Load64 { otherwise }, OBJECT, owner, field);
        self.follow_wide(OBJECT, 0, otherwise);
    }

    pub fn copy(&mut self, base: impl Into<Base>, offset: u64, length: u64, otherwise: usize) {
        self.steps.step(Set, LENGTH, Base::Zero, length);
        self.steps.step(Copy { otherwise }, LENGTH, base, offset);
    }

    /// Copies what is needed to judge any reference.
    pub fn copy_colours(&mut self) {
        if let Some(zgc) = self.zgc {
            self.copy(Base::Zero, zgc.bad_mask, 8, self.end);
        }
    }

    /// Whether following a reference copies the way that it has taken, without which it cannot be read.
    pub fn has_barrier(&self) -> bool {
        self.zgc.is_some()
    }

    pub fn finish(mut self) -> Ask {
        if let Some(zgc) = self.zgc {
            self.steps.jump(self.end);
            self.steps.place(self.barrier);
            zgc.write_barrier(&mut self);
            for (call, label) in self.returns.iter().enumerate() {
                self.steps.step(IfEqual { then: *label }, CALL, Base::Zero, call as u64);
            }
        }
        self.steps.place(self.end);
        self.steps.finish()
    }
}
