//! What a recording measures, and the list of perf's sources that comes to.

use std::time::Duration;

use anyhow::Result;

use super::exact::Exact;
use super::perf::Access;
use super::perf_event::PerfEvent;
use super::{FrameSize, OffCpu, PerCpu, Rate, Request, Reservation, Scope, Source, StackCopy, WaitFilter};
use crate::core::model::{Probe, nanos};

/// Events that only wait for a child get a small part of the kernel's memory.
const STANDBY_SHARERS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClockProbe {
    pub probe: Probe,
    /// Of CPU time between samples.
    pub period: Duration,
}

#[derive(Clone, Debug)]
pub struct CountedProbe {
    pub probe: Probe,
    pub event: PerfEvent,
    pub rate: Rate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AllocationProbe {
    pub probe: Probe,
    /// Bytes between samples.
    pub interval: u32,
    /// Whether only what is still alive at the end counts.
    pub is_live_only: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NativeMemoryProbe {
    pub probe: Probe,
    /// Bytes between samples.
    pub interval: u32,
    /// Whether a busy thread may get a longer one.
    pub may_thin_out: bool,
    /// Whether only what has not been freed counts.
    pub is_live_only: bool,
    /// Whether the recording has windows.
    pub is_continuous: bool,
}

/// Stalls, and waits for safepoints. Their stacks are the clock's samples, and those that are read of blocked threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HaltProbes {
    pub stalls: Option<Probe>,
    pub safepoints: Option<Probe>,
    pub clock: ClockProbe,
    pub blocked: Probe,
    /// Of a stall.
    pub shortest: Duration,
}

impl HaltProbes {
    /// A halt that goes on is told this often.
    pub const INTERVAL: Duration = Duration::from_secs(1);
}

/// The calls of a function.
#[derive(Clone, Debug)]
pub struct FunctionProbe {
    pub probe: Probe,
    /// The event's.
    pub name: String,
    pub function: String,
    pub is_in_kernel: bool,
    /// A path, or the name of a mapped file. `None` for any that has the function.
    pub file: Option<String>,
    pub rate: Rate,
}

#[derive(Clone, Debug)]
pub struct Probes {
    pub access: Access,
    /// `None` unless the user has chosen it.
    pub stack_size: Option<u32>,
    /// `None` where perf's copies are taken.
    pub exact: Option<Exact>,
    pub cpu: Option<ClockProbe>,
    pub counted: Vec<CountedProbe>,
    /// Time off the CPU as `wait_filter` chooses it.
    pub chosen_waits: Option<Probe>,
    pub wait_filter: WaitFilter,
    pub all_waits: Option<Probe>,
    pub wait_rate: Rate,
    /// Whether `all_waits` is only there to find the waits for locks.
    pub are_waits_for_locks: bool,
    /// No perf event gives these two. They take a runtime's own source.
    pub allocations: Option<AllocationProbe>,
    pub locks: Option<Probe>,
    /// These two need the symbols of the target's files, so a session opens them itself.
    pub native_memory: Option<NativeMemoryProbe>,
    pub functions: Vec<FunctionProbe>,
    /// They take a runtime's knowledge.
    pub halts: Option<HaltProbes>,
}

/// Which of the probes perf's copies are to serve in a scope.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    All(FrameSize),
    /// A runtime's own source samples the CPU.
    AllButCpu(FrameSize),
    /// Only the CPU, of children that a target may never have.
    Standby,
}

#[derive(Debug)]
pub enum SourcePlan {
    Samples(Request),
    Waits(Request, WaitFilter),
}

impl Probes {
    pub fn new(access: Access, wait_rate: Rate) -> Self {
        Self {
            access,
            stack_size: None,
            exact: None,
            cpu: None,
            counted: Vec::new(),
            chosen_waits: None,
            wait_filter: WaitFilter::default(),
            all_waits: None,
            wait_rate,
            are_waits_for_locks: false,
            allocations: None,
            locks: None,
            native_memory: None,
            functions: Vec::new(),
            halts: None,
        }
    }

    pub fn has_perf(&self) -> bool {
        !matches!(self.access, Access::Forbidden(_))
    }

    /// Whether the kernel copies any stacks.
    pub fn has_copies(&self) -> bool {
        self.has_perf() && (!self.counted.is_empty() || self.has_events_for_program())
    }

    pub fn has_waits(&self) -> bool {
        self.all_waits.or(self.chosen_waits).is_some()
    }

