//! Opens a set of events, one for each CPU: on every task of the scope, on a cgroup, or on all.

use std::fs::File;
use std::io;
use std::path::PathBuf;

use perf_event::{Builder, Counter, SampleFlag};
use rustc_hash::FxHashSet;

use super::family::{Cover, Family};
use super::task::Task;
use crate::core::arch::{IP, SP};
use crate::core::model::{Arch, Pid};
use crate::core::process::{cgroup, raise_descriptor_limit};
use crate::core::source::cpu_rings::CpuRing;
use crate::core::source::exact::Channel;
use crate::core::source::governor::Period;
use crate::core::source::{Rate, Request, Scope, StackCopy, perf};

/// Descriptors that are left for other things.
const RESERVE: u64 = 400;
/// Each takes 1.5 KB of the kernel's memory, opening more takes seconds, and each thread that starts inherits its share.
pub const MAX_TASK_EVENTS: usize = 20_000;

pub struct Opened {
    pub counter: Counter,
    /// The thread that it was opened on, or 0 for all of a cgroup or a CPU.
    pub root: Pid,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// It runs all the time, and carries the records of mappings, forks and switches.
    Steady,
    /// It is turned on and off, and gives only samples.
    Burst,
}

/// What the events of one set have in common.
#[derive(Clone, Copy)]
pub struct SetKind {
    pub period: Period,
    pub role: Role,
}

pub fn builder<'a>(request: &Request, kind: SetKind) -> Builder<'a> {
    let mut builder = perf::builder(&request.event);
    let has_mappings = request.side_band && kind.role == Role::Steady;
    perf::for_records(&mut builder, kind.role == Role::Steady);
    builder.mmap(has_mappings).mmap2(has_mappings).context_switch(request.switches);
    // Arm's PMU refuses it (`armv8pmu_set_event_filter` in drivers/perf/arm_pmuv3.c).
    builder.exclude_idle(!request.event.needs_pmu());
    if request.copy == StackCopy::NONE {
        builder.sample(SampleFlag::REGS_USER).sample_regs_user(Arch::HOST.perf_mask([SP]));
    } else if request.exact.is_none() {
        builder.sample(SampleFlag::CALLCHAIN | SampleFlag::REGS_USER | SampleFlag::STACK_USER);
        builder.exclude_callchain_user(!request.wants_chain());
        builder.sample_regs_user(Arch::HOST.perf_mask(0..=IP)).sample_stack_user(request.copy.size);
    }
    if request.state_field.is_some() || request.tracing.is_some() {
        builder.sample(SampleFlag::RAW);
    }
    match request.rate {
        // With this flag a software event would sample each occurrence, whatever its period.
        Rate::Frequency(hertz) => builder.sample(SampleFlag::PERIOD).sample_frequency(hertz),
        _ => builder.sample_period(kind.period.events),
    };
    builder
}

pub struct Opener<'a> {
    pub request: &'a Request,
    pub channel: Option<&'a Channel>,
    pub rings: &'a [CpuRing],
    pub family: &'a Family,
    /// How many events are open already.
    pub open_events: usize,
}

impl Opener<'_> {
    /// Whether one more set of events on every task would be too many.
    pub fn lacks_room_for_tasks(&self) -> bool {
        let needed = self.family.tasks().len() * self.rings.len() + self.open_events;
        needed > MAX_TASK_EVENTS / self.request.sharers || needed as u64 + RESERVE > raise_descriptor_limit()
    }

    /// For how many tasks there is room, if a second set is to fit beside theirs.
    pub fn room_for_tasks(&self) -> usize {
        MAX_TASK_EVENTS.min(raise_descriptor_limit().saturating_sub(RESERVE) as usize)
            / 2
            / self.request.sharers
            / self.rings.len()
    }

    fn on_each_cpu(&self, builder: &mut Builder<'_>, root: Pid, start: Start, set: &mut Vec<Opened>) -> io::Result<()> {
        if let Some(channel) = self.channel {
            builder.attrs_mut().sig_data = channel.tag(self.request.wants_chain());
        }
        for ring in self.rings {
            builder.attrs_mut().config = ring.config;
            let mut counter = match perf::open(builder.one_cpu(ring.cpu), &self.request.event) {
                Err(error)
                    if error.raw_os_error() == Some(libc::ENODEV) && !perf::online_cpus().contains(&ring.cpu) =>
                {
                    continue;
                }
                outcome => outcome?,
            };
            perf::redirect(&counter, &ring.owner)?;
            if let Some(channel) = self.channel {
                channel.attach(&counter)?;
            }
            if start == Start::Now {
                counter.enable()?;
            }
            set.push(Opened { counter, root });
        }
        Ok(())
    }

    pub fn on_task(&self, task: Task, kind: SetKind, set: &mut Vec<Opened>) -> io::Result<()> {
        let start = match kind.role {
            Role::Burst => Start::InBursts,
            Role::Steady if self.family.awaits_exec(task.pid) => Start::AtExec,
            Role::Steady => Start::Now,
        };
        let mut builder = builder(self.request, kind);
        builder.observe_pid(task.tid).inherit(self.family.inherits_events()).enable_on_exec(start == Start::AtExec);
        self.on_each_cpu(&mut builder, task.tid, start, set)
    }

    fn on_tasks(&self, tasks: impl Fn() -> Vec<Task>, kind: SetKind) -> io::Result<Vec<Opened>> {
        let mut seen = FxHashSet::default();
        let mut set = Vec::new();
        // A thread that an unopened one has started meanwhile is caught in the next round.
        for round in 0..3 {
            for task in tasks().into_iter().filter(|task| seen.insert(task.tid)) {
                let Err(error) = self.on_task(task, kind, &mut set) else { continue };
                let has_ended = error.raw_os_error() == Some(libc::ESRCH);
                let has_changed_user =
                    error.kind() == io::ErrorKind::PermissionDenied && (round > 0 || self.open_events > 0);
                if !has_ended && !has_changed_user {
                    return Err(error);
                }
            }
        }
        Ok(set)
    }

    /// With no cgroup, on all that runs on the CPUs.
    fn on_cgroup(&self, dir: Option<PathBuf>, kind: SetKind) -> io::Result<Vec<Opened>> {
        let group = dir.map(File::open).transpose()?;
        let mut builder = builder(self.request, kind);
        match &group {
            Some(group) => builder.observe_cgroup(group),
            None => builder.any_pid(),
        };
        let mut set = Vec::new();
        self.on_each_cpu(&mut builder, 0, Start::Now, &mut set)?;
        Ok(set)
    }

    pub fn open(&self, kind: SetKind) -> io::Result<Vec<Opened>> {
        match (&self.family.cover, &self.family.scope) {
            (Cover::Scope, Scope::Cgroup(dir)) => self.on_cgroup(Some(dir.clone()), kind),
            (Cover::Scope, _) => self.on_cgroup(None, kind),
            (Cover::WiderScope, _) => {
                let groups: FxHashSet<_> = self.family.members().map(cgroup::of).collect();
                self.on_cgroup(if groups.len() == 1 { groups.into_iter().next().flatten() } else { None }, kind)
            }
            (Cover::Nothing, _) => Ok(Vec::new()),
            (Cover::EachTask, _) => self.on_tasks(|| self.family.tasks(), kind),
            (Cover::Busiest(busiest), _) => self.on_tasks(|| busiest.chosen.clone(), kind),
        }
    }
}

/// When an event begins to count.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Start {
    Now,
    AtExec,
    InBursts,
}
