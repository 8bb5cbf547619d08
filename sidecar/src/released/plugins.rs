//! The two runtimes of version 0.1.0, behind the trait that they had then.

use std::rc::Rc;

use anyhow::Result;

use super::walk::{RuntimeFrame, RuntimeUnwinder, Surroundings, Walk};
use crate::core::arch::Cursor;
use crate::core::model::{Frame, Memory, Preferences, Reach, RuntimeId, Stop};
use crate::core::process::launch::Launch;
use crate::core::process::{LiveProcess, Process, Root};
use crate::core::runtime::hotspot::{HotSpot, HotSpotInstance};
use crate::core::runtime::v8::{V8, V8Instance};
use crate::core::runtime::{self, Findings, Instance, PerfMapUse, Runtime as _};
use crate::core::symbol::Module;
use crate::core::unwind::Step;

pub const PLUGINS: &[Plugin] = &[HOTSPOT_PLUGIN, V8_PLUGIN];

pub const HOTSPOT_PLUGIN: Plugin = Plugin {
    detect: |host| host.detect(HotSpotInstance::detect),
    prepare: |command| HotSpot.prepare(command),
    parse_name: |name| HotSpot.parse_jit_name(name),
};

const V8_PLUGIN: Plugin = Plugin {
    detect: |host| host.detect(V8Instance::detect),
    prepare: |command| V8.prepare(command),
    parse_name: |name| V8.parse_jit_name(name),
};

pub const HOTSPOT_PROGRAM: Program = Program { name: "Java", is_command: |command| HotSpot.is_command(command) };

/// A runtime's own program.
pub struct Program {
    pub name: &'static str,
    pub is_command: fn(&Launch) -> bool,
}

pub struct Plugin {
    /// Recognises the runtime in a file that a process has mapped.
    pub detect: fn(&Host<'_>) -> Option<Box<dyn Runtime>>,
    /// Adds what makes the runtime easier to follow to a command that is about to start.
    pub prepare: fn(&mut Launch) -> Result<()>,
    /// Reads a name that the runtime has written to a perf map.
    pub parse_name: fn(&str) -> Option<Frame>,
}

/// A mapped file and its process.
pub struct Host<'a> {
    pub process: Process,
    pub root: Option<&'a Rc<Root>>,
    pub module: &'a Rc<Module>,
    pub bias: u64,
    pub preferences: Preferences,
}

impl Host<'_> {
    fn detect<I: Extras + 'static>(&self, detect: fn(&runtime::Host<'_>) -> Option<I>) -> Option<Box<dyn Runtime>> {
        let Self { module, bias, preferences, .. } = *self;
        let process = &LiveProcess::new(self.process, self.root.cloned());
        let settings = &runtime::Settings::default();
        let instance = detect(&runtime::Host {
            id: RuntimeId::default(),
            process,
            module,
            bias,
            settings,
            preferences,
            has_exact_capture: false,
        })?;
        Some(Box::new(Adapter { instance, reach: Reach::Whole }))
    }
}

pub trait Runtime: RuntimeUnwinder {
    /// For the summary.
    fn engine(&self) -> &'static str;

    /// Whether it has been able to read what it needs to walk.
    fn is_ready(&self) -> bool;

    /// Whether what its frames point to outlasts them by more than a few milliseconds, as a rule.
    fn is_lasting(&self) -> bool {
        false
    }

    fn needs_perf_map(&self) -> bool {
        true
    }

    /// `None` if the frame has no name.
    fn frame(&mut self, frame: RuntimeFrame) -> Option<Frame>;

    /// A better reading of a perf map's name than [`jit_frame`](crate::runtime::jit_frame) has.
    fn jit_frame(&mut self, _name: &str) -> Option<Frame> {
        None
    }

    /// Names generated code that belongs to no function of the program.
    fn stub(&mut self, _address: u64, _around: &Surroundings<'_>) -> Option<RuntimeFrame> {
        None
    }

    /// Leaves out the native frames between and below its own, as an engine inside the runtime does.
    fn skip_native_callers(&mut self, _skip: bool) {}

    /// `tid` is in the process's own namespace.
    fn thread_name(&mut self, _tid: i32, _memory: &dyn Memory) -> Option<String> {
        None
    }

    /// A second look at what [`Self::thread_name`] has found.
    fn is_credible_thread_name(&self, _name: &str, _kernel_name: &str) -> bool {
        true
    }

    /// What it has to say since it was last asked.
    fn findings(&mut self) -> Findings;

    /// No number that it has given out will be asked about again.
    fn shed(&mut self);
}

/// Reaches the three methods that only HotSpot has.
trait Extras: Instance {
    fn hotspot(&self) -> Option<&HotSpotInstance> {
        None
    }

    fn hotspot_mut(&mut self) -> Option<&mut HotSpotInstance> {
        None
    }
}

impl Extras for V8Instance {}

impl Extras for HotSpotInstance {
    fn hotspot(&self) -> Option<&HotSpotInstance> {
        Some(self)
    }

    fn hotspot_mut(&mut self) -> Option<&mut HotSpotInstance> {
        Some(self)
    }
}

struct Adapter<I> {
    instance: I,
    reach: Reach,
}

impl<I: Extras> RuntimeUnwinder for Adapter<I> {
    fn begin(&mut self, around: &Surroundings<'_>) {
        self.instance.begin(&around.to_core());
    }

    fn owns(&self, cursor: &Cursor, around: &Surroundings<'_>) -> bool {
        self.instance.claims(cursor, &around.to_core())
    }

    fn step(&mut self, walk: &mut Walk<'_>) -> Result<Step, Stop> {
        walk.in_core(self.reach, |walk| self.instance.step(walk))
    }

    fn resume(&mut self) -> Option<Cursor> {
        self.instance.resume()
    }
}

impl<I: Extras> Runtime for Adapter<I> {
    fn engine(&self) -> &'static str {
        self.instance.status().engine
    }

    fn is_ready(&self) -> bool {
        self.instance.status().is_ready
    }

    fn is_lasting(&self) -> bool {
        self.instance.status().durability == crate::core::runtime::Durability::Lasting
    }

    fn needs_perf_map(&self) -> bool {
        self.instance.status().perf_map != PerfMapUse::Needless
    }

    fn frame(&mut self, frame: RuntimeFrame) -> Option<Frame> {
        self.instance.frame(frame.to_core())
    }

    fn jit_frame(&mut self, name: &str) -> Option<Frame> {
        self.instance.jit_frame(name)
    }

    fn stub(&mut self, address: u64, around: &Surroundings<'_>) -> Option<RuntimeFrame> {
        self.instance.hotspot_mut()?.stub(address, &around.to_core()).map(RuntimeFrame::of)
    }

    fn skip_native_callers(&mut self, skip: bool) {
        self.reach = if skip { Reach::RuntimeFrames } else { Reach::Whole };
    }

    fn thread_name(&mut self, tid: i32, memory: &dyn Memory) -> Option<String> {
        self.instance.hotspot_mut()?.read_thread_name(tid, memory)
    }

    fn is_credible_thread_name(&self, name: &str, kernel_name: &str) -> bool {
        self.instance.hotspot().is_none_or(|jvm| jvm.is_credible_thread_name(name, kernel_name))
    }

    fn findings(&mut self) -> Findings {
        self.instance.findings()
    }

    fn shed(&mut self) {
        self.instance.evict();
    }
}
