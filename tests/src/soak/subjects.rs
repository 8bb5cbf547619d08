//! Programs of each runtime whose stacks change fast, under each event and each kind of capture.

use nix::sys::signal::Signal;

use super::hostile::{self, HOSTILE};
use super::tally::{Tally, Truth};
use crate::process::{Running, Scratch};
use crate::recording::{OUTPUTS, Recording};
use crate::tools::{Line, NODES, OLDEST_NODE, PYTHONS, all_jdks, java, node, python, stackweave, words, workload};

const THAW: Truth = Truth {
    workload: "Virtual threads that freeze and thaw",
    usual: r"Virtual\.(work|spin)",
    impossible: r"Virtual\.\w+A_.*Virtual\.\w+B_|Virtual\.\w+B_.*Virtual\.\w+A_|Virtual\.(work|spin).*Virtual\.route",
    bound: 1e-4,
};
const JAVASCRIPT: Truth = Truth {
    workload: "JavaScript that is made and collected",
    usual: ";churn ",
    impossible: r"callRed .*;(blue\d|callBlue)|callBlue .*;(red\d|callRed)|;(red|blue)\d.*;(red\d|blue\d|call[RB]|churn )",
    bound: 1e-3,
};
const PYTHON_CALLS: Truth = Truth {
    workload: "Python's brief calls",
    usual: ";split |;_PyEval_EvalFrameDefault",
    impossible: ";(sixty|thirty|ten|spin) .*;(sixty|thirty|ten|split) |;(split|<module>) [^;]*;spin |;spin .*;spin ",
    bound: 1e-3,
};
const PYTHON_CHURN: Truth = Truth {
    workload: "Python that is made and freed",
    usual: ";churn |;_PyEval_EvalFrameDefault",
    impossible: "call_red .*;(blue_one|call_blue)|call_blue .*;(red_one|call_red)",
    bound: 1e-3,
};
const GO: Truth = Truth {
    workload: "Go that switches stacks",
    usual: r"main\.(spin|descend)",
    impossible: r"main\.(tellTime|allocate).*(c_relay|main\.descend)|c_relay.*main\.(tellTime|allocate|grow|descend)|main\.main.*main\.descend|main\.descend.*main\.(main|inCallback|spin)|main\.spin.*main\.inCallback",
    bound: 1e-4,
};

/// Every target has these, beside `cpu`.
const COMMON_EVENTS: [&str; 7] = [
    "-e wall -F 999",
    "-e wall -F 999 --capture perf",
    "-e offcpu --wakers",
    "-e offcpu --capture perf",
    "-e page-faults",
    "-e syscalls:sys_enter_futex",
    "-e uprobe:libc:malloc",
];
const JAVA_EVENTS: [&str; 8] = [
    "-F 5000 --java asgct",
    "-F 5000 --java asgct --capture perf",
    "-e alloc",
    "-e alloc --live",
    "-e lock",
    "-e nativemem --live",
    "-e stall --min-block 1ms",
    "-e ttsp",
];

pub struct Subject {
    truth: Truth,
    line: Line,
    own_events: &'static [&'static str],
}

pub fn all() -> Vec<Subject> {
    let mut all = Vec::new();
    let mut add = |truth, line, own_events| all.push(Subject { truth, line, own_events });
    for (jdk, collector) in all_jdks().zip(["Parallel", "G1", "Shenandoah", "Z"].into_iter().cycle()) {
        add(HOSTILE, hostile::command(jdk, collector, "36000"), &JAVA_EVENTS[..]);
        if jdk >= 21 {
            let flags = format!("{} -XX:+Use{collector}GC -Dknown.garbage=true", hostile::NO_RECURSIVE_INLINING);
            add(THAW, java(jdk, &format!("{flags} Virtual thaw 36000")), &JAVA_EVENTS);
        }
    }
    for version in [OLDEST_NODE].into_iter().chain(NODES) {
        let line = node(version, &format!("--expose-gc {} churn 36000", workload("known.js")));
        add(JAVASCRIPT, line, &["-e stall", "-e nativemem --live"]);
    }
    for minor in PYTHONS {
        for (truth, case) in [(PYTHON_CALLS, "split"), (PYTHON_CHURN, "churn")] {
            add(truth, python(minor, &format!("{} {case} 36000", workload("frames.py"))), &["-e nativemem"]);
        }
    }
    add(GO, words(&format!("{} switches 36000", workload("known-go-pie"))), &["-e nativemem"]);
    all
}

impl Subject {
    pub fn is(&self, text: &str) -> bool {
        self.line.join(" ").contains(text)
    }

    fn record(&self, target: &mut Running, flags: &str, seconds: f64) -> Recording {
        let scratch = Scratch::default();
        let mut sidecar = scratch.start(&stackweave(&format!("record {OUTPUTS} -p {} {flags}", target.pid())));
        sidecar.wait_to_say("recording");
        // In steps, since a target that uses no more CPU time has hung.
        for _ in 0..(seconds / 0.25).ceil() as u32 {
            target.wait_for_work(0.25);
        }
        sidecar.signal(Signal::SIGINT);
        assert!(sidecar.wait().success() && !sidecar.stderr().contains("panicked"), "{sidecar}");
        assert!(target.is_alive(), "{sidecar}\n{target}");
        Recording::from(&scratch, sidecar)
    }

    /// Records one process under each event for a moment, and its CPU for `seconds` of its time at the highest rate.
    pub fn round(&self, seconds: f64) -> Tally {
        let (scratch, mut tally) = (Scratch::default(), Tally::default());
        let mut target = scratch.ready(&self.line);
        for (flags, part) in [("-F 25000", 0.8), ("-F 10000 --capture perf --java vm", 0.2)] {
            let recording = self.record(&mut target, flags, part * seconds);
            recording.stacks.assert_share(self.truth.usual, 1.0..);
            tally.add(self.truth, &recording);
        }
        for flags in COMMON_EVENTS.iter().chain(self.own_events) {
            // JDK 8 has no sampler of allocations.
            if !(flags.contains("-e alloc") && self.is("/jdk8/")) {
                tally.add(self.truth, &self.record(&mut target, flags, seconds / 40.0));
            }
        }
        tally
    }
}
