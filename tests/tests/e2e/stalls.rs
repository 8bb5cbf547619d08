//! `-e stall` and `-e ttsp`.

use nix::sys::signal::Signal;
use regex::Regex;
use stackweave_tests::process::{Running, Scratch, wait_for};
use stackweave_tests::recording::{OUTPUTS, Recording, Stacks};
use stackweave_tests::tools::{JDKS, Line, has_root, java, node, stackweave, words, workload};

use crate::formats::convert;
use crate::{by_turns, shared};

struct Stall {
    milliseconds: f64,
    line: String,
}

fn stalls(report: &str) -> Vec<Stall> {
    let row = Regex::new(r"(?m)^ *-?[\d.]+ s +([\d.]+) (ms|s) +\d+  .*$").unwrap();
    let stall = |found: regex::Captures<'_>| Stall {
        milliseconds: found[1].parse::<f64>().unwrap() * if &found[2] == "s" { 1000.0 } else { 1.0 },
        line: found[0].into(),
    };
    row.captures_iter(report).map(stall).collect()
}

fn printed(target: &Running) -> Vec<f64> {
    target.stdout().lines().filter_map(|line| line.strip_prefix("stall_ms ")?.parse().ok()).collect()
}

/// Records until the target has printed so many stalls that began within the recording, and returns those.
fn record(scratch: &Scratch, target: &Running, flags: &str, count: usize) -> Vec<f64> {
    let mut run = scratch.start(&stackweave(&format!("record -o a.txt -o a.pb.gz -p {} {flags}", target.pid())));
    run.wait_to_say("recording");
    let first = printed(target).len() + 1;
    let lengths = wait_for("stalls", || printed(target).get(first..first + count).map(<[f64]>::to_vec));
    // The end of the last is seen only at the next look.
    target.wait_for_work(0.001);
    run.signal(Signal::SIGINT);
    assert!(run.wait().success(), "{run}");
    lengths
}

#[track_caller]
fn assert_found(report: &str, lengths: &[f64], pattern: &str) {
    let (found, pattern) = (stalls(report), Regex::new(pattern).unwrap());
    let mut rest = found.iter().filter(|stall| pattern.is_match(&stall.line));
    for length in lengths {
        assert!(
            rest.any(|stall| (stall.milliseconds / length - 1.0).abs() <= 0.1),
            "{length} of {lengths:?}: {report:.2500}"
        );
    }
}

fn stacks(scratch: &Scratch, event: &str) -> Stacks {
    Stacks(convert(scratch, &format!("a.pb.gz -e {event}")))
}

fn looping(version: u32, case: &str) -> Line {
    node(version, &format!("{} {case} 600", workload("stalls.js")))
}

#[test]
fn each_long_turn_of_an_event_loop_is_found_with_its_length_and_its_culprit() {
    let _machine = crate::alone();
    let cases = [(18, "compute", "rebuildIndex"), (22, "child", "runReport"), (26, "worker", "rebuildIndex")];
    for ((version, case, culprit), capture) in by_turns(cases).filter(|_| has_root()) {
        let scratch = Scratch::default();
        let lengths = record(&scratch, &scratch.ready(&looping(version, case)), &format!("-e stall {capture}"), 2);
        let report = scratch.read("a.txt");
        assert_found(&report, &lengths, &format!("event loop .*{culprit} stalls.js"));
        assert!(stalls(&report).iter().all(|stall| !stall.line.contains("steady")), "{report}");
        stacks(&scratch, "stall").assert_share(culprit, 90.0..);
    }
}

