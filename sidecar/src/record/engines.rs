//! Opens the sources for a plan and its targets, and chooses between the two Java engines.

use std::time::Duration;

use anyhow::Result;
use stackweave_wire::beacon::Beacon;
use stackweave_wire::control::Settings;

use super::{Engine, Options, Plan};
use crate::advice::{Advice, refuse};
use crate::hotspot::{self, Jvm, deliver};
use crate::runtime::{self, PLUGINS};
use crate::sample::event::PerfEvent;
use crate::sample::perf::Access;
use crate::sample::{
    AgentProbes, AgentSource, Filter, OffCpu, PerCpu, Rate, Request, Reservation, Scope, Signals, Source, link,
};
use crate::target::launch::{Child, Launch};
use crate::target::{Process, SECOND, now};

const DEFAULT_DEPTH: u16 = 8192;
/// A `java` that has not loaded the agent by then never will.
const AGENT_WAIT: u64 = 4 * SECOND;

pub struct Engines<'a> {
    plan: &'a Plan,
    options: &'a Options,
    pub sources: Vec<Box<dyn Source>>,
    pub notes: Vec<Advice>,
    /// The processes that are sampled from the start.
    pub present: Vec<Process>,
    is_java_command: bool,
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
        Self { plan, options, sources: Vec::new(), notes: Vec::new(), present: Vec::new(), is_java_command: false }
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

    /// Opens all of the plan's perf events. `with_cpu` is false where the agent samples that.
    fn open_outside(&mut self, scope: &Scope, with_cpu: bool, is_spare: bool) -> Result<()> {
        let (plan, clock) = (self.plan, self.clock());
        let cpu = plan.cpu.filter(|_| with_cpu).map(|(probe, period)| (probe, clock.clone(), Rate::Period(period)));
        if let Some(advice) = plan.access.advice().filter(|_| cpu.is_some() && !self.has_perf()) {
            return Err(advice.into());
        }
        let stack_size = self.options.stack_size.unwrap_or(u32::MAX).min(Request::MAX_STACK_SIZE) & !7;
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
    fn open_agent(&mut self, process: Process, beacon: Beacon, with_children: bool) -> Result<()> {
        let (plan, options) = (self.plan, self.options);
        let period = plan.cpu.map(|(_, period)| period).filter(|_| self.wants_signals());
        let settings = Settings {
            signals: period.is_some(),
            timer_period: period.filter(|_| !self.has_perf()),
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
        let reserved = plan.all_waits.map(|_| Reservation::for_one_source());
        let signals = period
            .filter(|_| self.has_perf())
            .map(|period| Signals::open(process, self.clock(), period))
            .transpose()?;
        drop(reserved);
        self.open_outside(&Scope::Processes(vec![process]), period.is_none(), false)?;
        if with_children && signals.is_some() {
            // Rings for what the JVM may start are not worth failing for.
            let spare = self.open_outside(&Scope::FromExec(process), true, true);
            self.notes.extend(
                spare.err().map(|error| Advice::of(&error.context("processes that the JVM starts are not sampled"))),
            );
        }
        if let Some(advice) = plan.access.advice().filter(|_| period.is_some() && !self.has_perf()) {
            let cause = format!(
                "the agent's CPU timers stand in, with no kernel frames and at most one sample a kernel tick: {}",
                advice.cause
            );
            self.notes.push(Advice::new(cause, advice.cure));
        }
        agent.proceed(signals);
        self.sources.push(Box::new(agent));
        self.present.push(process);
        Ok(())
    }

    fn fall_back(&mut self, error: anyhow::Error, process: Process) -> Result<()> {
        if self.insists_on_agent() {
            return Err(error);
        }
        self.notes.push(Advice::fact(format!("Java stacks are walked from outside, as with `--java vm`: {error:#}")));
        self.open_scope(&Scope::Processes(vec![process]))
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
            if let Err(error) = agent_of(jvm).and_then(|beacon| self.open_agent(jvm, beacon, false)) {
                self.fall_back(error, jvm)?;
            }
        }
        if others.is_empty() { Ok(()) } else { self.open_scope(&Scope::Processes(others)) }
    }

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
        match wanted.then(|| hotspot::launch::with_agent(launch)) {
            Some(Ok(())) => return Ok(true),
            Some(Err(error)) if self.insists_on_agent() => return Err(error),
            Some(Err(error)) => self.notes.push(Advice::of(&error.context("Java stacks are walked from outside"))),
            None => {}
        }
        PLUGINS.iter().try_for_each(|plugin| (plugin.prepare)(launch))?;
        Ok(false)
    }

    /// Lets a held command run, and records the first JVM that it becomes or starts.
    pub fn follow_to_agent(&mut self, child: &mut Child, gives_up: impl Fn() -> bool) -> Result<()> {
        child.release()?;
        let (process, start) = (child.process(), now());
        while child.status().is_none() && !gives_up() {
            if let Some((jvm, beacon)) =
                process.family().into_iter().find_map(|member| Some((member, link::beacon(member)?)))
            {
                if let Err(error) = self.check_version(jvm) {
                    if jvm != process {
                        self.notes.push(Advice::of(&error.context("nothing was recorded")));
                        return Ok(());
                    }
                    // It has not run any of the program yet.
                    child.signal(nix::sys::signal::Signal::SIGKILL);
                    return Err(error);
                }
                return self.open_agent(jvm, beacon, true).or_else(|error| self.fall_back(error, jvm));
            }
            if now() > start + AGENT_WAIT && !self.insists_on_agent() {
                return self.fall_back(anyhow::anyhow!("the JVM did not load the agent"), process);
            }
            std::thread::sleep(
                Duration::from_nanos((now() - start) / 50).clamp(Duration::from_micros(500), Duration::from_millis(20)),
            );
        }
        self.notes.push(Advice::fact("no JVM started, so nothing was recorded"));
        Ok(())
    }
}
