//! The profilers that are compared, each attached to a running target and taken off again.

use std::time::Instant;

use nix::sys::signal::Signal;
use stackweave_tests::process::{Running, Scratch, cpu_seconds, megabytes, wait_for};
use stackweave_tests::recording::{OUTPUTS, Stacks};
use stackweave_tests::tools::{stackweave, tool, words};

const PEER_LIBRARY: &str = "linux-x64/libasyncProfiler.so";
/// Flags with which a healthy target has no samples.
pub const STALLS: &str = "-e stall";

#[derive(Clone, Copy, PartialEq)]
pub enum Profiler {
    None,
    Peer,
    Perf,
    /// With these flags.
    Ours(&'static str),
}

pub const PROFILERS: [(&str, Profiler); 6] = [
    ("none", Profiler::None),
    ("async-profiler", Profiler::Peer),
    ("perf -g", Profiler::Perf),
    ("stackweave", Profiler::Ours("")),
    ("--capture perf --java vm", Profiler::Ours("--capture perf --java vm")),
    ("--capture perf --java asgct", Profiler::Ours("--capture perf --java asgct")),
];

/// What a profiler's own process takes.
#[derive(Clone, Copy)]
pub struct OwnCost {
    pub percent_of_a_core: f64,
    /// For each period of the target's CPU time.
    pub microseconds_a_sample: f64,
    pub peak_megabytes: f64,
}

pub fn tell_peer(scratch: &Scratch, jvm: &Running, options: &str) {
    if !scratch.path(PEER_LIBRARY).exists() {
        scratch.run(&words(&format!(
            "{} xf {} {PEER_LIBRARY}",
            tool("jdk21/bin/jar"),
            tool("jars/async-profiler.jar")
        )));
    }
    let (pid, library) = (jvm.pid(), scratch.path(PEER_LIBRARY));
    scratch.run(&stackweave(&format!("jcmd {pid} JVMTI.agent_load {} \"{options}\"", library.display())));
}

impl Profiler {
    /// Profiles while `warm_up` and `measure` run. Returns the latter's result, and the profiler's own cost
    /// meanwhile.
    pub fn during<T>(
        self,
        scratch: &Scratch,
        jvm: &Running,
        hertz: u64,
        warm_up: impl FnOnce(),
        measure: impl FnOnce() -> T,
    ) -> (T, OwnCost) {
        let (pid, folded) = (jvm.pid(), scratch.path("out.folded"));
        let _ = (std::fs::remove_file(&folded), std::fs::remove_file(scratch.path("perf.data")));
        let own = match self {
            Self::None => None,
            Self::Peer => {
                tell_peer(scratch, jvm, &format!("start,event=cpu,interval={}", 1_000_000_000 / hertz));
                None
            }
            Self::Perf => {
                let run = scratch.start(&words(&format!("perf record -N -B -g -e cpu-clock -F {hertz} -p {pid}")));
                wait_for("perf", || scratch.path("perf.data").metadata().ok().filter(|facts| facts.len() > 0));
                Some(run)
            }
            Self::Ours(flags) => {
                let mut run = scratch.start(&stackweave(&format!("record {OUTPUTS} {flags} -F {hertz} -p {pid}")));
                run.wait_to_say("recording");
                Some(run)
            }
        };
        warm_up();
        let times = || [own.as_ref().map_or(0.0, |own| cpu_seconds(own.pid())), cpu_seconds(pid)];
        let start = Instant::now();
        let (before, result, after) = (times(), measure(), times());
        let cost = OwnCost {
            percent_of_a_core: 100.0 * (after[0] - before[0]) / start.elapsed().as_secs_f64(),
            microseconds_a_sample: 1e6 * (after[0] - before[0]) / ((after[1] - before[1]) * hertz as f64),
            peak_megabytes: own.as_ref().and_then(|own| megabytes(own.pid(), "VmHWM")).unwrap_or(0.0),
        };
        if let Some(mut own) = own {
            own.signal(Signal::SIGINT);
            own.wait();
        } else if self == Self::Peer {
            tell_peer(scratch, jvm, &format!("stop,collapsed,file={}", folded.display()));
        }
        if matches!(self, Self::Peer | Self::Ours(_)) && self != Self::Ours(STALLS) {
            let (samples, due) = (Stacks(scratch.read("out.folded")).weight(""), (after[1] - before[1]) * hertz as f64);
            assert!(samples > 0.8 * due || due < 10.0, "the profiler took {samples} samples, and {due} were due");
        }
        (result, cost)
    }
}
