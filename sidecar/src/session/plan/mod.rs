//! From the events that were asked for to the probes that measure them. All that can be refused is refused here.

#[cfg(test)]
mod tests;

use std::time::Duration;

use anyhow::Result;

use super::host::Host;
use super::options::{Capture, Options, Rule};
use crate::core::advice::{Advice, Right, refuse};
use crate::core::model::{Probe, nanos};
use crate::core::pipeline::{Route, Routes};
use crate::core::profile::Metric;
use crate::core::runtime::LOCK_WAITS;
use crate::core::source::exact::{MAX_STACK, Programs};
use crate::core::source::perf::Access;
use crate::core::source::perf_event::{PROBED_BY_NAME, TRACEPOINT};
use crate::core::source::{
    AllocationProbe, ClockProbe, CountedProbe, FunctionProbe, HaltProbes, NativeMemoryProbe, Probes, Rate, StackCopy,
    wakeups,
};

/// The events that are ours and not perf's.
pub const OWN_EVENTS: [&str; 8] = ["cpu", "offcpu", "wall", "alloc", "lock", "nativemem", "stall", "ttsp"];
/// async-profiler's names for `cpu`.
const CLOCKS: [&str; 2] = ["itimer", "ctimer"];
const IN_BYTES: [&str; 2] = ["alloc", "nativemem"];

const DEFAULT_HERTZ: u64 = 99;
/// A wait for a safepoint is worth knowing from a few milliseconds on.
const SAFEPOINT_HERTZ: u64 = 499;
const DEFAULT_STALL: Duration = Duration::from_millis(50);
/// The kernel's clocks tick no faster, and a target would do little else than being sampled.
const MAX_HERTZ: u64 = 25_000;
const LONGEST_PERIOD: Duration = Duration::from_secs(3600);
/// Stacks a second for events that are counted.
const DEFAULT_BUDGET: u64 = 2000;
const DEFAULT_ALLOC_INTERVAL: u64 = 512 << 10;
const DEFAULT_NATIVE_INTERVAL: u64 = 128 << 10;
/// Counted events come in bursts, of about so many a second on each CPU.
const BURST_HERTZ: u64 = 5000;
const MAX_EVENTS: usize = 16;
const NANOS_IN_A_SECOND: u64 = 1_000_000_000;
const NANOS_IN_A_MICROSECOND: u64 = 1000;

pub struct Plan {
    pub probes: Probes,
    pub routes: Routes,
    pub notes: Vec<Advice>,
    /// Why perf's copies are taken, where the user has not asked for them.
    pub without_exact_capture: Option<Advice>,
}

/// Whether it means the same on every host.
pub fn is_own_event(name: &str) -> bool {
    OWN_EVENTS.iter().chain(&CLOCKS).chain(&PROBED_BY_NAME).any(|own| *own == name)
}

/// The file and the function of `uprobe:FILE:FUNCTION`. A function's name may have `::` in it.
fn split_uprobe(text: &str) -> (Option<&str>, &str) {
    match text.split_once(':') {
        Some((file, function)) if !function.starts_with(':') => (Some(file).filter(|file| !file.is_empty()), function),
        _ => (None, text),
    }
}

fn unserved_advice(event: &str) -> Advice {
    Advice::new(
        format!("`{event}` is a tracepoint or a precise event, of which only perf can copy the stack, up to 64 KB"),
        "sample another event",
    )
}

struct Planner<'a> {
    options: &'a Options,
    host: &'a dyn Host,
    /// What the host allows, though the user may want less.
    access: Access,
    /// The rate of an event that is counted.
    budget: Rate,
    plan: Plan,
}

impl Plan {
    pub fn new(options: &Options, host: &dyn Host) -> Result<Self> {
        if options.events.len() > MAX_EVENTS {
            refuse!("too many events", "pass at most {MAX_EVENTS}");
        }
        let mut planner = Planner::new(options, host);
        if options.events.is_empty() {
            planner.add("cpu")?;
        }
        for name in &options.events {
            let name = if CLOCKS.contains(&name.as_str()) { "cpu" } else { name };
            if planner.plan.routes.metrics.iter().all(|metric| metric.name != name) {
                planner.add(name)?;
            }
        }
        // What a rule goes by is measured, though it may be in no profile.
        for rule in &options.rules {
            match rule {
                Rule::CpuAbove(_) => planner.cpu().map(drop)?,
                Rule::StallAbove(_) => planner.stalls().map(drop)?,
            }
        }
        planner.finish()
    }
}

