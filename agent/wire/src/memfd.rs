//! Files in memory, which the beacon and the ring are made of.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::FromRawFd;

/// It can be sealed. glibc before 2.27 has no wrapper for this call.
pub fn create(name: &str) -> io::Result<File> {
    named(&CString::new(name)?)
}

pub(crate) fn named(name: &CStr) -> io::Result<File> {
    // SAFETY: the name is a C string, and a result that is not negative is a new descriptor.
    unsafe {
        match libc::syscall(libc::SYS_memfd_create, name.as_ptr(), libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING) {
            ..0 => Err(io::Error::last_os_error()),
            fd => Ok(File::from_raw_fd(fd as i32)),
        }
    }
}
