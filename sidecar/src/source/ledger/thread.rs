//! One thread's time off the CPU.

use std::ops::Range;
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::core::model::{Pid, State, Timestamp, Token, Waker, Wakeup, nanos};
use crate::core::source::{Event, Timed};

/// Two events tell of one switch within this time, while the period changes.
const REPEAT: Duration = Duration::from_micros(20);
/// A thread leaves the CPU within this time of making ready to wait.
const DOZING_OFF: Duration = Duration::from_micros(200);

/// The waits that count.
#[derive(Clone, Debug, Default)]
pub struct WaitFilter {
    /// Empty for all.
    pub states: Vec<State>,
    pub shortest: Duration,
    /// Whether each is to have what has ended it on top.
    pub wakers: bool,
}

impl WaitFilter {
    pub fn wants(&self, state: State) -> bool {
        self.states.is_empty() || self.states.contains(&state)
    }

    pub fn wants_all(&self) -> bool {
        self.states.is_empty() && self.shortest.is_zero() && !self.wakers
    }
}

/// A sample that the next stage holds.
#[derive(Clone, Copy)]
pub struct Held {
    pub token: Token,
    pub state: Option<State>,
}

/// Where the events of one moment go.
pub struct Entries<'a> {
    pub filter: &'a WaitFilter,
    pub time: Timestamp,
    pub out: &'a mut Vec<Timed>,
}

impl Entries<'_> {
    fn settle(&mut self, held: Held, of_switch: State, length: Duration) {
        // A sample of a preempted thread may still show the state that it was about to sleep in.
        let state = match held.state {
            Some(state) if of_switch != State::Preempted && state != State::Preempted => state,
            _ => of_switch,
        };
        if !length.is_zero() && self.filter.wants(state) {
            self.out.push(Event::Settle { token: held.token, weight: nanos(length) }.at(self.time));
        }
    }

    fn tell_waker(&mut self, held: Held, waker: Waker) {
        if self.filter.wakers {
            self.out.push(Event::Woken { token: held.token, waker }.at(self.time));
        }
    }

    fn release(&mut self, held: Option<Held>) {
        if let Some(held) = held {
            self.out.push(Event::Release(held.token).at(self.time));
        }
    }
}

pub struct Wait {
    pub since: Timestamp,
    settled_until: Timestamp,
    pub state: State,
    pub stack: Option<Held>,
    /// It may have begun before the recording. Or the thread is running, and no record has said so yet.
    pub is_assumed: bool,
    pub next_poll: Timestamp,
    has_waker: bool,
}

impl Wait {
    fn new(since: Timestamp, state: State, stack: Option<Held>) -> Self {
        Self {
            since,
            settled_until: since,
            state,
            stack,
            is_assumed: false,
            next_poll: Timestamp::BOOT,
            has_waker: false,
        }
    }

    pub fn assumed(since: Timestamp) -> Self {
        Self { is_assumed: true, ..Self::new(since, State::Interruptible, None) }
    }

    /// For one that has had no wake-up, and is about to be settled.
    fn tell_no_waker(&self, excuse: Waker, entries: &mut Entries<'_>) {
        if let (Some(stack), false) = (self.stack, self.has_waker) {
            entries.tell_waker(stack, if self.state == State::Preempted { Waker::Needless } else { excuse });
        }
    }
}

#[derive(PartialEq, Eq, Hash)]
struct PoolKey {
    state: State,
    /// The binary logarithm of the waits' lengths.
    order: u32,
}

#[derive(Default)]
struct Pool {
    unsettled: Duration,
    /// All that has come in during the thread's present turn.
    in_turn: Duration,
    last: Option<Held>,
}

/// A stretch of time in which a thread was watched.
#[derive(Default)]
pub struct Turn {
    pub since: Timestamp,
    pub waits: u64,
    waited: Duration,
}

/// A stretch in which its events are off.
#[derive(Clone, Copy)]
pub struct Pause {
    pub since: Timestamp,
    /// Its time on a CPU until then.
    pub on_cpu: Duration,
}

#[derive(Default)]
pub struct Thread {
    pub pid: Pid,
    /// A switch's sample comes just before its record.
    upcoming: Option<Held>,
    /// When it last left a CPU.
    pub last_switch: Timestamp,
    pub wait: Option<Wait>,
    /// From when it last set a timeout, to that one's expiry.
    pub timeout: Option<Range<Timestamp>>,
    /// When it was last woken before it had left the CPU.
    early_wakeup: Timestamp,
    pools: FxHashMap<PoolKey, Pool>,
    pub turn: Turn,
    pub pause: Option<Pause>,
}

impl Thread {
    pub fn new(pid: Pid) -> Self {
        Self { pid, ..Self::default() }
    }

