//! Changes the sets of events while they run: another period, another size of copy, or bursts beside them.

use std::io;
use std::time::Duration;

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::bursts::{self, Schedule};
use super::open::{Counters, Role};
use super::{Origin, PerCpu};
use crate::advice::Advice;
use crate::sample::{Event, Rate, Timed, perf};
use crate::target::{Pid, SECOND, now};

const FEW_EVENTS: usize = 256;

/// A second, far faster clock for a time of brief tasks.
pub struct Bursts {
    pub schedule: Schedule,
    counters: Counters,
    /// Wakes the pump for the next switch.
    pub timer: TimerFd,
}

/// The newest set of events.
pub struct Opening {
    /// A task that was forked before this may have been neither listed nor an heir.
    end: u64,
    period: u64,
    role: Role,
}

impl PerCpu {
    pub(super) fn adjust(&mut self, time: u64) -> io::Result<()> {
        match (self.governor.wants_bursts(time), self.request.rate, &self.bursts) {
            (true, _, Some(_)) => return Ok(()),
            (true, Rate::Period(wanted @ bursts::SHORTEST_SERVED..), None) if !self.is_wide => {
                return self.begin_bursts(wanted).inspect_err(|error| {
                    let advice = perf::explain(&self.request.event, error);
                    let cause = format!("tasks that live for under a millisecond are missed: {}", advice.cause);
                    self.notes.push(Advice::new(cause, advice.cure));
                });
            }
            (false, _, Some(_)) => self.end_bursts(),
            _ => {}
        }
        // Going back to the full size must be quick.
        let is_few = self.counters.len() <= FEW_EVENTS;
        let size = self.copy_size.as_mut().and_then(|copy| copy.advise(time));
        let size = size.filter(|size| is_few || *size >= self.request.stack_size);
        let period = self.governor.advise(time);
        if size.is_some() || period.is_some() {
            self.request.stack_size = size.unwrap_or(self.request.stack_size);
            self.set_period(period.unwrap_or(self.governor.period))?;
            self.copy_size.as_mut().zip(size).into_iter().for_each(|(copy, size)| copy.adopt(size, time));
        }
        Ok(())
    }

    /// A change of period does not reach the events that were inherited, so all are opened anew.
    pub(super) fn set_period(&mut self, period: u64) -> io::Result<()> {
        let start = now();
        let opened = self.open_steady(period)?;
        let change = if self.counters.is_empty() { 0 } else { now() };
        self.origins.retain(|_, origin| origin.valid.end.saturating_add(SECOND) > change);
        self.origins.values_mut().for_each(|origin| origin.valid.end = origin.valid.end.min(change));
        self.register(&opened, Opening { end: change, period, role: Role::Steady });
        self.counters = opened;
        self.parents.clear();
        self.governor.adopt(period);
        self.next_change = now() + 10 * (now() - start);
        Ok(())
    }

    fn register(&mut self, opened: &Counters, opening: Opening) {
        for (counter, root) in opened {
            let Opening { end, period, role } = opening;
            self.origins.insert(counter.id(), Origin { root: *root, period, valid: end..u64::MAX, role });
        }
        self.opening = Some(opening);
    }

    /// Gives the newest events to the tasks that were forked while those were being opened.
    pub(super) fn adopt_orphans(&mut self, events: &[Timed]) {
        let Some(opening) = self.opening.take().filter(|_| self.is_inherited()) else { return };
        let mut opened = Counters::new();
        let has_own =
            |tid: Pid| self.origins.values().any(|origin| origin.root == tid && origin.valid.start == opening.end);
        for timed in events.iter().filter(|timed| timed.time <= opening.end) {
            if let Event::Fork { pid, tid, .. } = timed.event
                && !has_own(tid)
            {
                // It may have ended already.
                let _ = self.open_on_task(pid, tid, opening.period, opening.role, &mut opened);
            }
        }
        let role = opening.role;
        self.register(&opened, opening);
        self.opening = None;
        match &mut self.bursts {
            Some(bursts) if role == Role::Burst => bursts.counters.append(&mut opened),
            _ => self.counters.append(&mut opened),
        }
    }

    fn begin_bursts(&mut self, wanted: u64) -> io::Result<()> {
        if self.lacks_room_for_tasks() {
            return Err(io::Error::from_raw_os_error(libc::EMFILE));
        }
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        let period = bursts::period();
        let counters = self.open_on_tasks(period, Role::Burst)?;
        self.register(&counters, Opening { end: now(), period, role: Role::Burst });
        self.bursts = Some(Bursts { schedule: Schedule::new(period, wanted, now()), counters, timer });
        Ok(())
    }

    fn end_bursts(&mut self) {
        self.bursts = None;
        self.origins.retain(|_, origin| origin.role == Role::Steady);
        self.roots.clear();
    }

    /// Turning an event on or off reaches all that have inherited it.
    pub(super) fn switch_bursts(&mut self) {
        let Some(Bursts { schedule, counters, timer }) = &mut self.bursts else { return };
        let start = now();
        if start < schedule.next_switch() {
            return;
        }
        for (counter, _) in counters {
            let _ = if schedule.is_open() { counter.disable() } else { counter.enable() };
        }
        schedule.switch(start..now());
        let wait = Duration::from_nanos(schedule.next_switch().saturating_sub(now()).max(1));
        let _ = timer.set(Expiration::OneShot(wait.into()), TimerSetTimeFlags::empty());
    }
}
