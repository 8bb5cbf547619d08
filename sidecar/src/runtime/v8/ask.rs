//! What is copied of V8's heap with each sample: for each frame, the start of its function and of that function's
//! `SharedFunctionInfo`. Closures die young and move at each collection, so a later read often comes too late.

use stackweave_node::layout::Layout;

use crate::core::model::{Ask, AskStep, Base, Operation, Variable};

/// The fields that are needed lie within so many bytes of either object.
const OBJECT_START: i64 = 64;
/// A pointer to an object has its lowest bit set.
const TAG: i64 = 1;

/// It follows the frame pointers, which all of V8's code keeps, for about 150 frames.
pub fn for_frames(layout: &Layout) -> Ask {
    use Operation::{And, Copy, IfBelow, IfEqual, Load64, Set};
    const FRAME: usize = 3;
    const CALLER: usize = 12;
    const END: usize = 15;
    let [frame, length, last, object, scratch] = [0, 1, 2, 3, 4].map(Variable);
    Ask(vec![
        AskStep::new(Set, frame, Base::FramePointer, 0),
        AskStep::new(Set, length, Base::Zero, OBJECT_START),
        AskStep::new(Set, last, Base::Zero, 0),
        // FRAME
        AskStep::new(Load64 { otherwise: END }, object, frame, layout.frame_function),
        AskStep::new(IfEqual { then: CALLER }, object, last, 0),
        AskStep::new(Set, last, object, 0),
        AskStep::new(Set, scratch, object, 0),
        AskStep::new(And, scratch, Base::Zero, TAG),
        AskStep::new(IfEqual { then: CALLER }, scratch, Base::Zero, 0),
        AskStep::new(Copy { otherwise: CALLER }, length, object, -TAG),
        AskStep::new(Load64 { otherwise: CALLER }, object, object, layout.shared as i64 - TAG),
        AskStep::new(Copy { otherwise: CALLER }, length, object, -TAG),
        // CALLER
        AskStep::new(Set, scratch, frame, 0),
        AskStep::new(Load64 { otherwise: END }, frame, frame, 0),
        AskStep::new(IfBelow { then: FRAME }, scratch, frame, 0),
    ])
}
