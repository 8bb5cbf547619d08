//! `-e nativemem`: by hooks in a JVM and in a launched program, and by uprobes in any other.

use nix::sys::signal::Signal;
use stackweave_tests::process::{Running, Scratch, wait_for};
use stackweave_tests::recording::{OUTPUTS, Recording, Stacks};
use stackweave_tests::soak::hostile::hook_rounds;
use stackweave_tests::tools::{JDKS, Line, as_nobody, has_root, java, node, python, stackweave, tool, words, workload};

use crate::containers::public_stackweave;
use crate::shared;

const LIVE: &str = "-e nativemem --live";
/// What each of the four functions of `leaks` keeps in a round.
const KEPT: f64 = 65_536.0;

fn leaks(program: &str, arguments: &str) -> Line {
    words(&format!("{} {arguments}", workload(program)))
}

#[track_caller]
fn assert_bytes(stacks: &Stacks, pattern: &str, truth: f64, tolerance: f64) {
    let bytes = stacks.weight(pattern);
    assert!((bytes / truth - 1.0).abs() <= tolerance, "`{pattern}` has {bytes} bytes of {truth}:\n{:.3000}", stacks.0);
}

/// The rounds of a JVM that tells its progress.
fn rounds(jvm: &Running) -> f64 {
    let text = jvm.stdout();
    let whole = &text[..text.rfind('\n').unwrap_or(0)];
    whole.rsplit(' ').next().and_then(|rounds| rounds.parse().ok()).unwrap_or(0.0)
}

/// Returns the stacks, and how many rounds they are of.
fn record_rounds(jvm: &Running, flags: &str, wanted: f64) -> (Stacks, f64) {
    let scratch = Scratch::default();
    let mut run = scratch.start(&stackweave(&format!("record {OUTPUTS} {flags} -p {}", jvm.pid())));
    run.wait_to_say("recording");
    let first = rounds(jvm);
    let last = wait_for("rounds", || Some(rounds(jvm)).filter(|rounds| *rounds >= first + wanted));
    run.signal(Signal::SIGINT);
    assert!(run.wait().success(), "{run}");
    (Recording::from(&scratch, run).stacks, last - first)
}

#[test]
fn a_running_jvm_s_leaks_have_their_shares_and_their_bytes() {
    let _machine = shared();
    std::thread::scope(|scope| {
        for jdk in JDKS {
            scope.spawn(move || {
                let jvm = Scratch::default().ready(&java(jdk, "-Dknown.progress=true Troubles leak 600"));
                // Left to itself the interval grows on a busy machine, and the samples would be too few for these bounds.
                let (stacks, rounds) = record_rounds(&jvm, &format!("{LIVE} -c 128k"), 400.0);
                let own = stacks.only(r"Troubles\.main");
                own.assert_share(r"leakDirect.*Unsafe.*;malloc$", 45.0..=55.0);
                own.assert_share(r"leakDeflater.*Deflater\.init.*;[mc]alloc$", 45.0..=55.0);
                stacks.assert_share("churnDeflater", ..1.0);
                stacks.assert_share("stackweave_agent::malloc::(calls|session)", ..=0.0);
                stacks.assert_share(r"Troubles\.main", 90.0..);
                assert_bytes(&own, "", rounds * 2.0 * 265_000.0, 0.1);
            });
        }
    });
}

#[test]
fn a_jni_library_s_leak_is_found_at_a_launch_and_by_the_agent_s_option() {
    let _machine = shared();
    let assert_leak = |stacks: Stacks| {
        let own = stacks.only("(leak|churn)Zstd.*ZstdCompressCtx.*compressByteArray");
        own.assert_share("leakZstd.*;[mc]alloc$", 99.0..);
        assert!(own.weight("") > 2e6, "{}", stacks.0);
    };
    assert_leak(Recording::launch(LIVE, java(17, "Troubles zstd 1.5")).stacks);
    let (scratch, agent) = (Scratch::default(), crate::java::agent());
    scratch.run(&java(21, &format!("{agent}=start,nativemem,live,file=a.folded Troubles zstd 1.5")));
    assert_leak(Stacks(scratch.read("a.folded")));
}

