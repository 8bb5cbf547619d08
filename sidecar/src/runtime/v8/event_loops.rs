//! The long turns of Node's event loops as a source, from the tracepoints of the system call in which they wait.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::launch::runs_node;
use super::turns::{EventLoop, Turn};
use crate::core::advice::{Advice, Right, refuse};
use crate::core::arch::POLL_CALLS;
use crate::core::model::{Blame, Halt, Pid, Probe, Sample, Timestamp, nanos};
use crate::core::process::Process;
use crate::core::source::{Event, HaltProbes, Pace, PerCpu, Request, Scope, Source, Timed, blocked};

/// libuv calls the second before version 1.45, where the processor has it.
const POLLS: [&str; 2] = ["epoll_pwait", "epoll_wait"];

pub struct EventLoops {
    probes: HaltProbes,
    stalls: Probe,
    calls: Vec<PerCpu>,
    /// Events that another ring may still have earlier ones than.
    ahead: Vec<Timed>,
    is_node: FxHashMap<Pid, bool>,
    /// By process and thread.
    loops: FxHashMap<(Pid, Pid), EventLoop>,
    has_found: Arc<AtomicBool>,
    turns: u64,
    longest: Duration,
}

/// Whether a thread is blocked in one of these. Its `syscall` file starts with the call's number, or with `running`.
fn is_in_call(process: Process, tid: Pid, calls: &[i64]) -> Option<bool> {
    let line = process.read(&format!("task/{tid}/syscall")).ok()?;
    Some(line.split(' ').next()?.parse().is_ok_and(|number| calls.contains(&number)))
}

impl EventLoops {
    pub fn open(probes: HaltProbes, stalls: Probe, scope: &Scope, has_found: Arc<AtomicBool>) -> Result<Self> {
        let mut calls = Vec::new();
        for request in POLLS.iter().filter_map(|call| Request::for_call(call, "epfd")).flatten() {
            calls.push(PerCpu::open(request, scope.clone())?);
        }
        if calls.is_empty() {
            let cure = Right::Mount.way().unwrap_or("use a kernel that is built with CONFIG_FTRACE_SYSCALLS".into());
            refuse!("the turns of Node's event loop cannot be seen without the tracepoints of system calls", "{cure}");
        }
        let mut loops = FxHashMap::default();
        // A loop that is stuck already would never be heard of.
        for process in scope.present().into_iter().filter(|process| runs_node(*process)) {
            let (now, event_loop): (_, &mut EventLoop) =
                (Timestamp::now(), loops.entry((process.0, process.0)).or_default());
            event_loop.turn = (is_in_call(process, process.0, POLL_CALLS) == Some(false)).then(|| Turn::new(now));
            has_found.store(true, Ordering::Relaxed);
        }
        let is_node = FxHashMap::default();
        Ok(Self {
            probes,
            stalls,
            calls,
            ahead: Vec::new(),
            is_node,
            loops,
            has_found,
            turns: 0,
            longest: Duration::ZERO,
        })
    }

    fn tell(&mut self, (pid, tid): (Pid, Pid), turn: &mut Turn, now: Timestamp, out: &mut Vec<Timed>) {
        self.longest = self.longest.max(now - turn.since);
        let Some(period) = turn.take_untold(now, self.probes.shortest) else { return };
        let blames = vec![Blame { probe: self.stalls, period, threads: vec![tid], leaf: None }];
        let kind = if tid == pid { "event loop" } else { "worker's event loop" }.into();
        let halt = Halt { pid, tid, period: turn.since..now, kind, is_stall: true, is_collection: false, blames };
        out.push(Event::Halt(Box::new(halt)).at(now));
    }

