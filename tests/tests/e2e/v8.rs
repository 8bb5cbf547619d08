//! What only V8's own tables and profilers tell: inlined functions, lines and allocations.

use nix::sys::signal::Signal;
use stackweave_tests::process::{Running, Scratch};
use stackweave_tests::recording::{OUTPUTS, Recording};
use stackweave_tests::tools::{Line, NODES, OLDEST_NODE, node, stackweave, tool, words, workload};

use crate::{by_turns, shared};

fn troubles(version: u32, flags: &str, case: &str) -> Line {
    node(version, &format!("{flags} {} {case}", workload("troubles.js")))
}

fn warm(version: u32, flags: &str, case: &str) -> Running {
    let program = Scratch::default().ready(&troubles(version, flags, &format!("{case} 600")));
    program.wait_for_work(0.2);
    program
}

#[test]
fn each_version_has_its_lines_and_its_inlined_functions() {
    let _machine = shared();
    for (version, capture) in by_turns([OLDEST_NODE].into_iter().chain(NODES)) {
        let record = |case, flags, seconds| {
            Recording::of_work(&warm(version, "", case), &format!("{capture} -F 4000 {flags}"), seconds)
        };
        let lines = record("lines", "--lines", 0.7).stacks.only(";twoLoops ").outside_kernel();
        lines.assert_share(r"^node;.*troubles\.js:6_\[j\]$", 20.0..=30.0);
        lines.assert_share(r"^node;.*troubles\.js:7_\[j\]$", 70.0..=80.0);
        let inlined = record("inline", "--tiers", 0.3).stacks.only(";fold ");
        inlined.assert_share(r";fold [^;]*:13_\[j\];mix [^;]*:11_\[i\]$", 60.0..);
    }
}

#[test]
fn the_middle_tier_has_the_functions_that_are_inlined_at_its_calls() {
    let _machine = shared();
    for (version, capture) in by_turns([24, 26]) {
        let program = warm(version, "--no-turbofan --no-concurrent-recompilation", "relayed");
        let stacks = Recording::of_work(&program, &format!("{capture} -F 2000 --lines --tiers"), 0.5).stacks;
        for (builtin, calls) in [
            ("Stringify", r";copy [^;]*:41_\[[ij]\];save [^;]*:38_\[i\];write [^;]*:36_\[i\];"),
            ("Parse", r";copy [^;]*:42_\[[ij]\];load [^;]*:39_\[i\];read [^;]*:37_\[i\];"),
        ] {
            stacks.only(&format!("Json{builtin}")).assert_share(calls, 95.0..);
        }
    }
}

#[test]
fn each_tier_has_its_lines_also_beside_a_perf_map() {
    let _machine = shared();
    for version in [20, 26] {
        let baseline = Recording::of_work(
            &warm(version, "--max-lazy --always-sparkplug --no-opt --no-maglev", "lines"),
            "-F 2000 --lines --tiers",
            0.5,
        );
        let interpreted = Recording::launch(
            "-F 2000 --lines --tiers",
            troubles(version, "--no-sparkplug --no-opt --no-maglev", "lines 0.6"),
        );
        let launched = Recording::launch(
            "-F 2000 --lines --tiers",
            troubles(version, "--max-lazy --always-sparkplug --no-opt --no-maglev", "lines 0.6"),
        );
        for (recording, tier) in [(baseline, 1), (launched, 1), (interpreted, 0)] {
            recording.stacks.only(";twoLoops ").assert_share(&format!(r"troubles\.js:7_\[{tier}\]"), 60.0..=90.0);
        }
    }
}

#[test]
fn a_deoptimised_frame_has_its_name_and_the_line_of_its_call() {
    let _machine = shared();
    // A launch has the first of them.
    let flags = "--interpreted-frames-native-stack --sparkplug --allow-natives-syntax";
    for (version, capture) in by_turns([OLDEST_NODE].into_iter().chain(NODES)) {
        let stacks =
            Recording::of_work(&warm(version, flags, "deoptimised"), &format!("{capture} -F 1000 --lines"), 0.2).stacks;
        stacks.only(";twoLoops ").assert_share(r";deoptimise [^;]*;resumed [^;]*troubles\.js:47_", 95.0..);
    }
}

#[test]
fn a_frame_that_awaits_deoptimisation_has_the_functions_and_the_lines_of_its_call() {
    let _machine = shared();
    let turbofan = [OLDEST_NODE].into_iter().chain(NODES).map(|version| (version, "Turbofan", "i"));
    let others = [(24, "Maglev", "i"), (26, "Maglev", "i"), (22, "Interpreter", "0")];
    for ((version, tier, mark), capture) in by_turns(turbofan.chain(others)) {
        let program = warm(version, "--allow-natives-syntax", &format!("suspended{tier}"));
        let stacks = Recording::of_work(&program, &format!("{capture} -F 1000 --lines --tiers"), 0.2).stacks;
        let calls = format!(r";suspended [^;]*:68_\[.\];relay [^;]*:63_\[{mark}\];");
        stacks.only(";twoLoops ").assert_share(&calls, 95.0..);
    }
}

