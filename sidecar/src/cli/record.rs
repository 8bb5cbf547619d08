//! `stackweave record`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use super::arguments::{Naming, Showing, Targets, duration, period};
use super::delivery::{Delivery, Destinations};
use crate::core::export;
use crate::core::format::output::Output;
use crate::core::model::State;
use crate::core::runtime;
use crate::core::runtime::hotspot::{self, Engine};
use crate::core::session::{self, Capture, Options, Plan, Rule, SignalHandling, ThisHost};
use crate::core::source::WaitFilter;
use crate::core::source::exact::MAX_STACK;

fn wait_state(text: &str) -> Result<State, String> {
    match text.to_ascii_lowercase().as_str() {
        "interruptible" | "s" | "1" => Ok(State::Interruptible),
        "uninterruptible" | "d" | "2" => Ok(State::Uninterruptible),
        "preempted" | "r" | "0" => Ok(State::Preempted),
        _ => Err("expected interruptible, uninterruptible or preempted".into()),
    }
}

fn stack_size(text: &str) -> Result<u32, String> {
    period(text)
        .ok()
        .filter(|size| (64..=MAX_STACK.into()).contains(size))
        .map(|size| size as u32)
        .ok_or("expected 64 to 1m bytes".into())
}

fn window(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|window| *window >= Duration::from_millis(100))
        .ok_or("a window lasts at least 100ms".into())
}

fn last(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|last| *last >= Duration::from_millis(500)).ok_or("keep at least 500ms".into())
}

fn rule(text: &str) -> Result<Rule, String> {
    let rule = match text.to_ascii_lowercase().split_once('>').map(|(name, limit)| (name.trim(), limit.trim())) {
        Some(("cpu", limit)) => {
            let percent = limit.trim_end_matches('%').trim().parse().ok();
            percent.filter(|percent: &f64| *percent > 0.0 && percent.is_finite()).map(Rule::CpuAbove)
        }
        // A bare number would be seconds, which nobody means.
        Some(("stall", limit)) if limit.ends_with(char::is_alphabetic) => duration(limit).ok().map(Rule::StallAbove),
        _ => None,
    };
    rule.ok_or(
        "expected a rule such as 'cpu>200%' or 'stall>200ms', in quotes that keep the shell from taking the >".into(),
    )
}

/// The flags that `top` has too.
#[derive(clap::Args)]
#[command(next_help_heading = "What to measure")]
pub struct Sampling {
    /// cpu, wall, offcpu, alloc, lock, nativemem, stall, ttsp, uprobe:FILE:FUNCTION, kprobe:FUNCTION, or a perf event or
    /// tracepoint (repeatable) [default: cpu]
    #[arg(short, long, value_name = "EVENT")]
    event: Vec<String>,
    /// Samples a second [default: 99; for counted events, at most 2000]
    #[arg(short = 'F', long, value_name = "HZ", value_parser = clap::value_parser!(u64).range(1..=1_000_000), conflicts_with = "count")]
    freq: Option<u64>,
    /// A sample for so many events, nanoseconds of CPU, or bytes allocated
    #[arg(short, long, value_name = "PERIOD", value_parser = period)]
    count: Option<u64>,
    /// Stop after this long, such as 30s; a bare number is seconds
    #[arg(short, long, value_name = "TIME", value_parser = duration)]
    duration: Option<Duration>,
    /// How Java stacks are taken
    #[arg(long, value_enum, default_value_t, value_name = "ENGINE")]
    java: Engine,
    /// Leave the kernel out
    #[arg(long, alias = "all-user")]
    user_only: bool,
    /// How the kernel copies a stack
    #[arg(long, value_enum, default_value_t, value_name = "WAY")]
    capture: Capture,
    /// The most bytes of stack that are copied for a sample [default: 1m with bpf, 64k with perf]
    #[arg(long, value_name = "BYTES", value_parser = stack_size)]
    stack_size: Option<u32>,
    /// Java frames that the agent takes [default: 8192]
    #[arg(long, value_name = "FRAMES", value_parser = clap::value_parser!(u16).range(1..))]
    max_depth: Option<u16>,
    /// For tracepoints, the kernel's filter, such as 'count > 4096'
    #[arg(long, value_name = "EXPRESSION")]
    filter: Option<String>,
    /// For offcpu, only these waits: interruptible, uninterruptible, preempted
    #[arg(long, value_name = "STATE", value_delimiter = ',', value_parser = wait_state)]
    state: Vec<State>,
    /// For offcpu, drop shorter waits, such as 1ms; for stall, the shortest that counts [default: 50ms]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    min_block: Option<Duration>,
    /// For offcpu, put the stack of whoever ended each wait on top of it
    #[arg(long)]
    wakers: bool,
    /// For alloc, only what is still alive at the end; for nativemem, only what has not been freed
    #[arg(long)]
    live: bool,
    /// With -p, also the descendants that exist already
    #[arg(long, requires = "pid")]
    children: bool,
    /// Call graphs are always recorded
    #[arg(short = 'g', hide = true)]
    _call_graph: bool,
}

