//! The end of a session.

use std::time::Duration;

use anyhow::Result;

use crate::core::advice::Advice;
use crate::core::model::Pid;
use crate::core::pipeline::Summary;
use crate::core::profile::Profile;
use crate::core::source::{Batch, Controls, Mark};

/// Where the profiles go.
pub trait Sink {
    /// Sampling has begun. The pid is that of the first target, or 0.
    fn started(&mut self, _pid: Pid, _notes: &[Advice], _controls: &Controls) {}

    /// How often it is to hear of the progress, though nothing happens. The controls are looked at as often.
    fn heartbeat(&self) -> Option<Duration> {
        None
    }

    /// Sees each batch before the pipeline does.
    fn observe(&mut self, _batch: &Batch) {}

    fn progress(&mut self, _summary: &Summary) {}

    fn deliver(&mut self, profile: Profile, summary: Summary, mark: Mark) -> Result<()>;
}
