//! Events that copy the stack into one ring for each CPU: inherited ones on tasks, or those of a cgroup or of all.

mod bursts;
mod open;
mod sets;

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use anyhow::Result;
use linux_perf_event_reader::{EventRecord, RecordParseInfo, SampleRecord};
use rustc_hash::{FxHashMap, FxHashSet};

use self::open::{Counters, Role, builder};
use self::sets::{Bursts, Opening};
use super::copy_size::CopySize;
use super::cpu_rings::{self, CpuRings};
use super::event::PerfEvent;
use super::governor::Governor;
use super::{Event, Probe, Rate, Source, State, Timed, decode, perf};
use crate::advice::Advice;
use crate::target::{MILLISECOND, Pid, Process, SECOND, cgroup, now};

#[derive(Clone, Debug)]
pub enum Scope {
    /// These processes, and all that they start.
    Processes(Vec<Process>),
    /// What this process and its children run from their next `exec` on.
    FromExec(Process),
    Cgroup(PathBuf),
    All,
}

impl Scope {
    /// The processes that are sampled from the start.
    pub fn present(&self) -> Vec<Process> {
        match self {
            Self::Processes(processes) => processes.clone(),
            Self::FromExec(_) => Vec::new(),
            Self::Cgroup(dir) => cgroup::members(dir),
            Self::All => Process::all().collect(),
        }
    }
}

#[derive(Clone)]
pub struct Request {
    pub probe: Probe,
    pub event: PerfEvent,
    pub rate: Rate,
    pub stack_size: u32,
    /// One source of a recording follows mappings and names for all.
    pub side_band: bool,
    pub switches: bool,
    /// For `sched:sched_switch`, the offset of `prev_state` in its record.
    pub state_field: Option<usize>,
    /// Whether it is likely to get no samples, and should take little memory.
    pub is_spare: bool,
}

impl Request {
    /// The most that a perf record can hold.
    pub const MAX_STACK_SIZE: u32 = 65528;

    /// Samples with whole copies of the stack, and nothing else.
    pub fn new(probe: Probe, event: PerfEvent, rate: Rate) -> Self {
        let stack_size = Self::MAX_STACK_SIZE;
        Self { probe, event, rate, stack_size, side_band: false, switches: false, state_field: None, is_spare: false }
    }
}

/// What is known of the samples of one opened event.
struct Origin {
    /// The thread that it was opened on, or the same number for all of a cgroup.
    root: Pid,
    period: u64,
    /// Old and new events overlap when the period changes.
    valid: Range<u64>,
    role: Role,
}

pub struct PerCpu {
    request: Request,
    scope: Scope,
    rings: CpuRings,
    info: RecordParseInfo,
    counters: Counters,
    bursts: Option<Bursts>,
    opening: Option<Opening>,
    /// The inode of the scope's cgroup. Another of the same name needs other events.
    group: Option<u64>,
    /// The threads whose events others have inherited.
    parents: FxHashSet<Pid>,
    origins: FxHashMap<u64, Origin>,
    /// A thread that starts while events are being opened may both inherit one and get its own. The first counts.
    roots: FxHashMap<Pid, (Pid, u64)>,
    /// The processes of a scope that names some.
    followed: FxHashSet<Pid>,
    /// Whether the events see other processes too.
    is_wide: bool,
    governor: Governor,
    copy_size: Option<CopySize>,
    /// Whether the kernel is spared its walk of the frame pointers.
    is_chainless: bool,
    next_change: u64,
    next_census: u64,
    notes: Vec<Advice>,
}

fn state(record: &SampleRecord<'_>, field: usize) -> Option<State> {
    Some(match record.raw?.as_slice().get(field)? {
        0 => State::Preempted,
        2 => State::Uninterruptible,
        _ => State::Interruptible,
    })
}

impl PerCpu {
    pub fn open(request: Request, scope: Scope) -> Result<Self> {
        Self::open_as(request, scope, false)
    }

    /// Lets a fast clock copy less of the stack while all stacks are shallow. With `has_small_frames` it also does
    /// without the kernel's walk of 127 frame pointers, which is dear and would end inside the copy.
    pub fn open_lean(request: Request, scope: Scope, has_small_frames: bool) -> Result<Self> {
        let is_fast = request.event.is_clock() && matches!(request.rate, Rate::Period(period) if period < MILLISECOND);
        let copy_size = is_fast.then(|| CopySize::new(request.stack_size, now()));
        Ok(Self { copy_size, ..Self::open_as(request, scope, is_fast && has_small_frames)? })
    }

