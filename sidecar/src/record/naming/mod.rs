//! From a sample to named frames: the unwinding of each kind of sample, and the caches of names.

mod agent;
mod files;

use std::rc::Rc;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use self::agent::AgentNames;
use self::files::Place;
use super::causes::Unnamed;
use super::tracked::Tracked;
use crate::profile::{FrameId, Profile};
use crate::runtime::{Agreement, Preferences, jit_frame};
use crate::sample::{AgentPart, Sample};
use crate::symbol::{Frame, KernelNames, Kind, SpaceView};
use crate::unwind::x86_64::SP;
use crate::unwind::{Cursor, FrameAddress, RawFrame, RuntimeFrame, RuntimeUnwinder, Stack, Stop, Surroundings, Walk};

const MAX_CACHED: usize = 1 << 18;

/// The frames of one address, innermost first, or the mark that stands for them and the index of why.
#[derive(Clone)]
enum Named {
    One(FrameId),
    Several(Rc<[FrameId]>),
    Not(FrameId, u32),
}

/// One process's names, as frames of the present profile.
#[derive(Default)]
pub struct Names {
    /// By an address in a file's code.
    code: FxHashMap<u64, Named>,
    /// By a pc at which a timer has interrupted a file's code.
    before: FxHashMap<u64, Named>,
    runtime: FxHashMap<RuntimeFrame, FrameId>,
    /// Those with no position, by function and tier. They are most of all frames.
    plain: Vec<[FrameId; 4]>,
    jit: FxHashMap<Rc<str>, FrameId>,
    pub agent: AgentNames,
}

impl Names {
    pub fn forget_code(&mut self) {
        self.code.clear();
        self.before.clear();
    }

    pub fn forget_profile(&mut self) {
        (self.code, self.before, self.runtime, self.plain, self.jit, self.agent.frames) = Default::default();
    }

    fn runtime_frame(&self, frame: RuntimeFrame) -> Option<FrameId> {
        match self.plain.get(frame.function as usize).filter(|_| frame.position == 0) {
            Some(tiers) => Some(tiers[frame.tier as usize]).filter(|known| *known != FrameId::MAX),
            None => self.runtime.get(&frame).copied(),
        }
    }

    fn keep_runtime_frame(&mut self, frame: RuntimeFrame, known: FrameId) {
        let function = frame.function as usize;
        if frame.position == 0 && function < MAX_CACHED {
            self.plain.resize(self.plain.len().max(function + 1), [FrameId::MAX; 4]);
            self.plain[function][frame.tier as usize] = known;
        } else {
            self.runtime.insert(frame, known);
        }
    }

    fn len(&self) -> usize {
        self.code.len() + self.before.len() + self.runtime.len() + self.jit.len() + self.agent.frames.len()
    }
}

/// A stack as it is being put together, innermost first.
#[derive(Default)]
pub struct Woven {
    pub frames: Vec<FrameId>,
    pub stop: Option<Stop>,
    /// An index into [`Namer::reasons`].
    pub unnamed: Option<u32>,
    pub engine: Option<&'static str>,
}

impl Woven {
    fn push(&mut self, named: &Named) {
        match named {
            Named::One(frame) => self.frames.push(*frame),
            Named::Several(frames) => self.frames.extend_from_slice(frames),
            Named::Not(frame, reason) => {
                self.frames.push(*frame);
                self.unnamed.get_or_insert(*reason);
            }
        }
    }
}

pub struct Namer {
    pub profile: Profile,
    pub reasons: IndexSet<Unnamed, FxBuildHasher>,
    pub cross_check: Agreement,
    preferences: Preferences,
    kernel: KernelNames,
    kernel_frames: FxHashMap<u64, Named>,
    raw: Vec<RawFrame>,
    /// Whether the present sample was taken after the instruction that it is due to.
    pub has_skid: bool,
    /// With their frames once those are known.
    deferred: Vec<(Place, Option<Named>)>,
}

impl Namer {
    pub fn new(profile: Profile, preferences: Preferences, kernel: KernelNames) -> Self {
        let (reasons, cross_check, kernel_frames, raw, deferred) = Default::default();
        Self { profile, reasons, cross_check, preferences, kernel, kernel_frames, raw, has_skid: false, deferred }
    }

