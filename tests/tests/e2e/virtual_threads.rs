//! Virtual threads, mounted and unmounted, while each collector moves them about.

use stackweave_tests::load::under_loads;
use stackweave_tests::process::{Running, Scratch};
use stackweave_tests::recording::{Recording, Stacks};
use stackweave_tests::tools::{has_jdk, has_root, java, stackweave};

use crate::events::assert_near;
use crate::{alone, shared};

/// JDK 27 has compact headers by default, and only JDK 21 the ZGC with one generation.
const HEAPS: [(u32, &str); 15] = [
    (21, "-XX:+UseG1GC"),
    (21, "-XX:+UseParallelGC -XX:-UseCompressedOops -XX:-UseCompressedClassPointers"),
    (21, "-XX:+UseZGC"),
    (21, "-XX:+UseZGC -XX:+ZGenerational"),
    (21, "-XX:+UseShenandoahGC"),
    (25, "-XX:+UseG1GC -XX:+UseCompactObjectHeaders"),
    (25, "-XX:+UseParallelGC"),
    (25, "-XX:+UseZGC"),
    (25, "-XX:+UseShenandoahGC"),
    (26, "-XX:+UseSerialGC"),
    (27, "-XX:+UseG1GC"),
    (27, "-XX:+UseParallelGC"),
    (27, "-XX:+UseZGC"),
    (27, "-XX:+UseShenandoahGC"),
    (27, "-XX:+UseG1GC -Xint"),
];
const ON_CARRIER: &str = r"ForkJoinWorkerThread\.run.*Continuation\.run_\[j\];[^;]*enterSpecial_\[j\]";
const UNMOUNTED: &str = r"\[virtual threads\];[^;]*Continuation\.enter_\[j\];";

fn start(jdk: u32, flags: &str, case: &str) -> Running {
    Scratch::default().ready(&java(jdk, &format!("{flags} -Xmx128m Virtual {case} 600")))
}

/// Two at a time.
fn for_each_heap(check: impl Fn(u32, &str) + Sync) {
    let heaps: Vec<_> = HEAPS.into_iter().filter(|(jdk, _)| has_jdk(*jdk)).collect();
    for pair in heaps.chunks(2) {
        std::thread::scope(|scope| {
            for (jdk, flags) in pair {
                let (thread, check) = (std::thread::Builder::new().name(format!("JDK {jdk} with {flags}")), &check);
                thread.spawn_scoped(scope, move || check(*jdk, flags)).unwrap();
            }
        });
    }
}

fn start_with_garbage(jdk: u32, flags: &str, case: &str) -> Running {
    start(jdk, &format!("{flags} -Dknown.garbage=true"), case)
}

fn dump(jvm: &Running) -> String {
    Scratch::default().run(&stackweave(&format!("dump -p {}", jvm.pid()))).stdout()
}

/// How many threads of a dump have this frame.
fn dumped(dump: &str, frame: &str) -> u64 {
    let count = |group: &str| group.split_once(" threads:\n").map_or(1, |(count, _)| count.parse().unwrap());
    dump.split("\n\n").filter(|group| group.contains(frame)).map(count).sum()
}

fn assert_own_callers(jvm: &Running, engine: &str, seconds: f64) {
    let stacks = Recording::of_work(jvm, &format!("--java {engine} -F 3000"), seconds).stacks;
    let below = format!(r"{ON_CARRIER};[^;]*Continuation\.enter_.*lambda\$serve[^;]*;[^;]*;[^;]*lambda\$main[^;]*");
    let [a, b] = ["A", "B"].map(|route| format!(r"(;Virtual\.route{route}_\[j\]){{61}};Virtual\.work{route}"));
    stacks.only(r"Virtual\.work").assert_share(&format!("{below}({a}|{b})"), 99.0..);
    assert_eq!(stacks.only(r"(route|work)A.*(route|work)B|(route|work)B.*(route|work)A").0, "");
    assert_eq!(
        stacks.only(r"(;Virtual\.route._\[j\]){62};(Virtual|java)|Continuation\.enter_.*Continuation\.enter_").0,
        ""
    );
}

