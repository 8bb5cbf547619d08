//! Checks the sizes in the header of a `perf.data`. Its parser allocates whatever they say, and would abort.
//!
//! ```text
//! | magic | size | an attribute's size | attributes | data | event types | 256 bits of features |
//! ```
//!
//! Each section is an offset and a size. Behind the data stands one more for each feature that is there.

use std::io::{Read, Seek, SeekFrom};

use anyhow::Result;

use crate::core::advice::{Advice, refuse};

/// The size in the header of a file that was written to a pipe.
const PIPE_HEADER: u64 = 16;
const SECTION: usize = 16;
const EVENT_DESCRIPTIONS: u32 = 12;
/// For all that is not data.
const MAX_SECTIONS: u64 = 256 << 20;

pub fn damaged(cause: impl std::fmt::Display) -> anyhow::Error {
    let cure = "check that `perf record` ended properly, and that the file is whole";
    Advice::new(format!("it is a damaged perf.data: {cause}"), cure).into()
}

struct Sections<R> {
    source: R,
    length: u64,
    room: u64,
}

impl<R: Read + Seek> Sections<R> {
    fn read(&mut self, offset: u64, size: u64) -> Option<Vec<u8>> {
        offset.checked_add(size).filter(|end| *end <= self.length)?;
        self.room = self.room.checked_sub(size)?;
        let mut bytes = vec![0; size as usize];
        self.source.seek(SeekFrom::Start(offset)).and_then(|_| self.source.read_exact(&mut bytes)).ok()?;
        Some(bytes)
    }

    fn follow(&mut self, section: &[u8; SECTION]) -> Option<Vec<u8>> {
        self.read(word(section, 0), word(section, 1))
    }

    fn check(&mut self, header: &[u8]) -> Option<()> {
        let size = Some(word(header, 2) as usize).filter(|size| *size > SECTION)?;
        for attribute in self.read(word(header, 3), word(header, 4))?.chunks_exact(size) {
            self.follow(attribute.last_chunk()?)?;
        }
        let features = (0..256).filter(|bit| word(header, 9 + *bit as usize / 64) >> (bit % 64) & 1 != 0);
        let table_size = (features.clone().count() * SECTION) as u64;
        let table = self.read(word(header, 5).checked_add(word(header, 6))?, table_size)?;
        // The section of event types is older than the descriptions, and unused beside them.
        let mut is_described = word(header, 8) == 0;
        for (feature, section) in features.zip(table.as_chunks().0) {
            let bytes = self.follow(section)?;
            if feature == EVENT_DESCRIPTIONS {
                check_descriptions(&bytes)?;
                is_described = true;
            }
        }
        is_described.then_some(())
    }
}

fn word(bytes: &[u8], index: usize) -> u64 {
    u64::from_le_bytes(bytes.as_chunks().0[index])
}

/// A count and an attribute's size. Then for each event its attribute, a count of ids, a name, and the ids.
fn check_descriptions(bytes: &[u8]) -> Option<()> {
    let number = |at: usize| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize);
    let (count, size) = (number(0)?, number(4)?);
    let end = (0..count).try_fold(8, |at, _| Some(at + size + 8 + number(at + size + 4)? + 8 * number(at + size)?))?;
    (end <= bytes.len()).then_some(())
}

/// Leaves `source` at its start.
pub fn check(mut source: impl Read + Seek) -> Result<()> {
    let length = source.seek(SeekFrom::End(0))?;
    let mut sections = Sections { source, length, room: MAX_SECTIONS };
    if sections.read(8, 8).is_some_and(|size| word(&size, 0) == PIPE_HEADER) {
        refuse!(
            "it was written to a pipe (`perf record -o -`)",
            "record to a file, or convert the output of `perf script -i FILE`"
        );
    }
    let header = sections.read(0, 13 * 8).ok_or_else(|| damaged("it has no header"))?;
    if word(&header, 6) == 0 {
        return Err(damaged("its header says that it has no data, as when perf is still running or was killed"));
    }
    sections.check(&header).ok_or_else(|| damaged("its header tells of parts that it does not have"))?;
    Ok(sections.source.rewind()?)
}
