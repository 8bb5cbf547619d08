//! The frames of one process's V8: from its heap, and by its perf map where the heap does not tell or disagrees.

use std::rc::Rc;
use std::time::Duration;

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;
use stackweave_limits::Cache;
use stackweave_node::Function;
use stackweave_node::code::{Call, Codes, Snapshot, Unframed};
use stackweave_node::frames::{Found, Reader, Slots};
use stackweave_node::names::{Name, parse};

use super::ages::ScriptAges;
use super::sources::Sources;
use super::{ask, detect, launch, names};
use crate::core::advice::Advice;
use crate::core::arch::Cursor;
use crate::core::model::{
    Address, Arch, Ask, Frame, Kind, Memory, Preferences, RawFrame, RuntimeFrame, RuntimeId, Stop, Tier, Timestamp,
};
use crate::core::process::Root;
use crate::core::runtime::{Durability, Findings, Host, Instance, PerfMapUse, Status};
use crate::core::unwind::{Code, RuntimeUnwinder, Step, Surroundings, UntabledStep, Walk, frame_pointer_step};

const MAX_FUNCTIONS: usize = 1 << 16;
/// The numbers of no function. The first is for a frame that is the program's but can no longer be told.
const LOST: u32 = u32::MAX;
const REGULAR_EXPRESSION: u32 = LOST - 1;
const WASM: u32 = LOST - 2;
/// `mov r12, [rbp - 32]`, which follows each call of the interpreter's entry that has a frame (builtins-x64.cc).
const RELOAD_BYTECODE: [u8; 4] = [0x4c, 0x8b, 0x65, 0xe0];
/// `ldur x20, [x29, #-32]` (builtins-arm64.cc), which a `bti` may come before.
const RELOAD_BYTECODE_ON_ARM: [u8; 4] = 0xf85e_03b4u32.to_le_bytes();
/// What Node calls its first thread from version 23 on, and with that its process.
const FIRST_THREAD_NAMES: [&str; 2] = ["MainThread", "node-MainThread"];

/// Within this time of a sample, a function seldom takes the place of one that ran in it.
const STALE: Duration = Duration::from_millis(15);
/// After a frame was read too late, samples are wanted at once for this long.
const HURRY: Duration = Duration::from_secs(2);

pub struct V8Instance {
    id: RuntimeId,
    /// `None` if the layout of its heap is unknown.
    reader: Option<Reader>,
    codes: Option<Codes>,
    ask: Option<Ask>,
    /// What to say if the layout turns out not to fit.
    if_misread: Advice,
    functions: IndexSet<Rc<Function>, FxBuildHasher>,
    /// Lines and columns. A frame's position is one more than its index here, or 0.
    places: IndexSet<(u32, u32), FxBuildHasher>,
    sources: Sources,
    /// For return addresses in builtins, whether they are the interpreter's.
    interpreter_returns: Cache<Address, bool, MAX_FUNCTIONS>,
    /// `None` if source maps are not wanted.
    root: Option<Rc<Root>>,
    preferences: Preferences,
    findings: Findings,
    perf_map: PerfMapUse,
    script_ages: ScriptAges,
    /// Whether some frame's function has been copied with its sample.
    has_had_copies: bool,
    last_walk: Timestamp,
    hurries_until: Timestamp,
}

impl V8Instance {
    pub fn detect(host: &Host<'_>) -> Option<Self> {
        let layouts = detect::layouts(host)?;
        let mut findings = Findings::default();
        findings.notes.extend(layouts.heap.as_ref().err().map(|reason| detect::advice_without_heap(host, reason)));
        let perf_map = if launch::has_our_map(host.process) { PerfMapUse::Ours } else { PerfMapUse::Needed };
        Some(Self {
            id: host.id,
            ask: layouts.heap.as_ref().ok().map(ask::for_frames),
            reader: layouts.heap.ok().map(Reader::new),
            codes: layouts.code.map(Codes::new),
            if_misread: detect::advice_without_heap(host, "its functions do not have the layout of their version"),
            functions: IndexSet::default(),
            places: IndexSet::default(),
            sources: Sources::default(),
            interpreter_returns: Cache::default(),
            root: host.process.root().filter(|_| host.preferences.source_maps).cloned(),
            preferences: host.preferences,
            findings,
            perf_map,
            script_ages: ScriptAges::default(),
            has_had_copies: false,
            last_walk: Timestamp::BOOT,
            hurries_until: Timestamp::BOOT,
        })
    }

