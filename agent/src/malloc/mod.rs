//! Samples the allocator's calls by their bytes, through hooks in each library's table of imports.
//!
//! | File | Runs | Does |
//! |---|---|---|
//! | `calls`, `countdown` | in every call | picks the calls to sample |
//! | `session` | in a sampled call, and in the free of its block | writes to the sidecar |
//! | `journal`, `loader` | at the start, the end, and around `dlopen` | puts the hooks in and takes them out |
//! | `attached`, `preloaded` | once | begins and ends a session |
//!
//! What runs in a call of the allocator allocates nothing, waits for no lock and cannot panic. Our own library's
//! imports are never hooked, so it cannot recurse.
#![deny(clippy::indexing_slicing, clippy::panic)]

pub mod attached;
mod calls;
mod countdown;
mod journal;
mod loader;
mod preloaded;
mod session;

use std::ffi::c_int;

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, earlier: *mut c_int) -> c_int;
}

/// Runs `work` inside a call of the program's. It leaves `errno` as it was, and adds no cancellation point (pthreads(7)).
#[inline(always)]
fn unnoticed<T>(work: impl FnOnce() -> T) -> T {
    let mut cancel_state = 0;
    // SAFETY: both are the thread's own.
    let errno = unsafe {
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut cancel_state);
        *libc::__errno_location()
    };
    let result = work();
    // SAFETY: as above.
    unsafe {
        *libc::__errno_location() = errno;
        pthread_setcancelstate(cancel_state, &mut cancel_state);
    }
    result
}