    /// Whether it is paused, or in a wait whose stack has yet to be read.
    pub fn needs_watching(&self) -> bool {
        let lacks_stack = |wait: &Wait| wait.stack.is_none() && wait.state != State::Preempted;
        self.pause.is_some() || self.wait.as_ref().is_some_and(lacks_stack)
    }

    pub fn expect_wait(&mut self, stack: Held, entries: &mut Entries<'_>) {
        entries.release(self.upcoming.replace(stack));
    }

    pub fn begin_wait(&mut self, state: State, entries: &mut Entries<'_>) {
        self.last_switch = entries.time;
        let mut stack = None;
        match self.wait.take() {
            Some(earlier) if entries.time < earlier.since + REPEAT => stack = earlier.stack,
            // The record of its end was lost.
            Some(earlier) => entries.release(earlier.stack),
            None => {}
        }
        self.wait = Some(Wait::new(entries.time, state, stack.or_else(|| self.upcoming.take())));
    }

    pub fn wake(&mut self, wakeup: Box<Wakeup>, entries: &mut Entries<'_>) {
        if let Some(wait) = &mut self.wait
            && let (Some(stack), false) = (wait.stack, wait.has_waker)
        {
            wait.has_waker = true;
            entries.tell_waker(stack, Waker::Seen(wakeup));
        } else {
            self.early_wakeup = entries.time;
        }
    }

    /// `unseen` is its waker if none has been seen, and nothing else tells.
    pub fn end_wait(&mut self, unseen: Waker, entries: &mut Entries<'_>) {
        let Some(wait) = &self.wait else { return };
        let is_due = |timeout: Range<Timestamp>| wait.since < timeout.start + DOZING_OFF && timeout.end <= entries.time;
        let waker = if self.timeout.take().is_some_and(is_due) {
            Waker::Timer
        } else if wait.since < self.early_wakeup + DOZING_OFF {
            Waker::NotSampled
        } else {
            unseen
        };
        self.settle_wait(waker, entries);
    }

    fn settle_wait(&mut self, excuse: Waker, entries: &mut Entries<'_>) {
        let Some(wait) = self.wait.take() else { return };
        let length = entries.time - wait.since;
        self.turn.waits += 1;
        self.turn.waited += length;
        if length < entries.filter.shortest {
            return entries.release(wait.stack);
        }
        wait.tell_no_waker(excuse, entries);
        let pool = self.pools.entry(PoolKey { state: wait.state, order: nanos(length).max(1).ilog2() }).or_default();
        pool.in_turn += length;
        pool.unsettled += entries.time - wait.settled_until;
        if let Some(stack) = wait.stack {
            entries.settle(stack, wait.state, std::mem::take(&mut pool.unsettled));
            entries.release(pool.last.replace(stack));
        }
    }

    pub fn begin_turn(&mut self, time: Timestamp) {
        self.turn = Turn { since: time, ..Turn::default() };
        for pool in self.pools.values_mut() {
            pool.in_turn = Duration::ZERO;
        }
    }

    /// Shares the time that it was off during its pause among the waits of the turn before.
    pub fn end_pause(&mut self, on_cpu: Duration, entries: &mut Entries<'_>) {
        let Some(pause) = self.pause.take() else { return };
        let off_cpu = (entries.time - pause.since).saturating_sub(on_cpu.saturating_sub(pause.on_cpu));
        let scale = off_cpu.div_duration_f64(self.turn.waited.max(Duration::from_nanos(1)));
        for pool in self.pools.values_mut() {
            pool.unsettled += pool.in_turn.mul_f64(scale);
        }
        let stale = self.wait.replace(Wait::assumed(entries.time));
        entries.release(stale.and_then(|wait| wait.stack));
        entries.release(self.upcoming.take());
        self.begin_turn(entries.time);
    }

    /// Settles all that has a stack to go to.
    pub fn flush(&mut self, entries: &mut Entries<'_>) {
        if self.pause.is_none()
            && let Some(wait) = &mut self.wait
            && let Some(stack) = wait.stack
            && entries.time - wait.since >= entries.filter.shortest
        {
            wait.tell_no_waker(Waker::NotYet, entries);
            entries.settle(stack, wait.state, entries.time - wait.settled_until);
            wait.settled_until = wait.settled_until.max(entries.time);
        }
        for (key, pool) in &mut self.pools {
            if let Some(stack) = pool.last {
                entries.settle(stack, key.state, std::mem::take(&mut pool.unsettled));
            }
        }
    }

    /// Returns the time for which no stack was ever seen.
    pub fn close(mut self, entries: &mut Entries<'_>) -> Duration {
        self.wait.take_if(|wait| wait.is_assumed || self.pause.is_some());
        self.settle_wait(Waker::NotYet, entries);
        self.flush(entries);
        entries.release(self.upcoming);
        let mut stackless = Duration::ZERO;
        for (key, pool) in self.pools {
            entries.release(pool.last);
            if entries.filter.wants(key.state) {
                stackless += pool.unsettled;
            }
        }
        stackless
    }
}