#[test]
fn a_loop_that_is_never_idle_has_no_stall_and_one_that_was_stuck_before_has_one() {
    let _machine = shared();
    if !has_root() {
        return;
    }
    let scratch = Scratch::default();
    let steady = Recording::of_work(&scratch.ready(&looping(22, "steady")), "-e stall --min-block 250ms", 0.5);
    steady.assert_says("Node had no stall");
    assert_eq!(steady.stacks.weight(""), 0.0);
    let pool = node(22, &format!("{} pool 1.5", workload("stalls.js")));
    assert_eq!(Recording::launch("-e stall --min-block 700ms", pool).stacks.weight(""), 0.0);
    let mut stuck = scratch.ready(&looping(24, "hang"));
    stuck.wait_to_say("hung");
    let run = scratch.run(&stackweave(&format!("record {OUTPUTS} -o a.txt -e stall -d 1.3 -p {}", stuck.pid())));
    assert_found(&scratch.read("a.txt"), &[1300.0], "hang stalls.js");
    assert_eq!(stalls(&scratch.read("a.txt")).len(), 1);
    Recording::from(&scratch, run).stacks.assert_share("hang", 99.0..);
}

#[test]
fn a_late_safepoint_has_the_thread_that_it_waited_for() {
    let _machine = crate::alone();
    for (jdk, capture) in by_turns(JDKS) {
        let scratch = Scratch::default();
        let jvm = scratch.ready(&java(jdk, "-XX:+UseParallelGC -Xmn16m Troubles safepoint 600"));
        let lengths = record(&scratch, &jvm, &format!("-e stall,ttsp {capture}"), 1);
        assert_found(&scratch.read("a.txt"), &lengths, r"time to safepoint.*Troubles\.checksum");
        stacks(&scratch, "ttsp").assert_share(r"Troubles\.checksum", 90.0..);
    }
}

#[test]
fn a_launched_jvm_s_pauses_are_those_of_its_log() {
    let _machine = shared();
    let scratch = Scratch::default();
    let script = java(25, "-Xlog:safepoint Troubles collect 0.6").join(" ") + "; true";
    let run = scratch
        .run(&[stackweave("record -e stall --min-block 20ms -o a.txt -o a.json -- sh -c"), vec![script]].concat());
    let (logged, output) = (Regex::new(r#""G1CollectFull".*Total: (\d+) ns"#).unwrap(), run.stdout());
    let lengths: Vec<f64> = logged.captures_iter(&output).map(|found| found[1].parse::<f64>().unwrap() / 1e6).collect();
    let lengths: Vec<f64> = lengths.into_iter().filter(|length| *length > 21.0).collect();
    assert!(!lengths.is_empty(), "{run}");
    assert_found(&scratch.read("a.txt"), &lengths, r"GC G1CollectFull +Troubles\.tidyUp");
    let firefox: serde_json::Value = serde_json::from_str(&scratch.read("a.json")).unwrap();
    let threads = firefox["threads"].as_array().unwrap();
    assert!(threads.iter().all(|thread| thread["samples"]["weightType"] == "tracing-ms"));
    assert!(
        threads.iter().map(|thread| thread["markers"]["length"].as_u64().unwrap()).sum::<u64>() >= lengths.len() as u64
    );
}

#[test]
fn a_target_with_no_loop_or_safepoints_and_a_bad_rule_are_refused() {
    let _machine = shared();
    let scratch = Scratch::default();
    let native = scratch.ready(&words(&format!("{} churn 600", workload("leaks"))));
    for (flags, cause) in [
        (format!("-e stall -p {}", native.pid()), "neither Node's event loop nor a JVM's safepoints"),
        (format!("-e stall -- {} 600", workload("known")), "neither Node's event loop"),
        ("-e stall -- sh -c true".into(), "neither Node's event loop"),
        (format!("-e ttsp -- {}", looping(22, "steady").join(" ")), "has no safepoints"),
        ("--last 5s --when cpu -- true".into(), "in quotes"),
        ("--last 5s --when stall>200 -- true".into(), "'stall>200ms'"),
        ("--when cpu>50% -- true".into(), "--last"),
        ("--min-block 1ms -- true".into(), "-e offcpu or -e stall"),
    ] {
        scratch.refuses(&stackweave(&format!("record -o a.folded {flags}")), cause);
    }
}
