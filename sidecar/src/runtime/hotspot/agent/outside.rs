//! Samples of a JVM that the kernel copies for the walker, in place of the agent's or beside them.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::trace::{AgentTrace, Provenance, SharedKnowledge};
use crate::core::model::{Extent, Pid, Sample, Snapshot, Trace, UserStack, nanos};
use crate::core::process::Process;
use crate::core::source::period::samples_in;
use crate::core::source::{Event, Pace, PerCpu, Rate, Request, Scope, Sleep, Source, Timed};

/// A record's other parts take up to this much of the room that was asked for the copy.
const RECORD_OVERHEAD: usize = 4096;
/// So many cut stacks of a thread are no accident.
const CUT_STACKS: u32 = 2;
/// A second clock as fast as the agent's would double the interrupts. Its samples weigh more instead.
const SHORTEST_IN_KERNEL: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Share {
    /// The JVM's samples in the kernel, beside the agent's.
    Kernel,
    /// All the JVM's. Another source has its children, and what it becomes by `exec`.
    Jvm,
    /// Those too.
    Family,
}

/// Its Java stacks get the shape of the agent's, so that a profile has one tower for one path.
pub struct Outside {
    source: PerCpu,
    jvm: Process,
    share: Share,
    /// The period that was asked for, if the clock is slower.
    wanted_period: Option<Duration>,
    /// It gives each of the JVM's samples that shape.
    trace: Arc<dyn Trace>,
    /// The launcher calls `exec` once or twice before it is a JVM.
    is_launched: bool,
    /// Whether the JVM has called `exec`.
    is_replaced: bool,
    /// One of perf's copies of this size has been cut.
    full_size: usize,
    cut_stacks: FxHashMap<Pid, u32>,
    /// The threads that have just reached [`CUT_STACKS`]. Their later samples are left to the agent.
    pub deep_threads: Vec<Pid>,
}

impl Outside {
    pub fn open(
        request: &Request,
        jvm: Process,
        scope: Scope,
        knowledge: SharedKnowledge,
        share: Share,
    ) -> Result<Self> {
        let mut request = Request { side_band: true, ..request.clone() };
        let mut wanted_period = None;
        let mut provenance = Provenance::Walker;
        if share == Share::Kernel {
            provenance = Provenance::Joined;
            request.side_band = false;
            // The threads' own rings take the other half.
            request.sharers = 2;
            request.event.exclude_user = true;
            wanted_period = request.clock_period().filter(|period| *period < SHORTEST_IN_KERNEL);
            if wanted_period.is_some() {
                request.rate = Rate::Period(nanos(SHORTEST_IN_KERNEL));
            }
        }
        let full_size = (request.copy.size as usize).saturating_sub(RECORD_OVERHEAD);
        Ok(Self {
            is_launched: matches!(scope, Scope::FromExec(_)),
            source: PerCpu::open(request, scope)?,
            trace: Arc::new(AgentTrace::empty(&knowledge, provenance)),
            jvm,
            share,
            wanted_period,
            is_replaced: false,
            full_size,
            cut_stacks: FxHashMap::default(),
            deep_threads: Vec::new(),
        })
    }

    pub fn fleeting_threads(&self) -> u64 {
        self.source.fleeting_threads()
    }

    fn is_cut(&self, snapshot: &Snapshot) -> bool {
        snapshot.extent == Extent::PastLimit
            || snapshot.extent == Extent::Fixed && snapshot.stack.len() > self.full_size
    }

    fn count_cut_stack(&mut self, tid: Pid) {
        let count = self.cut_stacks.entry(tid).or_default();
        *count += 1;
        if *count == CUT_STACKS {
            self.deep_threads.push(tid);
        }
    }

    fn scaled(&self, samples: u64) -> u64 {
        let Some(wanted) = self.wanted_period else { return samples };
        samples_in(Duration::from_nanos(samples.saturating_mul(nanos(SHORTEST_IN_KERNEL))), wanted)
    }

    /// Tells whether a sample of the JVM's is to be passed on.
    fn adapt_sample(&mut self, sample: &mut Sample) -> bool {
        if self.cut_stacks.get(&sample.tid) == Some(&CUT_STACKS) {
            return false;
        }
        if self.share == Share::Kernel && sample.snapshot().is_some_and(|snapshot| self.is_cut(snapshot)) {
            self.count_cut_stack(sample.tid);
        }
        sample.weight = self.scaled(sample.weight);
        if let UserStack::Copied(snapshot) = &mut sample.user {
            // Java code keeps no frame pointers, so the kernel's chain of them leads nowhere.
            snapshot.chain.clear();
        }
        sample.trace = Some(self.trace.clone());
        true
    }

    /// Tells whether an event is to be passed on.
    fn adapt(&mut self, event: &mut Event) -> bool {
        match event {
            Event::Sample(sample) if sample.pid == self.jvm.0 && !self.is_replaced => self.adapt_sample(sample),
            Event::Exec { pid, .. } if *pid == self.jvm.0 && !self.is_launched => {
                self.is_replaced = true;
                true
            }
            Event::Exit { tid, .. } => {
                self.cut_stacks.remove(tid);
                true
            }
            Event::Sample(_) => self.share == Share::Family,
            Event::Lost { count, .. } => {
                *count = self.scaled(*count);
                true
            }
            _ => true,
        }
    }

    fn pass_on(&mut self, out: &mut Vec<Timed>, read: fn(&mut PerCpu, &mut Vec<Timed>)) {
        let mut events = Vec::new();
        read(&mut self.source, &mut events);
        events.retain_mut(|timed| self.adapt(&mut timed.event));
        out.append(&mut events);
    }
}

impl Source for Outside {
    fn drain(&mut self, out: &mut Vec<Timed>) {
        self.pass_on(out, PerCpu::drain);
    }

    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        self.source.wakers()
    }

    fn pace(&self) -> Pace {
        self.source.pace()
    }

    fn arm(&mut self, sleep: Sleep) {
        self.source.arm(sleep);
    }

    fn finish(&mut self, out: &mut Vec<Timed>) {
        self.pass_on(out, PerCpu::finish);
    }

    fn is_done(&self) -> bool {
        self.source.is_done() || self.is_replaced && self.share != Share::Family
    }
}
