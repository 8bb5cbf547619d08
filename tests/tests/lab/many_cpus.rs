//! 64 CPUs and 2,000 threads.

use nix::sys::signal::Signal;
use stackweave_tests::process::{Running, Scratch, cpu_seconds, wait_for};
use stackweave_tests::recording::{OUTPUTS, Recording, Stacks};
use stackweave_tests::tools::{Line, as_nobody, java, stackweave};

use crate::{Setting, program, start};

/// In MB: all that is neither free, a cache nor a process's own.
fn kernel_memory() -> f64 {
    let text = std::fs::read_to_string("/proc/meminfo").unwrap();
    let field = |name: &str| {
        let line = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap();
        line.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0
    };
    let zones = std::fs::read_to_string("/proc/zoneinfo").unwrap();
    // Each CPU keeps some free pages of its own.
    let held: f64 =
        zones.lines().filter_map(|line| line.trim().strip_prefix("count:")?.trim().parse::<f64>().ok()).sum();
    let others: f64 = ["MemFree", "Buffers", "Cached", "AnonPages", "SReclaimable"].map(field).iter().sum();
    field("MemTotal") - others - held / 256.0
}

/// The most of it, until the recording has been ready and its target has worked for a while. Under
/// emulation it takes a user's sidecar ten seconds and more to find the busy thread.
fn peak(run: &mut Running, target: impl Fn(&Running) -> i32, word: &str) -> f64 {
    let (mut most, mut goal) = (0.0, None);
    wait_for("its work", || {
        most = kernel_memory().max(most);
        assert!(run.is_alive(), "{run}");
        let used = format!("{}{}", run.stdout(), run.stderr()).contains(word).then(|| cpu_seconds(target(run)))?;
        (used > *goal.get_or_insert(used + 35.0)).then_some(most)
    })
}

fn check(user: fn(Line) -> Line, flags: &str, line: Line, busy: &str) {
    let target = start(user(line.clone()));
    let (unrecorded, scratch) = (kernel_memory(), Scratch::default());
    let mut run = scratch.start(&user(stackweave(&format!("record {OUTPUTS} {flags} -p {}", target.pid()))));
    let attached = peak(&mut run, |_| target.pid(), "recording") - unrecorded;
    run.signal(Signal::SIGINT);
    assert!(run.wait().success(), "{run}");
    let recording = Recording::from(&scratch, run);
    assert!(recording.stacks.weight(busy) > 200.0, "{}", recording.run);
    drop(target);

    let mut run = scratch.start(&user([stackweave(&format!("record {OUTPUTS} {flags} --")), line].concat()));
    let launched = peak(&mut run, Running::innermost, "ready") - unrecorded;
    run.signal(Signal::SIGTERM);
    run.wait();
    assert!(Stacks(scratch.read("out.folded")).weight(busy) > 200.0, "{run}");
    println!("`{flags}`: {attached:.0} MB attached, {launched:.0} MB launched");
    assert!(attached < 100.0 && launched < 100.0);
}

#[test]
fn root_s_recordings_take_little_of_the_kernel_s_memory() {
    for flags in ["", "--capture perf", "-e wall", "-e wall --capture perf"] {
        check(|line| line, flags, program("crowd", "2000"), ";spin");
    }
}

#[test]
fn so_do_a_user_s() {
    let _allowed = Setting::of_kernel("perf_event_paranoid", "1");
    check(as_nobody, "", program("crowd", "2000"), ";spin");
    check(
        as_nobody,
        "--java asgct",
        java(21, "-XX:+UseSerialGC -XX:TieredStopAtLevel=1 Known threads 6000"),
        r"Known\.main",
    );
}
