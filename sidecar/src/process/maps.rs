//! The mappings of a running process, and the way to their files.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use memmap2::MmapOptions;
use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, fstatfs};

use super::root::reopen_regular;
use super::{Process, Root};
use crate::core::model::Mapping;

const BELOW_LAYER_NUMBER: u64 = (1 << 48) - 1;

impl Mapping {
    /// Reads a line of `/proc/PID/maps`. procfs-core takes that file as UTF-8, and a path need not be.
    pub(super) fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |byte| *byte == b' ');
        let mut next = || std::str::from_utf8(fields.next()?).ok();
        let hex = |text: &str| u64::from_str_radix(text, 16).ok();
        let (start, end) = next()?.split_once('-')?;
        let (executable, offset) = (next()?.contains('x'), hex(next()?)?);
        let (major, minor) = next()?.split_once(':')?;
        Some(Self {
            range: hex(start)?..hex(end)?,
            offset,
            executable,
            device: (hex(major)? as u32, hex(minor)? as u32),
            inode: next()?.parse().ok()?,
            path: OsStr::from_bytes(fields.next().unwrap_or_default().trim_ascii_start()).into(),
        })
    }

    /// On overlayfs `stat` tells the inode of a file's origin, or puts its layer's number in the high bits (`ovl_getattr`
    /// in fs/overlayfs/inode.c). `maps` tells that of the layer's own file before Linux 6.8, and perf for longer.
    fn is_overlaid(&self, file: &File, process: Process) -> bool {
        if !fstatfs(file).is_ok_and(|facts| facts.filesystem_type() == OVERLAYFS_SUPER_MAGIC) {
            return false;
        }
        let inode_at = |process: Process, address: u64, path: Option<&Path>| {
            let there = process.mappings().ok()?.into_iter().find(|mapping| mapping.range.contains(&address))?;
            path.is_none_or(|path| path == there.path).then_some(there.inode)
        };
        // SAFETY: the mapping is never read.
        let Ok(own) = (unsafe { MmapOptions::new().len(1).map_copy_read_only(file) }) else { return false };
        let Some(inode) = inode_at(Process::current(), own.as_ptr() as u64, None) else { return false };
        inode & BELOW_LAYER_NUMBER == self.inode || Some(inode) == inode_at(process, self.range.start, Some(&self.path))
    }

    /// Opens the very file that is mapped, even if it has been deleted or replaced, and never another.
    pub fn open(&self, process: Process, root: Option<&Root>) -> Option<File> {
        // Devices are not compared: overlay file systems and btrfs report other ones than the mapping has.
        let same = |file: &File| {
            file.metadata().is_ok_and(|facts| facts.ino() == self.inode) || self.is_overlaid(file, process)
        };
        let by_link = |link: &str| reopen_regular(Root::handle(&process.path(link)).ok()?).ok().filter(same);
        let inside = |root: &Root| root.open_file(self.original_path()).ok().filter(same);
        by_link(&format!("map_files/{:x}-{:x}", self.range.start, self.range.end))
            .or_else(|| inside(root?))
            .or_else(|| by_link("exe"))
            // The path is ours for a chroot in our mount namespace, and maybe for a process that has ended.
            .or_else(|| inside(&Root::open(Path::new("/")).ok()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_keeps_its_spaces_and_loses_its_deleted_mark() {
        let mapping = Mapping::parse(b"7f00-7f80 r-xp 00001000 fe:01 42      /opt/my app/lib.so (deleted)").unwrap();
        assert_eq!((mapping.range.clone(), mapping.offset, mapping.inode), (0x7f00..0x7f80, 0x1000, 42));
        assert_eq!(mapping.original_path(), Path::new("/opt/my app/lib.so"));
        assert_eq!(Mapping::parse(b"10-20 rwxp 00000000 00:00 0 ").unwrap().path, Path::new(""));
    }
}
