//! What is copied of the heap with each sample of a carrier: its virtual thread, that thread's name, its continuation,
//! and its chunks. The sample of any other thread ends after a few loads.

use super::layout::VirtualLayout;
use crate::core::model::Operation::{Add, And, Copy, IfBelow, IfEqual, Load32, Load64, Set, ShiftLeft, Subtract};
use crate::core::model::{Answers, Ask, Base, Task, Variable};
use crate::core::runtime::hotspot::frame::SAVED_BELOW_SP;
use crate::core::runtime::hotspot::heap::ask::{HeapAsk, KEPT, LENGTH, OBJECT, SCRATCH};
use crate::core::runtime::hotspot::heap::{Age, View};

const THREAD: Variable = KEPT[0];
const CONTINUATION: Variable = KEPT[1];
const SLOT: Variable = KEPT[2];
const NAME_LENGTH_MASK: u64 = 0xff;

fn copy_identity(ask: &mut HeapAsk, layout: &VirtualLayout) {
    let (heap, end) = (&layout.objects.heap, ask.steps.label());
    ask.follow_handle(THREAD, layout.roots.virtual_thread, end);
    ask.copy(OBJECT, 0, layout.thread.size, end);
    if ask.has_barrier() {
        ask.steps.step(Set, SLOT, OBJECT, 0);
        ask.follow(SLOT, layout.thread.continuation, end);
        ask.steps.step(Set, OBJECT, SLOT, 0);
    }
    ask.follow(OBJECT, heap.thread_name, end);
    ask.copy(OBJECT, 0, layout.string_size, end);
    ask.follow(OBJECT, heap.string_value, end);
    ask.steps.step(Load32 { otherwise: end }, LENGTH, OBJECT, heap.array_length);
    ask.steps.step(And, LENGTH, Base::Zero, NAME_LENGTH_MASK);
    ask.steps.step(Add, LENGTH, Base::Zero, heap.array_data);
    ask.steps.step(Copy { otherwise: end }, LENGTH, OBJECT, 0);
    ask.steps.place(end);
}

fn copy_chunks(ask: &mut HeapAsk, layout: &VirtualLayout) {
    let (fields, end) = (&layout.chunk, ask.end);
    ask.copy(CONTINUATION, 0, layout.continuation.size, end);
    ask.steps.step(Set, SLOT, CONTINUATION, layout.continuation.tail);
    let (next_chunk, copied) = (ask.steps.label_here(), ask.steps.label());
    ask.follow(SLOT, 0, end);
    ask.copy(OBJECT, 0, fields.frames, end);
    let steps = &mut ask.steps;
    steps.step(Load32 { otherwise: end }, LENGTH, OBJECT, fields.size);
    steps.step(Load32 { otherwise: end }, SCRATCH, OBJECT, fields.sp);
    steps.step(Set, SLOT, OBJECT, fields.parent);
    steps.step(IfEqual { then: copied }, LENGTH, SCRATCH, 0);
    steps.step(Subtract, LENGTH, SCRATCH, 0);
    steps.step(ShiftLeft, LENGTH, Base::Zero, 3);
    steps.step(Add, LENGTH, Base::Zero, SAVED_BELOW_SP);
    steps.step(ShiftLeft, SCRATCH, Base::Zero, 3);
    steps.step(Add, SCRATCH, OBJECT, fields.frames.wrapping_sub(SAVED_BELOW_SP));
    steps.step(Copy { otherwise: end }, LENGTH, SCRATCH, 0);
    steps.place(copied);
    if ask.has_barrier() {
        ask.follow(OBJECT, fields.continuation, next_chunk);
    }
    ask.steps.jump(next_chunk);
}

/// The continuation is taken from the carrier, since JDK 21 makes that the current thread for a while now and then.
pub fn for_carriers(layout: &VirtualLayout) -> Option<Ask> {
    let mut ask = HeapAsk::new(&layout.objects);
    let end = ask.end;
    ask.steps.step(Load32 { otherwise: end }, SCRATCH, Base::Zero, layout.class_state);
    ask.steps.step(And, SCRATCH, Base::Zero, 0xff);
    ask.steps.step(IfBelow { then: end }, SCRATCH, Base::Zero, layout.initialised.into());
    ask.steps.step(Load64 { otherwise: end }, THREAD, Base::ThreadPointer, layout.roots.java_thread?);
    ask.follow_handle(THREAD, layout.roots.platform_thread, end);
    ask.follow(OBJECT, layout.thread.mounted, end);
    ask.steps.step(Set, CONTINUATION, OBJECT, 0);
    ask.copy_colours();
    copy_identity(&mut ask, layout);
    copy_chunks(&mut ask, layout);
    Some(ask.finish())
}

/// The virtual thread that a sample's answers tell of.
pub fn task(layout: &VirtualLayout, answers: &Answers) -> Option<Task> {
    let view = View { objects: &layout.objects, memory: answers, age: Age::Copied };
    let thread = answers.starts().find(|start| layout.is_thread(*start, view))?;
    let aliases = layout.objects.aliases(view.follow(thread, layout.thread.continuation)?);
    let is_carried = aliases.iter().any(|at| view.is_set(*at, layout.continuation.is_mounted) == Some(true));
    if is_carried { layout.task(thread, view) } else { None }
}
