//! From a `Method*` to its name, file and lines.

use std::ops::Range;

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;
use stackweave_limits::Cache;
use stackweave_wire::smap::{self, InlinedLine};

use super::expiry::Expiry;
use super::layout::Metadata;
use super::names;
use super::stream::Stream;
use crate::core::model::{Address, Frame, Kind, Memory, RuntimeFrame, RuntimeId, Tier, Timestamp};
use crate::core::unwind::Surroundings;

const MAX_CACHED: usize = 1 << 17;
const MAX_SOURCE_MAPS: usize = 256;
const UTF8_TAG: u8 = 1;
const HAS_LINES: u16 = 1;

#[derive(Default, PartialEq, Eq, Hash)]
struct Function {
    name: String,
    /// Empty unless signatures are wanted.
    parameters: String,
    kind: Kind,
    file: String,
    lines: Vec<(u16, u16)>,
    inlined: Vec<InlinedLine>,
}

#[derive(Clone)]
pub struct Method {
    pub function: u32,
    /// Empty for a native method.
    pub bytecodes: Range<u64>,
}

/// What goes into the frames of one JVM.
#[derive(Clone, Copy)]
pub struct Naming {
    pub runtime: RuntimeId,
    pub with_lines: bool,
    pub with_signatures: bool,
}

struct Reading {
    method: Method,
    /// The time of the sample that led to it.
    seen_at: Timestamp,
    read_at: Timestamp,
}

pub struct Methods {
    layout: Metadata,
    naming: Naming,
    functions: IndexSet<Function, FxBuildHasher>,
    known: Cache<Address, Reading, MAX_CACHED>,
    /// By constant pool and the name of its class. They are empty for a class that has none.
    source_maps: Cache<(Address, String), String, MAX_SOURCE_MAPS>,
    pub expiry: Expiry,
    /// The time of the last sample in which a place may still have been its earlier holder's.
    pub last_doubt: Option<Timestamp>,
    call_stub: Option<RuntimeFrame>,
}

pub fn symbol(layout: &Metadata, memory: &dyn Memory, address: Address) -> Option<String> {
    let length = memory.short(address, layout.symbol_length).filter(|length| (1..4096).contains(length))?;
    let bytes = memory.bytes(address.wrapping_add(layout.symbol_body), length.into())?;
    (!bytes.contains(&0)).then(|| names::text(&bytes))
}

/// The symbol at an index of a constant pool.
pub fn constant(layout: &Metadata, memory: &dyn Memory, pool: u64, index: u16) -> Option<String> {
    let length = memory.int(pool, layout.pool_length)?;
    let entry = memory.word(pool, layout.pool_entries.wrapping_add(8 * u64::from(index)))?;
    if (1..length).contains(&index.into()) { symbol(layout, memory, entry & !1) } else { None }
}

/// The VM drops a class's `SourceDebugExtension` unless a debugger has asked for it beforehand, but it keeps the text
/// of Kotlin's annotation of that name.
fn source_map(layout: &Metadata, memory: &dyn Memory, pool: Address) -> Option<String> {
    let tags = memory.word(pool, layout.pool_tags)?;
    let tags = memory.bytes(tags.wrapping_add(4), memory.i32(tags)?.clamp(0, 1 << 16) as usize)?;
    let texts = (0..tags.len()).rev().filter(|index| tags[*index] == UTF8_TAG);
    let mut symbols = texts.filter_map(|index| memory.word(pool, layout.pool_entries.wrapping_add(8 * index as u64)));
    let start = |symbol: Address, length| memory.bytes(symbol.wrapping_add(layout.symbol_body), length);
    let map =
        symbols.find(|symbol| start(*symbol, smap::MAGIC.len()).is_some_and(|text| text == smap::MAGIC.as_bytes()))?;
    Some(names::text(&start(map, memory.short(map, layout.symbol_length)?.into())?))
}

/// Pairs of a bytecode index and a line. Each is a step from the last: in one byte, or after 0xff in two numbers.
fn line_table(mut stream: Stream<'_>) -> Option<Vec<(u16, u16)>> {
    let (mut table, mut bci, mut line) = (Vec::new(), 0i32, 0i32);
    loop {
        let (bytes, lines) = match stream.byte()? {
            0 => return Some(table),
            0xff => (stream.signed()?, stream.signed()?),
            step => (i32::from(step >> 3), i32::from(step & 7)),
        };
        bci = bci.wrapping_add(bytes);
        line = line.wrapping_add(lines);
        table.push((bci as u16, line as u16));
    }
}

impl Methods {
    pub fn new(layout: Metadata, naming: Naming) -> Self {
        Self {
            layout,
            naming,
            functions: IndexSet::default(),
            known: Cache::default(),
            source_maps: Cache::default(),
            expiry: Expiry::OF_METHODS,
            last_doubt: None,
            call_stub: None,
        }
    }

    pub fn get(&mut self, address: Address, around: &Surroundings<'_>) -> Option<Method> {
        self.get_kept(address, around.time, around)
    }

