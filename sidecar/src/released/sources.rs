//! The core's sources, giving events of the old shape.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::Result;
use linux_perf_event_reader::{EventRecord, RawEventRecord, SampleRecord};
use rustc_hash::FxHashSet;
use stackweave_wire::beacon::Beacon;
use stackweave_wire::control::{SIGURG, Settings, VmHints};

use super::events::{Event, Sample, Timed, agent_trace};
use super::pump::Source;
use crate::core::advice::Advice;
use crate::core::model::{Pid, Probe, State, nanos};
use crate::core::process::Process;
use crate::core::runtime::hotspot::agent::{self, AgentProbes};
use crate::core::source::perf_event::PerfEvent;
use crate::core::source::{self, FrameSize, Rate, Scope, Source as _, StackCopy, WaitFilter, blocked, decode};

const MAX_ANNOUNCED: usize = 200_000;

#[derive(Clone)]
pub struct Request {
    pub probe: Probe,
    pub event: PerfEvent,
    pub rate: Rate,
    pub stack_size: u32,
    /// One source of a recording follows mappings and names for all.
    pub side_band: bool,
    pub switches: bool,
    /// For `sched:sched_switch`, the offset of `prev_state` in its record.
    pub state_field: Option<usize>,
    /// Whether it is likely to get no samples, and should take little memory.
    pub is_spare: bool,
}

impl Request {
    /// The most that a perf record can hold.
    pub const MAX_STACK_SIZE: u32 = StackCopy::MAX_SIZE;

    /// Samples with whole copies of the stack, and nothing else.
    pub fn new(probe: Probe, event: PerfEvent, rate: Rate) -> Self {
        let stack_size = Self::MAX_STACK_SIZE;
        Self { probe, event, rate, stack_size, side_band: false, switches: false, state_field: None, is_spare: false }
    }

    fn into_core(self) -> source::Request {
        let Self { probe, event, rate, stack_size, side_band, switches, state_field, is_spare: is_standby } = self;
        let copy = StackCopy::fixed(stack_size);
        source::Request {
            sharers: 1,
            probe,
            event,
            rate,
            copy,
            exact: None,
            side_band,
            switches,
            state_field,
            tracing: None,
            is_standby,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// Empty for all.
    pub states: Vec<State>,
    /// Nanoseconds.
    pub shortest: u64,
}

impl Filter {
    pub fn wants(&self, state: State) -> bool {
        self.to_core().wants(state)
    }

    pub(super) fn to_core(&self) -> WaitFilter {
        WaitFilter { states: self.states.clone(), shortest: Duration::from_nanos(self.shortest), wakers: false }
    }
}

fn pass_on(events: Vec<source::Timed>, out: &mut Vec<Timed>) {
    out.extend(events.into_iter().filter_map(Timed::of));
}

/// For a type whose first field is a source of the core's. `$pass_on` takes it, that source's events, and the output.
macro_rules! source_of_old_shape {
    ($adapter:ty, $pass_on:expr) => {
        impl $adapter {
            fn read(
                &mut self,
                out: &mut Vec<Timed>,
                read: impl FnOnce(&mut dyn source::Source, &mut Vec<source::Timed>),
            ) {
                let mut events = Vec::new();
                read(&mut self.0, &mut events);
                $pass_on(self, events, out);
            }
        }

        impl Source for $adapter {
            fn drain(&mut self, out: &mut Vec<Timed>) {
                self.read(out, |source, events| source.drain(events));
            }

            fn wakers(&self) -> Vec<BorrowedFd<'_>> {
                self.0.wakers()
            }

            fn patience(&self) -> u64 {
                nanos(self.0.pace().drain_interval)
            }

            fn flush(&mut self, out: &mut Vec<Timed>) {
                self.read(out, |source, events| source.flush(events));
            }

            fn finish(&mut self, out: &mut Vec<Timed>) {
                self.read(out, |source, events| source.finish(events));
            }

            fn is_done(&self) -> bool {
                self.0.is_done()
            }
        }
    };
}

source_of_old_shape!(PerCpu, |_, events, out| pass_on(events, out));
source_of_old_shape!(OffCpu, |_, events, out| pass_on(events, out));
source_of_old_shape!(AgentSource, AgentSource::pass_on_with_names);

pub struct PerCpu(source::PerCpu);

impl PerCpu {
    pub fn open(request: Request, scope: Scope) -> Result<Self> {
        source::PerCpu::open(request.into_core(), scope).map(Self)
    }

    /// With `has_small_frames` it does without the kernel's walk of 127 frame pointers.
    pub fn open_lean(request: Request, scope: Scope, has_small_frames: bool) -> Result<Self> {
        let frames = if has_small_frames { FrameSize::Small } else { FrameSize::Any };
        let copy = StackCopy { size: request.stack_size, frames };
        source::PerCpu::open(source::Request { copy, ..request.into_core() }, scope).map(Self)
    }

