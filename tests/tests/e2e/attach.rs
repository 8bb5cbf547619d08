//! A JVM that is running already, and all the reasons not to touch one.

use std::fs;

use nix::sys::signal::Signal;
use stackweave::target::Process;
use stackweave_tests::process::{Running, Scratch, wait_for};
use stackweave_tests::recording::Recording;
use stackweave_tests::tools::{JDKS, has_root, java, node, stackweave, words, workload};

use crate::{CAPTURES, JAVA_SPLIT, JAVA_TO_KERNEL, PRECISE, shared};

fn start_recording(scratch: &Scratch, jvm: &Running) -> Running {
    let mut run = scratch.start(&stackweave(&format!("record -o first.folded -F 5000 --java asgct -p {}", jvm.pid())));
    run.wait_to_say("recording");
    run
}

#[test]
fn attach_works_twice_and_after_a_killed_sidecar() {
    let _machine = shared();
    for jdk in JDKS.into_iter().filter(|_| has_root()) {
        let scratch = Scratch::default();
        for case in ["split", "kernel"] {
            let jvm = scratch.ready(&java(jdk, &format!("{PRECISE} Known {case} 600")));
            for round in 0..3 {
                if round == 2 {
                    drop(start_recording(&scratch, &jvm));
                }
                match case {
                    "split" => Recording::of_work(&jvm, "--java asgct -F 8000", 0.8).stacks.assert_split(JAVA_SPLIT),
                    _ => Recording::of_work(&jvm, "--java asgct -F 2000", 0.3)
                        .stacks
                        .only("read_zero")
                        .assert_share(JAVA_TO_KERNEL, 98.0..),
                }
            }
        }
        assert_eq!(scratch.names(), Vec::<String>::new());
    }
}

#[test]
fn two_hundred_recordings_leave_no_more_than_one() {
    let _machine = shared();
    let scratch = Scratch::default();
    // The JVM's own growth is ruled out: it compiles nothing, and has one arena for malloc.
    let jvm = scratch
        .ready(&[words("env MALLOC_ARENA_MAX=1"), java(21, "-Xint -XX:+UseSerialGC Known blocked 600")].concat());
    let process = Process(jvm.pid());
    let record = || {
        scratch
            .run(&stackweave(&format!("record -o - -d 0.01 --user-only --capture perf --java asgct -p {}", jvm.pid())));
    };
    let holdings = || {
        let mappings = wait_for("the ring to go", || {
            Some(process.read("maps").unwrap()).filter(|maps| !maps.contains("stackweave-ring"))
        });
        [fs::read_dir(process.path("fd")).unwrap().count(), process.threads().len(), mappings.lines().count()]
    };
    record();
    let first = holdings();
    (1..200).for_each(|_| record());
    wait_for(&format!("holdings of {first:?}, not {:?}", holdings()), || {
        holdings().iter().zip(first).all(|(now, then)| *now <= then).then_some(())
    });
}

#[test]
fn timers_stand_in_where_perf_events_are_forbidden() {
    let _machine = shared();
    let (scratch, no_perf) = (Scratch::default(), vec![workload("no_perf")]);
    let jvm = scratch.ready(&[no_perf.clone(), java(17, "Known split 600")].concat());
    // The kernel's tick bounds the rate, so enough samples take long.
    let recording = Recording::of_work_by([no_perf.clone(), stackweave("")].concat(), &jvm, "-F 1000", 16.0);
    recording.stacks.assert_split(JAVA_SPLIT);
    recording.assert_says("seccomp");
    scratch.run(
        &[no_perf.clone(), java(8, &format!("{}=start,file=own.folded Known split 1", crate::java::agent()))].concat(),
    );
    assert!(scratch.read("own.folded").contains("Known.sixty"));
    scratch.refuses(&[no_perf, stackweave("record -- true")].concat(), "perf events are forbidden");
}

#[test]
fn two_thousand_threads_fit_under_a_soft_limit_of_1024() {
    let _machine = shared();
    let jvm = Scratch::default().ready(&java(21, "Known threads 600"));
    let limited = [words("prlimit --nofile=1024:"), stackweave("")].concat();
    for capture in CAPTURES.into_iter().rev() {
        let recording = Recording::of_work_by(limited.clone(), &jvm, &format!("{capture} -F 5000"), 1.3);
        recording.stacks.assert_split(JAVA_SPLIT);
        assert!(!recording.run.stderr().contains("not sampled"), "{}", recording.run);
    }
}

