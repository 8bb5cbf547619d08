//! A ring in shared memory with many writers, which may be signal handlers, and one reader.
//!
//! ```text
//! | head | tail | dropped | signal | unsent | ... | data, a power of two in size |
//! 0      64     128       192      256            4096
//! entry: | seal: u64 | length: u64 | payload, padded to 16 bytes |
//! ```
//!
//! `head` and `tail` count bytes and never wrap. A writer claims room by moving `head`, and writes the seal last.
//! The seal depends on the entry's position, so what an earlier lap left is never taken for one.
//! A writer never waits: with no room it counts a drop.

use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use memmap2::MmapRaw;

/// The bytes before the data.
pub const HEADER: usize = 4096;
const HEAD: usize = 0;
const TAIL: usize = 64;
const DROPPED: usize = 128;
const SIGNAL: usize = 192;
const UNSENT: usize = 256;
const ENTRY_HEADER: u64 = 16;
const SEAL: u64 = 0x9e37_79b9_7f4a_7c15;

/// The writer's side broke the format. Nothing more can be read.
#[derive(Debug, PartialEq, Eq)]
pub struct Corrupt;

pub struct Ring {
    memory: MmapRaw,
    capacity: u64,
}

fn entry_size(length: u64) -> u64 {
    ENTRY_HEADER + length.next_multiple_of(16)
}

impl Ring {
    /// `memory` is writable, cannot shrink, and has [`HEADER`] bytes plus a power of two.
    pub fn new(memory: MmapRaw) -> Option<Self> {
        let capacity = memory.len().checked_sub(HEADER)? as u64;
        (capacity.is_power_of_two() && capacity >= 4096).then_some(Self { memory, capacity })
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: callers pass an aligned offset inside the mapping, which lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.memory.as_mut_ptr().add(offset).cast()) }
    }

    fn data_word(&self, position: u64) -> &AtomicU64 {
        self.word(HEADER + (position & (self.capacity - 1) & !7) as usize)
    }

    /// The one or two stretches of memory that hold `length` bytes at `position`.
    fn stretches(&self, position: u64, length: usize) -> [(*mut u8, usize); 2] {
        let start = (position & (self.capacity - 1)) as usize;
        let first = length.min(self.capacity as usize - start);
        let data = self.memory.as_mut_ptr().wrapping_add(HEADER);
        [(data.wrapping_add(start), first), (data, length - first)]
    }

    /// Appends the parts as one entry. It is safe in a signal handler.
    ///
    /// # Safety
    /// Each part is readable memory. They are raw because one may be a live stack.
    pub unsafe fn push_raw(&self, parts: &[*const [u8]]) -> bool {
        // SAFETY: by the caller's promise.
        let fits = unsafe { self.append(parts) };
        if !fits {
            self.count_drop();
        }
        fits
    }

    /// # Safety
    /// Each part is readable memory.
    unsafe fn append(&self, parts: &[*const [u8]]) -> bool {
        let length = parts.iter().map(|part| part.len() as u64).sum();
        let claim = |head: u64| {
            let end = head.wrapping_add(entry_size(length));
            // A stale `head` can lie behind the tail. The exchange then fails, and this runs again.
            let used = end.wrapping_sub(self.word(TAIL).load(Acquire)) as i64;
            (length <= self.capacity / 2 && used <= self.capacity as i64).then_some(end)
        };
        let Ok(start) = self.word(HEAD).fetch_update(Relaxed, Relaxed, claim) else { return false };
        let mut position = start.wrapping_add(ENTRY_HEADER);
        for part in parts {
            let mut from = part.cast::<u8>();
            for (to, size) in self.stretches(position, part.len()) {
                // SAFETY: the part is readable by the caller's promise, and the stretch is in this writer's claim.
                unsafe { ptr::copy_nonoverlapping(from, to, size) };
                from = from.wrapping_add(size);
            }
            position = position.wrapping_add(part.len() as u64);
        }
        self.data_word(start.wrapping_add(8)).store(length, Relaxed);
        self.data_word(start).store(start ^ SEAL, Release);
        true
    }

    pub fn push<const N: usize>(&self, parts: [&[u8]; N]) -> bool {
        // SAFETY: slices are readable.
        unsafe { self.push_raw(&parts.map(ptr::from_ref)) }
    }

    /// Like [`Self::push`], for an entry that the writer will offer again. It counts no drop.
    pub fn offer<const N: usize>(&self, parts: [&[u8]; N]) -> bool {
        // SAFETY: slices are readable.
        unsafe { self.append(&parts.map(ptr::from_ref)) }
    }

    /// Tells the reader whether entries are waiting to be offered again.
    pub fn set_has_unsent(&self, has_unsent: bool) {
        self.word(UNSENT).store(has_unsent.into(), Release);
    }

    /// Tells the reader which signal the writer handles, if any.
    pub fn set_signal(&self, signal: Option<i32>) {
        self.word(SIGNAL).store(signal.unwrap_or(0) as u64, Release);
    }

    /// Whether a quarter of it is free, which is kept for the entries that settle earlier ones.
    pub fn has_headroom(&self) -> bool {
        self.used() <= self.capacity / 4 * 3
    }

    pub fn count_drop(&self) {
        self.word(DROPPED).fetch_add(1, Relaxed);
    }

    /// Whether so little room is left that a writer should not bother to take a stack.
    pub fn is_full(&self) -> bool {
        self.used() > self.capacity - 1024
    }

    /// Whether half of it would still be free after so many bytes.
    pub fn has_plenty(&self, bytes: usize) -> bool {
        self.used().saturating_add(bytes as u64) <= self.capacity / 2
    }

    fn used(&self) -> u64 {
        let tail = self.word(TAIL).load(Acquire);
        self.word(HEAD).load(Relaxed).wrapping_sub(tail)
    }
}

