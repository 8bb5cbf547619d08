//! `stackweave stat`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::arguments::duration;
use crate::core::format::output;
use crate::core::process::launch::Launch;
use crate::core::process::{find, raise_descriptor_limit};
use crate::core::session::Relay;
use crate::core::source::Controls;
use crate::core::source::counters::{Counters, Reading};
use crate::core::source::perf::{self, Access};
use crate::core::source::perf_event::PerfEvent;

const USUAL: [&str; 8] = [
    "task-clock",
    "context-switches",
    "cpu-migrations",
    "page-faults",
    "cycles",
    "instructions",
    "branches",
    "branch-misses",
];

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("target").required(true))]
pub struct Arguments {
    /// Events by perf's names (repeatable) [default: those of perf stat]
    #[arg(short, long, value_name = "EVENT")]
    event: Vec<String>,
    /// Running processes: pids, or names that match one process each
    #[arg(short, long, value_name = "PID[,PID]", value_delimiter = ',', group = "target")]
    pid: Vec<String>,
    /// Stop after this long; a bare number is seconds
    #[arg(short, long, value_name = "TIME", value_parser = duration)]
    duration: Option<Duration>,
    /// Write the counts here, and not to stderr (repeatable)
    #[arg(short, long, value_name = "FILE")]
    output: Vec<PathBuf>,
    /// A command to run, with all that it starts
    #[arg(trailing_var_arg = true, group = "target")]
    command: Vec<OsString>,
}

fn remark(
    event: &PerfEvent,
    count: f64,
    readings: &[(PerfEvent, Option<Reading>)],
    elapsed: Duration,
) -> Option<String> {
    let plain = |event: &PerfEvent| event.name.trim_end_matches(":u").to_owned();
    let of = |name: &str| {
        readings
            .iter()
            .find(|(event, _)| plain(event) == name)?
            .1
            .map(|reading| reading.count as f64)
            .filter(|count| *count > 0.0)
    };
    let name = plain(event);
    let whole = match name.as_str() {
        "branch-misses" => Some("branches".into()),
        "cache-misses" => Some("cache-references".into()),
        name => name.strip_suffix("-misses").map(|access| format!("{access}s")),
    };
    Some(match name.as_str() {
        _ if event.is_clock() => format!("{:.3} CPUs utilized", count / elapsed.as_nanos() as f64),
        "cycles" => format!("{:.3} GHz", count / of("task-clock")?),
        "instructions" if of("cycles").is_some() => format!("{:.2} instructions per cycle", count / of("cycles")?),
        _ => match whole.and_then(|whole| Some((of(&whole)?, whole))) {
            Some((all, whole)) => format!("{:.2}% of all {whole}", 100.0 * count / all),
            None => format!(
                "{:.1} /sec",
                count / of("task-clock").map_or(elapsed.as_secs_f64(), |nanoseconds| nanoseconds / 1e9)
            ),
        },
    })
}

fn write(readings: &[(PerfEvent, Option<Reading>)], elapsed: Duration, out: &mut dyn Write) -> io::Result<()> {
    for (event, reading) in readings {
        let Some(Reading { count, share }) = *reading else {
            writeln!(out, "{:>18}      {}", "<not supported>", event.name)?;
            continue;
        };
        let value =
            if event.is_clock() { format!("{:>18.2} msec", count as f64 / 1e6) } else { format!("{count:>18}     ") };
        let remark =
            remark(event, count as f64, readings, elapsed).map(|remark| format!("# {remark}")).unwrap_or_default();
        let scaled =
            if share < 0.999 { format!(" (scaled from {:.0}% of the time)", share * 100.0) } else { String::new() };
        writeln!(out, "{value} {:<26} {remark}{scaled}", event.name)?;
    }
    writeln!(out, "\n{:>18.6} seconds time elapsed", elapsed.as_secs_f64())
}

fn events(names: &[String]) -> Result<Vec<PerfEvent>> {
    let access = Access::probe();
    access.require()?;
    let given = super::record::event_names(names);
    let parse = |name: &str| {
        let mut event = PerfEvent::parse(if name == "cpu" { "cpu-clock" } else { name }, &[])?;
        if access == Access::UserOnly && !event.exclude_kernel {
            event.exclude_kernel = true;
            event.name = format!("{name}:u");
        }
        // An event that was asked for by name must work.
        perf::check(&event, false).or_else(|advice| if given.is_empty() { Ok(()) } else { Err(advice) })?;
        Ok(event)
    };
    if given.is_empty() {
        USUAL.into_iter().map(parse).collect()
    } else {
        given.iter().map(String::as_str).map(parse).collect()
    }
}

pub fn run(arguments: &Arguments) -> Result<u8> {
    let events = events(&arguments.event)?;
    for path in &arguments.output {
        output::check(path)?;
    }
    let mut processes = arguments.pid.iter().map(|word| find::process(word)).collect::<Result<Vec<_>>>()?;
    let mut child = processes.is_empty().then(|| Launch::new(&arguments.command)?.spawn_held()).transpose()?;
    processes.extend(child.as_ref().map(|child| child.process()));
    raise_descriptor_limit();
    let (controls, is_held) = (Controls::default(), child.is_some());
    let relay = Relay::install(&controls, is_held)?;
    let open = |event: &PerfEvent| {
        let can_count = !event.is_out_of_sight() && perf::check(event, false).is_ok();
        can_count.then(|| Counters::open(event, &processes, is_held)).transpose()
    };
    let counters = events.iter().map(open).collect::<Result<Vec<_>, _>>()?;
    let start = Instant::now();
    if let Some(child) = &mut child {
        child.release()?;
    }
    while !controls.stop.load(SeqCst) && arguments.duration.is_none_or(|duration| start.elapsed() < duration) {
        if child
            .as_mut()
            .map_or_else(|| !processes.iter().any(|process| process.is_alive()), |child| child.status().is_some())
        {
            break;
        }
        std::thread::sleep((start.elapsed() / 200).clamp(Duration::from_micros(200), Duration::from_millis(10)));
    }
    let (elapsed, readings): (_, Vec<_>) = (
        start.elapsed(),
        events.into_iter().zip(counters).map(|(event, counters)| (event, counters.map(Counters::read))).collect(),
    );
    if arguments.output.is_empty() {
        let _ = write(&readings, elapsed, &mut io::stderr());
    }
    for path in &arguments.output {
        output::write(path, |out| write(&readings, elapsed, out))?;
    }
    Ok(child.map_or(0, |child| relay.wait_for(child)))
}
