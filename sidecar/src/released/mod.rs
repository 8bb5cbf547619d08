//! The public paths of version 0.1.0. Nothing else imports this.
//!
//! An item that the core still has in the same shape is re-exported. Before the core changes such an item, it gets an
//! adapter here that keeps the old shape.
#![allow(deprecated, reason = "the adapters are made of each other")]

#[deprecated(note = "use `stackweave::Recording`")]
mod events;
#[deprecated(note = "use `stackweave::Profile::read`")]
mod input;
mod output;
#[deprecated(note = "use `stackweave::Recording`")]
mod plugins;
#[deprecated(note = "use `stackweave::Recording`")]
mod pump;
#[deprecated(note = "use `stackweave::Recording`")]
mod session;
#[deprecated(note = "use `stackweave::Recording`")]
mod sources;
#[deprecated(note = "use `stackweave::Recording`")]
mod walk;
#[deprecated(note = "use `stackweave::Recording`, or `stackweave::Profile::read` for a perf.data")]
mod weaver;

pub mod advice {
    pub use crate::core::advice::Advice;
}

pub mod bundle {
    pub use crate::core::runtime::bundle::{AGENT, AGENT_NAME, Bundle};
}

pub mod cli {
    pub use crate::core::cli::main;
}

pub mod fleet {
    pub use crate::core::export::{Push, Settings};
}

pub mod format {
    pub use super::output::Format;
    pub use crate::core::format::{MAX_DEPTH, Style};

    pub mod firefox {
        pub use crate::core::format::firefox::write;
    }

    pub mod folded {
        pub use crate::core::format::folded::{write, write_comparison};
    }

    pub mod html {
        pub use crate::core::format::html::write;
    }

    pub mod input {
        pub use crate::core::format::input::Input;
        pub use crate::core::session::input::Settings;
        pub use crate::released::input::{is_for_emptiness, read, read_from};
    }

    pub mod jstack {
        pub use crate::core::format::jstack::STATES;
    }

    pub mod output {
        pub use crate::core::format::output::{Occasion, check, is_stdout, write};
        pub use crate::released::output::Output;
    }

    pub mod perf_data {
        pub use crate::core::format::input::PERF_DATA_MAGIC as MAGIC;
    }

    pub mod perf_script {}

    pub mod pprof {
        pub use crate::core::format::pprof::write;
    }

    pub mod report {
        pub use crate::core::format::report::{Layout, Table, write, write_changes};
    }

    pub mod svg {
        pub use crate::core::format::svg::{write, write_comparison};
    }
}

pub mod hotspot {
    pub use super::plugins::{HOTSPOT_PLUGIN as PLUGIN, HOTSPOT_PROGRAM as PROGRAM};
    pub use crate::core::runtime::hotspot::Jvm;

    pub mod attach {
        pub use crate::core::runtime::hotspot::attach::{Target, check};
    }

    pub mod deliver {
        pub use crate::core::runtime::hotspot::deliver::load;
    }

    pub mod launch {
        pub use crate::core::runtime::hotspot::launch::{began_with_agent, for_walker, is_java, with_agent};
    }

    pub mod locks {
        pub use crate::core::runtime::hotspot::locks::awaited;
    }

    pub mod names {
        pub use crate::core::runtime::hotspot::names::{
            LAMBDA_PATTERN, class, descriptor, from_agent, from_perf_map, text,
        };
    }
}

pub mod profile {
    pub use crate::core::profile::{
        Block, Comparison, Frame, FrameId, Graph, Key, Kind, Label, LabelValue, Labeller, Library, Metric, Moment,
        Owner, OwnerId, Profile, StackId, Stacks, Tier, Timeline, View,
    };
}