impl<'a> Planner<'a> {
    fn new(options: &'a Options, host: &'a dyn Host) -> Self {
        let access = host.access();
        let wanted = if options.user_only && access == Access::Kernel { Access::UserOnly } else { access };
        let budget = Rate::AtMost(options.frequency.unwrap_or(DEFAULT_BUDGET).min(MAX_HERTZ));
        let probes = Probes {
            stack_size: options.stack_size,
            wait_filter: options.waits.clone(),
            ..Probes::new(wanted, budget)
        };
        Self {
            options,
            host,
            access,
            budget,
            plan: Plan { probes, routes: Routes::default(), notes: Vec::new(), without_exact_capture: None },
        }
    }

    fn clock_period(&self) -> Result<Duration> {
        let hertz = self.options.frequency.unwrap_or(if self.options.events == ["ttsp"] {
            SAFEPOINT_HERTZ
        } else {
            DEFAULT_HERTZ
        });
        let period = self.options.period.unwrap_or(NANOS_IN_A_SECOND / hertz);
        let most = self.host.max_sample_rate().unwrap_or(MAX_HERTZ).min(MAX_HERTZ);
        let shortest = NANOS_IN_A_SECOND / most;
        if period < shortest {
            refuse!(
                "cannot sample every {period} ns: the limit here is {most} Hz",
                "pass at most -F {most}, or at least -c {shortest}"
            );
        }
        Ok(Duration::from_nanos(period).min(LONGEST_PERIOD))
    }

    fn new_probe(&mut self) -> Probe {
        self.plan.routes.by_probe.push(Vec::new());
        self.plan.routes.by_probe.len() as Probe - 1
    }

    /// To the metric that is being added.
    fn unscaled(&self) -> Route {
        Route::to(self.plan.routes.metrics.len() as u16)
    }

    fn in_microseconds(&self) -> Route {
        Route { over: NANOS_IN_A_MICROSECOND, ..self.unscaled() }
    }

    fn route(&mut self, probe: Probe, route: Route) {
        self.plan.routes.by_probe[usize::from(probe)].push(route);
    }

    fn cpu(&mut self) -> Result<ClockProbe> {
        if let Some(cpu) = self.plan.probes.cpu {
            return Ok(cpu);
        }
        let cpu = ClockProbe { period: self.clock_period()?, probe: self.new_probe() };
        Ok(*self.plan.probes.cpu.insert(cpu))
    }

    fn all_waits(&mut self) -> Probe {
        let probe = self.plan.probes.all_waits.unwrap_or_else(|| self.new_probe());
        *self.plan.probes.all_waits.insert(probe)
    }

    fn add(&mut self, name: &str) -> Result<()> {
        let metric = match name {
            "cpu" => {
                let cpu = self.cpu()?;
                self.route(cpu.probe, self.unscaled());
                Metric { period: Some(nanos(cpu.period)), ..Metric::new(name, "count") }
            }
            "offcpu" => {
                self.add_off_cpu()?;
                Metric::new(name, "microseconds")
            }
            "wall" => {
                self.access.require()?;
                let cpu = self.cpu()?;
                self.route(cpu.probe, Route { times: nanos(cpu.period), ..self.in_microseconds() });
                let waits = self.all_waits();
                self.route(waits, self.in_microseconds());
                Metric::new(name, "microseconds")
            }
            "alloc" => {
                self.add_allocations();
                Metric::new(name, "bytes")
            }
            "lock" => {
                self.add_locks();
                Metric::new(name, "microseconds")
            }
            "nativemem" => {
                self.add_native_memory();
                Metric::new(name, "bytes")
            }
            "stall" | "ttsp" => {
                let probe = if name == "stall" { self.stalls()? } else { self.safepoints()? };
                self.route(probe, self.in_microseconds());
                Metric::new(name, "microseconds")
            }
            _ if name.starts_with("uprobe:") || name.starts_with("kprobe:") || PROBED_BY_NAME.contains(&name) => {
                self.add_function(name)?;
                Metric::new(name, "count")
            }
            _ => self.add_perf_event(name)?,
        };
        self.plan.routes.metrics.push(metric);
        Ok(())
    }

