//! Plugs what `node-support` knows of V8 into the unwinder and the symbolizer.

use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::Rc;

use anyhow::Result;
use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;
use stackweave_node::frames::{Found, Reader, Slots};
use stackweave_node::layout::{Layout, MAJOR_VERSION_SYMBOL, SYMBOL_PREFIX};
use stackweave_node::names::{self, Name};
use stackweave_node::source_map::SourceMaps;
use stackweave_node::{Function, launch};

use crate::advice::Advice;
use crate::bundle::Bundle;
use crate::runtime::{self, Findings, Host, Plugin, Preferences, Program, Runtime};
use crate::symbol::jit::Feed;
use crate::symbol::jit::trim::trim;
use crate::symbol::{Frame, Kind};
use crate::target::launch::{Launch, which};
use crate::target::{Process, Root};
use crate::unwind::{
    Code, Cursor, RawFrame, RuntimeFrame, RuntimeUnwinder, Step, Stop, Surroundings, Tier, Walk, frame_pointer_step,
};

pub const PLUGIN: Plugin = Plugin { detect, prepare, parse_name: |name| named(name, |_| None) };
pub const PROGRAM: Program = Program { name: "Node", is_command };

/// No file with V8 in it is smaller.
const MIN_SIZE: u64 = 8 << 20;
const MAX_SOURCE_FILE: u64 = 128 << 20;
const MAX_FUNCTIONS: usize = 1 << 16;
const LOST: u32 = u32::MAX;

fn is_command(command: &Launch) -> bool {
    command.is_binary_named(&launch::PROGRAMS)
}

fn prepare(command: &mut Launch) -> Result<()> {
    let is_node = is_command(command);
    // Where the flags cannot be delivered, or Node would refuse to read the preload, its memory gives the names.
    let is_restricted = command
        .arguments
        .iter()
        .chain(&std::env::var_os("NODE_OPTIONS"))
        .any(|word| word.to_string_lossy().contains(launch::RESTRICTING));
    let wanted =
        !is_restricted && (is_node || runtime::of_command(command).is_none() && which("node".as_ref()).is_some());
    let Some(bundle) = wanted.then(|| Bundle::standard()?.subdirectory("node")).and_then(Result::ok) else {
        return Ok(());
    };
    let preload = bundle.put(launch::PRELOAD_NAME, launch::PRELOAD.as_bytes())?.to_string_lossy().into_owned();
    if is_node {
        command.insert_flags(launch::flags(&preload));
    }
    if let Some(path) = std::env::var_os("PATH").filter(|_| which("node".as_ref()).is_some()) {
        bundle.put("node", launch::stand_in(&bundle.path().to_string_lossy(), &preload).as_bytes())?;
        command.environment.push(("PATH", [bundle.path().as_os_str(), &path].join(":".as_ref())));
    }
    Ok(())
}

/// Whether a Node has our flags, and did not ask for a map itself.
fn has_our_map(process: Process) -> bool {
    let arguments = process.arguments();
    let is_preload =
        |word: &String| word.starts_with("--require=") && word.ends_with(&format!("/node/{}", launch::PRELOAD_NAME));
    let asks = |text: &str| text.replace('_', "-").contains("--perf-basic-prof");
    arguments.iter().any(is_preload)
        && arguments.iter().filter(|word| asks(word)).count() == 1
        && !asks(&process.read("environ").unwrap_or_default())
}

/// For a command that outlasts its recording, and whose maps nobody reads any more.
pub fn trim_maps(command: Process) {
    let own_map = |node: Process| {
        let status = node.status().ok().filter(|_| has_our_map(node))?;
        let map = node.root().ok()?.open_file(&Feed::map_path(status.inner_tid)).ok()?;
        let length = map.metadata().ok().filter(|facts| facts.uid() == status.uid)?.len();
        Some((map, length))
    };
    for (map, length) in command.family().into_iter().filter_map(own_map) {
        trim(&map, length);
    }
}

