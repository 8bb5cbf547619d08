//! Programs whose totals and shares are easily got wrong, and recordings that end badly.

use std::fs;
use std::os::unix::fs::MetadataExt;

use nix::sys::signal::Signal;
use stackweave::target::Process;
use stackweave_tests::neighbours;
use stackweave_tests::process::{Scratch, megabytes, wait_for};
use stackweave_tests::recording::{OUTPUTS, Recording, Stacks};
use stackweave_tests::tools::{JDKS, Line, has_root, java, node, stackweave, words, workload};

use crate::containers::Group;
use crate::events::assert_near;
use crate::{CAPTURES, alone, by_turns, shared};

fn awkward(arguments: &str) -> Line {
    words(&format!("{} {arguments}", workload("awkward")))
}

fn bash(script: &str) -> Line {
    vec!["bash".into(), "-c".into(), script.into()]
}

#[test]
fn time_goes_to_the_slow_instruction_and_not_to_the_next() {
    let _machine = shared();
    for ((jdk, engine), capture) in
        by_turns(["vm", "asgct"].into_iter().flat_map(|engine| JDKS.map(|jdk| (jdk, engine))))
    {
        let stacks =
            Recording::launch(&format!("{capture} --java {engine} -F 1000"), java(jdk, "Known inline 1")).stacks;
        stacks.only(r"Known\.outer").outside_kernel().assert_share(r"Known\.leaf_\[j\]$", 90.0..);
    }
    Recording::launch("-F 1000", awkward("divide 0.7")).stacks.assert_share("divisions;divide$", 70.0..);
}

#[test]
fn brief_processes_and_their_shell_get_their_cpu_time() {
    let _machine = alone();
    for capture in CAPTURES.into_iter().filter(|_| has_root()) {
        let recording = Recording::launch(capture, bash("for i in $(seq 4000); do /bin/true; done; times"));
        let seconds = |time: &str| time.trim_start_matches("0m").trim_end_matches('s').parse::<f64>().unwrap();
        let times: Vec<f64> = recording.run.stdout().split_whitespace().map(seconds).collect();
        assert_near(recording.stacks.weight("") / 99.0, times.iter().sum(), 0.2);
        // A child is a shell too, until its `exec`.
        assert!(recording.stacks.weight("^bash") / 99.0 >= 0.8 * (times[0] + times[1]), "{}", recording.run);
        recording.stacks.assert_share("^true", 40.0..);
    }
}

#[test]
fn a_long_process_among_brief_ones_keeps_its_total_and_its_shares() {
    let _machine = alone();
    let script = format!("{} & while kill -0 $! 2>/dev/null; do /bin/true; done", awkward("lockstep 5").join(" "));
    let stacks = Recording::launch("", bash(&script)).stacks.only("^awkward");
    assert_near(stacks.weight("") / 99.0, 5.0, 0.2);
    stacks.assert_share("most", 63.0..=87.0);
}

#[test]
fn a_jvm_s_brief_children_and_threads_are_sampled() {
    let _machine = alone();
    if !has_root() {
        return;
    }
    for capture in CAPTURES {
        let parent = Recording::launch(capture, java(17, "Events spawn 4"));
        // No clock sees them before their first `exec`.
        assert_near(parent.stacks.weight("^(true|jspawnhelper);") / 99.0, parent.run.number_after("children"), 0.35);
        let scratch = Scratch::default();
        assert!(
            Recording::attach(scratch.ready(&java(17, "Events spawn 600")).pid(), &format!("{capture} -d 1.5"))
                .stacks
                .weight("^true;")
                > 5.0
        );
        let server = Recording::launch(capture, java(17, "Events fleeting 4"));
        assert_near(server.stacks.weight(r"Events\.handle") / 99.0, server.run.number_after("handled"), 0.3);
    }
    Recording::launch("--java asgct", java(17, "Events fleeting 2")).assert_says("misses threads");
}

