//! A command that is launched, and the JVMs that it becomes or starts.

use std::time::Duration;

use anyhow::Result;

use super::{Engines, Standing, agent_of};
use crate::advice::Advice;
use crate::hotspot;
use crate::record::Engine;
use crate::record::lobby::{Arrival, Lobby};
use crate::runtime::{self, PLUGINS};
use crate::sample::{Batch, Event};
use crate::target::launch::{Child, Launch};
use crate::target::{Process, SECOND, now};

/// A `java` that has not loaded the agent by then never will.
const AGENT_WAIT: u64 = 4 * SECOND;

impl Engines<'_> {
    /// Adds the flags to a command, and tells whether it will bring an agent.
    pub fn prepare(&mut self, launch: &mut Launch) -> Result<bool> {
        let is_java = hotspot::launch::is_java(launch);
        self.is_java_command = is_java;
        if let Some(other) = runtime::of_command(launch).filter(|_| !is_java) {
            self.refuse_without_jvm(&format!("the command is {other}"))?;
        }
        let wanted = self.insists_on_agent() || is_java && self.wants_signals();
        if wanted && !is_java && !self.plan.needs_agent() && self.options.engine != Engine::Asgct {
            return self.plan.access.advice().map_or(Ok(false), |advice| Err(advice.into()));
        }
        match wanted.then(|| self.open_lobby(launch)) {
            Some(Ok(())) => return Ok(true),
            Some(Err(error)) if self.insists_on_agent() => return Err(error),
            Some(Err(error)) => self.notes.push(Advice::of(&error.context("Java stacks are walked from outside"))),
            None => {}
        }
        PLUGINS.iter().try_for_each(|plugin| (plugin.prepare)(launch))?;
        Ok(false)
    }

    fn open_lobby(&mut self, launch: &mut Launch) -> Result<()> {
        let lobby = Lobby::open()?;
        hotspot::launch::with_lobby(launch, lobby.id(), self.plan.needs_agent() || !self.has_perf())?;
        self.lobby = Some(lobby);
        Ok(())
    }

    fn admit(&mut self, arrival: &Arrival) -> Result<()> {
        let jvm = arrival.jvm;
        let is_descendant = self.heirs.contains(&jvm.0);
        if is_descendant && !self.plan.needs_agent() {
            return Ok(());
        }
        self.check_version(jvm)?;
        let beacon = arrival.beacon.map_or_else(|| agent_of(jvm), Ok)?;
        if let Some(lobby) = &mut self.lobby {
            lobby.remember(jvm, beacon);
        }
        self.open_agent(jvm, beacon, if is_descendant { Standing::Descendant } else { Standing::Launched })
    }

    fn arrivals(&mut self, command: Process) -> Vec<Arrival> {
        self.lobby.as_mut().map(|lobby| lobby.arrivals(command)).unwrap_or_default()
    }

    fn admit_or_tell(&mut self, arrival: &Arrival) {
        if let Err(error) = self.admit(arrival) {
            self.notes.push(Advice::of(&error.context(format!("the JVM {} is left out", arrival.jvm.0))));
        }
    }

    /// Learns which processes have inherited perf events. A parent's id would not tell: a daemon has lost its own.
    pub fn observe(&mut self, batch: &Batch) {
        for timed in batch.events.iter().filter(|_| self.lobby.is_some()) {
            match timed.event {
                Event::Name { pid, exec: true, .. } => self.heirs.insert(pid),
                Event::Exit { pid, tid } if pid == tid => self.heirs.remove(&pid),
                _ => false,
            };
        }
    }

    /// Records the JVMs that a command has started. All events up to `observed_until` have been observed.
    pub fn admit_jvms(&mut self, command: Process, observed_until: u64) {
        let due: Vec<Arrival> = self.arrived.extract_if(.., |arrival| arrival.time <= observed_until).collect();
        for arrival in due {
            self.admit_or_tell(&arrival);
        }
        let new = self.arrivals(command);
        self.arrived.extend(new);
    }

    /// Records a command that is a JVM itself.
    fn admit_command(&mut self, child: &Child, arrival: &Arrival) -> Result<()> {
        if let Err(error) = self.check_version(arrival.jvm) {
            // It has not run any of the program yet.
            child.signal(nix::sys::signal::Signal::SIGKILL);
            return Err(error);
        }
        self.admit(arrival).or_else(|error| self.fall_back(error, arrival.jvm))
    }

    /// Lets a held command run, and waits for the first JVM that it becomes or starts.
    pub fn follow_to_agent(&mut self, child: &mut Child, gives_up: impl Fn() -> bool) -> Result<()> {
        child.release()?;
        let (command, start) = (child.process(), now());
        let mut has_met_jvm = false;
        while !has_met_jvm && child.status().is_none() && !gives_up() {
            for arrival in self.arrivals(command) {
                has_met_jvm = true;
                if arrival.jvm == command && arrival.beacon.is_some() {
                    self.admit_command(child, &arrival)?;
                } else if self.insists_on_agent() {
                    self.admit_or_tell(&arrival);
                } else {
                    has_met_jvm = false;
                }
            }
            if !has_met_jvm && now() > start + AGENT_WAIT && !self.insists_on_agent() {
                has_met_jvm = true;
                self.fall_back(anyhow::anyhow!("the JVM did not load the agent"), command)?;
            }
            if !has_met_jvm {
                let pause = Duration::from_nanos((now() - start) / 50);
                std::thread::sleep(pause.clamp(Duration::from_micros(500), Duration::from_millis(20)));
            }
        }
        if !has_met_jvm {
            self.notes.push(Advice::fact("no JVM started, so nothing was recorded"));
        }
        if !self.insists_on_agent() {
            self.lobby = None;
        }
        Ok(())
    }
}
