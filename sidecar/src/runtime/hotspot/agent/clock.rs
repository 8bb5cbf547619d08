//! What samples the CPU time of a JVM that has the agent, and what takes over when the agent cannot go on.
//!
//! A signal ends a `poll`, a `nanosleep` or an `epoll_wait` with EINTR whatever its flags (signal(7)), and not all JNI
//! code tries again. So only samples in user mode are signalled. Those in the kernel are copied for the walker,
//! unless their thread's stack is too deep for that.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::Result;

use super::echoes::Echoes;
use super::outside::{Outside, Share};
use super::trace::SharedKnowledge;
use crate::core::advice::Advice;
use crate::core::model::{Pid, Sample, Timestamp};
use crate::core::process::Process;
use crate::core::source::perf_event::PerfEvent;
use crate::core::source::{Event, Pace, PerCpu, Request, Scope, Signals, Source, StackCopy, Timed};

pub const BOTH_SIGNALS_USED: &str = "the JVM's own code uses both SIGWINCH and SIGURG";

/// A thread that has run for this long, and for so many samples, with no word from the handler, will not answer.
const UNANSWERED_TIME: Duration = Duration::from_millis(20);
const UNANSWERED_SAMPLES: u64 = 3;
/// A thread is gone before its own clock is open if it lives for under a millisecond. So many of those within so long
/// are a part of the profile.
const FLEETING_THREADS: u64 = 50;
const FLEETING_WINDOW: Duration = Duration::from_millis(500);

/// How a JVM's CPU time is to be sampled.
#[derive(Clone)]
pub struct ClockPlan {
    pub jvm: Process,
    pub knowledge: SharedKnowledge,
    /// For events that copy the stack.
    pub request: Request,
    pub period: Duration,
    /// What the walker is to get if the agent gives up.
    pub share: Share,
    pub has_walker: bool,
    /// Whether the user has asked for the agent by name.
    pub insists_on_agent: bool,
}

impl ClockPlan {
    pub fn open_outside(&self, share: Share) -> Result<Outside> {
        Outside::open(&self.request, self.jvm, Scope::Processes(vec![self.jvm]), self.knowledge.clone(), share)
    }

    fn signal_user_mode(&self, signal: i32) -> Result<Signals> {
        Signals::open(self.jvm, PerfEvent { exclude_kernel: true, ..self.request.event.clone() }, self.period, signal)
    }

    fn signal_everywhere(&self, signal: i32) -> Result<Signals> {
        Signals::open(self.jvm, self.request.event.clone(), self.period, signal)
    }
}

pub fn walker_note(reason: &str) -> Advice {
    Advice::fact(format!("Java stacks are walked from outside, as with `--java vm`: {reason}"))
}

fn interruption_note(reason: &str) -> Advice {
    Advice::new(
        format!("threads were signalled in system calls too, so their JNI code may have seen EINTR: {reason}"),
        "--user-only signals none there",
    )
}

/// The samples in the kernel, beside those that are signalled.
struct InKernel {
    source: Outside,
    echoes: Echoes,
    /// The count of fleeting threads at some time.
    fleeting: u64,
    fleeting_since: Timestamp,
}

#[derive(Default)]
enum Mode {
    /// perf has no clock on the JVM. The agent may have timers.
    #[default]
    Idle,
    Signalling {
        signals: Signals,
        in_kernel: Option<Box<InKernel>>,
    },
    /// No more signals are sent, but their last samples are still to be read.
    Stopped(Signals),
    /// All samples are copied, and the agent has no part in them.
    Copying(Box<dyn Source>),
}

#[derive(Default)]
pub struct Clock {
    mode: Mode,
    /// Without it, nothing takes over.
    plan: Option<ClockPlan>,
    notes: Vec<Advice>,
}

impl Clock {
    pub fn of_signals(signals: Signals) -> Self {
        Self { mode: Mode::Signalling { signals, in_kernel: None }, ..Self::default() }
    }

    /// `signal` is the one that the agent has borrowed.
    pub fn open(plan: ClockPlan, signal: Option<i32>) -> Result<Self> {
        let mut notes = Vec::new();
        let mode = match signal {
            Some(signal) => Self::open_signals(&plan, signal, &mut notes)?,
            None => {
                notes.push(walker_note(BOTH_SIGNALS_USED));
                Mode::Copying(Box::new(plan.open_outside(plan.share)?))
            }
        };
        Ok(Self { mode, plan: Some(plan), notes })
    }

