//! One blob of the code cache: a compiled method with the scopes that are inlined into it, or stubs.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::expiry::Expiry;
use super::layout::{Blobs, Place};
use super::methods::Methods;
use super::stream::Stream;
use crate::core::model::{FrameAddress, Memory, RuntimeFrame, Tier, Timestamp};
use crate::core::unwind::Surroundings;

const MAX_HEADER: usize = 1024;
const MAX_PC_BYTES: u64 = 4 << 20;
const MAX_INLINED: usize = 512;
const PC_DESC: usize = 16;
const FULL_OPTIMISATION: u8 = 4;

/// The part of a blob that only a compiled method has.
pub struct Compiled {
    pub is_native: bool,
    pub verified_entry: u64,
    pub frame_complete: u64,
    /// Where the method's own code ends, and little trampolines and handlers follow.
    pub stubs: u64,
    /// A frame that awaits deoptimisation returns to one of these, and keeps its true pc at this offset.
    pub deopt_handlers: [u64; 2],
    pub original_pc: i32,
    /// Stretches of code in which the frame has been found to be whole, in order.
    whole: RefCell<Vec<Range<u64>>>,
    method: u64,
    tier: Tier,
    /// Offsets into the code, in order, each with the offset of its innermost scope.
    pcs: Vec<(i32, i32)>,
    scopes: u64,
    metadata: u64,
    /// The frames of the scopes that have been read, innermost first.
    frames: RefCell<FxHashMap<u32, Rc<[RuntimeFrame]>>>,
}

pub struct Blob {
    pub start: u64,
    pub code: Range<u64>,
    pub name: String,
    /// In bytes. It is 0 or less where there is no fixed frame.
    pub frame_size: i32,
    pub compiled: Option<Compiled>,
    /// Code was being replaced as it was first read, so the samples from before that may be an unknown forerunner's.
    pub may_be_newer_than_batch: bool,
    identity: Identity,
    read_at: Timestamp,
    /// `None` once it is known to be gone.
    checked_at: Cell<Option<Timestamp>>,
}

/// Whether its block is in use, its name, its size and the number of its compilation.
type Identity = (u8, u64, i32, i32);

/// It takes one system call, as it is most of what is read of a warm JVM.
fn identity(start: u64, layout: &Blobs, memory: &dyn Memory) -> Option<Identity> {
    let at = |field: u64| layout.header_size.saturating_add(field) as usize;
    let mut bytes = [0; MAX_HEADER];
    let bytes = bytes.get_mut(..at(layout.compile_id.max(layout.name).max(layout.size)).checked_add(8)?)?;
    memory.read_once(start.wrapping_sub(layout.header_size), bytes)?;
    let word = |field| bytes[at(field)..].first_chunk().map_or(0, |word| u64::from_le_bytes(*word));
    Some((
        *bytes.get(layout.used as usize)?,
        word(layout.name),
        word(layout.size) as i32,
        word(layout.compile_id) as i32,
    ))
}

/// The innermost scope of the byte at `offset`. A description holds for the code that leads up to its own offset.
fn scope_at(pcs: &[(i32, i32)], offset: i32) -> u32 {
    pcs.get(pcs.partition_point(|(end, _)| *end <= offset)).map_or(0, |(_, scope)| (*scope).max(0) as u32)
}

impl Blob {
    /// The blob in the block at `block`, if `pc` is in its code.
    pub fn read(block: u64, pc: u64, layout: &Blobs, around: &Surroundings<'_>) -> Option<Self> {
        let (memory, start) = (around.memory, block.checked_add(layout.header_size)?);
        let identity @ (1, name, size, _) = identity(start, layout, memory)? else { return None };
        let code = layout.code.read(memory, start, 0)?..start.checked_add(size.try_into().ok()?)?;
        if !code.contains(&pc) || code.start < start {
            return None;
        }
        let name = layout.usual_name(start, memory).map(str::to_owned).or_else(|| memory.c_string(name))?;
        let compiled = match name.as_str() {
            "nmethod" | "native nmethod" => Some(Compiled::read(start, code.start, name != "nmethod", layout, memory)?),
            _ => None,
        };
        let frame_size = memory.int(start, layout.frame_size)?.checked_mul(8)?;
        let checked_at = Cell::new(Some(around.memory_time));
        Some(Self {
            start,
            code,
            name,
            frame_size,
            compiled,
            may_be_newer_than_batch: false,
            identity,
            read_at: around.memory_time,
            checked_at,
        })
    }

