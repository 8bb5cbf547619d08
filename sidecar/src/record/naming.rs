//! From a sample to named frames: the unwinding of each kind of sample, and the caches of names.

use std::rc::Rc;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use stackweave_wire::control::MethodName;
use stackweave_wire::record::{FRAMES_CUT, TRUSTED, WHOLE_STACK};

use super::summary::Unnamed;
use super::tracked::Tracked;
use crate::hotspot::names;
use crate::profile::{FrameId, Profile};
use crate::runtime::{Agreement, Preferences, jit_frame};
use crate::sample::{AgentPart, Sample};
use crate::symbol::{Frame, Kernel, KernelNames, Kind, Module, Region, SpaceView};
use crate::unwind::x86_64::SP;
use crate::unwind::{Cursor, FrameAddress, RawFrame, RuntimeUnwinder, Stack, Stop, Surroundings, Walk};

const MAX_CACHED: usize = 1 << 18;

/// Threads begin in these, which do not all say so in their unwind tables.
const ROOTS: [&str; 10] = [
    "_start",
    "_dl_start_user",
    "clone",
    "__clone",
    "clone3",
    "__clone3",
    "runtime.goexit.abi0",
    "runtime.mstart.abi0",
    "runtime.rt0_go.abi0",
    "runtime.goexit",
];

/// Marks a stand-in for the frames of an address whose file is still being read. The rest is its index.
const DEFERRED: FrameId = 1 << 31;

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
    code: FxHashMap<RawFrame, Named>,
    jit: FxHashMap<Rc<str>, FrameId>,
    java: FxHashMap<(u64, i32), Named>,
    /// The agent's names, and those from before it was last told to start anew.
    pub methods: [FxHashMap<u64, Option<MethodName>>; 2],
    /// The Java frames in which the walker has seen stacks end.
    roots: FxHashSet<String>,
    /// Whether some stacks are too deep for it to see their ends.
    has_unseen_roots: bool,
}

impl Names {
    pub fn forget_code(&mut self) {
        self.code.clear();
    }

