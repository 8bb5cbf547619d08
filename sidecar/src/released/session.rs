//! A recording whose options and plan have a field for everything.

use std::time::Duration;

use anyhow::Result;

use super::sources::Filter;
use super::weaver::{Summary, Tap, routes_of, taps_of};
use crate::core::advice::Advice;
use crate::core::model::{Pid, Probe, nanos};
use crate::core::pipeline::{self, Detail};
use crate::core::process::Process;
use crate::core::profile::{Metric, Profile};
use crate::core::runtime::hotspot::{self, Engine};
use crate::core::session::{self, SignalHandling, Target, ThisHost, ThreadDump, ThreadState};
use crate::core::source::perf::Access;
use crate::core::source::perf_event::PerfEvent;
use crate::core::source::{AllocationProbe, ClockProbe, Controls, CountedProbe, Demands, Mark, Probes, Rate};

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub target: Target,
    /// Empty for `cpu`.
    pub events: Vec<String>,
    pub frequency: Option<u64>,
    pub period: Option<u64>,
    /// Bytes between allocation samples, where `period` is another event's.
    pub alloc_interval: Option<u64>,
    pub engine: Engine,
    pub user_only: bool,
    pub stack_size: Option<u32>,
    pub max_depth: Option<u16>,
    pub tracepoint_filter: Option<String>,
    pub waits: Filter,
    pub live: bool,
    /// Whether the tiers of Java frames are wanted, which `AsyncGetCallTrace` does not tell.
    pub tiers: bool,
    pub duration: Option<Duration>,
    pub window: Option<Duration>,
    /// Whether the target's own agent has started us. It waits for a connection, at its start and at its exit.
    pub is_for_agent: bool,
    pub detail: Detail,
}

impl Options {
    fn to_core(&self) -> session::Options {
        let Self { engine, max_depth, tiers, is_for_agent: is_started_by_agent, .. } = *self;
        let hotspot = hotspot::Settings { signatures: false, engine, max_depth, tiers, is_started_by_agent };
        session::Options {
            last: None,
            rules: Vec::new(),
            children: false,
            native_interval: None,
            target: self.target.clone(),
            events: self.events.clone(),
            frequency: self.frequency,
            period: self.period,
            alloc_interval: self.alloc_interval,
            user_only: self.user_only,
            capture: session::Capture::Perf,
            stack_size: self.stack_size,
            tracepoint_filter: self.tracepoint_filter.clone(),
            waits: self.waits.to_core(),
            live: self.live,
            first_window: None,
            shortest_lock_wait: Duration::ZERO,
            duration: self.duration,
            window: self.window,
            detail: self.detail.clone(),
            runtimes: crate::core::runtime::Settings::of(hotspot),
        }
    }
}

pub struct Plan {
    pub access: Access,
    pub metrics: Vec<Metric>,
    /// By probe.
    pub taps: Vec<Vec<Tap>>,
    /// With nanoseconds between samples.
    pub cpu: Option<(Probe, u64)>,
    /// Time off the CPU as it was asked for, and all of it for `wall` and `lock`.
    pub chosen_waits: Option<Probe>,
    pub all_waits: Option<Probe>,
    pub wait_rate: Rate,
    /// With bytes between samples.
    pub allocations: Option<(Probe, u32)>,
    pub monitors: Option<Probe>,
    pub counted: Vec<(Probe, PerfEvent, Rate)>,
    pub notes: Vec<Advice>,
}

impl Plan {
    pub fn new(options: &Options) -> Result<Self> {
        let session::Plan { probes, routes, notes, .. } = session::Plan::new(&options.to_core(), &ThisHost)?;
        Ok(Self {
            access: probes.access,
            taps: taps_of(&routes),
            metrics: routes.metrics,
            cpu: probes.cpu.map(|cpu| (cpu.probe, nanos(cpu.period))),
            chosen_waits: probes.chosen_waits,
            all_waits: probes.all_waits,
            wait_rate: probes.wait_rate,
            allocations: probes.allocations.map(|allocations| (allocations.probe, allocations.interval)),
            monitors: probes.locks,
            counted: probes.counted.into_iter().map(|counted| (counted.probe, counted.event, counted.rate)).collect(),
            notes,
        })
    }