    fn open_as(request: Request, scope: Scope, is_chainless: bool) -> Result<Self> {
        let (rings, note) = cpu_rings::map(&request)?;
        let followed = match &scope {
            Scope::Processes(processes) => processes.iter().map(|process| process.0).collect(),
            Scope::FromExec(process) => [process.0].into_iter().collect(),
            _ => FxHashSet::default(),
        };
        let mut this = Self {
            info: perf::parse_info(&builder(&request, 1, Role::Steady))?,
            governor: Governor::new(request.rate, request.event.is_clock(), now()),
            copy_size: None,
            is_chainless,
            group: if let Scope::Cgroup(dir) = &scope { cgroup::identity(dir) } else { None },
            request,
            scope,
            rings,
            counters: Vec::new(),
            bursts: None,
            opening: None,
            parents: FxHashSet::default(),
            origins: FxHashMap::default(),
            roots: FxHashMap::default(),
            followed,
            is_wide: false,
            next_change: 0,
            next_census: 0,
            notes: note.into_iter().collect(),
        };
        this.set_period(this.governor.period).map_err(|error| perf::explain(&this.request.event, &error))?;
        Ok(this)
    }

    /// The clock of a CPU or a cgroup runs on from task to task, and so misses no brief one.
    fn is_inherited(&self) -> bool {
        !self.is_wide && matches!(self.scope, Scope::Processes(_) | Scope::FromExec(_))
    }

    fn awaits_exec(&self, pid: Pid) -> bool {
        matches!(self.scope, Scope::FromExec(process) if process.0 == pid)
    }

    fn read_rings(&mut self, out: &mut Vec<Timed>) {
        let (first, own) = (out.len(), Process::current().0);
        let unstarted = if let Scope::FromExec(process) = self.scope { process.0 } else { 0 };
        for (_, _, ring) in &mut self.rings {
            ring.drain(self.info, |raw| {
                let time = raw.timestamp().unwrap_or(0);
                let record = match raw.parse() {
                    Ok(EventRecord::Sample(record)) => record,
                    Ok(other) => return out.extend(decode::side_band(raw, other).map(|event| event.at(time))),
                    Err(_) => return,
                };
                let Some(origin) =
                    raw.id().and_then(|id| self.origins.get(&id)).filter(|origin| origin.valid.contains(&time))
                else {
                    return;
                };
                let (pid, tid) = (record.pid.unwrap_or(0), record.tid.unwrap_or(0));
                // Sampling our own reads and wake-ups would feed on itself.
                if pid <= 0
                    || pid == own && !self.request.event.is_clock()
                    || self.is_wide && !self.followed.contains(&pid)
                {
                    return;
                }
                let period = match (&self.bursts, origin.role) {
                    (Some(bursts), Role::Steady) if bursts.schedule.covers(time) => return,
                    (Some(bursts), Role::Burst) if pid != unstarted => bursts.schedule.weigh(time),
                    (_, Role::Burst) => return,
                    (_, Role::Steady) => record.period.unwrap_or(origin.period),
                };
                self.parents.extend((origin.root != tid && origin.valid.end == u64::MAX).then_some(origin.root));
                let is_first = !self.roots.contains_key(&tid);
                let root = self.roots.entry(tid).or_insert((origin.root, origin.valid.start));
                if root.1 < origin.valid.start {
                    *root = (origin.root, origin.valid.start);
                } else if root.1 == origin.valid.start && root.0 != origin.root {
                    return;
                }
                let period = if is_first { self.governor.with_tail(period) } else { period };
                if let weight @ 1.. = self.governor.weigh(period) {
                    let state = self.request.state_field.and_then(|field| state(&record, field));
                    let sample = super::Sample { probe: self.request.probe, weight, state, ..decode::sample(&record) };
                    self.copy_size.iter_mut().for_each(|copy| copy.observe(sample.stack.len()));
                    out.push(Event::Sample(Box::new(sample)).at(time));
                }
            });
        }
        let mut new = out.split_off(first);
        new.sort_by_key(|timed| timed.time);
        self.adopt_orphans(&new);
        new.retain(|timed| self.follow(timed));
        for timed in &mut new {
            if let Event::Lost(_, count) = &mut timed.event {
                let period = self.bursts.as_ref().map_or(self.governor.period, |bursts| bursts.schedule.weight());
                *count = self.governor.wanted_of(*count, period);
            }
        }
        out.extend(new);
    }