fn detect(host: &Host<'_>) -> Option<Box<dyn Runtime>> {
    let (file, name) = (&host.module.file, host.module.library.name());
    let symbols = (file.length() >= MIN_SIZE).then(|| file.exported(SYMBOL_PREFIX))?;
    if symbols.is_empty() && !launch::PROGRAMS.contains(&name) && !name.starts_with("libnode.") {
        return None;
    }
    // A variable that is 0 takes no room in the file.
    let value = |address| {
        file.offsets_from(address).and_then(|offsets| file.array(offsets.start, 1)?.pop()).map_or(0, i32::from_le_bytes)
    };
    let major = file.exported(MAJOR_VERSION_SYMBOL).pop().map(|(_, address)| value(address));
    let layout =
        Layout::new(major, &symbols.into_iter().map(|(name, address)| (name, value(address))).collect::<Vec<_>>());
    let mut findings = Findings::default();
    if let Err(reason) = &layout {
        let has = |flag: &str| {
            let environment = host.process.read("environ").unwrap_or_default();
            host.process
                .arguments()
                .into_iter()
                .chain([environment])
                .any(|words| words.replace('_', "-").contains(flag))
        };
        let missing: Vec<&str> =
            ["--perf-basic-prof", "--interpreted-frames-native-stack"].into_iter().filter(|flag| !has(flag)).collect();
        findings.notes.extend((!missing.is_empty()).then(|| {
            let cause = format!("JavaScript names cannot be read from the memory of {name}: {reason}");
            Advice::new(cause, format!("restart it with {}", missing.join(" ")))
        }));
    }
    Some(Box::new(V8 {
        reader: layout.ok().map(Reader::new),
        functions: IndexSet::default(),
        source_maps: SourceMaps::default(),
        root: host.root.cloned(),
        preferences: host.preferences,
        findings,
        has_our_map: has_our_map(host.process),
    }))
}

fn frame_of(function: &Function, tier: Tier) -> Frame {
    Frame { tier, file: function.file.clone(), line: function.line, ..Frame::new(function.label(), Kind::JavaScript) }
}

fn named(name: &str, original: impl FnOnce(&Function) -> Option<Function>) -> Option<Frame> {
    Some(match names::parse(name)? {
        Name::Function(function, tier) => {
            let tier = match tier {
                stackweave_node::Tier::Interpreted => Tier::Interpreted,
                stackweave_node::Tier::Baseline => Tier::Baseline,
                stackweave_node::Tier::Optimised => Tier::Optimised,
            };
            frame_of(original(&function).as_ref().unwrap_or(&function), tier)
        }
        Name::Builtin(name) => Frame::new(name, Kind::Native),
        Name::Other(name) => Frame::new(name, Kind::Jit),
    })
}

struct V8 {
    reader: Option<Reader>,
    functions: IndexSet<Rc<Function>, FxBuildHasher>,
    source_maps: SourceMaps,
    root: Option<Rc<Root>>,
    preferences: Preferences,
    findings: Findings,
    has_our_map: bool,
}

impl V8 {
    fn original(&mut self, function: &Function) -> Option<Function> {
        let root = self.root.as_ref().filter(|_| self.preferences.source_maps)?;
        let open = |path: &Path| {
            let (file, mut bytes) = (root.open_file(path)?, Vec::new());
            if file.metadata()?.len() > MAX_SOURCE_FILE {
                return Err(std::io::Error::other(format!("it is larger than {} MB", MAX_SOURCE_FILE >> 20)));
            }
            file.take(MAX_SOURCE_FILE).read_to_end(&mut bytes).map(|_| bytes)
        };
        self.source_maps.original(function, &open)
    }

