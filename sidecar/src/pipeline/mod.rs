//! Takes events in time order, and makes profiles of them. A sample passes four steps, each a type of its own:
//!
//! ```text
//! Unwinder ---> Symbolizer ---> Hold ---> Aggregator
//! raw frames    named stack     until its weight and all its names are known
//! ```
//!
//! All other events keep [`Processes`] current. The pipeline does no I/O but through their views and their files.

mod aggregate;
mod causes;
mod collections;
mod detail;
mod hold;
mod jit_names;
mod joins;
mod moved_code;
mod named;
mod process;
mod processes;
mod runtimes;
mod summary;
mod suspects;
mod symbolize;
mod tasks;
#[cfg(test)]
mod tests;
mod threads;
mod unwind;
mod wakers;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use self::aggregate::{Aggregator, Tally};
pub use self::aggregate::{Route, Routes};
pub use self::causes::{Circumstances, Truncation, Unnamed};
pub use self::detail::Detail;
use self::hold::Hold;
use self::named::NamedStack;
use self::processes::Processes;
pub use self::summary::Summary;
use self::suspects::Suspects;
use self::symbolize::Symbolizer;
use self::tasks::Tasks;
use self::unwind::Unwinder;
use crate::core::advice::Advice;
use crate::core::model::{Asks, Clock, Pid, Probe, Sample, Stop, SystemClock, Timestamp, Token, UserStack};
use crate::core::process::{Machine, ThisMachine};
use crate::core::profile::{FrameId, Profile};
use crate::core::runtime::{Agreement, RUNTIMES, Runtime, Settings, Status};
use crate::core::source::{Event, Mark, Timed};
use crate::core::symbol::KernelNames;

const SWEEP_INTERVAL: Duration = Duration::from_millis(250);

/// All that the pipeline knows besides its events.
pub struct World {
    pub machine: Box<dyn Machine>,
    pub kernel: KernelNames,
    pub clock: Rc<dyn Clock>,
    pub runtimes: &'static [&'static dyn Runtime],
    /// `None` unless the capture is exact.
    pub asks: Option<Box<dyn Asks>>,
    pub settings: Settings,
}

impl World {
    pub fn of(machine: impl Machine + 'static, kernel: KernelNames) -> Self {
        Self {
            machine: Box::new(machine),
            kernel,
            clock: Rc::new(SystemClock),
            runtimes: RUNTIMES,
            asks: None,
            settings: Settings::default(),
        }
    }

    pub fn live() -> Self {
        Self::of(ThisMachine, KernelNames::start_reading())
    }
}

/// What to do with a stack while the symbols of one of its files are still being read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum IfPending {
    Hold,
    Wait,
}

pub struct Pipeline {
    processes: Processes,
    unwinder: Unwinder,
    symbolizer: Symbolizer,
    tasks: Tasks,
    hold: Hold,
    aggregator: Aggregator,
    live_allocations: Option<Probe>,
    suspects: Option<Suspects>,
    runtimes: &'static [&'static dyn Runtime],
    clock: Rc<dyn Clock>,
    next_sweep: Timestamp,
    /// The stack that is on its way, and its frames once all have names. They are kept for their memory.
    stack: NamedStack,
    frames: Vec<FrameId>,
}

impl Pipeline {
    pub fn new(routes: Routes, detail: Detail, world: World, start: Timestamp) -> Self {
        Self {
            unwinder: Unwinder::new(&detail),
            symbolizer: Symbolizer::new(world.kernel, detail.preferences),
            tasks: Tasks::default(),
            hold: Hold::default(),
            live_allocations: routes.live_allocations,
            suspects: routes.halts.map(Suspects::new),
            runtimes: world.runtimes,
            aggregator: Aggregator::new(routes, detail.timeline, start, world.clock.date()),
            processes: Processes::new(
                world.machine,
                world.runtimes,
                world.clock.clone(),
                world.asks,
                world.settings,
                detail,
            ),
            clock: world.clock,
            next_sweep: Timestamp::BOOT,
            stack: NamedStack::default(),
            frames: Vec::new(),
        }
    }

    /// Looks at a process now, in case it ends before its first sample comes.
    pub fn meet(&mut self, pid: Pid) {
        self.processes.meet(pid);
    }

    /// Does the slow part of a process's first sample ahead of it, since what samples point to goes stale.
    pub fn warm_up(&mut self, pid: Pid) {
        self.processes.warm_up(pid, &mut self.aggregator.summary);
    }

