//! How a runtime brings a source of its own into a recording. What no driver takes is sampled by perf's copies.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::remedies::Remedy;
use crate::core::advice::Advice;
use crate::core::process::Process;
use crate::core::process::launch::{Child, Launch};
use crate::core::source::{Batch, FrameSize, Scope, Source};

/// What has been opened, and not yet handed on.
#[derive(Default)]
pub struct Opened {
    pub sources: Vec<Box<dyn Source>>,
    pub notes: Vec<Advice>,
    /// The processes that are sampled from the start.
    pub present: Vec<Process>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Takeover {
    /// The driver will release the command, and open all of its sources.
    Yes,
    No,
}

pub trait Driver {
    /// Looks at a command that is about to start, and may add to it.
    fn prepare(&mut self, command: &mut Launch, opened: &mut Opened) -> Result<Takeover>;

    /// Lets a command that it has taken over run, and returns once that is being sampled.
    fn launch(&mut self, command: &mut Child, gives_up: &dyn Fn() -> bool, opened: &mut Opened) -> Result<()>;

    /// Opens the sources for those of the processes that it wants, and returns the others.
    fn attach(&mut self, processes: &[Process], opened: &mut Opened) -> Result<Vec<Process>>;

    /// Has its say on a scope that is left to perf's copies, and tells what it knows of the frames there.
    fn review(&mut self, scope: &Scope, opened: &mut Opened) -> Result<FrameSize>;

    /// Sees each batch before the pipeline does, and may open sources for the processes that it tells of.
    fn observe(&mut self, batch: &Batch, opened: &mut Opened);

    /// Opens the sources for what a command has started. It is called after each batch.
    fn follow(&mut self, command: Process, opened: &mut Opened);

    /// How often [`Self::follow`] must be called, though there is no batch.
    fn heartbeat(&self) -> Option<Duration>;

    /// Whether the recording must end, though its target has not.
    fn wants_end(&self) -> bool;

    /// What could still be done for the stacks of this recording.
    fn remedy(&self) -> Arc<dyn Remedy>;
}
