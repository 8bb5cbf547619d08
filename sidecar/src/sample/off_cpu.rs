//! Time off the CPU, by stack.
//!
//! The kernel's switch records give the exact length of every wait. A wait has a stack if its switch was sampled,
//! or if it lasted long enough to be read from `/proc`. The time of the others goes into a pool for their thread and
//! their order of length, and from there to the next such wait that has a stack. So totals are exact at any
//! sampling period, and a rare long wait never stands in for frequent short ones.

use std::os::fd::BorrowedFd;

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::event::PerfEvent;
use super::{Event, PerCpu, Probe, Request, Sample, Scope, Source, State, Timed, Token, blocked, tracefs};
use crate::advice::Advice;
use crate::target::{MILLISECOND, Pid, Process, SECOND, now};
use crate::unwind::x86_64::Registers;

const POLL_INTERVAL: u64 = 8 * MILLISECOND;
/// Reading `/proc` gets no more of each interval than this.
const POLL_TIME: u64 = 3 * MILLISECOND;
/// Where switches are sampled, a shorter wait is left to them.
const WORTH_POLLING: u64 = 4 * MILLISECOND;
const SWITCH_TRACEPOINT: &str = "sched:sched_switch";

#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// Empty for all.
    pub states: Vec<State>,
    /// Nanoseconds.
    pub shortest: u64,
}

impl Filter {
    fn wants(&self, state: State) -> bool {
        self.states.is_empty() || self.states.contains(&state)
    }
}

/// A sample that the next stage holds, and its state if it knew one.
type Stack = (Token, Option<State>);

struct Wait {
    since: u64,
    settled_until: u64,
    state: State,
    stack: Option<Stack>,
    /// It may have begun before the recording. Or the thread is running, and no record has said so yet.
    is_assumed: bool,
    next_poll: u64,
}

impl Wait {
    fn new(since: u64, state: State, stack: Option<Stack>, is_assumed: bool) -> Self {
        Self { since, settled_until: since, state, stack, is_assumed, next_poll: 0 }
    }
}

#[derive(Default)]
struct Pool {
    nanoseconds: u64,
    last: Option<Stack>,
}

#[derive(Default)]
struct Thread {
    pid: Pid,
    /// A switch's sample comes just before its record.
    upcoming: Option<Stack>,
    wait: Option<Wait>,
    pools: FxHashMap<(State, u32), Pool>,
}

/// The accounts, apart from where their events come from.
struct Ledger {
    probe: Probe,
    filter: Filter,
    threads: FxHashMap<Pid, Thread>,
}

fn settle(filter: &Filter, (token, state): Stack, usual: State, nanoseconds: u64, time: u64, out: &mut Vec<Timed>) {
    // A sample of a preempted thread may still show the state that it was about to sleep in.
    let state = state.filter(|state| usual != State::Preempted && *state != State::Preempted).unwrap_or(usual);
    out.extend((nanoseconds > 0 && filter.wants(state)).then(|| Event::Settle(token, Some(nanoseconds)).at(time)));
}

fn release(stack: Option<Stack>, time: u64, out: &mut Vec<Timed>) {
    out.extend(stack.map(|(token, _)| Event::Release(token).at(time)));
}

impl Thread {
    fn end_wait(&mut self, filter: &Filter, time: u64, out: &mut Vec<Timed>) {
        let Some(wait) = self.wait.take() else { return };
        let length = time.saturating_sub(wait.since);
        if length < filter.shortest {
            return release(wait.stack, time, out);
        }
        let pool = self.pools.entry((wait.state, length.max(1).ilog2())).or_default();
        pool.nanoseconds += time.saturating_sub(wait.settled_until);
        if let Some(stack) = wait.stack {
            settle(filter, stack, wait.state, std::mem::take(&mut pool.nanoseconds), time, out);
            release(pool.last.replace(stack), time, out);
        }
    }

    /// Settles all that has a stack to go to.
    fn flush(&mut self, filter: &Filter, time: u64, out: &mut Vec<Timed>) {
        if let Some(wait) = self.wait.as_mut().filter(|wait| time.saturating_sub(wait.since) >= filter.shortest)
            && let Some(stack) = wait.stack
        {
            settle(filter, stack, wait.state, time.saturating_sub(wait.settled_until), time, out);
            wait.settled_until = wait.settled_until.max(time);
        }
        for ((state, _), pool) in &mut self.pools {
            pool.last
                .into_iter()
                .for_each(|stack| settle(filter, stack, *state, std::mem::take(&mut pool.nanoseconds), time, out));
        }
    }
}

impl Ledger {
    fn thread(&mut self, pid: Pid, tid: Pid) -> &mut Thread {
        self.threads.entry(tid).or_insert_with(|| Thread { pid, ..Thread::default() })
    }

