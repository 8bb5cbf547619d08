//! One runtime in one process. A process may hold several.

use std::any::Any;
use std::rc::Rc;

use super::options::Settings;
use crate::core::advice::Advice;
use crate::core::model::{
    Address, Answers, Ask, Frame, Memory, Pid, Preferences, RuntimeFrame, RuntimeId, Task, Timestamp,
};
use crate::core::process::ProcessView;
use crate::core::symbol::Module;
use crate::core::unwind::{RuntimeUnwinder, Walk};

/// A mapped file and its process.
pub struct Host<'a> {
    /// For the instance's frames.
    pub id: RuntimeId,
    pub process: &'a dyn ProcessView,
    pub module: &'a Rc<Module>,
    /// What was added to the addresses that the file was linked for.
    pub bias: u64,
    pub settings: &'a Settings,
    pub preferences: Preferences,
    /// Whether samples will come with what it asks for.
    pub has_exact_capture: bool,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PerfMapUse {
    /// The instance names all of its generated code itself.
    Needless,
    Needed,
    /// It is needed, and is written only because we have launched the process. So what has been read may go.
    Ours,
}

/// For how long what an instance's frames point to outlasts them, as a rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Durability {
    /// For a few milliseconds.
    Fleeting,
    /// For long enough under exact capture, which copies what it asks for.
    WithAnswers,
    Lasting,
}

/// How an instance stands at the moment.
#[derive(Clone, Copy, Debug)]
pub struct Status {
    /// For the summary.
    pub engine: &'static str,
    /// Whether it has been able to read what it needs to walk.
    pub is_ready: bool,
    /// Whether generated code is as a rule its own. One that only interprets, or is compiled ahead, may host any other.
    pub generates_code: bool,
    pub durability: Durability,
    pub perf_map: PerfMapUse,
    /// What the user can do about generated code that has no name.
    pub cure_for_unnamed_code: Option<&'static str>,
}

pub trait Instance: RuntimeUnwinder {
    fn status(&self) -> Status;

    /// Reads what it could not read yet of a runtime that is starting. It is called before each sample, and before the
    /// first of a process that was running already.
    fn catch_up(&mut self, _memory: &dyn Memory, _time: Timestamp) {}

    /// What is to be copied with each sample of the process, where that can be done. Once there is one, it stays.
    fn ask(&self) -> Option<&Ask> {
        None
    }

    /// For its ask, of a process's first thread while that is blocked. Any other's is found above its stack.
    fn first_thread_pointer(&self, _tid: Pid, _memory: &dyn Memory) -> Option<Address> {
        None
    }

    /// What the sample's thread was carrying.
    fn task(&self, _answers: &Answers) -> Option<Task> {
        None
    }

    /// Pushes the frames of a trace, if that is its own and can be walked, and tells whether it has.
    fn walk_trace(&mut self, _trace: &dyn Any, _walk: &mut Walk<'_>) -> bool {
        false
    }

    /// A better name for its process than the kernel's.
    fn process_name(&self, _kernel_name: &str) -> Option<&'static str> {
        None
    }

    /// What it runs, which tells its processes apart.
    fn program(&self) -> Option<&str> {
        None
    }

    /// `None` if the frame has no name.
    fn frame(&mut self, frame: RuntimeFrame) -> Option<Frame>;

    /// A better reading of a perf map's name than [`jit_frame`](super::jit_frame) has.
    fn jit_frame(&mut self, _name: &str) -> Option<Frame> {
        None
    }

    /// Whether it can tell this name of a perf map without the map, so that the name need not be kept.
    fn can_name(&self, _jit_name: &str) -> bool {
        false
    }

    /// `tid` is in the process's own namespace.
    fn thread_name(&mut self, _tid: Pid, _kernel_name: &str, _memory: &dyn Memory) -> Option<String> {
        None
    }

    /// What it has to say since it was last asked.
    fn findings(&mut self) -> Findings {
        Findings::default()
    }

    /// No frame that it has given out will be asked about again, so it may evict their functions.
    fn evict(&mut self) {}
}
