//! JavaScript functions as frames.

use stackweave_node::Function;
use stackweave_node::names::{self, Name};

use crate::core::model::{Frame, Kind, Tier};

pub fn frame(function: &Function, tier: Tier) -> Frame {
    Frame { tier, file: function.file.clone(), line: function.line, ..Frame::new(function.label(), Kind::JavaScript) }
}

/// `original` gives the function as its source map has it.
pub fn from_perf_map(name: &str, original: impl FnOnce(&Function) -> Option<Function>) -> Option<Frame> {
    Some(match names::parse(name)? {
        Name::Function(function, tier) => {
            let tier = match tier {
                stackweave_node::Tier::Interpreted => Tier::Interpreted,
                stackweave_node::Tier::Baseline => Tier::Baseline,
                stackweave_node::Tier::Optimised => Tier::Optimised,
            };
            frame(original(&function).as_ref().unwrap_or(&function), tier)
        }
        Name::Builtin(name) => Frame::new(name, Kind::Native),
        Name::Other(name) => Frame::new(name, Kind::Jit),
    })
}
