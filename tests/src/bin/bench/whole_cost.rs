//! What a recording costs at the default rate, in the target and in the sidecar together.
//!
//! At 99 Hz no loss of throughput stands out from the noise. So the target's part is its samples a second times how
//! long each holds a thread, which `Gap` measures at 4 kHz and about the same depth.

use std::time::{Duration, Instant};

use stackweave::target::now;
use stackweave_tests::process::{Running, Scratch, cpu_seconds};
use stackweave_tests::tools::{java, node, workload};

use crate::profilers::Profiler;
use crate::slowdown::JDK;
use crate::table::{cell, median, print_rounds, take_turns};

const DEFAULT_HERTZ: u64 = 99;
const GAP_HERTZ: u64 = 4000;
/// The sidecar reads the target's files meanwhile.
const WARM_UP: Duration = Duration::from_secs(3);
/// By then it has met most of a large program's code.
const LONG_WARM_UP: Duration = Duration::from_secs(15);
const TURN: Duration = Duration::from_secs(6);

type Variants = &'static [(&'static str, Profiler)];

const FOR_JAVA: Variants = &[
    ("async-profiler", Profiler::Peer),
    ("stackweave", Profiler::Ours("")),
    ("--capture perf --java vm", Profiler::Ours("--capture perf --java vm")),
    ("--capture perf --java asgct", Profiler::Ours("--capture perf --java asgct")),
];
const FOR_NODE: Variants = &[("stackweave", Profiler::Ours("")), ("--capture perf", Profiler::Ours("--capture perf"))];

/// The µs for which a sample holds the thread, in each round of each variant.
struct Holds {
    title: String,
    variants: Variants,
    rounds: Vec<Vec<[f64; 1]>>,
}

/// By the workload's own reports.
fn held_for_a_second(target: &Running) -> f64 {
    let start = now() + 100_000_000;
    std::thread::sleep(Duration::from_secs(1));
    let report = |line: &str| {
        let (time, held) = line.strip_prefix("held ")?.split_once(' ')?;
        (time.parse::<u64>().ok()? >= start).then_some(held.parse::<f64>().ok()? / 1000.0)
    };
    let text = target.stdout();
    median(text[..text.rfind('\n').unwrap_or(0)].lines().rev().map_while(report))
}

fn measure_holds(title: String, command: &[String], variants: Variants, rounds: usize) -> Holds {
    let scratch = Scratch::default();
    let target = scratch.ready(command);
    target.wait_for_work(1.0);
    let rounds = take_turns(variants, rounds, |profiler| {
        [profiler.during(&scratch, &target, GAP_HERTZ, || target.wait_for_work(0.5), || held_for_a_second(&target)).0]
    });
    Holds { title, variants, rounds }
}

fn java_holds(frames: u32, rounds: usize) -> Holds {
    measure_holds(format!("Gap at {frames} frames"), &java(JDK, &format!("Gap {frames}")), FOR_JAVA, rounds)
}

fn node_holds(rounds: usize) -> Holds {
    measure_holds("gap.js at 10 frames".into(), &node(22, &format!("{} 10", workload("gap.js"))), FOR_NODE, rounds)
}

impl Holds {
    fn print(&self) {
        let has_peer = self.variants[0].1 == Profiler::Peer;
        println!("\n| {} | µs held | of async-profiler's |\n|---|---|---|", self.title);
        for ((name, _), rounds) in self.variants.iter().zip(&self.rounds) {
            let ratios = rounds.iter().zip(&self.rounds[0]).map(|([own], [peer])| own / peer);
            let ratio = if has_peer { cell(ratios) } else { String::new() };
            println!("| {name} | {} | {ratio} |", cell(rounds.iter().map(|[held]| *held)));
        }
    }

    fn of(&self, profiler: Profiler) -> f64 {
        let index = self.variants.iter().position(|(_, variant)| *variant == profiler).expect("a variant");
        median(self.rounds[index].iter().map(|[held]| *held))
    }
}

fn warm(command: &[String], seconds_of_work: f64) -> Running {
    let target = Scratch::default().ready(command);
    target.wait_for_work(seconds_of_work);
    target
}

fn at_default_rate(title: &str, target: &Running, holds: &Holds, warm_up: Duration, rounds: usize) {
    let scratch = Scratch::default();
    let variants = if warm_up == WARM_UP { holds.variants } else { &holds.variants[..2] };
    let busy_cores = || {
        let (start, before) = (Instant::now(), cpu_seconds(target.pid()));
        std::thread::sleep(TURN);
        (cpu_seconds(target.pid()) - before) / start.elapsed().as_secs_f64()
    };
    let results = take_turns(variants, rounds, |profiler| {
        let (cores, own) = profiler.during(&scratch, target, DEFAULT_HERTZ, || std::thread::sleep(warm_up), busy_cores);
        let in_target = 100.0 * cores * DEFAULT_HERTZ as f64 * holds.of(*profiler) / 1e6;
        [in_target + own.percent_of_a_core, in_target, own.percent_of_a_core, own.peak_megabytes]
    });
    let columns = ["whole cost, % of a core", "in the target", "in the sidecar", "the sidecar's MB"];
    print_rounds(&format!("{title} at {DEFAULT_HERTZ} Hz, after {warm_up:?}"), columns, variants, &results);
}

pub fn default_rate(rounds: usize) {
    let [shallow, middling, deep] = [10, 150, 1500].map(|frames| java_holds(frames, rounds));
    let of_node = node_holds(rounds);
    at_default_rate("An idle JVM", &warm(&java(JDK, "Known idle 36000"), 0.0), &shallow, WARM_UP, rounds);
    at_default_rate("One busy Java thread", &warm(&java(JDK, "Known split 36000"), 2.0), &shallow, WARM_UP, rounds);
    let javac = warm(&java(JDK, "Compile 36000"), 45.0);
    for warm_up in [WARM_UP, LONG_WARM_UP] {
        at_default_rate("Warm javac", &javac, &middling, warm_up, rounds);
    }
    drop(javac);
    let busy_node = node(22, &format!("{} split 36000", workload("known.js")));
    at_default_rate("One busy Node thread", &warm(&busy_node, 2.0), &of_node, WARM_UP, rounds);
    for holds in [shallow, middling, deep, of_node] {
        holds.print();
    }
}

/// The last part of [`default_rate`] alone.
pub fn gap(rounds: usize) {
    for frames in [10, 150, 1500] {
        java_holds(frames, rounds).print();
    }
    node_holds(rounds).print();
}
