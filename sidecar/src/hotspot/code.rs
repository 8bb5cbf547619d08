//! The code cache: which blob holds an address, and which methods are active there.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::layout::{self, Blobs, Layout};
use super::methods::Methods;
use super::stream::Stream;
use super::structs::Structs;
use crate::target::{MILLISECOND, Memory, SECOND};
use crate::unwind::x86_64::Caller;
use crate::unwind::{FrameAddress, RuntimeFrame, Surroundings, Tier};

/// Code is freed and its place used again, so a blob's identity is checked after this long.
const LIFETIME: u64 = 100 * MILLISECOND;
const MAX_SITES: usize = 1 << 16;
const MAX_BLOBS: usize = 1 << 14;
const MAX_FUNCTIONS: usize = 1 << 16;
const MAX_STUBS: usize = 4096;
const MAX_PC_BYTES: u64 = 4 << 20;
const PC_DESC: usize = 16;
const FREE_SEGMENT: u8 = 0xff;
const FULL_OPTIMISATION: u8 = 4;

struct Heap {
    range: Range<u64>,
    /// A byte for each segment, which tells how many segments to go back towards the start of its block.
    segment_map: u64,
    shift: u32,
}

/// Where the VM's generated code lies. It stays put for the VM's life.
pub struct Places {
    heaps: Vec<Heap>,
    pub all: Range<u64>,
    pub interpreter: Range<u64>,
    /// Where a Java method returns to when native code has called it.
    pub call_stub_return: u64,
}

impl Places {
    /// `None` until the VM has generated its interpreter.
    pub fn read(structs: &Structs, memory: &dyn Memory) -> Option<Self> {
        let field = |object: u64, name: &str| Some(object.wrapping_add(structs.find(name)?));
        let heap = |heap: u64| {
            let bound = |space, name| memory.u64(field(field(heap, space)?, name)?);
            let (start, end) = (
                bound("CodeHeap::_memory", "VirtualSpace::_low")?,
                bound("CodeHeap::_memory", "VirtualSpace::_high_boundary")?,
            );
            let shift =
                memory.i32(field(heap, "CodeHeap::_log2_segment_size")?).filter(|shift| (4..16).contains(shift))?;
            Some(Heap {
                range: start..end,
                segment_map: bound("CodeHeap::_segmap", "VirtualSpace::_low")?,
                shift: shift as u32,
            })
        };
        let queue = memory.u64(structs.find("AbstractInterpreter::_code")?)?;
        let start = memory.u64(field(queue, "StubQueue::_stub_buffer")?).filter(|start| *start != 0)?;
        let size = memory.i32(field(queue, "StubQueue::_buffer_limit")?)?;
        let used = memory.i32(field(queue, "StubQueue::_queue_end")?)?;
        let call_stub_return =
            memory.u64(structs.find("StubRoutines::_call_stub_return_address")?).filter(|at| *at != 0)?;
        // The first thread joins the list once the interpreter is whole, and has given back the room that it left.
        memory.i32(structs.find("Threads::_number_of_threads")?).filter(|threads| *threads > 0 && used > 0)?;
        let heaps: Vec<Heap> = layout::code_heaps(structs, memory)?.into_iter().map(heap).collect::<Option<_>>()?;
        let all = heaps.iter().map(|heap| heap.range.start).min()?..heaps.iter().map(|heap| heap.range.end).max()?;
        Some(Self { heaps, all, interpreter: start..start.checked_add(size.try_into().ok()?)?, call_stub_return })
    }
}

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
    method: u64,
    tier: Tier,
    /// Offsets into the code, in order, each with the offset of its innermost scope.
    pcs: Vec<(i32, i32)>,
    scopes: u64,
    metadata: u64,
}

pub struct Blob {
    start: u64,
    pub code: Range<u64>,
    pub name: String,
    /// In bytes. It is 0 or less where there is no fixed frame.
    pub frame_size: i32,
    pub compiled: Option<Compiled>,
    identity: Identity,
    /// 0 once it is known to be gone.
    valid_until: Cell<u64>,
}

type Identity = (u8, u64, i32, i32);

impl Blob {
    /// Whether the VM has described the frame at this very pc, as it does after each call of Java or of the VM.
    pub fn is_call_site(&self, pc: u64) -> bool {
        let (Some(compiled), Some(offset)) = (&self.compiled, self.offset(pc)) else { return false };
        compiled.pcs.binary_search_by_key(&offset, |(pc, _)| *pc).is_ok_and(|index| compiled.pcs[index].1 > 0)
    }

    fn offset(&self, pc: u64) -> Option<i32> {
        pc.checked_sub(self.code.start)?.try_into().ok()
    }
}

/// What is known of one address.
pub struct Site {
    pub blob: Rc<Blob>,
    pub is_call_site: bool,
    /// Innermost first.
    pub frames: Vec<RuntimeFrame>,
    /// The ways to its caller, for a frame that may not have its usual shape.
    pub callers: OnceCell<Vec<Caller>>,
}