    fn marker(&self, function: u32) -> RawFrame {
        RawFrame::Runtime(RuntimeFrame { runtime: self.id, function, position: 0, tier: Tier::Optimised })
    }

    fn number(&mut self, call: Call, tier: Tier) -> RawFrame {
        let place = call.place.filter(|_| self.preferences.lines);
        let position = place.map_or(0, |place| self.places.insert_full(place).0 as i32 + 1);
        let function = self.functions.insert_full(call.function).0 as u32;
        RawFrame::Runtime(RuntimeFrame { runtime: self.id, function, position, tier })
    }

    /// The function of the frame whose frame pointer is `fp`, and whether it is known from the sample's own copy.
    fn find(&mut self, walk: &Walk<'_>, fp: Address, pc: Option<Address>) -> Option<((Found, bool), Slots)> {
        let (around, reader) = (walk.around, self.reader.as_mut()?);
        let slot = |offset| walk.stack.word(fp.wrapping_add_signed(offset)).ok();
        let slots = Slots {
            context: slot(reader.layout().frame_context)?,
            function: slot(reader.layout().frame_function).unwrap_or(0),
            bytecode: slot(reader.layout().frame_bytecode).unwrap_or(0),
            pc,
        };
        let read = |address, buffer: &mut [u8]| around.memory.read(address, buffer);
        let copied = reader.find_copied(slots, &|address, buffer| around.answers.read(address, buffer), &read);
        let was_copied = copied.is_some();
        Some(((copied.unwrap_or_else(|| reader.find(slots, around.time.nanos(), &read)), was_copied), slots))
    }

    /// Pushes a function's frame, after those that are inlined into it.
    fn push_calls(&mut self, walk: &mut Walk<'_>, function: Rc<Function>, mut tier: Tier, slots: Slots, fp: Address) {
        let around = walk.around;
        let read = |address, buffer: &mut [u8]| around.memory.read(address, buffer);
        let memory = Snapshot { read: &read, time: around.memory_time.nanos() };
        let pc = slots.pc.map(|_| walk.cursor.address().due_to(around.has_skid).inside());
        let mut calls = Vec::new();
        if let (Some(reader), Some(codes)) = (&mut self.reader, &mut self.codes) {
            // After an on-stack replacement, an optimised frame still has the interpreter's slots.
            if let Some(optimised) = pc.and_then(|pc| codes.optimised_calls(reader, memory, pc, &function)) {
                (calls, tier) = (optimised, Tier::Optimised);
            } else if self.preferences.lines && tier != Tier::Optimised {
                let position = walk.stack.word(fp.wrapping_add_signed(codes.layout().frame_position)).unwrap_or(0);
                let place = codes.unoptimised_place(reader, memory, &function, [slots.bytecode, position], pc);
                calls.push(Call { function: function.clone(), place });
            }
        }
        let own = calls.pop().unwrap_or(Call { function, place: None });
        for call in calls {
            walk.frames.push(self.number(call, Tier::Inlined));
        }
        walk.frames.push(self.number(own, tier));
    }

    /// For generated code that has no name in a map, and whose frame tells no function.
    fn unframed(&mut self, walk: &Walk<'_>, pc: Address, slots: Option<Slots>) -> Option<RawFrame> {
        let (around, reader, codes) = (walk.around, self.reader.as_mut()?, self.codes.as_mut()?);
        if slots.is_some_and(|slots| codes.layout().is_wasm(slots.context)) {
            return Some(self.marker(WASM));
        }
        let read = |address, buffer: &mut [u8]| around.memory.read(address, buffer);
        Some(match codes.unframed(reader, Snapshot { read: &read, time: around.memory_time.nanos() }, pc)? {
            Unframed::RegularExpression => self.marker(REGULAR_EXPRESSION),
            Unframed::Function(_) if !walk.cursor.interrupted => return None,
            Unframed::Function(function) => self.number(Call { function, place: None }, Tier::Optimised),
        })
    }

    /// The tier that a perf map gives, if it names the same function. Its lines have no times, so where it names another,
    /// it yields to what was copied with the sample.
    fn tier_in_map(&mut self, function: &Function, mapped: &str, otherwise: Option<Tier>) -> Option<Tier> {
        let Some(Name::Function(written, tier)) = parse(mapped) else { return None };
        let agrees = function.line == written.line && function.label() == written.label();
        if self.preferences.cross_check {
            self.findings.agreement.count(agrees);
        }
        if agrees { Some(names::tier(tier)) } else { otherwise }
    }

