//! Two tests run at a time, however many threads the harness has. One that needs the machine to itself lets the others
//! pass, so with spare threads several of its kind gather, and the machine is emptied once for them all.

use std::sync::{Condvar, Mutex};

const PLACES: usize = 2;
static FREE: Mutex<usize> = Mutex::new(PLACES);
static FREED: Condvar = Condvar::new();

pub struct Places(usize);

fn take(wanted: usize) -> Places {
    *FREED.wait_while(FREE.lock().unwrap(), |free| *free < wanted).unwrap() -= wanted;
    Places(wanted)
}

impl Drop for Places {
    fn drop(&mut self) {
        *FREE.lock().unwrap() += self.0;
        FREED.notify_all();
    }
}

/// Every test starts with this, or with [`alone`].
pub fn shared() -> Places {
    take(1)
}

/// For a test whose truth holds only if its threads get a CPU when they wake.
pub fn alone() -> Places {
    take(PLACES)
}
