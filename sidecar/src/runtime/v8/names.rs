//! JavaScript functions as frames.

use stackweave_node::Function;
use stackweave_node::names::{self, Name};

use crate::core::model::{Frame, Kind, Tier};

pub fn frame(function: &Function, tier: Tier) -> Frame {
    Frame { tier, file: function.file.clone(), line: function.line, ..Frame::new(function.label(), Kind::JavaScript) }
}

/// A name that is no longer than this may be a minifier's, which gives it to many functions.
const LONGEST_MINIFIED: usize = 2;

/// For a function that follows another on its line: with its column, unless its name sets it apart.
pub fn set_apart(function: Function) -> Function {
    if function.name.chars().count() > LONGEST_MINIFIED {
        return function;
    }
    let name = if function.name.is_empty() { "<anonymous>" } else { &function.name };
    Function { name: format!("{name}@{}", function.column), ..function }
}

pub fn tier(written: stackweave_node::Tier) -> Tier {
    match written {
        stackweave_node::Tier::Interpreted => Tier::Interpreted,
        stackweave_node::Tier::Baseline => Tier::Baseline,
        stackweave_node::Tier::Optimised => Tier::Optimised,
    }
}

/// `original` gives the function as its source map has it.
pub fn from_perf_map(name: &str, original: impl FnOnce(&Function) -> Option<Function>) -> Option<Frame> {
    Some(match names::parse(name)? {
        Name::Function(function, written) => frame(original(&function).as_ref().unwrap_or(&function), tier(written)),
        Name::Builtin(name) => Frame::new(name, Kind::Native),
        Name::Other(name) => Frame::new(name, Kind::Jit),
    })
}
