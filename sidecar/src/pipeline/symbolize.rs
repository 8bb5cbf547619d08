//! The second step: from raw frames to those of the profile.
//!
//! What a runtime names must be named at once, while it is still true. A file's symbols can take seconds to read, and
//! keep. So an address in a file that is still being read stays pending, and [`Symbolizer::complete`] names it later.

use std::rc::Rc;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::causes::Unnamed;
use super::named::{Entry, Flaws, Named, NamedStack, PlaceId, ReasonId};
use super::process::ProcessState;
use super::unwind::Unwound;
use crate::core::model::{
    Address, Frame, FrameAddress, KernelStack, Kind, Preferences, RawFrame, RuntimeFrame, Sample, Stop, Timestamp,
    TracedFrame,
};
use crate::core::profile::{FrameId, Profile};
use crate::core::runtime::starts_thread;
use crate::core::symbol::{Kernel, KernelNames, Module};

/// An address of the kernel's, or one that a file was linked for.
#[derive(Clone)]
enum Place {
    Kernel(Address),
    /// The call that the link register returns from. It is stale if that was made by the function at the pc itself.
    KernelLink {
        call: Address,
        pc: Address,
    },
    At(Rc<Module>, Address),
    /// The instruction that has run before the one at this address.
    Before(Rc<Module>, Address),
}

struct PendingPlace {
    place: Place,
    /// What a JIT map calls it, in case the file has no symbol for it.
    in_map: Option<Box<Frame>>,
    /// Once it has been asked for with its symbols read.
    named: Option<Named>,
}

pub struct Symbolizer {
    preferences: Preferences,
    kernel: KernelNames,
    kernel_frames: FxHashMap<Address, Named>,
    kernel_links: FxHashMap<[Address; 2], Named>,
    reasons: IndexSet<Unnamed, FxBuildHasher>,
    pending: Vec<PendingPlace>,
}

fn gap(stop: Stop, profile: &mut Profile, stack: &mut NamedStack) {
    let mark = profile.frame(Frame::new(Frame::TRUNCATED, Kind::Marker));
    stack.flaws.stop.get_or_insert(stop);
    if stack.entries.last() != Some(&Entry::Frame(mark)) {
        stack.push_frame(mark);
    }
}

impl Symbolizer {
    pub fn new(kernel: KernelNames, preferences: Preferences) -> Self {
        Self {
            preferences,
            kernel,
            kernel_frames: FxHashMap::default(),
            kernel_links: FxHashMap::default(),
            reasons: IndexSet::default(),
            pending: Vec::new(),
        }
    }

    /// Replaces the contents of `stack`.
    pub fn symbolize(
        &mut self,
        unwound: &Unwound<'_>,
        process: &mut ProcessState,
        profile: &mut Profile,
        stack: &mut NamedStack,
    ) {
        stack.clear();
        stack.flaws.extent = unwound.sample.snapshot().map(|snapshot| snapshot.extent).unwrap_or_default();
        self.kernel_stack(unwound.sample, profile, stack);
        if let Some(leaf) = &unwound.report.leaf {
            stack.push_frame(profile.frame(leaf.clone()));
        }
        for frame in unwound.frames {
            match *frame {
                RawFrame::Runtime(frame) => match process.names.runtime_frame(frame) {
                    Some(known) => stack.push_frame(known),
                    None => stack.push(&self.runtime_frame(frame, process, profile)),
                },
                RawFrame::Traced(frame) => match process.names.traced.get(&frame) {
                    Some(known) => stack.push_frame(*known),
                    None => stack.push(&self.traced_frame(frame, unwound, process, profile)),
                },
                RawFrame::Code(address) => self.code(address, unwound, process, profile, stack),
                RawFrame::Gap(stop) => gap(stop, profile, stack),
            }
        }
        for root in &unwound.report.roots {
            stack.push_frame(profile.frame(root.clone()));
        }
    }

    fn intern(&self, frame: Frame, profile: &mut Profile) -> FrameId {
        let keeps_place = self.preferences.lines || frame.kind.is_named_by_place();
        profile.frame(if keeps_place { frame } else { Frame { file: String::new(), line: 0, ..frame } })
    }

    fn unnamed(&mut self, mark: Frame, reason: Unnamed, profile: &mut Profile) -> Named {
        Named::Not { mark: profile.frame(mark), reason: ReasonId(self.reasons.insert_full(reason).0 as u32) }
    }

    fn gone(&mut self, profile: &mut Profile) -> Named {
        self.unnamed(Frame::new(Frame::UNKNOWN, Kind::Native), Unnamed::Gone, profile)
    }

    pub fn reason(&self, reason: ReasonId) -> &Unnamed {
        &self.reasons[reason.0 as usize]
    }

    fn push(&self, named: &Named, stack: &mut NamedStack) {
        let resolved = if let Named::Pending(id) = named { self.pending[id.0 as usize].named.as_ref() } else { None };
        stack.push(resolved.unwrap_or(named));
    }

