//! What is being recorded, and how one knows that it has ended or come back.

use std::path::PathBuf;

use anyhow::Result;

use super::engines::Engines;
use crate::advice::Advice;
use crate::sample::Scope;
use crate::target::launch::Child;
use crate::target::{Pid, Process, cgroup, find};

pub struct Named {
    /// As it was asked for.
    word: String,
    /// What that stands for now, with its name. `None` once it has ended.
    process: Option<(Process, String)>,
}

impl Named {
    pub fn find(word: &str) -> Result<Self> {
        let process = find::process(word)?;
        Ok(Self { word: word.into(), process: Some((process, process.name().unwrap_or_default())) })
    }

    pub fn process(&self) -> Option<Process> {
        self.process.as_ref().map(|(process, _)| *process)
    }

    fn search(&mut self, engines: &mut Engines<'_>) -> Result<()> {
        let (Ok(found), sources) = (Self::find(&self.word), engines.sources.len()) else { return Ok(()) };
        engines.open_processes(found.process().as_slice()).inspect_err(|_| engines.sources.truncate(sources))?;
        *self = found;
        Ok(())
    }
}

pub enum Watched {
    Command(Child),
    Processes(Vec<Named>),
    /// With the identity of the one that is being sampled.
    Cgroup(PathBuf, Option<u64>),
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
                    if let Some((Process(pid), name)) = target.process.take_if(|(process, _)| !process.is_alive()) {
                        causes.push(format!("process {pid} ({name}) ended during the recording"));
                    }
                }
            }
            Self::Cgroup(dir, sampled) => {
                if sampled.take_if(|sampled| cgroup::identity(dir) != Some(*sampled)).is_some() {
                    causes.push(format!("the cgroup {} was removed during the recording", dir.display()));
                }
            }
            Self::All => {}
        }
        causes.into_iter().map(Advice::fact).collect()
    }

    /// Whether there is still something to record. A recording that `follows` waits for a name or a cgroup to return.
    pub fn goes_on(&mut self, follows: bool) -> bool {
        match self {
            Self::Command(child) => child.status().is_none(),
            Self::Processes(targets) => {
                targets.iter().any(|target| target.process.is_some() || follows && target.word.parse::<Pid>().is_err())
            }
            Self::Cgroup(_, sampled) => follows || sampled.is_some(),
            Self::All => true,
        }
    }

    /// Opens the sources for what has come back. What fails is tried again at the next call.
    pub fn search(&mut self, engines: &mut Engines<'_>) -> Result<()> {
        match self {
            Self::Processes(targets) => {
                let ended =
                    targets.iter_mut().filter(|target| target.process.is_none() && target.word.parse::<Pid>().is_err());
                ended.map(|target| target.search(engines)).fold(Ok(()), Result::and)
            }
            Self::Cgroup(dir, sampled @ None) => {
                let (Some(identity), sources) = (cgroup::identity(dir), engines.sources.len()) else { return Ok(()) };
                engines.open_scope(&Scope::Cgroup(dir.clone())).inspect_err(|_| engines.sources.truncate(sources))?;
                *sampled = Some(identity);
                Ok(())
            }
            _ => Ok(()),
        }
    }

    pub fn first_pid(&self) -> Pid {
        match self {
            Self::Command(child) => child.process().0,
            Self::Processes(targets) => targets.iter().find_map(Named::process).map_or(0, |process| process.0),
            _ => 0,
        }
    }
}
