//! The agent beside other users of signals, and the JVMs that it must stay out of.

use std::fs;

use stackweave::target::Process;
use stackweave_tests::neighbours::{command, launch};
use stackweave_tests::process::{Running, Scratch, wait_for};
use stackweave_tests::recording::{OUTPUTS, Recording};
use stackweave_tests::tools::{JDKS, Line, as_nobody, can_run, has_root, java, stackweave, tool, words, workload};

use crate::containers::{Group, public_stackweave};
use crate::{JAVA_SPLIT, shared};

const AGENT: &str = "--java asgct -F 999";
const AGENT_IF_SAFE: &str = "--capture perf -F 999";
const NEW_LIBJVM: &str = "jdk25/lib/jvm/lib/server/libjvm.so";

fn embedded(library: &str, arguments: &str) -> Line {
    words(&format!("{} {} {} {arguments}", workload("embedded"), tool(library), workload("")))
}

fn has_agent(jvm: &Running) -> bool {
    Process(jvm.innermost()).read("maps").unwrap().contains("libstackweave_agent")
}

/// A recording by `nobody` for whom, as under Yama, the JVM's memory refuses to open.
pub fn without_memory_of(jvm: &Running, flags: &str) -> Line {
    let record = [public_stackweave(), words(&format!("record -o - {flags} -p {}", jvm.pid()))].concat();
    let script = format!("mount --bind /proc/$PPID/mem /proc/{}/mem; exec {}", jvm.pid(), as_nobody(record).join(" "));
    [words("unshare --mount sh -ec"), vec![script]].concat()
}

#[test]
fn small_stacks_survive_and_keep_their_java_callers() {
    let _machine = shared();
    for jdk in JDKS {
        for case in ["altstack 8192", "altstack 2048", "onstack 8192"] {
            launch(jdk, AGENT, case, 0.3)
                .stacks
                .only(r"Known\.spin")
                .assert_share(r"^java;Neighbours\.main.*before", 95.0..);
        }
        let stacks = launch(jdk, AGENT, "coroutine 8192", 0.4).stacks;
        stacks.only("on_small_stack$").assert_share(r"^java;Neighbours\.main.*runOnSmallStack", 80.0..);
    }
}

#[test]
fn a_thread_that_has_alignment_checks_on_survives_its_samples() {
    let _machine = shared();
    let stacks = launch(21, AGENT, "aligned", 0.5).stacks;
    stacks.only("spinCheckingAlignment$").assert_share(r"^java;Neighbours\.main", 95.0..);
}

#[test]
fn a_sample_is_no_cancellation_point() {
    let _machine = shared();
    let stacks = launch(21, AGENT, "cancelled", 0.5).stacks;
    stacks.only("spinWhileCancelled$").assert_share(r"^java;Neighbours\.main", 95.0..);
}

#[test]
fn another_signal_s_handler_never_runs_on_top_of_ours() {
    let _machine = shared();
    let stacks = launch(21, "--java asgct -F 5000", "timeouts", 2.0).stacks;
    // A few samples are truncated where both signals come at once. After a jump, all would be.
    stacks.only(r"spinUntilTimeout$|^java;\[truncated\]$").assert_share(r"^java;Neighbours\.main", 60.0..);
}

#[test]
fn a_library_may_put_our_handler_back_without_its_flags() {
    let _machine = shared();
    let recording = launch(21, AGENT, "restored", 1.2);
    recording.stacks.only(r"Known\.spin|^java;\[truncated\]").assert_share(r"^java;Neighbours\.main.*after", 25.0..);
    recording.assert_says("walked from outside");
}

#[test]
fn a_jvm_on_a_program_s_first_thread_is_recorded() {
    let _machine = shared();
    for (jdk, library) in [(8, "jdk8/jre/lib/amd64/server/libjvm.so"), (25, NEW_LIBJVM)] {
        let line = embedded(library, "Known split 600");
        let mut host = Scratch::default().ready(&line);
        let unsignalled = Recording::of_work(&host, AGENT_IF_SAFE, 0.3);
        unsignalled.assert_says("embeds the JVM");
        unsignalled.stacks.assert_share(r"Known\.split", 80.0..);
        assert!(!has_agent(&host));
        Recording::of_work(&host, "--java asgct -F 5000", 1.3).stacks.assert_split(JAVA_SPLIT);
        assert!(host.is_alive(), "JDK {jdk}: {host}");
    }
}

#[test]
fn a_jvm_is_known_to_be_embedded_in_a_program_that_was_started_through_ld_so() {
    let _machine = shared();
    let line = [words("/lib64/ld-linux-x86-64.so.2"), embedded(NEW_LIBJVM, "Known split 600")].concat();
    let host = Scratch::default().ready(&line);
    Recording::of_work(&host, AGENT_IF_SAFE, 0.1).assert_says("embeds the JVM");
}