    fn halts(&mut self) -> Result<HaltProbes> {
        if let Some(halts) = self.plan.probes.halts {
            return Ok(halts);
        }
        self.access.require()?;
        let shortest = Some(self.options.waits.shortest).filter(|chosen| !chosen.is_zero()).unwrap_or(DEFAULT_STALL);
        let of_rule = |rule: &Rule| if let Rule::StallAbove(limit) = rule { Some(*limit) } else { None };
        let shortest = self.options.rules.iter().filter_map(of_rule).fold(shortest, Duration::min);
        Ok(HaltProbes { stalls: None, safepoints: None, clock: self.cpu()?, blocked: self.new_probe(), shortest })
    }

    fn stalls(&mut self) -> Result<Probe> {
        let halts = self.halts()?;
        let probe = halts.stalls.unwrap_or_else(|| self.new_probe());
        self.plan.probes.halts = Some(HaltProbes { stalls: Some(probe), ..halts });
        Ok(probe)
    }

    fn safepoints(&mut self) -> Result<Probe> {
        let (halts, probe) = (self.halts()?, self.new_probe());
        self.plan.probes.halts = Some(HaltProbes { safepoints: Some(probe), ..halts });
        Ok(probe)
    }

    fn add_off_cpu(&mut self) -> Result<()> {
        self.access.require()?;
        if self.options.waits.wakers {
            if self.access != Access::Kernel {
                let cure = Right::Sample.or(&["leave --wakers out"]);
                refuse!("--wakers needs the kernel's tracepoints, which may not be sampled", "{cure}");
            }
            self.host.check(&wakeups::event()?)?;
        }
        let probe = if self.options.waits.wants_all() {
            self.all_waits()
        } else {
            let probe = self.new_probe();
            *self.plan.probes.chosen_waits.insert(probe)
        };
        self.route(probe, self.in_microseconds());
        Ok(())
    }

    /// `-c`, unless an event with a clock or a count takes it.
    fn period_in_bytes(&self) -> Option<u64> {
        let (events, is_in_bytes) = (&self.options.events, |name: &String| IN_BYTES.contains(&name.as_str()));
        let are_chosen =
            events.iter().any(is_in_bytes) && events.iter().all(|name| is_in_bytes(name) || name == "lock");
        if are_chosen { self.options.period } else { None }
    }

    fn add_allocations(&mut self) {
        let interval = self.options.alloc_interval.or(self.period_in_bytes()).unwrap_or(DEFAULT_ALLOC_INTERVAL);
        let interval = interval.clamp(1 << 10, 1 << 30) as u32;
        let probe = self.new_probe();
        self.plan.probes.allocations = Some(AllocationProbe { probe, interval, is_live_only: self.options.live });
        self.route(probe, self.unscaled());
    }

    fn add_native_memory(&mut self) {
        let chosen = self.options.native_interval.or(self.period_in_bytes());
        let probe = self.new_probe();
        self.plan.probes.native_memory = Some(NativeMemoryProbe {
            probe,
            interval: chosen.unwrap_or(DEFAULT_NATIVE_INTERVAL).min(1 << 30) as u32,
            may_thin_out: chosen.is_none(),
            is_live_only: self.options.live,
            is_continuous: self.options.window.is_some(),
        });
        self.plan.routes.live_allocations = self.options.live.then_some(probe);
        self.route(probe, self.unscaled());
    }

