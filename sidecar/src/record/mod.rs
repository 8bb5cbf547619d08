//! A recording: it chooses sources for the events and the targets, and weaves their samples into profiles.

mod engines;
mod naming;
mod options;
mod plan;
mod session;
mod signals;
mod summary;
mod tracked;
mod weaver;

pub use options::{Engine, Options, Target};
pub use plan::{OWN_EVENTS, Plan};
pub use session::{Sink, run};
pub use summary::Summary;
pub use weaver::{Detail, Origin, Tap, Weaver};