    /// Takes events in time order. A sample that has a token already was read from `/proc`.
    fn take(&mut self, Timed { time, event }: Timed, out: &mut Vec<Timed>) {
        match event {
            Event::Sample(mut sample) => {
                let thread = self.thread(sample.pid, sample.tid);
                match (sample.token, &mut thread.wait) {
                    (None, _) => release(
                        thread.upcoming.replace((*sample.token.insert(Token::fresh()), sample.state)),
                        time,
                        out,
                    ),
                    (Some(token), Some(wait @ Wait { stack: None, .. })) => {
                        (wait.stack, wait.is_assumed) = (Some((token, sample.state)), false)
                    }
                    (Some(_), _) => return,
                }
                out.push(Event::Sample(sample).at(time));
            }
            Event::Switch { tid, out: None, .. } => {
                self.threads.get_mut(&tid).into_iter().for_each(|thread| thread.end_wait(&self.filter, time, out));
            }
            Event::Switch { pid, tid, out: Some(state) } => {
                let thread = self.thread(pid, tid);
                // Two events tell of one switch while the period changes. Otherwise a record was lost, with the wait's end.
                let earlier = thread.wait.take();
                let (repeated, earlier) = match earlier {
                    Some(wait) if time < wait.since + 20_000 => (wait.stack, None),
                    wait => (None, wait.and_then(|wait| wait.stack)),
                };
                release(earlier, time, out);
                thread.wait = Some(Wait::new(time, state, repeated.or_else(|| thread.upcoming.take()), false));
            }
            Event::Exit { tid, .. } => {
                self.close(tid, time, out);
                out.push(event.at(time));
            }
            event => out.push(event.at(time)),
        }
    }

    fn close(&mut self, tid: Pid, time: u64, out: &mut Vec<Timed>) {
        let Some(mut thread) = self.threads.remove(&tid) else { return };
        thread.wait.take_if(|wait| wait.is_assumed);
        thread.end_wait(&self.filter, time, out);
        thread.flush(&self.filter, time, out);
        let wanted = thread.pools.iter().filter(|((state, _), _)| self.filter.wants(*state));
        if let weight @ 1.. = wanted.map(|(_, pool)| pool.nanoseconds).sum() {
            let sample = Sample {
                probe: self.probe,
                pid: thread.pid,
                tid,
                weight,
                registers: Some(Registers::default()),
                ..Sample::default()
            };
            out.push(Event::Sample(Box::new(sample)).at(time));
        }
        thread
            .pools
            .into_values()
            .map(|pool| pool.last)
            .chain([thread.upcoming])
            .for_each(|stack| release(stack, time, out));
    }
}

pub struct OffCpu {
    switches: PerCpu,
    ledger: Ledger,
    /// Events that a slower ring may still have earlier ones than.
    ahead: Vec<Timed>,
    polled_after: u64,
    next_poll: u64,
    next_flush: u64,
}

impl OffCpu {
    /// `request.event` says only whether the kernel may be sampled. If not, all stacks come from `/proc`.
    pub fn open(mut request: Request, scope: Scope, filter: Filter) -> Result<Self> {
        let (has_samples, mut ahead) = (!request.event.exclude_kernel, Vec::new());
        request.switches = true;
        request.event = if has_samples { PerfEvent::switches() } else { PerfEvent::dummy() };
        if has_samples && filter.wants(State::Interruptible) != filter.wants(State::Uninterruptible) {
            request.event = PerfEvent::parse(SWITCH_TRACEPOINT, &[])?;
            request.state_field =
                tracefs::fields(SWITCH_TRACEPOINT).iter().find(|(name, _)| name == "prev_state").map(|field| field.1);
        }
        if !has_samples {
            let cause = "without the kernel's samples, stacks are read from /proc a hundred times a second, and rare short waits have none";
            ahead.push(Event::Note(Advice::new(cause, "run as root, or `sysctl kernel.perf_event_paranoid=1`")).now());
        }
        let mut ledger = Ledger { probe: request.probe, filter, threads: FxHashMap::default() };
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
            next_poll: 0,
            next_flush: 0,
        })
    }

    fn take_until(&mut self, time: u64, out: &mut Vec<Timed>) {
        self.ahead.sort_by_key(|timed| timed.time);
        let ready = self.ahead.partition_point(|timed| timed.time <= time);
        self.ahead.drain(..ready).for_each(|timed| self.ledger.take(timed, out));
    }

    fn poll(&mut self, deadline: u64) {
        let time = now();
        for (tid, thread) in &mut self.ledger.threads {
            let Some(wait) = &mut thread.wait else { continue };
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
        if time >= self.next_poll {
            self.next_poll = time + POLL_INTERVAL;
            self.poll(now() + POLL_TIME);
        }
        if time >= self.next_flush {
            self.next_flush = time + SECOND / 4 * (1 + self.ledger.threads.len() as u64 / 500);
            self.ledger.threads.values_mut().for_each(|thread| thread.flush(&self.ledger.filter, time, out));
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_without_a_stack_go_to_one_of_their_own_length() {
        let (mut ledger, mut out, mut time) =
            (Ledger { probe: 0, filter: Filter::default(), threads: FxHashMap::default() }, Vec::new(), 0);
        for (length, is_sampled) in
            [(100_000, false), (9_000_000, true), (100_000, true), (100_000, false), (700_000, false)]
        {
            let sample =
                is_sampled.then(|| Event::Sample(Box::new(Sample { pid: 1, tid: 1, ..Sample::default() })).at(time));
            let switch = |out, time| Event::Switch { pid: 1, tid: 1, out }.at(time);
            let events =
                sample.into_iter().chain([switch(Some(State::Interruptible), time), switch(None, time + length)]);
            events.for_each(|timed| ledger.take(timed, &mut out));
            time += length + 50_000;
        }
        ledger.close(1, time, &mut out);
        let total = |token: Token| -> u64 {
            out.iter()
                .filter_map(|timed| {
                    if let Event::Settle(own, weight) = timed.event { weight.filter(|_| own == token) } else { None }
                })
                .sum()
        };
        let samples =
            out.iter().filter_map(|timed| if let Event::Sample(sample) = &timed.event { Some(sample) } else { None });
        assert_eq!(
            samples.map(|sample| sample.token.map_or(sample.weight, total)).collect::<Vec<_>>(),
            [9_000_000, 300_000, 700_000]
        );
    }
}
