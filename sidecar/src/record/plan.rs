//! From the events that were asked for to the probes that measure them. All that can be refused is refused here.

use anyhow::Result;

use super::{Engine, Options, Tap};
use crate::advice::{Advice, Right, refuse};
use crate::profile::Metric;
use crate::sample::event::{PerfEvent, TRACEPOINT};
use crate::sample::perf::{self, Access};
use crate::sample::{Probe, Rate};
use crate::target::{SECOND, kernel_setting};

/// The events that are ours and not perf's.
pub const OWN_EVENTS: [(&str, &str); 5] = [
    ("cpu", "samples on a CPU (the default)"),
    ("offcpu", "microseconds blocked or waiting for a CPU"),
    ("wall", "microseconds on and off the CPU together"),
    ("alloc", "bytes allocated, by class (JDK 11 and later)"),
    ("lock", "microseconds waiting for monitors and java.util.concurrent locks"),
];

const DEFAULT_HERTZ: u64 = 99;
/// The kernel's clocks tick no faster, and a target would do little else than being sampled.
const MAX_HERTZ: u64 = 25_000;
/// Stacks a second for events that are counted.
const DEFAULT_BUDGET: u64 = 2000;
const DEFAULT_ALLOC_INTERVAL: u64 = 512 << 10;
const MAX_EVENTS: usize = 16;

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

fn clock_period(options: &Options) -> Result<u64> {
    let period = options.period.unwrap_or(SECOND / options.frequency.unwrap_or(DEFAULT_HERTZ));
    let most = kernel_setting("perf_event_max_sample_rate").map_or(MAX_HERTZ, |most| MAX_HERTZ.min(most.max(1) as u64));
    if period < SECOND / most {
        let shortest = SECOND / most;
        refuse!(
            "cannot sample every {period} ns: the limit here is {most} Hz",
            "pass at most -F {most}, or at least -c {shortest}"
        );
    }
    Ok(period.min(3600 * SECOND))
}

impl Plan {
    pub fn new(options: &Options) -> Result<Self> {
        let access = Access::probe();
        let budget = Rate::AtMost(options.frequency.unwrap_or(DEFAULT_BUDGET).min(MAX_HERTZ));
        let mut plan = Self {
            access: if options.user_only && access == Access::Kernel { Access::UserOnly } else { access },
            metrics: Vec::new(),
            taps: Vec::new(),
            cpu: None,
            chosen_waits: None,
            all_waits: None,
            wait_rate: budget,
            allocations: None,
            monitors: None,
            counted: Vec::new(),
            notes: Vec::new(),
        };
        if options.events.len() > MAX_EVENTS {
            refuse!("too many events", "pass at most {MAX_EVENTS}");
        }
        for name in options.events.iter().map(String::as_str).chain(options.events.is_empty().then_some("cpu")) {
            if plan.metrics.iter().all(|metric| metric.name != name) {
                plan.add(name, options, budget)?;
            }
        }
        if let (Some(period), None) = (options.period, plan.cpu) {
            plan.wait_rate = Rate::Period(period);
        } else if plan.cpu.is_some() {
            plan.wait_rate = Rate::AtMost(DEFAULT_BUDGET);
        }
        if plan.cpu.is_some() && access == Access::UserOnly && !options.user_only {
            plan.notes.extend(access.advice());
        }
        let has_filter = !options.waits.states.is_empty() || options.waits.shortest > 0;
        for (is_idle, flag, event) in [
            (options.live && plan.allocations.is_none(), "--live", "-e alloc"),
            (has_filter && plan.chosen_waits.is_none(), "--state or --min-block", "-e offcpu"),
            (
                options.tracepoint_filter.is_some() && plan.counted.iter().all(|(_, event, _)| event.filter.is_none()),
                "--filter",
                "a tracepoint",
            ),
        ] {
            if is_idle {
                refuse!("{flag} applies only to {event}", "add {event}, or leave it out");
            }
        }
        if options.live && options.window.is_some() {
            refuse!(
                "--live tells what is alive at the end, and a continuous recording has none",
                "use -d in place of --every"
            );
        }
        if plan.needs_agent() && options.engine == Engine::Vm {
            refuse!(
                "-e alloc and -e lock need the agent, which `--java vm` rules out",
                "leave --java out; or use -e offcpu or -e page-faults"
            );
        }
        Ok(plan)
    }

    fn probe(&mut self) -> Probe {
        self.taps.push(Vec::new());
        self.taps.len() as Probe - 1
    }

    fn tap(&mut self, probe: Probe, times: u64, over: u64, only_locks: bool) {
        self.taps[usize::from(probe)].push(Tap { metric: self.metrics.len() as u16, times, over, only_locks });
    }