    /// Returns the old one. The processes' [`Names`] are void from then on.
    pub fn replace_profile(&mut self, new: Profile) -> Profile {
        self.kernel_frames.clear();
        self.deferred.clear();
        std::mem::replace(&mut self.profile, new)
    }

    fn intern(&mut self, frame: Frame) -> FrameId {
        let keeps_place = self.preferences.lines || frame.kind == Kind::JavaScript;
        self.profile.frame(if keeps_place { frame } else { Frame { file: String::new(), line: 0, ..frame } })
    }

    fn named(&mut self, frame: Option<Frame>, kind: Kind, reason: Unnamed) -> Named {
        match frame {
            Some(frame) => Named::One(self.intern(frame)),
            None => self.unnamed(Frame::new(Frame::UNKNOWN, kind), reason),
        }
    }

    fn unnamed(&mut self, mark: Frame, reason: Unnamed) -> Named {
        Named::Not(self.profile.frame(mark), self.reasons.insert_full(reason).0 as u32)
    }

    fn gap(&mut self, stop: Stop, woven: &mut Woven) {
        let mark = self.profile.frame(Frame::new(Frame::TRUNCATED, Kind::Marker));
        woven.stop.get_or_insert(stop);
        if woven.frames.last() != Some(&mark) {
            woven.frames.push(mark);
        }
    }

    /// The name of generated code depends on the time, so it is not kept by its address.
    fn generated(&mut self, tracked: &mut Tracked, address: u64, time: u64) -> Named {
        let Some(name) = tracked.jit.store.name(address, time) else {
            let file =
                tracked.space.at(address).map(|region| &region.mapping).filter(|mapping| mapping.is_ordinary_file());
            return match file.map(|mapping| mapping.file_name()) {
                Some(name) => self.unnamed(Frame::new(format!("[{name}]"), Kind::Native), Unnamed::Unreadable(name)),
                None => self.named(None, Kind::Native, Unnamed::Generated(tracked.cure_for_unnamed_code())),
            };
        };
        if let Some(frame) = tracked.names.jit.get(name) {
            return Named::One(*frame);
        }
        let frame = self.intern(
            tracked.runtime.as_mut().and_then(|runtime| runtime.jit_frame(name)).unwrap_or_else(|| jit_frame(name)),
        );
        tracked.names.jit.insert(name.clone(), frame);
        Named::One(frame)
    }

    fn name_code(&mut self, tracked: &mut Tracked, address: FrameAddress, time: u64, woven: &mut Woven) {
        let (inside, has_skid) = (address.inside(), self.has_skid && matches!(address, FrameAddress::Interrupted(_)));
        if let Some(named) = if has_skid { &tracked.names.before } else { &tracked.names.code }.get(&inside) {
            return woven.push(named);
        }
        let Some((module, bias)) = tracked.space.at(inside).and_then(|region| region.module.as_ref()) else {
            return woven.push(&self.generated(tracked, inside, time));
        };
        // Most interrupted pcs never recur, but their functions do.
        let linked = inside.wrapping_sub(*bias);
        let start = module.plain_function(linked).map(|start| start.wrapping_add(*bias));
        let place = if has_skid { Place::Before(module.clone(), linked) } else { Place::At(module.clone(), linked) };
        let known = start.and_then(|start| tracked.names.code.get(&start)).cloned();
        let named = match known.unwrap_or_else(|| self.name_or_defer(place)) {
            // A stripped runtime names its own builtins in its map.
            Named::Not(..) if tracked.jit.store.name(inside, time).is_some() => self.generated(tracked, inside, time),
            named => named,
        };
        woven.push(&named);
        if let Some(start) = start {
            tracked.names.code.insert(start, named.clone());
        }
        if start.is_none() || matches!(address, FrameAddress::Return(_)) {
            if has_skid { &mut tracked.names.before } else { &mut tracked.names.code }.insert(inside, named);
        }
    }

    fn name_runtime_frame(&mut self, tracked: &mut Tracked, frame: RuntimeFrame, woven: &mut Woven) {
        let found = tracked.runtime.as_mut().and_then(|runtime| runtime.frame(frame));
        let named = self.named(found, Kind::Native, Unnamed::Gone);
        if let Named::One(known) = named {
            tracked.names.keep_runtime_frame(frame, known);
        }
        woven.push(&named);
    }