    fn add_function(&mut self, name: &str) -> Result<()> {
        let (kind, place) = name.split_once(':').unwrap_or(("uprobe", name));
        let is_in_kernel = kind == "kprobe";
        let (file, function) = if is_in_kernel { (None, place) } else { split_uprobe(place) };
        if function.is_empty() || function.contains('/') && file.is_none() {
            refuse!("`{name}` names no function", "pass uprobe:FILE:FUNCTION or kprobe:FUNCTION");
        }
        self.access.require()?;
        self.host.check_probes(is_in_kernel)?;
        let probe = self.new_probe();
        self.plan.probes.functions.push(FunctionProbe {
            probe,
            name: name.into(),
            function: function.into(),
            is_in_kernel,
            file: file.map(Into::into),
            rate: self.options.period.filter(|_| self.options.events.len() == 1).map_or(self.budget, Rate::Period),
        });
        self.route(probe, self.unscaled());
        Ok(())
    }

    fn add_locks(&mut self) {
        let probe = self.new_probe();
        self.plan.probes.locks = Some(probe);
        let route = Route { shortest: self.options.shortest_lock_wait, ..self.in_microseconds() };
        if !route.shortest.is_zero() {
            self.plan
                .notes
                .push(Advice::fact(format!("waits for locks of less than {:?} are left out", route.shortest)));
        }
        self.route(probe, route);
        match self.access.require() {
            Ok(()) => {
                let waits = self.all_waits();
                self.route(waits, Route { selector: Some(LOCK_WAITS), ..route });
            }
            Err(Advice { cause, cure }) => {
                self.plan.notes.push(Advice::new(format!("{}: {cause}", LOCK_WAITS.loss_without_waits()), cure));
            }
        }
    }

    fn add_perf_event(&mut self, name: &str) -> Result<Metric> {
        let mut event = self.host.event(name, &OWN_EVENTS)?;
        self.access.require()?;
        event.exclude_kernel |= self.plan.probes.access == Access::UserOnly;
        if event.is_out_of_sight() {
            let cure = match self.access {
                Access::Kernel if self.options.user_only => "leave --user-only out".into(),
                Access::Kernel => "leave its :u out".into(),
                _ => Right::Sample.or(&["`sysctl kernel.perf_event_paranoid=1`"]),
            };
            refuse!("`{name}` happens in the kernel, which is not being sampled", "{cure}; -e offcpu works as it is");
        }
        if event.kind == TRACEPOINT {
            event.filter = self.options.tracepoint_filter.clone();
        }
        self.host.check(&event)?;
        let mut metric = Metric::new(name, "count");
        let rate = match self.options.period {
            _ if event.is_clock() => Rate::Period(*metric.period.insert(nanos(self.clock_period()?))),
            Some(period) if event.needs_pmu() && period < 1000 => refuse!(
                "a sample for every {period} of `{name}` would leave the target no time to run",
                "pass -c 1000 or more, or -F"
            ),
            Some(period) => Rate::Period(period.min(1 << 62)),
            None if event.needs_pmu() => Rate::Frequency(NANOS_IN_A_SECOND / nanos(self.clock_period()?)),
            None => self.budget,
        };
        let probe = self.new_probe();
        self.route(probe, self.unscaled());
        self.plan.probes.counted.push(CountedProbe { probe, event, rate });
        Ok(metric)
    }

    /// A flag that has no effect is a mistake that the user would not notice.
    fn refuse_unused_flags(&self) -> Result<()> {
        let (options, probes) = (self.options, &self.plan.probes);
        let has_filtered_event = probes.counted.iter().any(|counted| counted.event.filter.is_some());
        let has_stalls = probes.halts.is_some_and(|halts| halts.stalls.is_some());
        for (is_unused, flag, event) in [
            (
                options.live && probes.allocations.is_none() && probes.native_memory.is_none(),
                "--live",
                "-e alloc or -e nativemem",
            ),
            (options.waits.wakers && probes.chosen_waits.is_none(), "--wakers", "-e offcpu"),
            (!options.waits.states.is_empty() && probes.chosen_waits.is_none(), "--state", "-e offcpu"),
            (
                !options.waits.shortest.is_zero() && probes.chosen_waits.is_none() && !has_stalls,
                "--min-block",
                "-e offcpu or -e stall",
            ),
            (options.tracepoint_filter.is_some() && !has_filtered_event, "--filter", "a tracepoint"),
        ] {
            if is_unused {
                refuse!("{flag} applies only to {event}", "add {event}, or leave it out");
            }
        }
        Ok(())
    }

