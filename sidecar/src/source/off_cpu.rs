//! Time off the CPU as a source: it feeds the ledger from switch records, switch samples and `/proc`.
//!
//! Even the bare records slow down a thread that switches without pause. Such a thread is watched only in turns. In
//! between, the scheduler's account tells how long it was off, and the turn before tells in which waits.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::Result;

use super::ledger::{Entries, Ledger, Pause, Thread, WaitFilter};
use super::perf::{self, Access};
use super::perf_event::PerfEvent;
use super::{Event, Pace, PerCpu, Rate, Request, Scope, Sleep, Source, Timed, blocked, tracefs, wakeups};
use crate::core::advice::{Advice, Right};
use crate::core::model::{KernelStack, Sample, State, Timestamp, Token};
use crate::core::process::{Process, Release};

/// A thread is watched in turns from so many waits a second on.
const RESTLESS: f64 = 5000.0;
const TURN: Duration = Duration::from_millis(4);
const PAUSE: Duration = Duration::from_millis(60);
const POLL_INTERVAL: Duration = Duration::from_millis(8);
/// Reading `/proc` gets no more of each interval than this, but more at the end.
const POLL_TIME: Duration = Duration::from_millis(3);
const LAST_POLL_TIME: Duration = Duration::from_millis(500);
/// Where switches are sampled, a shorter wait is left to them.
const WORTH_POLLING: Duration = Duration::from_millis(4);
/// For each 500 threads.
const FLUSH_INTERVAL: Duration = Duration::from_millis(250);
const SWITCH_TRACEPOINT: &str = "sched:sched_switch";

pub struct OffCpu {
    switches: PerCpu,
    /// With `--wakers`: the wake-ups, and the timeouts if the kernel can tell them.
    wakeups: Vec<PerCpu>,
    ledger: Ledger,
    /// Events that a slower ring may still have earlier ones than.
    ahead: Vec<Timed>,
    polled_after: Duration,
    shows_kernel: bool,
    /// Not where the user has fixed the period.
    may_pause: bool,
    next_poll: Timestamp,
    next_flush: Timestamp,
}

impl OffCpu {
    /// `request.event` says only whether the kernel's frames are wanted. Where the kernel may not be sampled, all
    /// stacks come from `/proc`.
    pub fn open(mut request: Request, scope: Scope, filter: WaitFilter) -> Result<Self> {
        perf::check_switches()?;
        let shows_kernel = !request.event.exclude_kernel;
        let has_samples = shows_kernel || Access::probe() == Access::Kernel;
        let mut ahead = Vec::new();
        request.switches = true;
        if !has_samples {
            request.event = PerfEvent::dummy();
            let cause = "without the kernel's samples, stacks are read from /proc a hundred times a second, and waits \
                         for a CPU and rare short waits have none";
            let cure = Right::Sample.or(&["`sysctl kernel.perf_event_paranoid=1`"]);
            ahead.push(Event::Note(Advice::new(cause, cure)).now());
        } else if request.exact.is_some() || filter.wants(State::Interruptible) == filter.wants(State::Uninterruptible)
        {
            request.event = PerfEvent::switches();
        } else {
            // Of perf's samples, only the tracepoint's tell the two apart.
            request.event = PerfEvent::parse(SWITCH_TRACEPOINT, &[])?;
            request.state_field = tracefs::offset(SWITCH_TRACEPOINT, "prev_state");
        }
        if request.exact.is_none() && Release::running().is_before([4, 17]) {
            let cause = format!("{} may not tell a wait for a CPU from any other", Release::running());
            ahead.push(Event::Note(Advice::new(cause, "use Linux 4.17 or later")).now());
        }
        let mut wakeups = Vec::new();
        if filter.wakers {
            wakeups.push(PerCpu::open(wakeups::request(&request)?, scope.clone())?);
            wakeups
                .extend(wakeups::timer_request(&request).and_then(|timers| PerCpu::open(timers, scope.clone()).ok()));
        }
        let mut ledger = Ledger::new(&request, filter);
        let may_pause = matches!(request.rate, Rate::AtMost(_));
        let switches = PerCpu::open(request, scope)?;
        let start = Timestamp::now();
        for process in switches.scope().present() {
            ahead.extend(blocked::check(process).err().map(|advice| Event::Note(advice).now()));
            for tid in process.threads() {
                ledger.assume_waiting(process.0, tid, start);
            }
        }
        Ok(Self {
            switches,
            wakeups,
            ledger,
            ahead,
            polled_after: if has_samples { WORTH_POLLING } else { Duration::ZERO },
            shows_kernel,
            may_pause,
            next_poll: Timestamp::BOOT,
            next_flush: Timestamp::BOOT,
        })
    }

    fn take_until(&mut self, time: Timestamp, out: &mut Vec<Timed>) {
        self.ahead.sort_by_key(|timed| timed.time);
        let ready = self.ahead.partition_point(|timed| timed.time <= time);
        for mut timed in self.ahead.drain(..ready) {
            if !self.shows_kernel
                && let Event::Sample(sample) = &mut timed.event
            {
                sample.kernel = KernelStack::None;
            }
            self.ledger.take(timed, out);
        }
    }