    /// When it was last found in its place, which is checked anew if that has expired. `None` if it is gone.
    #[inline]
    pub fn check(&self, expiry: Expiry, layout: &Blobs, around: &Surroundings<'_>) -> Option<Timestamp> {
        if !expiry.holds(self.checked_at.get()?, around.time) {
            self.checked_at.set(self.is_in_place(layout, around.memory).then_some(around.memory_time));
        }
        self.checked_at.get()
    }

    /// If the memory cannot be read, the process has ended, and what we know of it is the last word.
    pub fn is_in_place(&self, layout: &Blobs, memory: &dyn Memory) -> bool {
        identity(self.start, layout, memory).is_none_or(|identity| identity == self.identity)
    }

    /// A return address must be one of its call sites, but any pc fits whatever code is there.
    pub fn can_name(&self, address: FrameAddress, time: Timestamp) -> bool {
        !self.may_be_newer_than_batch || time > self.read_at || matches!(address, FrameAddress::Return(_))
    }

    pub fn mark_gone(&self) {
        self.checked_at.set(None);
    }

    /// Whether the VM has described the frame at this very pc, as it does after each call of Java or of the VM.
    pub fn is_call_site(&self, pc: u64) -> bool {
        let (Some(compiled), Some(offset)) = (&self.compiled, self.offset(pc)) else { return false };
        compiled.pcs.binary_search_by_key(&offset, |(pc, _)| *pc).is_ok_and(|index| compiled.pcs[index].1 > 0)
    }

    fn offset(&self, pc: u64) -> Option<i32> {
        pc.checked_sub(self.code.start)?.try_into().ok()
    }

    pub fn scope_of(&self, address: FrameAddress) -> Option<u32> {
        Some(scope_at(&self.compiled.as_ref()?.pcs, self.offset(address.inside().max(self.code.start))?))
    }

    /// What [`Self::read_frames`] has already found for this scope.
    pub fn known_frames(&self, scope: u32) -> Option<Rc<[RuntimeFrame]>> {
        self.compiled.as_ref()?.frames.borrow().get(&scope).cloned()
    }

    /// The methods that are active in a scope of a compiled method, innermost first.
    pub fn read_frames(
        &self,
        scope: u32,
        methods: &mut Methods,
        around: &Surroundings<'_>,
    ) -> Option<Rc<[RuntimeFrame]>> {
        self.scope(scope, 0, methods, around)
    }

    /// A scope is the offset of its caller's scope, an index into the metadata and a bytecode index, the last two
    /// plus one. Offset 0 stands for none.
    fn scope(
        &self,
        scope: u32,
        depth: usize,
        methods: &mut Methods,
        around: &Surroundings<'_>,
    ) -> Option<Rc<[RuntimeFrame]>> {
        if depth >= MAX_INLINED {
            return None;
        }
        if let Some(frames) = self.known_frames(scope) {
            return Some(frames);
        }
        let compiled = self.compiled.as_ref()?;
        let (mut caller, mut method, mut bci) = (0, compiled.method, 0);
        if scope != 0 {
            let mut bytes = [0; 15];
            around.memory.read(compiled.scopes.wrapping_add(scope.into()), &mut bytes)?;
            let mut stream = Stream::new(&bytes, methods.number_bias());
            caller = stream.unsigned().filter(|caller| *caller < scope)?;
            method = around.memory.word(compiled.metadata, 8 * u64::from(stream.unsigned()?.checked_sub(1)?))?;
            bci = (stream.unsigned()? as i32).wrapping_sub(1);
        }
        let function = methods.get_kept(method, self.read_at, around)?.function;
        let frames: Rc<[RuntimeFrame]> = if caller == 0 {
            // Scopes that end in another method were read while the blob was being replaced.
            methods.get_kept(compiled.method, self.read_at, around).filter(|root| root.function == function)?;
            [methods.frame_at(function, bci, compiled.tier)].into()
        } else {
            let callers = self.scope(caller, depth + 1, methods, around).filter(|frames| frames.len() < MAX_INLINED)?;
            [methods.frame_at(function, bci, Tier::Inlined)].iter().chain(&*callers).copied().collect()
        };
        compiled.frames.borrow_mut().insert(scope, frames.clone());
        Some(frames)
    }
}

