//! A chunk's constants as they are read, and the frames and threads that they stand for.

use std::io::{Read, Seek};
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::bytes::{Bytes, Text};
use super::metadata::{Metadata, Record, Shape, Type, shape_of};
use crate::core::format::MAX_DEPTH;
use crate::core::format::folded::generated_kind;
use crate::core::model::Task;
use crate::core::profile::{Frame, FrameId, Kind, Library, Owner, Profile, Tier};
use crate::core::runtime::spelling::{java_class, java_type};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct StackFrame {
    method: u64,
    line: u32,
    frame_type: u32,
}

#[derive(Default)]
struct StackTrace {
    is_truncated: bool,
    /// In `Constants::stack_frames`, innermost first.
    frames: Range<usize>,
}

struct Method {
    class: u64,
    name: u64,
}

struct Thread {
    os_name: Text,
    os_id: u64,
    java_name: Text,
    java_id: u64,
    is_virtual: bool,
}

#[derive(Default)]
pub struct Constants {
    strings: FxHashMap<u64, Text>,
    symbols: FxHashMap<u64, Text>,
    frame_types: FxHashMap<u64, Text>,
    states: FxHashMap<u64, Text>,
    /// Their names' symbols.
    classes: FxHashMap<u64, u64>,
    methods: FxHashMap<u64, Method>,
    threads: FxHashMap<u64, Thread>,
    stacks: FxHashMap<u64, StackTrace>,
    /// Indices into `frames`.
    stack_frames: Vec<u32>,
    frames: Vec<StackFrame>,
    frame_indices: FxHashMap<StackFrame, u32>,
    /// By index into `frames`, those that have been named.
    named: Vec<Option<FrameId>>,
    /// Whether `Native` means C, as in async-profiler's files and ours. In the JDK's it is a Java method.
    pub has_native_frames: bool,
}

impl Constants {
    /// Tells too whether every checkpoint could be read.
    pub fn read(bytes: &mut Bytes<impl Read + Seek>, metadata: &Metadata, checkpoints: &[Range<u64>]) -> (Self, bool) {
        let mut constants = Self::default();
        let is_whole = checkpoints.iter().all(|place| constants.checkpoint(bytes, metadata, place).is_some());
        constants.named = vec![None; constants.frames.len()];
        constants.has_native_frames = constants.frame_types.values().any(|name| constants.text(name) == Some("Kernel"));
        (constants, is_whole)
    }

    fn checkpoint(
        &mut self,
        bytes: &mut Bytes<impl Read + Seek>,
        metadata: &Metadata,
        place: &Range<u64>,
    ) -> Option<()> {
        bytes.seek(place.start);
        let _start_duration_link_and_purpose = (bytes.varint()?, bytes.varint()?, bytes.varint()?, bytes.byte()?);
        let mut record = Record::default();
        for _ in 0..bytes.varint()? {
            let id = bytes.varint()?;
            let kind = metadata.types.get(&id)?;
            for _ in 0..bytes.varint()? {
                let key = bytes.varint()?;
                match shape_of(&kind.name, id) {
                    Shape::Text => {
                        self.strings.insert(key, bytes.text()?);
                    }
                    Shape::Record(_) if kind.name == "jdk.types.StackTrace" => {
                        self.stack(key, bytes, metadata, kind)?
                    }
                    Shape::Record(_) => {
                        metadata.record(bytes, kind, &mut record)?;
                        self.keep(key, kind, &record);
                    }
                    shape => metadata.skip(bytes, shape)?,
                }
                if bytes.position() > place.end {
                    return None;
                }
            }
        }
        (bytes.position() <= place.end).then_some(())
    }

    fn keep(&mut self, key: u64, kind: &Type, record: &Record) {
        let (number, text) = (|name| record.number(kind.field(name)), |name| record.text(kind.field(name)));
        match kind.name.as_str() {
            "jdk.types.Symbol" => {
                self.symbols.insert(key, text("string"));
            }
            "jdk.types.FrameType" => {
                self.frame_types.insert(key, text("description"));
            }
            "jdk.types.ThreadState" => {
                self.states.insert(key, text("name"));
            }
            "java.lang.Class" => {
                self.classes.insert(key, number("name"));
            }
            "jdk.types.Method" => {
                self.methods.insert(key, Method { class: number("type"), name: number("name") });
            }
            "java.lang.Thread" => {
                let thread = Thread {
                    os_name: text("osName"),
                    os_id: number("osThreadId"),
                    java_name: text("javaName"),
                    java_id: number("javaThreadId"),
                    is_virtual: number("virtual") != 0,
                };
                self.threads.insert(key, thread);
            }
            _ => {}
        }
    }