pub struct CodeCache {
    pub places: Places,
    pub methods: Methods,
    layout: Blobs,
    blobs: BTreeMap<u64, Rc<Blob>>,
    sites: FxHashMap<FrameAddress, Rc<Site>>,
    /// The head of the VM's list of stubs, if it has a symbol, and the layout of an element.
    stub_list: Option<(u64, [u64; 3])>,
    stubs: Vec<(Range<u64>, u64)>,
    stubs_valid_until: u64,
}

impl CodeCache {
    pub fn new(places: Places, layout: &Layout, stub_list: Option<u64>, with_lines: bool) -> Self {
        Self {
            places,
            methods: Methods::new(layout.metadata.clone(), with_lines),
            layout: layout.blobs.clone(),
            blobs: BTreeMap::new(),
            sites: FxHashMap::default(),
            stub_list: stub_list.map(|head| (head, layout.stub_description)),
            stubs: Vec::new(),
            stubs_valid_until: 0,
        }
    }

    pub fn contains(&self, address: u64) -> bool {
        self.places.all.contains(&address)
    }

    pub fn shed(&mut self) {
        if self.methods.count() > MAX_FUNCTIONS {
            self.sites.clear();
            self.methods.clear();
        }
    }

    fn identity(&self, start: u64, memory: &dyn Memory) -> Option<Identity> {
        let (layout, block) = (&self.layout, start.wrapping_sub(self.layout.header_size));
        let (name, size) = (memory.word(start, layout.name)?, memory.int(start, layout.size)?);
        Some((
            memory.u8(block.wrapping_add(layout.used))?,
            name,
            size,
            memory.int(start, layout.compile_id).unwrap_or(0),
        ))
    }

    /// If the memory cannot be read, the process has ended, and what we know of it is the last word.
    fn is_valid(&self, blob: &Blob, around: &Surroundings<'_>) -> bool {
        if (1..=around.time).contains(&blob.valid_until.get()) {
            let same = self.identity(blob.start, around.memory).is_none_or(|identity| identity == blob.identity);
            blob.valid_until.set(if same { around.time + LIFETIME } else { 0 });
        }
        blob.valid_until.get() != 0
    }

    fn blob(&mut self, pc: u64, around: &Surroundings<'_>) -> Option<Rc<Blob>> {
        let known = self.blobs.range(..=pc).next_back().map(|(_, blob)| blob).filter(|blob| blob.code.contains(&pc));
        if let Some(blob) = known.filter(|blob| self.is_valid(blob, around)) {
            return Some(blob.clone());
        }
        let blob = Rc::new(self.read_blob(pc, around)?);
        if self.blobs.len() >= MAX_BLOBS {
            self.blobs.clear();
            self.sites.clear();
        }
        while let Some((&start, _)) =
            self.blobs.range(..blob.code.end).next_back().filter(|(_, old)| old.code.end > blob.start)
        {
            self.blobs.remove(&start).into_iter().for_each(|old| old.valid_until.set(0));
        }
        self.blobs.insert(blob.start, blob.clone());
        Some(blob)
    }

    fn read_blob(&self, pc: u64, around: &Surroundings<'_>) -> Option<Blob> {
        let (memory, layout) = (around.memory, &self.layout);
        let heap = self.places.heaps.iter().find(|heap| heap.range.contains(&pc))?;
        let mut segment = (pc - heap.range.start) >> heap.shift;
        for _ in 0..1 << 14 {
            match memory.u8(heap.segment_map.wrapping_add(segment))? {
                0 => break,
                FREE_SEGMENT => return None,
                back => segment = segment.checked_sub(back.into())?,
            }
        }
        let start = (heap.range.start + (segment << heap.shift)).checked_add(layout.header_size)?;
        let identity @ (1, name, size, _) = self.identity(start, memory)? else { return None };
        let code = layout.code.read(memory, start, 0)?..start.checked_add(size.try_into().ok()?)?;
        let name = memory.c_string(name).filter(|_| code.contains(&pc) && code.start >= start)?;
        let is_method = matches!(name.as_str(), "nmethod" | "native nmethod");
        let compiled =
            if is_method { Some(self.read_compiled(start, code.start, name != "nmethod", memory)?) } else { None };
        let frame_size = memory.int(start, layout.frame_size)?.checked_mul(8)?;
        Some(Blob { start, code, name, frame_size, compiled, identity, valid_until: Cell::new(around.time + LIFETIME) })
    }

