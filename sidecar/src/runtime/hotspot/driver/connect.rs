//! Opens the sources for one JVM: its agent, and perf's copies for the rest of what is measured.

use anyhow::Result;
use stackweave_wire::beacon::Beacon;
use stackweave_wire::control;

use super::choice::Needs;
use crate::core::advice::{Advice, refuse};
use crate::core::model::{Ask, Preferences, nanos};
use crate::core::process::Process;
use crate::core::runtime::Opened;
use crate::core::runtime::hotspot::agent::{
    AgentProbes, AgentSource, ClockPlan, Manner, Outside, Share, SharedKnowledge, link, walker_note,
};
use crate::core::runtime::hotspot::virtual_threads::{VirtualLayout, ask};
use crate::core::runtime::hotspot::{Engine, Jvm, Settings, deliver};
use crate::core::source::period::out_of_step;
use crate::core::source::{ClockProbe, Coverage, FrameSize, Probes, Reservation, Scope, perf};

const DEFAULT_DEPTH: u16 = 8192;
/// An attached JVM with more threads × CPUs gets no second set of events, for children that it may never have.
const MAX_STANDBY_EVENTS: usize = 2048;

/// How a JVM that gets the agent stands to the rest of the recording.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    /// It was running already.
    Attached,
    /// It is the command, or one that the command has started.
    Launched,
    /// It has inherited the perf events of another JVM, and needs only what no perf event gives.
    Descendant,
}

/// The agent of a JVM, which is loaded if need be.
pub fn agent_of(process: Process) -> Result<Beacon> {
    if let Some(beacon) = link::beacon(process) {
        return Ok(beacon);
    }
    deliver::load(process)?;
    let pid = process.0;
    let Some(beacon) = link::beacon(process) else {
        refuse!("the agent did not start in the JVM {pid}", "its stderr may say why; `record --java vm` needs no agent")
    };
    Ok(beacon)
}

fn ask_reader(process: Process) -> impl FnMut() -> Option<Ask> {
    let mut opened = None;
    move || {
        opened = opened.take().or_else(|| Jvm::open(process));
        let jvm = opened.as_ref()?;
        let threads = jvm.threads()?;
        if !threads.may_be_virtual() {
            return Some(Ask(Vec::new()));
        }
        ask::for_carriers(&VirtualLayout::read(&threads, jvm.fresh())?)
    }
}

pub struct Connector {
    pub probes: Probes,
    pub settings: Settings,
    pub needs: Needs,
    preferences: Preferences,
}

impl Connector {
    pub fn new(probes: Probes, settings: Settings, preferences: Preferences) -> Self {
        let needs = Needs {
            engine: settings.engine,
            has_perf: probes.has_perf(),
            prefers_walker: probes.exact.is_some() && settings.max_depth.is_none(),
            has_agent_events: probes.need_runtime(),
            allows_signals: probes.allow_signals(),
            is_started_by_agent: settings.is_started_by_agent,
        };
        Self { probes, settings, needs, preferences }
    }

    pub fn check_version(&self, process: Process) -> Result<()> {
        if self.probes.allocations.is_some()
            && let Some(version @ ..11) = Jvm::open(process).and_then(|jvm| jvm.version())
        {
            refuse!(
                "-e alloc needs JDK 11 or later, and this is JDK {version}",
                "-e page-faults shows where the heap first grows, and -e cpu the collector's work"
            );
        }
        Ok(())
    }

    fn clock_plan(&self, jvm: Process, cpu: ClockProbe, share: Share) -> ClockPlan {
        ClockPlan {
            jvm,
            knowledge: SharedKnowledge::default(),
            request: self.probes.clock_request(cpu, FrameSize::Small),
            period: cpu.period,
            share,
            has_walker: Jvm::open(jvm).is_some_and(|jvm| jvm.is_walkable().is_ok()),
            insists_on_agent: self.settings.engine == Engine::Asgct,
        }
    }

