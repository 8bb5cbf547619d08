//! Exact capture, and the sidecar's sleep.

use std::fs;
use std::time::Duration;

use nix::libc;
use nix::sys::signal::Signal;
use stackweave_tests::process::{Running, Scratch, wait_for};
use stackweave_tests::recording::{OUTPUTS, Recording};
use stackweave_tests::tools::{NODES, as_nobody, has_root, java, node, stackweave, words, workload};

use crate::{alone, shared};

fn stacks(scratch: &Scratch, arguments: &str) -> Running {
    scratch.ready(&words(&format!("{} {arguments}", workload("stacks"))))
}

fn start_recording(scratch: &Scratch, target: &Running, flags: &str) -> Running {
    let mut run = scratch.start(&stackweave(&format!("record {OUTPUTS} --capture bpf {flags} -p {}", target.pid())));
    run.wait_to_say("recording");
    run
}

fn end_recording(scratch: &Scratch, mut run: Running) -> Recording {
    run.signal(Signal::SIGINT);
    assert!(run.wait().success(), "{run}");
    Recording::from(scratch, run)
}

/// The samples that the summary gives a cause for.
fn truncated_because(recording: &Recording, cause: &str) -> f64 {
    let causes = recording.summary["causes"]["truncated"].as_array().unwrap();
    let matching = causes.iter().filter(|entry| entry["cause"].as_str().unwrap().contains(cause));
    matching.map(|entry| entry["count"].as_f64().unwrap()).sum()
}

#[test]
fn a_native_stack_is_whole_up_to_the_limit_and_any_other_end_has_its_cause() {
    let _machine = shared();
    let table = [
        ("main 1000", "", "^stacks;_start;.*;main;(descend;){1001}grind", None),
        ("thread 1000", "", ";in_thread;(descend;){1001}grind", None),
        ("sparse 20", "", ";main;sparse;(descend;){21}grind", None),
        ("main 1100", "", r"\[truncated\];(descend;){1000,1030}grind", Some("the limit of 1 MB")),
        ("thread 300", "--stack-size 200k", r"\[truncated\];(descend;){190,210}grind", Some("than --stack-size")),
        ("hidden 40", "", r"\[truncated\];(descend;){7,14}grind", Some("not in memory")),
        ("fibre 200", "", r"\[truncated\];(descend;){60,66}grind", Some("whose end is unknown")),
        ("fibre 20", "", r"^stacks;\[truncated\];in_fibre;(descend;){21}grind", Some("a coroutine's or")),
        ("lent 20", "", r"^stacks;\[truncated\];in_fibre;(descend;){21}grind", Some("a coroutine's or")),
        ("handler 200", "", ";in_handler;(descend;){201}grind", Some("")),
    ];
    for (case, flags, stack, cause) in table.into_iter().filter(|_| has_root()) {
        let scratch = Scratch::default();
        // The ring has room for four of the largest stacks, which at this rate is a tenth of a second.
        let recording = Recording::of_work(&stacks(&scratch, case), &format!("--capture bpf -F 40 {flags}"), 0.4);
        assert_eq!(recording.summary["capture"], "bpf");
        recording.stacks.assert_share(stack, 100.0..);
        match cause {
            None => assert_eq!(recording.count("truncated"), 0.0, "{case}"),
            // What lies below such a stack is on another.
            Some("") => {}
            Some(cause) => assert_eq!(truncated_because(&recording, cause), recording.count("samples"), "{case}"),
        }
    }
}

#[test]
fn an_interpreted_stack_of_144_kb_is_whole_on_and_off_the_cpu() {
    let _machine = shared();
    if !has_root() {
        return;
    }
    let scratch = Scratch::default();
    let jvm = scratch.ready(&java(21, "-Xint Known deep-naps 600"));
    for event in ["cpu", "wall", "offcpu"] {
        let recording = Recording::of_work(&jvm, &format!("--capture bpf -e {event} -F 500"), 1.0);
        let deep = recording.stacks.only(r"Known\.descend");
        deep.assert_share(r"Known\.main_\[j\];.*Known\.descend", 99.0..);
        assert!(deep.frames("Known.descend") > 1300.0 * deep.weight(""), "{event}");
    }
}

