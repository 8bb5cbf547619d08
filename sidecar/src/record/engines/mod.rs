//! Opens the sources for a plan and its targets, and chooses between the two Java engines.

mod command;

use anyhow::Result;
use rustc_hash::FxHashSet;
use stackweave_wire::beacon::Beacon;
use stackweave_wire::control::{SIGNALS, Settings};

use super::lobby::{Arrival, Lobby};
use super::{Circumstances, Engine, Options, Plan};
use crate::advice::{Advice, refuse};
use crate::hotspot::{Jvm, attach, deliver};
use crate::sample::event::PerfEvent;
use crate::sample::perf::{self, Access};
use crate::sample::period::out_of_step;
use crate::sample::{
    AgentProbes, AgentSource, ClockPlan, Filter, OffCpu, PerCpu, Probe, Rate, Request, Reservation, Scope, Share,
    Source, link, walker_note,
};
use crate::target::{Pid, Process};

const DEFAULT_DEPTH: u16 = 8192;
/// An attached JVM with more threads × CPUs is spared a second set of events, for children that it may never have.
const MAX_SPARE_EVENTS: usize = 2048;

pub struct Engines<'a> {
    plan: &'a Plan,
    options: &'a Options,
    pub sources: Vec<Box<dyn Source>>,
    pub notes: Vec<Advice>,
    /// The processes that are sampled from the start.
    pub present: Vec<Process>,
    pub circumstances: Circumstances,
    is_java_command: bool,
    /// While more of a command's JVMs are wanted.
    lobby: Option<Lobby>,
    /// The JVMs that have come, until it is known whether they have inherited perf events.
    arrived: Vec<Arrival>,
    /// The command's processes that have, as their own records have shown.
    heirs: FxHashSet<Pid>,
}

/// How a JVM that gets the agent stands to the rest of the recording.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    /// It was running already.
    Attached,
    /// It is the command, or one that the command has started.
    Launched,
    /// It has inherited the perf events of another JVM, and needs only what no perf event gives.
    Descendant,
}

/// The agent of a JVM, which is loaded if need be.
pub fn agent_of(process: Process) -> Result<Beacon> {
    if link::beacon(process).is_none() {
        deliver::load(process)?;
    }
    let pid = process.0;
    match link::beacon(process) {
        Some(beacon) => Ok(beacon),
        None => refuse!(
            "the agent did not start in the JVM {pid}",
            "its stderr may say why; `record --java vm` needs no agent"
        ),
    }
}

impl<'a> Engines<'a> {
    pub fn new(plan: &'a Plan, options: &'a Options) -> Self {
        Self {
            plan,
            options,
            sources: Vec::new(),
            notes: Vec::new(),
            present: Vec::new(),
            circumstances: Circumstances::new(options, plan),
            is_java_command: false,
            lobby: None,
            arrived: Vec::new(),
            heirs: FxHashSet::default(),
        }
    }

    fn has_perf(&self) -> bool {
        !matches!(self.plan.access, Access::Forbidden(_))
    }

    fn wants_signals(&self) -> bool {
        self.plan.can_signal() && self.options.engine != Engine::Vm
    }

    /// Whether nothing but the agent will do.
    fn insists_on_agent(&self) -> bool {
        self.plan.needs_agent()
            || self.options.is_for_agent
            || self.wants_signals() && (self.options.engine == Engine::Asgct || !self.has_perf())
    }

    fn clock(&self) -> PerfEvent {
        PerfEvent { exclude_kernel: self.plan.access != Access::Kernel, ..PerfEvent::clock() }
    }

    fn stack_size(&self) -> u32 {
        self.options.stack_size.unwrap_or(u32::MAX).min(Request::MAX_STACK_SIZE) & !7
    }

    fn clock_plan(&self, jvm: Process, (probe, period): (Probe, u64), share: Share) -> ClockPlan {
        let request = Request::new(probe, self.clock(), Rate::Period(period));
        ClockPlan {
            jvm,
            request: Request { stack_size: self.stack_size(), ..request },
            is_lean: self.options.stack_size.is_none(),
            share,
            has_walker: Jvm::open(jvm).is_some_and(|jvm| jvm.is_walkable().is_ok()),
            insists_on_agent: self.options.engine == Engine::Asgct,
        }
    }

