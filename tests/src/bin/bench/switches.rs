//! What `-e offcpu` costs a target that does little but switch.

use std::time::Instant;

use stackweave_tests::process::{Scratch, cpu_seconds};
use stackweave_tests::recording::{OUTPUTS, Stacks};
use stackweave_tests::tools::{stackweave, words, workload};

use crate::table::compare;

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
            // The clock of a process that has ended reads 0.
            let mut spent = warm;
            while run.is_alive() && !run.stdout().contains("rounds") {
                worked = worked.max(cpu_seconds(pid));
                spent = spent.max(cpu_seconds(run.pid()));
                std::thread::sleep(std::time::Duration::from_millis(20));
            }
            let own = (spent - warm) / start.elapsed().as_secs_f64();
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
