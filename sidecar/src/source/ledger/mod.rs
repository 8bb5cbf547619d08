//! The accounts of time off the CPU, by thread and stack.
//!
//! The kernel's switch records give the exact length of every wait. A wait has a stack if its switch was sampled,
//! or if it lasted long enough to be read from `/proc`. The time of the others goes into a pool for their thread and
//! their order of length, and from there to the next such wait that has a stack. So totals are exact at any
//! sampling period, and a rare long wait never stands in for frequent short ones.

mod thread;

use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use self::thread::Held;
pub use self::thread::{Entries, Pause, Thread, Wait, WaitFilter};
use super::per_cpu::Task;
use super::{Event, Request, Timed};
use crate::core::model::{Pid, Probe, Sample, Timestamp, Token, UserStack, Waker, nanos};

/// A large process takes long to give its memory back.
const LONGEST_EXIT: Duration = Duration::from_secs(60);

/// The accounts, apart from where their events come from.
pub struct Ledger {
    pub probe: Probe,
    pub filter: WaitFilter,
    pub threads: FxHashMap<Pid, Thread>,
    /// Until then, wake-ups within the recording may have had no sample.
    pub lacks_wakeups_until: Timestamp,
    /// Whether forks and names are passed on, which one source does for all.
    side_band: bool,
    /// The events of a CPU or a cgroup see a thread leave the CPU after its exit, never to come back.
    exited: FxHashMap<Pid, Timestamp>,
}

impl Ledger {
    pub fn new(request: &Request, filter: WaitFilter) -> Self {
        let Request { probe, side_band, .. } = *request;
        Self {
            probe,
            filter,
            threads: FxHashMap::default(),
            lacks_wakeups_until: Timestamp::BOOT,
            side_band,
            exited: FxHashMap::default(),
        }
    }

    /// For a thread that was there before the recording.
    pub fn assume_waiting(&mut self, pid: Pid, tid: Pid, since: Timestamp) {
        self.threads.entry(tid).or_insert_with(|| Thread::new(pid)).wait = Some(Wait::assumed(since));
    }

    pub fn flush(&mut self, time: Timestamp, out: &mut Vec<Timed>) {
        let mut entries = Entries { filter: &self.filter, time, out };
        for thread in self.threads.values_mut() {
            thread.flush(&mut entries);
        }
        self.exited.retain(|_, exit| time < *exit + LONGEST_EXIT);
    }

    /// A change of period opens a paused thread's events anew.
    fn ignores(&self, tid: Pid, time: Timestamp) -> bool {
        match self.threads.get(&tid) {
            Some(thread) => thread.pause.is_some_and(|pause| time >= pause.since),
            None => self.exited.contains_key(&tid),
        }
    }

    /// A sample that has a token already was read from `/proc`, during its wait. The others come just before theirs.
    fn take_sample(&mut self, mut sample: Box<Sample>, time: Timestamp, out: &mut Vec<Timed>) {
        let thread = self.threads.entry(sample.tid).or_insert_with(|| Thread::new(sample.pid));
        match (sample.token, &mut thread.wait) {
            // It has come by another ring than its switch's record, and too late for that.
            (None, _) if time < thread.last_switch => return,
            (None, _) => {
                let held = Held { token: *sample.token.insert(Token::fresh()), state: sample.state };
                thread.expect_wait(held, &mut Entries { filter: &self.filter, time, out });
            }
            (Some(token), Some(wait)) if wait.stack.is_none() => {
                wait.stack = Some(Held { token, state: sample.state });
                wait.is_assumed = false;
            }
            (Some(_), _) => return,
        }
        out.push(Event::Sample(sample).at(time));
    }

    /// Takes events in time order.
    pub fn take(&mut self, Timed { time, event }: Timed, out: &mut Vec<Timed>) {
        match event {
            Event::SwitchIn { tid, .. } | Event::SwitchOut { tid, .. } if self.ignores(tid, time) => {}
            Event::Sample(sample) if self.ignores(sample.tid, time) => {}
            Event::Sample(sample) => self.take_sample(sample, time, out),
            Event::SwitchIn { tid, .. } => {
                if let Some(thread) = self.threads.get_mut(&tid) {
                    let unseen = if time < self.lacks_wakeups_until { Waker::NotSampled } else { Waker::Outside };
                    thread.end_wait(unseen, &mut Entries { filter: &self.filter, time, out });
                }
            }
            Event::Timeout { tid, expiry } => {
                if let Some(thread) = self.threads.get_mut(&tid) {
                    thread.timeout = Some(time..expiry);
                }
            }
            Event::Wakeup(wakeup) => {
                if let Some(thread) = self.threads.get_mut(&wakeup.woken) {
                    thread.wake(wakeup, &mut Entries { filter: &self.filter, time, out });
                }
            }
            Event::SwitchOut { pid, tid, state } => {
                let thread = self.threads.entry(tid).or_insert_with(|| Thread::new(pid));
                thread.begin_wait(state, &mut Entries { filter: &self.filter, time, out });
            }
            Event::Exit { tid, .. } => {
                self.close(tid, time, out);
                self.exited.insert(tid, time);
                out.push(event.at(time));
            }
            Event::Fork { tid, .. } | Event::Exec { tid, .. } | Event::Rename { tid, .. } => {
                self.exited.remove(&tid);
                if self.side_band {
                    out.push(event.at(time));
                }
            }
            event => out.push(event.at(time)),
        }
    }

