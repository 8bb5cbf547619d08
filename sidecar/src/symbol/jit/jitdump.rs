//! perf's jitdump format. Only names and places are read, and a record's code is passed over unbuffered.
//!
//! ```text
//! header: magic u32, version u32, size u32, machine u32, pad u32, pid u32, time u64, flags u64
//! record: kind u32, size u32, time u64, then
//!   load: pid u32, tid u32, vma u64, address u64, size u64, index u64, name, NUL, code
//!   move: pid u32, tid u32, vma u64, old u64, new u64, size u64, index u64
//! ```

use super::{MAX_NAME, Parser, Store, text};

const MAGIC: u32 = 0x4a69_5444;
const FILE_HEADER: usize = 40;
const RECORD_HEADER: usize = 16;
const LOAD: u32 = 0;
const MOVE: u32 = 1;
const NAME_AT: usize = 56;
/// The flag for times that are the processor's, which no sample shares.
const ARCH_TIMESTAMP: u64 = 1;

#[derive(Default)]
pub struct Jitdump {
    held: Vec<u8>,
    to_pass: u64,
    /// Once the file's header is read: whether records' times are of the monotonic clock.
    monotonic: Option<bool>,
    /// How far the writer's clock is ahead.
    clock_offset: i64,
    broken: bool,
    skipped: u64,
}

fn u32_at(bytes: &[u8], at: usize) -> Option<u32> {
    bytes.get(at..)?.first_chunk().copied().map(u32::from_le_bytes)
}

fn u64_at(bytes: &[u8], at: usize) -> Option<u64> {
    bytes.get(at..)?.first_chunk().copied().map(u64::from_le_bytes)
}

impl Jitdump {
    pub fn new(clock_offset: i64) -> Self {
        Self { clock_offset, ..Self::default() }
    }

    /// The size of the next item, and how much of it is needed, as far as the held bytes tell.
    fn sizes(&self) -> (usize, usize) {
        let (least, size_at) = if self.monotonic.is_none() { (FILE_HEADER, 8) } else { (RECORD_HEADER, 4) };
        let size = u32_at(&self.held, size_at).filter(|_| self.held.len() >= least).map_or(least, |size| size as usize);
        (size, size.clamp(least, NAME_AT + MAX_NAME))
    }

    fn item(&mut self, read_at: u64, store: &mut Store) -> Option<()> {
        let item = &self.held;
        let Some(monotonic) = self.monotonic else {
            self.broken = u32_at(item, 0) != Some(MAGIC);
            self.monotonic = Some(u64_at(item, 32)? & ARCH_TIMESTAMP == 0);
            return Some(());
        };
        // Some writers use the wall clock, whose times lie far in the future.
        let own = u64_at(item, 8)?.wrapping_add_signed(self.clock_offset.wrapping_neg());
        let time = if monotonic && own < 1 << 60 { own } else { read_at };
        let (start, size, name) = match u32_at(item, 0)? {
            LOAD => (u64_at(item, 32)?, u64_at(item, 40)?, text(item.get(NAME_AT..)?.split(|byte| *byte == 0).next()?)),
            MOVE => (u64_at(item, 40)?, u64_at(item, 48)?, store.name(u64_at(item, 32)?, time)?.to_string()),
            _ => return Some(()),
        };
        store.insert(start..start.checked_add(size)?, &name, time);
        Some(())
    }
}

impl Parser for Jitdump {
    fn push(&mut self, mut bytes: &[u8], time: u64, store: &mut Store) {
        while !self.broken {
            let passed = self.to_pass.min(bytes.len() as u64);
            self.to_pass -= passed;
            let (wanted, rest) = (self.sizes().1 - self.held.len(), &bytes[passed as usize..]);
            let (taken, rest) = rest.split_at(wanted.min(rest.len()));
            self.held.extend(taken);
            bytes = rest;
            let (size, needed) = self.sizes();
            if self.held.len() >= needed {
                self.broken = size < needed;
                let is_read = !self.broken && self.item(time, store).is_some();
                self.skipped += u64::from(!is_read || self.broken);
                self.to_pass = size.saturating_sub(needed) as u64;
                self.held.clear();
            } else if bytes.is_empty() {
                return;
            }
        }
    }

    fn skipped(&self) -> u64 {
        self.skipped
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn record(kind: u32, time: u64, words: &[u64], tail: &[u8]) -> Vec<u8> {
        let size = (RECORD_HEADER + words.len() * 8 + tail.len()) as u64;
        let head = [u64::from(kind) | size << 32, time];
        head.iter().chain(words).flat_map(|word| word.to_le_bytes()).chain(tail.iter().copied()).collect()
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn records_are_read_at_their_own_times_however_they_arrive(piece in 1..9000usize) {
            let header = [u64::from(MAGIC) | 1 << 32, 40, 0, 0, 0].map(u64::to_le_bytes).concat();
            let file = [
                header,
                record(LOAD, 10, &[0, 0x100, 0x100, 16, 0], &[b"red\0", &[0x90; 8000][..]].concat()),
                record(2, 11, &[1, 2], b""),
                record(MOVE, 15, &[0, 0x200, 0x100, 0x200, 16, 0], b""),
                record(LOAD, 20, &[0, 0x100, 0x100, 16, 1], b"blue\0"),
                record(LOAD, 30, &[0, 0x100, 0x100, 16, 1], b"torn\0")[..58].to_vec(),
            ];
            let (mut dump, mut store) = (Jitdump::default(), Store::default());
            file.concat().chunks(piece).for_each(|bytes| dump.push(bytes, 0, &mut store));
            let names = [(0x100, 19), (0x100, 99), (0x200, 99)].map(|(at, time)| store.name(at, time).map(|name| &**name));
            prop_assert_eq!((names, dump.skipped()), ([Some("red"), Some("blue"), Some("red")], 0));
        }
    }
}
