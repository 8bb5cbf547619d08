//! The bytes of a process, and those of a file.

use std::panic::RefUnwindSafe;

use super::Address;

/// Bytes at addresses. They are the target's, and may be anything.
pub trait Memory {
    /// Fills all of `buffer`, or fails.
    fn read(&self, address: Address, buffer: &mut [u8]) -> Option<()>;

    /// For bytes whose neighbours will not be wanted.
    fn read_once(&self, address: Address, buffer: &mut [u8]) -> Option<()> {
        self.read(address, buffer)
    }

    fn u8(&self, address: Address) -> Option<u8> {
        array(self, address).map(u8::from_le_bytes)
    }

    fn u16(&self, address: Address) -> Option<u16> {
        array(self, address).map(u16::from_le_bytes)
    }

    fn i32(&self, address: Address) -> Option<i32> {
        array(self, address).map(i32::from_le_bytes)
    }

    fn u64(&self, address: Address) -> Option<u64> {
        array(self, address).map(u64::from_le_bytes)
    }

    /// A field of an object. As the object's address may be anything, the sum may wrap.
    fn word(&self, object: Address, field: u64) -> Option<u64> {
        self.u64(object.wrapping_add(field))
    }

    fn int(&self, object: Address, field: u64) -> Option<i32> {
        self.i32(object.wrapping_add(field))
    }

    fn short(&self, object: Address, field: u64) -> Option<u16> {
        self.u16(object.wrapping_add(field))
    }

    /// The caller bounds `length`.
    fn bytes(&self, address: Address, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.read(address, &mut bytes).map(|()| bytes)
    }

    /// A NUL-terminated string of at most 256 bytes.
    fn c_string(&self, address: Address) -> Option<String> {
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

fn array<const N: usize>(memory: &(impl Memory + ?Sized), address: Address) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    memory.read(address, &mut bytes).map(|()| bytes)
}

/// For a process that has ended, or that we may not read.
pub struct NoMemory;

impl Memory for NoMemory {
    fn read(&self, _: Address, _: &mut [u8]) -> Option<()> {
        None
    }
}

/// The contents of a file that is not on a disk.
pub trait FileImage: Send + Sync + RefUnwindSafe {
    fn length(&self) -> u64;

    /// Fills all of `buffer`, or fails.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Option<()>;
}

impl FileImage for Vec<u8> {
    fn length(&self) -> u64 {
        self.len() as u64
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Option<()> {
        buffer.copy_from_slice(self.get(offset as usize..)?.get(..buffer.len())?);
        Some(())
    }
}
