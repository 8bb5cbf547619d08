//! A stock Debian 12, and the settings that other hosts have.

use nix::sys::signal::Signal;
use stackweave_tests::process::{Scratch, cpu_seconds};
use stackweave_tests::recording::{OUTPUTS, Recording};
use stackweave_tests::tools::{Line, as_nobody, dist, java, node, stackweave, words, workload};

use crate::{CPP_SPLIT, JAVA_SPLIT, SPLITTING_JVM, Setting, in_guest, program, shell, start};

fn with_capabilities(capabilities: &str, line: Line) -> Line {
    let all = capabilities.split(',').map(|name| format!("+{name}")).collect::<Vec<_>>().join(",");
    [words(&format!("setpriv --reuid=65534 --regid=65534 --clear-groups --inh-caps={all} --ambient-caps={all}")), line]
        .concat()
}

/// With the capabilities that the DaemonSet has.
#[test]
fn the_whole_machine_has_each_program_s_shares() {
    let manifest = std::fs::read_to_string(dist().join("share/doc/stackweave/examples/deploy/daemonset.yaml")).unwrap();
    let listed = manifest.split_once("add: [").unwrap().1.split_once(']').unwrap().0.replace(' ', "").to_lowercase();
    let lines = [
        java(21, &format!("{SPLITTING_JVM} 6000")),
        node(22, &format!("{} split 6000", workload("known.js"))),
        program("known", "6000"),
    ];
    let (targets, scratch) = (lines.map(start), Scratch::default());
    targets[0].wait_for_work(5.0);
    let mut run = scratch.start(&with_capabilities(&listed, stackweave(&format!("record {OUTPUTS} -a -F 299"))));
    run.wait_to_say("recording");
    let before = targets.each_ref().map(|target| cpu_seconds(target.pid()));
    targets[2].wait_for_work(15.0);
    let used: Vec<f64> =
        targets.iter().zip(before).map(|(target, before)| cpu_seconds(target.pid()) - before).collect();
    run.signal(Signal::SIGINT);
    assert!(run.wait().success(), "{run}");
    let stacks = Recording::from(&scratch, run).stacks.only("^(java|node|known);");
    for split in [JAVA_SPLIT, [";sixty <eval>", ";thirty <eval>", ";ten <eval>"], CPP_SPLIT] {
        stacks.assert_split(split);
    }
    for (name, seconds) in ["^java;", "^node;", "^known;"].into_iter().zip(&used) {
        let share = 100.0 * seconds / used.iter().sum::<f64>();
        stacks.assert_share(name, share - 3.0..=share + 3.0);
    }
}

#[test]
fn the_stock_setting_takes_sys_admin_and_each_refusal_says_so() {
    assert_eq!(shell("sysctl -n kernel.perf_event_paranoid"), "3\n");
    let scratch = Scratch::default();
    for line in
        [as_nobody(stackweave("record -- true")), with_capabilities("perfmon,bpf", stackweave("record -- true"))]
    {
        scratch.refuses(&line, "kernel.perf_event_paranoid is 3, which takes CAP_SYS_ADMIN");
    }
    let filtered =
        [words("systemd-run --pipe --quiet -p DynamicUser=yes -p SystemCallFilter=~@mount"), stackweave("doctor")]
            .concat();
    let report = scratch.run(&filtered).stdout();
    assert!(report.contains("paranoid is 3") && !report.contains("seccomp"), "{report}");
}

#[test]
fn under_yama_a_user_is_told_what_is_missing_and_a_launch_lacks_nothing() {
    let _settings = [Setting::of_kernel("perf_event_paranoid", "1"), Setting::of_kernel("yama/ptrace_scope", "1")];
    let jvm = start(as_nobody(java(21, "-XX:+DisableAttachMechanism Known split 6000")));
    let (pid, scratch) = (jvm.pid(), Scratch::default());
    for arguments in [format!("record -e wall -d 2 -o a.folded -p {pid}"), format!("dump -p {pid}"), "doctor".into()] {
        let run = scratch.run(&as_nobody(stackweave(&arguments)));
        assert!(format!("{}{}", run.stdout(), run.stderr()).contains("sysctl kernel.yama.ptrace_scope=0"), "{run}");
    }
    scratch.refuses(&as_nobody(stackweave(&format!("record --java asgct -d 1 -p {pid}"))), "DisableAttachMechanism");
    assert!(!jvm.stdout().contains("Full thread dump"), "{jvm}");
    drop(jvm);
    let launch = [stackweave(&format!("record {OUTPUTS} -e wall -d 5 --")), program("crowd", "5")].concat();
    let mut run = scratch.start(&as_nobody(launch));
    run.wait_to_say("wrote");
    let stacks = stackweave_tests::recording::Stacks(scratch.read("out.folded"));
    stacks.assert_share(";(rest|spin)(;|$)", 95.0..);
}