#[test]
fn a_mounted_thread_has_all_its_own_callers_and_no_other_s() {
    let _machine = alone();
    if !has_root() {
        return;
    }
    for_each_heap(|jdk, flags| {
        // Otherwise an instruction can be credited to a copy of its method that is inlined into it, one frame deeper.
        let flags = &format!("{flags} -XX:MaxRecursiveInlineLevel=0 -XX:C1MaxRecursiveInlineLevel=0");
        // These collections free replaced code within milliseconds. Samples that are read later are rightly truncated there.
        let jvm = start_with_garbage(jdk, &format!("{flags} -XX:-MethodFlushing"), "thaw");
        // A stale reference takes many of ZGC's cycles to come about.
        let seconds = if flags.contains("ZGC") { 3.0 } else { 0.7 };
        // The agent's signal is not sent for a sample in the kernel.
        for engine in ["vm", "asgct --capture perf --user-only"] {
            assert_own_callers(&jvm, engine, seconds);
        }
    });
}

#[test]
fn perf_s_copy_marks_what_is_frozen_and_names_the_cure() {
    let _machine = shared();
    let recording = Recording::of_work(&start(21, "", "thaw"), "--capture perf -F 1000", 0.3);
    recording
        .stacks
        .only(r"Virtual\.work")
        .assert_share(r"Continuation\.run_\[j\];\[truncated\];Virtual\.route", 90.0..);
    recording.assert_says("pass `--capture bpf`");
}

#[test]
fn a_starved_pool_is_in_wall_and_in_the_dump() {
    let _machine = alone();
    for_each_heap(|jdk, flags| {
        let jvm = &start_with_garbage(jdk, flags, "pool");
        let recording = Recording::attach(jvm.pid(), "-e wall -d 3");
        let stacks = recording.stacks.only(r"Virtual\.query");
        assert_near(stacks.weight(""), 20.0 * 1e6 * recording.count("seconds"), 0.1);
        stacks.assert_share(&format!(r"^java;{UNMOUNTED}.*awaitConnection.*Semaphore\.acquire.*yield0"), 87.0..=93.0);
        // A dump is no instant, so the two threads that have a connection can both be met before and after they change places.
        let dumps = [(); 4].map(|()| dump(jvm));
        let mean = |frame| dumps.iter().map(|dump| dumped(dump, frame)).sum::<u64>() as f64 / dumps.len() as f64;
        assert!((19.0..=21.0).contains(&mean("Virtual.query")), "{}", dumps[0]);
        assert!((17.0..=19.0).contains(&mean("Virtual.awaitConnection")), "{}", dumps[0]);
    });
}

#[test]
fn the_dump_has_the_threads_and_the_frames_that_the_jdk_s_own_has() {
    let _machine = shared();
    for (jdk, flags) in [(21, ""), (25, "-XX:+UseZGC"), (27, "")].into_iter().filter(|(jdk, _)| has_jdk(*jdk)) {
        let (jvm, scratch) = (start(jdk, flags, "still"), Scratch::default());
        scratch.run(&stackweave(&format!("jcmd {} Thread.dump_to_file {}", jvm.pid(), scratch.path("own").display())));
        let ours = scratch.run(&stackweave(&format!("dump --threads --lines -p {}", jvm.pid()))).stdout();
        let theirs = scratch.read("own");
        let threads = theirs.split("\n\n").filter(|thread| thread.contains("\" virtual"));
        let mut compared = 0;
        for (heading, frames) in threads.filter_map(|thread| thread.trim().split_once('\n')) {
            let (id, rest) = heading.split_once(" \"").unwrap();
            let name =
                rest.split_once('"').map(|(name, _)| if name.is_empty() { "virtual thread" } else { name }).unwrap();
            let group = ours.split("\n\n").find(|group| group.contains(&format!("\"{name} {id}\"")));
            let mut own = group.unwrap_or_else(|| panic!("no {heading}: {ours}")).lines();
            // Ours has the frames that the JDK hides too. Its own are as in `at java.base/a.B.c(B.java:7)`.
            for (method, place) in frames.lines().filter_map(|frame| frame.trim_end_matches(')').split_once('(')) {
                let method = method.rsplit([' ', '/']).next().unwrap();
                let wanted =
                    if place.contains(':') { format!("{method} {place}_[j]") } else { format!("{method}_[j]") };
                assert!(
                    method.starts_with("0x") || own.any(|frame| frame.trim() == wanted),
                    "no {wanted} in {heading}: {ours}"
                );
            }
            compared += 1;
        }
        assert_eq!(compared, 9, "{theirs}");
        assert_eq!(dumped(&ours, "Virtual.lambda$") + dumped(&ours, "[truncated]"), 9, "{ours}");
    }
}

