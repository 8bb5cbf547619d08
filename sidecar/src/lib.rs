//! A Linux profiler that shows Java, JavaScript, Python, Go, other JIT code, native code and the kernel in one stack.
//!
//! [`Recording`] samples running processes. [`Profile`] holds the result, reads the files of stackweave, perf, pprof and
//! jstack, and writes every format that the command does.
//!
//! ```
//! use std::process::Command;
//! use std::time::Duration;
//!
//! use stackweave::{Profile, Recording};
//!
//! # let dir = tempfile::tempdir()?;
//! # let file = dir.path().join("busy.pb.gz");
//! let mut busy = Command::new("sh").args(["-c", "while :; do :; done"]).spawn()?;
//! let recorded = Recording::new([busy.id()], Duration::from_secs(1)).frequency(999).run();
//! busy.kill()?;
//! busy.wait()?;
//! recorded?.write(&file)?;
//!
//! let profile = Profile::read(&file)?;
//! let heaviest = profile.stacks().max_by_key(|stack| stack.weight).ok_or("no samples")?;
//! assert_eq!((heaviest.event, heaviest.process), ("cpu", "sh"));
//! for frame in heaviest.frames {
//!     println!("{}", frame.name);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The modules are the paths of version 0.1.0. They keep working, but get no new features.

mod api;
mod released;
#[cfg(feature = "testing")]
pub mod testing;
#[cfg(all(test, not(feature = "testing")))]
#[allow(unused, reason = "the project's tools use the rest")]
mod testing;

pub use api::{Error, Frame, Profile, Recording, Stack};
pub use released::*;

/// The stages, in the order in which they may import each other: each knows only those above it.
///
/// They stand in a module of their own because the released paths have taken some of their names at the top.
#[path = "."]
mod core {
    pub mod text;

    pub mod advice;

    pub mod http;

    pub mod model;

    pub mod arch;

    pub mod process;

    pub mod source;

    pub mod unwind;

    pub mod symbol;

    pub mod profile;

    pub mod runtime;

    pub mod format;

    pub mod export;

    pub mod pipeline;

    pub mod session;

    pub mod cli;
}

/// Property tests give the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