    /// Any other builtin's frame can have a stale pointer to bytecode in the very slot where the interpreter's has its own.
    fn returns_to_interpreter(&mut self, walk: &Walk<'_>) -> bool {
        let pc = walk.cursor.pc();
        *self.interpreter_returns.get_or_insert_with(pc, || {
            let code = walk.around.code.bytes().bytes(pc, 8).unwrap_or_default();
            match walk.cursor.arch() {
                Arch::X86_64 => code.starts_with(&RELOAD_BYTECODE),
                Arch::Aarch64 => code.as_chunks().0.contains(&RELOAD_BYTECODE_ON_ARM),
            }
        })
    }

    /// The tier of a frame whose function is known, or `None` if the frame is not to be taken for that function's.
    fn tier(
        &mut self,
        function: &Function,
        has_bytecode: bool,
        slots: Slots,
        mapped: Option<&str>,
        was_copied: bool,
    ) -> Option<Tier> {
        let by_frame = match (has_bytecode, slots.pc) {
            (true, Some(_)) => Some(Tier::Baseline),
            (true, None) => Some(Tier::Interpreted),
            (false, Some(_)) => Some(Tier::Optimised),
            // A builtin that builds or tears down a function's frame.
            (false, None) => None,
        };
        let Some(mapped) = mapped else { return by_frame };
        self.tier_in_map(function, mapped, by_frame.filter(|_| was_copied))
    }

    /// Whether a function may have been made since the sample, in the place of the one that ran then. Even exact capture
    /// leaves it to a late read where native code has used the frame pointer for something else. There the copies of earlier
    /// samples vouch for most scripts, so one of `eval` needs no benefit of the doubt.
    fn may_be_successor(&mut self, function: &Rc<Function>, was_copied: bool, around: &Surroundings<'_>) -> bool {
        let Some(id) = self.reader.as_ref().and_then(|reader| reader.script_id(function)) else { return false };
        self.has_had_copies |= was_copied;
        let margin = if function.file.is_empty() && self.has_had_copies { Duration::ZERO } else { STALE };
        // The sidecar may have lost its CPU in the midst of a batch, so a read is known only to lie before now.
        // A thread that waits keeps its functions alive, however long the walks of others take.
        let read_at = if around.is_running && !around.is_blocked { Timestamp::now() } else { around.memory_time };
        let seen = if was_copied { around.time } else { read_at };
        self.script_ages.see(id, seen) - around.time > margin
    }

    /// `fp` is given if the frame at the cursor is whole.
    fn push_frames(&mut self, walk: &mut Walk<'_>, fp: Option<Address>) {
        let (around, address) = (walk.around, walk.cursor.address());
        let pc = Some(address.inside()).filter(|pc| around.code.is_generated(*pc));
        // The heap is a better witness than a line that may be that of the code before or after.
        let is_in_doubt = self.reader.is_some() && pc.is_some_and(|pc| around.code.is_jit_name_in_doubt(pc));
        let mapped =
            pc.and_then(|pc| around.code.jit_name(pc)).filter(|name| !is_in_doubt && !name.starts_with("Builtin:"));
        let fp = fp.filter(|_| pc.is_some() || walk.cursor.interrupted || self.returns_to_interpreter(walk));
        let (sighting, slots) = fp.and_then(|fp| self.find(walk, fp, pc)).unzip();
        let (mut found, was_copied) = sighting.map_or((None, false), |(found, was_copied)| (Some(found), was_copied));
        // As a rule a file's functions stay for good, and it is those of `eval` that come and go.
        if let Some(Found::Function(function, _)) = &found
            && self.may_be_successor(function, was_copied, around)
            && mapped.is_none()
            && (function.file.is_empty() || is_in_doubt || around.time < self.hurries_until)
        {
            found = Some(Found::Lost);
        }
        if let (Some(Found::Function(function, has_bytecode)), Some(slots), Some(fp)) = (&found, slots, fp)
            && let Some(tier) = self.tier(function, *has_bytecode, slots, mapped, was_copied)
        {
            return self.push_calls(walk, function.clone(), tier, slots, fp);
        }
        let is_lost = matches!(found, Some(Found::Lost));
        let frame = match pc {
            _ if mapped.is_some() => None,
            _ if is_lost => Some(self.marker(LOST)),
            Some(pc) => self.unframed(walk, pc, slots).or_else(|| is_in_doubt.then(|| self.marker(LOST))),
            None => None,
        };
        let has_context = slots.is_some_and(|slots| slots.context & 1 == 1);
        if is_lost || mapped.is_none() && frame.is_none() && pc.is_some() && has_context {
            self.hurries_until = around.time + HURRY;
        }
        walk.frames.push(frame.unwrap_or(RawFrame::Code(address)));
    }