#[test]
fn regular_expressions_webassembly_and_closures_on_one_line_are_told_apart_with_no_map() {
    let _machine = shared();
    for version in [OLDEST_NODE, 22, 26] {
        let generated = Recording::of_work(&warm(version, "", "generated"), "-F 1000", 0.3).stacks;
        generated.only(";inWasm ").outside_kernel().assert_share(r";\[wasm\]_\[j\]$", 90.0..);
        generated.only(";inRegExp ").assert_share(r";\[regexp\]_\[j\]", 90.0..);
    }
    let pair = Recording::of_work(&warm(24, "--no-opt --no-maglev", "pair"), "-F 1000", 0.4).stacks.only(";upper ");
    pair.assert_share(r";<anonymous> [^;]*:20_\[j\];upper", 15.0..=35.0);
    pair.assert_share(r";<anonymous>@50 [^;]*:20_\[j\];upper", 65.0..=85.0);
}

#[test]
fn code_that_is_transpiled_in_memory_has_its_source_s_lines() {
    let _machine = shared();
    let scratch = Scratch::default();
    let (esbuild, source) = (tool("web/node_modules/@esbuild/linux-x64/bin/esbuild"), workload("shop.ts"));
    let loader = format!(
        "const text = child_process.execFileSync('{esbuild}', ['{source}', '--minify-whitespace', '--sourcemap=inline'], {{cwd: '{}'}});\
         process.argv = ['', '', '600']; vm.runInThisContext(String(text), '{source}')",
        workload("")
    );
    let program = scratch.ready(&[node(24, "-e"), vec![loader]].concat());
    let stacks = Recording::of_work(&program, "-F 1000", 0.3).stacks;
    stacks.assert_share(r"applyDiscount [^;]*shop\.ts:8_\[j\];priceBasket [^;]*shop\.ts:2_\[j\]", 70.0..);
}

#[test]
fn a_leak_has_what_is_alive_and_garbage_most_of_what_is_allocated() {
    let _machine = shared();
    for version in NODES {
        Recording::launch("-e alloc --live -c 64k", troubles(version, "", "leak 0.8"))
            .stacks
            .assert_share(";leak ", 85.0..);
    }
    let all = Recording::launch("-e alloc -c 64k -d 1", troubles(22, "", "leak 1.5"));
    all.stacks.assert_share(r"^node;.*;churn [^;]*troubles\.js:\d+_\[j\]", 60.0..=85.0);
    assert!(!all.run.stderr().contains("missing"), "{}", all.run);
}

#[test]
fn a_node_that_is_ended_by_a_signal_ends_at_once_and_has_its_earlier_allocations() {
    let _machine = shared();
    let scratch = Scratch::default();
    let mut run = scratch
        .ready(&[stackweave(&format!("record {OUTPUTS} -e alloc -c 16k --")), troubles(24, "", "leak 600")].concat());
    let program = nix::unistd::Pid::from_raw(run.innermost());
    stackweave_tests::process::wait_for("its first report", || run.stdout().contains("timer").then_some(()));
    nix::sys::signal::kill(program, Signal::SIGTERM).unwrap();
    assert_eq!(run.wait().code(), Some(128 + 15), "{run}");
    let recording = Recording::from(&scratch, run);
    recording.stacks.assert_share(";(leak|churn) ", 50.0..);
    recording.assert_says("are missing");

    let running = warm(22, "", "leak");
    let mut refused = scratch.start(&stackweave(&format!("record -e alloc -p {}", running.pid())));
    assert!(!refused.wait().success() && refused.stderr().contains("-e alloc -- node"), "{refused}");
}

#[test]
fn busy_children_are_told_of_or_recorded() {
    let _machine = shared();
    let primary = Scratch::default().ready(&troubles(24, "", "cluster 600"));
    let without = Recording::attach(primary.pid(), "-d 0.5");
    without.assert_says("pass --children");
    assert!(!without.run.stderr().contains("nothing to sample"), "{}", without.run);
    Recording::attach(primary.pid(), "-d 0.5 -F 1000 --children").stacks.assert_share(";twoLoops ", 50.0..);
    // Of any JIT, a worker has the code and the names of its parent.
    let parent = Scratch::default().ready(&words(&format!("{} fork", workload("moved"))));
    Recording::attach(parent.pid(), "-d 0.3 -F 1000 --children")
        .stacks
        .assert_share(r";main;.*made_by_parent_\[j\]", 90.0..);
}

#[test]
fn the_builtin_that_resumes_an_async_function_is_never_taken_for_a_function() {
    let _machine = shared();
    for (version, capture) in by_turns([22, 24]) {
        let stacks =
            Recording::of_work(&warm(version, "--no-opt --no-maglev", "awaits"), &format!("{capture} -F 2000"), 0.5)
                .stacks;
        let resumed = stacks.only(";Builtins_PromiseFulfillReactionJob;.*;churn ");
        resumed.assert_share("Job;Builtins_AsyncFunctionAwaitResolveClosure;", 100.0..);
    }
}