pub mod record {
    pub use super::session::{Glance, Options, Plan, Sink, glance, run, runtime_of};
    pub use super::weaver::{Origin, Summary, Tap, Weaver};
    pub const OWN_EVENTS: [(&str, &str); 5] = *crate::core::cli::list::OWN_EVENTS.first_chunk().unwrap();
    pub use crate::core::pipeline::Detail;
    pub use crate::core::runtime::hotspot::{Engine, agent_of};
    pub use crate::core::session::{Relay, Target};
}

pub mod runtime {
    pub use super::plugins::{Host, PLUGINS, Plugin, Program, Runtime};
    pub use crate::core::model::Preferences;
    pub use crate::core::runtime::{Agreement, Findings, jit_frame, of_command};
}

pub mod sample {
    pub use super::events::Loss;
    pub use super::events::{AgentPart, Event, Sample, Timed};
    pub use super::pump::{Batch, Pump, Source};
    pub use super::sources::{AgentSource, Filter, OffCpu, PerCpu, Request, Signals};
    pub use crate::core::model::{Probe, State, Token};
    pub use crate::core::runtime::hotspot::agent::AgentProbes;
    pub use crate::core::source::{Controls, Mark, Rate, Reservation, Scope};

    pub mod blocked {
        pub use crate::released::sources::{capture, run_time, state_letter};
    }

    pub mod counters {
        pub use crate::core::source::counters::{Counters, Reading};
    }

    pub mod decode {
        pub use crate::released::sources::{sample, side_band};
    }

    pub mod event {
        pub use crate::core::source::perf_event::{HARDWARE, PerfEvent, SOFTWARE, TRACEPOINT};
    }

    pub mod link {
        pub use crate::core::runtime::hotspot::agent::link::{Link, beacon};
    }

    pub mod perf {
        pub use crate::core::source::perf::{
            Access, builder, check, descriptor, explain, for_records, may_sample_cpus, online_cpus, open, parse_info,
            redirect, set_period,
        };
    }
}

pub mod symbol {
    pub use crate::core::model::{Frame, Kind, Library};
    pub use crate::core::symbol::{
        AddressSpace, Elf, Kernel, KernelNames, Module, Modules, Region, SearchPaths, SpaceView, demangle,
        without_parameters,
    };

    pub mod jit {
        pub use crate::core::symbol::jit::{Feed, Jitdump, Parser, PerfMap, Store};
    }
}

pub mod target {
    pub use crate::core::model::{Mapping, Memory, Pid};
    pub use crate::core::process::{
        Process, ProcessMemory, Root, Status, as_user, in_namespace, kernel_setting, raise_descriptor_limit,
    };

    pub const MILLISECOND: u64 = 1_000_000;
    pub const SECOND: u64 = 1_000_000_000;

    /// Nanoseconds of `CLOCK_MONOTONIC`, the clock of every sample.
    pub fn now() -> u64 {
        crate::core::model::Timestamp::now().nanos()
    }

    pub mod cgroup {
        pub use crate::core::process::cgroup::{hierarchy, locate, members, memory_room, of};
    }

    pub mod find {
        pub use crate::core::process::find::{matching, process};
    }

    pub mod launch {
        pub use crate::core::process::launch::{Child, Launch, which};
    }
}

pub mod text {
    pub use crate::core::text::{is_unprintable, printable};
}

pub mod unwind {
    pub use super::walk::{RawFrame, RuntimeFrame, RuntimeUnwinder, Surroundings, Untabled, Walk};
    pub use crate::core::arch::Cursor;
    pub use crate::core::model::{FrameAddress, Stack, Stop, Tier};
    pub use crate::core::unwind::{Code, CodeMap, Rule, Step, Tables, frame_pointer_step};

    pub mod x86_64 {
        pub use crate::core::arch::x86_64::{
            CALLEE_SAVED, Caller, FP, IP, Landmark, Machine, PERF_NUMBERS, R13, R15, RBX, RDX, RunEnd, SP,
            SYSCALL_LENGTH, Traced, Value, Verdict, in_prologue, steady_run, trace,
        };
        pub use crate::core::model::Registers;
    }
}
