//! Periods of a profile, and the flight recorder.

use nix::sys::signal::Signal;
use stackweave_tests::process::{Scratch, megabytes, wait_for};
use stackweave_tests::recording::Stacks;
use stackweave_tests::tools::{has_root, java, node, stackweave, workload};

use crate::shared;

fn convert(scratch: &Scratch, arguments: &str) -> Stacks {
    Stacks(crate::formats::convert(scratch, arguments))
}

fn seconds(scratch: &Scratch, summary: &str) -> f64 {
    serde_json::from_str::<serde_json::Value>(&scratch.read(summary)).unwrap()["seconds"].as_f64().unwrap()
}

#[test]
fn a_period_has_its_part_of_each_wait_also_across_windows() {
    let _machine = shared();
    let scratch = Scratch::default();
    let jvm = scratch.ready(&java(21, "-Dknown.threads=20 Known threads 600"));
    scratch.run(&stackweave(&format!("record -e wall -d 1.6 --every 0.8 -o w-%n.pb.gz -p {}", jvm.pid())));
    let parked = |flags: &str| convert(&scratch, &format!("w-1.pb.gz w-0.pb.gz {flags}")).weight("parkForever") / 1e6;
    for (from, to) in [(0.3, 0.5), (0.7, 0.9), (1.17, 1.37)] {
        let seconds = parked(&format!("--from {from} --to {to}"));
        assert!((3.9..4.1).contains(&seconds), "{seconds} s from {from} on");
    }
    assert!((parked("--from 0 --to 1s") + parked("--from 1s") - parked("")).abs() < 1e-3);

    let report = scratch.run(&stackweave("report w-0.pb.gz --from 200ms --to 700ms --by function -n 1")).stdout();
    assert!(report.contains(" 10.0 s  Known.parkForever_[j]\n"), "{report}");
    scratch.run(&stackweave("diff w-0.pb.gz w-1.pb.gz --to 0.5"));
    scratch.write("plain", "main;leaf 1\n");
    for (arguments, cause) in [
        ("plain --from 1", "has no times"),
        ("w-0.pb.gz --from 5", "is outside w-0.pb.gz"),
        ("w-0.pb.gz --from 2 --to 1", "is not after"),
    ] {
        scratch.refuses(&stackweave(&format!("convert {arguments}")), cause);
    }
}

#[test]
fn a_flight_recorder_stays_flat_and_leaves_the_last_seconds_of_a_jvm_that_is_killed() {
    let _machine = shared();
    let scratch = Scratch::default();
    let mut jvm = scratch.ready(&java(21, "Known split 600"));
    let flags = "-F 2000 --last 500ms -o last-%n.pb.gz --summary s.json";
    let mut run = scratch.start(&stackweave(&format!("record {flags} -p {}", jvm.pid())));
    run.wait_to_say("recording");
    jvm.wait_for_work(1.5);
    run.signal(Signal::SIGUSR1);
    run.wait_to_say("wrote last-0");
    let early = megabytes(run.pid(), "RssAnon").unwrap();
    jvm.wait_for_work(3.5);
    let late = megabytes(run.pid(), "RssAnon").unwrap();
    assert!(late < early + 3.0, "from {early} to {late} MB");
    jvm.signal(Signal::SIGKILL);
    assert!(run.wait().success(), "{run}");
    assert!((0.4..0.75).contains(&seconds(&scratch, "s.json")), "{run}");
    for file in ["last-0.pb.gz", "last-1.pb.gz"] {
        let stacks = convert(&scratch, file);
        stacks.assert_share(r"Known\.(sixty|thirty|ten)", 80.0..);
        assert!((200.0..1700.0).contains(&stacks.weight("")), "{run}");
    }
}

#[test]
fn a_rule_writes_the_spike_with_the_time_before_it() {
    let _machine = shared();
    let scratch = Scratch::default();
    let script = format!("sleep 1; {} 0.8; sleep 600", workload("known"));
    let mut run =
        scratch.start(&[stackweave("record --last 3s --when cpu>25% -o spike.pb.gz -- sh -c"), vec![script]].concat());
    run.wait_to_say("wrote spike.pb.gz");
    assert!(run.stderr().contains("passed 25%"), "{run}");
    assert_eq!(convert(&scratch, "spike.pb.gz --to 0.5").weight("shop::"), 0.0);
    convert(&scratch, "spike.pb.gz").assert_share("shop::", 80.0..);
    if has_root() {
        let line = stackweave("record --last 1s --when stall>100ms -o stall.txt --");
        let mut run = scratch.start(&[line, node(22, &format!("{} compute 600", workload("stalls.js")))].concat());
        wait_for("a second write", || run.stderr().contains("wrote stall-1.txt").then_some(()));
        run.signal(Signal::SIGINT);
        assert!(scratch.read("stall-1.txt").contains("event loop  busy stalls.js:5 < rebuildIndex"), "{run}");
    }
}
