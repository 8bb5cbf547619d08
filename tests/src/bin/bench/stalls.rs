//! What `-e stall` costs a Node service under load.

use stackweave_tests::process::Scratch;
use stackweave_tests::tools::{checkout, node, workload};

use crate::profilers::{Profiler, STALLS};
use crate::slowdown::{SteadyLoad, TURNS_IN_A_ROUND, WARM_UP};
use crate::table::{cell, interleave};

pub fn services(rounds: usize) {
    let variants = [("none", Profiler::None), ("-e stall", Profiler::Ours(STALLS))];
    let example = format!("{} 0", checkout().join("examples/server.js").display());
    for (title, script) in [("examples/server.js", example), ("A service that only answers", workload("hello.js"))] {
        let scratch = Scratch::default();
        let service = scratch.ready(&node(22, &script));
        let load = SteadyLoad::start(&scratch, &service);
        service.wait_for_work(5.0);
        let columns = ["requests a second", "the sidecar, % of a core"];
        let turns = interleave(title, columns, &variants, 2 * rounds * TURNS_IN_A_ROUND, |profiler| {
            let (speed, own) = profiler.during(&scratch, &service, 99, || std::thread::sleep(WARM_UP), || load.speed());
            [speed, own.percent_of_a_core]
        });
        let losses = turns[1].iter().zip(&turns[0]).map(|(with, none)| 100.0 * (1.0 - with[0] / none[0]));
        println!("-e stall loses {}%", cell(losses));
    }
}
