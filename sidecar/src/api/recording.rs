//! Recording, for a program that has its own threads and signals.

use std::time::Duration;

use anyhow::{Context, Result};

use super::{Error, Profile};
use crate::core::advice::refuse;
use crate::core::model::Preferences;
use crate::core::pipeline::{Detail, Summary};
use crate::core::session::{self, Options, Plan, SignalHandling, Sink, Target, ThisHost};
use crate::core::source::Mark;

/// What to record, as `stackweave record -p` does.
#[derive(Clone, Debug)]
#[must_use]
pub struct Recording {
    options: Options,
}

struct Keep(Option<crate::core::profile::Profile>);

impl Sink for Keep {
    fn deliver(&mut self, profile: crate::core::profile::Profile, _: Summary, _: Mark) -> Result<()> {
        self.0 = Some(profile);
        Ok(())
    }
}

impl Recording {
    /// Of these processes and all that they start, for `duration` or until they have ended.
    pub fn new(pids: impl IntoIterator<Item = u32>, duration: Duration) -> Self {
        let target = Target::Processes(pids.into_iter().map(|pid| pid.to_string()).collect());
        let preferences = Preferences { lines: true, source_maps: true, cross_check: false };
        let detail = Detail { preferences, threads: true, timeline: true, ..Detail::default() };
        Self { options: Options { target, duration: Some(duration), detail, ..Options::default() } }
    }

    /// Adds an event that `stackweave list` shows. With none, it is `cpu`.
    pub fn event(mut self, name: impl Into<String>) -> Self {
        self.options.events.push(name.into());
        self
    }

    /// Samples a second. The default is 99.
    pub fn frequency(mut self, hertz: u32) -> Self {
        self.options.frequency = Some(hertz.into());
        self
    }

    /// Returns at the end of the recording. It raises this process's limit on descriptors to the hard one, and handles
    /// no signal.
    pub fn run(&self) -> Result<Profile, Error> {
        self.record().map_err(Error::of)
    }

    fn record(&self) -> Result<Profile> {
        if matches!(&self.options.target, Target::Processes(pids) if pids.is_empty()) {
            refuse!("there is no process to record", "give at least one pid");
        }
        if self.options.frequency == Some(0) {
            refuse!("a frequency of 0 gives no samples", "give at least 1");
        }
        let mut kept = Keep(None);
        session::run(&self.options, &Plan::new(&self.options, &ThisHost)?, SignalHandling::Leave, &mut kept)?;
        Ok(Profile::recorded(kept.0.context("the recording gave no profile")?))
    }
}
