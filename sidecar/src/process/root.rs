//! The file system as a target sees it. No link, planted or not, leads out of it.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Component, Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, open, openat, openat2, readlinkat};
use nix::sys::stat::Mode;

pub struct Root(File);

const HANDLE: OFlag = OFlag::O_PATH.union(OFlag::O_CLOEXEC);

/// Opening a FIFO could hang, and opening a device could act on it, so the type is checked on a bare handle.
pub(super) fn reopen_regular(handle: File) -> io::Result<File> {
    if !handle.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    // O_NONBLOCK keeps a lease on the file from holding us up.
    Ok(open(&Root::path_of(&handle), OFlag::O_RDONLY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK, Mode::empty())?.into())
}

impl Root {
    pub fn open(dir: &Path) -> io::Result<Self> {
        Self::handle(dir).map(Self)
    }

    pub(super) fn handle(path: &Path) -> io::Result<File> {
        Ok(open(path, HANDLE, Mode::empty())?.into())
    }

    /// A path that names exactly the file behind `handle`, for as long as that is open.
    pub fn path_of(handle: &File) -> PathBuf {
        format!("/proc/self/fd/{}", handle.as_raw_fd()).into()
    }

    /// An `O_PATH` handle for a file of any type.
    pub fn resolve(&self, path: &Path) -> io::Result<File> {
        let how =
            OpenHow::new().flags(HANDLE).resolve(ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS);
        match openat2(&self.0, path, how) {
            Err(Errno::ENOSYS | Errno::EPERM | Errno::EAGAIN) => self.resolve_by_steps(path),
            handle => Ok(handle?.into()),
        }
    }

    /// Opens a regular file for reading.
    pub fn open_file(&self, path: &Path) -> io::Result<File> {
        reopen_regular(self.resolve(path)?)
    }

    /// Opens a regular file of our own file system.
    pub(crate) fn open_own_file(path: &Path) -> io::Result<File> {
        Self::open(Path::new("/"))?.open_file(path)
    }

    /// For kernels before 5.6, and seccomp profiles that do not know `openat2`.
    fn resolve_by_steps(&self, path: &Path) -> io::Result<File> {
        let reversed = |path: &Path| -> Vec<OsString> {
            path.components()
                .rev()
                .filter(|part| *part != Component::CurDir)
                .map(|part| part.as_os_str().into())
                .collect()
        };
        let (mut ahead, mut trail, mut links) = (reversed(path), Vec::<File>::new(), 0);
        while let Some(part) = ahead.pop() {
            if part == "/" {
                trail.clear();
            } else if part == ".." {
                trail.pop();
            } else {
                let dir = trail.last().unwrap_or(&self.0);
                let handle: OwnedFd = openat(dir, part.as_os_str(), HANDLE | OFlag::O_NOFOLLOW, Mode::empty())?;
                let handle = File::from(handle);
                if !handle.metadata()?.is_symlink() {
                    trail.push(handle);
                } else if links < 40 {
                    links += 1;
                    ahead.extend(reversed(Path::new(&readlinkat(&handle, "")?)));
                } else {
                    return Err(Errno::ELOOP.into());
                }
            }
        }
        trail.pop().map_or_else(|| self.0.try_clone(), Ok)
    }
}

#[cfg(test)]
mod tests {
    use std::io::read_to_string;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_stay_inside_and_special_files_are_refused() {
        let dir = tempfile::tempdir().unwrap();
        let jail = dir.path().join("jail");
        std::fs::create_dir_all(jail.join("tmp")).unwrap();
        std::fs::write(dir.path().join("secret"), "outside").unwrap();
        std::fs::write(jail.join("secret"), "inside").unwrap();
        symlink("../../secret", jail.join("tmp/up")).unwrap();
        symlink(dir.path().join("secret"), jail.join("tmp/absolute")).unwrap();
        symlink("loop", jail.join("tmp/loop")).unwrap();
        nix::unistd::mkfifo(&jail.join("tmp/fifo"), Mode::S_IRWXU).unwrap();
        let root = Root::open(&jail).unwrap();
        for resolve in [Root::resolve, Root::resolve_by_steps] {
            let read =
                |path: &str| resolve(&root, Path::new(path)).and_then(reopen_regular).and_then(read_to_string).ok();
            assert_eq!(read("/tmp/up").as_deref(), Some("inside"));
            assert_eq!([read("/tmp/absolute"), read("/tmp/loop"), read("/tmp/fifo")], [None, None, None]);
        }
    }
}
