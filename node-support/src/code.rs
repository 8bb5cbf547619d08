//! From a pc to the functions that are inlined there, and to the place in the source that each has come to.
//!
//! ```text
//! pc -> header of its instructions -> Code -> positions
//!                                         `-> deoptimisation data -> the function, and the inlined calls
//! ```
//!
//! The header is found by a search from the pc down, since a function's own pointer to its code misses what it has entered
//! by on-stack replacement, or has left by deoptimisation. The code is read after the sample, so it counts only if it is
//! that of the frame's function.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use stackweave_limits::Cache;

use crate::Function;
use crate::code_layout::Header;
pub use crate::code_layout::{BYTECODE_SIZES_SYMBOL, CodeLayout};
use crate::frames::Reader;
use crate::heap::{Heap, Read, integer, is_pointer};
use crate::maglev;
use crate::positions::{Position, Positions};
use crate::safepoints::{Exits, Format, Table};
use crate::script::Script;

const PAGE: u64 = 4096;
const CODE_ALIGNMENT: u64 = 32;
const MAX_SEARCHED_PAGES: u64 = 128;
/// Nanoseconds for which a page that has led to no code is not searched again.
const PAUSE_AFTER_FAILURE: u64 = 1_000_000_000;
const MAX_TABLE: usize = 4 << 20;
const MAX_CODES: usize = 1 << 14;
const MAX_INLINED: usize = 1 << 10;
const MAX_DEPTH: usize = 64;
/// An array has its length at 8, and its elements from here.
const ELEMENTS: u64 = 16;
const WEAK_BIT: u64 = 2;
const KIND_MASK: u32 = 15;

/// A function, and how far it has come.
pub struct Call {
    /// It may be inlined into the next.
    pub function: Rc<Function>,
    /// A line and a column, both from 1.
    pub place: Option<(u32, u32)>,
}

/// What lies at a pc whose frame tells no function.
pub enum Unframed {
    /// Optimised code that is building its frame or tearing it down.
    Function(Rc<Function>),
    RegularExpression,
}

struct Source {
    function: Rc<Function>,
    script: Rc<Script>,
}

impl Source {
    fn call(&self, position: Option<Position>) -> Call {
        let offset = position.and_then(Position::offset).filter(|offset| *offset <= self.script.length);
        Call { function: self.function.clone(), place: offset.map(|offset| self.script.place(offset)) }
    }
}

struct Inlined {
    source: Source,
    called_at: Position,
}

/// By the offset to which a call returns, the functions that make it, innermost first.
type CallSites = BTreeMap<u32, Vec<Call>>;

enum Body {
    Optimised {
        source: Source,
        positions: Positions,
        inlined: Vec<Option<Inlined>>,
        /// Of Maglev's code. They count before its positions.
        call_sites: CallSites,
        exits: Exits,
        has_had_frame: bool,
    },
    /// Its positions are read when they are first wanted.
    Baseline {
        bytecode: u64,
        lengths: u64,
        positions: Option<Positions>,
    },
    RegularExpression,
    Other,
}

struct Code {
    end: u64,
    /// The first words of its header, and when they were last seen there.
    header: [u8; 32],
    checked: u64,
    body: Body,
}

/// The memory of a process, no byte of which is older than `time`, in nanoseconds.
#[derive(Clone, Copy)]
pub struct Snapshot<'a> {
    /// Reads it.
    pub read: Read<'a>,
    /// What has been checked at one time is not checked again.
    pub time: u64,
}

/// The code of one process.
pub struct Codes {
    layout: CodeLayout,
    header_map: Option<u64>,
    /// By the start of their instructions.
    known: BTreeMap<u64, Code>,
    /// By page, when it has last led to none.
    failures: Cache<u64, u64, MAX_CODES>,
    /// By the address of the bytecode, with its function.
    of_bytecode: Cache<u64, (Rc<Function>, Rc<Positions>), MAX_CODES>,
}

fn element(heap: Heap<'_>, array: u64, index: u64) -> Option<u64> {
    u64::try_from(integer(heap.field(array, 8)?)?).ok().filter(|length| index < *length)?;
    heap.field(array, ELEMENTS + 8 * index)
}

/// Of a byte array, or with another `start` of bytecode.
fn bytes(heap: Heap<'_>, array: u64, start: u64) -> Option<Vec<u8>> {
    let mut bytes =
        vec![0; usize::try_from(integer(heap.field(array, 8)?)?).ok().filter(|length| *length <= MAX_TABLE)?];
    (heap.read)((array - 1).wrapping_add(start), &mut bytes).map(|()| bytes)
}

