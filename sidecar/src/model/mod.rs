//! The words that all stages share.

mod ask;
mod frame;
mod halt;
mod mapping;
mod memory;
mod registers;
mod sample;
mod stack;
mod time;
mod trace;

#[cfg(test)]
pub use ask::AskStep;
pub use ask::{Answers, Ask, AskBuilder, Asks, Base, Operation, Variable};
pub use frame::{Frame, FrameAddress, Kind, Library, RawFrame, RuntimeFrame, RuntimeId, Tier, TracedFrame};
pub use halt::{Blame, Halt};
pub use mapping::Mapping;
pub use memory::{FileImage, Memory, NoMemory};
pub use registers::{Arch, Registers};
pub use sample::{Extent, Interrupt, KernelStack, Probe, Sample, Snapshot, State, Token, UserStack, Waker, Wakeup};
pub use stack::{Reach, Stack, Stop};
pub use time::{Clock, SystemClock, Timestamp, clock_offset, nanos};
pub use trace::{Preferences, Task, Trace, TraceReport, Walker};

/// A place in a process's memory, or the kernel's.
pub type Address = u64;

/// The id of a process or of a thread.
pub type Pid = i32;