    fn open_signals(plan: &ClockPlan, signal: i32, notes: &mut Vec<Advice>) -> Result<Mode> {
        if plan.request.event.exclude_kernel {
            return Ok(Mode::Signalling { signals: plan.signal_user_mode(signal)?, in_kernel: None });
        }
        if plan.has_walker {
            let signals = plan.signal_user_mode(signal)?;
            match plan.open_outside(Share::Kernel) {
                Ok(source) => {
                    let echoes = Echoes::default();
                    let in_kernel = InKernel { source, echoes, fleeting: 0, fleeting_since: Timestamp::BOOT };
                    return Ok(Mode::Signalling { signals, in_kernel: Some(Box::new(in_kernel)) });
                }
                Err(error) => notes.push(interruption_note(&format!("{error:#}"))),
            }
        } else {
            notes.push(interruption_note("the JVM's stacks cannot be walked from outside"));
        }
        Ok(Mode::Signalling { signals: plan.signal_everywhere(signal)?, in_kernel: None })
    }

    fn signals(&self) -> Option<&Signals> {
        match &self.mode {
            Mode::Signalling { signals, .. } | Mode::Stopped(signals) => Some(signals),
            Mode::Idle | Mode::Copying(_) => None,
        }
    }

    pub fn signals_mut(&mut self) -> Option<&mut Signals> {
        match &mut self.mode {
            Mode::Signalling { signals, .. } | Mode::Stopped(signals) => Some(signals),
            Mode::Idle | Mode::Copying(_) => None,
        }
    }

    fn copying_source(&self) -> Option<&dyn Source> {
        match &self.mode {
            Mode::Signalling { in_kernel: Some(in_kernel), .. } => Some(&in_kernel.source),
            Mode::Copying(source) => Some(&**source),
            _ => None,
        }
    }

    /// Whether the thread's signals come with samples of the kernel's.
    pub fn samples_thread(&self, tid: Pid) -> bool {
        self.signals().is_some_and(|signals| signals.has_samples(tid))
    }

    /// Whether it samples without the agent.
    pub fn goes_on_alone(&self) -> bool {
        matches!(self.mode, Mode::Copying(_))
    }

    /// How many of a thread's samples in a row may lack the handler's record.
    pub fn max_unanswered(&self) -> u64 {
        let Some(plan) = &self.plan else { return u64::MAX };
        (UNANSWERED_TIME.div_duration_f64(plan.period) as u64).max(UNANSWERED_SAMPLES)
    }

    /// Takes note of the handler's record of a signal.
    pub fn observe_signal(&mut self, time: Timestamp, record: &Sample) {
        if let Mode::Signalling { in_kernel: Some(in_kernel), .. } = &mut self.mode
            && let Some(registers) = record.registers()
        {
            in_kernel.echoes.add_signal(record.tid, time, *registers);
        }
    }

    /// The JVM has started a process.
    pub fn observe_child(&mut self) {
        if self.plan.as_ref().is_some_and(|plan| plan.share == Share::Family) {
            self.notes.push(Advice::new("the JVM has started processes, which are not sampled", "pass `--java vm`"));
        }
    }

    /// The records from before `observed_until` have been observed.
    pub fn drain(&mut self, observed_until: Timestamp, out: &mut Vec<Timed>) {
        match &mut self.mode {
            Mode::Signalling { signals, in_kernel: Some(in_kernel) } => {
                let mut events = Vec::new();
                in_kernel.source.drain(&mut events);
                in_kernel.echoes.filter(events, observed_until, out);
                for tid in in_kernel.source.deep_threads.drain(..) {
                    self.notes.push(match signals.include_kernel(tid) {
                        Ok(()) => interruption_note("those whose stacks were too deep for the kernel's copy"),
                        Err(error) => Advice::fact(format!("a deep thread's time in the kernel is missing: {error}")),
                    });
                }
            }
            Mode::Copying(source) => {
                source.drain(out);
                if source.is_done() {
                    source.finish(out);
                    self.mode = Mode::Idle;
                }
            }
            _ => {}
        }
        out.extend(self.notes.drain(..).map(|note| Event::Note(note).now()));
    }

