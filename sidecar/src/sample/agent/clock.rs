//! What samples the CPU time of a JVM that has the agent, and what takes over when the agent cannot go on.
//!
//! A signal ends a `poll`, a `nanosleep` or an `epoll_wait` with EINTR whatever its flags (signal(7)), and not all JNI
//! code tries again. So only samples in user mode are signalled. Those in the kernel are copied for the walker,
//! unless their thread's stack is too deep for that.

use std::os::fd::BorrowedFd;

use anyhow::Result;

use super::echoes::Echoes;
use super::outside::{Outside, Share};
use crate::advice::Advice;
use crate::sample::event::PerfEvent;
use crate::sample::{Event, PerCpu, Rate, Request, Sample, Scope, Signals, Source, Timed};
use crate::target::{MILLISECOND, Process, now};

/// A thread that has run for this long, and for so many samples, with no word from the handler, will not answer.
const UNANSWERED: (u64, u64) = (20 * MILLISECOND, 3);
/// A thread is gone before its own clock is open if it lives for under a millisecond. So many of those within so long
/// are a part of the profile.
const FLEETING: (u64, u64) = (50, 500 * MILLISECOND);

/// How a JVM's CPU time is to be sampled.
#[derive(Clone)]
pub struct ClockPlan {
    pub jvm: Process,
    /// For events that copy the stack.
    pub request: Request,
    pub is_lean: bool,
    /// What the walker is to get if the agent gives up.
    pub share: Share,
    pub has_walker: bool,
    /// Whether the user has asked for the agent by name.
    pub insists_on_agent: bool,
}

impl ClockPlan {
    fn period(&self) -> u64 {
        if let Rate::Period(period) = self.request.rate { period } else { MILLISECOND }
    }

    pub fn open_outside(&self, share: Share) -> Result<Outside> {
        Outside::open(&self.request, self.jvm, share, self.is_lean)
    }

    fn open_signals(&self, signal: i32, in_kernel: bool) -> Result<Signals> {
        let event = PerfEvent { exclude_kernel: !in_kernel, ..self.request.event.clone() };
        Signals::open_with(self.jvm, event, self.period(), signal)
    }
}

fn interruption_note(reason: &str) -> Advice {
    Advice::new(
        format!("threads were signalled in system calls too, so their JNI code may have seen EINTR: {reason}"),
        "--user-only signals none there",
    )
}

#[derive(Default)]
pub struct Clock {
    /// Without it, nothing takes over.
    plan: Option<ClockPlan>,
    pub signals: Option<Signals>,
    /// The samples that are not signalled.
    copied: Option<Box<dyn Source>>,
    in_kernel: Option<Outside>,
    echoes: Echoes,
    /// The count of fleeting threads at some time.
    fleeting: (u64, u64),
    notes: Vec<Advice>,
}

impl Clock {
    pub fn of_signals(signals: Option<Signals>) -> Self {
        Self { signals, ..Self::default() }
    }

    pub fn open(plan: ClockPlan, signal: Option<i32>) -> Result<Self> {
        let mut clock = Self { plan: Some(plan.clone()), ..Self::default() };
        let Some(signal) = signal else {
            clock.copied = Some(Box::new(plan.open_outside(plan.share)?));
            clock.notes.push(walker_note("the JVM's own code uses both SIGWINCH and SIGURG"));
            return Ok(clock);
        };
        let has_kernel = !plan.request.event.exclude_kernel;
        clock.signals = Some(plan.open_signals(signal, has_kernel && !plan.has_walker)?);
        if has_kernel && !plan.has_walker {
            clock.notes.push(interruption_note("the JVM's stacks cannot be walked from outside"));
        } else if has_kernel {
            match plan.open_outside(Share::Kernel) {
                Ok(outside) => clock.in_kernel = Some(outside),
                Err(error) => {
                    clock.signals = None;
                    clock.signals = Some(plan.open_signals(signal, true)?);
                    clock.notes.push(interruption_note(&format!("{error:#}")));
                }
            }
        }
        Ok(clock)
    }

    /// How many of a thread's samples in a row may lack the handler's record.
    pub fn max_unanswered(&self) -> u64 {
        self.plan.as_ref().map_or(u64::MAX, |plan| (UNANSWERED.0 / plan.period()).max(UNANSWERED.1))
    }

    /// Takes note of the handler's record of a signal.
    pub fn observe(&mut self, time: u64, record: &Sample) {
        if let (Some(_), Some(registers)) = (&self.in_kernel, record.registers) {
            self.echoes.add_signal(record.tid, time, registers);
        }
    }

