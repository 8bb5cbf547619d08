//! Registers and memory in, addresses out. Nothing here touches a process, so recorded samples replay in tests.
//!
//! Each step asks whose code the pc is in: a [`RuntimeUnwinder`]'s, a file's with unwind tables, or code without
//! tables, whose own instructions are then read. No step scans the stack for things that look like return addresses.

mod cfi;
mod stack;
mod untabled;
mod walk;
pub mod x86_64;

pub use cfi::{Rule, Tables};
pub use stack::{Cursor, Stack};
pub use untabled::{Untabled, frame_pointer_step};
pub use walk::{Code, CodeMap, RuntimeUnwinder, Step, Walk};

use crate::target::Memory;

/// Where a frame's code stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FrameAddress {
    /// At the instruction that would have run next.
    Interrupted(u64),
    /// Just past a call, and so maybe past the end of the function.
    Return(u64),
}

impl FrameAddress {
    /// An address inside the instruction that the frame is at.
    pub fn inside(self) -> u64 {
        match self {
            Self::Interrupted(address) => address,
            Self::Return(address) => address.wrapping_sub(1),
        }
    }

    /// Where a sample's time was spent. With skid, the interrupt came after that instruction, as a return does.
    pub(crate) fn due_to(self, has_skid: bool) -> Self {
        match self {
            Self::Interrupted(address) if has_skid => Self::Return(address),
            _ => self,
        }
    }
}

/// How a function's code came to be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Tier {
    #[default]
    Optimised,
    Interpreted,
    Baseline,
    Inlined,
}

/// A frame that only its runtime can name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RuntimeFrame {
    /// The runtime never gives one number two meanings.
    pub function: u32,
    pub position: i32,
    pub tier: Tier,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RawFrame {
    Code(FrameAddress),
    Runtime(RuntimeFrame),
    /// Frames are missing here. As the last one, it means that the root was not reached.
    Gap(Stop),
}

/// Why frames are missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Stop {
    /// The stack goes on past the copy.
    CopyEnded,
    /// An address lies in no code, or no rule leads to a caller.
    NoCaller,
    /// The runtime's data on a frame has changed, or the frame was being built or torn down.
    Unwalkable,
    /// A virtual thread's older frames lie in the heap.
    Frozen,
    /// The agent's limit on frames was reached.
    TooDeep,
    /// No registers or no stack came with the sample.
    NoStack,
}

/// What a step may look at besides the stack.
pub struct Surroundings<'a> {
    pub code: &'a dyn CodeMap,
    pub memory: &'a dyn Memory,
    /// When the sample was taken.
    pub time: u64,
    /// The thread's id in its own pid namespace.
    pub thread: i32,
}
