//! Java stacks from outside, and the two engines against each other.

use stackweave_tests::load::under_load;
use stackweave_tests::process::Scratch;
use stackweave_tests::recording::Recording;
use stackweave_tests::tools::{JDKS, all_jdks, has_root, java, node, stackweave, tool, words, workload};

use crate::{JAVA_SPLIT, PRECISE, alone, by_turns, shared};

const ENGINES: [&str; 2] = ["--java vm", "--java asgct"];

#[test]
fn javac_s_stacks_are_whole_and_the_engines_agree() {
    let _machine = alone();
    let (mut compared, mut agreed) = (0.0, 0.0);
    for (jdk, capture) in by_turns(all_jdks()) {
        // With its compilers it can fill two cores, and a sidecar that waits for one finds its ring full and the stacks cut.
        let jvm = Scratch::default().ready(&[words("nice -n 10"), java(jdk, "Compile 600")].concat());
        jvm.wait_for_work(2.0);
        for engine in ENGINES {
            // The cross-check copies every stack into the agent's ring, which a higher rate fills during a brief delay.
            let recording =
                Recording::of_work(&jvm, &format!("{engine} {capture} -F 1500 --threads --cross-check"), 4.5);
            // A failure shows the summary, with the causes.
            println!("{}", recording.run);
            recording.stacks.only(r"^java;\[main tid").assert_share(r"Compile\.main", 99.3..);
            compared += recording.count("cross_check/compared");
            agreed += recording.count("cross_check/agreed");
        }
    }
    assert!(compared > 5000.0 && agreed >= 0.999 * compared, "{agreed} of {compared}");
}

#[test]
fn stubs_and_native_frames_between_java_frames_are_walked() {
    let _machine = shared();
    for (jdk, capture) in by_turns(all_jdks()) {
        let jvm = Scratch::default().ready(&java(jdk, "Known stubs 600"));
        for engine in ENGINES {
            Recording::of_work(&jvm, &format!("{engine} {capture} -F 3000 --threads"), 0.7)
                .stacks
                .only(r"^java;\[main tid")
                .assert_share(r"Known\.main", 99.0..);
        }
        drop(jvm);
        let stacks = Recording::launch("--java vm -F 1000", java(jdk, "Known jni 0.7")).stacks.only(r"Known\.callback");
        stacks.assert_share(
            r"JavaMain;.*Known\.main.*nativeOuter_\[j\];Java_Known_nativeOuter;native_middle;.*Known\.callback",
            98.0..,
        );
    }
}

/// In about a third of these launches the sidecar looks at the VM while that is still generating its interpreter.
#[test]
fn stubs_are_walked_and_named_in_a_jvm_that_is_sampled_from_its_start() {
    let _machine = alone();
    for (jdk, capture) in by_turns([21, 21, 25, 25].repeat(2)) {
        let line = [words("taskset -c 0"), java(jdk, "Known stubs 0.5")].concat();
        let stacks = Recording::launch(&format!("--java vm {capture} -F 2000"), line).stacks;
        stacks.assert_share(r"Known\.main.*Known\.copy.*;jbyte_disjoint_arraycopy", 0.3..);
        stacks.assert_share(r"^java;\[truncated\]$", ..3.0);
    }
}

#[test]
fn intrinsics_that_the_interpreter_calls_without_a_frame_have_their_callers() {
    let _machine = shared();
    for (jdk, capture) in by_turns(all_jdks()) {
        let jvm = Scratch::default().ready(&java(jdk, "-Xint Known intrinsics 600"));
        let stacks = Recording::of_work(&jvm, &format!("--java vm {capture} -F 3000 --threads"), 0.3).stacks;
        stacks.only(r"^java;\[main tid").assert_share(r"Known\.main.*Known\.intrinsics", 98.0..);
    }
}

/// Code that comes from the cache has other names than when it is generated, and the walk depends on what it is.
#[test]
fn code_from_an_aot_cache_is_walked_and_named_like_any_other() {
    let _machine = shared();
    for (jdk, capture) in by_turns(all_jdks().filter(|jdk| *jdk >= 25)) {
        let scratch = Scratch::default();
        scratch.run(&words(&format!("{} -XX:AOTCacheOutput=cache -version", tool(&format!("jdk{jdk}/bin/java")))));
        let flags = "-XX:AOTMode=on -XX:AOTCache=cache -XX:-Inline -XX:CompileCommand=exclude,Known::interpreted*";
        let jvm = scratch.ready(&java(jdk, &format!("{flags} Known adapters 600")));
        for engine in ENGINES {
            let stacks = Recording::of_work(&jvm, &format!("{engine} {capture} -F 5000 --threads"), 0.6).stacks;
            let stacks = stacks.only(r"^java;\[main tid");
            stacks.assert_share(r"Known\.main", 99.5..);
            stacks.assert_share(r"Known\.crossWith.*;Known\.(main|cross)", ..=0.0);
            stacks.assert_share(r"Known\.crossWith\w+_\[j\];I2C/C2I adapters", 1.0..);
        }
    }
}

