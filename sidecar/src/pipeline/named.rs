//! What the symbolizer gives, and what it remembers of each process. The frames are those of the present profile.

use std::rc::Rc;

use stackweave_limits::Cache;

use crate::core::model::{Address, Extent, RuntimeFrame, Stop, TracedFrame};
use crate::core::profile::FrameId;

const MAX_CACHED: usize = 1 << 17;

/// An address in a file whose symbols were still being read when it was met.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PlaceId(pub u32);

/// Why a frame has no name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReasonId(pub u32);

/// The frames of one address.
#[derive(Clone)]
pub enum Named {
    One(FrameId),
    /// Innermost first. All but the last are inlined.
    Several(Rc<[FrameId]>),
    Not {
        mark: FrameId,
        reason: ReasonId,
    },
    Pending(PlaceId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Entry {
    Frame(FrameId),
    Pending(PlaceId),
    /// In a part of the stack that runs the other way, as the inlined frames of this place then do too.
    PendingReversed(PlaceId),
}

impl Entry {
    pub fn pending(self) -> Option<PlaceId> {
        match self {
            Self::Frame(_) => None,
            Self::Pending(place) | Self::PendingReversed(place) => Some(place),
        }
    }

    pub fn reversed(self) -> Self {
        match self {
            Self::Frame(_) => self,
            Self::Pending(place) => Self::PendingReversed(place),
            Self::PendingReversed(place) => Self::Pending(place),
        }
    }
}

/// The innermost of each kind.
#[derive(Clone, Copy, Debug, Default)]
pub struct Flaws {
    pub stop: Option<Stop>,
    /// Of the sample's copy, which may be why.
    pub extent: Extent,
    pub unnamed: Option<ReasonId>,
}

#[derive(Default)]
pub struct NamedStack {
    /// Innermost first.
    pub entries: Vec<Entry>,
    pub flaws: Flaws,
    pub has_pending: bool,
}

impl NamedStack {
    pub fn from_root(frames: impl DoubleEndedIterator<Item = FrameId>, flaws: Flaws) -> Self {
        Self { entries: frames.rev().map(Entry::Frame).collect(), flaws, has_pending: false }
    }

    pub fn clear(&mut self) {
        self.entries.clear();
        self.flaws = Flaws::default();
        self.has_pending = false;
    }

    pub fn push_frame(&mut self, frame: FrameId) {
        self.entries.push(Entry::Frame(frame));
    }

    pub fn push(&mut self, named: &Named) {
        match named {
            Named::One(frame) => self.push_frame(*frame),
            Named::Several(frames) => self.entries.extend(frames.iter().copied().map(Entry::Frame)),
            Named::Not { mark, reason } => {
                self.push_frame(*mark);
                self.flaws.unnamed.get_or_insert(*reason);
            }
            Named::Pending(place) => {
                self.entries.push(Entry::Pending(*place));
                self.has_pending = true;
            }
        }
    }
}

/// A function's frame for each tier. `FrameId::MAX` is none: an `Option` would double the cache misses of a stack.
type Tiers = [FrameId; 4];

/// One process's names.
#[derive(Default)]
pub struct NameCache {
    /// By an address in a file's code.
    pub at: Cache<Address, Named, MAX_CACHED>,
    /// By a pc at which a timer has interrupted a file's code.
    pub before: Cache<Address, Named, MAX_CACHED>,
    pub jit: Cache<Rc<str>, FrameId, MAX_CACHED>,
    pub traced: Cache<TracedFrame, FrameId, MAX_CACHED>,
    with_position: Cache<RuntimeFrame, FrameId, MAX_CACHED>,
    /// The runtimes' frames with no position, by runtime and function. They are most of all frames.
    plain: Vec<Vec<Tiers>>,
}

fn is_plain(frame: RuntimeFrame) -> bool {
    frame.position == 0 && (frame.function as usize) < MAX_CACHED
}

impl NameCache {
    /// Call it when a file is mapped over other code.
    pub fn forget_code(&mut self) {
        self.at.clear();
        self.before.clear();
    }

    pub fn runtime_frame(&self, frame: RuntimeFrame) -> Option<FrameId> {
        if !is_plain(frame) {
            return self.with_position.get(&frame).copied();
        }
        let known = self.plain.get(usize::from(frame.runtime.0))?.get(frame.function as usize)?[frame.tier as usize];
        (known != FrameId::MAX).then_some(known)
    }

    pub fn keep_runtime_frame(&mut self, frame: RuntimeFrame, known: FrameId) {
        if !is_plain(frame) {
            return self.with_position.insert(frame, known);
        }
        let (runtime, function) = (usize::from(frame.runtime.0), frame.function as usize);
        self.plain.resize_with(self.plain.len().max(runtime + 1), Vec::new);
        let functions = &mut self.plain[runtime];
        functions.resize(functions.len().max(function + 1), [FrameId::MAX; 4]);
        functions[function][frame.tier as usize] = known;
    }
}
