//! A recording from its start to its end.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};

use super::flight::{self, FlightRecorder};
use super::options::{Options, Target};
use super::plan::Plan;
use super::signals::Relay;
use super::sink::Sink;
use super::sources::Sources;
use super::watched::{NamedProcess, Watched};
use crate::core::advice::{Advice, refuse};
use crate::core::model::Timestamp;
use crate::core::pipeline::{Circumstances, Pipeline, World};
use crate::core::process::launch::Launch;
use crate::core::process::{Process, cgroup, raise_descriptor_limit};
use crate::core::profile::Profile;
use crate::core::source::exact::MAX_STACK;
use crate::core::source::{Controls, Demands, Mark, Pump, Scope, StackCopy, Timing};

/// Between looks at a target whose end or return nothing would tell.
const LOOK_INTERVAL: Duration = Duration::from_millis(50);
/// Between searches for a service that has ended.
const SEARCH_INTERVAL: Duration = Duration::from_millis(250);
const LONGEST_SEARCH_INTERVAL: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SignalHandling {
    /// Ctrl-C and its like end the recording, and SIGUSR1 asks for the profile so far.
    Install,
    /// The process is another program's, and so are its signals.
    Leave,
}

/// When to look for a service that has ended.
struct Search {
    next: Timestamp,
    interval: Duration,
}

struct Session<'a> {
    options: &'a Options,
    plan: &'a Plan,
    controls: Controls,
    relay: Relay,
    sources: Sources<'a>,
    pipeline: Pipeline,
    watched: Watched,
    search: Search,
    next_look: Timestamp,
    /// By process of the target, whether its end will ring the pump's bell.
    end_notices: FxHashMap<Process, bool>,
}

fn attach(words: &[String], sources: &mut Sources<'_>, pipeline: &mut Pipeline) -> Result<Watched> {
    let mut targets = words.iter().map(|word| NamedProcess::find(word)).collect::<Result<Vec<_>>>()?;
    let mut distinct = FxHashSet::default();
    targets.retain(|target| distinct.insert(target.process));
    let processes: Vec<Process> = targets.iter().filter_map(|target| target.process).collect();
    let processes = sources.with_children(&processes);
    for process in &processes {
        pipeline.warm_up(process.0);
    }
    sources.attach(&processes)?;
    Ok(Watched::Processes(targets))
}

impl<'a> Session<'a> {
    /// Starts sampling, and lets a command run.
    fn begin(options: &'a Options, plan: &'a Plan, signals: SignalHandling) -> Result<Self> {
        let mut sources = Sources::new(&plan.probes, options);
        // The command is forked first, so that it keeps the limits and the signals that we were given.
        let command = match &options.target {
            Target::Command(arguments) => Some(sources.hold(Launch::new(arguments)?)?),
            _ => None,
        };
        raise_descriptor_limit();
        let controls = Controls::default();
        let relay = match signals {
            SignalHandling::Install => Relay::install(&controls, command.is_some())?,
            SignalHandling::Leave => Relay::default(),
        };
        let world = World { asks: sources.calls.asks(), settings: options.runtimes.clone(), ..World::live() };
        let mut pipeline = Pipeline::new(plan.routes.clone(), options.detail.clone(), world, Timestamp::now());
        let watched = match (command, &options.target) {
            (Some(command), _) => Watched::Command(sources.launch(command, &|| controls.stop.load(SeqCst))?),
            (None, Target::Processes(words)) => attach(words, &mut sources, &mut pipeline)?,
            (None, Target::Cgroup(name)) => {
                let dir = cgroup::locate(name)?;
                let sampled = cgroup::identity(&dir);
                sources.open_scope(&Scope::Cgroup(dir.clone()))?;
                Watched::Cgroup { dir, sampled }
            }
            (None, _) => {
                sources.open_scope(&Scope::All)?;
                Watched::All
            }
        };
        let search = Search { next: Timestamp::BOOT, interval: SEARCH_INTERVAL };
        Ok(Self {
            options,
            plan,
            controls,
            relay,
            sources,
            pipeline,
            watched,
            search,
            next_look: Timestamp::BOOT,
            end_notices: FxHashMap::default(),
        })
    }

