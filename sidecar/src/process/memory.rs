//! Reading another process's memory, without stopping it.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Process, kernel_setting};
use crate::core::advice::Right;
use crate::core::model::{Address, FileImage, Memory, Timestamp};

const USUAL_BLOCK: usize = 512;
const PAGE: usize = 4096;
const MAX_CACHED: usize = 2 << 20;

enum Origin {
    Living(File),
    /// Its offsets are addresses.
    Image(Arc<dyn FileImage>),
}

/// Memory through `/proc/PID/mem`, which stays bound to one address space even if the pid is used again.
///
/// Small reads are cached. A block that was read after a sample was taken is as good for that sample as a new read.
pub struct ProcessMemory {
    origin: Origin,
    block_size: Cell<usize>,
    /// Where each block starts in `blocks`.
    index: RefCell<FxHashMap<Address, usize>>,
    blocks: RefCell<Vec<u8>>,
    cached_since: Cell<Timestamp>,
}

impl ProcessMemory {
    pub fn open(process: Process) -> io::Result<Self> {
        Ok(Self::new(Origin::Living(File::open(process.path("mem"))?)))
    }

    pub(crate) fn of_image(image: Arc<dyn FileImage>) -> Self {
        Self::new(Origin::Image(image))
    }

    fn new(origin: Origin) -> Self {
        Self {
            origin,
            block_size: USUAL_BLOCK.into(),
            index: RefCell::default(),
            blocks: RefCell::default(),
            cached_since: Cell::default(),
        }
    }

    /// What would let [`Self::open`] succeed.
    pub(crate) fn cure_for_refusal() -> String {
        match kernel_setting("yama/ptrace_scope") {
            Some(3) => "none: kernel.yama.ptrace_scope is 3, which lasts until the next boot".into(),
            Some(1..) => Right::ReadProcesses.or(&["`sysctl kernel.yama.ptrace_scope=0`"]),
            _ => Right::ReadProcesses.or(&["look for a denial in the log of SELinux or AppArmor"]),
        }
    }

    /// Forgets what was read before `time`, in nanoseconds of the monotonic clock.
    pub fn refresh(&self, time: u64) {
        if Timestamp::from_nanos(time) > self.cached_since.get() {
            self.forget();
        }
    }

    pub(crate) fn cached_since(&self) -> Timestamp {
        self.cached_since.get()
    }

    pub fn forget(&self) {
        self.index.borrow_mut().clear();
        self.blocks.borrow_mut().clear();
        self.cached_since.set(Timestamp::now());
    }

    /// For one who will want most of what lies around each read.
    pub(crate) fn cache_whole_pages(&self) {
        self.forget();
        self.block_size.set(PAGE);
    }

    /// Reads past the cache, up to the first page that is not there.
    pub fn read_some(&self, address: Address, buffer: &mut [u8]) -> usize {
        match &self.origin {
            Origin::Living(file) => file.read_at(buffer, address).unwrap_or(0),
            Origin::Image(image) => image.read_at(address, buffer).map_or(0, |()| buffer.len()),
        }
    }
}

impl Memory for ProcessMemory {
    fn read_once(&self, address: Address, buffer: &mut [u8]) -> Option<()> {
        (self.read_some(address, buffer) == buffer.len()).then_some(())
    }

    fn read(&self, mut address: Address, mut buffer: &mut [u8]) -> Option<()> {
        let block_size = self.block_size.get();
        if buffer.len() > block_size {
            return self.read_once(address, buffer);
        }
        if self.blocks.borrow().len() >= MAX_CACHED {
            self.forget();
        }
        let (mut index, mut blocks) = (self.index.borrow_mut(), self.blocks.borrow_mut());
        while !buffer.is_empty() {
            let skip = address as usize & (block_size - 1);
            let start = address - skip as u64;
            let slot = match index.get(&start) {
                Some(slot) => *slot,
                None => {
                    let slot = blocks.len();
                    blocks.resize(slot + block_size, 0);
                    if self.read_once(start, &mut blocks[slot..]).is_none() {
                        blocks.truncate(slot);
                        return None;
                    }
                    *index.entry(start).or_insert(slot)
                }
            };
            let (part, rest) = buffer.split_at_mut(buffer.len().min(block_size - skip));
            part.copy_from_slice(&blocks[slot + skip..][..part.len()]);
            address = address.checked_add(part.len() as u64)?;
            buffer = rest;
        }
        Some(())
    }
}