#[test]
fn a_crowd_is_one_entry_of_the_dump_and_is_sampled_without_bias() {
    let _machine = shared();
    let jvm = Scratch::default().ready(&java(25, "Virtual many 600"));
    assert!(dump(&jvm).contains("\n100000 threads:\n"));
    let recording = Recording::attach(jvm.pid(), "-e offcpu -d 3 --threads");
    assert_near(recording.stacks.weight(UNMOUNTED), 1e5 * 1e6 * recording.count("seconds"), 0.1);
    recording.assert_says("at random");
    assert!(recording.stacks.0.lines().count() < 2100);
}

#[test]
fn the_forks_of_scopes_and_the_few_after_a_burst_add_up_to_their_lives() {
    let _machine = alone();
    let threads = |jvm: &Running, frame: &str| {
        let recording = Recording::attach(jvm.pid(), "-e offcpu -d 3");
        recording.stacks.weight(frame) / 1e6 / recording.count("seconds")
    };
    let scopes = |case: &str| Scratch::default().ready(&java(21, &format!("--enable-preview -Xmx200m Scopes {case}")));
    assert_near(threads(&scopes("brief"), r"Scopes\.brief"), 2.0, 0.3);
    assert_near(threads(&start(25, "", "burst"), "descendToPark"), 20.0, 0.1);
    let tree = scopes("tree");
    assert_near(threads(&tree, r"Scopes\.leaf"), 1024.0, 0.3);
    assert_eq!(dumped(&dump(&tree), "Scopes.leaf"), 1024);
}

#[test]
fn threads_that_the_jdk_does_not_list_are_counted_and_a_filter_says_what_it_drops() {
    let _machine = shared();
    let jvm = start(21, "-Djdk.trackAllThreads=false", "still");
    let recording = Recording::attach(jvm.pid(), "-e wall -d 1");
    assert_near(recording.stacks.weight(r"\[virtual threads\];\[truncated\]$"), 4e6 * recording.count("seconds"), 0.1);
    recording.assert_says("trackAllThreads");
    assert_eq!(dumped(&dump(&jvm), "[truncated]\n    [virtual threads]"), 4);
    let filtered = Recording::attach(jvm.pid(), "-e offcpu --min-block 1ms -d 0.3");
    filtered.stacks.assert_share("virtual threads", ..=0.0);
    filtered.assert_says("--min-block leaves out");
}

