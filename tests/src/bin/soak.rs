//! `make soak ARGS=SAMPLES`: goes round the JDKs and collectors until there are so many samples, and then round
//! the JVMs whose native code has signal habits of its own.

use stackweave_tests::neighbours;
use stackweave_tests::soak::{COLLECTORS, has_collector, hook_rounds, round};
use stackweave_tests::tools::all_jdks;

fn main() {
    let goal: u64 = std::env::args().nth(1).map_or(10_000_000, |goal| goal.parse().expect("a number of samples"));
    let pairs = all_jdks().flat_map(|jdk| COLLECTORS.map(|collector| (jdk, collector)));
    let pairs: Vec<_> = pairs.filter(|(jdk, collector)| has_collector(*jdk, collector)).collect();
    // Two engines at 5 kHz on a core or more, so that one pass is about enough.
    let (seconds, mut total) = ((goal as f64 / pairs.len() as f64 / 12_000.0).min(120.0), 0);
    for (number, (jdk, collector)) in pairs.iter().cycle().enumerate() {
        if total >= goal && number >= pairs.len() {
            break;
        }
        total += round(*jdk, collector, seconds);
        hook_rounds(*jdk, collector, 12);
        println!("JDK {jdk}, {collector}: {total} samples so far");
    }
    for jdk in all_jdks() {
        for case in neighbours::cases() {
            for hertz in [99, 999, 5000] {
                total +=
                    neighbours::launch(jdk, &format!("--capture perf -F {hertz}"), &case, 2.0).count("samples") as u64;
            }
        }
        println!("JDK {jdk}, with neighbours: {total} samples so far");
    }
    println!("no crash, hang or panic");
}
