//! A recording from its start to its end.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::Result;

use super::engines::Engines;
use super::signals::Relay;
use super::{Options, Origin, Plan, Summary, Target, Weaver};
use crate::advice::Advice;
use crate::profile::Profile;
use crate::sample::{Controls, Event, Mark, Pump, Scope};
use crate::target::launch::{Child, Launch};
use crate::target::{self, MILLISECOND, Pid, Process, cgroup, find, now};

const LOOK_INTERVAL: u64 = 50 * MILLISECOND;
/// Between searches for a service that has ended.
const SEARCH_INTERVAL: u64 = 250 * MILLISECOND;
const LONGEST_SEARCH_INTERVAL: u64 = 300_000 * MILLISECOND;

/// Where the profiles go.
pub trait Sink {
    /// Sampling has begun. The pid is that of the first target, or 0.
    fn started(&mut self, _pid: Pid, _notes: &[Advice], _controls: &Controls) {}

    fn progress(&mut self, _summary: &Summary) {}

    fn deliver(&mut self, profile: Profile, summary: Summary, mark: Mark) -> Result<()>;
}

/// What is being recorded, and how one knows that it has ended or come back.
enum Watched {
    Command(Child),
    /// Each as it was asked for, with the process that it now stands for.
    Processes(Vec<(String, Process)>),
    /// With the directory's inode.
    Cgroup(PathBuf, Option<u64>),
    All,
}

fn inode(dir: &Path) -> Option<u64> {
    std::fs::metadata(dir).ok().map(|facts| facts.ino())
}

impl Watched {
    /// Tells whether there is still something to record, or why a service that has come back cannot be. A continuous
    /// recording waits for that.
    fn look(&mut self, engines: &mut Engines<'_>, follows: bool, searches: bool) -> Result<bool> {
        match self {
            Self::Command(child) => Ok(child.status().is_none()),
            Self::All => Ok(true),
            Self::Cgroup(dir, _) if !follows => Ok(dir.exists()),
            Self::Cgroup(dir, known) => {
                if std::mem::replace(known, inode(dir)) != *known && known.is_some() {
                    engines.open_scope(&Scope::Cgroup(dir.clone()))?;
                }
                Ok(true)
            }
            Self::Processes(targets) => {
                targets.retain(|(word, process)| follows && word.parse::<Pid>().is_err() || process.is_alive());
                let ended = targets.iter_mut().filter(|(_, process)| searches && !process.is_alive());
                let failures = ended.filter_map(|(word, process)| {
                    let (found, sources) = (find::process(word).ok()?, engines.sources.len());
                    let outcome = engines.open_processes(&[found]);
                    outcome.map(|()| *process = found).inspect_err(|_| engines.sources.truncate(sources)).err()
                });
                failures.last().map_or(Ok(!targets.is_empty()), Err)
            }
        }
    }

    fn first_pid(&self) -> Pid {
        match self {
            Self::Command(child) => child.process().0,
            Self::Processes(targets) => targets.first().map_or(0, |(_, process)| process.0),
            _ => 0,
        }
    }
}

