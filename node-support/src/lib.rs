//! All that is particular to V8 and Node: launch flags, frame names, frames read from memory, and source maps.

pub mod code;
mod code_layout;
pub mod frames;
mod heap;
pub mod launch;
pub mod layout;
mod maglev;
pub mod names;
mod positions;
mod safepoints;
mod script;
pub mod source_map;

pub use heap::Read;

/// A JavaScript function, by where its parameter list starts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Function {
    /// Empty if it is anonymous.
    pub name: String,
    /// Empty for code with no file.
    pub file: String,
    /// From 1.
    pub line: u32,
    /// From 1, in UTF-16 units.
    pub column: u32,
}

impl Function {
    /// As the folded format spells it.
    pub fn label(&self) -> String {
        let name = if self.name.is_empty() { "<anonymous>" } else { &self.name };
        let file =
            if self.file.is_empty() { "<eval>" } else { self.file.strip_prefix("file://").unwrap_or(&self.file) };
        format!("{name} {file}:{}", self.line)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    Interpreted,
    Baseline,
    Optimised,
}

/// The offsets at which lines start, with JavaScript's line breaks.
fn line_starts(text: &[u16]) -> Vec<u32> {
    let breaks = |(at, unit): &(usize, &u16)| match **unit {
        0x0a | 0x2028 | 0x2029 => true,
        0x0d => text.get(at + 1) != Some(&0x0a),
        _ => false,
    };
    [0].into_iter().chain(text.iter().enumerate().filter(breaks).map(|(at, _)| at as u32 + 1)).collect()
}
