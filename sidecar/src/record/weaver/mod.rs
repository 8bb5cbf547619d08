//! Takes events in time order, and makes profiles of them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use rustc_hash::FxHashMap;

use super::Summary;
use super::naming::{Namer, Woven};
use super::tracked::Tracked;
use crate::advice::Advice;
use crate::profile::{Metric, OwnerId, Profile, StackId, Stacks, Timeline};
use crate::runtime::{Agreement, Preferences};
use crate::sample::event::has_skid;
use crate::sample::{Event, Mark, Probe, Sample, Timed, Token};
use crate::symbol::{KernelNames, Modules, SearchPaths};
use crate::target::{Pid, Process, SECOND, now};
use crate::unwind::Stop;
use crate::unwind::x86_64::{IP, Registers};

/// After so many panics in its walks, a process's stacks are no longer walked.
const MAX_PANICS: u32 = 3;

/// How much is kept of each sample. What no output shows is left out, so that equal stacks merge.
#[derive(Clone, Debug, Default)]
pub struct Detail {
    pub preferences: Preferences,
    pub search: SearchPaths,
    pub threads: bool,
    pub timeline: bool,
}

/// Where a probe's weights go.
#[derive(Clone, Copy, Debug)]
pub struct Tap {
    pub metric: u16,
    pub times: u64,
    pub over: u64,
    pub only_locks: bool,
}

pub enum Origin {
    Live,
    /// A recording that was made earlier, whose pids mean nothing now.
    File {
        build_ids: FxHashMap<PathBuf, String>,
        /// `None` for the running kernel's, as they are.
        kernel: Option<KernelNames>,
    },
}

/// A woven sample. One with a token waits in this form for its weight.
#[derive(Clone, Copy)]
struct Entry {
    probe: Probe,
    owner: OwnerId,
    weight: u64,
    stop: Option<Stop>,
    unnamed: Option<u32>,
    is_counted: bool,
}

pub struct Weaver {
    taps: Vec<Vec<Tap>>,
    /// By probe: whether its samples come after the instruction that they are due to.
    skids: Vec<bool>,
    detail: Detail,
    origin: Origin,
    modules: Modules,
    processes: FxHashMap<Pid, Tracked>,
    namer: Namer,
    woven: Woven,
    held: FxHashMap<Token, (Entry, StackId)>,
    /// Samples whose files are still being read, with their times. A walk cannot wait for that, but a name can.
    unnamed_yet: Vec<(Entry, StackId, u64)>,
    /// Those of the held and the unnamed samples. They may have stand-ins for frames, which no profile may.
    waiting_stacks: Stacks,
    summary: Summary,
    start: u64,
    batch: u64,
    next_sweep: u64,
}

fn new_profile(metrics: Vec<Metric>, detail: &Detail) -> Profile {
    Profile {
        metrics,
        timeline: detail.timeline.then(Timeline::default),
        start: Some(SystemTime::now()),
        ..Profile::default()
    }
}

impl Weaver {
    pub fn new(metrics: Vec<Metric>, taps: Vec<Vec<Tap>>, detail: Detail, mut origin: Origin, start: u64) -> Self {
        let kernel = match &mut origin {
            Origin::File { kernel, .. } => kernel.take(),
            Origin::Live => None,
        };
        let kernel = kernel.unwrap_or_else(KernelNames::start_reading);
        let skids = |tap: &Tap| metrics.get(usize::from(tap.metric)).is_some_and(|metric| has_skid(&metric.name));
        Self {
            skids: taps.iter().map(|taps| taps.iter().any(skids)).collect(),
            taps,
            modules: Modules::new(detail.search.clone()),
            namer: Namer::new(new_profile(metrics, &detail), detail.preferences, kernel),
            detail,
            origin,
            processes: FxHashMap::default(),
            woven: Woven::default(),
            held: FxHashMap::default(),
            unnamed_yet: Vec::new(),
            waiting_stacks: Stacks::default(),
            summary: Summary::default(),
            start,
            batch: 1,
            next_sweep: 0,
        }
    }

    /// Looks at a process now, in case it ends before its first sample is woven.
    pub fn meet(&mut self, process: Process) {
        self.processes.entry(process.0).or_insert_with(|| {
            let name = matches!(self.origin, Origin::Live).then(|| process.name()).flatten();
            let unknown = || if process.0 == 0 { "swapper".into() } else { format!("[pid={}]", process.0) };
            let mut tracked = Tracked::new(process, name.unwrap_or_else(unknown), &self.origin);
            tracked.remap(&mut self.modules);
            tracked
        });
    }

