//! Time off the CPU as a source: it feeds the ledger from switch records, switch samples and `/proc`.
//!
//! Even the bare records slow down a thread that switches without pause. Such a thread is watched only in turns. In
//! between, the scheduler's account tells how long it was off, and the turn before tells in which waits.

use std::os::fd::BorrowedFd;

use anyhow::Result;

use super::event::PerfEvent;
use super::ledger::{Filter, Ledger, Wait};
use super::perf::Access;
use super::{Event, PerCpu, Rate, Request, Sample, Scope, Source, State, Timed, Token, blocked, tracefs};
use crate::advice::{Advice, Right};
use crate::target::{MILLISECOND, Process, SECOND, now};

/// A thread is watched in turns from so many waits a second on.
const RESTLESS: u64 = 5000;
const TURN: u64 = 4 * MILLISECOND;
const PAUSE: u64 = 60 * MILLISECOND;
const POLL_INTERVAL: u64 = 8 * MILLISECOND;
/// Reading `/proc` gets no more of each interval than this.
const POLL_TIME: u64 = 3 * MILLISECOND;
/// Where switches are sampled, a shorter wait is left to them.
const WORTH_POLLING: u64 = 4 * MILLISECOND;
const SWITCH_TRACEPOINT: &str = "sched:sched_switch";

pub struct OffCpu {
    switches: PerCpu,
    ledger: Ledger,
    /// Events that a slower ring may still have earlier ones than.
    ahead: Vec<Timed>,
    polled_after: u64,
    shows_kernel: bool,
    /// Not where the user has fixed the period.
    may_pause: bool,
    next_poll: u64,
    next_flush: u64,
}

impl OffCpu {
    /// `request.event` says only whether the kernel's frames are wanted. Where the kernel may not be sampled, all
    /// stacks come from `/proc`.
    pub fn open(mut request: Request, scope: Scope, filter: Filter) -> Result<Self> {
        let (shows_kernel, mut ahead) = (!request.event.exclude_kernel, Vec::new());
        let has_samples = shows_kernel || Access::probe() == Access::Kernel;
        request.switches = true;
        request.event = if has_samples { PerfEvent::switches() } else { PerfEvent::dummy() };
        if has_samples && filter.wants(State::Interruptible) != filter.wants(State::Uninterruptible) {
            request.event = PerfEvent::parse(SWITCH_TRACEPOINT, &[])?;
            request.state_field =
                tracefs::fields(SWITCH_TRACEPOINT).iter().find(|(name, _)| name == "prev_state").map(|field| field.1);
        }
        if !has_samples {
            let cause = "without the kernel's samples, stacks are read from /proc a hundred times a second, and waits for a CPU and rare short waits have none";
            ahead.push(
                Event::Note(Advice::new(cause, Right::Sample.or(&["`sysctl kernel.perf_event_paranoid=1`"]))).now(),
            );
        }
        let mut ledger = Ledger::new(request.probe, filter, request.side_band);
        let may_pause = matches!(request.rate, Rate::AtMost(_));
        let switches = PerCpu::open(request, scope)?;
        let start = now();
        for process in switches.scope().present() {
            for tid in process.threads() {
                ledger.thread(process.0, tid).wait = Some(Wait::new(start, State::Interruptible, None, true));
            }
        }
        Ok(Self {
            switches,
            ledger,
            ahead,
            polled_after: if has_samples { WORTH_POLLING } else { 0 },
            shows_kernel,
            may_pause,
            next_poll: 0,
            next_flush: 0,
        })
    }

    fn take_until(&mut self, time: u64, out: &mut Vec<Timed>) {
        self.ahead.sort_by_key(|timed| timed.time);
        let ready = self.ahead.partition_point(|timed| timed.time <= time);
        for mut timed in self.ahead.drain(..ready) {
            if let (Event::Sample(sample), false) = (&mut timed.event, self.shows_kernel) {
                sample.kernel.clear();
                sample.kernel_names.clear();
            }
            self.ledger.take(timed, out);
        }
    }

    /// Pauses the threads that have had their turn, and resumes those whose pause is over, or with `all` every one.
    fn take_turns(&mut self, all: bool, out: &mut Vec<Timed>) {
        let time = now();
        for (&tid, thread) in &mut self.ledger.threads {
            let (watched, process) = (time.saturating_sub(thread.turn.since), Process(thread.pid));
            let run_time = || blocked::run_time(process, tid).map(|(nanoseconds, _)| nanoseconds);
            match thread.pause {
                Some((since, _)) if all || time >= since + PAUSE => {
                    self.switches.resume(tid);
                    thread.end_pause(now(), run_time().unwrap_or(u64::MAX), out);
                }
                None if watched >= TURN && thread.turn.waits > 0 && !all => {
                    let is_restless = self.may_pause && thread.turn.waits * SECOND >= RESTLESS * watched;
                    match is_restless.then(run_time).flatten().filter(|ran| *ran > 0 && self.switches.pause(tid)) {
                        Some(ran) => thread.pause = Some((now(), ran)),
                        None => thread.begin_turn(time),
                    }
                }
                _ => {}
            }
        }
    }

    fn poll(&mut self, deadline: u64) {
        let time = now();
        for (tid, thread) in &mut self.ledger.threads {
            let (Some(wait), None) = (&mut thread.wait, thread.pause) else { continue };
            let is_due = time >= wait.next_poll && (wait.is_assumed || time >= wait.since + self.polled_after);
            if is_due && wait.stack.is_none() && wait.state != State::Preempted && now() < deadline {
                wait.next_poll = time + time.saturating_sub(wait.since).min(SECOND);
                let sample = blocked::capture(Process(thread.pid), *tid);
                let sample =
                    sample.map(|sample| Sample { probe: self.ledger.probe, token: Some(Token::fresh()), ..sample });
                self.ahead.extend(sample.map(|sample| Event::Sample(Box::new(sample)).now()));
            }
        }
    }
}

impl Source for OffCpu {
    fn drain(&mut self, out: &mut Vec<Timed>) {
        let time = now();
        self.switches.drain(&mut self.ahead);
        self.take_until(time, out);
        self.take_turns(false, out);
        if time >= self.next_poll {
            self.next_poll = time + POLL_INTERVAL;
            self.poll(now() + POLL_TIME);
        }
        if time >= self.next_flush {
            self.next_flush = time + SECOND / 4 * (1 + self.ledger.threads.len() as u64 / 500);
            self.ledger.flush(time, out);
        }
    }

    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        self.switches.wakers()
    }

    fn flush(&mut self, out: &mut Vec<Timed>) {
        self.next_flush = 0;
        self.drain(out);
    }

    fn finish(&mut self, out: &mut Vec<Timed>) {
        self.take_turns(true, out);
        let end = now();
        self.poll(end + SECOND / 2);
        self.switches.finish(&mut self.ahead);
        self.ahead.retain(|timed| timed.time <= end || !matches!(timed.event, Event::Switch { .. }));
        self.ahead.iter_mut().for_each(|timed| timed.time = timed.time.min(end));
        self.take_until(end, out);
        self.ledger
            .threads
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|tid| self.ledger.close(tid, end, out));
    }

    fn is_done(&self) -> bool {
        self.switches.is_done()
    }
}
