//! The copy of a stack, how far a walk of it is to go, and why one ends early.

use super::Address;

#[derive(Clone, Copy)]
pub struct Stack<'a> {
    /// The address of the first byte.
    pub base: Address,
    pub bytes: &'a [u8],
}

impl Stack<'_> {
    /// No frame is thought to be larger, so a pointer further past the copy is no stack address at all.
    const PLAUSIBLE: u64 = 16 << 20;

    pub fn word(&self, address: Address) -> Result<u64, Stop> {
        let offset = address.checked_sub(self.base).filter(|offset| *offset < Self::PLAUSIBLE).ok_or(Stop::NoCaller)?;
        let bytes = self.bytes.get(offset as usize..).and_then(|rest| rest.first_chunk()).ok_or(Stop::CopyEnded)?;
        Ok(u64::from_le_bytes(*bytes))
    }

    /// The word `slot` words above `address`.
    pub fn slot(&self, address: Address, slot: i64) -> Result<u64, Stop> {
        self.word(address.wrapping_add_signed(slot * 8))
    }
}

/// The frames that a walk is after.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// All, down to the thread's first function.
    Whole,
    /// The native frames on top, and below them only a runtime's own, as its own profiler would show them.
    RuntimeFrames,
    /// The native frames and the stub on top. The sample's `Trace` has the rest.
    Top,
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
    /// A virtual thread's older frames, or a goroutine's, lie in the heap.
    Frozen,
    /// A limit on frames was reached.
    TooDeep,
    /// No registers or no stack came with the sample.
    NoStack,
}
