//! What it costs to read a crowd of virtual threads, and what a recording adds to their switches.

use std::time::{Duration, Instant};

use stackweave_tests::process::{Running, Scratch, wait_for};
use stackweave_tests::tools::{java, stackweave};

use crate::profilers::Profiler;
use crate::table::{compare, median};

const JVMS: [(&str, (u32, &str)); 3] = [
    ("JDK 21, G1", (21, "")),
    ("JDK 25, ZGC", (25, "-XX:+UseZGC")),
    ("JDK 27, Shenandoah", (27, "-XX:+UseShenandoahGC")),
];

/// The workload tells it once a second. The second that has begun is left out.
fn nanoseconds_a_switch(jvm: &Running) -> f64 {
    let reports = || -> Vec<f64> {
        jvm.stdout().lines().filter_map(|line| line.strip_prefix("switch_ns ")?.parse().ok()).collect()
    };
    let first = reports().len() + 1;
    wait_for("its reports", || reports().get(first..first + 2).map(|fresh| median(fresh.iter().copied())))
}

pub fn costs(rounds: usize) {
    let scratch = Scratch::default();
    let columns = ["s for a dump", "wall, % of a core", "wall, MB"];
    compare("100,000 virtual threads", columns, &JVMS, rounds, |(jdk, flags)| {
        let jvm = scratch.ready(&java(*jdk, &format!("{flags} Virtual many 600")));
        let start = Instant::now();
        assert!(scratch.run(&stackweave(&format!("dump -p {}", jvm.pid()))).stdout().contains("\n100000 threads:"));
        let for_dump = start.elapsed().as_secs_f64();
        let pause = |seconds| move || std::thread::sleep(Duration::from_secs(seconds));
        let ((), own) = Profiler::Ours("-e wall --threads").during(&scratch, &jvm, 99, pause(1), pause(3));
        [for_dump, own.percent_of_a_core, own.peak_megabytes]
    });
    let jvm = scratch.ready(&java(25, "Virtual yield 36000"));
    jvm.wait_for_work(5.0);
    let variants =
        [("none", Profiler::None), ("stackweave", Profiler::Ours("")), ("-e wall", Profiler::Ours("-e wall"))];
    // Its goal is finer than the noise of a few rounds.
    compare("Virtual yield at 99 Hz", ["ns a switch"], &variants, 4 * rounds, |profiler| {
        [profiler.during(&scratch, &jvm, 99, || (), || nanoseconds_a_switch(&jvm)).0]
    });
}