#[test]
fn each_refusal_has_its_message_and_leaves_the_target_alive() {
    let _machine = shared();
    let scratch = Scratch::default();
    let refuses = |target: &mut Running, pid: i32, cause: &str| {
        scratch.refuses(&stackweave(&format!("record -d 1 -o - --java asgct -p {pid}")), cause);
        assert!(target.is_alive() && !target.stdout().contains("Full thread dump"), "{target}");
    };
    let known = |flags: &str| java(21, &format!("{flags} Known blocked 600"));
    for (line, cause) in [
        (node(22, &format!("{} 600", workload("waits.js"))), "is not a HotSpot JVM"),
        (known("-XX:+DisableAttachMechanism"), "DisableAttachMechanism"),
        (known("-XX:-EnableDynamicAgentLoading"), "EnableDynamicAgentLoading"),
        (known("-Xrs"), "-Xrs"),
    ] {
        let mut target = scratch.ready(&line);
        let pid = target.pid();
        if cause == "-Xrs" {
            wait_for("the socket", || fs::remove_file(format!("/tmp/.java_pid{pid}")).ok());
        }
        refuses(&mut target, pid, cause);
    }
    let mut starting = scratch.start(&known("-XX:+UnlockDiagnosticVMOptions -XX:+PauseAtStartup"));
    let pid = starting.pid();
    wait_for("the pause", || scratch.path(&format!("vm.paused.{pid}")).exists().then_some(()));
    refuses(&mut starting, pid, "still starting");

    let mut jvm = scratch.ready(&known(""));
    let pid = jvm.pid();
    refuses(&mut jvm, Process(pid).threads()[2], &format!("is a thread of process {pid}"));
    refuses(&mut jvm, scratch.run(&words("true")).pid(), "there is no process");
    jvm.signal(Signal::SIGSTOP);
    wait_for("the stop", || (Process(pid).status().ok()?.state == 'T').then_some(()));
    refuses(&mut jvm, pid, "is stopped");
    jvm.signal(Signal::SIGCONT);
    let _first = start_recording(&scratch, &jvm);
    refuses(&mut jvm, pid, "being recorded already");
    Recording::attach(pid, "--capture perf -d 0.2").assert_says("walked from outside");
}

#[test]
fn an_agent_of_another_version_is_named() {
    let _machine = shared();
    let scratch = Scratch::default();
    let beacon = stackweave_wire::beacon::Beacon { version: stackweave_wire::VERSION + 1, socket: 1, secret: 2 };
    let source = format!(
        "#define _GNU_SOURCE\n#include <sys/mman.h>\nint Agent_OnLoad() {{ mmap(0, 1, PROT_READ, MAP_SHARED, memfd_create(\"{beacon}\", 0), 0); return 0; }}"
    );
    scratch.write("other.c", source);
    scratch.run(&words("cc -shared -fPIC other.c -o other.so"));
    let mut jvm =
        scratch.ready(&java(17, &format!("-agentpath:{} Known blocked 600", scratch.path("other.so").display())));
    let cause = format!("an agent of wire version {}", beacon.version);
    scratch.refuses(&stackweave(&format!("record -o - --java asgct -p {}", jvm.pid())), &cause);
    assert!(jvm.is_alive());
}

#[test]
fn jcmd_perfmap_and_doctor_need_no_jdk_tools() {
    let _machine = shared();
    for jdk in [8, 25] {
        let scratch = Scratch::default();
        let jvm = scratch.ready(&java(jdk, "Known split 600"));
        let run =
            |command: &str, rest: &str| scratch.run(&stackweave(&format!("{command} {} {rest}", jvm.pid()))).stdout();
        assert!(run("doctor -p", "").contains("ok       --java asgct: the JVM can be attached to"));
        assert!(
            run("jcmd", "Thread.print -l").contains("at Known.main")
                && run("jcmd", "GC.class_histogram").contains("java.lang.String")
        );
        run("jcmd", &format!("GC.heap_dump {}", scratch.path("heap").display()));
        assert!(fs::read(scratch.path("heap")).unwrap().starts_with(b"JAVA PROFILE"));
        scratch.refuses(&stackweave(&format!("jcmd {} No.such", jvm.pid())), "refused the command");
        let map = fs::read_to_string(run("perfmap", "").trim()).unwrap();
        assert!(map.contains("Known") && map.contains("Interpreter"), "{map:.500}");
    }
}