    pub fn forget_profile(&mut self) {
        (self.code, self.jit, self.java) = Default::default();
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
    /// Linked addresses in files or, with none, the kernel's, and their frames once those are known.
    deferred: Vec<(Option<Rc<Module>>, u64, Option<Named>)>,
}

impl Namer {
    pub fn new(profile: Profile, preferences: Preferences, kernel: KernelNames) -> Self {
        let (reasons, cross_check, kernel_frames, raw, deferred) = Default::default();
        Self { profile, reasons, cross_check, preferences, kernel, kernel_frames, raw, deferred }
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

    fn kernel_part(&mut self, sample: &Sample, woven: &mut Woven) {
        for (index, address) in sample.kernel.iter().enumerate() {
            let inside = address.wrapping_sub((index > 0).into());
            if !self.kernel_frames.contains_key(&inside) {
                let named = self.name_or_defer(None, inside);
                self.kernel_frames.insert(inside, named);
            }
            woven.push(&self.kernel_frames[&inside]);
        }
        for name in &sample.kernel_names {
            let frame = Kernel::named(name);
            woven.frames.push(self.profile.frame(frame));
        }
    }

    fn in_file(&mut self, region: &Region, address: u64) -> Option<Named> {
        let (module, bias) = region.module.as_ref()?;
        Some(self.name_or_defer(Some(module), address.wrapping_sub(*bias)))
    }

    fn is_ready(&self, module: Option<&Rc<Module>>) -> bool {
        module.map_or_else(|| self.kernel.is_ready(), |module| module.is_ready())
    }

    fn name_or_defer(&mut self, module: Option<&Rc<Module>>, address: u64) -> Named {
        if self.is_ready(module) {
            return self.in_module(module, address);
        }
        self.deferred.push((module.cloned(), address, None));
        Named::One(DEFERRED | (self.deferred.len() - 1) as FrameId)
    }

    /// Whether [`Self::complete`] would be quick.
    pub fn can_complete(&self, frames: &[FrameId]) -> bool {
        frames
            .iter()
            .filter(|frame| **frame >= DEFERRED)
            .all(|frame| self.is_ready(self.deferred[(frame - DEFERRED) as usize].0.as_ref()))
    }

    /// Puts frames in the place of their stand-ins, and drops the mark of a gap below a thread's first function.
    pub fn complete(&mut self, woven: &mut Woven) {
        if woven.frames.iter().any(|frame| *frame >= DEFERRED) {
            for frame in std::mem::take(&mut woven.frames).into_iter().rev() {
                let Some(index) = frame.checked_sub(DEFERRED).map(|index| index as usize) else {
                    woven.frames.push(frame);
                    continue;
                };
                let (module, address, known) = self.deferred[index].clone();
                let named = known.unwrap_or_else(|| self.in_module(module.as_ref(), address));
                woven.push(self.deferred[index].2.insert(named));
            }
            woven.frames.reverse();
        }
        let name =
            |index: usize| woven.frames.get(index).map_or("", |frame| &self.profile.frames[*frame as usize].name);
        if woven.stop.is_some() && name(0) == Frame::TRUNCATED && ROOTS.contains(&name(1)) {
            let mark = woven.frames.remove(0);
            woven.stop = woven.stop.filter(|_| woven.frames.contains(&mark));
        }
    }

    fn in_module(&mut self, module: Option<&Rc<Module>>, address: u64) -> Named {
        let Some(module) = module else {
            let frame = self.kernel.frame(address);
            return self.named(frame, Kind::Kernel, Unnamed::Kernel);
        };
        let frames: Vec<FrameId> = module.frames(address).into_iter().map(|frame| self.intern(frame)).collect();
        match frames[..] {
            [] => {
                let name = module.library.name().trim_matches(['[', ']']);
                let mark =
                    Frame { library: Some(module.library.clone()), ..Frame::new(format!("[{name}]"), Kind::Native) };
                self.unnamed(mark, Unnamed::NoSymbol(name.into()))
            }
            [only] => Named::One(only),
            _ => Named::Several(frames.into()),
        }
    }

    /// The name of generated code depends on the time, so it is not kept by its address.
    fn generated(&mut self, tracked: &mut Tracked, address: u64, time: u64) -> Named {
        let Some(name) = tracked.jit.store.name(address, time) else {
            let file =
                tracked.space.at(address).map(|region| &region.mapping).filter(|mapping| mapping.is_ordinary_file());
            return match file.map(|mapping| mapping.file_name()) {
                Some(name) => self.unnamed(Frame::new(format!("[{name}]"), Kind::Native), Unnamed::Unreadable(name)),
                None => self.named(None, Kind::Native, Unnamed::Generated),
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

    fn name_raw(&mut self, tracked: &mut Tracked, time: u64, woven: &mut Woven) {
        let raw = std::mem::take(&mut self.raw);
        for frame in &raw {
            if let Some(named) = tracked.names.code.get(frame) {
                woven.push(named);
                continue;
            }
            let named = match *frame {
                RawFrame::Gap(stop) => {
                    self.gap(stop, woven);
                    continue;
                }
                RawFrame::Runtime(frame) => self.named(
                    tracked.runtime.as_mut().and_then(|runtime| runtime.frame(frame)),
                    Kind::Native,
                    Unnamed::Gone,
                ),
                RawFrame::Code(address) => {
                    match tracked.space.at(address.inside()).and_then(|region| self.in_file(region, address.inside())) {
                        // A stripped runtime names its own builtins in its map.
                        Some(Named::Not(..)) if tracked.jit.store.name(address.inside(), time).is_some() => {
                            self.generated(tracked, address.inside(), time)
                        }
                        Some(named) => named,
                        None => {
                            woven.push(&self.generated(tracked, address.inside(), time));
                            continue;
                        }
                    }
                }
            };
            woven.push(&named);
            tracked.names.code.insert(*frame, named);
        }
        self.raw = raw;
        if tracked.names.code.len() + tracked.names.jit.len() + tracked.names.java.len() > MAX_CACHED {
            tracked.names.forget_profile();
        }
    }

    fn name_agent_frames(&mut self, tracked: &mut Tracked, part: &AgentPart, woven: &mut Woven) {
        let (Names { java, methods, .. }, lines) = (&mut tracked.names, self.preferences.lines);
        for &(id, bci) in &part.frames {
            let key = (id, if lines { bci } else { 0 });
            if let Some(named) = java.get(&key) {
                woven.push(named);
                continue;
            }
            let method = methods.iter().find_map(|methods| methods.get(&id));
            let named = self.named(
                method.and_then(Option::as_ref).map(|method| names::from_agent(method, bci, lines)),
                Kind::Native,
                Unnamed::Gone,
            );
            woven.push(&named);
            java.extend(method.map(|_| (key, named)));
        }
        if part.flags & FRAMES_CUT != 0 {
            self.gap(Stop::TooDeep, woven);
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
        tracked.runtime.iter_mut().for_each(|runtime| runtime.skip_native_callers(sample.agent.is_some()));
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
        }
    }

    fn java_names<'a>(&'a self, frames: &'a [FrameId]) -> impl DoubleEndedIterator<Item = &'a str> {
        let frames = frames.iter().filter_map(|frame| self.profile.frames.get_index(*frame as usize));
        frames.filter(|frame| frame.kind == Kind::Java).map(|frame| frame.name.as_str())
    }

    fn agent_sample(&mut self, tracked: &mut Tracked, sample: &Sample, part: &AgentPart, time: u64, woven: &mut Woven) {
        let (is_trusted, start) = (part.flags & TRUSTED != 0, woven.frames.len());
        if part.flags & WHOLE_STACK != 0 || part.frames.is_empty() && part.class.is_none() {
            self.unwind(tracked, sample, time, false);
            let (is_whole, is_walked) = (
                !self.raw.iter().any(|frame| matches!(frame, RawFrame::Gap(_))),
                tracked.runtime.as_ref().is_some_and(|runtime| runtime.is_ready()),
            );
            // Where there is no walker, AsyncGetCallTrace's word is all there is.
            if part.frames.is_empty() || is_walked && (is_whole || !is_trusted) {
                self.name_raw(tracked, time, woven);
                let (names, root) = (&mut tracked.names, self.java_names(&woven.frames[start..]).next_back());
                names.has_unseen_roots |= root.is_some() && woven.stop == Some(Stop::CopyEnded);
                if let Some(root) =
                    root.filter(|root| is_whole && !names.roots.contains(*root) && names.roots.len() < MAX_CACHED)
                {
                    names.roots.insert(root.into());
                }
                if self.preferences.cross_check && is_whole && is_trusted {
                    let mut other = Woven::default();
                    self.name_agent_frames(tracked, part, &mut other);
                    let agree = self.java_names(&woven.frames[start..]).eq(self.java_names(&other.frames));
                    self.cross_check.add(Agreement {
                        compared: other.stop.is_none().into(),
                        agreed: (agree && other.stop.is_none()).into(),
                    });
                }
                return;
            }
        }
        match &part.class {
            Some(class) => woven.frames.push(self.profile.frame(Frame::new(names::descriptor(class), Kind::Marker))),
            None => {
                self.unwind(tracked, sample, time, true);
                self.name_raw(tracked, time, woven);
            }
        }
        self.name_agent_frames(tracked, part, woven);
        // AsyncGetCallTrace can stop short every time. The agent has the first stacks with each root walked.
        let (names, root) = (&tracked.names, self.java_names(&woven.frames[start..]).next_back());
        if part.class.is_none()
            && !names.roots.is_empty()
            && !names.has_unseen_roots
            && root.is_some_and(|root| !names.roots.contains(root))
        {
            self.gap(Stop::Unwalkable, woven);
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
        woven.engine = sample.agent.as_ref().map(|_| "asgct").or(tracked
            .runtime
            .as_ref()
            .filter(|runtime| runtime.is_ready())
            .map(|runtime| runtime.engine()));
        woven.frames.reverse();
    }

    /// The Java frames of a wait for a lock, with the lock's class as the leaf. `None` for any other wait.
    pub fn as_lock_wait(&mut self, frames: &[FrameId]) -> Option<Vec<FrameId>> {
        let innermost_first: Vec<FrameId> = frames.iter().rev().copied().collect();
        let class = crate::hotspot::locks::awaited(self.java_names(&innermost_first))?;
        let leaf = self.profile.frame(Frame::new(class, Kind::Marker));
        let is_kept = |frame: &FrameId| matches!(self.profile.frames[*frame as usize].kind, Kind::Java | Kind::Marker);
        Some(frames.iter().copied().filter(is_kept).chain([leaf]).collect())
    }
}