#[test]
fn a_full_ring_cuts_stacks_and_then_loses_samples_and_both_are_counted() {
    let _machine = shared();
    if !has_root() {
        return;
    }
    let scratch = Scratch::default();
    let target = stacks(&scratch, "main 300");
    let mut run = start_recording(&scratch, &target, "-F 2000");
    run.signal(Signal::SIGSTOP);
    target.wait_for_work(2.5);
    run.signal(Signal::SIGCONT);
    let recording = end_recording(&scratch, run);
    let cut = truncated_because(&recording, "the ring had no room");
    assert!(cut > 100.0 && cut == recording.count("truncated") && recording.count("lost") > 100.0, "{}", recording.run);
    assert!(recording.count("samples") + recording.count("lost") > 0.8 * 5000.0, "{}", recording.run);
    recording.stacks.assert_share(r"^stacks;(_start;.*;main;(descend;){301}|\[truncated\];(descend;)*)grind", 100.0..);
}

/// Whether the kernel still has the program or the map with this id.
fn is_in_kernel(command: libc::c_int, id: u32) -> bool {
    let attributes = [id, 0, 0];
    // SAFETY: both commands read these three numbers, and return a new descriptor or -1.
    unsafe {
        let descriptor = libc::syscall(libc::SYS_bpf, command, &attributes, size_of_val(&attributes));
        descriptor >= 0 && libc::close(descriptor as i32) == 0
    }
}

#[test]
fn nothing_stays_in_the_kernel_after_sigkill() {
    const COMMANDS: [(&str, libc::c_int); 2] = [("prog_id:", 13), ("map_id:", 14)];
    let _machine = shared();
    if !has_root() {
        return;
    }
    let scratch = Scratch::default();
    let mut jvm = scratch.ready(&java(21, "Known shortlived 600"));
    let mut run = start_recording(&scratch, &jvm, "-e wall");
    jvm.wait_for_work(0.3);
    let mut objects = Vec::new();
    for entry in fs::read_dir(format!("/proc/{}/fdinfo", run.pid())).unwrap() {
        for line in fs::read_to_string(entry.unwrap().path()).unwrap_or_default().lines() {
            for (field, command) in COMMANDS {
                objects.extend(line.strip_prefix(field).map(|id| (command, id.trim().parse::<u32>().unwrap())));
            }
        }
    }
    assert!(objects.len() >= 5 && objects.iter().all(|(command, id)| is_in_kernel(*command, *id)));
    run.signal(Signal::SIGKILL);
    wait_for("their release", || objects.iter().all(|(command, id)| !is_in_kernel(*command, *id)).then_some(()));
    jvm.wait_for_work(0.1);
    assert!(jvm.is_alive());
}

#[test]
fn without_the_rights_auto_takes_perf_s_copy_and_bpf_is_refused() {
    let _machine = shared();
    if !has_root() {
        return;
    }
    let record = |flags: &str| as_nobody(stackweave(&format!("record {OUTPUTS} {flags} -- {} 0.3", workload("known"))));
    let recording = Recording::of(&record("--capture auto -F 500"));
    assert_eq!(recording.summary["capture"], "perf");
    recording.assert_says("capture: perf's fixed copy, as BPF takes CAP_BPF");
    recording.stacks.assert_share(";main;", 90.0..);
    let scratch = Scratch::default();
    scratch.refuses(&record("--capture bpf"), "BPF takes CAP_BPF and CAP_PERFMON");
    scratch.refuses(&record("--capture auto --stack-size 1m"), "no more than 64k");
    assert!(scratch.run(&as_nobody(stackweave("doctor"))).stdout().contains("missing  exact capture: BPF takes"));
    assert!(scratch.run(&stackweave("doctor")).stdout().contains("ok       exact capture"));
}

#[test]
fn the_usual_attach_loads_nothing_and_gives_the_agent_s_shape() {
    let _machine = shared();
    if !has_root() {
        return;
    }
    let scratch = Scratch::default();
    let jvm = scratch.ready(&java(21, "Known split 600"));
    // A JVM that was killed may have had the same pid.
    let _ = fs::remove_file(format!("/tmp/.java_pid{}", jvm.pid()));
    let roots = ["--capture bpf", "--capture bpf --java asgct"].map(|flags| {
        let maps = fs::read_to_string(format!("/proc/{}/maps", jvm.pid())).unwrap();
        assert!(!maps.contains("stackweave_agent") && !fs::exists(format!("/tmp/.java_pid{}", jvm.pid())).unwrap());
        let recording = Recording::of_work(&jvm, &format!("{flags} -F 1000"), 0.5);
        assert_eq!(recording.summary["engines"][0], if flags.contains("asgct") { "asgct" } else { "vm" });
        let heaviest = recording.stacks.only(r"Known\.sixty").0;
        heaviest.split_once("Known.sixty").unwrap().0.to_owned()
    });
    assert_eq!(roots[0], roots[1]);
}

