//! `stackweave dump`: top -H, jstack and pstack in one. Nothing is stopped, signalled or loaded.

use std::io::{self, Write};

use anyhow::Result;
use indexmap::IndexMap;

use super::arguments::Naming;
use crate::profile::{Key, Labeller, Profile, View};
use crate::record::{self, Glance};
use crate::target::find;
use crate::text::printable;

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

fn write(profile: &Profile, glances: &[Glance], view: &View, listed: usize, out: &mut dyn Write) -> io::Result<()> {
    let labeller = Labeller::new(profile, view);
    let of_thread: IndexMap<i32, &Key> =
        profile.weights.keys().map(|key| (profile.owners[key.owner as usize].tid, key)).collect();
    let mut groups = IndexMap::<Vec<u32>, Vec<(&Glance, &str)>>::new();
    for glance in glances {
        let (key, mut frames) = (of_thread.get(&glance.tid), Vec::new());
        key.into_iter().for_each(|key| _ = labeller.frames(key, &mut frames));
        let name = key.map_or(&glance.name, |key| &profile.owners[key.owner as usize].thread);
        groups
            .entry(frames.iter().rev().map(|frame| labeller.of_frame[*frame as usize]).collect())
            .or_default()
            .push((glance, name));
    }
    let busyness = |threads: &[(&Glance, &str)]| {
        (threads.iter().map(|(glance, _)| (glance.cpu * 1000.0) as u64).sum::<u64>(), threads.len())
    };
    groups.sort_by_cached_key(|_, threads| std::cmp::Reverse(busyness(threads)));
    writeln!(out, "{} threads, {} stacks", glances.len(), groups.len())?;
    for (stack, threads) in &mut groups {
        threads.sort_by(|a, b| b.0.cpu.total_cmp(&a.0.cpu));
        writeln!(out)?;
        if threads.len() > 1 {
            writeln!(out, "{} threads:", threads.len())?;
        }
        for (glance, name) in threads.iter().take(listed) {
            writeln!(
                out,
                "\"{}\" tid={} {} cpu={:.0}%",
                printable(name),
                glance.tid,
                state(glance.state),
                glance.cpu * 100.0
            )?;
        }
        if threads.len() > listed {
            writeln!(out, "and {} more", threads.len() - listed)?;
        }
        stack.iter().try_for_each(|label| writeln!(out, "    {}", labeller.labels[*label as usize].text()))?;
        if stack.is_empty() {
            writeln!(out, "    [no stack]")?;
        }
    }
    Ok(())
}

pub fn run(arguments: Arguments) -> Result<u8> {
    let (profile, summary, glances) =
        record::glance(find::process(&arguments.pid)?, arguments.naming.detail(arguments.lines)?)?;
    summary.notes.iter().for_each(|note| note.print("note"));
    let view = View { lines: arguments.lines, tiers: arguments.tiers, ..View::default() };
    super::print(|out| write(&profile, &glances, &view, if arguments.threads { usize::MAX } else { MAX_LISTED }, out))
}
