//! A recording from its start to its end.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::Result;

use super::engines::Engines;
use super::signals::Relay;
use super::watched::{Named, Watched};
use super::{Circumstances, Options, Origin, Plan, Summary, Target, Weaver};
use crate::advice::{Advice, refuse};
use crate::profile::Profile;
use crate::sample::{Controls, Event, Mark, Pump, Scope};
use crate::target::launch::Launch;
use crate::target::{self, MILLISECOND, Pid, Process, cgroup, now};

const LOOK_INTERVAL: u64 = 50 * MILLISECOND;
/// Between searches for a service that has ended.
const SEARCH_INTERVAL: u64 = 250 * MILLISECOND;
const LONGEST_SEARCH_INTERVAL: u64 = 300_000 * MILLISECOND;

/// Where the profiles go.
pub trait Sink {
    /// Sampling has begun. The pid is that of the first target, or 0.
    fn started(&mut self, _pid: Pid, _notes: &[Advice], _controls: &Controls) {}

    fn progress(&mut self, _summary: &Summary) {}

    /// Comes before each profile.
    #[doc(hidden)]
    fn learn(&mut self, _circumstances: Circumstances) {}

    fn deliver(&mut self, profile: Profile, summary: Summary, mark: Mark) -> Result<()>;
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
            let mut targets = words.iter().map(|word| Named::find(word)).collect::<Result<Vec<_>>>()?;
            let mut distinct = rustc_hash::FxHashSet::default();
            targets.retain(|target| distinct.insert(target.process()));
            let seen: Vec<Process> = targets.iter().filter_map(Named::process).collect();
            seen.iter().for_each(|process| weaver.warm_up(*process));
            engines.open_processes(&seen)?;
            Watched::Processes(targets)
        }
        (Target::Cgroup(name), _) => {
            let dir = cgroup::locate(name)?;
            let identity = cgroup::identity(&dir);
            engines.open_scope(&Scope::Cgroup(dir.clone()))?;
            Watched::Cgroup(dir, identity)
        }
        _ => engines.open_scope(&Scope::All).map(|()| Watched::All)?,
    };
    Ok((watched, relay, weaver))
}

/// When to look for a service that has ended.
struct Search {
    next: u64,
    interval: u64,
}

impl Search {
    fn run_if_due(&mut self, watched: &mut Watched, engines: &mut Engines<'_>) {
        if now() < self.next {
            return;
        }
        match watched.search(engines) {
            Ok(()) => self.interval = SEARCH_INTERVAL,
            Err(error) => {
                engines.notes.push(Advice::of(&error.context("cannot follow the target through its restart")));
                // A try that fails may have signalled a JVM, so the next waits longer.
                self.interval = (self.interval * 2).min(LONGEST_SEARCH_INTERVAL);
            }
        }
        // A look for a cgroup costs next to nothing.
        let is_cheap = matches!(watched, Watched::Cgroup(..)) && self.interval == SEARCH_INTERVAL;
        self.next = if is_cheap { 0 } else { now() + self.interval };
    }
}

fn deliver(
    weaver: &mut Weaver,
    watched: &mut Watched,
    engines: &Engines<'_>,
    time: u64,
    mark: Mark,
    sink: &mut dyn Sink,
) -> Result<()> {
    for note in watched.departures() {
        weaver.take(Event::Note(note).now());
    }
    let mut circumstances = engines.circumstances;
    circumstances.has_command_failed =
        if let Watched::Command(child) = watched { child.failure().is_some() } else { false };
    let (mut profile, summary) = weaver.cut(time, mark);
    profile.comments = summary.lines_in(circumstances);
    sink.learn(circumstances);
    sink.deliver(profile, summary, mark)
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
    let (follows, mut next_look) = (options.window.is_some(), 0);
    let mut search = Search { next: 0, interval: SEARCH_INTERVAL };
    let (outcome, is_cut_short) = loop {
        engines.present.drain(..).for_each(|process| weaver.meet(process));
        engines.notes.drain(..).for_each(|note| weaver.take(Event::Note(note).now()));
        engines.sources.drain(..).for_each(|source| pump.add(source));
        let Some(batch) = pump.receive() else {
            weaver.take(Event::Note(Advice::of_panic("sampling stopped early", &"the pump has panicked")).now());
            break (deliver(&mut weaver, &mut watched, &engines, now(), Mark::End, sink), true);
        };
        // An exiting JVM waits for the sidecar that it has started, so that one cannot wait for the JVM's end.
        controls.stop.fetch_or(
            options.is_for_agent && batch.events.iter().any(|timed| matches!(timed.event, Event::Keep(_))),
            SeqCst,
        );
        engines.observe(&batch);
        batch.events.into_iter().for_each(|timed| weaver.take(timed));
        weaver.end_batch(batch.time);
        pump.relax(weaver.is_patient());
        if let Some(mark) = batch.mark {
            let outcome = deliver(&mut weaver, &mut watched, &engines, batch.time, mark, sink);
            if mark == Mark::End {
                break (outcome, pump.has_failed());
            }
        } else if now() >= next_look {
            engines.notes.append(&mut watched.departures());
            if follows {
                search.run_if_due(&mut watched, &mut engines);
            }
            controls.stop.fetch_or(!watched.goes_on(follows), SeqCst);
            next_look = now() + LOOK_INTERVAL;
            sink.progress(weaver.summary());
        }
        if let Watched::Command(child) = &watched {
            engines.admit_jvms(child.process(), batch.time);
            relay.pass_on(child);
        }
    };
    drop((weaver, engines, pump));
    let status = if let Watched::Command(child) = watched { relay.wait_for(child) } else { 0 };
    outcome?;
    if is_cut_short {
        refuse!("sampling stopped early, through a bug in stackweave", "the profile has what was sampled until then");
    }
    Ok(status)
}
