//! The accounts of time off the CPU, by thread and stack.
//!
//! The kernel's switch records give the exact length of every wait. A wait has a stack if its switch was sampled,
//! or if it lasted long enough to be read from `/proc`. The time of the others goes into a pool for their thread and
//! their order of length, and from there to the next such wait that has a stack. So totals are exact at any
//! sampling period, and a rare long wait never stands in for frequent short ones.

use rustc_hash::FxHashMap;

use super::{Event, Probe, Sample, State, Timed, Token};
use crate::target::{Pid, SECOND};
use crate::unwind::x86_64::Registers;

/// A large process takes long to give its memory back.
const LONGEST_EXIT: u64 = 60 * SECOND;

#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// Empty for all.
    pub states: Vec<State>,
    /// Nanoseconds.
    pub shortest: u64,
}

impl Filter {
    pub fn wants(&self, state: State) -> bool {
        self.states.is_empty() || self.states.contains(&state)
    }
}

/// A sample that the next stage holds, and its state if it knew one.
pub type Stack = (Token, Option<State>);

pub struct Wait {
    pub since: u64,
    settled_until: u64,
    pub state: State,
    pub stack: Option<Stack>,
    /// It may have begun before the recording. Or the thread is running, and no record has said so yet.
    pub is_assumed: bool,
    pub next_poll: u64,
}

impl Wait {
    pub fn new(since: u64, state: State, stack: Option<Stack>, is_assumed: bool) -> Self {
        Self { since, settled_until: since, state, stack, is_assumed, next_poll: 0 }
    }
}

#[derive(Default)]
struct Pool {
    nanoseconds: u64,
    /// All that has come in during the thread's present turn.
    in_turn: u64,
    last: Option<Stack>,
}

#[derive(Default)]
pub struct Thread {
    pub pid: Pid,
    /// A switch's sample comes just before its record.
    upcoming: Option<Stack>,
    pub wait: Option<Wait>,
    pools: FxHashMap<(State, u32), Pool>,
    pub turn: Turn,
    /// While its events are off: since when, and its time on a CPU until then.
    pub pause: Option<(u64, u64)>,
}

/// A stretch of time in which a thread was watched.
#[derive(Default)]
pub struct Turn {
    pub since: u64,
    pub waits: u64,
    nanoseconds: u64,
}

/// The accounts, apart from where their events come from.
pub struct Ledger {
    pub probe: Probe,
    pub filter: Filter,
    pub threads: FxHashMap<Pid, Thread>,
    /// Whether forks and names are passed on, which one source does for all.
    side_band: bool,
    /// With when. The events of a CPU or a cgroup see a thread leave the CPU after its exit, never to come back.
    exited: FxHashMap<Pid, u64>,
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
        (self.turn.waits, self.turn.nanoseconds) = (self.turn.waits + 1, self.turn.nanoseconds + length);
        if length < filter.shortest {
            return release(wait.stack, time, out);
        }
        let pool = self.pools.entry((wait.state, length.max(1).ilog2())).or_default();
        pool.in_turn += length;
        pool.nanoseconds += time.saturating_sub(wait.settled_until);
        if let Some(stack) = wait.stack {
            settle(filter, stack, wait.state, std::mem::take(&mut pool.nanoseconds), time, out);
            release(pool.last.replace(stack), time, out);
        }
    }

    pub fn begin_turn(&mut self, time: u64) {
        self.turn = Turn { since: time, ..Turn::default() };
        self.pools.values_mut().for_each(|pool| pool.in_turn = 0);
    }

    /// Shares the time that it was off during its pause among the waits of the turn before.
    pub fn end_pause(&mut self, time: u64, run_time: u64, out: &mut Vec<Timed>) {
        let Some((since, ran)) = self.pause.take() else { return };
        let off = time.saturating_sub(since).saturating_sub(run_time.saturating_sub(ran));
        let scale = off as f64 / self.turn.nanoseconds.max(1) as f64;
        self.pools.values_mut().for_each(|pool| pool.nanoseconds += (pool.in_turn as f64 * scale) as u64);
        let stale = self.wait.replace(Wait::new(time, State::Interruptible, None, true));
        [stale.and_then(|wait| wait.stack), self.upcoming.take()]
            .into_iter()
            .for_each(|stack| release(stack, time, out));
        self.begin_turn(time);
    }

    /// Settles all that has a stack to go to.
    pub fn flush(&mut self, filter: &Filter, time: u64, out: &mut Vec<Timed>) {
        if let Some(wait) =
            self.wait.as_mut().filter(|wait| time.saturating_sub(wait.since) >= filter.shortest && self.pause.is_none())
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
    pub fn new(probe: Probe, filter: Filter, side_band: bool) -> Self {
        Self { probe, filter, threads: FxHashMap::default(), side_band, exited: FxHashMap::default() }
    }

    pub fn flush(&mut self, time: u64, out: &mut Vec<Timed>) {
        self.threads.values_mut().for_each(|thread| thread.flush(&self.filter, time, out));
        self.exited.retain(|_, exit| time < *exit + LONGEST_EXIT);
    }

    pub fn thread(&mut self, pid: Pid, tid: Pid) -> &mut Thread {
        self.threads.entry(tid).or_insert_with(|| Thread { pid, ..Thread::default() })
    }

    /// Takes events in time order. A sample that has a token already was read from `/proc`.
    pub fn take(&mut self, Timed { time, event }: Timed, out: &mut Vec<Timed>) {
        // A change of period opens a paused thread's events anew.
        let is_ignored = |tid: Pid| match self.threads.get(&tid) {
            Some(thread) => thread.pause.is_some_and(|(since, _)| time >= since),
            None => self.exited.contains_key(&tid),
        };
        match event {
            Event::Switch { tid, .. } if is_ignored(tid) => {}
            Event::Sample(sample) if is_ignored(sample.tid) => {}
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
                self.exited.insert(tid, time);
                out.push(event.at(time));
            }
            Event::Fork { tid, .. } | Event::Name { tid, .. } => {
                self.exited.remove(&tid);
                out.extend(self.side_band.then(|| event.at(time)));
            }
            event => out.push(event.at(time)),
        }
    }

    pub fn close(&mut self, tid: Pid, time: u64, out: &mut Vec<Timed>) {
        let Some(mut thread) = self.threads.remove(&tid) else { return };
        thread.wait.take_if(|wait| wait.is_assumed || thread.pause.is_some());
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_waits_for_nothing_between_its_exit_and_the_next_use_of_its_id() {
        let mut ledger = Ledger::new(0, Filter::default(), true);
        let mut waits_after = |event: Event| {
            let leaves = Event::Switch { pid: 1, tid: 1, out: Some(State::Interruptible) };
            [event, leaves].into_iter().for_each(|event| ledger.take(event.at(1), &mut Vec::new()));
            ledger.threads.contains_key(&1)
        };
        assert!(!waits_after(Event::Exit { pid: 1, tid: 1 }));
        assert!(waits_after(Event::Fork { pid: 1, tid: 1, parent: 2, parent_tid: 2 }));
    }

    #[test]
    fn waits_without_a_stack_go_to_one_of_their_own_length() {
        let (mut ledger, mut out, mut time) = (Ledger::new(0, Filter::default(), true), Vec::new(), 0);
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
