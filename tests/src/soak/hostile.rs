//! A hostile JVM, whose sidecar is killed, stopped and started again.

use nix::sys::signal::Signal;

use super::tally::{Tally, Truth};
use crate::process::{Scratch, wait_for};
use crate::recording::{OUTPUTS, Recording};
use crate::tools::{Line, java, stackweave};

pub const COLLECTORS: [&str; 4] = ["G1", "Parallel", "Z", "Shenandoah"];

/// Each of its threads does one kind of work.
pub const HOSTILE: Truth = Truth {
    workload: "Hostile JVMs",
    usual: r"Hostile\$Leaf\.getAsInt",
    impossible: r"(;Hostile\.freeze[ _][^;]*){102}|Hostile\.freeze.*(getAsInt|Hostile\.overflow)|Hostile\.overflow.*(getAsInt|Hostile\.freeze)|Leaf\.getAsInt.*;Hostile",
    bound: 0.0,
};

/// Where a method is inlined into itself, an instruction can be credited to the copy, which is one frame too many.
pub const NO_RECURSIVE_INLINING: &str =
    "-XX:+IgnoreUnrecognizedVMOptions -XX:MaxRecursiveInlineLevel=0 -XX:C1MaxRecursiveInlineLevel=0";

fn flags(collector: &str) -> String {
    format!(
        "-XX:+UnlockExperimentalVMOptions -XX:+Use{collector}GC -Xmx256m -Xss400k -XX:ReservedCodeCacheSize=6m -XX:-PrintWarnings"
    )
}

pub fn command(jdk: u32, collector: &str, arguments: &str) -> Line {
    java(jdk, &format!("{NO_RECURSIVE_INLINING} {} Hostile {arguments}", flags(collector)))
}

pub fn has_collector(jdk: u32, collector: &str) -> bool {
    Scratch::default().start(&java(jdk, &format!("{} -version", flags(collector)))).wait().success()
}

/// Counts the samples of the recordings that were left to end.
pub fn round(jdk: u32, collector: &str, seconds: f64) -> Tally {
    let scratch = Scratch::default();
    let mut jvm = scratch.ready(&command(jdk, collector, &(seconds + 6.0).to_string()));
    let pid = jvm.pid();
    let record = |scratch: &Scratch, flags: &str| {
        let mut sidecar =
            scratch.start(&stackweave(&format!("record {OUTPUTS} -p {pid} -F 5000 --lines --threads {flags}")));
        sidecar.wait_to_say("recording");
        sidecar
    };
    let mut killed = record(&scratch, "--java asgct");
    jvm.wait_for_work(0.2);
    killed.signal(Signal::SIGKILL);
    killed.wait();
    // Both engines record at once, and the JVM exits under them.
    let (own, other) = (Scratch::default(), Scratch::default());
    let (mut inside, outside) = (record(&own, "--java asgct"), record(&other, "--java vm"));
    let of_waits = Scratch::default();
    let mut waits = record(&of_waits, "-e offcpu");
    inside.signal(Signal::SIGSTOP);
    jvm.wait_for_work(0.5);
    inside.signal(Signal::SIGCONT);
    while jvm.is_alive() && !jvm.stdout().contains("rounds") {
        let dump = || scratch.run(&stackweave(&format!("dump -p {pid}"))).stdout();
        assert!(crate::process::age(pid) < seconds + 30.0, "the JVM hangs: {jvm}\n{}", dump());
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
    assert!(jvm.wait().success() && jvm.number_after("rounds") > 0.0, "{jvm}");
    assert!(scratch.names().iter().all(|name| !name.starts_with("hs_err")), "{jvm}");
    assert!(waits.wait().success() && !waits.stderr().contains("panicked"), "{waits}");
    if jdk >= 21 {
        let frozen = Recording::from(&of_waits, waits).stacks.only(r"\[virtual threads\]");
        frozen.assert_share(r"Hostile\.freeze", 50.0..);
    }
    let mut tally = Tally::default();
    for (scratch, mut sidecar) in [(own, inside), (other, outside)] {
        assert!(sidecar.wait().success() && !sidecar.stderr().contains("panicked"), "{sidecar}");
        let recording = Recording::from(&scratch, sidecar);
        recording.stacks.assert_share(HOSTILE.usual, 1.0..);
        tally.add(HOSTILE, &recording);
    }
    tally
}

/// Switches the hooks on the allocator on and off, under threads that allocate, fork and load libraries. Every third
/// sidecar is killed.
pub fn hook_rounds(jdk: u32, collector: &str, rounds: u32) {
    let scratch = Scratch::default();
    let mut jvm = scratch.ready(&command(jdk, collector, "3600 native"));
    let says = |jvm: &mut crate::process::Running, word: &str| {
        let known = jvm.stdout().len();
        wait_for(word, || (jvm.stdout()[known..].contains(word) || !jvm.is_alive()).then_some(()));
        assert!(jvm.is_alive(), "{jvm}");
    };
    for round in 0..rounds {
        let flags = ["--live", "", "--live -c 4k"][round as usize % 3];
        let mut sidecar =
            scratch.start(&stackweave(&format!("record {OUTPUTS} -p {} -e nativemem {flags}", jvm.pid())));
        sidecar.wait_to_say("recording");
        says(&mut jvm, "hooked");
        jvm.wait_for_work(0.2);
        let is_killed = round % 3 == 2;
        sidecar.signal(if is_killed { Signal::SIGKILL } else { Signal::SIGINT });
        assert!((sidecar.wait().success() || is_killed) && !sidecar.stderr().contains("panicked"), "{sidecar}");
        if flags.is_empty() {
            Recording::from(&scratch, sidecar)
                .stacks
                .assert_share(r"Hostile\.loadAndAllocate.*;lateAllocate;calloc", 1.0..);
        }
        says(&mut jvm, "direct");
    }
}
