//! The numbers and strings of a file of any size, through a small buffer.

use std::io::{self, Read, Seek, SeekFrom};

use super::string_tag;
use crate::core::runtime::spelling::java_text;

/// Small, since a chunk's checkpoints are found by going backwards.
const BUFFER: usize = 32 << 10;
const LONGEST_VARINT: usize = 9;
/// What is kept of a string.
const MAX_TEXT: u64 = 1 << 14;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Text {
    Null,
    Inline(String),
    /// A key of the pool of strings.
    Constant(u64),
}

#[cold]
fn padded(last: &[u8]) -> [u8; LONGEST_VARINT] {
    std::array::from_fn(|index| last.get(index).copied().unwrap_or(0))
}

/// LEB128, but that a ninth byte has eight bits. Returns the value and its length.
#[inline(always)]
fn varint(bytes: &[u8; LONGEST_VARINT]) -> (u64, usize) {
    let [first @ .., ninth] = *bytes;
    if first[0] < 0x80 {
        return (first[0].into(), 1);
    }
    let word = u64::from_le_bytes(first);
    let ends = !word & 0x8080_8080_8080_8080;
    let sevens = word & (ends ^ ends.wrapping_sub(1)) & 0x7f7f_7f7f_7f7f_7f7f;
    // The gaps close between pairs of bytes, then between pairs of those, and then between the halves.
    let pairs = sevens & 0x007f_007f_007f_007f | (sevens & 0x7f00_7f00_7f00_7f00) >> 1;
    let halves = pairs & 0x0000_3fff_0000_3fff | (pairs & 0x3fff_0000_3fff_0000) >> 2;
    let value = halves & 0x0fff_ffff | (halves & 0x0fff_ffff_0000_0000) >> 4;
    (if ends == 0 { value | u64::from(ninth) << 56 } else { value }, ends.trailing_zeros() as usize / 8 + 1)
}

/// Each read gives `None` past the end, or where the bytes make no sense.
pub struct Bytes<R> {
    source: R,
    buffer: Vec<u8>,
    /// The buffer's place in the file.
    start: u64,
    at: usize,
    pub length: u64,
    /// The first that the source has given.
    pub error: Option<io::Error>,
}

impl<R: Read + Seek> Bytes<R> {
    pub fn new(mut source: R) -> io::Result<Self> {
        let length = source.seek(SeekFrom::End(0))?;
        Ok(Self { source, buffer: Vec::new(), start: 0, at: 0, length, error: None })
    }

    #[inline]
    pub fn position(&self) -> u64 {
        self.start + self.at as u64
    }

    #[inline]
    pub fn seek(&mut self, position: u64) {
        if position.wrapping_sub(self.start) <= self.buffer.len() as u64 {
            self.at = (position - self.start) as usize;
        } else {
            self.buffer.clear();
            self.start = position;
            self.at = 0;
        }
    }

    pub fn skip(&mut self, count: u64) -> Option<()> {
        let end = self.position().checked_add(count).filter(|end| *end <= self.length)?;
        self.seek(end);
        Some(())
    }

    #[cold]
    fn fill(&mut self) {
        self.start = self.position();
        self.at = 0;
        self.buffer.clear();
        let wanted = self.length.saturating_sub(self.start).min(BUFFER as u64);
        let outcome = self.source.seek(SeekFrom::Start(self.start));
        if let Err(error) = outcome.and_then(|_| self.source.by_ref().take(wanted).read_to_end(&mut self.buffer)) {
            self.error.get_or_insert(error);
        }
    }

    /// At least so many bytes, unless the file ends before.
    #[inline]
    pub fn peek(&mut self, count: usize) -> &[u8] {
        if self.buffer.len() - self.at < count && self.start + (self.buffer.len() as u64) < self.length {
            self.fill();
        }
        &self.buffer[self.at..]
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let bytes = *self.peek(N).first_chunk()?;
        self.at += N;
        Some(bytes)
    }

    #[inline]
    pub fn byte(&mut self) -> Option<u8> {
        self.array().map(|[byte]| byte)
    }

    #[inline]
    pub fn varint(&mut self) -> Option<u64> {
        let mut value = [0];
        self.varints(&mut value).map(|()| value[0])
    }

    /// Fills `values`.
    #[inline(always)]
    pub fn varints(&mut self, values: &mut [u64]) -> Option<()> {
        let (bytes, mut at) = (self.peek((LONGEST_VARINT * values.len()).min(BUFFER)), 0);
        for value in values {
            let length;
            (*value, length) = match bytes.get(at..)?.first_chunk() {
                Some(start) => varint(start),
                None => varint(&padded(&bytes[at..])),
            };
            at += length;
        }
        self.at += Some(at).filter(|at| *at <= bytes.len())?;
        Some(())
    }

    fn counted(&mut self, decode: impl FnOnce(&[u8]) -> String) -> Option<String> {
        let length = self.varint()?;
        let kept = length.min(MAX_TEXT) as usize;
        let text = decode(self.peek(kept).get(..kept)?);
        self.skip(length)?;
        Some(text)
    }

    fn utf16(&mut self) -> Option<String> {
        let mut units = Vec::new();
        for index in 0..self.varint()? {
            let unit = self.varint()? as u16;
            units.extend((index < MAX_TEXT).then_some(unit));
        }
        Some(String::from_utf16_lossy(&units))
    }

    pub fn text(&mut self) -> Option<Text> {
        Some(match self.byte()? {
            string_tag::NULL => Text::Null,
            string_tag::EMPTY => Text::Inline(String::new()),
            string_tag::CONSTANT => Text::Constant(self.varint()?),
            string_tag::UTF8 => Text::Inline(self.counted(java_text)?),
            string_tag::UTF16 => Text::Inline(self.utf16()?),
            string_tag::LATIN1 => Text::Inline(self.counted(|bytes| encoding_rs::mem::decode_latin1(bytes).into())?),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::format::jfr::schema::Encoder;

    #[test]
    fn a_number_of_any_width_reads_back() {
        let (values, mut encoder): (Vec<u64>, _) =
            ((0..64).flat_map(|shift| [1 << shift, u64::MAX >> shift]).collect(), Encoder::default());
        encoder.numbers(&values);
        let mut read = vec![0; values.len()];
        Bytes::new(io::Cursor::new(encoder.0)).unwrap().varints(&mut read).unwrap();
        assert_eq!(read, values);
    }

    #[test]
    fn numbers_and_strings_are_read_across_the_buffer_s_edge() {
        let content = [&[0; BUFFER - 4][..], &[0xff; 9], b"\x03\x02\xc3\xa9\x04\x01\xe9\x01\x05\x01\xe9\x80"].concat();
        let mut bytes = Bytes::new(io::Cursor::new(content)).unwrap();
        bytes.byte().and(bytes.skip(BUFFER as u64 - 5)).unwrap();
        assert_eq!(bytes.varint(), Some(u64::MAX));
        assert_eq!([(); 3].map(|()| bytes.text().unwrap()), [(); 3].map(|()| Text::Inline("é".into())));
        assert_eq!(bytes.varint(), None);
    }
}
