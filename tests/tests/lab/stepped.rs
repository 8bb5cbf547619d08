//! aarch64 with an interrupt possible at each instruction, so that samples land in frames that are half built.

use nix::sys::signal::Signal;
use stackweave_tests::process::Scratch;
use stackweave_tests::recording::{OUTPUTS, Recording, Stacks};
use stackweave_tests::stepping::Stepping;
use stackweave_tests::tools::{Line, java, node, stackweave, workload};

use crate::{program, start};

fn record(line: Line, flags: &str) -> Stacks {
    let target = start(line);
    target.wait_for_work(3.0);
    let scratch = Scratch::default();
    let mut run = scratch.start(&stackweave(&format!("record {OUTPUTS} -p {} -F 49 {flags}", target.pid())));
    // In steps the sidecar cannot follow a higher rate, and its start and its end would take many minutes.
    run.wait_to_say("recording");
    target.wait_for_work(2.0);
    let stepping = Stepping::begin();
    target.wait_for_work(20.0);
    drop(stepping);
    run.signal(Signal::SIGINT);
    assert!(run.wait().success(), "{run}");
    Recording::from(&scratch, run).stacks
}

#[test]
fn java_s_frames_have_only_their_own_callers() {
    for jdk in [21, 25] {
        let flags = "-XX:+UseSerialGC -XX:CompileCommand=quiet -XX:CompileCommand=dontinline,Shapes::* -XX:CompileCommand=exclude,Shapes::interpreted*";
        let stacks = record(java(jdk, &format!("{flags} Shapes")), "--java vm --threads").only(r"^java;\[main tid");
        stacks.assert_share(r"Shapes\.main", 99.0..);
        let whole = stacks.only(r"Shapes\.main");
        whole.only(r"Shapes\.relay").assert_share(r"main_\[j\];Shapes\.compiledCaller_\[j\];Shapes\.relay", 100.0..);
        whole
            .only("interpretedLeaf")
            .assert_share(r"main_\[j\];Shapes\.interpretedCaller_\[j\];Shapes\.interpretedLeaf", 100.0..);
        whole.assert_share(r"relay.*relay|Caller.*Caller|Leaf.*Leaf", ..=0.0);
    }
}

#[test]
fn javascript_s_frames_have_only_their_own_callers() {
    let flags =
        "--allow-natives-syntax --no-turbo-inlining --sparkplug --baseline-batch-compilation-threshold=1000000000";
    let stacks = record(node(20, &format!("{flags} {}", workload("shapes.js"))), "").only(";hold ");
    stacks.assert_share("^node;_start;.*;victim [^;]*;hold ", 99.0..);
    stacks.only(";tiny ").assert_share(";hold [^;]*;optimised [^;]*;tiny ", 100.0..);
    stacks.assert_share(";tiny .*;tiny |;optimised .*;optimised |;hold .*;hold ", ..=0.0);
}

#[test]
fn go_s_and_c_s_frames_have_only_their_own_callers() {
    // The sidecar cannot keep up with Go's copies here, so many are cut.
    let stacks = record(program("known-go-pie", "switches 6000"), "").only(r"^known-go-pie;[^\[].*main\.spin");
    stacks.assert_share(
        r";runtime\.goexit;runtime\.main;main\.main;(.*;crosscall2;){2}.*main\.inCallback;main\.spin",
        100.0..,
    );
    // The handler would take longer than the timer's period.
    let stacks = record(program("shapes", "quiet"), "");
    stacks.assert_share("^shapes;_start;[^;]*;[^;]*;main(;|$)", 99.5..);
    stacks.only(";framed").assert_share("main;caller;framed", 100.0..);
}