    /// It waits for the kernel's symbols, if need be.
    pub fn kernel_names(&mut self, kernel: &KernelStack) -> Vec<String> {
        let KernelStack::Addresses(addresses) = kernel else { return Vec::new() };
        let name = |address: &Address| self.kernel.frame(address.wrapping_sub(1)).map(|frame| frame.name);
        addresses.iter().map(name).map(Option::unwrap_or_default).collect()
    }

    pub fn kernel_stack(&mut self, sample: &Sample, profile: &mut Profile, stack: &mut NamedStack) {
        match &sample.kernel {
            KernelStack::None => {}
            KernelStack::Addresses(addresses) => {
                for (index, address) in addresses.iter().enumerate() {
                    // All but the first are return addresses.
                    let inside = address.wrapping_sub((index > 0).into());
                    if !self.kernel_frames.contains_key(&inside) {
                        let named = self.name_or_defer(Place::Kernel(inside), profile);
                        self.kernel_frames.insert(inside, named);
                    }
                    self.push(&self.kernel_frames[&inside], stack);
                    if index == 0
                        && let Some(link) = sample.kernel_link.filter(|link| addresses.get(1) != Some(link))
                    {
                        self.push_kernel_link(link.wrapping_sub(1), inside, profile, stack);
                    }
                }
            }
            KernelStack::Names(names) => {
                for name in names {
                    stack.push_frame(profile.frame(Kernel::named(name)));
                }
            }
        }
    }

    fn push_kernel_link(&mut self, call: Address, pc: Address, profile: &mut Profile, stack: &mut NamedStack) {
        if !self.kernel_links.contains_key(&[call, pc]) {
            let named = self.name_or_defer(Place::KernelLink { call, pc }, profile);
            self.kernel_links.insert([call, pc], named);
        }
        self.push(&self.kernel_links[&[call, pc]], stack);
    }

    fn runtime_frame(&mut self, frame: RuntimeFrame, process: &mut ProcessState, profile: &mut Profile) -> Named {
        let Some(found) = process.runtimes.frame(frame) else { return self.gone(profile) };
        let known = self.intern(found, profile);
        process.names.keep_runtime_frame(frame, known);
        Named::One(known)
    }

    fn traced_frame(
        &mut self,
        frame: TracedFrame,
        unwound: &Unwound<'_>,
        process: &mut ProcessState,
        profile: &mut Profile,
    ) -> Named {
        let found = unwound.sample.trace.as_ref().and_then(|trace| trace.name(frame, self.preferences));
        let Some(found) = found else { return self.gone(profile) };
        let known = self.intern(found, profile);
        process.names.traced.insert(frame, known);
        Named::One(known)
    }

    /// The name of generated code depends on the time, so it is not kept by its address.
    fn generated(
        &mut self,
        address: Address,
        time: Timestamp,
        process: &mut ProcessState,
        profile: &mut Profile,
    ) -> Named {
        let Some(name) = process.jit.name(address, time) else {
            return match process.space.at(address).filter(|region| region.mapping.is_ordinary_file()) {
                Some(region) => {
                    let file = region.mapping.file_name();
                    self.unnamed(Frame::new(format!("[{file}]"), Kind::Native), Unnamed::Unreadable(file), profile)
                }
                None => {
                    let reason = Unnamed::Generated(process.cure_for_unnamed_code());
                    self.unnamed(Frame::new(Frame::UNKNOWN, Kind::Native), reason, profile)
                }
            };
        };
        if let Some(known) = process.names.jit.get(name) {
            return Named::One(*known);
        }
        let known = self.intern(process.runtimes.jit_frame(name), profile);
        process.names.jit.insert(name.clone(), known);
        Named::One(known)
    }

    fn code(
        &mut self,
        address: FrameAddress,
        unwound: &Unwound<'_>,
        process: &mut ProcessState,
        profile: &mut Profile,
        stack: &mut NamedStack,
    ) {
        let inside = address.inside();
        let is_return = matches!(address, FrameAddress::Return(_));
        let is_late = unwound.has_skid && !is_return;
        let cached = if is_late { process.names.before.get(&inside) } else { process.names.at.get(&inside) };
        if let Some(named) = cached {
            return self.push(named, stack);
        }
        let Some((module, bias)) = process.space.at(inside).and_then(|region| region.module.as_ref()) else {
            return stack.push(&self.generated(inside, unwound.time, process, profile));
        };
        // Most interrupted pcs never recur, but their functions do.
        let linked = inside.wrapping_sub(*bias);
        let function = module.plain_function(linked).map(|start| start.wrapping_add(*bias));
        let named = match function.and_then(|start| process.names.at.get(&start)) {
            Some(named) => named.clone(),
            None if is_late => self.name_or_defer(Place::Before(module.clone(), linked), profile),
            None => self.name_or_defer(Place::At(module.clone(), linked), profile),
        };
        let named = self.or_by_map(named, inside, unwound.time, process, profile);
        self.push(&named, stack);
        if let Some(start) = function {
            process.names.at.insert(start, named.clone());
        }
        if function.is_none() || is_return {
            let cache = if is_late { &mut process.names.before } else { &mut process.names.at };
            cache.insert(inside, named);
        }
    }