#[test]
fn a_launched_program_s_bytes_are_true_under_each_allocator() {
    let _machine = shared();
    let allocators =
        ["libjemalloc.so.2", "libtcmalloc_minimal.so.4"].map(|name| tool(&format!("allocators/lib/{name}")));
    for (program, preloaded) in
        [("leaks", ""), ("leaks-fixed", ""), ("leaks", &allocators[0]), ("leaks", &allocators[1])]
    {
        let record = |flags: &str| {
            let line = stackweave(&format!("record {OUTPUTS} -e nativemem -c 16k {flags} --"));
            let recording = Recording::of(
                &[words(&format!("env LD_PRELOAD={preloaded}")), line, leaks(program, "leak 1")].concat(),
            );
            (recording.run.number_after("rounds"), recording.stacks)
        };
        let (rounds, live) = record("--live");
        for leak in ["leakMalloc;malloc", r"leakNew;operator new.*", "leakMapping;mmap", "leakLate;lateAllocate;calloc"]
        {
            assert_bytes(&live, &format!("_start;.*;main;{leak}$"), rounds * KEPT, 0.15);
        }
        live.assert_share("churn|stackweave", ..0.1);
        let (rounds, all) = record("");
        assert_bytes(&all, ";churn;", rounds * 1_048_576.0, 0.02);
    }
}

#[test]
fn node_s_buffers_and_python_s_arrays_have_their_callers() {
    let _machine = shared();
    let buffers = Recording::launch(LIVE, node(22, &format!("{} buffers 1.5", workload("troubles.js")))).stacks;
    buffers.only("Buffer").assert_share(r";leakBuffer [^;]*troubles\.js.*alloc$", 90.0..);
    let arrays = Recording::launch(LIVE, python(12, &format!("{} 1.5", workload("leaks.py")))).stacks;
    arrays.assert_share(r"<module> .*;leak [^;]*leaks\.py.*alloc$", 70.0..);
    arrays.assert_share(";churn ", ..1.0);
}

#[test]
fn windows_keep_what_earlier_ones_have_allocated_and_a_snapshot_adds_nothing() {
    let _machine = shared();
    let scratch = Scratch::default();
    let line = stackweave(&format!("record {LIVE} -c 16k --every 0.4 -o w-%n.folded --"));
    let mut run = scratch.ready(&[line, leaks("leaks", "leak 2")].concat());
    run.wait_to_say("wrote");
    run.signal(Signal::SIGUSR1);
    assert!(run.wait().success(), "{run}");
    let mut windows: Vec<f64> =
        scratch.names().iter().map(|name| Stacks(scratch.read(name)).weight("leakNew")).collect();
    assert!(windows.len() >= 3 && windows.is_sorted(), "{windows:?}");
    let truth = run.number_after("rounds") * KEPT;
    assert!((windows.pop().unwrap() / truth - 1.0).abs() < 0.05, "{truth}");
}

#[test]
fn a_child_s_free_is_not_its_parent_s_and_an_exception_passes_the_hooks() {
    let _machine = shared();
    let line = stackweave(&format!("record {OUTPUTS} {LIVE} -c 4k --"));
    let preload = words(&format!("env LD_PRELOAD={}", tool("allocators/lib/libjemalloc.so.2")));
    let recording = Recording::of(&[preload, line, leaks("leaks", "fork 0.5")].concat());
    let rounds = recording.run.number_after("rounds");
    assert_bytes(&recording.stacks, "forkAndThrow;malloc$", rounds * 1_048_576.0, 0.01);
    assert_bytes(&recording.stacks, "inChild", rounds * 64.0 * KEPT, 0.05);
}

