//! Advice fits the runtime and the one who asks, and following it works.

use stackweave_tests::process::Scratch;
use stackweave_tests::recording::{OUTPUTS, Recording};
use stackweave_tests::tools::{JDKS, Line, as_nobody, has_root, java, stackweave, tool, words, workload};

use crate::containers::public_stackweave;
use crate::neighbours::without_memory_of;
use crate::{PERF, shared};

fn awkward(case: &str) -> Line {
    words(&format!("{} {case} 0.3", workload("awkward")))
}

/// The cure of the summary's cause with this text in it.
#[track_caller]
fn cure(recording: &Recording, flaw: &str, cause: &str) -> String {
    let causes = recording.summary["causes"][flaw].as_array().unwrap();
    let found = causes.iter().find(|found| found["cause"].as_str().unwrap().contains(cause));
    found.unwrap_or_else(|| panic!("no `{cause}`: {}", recording.run))["cure"].as_str().unwrap().into()
}

#[test]
fn a_cut_stack_gets_only_the_cures_that_would_help() {
    let _machine = shared();
    let of_depth = |flags: &str, line: Line| {
        cure(&Recording::launch(&format!("{PERF} -F 500 {flags}"), line), "truncated", "deeper")
    };
    let exact = "pass `--capture bpf`, which copies up to 1 MB";
    assert_eq!(of_depth("", awkward("deep")), exact);
    let deep = java(17, "-Xint Known deep 0.5");
    assert_eq!(of_depth("-e wall", deep.clone()), exact);
    assert_eq!(
        of_depth("--java vm", deep.clone()),
        format!("{exact}; or for Java pass `--java asgct`, which takes any depth")
    );
    Recording::launch("-F 500 --java asgct", deep).stacks.only(r"Known\.spin").assert_share(r"Known\.main", 95.0..);

    let shallow = words(&format!("{} 0.3", workload("known")));
    assert_eq!(of_depth("--stack-size 64", shallow.clone()), format!("raise --stack-size; or {exact}"));
    Recording::launch("-F 500 --stack-size 64k", shallow).stacks.assert_share("_start", 95.0..);
}

#[test]
fn unnamed_code_gets_its_own_runtime_s_cure() {
    let _machine = shared();
    let in_c = cure(&Recording::launch("-F 500", awkward("generated")), "unresolved", "generated code");
    assert!(in_c.contains("perf map") && !in_c.contains("--perf-basic-prof"), "{in_c}");
    let script = "import ctypes, mmap
code = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE, 7)
code.write(bytes.fromhex('b900000040ffc975fcc3'))
ctypes.CFUNCTYPE(None)(ctypes.addressof(ctypes.c_char.from_buffer(code)))()";
    let python = Recording::launch("-F 500", vec![tool("python/bin/python"), "-c".into(), script.into()]);
    assert!(cure(&python, "unresolved", "generated code").contains("JIT compiler"));
    if has_root() {
        let scratch = Scratch::default();
        let jvm = scratch.ready(&as_nobody(java(17, "Known split 600")));
        let said = scratch.run(&without_memory_of(&jvm, "-F 999 -d 0.5 --java vm")).stderr();
        assert!(said.contains("generated code has no name\n  help: run as root"), "{said}");
        Recording::of_work(&jvm, "-F 999 --java vm", 0.3).stacks.assert_share(r"Known\.split", 90.0..);
    }
}