    /// Turns one thread's events off, and tells whether that could be done without touching another's.
    pub fn pause(&mut self, tid: Pid) -> bool {
        self.0.pause(tid)
    }

    pub fn resume(&mut self, tid: Pid) {
        self.0.resume(tid);
    }

    pub fn scope(&self) -> &Scope {
        self.0.scope()
    }
}

pub struct OffCpu(source::OffCpu);

impl OffCpu {
    /// `request.event` says only whether the kernel's frames are wanted.
    pub fn open(request: Request, scope: Scope, filter: Filter) -> Result<Self> {
        source::OffCpu::open(request.into_core(), scope, filter.to_core()).map(Self)
    }
}

/// With the ids of the methods whose names have been passed on.
pub struct AgentSource(agent::AgentSource, FxHashSet<u64>);

impl AgentSource {
    pub fn connect(
        process: Process,
        beacon: Beacon,
        settings: Settings,
        probes: AgentProbes,
        hints: Box<dyn FnMut() -> Option<VmHints> + Send>,
    ) -> Result<Self> {
        Ok(Self(agent::AgentSource::connect(process, beacon, settings, probes, hints)?, FxHashSet::default()))
    }

    /// Lets a JVM that waits at its start go on. Without `signals`, the agent's records stand alone.
    pub fn proceed(&mut self, signals: Option<Signals>) {
        if let Some(signals) = signals {
            self.0.adopt_signals(signals.0);
        }
        self.0.proceed();
    }

    fn pass_on_with_names(&mut self, events: Vec<source::Timed>, out: &mut Vec<Timed>) {
        let announced = &mut self.1;
        for timed in &events {
            let source::Event::Sample(sample) = &timed.event else { continue };
            let Some(trace) = agent_trace(sample) else { continue };
            let mut names = Vec::new();
            for id in trace.frames.iter().map(|frame| frame.function) {
                if !announced.contains(&id)
                    && let Some(name) = trace.jvm.method(id)
                {
                    announced.insert(id);
                    names.push((id, Some(name)));
                }
            }
            // The time puts them before every sample.
            if !names.is_empty() {
                out.push(Event::Methods { pid: sample.pid, names: Some(names) }.at(1));
            }
            if announced.len() > MAX_ANNOUNCED {
                announced.clear();
                out.push(Event::Methods { pid: sample.pid, names: None }.now());
            }
        }
        pass_on(events, out);
    }
}

pub struct Signals(source::Signals);

impl Signals {
    /// The agent's handler must be in place.
    pub fn open(process: Process, event: PerfEvent, period: u64) -> Result<Self> {
        source::Signals::open(process, event, Duration::from_nanos(period), SIGURG).map(Self)
    }

    pub fn add(&mut self, tid: Pid) {
        self.0.add(tid);
    }

    /// Whether the thread's signals have samples to go with them.
    pub fn is_twin(&self, tid: Pid) -> bool {
        self.0.has_samples(tid)
    }

    pub fn drain(&mut self, out: &mut Vec<Timed>, mut sampled: impl FnMut(u64, Sample)) {
        let mut events = Vec::new();
        self.0.drain(&mut events, |time, sample| sampled(time.nanos(), Sample::of(sample)));
        pass_on(events, out);
    }

    /// The nanoseconds for which the smallest ring may be left to a busy thread.
    pub fn patience(&self) -> u64 {
        nanos(self.0.drain_interval())
    }

    pub fn waker(&self) -> BorrowedFd<'_> {
        self.0.waker()
    }

    /// Returns what fell short, if anything did.
    pub fn disable(&mut self) -> Option<Advice> {
        self.0.disable()
    }
}

/// Nanoseconds on a CPU, and the number of times that it got one.
pub fn run_time(process: Process, tid: Pid) -> Option<(u64, u64)> {
    process.run_time(tid).map(|time| (nanos(time.on_cpu), time.turns))
}

/// The letter that `ps` shows.
pub fn state_letter(process: Process, tid: Pid) -> Option<char> {
    process.thread_state(tid)
}

/// `None` if the thread is running, or has run while it was being read.
pub fn capture(process: Process, tid: Pid) -> Option<Sample> {
    blocked::capture(process, tid).map(Sample::of)
}

pub fn sample(record: &SampleRecord<'_>) -> Sample {
    Sample::of(decode::sample(record))
}

/// Any record but a sample.
pub fn side_band(raw: &RawEventRecord<'_>, record: EventRecord<'_>) -> Option<Event> {
    Event::of(decode::side_band(raw, record)?)
}
