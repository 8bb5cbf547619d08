//! Hooks in a JVM, for as long as a sidecar's connection lasts. A thread of ours puts them in and takes them out.

use std::fs::File;
use std::sync::Once;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use stackweave_wire::control::Notice;
use stackweave_wire::malloc::Settings;

use super::{countdown, journal, loader, preloaded, session};
use crate::control::Connection;
use crate::stack_bounds::StackBounds;

/// Milliseconds between looks for libraries that were loaded past the hooks.
const TICK: u16 = 100;
/// The last session's thread may still be taking its hooks out.
const TRIES: u32 = 500;

static IS_SERVING: AtomicBool = AtomicBool::new(false);

fn try_for_a_while(mut attempt: impl FnMut() -> bool) -> bool {
    (0..TRIES).any(|_| {
        let has_worked = attempt();
        if !has_worked {
            std::thread::sleep(Duration::from_millis(1));
        }
        has_worked
    })
}

fn begin(settings: Settings, file: &File) -> Result<(), String> {
    static FORKS: Once = Once::new();
    loader::find_originals(false)?;
    FORKS.call_once(preloaded::follow_forks);
    session::forget_earlier();
    session::begin(file, settings, StackBounds::discover()).map_err(|error| error.to_string())?;
    countdown::run_all_out();
    loader::hook_all();
    Ok(())
}

fn run(connection: &Connection, settings: Settings, file: File) {
    if let Err(cause) = begin(settings, &file) {
        return connection.send(&Notice::Failed(cause));
    }
    drop(file);
    connection.send(&Notice::Accepted { late: true, keeps_map: false });
    while session::is_active() && !connection.is_closed_within(TICK) {
        loader::hook_new_libraries();
    }
    session::with(session::Session::quit);
    try_for_a_while(journal::try_restore);
    try_for_a_while(session::try_drop);
}

pub fn serve(connection: Connection, settings: Settings, file: File) {
    let _ = std::thread::Builder::new().name("stackweave-mem".into()).spawn(move || {
        if !try_for_a_while(|| !IS_SERVING.swap(true, SeqCst)) {
            return connection.send(&Notice::Busy);
        }
        run(&connection, settings, file);
        IS_SERVING.store(false, SeqCst);
    });
}