    fn stack(&mut self, key: u64, bytes: &mut Bytes<impl Read + Seek>, metadata: &Metadata, kind: &Type) -> Option<()> {
        let (mut stack, mut record) = (StackTrace::default(), Record::default());
        for field in &kind.fields {
            match (field.name.as_str(), field.shape, field.is_array) {
                ("truncated", Shape::Byte, false) => stack.is_truncated = bytes.byte()? != 0,
                ("frames", Shape::Record(id), true) => {
                    let of_frame = metadata.types.get(&id)?;
                    let [method, line, frame_type] = ["method", "lineNumber", "type"].map(|name| of_frame.field(name));
                    let depth = bytes.varint().filter(|depth| *depth <= MAX_DEPTH as u64 && method.is_some())?;
                    let start = self.stack_frames.len();
                    for _ in 0..depth {
                        metadata.record(bytes, of_frame, &mut record)?;
                        let frame = StackFrame {
                            method: record.number(method),
                            line: (record.number(line) as i32).max(0) as u32,
                            frame_type: record.number(frame_type) as u32,
                        };
                        let index = self.frame_indices.get(&frame).copied().unwrap_or_else(|| self.new_frame(frame));
                        self.stack_frames.push(index);
                    }
                    stack.frames = start..self.stack_frames.len();
                }
                _ => metadata.skip_field(bytes, field, 0)?,
            }
        }
        self.stacks.insert(key, stack);
        Some(())
    }

    fn new_frame(&mut self, frame: StackFrame) -> u32 {
        let index = self.frames.len() as u32;
        self.frames.push(frame);
        self.frame_indices.insert(frame, index);
        index
    }

    pub fn text<'a>(&'a self, text: &'a Text) -> Option<&'a str> {
        let text = if let Text::Constant(key) = text { self.strings.get(key)? } else { text };
        if let Text::Inline(text) = text { Some(text) } else { None }
    }

    fn symbol(&self, key: u64) -> Option<&str> {
        self.text(self.symbols.get(&key)?)
    }

    fn class_symbol(&self, key: u64) -> Option<&str> {
        self.symbol(*self.classes.get(&key)?)
    }

    /// The class that was allocated or waited for.
    pub fn class(&self, key: u64) -> Option<Frame> {
        let symbol = self.class_symbol(key).filter(|symbol| !symbol.is_empty())?;
        Some(Frame::new(java_type(symbol), Kind::Marker))
    }

    /// The key of the state that async-profiler gives to samples of the CPU, and to no others.
    pub fn state_of_cpu_samples(&self) -> Option<u64> {
        self.states.iter().find(|(_, name)| self.text(name) == Some("STATE_DEFAULT")).map(|(key, _)| *key)
    }

    fn name(&self, StackFrame { method, line, frame_type }: StackFrame) -> Option<Frame> {
        let method = self.methods.get(&method)?;
        let (class, name) = (self.class_symbol(method.class).unwrap_or_default(), self.symbol(method.name)?);
        let in_library = |name: &str, kind| {
            let library = Library { path: class.into(), build_id: String::new() };
            Frame { line, library: (!class.is_empty()).then(|| Arc::new(library)), ..Frame::new(name, kind) }
        };
        let tier = match self.frame_types.get(&frame_type.into()).and_then(|text| self.text(text)) {
            Some("Kernel") => return Some(in_library(name.trim_end_matches("_[k]"), Kind::Kernel)),
            Some("Native") if name == Frame::TRUNCATED => return Some(Frame::new(name, Kind::Marker)),
            Some("Native" | "C++") if self.has_native_frames => return Some(in_library(name, Kind::Native)),
            Some("Interpreted") => Tier::Interpreted,
            Some("Inlined") => Tier::Inlined,
            Some("C1 compiled") => Tier::Baseline,
            _ => Tier::Optimised,
        };
        let frame = match (class, name) {
            ("", name) => Frame::new(name, generated_kind(name)),
            (class, "") => Frame::new(java_class(class), Kind::Java),
            (class, name) => Frame::new(format!("{}.{name}", java_class(class)), Kind::Java),
        };
        Some(Frame { tier, line, ..frame })
    }

    /// Replaces the contents of `frames`, root first. `None` if there is no such stack.
    pub fn frames(&mut self, key: u64, profile: &mut Profile, frames: &mut Vec<FrameId>) -> Option<()> {
        let stack = self.stacks.get(&key)?;
        frames.clear();
        for index in self.stack_frames[stack.frames.clone()].iter().rev().map(|index| *index as usize) {
            let frame = self.named[index].unwrap_or_else(|| {
                profile.frame(self.name(self.frames[index]).unwrap_or_else(|| Frame::new(Frame::UNKNOWN, Kind::Native)))
            });
            self.named[index] = Some(frame);
            frames.push(frame);
        }
        if stack.is_truncated {
            let mark = profile.frame(Frame::new(Frame::TRUNCATED, Kind::Marker));
            frames.splice(..0, (frames.first() != Some(&mark)).then_some(mark));
        }
        Some(())
    }

    /// With no process.
    pub fn owner(&self, key: u64) -> Owner {
        let Some(thread) = self.threads.get(&key) else { return Owner::default() };
        let name = self.text(&thread.java_name).or(self.text(&thread.os_name)).unwrap_or_default();
        if thread.is_virtual {
            return Owner::default().with_task(&Task { id: thread.java_id, name: name.into() });
        }
        Owner { thread: name.into(), tid: thread.os_id.try_into().unwrap_or(0), ..Owner::default() }
    }
}