    fn function_frame(&mut self, function: &Rc<Function>, place: Option<(u32, u32)>, tier: Tier) -> Option<Frame> {
        let (reader, root) = (self.reader.as_ref()?, self.root.as_deref());
        if let Some(text) = reader.take_mapped_text(function) {
            self.sources.set_text(&function.file, &text, root);
        }
        let (shown, follows_another, line) = match self.sources.original(function, root) {
            Some(original) => {
                let at = place.map(|(line, column)| Function { line, column, ..Function::clone(function) });
                let at = at.and_then(|at| self.sources.original(&at, root)).filter(|at| at.file == original.file);
                (original, self.sources.follows_another(function), at.map(|at| at.line))
            }
            None => (Function::clone(function), reader.follows_another(function), place.map(|(line, _)| line)),
        };
        let frame = names::frame(&if follows_another { names::set_apart(shown) } else { shown }, tier);
        Some(Frame { line: line.unwrap_or(frame.line), ..frame })
    }
}

impl RuntimeUnwinder for V8Instance {
    fn begin(&mut self, around: &Surroundings<'_>) {
        self.last_walk = around.time;
    }

    /// V8's builtins lie in the binary, but have no unwind tables.
    fn claims(&self, cursor: &Cursor, around: &Surroundings<'_>) -> bool {
        match around.code.at(cursor.address().inside()) {
            Some(Code::Generated) => true,
            Some(Code::File(None)) => cursor.arch().signal_return(cursor, around.code.bytes()).is_none(),
            _ => false,
        }
    }

    fn step(&mut self, walk: &mut Walk<'_>) -> Result<Step, Stop> {
        let cursor = walk.cursor;
        let step = if !cursor.interrupted && walk.around.code.is_generated(cursor.pc()) {
            frame_pointer_step(&cursor, &walk.stack).map(|caller| UntabledStep { caller, is_by_frame_pointer: true })
        } else {
            walk.untabled.step(&cursor, &walk.stack, walk.around)
        };
        let is_whole = step.as_ref().is_ok_and(|step| step.is_by_frame_pointer);
        self.push_frames(walk, cursor.fp().filter(|_| is_whole));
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
                "none is needed while they are few; otherwise start Node with --perf-basic-prof",
            ),
        }
    }

    fn ask(&self) -> Option<&Ask> {
        self.ask.as_ref()
    }

    fn process_name(&self, kernel_name: &str) -> Option<&'static str> {
        FIRST_THREAD_NAMES.contains(&kernel_name).then_some("node")
    }

    fn frame(&mut self, frame: RuntimeFrame) -> Option<Frame> {
        match frame.function {
            REGULAR_EXPRESSION => Some(Frame::new("[regexp]", Kind::Jit)),
            WASM => Some(Frame::new("[wasm]", Kind::Jit)),
            number => {
                let function = self.functions.get_index(number as usize)?.clone();
                let place = usize::try_from(frame.position - 1).ok().and_then(|index| self.places.get_index(index));
                self.function_frame(&function, place.copied(), frame.tier)
            }
        }
    }

    fn jit_frame(&mut self, name: &str) -> Option<Frame> {
        names::from_perf_map(name, |function| self.sources.original(function, self.root.as_deref()))
    }

    fn can_name(&self, jit_name: &str) -> bool {
        self.reader.is_some() && matches!(parse(jit_name), Some(Name::Function(..)))
    }

    fn findings(&mut self) -> Findings {
        self.findings.notes.extend(self.sources.note());
        if self.reader.as_ref().is_some_and(Reader::has_wrong_layout) {
            self.findings.notes.push(self.if_misread.clone());
        }
        std::mem::take(&mut self.findings)
    }

    fn evict(&mut self) {
        if self.functions.len() + self.places.len() > MAX_FUNCTIONS {
            self.functions.clear();
            self.places.clear();
        }
    }
}