    /// The records from before `observed_until` have been observed.
    pub fn drain(&mut self, observed_until: u64, out: &mut Vec<Timed>) {
        if let Some(source) = &mut self.in_kernel {
            let mut events = Vec::new();
            source.drain(&mut events);
            self.echoes.filter(events, observed_until, out);
            for tid in source.deep_threads.drain(..) {
                self.notes.push(match self.signals.as_mut().map_or(Ok(()), |signals| signals.include_kernel(tid)) {
                    Ok(()) => interruption_note("those whose stacks were too deep for the kernel's copy"),
                    Err(error) => Advice::fact(format!("a deep thread's time in the kernel is missing: {error}")),
                });
            }
        }
        if let Some(source) = &mut self.copied {
            source.drain(out);
        }
        if let Some(mut source) = self.copied.take_if(|source| source.is_done()) {
            source.finish(out);
        }
        out.extend(self.notes.drain(..).map(|note| Event::Note(note).now()));
    }

    /// Leaves a JVM of fleeting threads to the walker, whose events they inherit.
    pub fn watch_threads(&mut self, out: &mut Vec<Timed>) {
        let (Some(plan), Some(source)) = (&self.plan, &self.in_kernel) else { return };
        let (count, (earlier, since)) = (source.fleeting_threads(), self.fleeting);
        if count < earlier + FLEETING.0 {
            if now() > since + FLEETING.1 {
                self.fleeting = (count, now());
            }
        } else if plan.insists_on_agent {
            self.fleeting = (count, now());
            self.notes.push(Advice::new(
                "the agent misses threads that live for under a millisecond, and there were many",
                "pass `--java vm`",
            ));
        } else {
            self.leave_to_walker("many threads live for under a millisecond, which is too brief for the agent", out);
        }
    }

    /// The JVM has started a process.
    pub fn observe_child(&mut self) {
        if self.plan.as_ref().is_some_and(|plan| plan.share == Share::Family) {
            self.notes.push(Advice::new("the JVM has started processes, which are not sampled", "pass `--java vm`"));
        }
    }

    /// The signals' rings can still be drained afterwards.
    fn stop_signalling(&mut self, out: &mut Vec<Timed>) {
        self.notes.extend(self.signals.as_mut().and_then(Signals::disable));
        if let Some(mut source) = self.in_kernel.take() {
            let mut events = Vec::new();
            source.finish(&mut events);
            self.echoes.filter(events, u64::MAX, out);
        }
    }

    /// The agent gives no more stacks, for this reason.
    pub fn leave_to_walker(&mut self, reason: &str, out: &mut Vec<Timed>) {
        let Some(plan) = self.plan.clone().filter(|_| self.signals.is_some()) else { return };
        self.stop_signalling(out);
        self.signals = None;
        match plan.open_outside(plan.share) {
            Ok(source) => {
                self.copied = Some(Box::new(source));
                self.notes.push(walker_note(reason));
            }
            Err(error) => self.notes.push(Advice::of(&error.context(format!("sampling stopped, since {reason}")))),
        }
    }

    /// The process has replaced the JVM with another program.
    pub fn follow_exec(&mut self, out: &mut Vec<Timed>) {
        let Some(plan) = self.plan.clone().filter(|_| self.signals.is_some()) else { return };
        self.stop_signalling(out);
        self.signals = None;
        if plan.share != Share::Family {
            return;
        }
        match PerCpu::open(Request { side_band: true, ..plan.request }, Scope::Processes(vec![plan.jvm])) {
            Ok(source) => self.copied = Some(Box::new(source)),
            Err(error) => {
                self.notes.push(Advice::of(&error.context("the JVM has become a program that is not sampled")))
            }
        }
        // The kernel's own record of it may have come after the rings were drained.
        let (pid, name) = (plan.jvm.0, plan.jvm.name().unwrap_or_default());
        out.push(Event::Name { pid, tid: pid, name, exec: true }.now());
    }

    pub fn stop(&mut self, out: &mut Vec<Timed>) {
        self.plan = None;
        self.stop_signalling(out);
        if let Some(mut source) = self.copied.take() {
            source.finish(out);
        }
        self.drain(u64::MAX, out);
    }

    fn sources(&self) -> impl Iterator<Item = &dyn Source> {
        self.copied.as_deref().into_iter().chain(self.in_kernel.as_ref().map(|source| source as &dyn Source))
    }

    pub fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        self.sources().flat_map(Source::wakers).chain(self.signals.iter().map(Signals::waker)).collect()
    }

    pub fn patience(&self) -> u64 {
        self.signals.as_ref().map_or(u64::MAX, Signals::patience)
    }

    pub fn is_watchful(&self) -> bool {
        self.sources().any(Source::is_watchful)
    }

    /// Whether it samples without the agent.
    pub fn goes_on_alone(&self) -> bool {
        self.copied.is_some()
    }
}

pub fn walker_note(reason: &str) -> Advice {
    Advice::fact(format!("Java stacks are walked from outside, as with `--java vm`: {reason}"))
}