    /// A stripped runtime names its own builtins in its map.
    fn or_by_map(
        &mut self,
        named: Named,
        address: Address,
        time: Timestamp,
        process: &mut ProcessState,
        profile: &mut Profile,
    ) -> Named {
        match named {
            Named::Not { .. } if process.jit.name(address, time).is_some() => {
                self.generated(address, time, process, profile)
            }
            Named::Pending(id) => {
                if let Some(name) = process.jit.name(address, time) {
                    self.pending[id.0 as usize].in_map = Some(Box::new(process.runtimes.jit_frame(name)));
                }
                named
            }
            _ => named,
        }
    }

    fn is_ready(&self, place: &Place) -> bool {
        match place {
            Place::Kernel(_) | Place::KernelLink { .. } => self.kernel.is_ready(),
            Place::At(module, _) | Place::Before(module, _) => module.is_ready(),
        }
    }

    fn name_or_defer(&mut self, place: Place, profile: &mut Profile) -> Named {
        if self.is_ready(&place) {
            return self.name(&place, profile);
        }
        self.pending.push(PendingPlace { place, in_map: None, named: None });
        Named::Pending(PlaceId(self.pending.len() as u32 - 1))
    }

    /// It waits for the symbols, if need be.
    fn name(&mut self, place: &Place, profile: &mut Profile) -> Named {
        let (module, address) = match place {
            Place::Kernel(address) => {
                return match self.kernel.frame(*address) {
                    Some(frame) => Named::One(self.intern(frame, profile)),
                    None => self.unnamed(Frame::new(Frame::UNKNOWN, Kind::Kernel), Unnamed::Kernel, profile),
                };
            }
            Place::KernelLink { call, pc } => {
                let own = self.kernel.frame(*pc).map(|frame| frame.name);
                return match self.kernel.frame(*call).filter(|caller| Some(&caller.name) != own.as_ref()) {
                    Some(caller) => Named::One(self.intern(caller, profile)),
                    None => Named::Several([].into()),
                };
            }
            Place::At(module, address) => (module, *address),
            Place::Before(module, address) => (module, module.instruction_before(*address).unwrap_or(*address)),
        };
        let frames: Vec<FrameId> =
            module.frames(address).into_iter().map(|frame| self.intern(frame, profile)).collect();
        match frames[..] {
            [] => {
                let file = module.library.name().trim_matches(['[', ']']);
                let library = Some(module.library.clone());
                let mark = Frame { library, ..Frame::new(format!("[{file}]"), Kind::Native) };
                self.unnamed(mark, Unnamed::NoSymbol(file.into()), profile)
            }
            [only] => Named::One(only),
            _ => Named::Several(frames.into()),
        }
    }

    fn resolve(&mut self, id: PlaceId, profile: &mut Profile) -> Named {
        let pending = &self.pending[id.0 as usize];
        if let Some(named) = &pending.named {
            return named.clone();
        }
        let mut named = self.name(&pending.place.clone(), profile);
        if let (Named::Not { .. }, Some(frame)) = (&named, self.pending[id.0 as usize].in_map.take()) {
            named = Named::One(self.intern(*frame, profile));
        }
        self.pending[id.0 as usize].named = Some(named.clone());
        named
    }

    /// Whether [`Self::complete`] would be quick.
    pub fn can_complete(&self, stack: &NamedStack) -> bool {
        let mut places = stack.entries.iter().filter_map(|entry| entry.pending());
        !stack.has_pending || places.all(|id| self.is_ready(&self.pending[id.0 as usize].place))
    }

    /// Replaces the contents of `frames` with the whole stack, root first.
    pub fn complete(&mut self, stack: &NamedStack, profile: &mut Profile, frames: &mut Vec<FrameId>) -> Flaws {
        let mut flaws = stack.flaws;
        frames.clear();
        for entry in &stack.entries {
            match *entry {
                Entry::Frame(frame) => frames.push(frame),
                Entry::Pending(id) | Entry::PendingReversed(id) => match self.resolve(id, profile) {
                    Named::One(frame) => frames.push(frame),
                    Named::Several(several) if *entry == Entry::PendingReversed(id) => {
                        frames.extend(several.iter().rev())
                    }
                    Named::Several(several) => frames.extend_from_slice(&several),
                    Named::Not { mark, reason } => {
                        frames.push(mark);
                        flaws.unnamed.get_or_insert(reason);
                    }
                    Named::Pending(_) => unreachable!("`name` waits for the symbols"),
                },
            }
        }
        // Nothing is missing below a thread's first function.
        if flaws.stop.is_some()
            && let [.., first, mark] = frames[..]
            && profile.frames[mark as usize].name == Frame::TRUNCATED
            && starts_thread(&profile.frames[first as usize].name)
        {
            frames.pop();
            if !frames.contains(&mark) {
                flaws.stop = None;
            }
        }
        frames.reverse();
        flaws
    }

    /// Another profile begins, and no stack from before will be completed.
    pub fn forget_profile(&mut self) {
        self.kernel_frames.clear();
        self.kernel_links.clear();
        self.pending.clear();
        self.kernel.renew();
    }
}