    /// For a profile that has one sample of each.
    pub fn tell_all_tasks_apart(&mut self) {
        self.tasks.is_unbounded = true;
    }

    /// The profile starts now.
    pub fn start_at(&mut self, time: Timestamp) {
        self.aggregator.start_at(time, self.date_of(time));
    }

    fn date_of(&self, time: Timestamp) -> SystemTime {
        self.clock.date() - (self.clock.now() - time)
    }

    pub fn note(&mut self, note: Advice) {
        self.aggregator.summary.note(note);
    }

    /// Runs `work`, and tells whether it came to its end. A panic costs what it was working on, and no more.
    fn guarded(&mut self, work: impl FnOnce(&mut Self)) -> bool {
        let Err(panic) = catch_unwind(AssertUnwindSafe(|| work(self))) else { return true };
        self.note(Advice::of_panic("some stacks were not walked or not named", &*panic));
        false
    }

    pub fn take(&mut self, Timed { time, event }: Timed) {
        let Event::Sample(sample) = event else {
            self.guarded(|this| this.follow(event, time));
            return;
        };
        if self.processes.may_walk(sample.pid) {
            if self.guarded(|this| this.sample(&sample, time)) {
                return;
            }
            self.processes.recover_from_panic(sample.pid);
        }
        // It still counts, as a stack that could not be taken.
        let bare = Sample { user: UserStack::Missing, trace: None, ..*sample };
        self.guarded(|this| this.sample(&bare, time));
    }

    fn follow(&mut self, event: Event, time: Timestamp) {
        match event {
            Event::Settle { token, weight } => self.settle(token, weight, time),
            Event::Woken { token, waker } => self.add_waker(token, waker, time),
            Event::Halt(halt) => self.blame(*halt, time),
            Event::Release(token) => self.hold.release(token),
            Event::Lost { loss, count } => *self.aggregator.summary.lost.entry(loss).or_default() += count,
            Event::Note(note) => self.note(note),
            event => self.processes.follow(event, time, &mut self.aggregator.summary),
        }
    }

    fn sample(&mut self, sample: &Sample, time: Timestamp) {
        let has_skid = self.aggregator.has_skid(sample);
        let Aggregator { profile, summary, .. } = &mut self.aggregator;
        let (process, shared) = self.processes.prepare(sample, time, summary);
        let mut unwound = self.unwinder.unwind(process, sample, time, has_skid);
        self.symbolizer.symbolize(&unwound, process, profile, &mut self.stack);
        // The record of a mapping may have been lost.
        if self.stack.flaws.stop == Some(Stop::NoCaller) && process.remap(shared) {
            process.prepare(time, shared, summary);
            unwound = self.unwinder.unwind(process, sample, time, has_skid);
            self.symbolizer.symbolize(&unwound, process, profile, &mut self.stack);
        }
        match unwound.report.engine {
            Some(engine) => summary.engines.extend([engine]),
            None => summary.engines.extend(process.runtimes.ready_engines()),
        }
        if let Some(is_joined) = unwound.report.is_joined {
            summary.join.add(Agreement { compared: sample.weight, agreed: if is_joined { sample.weight } else { 0 } });
        }
        if let Some(agrees) = unwound.report.agrees {
            summary.cross_check.count(agrees);
        }
        let mut owner = process.owner(sample.tid, time, shared, profile);
        if let Some(task) = unwound.report.task
            && shared.tells_threads_apart
        {
            owner = self.tasks.owner(owner, task, profile, summary);
        }
        let tally = Tally { probe: sample.probe, owner, weight: sample.weight, is_in_summary: false, held_since: None };
        let held = Tally { held_since: Some(time), ..tally };
        if let Some(suspects) = &mut self.suspects
            && let Some(token) = suspects.add(sample, time)
        {
            self.hold.until_settled(token, held, &self.stack);
            while let Some(stale) = suspects.take_stale(time) {
                self.hold.release(stale);
            }
        }
        match sample.token {
            Some(token) => self.hold.until_settled(token, held, &self.stack),
            None => self.count(tally, time, IfPending::Hold),
        }
    }

    fn count_live_allocations(&mut self, time: Timestamp) {
        for held in self.live_allocations.map(|probe| self.hold.all_of(probe)).unwrap_or_default() {
            self.hold.read(&held, &mut self.stack);
            self.guarded(|this| this.count(held.tally, time, IfPending::Wait));
        }
    }

