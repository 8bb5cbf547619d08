//! One JVM for the walker, from before its tables can be read.

use std::any::Any;
use std::time::Duration;

use super::flags::Flags;
use super::layout::Layout;
use super::structs::{Exports, Structs};
use super::symbols::Symbols;
use super::virtual_threads::{FrozenStack, VirtualLayout, ask};
use super::walker::Walker;
use super::{LIBRARY, Settings, WALKER_ENGINE, launch, methods, names};
use crate::core::advice::Advice;
use crate::core::arch::Cursor;
use crate::core::model::{
    Address, Answers, Ask, Frame, Memory, Pid, RawFrame, Reach, RuntimeFrame, Stop, Task, Timestamp,
};
use crate::core::runtime::{Durability, Findings, Host, Instance, PerfMapUse, Status};
use crate::core::unwind::{RuntimeUnwinder, Step, Surroundings, Walk};

/// Between tries at a VM that is still starting.
const RETRY: Duration = Duration::from_millis(1);
const OTHER_JVM: &str = "have it write a perf map, which names its compiled methods: for OpenJ9, -Xjit:perfTool";

enum State {
    Unread,
    /// The VM has no interpreter yet.
    Starting(Structs, Box<Layout>),
    Ready(Box<Walker>),
    UnknownLayout,
    NotHotSpot,
}

pub struct HotSpotInstance {
    exports: Exports,
    symbols: Symbols,
    naming: methods::Naming,
    state: State,
    next_try: Timestamp,
    /// Between tries at the layout of virtual threads. It grows, as an unknown one is never found.
    pause: Duration,
    ask: Option<Ask>,
    program: Option<String>,
    notes: Vec<Advice>,
    note_at_first_walk: Option<Advice>,
    began_with_agent: bool,
}

impl HotSpotInstance {
    pub fn detect(host: &Host<'_>) -> Option<Self> {
        if host.module.library.name() != LIBRARY {
            return None;
        }
        Some(Self {
            exports: Exports::of(&host.module.file, host.bias),
            symbols: Symbols::of(&host.module.file, host.bias),
            naming: methods::Naming {
                runtime: host.id,
                with_lines: host.preferences.lines,
                with_signatures: host.settings.get::<Settings>().signatures,
            },
            state: State::Unread,
            next_try: Timestamp::BOOT,
            pause: RETRY,
            ask: None,
            program: None,
            notes: Vec::new(),
            note_at_first_walk: None,
            began_with_agent: launch::has_agent_flag(host.process),
        })
    }

    fn read_tables(&mut self, memory: &dyn Memory) {
        if self.exports.is_empty() {
            self.state = State::NotHotSpot;
            self.notes.push(Advice::new("a JVM is not HotSpot, so its stacks cannot be walked", OTHER_JVM));
            return;
        }
        let Some(structs) = Structs::read(&self.exports, memory) else { return };
        match Layout::new(&structs) {
            Ok(layout) => self.state = State::Starting(structs, Box::new(layout)),
            Err(missing) => {
                self.state = State::UnknownLayout;
                self.notes.push(Advice::new(
                    format!(
                        "a JVM's layout is unknown (it has no {missing}), so its stacks cannot be walked from outside"
                    ),
                    "use `--java asgct`, or start it with -XX:+PreserveFramePointer and run `stackweave perfmap PID`",
                ));
            }
        }
    }

    fn advance(&mut self, memory: &dyn Memory) {
        if matches!(self.state, State::Unread) {
            self.read_tables(memory);
        }
        let State::Starting(structs, layout) = &self.state else { return };
        let Some(walker) = Walker::new(structs, layout, memory, self.symbols, self.naming) else { return };
        let command = structs.find("Arguments::_java_command").and_then(|place| memory.c_string(memory.u64(place)?));
        self.program = command.and_then(|command| names::program(&command).map(str::to_owned));
        if !self.began_with_agent && Flags::read(structs, memory).describes_every_pc(memory) == Some(false) {
            self.note_at_first_walk = Some(Advice::new(
                "time in code that a JVM compiled without DebugNonSafepoints can show in a neighbouring inlined method",
                "start the JVM with -XX:+UnlockDiagnosticVMOptions -XX:+DebugNonSafepoints, or with the idle agent",
            ));
        }
        log::debug!("a JVM's code cache is at {:x?}", walker.code.places.all);
        self.state = State::Ready(Box::new(walker));
    }

    fn walker(&mut self) -> Option<&mut Walker> {
        match &mut self.state {
            State::Ready(walker) => Some(walker),
            _ => None,
        }
    }

    /// Names generated code that belongs to no method.
    pub fn stub(&mut self, pc: Address, around: &Surroundings<'_>) -> Option<RuntimeFrame> {
        self.walker()?.code.stub_frame(pc, around)
    }

    /// What the heap holds in the place of a thread's name. See [`Self::is_credible_thread_name`].
    pub fn read_thread_name(&mut self, tid: Pid, memory: &dyn Memory) -> Option<String> {
        self.walker()?.threads.name(tid, memory)
    }