    fn start_pump(&mut self, sink: &mut dyn Sink) -> Result<Pump> {
        let start = Timestamp::now();
        let window = self.options.window.or(self.options.last.map(flight::slice));
        let timing = Timing {
            deadline: self.options.duration.map(|length| start + length),
            window,
            first_window: self.options.first_window,
            target_age: self.watched.processes().into_iter().filter_map(Process::age).min().unwrap_or_default(),
        };
        let pump = Pump::start(std::mem::take(&mut self.sources.opened.sources), self.controls.clone(), timing)?;
        self.relay.ring_for_signals(pump.bell());
        self.watch_ends(&pump);
        self.pipeline.start_at(start);
        let opened = &mut self.sources.opened;
        opened.notes.splice(..0, self.plan.notes.iter().cloned());
        sink.started(self.watched.first_pid(), &opened.notes, &self.controls);
        Ok(pump)
    }

    fn hand_on_what_was_opened(&mut self, pump: &Pump) {
        let opened = std::mem::take(&mut self.sources.opened);
        for process in opened.present {
            self.pipeline.meet(process.0);
        }
        for note in opened.notes {
            self.pipeline.note(note);
        }
        for source in opened.sources {
            pump.add(source);
        }
    }

    fn watch_ends(&mut self, pump: &Pump) {
        let processes = self.watched.processes();
        self.end_notices.retain(|process, _| processes.contains(process));
        for process in processes {
            let watch = || process.end_notice().map(|notice| pump.watch(notice)).is_ok();
            self.end_notices.entry(process).or_insert_with(watch);
        }
    }

    /// `None` where the bell tells all that can become of the target.
    fn look_interval(&self) -> Option<Duration> {
        let is_awaited = self.options.window.is_some() && self.watched.is_missing();
        if is_awaited || self.end_notices.values().any(|is_watched| !is_watched) {
            return Some(LOOK_INTERVAL);
        }
        matches!(self.watched, Watched::Cgroup { .. }).then_some(SEARCH_INTERVAL)
    }

    fn search_if_due(&mut self) {
        if !self.search.next.has_come() {
            return;
        }
        match self.watched.search(&mut self.sources) {
            Ok(()) => self.search.interval = SEARCH_INTERVAL,
            Err(error) => {
                self.pipeline.note(Advice::of(&error.context("cannot follow the target through its restart")));
                // A try that fails may have signalled the target, so the next waits longer.
                self.search.interval = (self.search.interval * 2).min(LONGEST_SEARCH_INTERVAL);
            }
        }
        // A look for a cgroup costs next to nothing.
        let is_cheap = matches!(self.watched, Watched::Cgroup { .. }) && self.search.interval == SEARCH_INTERVAL;
        if !is_cheap {
            self.search.next = Timestamp::now() + self.search.interval;
        }
    }

    fn note_departures(&mut self) {
        for note in self.watched.departures() {
            self.pipeline.note(note);
        }
    }

    /// A continuous recording waits for a name or a cgroup to return, and any other ends with its target.
    fn look_after_target(&mut self) {
        self.note_departures();
        let waits = self.options.window.is_some() && self.watched.may_return();
        if waits {
            self.search_if_due();
        } else if !self.watched.is_present() {
            self.controls.stop.store(true, SeqCst);
        }
    }

