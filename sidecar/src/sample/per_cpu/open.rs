//! Opens a set of events, one for each CPU: on every task of the scope, on a cgroup, or on all.

use std::fs::File;
use std::io;

use perf_event::{Builder, Counter, SampleFlag};
use rustc_hash::FxHashSet;

use super::{PerCpu, Request, Scope};
use crate::sample::{Rate, perf};
use crate::target::{self, Pid, Process, cgroup};
use crate::unwind::x86_64::PERF_NUMBERS;

/// Descriptors that are left for other things.
const RESERVE: u64 = 400;
/// Opening more takes seconds, and each thread that starts would inherit its share.
const MAX_TASK_EVENTS: usize = 20_000;

/// Each with the thread that it was opened on.
pub type Counters = Vec<(Counter, Pid)>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// It runs all the time, and carries the records of mappings, forks and switches.
    Steady,
    /// It is turned on and off, and gives only samples.
    Burst,
}

pub fn builder<'a>(request: &Request, period: u64, role: Role) -> Builder<'a> {
    let mut builder = perf::builder(&request.event);
    let has_mappings = request.side_band && role == Role::Steady;
    perf::for_records(&mut builder, role == Role::Steady);
    builder.mmap(has_mappings).mmap2(has_mappings).context_switch(request.switches).exclude_idle(true);
    builder.sample(SampleFlag::CALLCHAIN | SampleFlag::REGS_USER | SampleFlag::STACK_USER);
    builder.sample_regs_user(PERF_NUMBERS.iter().fold(0, |mask, number| mask | 1 << number));
    builder.sample_stack_user(request.stack_size);
    if request.state_field.is_some() {
        builder.sample(SampleFlag::RAW);
    }
    match request.rate {
        // With this flag a software event would sample each occurrence, whatever its period.
        Rate::Frequency(hertz) => builder.sample(SampleFlag::PERIOD).sample_frequency(hertz),
        _ => builder.sample_period(period),
    };
    builder
}

impl PerCpu {
    fn tasks(&self) -> Vec<(Pid, Pid)> {
        self.followed.iter().flat_map(|pid| Process(*pid).threads().into_iter().map(|tid| (*pid, tid))).collect()
    }

    /// Whether one more set of events on every task would be too many.
    pub(super) fn lacks_room_for_tasks(&self) -> bool {
        let needed = self.tasks().len() * self.rings.len() + self.counters.len();
        needed > MAX_TASK_EVENTS && perf::may_sample_cpus()
            || needed as u64 + RESERVE > target::raise_descriptor_limit()
    }

    fn open_on_each_cpu(
        &self,
        builder: &mut Builder<'_>,
        root: Pid,
        enable: bool,
        opened: &mut Counters,
    ) -> io::Result<()> {
        builder.exclude_callchain_user(self.is_chainless);
        for (cpu, owner, _) in &self.rings {
            let mut counter = perf::open(builder.one_cpu(*cpu), &self.request.event)?;
            perf::redirect(&counter, owner)?;
            if enable {
                counter.enable()?;
            }
            opened.push((counter, root));
        }
        Ok(())
    }

    pub(super) fn open_on_task(
        &self,
        pid: Pid,
        tid: Pid,
        period: u64,
        role: Role,
        opened: &mut Counters,
    ) -> io::Result<()> {
        let waits = role == Role::Steady && self.awaits_exec(pid);
        let mut builder = builder(&self.request, period, role);
        builder.observe_pid(tid).inherit(true).enable_on_exec(waits);
        self.open_on_each_cpu(&mut builder, tid, role == Role::Steady && !waits, opened)
    }

    pub(super) fn open_on_tasks(&self, period: u64, role: Role) -> io::Result<Counters> {
        let (mut seen, mut opened) = (FxHashSet::default(), Counters::new());
        // A thread that an unopened one has started meanwhile is caught in the next round.
        for round in 0..3 {
            for (pid, tid) in self.tasks().into_iter().filter(|(_, tid)| seen.insert(*tid)) {
                match self.open_on_task(pid, tid, period, role, &mut opened) {
                    // It has ended, or since its start become another user's.
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                    Err(error)
                        if error.kind() == io::ErrorKind::PermissionDenied
                            && (round > 0 || !self.counters.is_empty()) => {}
                    outcome => outcome?,
                }
            }
        }
        Ok(opened)
    }

    pub(super) fn open_steady(&mut self, period: u64) -> io::Result<Counters> {
        self.is_wide |= matches!(self.scope, Scope::Processes(_)) && self.lacks_room_for_tasks();
        let group = match &self.scope {
            Scope::Cgroup(dir) => Some(dir.clone()),
            Scope::All => None,
            Scope::Processes(processes) if self.is_wide => {
                let groups: FxHashSet<_> = processes.iter().map(|process| cgroup::of(*process)).collect();
                groups.iter().next().cloned().flatten().filter(|_| groups.len() == 1)
            }
            _ => return self.open_on_tasks(period, Role::Steady),
        };
        let (group, mut builder) = (group.map(File::open).transpose()?, builder(&self.request, period, Role::Steady));
        match &group {
            Some(group) => builder.observe_cgroup(group),
            None => builder.any_pid(),
        };
        let mut opened = Counters::new();
        match self.open_on_each_cpu(&mut builder, 0, true, &mut opened) {
            Ok(()) => Ok(opened),
            Err(_) if self.is_wide => Err(io::Error::from_raw_os_error(libc::EMFILE)),
            Err(error) => Err(error),
        }
    }
}