    fn need_perf(&self) -> Result<()> {
        self.access
            .advice()
            .filter(|_| matches!(self.access, Access::Forbidden(_)))
            .map_or(Ok(()), |advice| Err(advice.into()))
    }

    fn cpu(&mut self, options: &Options) -> Result<(Probe, u64)> {
        if self.cpu.is_none() {
            self.cpu = Some((self.probe(), clock_period(options)?));
        }
        Ok(self.cpu.unwrap_or_default())
    }

    fn all_waits(&mut self) -> Probe {
        let probe = self.all_waits.unwrap_or_else(|| self.probe());
        *self.all_waits.insert(probe)
    }

    fn add(&mut self, name: &str, options: &Options, budget: Rate) -> Result<()> {
        let metric = match name {
            "cpu" => {
                let (probe, period) = self.cpu(options)?;
                self.tap(probe, 1, 1, false);
                Metric { period: Some(period), ..Metric::new(name, "count") }
            }
            "offcpu" => {
                self.need_perf()?;
                let is_all = options.waits.states.is_empty() && options.waits.shortest == 0;
                let probe = if is_all { self.all_waits() } else { self.probe() };
                self.chosen_waits = (!is_all).then_some(probe);
                self.tap(probe, 1, 1000, false);
                Metric::new(name, "microseconds")
            }
            "wall" => {
                self.need_perf()?;
                let ((running, period), waiting) = (self.cpu(options)?, self.all_waits());
                self.tap(running, period, 1000, false);
                self.tap(waiting, 1, 1000, false);
                Metric::new(name, "microseconds")
            }
            "alloc" => {
                let own = options.period.filter(|_| options.events.len() == 1);
                let interval = options.alloc_interval.or(own).unwrap_or(DEFAULT_ALLOC_INTERVAL);
                let probe = self.probe();
                self.allocations = Some((probe, interval.clamp(1 << 10, 1 << 30) as u32));
                self.tap(probe, 1, 1, false);
                Metric::new(name, "bytes")
            }
            "lock" => {
                let probe = self.probe();
                self.monitors = Some(probe);
                self.tap(probe, 1, 1000, false);
                match self.need_perf() {
                    Ok(()) => {
                        let parks = self.all_waits();
                        self.tap(parks, 1, 1000, true);
                    }
                    Err(error) => self.notes.push(Advice::of(
                        &error.context("only monitors are counted, and no java.util.concurrent locks"),
                    )),
                }
                Metric::new(name, "microseconds")
            }
            _ => self.add_perf_event(name, options, budget)?,
        };
        self.metrics.push(metric);
        Ok(())
    }

    fn add_perf_event(&mut self, name: &str, options: &Options, budget: Rate) -> Result<Metric> {
        let mut event = PerfEvent::parse(name, &OWN_EVENTS.map(|(name, _)| name))?;
        self.need_perf()?;
        event.exclude_kernel |= self.access == Access::UserOnly;
        if event.exclude_kernel && event.happens_in_kernel() {
            let cure = match Access::probe() {
                Access::Kernel if options.user_only => "leave --user-only out".into(),
                Access::Kernel => "leave its :u out".into(),
                _ => Right::Sample.or(&["`sysctl kernel.perf_event_paranoid=1`"]),
            };
            refuse!("`{name}` happens in the kernel, which is not being sampled", "{cure}; -e offcpu works as it is");
        }
        event.filter = options.tracepoint_filter.clone().filter(|_| event.kind == TRACEPOINT);
        perf::check(&event, true)?;
        let (rate, period) = match options.period {
            _ if event.is_clock() => (Rate::Period(clock_period(options)?), Some(clock_period(options)?)),
            Some(period) if event.needs_pmu() && period < 1000 => {
                refuse!(
                    "a sample for every {period} of `{name}` would leave the target no time to run",
                    "pass -c 1000 or more, or -F"
                )
            }
            Some(period) => (Rate::Period(period.min(1 << 62)), None),
            None if event.needs_pmu() => (Rate::Frequency(SECOND / clock_period(options)?), None),
            None => (budget, None),
        };
        let probe = self.probe();
        self.tap(probe, 1, 1, false);
        self.counted.push((probe, event, rate));
        Ok(Metric { period, ..Metric::new(name, "count") })
    }

    pub fn needs_agent(&self) -> bool {
        self.allocations.is_some() || self.monitors.is_some()
    }

    /// A signal at a context switch or at the entry to a system call causes the next one, so only the clock signals.
    pub fn can_signal(&self) -> bool {
        let only_for_locks = |probe: Probe| self.taps[usize::from(probe)].iter().all(|tap| tap.only_locks);
        self.cpu.is_some()
            && self.counted.is_empty()
            && self.chosen_waits.is_none()
            && self.all_waits.is_none_or(only_for_locks)
    }
}