    /// `cpu` is the clock that is to signal, if any.
    fn connect(&self, process: Process, beacon: Beacon, cpu: Option<ClockProbe>) -> Result<AgentSource> {
        let probes = &self.probes;
        let settings = control::Settings {
            signals: cpu.is_some(),
            timer_period: if probes.has_perf() { None } else { cpu.map(|cpu| nanos(out_of_step(cpu.period))) },
            max_frames: self.settings.max_depth.unwrap_or(DEFAULT_DEPTH),
            always_copy: self.settings.tiers || self.preferences.cross_check,
            alloc_interval: probes.allocations.map(|allocations| allocations.interval),
            live: probes.allocations.is_some_and(|allocations| allocations.is_live_only),
            monitors: probes.locks.is_some(),
        };
        let numbers = AgentProbes {
            cpu: probes.cpu.map_or(0, |cpu| cpu.probe),
            allocations: probes.allocations.map_or(0, |allocations| allocations.probe),
            monitors: probes.locks.unwrap_or(0),
        };
        let mut jvm = None;
        let read_hints = move || {
            jvm = jvm.take().or_else(|| Jvm::open(process));
            jvm.as_ref()?.hints()
        };
        let mut agent = AgentSource::connect(process, beacon, settings, numbers, Box::new(read_hints))?;
        let version = if probes.locks.is_some() { Jvm::open(process).and_then(|jvm| jvm.version()) } else { None };
        let pins_for_monitors = version.is_some_and(|version| version < 24);
        agent.set_manner(Manner { with_signatures: self.settings.signatures, pins_for_monitors });
        if cpu.is_some() {
            agent.ask_by(Box::new(ask_reader(process)));
        }
        Ok(agent)
    }

    /// Opens perf's copies for what the agent does not sample.
    fn open_rest(&self, jvm: Process, coverage: Coverage, standing: Standing, opened: &mut Opened) -> Result<()> {
        match self.probes.open(coverage, &Scope::Processes(vec![jvm]), &mut opened.sources) {
            // A command cannot be tried again, and the agent's own events need no ring of the kernel's.
            Err(error) if standing == Standing::Launched && self.needs.has_agent_events => {
                let error = error.context(format!("the JVM {} has only the agent's samples", jvm.0));
                opened.notes.push(Advice::of(&error));
                Ok(())
            }
            outcome => outcome,
        }
    }

    pub fn open_agent(&self, jvm: Process, beacon: Beacon, standing: Standing, opened: &mut Opened) -> Result<()> {
        let signals = self.needs.wants_signals() && standing != Standing::Descendant;
        let cpu = if signals { self.probes.cpu } else { None };
        let mut agent = self.connect(jvm, beacon, cpu)?;
        let mut has_standby = false;
        match cpu {
            Some(cpu) if self.probes.has_perf() => {
                has_standby = standing == Standing::Launched
                    || jvm.threads().len() * perf::online_cpus().len() <= MAX_STANDBY_EVENTS;
                let _for_waits = self.probes.all_waits.map(|_| Reservation::for_one_source());
                agent.open_clock(self.clock_plan(jvm, cpu, if has_standby { Share::Jvm } else { Share::Family }))?;
            }
            Some(cpu) => agent.rely_on_timers(cpu.period)?,
            None => {}
        }
        if standing != Standing::Descendant {
            let coverage =
                if signals { Coverage::AllButCpu(FrameSize::Small) } else { Coverage::All(FrameSize::Small) };
            self.open_rest(jvm, coverage, standing, opened)?;
        }
        // Rings for what the JVM may start are not worth failing for.
        if has_standby
            && let Err(error) = self.probes.open(Coverage::Standby, &Scope::FromExec(jvm), &mut opened.sources)
        {
            opened.notes.push(Advice::of(&error.context("processes that the JVM starts are not sampled")));
        }
        if signals && let Err(advice) = self.probes.access.require() {
            let cause = format!(
                "the agent's CPU timers stand in, with no kernel frames and at most one sample a kernel tick: {}",
                advice.cause
            );
            opened.notes.push(Advice::new(cause, advice.cure));
        }
        agent.proceed();
        opened.sources.push(Box::new(agent));
        opened.present.push(jvm);
        Ok(())
    }

    /// Samples a JVM from outside, but in the agent's shape.
    pub fn open_walker_for_agent(&self, jvm: Process, scope: Scope, opened: &mut Opened) -> Result<()> {
        if let Some(cpu) = self.probes.cpu {
            let request = self.probes.clock_request(cpu, FrameSize::Small);
            let source = Outside::open(&request, jvm, scope, SharedKnowledge::default(), Share::Family)?;
            opened.sources.push(Box::new(source));
        }
        Ok(())
    }

    /// Samples a JVM like any other process, after the agent has failed.
    pub fn open_walker(&self, jvm: Process, failure: &anyhow::Error, opened: &mut Opened) -> Result<()> {
        opened.notes.push(walker_note(&format!("{failure:#}")));
        self.probes.open(Coverage::All(FrameSize::Small), &Scope::Processes(vec![jvm]), &mut opened.sources)?;
        opened.present.push(jvm);
        Ok(())
    }
}
