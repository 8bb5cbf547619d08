//! The packaged binary against real runtimes and the real kernel.

mod advice;
mod attach;
mod containers;
mod continuous;
mod cores;
mod debuginfod;
mod devtools;
mod events;
mod exact;
mod formats;
mod go;
mod habits;
mod java;
mod javascript;
mod jfr;
mod library;
mod machine;
mod make_install;
mod manual;
mod native;
mod native_memory;
mod neighbours;
mod probes;
mod push;
mod python;
mod replay;
mod stalls;
mod texts;
mod times;
mod totals;
mod v8;
mod virtual_threads;
mod walker;

use machine::{alone, shared};

/// As root, the first is exact capture. Without that, the agent is the usual engine for one JVM.
const CAPTURES: [&str; 2] = ["", PERF];
const PERF: &str = "--capture perf";

/// Gives each case one of [`CAPTURES`], so that a bound is held under both in the time of one.
fn by_turns<T>(cases: impl IntoIterator<Item = T>) -> impl Iterator<Item = (T, &'static str)> {
    cases.into_iter().zip(CAPTURES.into_iter().cycle())
}

/// JDK 8 has no safepoint in a counted loop, so without these it forgets what it inlines while no recording runs.
const PRECISE: &str = "-XX:+UnlockDiagnosticVMOptions -XX:+DebugNonSafepoints";
const JAVA_SPLIT: [&str; 3] = [r"Known\.sixty", r"Known\.thirty", r"Known\.ten"];
const JAVA_TO_KERNEL: &str =
    r"Known\.readZero_\[j\];.*FileInputStream\.readBytes_\[j\];.*readBytes;.*read;.*vfs_read_\[k\]";