    pub fn is_credible_thread_name(&self, name: &str, kernel_name: &str) -> bool {
        matches!(&self.state, State::Ready(walker) if walker.threads.is_credible(name, kernel_name))
    }
}

impl RuntimeUnwinder for HotSpotInstance {
    fn begin(&mut self, around: &Surroundings<'_>) {
        self.catch_up(around.memory, around.time);
        self.notes.extend(self.note_at_first_walk.take());
        if let Some(walker) = self.walker() {
            walker.anchor = None;
            walker.code.begin(around);
        }
    }

    fn claims(&self, cursor: &Cursor, around: &Surroundings<'_>) -> bool {
        let pc = cursor.pc();
        match &self.state {
            State::Ready(walker) => walker.code.contains(pc),
            // Without a frame pointer in every frame, a step by it could pass over some in silence.
            State::UnknownLayout | State::NotHotSpot => {
                around.code.is_generated(pc) && around.code.jit_name(pc).is_none()
            }
            State::Unread | State::Starting(..) => around.code.is_generated(pc),
        }
    }

    fn step(&mut self, walk: &mut Walk<'_>) -> Result<Step, Stop> {
        if walk.reach == Reach::Top {
            walk.frames.extend(self.stub(walk.cursor.pc(), walk.around).map(RawFrame::Runtime));
            return Ok(Step::Root);
        }
        self.walker().ok_or(Stop::Unwalkable)?.step(walk)
    }

    fn resume(&mut self) -> Option<Cursor> {
        self.walker()?.anchor.take()
    }
}

impl Instance for HotSpotInstance {
    fn status(&self) -> Status {
        let is_ready = matches!(self.state, State::Ready(_));
        let (perf_map, cure) = match self.state {
            State::NotHotSpot => (PerfMapUse::Needed, OTHER_JVM),
            State::UnknownLayout => (PerfMapUse::Needed, "run `stackweave perfmap PID` during the recording"),
            State::Unread | State::Starting(..) | State::Ready(_) => (
                PerfMapUse::Needless,
                "none is needed while they are few: the JVM was starting or ending, or the code is a library's",
            ),
        };
        // Its tables are read before its first sample.
        let is_lasting = match &self.state {
            State::Ready(walker) => !walker.code.is_churning(),
            state => matches!(state, State::Unread),
        };
        let durability = if is_lasting { Durability::Lasting } else { Durability::Fleeting };
        Status {
            engine: WALKER_ENGINE,
            is_ready,
            generates_code: true,
            durability,
            perf_map,
            cure_for_unnamed_code: Some(cure),
        }
    }

    fn catch_up(&mut self, memory: &dyn Memory, time: Timestamp) {
        if time < self.next_try {
            return;
        }
        self.next_try = time + RETRY;
        if matches!(self.state, State::Unread | State::Starting(..)) {
            self.advance(memory);
        }
        let State::Ready(walker) = &mut self.state else { return };
        walker.virtual_layout = VirtualLayout::read(&walker.threads, memory);
        self.ask = walker.virtual_layout.as_ref().and_then(ask::for_carriers);
        self.pause += self.pause / 4;
        let is_settled = walker.virtual_layout.is_some() || !walker.threads.may_be_virtual();
        self.next_try = if is_settled { Timestamp::NEVER } else { time + self.pause };
    }

    fn ask(&self) -> Option<&Ask> {
        self.ask.as_ref()
    }

    fn task(&self, answers: &Answers) -> Option<Task> {
        let State::Ready(walker) = &self.state else { return None };
        ask::task(walker.virtual_layout.as_ref()?, answers)
    }

    fn walk_trace(&mut self, trace: &dyn Any, walk: &mut Walk<'_>) -> bool {
        let (Some(stack), Some(walker)) = (trace.downcast_ref::<FrozenStack>(), self.walker()) else { return false };
        walker.code.begin(walk.around);
        walker.unmounted(walk, stack)
    }

    fn program(&self) -> Option<&str> {
        self.program.as_deref()
    }

    fn frame(&mut self, frame: RuntimeFrame) -> Option<Frame> {
        self.walker()?.code.methods.frame(frame)
    }

    fn thread_name(&mut self, tid: Pid, kernel_name: &str, memory: &dyn Memory) -> Option<String> {
        self.read_thread_name(tid, memory).filter(|name| self.is_credible_thread_name(name, kernel_name))
    }

    fn findings(&mut self) -> Findings {
        let has_met_virtual_thread =
            self.walker().is_some_and(|walker| std::mem::take(&mut walker.has_met_virtual_thread));
        // `JvmtiExport::get_jvmti_interface` turns on the reporting of switches, and only the VM's tests turn it off.
        if has_met_virtual_thread && self.began_with_agent {
            self.notes.push(Advice::new(
                "the JVM runs virtual threads, and with the agent each of their switches costs up to twice as much",
                "`record --java vm` launches a JVM without it",
            ));
        }
        Findings { notes: std::mem::take(&mut self.notes), ..Findings::default() }
    }

    fn evict(&mut self) {
        if let Some(walker) = self.walker() {
            walker.code.evict();
        }
    }
}