    /// It comes after the switches are read, so that no wait's end is known before its wake-up.
    fn read_wakeups(&mut self, read: fn(&mut PerCpu, &mut Vec<Timed>)) {
        let mut events = Vec::new();
        for source in &mut self.wakeups {
            read(source, &mut events);
        }
        events.retain(|timed| {
            matches!(timed.event, Event::Wakeup(_) | Event::Timeout { .. } | Event::Lost { .. } | Event::Note(_))
        });
        let has_lost = events.iter().any(|timed| matches!(timed.event, Event::Lost { .. }));
        if has_lost || !self.wakeups.iter().all(PerCpu::samples_all) {
            self.ledger.lacks_wakeups_until = Timestamp::now() + FLUSH_INTERVAL;
        }
        self.ahead.append(&mut events);
    }

    /// Pauses the restless threads that have had their turn.
    fn end_turns(&mut self) {
        let now = Timestamp::now();
        for (&tid, thread) in &mut self.ledger.threads {
            let watched = now - thread.turn.since;
            if thread.pause.is_some() || watched < TURN || thread.turn.waits == 0 {
                continue;
            }
            if self.may_pause
                && thread.turn.waits as f64 >= RESTLESS * watched.as_secs_f64()
                && let Some(run_time) = Process(thread.pid).run_time(tid)
                && !run_time.on_cpu.is_zero()
                && self.switches.pause(tid)
            {
                thread.pause = Some(Pause { since: Timestamp::now(), on_cpu: run_time.on_cpu });
            } else {
                thread.begin_turn(now);
            }
        }
    }

    /// Resumes the threads that were paused by that time.
    fn end_pauses(&mut self, paused_by: Timestamp, out: &mut Vec<Timed>) {
        for (&tid, thread) in &mut self.ledger.threads {
            if thread.pause.is_some_and(|pause| pause.since <= paused_by) {
                self.switches.resume(tid);
                let time = Timestamp::now();
                // Of a thread that has ended, none of the pause counts.
                let on_cpu = Process(thread.pid).run_time(tid).map_or(Duration::MAX, |run_time| run_time.on_cpu);
                thread.end_pause(on_cpu, &mut Entries { filter: &self.ledger.filter, time, out });
            }
        }
    }

    /// Reads the stacks of waits that have none from `/proc`.
    fn poll(&mut self, deadline: Timestamp) {
        let now = Timestamp::now();
        for (tid, thread) in &mut self.ledger.threads {
            let (Some(wait), None) = (&mut thread.wait, thread.pause) else { continue };
            let is_due = now >= wait.next_poll && (wait.is_assumed || now >= wait.since + self.polled_after);
            if !is_due || wait.stack.is_some() || wait.state == State::Preempted || deadline.has_come() {
                continue;
            }
            wait.next_poll = now + (now - wait.since).min(Duration::from_secs(1));
            if let Some(sample) = blocked::capture(Process(thread.pid), *tid) {
                let sample = Sample { probe: self.ledger.probe, token: Some(Token::fresh()), ..sample };
                self.ahead.push(Event::from(sample).now());
            }
        }
    }
}

impl Source for OffCpu {
    fn drain(&mut self, out: &mut Vec<Timed>) {
        let now = Timestamp::now();
        self.switches.drain(&mut self.ahead);
        self.read_wakeups(PerCpu::drain);
        self.take_until(now, out);
        if let Some(chosen) = self.switches.chosen_threads() {
            self.ledger.follow_only(chosen, now, out);
        }
        self.end_turns();
        self.end_pauses(Timestamp::now() - PAUSE, out);
        if now >= self.next_poll {
            self.next_poll = now + POLL_INTERVAL;
            self.poll(Timestamp::now() + POLL_TIME);
        }
        if now >= self.next_flush {
            let interval = FLUSH_INTERVAL * (1 + self.ledger.threads.len() as u32 / 500);
            // A wait's waker is known only at its end.
            self.next_flush = if self.wakeups.is_empty() { now + interval } else { Timestamp::NEVER };
            self.ledger.flush(now, out);
        }
    }

    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        [&self.switches].into_iter().chain(&self.wakeups).flat_map(PerCpu::wakers).collect()
    }

    fn pace(&self) -> Pace {
        if !self.wakeups.is_empty()
            || !self.switches.samples_all()
            || self.ledger.threads.values().any(Thread::needs_watching)
        {
            return Pace::default();
        }
        // A wait that goes on is accounted for all the while.
        self.switches.pace().and(Pace { drain_interval: FLUSH_INTERVAL, ..Pace::ANY })
    }

    fn arm(&mut self, sleep: Sleep) {
        self.switches.arm(sleep);
    }

    fn flush(&mut self, out: &mut Vec<Timed>) {
        self.next_flush = Timestamp::BOOT;
        self.drain(out);
    }

    fn finish(&mut self, out: &mut Vec<Timed>) {
        self.end_pauses(Timestamp::NEVER, out);
        let end = Timestamp::now();
        self.poll(end + LAST_POLL_TIME);
        self.switches.finish(&mut self.ahead);
        self.read_wakeups(PerCpu::finish);
        self.ahead.retain_mut(|timed| {
            let is_late = timed.time > end;
            timed.time = timed.time.min(end);
            !(is_late && matches!(timed.event, Event::SwitchIn { .. } | Event::SwitchOut { .. }))
        });
        self.take_until(end, out);
        self.ledger.close_all(end, out);
    }

    fn is_done(&self) -> bool {
        self.switches.is_done()
    }
}
