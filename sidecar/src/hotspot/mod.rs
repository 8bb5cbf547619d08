//! All that is particular to HotSpot.
//!
//! HotSpot runs Java in an interpreter that it generates at its start, and in methods that two compilers, C1 and C2,
//! add to its *code cache*. None of that code has unwind tables or keeps a frame pointer throughout. But the VM
//! describes its own structures in exported tables ([`structs`]), so that from outside one can find the *blob* of
//! code at an address, its frame's size, and which methods are inlined at each pc ([`code`]). [`x86_64`] walks a
//! stack with that. The other way in is the agent, which [`attach`] and [`deliver`] bring into a running VM.

pub mod attach;
mod blob;
mod calls;
mod code;
pub mod deliver;
mod flags;
mod heap;
pub mod launch;
mod layout;
pub mod locks;
mod methods;
pub mod names;
mod places;
mod stream;
mod structs;
mod switches;
mod threads;
mod vm;
mod x86_64;

pub use vm::Jvm;

use self::structs::Structs;
use self::x86_64::Walker;
use crate::advice::Advice;
use crate::runtime::{Findings, Host, Plugin, Preferences, Program, Runtime};
use crate::symbol::Frame;
use crate::target::{MILLISECOND, Memory};
use crate::unwind::{Cursor, RuntimeFrame, RuntimeUnwinder, Step, Stop, Surroundings, Walk};

pub const PLUGIN: Plugin = Plugin { detect, prepare: launch::for_walker, parse_name: names::from_perf_map };
pub const PROGRAM: Program = Program { name: "Java", is_command: launch::is_java };

const LIBRARY: &str = "libjvm.so";
/// Between tries at a VM that is still starting.
const RETRY: u64 = MILLISECOND;
const OTHER_JVM: &str = "have it write a perf map, which names its compiled methods: for OpenJ9, -Xjit:perfTool";

fn detect(host: &Host<'_>) -> Option<Box<dyn Runtime>> {
    let exports =
        (host.module.library.name() == LIBRARY).then(|| structs::Exports::of(&host.module.file, host.bias))?;
    let [stub_list] = host.module.file.addresses(["_ZN12StubCodeDesc5_listE"]);
    Some(Box::new(HotSpot {
        exports,
        stub_list: stub_list.map(|address| address.wrapping_add(host.bias)),
        preferences: host.preferences,
        state: State::Unread,
        next_try: 0,
        notes: Vec::new(),
        java_only: false,
        has_skid: false,
        began_with_agent: launch::began_with_agent(host.process),
    }))
}

enum State {
    Unread,
    /// The VM has no interpreter yet.
    Starting(Structs, Box<layout::Layout>),
    Ready(Box<Walker>),
    Unknown,
}

struct HotSpot {
    exports: structs::Exports,
    stub_list: Option<u64>,
    preferences: Preferences,
    state: State,
    next_try: u64,
    notes: Vec<Advice>,
    java_only: bool,
    has_skid: bool,
    began_with_agent: bool,
}

impl HotSpot {
    fn advance(&mut self, memory: &dyn Memory) {
        if matches!(self.state, State::Unread) {
            match Structs::read(&self.exports, memory).map(|structs| (layout::Layout::new(&structs), structs)) {
                Some((Ok(layout), structs)) => self.state = State::Starting(structs, Box::new(layout)),
                Some((Err(missing), _)) => self.give_up(&missing),
                None if self.exports.is_empty() => {
                    self.state = State::Unknown;
                    self.notes.push(Advice::new("a JVM is not HotSpot, so its stacks cannot be walked", OTHER_JVM));
                }
                None => {}
            }
        }
        if let State::Starting(structs, layout) = &self.state
            && let Some(walker) = Walker::new(structs, layout, memory, self.stub_list, self.preferences.lines)
        {
            if !self.began_with_agent && !flags::Flags::read(structs, memory).describes_every_pc(memory) {
                self.notes.push(Advice::new(
                    "time in code that a JVM compiled without DebugNonSafepoints can show in a neighbouring inlined method",
                    "start the JVM with -XX:+UnlockDiagnosticVMOptions -XX:+DebugNonSafepoints, or with the idle agent",
                ));
            }
            self.state = State::Ready(Box::new(walker));
        }
    }

