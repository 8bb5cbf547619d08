//! The frames of one process's V8: named by its perf map where that tells, and otherwise from its heap.

use std::io::{self, Read};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;
use stackweave_node::Function;
use stackweave_node::frames::{Found, Reader, Slots};
use stackweave_node::launch::PROGRAMS;
use stackweave_node::layout::{Layout, MAJOR_VERSION_SYMBOL, SYMBOL_PREFIX};
use stackweave_node::names::{Name, parse};
use stackweave_node::source_map::SourceMaps;

use super::{ask, launch, names};
use crate::core::advice::Advice;
use crate::core::arch::Cursor;
use crate::core::model::{Address, Ask, Frame, Preferences, RawFrame, RuntimeFrame, RuntimeId, Stop, Tier, Timestamp};
use crate::core::process::Root;
use crate::core::runtime::{Durability, Findings, Host, Instance, PerfMapUse, Status};
use crate::core::symbol::Elf;
use crate::core::unwind::{Code, RuntimeUnwinder, Step, Surroundings, UntabledStep, Walk, frame_pointer_step};

/// No file with V8 in it is smaller.
const MIN_SIZE: u64 = 8 << 20;
const MAX_SOURCE_FILE: u64 = 128 << 20;
const MAX_FUNCTIONS: usize = 1 << 16;
/// The number of no function, for a frame that is the program's but can no longer be told.
const LOST: u32 = u32::MAX;

/// After a frame was read too late, samples are wanted at once for this long.
const HURRY: Duration = Duration::from_secs(2);

pub struct V8Instance {
    id: RuntimeId,
    /// `None` if the layout of its heap is unknown.
    reader: Option<Reader>,
    ask: Option<Ask>,
    functions: IndexSet<Rc<Function>, FxBuildHasher>,
    source_maps: SourceMaps,
    root: Option<Rc<Root>>,
    preferences: Preferences,
    findings: Findings,
    perf_map: PerfMapUse,
    last_walk: Timestamp,
    hurries_until: Timestamp,
}

/// A variable that is 0 takes no room in the file.
fn variable(file: &Elf, address: Address) -> i32 {
    file.offsets_from(address).and_then(|offsets| file.array(offsets.start, 1)?.pop()).map_or(0, i32::from_le_bytes)
}

/// `None` if the process has the flags that make its memory needless.
fn advice_for_unknown_layout(host: &Host<'_>, reason: &str) -> Option<Advice> {
    let words = [host.process.arguments(), host.process.environment()].concat();
    let mut missing = vec![launch::MAP_FLAG, "--interpreted-frames-native-stack"];
    missing.retain(|flag| !words.iter().any(|word| launch::has_flag(word, flag)));
    if missing.is_empty() {
        return None;
    }
    let cause = format!("JavaScript names cannot be read from the memory of {}: {reason}", host.module.library.name());
    Some(Advice::new(cause, format!("restart it with {}", missing.join(" "))))
}

fn read_source(root: &Root, path: &Path) -> io::Result<Vec<u8>> {
    let file = root.open_file(path)?;
    if file.metadata()?.len() > MAX_SOURCE_FILE {
        return Err(io::Error::other(format!("it is larger than {} MB", MAX_SOURCE_FILE >> 20)));
    }
    let mut bytes = Vec::new();
    file.take(MAX_SOURCE_FILE).read_to_end(&mut bytes)?;
    Ok(bytes)
}

impl V8Instance {
    pub fn detect(host: &Host<'_>) -> Option<Self> {
        let (file, name) = (&host.module.file, host.module.library.name());
        if file.length() < MIN_SIZE {
            return None;
        }
        let symbols = file.exported(SYMBOL_PREFIX);
        if symbols.is_empty() && !PROGRAMS.contains(&name) && !name.starts_with("libnode.") {
            return None;
        }
        let major = file.exported(MAJOR_VERSION_SYMBOL).pop().map(|(_, address)| variable(file, address));
        let constants: Vec<_> = symbols.into_iter().map(|(name, address)| (name, variable(file, address))).collect();
        let layout = Layout::new(major, &constants);
        let mut findings = Findings::default();
        if let Err(reason) = &layout {
            findings.notes.extend(advice_for_unknown_layout(host, reason));
        }
        let perf_map = if launch::has_our_map(host.process) { PerfMapUse::Ours } else { PerfMapUse::Needed };
        Some(Self {
            id: host.id,
            ask: layout.as_ref().ok().map(ask::for_frames),
            reader: layout.ok().map(Reader::new),
            functions: IndexSet::default(),
            source_maps: SourceMaps::default(),
            root: host.process.root().cloned(),
            preferences: host.preferences,
            findings,
            perf_map,
            last_walk: Timestamp::BOOT,
            hurries_until: Timestamp::BOOT,
        })
    }

    fn original(&mut self, function: &Function) -> Option<Function> {
        if !self.preferences.source_maps {
            return None;
        }
        let root = self.root.as_ref()?;
        self.source_maps.original(function, &|path| read_source(root, path))
    }

