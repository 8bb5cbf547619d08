//! Opens the sources for a plan and its targets. The runtimes' drivers choose first, and perf's copies get the rest.

use std::time::Duration;

use anyhow::Result;

use super::calls::Calls;
use super::children::{LeftOut, descendants};
use super::halts::Halts;
use super::options::{Options, Target};
use crate::core::process::Process;
use crate::core::process::launch::{Child, Launch};
use crate::core::runtime::{Driver, Opened, RUNTIMES, Remedies, Runtime, Takeover};
use crate::core::source::{Batch, Coverage, FrameSize, Probes, Scope};
use crate::core::symbol::jit::expect_maps;

/// A command that has been forked, and waits before its `exec`.
pub struct HeldCommand {
    child: Child,
    /// The index of the driver that has taken it over.
    driver: Option<usize>,
}

pub struct Sources<'a> {
    probes: &'a Probes,
    options: &'a Options,
    drivers: Vec<Box<dyn Driver>>,
    /// The runtime of the command, if that samples its own allocations.
    allocator: Option<&'static dyn Runtime>,
    pub calls: Calls<'a>,
    pub halts: Option<Halts>,
    pub left_out: LeftOut,
    pub opened: Opened,
}

impl<'a> Sources<'a> {
    pub fn new(probes: &'a Probes, options: &'a Options) -> Self {
        let command = match &options.target {
            Target::Command(arguments) if probes.allocations.is_some() => Launch::new(arguments).ok(),
            _ => None,
        };
        let allocator = command
            .and_then(|command| RUNTIMES.iter().copied().find(|runtime| runtime.samples_allocations_of(&command)));
        let rest = Probes { allocations: probes.allocations.filter(|_| allocator.is_none()), ..probes.clone() };
        let preferences = options.detail.preferences;
        let drivers = RUNTIMES.iter().filter_map(|runtime| runtime.driver(&rest, &options.runtimes, preferences));
        Self {
            probes,
            options,
            drivers: drivers.collect(),
            allocator,
            calls: Calls::new(probes, options),
            halts: probes.halts.map(Halts::new),
            left_out: LeftOut::default(),
            opened: Opened::default(),
        }
    }

    pub fn hold(&mut self, mut command: Launch) -> Result<HeldCommand> {
        if let Some((runtime, probe)) = self.allocator.zip(self.probes.allocations) {
            self.opened.sources.extend(runtime.open_allocations(
                &mut command,
                probe,
                self.options.detail.preferences,
            )?);
        }
        self.calls.prepare(&mut command)?;
        if let Some(halts) = &mut self.halts {
            halts.prepare(&command)?;
        }
        let mut taker = None;
        for (index, driver) in self.drivers.iter_mut().enumerate() {
            if driver.prepare(&mut command, &mut self.opened)? == Takeover::Yes {
                taker = Some(index);
                break;
            }
        }
        if taker.is_none() {
            for runtime in RUNTIMES {
                runtime.prepare(&mut command)?;
            }
        }
        Ok(HeldCommand { child: command.spawn_held()?, driver: taker })
    }

    /// Lets a command run, once nothing of it can be missed.
    pub fn launch(
        &mut self,
        HeldCommand { mut child, driver }: HeldCommand,
        gives_up: &dyn Fn() -> bool,
    ) -> Result<Child> {
        let scope = Scope::FromExec(child.process());
        self.open_own(&scope)?;
        match driver {
            Some(index) => self.drivers[index].launch(&mut child, gives_up, &mut self.opened)?,
            None => {
                self.open_copies(&scope)?;
                expect_maps();
                child.release()?;
            }
        }
        Ok(child)
    }

    /// All that is to be attached to for these targets.
    pub fn with_children(&mut self, targets: &[Process]) -> Vec<Process> {
        if self.options.children {
            return [targets, &descendants(targets)].concat();
        }
        self.left_out.add(descendants(targets));
        targets.to_vec()
    }

    pub fn attach(&mut self, processes: &[Process]) -> Result<()> {
        self.open_own(&Scope::Processes(processes.to_vec()))?;
        let mut rest = processes.to_vec();
        for driver in &mut self.drivers {
            rest = driver.attach(&rest, &mut self.opened)?;
        }
        if !rest.is_empty() {
            self.open_copies(&Scope::Processes(rest.clone()))?;
            self.opened.present.append(&mut rest);
        }
        Ok(())
    }

    pub fn open_scope(&mut self, scope: &Scope) -> Result<()> {
        self.open_own(scope)?;
        self.open_copies(scope)
    }

    /// Those that are neither a driver's nor perf's copies.
    fn open_own(&mut self, scope: &Scope) -> Result<()> {
        if let Some(halts) = &self.halts {
            halts.open(scope, &mut self.opened)?;
        }
        self.calls.open(scope, &mut self.opened)
    }

    fn open_copies(&mut self, scope: &Scope) -> Result<()> {
        let mut frames = FrameSize::Any;
        for driver in &mut self.drivers {
            if driver.review(scope, &mut self.opened)? == FrameSize::Small {
                frames = FrameSize::Small;
            }
        }
        self.probes.open(Coverage::All(frames), scope, &mut self.opened.sources)
    }

    /// For what will be tried again: if `open` fails, none of its sources is kept.
    pub fn all_or_none(&mut self, open: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let count = self.opened.sources.len();
        open(self).inspect_err(|_| self.opened.sources.truncate(count))
    }

    pub fn observe(&mut self, batch: &Batch) {
        for driver in &mut self.drivers {
            driver.observe(batch, &mut self.opened);
        }
    }

    pub fn follow(&mut self, command: Process) {
        for driver in &mut self.drivers {
            driver.follow(command, &mut self.opened);
        }
    }

    pub fn heartbeat(&self) -> Option<Duration> {
        self.drivers.iter().filter_map(|driver| driver.heartbeat()).min()
    }

    pub fn want_end(&self) -> bool {
        self.drivers.iter().any(|driver| driver.wants_end())
    }

    pub fn remedies(&self) -> Remedies {
        Remedies(self.drivers.iter().map(|driver| driver.remedy()).collect())
    }
}