    /// Does the slow part of a process's first sample ahead of it, since what samples point to goes stale.
    pub fn warm_up(&mut self, process: Process) {
        self.meet(process);
        let Some(tracked) = self.processes.get_mut(&process.0) else { return };
        tracked.prepare(now(), 0, self.detail.preferences, &mut self.summary);
        let modules = tracked.space.regions().filter_map(|region| region.module.as_ref());
        if let Some((runtime, _)) =
            modules.filter(|_| tracked.runtime.is_some()).max_by_key(|(module, _)| module.file.length())
        {
            runtime.rule(runtime.file.section(".text").map_or(0, |text| text.address));
        }
    }

    /// The profile starts now.
    pub fn start_at(&mut self, time: u64) {
        (self.start, self.namer.profile.start) = (time, Some(SystemTime::now()));
    }

    fn tracked(&mut self, pid: Pid, time: u64) -> Option<&mut Tracked> {
        self.meet(Process(pid));
        let tracked = self.processes.get_mut(&pid)?;
        tracked.last_seen = time;
        Some(tracked)
    }

    fn replace(&mut self, mut tracked: Tracked, time: u64) {
        tracked.last_seen = time;
        tracked.threads.entry(tracked.process.0).or_default().name = Some(tracked.name.clone());
        self.processes.insert(tracked.process.0, tracked).iter_mut().for_each(|old| old.report(&mut self.summary));
    }

    fn fork(&mut self, [pid, tid, parent, parent_tid]: [Pid; 4], time: u64) -> Option<()> {
        let parent = self.tracked(parent, time).map(|parent| parent.process)?;
        let tracked = self.processes.get_mut(&parent.0)?;
        let name = tracked.threads.get(&parent_tid).and_then(|thread| thread.name.clone());
        if pid == parent.0 {
            let thread = tracked.threads.entry(tid).or_default();
            if thread.has_ended {
                *thread = Default::default();
            }
            (thread.name, thread.last_seen) = (thread.name.take().or(name), time);
        } else {
            let child = tracked.forked(Process(pid), name.unwrap_or_else(|| tracked.name.clone()), &self.origin);
            self.replace(child, time);
        }
        Some(())
    }

    /// Runs `work`, and tells whether it came to its end. A panic costs what it was working on, and no more.
    fn guarded(&mut self, work: impl FnOnce(&mut Self)) -> bool {
        let Err(panic) = catch_unwind(AssertUnwindSafe(|| work(self))) else { return true };
        self.summary.note(Advice::of_panic("some stacks were not walked or not named", &*panic));
        false
    }

    pub fn take(&mut self, Timed { time, event }: Timed) {
        let Event::Sample(sample) = event else {
            self.guarded(|this| this.follow(event, time));
            return;
        };
        if self.processes.get(&sample.pid).is_none_or(|tracked| tracked.panics < MAX_PANICS) {
            if self.guarded(|this| this.sample(&sample, time)) {
                return;
            }
            if let Some(tracked) = self.processes.get_mut(&sample.pid) {
                tracked.reset();
            }
        }
        // It still counts, as a stack that could not be taken.
        let bare = Sample {
            registers: Some(Registers::default()),
            chain: Vec::new(),
            stack: Vec::new(),
            agent: None,
            ..*sample
        };
        self.guarded(|this| this.sample(&bare, time));
    }

