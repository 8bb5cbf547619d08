//! What each profiler costs its target.

use std::time::Instant;

use stackweave_tests::process::{Scratch, cpu_seconds, megabytes};
use stackweave_tests::recording::{OUTPUTS, Stacks};
use stackweave_tests::tools::{Line, java, stackweave, tool, words, workload};

use crate::table::compare;

pub const JDK: u32 = 21;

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

impl Profiler {
    pub fn line(self, scratch: &Scratch, hertz: u64, arguments: &str) -> Line {
        match self {
            Self::None => java(JDK, arguments),
            Self::Peer => {
                let library = "linux-x64/libasyncProfiler.so";
                if !scratch.path(library).exists() {
                    scratch.run(&words(&format!(
                        "{} xf {} {library}",
                        tool("jdk21/bin/jar"),
                        tool("jars/async-profiler.jar")
                    )));
                }
                let options = format!("start,event=cpu,interval={},file=peer.collapsed", 1_000_000_000 / hertz);
                java(JDK, &format!("-agentpath:{}={options} {arguments}", scratch.path(library).display()))
            }
            Self::Perf => [
                words(&format!("perf record -N -B -g -e cpu-clock -F {hertz} --")),
                java(JDK, &format!("-XX:+PreserveFramePointer {arguments}")),
            ]
            .concat(),
            Self::Ours(engine) => {
                [stackweave(&format!("record {OUTPUTS} --java {engine} -F {hertz} --")), java(JDK, arguments)].concat()
            }
        }
    }
}

fn print_ratios(speeds: &[f64]) {
    let slowdown = |index: usize| 100.0 * (1.0 - speeds[index] / speeds[0]);
    let parts = (1..speeds.len())
        .map(|index| format!("{} {:.1}% ({:.2})", PROFILERS[index].0, slowdown(index), slowdown(index) / slowdown(1)));
    println!("\nSlowdown, and its ratio to async-profiler's: {}", parts.collect::<Vec<_>>().join(", "));
}

pub fn workloads(rounds: usize) {
    let scratch = Scratch::default();
    for (hertz, case) in [(5000, "Known split 2"), (5000, "Known deep 2"), (5000, "Compile 40"), (99, "Known split 2")]
    {
        let medians =
            compare(&format!("{case} at {hertz} Hz"), ["rounds", "JVM's MB"], &PROFILERS, rounds, |profiler| {
                let (mut run, mut peak) = (scratch.ready(&profiler.line(&scratch, hertz, case)), 0.0f64);
                let jvm = run.innermost();
                while !run.stdout().contains("rounds") && run.is_alive() {
                    peak = peak.max(megabytes(jvm, "VmRSS").unwrap_or(0.0));
                    std::thread::sleep(std::time::Duration::from_millis(200));
                }
                run.wait();
                [run.number_after("rounds"), peak]
            });
        print_ratios(&medians.iter().map(|median| median[0]).collect::<Vec<_>>());
    }
}

pub fn service(rounds: usize) {
    let scratch = Scratch::default();
    for hertz in [5000, 99] {
        let medians = compare(
            &format!("Netty under wrk at {hertz} Hz"),
            ["requests a second", "p99 ms"],
            &PROFILERS,
            rounds,
            |profiler| {
                let service = scratch.ready(&profiler.line(&scratch, hertz, "Service"));
                let load = || {
                    scratch.run(&words(&format!(
                        "wrk -t1 -c8 -d3s --latency http://127.0.0.1:{}/",
                        service.number_after("ready")
                    )))
                };
                // The first load warms the JVM up.
                let (_, measured) = (load(), load());
                let latency = measured.stdout().lines().find_map(|line| {
                    let text = line.trim().strip_prefix("99%")?.trim();
                    [("us", 1e-3), ("ms", 1.0), ("s", 1e3)]
                        .into_iter()
                        .find_map(|(unit, factor)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * factor))
                });
                [measured.number_after("Requests/sec:"), latency.expect("wrk prints its percentiles")]
            },
        );
        print_ratios(&medians.iter().map(|median| median[0]).collect::<Vec<_>>());
    }
}

pub fn idle_agent(rounds: usize) {
    let scratch = Scratch::default();
    let variants = [
        ("none", String::new()),
        ("idle agent", format!("-agentpath:{}", scratch.run(&stackweave("agent-path")).stdout().trim())),
    ];
    let start_up = compare("Start-up", ["ms"], &variants, rounds * 20, |flag| {
        let (line, start) = (java(JDK, &format!("{flag} Known split 0")), Instant::now());
        let jvm = std::process::Command::new(&line[0])
            .args(&line[1..])
            .stdout(std::process::Stdio::piped())
            .spawn()
            .expect("java runs");
        let (pid, _) = (jvm.id(), jvm.wait_with_output());
        let elapsed = start.elapsed();
        let _ = std::fs::remove_file(format!("/tmp/perf-{pid}.map"));
        [elapsed.as_secs_f64() * 1e3]
    });
    let speed = compare("Known stubs", ["rounds"], &variants, rounds * 2, |flag| {
        [scratch.run(&java(JDK, &format!("{flag} Known stubs 1.5"))).number_after("rounds")]
    });
    println!(
        "\nStart-up {:+.1}%, throughput {:+.1}%",
        100.0 * (start_up[1][0] / start_up[0][0] - 1.0),
        100.0 * (speed[1][0] / speed[0][0] - 1.0)
    );
}

/// Two threads on one core, which switch twice in a round.
pub fn off_cpu(rounds: usize) {
    let (scratch, seconds) = (Scratch::default(), 3.0);
    let target = words(&format!("taskset -c 0 {} switches {seconds}", workload("waits")));
    let variants = [
        ("none", target.clone()),
        ("-e offcpu", [stackweave(&format!("record {OUTPUTS} -e offcpu --")), target].concat()),
    ];
    let medians = compare(
        "Switches",
        ["switches a second", "sidecar's % of a core", "total, % of the truth"],
        &variants,
        rounds,
        |line| {
            scratch.write("out.folded", "");
            let mut run = scratch.ready(line);
            // By then the sidecar has read its symbols.
            run.wait_for_work(1.0);
            let (pid, mut worked, warm, start) = (run.innermost(), 0.0f64, cpu_seconds(run.pid()), Instant::now());
            while run.is_alive() && !run.stdout().contains("rounds") {
                worked = worked.max(cpu_seconds(pid));
                std::thread::sleep(std::time::Duration::from_millis(20));
            }
            let own = (cpu_seconds(run.pid()) - warm) / start.elapsed().as_secs_f64();
            run.wait();
            let own = if line[0] == "taskset" { 0.0 } else { own };
            [
                2.0 * run.number_after("rounds") / seconds,
                100.0 * own,
                Stacks(scratch.read("out.folded")).weight(";pass;") / (2.0 * seconds - worked) / 1e4,
            ]
        },
    );
    let (added, own) = (1e6 / medians[1][0] - 1e6 / medians[0][0], medians[1][1] * 1e5 / medians[1][0]);
    println!(
        "\n{added:.2} µs are added to a switch: at 100,000 a second, {:.1}% of a core in the target and {own:.1}% in the sidecar",
        added * 10.0
    );
}
