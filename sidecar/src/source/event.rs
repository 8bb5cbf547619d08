//! What a source tells: samples, and what happens to the processes between them.

use std::any::Any;

use crate::core::advice::Advice;
use crate::core::model::{Address, Halt, Mapping, Pid, Sample, State, Timestamp, Token, Waker, Wakeup};

pub enum Event {
    Sample(Box<Sample>),
    /// Counts a held sample with this weight. It may be settled again. One that stands only gets the new weight.
    Settle {
        token: Token,
        weight: u64,
    },
    /// A held sample will not be settled again.
    Release(Token),
    Wakeup(Box<Wakeup>),
    /// A thread is about to wait, until then at the latest.
    Timeout {
        tid: Pid,
        expiry: Timestamp,
    },
    /// From now on a held sample counts with this on top of its stack.
    Woken {
        token: Token,
        waker: Waker,
    },
    /// A thread enters or leaves a system call that is being traced.
    Call {
        pid: Pid,
        tid: Pid,
        sp: Address,
        /// Its first. `None` as it leaves.
        argument: Option<u64>,
    },
    Halt(Box<Halt>),
    /// A thread has left a CPU.
    SwitchOut {
        pid: Pid,
        tid: Pid,
        state: State,
    },
    SwitchIn {
        pid: Pid,
        tid: Pid,
    },
    Map {
        pid: Pid,
        mapping: Box<Mapping>,
    },
    /// A process or a thread has started.
    Fork {
        pid: Pid,
        tid: Pid,
        parent: Pid,
        parent_tid: Pid,
    },
    Exec {
        pid: Pid,
        tid: Pid,
        name: String,
    },
    Exit {
        pid: Pid,
        tid: Pid,
    },
    /// The kernel's name for a thread has changed.
    Rename {
        pid: Pid,
        tid: Pid,
        name: String,
    },
    /// The runtime's name for a thread.
    ThreadName {
        pid: Pid,
        tid: Pid,
        name: String,
    },
    Lost {
        loss: Loss,
        count: u64,
    },
    Note(Advice),
    /// A process has begun to exit, and waits for us before it goes on.
    Exiting,
    /// Something to drop only once all before it is done, such as the connection for which an exiting process waits.
    Retain(Box<dyn Any + Send>),
}

/// Where samples were dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Loss {
    KernelRing,
    /// The ring of a source inside the target.
    AgentRing,
    Backlog,
    /// Each time stands for at least one sample.
    Throttled,
}

pub struct Timed {
    pub time: Timestamp,
    pub event: Event,
}

impl Event {
    /// The sample that it carries.
    pub fn sample(&self) -> Option<&Sample> {
        match self {
            Self::Sample(sample) => Some(sample),
            Self::Wakeup(wakeup) | Self::Woken { waker: Waker::Seen(wakeup), .. } => Some(&wakeup.sample),
            _ => None,
        }
    }

    pub fn at(self, time: Timestamp) -> Timed {
        Timed { time, event: self }
    }

    pub fn now(self) -> Timed {
        self.at(Timestamp::now())
    }
}

impl From<Sample> for Event {
    fn from(sample: Sample) -> Self {
        Self::Sample(Box::new(sample))
    }
}