    fn read_compiled(&self, start: u64, code: u64, is_native: bool, memory: &dyn Memory) -> Option<Compiled> {
        let (layout, place) = (&self.layout, |place: layout::Place| place.read(memory, start, code));
        let size = if is_native { 0 } else { place(layout.pcs_end)?.checked_sub(place(layout.pcs)?)? };
        let pcs = memory.bytes(place(layout.pcs)?, Some(size).filter(|size| *size <= MAX_PC_BYTES)? as usize)?;
        let int = |bytes: &[u8]| bytes.first_chunk().map_or(0, |bytes| i32::from_le_bytes(*bytes));
        let level = memory.u8(start.wrapping_add(layout.level))?;
        // This field is an `int` or a `short`, and its value fits the latter.
        let frame_complete = memory.short(start, layout.frame_complete)? as i16;
        Some(Compiled {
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
            method: memory.word(start, layout.method)?,
            tier: if is_native || level == FULL_OPTIMISATION { Tier::Optimised } else { Tier::Baseline },
            pcs: pcs.chunks_exact(PC_DESC).map(|desc| (int(desc), int(&desc[4..]))).collect(),
            scopes: place(layout.scopes)?,
            metadata: place(layout.metadata)?,
        })
    }

    pub fn site(&mut self, address: FrameAddress, around: &Surroundings<'_>) -> Option<Rc<Site>> {
        if let Some(site) = self.sites.get(&address).filter(|site| self.is_valid(&site.blob, around)) {
            return Some(site.clone());
        }
        let (FrameAddress::Interrupted(pc) | FrameAddress::Return(pc)) = address;
        let blob = self.blob(pc, around)?;
        let frames = match &blob.compiled {
            Some(compiled) => self.scopes(compiled, blob.offset(address.inside().wrapping_add(1))?, around)?,
            None => vec![self.name_stub(pc, &blob, around)],
        };
        let is_call_site = address == FrameAddress::Return(pc) && blob.is_call_site(pc);
        let site = Rc::new(Site { blob, is_call_site, frames, callers: OnceCell::new() });
        if self.sites.len() >= MAX_SITES {
            // Return addresses recur, while most interrupted pcs never do.
            self.sites.retain(|_, site| site.is_call_site && site.blob.valid_until.get() + 10 * SECOND > around.time);
            if self.sites.len() >= MAX_SITES * 3 / 4 {
                self.sites.clear();
            }
        }
        self.sites.insert(address, site.clone());
        Some(site)
    }

    /// A description holds for the code that leads up to its offset. A scope is the offset of its caller's scope,
    /// an index into the metadata and a bytecode index, the last two plus one.
    fn scopes(&mut self, compiled: &Compiled, offset: i32, around: &Surroundings<'_>) -> Option<Vec<RuntimeFrame>> {
        let next = compiled.pcs.get(compiled.pcs.partition_point(|(pc, _)| *pc < offset));
        let (mut scope, mut frames) = (next.map_or(0, |(_, scope)| (*scope).max(0) as u32), Vec::new());
        let root = self.methods.get(compiled.method, around)?.function;
        while scope != 0 {
            let bytes = around.memory.bytes(compiled.scopes.wrapping_add(scope.into()), 15)?;
            let mut stream = Stream::new(&bytes, self.methods.number_bias());
            let (caller, index, bci) = (stream.unsigned()?, stream.unsigned()?.checked_sub(1)?, stream.unsigned()?);
            let method = self.methods.get(around.memory.word(compiled.metadata, 8 * u64::from(index))?, around)?;
            let position = self.methods.position((bci as i32).wrapping_sub(1));
            frames.push(RuntimeFrame { function: method.function, position, tier: Tier::Inlined });
            scope = Some(caller).filter(|caller| *caller < scope && frames.len() < 512)?;
        }
        let outer = frames.pop().unwrap_or(RuntimeFrame { function: root, position: 0, tier: Tier::Inlined });
        frames.push(RuntimeFrame { tier: compiled.tier, ..outer });
        // Scopes that end in another method were read while the blob was being replaced.
        (outer.function == root).then_some(frames)
    }

    fn name_stub(&mut self, pc: u64, blob: &Blob, around: &Surroundings<'_>) -> RuntimeFrame {
        let memory = around.memory;
        let find = |stubs: &[(Range<u64>, u64)]| stubs.iter().find(|(range, _)| range.contains(&pc)).map(|stub| stub.1);
        if let Some((head, [name, start, end])) = self.stub_list
            && around.time >= self.stubs_valid_until
            && find(&self.stubs).is_none()
        {
            let stub = |at| Some((memory.word(at, start)?..memory.word(at, end)?, memory.word(at, name)?));
            self.stubs =
                std::iter::successors(memory.u64(head), |at| memory.u64(*at)).take(MAX_STUBS).map_while(stub).collect();
            self.stubs
                .retain(|(range, _)| self.places.all.contains(&range.start) && self.places.all.contains(&range.end));
            self.stubs_valid_until = around.time + SECOND;
        }
        self.methods.stub(find(&self.stubs).and_then(|name| memory.c_string(name)).as_ref().unwrap_or(&blob.name))
    }

    pub fn stub_frame(&mut self, pc: u64, around: &Surroundings<'_>) -> Option<RuntimeFrame> {
        self.blob(pc, around).filter(|blob| blob.compiled.is_none() && !self.places.interpreter.contains(&pc))?;
        self.site(FrameAddress::Interrupted(pc), around)?.frames.first().copied()
    }
}
