//! Why a sample is lost, cut or unnamed, and what would mend that in this very recording.

use std::collections::BTreeSet;

use super::{Engine, Options, Plan, Target};
use crate::advice::{Advice, Right};
use crate::sample::{Loss, Request};
use crate::unwind::Stop;

const FEW: &str = "none is needed while they are few";

/// Why a frame has no name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Unnamed {
    /// With the file's name.
    NoSymbol(String),
    Unreadable(String),
    /// With the cure that fits its process.
    Generated(String),
    Kernel,
    /// The runtime had let go of the function by the time it was asked.
    Gone,
}

/// The facts of a recording on which its advice depends. The default is for one that was made by another tool.
#[derive(Clone, Copy, Debug, Default)]
pub struct Circumstances {
    is_ours: bool,
    has_small_copy: bool,
    has_most_frames: bool,
    has_waits: bool,
    /// Whether `--java asgct` would take stacks that are now copied.
    pub(crate) agent_would_help: bool,
    pub(crate) has_command_failed: bool,
}

impl Circumstances {
    pub(crate) fn new(options: &Options, plan: &Plan) -> Self {
        let names_jvms = matches!(options.target, Target::Command(_) | Target::Processes(_));
        Self {
            is_ours: true,
            has_small_copy: options.stack_size.is_some_and(|size| size < Request::MAX_STACK_SIZE),
            has_most_frames: options.max_depth == Some(u16::MAX),
            has_waits: plan.all_waits.or(plan.chosen_waits).is_some(),
            agent_would_help: names_jvms && plan.can_signal() && options.engine != Engine::Asgct,
            has_command_failed: false,
        }
    }

    pub(crate) fn of_loss(self, loss: &Loss) -> Advice {
        match loss {
            Loss::KernelRing if !self.is_ours => {
                Advice::new("the kernel's ring was full", "record with a lower -F, or a larger `perf record -m`")
            }
            Loss::KernelRing => Advice::new("the kernel's ring was full", "lower -F or --stack-size, or raise -c"),
            Loss::AgentRing => Advice::new("the agent's ring was full", "lower -F, or raise -c"),
            Loss::Backlog => Advice::new("stackweave could not keep up", "lower -F, or give it more CPU"),
        }
    }

    fn cure_for_depth(self, engines: &BTreeSet<&str>) -> String {
        let mut cures = Vec::new();
        if !self.is_ours {
            cures.push("record with `--call-graph dwarf,65528`, which is the most that the kernel copies");
        }
        if self.has_small_copy {
            cures.push("raise --stack-size to 64k");
        }
        if self.agent_would_help && engines.contains("vm") {
            cures.push("for Java pass `--java asgct`, which takes any depth");
        }
        if cures.is_empty() && engines.contains("asgct") && !engines.contains("vm") {
            cures.push("none is needed while they are few: the agent takes a deep thread over");
        }
        if cures.is_empty() {
            cures.push("none: the kernel copies no more, and past that follows only frame pointers");
        }
        cures.join("; or ")
    }

    pub(crate) fn of_stop(self, stop: &Stop, engines: &BTreeSet<&str>) -> Advice {
        match stop {
            Stop::CopyEnded => Advice::new("the stack is deeper than its copy", self.cure_for_depth(engines)),
            Stop::NoCaller => Advice::new(
                "code had neither unwind tables nor a frame pointer",
                "none is needed while they are few; C and C++ get tables from -fasynchronous-unwind-tables",
            ),
            Stop::Unwalkable => Advice::new("a Java frame was being replaced, or its code had changed", FEW),
            Stop::Frozen => Advice::new(
                "a virtual thread's older frames lay in the heap",
                "none: its newer frames and its carrier's are shown",
            ),
            Stop::TooDeep => Advice::new(
                "the stack has too many frames",
                if engines.contains("asgct") && !self.has_most_frames {
                    "raise --max-depth (the agent's jstackdepth=)"
                } else {
                    "none: no stack is followed past 65,535 frames"
                },
            ),
            Stop::NoStack => Advice::new(
                "no stack was taken: a process was starting or ending, a wait had no sample, or the agent did not answer",
                match Right::Sample.way().filter(|_| self.has_waits) {
                    Some(way) => format!("for waits, {way}"),
                    None if engines.contains("asgct") => "if they are many, lower -F".into(),
                    None => "none: a process has no stack during its exec and its exit".into(),
                },
            ),
        }
    }
}

pub fn of_unnamed(reason: &Unnamed) -> Advice {
    match reason {
        Unnamed::NoSymbol(file) => Advice::new(
            format!("{file} has no symbol for the address"),
            "install its debug symbols, or pass --debug-dir",
        ),
        Unnamed::Unreadable(file) => {
            Advice::new(format!("{file} could not be read"), Right::Mount.or(&["pass --symfs with a copy of it"]))
        }
        Unnamed::Generated(cure) => Advice::new("generated code has no name", cure),
        Unnamed::Kernel => Advice::new(
            "the kernel's symbols are hidden or are another kernel's",
            crate::symbol::Kernel::cure_for_hidden_names(),
        ),
        Unnamed::Gone => Advice::new("a function was unloaded or moved before it could be named", FEW),
    }
}

/// For generated code in a process that has no runtime of ours, and no map.
pub fn cure_for_unmapped(program: &str) -> &'static str {
    let cures = [
        ("python", "start it with `-X perf`, and turn on the perf map of any other JIT compiler in it"),
        ("dotnet", "start it with DOTNET_PerfMapEnabled=3"),
        ("beam", "start it with `+JPperf map`"),
        ("ruby", "start it with --yjit-perf"),
        ("php", "start it with opcache.jit_debug=0x10"),
        ("wasmtime", "start it with --profile=perfmap"),
    ];
    let known = cures.iter().find(|(name, _)| program.starts_with(name));
    known.map_or("have what generates the code write a perf map or a jitdump file", |(_, cure)| cure)
}
