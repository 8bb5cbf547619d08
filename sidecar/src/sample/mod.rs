//! Sources of raw samples: perf events, the agent's stream and the join of the two. The pump puts them in time order.

mod agent;
pub mod blocked;
mod copy_size;
pub mod counters;
mod cpu_rings;
pub mod decode;
pub mod event;
mod governor;
mod join;
mod ledger;
pub mod link;
mod off_cpu;
mod pace;
mod per_cpu;
pub mod perf;
pub(crate) mod period;
mod pump;
mod ring;
mod signals;
mod tids;
mod tracefs;
mod x86_64;

use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU64, Ordering};

pub use agent::{AgentProbes, AgentSource};
pub(crate) use agent::{ClockPlan, Share, walker_note};
pub use cpu_rings::Reservation;
pub use governor::Rate;
pub use ledger::Filter;
pub use off_cpu::OffCpu;
pub use per_cpu::{PerCpu, Request, Scope};
pub use pump::{Batch, Controls, Mark, Pump};
pub use signals::Signals;
use stackweave_wire::control::MethodName;

use crate::advice::Advice;
use crate::target::{Mapping, Pid};
use crate::unwind::x86_64::Registers;

/// Tells the samples of one event of a recording from those of the others.
pub type Probe = u8;

pub trait Source: Send {
    /// Appends what has happened since the last call, in any order. It does not wait.
    fn drain(&mut self, out: &mut Vec<Timed>);

    /// Descriptors that become readable when a drain should not wait for the next tick.
    fn wakers(&self) -> Vec<BorrowedFd<'_>>;

    /// How long it can go without a drain, with room to spare.
    fn patience(&self) -> u64 {
        0
    }

    /// Whether it must see its samples soon, however long they could wait to be passed on.
    fn is_watchful(&self) -> bool {
        false
    }

    /// Accounts for waits that are still going on.
    fn flush(&mut self, _out: &mut Vec<Timed>) {}

    /// Stops sampling, and tells whether its last events take time to come. If so, it is drained until it is done.
    fn wind_down(&mut self, _out: &mut Vec<Timed>) -> bool {
        false
    }

    /// Stops, and appends all that is left.
    fn finish(&mut self, out: &mut Vec<Timed>);

    /// Whether its targets have ended.
    fn is_done(&self) -> bool;
}

pub struct Timed {
    pub time: u64,
    pub event: Event,
}

impl Event {
    pub fn at(self, time: u64) -> Timed {
        Timed { time, event: self }
    }

    pub fn now(self) -> Timed {
        self.at(crate::target::now())
    }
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Loss {
    KernelRing,
    AgentRing,
    Backlog,
}

/// Why a thread is off the CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum State {
    Interruptible,
    Uninterruptible,
    Preempted,
}

/// Stands for a sample whose stack is taken now, and whose weight is known later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(u64);

impl Token {
    pub fn fresh() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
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

impl AgentPart {
    /// A flag of the sidecar's own: the sample only has the shape of the agent's, and was copied by the kernel.
    pub(crate) const NO_AGENT: u16 = 1 << 15;
}
