//! V8's objects, read from outside. A pointer has its lowest bit set, and a small integer is the upper half of a word.

use crate::layout::{Layout, fixed};

/// Fills a buffer from the target's memory.
pub type Read<'a> = &'a dyn Fn(u64, &mut [u8]) -> Option<()>;

/// A string of more pieces than this is not read.
const MAX_PIECES: usize = 1 << 16;

#[derive(Clone, Copy)]
pub struct Heap<'a> {
    pub read: Read<'a>,
    pub layout: &'a Layout,
}

pub fn is_pointer(word: u64) -> bool {
    word & 7 == 1
}

pub fn integer(word: u64) -> Option<i32> {
    (word as u32 == 0).then_some((word >> 32) as i32)
}

impl Heap<'_> {
    fn bytes<const N: usize>(self, object: u64, offset: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        is_pointer(object).then(|| (self.read)((object - 1).wrapping_add(offset), &mut bytes))?.map(|()| bytes)
    }

    pub fn field(self, object: u64, offset: u64) -> Option<u64> {
        self.bytes(object, offset).map(u64::from_le_bytes)
    }

    pub fn half(self, object: u64, offset: u64) -> Option<u32> {
        self.bytes(object, offset).map(u32::from_le_bytes)
    }

    /// Where an object is now. The collector leaves the new address, untagged, in place of the old copy's map.
    pub fn moved(self, object: u64) -> Option<u64> {
        self.field(object, 0).map(|map| if map & 7 == 0 { map | 1 } else { object })
    }

    pub fn kind(self, object: u64) -> Option<u16> {
        let map = self.field(object, 0)?;
        let map = if map & 7 == 0 { self.field(map | 1, 0)? } else { map };
        self.bytes(map, self.layout.instance_type).map(u16::from_le_bytes)
    }

    pub fn is_string(self, object: u64) -> bool {
        self.kind(object).is_some_and(|kind| kind < self.layout.first_nonstring_type)
    }

    pub fn length(self, string: u64) -> Option<usize> {
        self.half(string, self.layout.string_length).map(|length| length as usize)
    }

    /// At most `limit` units from the start of a string of any representation.
    pub fn string(self, string: u64, limit: usize) -> Option<Vec<u16>> {
        let (layout, mut text) = (self.layout, Vec::new());
        let mut pieces = vec![(string, 0, self.length(string)?.min(limit))];
        for _ in 0..MAX_PIECES {
            let Some((piece, start, end)) = pieces.pop() else { return Some(text) };
            let kind = self.kind(piece).filter(|kind| *kind < layout.first_nonstring_type)?;
            self.length(piece).filter(|length| end <= *length)?;
            let (first, second) = (self.field(piece, layout.first_part), self.field(piece, layout.second_part));
            let data = match kind & fixed::REPRESENTATION {
                _ if start >= end => continue,
                0 => (piece - 1).wrapping_add(layout.string_data),
                fixed::EXTERNAL if kind & fixed::UNCACHED_EXTERNAL == 0 => self.field(piece, fixed::EXTERNAL_DATA)?,
                fixed::CONS => {
                    let split = self.length(first?)?;
                    pieces.push((second?, start.saturating_sub(split), end.saturating_sub(split)));
                    pieces.push((first?, start.min(split), end.min(split)));
                    continue;
                }
                representation @ (fixed::SLICED | fixed::THIN) => {
                    let skip =
                        if representation == fixed::THIN { 0 } else { usize::try_from(integer(second?)?).ok()? };
                    pieces.push((first?, start + skip, end + skip));
                    continue;
                }
                _ => return None,
            };
            let width = if kind & fixed::ONE_BYTE != 0 { 1 } else { 2 };
            let mut bytes = vec![0; (end - start) * width];
            (self.read)(data.wrapping_add((start * width) as u64), &mut bytes)?;
            text.extend(
                bytes
                    .chunks_exact(width)
                    .map(|unit| u16::from(unit[0]) | unit.get(1).map_or(0, |high| u16::from(*high) << 8)),
            );
        }
        None
    }
}
