//! Wakes the pump from another thread, or from a signal's handler.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use nix::sys::eventfd::{EfdFlags, EventFd};

#[derive(Clone)]
pub struct Bell(Arc<EventFd>);

impl Bell {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?)))
    }

    /// The pump looks at its controls, and sends a batch even if that is empty. It is only a `write`.
    pub fn ring(&self) {
        // It fails only while the bell is ringing already.
        let _ = self.0.write(1);
    }

    pub(super) fn silence(&self) {
        let _ = self.0.read();
    }

    pub(super) fn waker(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