    fn probes(&self, options: &Options) -> Probes {
        let is_for_locks = |probe: Probe| self.taps[usize::from(probe)].iter().all(|tap| tap.only_locks);
        let is_live_only = options.live;
        Probes {
            access: self.access,
            stack_size: options.stack_size,
            exact: None,
            native_memory: None,
            functions: Vec::new(),
            halts: None,
            cpu: self.cpu.map(|(probe, period)| ClockProbe { probe, period: Duration::from_nanos(period) }),
            counted: self
                .counted
                .iter()
                .cloned()
                .map(|(probe, event, rate)| CountedProbe { probe, event, rate })
                .collect(),
            chosen_waits: self.chosen_waits,
            wait_filter: options.waits.to_core(),
            all_waits: self.all_waits,
            wait_rate: self.wait_rate,
            are_waits_for_locks: self.all_waits.is_some_and(is_for_locks),
            allocations: self.allocations.map(|(probe, interval)| AllocationProbe { probe, interval, is_live_only }),
            locks: self.monitors,
        }
    }

    pub fn needs_agent(&self) -> bool {
        self.probes(&Options::default()).need_runtime()
    }

    /// Whether the CPU is sampled, and nothing else that a signal would disturb.
    pub fn can_signal(&self) -> bool {
        self.probes(&Options::default()).allow_signals()
    }
}

/// Where the profiles go.
pub trait Sink {
    /// Sampling has begun. The pid is that of the first target, or 0.
    fn started(&mut self, _pid: Pid, _notes: &[Advice], _controls: &Controls) {}

    fn progress(&mut self, _summary: &Summary) {}

    fn deliver(&mut self, profile: Profile, summary: Summary, mark: Mark) -> Result<()>;
}

struct Adapter<'a>(&'a mut dyn Sink);

impl session::Sink for Adapter<'_> {
    fn started(&mut self, pid: Pid, notes: &[Advice], controls: &Controls) {
        self.0.started(pid, notes, controls);
    }

    /// Its caller may set the controls at any time.
    fn heartbeat(&self) -> Option<Duration> {
        Demands::default().heartbeat
    }

    fn progress(&mut self, summary: &pipeline::Summary) {
        self.0.progress(&Summary::of(summary.clone()));
    }

    fn deliver(&mut self, profile: Profile, summary: pipeline::Summary, mark: Mark) -> Result<()> {
        self.0.deliver(profile, Summary::of(summary), mark)
    }
}

/// Returns the command's status, or 0.
pub fn run(options: &Options, plan: &Plan, sink: &mut dyn Sink) -> Result<u8> {
    let routes = routes_of(plan.metrics.clone(), &plan.taps);
    let plan =
        session::Plan { probes: plan.probes(options), routes, notes: plan.notes.clone(), without_exact_capture: None };
    session::run(&options.to_core(), &plan, SignalHandling::Install, &mut Adapter(sink))
}

pub struct Glance {
    pub tid: i32,
    pub name: String,
    /// The letter that `ps` shows.
    pub state: char,
    /// Its share of a CPU.
    pub cpu: f64,
}

/// The profile has a row for each thread whose stack could be had.
pub fn glance(process: Process, detail: Detail) -> Result<(Profile, Summary, Vec<Glance>)> {
    let ThreadDump { profile, summary, threads } = session::dump_threads(process, detail, Default::default());
    let glance = |ThreadState { tid, name, state, cpu, .. }| Glance { tid, name, state, cpu: cpu.unwrap_or(0.0) };
    Ok((profile, Summary::of(summary), threads.into_iter().map(glance).collect()))
}

/// The runtime that a process has, if we know it, with what it has to say.
pub fn runtime_of(process: Process) -> Option<(&'static str, Vec<Advice>)> {
    let (runtimes, notes) = session::runtimes_of(process);
    Some((runtimes.first()?.engine, notes))
}