    /// Opens all of the plan's perf events. `with_cpu` is false where the agent samples that.
    fn open_outside(&mut self, scope: &Scope, with_cpu: bool, is_spare: bool) -> Result<()> {
        let (plan, clock) = (self.plan, self.clock());
        let cpu = plan.cpu.filter(|_| with_cpu).map(|(probe, period)| (probe, clock.clone(), Rate::Period(period)));
        if let Some(advice) = plan.access.advice().filter(|_| cpu.is_some() && !self.has_perf()) {
            return Err(advice.into());
        }
        let stack_size = self.stack_size();
        let counted = cpu.into_iter().chain(plan.counted.iter().filter(|_| !is_spare).cloned());
        let mut requests: Vec<_> =
            counted.map(|(probe, event, rate)| (Request::new(probe, event, rate), None)).collect();
        for (probe, filter) in [(plan.all_waits, Filter::default()), (plan.chosen_waits, self.options.waits.clone())] {
            let request = probe.filter(|_| !is_spare).map(|probe| Request::new(probe, clock.clone(), plan.wait_rate));
            requests.extend(request.map(|request| (request, Some(filter))));
        }
        let is_java = match scope {
            Scope::Processes(processes) => processes.iter().all(|process| Jvm::is_in(*process)),
            _ => self.is_java_command && !is_spare,
        };
        let mut reserved: Vec<_> = requests.iter().skip(1).map(|_| Reservation::for_one_source()).collect();
        for (index, (request, waits)) in requests.into_iter().enumerate() {
            let request = Request { stack_size, side_band: index == 0, is_spare, ..request };
            self.sources.push(match waits {
                None if self.options.stack_size.is_some() => Box::new(PerCpu::open(request, scope.clone())?),
                None => Box::new(PerCpu::open_lean(request, scope.clone(), is_java)?),
                Some(filter) => Box::new(OffCpu::open(request, scope.clone(), filter)?),
            });
            reserved.pop();
        }
        Ok(())
    }

    fn check_version(&self, process: Process) -> Result<()> {
        let version = self.plan.allocations.and_then(|_| Jvm::open(process)?.version());
        if let Some(version @ ..11) = version {
            refuse!(
                "-e alloc needs JDK 11 or later, and this is JDK {version}",
                "-e page-faults shows where the heap first grows, and -e cpu the collector's work"
            );
        }
        Ok(())
    }

    /// Records one JVM through its agent, and the rest of the plan from outside.
    fn open_agent(&mut self, process: Process, beacon: Beacon, standing: Standing) -> Result<()> {
        let (plan, options) = (self.plan, self.options);
        let has_inherited = standing == Standing::Descendant;
        let cpu = plan.cpu.filter(|_| self.wants_signals() && !has_inherited);
        let timer_period = cpu.map(|(_, period)| period).filter(|_| !self.has_perf());
        let settings = Settings {
            signals: cpu.is_some(),
            timer_period: timer_period.map(out_of_step),
            max_frames: options.max_depth.unwrap_or(DEFAULT_DEPTH),
            always_copy: options.tiers || options.detail.preferences.cross_check,
            alloc_interval: plan.allocations.map(|(_, interval)| interval),
            live: options.live,
            monitors: plan.monitors.is_some(),
        };
        let probes = AgentProbes {
            cpu: plan.cpu.map_or(0, |(probe, _)| probe),
            allocations: plan.allocations.map_or(0, |(probe, _)| probe),
            monitors: plan.monitors.unwrap_or(0),
        };
        let mut jvm = None;
        let hints = move || {
            jvm = jvm.take().or_else(|| Jvm::open(process));
            jvm.as_ref()?.hints()
        };
        let mut agent = AgentSource::connect(process, beacon, settings, probes, Box::new(hints))?;
        let clock = cpu.filter(|_| self.has_perf());
        let has_spare =
            standing == Standing::Launched || process.threads().len() * perf::online_cpus().len() <= MAX_SPARE_EVENTS;
        if let Some(cpu) = clock {
            let _reserved = plan.all_waits.map(|_| Reservation::for_one_source());
            let share = if has_spare { Share::Jvm } else { Share::Family };
            agent.open_clock(self.clock_plan(process, cpu, share))?;
        } else if let Some(period) = timer_period {
            agent.rely_on_timers(period)?;
        }
        if !has_inherited && let Err(error) = self.open_outside(&Scope::Processes(vec![process]), cpu.is_none(), false)
        {
            // A command cannot be tried again, and the agent's own events need no ring of the kernel's.
            if standing == Standing::Attached || !plan.needs_agent() {
                return Err(error);
            }
            self.notes.push(Advice::of(&error.context(format!("the JVM {} has only the agent's samples", process.0))));
        }
        if has_spare && clock.is_some() {
            // Rings for what the JVM may start are not worth failing for.
            let spare = self.open_outside(&Scope::FromExec(process), true, true);
            self.notes.extend(
                spare.err().map(|error| Advice::of(&error.context("processes that the JVM starts are not sampled"))),
            );
        }
        if let Some(advice) = plan.access.advice().filter(|_| timer_period.is_some()) {
            let cause = format!(
                "the agent's CPU timers stand in, with no kernel frames and at most one sample a kernel tick: {}",
                advice.cause
            );
            self.notes.push(Advice::new(cause, advice.cure));
        }
        agent.proceed(None);
        self.sources.push(Box::new(agent));
        self.present.push(process);
        Ok(())
    }