    fn deliver(&mut self, time: Timestamp, mark: Mark, sink: &mut dyn Sink) -> Result<()> {
        self.note_departures();
        let busy_children = self.sources.left_out.note();
        let probes = &self.plan.probes;
        let (capture, largest_copy) =
            if probes.exact.is_some() { ("bpf", MAX_STACK) } else { ("perf", StackCopy::MAX_SIZE) };
        let circumstances = Circumstances {
            is_ours: true,
            capture: probes.has_copies().then_some(capture),
            without_exact_capture: self.plan.without_exact_capture.clone(),
            has_small_copy: probes.stack_size.is_some_and(|size| size < largest_copy),
            has_waits: probes.has_waits(),
            is_live_only: self.options.live,
            has_command_failed: self.watched.has_failed(),
            has_busy_children: busy_children.is_some(),
            remedies: self.sources.remedies(),
        };
        if let Some(note) = busy_children {
            self.pipeline.note(note);
        }
        let (mut profile, summary) = self.pipeline.cut(time, mark, circumstances);
        profile.comments.extend(nix::unistd::gethostname().map(|name| format!("{}{}", Profile::HOST, name.display())));
        log::info!("{mark:?}: {}", summary.headline());
        sink.deliver(profile, summary, mark)
    }

    /// Returns once the last profile has been delivered.
    fn record(&mut self, pump: &Pump, sink: &mut dyn Sink) -> Result<()> {
        let mut has_rung_for_stop = false;
        loop {
            self.hand_on_what_was_opened(pump);
            let Some(batch) = pump.receive() else {
                self.pipeline.note(Advice::of_panic("sampling stopped early", &"the pump has panicked"));
                self.deliver(Timestamp::now(), Mark::End, sink)?;
                return refuse_early_end();
            };
            self.sources.observe(&batch);
            sink.observe(&batch);
            self.controls.stop.fetch_or(self.sources.want_end(), SeqCst);
            for timed in batch.events {
                self.pipeline.take(timed);
            }
            self.pipeline.end_batch(batch.time);
            match batch.mark {
                Some(Mark::End) => {
                    self.deliver(batch.time, Mark::End, sink)?;
                    if let Some(halts) = &self.sources.halts {
                        halts.check()?;
                    }
                    return if pump.has_failed() { refuse_early_end() } else { Ok(()) };
                }
                Some(mark) => {
                    if let Err(error) = self.deliver(batch.time, mark, sink) {
                        log::warn!("a profile was not delivered, and the recording goes on: {error:#}");
                    }
                }
                None => sink.progress(self.pipeline.summary()),
            }
            if batch.has_rung || self.look_interval().is_some() && self.next_look.has_come() {
                self.look_after_target();
                self.watch_ends(pump);
                self.next_look = Timestamp::now() + LOOK_INTERVAL / 2;
            }
            if let Watched::Command(child) = &self.watched {
                self.sources.follow(child.process());
                self.relay.pass_on(child);
            }
            let heartbeat =
                [self.look_interval(), self.sources.heartbeat(), sink.heartbeat()].into_iter().flatten().min();
            pump.demand(Demands { may_delay: self.pipeline.allows_delay(), heartbeat });
            if self.controls.stop.load(SeqCst) && !std::mem::replace(&mut has_rung_for_stop, true) {
                pump.bell().ring();
            }
        }
    }

    /// Returns the command's status, or 0.
    fn end(self) -> u8 {
        let Self { sources, pipeline, watched, relay, .. } = self;
        // The command may wait for what these hold.
        drop((pipeline, sources));
        if let Watched::Command(child) = watched { relay.wait_for(child) } else { 0 }
    }
}

fn refuse_early_end() -> Result<()> {
    refuse!("sampling stopped early, through a bug in stackweave", "the profile has what was sampled until then")
}

/// Returns the command's status, or 0.
pub fn run(options: &Options, plan: &Plan, signals: SignalHandling, sink: &mut dyn Sink) -> Result<u8> {
    match options.last {
        Some(last) => {
            run_into(options, plan, signals, &mut FlightRecorder::new(last, &options.rules, plan.probes.cpu, sink))
        }
        None => run_into(options, plan, signals, sink),
    }
}

fn run_into(options: &Options, plan: &Plan, signals: SignalHandling, sink: &mut dyn Sink) -> Result<u8> {
    let mut session = Session::begin(options, plan, signals)?;
    let pump = session.start_pump(sink)?;
    let outcome = session.record(&pump, sink);
    drop(pump);
    let status = session.end();
    outcome.map(|()| status)
}
