//! The profilers that are compared, each attached to a running JVM and taken off again.

use nix::sys::signal::Signal;
use stackweave_tests::process::{Running, Scratch, cpu_seconds, wait_for};
use stackweave_tests::recording::{OUTPUTS, Stacks};
use stackweave_tests::tools::{stackweave, tool, words};

const PEER_LIBRARY: &str = "linux-x64/libasyncProfiler.so";

#[derive(Clone, Copy, PartialEq)]
pub enum Profiler {
    None,
    Peer,
    Perf,
    Ours(&'static str),
}

pub const PROFILERS: [(&str, Profiler); 5] = [
    ("none", Profiler::None),
    ("async-profiler", Profiler::Peer),
    ("perf -g", Profiler::Perf),
    ("--java vm", Profiler::Ours("vm")),
    ("--java asgct", Profiler::Ours("asgct")),
];

fn tell_peer(scratch: &Scratch, jvm: &Running, options: &str) {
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
    /// Profiles while `warm_up` and `measure` run. Returns the latter's result, and the profiler's own CPU time
    /// meanwhile, in µs for each period of the JVM's.
    pub fn during<T>(
        self,
        scratch: &Scratch,
        jvm: &Running,
        hertz: u64,
        warm_up: impl FnOnce(),
        measure: impl FnOnce() -> T,
    ) -> (T, f64) {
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
            Self::Ours(engine) => {
                let mut run =
                    scratch.start(&stackweave(&format!("record {OUTPUTS} --java {engine} -F {hertz} -p {pid}")));
                run.wait_to_say("recording");
                Some(run)
            }
        };
        warm_up();
        let times = || [own.as_ref().map_or(0.0, |own| cpu_seconds(own.pid())), cpu_seconds(pid)];
        let (before, result, after) = (times(), measure(), times());
        if let Some(mut own) = own {
            own.signal(Signal::SIGINT);
            own.wait();
        } else if self == Self::Peer {
            tell_peer(scratch, jvm, &format!("stop,collapsed,file={}", folded.display()));
        }
        if matches!(self, Self::Peer | Self::Ours(_)) {
            let (samples, due) = (Stacks(scratch.read("out.folded")).weight(""), (after[1] - before[1]) * hertz as f64);
            assert!(samples > 0.8 * due, "the profiler took {samples} samples, and {due} were due");
        }
        (result, 1e6 * (after[0] - before[0]) / ((after[1] - before[1]) * hertz as f64))
    }
}
