//! A recording: it chooses sources for the events and the targets, and weaves their samples into profiles.

mod engines;
mod glance;
mod naming;
mod options;
mod plan;
mod session;
mod signals;
mod summary;
mod tracked;
mod weaver;

pub use engines::agent_of;
pub use glance::{Glance, glance, runtime_of};
pub use options::{Engine, Options, Target};
pub use plan::{OWN_EVENTS, Plan};
pub use session::{Sink, run};
pub use signals::Relay;
pub use summary::Summary;
pub use weaver::{Detail, Origin, Tap, Weaver};
