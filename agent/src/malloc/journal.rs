//! The words that have been overwritten, so that they can be put back with no help from the dynamic linker. Its locks
//! must not be taken inside the allocator, which is where a process with no thread of ours learns of the end.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use crate::handler::now;

const MAX_ENTRIES: usize = 1 << 15;
/// Nanoseconds for which the journal is waited for.
const LONGEST_WAIT: u64 = 2_000_000_000;

/// A word of a library that holds a function's address.
#[derive(Clone, Copy)]
pub struct Import {
    pub place: usize,
    /// Whether the dynamic linker has made its page read-only.
    pub is_protected: bool,
    pub original: usize,
    pub hook: usize,
}

static ENTRIES: [[AtomicUsize; 4]; MAX_ENTRIES] = [const { [const { AtomicUsize::new(0) }; _] }; _];
static LENGTH: AtomicUsize = AtomicUsize::new(0);
static IS_HELD: AtomicBool = AtomicBool::new(false);
/// The calls of `dlclose` that are under way.
static CLOSING: AtomicUsize = AtomicUsize::new(0);

/// The right to write to the libraries and to the journal.
pub struct Journal(());

impl Drop for Journal {
    fn drop(&mut self) {
        IS_HELD.store(false, SeqCst);
    }
}

impl Import {
    /// Other threads may call through it meanwhile.
    ///
    /// # Safety
    /// Its library stays loaded, and has been relocated.
    pub unsafe fn set(&self, value: usize, _: &Journal) {
        // SAFETY: the word lies in a page of data, which gets its protection back.
        unsafe {
            let size = libc::getauxval(libc::AT_PAGESZ) as usize;
            let page = (self.place & !size.wrapping_sub(1)) as *mut libc::c_void;
            if self.is_protected && libc::mprotect(page, size, libc::PROT_READ | libc::PROT_WRITE) != 0 {
                return;
            }
            AtomicUsize::from_ptr(self.place as *mut usize).store(value, SeqCst);
            if self.is_protected {
                libc::mprotect(page, size, libc::PROT_READ);
            }
        }
    }

    /// The C library unloads some libraries past our hook on `dlclose`, so the page may be gone.
    fn is_still_hooked(&self) -> bool {
        // SAFETY: a futex's wait for a value that the word does not have fails with EAGAIN only if it can be read.
        unsafe {
            *libc::__errno_location() = 0;
            let no_time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
            let operation = libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG;
            libc::syscall(libc::SYS_futex, self.place, operation, !self.hook as u32, &no_time);
            *libc::__errno_location() == libc::EAGAIN && (self.place as *const usize).read_volatile() == self.hook
        }
    }
}

impl Journal {
    pub fn try_hold() -> Option<Self> {
        (!IS_HELD.swap(true, SeqCst)).then(|| Self(()))
    }

    /// Never from inside the allocator.
    pub fn hold() -> Option<Self> {
        let deadline = now() + LONGEST_WAIT;
        loop {
            let held = Self::try_hold();
            if held.is_some() || now() > deadline {
                return held;
            }
            std::thread::sleep(Duration::from_micros(100));
        }
    }

    pub fn clear(&self) {
        LENGTH.store(0, Relaxed);
    }

    /// Tells whether there was room.
    pub fn add(&self, import: Import) -> bool {
        let Some([place, is_protected, original, hook]) = ENTRIES.get(LENGTH.load(Relaxed)) else { return false };
        place.store(import.place, Relaxed);
        is_protected.store(import.is_protected.into(), Relaxed);
        original.store(import.original, Relaxed);
        hook.store(import.hook, Relaxed);
        LENGTH.fetch_add(1, Relaxed);
        true
    }
}

/// Runs `unload` while nothing is put back.
pub fn while_unloading<T>(unload: impl FnOnce() -> T) -> T {
    CLOSING.fetch_add(1, SeqCst);
    drop(super::unnoticed(Journal::hold));
    let result = unload();
    CLOSING.fetch_sub(1, SeqCst);
    result
}

/// For a journal that was held across a fork.
pub fn release_after_fork() {
    IS_HELD.store(false, SeqCst);
}

/// Takes all hooks out, and tells whether it could do so without waiting.
pub fn try_restore() -> bool {
    if LENGTH.load(Relaxed) == 0 && !IS_HELD.load(SeqCst) {
        return true;
    }
    let Some(journal) = Journal::try_hold().filter(|_| CLOSING.load(SeqCst) == 0) else { return false };
    // A new session may have begun since the caller has looked.
    if super::session::is_active() {
        return true;
    }
    for entry in ENTRIES.iter().take(LENGTH.load(Relaxed)) {
        let [place, is_protected, original, hook] = entry.each_ref().map(|word| word.load(Relaxed));
        let import = Import { place, is_protected: is_protected != 0, original, hook };
        if import.is_still_hooked() {
            // SAFETY: it has our hook, and no `dlclose` is under way.
            unsafe { import.set(original, &journal) };
        }
    }
    journal.clear();
    true
}
