//! A stretch of a process's memory, and the file behind it.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::Address;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub range: Range<Address>,
    pub offset: u64,
    pub executable: bool,
    pub device: (u32, u32),
    pub inode: u64,
    pub path: PathBuf,
}

impl Mapping {
    /// The path without the kernel's mark for a file that has been deleted.
    pub fn original_path(&self) -> &Path {
        let bytes = self.path.as_os_str().as_bytes();
        Path::new(OsStr::from_bytes(bytes.strip_suffix(b" (deleted)").unwrap_or(bytes)))
    }

    pub fn file_name(&self) -> String {
        self.original_path().file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Generated code may lie in shared memory, which has a name too.
    pub fn is_ordinary_file(&self) -> bool {
        let path = self.path.as_os_str().as_bytes();
        self.path.is_absolute()
            && !["//anon", "/memfd:", "/dev/", "/anon_", "/SYSV"].iter().any(|start| path.starts_with(start.as_bytes()))
    }

    pub fn is_vdso(&self) -> bool {
        self.path.as_os_str() == "[vdso]"
    }

    pub(crate) fn is_vsyscall(&self) -> bool {
        self.path.as_os_str().as_bytes().starts_with(b"[vsyscall")
    }

    /// Whether an ELF file may lie behind it.
    pub(crate) fn may_be_elf(&self) -> bool {
        self.inode != 0 || self.path.is_absolute() && !self.path.starts_with("//anon") || self.is_vdso()
    }
}
