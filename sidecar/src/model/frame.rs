//! A frame: as the unwinder finds it, and once it has a name.

use std::sync::Arc;

use super::{Address, Stop};

/// Where a frame's code stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FrameAddress {
    /// At the instruction that would have run next.
    Interrupted(Address),
    /// Just past a call, and so maybe past the end of the function.
    Return(Address),
}

impl FrameAddress {
    /// An address inside the instruction that the frame is at.
    pub fn inside(self) -> Address {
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

/// Tells the runtimes of a process apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RuntimeId(pub u8);

/// A frame that only its runtime can name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RuntimeFrame {
    pub runtime: RuntimeId,
    /// The runtime never gives one number two meanings.
    pub function: u32,
    pub position: i32,
    pub tier: Tier,
}

/// A frame that only its sample's `Trace` can name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TracedFrame {
    pub function: u64,
    pub position: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RawFrame {
    Code(FrameAddress),
    Runtime(RuntimeFrame),
    Traced(TracedFrame),
    /// Frames are missing here. As the last one, it means that the root was not reached.
    Gap(Stop),
}

/// The kinds of frames that the output formats tell apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind {
    #[default]
    Native,
    Kernel,
    Java,
    JavaScript,
    Jit,
    /// No code: a process, a thread, a class that was allocated, or a gap.
    Marker,
}

impl Kind {
    /// Whether a function's file and line are a part of its identity, as where many have one name or none.
    pub(crate) fn is_named_by_place(self) -> bool {
        self == Self::JavaScript
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Library {
    pub path: String,
    /// In hex, or empty.
    pub build_id: String,
}

impl Library {
    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Frame {
    pub name: String,
    pub kind: Kind,
    pub tier: Tier,
    pub file: String,
    /// 0 where it is not known.
    pub line: u32,
    pub library: Option<Arc<Library>>,
}

impl Frame {
    pub const TRUNCATED: &str = "[truncated]";
    pub const UNKNOWN: &str = "[unknown]";

    /// For a name that ends in the function's own file and line: all but that line.
    pub(crate) fn name_before_line(&self) -> Option<&str> {
        let (front, line) = self.name.rsplit_once(':').filter(|_| matches!(self.kind, Kind::JavaScript | Kind::Jit))?;
        let has_file = self.kind.is_named_by_place() || !self.file.is_empty() && front.ends_with(&self.file);
        (has_file && line.parse::<u32>().is_ok()).then_some(front)
    }

    pub fn new(name: impl Into<String>, kind: Kind) -> Self {
        Self { name: name.into(), kind, ..Self::default() }
    }
}