impl Codes {
    /// It knows none yet.
    pub fn new(layout: CodeLayout) -> Self {
        Self {
            layout,
            header_map: None,
            known: BTreeMap::new(),
            failures: Cache::default(),
            of_bytecode: Cache::default(),
        }
    }

    /// As it was given.
    pub fn layout(&self) -> &CodeLayout {
        &self.layout
    }

    /// The `Code` and the instructions of what may be a header with this first word.
    fn code_with_header(&mut self, heap: Heap<'_>, header: u64, map: u64) -> Option<(u64, Range<u64>)> {
        let is_header = self.header_map.map_or_else(
            || is_pointer(map) && heap.kind(header | 1) == Some(self.layout.header_type),
            |known| known == map,
        );
        let start = header.checked_add(self.layout.header_size).filter(|_| is_header)?;
        let code = match self.layout.header {
            Header::Code => header | 1,
            Header::Stream { start: field } => {
                heap.field(header | 1, 8).filter(|code| heap.field(*code, field) == Some(start))?
            }
        };
        self.header_map = Some(map);
        Some((code, start..start.checked_add(heap.half(code, self.layout.size)?.into())?))
    }

    fn search(&mut self, heap: Heap<'_>, pc: u64) -> Option<(u64, Range<u64>)> {
        let last = (pc - pc % CODE_ALIGNMENT).checked_sub(self.layout.header_size)?;
        let mut words = [0; PAGE as usize];
        for page in (0..MAX_SEARCHED_PAGES).map_while(|back| (last / PAGE).checked_sub(back)) {
            (heap.read)(page * PAGE, &mut words)?;
            for (word, header) in
                words.as_chunks().0.iter().enumerate().map(|(index, word)| (word, page * PAGE + 8 * index as u64)).rev()
            {
                if header <= last
                    && (last - header).is_multiple_of(CODE_ALIGNMENT)
                    && let Some(found) = self.code_with_header(heap, header, u64::from_le_bytes(*word))
                {
                    return Some(found).filter(|(_, instructions)| instructions.contains(&pc));
                }
            }
        }
        None
    }

    fn source(&self, reader: &mut Reader, heap: Heap<'_>, literal: u64) -> Option<Source> {
        let mut shared = literal & !WEAK_BIT;
        if self.layout.wrapper_type.is_some() && heap.kind(shared) == self.layout.wrapper_type {
            shared = heap.field(shared, 8)?;
        }
        let function = reader.function(heap, shared)?;
        Some(Source { script: reader.script_of(&function)?, function })
    }

    /// An `InliningPosition` is a position, and an index among the literals, or -1 where the function is inlined into itself.
    fn optimised(
        &self,
        reader: &mut Reader,
        heap: Heap<'_>,
        data: u64,
        table: u64,
        call_sites: CallSites,
        safepoints: Table,
    ) -> Option<Body> {
        let (own, literals) = (element(heap, data, self.layout.shared)?, element(heap, data, self.layout.literals)?);
        let mut inlined = Vec::new();
        for entry in bytes(heap, element(heap, data, self.layout.inlined)?, ELEMENTS)?
            .as_chunks::<16>()
            .0
            .iter()
            .take(MAX_INLINED)
        {
            let entry = u128::from_le_bytes(*entry);
            let literal = u64::try_from((entry >> 64) as i32).map_or(Some(own), |index| element(heap, literals, index));
            let source = literal.and_then(|literal| self.source(reader, heap, literal));
            inlined.push(source.map(|source| Inlined { source, called_at: Position(entry as u64) }));
        }
        let positions = Positions::decode(&bytes(heap, table, ELEMENTS).unwrap_or_default(), self.layout.distances);
        // Where it cannot be read, any place may be an exit.
        let first_exit =
            element(heap, data, self.layout.exits).and_then(integer).and_then(|offset| u32::try_from(offset).ok());
        Some(Body::Optimised {
            source: self.source(reader, heap, own)?,
            positions,
            inlined,
            call_sites,
            exits: Exits::new(first_exit.unwrap_or(0), safepoints),
            has_had_frame: false,
        })
    }

