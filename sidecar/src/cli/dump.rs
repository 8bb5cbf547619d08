//! `stackweave dump`: top -H, jstack and pstack in one. Nothing is stopped, signalled or loaded.

use std::io::{self, Write};

use anyhow::Result;
use indexmap::IndexMap;

use super::arguments::Naming;
use crate::core::process::find;
use crate::core::profile::{Key, Labeller, Profile, View};
use crate::core::session::{ThreadDump, ThreadState, dump_threads};
use crate::core::text::printable;

const MAX_LISTED: usize = 8;

#[derive(clap::Args)]
pub struct Arguments {
    /// A pid, or a name that matches one process
    #[arg(short, long, value_name = "PID")]
    pid: String,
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

fn write(profile: &Profile, all: &[ThreadState], view: &View, listed: usize, out: &mut dyn Write) -> io::Result<()> {
    let labeller = Labeller::new(profile, view);
    let of_thread: IndexMap<i32, &Key> =
        profile.weights.keys().map(|key| (profile.owners[key.owner as usize].tid, key)).collect();
    let mut groups = IndexMap::<Vec<u32>, Vec<(&ThreadState, &str)>>::new();
    for thread in all {
        let (key, mut frames) = (of_thread.get(&thread.tid), Vec::new());
        if let Some(key) = key {
            labeller.frames(key, &mut frames);
        }
        let name = key.map_or(&thread.name, |key| &profile.owners[key.owner as usize].thread);
        groups
            .entry(frames.iter().rev().map(|frame| labeller.of_frame[*frame as usize]).collect())
            .or_default()
            .push((thread, name));
    }
    let busyness = |threads: &[(&ThreadState, &str)]| {
        (threads.iter().map(|(thread, _)| (thread.cpu * 1000.0) as u64).sum::<u64>(), threads.len())
    };
    groups.sort_by_cached_key(|_, threads| std::cmp::Reverse(busyness(threads)));
    writeln!(out, "{} threads, {} stacks", all.len(), groups.len())?;
    for (stack, threads) in &mut groups {
        threads.sort_by(|a, b| b.0.cpu.total_cmp(&a.0.cpu));
        writeln!(out)?;
        if threads.len() > 1 {
            writeln!(out, "{} threads:", threads.len())?;
        }
        for (thread, name) in threads.iter().take(listed) {
            writeln!(
                out,
                "\"{}\" tid={} {} cpu={:.0}%",
                printable(name),
                thread.tid,
                state(thread.state),
                thread.cpu * 100.0
            )?;
        }
        if threads.len() > listed {
            writeln!(out, "and {} more", threads.len() - listed)?;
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
    let ThreadDump { profile, summary, threads } =
        dump_threads(find::process(&arguments.pid)?, arguments.naming.detail(arguments.lines)?);
    for note in &summary.notes {
        note.print("note");
    }
    let view = View { lines: arguments.lines, tiers: arguments.tiers, ..View::default() };
    super::print(|out| write(&profile, &threads, &view, if arguments.threads { usize::MAX } else { MAX_LISTED }, out))
}
