//! The ring into which the kernel writes an event's records. They are read in place.

use std::io;
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering};

use linux_perf_event_reader::{RawData, RawEventRecord, RecordParseInfo, RecordType};
use memmap2::{MmapOptions, MmapRaw};
use perf_event::Counter;
use perf_event_open_sys::bindings::{perf_event_header, perf_event_mmap_page};

use crate::core::process::page_size;

const HEAD: usize = offset_of!(perf_event_mmap_page, data_head);
const TAIL: usize = offset_of!(perf_event_mmap_page, data_tail);
const RECORD_HEADER: usize = size_of::<perf_event_header>();

pub struct PerfRing {
    memory: MmapRaw,
    /// The size of its header.
    page: usize,
    /// Whether it was more than half full when it last had records.
    may_have_overflowed: bool,
}

impl PerfRing {
    /// `size` is a power of two. It gets at least a page.
    pub fn map(counter: &Counter, size: usize) -> io::Result<Self> {
        let page = page_size() as usize;
        let memory = MmapOptions::new().len(page + size.max(page)).map_raw(counter.as_raw_fd())?;
        Ok(Self { memory, page, may_have_overflowed: false })
    }

    pub fn size(&self) -> usize {
        self.memory.len() - self.page
    }

    pub fn may_have_overflowed(&self) -> bool {
        self.may_have_overflowed
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: both offsets are aligned and inside the first page, which lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.memory.as_mut_ptr().add(offset).cast()) }
    }

    /// The bytes at a position between the tail and the head, in one or two pieces.
    fn pieces(&self, position: u64, length: usize) -> (&[u8], &[u8]) {
        let size = self.size();
        let start = position as usize & (size - 1);
        let first = length.min(size - start);
        // SAFETY: both pieces lie in the mapping, and the kernel leaves them alone until the tail has passed them.
        unsafe {
            let data = self.memory.as_ptr().add(self.page);
            (
                std::slice::from_raw_parts(data.add(start), first),
                std::slice::from_raw_parts(data, (length - first).min(size)),
            )
        }
    }

    pub fn drain(&mut self, info: RecordParseInfo, mut visit: impl FnMut(&RawEventRecord<'_>)) {
        let (head, mut tail) = (self.word(HEAD).load(Ordering::Acquire), self.word(TAIL).load(Ordering::Relaxed));
        let first = tail;
        while tail != head {
            // Records are aligned to eight bytes, so a header never wraps.
            let Some(&[a, b, c, d, e, f, g, h]) = self.pieces(tail, RECORD_HEADER).0.first_chunk() else { return };
            let size = usize::from(u16::from_ne_bytes([g, h])).max(RECORD_HEADER);
            let data = match self.pieces(tail + RECORD_HEADER as u64, size - RECORD_HEADER) {
                (all, []) => RawData::Single(all),
                (first, second) => RawData::Split(first, second),
            };
            visit(&RawEventRecord::new(
                RecordType(u32::from_ne_bytes([a, b, c, d])),
                u16::from_ne_bytes([e, f]),
                data,
                info,
            ));
            tail += size as u64;
            self.word(TAIL).store(tail, Ordering::Release);
        }
        // It may have filled while it was read.
        if tail != first {
            self.may_have_overflowed =
                self.word(HEAD).load(Ordering::Relaxed).wrapping_sub(first) > self.size() as u64 / 2;
        }
    }
}