/// The reading end. It keeps its own tail, as the writers' process may overwrite the shared one.
pub struct Reader {
    ring: Ring,
    tail: u64,
}

impl Reader {
    pub fn new(ring: Ring) -> Self {
        Self { ring, tail: 0 }
    }

    pub fn capacity(&self) -> usize {
        self.ring.capacity as usize
    }

    pub fn dropped(&self) -> u64 {
        self.ring.word(DROPPED).load(Relaxed)
    }

    /// The signal that the writer handles. Only one that harms no process is believed.
    pub fn signal(&self) -> Option<i32> {
        let signal = self.ring.word(SIGNAL).load(Acquire);
        crate::control::SIGNALS.into_iter().find(|known| *known as u64 == signal)
    }

    pub fn has_unsent(&self) -> bool {
        self.ring.word(UNSENT).load(Acquire) != 0
    }

    /// Whether no entry is left, not even an unfinished one.
    pub fn is_empty(&self) -> bool {
        self.ring.word(HEAD).load(Acquire) == self.tail
    }

    /// Copies the next finished entry into `payload`, and tells whether there was one.
    pub fn pop(&mut self, payload: &mut Vec<u8>) -> Result<bool, Corrupt> {
        let ring = &self.ring;
        if ring.word(HEAD).load(Relaxed) == self.tail || ring.data_word(self.tail).load(Acquire) != self.tail ^ SEAL {
            return Ok(false);
        }
        let length = ring.data_word(self.tail + 8).load(Relaxed);
        if length > ring.capacity / 2 {
            return Err(Corrupt);
        }
        payload.clear();
        payload.reserve(length as usize);
        for (from, size) in ring.stretches(self.tail + ENTRY_HEADER, length as usize) {
            // SAFETY: the stretch is inside the mapping, and `payload` has room for both stretches.
            unsafe {
                ptr::copy_nonoverlapping(from, payload.as_mut_ptr().add(payload.len()), size);
                payload.set_len(payload.len() + size);
            }
        }
        self.tail += entry_size(length);
        ring.word(TAIL).store(self.tail, Release);
        Ok(true)
    }
}
