//! `dump --core`.

use std::collections::BTreeMap;

use stackweave_tests::process::{Running, Scratch, wait_for};
use stackweave_tests::tools::{can_run, has_root, java, node, python, stackweave, words, workload};

use crate::shared;

/// By thread, its frames below the kernel's.
fn stacks(dump: &str) -> BTreeMap<i32, Vec<&str>> {
    let mut stacks = BTreeMap::new();
    for group in dump.split("\n\n") {
        let frames: Vec<&str> =
            group.lines().filter(|line| line.starts_with("    ") && !line.ends_with("_[k]")).map(str::trim).collect();
        for (_, rest) in group.lines().filter_map(|line| line.split_once("\" tid=")) {
            stacks.insert(rest.split(' ').next().unwrap().parse().unwrap(), frames.clone());
        }
    }
    stacks
}

fn make_core(scratch: &Scratch, running: &Running) -> String {
    scratch.run(&words(&format!("gcore -o core {}", running.pid())));
    format!("core.{}", running.pid())
}

#[test]
fn a_core_has_the_stacks_of_the_living_process_s_blocked_threads() {
    let _machine = shared();
    let scratch = Scratch::default();
    scratch.write("wait.js", "function hold() { console.log('ready'); Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0); } hold();");
    scratch.write("wait.py", "import threading, time\ndef hold():\n    time.sleep(600)\nthreading.Thread(target=hold).start()\nprint('ready', flush=True)\nhold()\n");
    let small = "-Xmx32m -XX:+UseSerialGC -XX:ReservedCodeCacheSize=8m -XX:CompressedClassSpaceSize=16m";
    let cases = [
        (java(8, &format!("{small} -Dknown.threads=3 Known threads 600")), "Known.parkForever_[j]", 3),
        (java(25, &format!("{small} Virtual still 600")), "Virtual.descendToPark_[j]", 0),
        (node(22, "wait.js"), "hold ", 1),
        (python(13, "wait.py"), "hold ", 2),
    ];
    for (line, frame, threads) in cases.into_iter().filter(|_| has_root()) {
        let running = scratch.ready(&[words("env MALLOC_ARENA_MAX=1"), line].concat());
        let dump = |flags: &str| scratch.run(&stackweave(&format!("dump --threads {flags}"))).stdout();
        let is_held = |frames: &Vec<&str>| {
            frames.iter().any(|own| own.starts_with(frame))
                && frames.concat().contains("futex") | frames[0].contains("sleep")
        };
        let living = wait_for("its wait", || {
            Some(dump(&format!("-p {}", running.pid())))
                .filter(|text| stacks(text).values().filter(|frames| is_held(frames)).count() >= threads)
        });
        let core = make_core(&scratch, &running);
        let dead = dump(&format!("--core {core}"));
        std::fs::remove_file(scratch.path(&core)).unwrap();
        let of_core = stacks(&dead);
        for (tid, frames) in stacks(&living).into_iter().filter(|(_, frames)| is_held(frames)) {
            assert_eq!(of_core[&tid], frames, "{dead}");
        }
        assert_eq!(dead.matches(frame).count(), living.matches(frame).count(), "{dead}");
    }
}

#[test]
fn a_core_of_the_kernel_is_read_when_it_is_cut_short_and_never_named_by_another_file() {
    let _machine = shared();
    let pattern = std::fs::read_to_string("/proc/sys/kernel/core_pattern").unwrap();
    let (scratch, is_local) = (Scratch::default(), !pattern.contains(['|', '/']));
    if !is_local && !can_run(has_root(), "cores in the working directory, or gcore") {
        return;
    }
    std::fs::copy(workload("leaks"), scratch.path("program")).unwrap();
    let mut running = scratch.ready(&words("prlimit --core=unlimited ./program hot 600"));
    running.wait_for_work(0.02);
    if is_local {
        running.signal(nix::sys::signal::Signal::SIGSEGV);
        running.wait();
    } else {
        make_core(&scratch, &running);
    }
    let core = scratch.names().into_iter().find(|name| name != "program").unwrap();
    let dump = |flags: &str| scratch.run(&stackweave(&format!("dump --core {flags}")));
    let whole = dump(&core).stdout();
    assert!(
        whole.contains("    main\n") && whole.contains("_start") && whole.contains("got SIGSEGV") == is_local,
        "{whole}"
    );

    std::fs::create_dir_all(scratch.path(&format!("mirror{}", scratch.dir().display()))).unwrap();
    std::fs::rename(scratch.path("program"), scratch.path(&format!("mirror{}/program", scratch.dir().display())))
        .unwrap();
    std::fs::copy(workload("leaks-fixed"), scratch.path("program")).unwrap();
    let other = dump(&core);
    assert!(
        other.stderr().contains("not those that the process had") && !other.stdout().contains("    main"),
        "{other}"
    );
    assert_eq!(dump(&format!("{core} --symfs mirror")).stdout(), whole);

    let bytes = std::fs::read(scratch.path(&core)).unwrap();
    scratch.write("half", &bytes[..bytes.len() / 2]);
    if is_local {
        let half = dump("half --symfs mirror");
        assert!(half.stderr().contains("cut short") && half.stdout().contains("[truncated]"), "{half}");
    } else {
        scratch.refuses(&stackweave("dump --core half"), "cut short");
    }
    scratch.refuses(&stackweave("dump --core program"), "not the core file");
}
