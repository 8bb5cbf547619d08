//! `stackweave dump`: top -H, jstack and pstack in one. Nothing is stopped, signalled or loaded.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use indexmap::IndexMap;
use nix::sys::signal::Signal;
use rustc_hash::FxHashMap;

use super::arguments::Naming;
use crate::core::process::find;
use crate::core::profile::{Labeller, Profile, View};
use crate::core::runtime::Settings;
use crate::core::session::{ThreadDump, ThreadState, dump_core, dump_threads};
use crate::core::text::printable;

const MAX_LISTED: usize = 8;

#[derive(clap::Args)]
pub struct Arguments {
    /// A pid, or a name that matches one process
    #[arg(short, long, value_name = "PID", required_unless_present = "core")]
    pid: Option<String>,
    /// A core file, of the kernel or of gcore; with --symfs, that of another machine
    #[arg(long, value_name = "FILE", conflicts_with = "pid")]
    core: Option<PathBuf>,
    /// Give each frame's source line
    #[arg(long)]
    lines: bool,
    /// Tell interpreted _[0], baseline _[1], optimised _[j] and inlined _[i] frames apart
    #[arg(long)]
    tiers: bool,
    /// List every thread of a group, and not only its first few
    #[arg(long)]
    threads: bool,
    #[command(flatten)]
    naming: Naming,
}

fn state(letter: char) -> &'static str {
    match letter {
        'R' => "running",
        'S' => "sleeping",
        'D' => "uninterruptible",
        'T' | 't' => "stopped",
        'I' => "idle",
        _ => "ended",
    }
}

/// The threads that have one stack.
#[derive(Default)]
struct Group {
    /// Each with its share of a CPU.
    headings: Vec<(String, f64)>,
    /// Those that have no heading too.
    count: u64,
}

/// By their labels, innermost first.
fn group(profile: &Profile, threads: &[ThreadState], labeller: &Labeller<'_>) -> IndexMap<Vec<u32>, Group> {
    let mut groups = IndexMap::<Vec<u32>, Group>::new();
    let mut add = |key, heading: Option<(String, f64)>, count| {
        let mut frames = Vec::new();
        if let Some(key) = key {
            labeller.frames(key, &mut frames);
        }
        let group =
            groups.entry(frames.iter().rev().map(|frame| labeller.of_frame[*frame as usize]).collect()).or_default();
        group.headings.extend(heading);
        group.count += count;
    };
    let rows = || profile.weights.iter().map(|(key, weight)| (key, &profile.owners[key.owner as usize], *weight));
    let of_thread: FxHashMap<_, _> = rows().map(|(key, owner, _)| (owner.tid, (key, owner))).collect();
    for thread in threads {
        let (key, owner) = of_thread.get(&thread.tid).copied().unzip();
        let name = printable(owner.map_or(&thread.name, |owner| &owner.thread));
        let mut heading = format!("\"{name}\" tid={} {}", thread.tid, state(thread.state));
        if let Some(cpu) = thread.cpu {
            heading += &format!(" cpu={:.0}%", cpu * 100.0);
        }
        if let Some(signal) = thread.signal {
            heading += &format!(" got {}", Signal::try_from(signal).map_or("a signal", Signal::as_str));
        }
        if let Some(task) = owner.and_then(|owner| owner.task()) {
            heading += &format!(" carrying \"{}\"", printable(&task));
        }
        add(key, Some((heading, thread.signal.map(|_| 1.0).or(thread.cpu).unwrap_or(0.0))), 1);
    }
    for (key, owner, count) in rows().filter(|(_, owner, _)| owner.tid == 0) {
        let heading =
            owner.task().filter(|_| count == 1).map(|task| (format!("\"{}\" unmounted", printable(&task)), 0.0));
        add(Some(key), heading, count);
    }
    groups
}

fn write(
    profile: &Profile,
    threads: &[ThreadState],
    view: &View,
    listed: usize,
    out: &mut dyn Write,
) -> io::Result<()> {
    let labeller = Labeller::new(profile, view);
    let mut groups = group(profile, threads, &labeller);
    let busyness = |group: &Group| group.headings.iter().map(|(_, cpu)| (cpu * 1000.0) as u64).sum::<u64>();
    groups.sort_by_cached_key(|_, group| std::cmp::Reverse((busyness(group), group.count)));
    let all: u64 = groups.values().map(|group| group.count).sum();
    writeln!(out, "{all} threads, {} stacks", groups.len())?;
    if all > threads.len() as u64 {
        writeln!(out, "{} of them are unmounted virtual threads", all - threads.len() as u64)?;
    }
    for (stack, Group { headings, count }) in &mut groups {
        headings.sort_by(|a, b| b.1.total_cmp(&a.1));
        headings.truncate(listed);
        writeln!(out)?;
        if *count > 1 {
            writeln!(out, "{count} threads:")?;
        }
        for (heading, _) in &*headings {
            writeln!(out, "{heading}")?;
        }
        if *count > headings.len() as u64 && !headings.is_empty() {
            writeln!(out, "and {} more", *count - headings.len() as u64)?;
        }
        for label in stack {
            writeln!(out, "    {}", labeller.labels[*label as usize].text())?;
        }
        if stack.is_empty() {
            writeln!(out, "    [no stack]")?;
        }
    }
    Ok(())
}

pub fn run(arguments: Arguments) -> Result<u8> {
    let mut settings = Settings::default();
    arguments.naming.apply(&mut settings);
    let detail = arguments.naming.detail(arguments.lines)?;
    let ThreadDump { profile, summary, threads } = match (&arguments.core, arguments.pid) {
        (Some(core), _) => dump_core(core, detail, settings)?,
        (None, pid) => dump_threads(find::process(&pid.unwrap_or_default())?, detail, settings),
    };
    for note in &summary.notes {
        note.print("note");
    }
    let view = View { lines: arguments.lines, tiers: arguments.tiers, ..View::default() };
    super::print(|out| write(&profile, &threads, &view, if arguments.threads { usize::MAX } else { MAX_LISTED }, out))
}
