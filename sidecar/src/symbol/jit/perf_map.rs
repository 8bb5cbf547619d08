//! `START SIZE name` lines, as runtimes and people really leave them.

use std::ops::Range;

use super::{MAX_NAME, Parser, Store, text};

/// No piece of code is larger. A line that says so is broken.
const MAX_SIZE: u64 = 1 << 30;

#[derive(Default)]
pub struct PerfMap {
    /// An unfinished line, cut at the limit.
    held: Vec<u8>,
    skipped: u64,
}

fn hex(line: &[u8]) -> Option<(u64, &[u8])> {
    let line = line.trim_ascii_start();
    let end = line.iter().position(|byte| matches!(byte, b' ' | b'\t'))?;
    let digits = line[..end].strip_prefix(b"0x").or(line[..end].strip_prefix(b"0X")).unwrap_or(&line[..end]);
    let digit = |sum: u64, byte: &u8| sum.checked_mul(16).zip(char::from(*byte).to_digit(16));
    let number = digits.iter().try_fold(0, |sum, byte| digit(sum, byte).map(|(sum, digit)| sum + u64::from(digit)))?;
    (!digits.is_empty()).then(|| (number, &line[end..]))
}

fn entry(line: &[u8]) -> Option<(Range<u64>, &[u8])> {
    let (start, rest) = hex(line)?;
    let (size, name) = hex(rest).filter(|(size, name)| *size <= MAX_SIZE && !name.trim_ascii().is_empty())?;
    Some((start..start.checked_add(size)?, name.trim_ascii()))
}

impl PerfMap {
    fn line(&mut self, line: &[u8], time: u64, store: &mut Store) {
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
        // After a name that is not ASCII, .NET writes garbage and no line break before its next entry.
        let glued = || memchr::memmem::find_iter(line, b"0x").take(8).find_map(|at| entry(&line[at..]));
        match entry(line).or_else(|| glued().filter(|(range, _)| range.start >> 32 != 0)) {
            Some((range, name)) => match std::str::from_utf8(name) {
                Ok(name) if name.len() <= MAX_NAME => store.insert(range, name, time),
                _ => store.insert(range, &text(name), time),
            },
            None => self.skipped += u64::from(!line.trim_ascii().is_empty()),
        }
    }

    fn hold(&mut self, bytes: &[u8]) {
        let room = (MAX_NAME + 64).saturating_sub(self.held.len());
        self.held.extend(&bytes[..bytes.len().min(room)]);
    }
}

impl Parser for PerfMap {
    fn push(&mut self, bytes: &[u8], time: u64, store: &mut Store) {
        let mut start = 0;
        // A file that was truncated under its writer has a hole of NULs.
        for end in memchr::memchr2_iter(b'\n', 0, bytes) {
            if self.held.is_empty() {
                self.line(&bytes[start..end], time, store);
            } else {
                self.hold(&bytes[start..end]);
                self.finish(time, store);
            }
            start = end + 1;
        }
        self.hold(&bytes[start..]);
    }

    fn finish(&mut self, time: u64, store: &mut Store) {
        let line = std::mem::take(&mut self.held);
        self.line(&line, time, store);
    }

    fn skipped(&self) -> u64 {
        self.skipped
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MESSY: &[u8] = b"\xef\xbb\xbf100 10 plain name\r\n\n0x200\t0X1A\tJS:*f a;b.js:1:2\nbroken line\n\0\0\0\
        3AB 5 bad \xff byte  \n400 10\n\x01junk0x7f0000000500 8 glued\n600 ffffffffff huge\n700 10 half writ";

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_messy_map_gives_its_good_entries_however_it_arrives(piece in 1..MESSY.len()) {
            let (mut map, mut store) = (PerfMap::default(), Store::default());
            MESSY.chunks(piece).for_each(|bytes| map.push(bytes, 0, &mut store));
            let names = [0x10f, 0x219, 0x3ab, 0x400, 0x7f00_0000_0500, 0x600, 0x700].map(|at| store.name(at, 0).map(|name| &**name));
            let expected = [Some("plain name"), Some("JS:*f a;b.js:1:2"), Some("bad \u{fffd} byte"), None, Some("glued"), None, None];
            prop_assert_eq!(names, expected);
            prop_assert_eq!(map.skipped(), 3);
        }
    }

    #[test]
    fn an_endless_line_takes_no_memory() {
        let (mut map, mut store) = (PerfMap::default(), Store::default());
        (0..100).for_each(|_| map.push(&[b'x'; 1 << 16], 0, &mut store));
        assert!(map.held.len() < 2 * MAX_NAME);
        map.push(b"\n10 1 next\n", 0, &mut store);
        assert_eq!((store.name(0x10, 0).map(|name| &**name), map.skipped()), (Some("next"), 1));
    }
}
