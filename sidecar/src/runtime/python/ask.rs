//! What is copied with each sample: the thread's frames, and of each one's code object the fields that lead to its names.

use super::layout::{CODE_FLAGS, Entry, FIRST_NATIVE_OWNER, IS_FUNCTION, Layout, OBJECT_LENGTH};
use super::threads::Lookup;
use crate::core::model::Operation::{Add, And, Copy, IfBelow, IfEqual, Load32, Load64, Set};
use crate::core::model::{Address, Ask, AskBuilder, Base, Variable};

const STATE: Variable = Variable(0);
const FRAME: Variable = Variable(1);
const CODE: Variable = Variable(2);
const LAST_CODE: Variable = Variable(3);
const FRAME_LENGTH: Variable = Variable(4);
const CODE_LENGTH: Variable = Variable(5);
const LENGTH: Variable = Variable(6);
const SCRATCH: Variable = Variable(7);

/// All that is read of a frame, and of a `_PyCFrame`, lies within so many bytes.
const FRAME_START: u64 = 80;
const RECORD: u64 = 24;
/// The steps of an ask are enough for so many, whatever they are.
pub const FEWEST_FRAMES: usize = 300;
const TEXT_LENGTH_MASK: u64 = 0xff;
/// From 3.14 on the low bits of a reference to an object tell who counts it.
pub const ADDRESS_MASK: u64 = !7;

/// The copy that starts the answers.
pub fn mark(runtime: Address, layout: &Layout) -> Address {
    runtime.wrapping_add(layout.thread.interpreters)
}

fn find_state(ask: &mut AskBuilder, runtime: Address, layout: &Layout, lookup: Lookup, end: usize) {
    let (fields, found, otherwise) = (&layout.thread, ask.label(), end);
    match lookup.key {
        Some(key) => ask.step(Load64 { otherwise }, STATE, Base::ThreadPointer, lookup.descriptor.wrapping_add(key)),
        None => {
            ask.step(Load64 { otherwise }, STATE, Base::Zero, mark(runtime, layout));
            ask.step(Load64 { otherwise }, STATE, STATE, fields.first);
        }
    }
    let next_state = ask.label_here();
    ask.step(IfEqual { then: end }, STATE, Base::Zero, 0);
    ask.step(Load64 { otherwise }, SCRATCH, STATE, fields.descriptor);
    ask.step(IfEqual { then: found }, SCRATCH, Base::ThreadPointer, lookup.descriptor);
    ask.step(Load64 { otherwise }, STATE, STATE, fields.next);
    ask.jump(next_state);
    ask.place(found);
}

/// All of a short text in ASCII.
fn copy_text(ask: &mut AskBuilder, layout: &Layout, field: u64, otherwise: usize) {
    ask.step(Load64 { otherwise }, SCRATCH, CODE, field);
    ask.step(Load64 { otherwise }, LENGTH, SCRATCH, OBJECT_LENGTH);
    ask.step(And, LENGTH, Base::Zero, TEXT_LENGTH_MASK);
    ask.step(Add, LENGTH, Base::Zero, layout.ascii_data);
    ask.step(Copy { otherwise }, LENGTH, SCRATCH, 0);
}

/// The body of a module or a class is freed once it has run, so its names are copied too. In 3.11 only a function's name
/// tells it from one that has taken its place.
fn copy_code(ask: &mut AskBuilder, layout: &Layout, done: usize) {
    let otherwise = done;
    ask.step(Load64 { otherwise }, CODE, FRAME, layout.frame.code);
    ask.step(And, CODE, Base::Zero, ADDRESS_MASK);
    ask.step(IfEqual { then: done }, CODE, LAST_CODE, 0);
    ask.step(Set, LAST_CODE, CODE, 0);
    ask.step(Copy { otherwise }, CODE_LENGTH, CODE, CODE_FLAGS);
    if layout.code.version.is_none() {
        copy_text(ask, layout, layout.code.name, done);
    }
    ask.step(Load32 { otherwise }, SCRATCH, CODE, CODE_FLAGS);
    ask.step(And, SCRATCH, Base::Zero, IS_FUNCTION);
    ask.step(IfEqual { then: done }, SCRATCH, Base::Zero, IS_FUNCTION);
    if layout.code.version.is_some() {
        copy_text(ask, layout, layout.code.name, done);
    }
    copy_text(ask, layout, layout.code.file, done);
}

/// It reaches about 500 frames. Its second copy is that of the thread's pointer to its newest.
pub fn for_frames(runtime: Address, layout: &Layout, lookup: Lookup) -> Ask {
    let mut ask = AskBuilder::default();
    let [end, older] = [(); 2].map(|()| ask.label());
    let otherwise = end;
    find_state(&mut ask, runtime, layout, lookup, end);
    ask.step(Set, LENGTH, Base::Zero, 8);
    ask.step(Copy { otherwise }, LENGTH, Base::Zero, mark(runtime, layout));
    ask.step(Copy { otherwise }, LENGTH, STATE, layout.thread.current);
    ask.step(Load64 { otherwise }, FRAME, STATE, layout.thread.current);
    if let Some(record) = layout.thread.record {
        ask.step(Set, LENGTH, Base::Zero, RECORD);
        ask.step(Copy { otherwise }, LENGTH, FRAME, 0);
        ask.step(Load64 { otherwise }, FRAME, FRAME, record.frame);
    }
    ask.step(Set, FRAME_LENGTH, Base::Zero, FRAME_START);
    ask.step(Set, CODE_LENGTH, Base::Zero, (layout.code.lines + 8).saturating_sub(CODE_FLAGS));
    ask.step(Set, LAST_CODE, Base::Zero, 0);

    let next_frame = ask.label_here();
    ask.step(IfEqual { then: end }, FRAME, Base::Zero, 0);
    ask.step(Copy { otherwise }, FRAME_LENGTH, FRAME, 0);
    if let Entry::OnStack { owner } = layout.frame.entry {
        let has_code = ask.label();
        ask.step(Load32 { otherwise }, SCRATCH, FRAME, owner);
        ask.step(And, SCRATCH, Base::Zero, 0xff);
        ask.step(IfBelow { then: has_code }, SCRATCH, Base::Zero, FIRST_NATIVE_OWNER.into());
        ask.jump(older);
        ask.place(has_code);
    }
    copy_code(&mut ask, layout, older);
    ask.place(older);
    ask.step(Load64 { otherwise }, FRAME, FRAME, layout.frame.previous);
    ask.jump(next_frame);
    ask.place(end);
    ask.finish()
}