    /// Of Maglev's code that has the deoptimisation data `data`.
    fn call_sites(&mut self, reader: &mut Reader, heap: Heap<'_>, data: u64, safepoints: Table) -> Option<CallSites> {
        let translations = bytes(heap, element(heap, data, maglev::TRANSLATIONS)?, ELEMENTS)?;
        let (literals, bytecodes) =
            (element(heap, data, self.layout.literals)?, element(heap, data, maglev::BYTECODES)?);
        let mut read_function = |frame: &maglev::Frame| {
            let source = self.source(reader, heap, element(heap, literals, frame.function)?)?;
            let positions = self.positions_of(heap, element(heap, bytecodes, frame.bytecode)?, &source.function);
            Some((source, positions))
        };
        // The same few functions stand at every safepoint.
        let mut functions = BTreeMap::new();
        let mut call_of = |frame: &maglev::Frame| {
            let (source, positions) =
                functions.entry((frame.function, frame.bytecode)).or_insert_with(|| read_function(frame)).as_ref()?;
            Some(source.call(positions.as_ref().zip(frame.offset).and_then(|(positions, offset)| positions.at(offset))))
        };
        let mut sites = CallSites::new();
        for safepoint in safepoints.read(heap.read)? {
            let start =
                usize::try_from(integer(element(heap, data, maglev::translation_of(safepoint.point))?)?).ok()?;
            if let Some(frames) = maglev::frames(&translations, start).filter(|frames| frames.len() <= MAX_DEPTH)
                && let Some(calls) = frames.iter().rev().map(&mut call_of).collect()
            {
                sites.insert(safepoint.returns_to, calls);
            }
        }
        Some(sites)
    }

    fn header(&self, heap: Heap<'_>, start: u64) -> Option<[u8; 32]> {
        let mut header = [0; 32];
        (heap.read)(
            start.checked_sub(self.layout.header_size)?,
            &mut header[..self.layout.header_size.min(32) as usize],
        )?;
        Some(header)
    }

    /// Reads the code at a pc anew, and returns its start.
    fn read(&mut self, reader: &mut Reader, memory: Snapshot<'_>, pc: u64) -> Option<u64> {
        if self.failures.get(&(pc / PAGE)).is_some_and(|time| memory.time < time + PAUSE_AFTER_FAILURE) {
            return None;
        }
        let layout = reader.layout().clone();
        let heap = Heap { read: memory.read, layout: &layout };
        let Some((code, instructions)) = self.search(heap, pc) else {
            self.failures.insert(pc / PAGE, memory.time);
            return None;
        };
        let (data, table) = (heap.field(code, self.layout.deoptimisation)?, heap.field(code, self.layout.positions)?);
        let body = match heap.half(code, self.layout.flags)? & KIND_MASK {
            kind if kind == self.layout.regexp_kind => Body::RegularExpression,
            kind if kind == self.layout.baseline_kind => {
                // With `--interpreted-frames-native-stack` it is an `InterpreterData`, whose first field is the bytecode.
                let bytecode = if heap.kind(data)? == layout.bytecode_type { data } else { heap.field(data, 8)? };
                Body::Baseline { bytecode, lengths: table, positions: None }
            }
            kind if kind > self.layout.baseline_kind => {
                let mut safepoints = Table { address: instructions.end, format: self.layout.turbofan_safepoints };
                let mut call_sites = CallSites::new();
                if Some(kind) == self.layout.maglev_kind {
                    safepoints.format = Format::MAGLEV;
                    call_sites = self.call_sites(reader, heap, data, safepoints).unwrap_or_default();
                }
                self.optimised(reader, heap, data, table, call_sites, safepoints).unwrap_or(Body::Other)
            }
            _ => Body::Other,
        };
        while let Some((&start, _)) =
            self.known.range(..instructions.end).next_back().filter(|(_, old)| old.end > instructions.start)
        {
            self.known.remove(&start);
        }
        if self.known.len() >= MAX_CODES {
            self.known.clear();
        }
        let header = self.header(heap, instructions.start)?;
        self.known.insert(instructions.start, Code { end: instructions.end, header, checked: memory.time, body });
        Some(instructions.start)
    }

    /// The start of the code at a pc.
    fn find(&mut self, reader: &mut Reader, memory: Snapshot<'_>, pc: u64) -> Option<u64> {
        if let Some((&start, known)) = self.known.range(..=pc).next_back().filter(|(_, known)| pc < known.end) {
            let heap = Heap { read: memory.read, layout: reader.layout() };
            // Where the memory cannot be read, the process has ended.
            if known.checked == memory.time || self.header(heap, start).is_none_or(|header| header == known.header) {
                self.known.get_mut(&start)?.checked = memory.time;
                return Some(start);
            }
        }
        self.read(reader, memory, pc)
    }