#[test]
fn root_is_never_told_to_run_as_root() {
    let _machine = shared();
    if has_root() {
        let scratch = Scratch::default();
        let says = |line: Line| {
            let mut run = scratch.start(&line);
            run.wait();
            let said = run.stdout() + &run.stderr();
            assert!(!said.contains("as root"), "{run}");
            said
        };
        says(stackweave("record -o - -e wall --user-only -- sleep 0.1"));
        says(
            [stackweave("record -o - -F 5000 -- sh -c"), vec!["for i in $(seq 200); do /bin/true; done".into()]]
                .concat(),
        );
        assert!(says(stackweave("record -o - -e cs --user-only -- true")).contains("leave --user-only out"));
        let with = |capabilities: &str, arguments: &str| {
            [words(&format!("setpriv --bounding-set=-all{capabilities}")), stackweave(arguments)].concat()
        };
        says(with("", "doctor"));
        if stackweave::target::kernel_setting("perf_event_paranoid") == Some(2) {
            assert!(says(with("", "record -o - -- true")).contains("CAP_PERFMON"));
            assert!(!says(with(",+perfmon", "record -o - -- true")).contains("CAP_PERFMON"));
        }
    }
}

#[test]
fn a_target_with_a_capability_is_refused_for_that_reason() {
    let _machine = shared();
    if has_root() {
        let scratch = Scratch::default();
        let user = "setpriv --reuid=65534 --regid=65534 --clear-groups --inh-caps=+net_bind_service --ambient-caps=+net_bind_service";
        let jvm = scratch.ready(&[words(user), java(17, "Known split 600")].concat());
        let record = [public_stackweave(), words(&format!("record {OUTPUTS} -d 0.1 -p {}", jvm.pid()))].concat();
        scratch.refuses(&as_nobody(record), "it has capabilities that this process lacks\n  help: run as root\n");
        assert!(Recording::of_work(&jvm, "", 0.3).stacks.weight(r"Known\.split") > 0.0);
    }
}

#[test]
fn doctor_calls_inlining_precise_only_if_it_was_so_from_the_start() {
    let _machine = shared();
    let scratch = Scratch::default();
    let precise = "-XX:+UnlockDiagnosticVMOptions -XX:+DebugNonSafepoints";
    let (jar, archive) = (tool("jdk8/bin/jar"), tool("jars/async-profiler.jar"));
    scratch.run(&words(&format!("{jar} xf {archive} linux-x64/libasyncProfiler.so")));
    let peer = scratch.path("linux-x64/libasyncProfiler.so").display().to_string();
    for (jdk, flags) in JDKS.into_iter().flat_map(|jdk| [(jdk, ""), (jdk, precise)]) {
        let jvm = scratch.ready(&java(jdk, &format!("{flags} Known blocked 600")));
        Recording::attach(jvm.pid(), "--java asgct -d 0.05");
        // JDK 8 has no such command.
        if jdk > 8 {
            scratch.run(&stackweave(&format!("jcmd {} JVMTI.agent_load {peer} version", jvm.pid())));
        }
        let verdict = scratch.run(&stackweave(&format!("doctor -p {}", jvm.pid()))).stdout();
        assert_eq!(verdict.contains("described at every pc"), flags == precise, "JDK {jdk}: {verdict}");
    }
}

#[test]
fn each_v_logs_more_and_none_changes_the_profile() {
    let _machine = shared();
    let logged = ["", "-v", "-vv", "-vvv"].map(|flag| {
        let recording = Recording::launch(&format!("-F 500 {flag}"), words(&format!("{} 0.3", workload("known"))));
        recording.stacks.assert_share(";main;", 90.0..);
        ["source] opening", "pipeline] met process", " maps "].map(|text| recording.run.stderr().contains(text))
    });
    assert_eq!(logged, [[false; 3], [true, false, false], [true, true, false], [true; 3]]);
}

#[test]
fn a_filter_that_leaves_nothing_is_told() {
    let _machine = shared();
    let scratch = Scratch::default();
    let says = |arguments: &str| scratch.run(&stackweave(arguments)).stderr();
    let recorded = says(&format!("record -F 1000 --include misspelt -o - -- {} 0.1", workload("known")));
    assert!(recorded.contains("note: no stack has a frame that --include matches"), "{recorded}");
    scratch.write("in.folded", "main;work 3\nmain;rest 1\n");
    assert!(says("report in.folded --exclude main").contains("every stack has a frame that --exclude matches"));
    assert_eq!(says("convert in.folded --include main --exclude rest"), "");
}