    /// A method that has been kept alive since `time`, as compiled code keeps all that it has inlined.
    pub fn get_kept(&mut self, address: Address, time: Timestamp, around: &Surroundings<'_>) -> Option<Method> {
        match self.known.get(&address) {
            Some(known) if self.expiry.holds_for_method(known.seen_at, known.read_at, time) => {
                return Some(known.method.clone());
            }
            // The process has ended, and what we know of it is the last word.
            Some(known) if around.memory.u64(address).is_none() => return Some(known.method.clone()),
            _ => {}
        }
        let (old, method) =
            (self.known.get(&address).map(|old| old.method.function), self.read(address, around.memory));
        if old.is_some()
            && old != method.as_ref().map(|method| method.function)
            && self.expiry.leaves_doubt(around.time, around.memory)
        {
            self.last_doubt = Some(around.time);
            return None;
        }
        let method = method?;
        self.known
            .insert(address, Reading { method: method.clone(), seen_at: around.time, read_at: around.memory_time });
        Some(method)
    }

    fn read(&mut self, address: Address, memory: &dyn Memory) -> Option<Method> {
        let layout = &self.layout;
        let fixed = memory.word(address, layout.const_method).filter(|fixed| (fixed | address).is_multiple_of(8))?;
        let pool = memory.word(fixed, layout.constants)?;
        let holder = memory.word(pool, layout.holder)?;
        let class = symbol(layout, memory, memory.word(holder, layout.class_name)?)?;
        let name = constant(layout, memory, pool, memory.short(fixed, layout.name_index)?)?;
        let start = fixed.checked_add(layout.bytecodes)?;
        let bytecodes = start..start.checked_add(memory.short(fixed, layout.code_size)?.into())?;
        let source = || {
            memory.short(fixed, layout.const_flags).filter(|flags| flags & HAS_LINES != 0)?;
            let end = fixed.wrapping_add(u64::try_from(memory.int(fixed, layout.const_size)?).ok()? * 8);
            let table = memory.bytes(bytecodes.end, end.checked_sub(bytecodes.end)?.min(1 << 16) as usize)?;
            let index = match layout.source_in_class {
                Some(field) => memory.short(holder, field),
                None => layout.source_in_pool.and_then(|field| memory.short(pool, field)),
            };
            let file = index.and_then(|index| constant(layout, memory, pool, index)).unwrap_or_default();
            Some((file, line_table(Stream::new(&table, layout.number_bias))?))
        };
        let (file, lines) = self.naming.with_lines.then(source).flatten().unwrap_or_default();
        let mut function = Function {
            name: format!("{}.{name}", names::class(&class)),
            kind: Kind::Java,
            file,
            lines,
            ..Function::default()
        };
        if self.naming.with_signatures {
            let descriptor = constant(layout, memory, pool, memory.short(fixed, layout.signature_index)?)?;
            function.parameters = names::parameters(&descriptor);
        }
        if function.file.ends_with(".kt") {
            let read = || source_map(layout, memory, pool).unwrap_or_default();
            let map = self.source_maps.get_or_insert_with((pool, class), read);
            function.inlined = smap::inlined_lines(map, &function.file, &function.lines);
        }
        Some(Method { function: self.functions.insert_full(function).0 as u32, bytecodes })
    }

    /// A frame that no `Method` is read for.
    pub fn made_up(&mut self, name: &str, descriptor: &str, kind: Kind) -> RuntimeFrame {
        let parameters = if self.naming.with_signatures { names::parameters(descriptor) } else { String::new() };
        let function =
            self.functions.insert_full(Function { name: name.into(), parameters, kind, ..Function::default() }).0;
        self.frame_at(function as u32, 0, Tier::Optimised)
    }

    /// A frame for code that the VM has generated for its own needs.
    pub fn stub(&mut self, name: &str) -> RuntimeFrame {
        self.made_up(name, "", Kind::Native)
    }

    /// The stub through which native code calls Java. It is in nearly every stack.
    pub fn call_stub(&mut self) -> RuntimeFrame {
        let frame = self.call_stub.unwrap_or_else(|| self.stub("call_stub"));
        *self.call_stub.insert(frame)
    }

    pub fn frame(&self, frame: RuntimeFrame) -> Option<Frame> {
        let function = self.functions.get_index(frame.function as usize)?;
        let number = stackweave_wire::line_of(&function.lines, frame.position).unwrap_or(0);
        let (file, line) = names::true_place(&function.file, number, &function.inlined);
        let name = format!("{}{}", function.name, function.parameters);
        Some(Frame { tier: frame.tier, file, line, ..Frame::new(name, function.kind) })
    }

    pub fn is_java(&self, frame: &RuntimeFrame) -> bool {
        self.functions.get_index(frame.function as usize).is_some_and(|known| known.kind == Kind::Java)
    }

    pub fn is_named(&self, frame: Option<&RuntimeFrame>, name: &str) -> bool {
        frame
            .and_then(|frame| self.functions.get_index(frame.function as usize))
            .is_some_and(|known| known.name == name)
    }

    /// Without lines a position tells nothing, and leaving it out makes equal frames equal.
    pub fn frame_at(&self, function: u32, bci: i32, tier: Tier) -> RuntimeFrame {
        let position = if self.naming.with_lines { bci } else { 0 };
        RuntimeFrame { runtime: self.naming.runtime, function, position, tier }
    }

    pub fn number_bias(&self) -> u8 {
        self.layout.number_bias
    }

    pub fn count(&self) -> usize {
        self.functions.len()
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.layout.clone(), self.naming);
    }
}
