//! The seam for runtimes that unwind and name their own frames, and the list of them.

use std::rc::Rc;

use anyhow::Result;

use crate::advice::Advice;
use crate::symbol::{Frame, Kind, Module};
use crate::target::launch::Launch;
use crate::target::{Memory, Process, Root};
use crate::unwind::{RuntimeFrame, RuntimeUnwinder, Surroundings};

pub const PLUGINS: &[Plugin] = &[crate::hotspot::PLUGIN, crate::v8::PLUGIN];
const PROGRAMS: &[Program] = &[crate::hotspot::PROGRAM, crate::v8::PROGRAM];

/// A runtime's own program. A command that is one gets nothing that is meant for another runtime.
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

#[derive(Clone, Copy, Debug, Default)]
pub struct Preferences {
    pub lines: bool,
    pub source_maps: bool,
    /// Use two ways where there are two, and count how often they agree.
    pub cross_check: bool,
}

/// A mapped file and its process.
pub struct Host<'a> {
    pub process: Process,
    pub root: Option<&'a Rc<Root>>,
    pub module: &'a Rc<Module>,
    pub bias: u64,
    pub preferences: Preferences,
}

#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Agreement {
    pub compared: u64,
    pub agreed: u64,
}

impl Agreement {
    pub fn count(&mut self, agreed: bool) {
        self.add(Self { compared: 1, agreed: agreed.into() });
    }

    pub fn add(&mut self, other: Self) {
        self.compared += other.compared;
        self.agreed += other.agreed;
    }
}

#[derive(Default)]
pub struct Findings {
    pub notes: Vec<Advice>,
    pub agreement: Agreement,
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

    /// A better reading of a perf map's name than [`jit_frame`] has.
    fn jit_frame(&mut self, _name: &str) -> Option<Frame> {
        None
    }

    /// Names generated code that belongs to no function of the program.
    fn stub(&mut self, _address: u64, _around: &Surroundings<'_>) -> Option<RuntimeFrame> {
        None
    }

    /// Leaves out the native frames between and below its own, as an engine inside the runtime does.
    fn skip_native_callers(&mut self, _skip: bool) {}

    /// Whether the next sample was taken after the instruction that it is due to, as a timer's is.
    fn allow_for_skid(&mut self, _has_skid: bool) {}

    /// What the user can do about generated code that has no name.
    fn cure_for_unnamed_code(&self) -> Option<&'static str> {
        None
    }

    /// Whether it can tell this name of a perf map without the map, so that the name need not be kept.
    fn can_name(&self, _jit_name: &str) -> bool {
        false
    }

    /// Whether the process writes its perf map only because we have launched it.
    fn has_our_map(&self) -> bool {
        false
    }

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

/// The name of the runtime whose own program a command is.
pub fn of_command(launch: &Launch) -> Option<&'static str> {
    PROGRAMS.iter().find(|program| (program.is_command)(launch)).map(|program| program.name)
}

/// The frame for a name in a perf map or a jitdump file.
pub fn jit_frame(name: &str) -> Frame {
    PLUGINS.iter().find_map(|plugin| (plugin.parse_name)(name)).unwrap_or_else(|| Frame::new(name, Kind::Jit))
}
