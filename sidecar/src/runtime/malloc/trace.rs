//! Shows a sampled call as the function that was called, in the place of the hook's own frames.

use std::ops::Range;

use stackweave_wire::malloc::Function;

use crate::core::model::{Address, Frame, Kind, Preferences, RawFrame, Reach, Trace, TraceReport, TracedFrame, Walker};
use crate::core::symbol::{demangle, without_parameters};

pub struct HookedCall {
    pub function: &'static Function,
    pub hook_code: Range<Address>,
}

impl Trace for HookedCall {
    fn size(&self) -> usize {
        size_of::<Self>()
    }

    fn unwind(&self, walker: &mut dyn Walker, _: Preferences, frames: &mut Vec<RawFrame>) -> TraceReport {
        walker.walk(Reach::Whole, frames);
        // The hooks on the dynamic linker can lie anywhere in the stack.
        frames.retain(|frame| !matches!(frame, RawFrame::Code(address) if self.hook_code.contains(&address.inside())));
        let name = demangle(&self.function.symbol.to_string_lossy());
        let name = without_parameters(&name).trim_end_matches("64");
        TraceReport { leaf: Some(Frame::new(name, Kind::Native)), ..TraceReport::default() }
    }

    fn name(&self, _: TracedFrame, _: Preferences) -> Option<Frame> {
        None
    }
}