    /// Leaves a JVM of fleeting threads to the walker, whose events they inherit.
    pub fn watch_threads(&mut self, out: &mut Vec<Timed>) {
        let (Some(plan), Mode::Signalling { in_kernel: Some(in_kernel), .. }) = (&self.plan, &mut self.mode) else {
            return;
        };
        let count = in_kernel.source.fleeting_threads();
        let are_many = count >= in_kernel.fleeting + FLEETING_THREADS;
        if are_many || in_kernel.fleeting_since.elapsed() > FLEETING_WINDOW {
            in_kernel.fleeting = count;
            in_kernel.fleeting_since = Timestamp::now();
        }
        if are_many && plan.insists_on_agent {
            self.notes.push(Advice::new(
                "the agent misses threads that live for under a millisecond, and there were many",
                "pass `--java vm`",
            ));
        } else if are_many {
            self.leave_to_walker("many threads live for under a millisecond, which is too brief for the agent", out);
        }
    }

    fn stop_sampling(&mut self, out: &mut Vec<Timed>) {
        self.mode = match std::mem::take(&mut self.mode) {
            Mode::Signalling { mut signals, in_kernel } => {
                self.notes.extend(signals.disable());
                if let Some(mut in_kernel) = in_kernel {
                    let mut events = Vec::new();
                    in_kernel.source.finish(&mut events);
                    in_kernel.echoes.filter(events, Timestamp::NEVER, out);
                }
                Mode::Stopped(signals)
            }
            Mode::Copying(mut source) => {
                source.finish(out);
                Mode::Idle
            }
            stopped @ (Mode::Idle | Mode::Stopped(_)) => stopped,
        };
    }

    pub fn close_signals(&mut self) {
        if self.signals().is_some() {
            self.mode = Mode::Idle;
        }
    }

    /// Ends the signals, and returns the plan for what is to take over. `None` if there is nothing to take over.
    fn hand_over(&mut self, out: &mut Vec<Timed>) -> Option<ClockPlan> {
        if !matches!(self.mode, Mode::Signalling { .. }) {
            return None;
        }
        let plan = self.plan.clone()?;
        self.stop_sampling(out);
        self.close_signals();
        Some(plan)
    }

    /// The agent gives no more stacks, for this reason.
    pub fn leave_to_walker(&mut self, reason: &str, out: &mut Vec<Timed>) {
        let Some(plan) = self.hand_over(out) else { return };
        log::info!("the JVM {} is left to the walker: {reason}", plan.jvm.0);
        match plan.open_outside(plan.share) {
            Ok(source) => {
                self.mode = Mode::Copying(Box::new(source));
                self.notes.push(walker_note(reason));
            }
            Err(error) => self.notes.push(Advice::of(&error.context(format!("sampling stopped, since {reason}")))),
        }
    }

    /// The process has replaced the JVM with another program.
    pub fn follow_exec(&mut self, out: &mut Vec<Timed>) {
        let Some(plan) = self.hand_over(out) else { return };
        if plan.share != Share::Family {
            return;
        }
        let request = Request { side_band: true, copy: StackCopy::fixed(plan.request.copy.size), ..plan.request };
        match PerCpu::open(request, Scope::Processes(vec![plan.jvm])) {
            Ok(source) => self.mode = Mode::Copying(Box::new(source)),
            Err(error) => {
                self.notes.push(Advice::of(&error.context("the JVM has become a program that is not sampled")));
            }
        }
        // The kernel's own record of it may have come after the rings were drained.
        let pid = plan.jvm.0;
        out.push(Event::Exec { pid, tid: pid, name: plan.jvm.name().unwrap_or_default() }.now());
    }

    pub fn stop(&mut self, out: &mut Vec<Timed>) {
        self.plan = None;
        self.stop_sampling(out);
        self.drain(Timestamp::NEVER, out);
    }

    pub fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        self.copying_source().into_iter().flat_map(Source::wakers).chain(self.signals().map(Signals::waker)).collect()
    }

    pub fn pace(&self) -> Pace {
        let of_signals = self.signals().map_or(Pace::ANY, |signals| Pace::every(signals.drain_interval()));
        self.copying_source().map_or(Pace::ANY, Source::pace).and(of_signals)
    }
}
