//! What is copied of the heap with each sample of a carrier: its virtual thread, that thread's name, its continuation,
//! and its chunks. The sample of any other thread ends after a few loads.

use super::layout::VirtualLayout;
use crate::core::model::Operation::{
    Add, And, Copy, IfBelow, IfEqual, Load32, Load64, Set, ShiftLeft, ShiftRight, Subtract,
};
use crate::core::model::{Answers, Ask, AskBuilder, Base, Task, Variable};
use crate::core::runtime::hotspot::heap::{Age, Encoding, View};
use crate::core::runtime::hotspot::x86_64::SAVED_BELOW_SP;

const THREAD: Variable = Variable(0);
const CONTINUATION: Variable = Variable(1);
const OBJECT: Variable = Variable(2);
const SLOT: Variable = Variable(3);
const LENGTH: Variable = Variable(4);
const SCRATCH: Variable = Variable(5);
const NAME_LENGTH_MASK: u64 = 0xff;

struct Builder {
    ask: AskBuilder,
    encoding: Encoding,
}

impl Builder {
    /// Replaces a pointer in full width with its address.
    fn uncolour(&mut self, pointer: Variable, if_null: usize) {
        if self.encoding == Encoding::AboveColour {
            self.ask.step(ShiftRight, pointer, Base::Zero, 12);
            let next_bit = self.ask.label_here();
            self.ask.step(IfEqual { then: if_null }, pointer, Base::Zero, 0);
            self.ask.step(Set, SCRATCH, pointer, 0);
            self.ask.step(And, SCRATCH, Base::Zero, 1);
            self.ask.step(ShiftRight, pointer, Base::Zero, 1);
            self.ask.step(IfEqual { then: next_bit }, SCRATCH, Base::Zero, 0);
        }
        self.ask.step(IfEqual { then: if_null }, pointer, Base::Zero, 0);
    }

    fn follow(&mut self, result: Variable, object: Variable, field: u64, otherwise: usize) {
        let Encoding::Compressed { base, shift } = self.encoding else {
            self.ask.step(Load64 { otherwise }, result, object, field);
            return self.uncolour(result, otherwise);
        };
        self.ask.step(Load32 { otherwise }, result, object, field);
        self.ask.step(IfEqual { then: otherwise }, result, Base::Zero, 0);
        self.ask.step(ShiftLeft, result, Base::Zero, shift.into());
        self.ask.step(Add, result, Base::Zero, base);
    }

    /// Sets `OBJECT` by a handle in the `JavaThread`.
    fn follow_handle(&mut self, field: u64, otherwise: usize) {
        self.ask.step(Load64 { otherwise }, OBJECT, THREAD, field);
        self.ask.step(Load64 { otherwise }, OBJECT, OBJECT, 0);
        self.uncolour(OBJECT, otherwise);
    }

    fn copy(&mut self, base: impl Into<Base>, offset: u64, length: u64, otherwise: usize) {
        self.ask.step(Set, LENGTH, Base::Zero, length);
        self.ask.step(Copy { otherwise }, LENGTH, base, offset);
    }

    /// Its first copy is that of the `VirtualThread`.
    fn identity(&mut self, layout: &VirtualLayout) {
        let (heap, end) = (&layout.objects.heap, self.ask.label());
        self.follow_handle(layout.roots.virtual_thread, end);
        self.copy(OBJECT, 0, layout.thread.size, end);
        self.follow(OBJECT, OBJECT, heap.thread_name, end);
        self.copy(OBJECT, 0, layout.string_size, end);
        self.follow(OBJECT, OBJECT, heap.string_value, end);
        self.ask.step(Load32 { otherwise: end }, LENGTH, OBJECT, heap.array_length);
        self.ask.step(And, LENGTH, Base::Zero, NAME_LENGTH_MASK);
        self.ask.step(Add, LENGTH, Base::Zero, heap.array_data);
        self.ask.step(Copy { otherwise: end }, LENGTH, OBJECT, 0);
        self.ask.place(end);
    }

    fn chunks(&mut self, layout: &VirtualLayout, end: usize) {
        let fields = &layout.chunk;
        self.copy(CONTINUATION, 0, layout.continuation.size, end);
        self.ask.step(Set, SLOT, CONTINUATION, layout.continuation.tail);
        let next_chunk = self.ask.label_here();
        self.follow(OBJECT, SLOT, 0, end);
        self.copy(OBJECT, 0, fields.frames, end);
        self.ask.step(Load32 { otherwise: end }, LENGTH, OBJECT, fields.size);
        self.ask.step(Load32 { otherwise: end }, SCRATCH, OBJECT, fields.sp);
        self.ask.step(Set, SLOT, OBJECT, fields.parent);
        self.ask.step(IfEqual { then: next_chunk }, LENGTH, SCRATCH, 0);
        self.ask.step(Subtract, LENGTH, SCRATCH, 0);
        self.ask.step(ShiftLeft, LENGTH, Base::Zero, 3);
        self.ask.step(Add, LENGTH, Base::Zero, SAVED_BELOW_SP);
        self.ask.step(ShiftLeft, SCRATCH, Base::Zero, 3);
        self.ask.step(Add, SCRATCH, OBJECT, fields.frames.wrapping_sub(SAVED_BELOW_SP));
        self.ask.step(Copy { otherwise: end }, LENGTH, SCRATCH, 0);
        self.ask.step(IfEqual { then: next_chunk }, SLOT, SLOT, 0);
    }
}

/// The continuation is taken from the carrier, since JDK 21 makes that the current thread for a while now and then.
pub fn for_carriers(layout: &VirtualLayout) -> Option<Ask> {
    let mut builder = Builder { ask: AskBuilder::default(), encoding: layout.objects.heap.encoding };
    let end = builder.ask.label();
    builder.ask.step(Load32 { otherwise: end }, SCRATCH, Base::Zero, layout.class_state);
    builder.ask.step(And, SCRATCH, Base::Zero, 0xff);
    builder.ask.step(IfBelow { then: end }, SCRATCH, Base::Zero, layout.initialised.into());
    builder.ask.step(Load64 { otherwise: end }, THREAD, Base::ThreadPointer, layout.roots.java_thread?);
    builder.follow_handle(layout.roots.platform_thread, end);
    builder.follow(CONTINUATION, OBJECT, layout.thread.mounted, end);
    builder.identity(layout);
    if let Some(mask) = layout.objects.colour_mask() {
        builder.copy(Base::Zero, mask, 8, end);
    }
    builder.chunks(layout, end);
    builder.ask.place(end);
    Some(builder.ask.finish())
}

/// The virtual thread that a sample's answers tell of.
pub fn task(layout: &VirtualLayout, answers: &Answers) -> Option<Task> {
    let (thread, view) = (answers.first()?, View { objects: &layout.objects, memory: answers, age: Age::Copied });
    if !layout.is_thread(thread, view) {
        return None;
    }
    let aliases = layout.objects.aliases(view.follow(thread, layout.thread.continuation)?);
    let is_carried = aliases.iter().any(|at| view.is_set(*at, layout.continuation.is_mounted) == Some(true));
    if is_carried { layout.task(thread, view) } else { None }
}