impl Compiled {
    fn read(start: u64, code: u64, is_native: bool, layout: &Blobs, memory: &dyn Memory) -> Option<Self> {
        let place = |place: Place| place.read(memory, start, code);
        let size = if is_native { 0 } else { place(layout.pcs_end)?.checked_sub(place(layout.pcs)?)? };
        let pcs = memory.bytes(place(layout.pcs)?, Some(size).filter(|size| *size <= MAX_PC_BYTES)? as usize)?;
        let int = |bytes: &[u8]| bytes.first_chunk().map_or(0, |bytes| i32::from_le_bytes(*bytes));
        let level = memory.u8(start.wrapping_add(layout.level))?;
        // This field is an `int` or a `short`, and its value fits the latter.
        let frame_complete = memory.short(start, layout.frame_complete)? as i16;
        Some(Self {
            is_native,
            verified_entry: place(layout.verified_entry)?,
            frame_complete: code.wrapping_add_signed(frame_complete.into()),
            stubs: if is_native { u64::MAX } else { place(layout.stubs)? },
            deopt_handlers: if is_native {
                [0; 2]
            } else {
                [place(layout.deopt_handlers[0])?, place(layout.deopt_handlers[1])?]
            },
            original_pc: memory.int(start, layout.original_pc)?,
            whole: RefCell::default(),
            method: memory.word(start, layout.method)?,
            tier: if is_native || level == FULL_OPTIMISATION { Tier::Optimised } else { Tier::Baseline },
            pcs: pcs.chunks_exact(PC_DESC).map(|desc| (int(desc), int(&desc[4..]))).collect(),
            scopes: place(layout.scopes)?,
            metadata: place(layout.metadata)?,
            frames: RefCell::default(),
        })
    }

    /// The first stretch that ends after `pc`, of those in which the frame is known to be whole.
    pub fn next_whole(&self, pc: u64) -> Option<Range<u64>> {
        let whole = self.whole.borrow();
        whole.get(whole.partition_point(|stretch| stretch.end <= pc)).cloned()
    }

    pub fn add_whole(&self, stretch: Range<u64>) {
        let mut whole = self.whole.borrow_mut();
        let first = whole.partition_point(|known| known.end < stretch.start);
        let touched = first..first + whole[first..].iter().take_while(|known| known.start <= stretch.end).count();
        let merged = whole[touched.clone()]
            .iter()
            .fold(stretch, |all, known| all.start.min(known.start)..all.end.max(known.end));
        whole.splice(touched, [merged]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_that_may_be_newer_than_a_sample_does_not_name_its_pc() {
        let [earlier, read_at, later] = [1, 2, 3].map(Timestamp::from_nanos);
        let mut blob = Blob {
            start: 0,
            code: 16..64,
            name: "nmethod".into(),
            frame_size: 32,
            compiled: None,
            may_be_newer_than_batch: false,
            identity: Identity::default(),
            read_at,
            checked_at: Cell::new(Some(read_at)),
        };
        let (pc, return_address) = (FrameAddress::Interrupted(20), FrameAddress::Return(20));
        assert!(blob.can_name(pc, earlier));
        blob.may_be_newer_than_batch = true;
        assert!(!blob.can_name(pc, earlier));
        assert!(blob.can_name(pc, later) && blob.can_name(return_address, earlier));
    }

    #[test]
    fn a_timer_s_pc_belongs_to_the_instruction_before_it() {
        // An inlined division ends at offset 20, and its caller's code follows up to 30.
        let (inlined, caller, pcs) = (7, 3, [(10, 3), (20, 7), (30, 3)]);
        let scope = |address: FrameAddress| scope_at(&pcs, address.inside() as i32);
        assert_eq!(scope(FrameAddress::Interrupted(20).due_to(true)), inlined);
        assert_eq!(scope(FrameAddress::Interrupted(10).due_to(true)), caller);
        // A page fault stops at its own instruction.
        assert_eq!(scope(FrameAddress::Interrupted(20).due_to(false)), caller);
        assert_eq!(scope(FrameAddress::Interrupted(10).due_to(false)), inlined);
    }
}
