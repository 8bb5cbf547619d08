//! A JVM that is launched, by `record` or with `-agentpath:`.

use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use stackweave_tests::process::{Scratch, wait_for};
use stackweave_tests::recording::{OUTPUTS, Recording, Stacks};
use stackweave_tests::tools::{JDKS, all_jdks, has_root, java, stackweave, words, workload};

use crate::{CAPTURES, JAVA_SPLIT, JAVA_TO_KERNEL, PERF, alone, by_turns, shared};

pub fn agent() -> String {
    format!("-agentpath:{}", Scratch::default().run(&stackweave("agent-path")).stdout().trim())
}

#[test]
fn shares_inlining_and_depth_are_true() {
    let _machine = shared();
    for (jdk, capture) in by_turns(all_jdks()) {
        let record = |hertz: u32, case| Recording::launch(&format!("{capture} -F {hertz}"), java(jdk, case)).stacks;
        record(5000, "Known split 2").assert_split(JAVA_SPLIT);
        let inline = record(1000, "Known inline 1").only(r"Known\.outer");
        inline.assert_share("stackweave_agent", ..0.3);
        inline.outside_kernel().assert_share(r"outer_\[j\];Known\.middle_\[j\];Known\.leaf_\[j\]$", 90.0..);
        let deep = record(300, "Known deep 1").only(r"Known\.spin");
        let is_whole = |line: &&str| line.starts_with("java;Known.main_[j]") && line.matches("descend").count() == 1501;
        assert!(
            Stacks(deep.0.lines().filter(is_whole).flat_map(|line| [line, "\n"]).collect()).weight("")
                >= 0.98 * deep.weight(""),
            "JDK {jdk}"
        );
    }
}

#[test]
fn java_jni_libc_and_the_kernel_are_one_stack() {
    let _machine = shared();
    for jdk in JDKS.into_iter().filter(|_| has_root()) {
        let [of_walker, of_agent] = ["vm", "asgct"]
            .map(|engine| Recording::launch(&format!("--java {engine} -F 1000"), java(jdk, "Known kernel 1")));
        for recording in [&of_walker, &of_agent] {
            recording.stacks.only("vfs_read.*read_zero").assert_share(JAVA_TO_KERNEL, 98.0..);
        }
        assert!(of_agent.count("joined") >= 0.995 * of_agent.count("samples"), "{}", of_agent.summary);
    }
}

#[test]
fn the_collector_s_threads_have_named_frames() {
    let _machine = shared();
    for (jdk, capture) in by_turns(JDKS) {
        let stacks =
            Recording::launch(&format!("{capture} -F 1000 --threads"), java(jdk, "-XX:+UseG1GC -Xmx200m Known gc 1"))
                .stacks;
        stacks.assert_share("(thread_native_entry|java_start);.*G1", 10.0..);
        stacks.only("G1").assert_share(r"\[truncated\]|\[libjvm", ..2.0);
        stacks.only("churnHeap").assert_share(r"^java;\[main tid=\d+\]", 100.0..);
    }
}

#[test]
fn brief_threads_get_their_share() {
    let _machine = alone();
    let every = by_turns(JDKS).chain([(21, "--java vm --capture perf")]).collect::<Vec<_>>();
    for pair in every.chunks(2) {
        // Each keeps only one core busy.
        std::thread::scope(|scope| {
            for (jdk, flags) in pair {
                scope.spawn(|| {
                    let stacks = Recording::launch(flags, java(*jdk, "Known shortlived 12")).stacks;
                    stacks.only("inBriefThread|inMainThread").assert_share("inBriefThread", 40.0..=60.0);
                });
            }
        });
    }
}

#[test]
fn the_agent_records_by_itself_and_the_file_is_there_at_the_exit() {
    let _machine = shared();
    for jdk in JDKS {
        let scratch = Scratch::default();
        let options = "start,event=cpu,interval=200us,file=out.folded,file=app-%p.svg,summary=summary.json,nonsense";
        let run = scratch.run(&java(jdk, &format!("{}={options} Known split 2", agent())));
        assert!(scratch.read(&format!("app-{}.svg", run.pid())).contains("Known.sixty"));
        let recording = Recording::from(&scratch, run);
        recording.stacks.assert_split(JAVA_SPLIT);
        recording.assert_says("`nonsense` is unknown");
    }
    Scratch::default()
        .refuses(&java(17, &format!("{}=start,event=cpuu Known split 60", agent())), "the nearest is `cpu`");
}

#[test]
fn the_agent_s_sidecar_neither_stops_a_jvm_for_its_host_s_sake_nor_holds_its_files() {
    let _machine = shared();
    let scratch = Scratch::default();
    let options = "start,event=wall,file=out.folded";
    let run =
        scratch.run(&[vec![workload("no_perf")], java(21, &format!("{}={options} Known split 0", agent()))].concat());
    assert!(run.stderr().contains("runs on without a profile") && run.stdout().contains("rounds"), "{run}");

    let line = java(21, &format!("{}=start,file=out.folded Known split 600", agent())).join(" ");
    let mut jvm = scratch.ready(&["sh".into(), "-c".into(), format!("exec {line} 7>held")]);
    let holds = |pid: i32| {
        let mut open = std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
        open.any(|entry| entry.path().read_link().is_ok_and(|path| path.ends_with("held")))
    };
    assert!(holds(jvm.pid()) && !holds(jvm.innermost()));
    jvm.signal(Signal::SIGTERM);
    jvm.wait();
}