    fn give_up(&mut self, missing: &str) {
        self.state = State::Unknown;
        self.notes.push(Advice::new(
            format!("a JVM's layout is unknown (it has no {missing}), so its stacks cannot be walked from outside"),
            "use `--java asgct`, or start it with -XX:+PreserveFramePointer and run `stackweave perfmap PID`",
        ));
    }

    fn walker(&mut self) -> Option<&mut Walker> {
        match &mut self.state {
            State::Ready(walker) => Some(walker),
            _ => None,
        }
    }
}

impl RuntimeUnwinder for HotSpot {
    fn begin(&mut self, around: &Surroundings<'_>) {
        if !self.is_ready() && around.time >= self.next_try {
            self.next_try = around.time + RETRY;
            self.advance(around.memory);
        }
        self.walker().into_iter().for_each(Walker::begin);
    }

    fn owns(&self, cursor: &Cursor, around: &Surroundings<'_>) -> bool {
        match &self.state {
            State::Ready(walker) => walker.code.contains(cursor.pc()),
            // Without a frame pointer in every frame, a step by it could pass over some in silence.
            State::Unknown => around.code.is_generated(cursor.pc()) && around.code.jit_name(cursor.pc()).is_none(),
            _ => around.code.is_generated(cursor.pc()),
        }
    }

    fn step(&mut self, walk: &mut Walk<'_>) -> Result<Step, Stop> {
        let (java_only, has_skid) = (self.java_only, self.has_skid);
        let walker = self.walker().ok_or(Stop::Unwalkable)?;
        walker.has_skid = has_skid;
        walker.step(walk, java_only)
    }

    fn resume(&mut self) -> Option<Cursor> {
        self.walker()?.anchor.take()
    }
}

impl Runtime for HotSpot {
    fn engine(&self) -> &'static str {
        "vm"
    }

    fn is_ready(&self) -> bool {
        matches!(self.state, State::Ready(_))
    }

    fn is_lasting(&self) -> bool {
        self.is_ready()
    }

    fn needs_perf_map(&self) -> bool {
        matches!(self.state, State::Unknown)
    }

    fn frame(&mut self, frame: RuntimeFrame) -> Option<Frame> {
        self.walker()?.code.methods.frame(frame)
    }

    fn stub(&mut self, address: u64, around: &Surroundings<'_>) -> Option<RuntimeFrame> {
        self.walker()?.code.stub_frame(address, around)
    }

    fn skip_native_callers(&mut self, skip: bool) {
        self.java_only = skip;
    }

    fn allow_for_skid(&mut self, has_skid: bool) {
        self.has_skid = has_skid;
    }

    fn cure_for_unnamed_code(&self) -> Option<&'static str> {
        match self.state {
            State::Unknown if self.exports.is_empty() => Some(OTHER_JVM),
            State::Unknown => Some("run `stackweave perfmap PID` during the recording"),
            _ => Some("none is needed while they are few: the JVM was starting or ending, or the code is a library's"),
        }
    }

    fn thread_name(&mut self, tid: i32, memory: &dyn Memory) -> Option<String> {
        self.walker()?.threads.name(tid, memory)
    }

    fn is_credible_thread_name(&self, name: &str, kernel_name: &str) -> bool {
        matches!(&self.state, State::Ready(walker) if walker.threads.is_credible(name, kernel_name))
    }

    fn findings(&mut self) -> Findings {
        // `JvmtiExport::get_jvmti_interface` turns on the reporting of switches, and only the VM's tests turn it off.
        if self.walker().is_some_and(|walker| std::mem::take(&mut walker.has_met_virtual_thread))
            && self.began_with_agent
        {
            self.notes.push(Advice::new(
                "the JVM runs virtual threads, and with the agent each of their switches costs up to twice as much",
                "`record --java vm` launches a JVM without it",
            ));
        }
        Findings { notes: std::mem::take(&mut self.notes), ..Findings::default() }
    }

    fn shed(&mut self) {
        self.walker().into_iter().for_each(|walker| walker.code.shed());
    }
}
