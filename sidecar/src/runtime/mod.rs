//! The runtimes, each in a folder with all that is its own, and the seam by which the stages reach them.
//!
//! | Trait | One for each | Does |
//! |---|---|---|
//! | [`Runtime`] | kind of runtime | detection, launch flags, the spelling of names |
//! | [`Instance`] | runtime in a process | walks and names its frames and threads |
//! | [`Driver`] | recording, if the runtime has a source of its own | chooses and opens that source |

mod bun;
pub mod bundle;
mod deno;
mod driver;
mod go;
pub mod hotspot;
mod instance;
pub mod malloc;
pub mod matching;
mod options;
pub mod own_frames;
mod python;
mod remedies;
pub mod spelling;
mod unsupported;
pub mod v8;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;

pub use self::driver::{Driver, Opened, Takeover};
pub use self::instance::{Agreement, Durability, Findings, Host, Instance, PerfMapUse, Status};
pub use self::options::{OwnSettings, Settings};
pub use self::remedies::{Remedies, Remedy};
pub use self::unsupported::{cure_for_unmapped, starts_thread};
use crate::core::advice::Advice;
use crate::core::model::{Frame, Kind, Mapping, Preferences};
use crate::core::process::Process;
use crate::core::process::core_file::CoreProcess;
use crate::core::process::launch::Launch;
use crate::core::source::{AllocationProbe, HaltProbes, Probes, Scope, Source, Timed};

/// Where two claim a frame, the earlier gets it.
pub const RUNTIMES: &[&dyn Runtime] = &[&hotspot::HotSpot, &go::Go, &python::Python, &v8::V8, &deno::Deno, &bun::Bun];

/// Picks the waits for locks out of all waits.
pub const LOCK_WAITS: &dyn WaitSelector = &hotspot::locks::ParksForLocks;

pub trait Runtime: Sync {
    /// As its users call it.
    fn name(&self) -> &'static str;

    /// Recognises the runtime in a file that a process has mapped.
    fn detect(&self, host: &Host<'_>) -> Option<Box<dyn Instance>>;

    /// Whether a command is the runtime's own program. Such a one gets nothing that is meant for another runtime.
    fn is_command(&self, _command: &Launch) -> bool {
        false
    }

    /// Adds what makes the runtime easier to follow to a command that is about to start.
    fn prepare(&self, _command: &mut Launch) -> Result<()> {
        Ok(())
    }

    /// Bounds what [`Self::prepare`] has caused, in a command that outlasts its recording. It is called now and then.
    fn tend(&self, _command: Process) {}

    /// Reads a name that the runtime has written to a perf map.
    fn parse_jit_name(&self, _name: &str) -> Option<Frame> {
        None
    }

    /// The contents of a library that we have loaded into the runtime, whose file may be gone.
    fn own_library(&self, _mapping: &Mapping) -> Option<&'static [u8]> {
        None
    }

    /// Gives a sample for each of a process's tasks that no thread carries now, and notes on those that it cannot.
    fn dump_tasks(&self, _process: Process, _take: &mut dyn FnMut(Timed)) {}

    /// The same for a core file.
    fn dump_tasks_of_core(&self, _core: &CoreProcess, _take: &mut dyn FnMut(Timed)) {}

    /// Whether it is the one to serve `-e alloc` for a command. If none is, the drivers are left to.
    fn samples_allocations_of(&self, _command: &Launch) -> bool {
        false
    }

    fn open_allocations(&self, _: &mut Launch, _: AllocationProbe, _: Preferences) -> Result<Option<Box<dyn Source>>> {
        Ok(None)
    }

    /// What would give the allocations of a running process of its own, if that has to be started for it.
    fn cure_for_allocations(&self, _process: Process) -> Option<&'static str> {
        None
    }

    /// Whether a running process is its own, and has halts of a kind that is wanted.
    fn has_halts(&self, _process: Process, _probes: &HaltProbes) -> bool {
        false
    }

    /// A source of the halts of its processes in a scope, which sets the flag once it has found one of those.
    fn watch_halts(&self, _: HaltProbes, _: &Scope, _has_found: &Arc<AtomicBool>) -> Result<Option<Box<dyn Source>>> {
        Ok(None)
    }

    /// The starts of the names of the native functions that collect its garbage while the program stands still.
    fn collectors(&self) -> &'static [&'static str] {
        &[]
    }

    fn driver(&self, _probes: &Probes, _settings: &Settings, _preferences: Preferences) -> Option<Box<dyn Driver>> {
        None
    }
}

/// Tells a kind of wait by its stack.
pub trait WaitSelector: Sync {
    /// What was waited for, to stand on top of the stack. `None` for any other wait.
    fn awaited(&self, innermost_first: &mut dyn Iterator<Item = &Frame>) -> Option<Frame>;

    /// Whether a frame of such a wait is shown.
    fn shows(&self, frame: &Frame) -> bool;

    /// What is missed where waits cannot be sampled.
    fn loss_without_waits(&self) -> &'static str;
}

/// The name of the runtime whose own program a command is.
pub fn of_command(command: &Launch) -> Option<&'static str> {
    RUNTIMES.iter().find(|runtime| runtime.is_command(command)).map(|runtime| runtime.name())
}

pub fn cure_for_allocations(process: Process) -> Option<&'static str> {
    RUNTIMES.iter().find_map(|runtime| runtime.cure_for_allocations(process))
}

/// The refusal of a target that has none of the halts that are wanted.
pub fn without_halts(who: &str, probes: &HaltProbes) -> Advice {
    let cure = "-e wall shows where any program's time goes, and the page's heat map when";
    match probes.stalls {
        Some(_) => Advice::new(
            format!("{who} has neither Node's event loop nor a JVM's safepoints, so its stalls cannot be told"),
            cure,
        ),
        None => Advice::new(format!("{who} has no safepoints: -e ttsp needs a HotSpot JVM"), cure),
    }
}

/// The frame for a name in a perf map or a jitdump file.
pub fn jit_frame(name: &str) -> Frame {
    RUNTIMES.iter().find_map(|runtime| runtime.parse_jit_name(name)).unwrap_or_else(|| Frame::new(name, Kind::Jit))
}

/// The frame for a call in a thread dump.
pub fn dumped_frame(call: &str) -> Option<Frame> {
    hotspot::names::from_thread_dump(call)
}
