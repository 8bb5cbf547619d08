//! What is being recorded, and how one knows that it has ended or come back.

use std::path::PathBuf;

use anyhow::Result;

use super::sources::Sources;
use crate::core::advice::Advice;
use crate::core::model::Pid;
use crate::core::process::launch::Child;
use crate::core::process::{Process, cgroup, find};
use crate::core::source::Scope;

pub struct NamedProcess {
    /// As it was asked for.
    word: String,
    /// What that stands for now. `None` once it has ended.
    pub process: Option<Process>,
    name: String,
}

impl NamedProcess {
    pub fn find(word: &str) -> Result<Self> {
        let process = find::process(word)?;
        Ok(Self { word: word.into(), process: Some(process), name: process.name().unwrap_or_default() })
    }

    /// A name can stand for another process later, and a pid cannot.
    fn may_return(&self) -> bool {
        self.word.parse::<Pid>().is_err()
    }

    fn search(&mut self, sources: &mut Sources<'_>) -> Result<()> {
        if self.process.is_none()
            && self.may_return()
            && let Ok(found) = Self::find(&self.word)
        {
            let processes = sources.with_children(found.process.as_slice());
            sources.all_or_none(|sources| sources.attach(&processes))?;
            *self = found;
        }
        Ok(())
    }
}

pub enum Watched {
    Command(Child),
    Processes(Vec<NamedProcess>),
    Cgroup {
        dir: PathBuf,
        /// The identity of the one that is being sampled.
        sampled: Option<u64>,
    },
    All,
}

impl Watched {
    /// Tells of the targets that have ended since the last call, and of a command that has failed.
    pub fn departures(&mut self) -> Vec<Advice> {
        let mut causes = Vec::new();
        match self {
            Self::Command(child) => causes.extend(child.failure().map(|how| format!("the command {how}"))),
            Self::Processes(targets) => {
                for target in targets {
                    if let Some(Process(pid)) = target.process.take_if(|process| !process.is_alive()) {
                        causes.push(format!("process {pid} ({}) ended during the recording", target.name));
                    }
                }
            }
            Self::Cgroup { dir, sampled } => {
                if sampled.take_if(|sampled| cgroup::identity(dir) != Some(*sampled)).is_some() {
                    causes.push(format!("the cgroup {} was removed during the recording", dir.display()));
                }
            }
            Self::All => {}
        }
        causes.into_iter().map(Advice::fact).collect()
    }

    /// Whether any of it is there now.
    pub fn is_present(&mut self) -> bool {
        match self {
            Self::Command(child) => child.status().is_none(),
            Self::Processes(targets) => targets.iter().any(|target| target.process.is_some()),
            Self::Cgroup { sampled, .. } => sampled.is_some(),
            Self::All => true,
        }
    }

    /// The processes whose ends matter.
    pub fn processes(&self) -> Vec<Process> {
        match self {
            Self::Command(child) => vec![child.process()],
            Self::Processes(targets) => targets.iter().filter_map(|target| target.process).collect(),
            Self::Cgroup { .. } | Self::All => Vec::new(),
        }
    }

    /// Whether any of it has ended, and could come back.
    pub fn is_missing(&self) -> bool {
        match self {
            Self::Processes(targets) => targets.iter().any(|target| target.process.is_none() && target.may_return()),
            Self::Cgroup { sampled, .. } => sampled.is_none(),
            Self::Command(_) | Self::All => false,
        }
    }

    pub fn may_return(&self) -> bool {
        match self {
            Self::Processes(targets) => targets.iter().any(NamedProcess::may_return),
            Self::Cgroup { .. } => true,
            Self::Command(_) | Self::All => false,
        }
    }

    pub fn has_failed(&mut self) -> bool {
        if let Self::Command(child) = self { child.failure().is_some() } else { false }
    }

    /// Opens the sources for what has come back. What fails is tried again at the next call.
    pub fn search(&mut self, sources: &mut Sources<'_>) -> Result<()> {
        match self {
            Self::Processes(targets) => {
                let mut outcome = Ok(());
                for target in targets {
                    outcome = outcome.and(target.search(sources));
                }
                outcome
            }
            Self::Cgroup { dir, sampled: sampled @ None } => {
                if let Some(identity) = cgroup::identity(dir) {
                    sources.all_or_none(|sources| sources.open_scope(&Scope::Cgroup(dir.clone())))?;
                    *sampled = Some(identity);
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }

    pub fn first_pid(&self) -> Pid {
        match self {
            Self::Command(child) => child.process().0,
            Self::Processes(targets) => targets.iter().find_map(|target| target.process).map_or(0, |process| process.0),
            Self::Cgroup { .. } | Self::All => 0,
        }
    }
}
