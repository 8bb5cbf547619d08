//! Reading another process's memory, without stopping it.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustc_hash::FxHashMap;

use super::{Process, kernel_setting};
use crate::advice::Right;

/// Bytes at addresses. They are the target's, and may be anything.
pub trait Memory {
    /// Fills all of `buffer`, or fails.
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<()>;

    /// For bytes whose neighbours will not be wanted.
    fn read_once(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        self.read(address, buffer)
    }

    fn u8(&self, address: u64) -> Option<u8> {
        array(self, address).map(u8::from_le_bytes)
    }

    fn u16(&self, address: u64) -> Option<u16> {
        array(self, address).map(u16::from_le_bytes)
    }

    fn i32(&self, address: u64) -> Option<i32> {
        array(self, address).map(i32::from_le_bytes)
    }

    fn u64(&self, address: u64) -> Option<u64> {
        array(self, address).map(u64::from_le_bytes)
    }

    /// A field of an object. As the object's address may be anything, the sum may wrap.
    fn word(&self, object: u64, field: u64) -> Option<u64> {
        self.u64(object.wrapping_add(field))
    }

    fn int(&self, object: u64, field: u64) -> Option<i32> {
        self.i32(object.wrapping_add(field))
    }

    fn short(&self, object: u64, field: u64) -> Option<u16> {
        self.u16(object.wrapping_add(field))
    }

    /// The caller bounds `length`.
    fn bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.read(address, &mut bytes).map(|()| bytes)
    }

    /// A NUL-terminated string of at most 256 bytes.
    fn c_string(&self, address: u64) -> Option<String> {
        let mut text = Vec::new();
        while text.len() < 256 {
            // An aligned piece never reaches into a page that the string does not.
            let at = address.checked_add(text.len() as u64)?;
            let piece = self.bytes(at, 32 - (at % 32) as usize)?;
            text.extend(piece.iter().take_while(|byte| **byte != 0));
            if piece.contains(&0) {
                return Some(String::from_utf8_lossy(&text).into_owned());
            }
        }
        None
    }
}

fn array<const N: usize>(memory: &(impl Memory + ?Sized), address: u64) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    memory.read(address, &mut bytes).map(|()| bytes)
}

const BLOCK: usize = 512;
const MAX_BLOCKS: usize = 4096;

/// Memory through `/proc/PID/mem`, which stays bound to one address space even if the pid is used again.
///
/// Small reads are cached. A block that was read after a sample was taken is as good for that sample as a new read.
pub struct ProcessMemory {
    file: File,
    index: RefCell<FxHashMap<u64, usize>>,
    blocks: RefCell<Vec<[u8; BLOCK]>>,
    cached_since: Cell<u64>,
}

impl ProcessMemory {
    pub fn open(process: Process) -> io::Result<Self> {
        let file = File::open(process.path("mem"))?;
        Ok(Self { file, index: RefCell::default(), blocks: RefCell::default(), cached_since: Cell::new(0) })
    }

    /// What would let [`Self::open`] succeed.
    pub(crate) fn cure_for_refusal() -> String {
        match kernel_setting("yama/ptrace_scope") {
            Some(3) => "none: kernel.yama.ptrace_scope is 3, which lasts until the next boot".into(),
            Some(1..) => Right::ReadProcesses.or(&["`sysctl kernel.yama.ptrace_scope=0`"]),
            _ => Right::ReadProcesses.or(&["look for a denial in the log of SELinux or AppArmor"]),
        }
    }

    /// Forgets what was read before `time`.
    pub fn refresh(&self, time: u64) {
        if time > self.cached_since.get() {
            self.forget();
        }
    }

    pub fn forget(&self) {
        self.index.borrow_mut().clear();
        self.blocks.borrow_mut().clear();
        self.cached_since.set(super::now());
    }

    /// Reads past the cache, up to the first page that is not there.
    pub fn read_some(&self, address: u64, buffer: &mut [u8]) -> usize {
        self.file.read_at(buffer, address).unwrap_or(0)
    }
}

impl Memory for ProcessMemory {
    fn read_once(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        (self.read_some(address, buffer) == buffer.len()).then_some(())
    }

    fn read(&self, mut address: u64, mut buffer: &mut [u8]) -> Option<()> {
        if buffer.len() > BLOCK {
            return self.read_once(address, buffer);
        }
        if self.blocks.borrow().len() >= MAX_BLOCKS {
            self.forget();
        }
        let (mut index, mut blocks) = (self.index.borrow_mut(), self.blocks.borrow_mut());
        while !buffer.is_empty() {
            let skip = address as usize % BLOCK;
            let start = address - skip as u64;
            let slot = match index.get(&start) {
                Some(slot) => *slot,
                None => {
                    let mut block = [0; BLOCK];
                    self.file.read_exact_at(&mut block, start).ok()?;
                    blocks.push(block);
                    *index.entry(start).or_insert(blocks.len() - 1)
                }
            };
            let (part, rest) = buffer.split_at_mut(buffer.len().min(BLOCK - skip));
            part.copy_from_slice(&blocks[slot][skip..skip + part.len()]);
            (address, buffer) = (address.checked_add(part.len() as u64)?, rest);
        }
        Some(())
    }
}
