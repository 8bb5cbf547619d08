//! Samples of a JVM that the kernel copies for the walker, in place of the agent's or beside them.

use std::os::fd::BorrowedFd;

use anyhow::Result;
use rustc_hash::FxHashMap;
use stackweave_wire::record::WHOLE_STACK;

use crate::sample::period::samples_in;
use crate::sample::{AgentPart, Event, PerCpu, Rate, Request, Scope, Source, Timed};
use crate::target::{MILLISECOND, Pid, Process};

/// A record's other parts take up to this much of the room that was asked for the copy.
const RECORD_OVERHEAD: usize = 4096;
/// So many cut stacks of a thread are no accident.
const CUT_STACKS: u32 = 2;
/// A second clock as fast as the agent's would double the interrupts. Its samples weigh more instead.
const SHORTEST_IN_KERNEL: u64 = MILLISECOND;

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
    wanted_period: Option<u64>,
    /// Whether the JVM has called `exec`.
    is_replaced: bool,
    /// A copy of this size has been cut.
    full_size: usize,
    cut_stacks: FxHashMap<Pid, u32>,
    /// The threads that have just reached [`CUT_STACKS`]. Their later samples are left to the agent.
    pub deep_threads: Vec<Pid>,
}

impl Outside {
    /// With `is_lean`, the copy may shrink at high rates.
    pub fn open(request: &Request, jvm: Process, share: Share, is_lean: bool) -> Result<Self> {
        let mut request = Request { side_band: share != Share::Kernel, ..request.clone() };
        request.event.exclude_user = share == Share::Kernel;
        let wanted_period = match request.rate {
            Rate::Period(period @ ..SHORTEST_IN_KERNEL) if share == Share::Kernel => Some(period),
            _ => None,
        };
        if wanted_period.is_some() {
            request.rate = Rate::Period(SHORTEST_IN_KERNEL);
        }
        let full_size = (request.stack_size as usize).saturating_sub(RECORD_OVERHEAD);
        let scope = Scope::Processes(vec![jvm]);
        let source = if is_lean { PerCpu::open_lean(request, scope, true) } else { PerCpu::open(request, scope) }?;
        Ok(Self {
            source,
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

    fn count_cut_stack(&mut self, tid: Pid) {
        let count = self.cut_stacks.entry(tid).or_default();
        *count += 1;
        if *count == CUT_STACKS {
            self.deep_threads.push(tid);
        }
    }

    fn scaled(&self, samples: u64) -> u64 {
        self.wanted_period.map_or(samples, |wanted| samples_in(samples.saturating_mul(SHORTEST_IN_KERNEL), wanted))
    }

    /// Tells whether an event is to be passed on.
    fn adapt(&mut self, event: &mut Event) -> bool {
        match event {
            Event::Sample(sample) if sample.pid == self.jvm.0 && !self.is_replaced => {
                if self.cut_stacks.get(&sample.tid) == Some(&CUT_STACKS) {
                    return false;
                }
                if self.share == Share::Kernel && sample.stack.len() > self.full_size {
                    self.count_cut_stack(sample.tid);
                }
                sample.weight = self.scaled(sample.weight);
                // Java code keeps no frame pointers, so the kernel's chain of them leads nowhere.
                sample.chain.clear();
                sample.agent = Some(match self.share {
                    Share::Kernel => AgentPart { flags: WHOLE_STACK, joined: Some(true), ..AgentPart::default() },
                    _ => AgentPart { flags: WHOLE_STACK | AgentPart::NO_AGENT, ..AgentPart::default() },
                });
                true
            }
            Event::Name { pid, exec: true, .. } if *pid == self.jvm.0 => {
                self.is_replaced = true;
                true
            }
            Event::Exit { tid, .. } => {
                self.cut_stacks.remove(tid);
                true
            }
            Event::Sample(_) => self.share == Share::Family,
            Event::Lost(_, count) => {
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

    fn patience(&self) -> u64 {
        self.source.patience()
    }

    fn is_watchful(&self) -> bool {
        self.source.is_watchful()
    }

    fn finish(&mut self, out: &mut Vec<Timed>) {
        self.pass_on(out, PerCpu::finish);
    }

    fn is_done(&self) -> bool {
        self.source.is_done() || self.is_replaced && self.share != Share::Family
    }
}