    fn fall_back(&mut self, error: anyhow::Error, process: Process) -> Result<()> {
        if self.insists_on_agent() {
            return Err(error);
        }
        self.circumstances.agent_would_help = false;
        self.notes.push(walker_note(&format!("{error:#}")));
        self.open_scope(&Scope::Processes(vec![process]))
    }

    /// Samples a JVM from outside, but in the agent's shape, if loading the agent would harm it or be of no use.
    fn keep_agent_out(&mut self, process: Process) -> Result<bool> {
        let Some(cpu) = self.plan.cpu.filter(|_| !self.insists_on_agent() && link::beacon(process).is_none()) else {
            return Ok(false);
        };
        let plan = self.clock_plan(process, cpu, Share::Family);
        let caught = process.status().map_or(0, |status| status.caught_signals);
        let reason = if SIGNALS.iter().all(|signal| caught >> (signal - 1) & 1 == 1) {
            self.circumstances.agent_would_help = false;
            "the JVM's own code uses both SIGWINCH and SIGURG"
        } else if plan.has_walker && Jvm::open(process).is_some_and(|jvm| jvm.has_virtual_threads()) {
            "the JVM runs virtual threads, whose switches any agent slows for good"
        } else {
            return Ok(false);
        };
        self.sources.push(Box::new(plan.open_outside(Share::Family)?));
        self.notes.push(walker_note(reason));
        self.present.push(process);
        Ok(true)
    }

    fn attach(&mut self, jvm: Process) -> Result<()> {
        if self.keep_agent_out(jvm)? {
            return Ok(());
        }
        // An agent that is there already takes its memory only now. One that has started us was asked for.
        if !self.options.is_for_agent {
            attach::check_memory(jvm)?;
        }
        self.open_agent(jvm, agent_of(jvm)?, Standing::Attached)
    }

    fn refuse_without_jvm(&self, what: &str) -> Result<()> {
        if self.plan.needs_agent() {
            refuse!(
                "-e alloc and -e lock need a JVM, and {what}",
                "-e page-faults shows where any program's memory grows, and -e offcpu where it waits"
            );
        }
        Ok(())
    }

    pub fn open_scope(&mut self, scope: &Scope) -> Result<()> {
        self.refuse_without_jvm("-a and --cgroup name none")?;
        if self.options.engine == Engine::Asgct && !matches!(scope, Scope::Processes(_) if self.wants_signals()) {
            self.notes.push(Advice::fact(
                "`--java asgct` serves only -e cpu on named JVMs, so Java stacks are walked from outside",
            ));
        }
        self.open_outside(scope, true, false)?;
        if let Scope::Processes(processes) = scope {
            self.present.extend(processes);
        }
        Ok(())
    }

    pub fn open_processes(&mut self, processes: &[Process]) -> Result<()> {
        let (jvms, others): (Vec<Process>, Vec<Process>) = processes.iter().partition(|process| Jvm::is_in(**process));
        if let Some(other) = others.first() {
            let (pid, name) = (other.0, other.name().unwrap_or_default());
            self.refuse_without_jvm(&format!("process {pid} ({name}) is none"))?;
            if jvms.is_empty() && self.options.engine == Engine::Asgct {
                refuse!(
                    "process {pid} ({name}) is not a HotSpot JVM, or has not loaded one yet",
                    "leave --java out, or pass the pid of `java` itself"
                );
            }
        }
        let wants_agent = self.insists_on_agent() || self.wants_signals() && processes.len() == 1;
        if jvms.is_empty() || !wants_agent {
            return self.open_scope(&Scope::Processes(processes.to_vec()));
        }
        for jvm in jvms {
            self.check_version(jvm)?;
            if let Err(error) = self.attach(jvm) {
                self.fall_back(error, jvm)?;
            }
        }
        if others.is_empty() { Ok(()) } else { self.open_scope(&Scope::Processes(others)) }
    }
}
