//! A sample as a source gives it. All stacks here are innermost first.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Address, Answers, Pid, Registers, Trace};

/// Tells the samples of one event of a recording from those of the others.
pub type Probe = u8;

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
pub enum KernelStack {
    /// The thread was in user mode, or the kernel is left out.
    #[default]
    None,
    Addresses(Vec<Address>),
    /// Of a blocked thread, `/proc` tells only these.
    Names(Vec<String>),
}

/// How much of a thread's stack its copy holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Extent {
    /// As much as its source always takes, whether the stack ends there or not.
    #[default]
    Fixed,
    Whole,
    PastLimit,
    /// A page was not in memory. If the copy goes on above it, its bytes are no addresses.
    Unreadable,
    RingFull,
    /// The stack is not the thread's own, so a fixed part of it was taken.
    EndUnknown,
}

/// What was copied of a thread in the instant of its sample.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub registers: Registers,
    /// From the stack pointer up.
    pub stack: Vec<u8>,
    pub extent: Extent,
    /// The kernel's walk of the frame pointers, which may reach past the copy.
    pub chain: Vec<Address>,
    pub answers: Answers,
    /// For a thread that was read while it was blocked: how often it had got a CPU.
    pub turns: Option<u64>,
}

impl Snapshot {
    pub fn new(registers: Registers, stack: Vec<u8>) -> Self {
        Self { registers, stack, ..Self::default() }
    }
}

#[derive(Clone, Debug, Default)]
#[expect(clippy::large_enum_variant, reason = "the large one is the usual one, and a sample is boxed")]
pub enum UserStack {
    /// There is none to take: it is a thread of the kernel's, or the sample's trace is the whole of it.
    #[default]
    None,
    /// There is one, but it was not taken.
    Missing,
    /// Only the kernel's walk of the frame pointers, as from `perf record -g`.
    Chain(Vec<Address>),
    Copied(Snapshot),
}

#[derive(Clone, Default)]
pub struct Sample {
    pub probe: Probe,
    pub pid: Pid,
    pub tid: Pid,
    pub weight: u64,
    /// With a token it is held, and counts only as it is settled.
    pub token: Option<Token>,
    /// Whether the token stands for a block of memory, and not for a wait.
    pub is_allocation: bool,
    pub state: Option<State>,
    pub kernel: KernelStack,
    /// The link register in the kernel, where there is one. The kernel's own walk misses the caller of a function that
    /// has not stored it.
    pub kernel_link: Option<Address>,
    pub user: UserStack,
    pub trace: Option<Arc<dyn Trace>>,
}

impl Sample {
    pub fn snapshot(&self) -> Option<&Snapshot> {
        match &self.user {
            UserStack::Copied(snapshot) => Some(snapshot),
            _ => None,
        }
    }

    pub fn registers(&self) -> Option<&Registers> {
        self.snapshot().map(|snapshot| &snapshot.registers)
    }

    /// Empty if none was copied.
    pub fn stack_bytes(&self) -> &[u8] {
        self.snapshot().map_or(&[], |snapshot| &snapshot.stack)
    }

    /// Whether it is that of a wait, and not of a preemption.
    pub fn is_blocked(&self) -> bool {
        let is_wait = self.token.is_some() || self.snapshot().is_some_and(|snapshot| snapshot.turns.is_some());
        is_wait && !self.is_allocation && self.state != Some(State::Preempted)
    }

    pub fn is_in_kernel(&self) -> bool {
        !matches!(self.kernel, KernelStack::None)
    }

    /// About how much memory it takes.
    pub fn size(&self) -> usize {
        let copied = self.snapshot().map_or(0, |snapshot| snapshot.stack.len() + snapshot.answers.size());
        size_of::<Self>() + copied + self.trace.as_ref().map_or(0, |trace| trace.size())
    }
}

/// Whether the kernel was serving an interrupt, and not the thread that it ran on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interrupt {
    None,
    /// The deferred part of one, which a thread's own system call may also cause and run.
    Soft,
    Hard,
}

/// The moment at which a thread was made runnable.
pub struct Wakeup {
    pub woken: Pid,
    /// Of whatever ran on the CPU.
    pub sample: Sample,
    pub interrupt: Interrupt,
    /// Its name, if it is no part of the recording. Then only the kernel's frames are shown.
    pub outsider: Option<String>,
}

/// What has ended a wait.
pub enum Waker {
    Seen(Box<Wakeup>),
    NotSampled,
    /// The wait has lasted until its timeout.
    Timer,
    /// It was no thread of the recording, and the kernel has not told more.
    Outside,
    /// The thread was runnable all along.
    Needless,
    NotYet,
}
