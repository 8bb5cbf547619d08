//! Keeps a perf map from filling the disk. Its writer goes on at its own offset, so the file cannot be shortened, but
//! its oldest part can become a hole. A reader then misses old names, and never gets a wrong one.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};

use nix::fcntl::{FallocateFlags, fallocate};

use super::MAX_NAME;
use crate::core::process::Root;

/// A map is left whole up to twice this size, and then keeps this much.
const KEPT: u64 = 4 << 20;

/// The rest of a line that was cut could read as another.
fn line_end(map: &File, offset: u64) -> Option<u64> {
    let mut bytes = [0; MAX_NAME];
    let length = map.read_at(&mut bytes, offset).ok()?;
    memchr::memchr(b'\n', &bytes[..length]).map(|index| offset + index as u64)
}

/// `map` has been read up to `position`. Tells whether it was changed.
pub fn trim(map: &File, position: u64) -> bool {
    // A second link could lead to a file that is no map.
    let is_due = map.metadata().is_ok_and(|facts| facts.blocks() * 512 > 2 * KEPT && facts.nlink() <= 1);
    if !is_due {
        return false;
    }
    let Some(length) = position.checked_sub(KEPT).and_then(|offset| line_end(map, offset)) else {
        return false;
    };
    let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    File::options()
        .write(true)
        .open(Root::path_of(map))
        .is_ok_and(|file| fallocate(&file, flags, 0, length as i64).is_ok())
}