    fn choose_capture(&mut self) -> Result<()> {
        let probes = &mut self.plan.probes;
        let programs = if probes.functions.is_empty() { Programs::ForEvents } else { Programs::ForProbesToo };
        let has_bursts = programs == Programs::ForProbesToo || !probes.counted.is_empty() || probes.has_waits();
        let hertz = probes.cpu.map_or(0, |cpu| NANOS_IN_A_SECOND / nanos(cpu.period));
        let hertz = if has_bursts { hertz.max(BURST_HERTZ) } else { hertz };
        let unserved = probes.counted.iter().map(|counted| &counted.event).find(|event| !event.takes_program());
        let exact = match self.options.capture {
            Capture::Perf => None,
            Capture::Auto if !probes.has_copies() => None,
            Capture::Auto | Capture::Bpf => Some(probes.access.require().and_then(|()| match unserved {
                Some(event) if !probes.has_events_for_program() => Err(unserved_advice(&event.name)),
                _ => self.host.exact_capture(hertz, probes.stack_size.unwrap_or(MAX_STACK), programs),
            })),
        };
        match exact {
            Some(Ok(exact)) => {
                self.plan.notes.extend(unserved.map(|event| Advice::fact(unserved_advice(&event.name).cause)));
                probes.exact = Some(exact);
                return Ok(());
            }
            Some(Err(Advice { cause, cure })) if self.options.capture == Capture::Bpf => {
                refuse!("`--capture bpf` cannot be had: {cause}", "{cure}; or pass `--capture perf`")
            }
            Some(Err(Advice { cause, cure })) if programs == Programs::ForProbesToo => {
                refuse!("probes need exact capture, and {cause}", "{cure}")
            }
            None if programs == Programs::ForProbesToo => {
                refuse!(
                    "probes need exact capture, without which each thread would need its own",
                    "leave --capture out"
                )
            }
            Some(Err(refusal)) => self.plan.without_exact_capture = Some(refusal),
            None => {}
        }
        if probes.stack_size.is_some_and(|size| size > StackCopy::MAX_SIZE.next_power_of_two()) {
            let cure = self.plan.without_exact_capture.as_ref().map_or("pass `--capture bpf`", |refusal| &refusal.cure);
            refuse!("perf's copy of a stack holds no more than 64k", "lower --stack-size; or {cure}");
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Plan> {
        self.refuse_unused_flags()?;
        let other_period = self.options.period.filter(|_| self.period_in_bytes().is_none());
        let Plan { probes, routes, notes, .. } = &mut self.plan;
        if other_period.is_some() && (probes.allocations.is_some() || probes.native_memory.is_some()) {
            let cause = "-c is the period of the other events, and allocations are sampled at their default";
            notes.push(Advice::new(cause, "to change theirs, record them on their own"));
        }
        if self.options.live && probes.allocations.is_some() && self.options.window.is_some() {
            refuse!(
                "for -e alloc, --live tells what is alive at the end, and a continuous recording has none",
                "use `record` with -d, and no --every"
            );
        }
        routes.halts = probes.halts;
        // -F and -c are the clock's where there is one.
        if probes.cpu.is_some() {
            probes.wait_rate = Rate::AtMost(DEFAULT_BUDGET);
        } else if let Some(period) = other_period {
            probes.wait_rate = Rate::Period(period);
        }
        if let Some(waits) = probes.all_waits {
            probes.are_waits_for_locks =
                routes.by_probe[usize::from(waits)].iter().all(|route| route.selector.is_some());
        }
        if probes.cpu.is_some() && self.access == Access::UserOnly && !self.options.user_only {
            notes.extend(self.access.advice());
        }
        self.options.runtimes.check(probes)?;
        self.choose_capture()?;
        Ok(self.plan)
    }
}
