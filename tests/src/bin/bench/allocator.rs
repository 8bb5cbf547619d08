//! What `-e nativemem` costs a loop that does nothing but allocate and free.

use nix::sys::signal::Signal;
use stackweave_tests::process::{Running, Scratch, wait_for};
use stackweave_tests::recording::OUTPUTS;
use stackweave_tests::tools::{java, stackweave, words, workload};

use crate::profilers::tell_peer;
use crate::table::{cell, compare};

const CALLS_A_ROUND: f64 = 1024.0;

#[derive(Clone, Copy)]
enum Variant {
    None,
    /// With these options.
    Peer(&'static str),
    Ours(&'static str),
}

/// The time and the rounds of each line of progress.
fn progress(jvm: &Running) -> Vec<[f64; 2]> {
    let text = jvm.stdout();
    let lines =
        text[..text.rfind('\n').unwrap_or(0)].lines().filter_map(|line| line.strip_prefix("at ")?.split_once(' '));
    lines.filter_map(|(time, rounds)| Some([time.parse().ok()?, rounds.parse().ok()?])).collect()
}

/// Nanoseconds for a `malloc` and its `free`, over half a second.
fn pace(jvm: &Running) -> f64 {
    let first = progress(jvm).len() + 5;
    std::thread::sleep(std::time::Duration::from_millis(600));
    let lines = wait_for("progress", || Some(progress(jvm)).filter(|lines| lines.len() > first + 25));
    let ([start, before], [end, after]) = (lines[first], lines[first + 25]);
    (end - start) / (after - before) / CALLS_A_ROUND
}

/// Each variant has a JVM of its own, as async-profiler never takes its hooks out. Ours are compared with the same JVM
/// just before.
fn in_jvm(rounds: usize) {
    let variants = [
        ("none", Variant::None),
        ("stackweave", Variant::Ours("")),
        ("stackweave --live", Variant::Ours("--live")),
        ("async-profiler, nativemem=128k,nofree", Variant::Peer("nativemem=128k,nofree")),
        ("async-profiler, nativemem=128k", Variant::Peer("nativemem=128k")),
    ];
    compare(
        "Unsafe.allocateMemory and freeMemory",
        ["ns before", "ns with it", "% lost"],
        &variants,
        rounds,
        |variant| {
            let scratch = Scratch::default();
            let jvm = scratch.ready(&java(21, "-Dknown.progress=true Troubles malloc 600"));
            jvm.wait_for_work(1.0);
            let before = pace(&jvm);
            let mut sidecar = None;
            match variant {
                Variant::None => {}
                Variant::Peer(options) => {
                    tell_peer(&scratch, &jvm, &format!("start,{options},file={}", scratch.path("a.jfr").display()))
                }
                Variant::Ours(flags) => {
                    let line = stackweave(&format!("record {OUTPUTS} -e nativemem {flags} -p {}", jvm.pid()));
                    sidecar.insert(scratch.start(&line)).wait_to_say("recording");
                }
            }
            jvm.wait_for_work(0.7);
            let during = pace(&jvm);
            if let Some(mut sidecar) = sidecar {
                sidecar.signal(Signal::SIGINT);
                assert!(sidecar.wait().success(), "{sidecar}");
            }
            [before, during, 100.0 * (1.0 - before / during)]
        },
    );
}

fn launched(rounds: usize) {
    let (scratch, seconds) = (Scratch::default(), 1.5);
    let target = words(&format!("{} loop {seconds}", workload("leaks")));
    let ours =
        |flags: &str| [stackweave(&format!("record {OUTPUTS} -e nativemem {flags} --")), target.clone()].concat();
    let variants = [("none", target.clone()), ("stackweave", ours("")), ("stackweave --live", ours("--live"))];
    let paces = crate::table::interleave("malloc, memset and free in C++", ["ns"], &variants, rounds, |line| {
        [1e9 * seconds / scratch.run(line).number_after("rounds") / CALLS_A_ROUND]
    });
    for ((name, _), own) in variants.iter().zip(&paces).skip(1) {
        println!("{name} loses {}%", cell(own.iter().zip(&paces[0]).map(|([own], [none])| 100.0 * (1.0 - none / own))));
    }
}

pub fn hooks(rounds: usize) {
    in_jvm(rounds);
    launched(rounds);
}