    /// The calls at a pc of optimised code, innermost first, of which the last is `function`'s. `None` if the code there is
    /// not that function's.
    pub fn optimised_calls(
        &mut self,
        reader: &mut Reader,
        memory: Snapshot<'_>,
        pc: u64,
        function: &Rc<Function>,
    ) -> Option<Vec<Call>> {
        let mut start = self.find(reader, memory, pc)?;
        if matches!(&self.known[&start].body, Body::Optimised { source, .. } if source.function != *function) {
            start = self.read(reader, memory, pc)?;
        }
        let Body::Optimised { source, positions, inlined, call_sites, exits, has_had_frame } =
            &mut self.known.get_mut(&start)?.body
        else {
            return None;
        };
        if source.function != *function {
            return None;
        }
        *has_had_frame = true;
        // A caller's pc is the last byte of its call.
        let Some(returns_to) = exits.original_return(memory.read, (pc - start + 1) as u32) else {
            return Some(vec![source.call(None)]);
        };
        if let Some(calls) = call_sites.get(&returns_to)
            && calls.last().is_some_and(|outermost| outermost.function == *function)
        {
            return Some(
                calls.iter().map(|call| Call { function: call.function.clone(), place: call.place }).collect(),
            );
        }
        let (mut calls, mut position) = (Vec::new(), positions.at(returns_to.saturating_sub(1)));
        while let Some(index) = position.and_then(Position::inlining) {
            let callee = inlined.get(index)?.as_ref().filter(|_| calls.len() < MAX_DEPTH)?;
            calls.push(callee.source.call(position));
            position = Some(callee.called_at);
        }
        calls.push(source.call(position));
        Some(calls)
    }

    fn positions_of(&mut self, heap: Heap<'_>, bytecode: u64, function: &Rc<Function>) -> Option<Rc<Positions>> {
        if let Some((_, known)) = self.of_bytecode.get(&bytecode).filter(|(owner, _)| Rc::ptr_eq(owner, function)) {
            return Some(known.clone());
        }
        heap.kind(bytecode).filter(|kind| *kind == heap.layout.bytecode_type)?;
        let table = bytes(heap, heap.field(bytecode, self.layout.bytecode_positions)?, ELEMENTS)?;
        let positions = Rc::new(Positions::decode(&table, self.layout.distances));
        self.of_bytecode.insert(bytecode, (function.clone(), positions.clone()));
        Some(positions)
    }

    fn baseline_position(&mut self, heap: Heap<'_>, start: u64, pc: u64, of_bytecode: &Positions) -> Option<Position> {
        let Body::Baseline { bytecode, lengths, positions } = &mut self.known.get_mut(&start)?.body else {
            return None;
        };
        let read = || {
            let (lengths, bytecode) =
                (bytes(heap, *lengths, ELEMENTS)?, bytes(heap, *bytecode, self.layout.bytecode_data)?);
            of_bytecode.for_baseline(&lengths, &bytecode, &self.layout.bytecode_sizes)
        };
        positions.get_or_insert_with(|| read().unwrap_or_default()).at((pc - start) as u32)
    }

    /// How far a frame of `function` has come that has `bytecode`. `position` is the word in the slot that
    /// [`CodeLayout::frame_position`] names, and `pc` is given if it is in generated code.
    pub fn unoptimised_place(
        &mut self,
        reader: &mut Reader,
        memory: Snapshot<'_>,
        function: &Rc<Function>,
        [bytecode, position]: [u64; 2],
        pc: Option<u64>,
    ) -> Option<(u32, u32)> {
        let layout = reader.layout().clone();
        let heap = Heap { read: memory.read, layout: &layout };
        let of_bytecode = self.positions_of(heap, bytecode, function)?;
        let position = match integer(position) {
            // It counts from the tagged pointer. A baseline frame has a pointer there.
            Some(offset) => {
                of_bytecode.at(u32::try_from(offset).ok()?.checked_sub(self.layout.bytecode_data as u32 - 1)?)
            }
            None => {
                let start = self.find(reader, memory, pc?)?;
                let is_own = matches!(self.known[&start].body, Body::Baseline { bytecode: own, .. } if own == bytecode);
                if is_own { self.baseline_position(heap, start, pc?, &of_bytecode) } else { None }
            }
        };
        Source { function: function.clone(), script: reader.script_of(function)? }.call(position).place
    }

    /// No frame vouches for such code, so a function counts only if it had the same code before the sample and after it.
    pub fn unframed(&mut self, reader: &mut Reader, memory: Snapshot<'_>, pc: u64) -> Option<Unframed> {
        let start = self.find(reader, memory, pc)?;
        match &self.known[&start].body {
            Body::RegularExpression => Some(Unframed::RegularExpression),
            Body::Optimised { source, has_had_frame: true, .. } => {
                let (before, layout) = (source.function.clone(), reader.layout().clone());
                let heap = Heap { read: memory.read, layout: &layout };
                let header = start - self.layout.header_size;
                let (code, _) = self.code_with_header(heap, header, heap.field(header | 1, 0)?)?;
                let own = element(heap, heap.field(code, self.layout.deoptimisation)?, self.layout.shared)?;
                (self.source(reader, heap, own)?.function == before).then_some(Unframed::Function(before))
            }
            _ => None,
        }
    }
}