#[test]
fn time_in_system_calls_counts_once_and_our_own_signals_not_at_all() {
    let _machine = alone();
    // At 5 kHz the signals take a good part of the time. Counting twice would add far more.
    for (hertz, tolerance) in [(999.0, 0.08), (5000.0, 0.15)].into_iter().filter(|_| has_root()) {
        let recording = Recording::launch(&format!("--java asgct -F {hertz} --threads"), java(17, "Events syscalls 3"));
        let stacks = recording.stacks.only(r"^java;\[(main|java) tid");
        assert_near(stacks.weight("") / hertz, recording.run.number_after("own"), tolerance);
        stacks.assert_share("sigreturn|setup_rt_frame", ..1.0);
    }
}

#[test]
fn a_detached_jvm_counts_once() {
    let _machine = shared();
    let scratch = Scratch::default();
    let parent = [java(17, "Events shell 2.5"), vec![format!("{} &", java(17, "Known split 1.5").join(" "))]].concat();
    let run = scratch.run(&[stackweave("record -F 999 -e cpu -e alloc -o %e.folded --"), parent].concat());
    let samples = Stacks(scratch.read("cpu.folded")).weight(r"Known\.split");
    assert!((200.0..1650.0).contains(&samples) && !run.stderr().contains("left out"), "{samples}: {run}");
}

#[test]
fn a_loop_as_long_as_the_period_gets_its_true_shares() {
    let _machine = shared();
    for capture in CAPTURES {
        let stacks = Recording::launch(capture, awkward("lockstep 6")).stacks;
        stacks.assert_share("most", 67.0..=83.0);
        assert_near(stacks.weight(""), 6.0 * 99.0, 0.1);
    }
    let scratch = Scratch::default();
    let jvm = scratch.ready(&java(17, "Known lockstep 600"));
    Recording::of_work(&jvm, "--java asgct", 7.0).stacks.only("lockstep").assert_share(r"Known\.most", 67.0..=83.0);
}

#[test]
fn live_tells_a_leak_from_millions_of_dead_objects_in_little_memory() {
    let _machine = alone();
    let scratch = Scratch::default();
    let record = stackweave(&format!("record {OUTPUTS} -e alloc --live -c 1k --"));
    let mut run = scratch.start(&[record, java(21, "-Xmx400m Events flood 6")].concat());
    let mut peak = 0.0;
    wait_for("the end", || {
        peak = megabytes(run.pid(), "VmHWM").unwrap_or(peak);
        (!run.is_alive()).then_some(())
    });
    let recording = Recording::from(&scratch, run);
    assert_near(recording.stacks.weight(r"Events\.leak"), 128.0 * 1048576.0, 0.1);
    recording.stacks.assert_share("garbage", ..1.0);
    assert!(peak < 200.0, "{peak} MB");
}

#[test]
fn a_wait_whose_end_met_a_full_ring_is_not_charged_to_later_windows() {
    let _machine = shared();
    let scratch = Scratch::default();
    let mut jvm = scratch.ready(&java(17, "Events crowd 5"));
    let mut run = scratch.start(&stackweave(&format!("record -e lock --every 0.3 -o %n.folded -p {}", jvm.pid())));
    run.wait_to_say("recording");
    wait_for("a window", || scratch.path("0.folded").exists().then_some(()));
    run.signal(Signal::SIGSTOP);
    jvm.wait_to_say("calm");
    run.signal(Signal::SIGCONT);
    let later = format!("{}.folded", scratch.names().len() + 4);
    wait_for("a later window", || scratch.path(&later).exists().then_some(()));
    run.signal(Signal::SIGINT);
    run.wait();
    assert_eq!(scratch.read(&later), "");
    assert!(run.stderr().contains("the agent's ring was full"), "{run}");
}

#[test]
fn what_a_jvm_becomes_by_exec_is_recorded() {
    let _machine = shared();
    let case = format!("exec {}", workload("known"));
    // With so many threads, no events wait for an `exec` beforehand.
    let crowded = java(17, &format!("-Dknown.threads=2100 Neighbours exec 4 {}", workload("known")));
    for line in JDKS.map(|jdk| neighbours::command(jdk, &case, 2.4)).into_iter().chain([crowded]) {
        let jvm = Scratch::default().ready(&line);
        let stacks = Recording::attach(jvm.pid(), "--java asgct -F 999").stacks;
        assert!(
            stacks.weight(r"^java;Neighbours\.main.*before") > 50.0 && stacks.weight("^known") > 200.0,
            "{}",
            stacks.0
        );
        stacks.only("^known").assert_share("^known;_start;.*main;shop::", 90.0..);
    }
    // Once, and not by two sources.
    let stacks = Recording::launch("--java asgct -F 999", neighbours::command(17, &case, 2.0)).stacks;
    assert!((200.0..1100.0).contains(&stacks.weight("^known")), "{}", stacks.0);
}