    fn take(&mut self, Timed { time, event }: Timed, out: &mut Vec<Timed>) {
        match event {
            Event::Call { pid, tid, sp, argument } => {
                if !*self.is_node.entry(pid).or_insert_with(|| runs_node(Process(pid))) {
                    return;
                }
                self.has_found.store(true, Ordering::Relaxed);
                let event_loop = self.loops.entry((pid, tid)).or_default();
                let Some(descriptor) = argument else { return event_loop.end_poll(sp, time) };
                if let Some(mut turn) = event_loop.begin_poll(sp, descriptor) {
                    self.turns += 1;
                    self.tell((pid, tid), &mut turn, time, out);
                }
            }
            Event::Exit { pid, tid } => {
                if let Some(mut turn) = self.loops.remove(&(pid, tid)).and_then(|event_loop| event_loop.turn) {
                    self.tell((pid, tid), &mut turn, time, out);
                }
                if pid == tid {
                    self.is_node.remove(&pid);
                }
            }
            Event::Exec { pid, .. } => {
                self.is_node.remove(&pid);
                self.loops.retain(|(own, _), _| *own != pid);
            }
            // The end of a turn may be among them, and it would seem to go on.
            Event::Lost { .. } => {
                self.loops.clear();
                let cause = "some turns of an event loop were lost, and a stall may be among them";
                out.push(Event::Note(Advice::new(cause, "give stackweave more CPU")).at(time));
            }
            Event::Note(_) => out.push(event.at(time)),
            _ => {}
        }
    }

    /// Reads the stacks of long turns that are blocked, and tells of those that have been untold for so long.
    fn look(&mut self, now: Timestamp, longest_untold: Duration, out: &mut Vec<Timed>) {
        let (mut loops, interval) =
            (std::mem::take(&mut self.loops), self.probes.clock.period.min(self.probes.shortest / 2));
        for (&(pid, tid), event_loop) in &mut loops {
            let Some(turn) = &mut event_loop.turn else { continue };
            if now - turn.last_look >= interval {
                // The workers of a pool idle in `Atomics.wait`, and never return to their loops. One look may have met a lock.
                let is_parked = tid != pid && is_in_call(Process(pid), tid, &[libc::SYS_futex]) == Some(true);
                if is_parked && turn.was_parked {
                    self.tell((pid, tid), turn, turn.last_look, out);
                    *turn = Turn { was_parked: true, ..Turn::new(now) };
                    continue;
                }
                turn.was_parked = is_parked;
                let (probe, weight) = (self.probes.blocked, nanos(now - std::mem::replace(&mut turn.last_look, now)));
                let sample = blocked::capture(Process(pid), tid).map(|sample| Sample { probe, weight, ..sample });
                // If the turn has ended meanwhile, it lies after that end and counts for nothing.
                out.extend(sample.map(|sample| Event::from(sample).now()));
            }
            if now - turn.told_until >= longest_untold {
                self.tell((pid, tid), turn, now, out);
            }
        }
        self.loops = loops;
    }

    fn read(&mut self, read: fn(&mut PerCpu, &mut Vec<Timed>), longest_untold: Duration, out: &mut Vec<Timed>) {
        let (now, mut ahead) = (Timestamp::now(), std::mem::take(&mut self.ahead));
        for source in &mut self.calls {
            read(source, &mut ahead);
        }
        ahead.sort_by_key(|timed| timed.time);
        let ready = ahead.partition_point(|timed| timed.time <= now);
        for timed in ahead.drain(..ready) {
            self.take(timed, out);
        }
        self.ahead = ahead;
        self.look(now, longest_untold, out);
    }
}

impl Source for EventLoops {
    fn drain(&mut self, out: &mut Vec<Timed>) {
        self.read(PerCpu::drain, HaltProbes::INTERVAL, out);
    }

    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        self.calls.iter().flat_map(PerCpu::wakers).collect()
    }

    fn pace(&self) -> Pace {
        Pace::every(self.probes.shortest / 2)
    }

    fn flush(&mut self, out: &mut Vec<Timed>) {
        self.read(PerCpu::drain, Duration::ZERO, out);
    }

    fn finish(&mut self, out: &mut Vec<Timed>) {
        self.read(PerCpu::finish, Duration::ZERO, out);
        if self.turns > 0 && self.longest < self.probes.shortest {
            let cause = format!("Node had no stall: the longest of {} turns took {:.1?}", self.turns, self.longest);
            out.push(
                Event::Note(Advice::new(
                    cause,
                    "lower --min-block to see it; what runs before a loop's first wait is in no turn",
                ))
                .now(),
            );
        }
    }

    fn is_done(&self) -> bool {
        self.calls.iter().all(PerCpu::is_done)
    }
}
