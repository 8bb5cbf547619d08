//! JVMs whose native code has signal habits of its own, for the tests and the soak.

use crate::recording::Recording;
use crate::tools::{Line, java, workload};

/// Each case of Neighbours.java that ends by saying `done`, with its argument.
pub fn cases() -> Vec<String> {
    let plain = [
        "altstack 8192",
        "altstack 2048",
        "onstack 8192",
        "coroutine 8192",
        "aligned",
        "cancelled",
        "timeouts",
        "taken",
        "takeover",
        "restored",
        "block",
        "interrupt",
        "waits",
    ];
    plain.into_iter().map(String::from).chain([format!("go {}", workload("libgo.so"))]).collect()
}

pub fn command(jdk: u32, case: &str, seconds: f64) -> Line {
    let (name, argument) = case.split_once(' ').unwrap_or((case, ""));
    java(jdk, &format!("Neighbours {name} {seconds} {argument}"))
}

/// Panics if the JVM has crashed or hung, or if a signal has ended one of its waits.
#[track_caller]
pub fn launch(jdk: u32, flags: &str, case: &str, seconds: f64) -> Recording {
    let recording = Recording::launch(flags, command(jdk, case, seconds));
    let (run, said) = (&recording.run, recording.run.stdout());
    assert!(said.ends_with("done\n") && !said.contains("interrupts false"), "{run}");
    // The signal of a sample in user mode can be a moment late, and meet a system call after all.
    assert!(run.number_after("interrupted") <= recording.count("samples") / 500.0, "{run}");
    recording
}