    /// The function of the frame at the cursor, where the perf map does not tell it.
    fn read_frame(&mut self, walk: &Walk<'_>, fp: Address) -> Option<RuntimeFrame> {
        let around = walk.around;
        let address = walk.cursor.address().inside();
        let is_generated = around.code.is_generated(address);
        let mapped = if is_generated { around.code.jit_name(address) } else { None };
        let mapped = mapped.filter(|name| !name.starts_with("Builtin:"));
        if mapped.is_some() && !self.preferences.cross_check {
            return None;
        }
        let reader = self.reader.as_mut()?;
        let slot = |offset| walk.stack.word(fp.wrapping_add_signed(offset)).ok();
        let slots = Slots {
            context: slot(reader.layout().frame_context)?,
            function: slot(reader.layout().frame_function)?,
            bytecode: slot(reader.layout().frame_bytecode).unwrap_or(0),
            pc: is_generated.then_some(address),
        };
        let read = |address, buffer: &mut [u8]| around.memory.read(address, buffer);
        let copied = reader.find_copied(slots, &|address, buffer| around.answers.read(address, buffer), &read);
        let found = copied.unwrap_or_else(|| reader.find(slots, around.time.nanos(), &read));
        if matches!(found, Found::Lost) || is_generated && matches!(found, Found::Other) && slots.context & 1 == 1 {
            self.hurries_until = around.time + HURRY;
        }
        if let Some(mapped) = mapped {
            if let (Found::Function(read, _), Some(Name::Function(written, _))) = (&found, parse(mapped)) {
                self.findings.agreement.count(read.label() == written.label());
            }
            return None;
        }
        let mut number = |function| self.functions.insert_full(function).0 as u32;
        let (function, tier) = match found {
            Found::Function(function, true) if is_generated => (number(function), Tier::Baseline),
            Found::Function(function, true) => (number(function), Tier::Interpreted),
            Found::Function(function, false) if is_generated => (number(function), Tier::Optimised),
            Found::Lost => (LOST, Tier::Optimised),
            // A builtin that builds or tears down a function's frame.
            Found::Function(..) | Found::Other => return None,
        };
        Some(RuntimeFrame { runtime: self.id, function, position: 0, tier })
    }
}

impl RuntimeUnwinder for V8Instance {
    fn begin(&mut self, around: &Surroundings<'_>) {
        self.last_walk = around.time;
    }

    /// V8's builtins lie in the binary, but have no unwind tables.
    fn claims(&self, cursor: &Cursor, around: &Surroundings<'_>) -> bool {
        matches!(around.code.at(cursor.address().inside()), Some(Code::Generated | Code::File(None)))
    }

    fn step(&mut self, walk: &mut Walk<'_>) -> Result<Step, Stop> {
        let cursor = walk.cursor;
        let step = if !cursor.interrupted && walk.around.code.is_generated(cursor.pc()) {
            frame_pointer_step(&cursor, &walk.stack).map(|caller| UntabledStep { caller, is_by_frame_pointer: true })
        } else {
            walk.untabled.step(&cursor, &walk.stack, walk.around)
        };
        let frame = match (&step, cursor.fp()) {
            (Ok(step), Some(fp)) if step.is_by_frame_pointer => self.read_frame(walk, fp),
            _ => None,
        };
        walk.frames.push(frame.map_or(RawFrame::Code(cursor.address()), RawFrame::Runtime));
        Ok(Step::Caller(step?.caller))
    }
}

impl Instance for V8Instance {
    fn status(&self) -> Status {
        Status {
            engine: "v8",
            is_ready: self.reader.is_some(),
            generates_code: true,
            durability: if self.last_walk < self.hurries_until {
                Durability::Fleeting
            } else {
                Durability::WithAnswers
            },
            perf_map: self.perf_map,
            cure_for_unnamed_code: Some(
                "start Node with --perf-basic-prof, which names regular expressions and WebAssembly too",
            ),
        }
    }

    fn ask(&self) -> Option<&Ask> {
        self.ask.as_ref()
    }

    fn frame(&mut self, frame: RuntimeFrame) -> Option<Frame> {
        let function = self.functions.get_index(frame.function as usize)?.clone();
        Some(names::frame(self.original(&function).as_ref().unwrap_or(&function), frame.tier))
    }

    fn jit_frame(&mut self, name: &str) -> Option<Frame> {
        names::from_perf_map(name, |function| self.original(function))
    }

    fn can_name(&self, jit_name: &str) -> bool {
        self.reader.is_some() && matches!(parse(jit_name), Some(Name::Function(..)))
    }

    fn findings(&mut self) -> Findings {
        if let [(file, reason), others @ ..] = &std::mem::take(&mut self.source_maps.failures)[..] {
            let more =
                if others.is_empty() { String::new() } else { format!(", nor those of {} other files", others.len()) };
            let cause = format!("cannot use the source map of {file} ({reason}){more}, so generated names are shown");
            let cure = if reason.contains(" MB") {
                "none is needed if the generated names will do; --no-source-maps saves the memory"
            } else {
                "deploy the map beside the file, or pass --no-source-maps"
            };
            self.findings.notes.push(Advice::new(cause, cure));
        }
        std::mem::take(&mut self.findings)
    }

    fn evict(&mut self) {
        if self.functions.len() > MAX_FUNCTIONS {
            self.functions.clear();
        }
    }
}