    /// The function of the frame at the cursor, where the perf map does not tell it.
    fn read_frame(&mut self, walk: &Walk<'_>, fp: u64) -> Option<RuntimeFrame> {
        let (around, address) = (walk.around, walk.cursor.address().inside());
        let is_generated = around.code.is_generated(address);
        let mapped =
            is_generated.then(|| around.code.jit_name(address)).flatten().filter(|name| !name.starts_with("Builtin:"));
        if mapped.is_some() && !self.preferences.cross_check {
            return None;
        }
        let reader = self.reader.as_mut()?;
        let (layout, slot) = (reader.layout(), |offset| walk.stack.word(fp.wrapping_add_signed(offset)).ok());
        let slots = Slots {
            context: slot(layout.frame_context)?,
            function: slot(layout.frame_function)?,
            bytecode: slot(layout.frame_bytecode).unwrap_or(0),
            pc: is_generated.then_some(address),
        };
        let found = reader.find(slots, around.time, &|address, buffer| around.memory.read(address, buffer));
        if let Some(mapped) = mapped {
            if let (Found::Function(read, _), Some(Name::Function(written, _))) = (&found, names::parse(mapped)) {
                self.findings.agreement.count(read.label() == written.label());
            }
            return None;
        }
        let (function, tier) = match found {
            Found::Function(function, true) => {
                (function, if is_generated { Tier::Baseline } else { Tier::Interpreted })
            }
            Found::Function(function, false) if is_generated => (function, Tier::Optimised),
            Found::Lost => return Some(RuntimeFrame { function: LOST, position: 0, tier: Tier::Optimised }),
            // A builtin that builds or tears down a function's frame.
            Found::Function(..) | Found::Other => return None,
        };
        Some(RuntimeFrame { function: self.functions.insert_full(function).0 as u32, position: 0, tier })
    }
}

impl RuntimeUnwinder for V8 {
    /// V8's builtins lie in the binary, but have no unwind tables.
    fn owns(&self, cursor: &Cursor, around: &Surroundings<'_>) -> bool {
        matches!(around.code.at(cursor.address().inside()), Some(Code::Generated | Code::File(None)))
    }

    fn step(&mut self, walk: &mut Walk<'_>) -> Result<Step, Stop> {
        let cursor = walk.cursor;
        let step = match !cursor.interrupted && walk.around.code.is_generated(cursor.pc()) {
            true => frame_pointer_step(&cursor, &walk.stack).map(|caller| (caller, true)),
            false => walk.untabled.step(&cursor, &walk.stack, walk.around),
        };
        let own_fp = cursor.fp().filter(|_| matches!(step, Ok((_, true))));
        let frame = own_fp.and_then(|fp| self.read_frame(walk, fp));
        walk.frames.push(frame.map_or(RawFrame::Code(cursor.address()), RawFrame::Runtime));
        step.map(|(caller, _)| Step::Caller(caller))
    }
}

impl Runtime for V8 {
    fn engine(&self) -> &'static str {
        "v8"
    }

    fn is_ready(&self) -> bool {
        self.reader.is_some()
    }

    fn frame(&mut self, frame: RuntimeFrame) -> Option<Frame> {
        let function = self.functions.get_index(frame.function as usize)?.clone();
        Some(frame_of(self.original(&function).as_ref().unwrap_or(&function), frame.tier))
    }

    fn jit_frame(&mut self, name: &str) -> Option<Frame> {
        named(name, |function| self.original(function))
    }

    fn cure_for_unnamed_code(&self) -> Option<&'static str> {
        Some("start Node with --perf-basic-prof, which names regular expressions and WebAssembly too")
    }

    fn can_name(&self, jit_name: &str) -> bool {
        self.reader.is_some() && matches!(names::parse(jit_name), Some(Name::Function(..)))
    }

    fn has_our_map(&self) -> bool {
        self.has_our_map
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

    fn shed(&mut self) {
        if self.functions.len() > MAX_FUNCTIONS {
            self.functions.clear();
        }
    }
}
