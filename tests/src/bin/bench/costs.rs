//! What the sidecar itself takes: CPU, memory and time, and how they grow.

use std::time::Instant;

use nix::sys::signal::Signal;
use stackweave_tests::process::{Running, Scratch, cpu_seconds, megabytes};
use stackweave_tests::recording::{OUTPUTS, Recording};
use stackweave_tests::tools::{java, stackweave, workload};

use crate::slowdown::JDK;
use crate::table::compare;

const ENGINES: [(&str, &str); 3] = [
    ("stackweave", ""),
    ("--capture perf --java vm", "--capture perf --java vm"),
    ("--capture perf --java asgct", "--capture perf --java asgct"),
];

/// Waits for the end of a process, and gives its own CPU seconds and its peak MB.
pub fn watch(run: &mut Running) -> (f64, f64) {
    let (mut cpu, mut peak) = (0.0f64, 0.0f64);
    while run.is_alive() {
        (cpu, peak) = (cpu.max(cpu_seconds(run.pid())), peak.max(megabytes(run.pid(), "VmHWM").unwrap_or(0.0)));
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    assert!(run.wait().success(), "{run}");
    (cpu, peak)
}

pub fn sidecar(rounds: usize) {
    let scratch = Scratch::default();
    let jvm = scratch.ready(&java(JDK, "Compile 3600"));
    jvm.wait_for_work(45.0);
    let columns = ["µs a sample", "% lost", "MB", "s to the first sample", "s to the file"];
    compare("Warm javac at 5 kHz, beside a busy core", columns, &ENGINES, rounds, |flags| {
        let (_busy, start) = (scratch.start(&[workload("known"), "60".into()]), Instant::now());
        let mut run = scratch.start(&stackweave(&format!("record {OUTPUTS} {flags} -F 5000 -p {}", jvm.pid())));
        run.wait_to_say("recording");
        let to_first = start.elapsed();
        // The sidecar's caches fill first. A sample stands for a period of the JVM's CPU time.
        let [warm, end] = [3.0, 4.0].map(|seconds| {
            jvm.wait_for_work(seconds);
            [run.pid(), jvm.pid()].map(cpu_seconds)
        });
        let stop = Instant::now();
        run.signal(Signal::SIGINT);
        let ((_, peak), to_file) = (watch(&mut run), stop.elapsed());
        let recording = Recording::from(&scratch, run);
        let lost = 100.0 * recording.count("lost") / (recording.count("lost") + recording.count("samples"));
        [
            1e6 * (end[0] - warm[0]) / ((end[1] - warm[1]) * 5000.0),
            lost,
            peak,
            to_first.as_secs_f64(),
            to_file.as_secs_f64(),
        ]
    });
}

pub fn scaling(rounds: usize) {
    let scratch = Scratch::default();
    let measure = |flags: &str, command: Vec<String>| {
        let (cpu, peak) =
            watch(&mut scratch.start(&[stackweave(&format!("record {OUTPUTS} -F 1000 {flags} --")), command].concat()));
        [cpu, peak]
    };
    let threads = |count: u32, flags| (flags, java(JDK, &format!("-Dknown.threads={count} Known threads 1")));
    let processes = |count: u32| {
        ("", vec!["sh".into(), "-c".into(), format!("for i in $(seq {count}); do {} 0.002; done", workload("known"))])
    };
    let seconds = |count: u32| ("", java(JDK, &format!("Known stubs {count}")));
    let variants = [
        ("200 threads, asgct", threads(200, "--java asgct")),
        ("2,000 threads, asgct", threads(2000, "--java asgct")),
        ("200 threads, vm", threads(200, "--java vm")),
        ("2,000 threads, vm", threads(2000, "--java vm")),
        ("50 processes", processes(50)),
        ("500 processes", processes(500)),
        ("3 s", seconds(3)),
        ("30 s", seconds(30)),
    ];
    compare("The sidecar at 1 kHz", ["CPU s", "MB"], &variants, rounds, |(flags, command)| {
        measure(flags, command.clone())
    });
}