    fn follow(&mut self, event: Event, time: u64) {
        match event {
            Event::Settle(token, weight) => {
                let Some((held, stack)) = self.held.get_mut(&token) else { return };
                let entry = Entry {
                    weight: weight.unwrap_or(held.weight),
                    is_counted: std::mem::replace(&mut held.is_counted, true),
                    ..*held
                };
                self.waiting_stacks.read(*stack, &mut self.woven.frames);
                self.count(entry, time, false);
            }
            Event::Release(token) => _ = self.held.remove(&token),
            Event::Map { pid, mapping } => {
                self.tracked(pid, time);
                self.processes
                    .get_mut(&pid)
                    .into_iter()
                    .for_each(|tracked| tracked.map((*mapping).clone(), &mut self.modules, &self.origin));
            }
            Event::Fork { pid, tid, parent, parent_tid } => _ = self.fork([pid, tid, parent, parent_tid], time),
            Event::Exit { pid, tid } => {
                self.processes.get_mut(&pid).into_iter().for_each(|tracked| tracked.exit(tid, time))
            }
            Event::Name { pid, name, exec: true, .. } => {
                let new = match self.processes.get(&pid) {
                    Some(old) => old.successor(Process(pid), name, &self.origin),
                    None => Tracked::new(Process(pid), name, &self.origin),
                };
                self.replace(new, time);
            }
            Event::Name { pid, tid, name, .. } => {
                let Some(tracked) = self.tracked(pid, time) else { return };
                if tid == pid {
                    tracked.name = name.clone();
                    tracked.threads.values_mut().for_each(|thread| thread.owner = None);
                }
                let thread = tracked.threads.entry(tid).or_default();
                thread.given_name.take_if(|given| !given.starts_with(&name));
                (thread.name, thread.owner, thread.next_naming, thread.last_seen) = (Some(name), None, 0, time);
            }
            Event::ThreadName { pid, tid, name } => {
                let Some(thread) = self.tracked(pid, time).map(|tracked| tracked.threads.entry(tid).or_default())
                else {
                    return;
                };
                (thread.given_name, thread.owner, thread.last_seen) =
                    (Some(name).filter(|name| !name.is_empty()), None, time);
            }
            Event::Methods { pid, names } => {
                if let Some(tracked) = self.tracked(pid, now()) {
                    tracked.names.agent.learn(names);
                }
            }
            Event::Lost(loss, count) => *self.summary.lost.entry(loss).or_default() += count,
            Event::Note(note) => self.summary.note(note),
            Event::Sample(_) | Event::Switch { .. } | Event::Keep(_) => {}
        }
    }

    fn sample(&mut self, sample: &Sample, time: u64) {
        self.tracked(sample.pid, time);
        let Some(tracked) = self.processes.get_mut(&sample.pid) else { return };
        if sample.registers.and_then(|registers| registers.get(IP)).is_some_and(|pc| tracked.space.at(pc).is_none())
            && !sample.stack.is_empty()
        {
            tracked.remap(&mut self.modules);
        }
        tracked.prepare(time, self.batch, self.detail.preferences, &mut self.summary);
        // A thread in the kernel stands at the instruction that took it there, and a waiting one has not run at all.
        self.namer.has_skid = self.skids.get(usize::from(sample.probe)) == Some(&true)
            && sample.kernel.is_empty()
            && sample.token.is_none();
        let mut woven = std::mem::take(&mut self.woven);
        self.namer.weave(tracked, sample, time, &mut woven);
        if woven.stop == Some(Stop::NoCaller) && tracked.remap(&mut self.modules) {
            tracked.prepare(time, self.batch, self.detail.preferences, &mut self.summary);
            self.namer.weave(tracked, sample, time, &mut woven);
        }
        self.summary.engines.extend(woven.engine);
        if let Some(joined) = sample.agent.as_ref().and_then(|part| part.joined) {
            self.summary
                .join
                .add(Agreement { compared: sample.weight, agreed: if joined { sample.weight } else { 0 } });
        }
        let owner = tracked.owner(sample.tid, time, self.detail.threads, &mut self.namer.profile);
        let entry = Entry {
            probe: sample.probe,
            owner,
            weight: sample.weight,
            stop: woven.stop,
            unnamed: woven.unnamed,
            is_counted: false,
        };
        self.woven = woven;
        match sample.token {
            Some(token) => _ = self.held.insert(token, (entry, self.waiting_stacks.intern(&self.woven.frames))),
            None => self.count(entry, time, false),
        }
    }

    /// Completes the frames in `self.woven`, which are the entry's.
    fn complete(&mut self, entry: Entry) -> Entry {
        (self.woven.stop, self.woven.unnamed) = (entry.stop, entry.unnamed);
        self.namer.complete(&mut self.woven);
        Entry { stop: self.woven.stop, unnamed: self.woven.unnamed, ..entry }
    }

    fn count_unnamed_yet(&mut self, waits: bool) {
        for (entry, stack, time) in std::mem::take(&mut self.unnamed_yet) {
            self.waiting_stacks.read(stack, &mut self.woven.frames);
            self.guarded(|this| this.count(entry, time, waits));
        }
    }