    /// The profile so far. Live allocations are taken out of the running one again.
    fn snapshot(&mut self, time: Timestamp) -> (Profile, Summary) {
        let Aggregator { profile, summary, .. } = &self.aggregator;
        let before =
            self.live_allocations.map(|_| (profile.weights.clone(), profile.timeline.clone(), summary.clone()));
        self.count_live_allocations(time);
        let Aggregator { profile, summary, .. } = &mut self.aggregator;
        let snapshot = (profile.clone(), summary.clone());
        if let Some(before) = before {
            (profile.weights, profile.timeline, *summary) = before;
        }
        snapshot
    }

    fn settle(&mut self, token: Token, weight: u64, time: Timestamp) {
        if self.live_allocations.is_some_and(|probe| self.hold.reweigh(token, probe, weight)) {
            return;
        }
        if let Some(tally) = self.hold.settle(token, weight, &mut self.stack) {
            self.count(tally, time, IfPending::Hold);
        }
    }

    /// Adds `self.stack` to the profile.
    fn count(&mut self, tally: Tally, time: Timestamp, if_pending: IfPending) {
        if if_pending == IfPending::Hold && !self.symbolizer.can_complete(&self.stack) {
            return self.hold.until_named(tally, time, &self.stack);
        }
        let flaws = self.symbolizer.complete(&self.stack, &mut self.aggregator.profile, &mut self.frames);
        let unnamed = flaws.unnamed.map(|reason| self.symbolizer.reason(reason));
        self.aggregator.add(tally, time, &self.frames, flaws, unnamed);
    }

    fn count_those_held_for_names(&mut self, if_pending: IfPending) {
        for (time, held) in self.hold.take_unnamed() {
            self.hold.read(&held, &mut self.stack);
            self.guarded(|this| this.count(held.tally, time, if_pending));
        }
    }

    /// All events up to `time` have been taken.
    pub fn end_batch(&mut self, time: Timestamp) {
        self.processes.end_batch();
        self.aggregator.extend_to(time);
        if time >= self.next_sweep {
            self.next_sweep = time + SWEEP_INTERVAL;
            self.count_those_held_for_names(IfPending::Hold);
            self.processes.sweep(time, &mut self.aggregator.summary);
        }
    }

    /// Whether no process needs its samples unwound at once.
    pub fn allows_delay(&self) -> bool {
        self.processes.are_all_lasting()
    }

    pub fn runtimes_of(&self, pid: Pid) -> Vec<Status> {
        self.processes.runtimes_of(pid)
    }

    pub fn summary(&self) -> &Summary {
        &self.aggregator.summary
    }

    /// The profile up to `time`. After a window, the next one starts empty.
    pub fn cut(&mut self, time: Timestamp, mark: Mark, circumstances: Circumstances) -> (Profile, Summary) {
        if mark == Mark::End {
            crate::core::symbol::wait_for_downloads();
        }
        self.count_those_held_for_names(IfPending::Wait);
        self.processes.report(&mut self.aggregator.summary);
        self.aggregator.extend_to(time);
        self.aggregator.summary.circumstances = circumstances;
        let (mut profile, summary) = match mark {
            Mark::Snapshot => self.snapshot(time),
            Mark::Window | Mark::End => {
                self.count_live_allocations(time);
                self.aggregator.start_over(time, self.date_of(time))
            }
        };
        if mark == Mark::Window {
            self.begin_window(&mut profile);
        }
        collections::mark(&mut profile, self.runtimes);
        profile.duration = summary.duration;
        profile.comments = summary.lines();
        (profile, summary)
    }

    /// Carries the samples that may be settled again over from the old profile, and forgets all else of it.
    fn begin_window(&mut self, old: &mut Profile) {
        let mut old_hold = std::mem::take(&mut self.hold);
        for (token, held) in old_hold.take_unreleased() {
            old_hold.read(&held, &mut self.stack);
            self.guarded(|this| {
                let flaws = this.symbolizer.complete(&this.stack, old, &mut this.frames);
                let new = &mut this.aggregator.profile;
                let frames = this.frames.iter().map(|frame| new.frame(old.frames[*frame as usize].clone()));
                let stack = NamedStack::from_root(frames, flaws);
                let owner = new.owner(old.owners[held.tally.owner as usize].clone());
                this.hold.until_settled(token, Tally { owner, is_in_summary: false, ..held.tally }, &stack);
            });
        }
        self.symbolizer.forget_profile();
        self.tasks.forget_profile();
        self.processes.forget_profile();
    }
}