#[test]
fn waits_for_locks_count_whether_they_unmount_or_pin() {
    let _machine = alone();
    for jdk in [21, 25, 27].into_iter().filter(|jdk| has_jdk(*jdk) && has_root()) {
        let (jvm, scratch) = (start(jdk, "-Djdk.virtualThreadScheduler.parallelism=6", "locks"), Scratch::default());
        scratch.run(&stackweave(&format!("record -e lock -e wall -d 2 -o %e.folded -p {}", jvm.pid())));
        let [lock, wall] = ["lock.folded", "wall.folded"].map(|file| Stacks(scratch.read(file)));
        // Of the three threads at each lock, two wait.
        assert_near(
            lock.weight(r"\[virtual threads\];.*takeLock.*;java\.util\.concurrent\.locks\.ReentrantLock$"),
            4e6,
            0.15,
        );
        assert_near(lock.weight(r"\[virtual threads\];.*enterMonitor_\[j\];java\.lang\.Object$"), 4e6, 0.15);
        assert_near(wall.weight("enterMonitor"), 6e6, 0.1);
        let pinned = if jdk < 24 { 97.0..=100.0 } else { 0.0..=3.0 };
        lock.only("enterMonitor").assert_share(r"\[pinned\]", pinned.clone());
        // Between its turns a thread spins, and is not blocked.
        let blocked = if jdk < 24 { "enterMonitor.*futex_wait" } else { "enterMonitor" };
        wall.only(blocked).assert_share(r"enterSpecial_\[j\];\[pinned\];[^;]*Continuation\.enter_", pinned);
        wall.only("takeLock").assert_share(r"\[pinned\]", ..3.0);
    }
}

#[test]
fn a_server_s_handlers_reach_their_root_and_its_starved_pool_is_found() {
    let _machine = alone();
    if !has_root() {
        return;
    }
    let (server, scratch) = (Scratch::default().ready(&java(25, "Store")), Scratch::default());
    under_loads(&server, 12, || {
        for engine in ["vm", "asgct"] {
            let stacks = Recording::of_work(&server, &format!("--java {engine} -F 2000 --threads"), 3.0).stacks;
            let handlers = stacks.only(r"Store\.(doGet|render)");
            handlers.assert_share(&format!(r"{ON_CARRIER};.*SocketProcessorBase\.run.*Store\.doGet"), 98.0..);
            handlers.assert_share(
                r"^java;\[ForkJoinPool-1-worker-\d+ tid=\d+\];\[http-nio-[^;]*-virt-(\d+ #\d+|\*)\];",
                95.0..,
            );
        }
        scratch.run(&stackweave(&format!("record -e wall -d 1.5 -o wall.pb.gz -p {}", server.pid())));
    });
    let wall = Stacks(scratch.run(&stackweave("convert --threads wall.pb.gz")).stdout()).only(r"Store\.doGet");
    wall.assert_share(&format!(r"^java;\[http-nio-[^;]*\];{UNMOUNTED}.*Store\.awaitConnection"), 60.0..);
}

#[test]
fn a_dump_has_every_thread_though_their_table_is_moved_while_it_is_read() {
    let _machine = shared();
    for flags in ["-XX:+UseZGC", "-XX:+UseShenandoahGC"] {
        let jvm = start_with_garbage(25, flags, "crowd");
        for _ in 0..6 {
            assert_eq!(dumped(&dump(&jvm), "Virtual.lambda$"), 6000, "{flags}");
        }
    }
}

#[test]
fn a_leak_on_a_virtual_thread_is_no_wait_that_pins_its_carrier() {
    let _machine = shared();
    let example = stackweave_tests::tools::checkout().join("examples/Outage.java");
    let jvm = Scratch::default().ready(&java(21, &example.display().to_string()));
    let recording = Recording::of_work(&jvm, "-e nativemem --live", 0.5);
    recording.stacks.only(r"Outage\.compress").assert_share(r"\[pinned\]", ..=0.0);
    recording.assert_says("has got the agent");
}

#[test]
fn the_recording_that_brings_the_agent_tells_its_lasting_cost() {
    let _machine = shared();
    let jvm = start(21, "", "still");
    let is_told = || Recording::attach(jvm.pid(), "-e alloc -d 0.1").run.stderr().contains("has got the agent");
    assert_eq!([is_told(), is_told()], [true, false]);
}