#[test]
fn as_root_no_tested_jdk_is_launched_with_the_agent() {
    let _machine = shared();
    for jdk in all_jdks().filter(|_| has_root()) {
        Recording::launch("--capture bpf", java(jdk, "Known split 0.1")).assert_says("engine vm");
    }
}

#[test]
fn a_service_and_a_dynamic_language_are_whole_under_each_collector() {
    let _machine = alone();
    for ((jdk, collector), capture) in by_turns([(8, "Parallel"), (17, "G1"), (21, "Z")]) {
        let flags = format!("-XX:+Use{collector}GC -Xmx200m -XX:ReservedCodeCacheSize=20m");
        let service = Scratch::default().ready(&java(jdk, &format!("{flags} Service")));
        for engine in ENGINES {
            let recording = under_load(&service, || {
                Recording::of_work(&service, &format!("{engine} {capture} -F 2000 --threads"), 2.0)
            });
            let own = recording.stacks.only(r"^java;\[nioEventLoop");
            assert!(own.weight("") > 100.0, "JDK {jdk}, {engine}: {}\n{:.3000}", recording.run, recording.stacks.0);
            own.assert_share(r"Thread\.run_\[j\];.*NioEventLoop\.run", 99.0..);
        }
        drop(service);
        let groovy = Scratch::default()
            .ready(&java(jdk, &format!("{flags} groovy.ui.GroovyMain {}", workload("scripts.groovy"))));
        for engine in ENGINES {
            let recording = Recording::of_work(&groovy, &format!("{engine} {capture} -F 2000 --threads"), 7.0);
            recording.stacks.only(r"^java;\[main tid").assert_share(r"GroovyMain\.main", 99.0..);
        }
    }
}

#[test]
fn a_thread_never_gets_the_name_of_a_text_that_zgc_has_put_in_its_place() {
    let _machine = shared();
    for jdk in [17, 25] {
        let line = java(jdk, "-XX:+UseZGC -Xmx100m Events names 4");
        let stacks = Recording::launch("--java vm -F 500 --threads", line).stacks.only(r"Events\.litter");
        stacks.assert_share(r"^java;\[a-worker-with-t", 100.0..);
        stacks.assert_share(r"^java;\[a-worker-with-the-number-\d+ tid", 50.0..);
    }
}

#[test]
fn lines_and_tiers_are_the_same_from_both_engines() {
    let _machine = shared();
    let source =
        std::fs::read_to_string(stackweave_tests::tools::checkout().join("tests/workloads/Known.java")).unwrap();
    let line = |text: &str| source.lines().position(|line| line.contains(text)).unwrap() + 1;
    for (jdk, engine) in [(8, ENGINES[0]), (21, ENGINES[0]), (25, ENGINES[0]), (21, ENGINES[1])] {
        let stacks = Recording::launch(&format!("{engine} -F 1000 --lines --tiers"), java(jdk, "Known inline 0.8"))
            .stacks
            .only(r"Known\.outer");
        let (main, leaf) = (line("rounds)) round.run()"), line("static long leaf"));
        stacks.assert_share(
            &format!(r"Known\.main Known\.java:{main}_\[[01j]\];.*Known\.leaf Known\.java:{leaf}_\[i\]$"),
            60.0..,
        );
    }
}

#[test]
fn kotlin_s_inlined_lines_are_true_and_overloads_are_told_apart() {
    let _machine = shared();
    let jvm = Scratch::default().ready(&java(21, &format!("{PRECISE} ShelfKt 600")));
    for engine in ENGINES {
        let stacks = Recording::of_work(&jvm, &format!("{engine} -F 2000 --lines --signatures"), 0.7).stacks;
        for overload in [r"work\(int\)", r"work\(long,java\.lang\.String\)"] {
            stacks.only(overload).assert_share(r"Shelf\.kt:16_\[j\];ShelfKt\.work[^;]* Shelf\.kt:3_\[j\]", 90.0..);
        }
        let counting = stacks.only(r"ShelfKt\.count\(int\[\]\)").outside_kernel();
        counting.assert_share(r"\) (Shelf\.kt:9|_Arrays\.kt:\d{4,})_\[j\]$", 95.0..);
        stacks.assert_share(r"Shelf\.kt:(19|[2-9]\d)", ..=0.0);
    }
    let scratch = Scratch::default();
    scratch.run(&java(21, &format!("{}=start,sig,interval=1ms,file=out.folded ShelfKt 0.3", crate::java::agent())));
    assert!(scratch.read("out.folded").contains("ShelfKt.main(java.lang.String[])_[j];ShelfKt.work(int)_[j]"));
}

#[test]
fn jvms_are_told_apart_by_their_main_classes() {
    let _machine = shared();
    let scratch = Scratch::default();
    let script = format!("{}; {}", java(8, "Known split 0.3").join(" "), java(25, "ShelfKt 0.3").join(" "));
    scratch.run(&[stackweave("record -F 1000 -o both.pb.gz -- sh -c"), vec![script]].concat());
    let report = scratch.run(&stackweave("report --by process both.pb.gz")).stdout();
    let rows = report.lines().filter(|line| line.contains("java [pid="));
    let mut programs: Vec<&str> = rows.filter_map(|row| row.rsplit(' ').next()).collect();
    programs.sort_unstable();
    assert_eq!(programs, ["Known", "ShelfKt"], "{report}");
}

