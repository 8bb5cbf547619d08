//! The records in the ring: a [`Header`], then `frames` of [`Frame`], then bytes.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// On x86-64 the general registers and the instruction pointer, in DWARF's numbering. On aarch64 those that unwinding needs.
pub const REGISTERS: usize = 17;

/// A signal was handled. The bytes are the stack from its pointer up.
pub const SIGNAL: u16 = 1;
/// An allocation was sampled. The bytes are the descriptor of its class.
pub const ALLOCATION: u16 = 2;
/// A thread began to wait for a monitor. The bytes are the descriptor of its class.
pub const MONITOR: u16 = 3;
/// The bytes are tokens, of waits that are over or of allocations that are alive. Each of those allocations stands
/// for `weight` samples.
pub const SETTLED: u16 = 4;
/// The bytes are tokens that will never be settled, as those of objects that have died.
pub const RELEASED: u16 = 5;

/// The frames end at the limit, not at the root.
pub const FRAMES_CUT: u16 = 1;
/// The frames may be wrong or absent, so the whole stack was copied for the sidecar to walk.
pub const WHOLE_STACK: u16 = 2;
/// The frames can be trusted.
pub const TRUSTED: u16 = 4;
/// The bytes of a signal's record start with the copies of an [ask](crate::ask), and `token` is their length.
pub const HAS_ANSWERS: u16 = 8;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    pub kind: u16,
    pub flags: u16,
    /// In the JVM's pid namespace.
    pub tid: u32,
    /// Nanoseconds of `CLOCK_MONOTONIC`.
    pub time: u64,
    /// Periods of a timer, or bytes that an allocation stands for.
    pub weight: u64,
    /// Not 0 if the record counts only once it is [`SETTLED`].
    pub token: u64,
    pub frames: u64,
    pub registers: [u64; REGISTERS],
}

/// A Java frame, laid out as `AsyncGetCallTrace` writes it. Innermost frames come first.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Frame {
    pub bci: i32,
    pub padding: u32,
    pub method: u64,
}

pub struct Record<'a> {
    pub header: Header,
    frames: &'a [u8],
    pub bytes: &'a [u8],
}

impl<'a> Record<'a> {
    /// The JVM can write anything to the ring, so nothing in `payload` is believed.
    pub fn parse(payload: &'a [u8]) -> Option<Self> {
        let (header, rest) = Header::read_from_prefix(payload).ok()?;
        let size = usize::try_from(header.frames).ok()?.checked_mul(size_of::<Frame>())?;
        let (frames, bytes) = rest.split_at_checked(size)?;
        Some(Self { header, frames, bytes })
    }

    pub fn frames(&self) -> impl Iterator<Item = Frame> + 'a {
        self.frames.chunks_exact(size_of::<Frame>()).filter_map(|bytes| Frame::read_from_bytes(bytes).ok())
    }
}

/// While the signal handler runs, one word of its frame holds this, XORed with that word's own address.
#[doc(hidden)]
pub const IN_HANDLER: u64 = 0x5357_6861_6e64_6c72;
