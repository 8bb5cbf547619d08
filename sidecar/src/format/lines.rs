//! The lines of a text, whatever ends them, and a count of those that could not be read.

use std::io::BufRead;

use anyhow::Result;

use crate::core::advice::{Advice, refuse};

pub const MAX_LINE: usize = 16 << 20;
const MAX_COMPLAINTS: u64 = 5;

pub struct Lines<'a> {
    name: &'a str,
    pub number: u64,
    pub blank: u64,
    pub skipped: u64,
    pub warnings: Vec<Advice>,
}

impl<'a> Lines<'a> {
    pub fn new(name: &'a str) -> Self {
        Self { name, number: 0, blank: 0, skipped: 0, warnings: Vec::new() }
    }

    /// Passes each line on without what trails it. Blank ones are passed too.
    pub fn each(
        &mut self,
        mut text: impl BufRead,
        mut visit: impl FnMut(&[u8], &mut Self) -> Result<()>,
    ) -> Result<()> {
        let (mut held, mut after_return) = (Vec::new(), false);
        loop {
            let (bytes, mut start) = (text.fill_buf()?, 0);
            // The end of the text ends a line too.
            let ends =
                memchr::memchr2_iter(b'\n', b'\r', bytes).chain((bytes.is_empty() && !held.is_empty()).then_some(0));
            for end in ends {
                let is_second_half = after_return && end == start && held.is_empty() && bytes.get(end) == Some(&b'\n');
                after_return = bytes.get(end) == Some(&b'\r');
                if !held.is_empty() {
                    held.extend(&bytes[start..end]);
                }
                if !is_second_half {
                    self.number += 1;
                    let line = if held.is_empty() { &bytes[start..end] } else { &held };
                    self.blank += u64::from(line.trim_ascii().is_empty());
                    // Files that were put together may have a byte order mark on any line.
                    visit(line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii_end(), self)?;
                }
                held.clear();
                start = end + 1;
            }
            let length = bytes.len();
            held.extend(bytes.get(start..).unwrap_or_default());
            if held.len() > MAX_LINE {
                let (number, limit) = (self.number + 1, MAX_LINE >> 20);
                refuse!(
                    "line {number} is longer than {limit} MB",
                    "check that this is a profile, with one stack on a line"
                );
            }
            if length == 0 {
                break;
            }
            text.consume(length);
        }
        if self.skipped > MAX_COMPLAINTS {
            self.warnings.push(Advice::fact(format!("{}: {} lines in all were skipped", self.name, self.skipped)));
        }
        Ok(())
    }

    pub fn skip(&mut self, line: &[u8], expected: &str) {
        self.skipped += 1;
        if self.skipped <= MAX_COMPLAINTS {
            let start = String::from_utf8_lossy(&line[..line.len().min(240)]);
            let cause =
                format!("{}: line {} was skipped, as it is not {expected}: {start:.60}", self.name, self.number);
            self.warnings.push(Advice::fact(cause));
        }
    }

    pub fn check_depth(&self, depth: usize) -> Result<()> {
        if depth > super::MAX_DEPTH {
            let (number, limit) = (self.number, super::MAX_DEPTH);
            refuse!("line {number}: a stack has more than {limit} frames", "cut the stacks shorter");
        }
        Ok(())
    }
}
