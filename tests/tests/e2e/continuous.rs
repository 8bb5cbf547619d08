//! Windows, restarts and a full disk.

use nix::sys::signal::Signal;
use stackweave_tests::process::{Scratch, wait_for};
use stackweave_tests::recording::{Recording, Stacks};
use stackweave_tests::tools::{has_root, java, stackweave, words, workload};

use crate::containers::{Group, contained, public_stackweave};
use crate::shared;

fn windows(scratch: &Scratch) -> Vec<Stacks> {
    scratch.names().iter().filter(|name| name.starts_with("w-")).map(|name| Stacks(scratch.read(name))).collect()
}

#[test]
fn the_windows_of_a_run_add_up_to_the_same_run_unbroken() {
    let _machine = shared();
    // The outer recording is of the same faults and the same CPU time.
    for (flags, tolerance) in
        [("-e syscalls:sys_enter_epoll_wait -c 1", 0.0), ("-F 3000", 0.02)].into_iter().filter(|_| has_root())
    {
        let scratch = Scratch::default();
        let case = if tolerance > 0.0 { "Known split 2" } else { "Events select 2" };
        let inner = [stackweave(&format!("record {flags} --every 0.3 -o w-%t.folded --")), java(21, case)].concat();
        let run = scratch
            .run(&[stackweave(&format!("record {flags} -o out.folded --summary summary.json --")), inner].concat());
        let (parts, whole) = (windows(&scratch), Recording::from(&scratch, run).stacks.weight("^java;"));
        let sum_of = |pattern| parts.iter().map(|window| window.weight(pattern)).sum::<f64>();
        let sum = sum_of("^java;");
        assert!(sum_of(r"(Known|Events)\.main") > 0.6 * sum);
        assert!(
            parts.len() >= 4 && whole > 300.0 && (sum / whole - 1.0).abs() <= tolerance,
            "{sum} in {} windows, {whole} unbroken",
            parts.len()
        );
    }
}

#[test]
fn the_agent_s_loop_keeps_only_the_newest_windows() {
    let _machine = shared();
    let scratch = Scratch::default();
    scratch.write("w-other.folded", "");
    scratch.run(&java(
        17,
        &format!("{}=start,interval=1ms,loop=200ms,keep=3,file=w-%n.folded Known split 1.5", crate::java::agent()),
    ));
    let names = scratch.names();
    assert!(
        names.len() == 4 && names.contains(&"w-other.folded".into()) && !names.contains(&"w-0.folded".into()),
        "{names:?}"
    );
    assert!(windows(&scratch).iter().any(|window| window.weight("sixty") > 0.0));
}

#[test]
fn a_cgroup_and_a_name_are_followed_through_restarts() {
    let _machine = shared();
    if has_root() {
        let (scratch, group) = (Scratch::default(), Group::new("restart"));
        let mut run = scratch
            .start(&stackweave(&format!("record -F 500 --every 0.2 -o w-%n.folded --cgroup {}", group.0.display())));
        run.wait_to_say("recording");
        drop(group);
        let group = Group::new("restart");
        let known = scratch.ready(&group.running(&format!("exec {} 600", workload("known"))));
        wait_for("the new cgroup's samples", || {
            windows(&scratch).iter().any(|window| window.weight("shop::sixty") > 0.0).then_some(())
        });
        drop((known, run));

        let start = |case: &str, frame: &str| {
            format!(
                "{} >/dev/null & until grep -qs {frame} w-*; do sleep 0.05; done; kill $!",
                java(17, &format!("Known {case} 600")).join(" ")
            )
        };
        let record = format!(
            "{} >ready & first=$!; until grep -q ready ready; do sleep 0.02; done; {} record -p Known --every 0.2 -o w-%n.folded & until grep -qs sixty w-*; do sleep 0.05; done; kill $first",
            java(17, "Known split 600").join(" "),
            public_stackweave()[0]
        );
        Scratch::default().run(&contained(
            &format!(
                "mount -t tmpfs none /tmp; cd /tmp; {record}; wait $first || true; {}",
                start("inline", "Known.outer")
            ),
            words("true"),
        ));
    }
}

#[test]
fn a_full_disk_is_reported_and_recording_goes_on() {
    let _machine = shared();
    if has_root() {
        let scratch = Scratch::default();
        let record = stackweave(&format!("record --every 0.2 -o w-%n.folded -- {} 600", workload("known")));
        let mut run = scratch.start(&contained(
            "mount -t tmpfs -o size=64k none $PWD; cd $PWD; ! cat /dev/zero >filler 2>/dev/null",
            record,
        ));
        run.wait_to_say("No space left");
        std::fs::remove_file(format!("/proc/{}/cwd/filler", run.innermost())).unwrap();
        run.wait_to_say("wrote w-");
        run.signal(Signal::SIGKILL);
    }
}