#[test]
fn no_other_thread_of_an_embedded_jvm_leaves_our_handler_halfway() {
    let _machine = shared();
    let stacks = Recording::launch("--java asgct -F 5000", embedded(NEW_LIBJVM, "Neighbours workers 2")).stacks;
    // A record that is left unfinished holds up all that follow.
    assert!(stacks.weight(r"Neighbours\.main.*Neighbours\.after") > 500.0, "{}", stacks.heaviest());
}

#[test]
fn a_jump_out_of_our_handler_s_start_hides_no_later_time_in_the_kernel() {
    let _machine = shared();
    let stacks = Recording::launch("--java asgct -F 5000", embedded(NEW_LIBJVM, "Neighbours jumped 0")).stacks;
    assert!(stacks.weight("read_zeros") > 1250.0, "{}", stacks.heaviest());
}

#[test]
fn a_jump_that_keeps_our_handler_s_mask_hangs_no_change_of_the_process_s_ids() {
    let _machine = shared();
    let run = Recording::launch("--java asgct -F 5000", embedded(NEW_LIBJVM, "Neighbours setgid 0")).run;
    assert!(run.stdout().ends_with("done\n"), "{run}");
}

#[test]
fn a_go_library_keeps_its_own_signal() {
    let _machine = shared();
    let case = format!("go {}", workload("libgo.so"));
    for jdk in JDKS {
        let mut jvm = Scratch::default().ready(&command(jdk, &case, 2.0));
        let recording = Recording::attach(jvm.pid(), AGENT);
        assert!(jvm.wait().success() && recording.stacks.weight(r"Neighbours\.after") > 0.0, "{jvm}");
    }
    assert!(launch(21, AGENT, &case, 1.0).stacks.weight(r"main\.spin") > 0.0);
}

#[test]
fn the_walker_takes_over_when_the_signal_is_taken_or_blocked() {
    let _machine = shared();
    for (jdk, case) in JDKS.into_iter().flat_map(|jdk| [(jdk, "takeover"), (jdk, "block")]) {
        let recording = launch(jdk, AGENT, case, 1.2);
        let stacks = recording.stacks.only(r"Known\.spin|^java;\[truncated\]");
        for half in ["before", "after"] {
            stacks.assert_share(&format!(r"^java;Neighbours\.main_\[j\];Neighbours\.{half}"), 25.0..);
        }
        stacks.assert_share("truncated", ..12.0);
        recording.assert_says("walked from outside");
    }
    let jvm = Scratch::default().ready(&command(17, "taken", 600.0));
    Recording::of_work(&jvm, AGENT_IF_SAFE, 0.3).stacks.assert_share(r"^java;Neighbours\.main.*before", 80.0..);
    assert!(!has_agent(&jvm));
    let mut jvm = Scratch::default().ready(&command(17, "taken", 2.0));
    Recording::attach(jvm.pid(), AGENT).stacks.assert_share(r"^java;Neighbours\.main.*before", 80.0..);
    assert!(jvm.wait().success() && jvm.number_after("stray") == 0.0, "{jvm}");
}

#[test]
fn the_agent_s_timers_tell_of_a_signal_that_is_taken_or_blocked() {
    let _machine = shared();
    for (case, note) in [("takeover", "took over both"), ("block", "block the signal")] {
        let record = [vec![workload("no_perf")], stackweave(&format!("record {OUTPUTS} -d 1.5 --"))].concat();
        Recording::of(&[record, command(17, case, 2.0)].concat()).assert_says(note);
    }
}

#[test]
fn signals_are_handled_as_before_once_a_recording_has_ended() {
    let _machine = shared();
    for jdk in JDKS {
        let mut jvm = Scratch::default().ready(&command(jdk, "interrupt", 2.0));
        let caught = || Process(jvm.pid()).status().unwrap().caught_signals;
        let before = caught();
        assert!(Recording::attach(jvm.pid(), &format!("{AGENT} -d 0.2")).count("joined") > 0.0);
        assert_eq!(caught(), before);
        assert!(jvm.wait().success() && jvm.stdout().contains("interrupts true"), "{jvm}");
    }
}

#[test]
fn waits_in_jni_code_are_not_interrupted() {
    let _machine = shared();
    for jdk in [8, 25].into_iter().filter(|_| has_root()) {
        for flags in [AGENT_IF_SAFE, "--java asgct -F 5000"] {
            let stacks = launch(jdk, flags, "waits", 1.5).stacks;
            stacks.only(r"do_sys_poll_\[k\]").assert_share(r"^java;Neighbours\.main.*interruptedWaits.*poll;", 95.0..);
        }
    }
}