#[test]
fn a_virtual_thread_shows_its_carrier_and_marks_what_is_frozen() {
    let _machine = shared();
    for (jdk, engine) in [21, 25].into_iter().flat_map(|jdk| ENGINES.map(|engine| (jdk, engine))) {
        let stacks = Recording::launch(&format!("{engine} -F 1000"), java(jdk, "Events virtual 1")).stacks;
        stacks
            .only(r"Events\.mounted")
            .assert_share(r"ForkJoinWorkerThread\.run.*Continuation\.run.*VirtualThread\.run.*Events\.mounted", 97.0..);
        let whole_or_marked = r"ForkJoinWorkerThread\.run.*Continuation\.run.*(\[truncated\]|lambda\$virtual[^;]*(;Events\.descend_\[j\]){21}).*Events\.resumed";
        stacks.only(r"Events\.resumed.*spin").assert_share(whole_or_marked, 97.0..);
    }
}

#[test]
fn a_compiled_virtual_thread_stands_on_the_carrier_that_it_has_moved_to() {
    let _machine = shared();
    for (jdk, engine) in [21, 25].into_iter().flat_map(|jdk| ENGINES.map(|engine| (jdk, engine))) {
        let program =
            java(jdk, "-Djdk.virtualThreadScheduler.parallelism=3 -XX:TieredStopAtLevel=1 Events migrate 2.3");
        // The recording ends first, since a JVM takes the names of its last moment along.
        let stacks = Recording::launch(&format!("{engine} -F 1000 -d 2s"), program).stacks;
        let on_carrier = r"ForkJoinWorkerThread\.run.*runContinuation[^;]*;[^;]*Continuation\.run_\[j\];";
        let stacks = stacks.only(r"Events\.wide|Known\.spin|Cont thaw|cont_(thaw|return)");
        stacks.assert_share(on_carrier, 97.0..);
        let whole = |depth: u32| {
            format!(r"{on_carrier}[^;]*enterSpecial.*lambda\$migrate[^;]*(;Events\.wide_\[j\]){{{depth}}};Known")
        };
        if engine.contains("asgct") || has_root() {
            stacks.only(r"Known\.spin").assert_share(&format!("{}|{}", whole(3), whole(201)), 97.0..);
        }
    }
}

#[test]
fn a_stack_that_deepens_after_a_long_shallow_time_is_soon_whole_again() {
    // Its two halves go by the clock, so they have like shares only if each has a CPU to itself.
    let _machine = alone();
    let stacks =
        Recording::launch("--java vm --capture perf -F 5000 -d 6s", java(21, "-Xint Events deepens 6.3")).stacks;
    stacks.only("descend").assert_share(r"Events\.main", 97.0..);
    stacks.assert_share("descend", 35.0..65.0);
}

#[test]
fn a_jvm_that_refuses_attach_is_walked() {
    let _machine = shared();
    for (jdk, capture) in by_turns(JDKS) {
        let jvm =
            Scratch::default().ready(&java(jdk, &format!("{PRECISE} -XX:+DisableAttachMechanism Known split 600")));
        let recording = Recording::of_work(&jvm, &format!("{capture} -F 5000"), 1.3);
        recording.stacks.assert_split(JAVA_SPLIT);
        assert_eq!(recording.summary["engines"], serde_json::json!(["vm"]));
    }
}

#[test]
fn one_script_of_three_runtimes_gives_each_its_true_share() {
    let _machine = shared();
    let programs = [
        java(21, "Known split 1.5").join(" "),
        node(22, &format!("{} split 1", workload("known.js"))).join(" "),
        format!("{} 0.5", workload("known")),
    ];
    let script = format!("TIMEFORMAT='cpu %U %S'; {}", programs.map(|program| format!("time {program}; ")).concat());
    let recording = Recording::launch("-F 1000", vec!["bash".into(), "-c".into(), script]);
    let seconds = |line: &str| line.split(' ').skip(1).map(|part| part.parse::<f64>().unwrap()).sum::<f64>();
    let truth: Vec<f64> = recording.run.stderr().lines().filter(|line| line.starts_with("cpu ")).map(seconds).collect();
    for ((process, frame), own) in
        [("java", r"Known\.sixty_\[j\]"), ("node|MainThread", r"sixty <eval>:1_\[j\]"), ("known", "shop::sixty")]
            .into_iter()
            .zip(&truth)
    {
        let share = 100.0 * own / truth.iter().sum::<f64>();
        recording.stacks.assert_share(&format!("^({process});"), share - 4.0..share + 4.0);
        recording.stacks.only(&format!("^({process});")).assert_share(frame, 25.0..);
    }
    assert!(recording.count("samples") < 1100.0 * truth.iter().sum::<f64>() + 100.0, "some were counted twice");
}
