//! Brings the agent to the JVMs of a recording that are to have it: those that run, and those that a command starts.

mod choice;
mod connect;
mod lobby;

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use nix::sys::signal::Signal;
use rustc_hash::FxHashSet;
use stackweave_wire::control::SIGNALS;

use self::choice::{Choice, Command, Demand, JvmFacts};
pub use self::connect::agent_of;
use self::connect::{Connector, Standing};
use self::lobby::{Arrival, Lobby};
use super::agent::{BOTH_SIGNALS_USED, link, walker_note};
use super::virtual_threads::Census;
use super::{Engine, Jvm, LIBRARY, Remedies, Settings, attach, deliver, launch};
use crate::core::advice::{Advice, refuse};
use crate::core::model::{Preferences, Timestamp};
use crate::core::process::Process;
use crate::core::process::launch::{Child, Launch};
use crate::core::runtime::{self, Driver, Opened, Remedy, Takeover};
use crate::core::source::{Batch, Event, FrameSize, Probes, Scope};
use crate::core::symbol::Elf;

/// A `java` that has not loaded the agent by then never will.
const AGENT_WAIT: Duration = Duration::from_secs(4);

/// A JVM that starts waits for this long at most to be let in.
const LOBBY_INTERVAL: Duration = Duration::from_millis(25);

pub struct JvmDriver {
    connector: Connector,
    /// `None` unless a command is recorded.
    command: Option<Command>,
    /// While more of a command's JVMs are wanted.
    lobby: Option<Lobby>,
    /// The JVMs whose unmounted virtual threads are counted.
    counted: FxHashSet<Process>,
    agent_would_help: bool,
    /// Whether the JVM that has started us is exiting. It waits for our end, so we cannot wait for its own.
    is_awaited: bool,
}

fn facts_of(process: Process) -> JvmFacts {
    let status = process.status().unwrap_or_default();
    let jvm = Jvm::open(process);
    let program = File::open(process.path("exe")).ok().and_then(Elf::open);
    JvmFacts {
        has_agent: link::beacon(process).is_some(),
        catches_both_signals: SIGNALS.iter().all(|signal| status.catches(*signal)),
        is_walkable: jvm.as_ref().is_some_and(|jvm| jvm.is_walkable().is_ok()),
        // Of a program that was started through ld.so, that is all that `exe` shows.
        is_embedded: program.is_some_and(|file| file.interpreter().is_none() || file.imports_none_of(&["JLI_Launch"])),
        has_virtual_threads: jvm.is_some_and(|jvm| jvm.has_virtual_threads()),
    }
}

fn kind_of(command: &Launch) -> Command {
    if !launch::is_java(command) {
        Command::Unknown
    } else if launch::is_foreign_jdk(command) {
        Command::ForeignJava
    } else {
        Command::Java
    }
}

impl JvmDriver {
    pub fn new(probes: Probes, settings: Settings, preferences: Preferences) -> Self {
        let agent_would_help = probes.allow_signals() && settings.engine != Engine::Asgct;
        let connector = Connector::new(probes, settings, preferences);
        Self {
            connector,
            command: None,
            lobby: None,
            counted: FxHashSet::default(),
            agent_would_help,
            is_awaited: false,
        }
    }

    fn open_census(&mut self, jvm: Process, opened: &mut Opened) {
        if self.connector.probes.has_waits() && self.counted.insert(jvm) {
            opened.sources.push(Box::new(Census::new(jvm, &self.connector.probes)));
        }
    }

    fn requires_agent(&self) -> bool {
        self.connector.needs.demand() == Demand::Required
    }

    fn refuse_without_jvm(&self, what: &str) -> Result<()> {
        if self.connector.needs.has_agent_events {
            refuse!(
                "-e alloc and -e lock need a JVM, and {what}",
                "-e alloc also serves a Node that is launched; -e page-faults shows where any program's memory grows, \
                 and -e offcpu where it waits"
            );
        }
        Ok(())
    }

    fn fall_back(&mut self, failure: anyhow::Error, jvm: Process, opened: &mut Opened) -> Result<()> {
        if self.requires_agent() {
            return Err(failure);
        }
        self.agent_would_help = false;
        self.connector.open_walker(jvm, &failure, opened)
    }

    fn attach_agent(&self, jvm: Process, opened: &mut Opened) -> Result<()> {
        // An agent that is there already takes its memory only now. One that has started us was asked for.
        if !self.connector.settings.is_started_by_agent {
            attach::check_memory(jvm)?;
        }
        let cost = deliver::lasting_cost(jvm);
        let beacon = agent_of(jvm)?;
        opened.notes.extend(cost);
        self.connector.open_agent(jvm, beacon, Standing::Attached, opened)
    }

