//! Go, stripped, and across its switches of stacks.

use stackweave_tests::process::Scratch;
use stackweave_tests::recording::{OUTPUTS, Recording};
use stackweave_tests::tools::{Line, has_root, java, stackweave, tool, words, workload};

use crate::{alone, shared};

const IN_MAIN: &str = r"^known-go[^;]*;runtime\.goexit;runtime\.main;main\.main";
const INTO_C: &str = r"runtime\.cgocall;runtime\.asmcgocall";

fn known(program: &str, case: &str) -> Line {
    words(&format!("{} {case} 600", workload(program)))
}

fn record(program: &str, case: &str, flags: &str, seconds: f64) -> Recording {
    Recording::of_work(&Scratch::default().ready(&known(program, case)), flags, seconds)
}

#[test]
fn a_stripped_program_has_its_shares_its_inlined_functions_and_its_lines() {
    let _machine = shared();
    if !has_root() {
        return;
    }
    let stacks = record("known-go", "split", "-F 4000", 1.2).stacks;
    let in_c = format!(r"{IN_MAIN};main\.ten;main\._Cfunc_c_spin;{INTO_C};\[known-go\]");
    stacks.assert_split([&format!(r"{IN_MAIN};main\.sixty;main\.spin"), &format!(r"{IN_MAIN};main\.thirty;"), &in_c]);
    let lines = record("known-go", "split", "-F 1000 --lines --tiers", 0.3).stacks.only("sixty");
    lines.assert_share(r"main\.sixty known\.go:41;main\.spin known\.go:35;main\.step known\.go:30_\[i\]", 30.0..);
}

#[test]
fn stacks_cross_callbacks_the_vdso_and_the_runtime_s_own_stack() {
    let _machine = shared();
    if !has_root() {
        return;
    }
    let stacks = record("known-go-pie", "switches", "-F 4000", 2.0).stacks;
    stacks.assert_share(r"\[truncated\]", ..1.0);
    let back = format!(
        r"main\._Cfunc_c_relay;{INTO_C};[^;]*;c_relay[^;]*;inCallback;crosscall2;runtime\.cgocallback;[^c]*(c[^_][^c]*)*main\.inCallback"
    );
    for (leaf, way) in [
        (r"main\.spin", format!(r"{IN_MAIN};[^;]*;{back};{back};main\.spin")),
        (";c_spin", format!(r"{IN_MAIN};[^;]*;{back};{back};main\._Cfunc_c_spin;{INTO_C};")),
        (r"time\.now;", format!(r"{IN_MAIN}(;time\.Since|;main\.tellTime)?;time\.Now;")),
        (r"largeAlloc|allocLarge;.*systemstack;", format!(r"{IN_MAIN};main\.allocate;runtime\.makeslice;")),
        (r"runtime\.copystack", r";runtime\.goexit;.*runtime\.morestack;runtime\.newstack".into()),
    ] {
        stacks.only(leaf).assert_share(&way, 95.0..);
    }
    let deep = record("known-go", "deep", "-F 3000", 0.5).stacks.only("sixty");
    deep.assert_share(&format!(r"{IN_MAIN};[^;]*(;main\.descend){{301}};main\.sixty"), 99.0..);
}

#[test]
fn perf_s_copy_has_go_s_frames_and_marks_where_c_s_callers_are_missing() {
    let _machine = shared();
    let recording = record("known-go", "split", "--capture perf -F 2000", 0.4);
    recording.stacks.only("sixty").assert_share(IN_MAIN, 99.0..);
    recording.stacks.assert_share(r"^known-go;\[truncated\];runtime\.asmcgocall;", 3.0..);
    recording.assert_says("pass `--capture bpf`");
}

#[test]
fn threads_that_are_blocked_in_c_have_their_goroutines_in_a_dump() {
    let _machine = shared();
    let (program, scratch) = (Scratch::default().ready(&known("known-go", "blocked")), Scratch::default());
    stackweave_tests::process::wait_for("both to sleep", || {
        let dump = scratch.run(&stackweave(&format!("dump -p {}", program.pid()))).stdout();
        (dump.matches("runtime.cgocall\n    main._Cfunc_sleep\n    main.sleepInC\n").count() == 2).then_some(())
    });
}

#[test]
fn a_real_program_that_is_stripped_is_whole_and_named() {
    let _machine = alone();
    if !has_root() {
        return;
    }
    let scratch = Scratch::default();
    let script =
        format!("PATH=$PATH:{}; root=$(go env GOROOT); strip -o gofmt $root/bin/gofmt; echo $root", tool("go/bin"));
    let root = scratch.run(&["sh".into(), "-c".into(), script]).stdout();
    let run = scratch.run(&stackweave(&format!("record {OUTPUTS} -F 1000 -- ./gofmt -l {}/src/net", root.trim())));
    let stacks = Recording::from(&scratch, run).stacks;
    stacks.assert_share(r"\[(truncated|unknown|gofmt)\]", ..2.0);
    stacks.assert_share(r";runtime\.goexit;.*go/printer\.\(\*printer\)\.", 10.0..);
}

#[test]
fn a_library_s_frames_stand_on_those_of_the_java_that_has_called_it() {
    let _machine = shared();
    if has_root() {
        // The first calls can come before the library is known, and a busy machine leaves time for few.
        let line = java(21, &format!("Neighbours go 6 {}", workload("libgo.so")));
        Recording::launch("-F 1000", line)
            .stacks
            .only("main.Java_Neighbours_collectGo")
            .assert_share(r"Neighbours\.main_\[j\];.*;crosscall2;runtime\.cgocallback;", 90.0..);
    }
}
