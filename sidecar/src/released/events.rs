//! Samples with a field for each of their possible parts, and events with times in nanoseconds.

use std::any::Any;
use std::sync::Arc;

use stackweave_wire::control::MethodName;

use crate::core::advice::Advice;
use crate::core::model::{self, KernelStack, Mapping, Pid, Probe, Registers, Snapshot, State, Timestamp, Token};
use crate::core::model::{TracedFrame, UserStack};
use crate::core::runtime::hotspot::agent::{AgentTrace, Provenance, SharedKnowledge};
use crate::core::source;

pub struct Timed {
    pub time: u64,
    pub event: Event,
}

pub enum Event {
    Sample(Box<Sample>),
    /// Counts a held sample with this weight, or else with its own.
    Settle(Token, Option<u64>),
    /// A held sample will not be settled again.
    Release(Token),
    /// A thread has left a CPU, or with `None` got one.
    Switch {
        pid: Pid,
        tid: Pid,
        out: Option<State>,
    },
    Map {
        pid: Pid,
        mapping: Box<Mapping>,
    },
    Fork {
        pid: Pid,
        tid: Pid,
        parent: Pid,
        parent_tid: Pid,
    },
    Exit {
        pid: Pid,
        tid: Pid,
    },
    /// The kernel's name for a thread has changed, by `exec` or not.
    Name {
        pid: Pid,
        tid: Pid,
        name: String,
        exec: bool,
    },
    /// The runtime's name for a thread.
    ThreadName {
        pid: Pid,
        tid: Pid,
        name: String,
    },
    /// Names for the method ids of the samples that follow. `None` makes all earlier ones void.
    Methods {
        pid: Pid,
        names: Option<Vec<(u64, Option<MethodName>)>>,
    },
    Lost(Loss, u64),
    Note(Advice),
    /// Something to drop once all before it is done, such as the connection for which an exiting JVM waits.
    Keep(Box<dyn Send>),
}

#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub probe: Probe,
    pub pid: Pid,
    pub tid: Pid,
    pub weight: u64,
    pub token: Option<Token>,
    pub state: Option<State>,
    /// Innermost first, like all stacks here.
    pub kernel: Vec<u64>,
    /// For a blocked thread the kernel tells names, not addresses.
    pub kernel_names: Vec<String>,
    /// The kernel's walk of the user's frame pointers.
    pub chain: Vec<u64>,
    /// `None` for a thread of the kernel's.
    pub registers: Option<Registers>,
    /// From the stack pointer up.
    pub stack: Vec<u8>,
    pub agent: Option<AgentPart>,
}

/// What the agent has added to a sample.
#[derive(Clone, Debug, Default)]
pub struct AgentPart {
    /// Method ids and bytecode indices.
    pub frames: Vec<(u64, i32)>,
    /// The flags of `stackweave_wire::record`.
    pub flags: u16,
    /// The descriptor of the class that was allocated or waited for.
    pub class: Option<String>,
    /// Whether a sample of the kernel's has found its record, or `None` if there was none to join.
    pub joined: Option<bool>,
}

pub(super) fn agent_trace(sample: &model::Sample) -> Option<&AgentTrace> {
    (sample.trace.as_deref()? as &dyn Any).downcast_ref()
}

impl AgentPart {
    fn of(trace: &AgentTrace) -> Self {
        Self {
            frames: trace.frames.iter().map(|frame| (frame.function, frame.position)).collect(),
            flags: trace.flags,
            class: trace.class.clone(),
            joined: trace.provenance.is_joined(),
        }
    }

    fn into_trace(self, jvm: SharedKnowledge) -> AgentTrace {
        let provenance = match self.joined {
            Some(true) => Provenance::Joined,
            Some(false) => Provenance::Unjoined,
            None => Provenance::Agent,
        };
        let frames = self.frames.into_iter().map(|(function, position)| TracedFrame { function, position }).collect();
        AgentTrace { jvm, provenance, frames, flags: self.flags, class: self.class, is_wait: false }
    }
}