#[test]
fn every_jvm_of_a_command_has_its_allocations_recorded() {
    let _machine = shared();
    let garbage = |line| Recording::launch("-e alloc", line).stacks.weight(r"Events\.garbage") / 4096.0 / 1048576.0;
    let own = |jdk| java(jdk, "Events alloc 0").join(" ");
    for jdk in [11, 25] {
        assert_near(garbage(java(jdk, "Events fork 0 plain")), 1.0, 0.1);
    }
    assert_near(garbage(bash(&format!("{}; {}; true", own(17), java(21, "Events fork 0 plain").join(" ")))), 2.0, 0.1);
    assert!(garbage(java(17, "Events fork 0 bare")) > 0.1);
    let mixed = Recording::launch("-e alloc", bash(&format!("{}; {}; true", own(8), own(17))));
    assert!(mixed.stacks.weight("garbage") > 1e9);
    mixed.assert_says("is left out: -e alloc needs JDK 11");
}

#[test]
fn a_forked_jvm_s_cpu_time_counts_once_beside_its_allocations() {
    let _machine = shared();
    let scratch = Scratch::default();
    let script = format!("TIMEFORMAT='cpu %U %S'; time {}", java(17, "Events fork 0 plain").join(" "));
    let run = scratch.run(&[stackweave("record -F 999 -e cpu -e alloc -o %e.folded --"), bash(&script)].concat());
    let times = run.stderr().lines().find_map(|line| line.strip_prefix("cpu ").map(words)).unwrap();
    let seconds: f64 = times.iter().map(|time| time.parse::<f64>().unwrap()).sum();
    assert!(Stacks(scratch.read("cpu.folded")).weight("") < 1200.0 * seconds, "{run}");
    assert!(
        Stacks(scratch.read("cpu.folded")).weight("garbage").min(Stacks(scratch.read("alloc.folded")).weight("")) > 0.0
    );
}

#[test]
fn a_process_whose_first_thread_has_ended_is_named_and_dumped() {
    let _machine = shared();
    let scratch = Scratch::default();
    let target = scratch.ready(&awkward("leader 600"));
    wait_for("its first thread's end", || (Process(target.pid()).status().ok()?.state == 'Z').then_some(()));
    Recording::of_work(&target, "-F 1000", 0.3).stacks.assert_share("^awkward;.*worker;grind", 99.0..);
    assert!(scratch.run(&stackweave(&format!("dump -p {}", target.pid()))).stdout().contains("grind\n    worker"));
}

#[test]
fn a_command_that_fails_at_once_leaves_the_earlier_profile() {
    let _machine = shared();
    let scratch = Scratch::default();
    scratch.write("out.folded", "earlier 1\n");
    let mut run = scratch.start(&stackweave("record -F 1 -o out.folded -- false"));
    assert_eq!((run.wait().code(), scratch.read("out.folded").as_str()), (Some(1), "earlier 1\n"));
    assert!(run.stderr().contains("failed with status 1") && run.stderr().contains("kept out.folded"), "{run}");
    scratch.run(&stackweave("record -F 1 -o out.folded -- true"));
    assert_eq!(scratch.read("out.folded"), "");
}

#[test]
fn a_target_that_dies_is_in_the_summary() {
    let _machine = shared();
    let scratch = Scratch::default();
    let mut target = scratch.ready(&awkward("lockstep 600"));
    let mut run = scratch.start(&stackweave(&format!("record {OUTPUTS} -d 600 -p {}", target.pid())));
    run.wait_to_say("recording");
    target.signal(Signal::SIGKILL);
    run.wait();
    assert!(scratch.read("summary.json").contains(&format!("process {} (awkward) ended during", target.pid())));
    let mut run = scratch.start(&[stackweave(&format!("record {OUTPUTS} --")), bash("kill -KILL $$")].concat());
    run.wait();
    assert!(scratch.read("summary.json").contains("killed by SIGKILL"), "{run}");
}

