//! A recording: it chooses sources for the events and the targets, and weaves their samples into profiles.

mod causes;
mod engines;
mod glance;
mod lobby;
mod naming;
mod options;
mod plan;
mod session;
mod signals;
mod summary;
mod tracked;
mod watched;
mod weaver;

pub(crate) use causes::Circumstances;
pub use engines::agent_of;
pub use glance::{Glance, glance, runtime_of};
pub use options::{Engine, Options, Target};
pub use plan::{OWN_EVENTS, Plan};
pub use session::{Sink, run};
pub use signals::Relay;
pub use summary::Summary;
pub use weaver::{Detail, Origin, Tap, Weaver};