impl Sample {
    pub(super) fn of(sample: model::Sample) -> Self {
        let model::Sample { probe, pid, tid, weight, token, state, .. } = sample;
        let agent = agent_trace(&sample).map(AgentPart::of);
        let mut flat = Self { probe, pid, tid, weight, token, state, agent, ..Self::default() };
        match sample.kernel {
            KernelStack::None => {}
            KernelStack::Addresses(addresses) => flat.kernel = addresses,
            KernelStack::Names(names) => flat.kernel_names = names,
        }
        match sample.user {
            UserStack::None => flat,
            UserStack::Missing => Self { registers: Some(Registers::default()), ..flat },
            UserStack::Chain(chain) => Self { chain, ..flat },
            UserStack::Copied(Snapshot { registers, stack, chain, .. }) => {
                Self { registers: Some(registers), stack, chain, ..flat }
            }
        }
    }

    /// `jvm` gives what is known of the agent's methods in its process.
    pub(super) fn into_core(self, jvm: impl FnOnce() -> SharedKnowledge) -> model::Sample {
        let Self { probe, pid, tid, weight, token, state, .. } = self;
        let kernel = if !self.kernel.is_empty() {
            KernelStack::Addresses(self.kernel)
        } else if !self.kernel_names.is_empty() {
            KernelStack::Names(self.kernel_names)
        } else {
            KernelStack::None
        };
        let user = match self.registers {
            Some(registers) => {
                UserStack::Copied(Snapshot { chain: self.chain, ..Snapshot::new(registers, self.stack) })
            }
            None => UserStack::Chain(self.chain),
        };
        let trace = self.agent.map(|part| Arc::new(part.into_trace(jvm())) as Arc<dyn model::Trace>);
        model::Sample {
            probe,
            pid,
            tid,
            weight,
            token,
            is_allocation: false,
            state,
            kernel,
            kernel_link: None,
            user,
            trace,
        }
    }
}

impl Event {
    pub fn at(self, time: u64) -> Timed {
        Timed { time, event: self }
    }

    pub fn now(self) -> Timed {
        self.at(Timestamp::now().nanos())
    }

    /// `None` for an event that has no old shape.
    pub(super) fn of(event: source::Event) -> Option<Self> {
        use source::Event as Core;
        Some(match event {
            Core::Sample(sample) => Self::Sample(Box::new(Sample::of(*sample))),
            Core::Settle { token, weight } => Self::Settle(token, Some(weight)),
            Core::Release(token) => Self::Release(token),
            Core::SwitchOut { pid, tid, state } => Self::Switch { pid, tid, out: Some(state) },
            Core::SwitchIn { pid, tid } => Self::Switch { pid, tid, out: None },
            Core::Map { pid, mapping } => Self::Map { pid, mapping },
            Core::Fork { pid, tid, parent, parent_tid } => Self::Fork { pid, tid, parent, parent_tid },
            Core::Exec { pid, tid, name } => Self::Name { pid, tid, name, exec: true },
            Core::Exit { pid, tid } => Self::Exit { pid, tid },
            Core::Rename { pid, tid, name } => Self::Name { pid, tid, name, exec: false },
            Core::ThreadName { pid, tid, name } => Self::ThreadName { pid, tid, name },
            Core::Lost { loss, count } => Self::Lost(Loss::of(loss), count),
            Core::Note(note) => Self::Note(note),
            Core::Retain(kept) => Self::Keep(kept),
            Core::Exiting
            | Core::Call { .. }
            | Core::Halt(_)
            | Core::Wakeup(_)
            | Core::Timeout { .. }
            | Core::Woken { .. } => return None,
        })
    }
}

impl Timed {
    pub(super) fn of(timed: source::Timed) -> Option<Self> {
        Some(Event::of(timed.event)?.at(timed.time.nanos()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Loss {
    KernelRing,
    AgentRing,
    Backlog,
}

impl Loss {
    pub(super) fn of(loss: source::Loss) -> Self {
        match loss {
            source::Loss::KernelRing | source::Loss::Throttled => Self::KernelRing,
            source::Loss::AgentRing => Self::AgentRing,
            source::Loss::Backlog => Self::Backlog,
        }
    }

    pub(super) fn in_core(self) -> source::Loss {
        match self {
            Self::KernelRing => source::Loss::KernelRing,
            Self::AgentRing => source::Loss::AgentRing,
            Self::Backlog => source::Loss::Backlog,
        }
    }
}