/// Splits at commas, but not inside `pmu/a=1,b=2/`.
pub fn event_names(lists: &[String]) -> Vec<String> {
    let mut is_inside = false;
    let names = lists.iter().flat_map(|list| {
        let splits = |c: char| {
            is_inside ^= c == '/' && !list.contains("uprobe:");
            c == ',' && !is_inside
        };
        list.split(splits).map(|name| name.trim().to_owned()).collect::<Vec<_>>()
    });
    names.collect()
}

impl Sampling {
    pub fn options(self) -> Options {
        let hotspot = hotspot::Settings { engine: self.java, max_depth: self.max_depth, ..Default::default() };
        Options {
            events: event_names(&self.event),
            frequency: self.freq,
            period: self.count,
            user_only: self.user_only,
            capture: self.capture,
            stack_size: self.stack_size,
            tracepoint_filter: self.filter,
            waits: WaitFilter { states: self.state, shortest: self.min_block.unwrap_or_default(), wakers: self.wakers },
            runtimes: runtime::Settings::of(hotspot),
            live: self.live,
            children: self.children,
            duration: self.duration,
            ..Options::default()
        }
    }
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  stackweave record -o app.html -- java App
  stackweave record -p 4711 -d 30s -o app.svg
  stackweave record -p shop.jar -e offcpu -d 10s
  stackweave record -p 4711 -e nativemem --live -d 60s -o leak.html
  stackweave record -p 4711 -e cpu,stall --last 60s --when 'stall>200ms' -o spike-%t.html
  stackweave record --cgroup system.slice/shop.service --every 60s --keep 1440 -o shop-%t.pb.gz

SIGUSR1 writes the profile so far, and the recording goes on.")]
pub struct Arguments {
    /// .html .svg .folded .collapsed .pb.gz .pprof .jfr .cpuprofile .speedscope.json .json .txt, or - for folded text
    /// on stdout (repeatable); %t, %p, %n and %e become the time, the pid, the window's number and the event
    /// [default: stackweave-%t.html]
    #[arg(short, long, value_name = "FILE")]
    output: Vec<String>,
    /// Write the closing summary as JSON
    #[arg(long, value_name = "FILE")]
    summary: Option<PathBuf>,
    /// Write a profile for each window of this length, and follow a name or a cgroup through restarts
    #[arg(long, value_name = "TIME", value_parser = window, group = "series")]
    every: Option<Duration>,
    /// Keep only so much of the newest time, and write that on SIGUSR1, at the end, and when the target dies
    #[arg(long, value_name = "TIME", value_parser = last, conflicts_with_all = ["live", "push"], group = "series")]
    last: Option<Duration>,
    /// With --last, also write it when this happens: 'cpu>200%' or 'stall>200ms' (repeatable)
    #[arg(long, value_name = "RULE", value_parser = rule, requires = "last")]
    when: Vec<Rule>,
    /// With --every or --last, keep only this many of the newest files on disk
    #[arg(long, value_name = "COUNT", requires = "series", value_parser = clap::value_parser!(u64).range(1..))]
    keep: Option<u64>,
    /// Take each stack in two ways where there are two, and count how often they agree
    #[arg(long)]
    cross_check: bool,
    #[command(flatten)]
    targets: Targets,
    #[command(flatten)]
    sampling: Sampling,
    #[command(flatten)]
    showing: Showing,
    #[command(flatten)]
    naming: Naming,
    #[command(flatten)]
    pushing: export::Settings,
}

pub fn run(arguments: Arguments) -> Result<u8> {
    let style = arguments.showing.style();
    let mut options = Options {
        target: arguments.targets.target(),
        window: arguments.every,
        last: arguments.last,
        rules: arguments.when,
        detail: arguments.naming.detail(false)?,
        ..arguments.sampling.options()
    };
    arguments.naming.apply(&mut options.runtimes);
    options.detail.preferences.cross_check = arguments.cross_check;
    let plan = Plan::new(&options, &ThisHost)?;
    let outputs = arguments.output.iter().map(|template| Output::new(template, None)).collect::<Result<_>>()?;
    let destinations = Destinations {
        outputs,
        style,
        summary: arguments.summary,
        keep: arguments.keep,
        push: export::Push::new(&arguments.pushing)?,
    };
    let mut delivery = Delivery::new(destinations, &mut options, &plan)?;
    session::run(&options, &plan, SignalHandling::Install, &mut delivery)
}