#[test]
fn a_jdk_8_with_many_methods_is_left_to_the_walker() {
    let _machine = alone();
    let line = |seconds| java(8, &format!("Events methods {seconds}"));
    let flags = "--java asgct -F 5000 --cross-check";
    let attached = Recording::of_work(&Scratch::default().ready(&line(600)), flags, 3.0);
    for recording in [attached, Recording::launch(flags, line(3))] {
        recording.stacks.assert_split(JAVA_SPLIT);
        recording.stacks.only(r"Known\.spin").assert_share(r"^java;Events\.main_\[j\];Known\.split", 99.0..);
        // Each stack that `AsyncGetCallTrace` gives is compared.
        assert!(recording.count("cross_check/compared") < 0.1 * recording.count("samples"), "{}", recording.summary);
    }
}

#[test]
fn plain_perf_names_java_from_the_agent_s_map() {
    let _machine = shared();
    for jdk in JDKS.into_iter().filter(|_| has_root()) {
        let scratch = Scratch::default();
        let jvm = scratch.ready(&java(jdk, &format!("{}=unfoldall,dottedclass Known inline 600", agent())));
        scratch.run(&words(&format!("perf record -N -e cpu-clock:u -F 1000 -p {} -- sleep 1", jvm.pid())));
        let script = scratch.run(&words("perf script -F ip,sym,dso")).stdout();
        let generated: Vec<&str> =
            script.lines().filter(|line| line.contains("/tmp/perf-") || line.contains("[JIT]")).collect();
        let named = generated.iter().filter(|line| !line.contains("[unknown]")).count();
        assert!(named > 200 && named * 100 >= generated.len() * 95 && script.contains("->Known"), "{script:.2000}");
    }
}

#[test]
fn a_planted_link_at_the_map_is_only_a_warning() {
    let _machine = shared();
    let scratch = Scratch::default();
    scratch.write("precious", "kept");
    let script = format!(
        "ln -s $PWD/precious /tmp/perf-$$.map; exec {}",
        java(21, &format!("{} Known split 0.1", agent())).join(" ")
    );
    let run = scratch.run(&["sh".into(), "-c".into(), script]);
    assert!(run.stderr().contains("symbolic link") && scratch.read("precious") == "kept", "{run}");
}

#[test]
fn an_interrupt_or_the_target_s_death_still_gives_the_profile() {
    let _machine = shared();
    let ends = [(Signal::SIGKILL, true, 137), (Signal::SIGINT, false, 130), (Signal::SIGTERM, false, 143)];
    for ((signal, is_for_target, status), capture) in
        ends.into_iter().flat_map(|end| CAPTURES.map(|capture| (end, capture)))
    {
        let scratch = Scratch::default();
        let mut run = scratch.ready(
            &[stackweave(&format!("record {OUTPUTS} {capture} -F 1000 --")), java(17, "Known split 600")].concat(),
        );
        run.wait_for_work(0.3);
        run.signal(Signal::SIGUSR1);
        wait_for("the profile so far", || scratch.path("summary.json").exists().then_some(()));
        let so_far = Stacks(scratch.read("out.folded")).weight("sixty");
        run.wait_for_work(0.3);
        nix::sys::signal::kill(
            nix::unistd::Pid::from_raw(if is_for_target { run.innermost() } else { run.pid() }),
            signal,
        )
        .unwrap();
        assert_eq!(run.wait().code(), Some(status), "{run}");
        assert!(so_far > 0.0 && Recording::from(&scratch, run).stacks.weight("sixty") > so_far);
    }
}

#[test]
fn a_stalled_sidecar_loses_and_counts_samples_while_the_jvm_runs_on() {
    let _machine = shared();
    for engine in ["asgct", "vm"] {
        let scratch = Scratch::default();
        let jvm = scratch.ready(&java(21, "Known split 600"));
        let mut run =
            scratch.start(&stackweave(&format!("record {OUTPUTS} {PERF} -F 5000 --java {engine} -p {}", jvm.pid())));
        run.wait_to_say("recording");
        // The JVM leaves the CPU whose ring it has filled, so that no later sample brings the kernel's count along.
        let cpus = sched_getaffinity(Pid::this()).unwrap();
        let cpus = (0..CpuSet::count()).filter(|cpu| cpus.is_set(*cpu).unwrap()).cycle();
        for (signal, cpu) in [Signal::SIGSTOP, Signal::SIGCONT].into_iter().zip(cpus) {
            scratch.run(&words(&format!("taskset --all-tasks --pid --cpu-list {cpu} {}", jvm.pid())));
            run.signal(signal);
            jvm.wait_for_work(0.8);
        }
        run.signal(Signal::SIGINT);
        run.wait();
        let recording = Recording::from(&scratch, run);
        assert!(recording.count("lost") > 500.0, "{}", recording.run);
        recording.assert_says("ring was full");
    }
}

#[test]
fn a_walk_that_takes_longer_than_the_period_does_not_hold_the_thread() {
    let _machine = shared();
    let recording = Recording::launch("--java asgct -F 20000", java(8, "-Xint Known deep 0.3"));
    assert!(recording.run.number_after("rounds") >= 1.0 && recording.stacks.weight("descend") > 0.0);
}

#[test]
fn what_a_jvm_starts_is_recorded_too() {
    let _machine = shared();
    for capture in CAPTURES {
        let parent = java(21, &format!("Events child 2 {}", workload("known")));
        let stacks = Recording::launch(&format!("{capture} -F 1000"), parent).stacks;
        assert!(
            stacks.weight("^known;.*main;shop::sixty") > 100.0 && stacks.weight(r"^java;Events\.main") > 0.0,
            "{}",
            stacks.0
        );
    }
}

#[test]
fn a_short_soak_harms_nothing() {
    let _machine = alone();
    for (jdk, collector) in [(8, "Parallel"), (17, "Z"), (25, "G1")] {
        let tally = stackweave_tests::soak::hostile::round(jdk, collector, 0.0);
        assert!(tally.samples() > 1000);
        tally.assert_bounds();
    }
}