/// Starts sampling, and for a command lets it run.
fn begin(
    options: &Options,
    plan: &Plan,
    engines: &mut Engines<'_>,
    controls: &Controls,
) -> Result<(Watched, Relay, Weaver)> {
    let mut held = None;
    if let Target::Command(arguments) = &options.target {
        let mut launch = Launch::new(arguments)?;
        held = Some((engines.prepare(&mut launch)?, launch.spawn_held()?));
    }
    // The command keeps the limits and the signals that we were given.
    target::raise_descriptor_limit();
    let relay = Relay::install(controls, held.is_some())?;
    let mut weaver = Weaver::new(plan.metrics.clone(), plan.taps.clone(), options.detail.clone(), Origin::Live, now());
    let watched = match (&options.target, held) {
        (_, Some((true, mut child))) => {
            engines.follow_to_agent(&mut child, || controls.stop.load(SeqCst))?;
            Watched::Command(child)
        }
        (_, Some((false, mut child))) => {
            engines.open_scope(&Scope::FromExec(child.process()))?;
            child.release()?;
            Watched::Command(child)
        }
        (Target::Processes(words), _) => {
            let mut targets =
                words.iter().map(|word| Ok((word.clone(), find::process(word)?))).collect::<Result<Vec<_>>>()?;
            let mut distinct = rustc_hash::FxHashSet::default();
            targets.retain(|(_, process)| distinct.insert(*process));
            let seen: Vec<Process> = targets.iter().map(|(_, process)| *process).collect();
            seen.iter().for_each(|process| weaver.warm_up(*process));
            engines.open_processes(&seen)?;
            Watched::Processes(targets)
        }
        (Target::Cgroup(name), _) => {
            let dir = cgroup::locate(name)?;
            engines.open_scope(&Scope::Cgroup(dir.clone()))?;
            Watched::Cgroup(dir.clone(), inode(&dir))
        }
        _ => engines.open_scope(&Scope::All).map(|()| Watched::All)?,
    };
    Ok((watched, relay, weaver))
}

/// Returns the command's status, or 0.
pub fn run(options: &Options, plan: &Plan, sink: &mut dyn Sink) -> Result<u8> {
    let (controls, mut engines) = (Controls::default(), Engines::new(plan, options));
    let (mut watched, relay, mut weaver) = begin(options, plan, &mut engines, &controls)?;
    let nanoseconds = |length: Duration| length.as_nanos().min(1 << 62) as u64;
    let (start, deadline) = (now(), options.duration.map(|duration| now() + nanoseconds(duration)));
    let pump =
        Pump::start(std::mem::take(&mut engines.sources), controls.clone(), deadline, options.window.map(nanoseconds))?;
    weaver.start_at(start);
    engines.notes.splice(..0, plan.notes.iter().cloned());
    sink.started(watched.first_pid(), &engines.notes, &controls);
    let (mut next_look, mut next_search, mut search_interval, mut outcome) = (0, 0, SEARCH_INTERVAL, Ok(()));
    loop {
        engines.present.drain(..).for_each(|process| weaver.meet(process));
        engines.notes.drain(..).for_each(|note| weaver.take(Event::Note(note).now()));
        engines.sources.drain(..).for_each(|source| pump.add(source));
        let Some(batch) = pump.receive() else { break };
        // An exiting JVM waits for the sidecar that it has started, so that one cannot wait for the JVM's end.
        controls.stop.fetch_or(
            options.is_for_agent && batch.events.iter().any(|timed| matches!(timed.event, Event::Keep(_))),
            SeqCst,
        );
        batch.events.into_iter().for_each(|timed| weaver.take(timed));
        weaver.end_batch(batch.time);
        pump.relax(weaver.is_patient());
        if let Some(mark) = batch.mark {
            let (profile, summary) = weaver.cut(batch.time, mark);
            outcome = sink.deliver(profile, summary, mark);
        } else if now() >= next_look {
            let searches = now() >= next_search;
            let seen = watched.look(&mut engines, options.window.is_some(), searches);
            next_look = now() + LOOK_INTERVAL;
            if searches {
                // A try that fails may have signalled a JVM, so the next waits longer.
                search_interval =
                    if seen.is_err() { (search_interval * 2).min(LONGEST_SEARCH_INTERVAL) } else { SEARCH_INTERVAL };
                next_search = now() + search_interval;
            }
            match seen {
                Ok(goes_on) => _ = controls.stop.fetch_or(!goes_on, SeqCst),
                Err(error) => {
                    engines.notes.push(Advice::of(&error.context("cannot follow the target through its restart")))
                }
            }
            sink.progress(weaver.summary());
        }
        if let Watched::Command(child) = &watched {
            relay.pass_on(child);
        }
    }
    drop(weaver);
    let status = if let Watched::Command(child) = watched { relay.wait_for(child) } else { 0 };
    outcome.map(|()| status)
}