#[test]
fn a_sidecar_in_a_time_namespace_has_the_kernel_s_times() {
    let jvm = start(java(21, "Known split 6000"));
    for flags in ["-e wall", "--java asgct"] {
        let record = stackweave(&format!("record {OUTPUTS} {flags} --threads -d 5 -p {}", jvm.pid()));
        let recording = Recording::of(&[words("unshare --time --fork --monotonic 3600"), record].concat());
        let main = recording.stacks.only(r"^java;\[main tid");
        main.assert_share(r"Known\.main", 95.0..);
        let seconds = main.weight("") / if flags == "-e wall" { 1e6 } else { 99.0 };
        assert!((3.0..=recording.count("seconds") + 1.0).contains(&seconds), "{seconds}: {}", recording.run);
    }
}

#[test]
fn cpus_that_lxcfs_hides_or_that_come_online_are_sampled() {
    let on_second = |line: Line| [words("taskset 2"), line].concat();
    let (known, scratch) = (start(on_second(program("known", "6000"))), Scratch::default());
    scratch.write("first", "0\n");
    let hide = format!(
        "for list in online present; do mount --bind {} /sys/devices/system/cpu/$list; done; exec \"$@\"",
        scratch.path("first").display()
    );
    let hidden = [words("unshare --mount sh -c"), vec![hide, "sh".into()], stackweave("")].concat();
    assert!(Recording::of_work_by(hidden, &known, "", 2.0).stacks.weight("shop::spin") > 100.0);

    let offline = Setting::new("/sys/devices/system/cpu/cpu1/online", "0");
    let mut run = scratch.start(&stackweave(&format!("record {OUTPUTS} -p {}", known.pid())));
    run.wait_to_say("recording");
    drop(offline);
    shell(&format!("taskset -p 2 {}", known.pid()));
    known.wait_for_work(3.0);
    run.signal(Signal::SIGINT);
    assert!(run.wait().success(), "{run}");
    assert!(Recording::from(&scratch, run).stacks.weight("shop::spin") > 200.0);
}

#[test]
fn throttling_is_counted() {
    let (known, scratch) = (start(program("known", "6000")), Scratch::default());
    let mut run = scratch.start(&stackweave(&format!("record {OUTPUTS} -F 999 -p {}", known.pid())));
    run.wait_to_say("recording");
    let _low = Setting::of_kernel("perf_event_max_sample_rate", "500");
    known.wait_for_work(2.0);
    run.signal(Signal::SIGINT);
    assert!(run.wait().success() && run.stderr().contains("the kernel has throttled"), "{run}");
}

#[test]
fn two_recordings_share_a_user_s_locked_memory() {
    let _allowed = Setting::of_kernel("perf_event_paranoid", "1");
    let (known, scratch) = (start(as_nobody(program("known", "6000"))), Scratch::default());
    let limited = [words("prlimit --memlock=65536"), as_nobody(stackweave(""))].concat();
    let mut first =
        scratch.start(&[limited.clone(), words(&format!("record -o first.folded -p {}", known.pid()))].concat());
    first.wait_to_say("recording");
    assert!(Recording::of_work_by(limited, &known, "", 2.0).stacks.weight("shop::spin") > 100.0);
}

#[test]
fn this_kernel_s_verifier_takes_both_programs() {
    in_guest();
    let reads = Recording::launch("--capture bpf -e kprobe:read_zero", words("dd if=/dev/zero of=/dev/null count=200"));
    assert_eq!(
        reads.stacks.weight(r"__libc_start_main;.*;vfs_read_\[k\];read_zero_\[k\]$"),
        200.0,
        "{}",
        reads.stacks.0
    );
    Recording::launch("--capture bpf -F 499", program("known", "10")).stacks.assert_split(CPP_SPLIT);
}

#[test]
fn a_counter_that_cannot_sample_is_sent_to_stat() {
    in_guest();
    Scratch::default().refuses(&stackweave("record -e msr/tsc/ -- true"), "stackweave stat -e msr/tsc/");
}

#[test]
fn the_static_binary_needs_no_library() {
    let known = start(program("known", "6000"));
    let root = format!("{}-musl", dist().display());
    shell(&format!(
        "mkdir -p {root}/proc {root}/sys {root}/tmp; mount --bind /proc {root}/proc; mount --rbind /sys {root}/sys"
    ));
    shell(&format!("chroot {root} /bin/stackweave record -F 499 -d 8 -o /tmp/a.folded -p {}", known.pid()));
    stackweave_tests::recording::Stacks(std::fs::read_to_string(format!("{root}/tmp/a.folded")).unwrap())
        .assert_split(CPP_SPLIT);
}
