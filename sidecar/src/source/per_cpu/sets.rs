//! The events that are open, and their replacement while they run: by another period, or with bursts beside them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use rustc_hash::FxHashSet;

use super::bursts::{self, Schedule};
use super::open::{Opened, Opener, Role, SetKind};
use super::origins::Origins;
use super::task::Task;
use crate::core::model::{Pid, Timestamp};
use crate::core::source::governor::Period;
use crate::core::source::{Event, Timed};

/// A second, far faster clock for a time of brief tasks.
struct Bursts {
    schedule: Schedule,
    set: Vec<Opened>,
    /// Wakes the pump for the next switch.
    timer: TimerFd,
}

/// The newest set, until the forks of its time have been read.
struct Newest {
    kind: SetKind,
    /// A task that was forked before this may have been neither listed nor an heir.
    start: Timestamp,
}

#[derive(Default)]
pub struct EventSets {
    pub origins: Origins,
    steady: Vec<Opened>,
    bursts: Option<Bursts>,
    newest: Option<Newest>,
}

impl EventSets {
    pub fn steady_events(&self) -> usize {
        self.steady.len()
    }

    pub fn burst_schedule(&self) -> Option<&Schedule> {
        self.bursts.as_ref().map(|bursts| &bursts.schedule)
    }

    pub fn waker(&self) -> Option<BorrowedFd<'_>> {
        self.bursts.as_ref().map(|bursts| bursts.timer.as_fd())
    }

    /// A change of period does not reach the events that were inherited, so all are opened anew.
    pub fn replace_steady(&mut self, opener: &Opener<'_>, period: Period) -> io::Result<()> {
        let kind = SetKind { period, role: Role::Steady };
        let set = opener.open(kind)?;
        let start = if self.steady.is_empty() { Timestamp::BOOT } else { Timestamp::now() };
        self.origins.end_all(start);
        self.origins.add(&set, kind, start);
        self.newest = Some(Newest { kind, start });
        self.steady = set;
        Ok(())
    }

    /// Gives the newest events to the tasks that were forked while those were being opened.
    pub fn adopt_orphans(&mut self, opener: &Opener<'_>, events: &[Timed]) {
        let Some(Newest { kind, start }) = self.newest.take() else { return };
        if !opener.family.inherits_events() {
            return;
        }
        let mut added = Vec::new();
        for timed in events.iter().filter(|timed| timed.time <= start) {
            if let Event::Fork { pid, tid, .. } = timed.event
                && !self.origins.has_own_event(tid, start)
            {
                // It may have ended already.
                let _ = opener.on_task(Task { pid, tid }, kind, &mut added);
            }
        }
        self.origins.add(&added, kind, start);
        match &mut self.bursts {
            Some(bursts) if kind.role == Role::Burst => bursts.set.append(&mut added),
            _ => self.steady.append(&mut added),
        }
    }

    /// Moves the events to these tasks, none of which hands them down.
    pub fn move_to(&mut self, opener: &Opener<'_>, tasks: &[Task], period: Period) {
        let wanted: FxHashSet<Pid> = tasks.iter().map(|task| task.tid).collect();
        self.steady.retain(|opened| wanted.contains(&opened.root));
        let served: FxHashSet<Pid> = self.steady.iter().map(|opened| opened.root).collect();
        let (kind, start, mut added) = (SetKind { period, role: Role::Steady }, Timestamp::now(), Vec::new());
        for task in tasks.iter().filter(|task| !served.contains(&task.tid)) {
            // It may have ended already.
            let _ = opener.on_task(*task, kind, &mut added);
        }
        self.origins.end_all_but(&served, start);
        self.origins.add(&added, kind, start);
        self.steady.append(&mut added);
    }

    /// `wanted` is the sample period that the user has asked for.
    pub fn begin_bursts(&mut self, opener: &Opener<'_>, wanted: Duration) -> io::Result<()> {
        if opener.lacks_room_for_tasks() {
            return Err(io::Error::from_raw_os_error(libc::EMFILE));
        }
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        let period = bursts::period();
        let kind = SetKind { period: Period::fast(period), role: Role::Burst };
        let set = opener.open(kind)?;
        let start = Timestamp::now();
        self.origins.add(&set, kind, start);
        self.newest = Some(Newest { kind, start });
        self.bursts = Some(Bursts { schedule: Schedule::new(period, wanted, start), set, timer });
        Ok(())
    }

    pub fn end_bursts(&mut self) {
        if self.bursts.take().is_some() {
            log::debug!("brief tasks have calmed down, so the bursts end");
            self.origins.end_bursts();
        }
    }

    /// Turning an event on or off reaches all that have inherited it.
    pub fn switch_bursts(&mut self) {
        let Some(Bursts { schedule, set, timer }) = &mut self.bursts else { return };
        let start = Timestamp::now();
        if start < schedule.next_switch() {
            return;
        }
        for Opened { counter, .. } in set {
            let _ = if schedule.is_open() { counter.disable() } else { counter.enable() };
        }
        schedule.switch(start..Timestamp::now());
        let wait = (schedule.next_switch() - Timestamp::now()).max(Duration::from_nanos(1));
        let _ = timer.set(Expiration::OneShot(wait.into()), TimerSetTimeFlags::empty());
    }

    /// Turns one thread's events off, and tells whether that could be done without touching another's.
    pub fn pause(&mut self, tid: Pid) -> bool {
        if self.origins.has_heirs(tid) {
            return false;
        }
        let mut is_paused = false;
        for opened in self.steady.iter_mut().filter(|opened| opened.root == tid) {
            is_paused |= opened.counter.disable().is_ok();
        }
        is_paused
    }

    pub fn resume(&mut self, tid: Pid) {
        for opened in self.steady.iter_mut().filter(|opened| opened.root == tid) {
            // It may have ended.
            let _ = opened.counter.enable();
        }
    }

    pub fn close(&mut self) {
        self.steady.clear();
        self.bursts = None;
    }
}