#[test]
fn user_only_leaves_the_kernel_out_of_waits_too() {
    let _machine = shared();
    let target = Scratch::default().ready(&words(&format!("{} blocked 600", workload("waits"))));
    let recording = Recording::attach(target.pid(), "-e wall --user-only -d 0.5");
    recording.stacks.assert_share(r"_\[k\]", ..=0.0);
    assert!(recording.stacks.weight("sleep60") > 1e5 && recording.stacks.weight("wait_forever") > 1e5);
}

#[test]
fn a_cgroup_that_is_made_anew_is_followed_even_after_a_failure_and_leaks_no_rings() {
    let _machine = shared();
    if has_root() {
        let (scratch, mut group) = (Scratch::default(), Group::new("anew"));
        let mut run = scratch
            .start(&stackweave(&format!("record --every 600 -F 999 -o %n.folded --cgroup {}", group.0.display())));
        run.wait_to_say("recording");
        let sidecar = Process(run.pid());
        let rings = || -> Vec<String> {
            sidecar.read("maps").unwrap().lines().filter(|line| line.contains("perf_event")).map(String::from).collect()
        };
        let first = rings().len();
        let limit = |files: &str| scratch.run(&words(&format!("prlimit --pid {} --nofile={files}:", sidecar.0)));
        for round in 0..4 {
            run.signal(Signal::SIGSTOP);
            wait_for("the stop", || (sidecar.status().ok()?.state == 'T').then_some(()));
            drop(group);
            group = Group::new("anew");
            if round == 3 {
                limit("3");
            }
            run.signal(Signal::SIGCONT);
            scratch.run(&group.running(&awkward("lockstep 0.2").join(" ")));
        }
        wait_for("no rings", || rings().is_empty().then_some(()));
        limit("1000");
        wait_for("one set of rings", || (rings().len() == first).then_some(()));
        scratch.run(&group.running(&format!("{} 0.3", workload("known"))));
        run.signal(Signal::SIGINT);
        run.wait();
        assert!(Stacks(scratch.read("0.folded")).weight("^known") > 50.0, "{run}");
    }
}

#[test]
fn a_node_that_keeps_making_functions_fills_neither_our_memory_nor_the_disk() {
    let _machine = shared();
    let scratch = Scratch::default();
    let line = node(22, &format!("{} spawn 600", workload("known.js")));
    let mut run = scratch.ready(&[stackweave("record -o out.folded --"), line].concat());
    let map = format!("/tmp/perf-{}.map", run.innermost());
    let memory_at = |written: u64| {
        wait_for("a longer map", || (fs::metadata(&map).ok()?.len() > written << 20).then_some(()));
        megabytes(run.pid(), "VmRSS").unwrap()
    };
    let (early, late) = (memory_at(20), memory_at(80));
    let on_disk = fs::metadata(&map).unwrap().blocks() * 512;
    run.signal(Signal::SIGINT);
    run.wait();
    fs::remove_file(map).unwrap();
    assert!(late < early + 35.0 && on_disk < 16 << 20, "{early} and {late} MB, and {on_disk} bytes");
    Stacks(scratch.read("out.folded")).assert_share(r"known\.js:\d+_\[j\]", 50.0..);
}

#[test]
fn debug_information_past_the_total_is_left_unread_and_named() {
    let _machine = shared();
    let scratch = Scratch::default();
    // Each section is within its own limit, and takes a megabyte on disk.
    let script = format!(
        "truncate -s 600M zeros; objcopy --update-section .debug_str=zeros --update-section .debug_line_str=zeros {} wide
         objcopy --compress-debug-sections=zlib wide bomb; rm wide zeros",
        workload("known")
    );
    scratch.run(&bash(&script));
    let recording =
        Recording::from(&scratch, scratch.run(&stackweave(&format!("record {OUTPUTS} -F 1000 -- ./bomb 0.3"))));
    recording.stacks.assert_share("main;shop::sixty", 40.0..);
    recording.assert_says("bomb lacks inlined functions");
}