    pub fn has_events_for_program(&self) -> bool {
        self.cpu.is_some()
            || self.has_waits()
            || !self.functions.is_empty()
            || self.counted.iter().any(|counted| counted.event.takes_program())
    }

    pub fn need_runtime(&self) -> bool {
        self.allocations.is_some() || self.locks.is_some()
    }

    /// A signal at a context switch or at the entry to a system call causes the next one, so only the clock signals.
    pub fn allow_signals(&self) -> bool {
        let has_waits = self.chosen_waits.is_some() || self.all_waits.is_some() && !self.are_waits_for_locks;
        self.cpu.is_some() && self.counted.is_empty() && self.functions.is_empty() && self.halts.is_none() && !has_waits
    }

    fn clock(&self) -> PerfEvent {
        PerfEvent { exclude_kernel: self.access != Access::Kernel, ..PerfEvent::clock() }
    }

    fn request(&self, probe: Probe, event: PerfEvent, rate: Rate, frames: FrameSize) -> Request {
        let size = self.stack_size.unwrap_or(u32::MAX).min(StackCopy::MAX_SIZE) & !7;
        Request { copy: StackCopy { size, frames }, exact: self.exact.clone(), ..Request::new(probe, event, rate) }
    }

    pub fn clock_request(&self, cpu: ClockProbe, frames: FrameSize) -> Request {
        self.request(cpu.probe, self.clock(), Rate::Period(nanos(cpu.period)), frames)
    }

    /// For probes on functions.
    pub fn calls_request(&self, probe: Probe, name: &str, rate: Rate) -> Request {
        self.request(probe, PerfEvent { name: name.into(), ..PerfEvent::dummy() }, rate, FrameSize::Any)
    }

    pub fn sources(&self, coverage: Coverage) -> Vec<SourcePlan> {
        let mut plans = Vec::new();
        let frames = match coverage {
            Coverage::All(frames) | Coverage::AllButCpu(frames) => frames,
            Coverage::Standby => FrameSize::Any,
        };
        if let Some(cpu) = self.cpu
            && !matches!(coverage, Coverage::AllButCpu(_))
        {
            let is_standby = coverage == Coverage::Standby;
            plans.push(SourcePlan::Samples(Request { is_standby, ..self.clock_request(cpu, frames) }));
        }
        if coverage != Coverage::Standby {
            let request = |probe, event, rate| self.request(probe, event, rate, frames);
            for counted in &self.counted {
                plans.push(SourcePlan::Samples(request(counted.probe, counted.event.clone(), counted.rate)));
            }
            if let Some(probe) = self.all_waits {
                plans.push(SourcePlan::Waits(request(probe, self.clock(), self.wait_rate), WaitFilter::default()));
            }
            if let Some(probe) = self.chosen_waits {
                plans.push(SourcePlan::Waits(request(probe, self.clock(), self.wait_rate), self.wait_filter.clone()));
            }
        }
        let has_other_source = self.native_memory.is_some() || !self.functions.is_empty();
        if plans.is_empty() && has_other_source && self.has_perf() && matches!(coverage, Coverage::All(_)) {
            plans.push(SourcePlan::Samples(Request::for_side_band()));
        }
        let sharers = if coverage == Coverage::Standby { STANDBY_SHARERS } else { plans.len() };
        for SourcePlan::Samples(request) | SourcePlan::Waits(request, _) in &mut plans {
            request.sharers = sharers;
        }
        if let Some(SourcePlan::Samples(first) | SourcePlan::Waits(first, _)) = plans.first_mut() {
            first.side_band = true;
        }
        plans
    }

    /// Appends to `opened`, which keeps those that came before a failure.
    pub fn open(&self, coverage: Coverage, scope: &Scope, opened: &mut Vec<Box<dyn Source>>) -> Result<()> {
        let plans = self.sources(coverage);
        if !plans.is_empty() {
            self.access.require()?;
        }
        let mut reserved: Vec<_> = plans.iter().skip(1).map(|_| Reservation::for_one_source()).collect();
        for plan in plans {
            log::info!("opening {plan:?} on {scope:?}");
            opened.push(match plan {
                SourcePlan::Samples(request) => Box::new(PerCpu::open(request, scope.clone())?),
                SourcePlan::Waits(request, filter) => Box::new(OffCpu::open(request, scope.clone(), filter)?),
            });
            reserved.pop();
        }
        Ok(())
    }
}