#[test]
fn a_jvm_that_exits_keeps_the_names_of_its_last_samples() {
    let _machine = alone();
    if !has_root() {
        return;
    }
    // The finale begins after so long a calm that batches are at their longest.
    for case in ["finale", "finale-halt"] {
        let recording = Recording::launch("--capture bpf", java(21, &format!("Known {case} 3")));
        let finale = recording.stacks.weight(r"Known\.main.*Known\.finale");
        assert!(finale >= 8.0 && recording.stacks.weight(r"^java;\[truncated\]") <= 2.0, "{finale}: {}", recording.run);
    }
}

#[test]
fn closures_that_die_young_keep_their_names_through_long_batches() {
    let _machine = shared();
    for version in NODES.into_iter().filter(|_| has_root()) {
        let scratch = Scratch::default();
        let target = scratch.ready(&node(
            version,
            &format!("--no-turbo-inlining --no-maglev-inlining {} closures 600", workload("known.js")),
        ));
        let recording = Recording::of_work(&target, "--capture bpf -F 500", 2.0);
        let in_closures = recording.stacks.only(";closures [^;]*;.*ten ");
        in_closures.assert_share(";closures [^;]*;young [^;]*;ten ", 99.0..);
    }
}

#[test]
fn a_function_never_gets_the_name_of_the_next_in_its_place() {
    let _machine = shared();
    if !has_root() {
        return;
    }
    for version in NODES {
        let line = |seconds: u32| node(version, &format!("--expose-gc {} relay {seconds}", workload("known.js")));
        let attached = Recording::of_work(&Scratch::default().ready(&line(600)), "--capture bpf", 2.5);
        for recording in [attached, Recording::launch("--capture bpf", line(2))] {
            let stacks = recording.stacks.only("call(Red|Blue)");
            stacks.assert_share("callRed.*;blue|callBlue.*;red", ..=1.0);
            stacks.assert_share("callRed.*;red|callBlue.*;blue", 70.0..);
        }
    }
    for jdk in [17, 21] {
        let stacks = Recording::launch("--capture bpf", java(jdk, "-XX:+UseSerialGC Events relay 4")).stacks;
        stacks.assert_share(r"callRed.*Tan\.run|callTan.*Red\.run", ..=1.0);
        stacks.assert_share(r"callRed.*Red\.run|callTan.*Tan\.run", 60.0..);
    }
}

#[test]
fn deep_stacks_at_a_high_rate_are_passed_on_before_they_pile_up() {
    let _machine = alone();
    if has_root() {
        let recording = Recording::of_work(&stacks(&Scratch::default(), "deep 200"), "--capture bpf -F 1000", 2.0);
        assert!(recording.count("lost") < 0.02 * recording.count("samples"), "{}", recording.run);
    }
}

#[test]
fn what_starts_in_a_container_has_the_pid_that_we_know_it_by() {
    let _machine = shared();
    if has_root() {
        // In an outer namespace, so that a wrong pid could only be that of a process of the test's.
        let inner = crate::containers::contained("true", java(17, "Known shortlived 1"));
        let scratch = Scratch::default();
        let outer = words("unshare --pid --fork --kill-child --mount-proc");
        let run =
            scratch.run(&[outer, stackweave(&format!("record {OUTPUTS} --capture bpf -F 1000 --")), inner].concat());
        let stacks = Recording::from(&scratch, run).stacks;
        stacks.assert_share("^java;.*inBriefThread", 15.0..);
        stacks.assert_share(r"\[truncated\]", ..10.0);
    }
}

fn wake_ups(pid: i32) -> u64 {
    let of_thread = |thread: fs::DirEntry| {
        let status = fs::read_to_string(thread.path().join("status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:")?.trim().parse::<u64>().ok())
    };
    fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten().filter_map(of_thread).sum()
}

#[test]
fn the_sidecar_has_no_timer_while_its_target_is_still_and_wakes_for_its_end() {
    let _machine = shared();
    if !has_root() {
        return;
    }
    let scratch = Scratch::default();
    let mut target = scratch.ready(&node(22, &format!("--perf-basic-prof {} split 600", workload("known.js"))));
    let mut run = start_recording(&scratch, &target, "");
    target.wait_for_work(0.3);
    target.signal(Signal::SIGSTOP);
    wait_for("a second without a wake-up", || {
        let before = wake_ups(run.pid());
        std::thread::sleep(Duration::from_secs(1));
        (wake_ups(run.pid()) == before).then_some(())
    });
    target.signal(Signal::SIGKILL);
    assert!(run.wait().success(), "{run}");
    Recording::from(&scratch, run).assert_says("ended during the recording");
}
