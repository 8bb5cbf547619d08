//! Samples the allocator's calls by their bytes, through hooks in each library's table of imports.
//!
//! | File | Runs | Does |
//! |---|---|---|
//! | `calls`, `countdown` | in every call | picks the calls to sample |
//! | `session` | in a sampled call, and in the free of its block | writes to the sidecar |
//! | `imports`, `journal`, `loader` | at the start, the end, and around `dlopen` | puts the hooks in and takes them out |
//! | `attached`, `preloaded` | once | begins and ends a session |
//!
//! What runs in a call of the allocator allocates nothing, waits for no lock and cannot panic. Our own library's
//! imports are never hooked, so it cannot recurse.
#![deny(clippy::indexing_slicing, clippy::panic)]

pub mod attached;
mod calls;
mod countdown;
mod imports;
mod journal;
mod loader;
mod preloaded;
mod session;

/// Runs `work`, and leaves `errno` as it was.
#[inline(always)]
fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: each thread has its own.
    let errno = unsafe { &raw mut *libc::__errno_location() };
    // SAFETY: as above.
    let kept = unsafe { errno.read() };
    let result = work();
    // SAFETY: as above.
    unsafe { errno.write(kept) };
    result
}
