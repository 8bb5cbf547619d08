//! Uprobes, wakers, and a function's lines.

use stackweave_tests::process::Scratch;
use stackweave_tests::recording::Recording;
use stackweave_tests::tools::{Line, checkout, has_root, java, node, python, stackweave, words, workload};

use crate::{alone, by_turns, shared};

fn leaks(arguments: &str) -> Line {
    words(&format!("{} {arguments}", workload("leaks")))
}

#[test]
fn a_uprobe_counts_each_call_in_every_thread_with_its_callers() {
    let _machine = shared();
    if !has_root() {
        return;
    }
    let stacks = Recording::launch("-e uprobe:leaks:shop::counted", leaks("calls 400")).stacks;
    assert_eq!(
        ["often;shop::counted$", "main;rarely;shop::counted$", ""].map(|of| stacks.weight(of)),
        [300.0, 100.0, 400.0]
    );
    let many = Recording::launch(&format!("-e uprobe:{}:shop::counted", workload("leaks")), leaks("calls 10000"));
    let said = many.run.stderr();
    let unsampled: f64 = said
        .split_once(" calls that came after")
        .and_then(|(start, _)| start.rsplit(' ').next()?.parse().ok())
        .unwrap_or(0.0);
    assert_eq!(many.stacks.weight("") + unsampled, 10_000.0, "{}", many.run);

    let library = stackweave_tests::tools::tool("jdk17/lib/jvm/lib/libzip.so");
    let event = format!("-e uprobe:{library}:Java_java_util_zip_Deflater_init");
    let recording = Recording::launch(&event, java(17, "Troubles deflaters 1"));
    let rounds = recording.run.number_after("rounds");
    let calls = |caller| recording.stacks.weight(&format!(r"Troubles\.main.*Troubles\.{caller}_.*Deflater_init$"));
    assert_eq!(["thrice", "once"].map(calls), [3.0 * rounds, rounds]);
}

#[test]
fn malloc_is_an_event_and_a_name_that_matches_nothing_has_its_neighbours() {
    let _machine = shared();
    if !has_root() {
        return;
    }
    let scratch = Scratch::default();
    let running = scratch.ready(&leaks("leak 600"));
    let stacks = Recording::attach(running.pid(), "-e malloc -d 0.5").stacks;
    stacks.assert_share("main;leakMalloc;malloc$", 85.0..);
    for (event, cause) in [
        ("uprobe:leaks:leakMaloc", "`leakMalloc`"),
        ("uprobe:liblate:lateFre", "`lateFree`"),
        ("uprobe:libstdc+.so.6:f", "`libstdc++.so`"),
        ("uprobe:libc:strlen", "only chooses"),
        ("uprobe:libc:memcpy", "only chooses"),
        ("kprobe:no_such_function", "kernel has no"),
        ("nativmem", "`nativemem`"),
    ] {
        scratch.refuses(&stackweave(&format!("record -e {event} -p {}", running.pid())), cause);
    }
    assert!(Recording::of_work(&running, "-e itimer -F 1000", 0.02).count("samples") > 0.0);
}

#[test]
fn a_probe_on_a_hot_function_is_out_for_most_of_the_time() {
    // With a small part of a core, the program would not use up what its probes may take.
    let _machine = alone();
    if !has_root() {
        return;
    }
    let recording = Recording::launch("-e uprobe:leaks:shop::counted", leaks("hot 1.5"));
    recording.assert_says("its probes were out");
    assert!(recording.stacks.weight("") < 0.1 * 1000.0 * recording.run.number_after("rounds"), "{}", recording.run);
}

#[test]
fn a_wait_has_the_thread_or_the_timer_that_ended_it() {
    let _machine = alone();
    for (jdk, capture) in by_turns([8, 25]).filter(|_| has_root()) {
        let jvm = Scratch::default().ready(&java(jdk, "Troubles wake 600"));
        let stacks = Recording::attach(jvm.pid(), &format!("{capture} -e offcpu --wakers -d 1.5")).stacks;
        let waker =
            r"schedule_\[k\];--;.*futex.*Unsafe_Unpark.*;Troubles\.handOver_\[j\];Troubles\.produce.*;producer$";
        stacks.only(r"Troubles\.consume.*;--;").assert_share(waker, 90.0..);
        stacks.only(r"sleepQuietly.*;--").assert_share(r";--;(.*hrtimer_wakeup.*;)?\[timer\]$", 90.0..);
        stacks.only("ReferenceHandler").assert_share(r";--;\[still waiting\]$", 99.0..);
    }
    if has_root() {
        let running = Scratch::default().ready(&node(22, &workload("wakes.js")));
        let stacks = Recording::attach(running.pid(), "-e offcpu --wakers -d 1.5").stacks;
        stacks.only(";consume .*;--;").assert_share(r";--;.*;handOver [^;]*wakes\.js:\d+_\[j\];", 90.0..);
    }
}

#[test]
fn another_process_that_wakes_has_its_frames_only_if_it_is_recorded() {
    let _machine = shared();
    if !has_root() {
        return;
    }
    let scratch = Scratch::default();
    scratch.run(&words("mkfifo pipe"));
    scratch.write("write.sh", "while :; do echo; sleep 0.02; done > pipe");
    let (writer, reader) = (scratch.start(&words("sh write.sh")), scratch.start(&words("cat pipe")));
    stackweave_tests::process::wait_for("a line", || Some(()).filter(|()| !reader.stdout().is_empty()));
    let stacks = Recording::attach(reader.pid(), "-e offcpu --wakers -d 0.5").stacks;
    // It depends on the kernel whether a task's events get the samples of those who wake it.
    stacks
        .assert_share(r"pipe_read.*;--;(.*pipe_write.*_\[k\];\[process sh\]|\[interrupt or other process\])$", 70.0..);
    let both = Recording::attach(reader.pid(), &format!("-p {} -e offcpu --wakers -d 0.5", writer.pid())).stacks;
    both.only("^cat;").assert_share(r"pipe_read.*;--;.*pipe_write.*;_start;sh$", 70.0..);
}

#[test]
fn a_function_s_lines_have_their_shares_and_their_text_in_any_runtime() {
    let _machine = shared();
    let scratch = Scratch::default();
    let sources = checkout().join("tests/workloads");
    let annotate = |function: &str| {
        stackweave(&format!("report a.pb.gz --annotate {function} --source-dir {}", sources.display()))
    };
    for (command, function, text, share) in [
        (java(21, "Known split 1"), "split", "sixty(tenth); thirty", 95.0..101.0),
        (node(24, &format!("{} lines 1.5", workload("troubles.js"))), "twoLoops", "i < 3 * turns", 65.0..85.0),
        (python(12, &format!("{} python 0.5", workload("known.py"))), "outer", "return inner()", 95.0..101.0),
        (leaks("hot 0.3"), "main", "often(1000);", 90.0..101.0),
    ] {
        if command[0].contains("python") && !has_root() {
            continue;
        }
        scratch.run(&[stackweave("record -F 1000 -o a.pb.gz --"), command].concat());
        let report = scratch.run(&annotate(function)).stdout();
        let total = report.lines().find(|line| line.contains(text)).and_then(|line| line.split_whitespace().nth(1));
        assert!(
            total
                .and_then(|total| total.trim_end_matches('%').parse().ok())
                .is_some_and(|total: f64| share.contains(&total)),
            "{report}"
        );
    }
    scratch.refuses(&annotate("oftn"), "`often`");
}
