//! Finds a chunk's end, metadata and checkpoints.
//!
//! A recorder that has crashed has not filled in the header's offsets. Then the events are walked one by one.

use std::io::{Read, Seek};
use std::ops::Range;
use std::time::Duration;

use anyhow::Result;

use super::bytes::Bytes;
use super::{CHECKPOINT, COMPRESSED_INTEGERS, HEADER_SIZE, MAGIC, METADATA};
use crate::core::advice::refuse;

/// Version 2 is that of JDK 11 and later, and of OpenJDK 8.
const MAJOR_VERSION: u16 = 2;
const MAX_CHECKPOINTS: usize = 1 << 22;

pub struct Chunk {
    pub events: Range<u64>,
    /// Where the next chunk starts, if there is one.
    pub next: Option<u64>,
    /// Whether it ends where its header says.
    pub is_whole: bool,
    /// The fields of its last metadata, which has all that earlier ones have.
    pub metadata: Option<Range<u64>>,
    pub checkpoints: Vec<Range<u64>>,
    /// Since the epoch.
    pub start: Duration,
    pub duration: Duration,
    start_ticks: u64,
    nanos_in_a_tick: f64,
}

/// An event's type, and its end.
#[inline(always)]
pub fn event_head(bytes: &mut Bytes<impl Read + Seek>) -> Option<(u64, u64)> {
    let (start, mut size_and_kind) = (bytes.position(), [0; 2]);
    bytes.varints(&mut size_and_kind)?;
    let (end, kind) = (start.checked_add(size_and_kind[0])?, size_and_kind[1]);
    (bytes.position() <= end && end <= bytes.length).then_some((kind, end))
}

#[inline]
fn is_at_header(bytes: &mut Bytes<impl Read + Seek>) -> bool {
    let start = bytes.peek(MAGIC.len() + 2).strip_prefix(MAGIC);
    start.is_some_and(|version| version.starts_with(&MAJOR_VERSION.to_be_bytes()))
}

impl Chunk {
    /// `None` if the file ends inside its header.
    pub fn at(position: u64, bytes: &mut Bytes<impl Read + Seek>) -> Result<Option<Self>> {
        bytes.seek(position);
        let Some(header) = bytes.array::<{ HEADER_SIZE as usize }>() else { return Ok(None) };
        let word = |index: usize| u64::from_be_bytes(header.as_chunks().0[index]);
        let (major, flags) = (u16::from_be_bytes([header[4], header[5]]), u32::from(header[67]));
        if major != MAJOR_VERSION || flags & COMPRESSED_INTEGERS == 0 {
            refuse!(
                "it is a JFR file of version {major} or with wide integers, as Oracle's JDK 7 to 10 writes",
                "record with OpenJDK 8 or any later JDK, or export it from Mission Control"
            );
        }
        let mut chunk = Self {
            events: position + HEADER_SIZE..position + HEADER_SIZE,
            next: None,
            is_whole: false,
            metadata: None,
            checkpoints: Vec::new(),
            start: Duration::from_nanos(word(4)),
            duration: Duration::from_nanos(word(5)),
            start_ticks: word(6),
            nanos_in_a_tick: 1e9 / word(7).max(1) as f64,
        };
        let declared_end = position.saturating_add(word(1));
        let [last_checkpoint, metadata] = [2, 3].map(|index| position.saturating_add(word(index)));
        if chunk.follow_offsets(bytes, declared_end, last_checkpoint, metadata).is_none() {
            chunk.checkpoints.clear();
        }
        bytes.seek(chunk.events.end);
        while !is_at_header(bytes)
            && let Some((kind, end)) = event_head(bytes)
        {
            match kind {
                METADATA => chunk.metadata = Some(bytes.position()..end),
                CHECKPOINT if chunk.checkpoints.len() < MAX_CHECKPOINTS => {
                    chunk.checkpoints.push(bytes.position()..end)
                }
                CHECKPOINT => refuse!("a chunk has over {MAX_CHECKPOINTS} checkpoints", "check that the file is whole"),
                _ => {}
            }
            chunk.events.end = end;
            bytes.seek(end);
        }
        chunk.is_whole = chunk.events.end == declared_end;
        chunk.next = [chunk.events.end, declared_end.clamp(chunk.events.end, bytes.length)].into_iter().find(|next| {
            bytes.seek(*next);
            is_at_header(bytes)
        });
        Ok(Some(chunk))
    }

    /// Each checkpoint has the distance back to the one before it, and the first has 0.
    fn follow_offsets(
        &mut self,
        bytes: &mut Bytes<impl Read + Seek>,
        end: u64,
        last_checkpoint: u64,
        metadata: u64,
    ) -> Option<()> {
        let events = self.events.start..Some(end).filter(|end| *end <= bytes.length)?;
        let fields_at = |bytes: &mut Bytes<_>, position, wanted| {
            bytes.seek(Some(position).filter(|position| events.contains(position))?);
            let (_, end) = event_head(bytes).filter(|(kind, end)| *kind == wanted && *end <= events.end)?;
            Some(bytes.position()..end)
        };
        let (mut position, mut start_duration_and_link) = (last_checkpoint, [0; 3]);
        while self.checkpoints.len() < MAX_CHECKPOINTS {
            self.checkpoints.push(fields_at(bytes, position, CHECKPOINT)?);
            bytes.varints(&mut start_duration_and_link)?;
            match start_duration_and_link[2] as i64 {
                0 => {
                    self.checkpoints.reverse();
                    self.metadata = Some(fields_at(bytes, metadata, METADATA)?);
                    self.events = events;
                    return Some(());
                }
                link => position = position.checked_add_signed(link).filter(|earlier| *earlier < position)?,
            }
        }
        None
    }

    pub fn nanos(&self, ticks: u64) -> u64 {
        (ticks as i64 as f64 * self.nanos_in_a_tick) as u64
    }

    /// Microseconds from its start, of which rounding takes no whole one away. An event that began in an earlier chunk has fewer than 0.
    pub fn micros_at(&self, ticks: u64) -> i64 {
        (ticks.wrapping_sub(self.start_ticks) as i64 as f64 * self.nanos_in_a_tick * 1e-3 + 1e-4) as i64
    }
}
