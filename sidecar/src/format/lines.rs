//! The lines of a text, whatever ends them, and a count of those that could not be read.

use std::io::BufRead;

use anyhow::Result;

use crate::core::advice::{Advice, refuse};

pub const MAX_LINE: usize = 16 << 20;
const MAX_COMPLAINTS: u64 = 5;
const MAX_PREAMBLE: u64 = 2;

pub struct Lines<'a> {
    name: &'a str,
    pub number: u64,
    blank: u64,
    skipped: u64,
    bytes: u64,
    skipped_bytes: u64,
    pub warnings: Vec<Advice>,
}

impl<'a> Lines<'a> {
    pub fn new(name: &'a str) -> Self {
        Self { name, number: 0, blank: 0, skipped: 0, bytes: 0, skipped_bytes: 0, warnings: Vec::new() }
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
                    self.bytes += line.len() as u64;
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
        self.skip_earlier(self.number, line, expected);
    }

    pub fn skip_earlier(&mut self, number: u64, line: &[u8], expected: &str) {
        self.skipped += 1;
        self.skipped_bytes += line.len() as u64;
        if self.skipped <= MAX_COMPLAINTS {
            let start = String::from_utf8_lossy(&line[..line.len().min(240)]);
            let cause = format!("{}: line {number} was skipped, as it is not {expected}: {start:.60}", self.name);
            self.warnings.push(Advice::fact(cause));
        }
    }

    /// For lines that were taken for the start of a stack, whose end has not come.
    pub fn skip_unfinished(&mut self, count: u64) {
        if count > 0 && self.skipped < MAX_COMPLAINTS {
            let cause = format!("{}: a stack with no count before line {} was skipped", self.name, self.number + 1);
            self.warnings.push(Advice::fact(cause));
        }
        self.skipped += count;
        self.skipped_bytes += count * self.bytes / self.number.max(1);
    }

    /// A stack's line is longer than one of a log around it, so bytes count too. A few lines are only a preamble.
    pub fn are_mostly_skipped(&self) -> bool {
        let read = self.number.saturating_sub(self.skipped + self.blank);
        self.skipped > read.max(MAX_PREAMBLE) && 2 * self.skipped_bytes > self.bytes || self.skipped > 10 * read + 10
    }

    pub fn check_depth(&self, depth: usize) -> Result<()> {
        if depth > super::MAX_DEPTH {
            let (number, limit) = (self.number, super::MAX_DEPTH);
            refuse!("line {number}: a stack has more than {limit} frames", "cut the stacks shorter");
        }
        Ok(())
    }
}