    /// Adds the frames in `self.woven` to the profile. Unless it `waits` for their names, that may be later.
    fn count(&mut self, entry: Entry, time: u64, waits: bool) {
        if !waits && !self.namer.can_complete(&self.woven.frames) {
            return self.unnamed_yet.push((entry, self.waiting_stacks.intern(&self.woven.frames), time));
        }
        let (entry, frames) = (self.complete(entry), &self.woven.frames);
        let (since_start, mut samples) = (Duration::from_nanos(time.saturating_sub(self.start)), 0);
        for tap in self.taps.get(usize::from(entry.probe)).into_iter().flatten() {
            let locked = tap.only_locks.then(|| self.namer.as_lock_wait(frames));
            // Rounding at random keeps the sum of many short waits right.
            let weight = entry.weight.saturating_mul(tap.times).saturating_add(fastrand::u64(..tap.over)) / tap.over;
            if weight > 0 && locked != Some(None) {
                self.namer.profile.add(
                    tap.metric,
                    entry.owner,
                    locked.flatten().as_deref().unwrap_or(frames),
                    weight,
                    Some(since_start),
                );
                // A timer that has run over stands for several samples.
                samples = samples.max(if self.namer.profile.metrics[usize::from(tap.metric)].period.is_some() {
                    weight
                } else {
                    1
                });
            }
        }
        if samples > 0 && !entry.is_counted {
            self.summary.samples += samples;
            entry.stop.into_iter().for_each(|stop| *self.summary.truncated.entry(stop).or_default() += samples);
            if let Some(reason) = entry.unnamed.map(|reason| &self.namer.reasons[reason as usize]) {
                *self.summary.unresolved.entry(reason.clone()).or_default() += samples;
            }
        }
    }

    /// Lets go of the processes and threads that have ended.
    pub fn end_batch(&mut self, time: u64) {
        self.batch += 1;
        self.summary.duration = Duration::from_nanos(time.saturating_sub(self.start));
        if time >= self.next_sweep {
            self.next_sweep = time.saturating_add(SECOND / 4);
            self.count_unnamed_yet(false);
            self.processes.retain(|_, tracked| {
                let stays = tracked.sweep(time);
                if !stays {
                    tracked.report(&mut self.summary);
                }
                stays
            });
        }
    }

    /// Whether no process needs its samples woven at once.
    pub fn is_patient(&self) -> bool {
        let is_lasting = |tracked: &Tracked| tracked.runtime.as_ref().is_some_and(|runtime| runtime.is_lasting());
        !self.processes.is_empty() && self.processes.values().all(is_lasting)
    }

    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// The profile up to `time`. After a window, the next one starts empty.
    pub fn cut(&mut self, time: u64, mark: Mark) -> (Profile, Summary) {
        self.count_unnamed_yet(true);
        for (token, (entry, stack)) in
            if mark == Mark::Window { std::mem::take(&mut self.held) } else { FxHashMap::default() }
        {
            self.waiting_stacks.read(stack, &mut self.woven.frames);
            self.guarded(|this| {
                let entry = this.complete(entry);
                this.held.insert(token, (entry, this.waiting_stacks.intern(&this.woven.frames)));
            });
        }
        self.processes.values_mut().for_each(|tracked| tracked.report(&mut self.summary));
        self.summary.cross_check.add(std::mem::take(&mut self.namer.cross_check));
        self.summary.duration = Duration::from_nanos(time.saturating_sub(self.start));
        let (mut profile, summary) = match mark {
            Mark::Snapshot => (self.namer.profile.clone(), self.summary.clone()),
            Mark::Window | Mark::End => {
                let new = new_profile(self.namer.profile.metrics.clone(), &self.detail);
                (self.namer.replace_profile(new), std::mem::take(&mut self.summary))
            }
        };
        if mark == Mark::Window {
            self.begin_window(&profile, time);
        }
        (profile.duration, profile.comments) = (summary.duration, summary.lines());
        (profile, summary)
    }

    fn begin_window(&mut self, old: &Profile, time: u64) {
        self.start = time;
        let old_stacks = std::mem::take(&mut self.waiting_stacks);
        let (new, mut frames) = (&mut self.namer.profile, Vec::new());
        for (entry, stack) in self.held.values_mut() {
            old_stacks.read(*stack, &mut frames);
            frames.iter_mut().for_each(|frame| *frame = new.frame(old.frames[*frame as usize].clone()));
            (*stack, entry.owner, entry.is_counted) =
                (self.waiting_stacks.intern(&frames), new.owner(old.owners[entry.owner as usize].clone()), false);
        }
        for tracked in self.processes.values_mut() {
            tracked.names.forget_profile();
            tracked.threads.values_mut().for_each(|thread| thread.owner = None);
            tracked.runtime.iter_mut().for_each(|runtime| runtime.shed());
        }
        self.modules.release_unused();
        self.namer.renew_kernel_names();
    }
}

#[cfg(test)]
mod tests;
