//! A recording as a whole: a pure [`Plan`] from the options and the host's facts, then its sources, then the run.
//! The reading of a file and the dump of a process's threads drive the same pipeline.

mod calls;
mod children;
mod core_dump;
mod dump;
mod flight;
mod halts;
mod host;
pub mod input;
mod options;
mod plan;
mod run;
mod signals;
mod sink;
mod sources;
mod watched;

pub use core_dump::dump_core;
pub use dump::{ThreadDump, ThreadState, dump_threads, runtimes_of};
pub use host::ThisHost;
pub use options::{Capture, Options, Rule, Target};
pub use plan::{OWN_EVENTS, Plan, is_own_event};
pub use run::{SignalHandling, run};
pub use signals::Relay;
pub use sink::Sink;
