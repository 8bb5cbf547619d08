//! What is copied of V8's heap with each sample: for each frame, the start of its function and of that function's
//! `SharedFunctionInfo`, and its script's id. Closures die young and move at each collection, so a later read often comes too late.

use stackweave_node::layout::Layout;

use crate::core::model::{Ask, AskBuilder, Base, Operation, Variable};

/// The fields that are needed lie within so many bytes of either object.
const OBJECT_START: u64 = 64;
/// A pointer to an object has its lowest bit set.
const TAG: u64 = 1;

/// It follows the frame pointers, which all of V8's code keeps, for about 500 frames.
pub fn for_frames(layout: &Layout) -> Ask {
    use Operation::{And, Copy, IfBelow, IfEqual, Load64, Set};
    let [frame, length, word, last, last_script, object, scratch] = [0, 1, 2, 3, 4, 5, 6].map(Variable);
    let (mut ask, untagged) = (AskBuilder::default(), |field: u64| field.wrapping_sub(TAG));
    let [caller, end] = [(); 2].map(|()| ask.label());
    ask.step(Set, frame, Base::FramePointer, 0);
    ask.step(Set, length, Base::Zero, OBJECT_START);
    ask.step(Set, word, Base::Zero, 8);
    ask.step(Set, last, Base::Zero, 0);
    ask.step(Set, last_script, Base::Zero, 0);

    let next_frame = ask.label_here();
    ask.step(Load64 { otherwise: end }, object, frame, layout.frame_function as u64);
    ask.step(IfEqual { then: caller }, object, last, 0);
    ask.step(Set, last, object, 0);
    ask.step(Set, scratch, object, 0);
    ask.step(And, scratch, Base::Zero, TAG);
    ask.step(IfEqual { then: caller }, scratch, Base::Zero, 0);
    ask.step(Copy { otherwise: caller }, length, object, untagged(0));
    ask.step(Load64 { otherwise: caller }, object, object, untagged(layout.shared));
    ask.step(Copy { otherwise: caller }, length, object, untagged(0));
    ask.step(Load64 { otherwise: caller }, object, object, untagged(layout.script));
    ask.step(IfEqual { then: caller }, object, last_script, 0);
    ask.step(Set, last_script, object, 0);
    ask.step(Copy { otherwise: caller }, word, object, untagged(layout.script_id()));

    ask.place(caller);
    ask.step(Set, scratch, frame, 0);
    ask.step(Load64 { otherwise: end }, frame, frame, 0);
    ask.step(IfBelow { then: next_frame }, scratch, frame, 0);
    ask.place(end);
    ask.finish()
}
