//! What the agent costs a JVM when all that it does is keep the perf map.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Instant;

use stackweave_tests::process::Scratch;
use stackweave_tests::tools::{java, stackweave, words};

use crate::slowdown::{JDK, speed};
use crate::table::{cell, compare, interleave};

/// Milliseconds until the program says that it is ready.
fn start_up(arguments: &str) -> f64 {
    let (line, start) = (java(JDK, arguments), Instant::now());
    let mut jvm = Command::new(&line[0]).args(&line[1..]).stdout(Stdio::piped()).spawn().expect("java runs");
    let first_line = BufReader::new(jvm.stdout.take().expect("a pipe")).lines().next();
    let elapsed = start.elapsed();
    let _ = (jvm.kill(), jvm.wait(), std::fs::remove_file(format!("/tmp/perf-{}.map", jvm.id())));
    assert!(first_line.is_some_and(|line| line.is_ok_and(|line| line.starts_with("ready"))));
    elapsed.as_secs_f64() * 1e3
}

pub fn idle_agent(rounds: usize) {
    let scratch = Scratch::default();
    let agent = format!("-agentpath:{}", scratch.run(&stackweave("agent-path")).stdout().trim());
    let variants = [("none", ""), ("idle agent", &agent)];
    for (case, turns) in [("Known split 600", 80), ("Service", 20)] {
        let title = format!("Start of {case}");
        let times = interleave(&title, ["ms"], &variants, rounds * turns, |flag| [start_up(&format!("{flag} {case}"))]);
        let added = times[1].iter().zip(&times[0]).map(|([with], [none])| 100.0 * (with / none - 1.0));
        println!("\nThe idle agent adds {} %", cell(added));
    }
    // The two JVMs share one core at one time, so that whatever slows the machine slows both.
    let (cases, mut turn) = ([("Known split", "split"), ("Known stubs", "stubs")], 0);
    compare("With the idle agent", ["% of throughput lost"], &cases, rounds * 4, |case| {
        let start = |flag: &str| {
            let jvm = java(JDK, &format!("{flag} -Dknown.progress=true Known {case} 600"));
            scratch.ready(&[words("taskset -c 0"), jvm].concat())
        };
        turn += 1;
        let mut jvms = if turn / 2 % 2 == 0 { [start(""), start(&agent)] } else { [start(&agent), start("")] };
        jvms[1].wait_for_work(0.7);
        jvms.rotate_left(turn / 2 % 2);
        let [none, with] = std::thread::scope(|scope| {
            jvms.each_ref().map(|jvm| scope.spawn(|| speed(jvm))).map(|thread| thread.join().expect("a speed"))
        });
        [100.0 * (1.0 - with / none)]
    });
}
