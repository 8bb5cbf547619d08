//! The control channel: one message in each packet of a `SOCK_SEQPACKET` socket.
//!
//! A connection opens with a [`Hello`]. A recording lasts as long as its connection, so the agent goes quiet
//! when its sidecar ends in any way.

use std::ops::Range;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::ask::Step;
use crate::map_style::MapStyle;
use crate::smap::InlinedLine;

/// No message is longer.
pub const MAX_MESSAGE: usize = 96 * 1024;

pub const SIGURG: i32 = 23;
const SIGWINCH: i32 = 28;

/// The signals that can carry samples, best first. The agent takes one that its process does not use. By default
/// these do nothing, so one that is pending across `exec`, or after the handler is gone, kills nobody.
pub const SIGNALS: [i32; 2] = [SIGWINCH, SIGURG];

/// The abstract socket on which a `stackweave record` hears of the JVMs that its command starts.
pub fn lobby_socket(id: &str) -> String {
    format!("stackweave-lobby-{id}")
}

/// The exit status with which a sidecar that the agent started refuses the agent's options.
pub const EXIT_REFUSED: i32 = 2;

/// The first message. It comes with one descriptor.
#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub secret: u64,
    pub purpose: Purpose,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Purpose {
    /// Record into the ring in the descriptor.
    Record(Settings),
    /// Write a perf map of all present code to the descriptor.
    PerfMap(MapStyle),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Settings {
    /// Whether signals will come, from the sidecar's perf events or from timers.
    pub signals: bool,
    /// Nanoseconds of a thread's CPU time between signals, where the agent must raise them itself.
    pub timer_period: Option<u64>,
    pub max_frames: u16,
    /// Copy the whole stack even when `AsyncGetCallTrace` can be trusted.
    pub always_copy: bool,
    /// The mean number of bytes between allocation samples.
    pub alloc_interval: Option<u32>,
    /// Settle allocation samples at the end, if their objects are alive.
    pub live: bool,
    pub monitors: bool,
}

/// What the sidecar has read of the VM, which lets the signal handler tell the easy stacks from the hard.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VmHints {
    pub code_cache: Range<u64>,
    pub interpreter: Range<u64>,
    /// The offset of `_anchor._last_Java_sp` in a `JavaThread`.
    pub last_java_sp: u16,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// The events are open: a JVM that waits at its start may go on.
    Proceed,
    Hints(VmHints),
    /// Asks for [`Notice::Methods`].
    Name(Vec<u64>),
    /// Take no more samples. Names may still be asked for.
    Stop,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    /// The recording has begun, or the map is written. `late` tells that the agent came by attach.
    Accepted {
        late: bool,
        keeps_map: bool,
    },
    Busy,
    Failed(String),
    Warning(String),
    /// `tid` is in the JVM's pid namespace.
    ThreadStart {
        tid: u32,
        name: String,
    },
    Methods(Vec<(u64, Option<MethodName>)>),
    /// Answers [`Request::Stop`]: the ring has its last record.
    Stopped,
    /// The VM is exiting, and waits a moment for the connection to close.
    Exiting,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MethodName {
    /// A descriptor, such as `Ljava/lang/String;`.
    pub class: String,
    pub name: String,
    pub file: String,
    pub lines: Vec<(u16, u16)>,
}

/// The messages from version 3 on, in either direction. Their packets start with a byte that no other's does.
#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Supplement {
    /// To the agent: what to copy with each stack that it copies whole.
    Ask(Vec<Step>),
    /// From the agent, before the [`Notice::Methods`] that has this id.
    Method { id: u64, descriptor: String, inlined: Vec<InlinedLine> },
    /// To the agent, in the place of a [`Hello`]: hook the allocator for as long as this connection lasts. The
    /// descriptor is a [`Channel`](crate::malloc::Channel)'s.
    HookAllocator { secret: u64, settings: crate::malloc::Settings },
}

impl Supplement {
    const MARK: u8 = 0x7f;

    pub fn encode(&self) -> Vec<u8> {
        encode(&(Self::MARK, self))
    }

    pub fn decode(packet: &[u8]) -> Option<Self> {
        decode(packet.strip_prefix(&[Self::MARK])?)
    }
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).unwrap_or_default()
}

pub fn decode<T: DeserializeOwned>(packet: &[u8]) -> Option<T> {
    postcard::from_bytes(packet).ok()
}
