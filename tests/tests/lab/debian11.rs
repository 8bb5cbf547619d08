//! Linux 5.10, with cgroup v1.

use stackweave_tests::process::Scratch;
use stackweave_tests::recording::{OUTPUTS, Recording};
use stackweave_tests::tools::{stackweave, workload};

use crate::{CPP_SPLIT, program, shell, start};

#[test]
fn exact_capture_is_refused_by_the_kernel_s_name_and_perf_s_copy_stands_in() {
    let known = start(program("known-static", "6000"));
    let recording = Recording::of_work(&known, "-F 499", 7.0);
    recording.stacks.assert_split(CPP_SPLIT);
    recording.assert_says("Linux 5.10");
    Scratch::default().refuses(&stackweave("record --capture bpf -- true"), "use Linux 5.15 or later");
}

#[test]
fn a_process_that_is_moved_into_a_cgroup_of_systemd_s_is_sampled_and_no_other() {
    let dir = "/sys/fs/cgroup/systemd/lab-own";
    shell(&format!("mkdir -p {dir}"));
    let (_outsider, scratch) = (start(program("crowd", "1")), Scratch::default());
    let mut run = scratch.start(&stackweave(&format!("record {OUTPUTS} --cgroup lab-own")));
    run.wait_to_say("recording");
    let script = format!("echo $$ >{dir}/cgroup.procs; exec {} 8", workload("known-static"));
    scratch.run(&["sh".into(), "-c".into(), script]);
    run.signal(nix::sys::signal::Signal::SIGINT);
    assert!(run.wait().success(), "{run}");
    let stacks = Recording::from(&scratch, run).stacks;
    assert!(stacks.weight("shop::spin") > 200.0 && stacks.weight("^crowd") == 0.0, "{}", stacks.0);
}