    fn name_raw(&mut self, tracked: &mut Tracked, time: u64, woven: &mut Woven) {
        let raw = std::mem::take(&mut self.raw);
        for frame in &raw {
            match *frame {
                RawFrame::Gap(stop) => self.gap(stop, woven),
                RawFrame::Runtime(frame) => match tracked.names.runtime_frame(frame) {
                    Some(known) => woven.frames.push(known),
                    None => self.name_runtime_frame(tracked, frame, woven),
                },
                RawFrame::Code(address) => self.name_code(tracked, address, time, woven),
            }
        }
        self.raw = raw;
        if tracked.names.len() > MAX_CACHED {
            tracked.names.forget_profile();
        }
    }

    /// Fills `self.raw`: to the root, or with `only_top` up to the runtime's first frame.
    fn unwind(&mut self, tracked: &mut Tracked, sample: &Sample, time: u64, only_top: bool) {
        self.raw.clear();
        let Some(registers) = sample.registers.filter(|registers| registers.get(SP).is_some()) else {
            // All that there is, is the kernel's walk of the frame pointers.
            let addresses =
                sample.chain.iter().enumerate().map(|(index, pc)| {
                    if index == 0 { FrameAddress::Interrupted(*pc) } else { FrameAddress::Return(*pc) }
                });
            return self
                .raw
                .extend(addresses.map(RawFrame::Code).chain(sample.registers.map(|_| RawFrame::Gap(Stop::NoStack))));
        };
        let (thread, memory) = (tracked.inner_tid(sample.tid), Tracked::memory(&tracked.memory));
        let code = SpaceView { space: &tracked.space, memory, jit: &tracked.jit.store, time };
        let (around, cursor) = (Surroundings { code: &code, memory, time, thread }, Cursor::interrupted(registers));
        let stack = Stack { base: cursor.sp(), bytes: &sample.stack };
        let mut walk = Walk { cursor, stack, around: &around, untabled: &mut tracked.untabled, frames: &mut self.raw };
        if let Some(runtime) = &mut tracked.runtime {
            runtime.skip_native_callers(sample.agent.is_some());
            runtime.allow_for_skid(self.has_skid);
        }
        if only_top {
            tracked.runtime.iter_mut().for_each(|runtime| runtime.begin(&around));
            let arrived = walk.run_until(|cursor| around.code.is_generated(cursor.pc()));
            let stub = tracked
                .runtime
                .as_mut()
                .filter(|_| arrived)
                .and_then(|runtime| runtime.stub(walk.cursor.pc(), &around));
            self.raw.extend(stub.map(RawFrame::Runtime).or((!arrived).then_some(RawFrame::Gap(Stop::NoCaller))));
        } else {
            walk.run(tracked.runtime.as_mut().map(|runtime| &mut **runtime as &mut dyn RuntimeUnwinder), &sample.chain);
        }
        if let Some(RawFrame::Gap(stop)) = self.raw.last_mut().filter(|_| sample.stack.is_empty()) {
            *stop = Stop::NoStack;
            // During an `exec` the registers are still the old program's, and its code is gone.
            if !sample.kernel.is_empty() && tracked.space.at(cursor.pc()).is_none() {
                self.raw.retain(|frame| matches!(frame, RawFrame::Gap(_)));
            }
        }
    }

    /// Leaves the frames in `woven`, root first.
    pub fn weave(&mut self, tracked: &mut Tracked, sample: &Sample, time: u64, woven: &mut Woven) {
        woven.frames.clear();
        (woven.stop, woven.unnamed) = (None, None);
        self.kernel_part(sample, woven);
        match &sample.agent {
            Some(part) => self.agent_sample(tracked, sample, part, time, woven),
            None => {
                self.unwind(tracked, sample, time, false);
                self.name_raw(tracked, time, woven);
            }
        }
        woven.engine = sample
            .agent
            .as_ref()
            .filter(|part| part.flags & AgentPart::NO_AGENT == 0)
            .map(|_| "asgct")
            .or(tracked.runtime.as_ref().filter(|runtime| runtime.is_ready()).map(|runtime| runtime.engine()));
        woven.frames.reverse();
    }
}