    fn open_lobby(&mut self, command: &mut Launch) -> Result<()> {
        let lobby = Lobby::open()?;
        let needs = self.connector.needs;
        // Otherwise the events that they inherit serve them.
        let jvms = if needs.has_agent_events || !needs.has_perf { launch::Jvms::All } else { launch::Jvms::First };
        launch::with_lobby(command, lobby.id(), jvms)?;
        self.lobby = Some(lobby);
        Ok(())
    }

    fn admit(&mut self, arrival: &Arrival, opened: &mut Opened) -> Result<()> {
        let jvm = arrival.jvm;
        self.open_census(jvm, opened);
        let Some(lobby) = &mut self.lobby else { return Ok(()) };
        let standing = if lobby.has_inherited_events(jvm) { Standing::Descendant } else { Standing::Launched };
        if standing == Standing::Descendant && !self.connector.needs.has_agent_events {
            return Ok(());
        }
        self.connector.check_version(jvm)?;
        let beacon = arrival.beacon.map_or_else(|| agent_of(jvm), Ok)?;
        lobby.remember(jvm, beacon);
        self.connector.open_agent(jvm, beacon, standing, opened)
    }

    fn admit_or_tell(&mut self, arrival: &Arrival, opened: &mut Opened) {
        if let Err(error) = self.admit(arrival, opened) {
            opened.notes.push(Advice::of(&error.context(format!("the JVM {} is left out", arrival.jvm.0))));
        }
    }

    /// Records a command that is a JVM itself.
    fn admit_command(&mut self, command: &Child, arrival: &Arrival, opened: &mut Opened) -> Result<()> {
        if let Err(error) = self.connector.check_version(arrival.jvm) {
            // It has not run any of the program yet.
            command.signal(Signal::SIGKILL);
            return Err(error);
        }
        self.admit(arrival, opened).or_else(|error| self.fall_back(error, arrival.jvm, opened))
    }

    /// Admits those who have come, and tells whether a JVM that the recording waits for was among them.
    fn admit_first(&mut self, command: &Child, opened: &mut Opened) -> Result<bool> {
        let mut has_met_jvm = false;
        for arrival in self.lobby.as_mut().map(|lobby| lobby.arrivals(command.process())).unwrap_or_default() {
            if arrival.jvm == command.process() && arrival.beacon.is_some() {
                self.admit_command(command, &arrival, opened)?;
                has_met_jvm = true;
            } else if self.requires_agent() {
                self.admit_or_tell(&arrival, opened);
                has_met_jvm = true;
            }
        }
        Ok(has_met_jvm)
    }
}

impl Driver for JvmDriver {
    fn prepare(&mut self, command: &mut Launch, opened: &mut Opened) -> Result<Takeover> {
        let kind = *self.command.insert(kind_of(command));
        if kind == Command::Unknown
            && let Some(other) = runtime::of_command(command)
        {
            self.refuse_without_jvm(&format!("the command is {other}"))?;
        }
        let choice = self.connector.needs.for_command(kind);
        log::info!("the engine for the command's JVMs is {choice:?}, as it is {kind:?} and {:?}", self.connector.needs);
        match choice {
            Choice::Walker => return Ok(Takeover::No),
            Choice::WalkerForAgent(_) => {
                launch::for_walker(command)?;
                return Ok(Takeover::Yes);
            }
            Choice::Agent => {}
        }
        match self.open_lobby(command) {
            Ok(()) => Ok(Takeover::Yes),
            Err(error) if self.requires_agent() => Err(error),
            Err(error) => {
                opened.notes.push(Advice::of(&error.context("Java stacks are walked from outside")));
                Ok(Takeover::No)
            }
        }
    }

    /// Where the agent is to come, it waits for the first JVM that the command becomes or starts.
    fn launch(&mut self, command: &mut Child, gives_up: &dyn Fn() -> bool, opened: &mut Opened) -> Result<()> {
        if self.lobby.is_none() {
            self.connector.open_walker_for_agent(command.process(), Scope::FromExec(command.process()), opened)?;
            return command.release();
        }
        command.release()?;
        let start = Timestamp::now();
        loop {
            if command.status().is_some() || gives_up() {
                opened.notes.push(Advice::fact("no JVM started, so nothing was recorded"));
                break;
            }
            if self.admit_first(command, opened)? {
                break;
            }
            if start.elapsed() > AGENT_WAIT && !self.requires_agent() {
                self.fall_back(anyhow!("the JVM did not load the agent"), command.process(), opened)?;
                break;
            }
            std::thread::sleep((start.elapsed() / 50).clamp(Duration::from_micros(500), Duration::from_millis(20)));
        }
        if !self.requires_agent() {
            self.lobby = None;
        }
        Ok(())
    }