#[test]
fn a_program_with_awkward_habits_is_not_hurt_and_what_is_missed_is_told() {
    let _machine = shared();
    let record = |variable: &str, command: Line| {
        Recording::of(
            &[words(&format!("env {variable}")), stackweave(&format!("record {OUTPUTS} {LIVE} --")), command].concat(),
        )
    };
    let jemalloc = format!("LD_PRELOAD={}", tool("allocators/lib/libjemalloc.so.2"));
    record(&jemalloc, leaks("awkward_malloc-runpath", "deepbind libannounced.so")).assert_says("another allocator");
    record("", leaks("awkward_malloc-runpath", "forks libannounced.so"));
    record("", leaks("awkward_malloc-runpath", "cancelled libannounced.so"));
    record("", leaks("awkward_malloc-runpath", "seccomp libannounced.so"));
    record("", leaks("awkward_malloc-runpath", "announced libannounced.so")).assert_says("they are no leak");
    let found =
        record(&format!("LD_LIBRARY_PATH={}", workload("")), leaks("awkward_malloc", "announced libannounced.so"));
    assert_eq!(found.stacks.weight("produce"), 0.0);
    record("", [words("sh -c"), vec!["ulimit -f 1000; /bin/echo".into()]].concat()).assert_says("`echo` is missing");
}

#[test]
fn a_launched_program_gets_its_allocator_back_however_the_recording_ends() {
    let _machine = shared();
    let scratch = Scratch::default();
    let start = |flags: &str| {
        let mut run =
            scratch.start(&[stackweave(&format!("record {LIVE} -o - {flags} --")), leaks("leaks", "tell 60")].concat());
        run.wait_to_say("hooked");
        run
    };
    let (mut timed, mut killed) = (start("-d 1"), start(""));
    let orphan = nix::unistd::Pid::from_raw(killed.innermost());
    killed.signal(Signal::SIGKILL);
    timed.wait_to_say("direct");
    wait_for("the hooks to go", || killed.stdout().contains("direct").then_some(()));
    nix::sys::signal::kill(orphan, Signal::SIGKILL).unwrap();
}

#[test]
fn hooks_come_and_go_under_threads_that_allocate_fork_and_load_libraries() {
    let _machine = shared();
    hook_rounds(21, "G1", 4);
}

#[test]
fn a_static_program_is_refused_at_a_launch_and_followed_by_uprobes_when_it_runs() {
    let _machine = shared();
    let scratch = Scratch::default();
    scratch.refuses(&[stackweave("record -e nativemem --"), leaks("leaks-static", "leak 1")].concat(), "-p PID");
    for program in ["leaks-static", "leaks"].into_iter().filter(|_| has_root()) {
        let running = scratch.ready(&leaks(program, "leak 600"));
        let recording = Recording::attach(running.pid(), &format!("{LIVE} -c 16k -d 1.5"));
        recording.assert_says("uprobes, which add");
        for leak in ["leakMalloc;malloc", "leakNew;operator new.*;malloc", "leakLate;.*alloc"] {
            recording.stacks.assert_share(&format!("_start;.*;main;{leak}$"), 28.0..39.0);
        }
        recording.stacks.assert_share("churn", ..1.0);
    }
}

#[test]
fn an_ordinary_user_can_launch_and_is_told_what_an_attach_would_take() {
    let _machine = shared();
    if !has_root() {
        return;
    }
    let scratch = Scratch::default();
    let record = |flags: &str| [public_stackweave(), words(&format!("record {OUTPUTS} {LIVE} {flags}"))].concat();
    let run = scratch.run(&as_nobody([leaks("no_perf", ""), record("--"), leaks("leaks", "leak 1")].concat()));
    Recording::from(&scratch, run).stacks.assert_share("_start;.*;main;leak", 90.0..);
    let running = scratch.ready(&as_nobody(leaks("leaks", "churn 600")));
    scratch.refuses(&as_nobody(record(&format!("-p {}", running.pid()))), "-- COMMAND");
}