    /// Keeps track of the processes, and tells whether an event is to be passed on.
    fn follow(&mut self, timed: &Timed) -> bool {
        let pid = match timed.event {
            Event::Fork { pid, parent, parent_tid, .. } => {
                self.parents.insert(parent_tid);
                if self.followed.contains(&parent) {
                    self.followed.insert(pid);
                }
                pid
            }
            Event::Name { pid, exec, .. } => {
                match self.scope {
                    Scope::FromExec(process) if exec && process.0 == pid => {
                        self.scope = Scope::Processes(vec![process])
                    }
                    // Its fork came before its events were enabled.
                    Scope::FromExec(_) if exec => _ = self.followed.insert(pid),
                    _ => {}
                }
                pid
            }
            Event::Exit { pid, tid } => {
                self.roots.remove(&tid);
                self.parents.remove(&tid);
                pid
            }
            Event::Map { pid, .. } | Event::Switch { pid, .. } => pid,
            _ => Pid::MAX,
        };
        let is_ours = pid > 0 && (!self.is_wide || pid == Pid::MAX || self.followed.contains(&pid));
        let is_repeated = matches!(timed.event, Event::Fork { .. } | Event::Name { .. });
        if is_ours && (self.is_inherited() || !is_repeated) {
            self.governor.observe(&timed.event, timed.time);
        }
        is_ours && (self.request.side_band || self.request.switches || !is_repeated)
    }

    /// Turns one thread's events off, and tells whether that could be done without touching another's.
    pub fn pause(&mut self, tid: Pid) -> bool {
        let own = self.counters.iter_mut().filter(|(_, root)| *root == tid && !self.parents.contains(&tid));
        own.filter_map(|(counter, _)| counter.disable().ok()).count() > 0
    }

    pub fn resume(&mut self, tid: Pid) {
        self.counters.iter_mut().filter(|(_, root)| *root == tid).for_each(|(counter, _)| _ = counter.enable());
    }

    /// How many threads have ended within a millisecond of their start.
    pub(super) fn fleeting_threads(&self) -> u64 {
        self.governor.fleeting_threads
    }

    pub fn scope(&self) -> &Scope {
        &self.scope
    }
}

impl Source for PerCpu {
    fn drain(&mut self, out: &mut Vec<Timed>) {
        self.read_rings(out);
        let time = now();
        if time >= self.next_census {
            self.next_census = time + SECOND / 2;
            self.followed.retain(|pid| Process(*pid).path("stat").exists());
        }
        if time >= self.next_change && self.adjust(time).is_err() {
            self.next_change = now() + 5 * SECOND;
        }
        self.switch_bursts();
        out.extend(self.notes.drain(..).map(|note| Event::Note(note).at(time)));
    }

    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        let timer = self.bursts.as_ref().map(|bursts| bursts.timer.as_fd());
        self.rings.iter().map(|(_, owner, _)| perf::descriptor(owner)).chain(timer).collect()
    }

    /// A clock's samples come evenly, and a ring wakes the pump when it is a quarter full.
    fn patience(&self) -> u64 {
        if self.request.event.is_clock() { u64::MAX } else { 0 }
    }

    /// Until a deep stack is seen, all like it are cut.
    fn is_watchful(&self) -> bool {
        self.copy_size.as_ref().is_some_and(CopySize::is_reduced)
    }

    fn finish(&mut self, out: &mut Vec<Timed>) {
        self.origins.values_mut().for_each(|origin| origin.valid.end = origin.valid.end.min(now()));
        self.read_rings(out);
        self.counters.clear();
        self.bursts = None;
        if let (Rate::AtMost(_), period @ 2..) = (self.request.rate, self.governor.longest) {
            let cause = format!(
                "`{}` was frequent, so as few as 1 in {period} gave a stack; the weights make up for that",
                self.request.event.name
            );
            out.push(Event::Note(Advice::new(cause, "pass -F for more stacks a second, or -c 1 for all")).now());
        }
    }

    fn is_done(&self) -> bool {
        match &self.scope {
            Scope::Processes(_) | Scope::FromExec(_) => self.followed.is_empty(),
            Scope::Cgroup(dir) => cgroup::identity(dir).is_none_or(|identity| Some(identity) != self.group),
            Scope::All => false,
        }
    }
}