#[test]
fn a_deep_stack_in_the_kernel_is_whole_and_the_summary_tells_the_price() {
    let _machine = shared();
    if has_root() {
        let recording = Recording::launch(AGENT_IF_SAFE, java(17, "-Xint Neighbours deepwaits 1.5"));
        recording.stacks.only("do_sys_poll").assert_share(r"^java;Neighbours\.main", 90.0..);
        recording.assert_says("EINTR");
    }
}

#[test]
fn the_agent_stays_out_of_a_jvm_that_runs_virtual_threads() {
    let _machine = shared();
    let scratch = Scratch::default();
    for jdk in [21, 25] {
        let jvm = scratch.ready(&java(jdk, "Virtual yield 600"));
        let recording = Recording::of_work(&jvm, AGENT_IF_SAFE, 0.3);
        recording.stacks.assert_share(r"^java;java\.util\.concurrent\.ForkJoinWorkerThread\.run", 80.0..);
        assert!(!has_agent(&jvm));
        let plain = Scratch::default().ready(&java(jdk, "Known split 600"));
        Recording::of_work(&plain, AGENT_IF_SAFE, 0.1);
        assert!(has_agent(&plain));
        Recording::launch(AGENT_IF_SAFE, java(jdk, "Events virtual 0.3")).assert_says("`record --java vm` launches");
    }
}

#[test]
fn the_agent_stays_out_of_a_jvm_near_its_memory_limit() {
    let _machine = shared();
    let Some((group, [usage, limit])) = has_root().then(|| Group::for_memory("tight")).flatten() else {
        can_run(false, "a memory controller");
        return;
    };
    let line = java(17, "-Xint Known split 600").join(" ");
    let mut jvm = Scratch::default().ready(&group.running(&format!("exec {line}")));
    let used: u64 = fs::read_to_string(group.0.join(usage)).unwrap().trim().parse().unwrap();
    let leave = |megabytes: u64| fs::write(group.0.join(limit), (used + (megabytes << 20)).to_string()).unwrap();
    leave(2);
    let recording = Recording::of_work(&jvm, AGENT_IF_SAFE, 0.3);
    recording.stacks.assert_share(r"Known\.split", 90.0..);
    recording.assert_says("below its memory limit");
    Scratch::default().refuses(&stackweave(&format!("record -o - -e alloc -p {}", jvm.pid())), "until 32 MB are free");
    assert!(jvm.is_alive() && !has_agent(&jvm));
    leave(40);
    Recording::attach(jvm.pid(), "-e alloc -d 0.1");
    assert!(jvm.is_alive() && has_agent(&jvm));
}

#[test]
fn another_jvm_s_library_of_the_same_name_gets_no_signal() {
    let _machine = shared();
    let scratch = Scratch::default();
    let source = r#"#include <signal.h>
        #include <stdio.h>
        #include <unistd.h>
        static void dump(int signal) { _exit(3); }
        void run(void) { signal(SIGQUIT, dump); puts("ready"); fflush(stdout); for (;;); }"#;
    scratch.write("vm.c", source);
    scratch.write("java.c", "void run(void); int main() { run(); }");
    scratch.run(&words("cc -shared -fPIC vm.c -o libjvm.so"));
    scratch.run(&words("cc java.c -L. -ljvm -Wl,-rpath,$ORIGIN -o java"));
    let mut other = scratch.ready(&words(&scratch.path("java").display().to_string()));
    Recording::of_work(&other, "", 1.1).assert_says("-Xjit:perfTool");
    for command in ["record -o - --java asgct -p PID", "perfmap PID", "jcmd PID help"] {
        scratch.refuses(&stackweave(&command.replace("PID", &other.pid().to_string())), "not a HotSpot JVM");
    }
    assert!(other.is_alive());
}

#[test]
fn a_jvm_whose_memory_cannot_be_read_is_signalled_only_if_it_is_known_to_take_attach() {
    let _machine = shared();
    let scratch = Scratch::default();
    scratch.write("flags", "-XX:+DisableAttachMechanism");
    scratch.write("harmless", "-Xmx100m");
    for (flags, refusal) in [
        ("-XX:+DisableAttachMechanism", Some("DisableAttachMechanism")),
        ("@flags", Some("cannot be read")),
        ("-XX:+UsePerfData @flags", Some("DisableAttachMechanism")),
        ("-XX:+UsePerfData @harmless", None),
        ("", None),
    ]
    .into_iter()
    .filter(|_| has_root())
    {
        let mut jvm = scratch.ready(&as_nobody(java(17, &format!("{flags} Known split 600"))));
        let line = without_memory_of(&jvm, "-d 0.3 --java asgct");
        match refusal {
            Some(cause) => scratch.refuses(&line, cause),
            None => assert!(scratch.run(&line).stdout().contains("Known.sixty")),
        }
        jvm.signal(nix::sys::signal::Signal::SIGTERM);
        wait_for("its end", || (!jvm.is_alive()).then_some(()));
        assert!(!jvm.stdout().contains("Full thread dump"), "{jvm}");
    }
}