    fn close(&mut self, tid: Pid, time: Timestamp, out: &mut Vec<Timed>) {
        let Some(thread) = self.threads.remove(&tid) else { return };
        let pid = thread.pid;
        let weight = nanos(thread.close(&mut Entries { filter: &self.filter, time, out }));
        if weight > 0 {
            let sample = Sample { probe: self.probe, pid, tid, weight, user: UserStack::Missing, ..Sample::default() };
            out.push(Event::from(sample).at(time));
        }
    }

    /// Of any other thread no switch comes, so that it would seem to stay in its last wait.
    pub fn follow_only(&mut self, tasks: &[Task], time: Timestamp, out: &mut Vec<Timed>) {
        let wanted: FxHashSet<Pid> = tasks.iter().map(|task| task.tid).collect();
        let others: Vec<Pid> = self.threads.keys().copied().filter(|tid| !wanted.contains(tid)).collect();
        for tid in others {
            self.close(tid, time, out);
        }
        for task in tasks {
            if !self.threads.contains_key(&task.tid) && !self.exited.contains_key(&task.tid) {
                self.assume_waiting(task.pid, task.tid, time);
            }
        }
    }

    pub fn close_all(&mut self, time: Timestamp, out: &mut Vec<Timed>) {
        let tids: Vec<Pid> = self.threads.keys().copied().collect();
        for tid in tids {
            self.close(tid, time, out);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::model::State;
    use crate::core::source::Rate;
    use crate::core::source::perf_event::PerfEvent;

    const LEAVES: Event = Event::SwitchOut { pid: 1, tid: 1, state: State::Interruptible };

    fn ledger() -> Ledger {
        Ledger::new(&Request::new(0, PerfEvent::switches(), Rate::Period(1)), WaitFilter::default())
    }

    #[test]
    fn a_thread_waits_for_nothing_between_its_exit_and_the_next_use_of_its_id() {
        let mut ledger = ledger();
        let mut waits_after = |event: Event| {
            for event in [event, LEAVES] {
                ledger.take(event.at(Timestamp::BOOT), &mut Vec::new());
            }
            ledger.threads.contains_key(&1)
        };
        assert!(!waits_after(Event::Exit { pid: 1, tid: 1 }));
        assert!(waits_after(Event::Fork { pid: 1, tid: 1, parent: 2, parent_tid: 2 }));
    }

    #[test]
    fn a_thread_whose_events_have_moved_to_another_waits_no_longer() {
        let mut ledger = ledger();
        ledger.assume_waiting(1, 1, Timestamp::BOOT);
        ledger.follow_only(&[Task { pid: 1, tid: 2 }], Timestamp::from_nanos(20), &mut Vec::new());
        assert!(ledger.threads.keys().eq(&[2]));
    }

    #[test]
    fn a_sample_that_comes_after_its_switch_is_not_given_to_the_next_wait() {
        let (mut ledger, mut out) = (ledger(), Vec::new());
        ledger.take(LEAVES.at(Timestamp::from_nanos(20)), &mut out);
        let sample = Event::from(Sample { pid: 1, tid: 1, ..Sample::default() });
        ledger.take(sample.at(Timestamp::from_nanos(10)), &mut out);
        assert!(out.is_empty());
    }

    #[test]
    fn a_wait_with_no_wake_up_is_a_timer_s_only_if_it_has_reached_its_own_timeout() {
        let at = |micros| Timestamp::BOOT + Duration::from_micros(micros);
        for (set_at, ended_at, is_timer) in [(990, 5001, true), (990, 4000, false), (10, 5001, false)] {
            let (mut ledger, mut out) = (ledger(), Vec::new());
            ledger.filter.wakers = true;
            ledger.take(Event::from(Sample { pid: 1, tid: 1, ..Sample::default() }).at(at(1)), &mut out);
            ledger.take(Event::Timeout { tid: 1, expiry: at(5000) }.at(at(set_at)), &mut out);
            ledger.take(LEAVES.at(at(1000)), &mut out);
            ledger.take(Event::SwitchIn { pid: 1, tid: 1 }.at(at(ended_at)), &mut out);
            let has = |wanted: fn(&Waker) -> bool| {
                out.iter().any(|timed| matches!(&timed.event, Event::Woken { waker, .. } if wanted(waker)))
            };
            assert_eq!(has(|waker| matches!(waker, Waker::Timer)), is_timer);
            assert_eq!(has(|waker| matches!(waker, Waker::Outside)), !is_timer);
        }
    }

    #[test]
    fn waits_without_a_stack_go_to_one_of_their_own_length() {
        let (mut ledger, mut out, mut time) = (ledger(), Vec::new(), Timestamp::BOOT);
        for (microseconds, is_sampled) in [(100, false), (9000, true), (100, true), (100, false), (700, false)] {
            if is_sampled {
                ledger.take(Event::from(Sample { pid: 1, tid: 1, ..Sample::default() }).at(time), &mut out);
            }
            ledger.take(LEAVES.at(time), &mut out);
            time += Duration::from_micros(microseconds);
            ledger.take(Event::SwitchIn { pid: 1, tid: 1 }.at(time), &mut out);
            time += Duration::from_micros(50);
        }
        ledger.close_all(time, &mut out);
        let mut totals = indexmap::IndexMap::new();
        for timed in out {
            match timed.event {
                Event::Sample(sample) => *totals.entry(sample.token).or_insert(0) += sample.weight,
                Event::Settle { token, weight } => totals[&Some(token)] += weight,
                _ => {}
            }
        }
        assert_eq!(totals.into_values().collect::<Vec<_>>(), [9_000_000, 300_000, 700_000]);
    }
}