    fn attach(&mut self, processes: &[Process], opened: &mut Opened) -> Result<Vec<Process>> {
        let (jvms, mut rest): (Vec<Process>, Vec<Process>) =
            processes.iter().partition(|process| Jvm::is_in(**process));
        if let Some(other) = rest.first() {
            let (pid, name) = (other.0, other.name().unwrap_or_default());
            if self.connector.probes.allocations.is_some()
                && let Some(cure) = runtime::cure_for_allocations(*other)
            {
                refuse!("the allocations of process {pid} ({name}) can be sampled only from its start", "{cure}");
            }
            self.refuse_without_jvm(&format!("process {pid} ({name}) is none"))?;
            if jvms.is_empty() && self.connector.needs.engine == Engine::Asgct {
                refuse!(
                    "process {pid} ({name}) is not a HotSpot JVM, or has not loaded one yet",
                    "leave --java out, or pass the pid of `java` itself"
                );
            }
        }
        for jvm in jvms {
            self.open_census(jvm, opened);
            let choice = self.connector.needs.for_running(processes.len(), || facts_of(jvm));
            log::info!("the engine for the JVM {} is {choice:?}, as {:?}", jvm.0, self.connector.needs);
            let outcome = match choice {
                Choice::Walker => {
                    rest.push(jvm);
                    continue;
                }
                Choice::Agent => {
                    self.connector.check_version(jvm)?;
                    self.attach_agent(jvm, opened)
                }
                Choice::WalkerForAgent(reason) => {
                    self.agent_would_help &= reason != Some(BOTH_SIGNALS_USED);
                    self.connector.open_walker_for_agent(jvm, Scope::Processes(vec![jvm]), opened)?;
                    opened.notes.extend(reason.map(walker_note));
                    opened.present.push(jvm);
                    Ok(())
                }
            };
            outcome.or_else(|error| self.fall_back(error, jvm, opened))?;
        }
        Ok(rest)
    }

    fn review(&mut self, scope: &Scope, opened: &mut Opened) -> Result<FrameSize> {
        self.refuse_without_jvm("-a and --cgroup name none")?;
        let needs = self.connector.needs;
        if needs.engine == Engine::Asgct && !(matches!(scope, Scope::Processes(_)) && needs.wants_signals()) {
            opened.notes.push(Advice::fact(
                "`--java asgct` serves only -e cpu on named JVMs, so Java stacks are walked from outside",
            ));
        }
        let has_only_jvms = match scope {
            Scope::Processes(processes) => processes.iter().all(|process| Jvm::is_in(*process)),
            Scope::FromExec(_) => matches!(self.command, Some(Command::Java | Command::ForeignJava)),
            Scope::Cgroup(_) | Scope::All => {
                self.agent_would_help = false;
                if self.connector.probes.has_waits() {
                    for jvm in scope.present().into_iter().filter(|process| Jvm::is_in(*process)) {
                        self.open_census(jvm, opened);
                    }
                }
                false
            }
        };
        Ok(if has_only_jvms { FrameSize::Small } else { FrameSize::Any })
    }

    fn observe(&mut self, batch: &Batch, opened: &mut Opened) {
        for timed in &batch.events {
            match &timed.event {
                Event::Map { pid, mapping } if mapping.file_name() == LIBRARY => {
                    self.open_census(Process(*pid), opened)
                }
                Event::Exit { pid, tid } if pid == tid => {
                    self.counted.remove(&Process(*pid));
                }
                _ => {}
            }
        }
        if self.connector.settings.is_started_by_agent {
            self.is_awaited |= batch.events.iter().any(|timed| matches!(timed.event, Event::Exiting));
        }
        if let Some(lobby) = &mut self.lobby {
            lobby.observe(batch);
        }
    }

    fn follow(&mut self, command: Process, opened: &mut Opened) {
        for arrival in self.lobby.as_mut().map(|lobby| lobby.observed_arrivals(command)).unwrap_or_default() {
            self.admit_or_tell(&arrival, opened);
        }
    }

    fn heartbeat(&self) -> Option<Duration> {
        self.lobby.as_ref().map(|_| LOBBY_INTERVAL)
    }

    fn wants_end(&self) -> bool {
        self.is_awaited
    }

    fn remedy(&self) -> Arc<dyn Remedy> {
        let has_most_frames = self.connector.settings.max_depth == Some(u16::MAX);
        Arc::new(Remedies {
            agent_would_help: self.agent_would_help,
            has_exact_capture: self.connector.probes.exact.is_some(),
            has_most_frames,
        })
    }
}
