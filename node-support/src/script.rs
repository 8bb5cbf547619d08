//! What is kept of a script's source: where its lines and its functions start, and its source map if that is inline.

use std::sync::Mutex;

use stackweave_limits::{Budget, Lease};

use crate::line_starts;
use crate::source_map::inline_map_comment;

/// For the texts of all scripts together.
static TEXTS: Budget = Budget::new(256 << 20);

/// A line and a column, both from 1.
pub type Place = (u32, u32);

pub struct Script {
    pub name: String,
    pub length: u32,
    line_starts: Vec<u32>,
    /// Where it starts in its file, from 0.
    origin: (i32, i32),
    functions: FunctionMarks,
    /// All of its text, while it has a source map that nobody has taken.
    mapped_text: Mutex<Option<(String, Lease)>>,
}

/// The offsets of each `=>`, and of the parameters after each `function`. Strings and comments count too, which does no harm.
pub struct FunctionMarks(Vec<u32>);

impl FunctionMarks {
    pub fn new(text: &[u16]) -> Self {
        const LONGEST_NAME: usize = 256;
        let starts_with = |at: usize, word: &str| text[at..].iter().copied().take(word.len()).eq(word.encode_utf16());
        let mut marks = Vec::new();
        for (at, unit) in text.iter().enumerate() {
            match u8::try_from(*unit) {
                Ok(b'=') if starts_with(at, "=>") => marks.push(at as u32),
                Ok(b'f') if starts_with(at, "function") => {
                    let parameters = text[at..].iter().take(LONGEST_NAME).position(|unit| *unit == u16::from(b'('));
                    marks.extend(parameters.map(|distance| (at + distance) as u32));
                }
                _ => {}
            }
        }
        marks.sort_unstable();
        Self(marks)
    }

    /// The last one before the function whose parameters start at `position`.
    pub fn before(&self, position: u32) -> Option<u32> {
        self.0[..self.0.partition_point(|mark| *mark < position)].last().copied()
    }

    pub fn size(&self) -> usize {
        size_of_val(&*self.0)
    }
}

impl Script {
    pub fn new(name: String, text: &[u16], origin: (i32, i32)) -> Self {
        let room = if inline_map_comment(text) { TEXTS.take(text.len() as u64) } else { None };
        Self {
            name,
            length: text.len() as u32,
            line_starts: line_starts(text),
            origin,
            functions: FunctionMarks::new(text),
            mapped_text: room.map(|room| (String::from_utf16_lossy(text), room)).into(),
        }
    }

    pub fn take_mapped_text(&self) -> Option<String> {
        Some(self.mapped_text.lock().ok()?.take()?.0)
    }

    fn line_index(&self, position: u32) -> usize {
        self.line_starts.partition_point(|start| *start <= position) - 1
    }

    pub fn place(&self, position: u32) -> Place {
        let (index, (first_line, first_column)) = (self.line_index(position), self.origin);
        let column = (position - self.line_starts[index]).saturating_add(1);
        (
            (index as u32 + 1).saturating_add_signed(first_line),
            column.saturating_add_signed(if index == 0 { first_column } else { 0 }),
        )
    }

    /// Whether another function starts earlier on the line of the one at `position`.
    pub fn follows_another(&self, position: u32) -> bool {
        self.functions.before(position).is_some_and(|mark| self.line_index(mark) == self.line_index(position))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_line_s_first_function_follows_no_other() {
        let source = "f(function (a) {}, (b) => 1);\r\ng(c => 2, function* h(d) {})";
        let script = Script::new(String::new(), &Vec::from_iter(source.encode_utf16()), (10, 5));
        let positions = ["(a)", "(b)", "c =>", "(d)"].map(|start| source.find(start).unwrap() as u32);
        assert_eq!(positions.map(|position| script.follows_another(position)), [false, true, false, true]);
        assert_eq!(positions.map(|position| script.place(position)), [(11, 17), (11, 25), (12, 3), (12, 22)]);
    }
}
