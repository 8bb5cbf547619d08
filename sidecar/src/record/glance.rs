//! One stack for each thread of a process: from `/proc` if it is blocked, and from a sample if it runs.

use std::time::Duration;

use anyhow::Result;
use rustc_hash::FxHashSet;

use super::tracked::Tracked;
use super::{Detail, Origin, Summary, Tap, Weaver};
use crate::advice::Advice;
use crate::profile::{Metric, Profile};
use crate::runtime::Preferences;
use crate::sample::event::PerfEvent;
use crate::sample::perf::Access;
use crate::sample::{Event, Mark, PerCpu, Rate, Request, Scope, Source, blocked};
use crate::symbol::{Modules, SearchPaths};
use crate::target::{self, MILLISECOND, Pid, Process, SECOND, now};

/// The share of a CPU is measured over this long.
const WATCH: u64 = 200 * MILLISECOND;
/// On a busy machine a runnable thread may wait for a CPU.
const PATIENCE: u64 = SECOND;

pub struct Glance {
    pub tid: Pid,
    pub name: String,
    /// The letter that `ps` shows.
    pub state: char,
    /// Its share of a CPU.
    pub cpu: f64,
}

/// The profile has a row for each thread whose stack could be had.
pub fn glance(process: Process, detail: Detail) -> Result<(Profile, Summary, Vec<Glance>)> {
    target::raise_descriptor_limit();
    let taps = vec![vec![Tap { metric: 0, times: 1, over: 1, only_locks: false }]];
    let mut weaver = Weaver::new(vec![Metric::unnamed()], taps, detail, Origin::Live, now());
    weaver.meet(process);
    let run_time = |tid| (blocked::run_time(process, tid).map_or(0, |(nanoseconds, _)| nanoseconds), now());
    let look =
        |tid| (Glance { tid, name: process.thread_name(tid).unwrap_or_default(), state: 'R', cpu: 0.0 }, run_time(tid));
    let mut threads: Vec<(Glance, (u64, u64))> = process.threads().into_iter().map(look).collect();
    let (mut missing, start) = (threads.iter().map(|(glance, _)| glance.tid).collect::<FxHashSet<Pid>>(), now());
    let (mut sampler, mut events) = (None::<Option<PerCpu>>, Vec::new());
    let mut deadline = u64::MAX;
    while now() < if missing.is_empty() { start + WATCH } else { deadline } {
        for (glance, _) in threads.iter_mut().filter(|(glance, _)| missing.contains(&glance.tid)) {
            glance.state = blocked::state_letter(process, glance.tid).unwrap_or('X');
            match blocked::capture(process, glance.tid).filter(|_| glance.state != 'R') {
                Some(sample) => events.push(Event::Sample(Box::new(sample)).now()),
                None if matches!(glance.state, 'X' | 'Z') => {}
                None => glance.state = 'R',
            }
        }
        threads
            .iter()
            .filter(|(glance, _)| matches!(glance.state, 'X' | 'Z'))
            .for_each(|(glance, _)| _ = missing.remove(&glance.tid));
        sampler.iter_mut().flatten().for_each(|sampler| sampler.drain(&mut events));
        for timed in events
            .drain(..)
            .filter(|timed| matches!(&timed.event, Event::Sample(sample) if missing.remove(&sample.tid)))
        {
            weaver.take(timed);
        }
        if missing.is_empty() {
            sampler = Some(None);
        } else if sampler.is_none() {
            let event = PerfEvent { exclude_kernel: Access::probe() != Access::Kernel, ..PerfEvent::clock() };
            let request = Request::new(0, event, Rate::Period(MILLISECOND));
            let opened = PerCpu::open(request, Scope::Processes(vec![process]));
            sampler = Some(
                opened
                    .map_err(|error| {
                        weaver.take(Event::Note(Advice::of(&error.context("running threads have no stacks"))).now())
                    })
                    .ok(),
            );
        }
        deadline = deadline.min(now() + PATIENCE);
        std::thread::sleep(Duration::from_millis(3));
    }
    for (glance, (before, since)) in &mut threads {
        let (after, until) = run_time(glance.tid);
        glance.cpu = (after.saturating_sub(*before) as f64 / (until - *since).max(1) as f64).min(1.0);
    }
    let (profile, summary) = weaver.cut(now(), Mark::End);
    Ok((profile, summary, threads.into_iter().map(|(glance, _)| glance).collect()))
}

/// The runtime that a process has, if we know it, with what it has to say.
pub fn runtime_of(process: Process) -> Option<(&'static str, Vec<Advice>)> {
    let (mut tracked, mut summary) = (Tracked::new(process, String::new(), &Origin::Live), Summary::default());
    tracked.remap(&mut Modules::new(SearchPaths::default()));
    tracked.prepare(now(), 0, Preferences::default(), &mut summary);
    tracked.report(&mut summary);
    Some((tracked.runtime?.engine(), summary.notes))
}
