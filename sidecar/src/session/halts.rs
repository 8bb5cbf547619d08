//! Opens the runtimes' sources of stalls and safepoints, and refuses a target that has neither.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;

use crate::core::advice::Advice;
use crate::core::process::Process;
use crate::core::process::launch::Launch;
use crate::core::runtime::{self, Opened, RUNTIMES};
use crate::core::source::{HaltProbes, Scope};
use crate::core::symbol::Elf;

/// A program that has none of these can neither start another nor load a runtime.
const STARTERS: [&str; 6] = ["exec", "spawn", "system", "popen", "dlopen", "JNI_"];

pub struct Halts {
    probes: HaltProbes,
    /// The runtime whose own program the command is.
    of_command: Option<&'static str>,
    has_found: Arc<AtomicBool>,
}

impl Halts {
    pub fn new(probes: HaltProbes) -> Self {
        Self { probes, of_command: None, has_found: Arc::default() }
    }

    pub fn prepare(&mut self, command: &Launch) -> Result<()> {
        self.of_command = runtime::of_command(command);
        let is_alone =
            File::open(&command.program).ok().and_then(Elf::open).is_some_and(|file| file.imports_none_of(&STARTERS));
        if self.of_command.is_none() && is_alone {
            return Err(runtime::without_halts(&format!("`{}`", command.program.display()), &self.probes).into());
        }
        Ok(())
    }

    fn open_running(&self, processes: &[Process], opened: &mut Opened) -> Result<()> {
        let mut rest = processes.to_vec();
        for runtime in RUNTIMES {
            let own: Vec<Process> = rest.extract_if(.., |process| runtime.has_halts(*process, &self.probes)).collect();
            if !own.is_empty() {
                opened.sources.extend(runtime.watch_halts(self.probes, &Scope::Processes(own), &self.has_found)?);
            }
        }
        let Some(other) = rest.first() else { return Ok(()) };
        let who = format!("process {} ({})", other.0, other.name().unwrap_or_default());
        let advice = runtime::without_halts(&who, &self.probes);
        if rest.len() == processes.len() {
            return Err(advice.into());
        }
        opened.notes.push(advice);
        Ok(())
    }

    pub fn open(&self, scope: &Scope, opened: &mut Opened) -> Result<()> {
        if let Scope::Processes(processes) = scope {
            return self.open_running(processes, opened);
        }
        for runtime in RUNTIMES.iter().filter(|runtime| self.of_command.is_none_or(|name| name == runtime.name())) {
            match (runtime.watch_halts(self.probes, scope, &self.has_found), self.of_command) {
                (Ok(None), Some(name)) => return Err(runtime::without_halts(name, &self.probes).into()),
                (Ok(source), _) => opened.sources.extend(source),
                (Err(error), Some(_)) => return Err(error),
                (Err(error), None) => opened.notes.push(Advice::of(&error)),
            }
        }
        Ok(())
    }

    /// At the end.
    pub fn check(&self) -> Result<()> {
        if self.has_found.load(Ordering::Relaxed) || self.of_command.is_some() {
            return Ok(());
        }
        Err(runtime::without_halts("the target", &self.probes).into())
    }
}
