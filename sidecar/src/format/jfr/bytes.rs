//! The numbers and strings of a file of any size, through a small buffer.

use std::io::{self, Read, Seek, SeekFrom};

use super::string_tag;
use crate::core::runtime::spelling::java_text;

const BUFFER: usize = 256 << 10;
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

    /// LEB128, but that a ninth byte has eight bits.
    #[inline]
    pub fn varint(&mut self) -> Option<u64> {
        let (bytes, mut value) = (self.peek(LONGEST_VARINT), 0);
        for index in 0..LONGEST_VARINT {
            let byte = *bytes.get(index)?;
            if byte < 0x80 || index == LONGEST_VARINT - 1 {
                self.at += index + 1;
                return Some(value | u64::from(byte) << (7 * index));
            }
            value |= u64::from(byte & 0x7f) << (7 * index);
        }
        None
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
