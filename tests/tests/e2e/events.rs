//! All but the CPU: waits, allocation, locks, perf's events, and the commands that look at one moment.

use stackweave_tests::process::{Running, Scratch};
use stackweave_tests::recording::{Recording, Stacks};
use stackweave_tests::tools::{JDKS, all_jdks, has_root, java, node, stackweave, words, workload};

use crate::{alone, by_turns, shared};

#[track_caller]
pub fn assert_near(value: f64, expected: f64, tolerance: f64) {
    assert!((value / expected - 1.0).abs() <= tolerance, "{value} is not within {tolerance} of {expected}");
}

#[test]
fn waits_have_their_true_lengths_and_add_up_to_the_duration() {
    let _machine = alone();
    let jvms = JDKS.map(|jdk| {
        (java(jdk, "Known blocked 600"), ["sleep60", "park30", "monitor10.*ObjectMonitor"], Some("parkForever"))
    });
    let in_c = (
        words(&format!("{} blocked 600", workload("waits"))),
        ["main;sleep60", "main;poll30", "main;sleep10"],
        Some("wait_forever"),
    );
    let in_node = (node(22, &format!("{} 600", workload("waits.js"))), ["sleep60 /", "sleep30 /", "sleep10 /"], None);
    let check = |((target, split, forever), capture): ((Running, [&str; 3], Option<&str>), &str)| {
        let (scratch, record) =
            (Scratch::default(), format!("record {capture} -p {} -d 15 -e offcpu -e wall -o %e.folded", target.pid()));
        // Seven sidecars that read their symbols at once would keep the targets from their CPUs, and lengthen the waits.
        scratch.run(&[words("nice -n 15"), stackweave(&record)].concat());
        for stacks in ["offcpu.folded", "wall.folded"].map(|file| Stacks(scratch.read(file))) {
            stacks.assert_split(split);
            assert_near(stacks.weight(&format!("{}|monitor10", split.join("|"))), 15e6, 0.05);
            stacks.only(split[0]).assert_share(r"schedule_\[k\]", 95.0..);
            forever.into_iter().for_each(|frame| assert_near(stacks.weight(frame), 15e6, 0.05));
        }
    };
    if has_root() {
        let start = |(line, split, forever): (Vec<String>, _, _)| (Scratch::default().ready(&line), split, forever);
        let cases: Vec<_> = by_turns(jvms.into_iter().chain([in_c, in_node]).map(start)).collect();
        std::thread::scope(|scope| cases.into_iter().for_each(|case| _ = scope.spawn(|| check(case))));
    }
}

#[test]
fn frequent_switches_are_sampled_and_filters_choose_among_waits() {
    let _machine = alone();
    if has_root() {
        let scratch = Scratch::default();
        let script = format!("TIMEFORMAT=$'cpu %U\\ncpu %S'; time taskset -c 0 {} switches 2", workload("waits"));
        let recording = Recording::launch("-e offcpu", vec!["bash".into(), "-c".into(), script]);
        let worked: f64 =
            recording.run.stderr().lines().filter_map(|line| line.strip_prefix("cpu ")?.parse::<f64>().ok()).sum();
        // Two threads for two seconds, less their time on the CPU.
        assert_near(recording.stacks.weight(";pass;"), (4.0 - worked) * 1e6, 0.1);
        recording.assert_says("was frequent");
        let calm = scratch.ready(&words(&format!("{} blocked 600", workload("waits"))));
        let weights = |flags| {
            ["sleep60", "sleep10"].map({
                let stacks = Recording::attach(calm.pid(), &format!("-e offcpu -d 0.6 {flags}")).stacks;
                move |frame| stacks.weight(frame) > 5000.0
            })
        };
        assert_eq!(
            ["--min-block 20ms", "--state interruptible", "--state uninterruptible,preempted"].map(weights),
            [[true, false], [true, true], [false, false]]
        );
    }
}

#[test]
fn locks_are_weighed_by_their_waits_with_their_class_as_the_leaf() {
    let _machine = alone();
    let check = |jdk| {
        let record = |arguments| {
            let jvm = Scratch::default().ready(&java(jdk, arguments));
            Recording::attach(jvm.pid(), "-e lock -d 3").stacks
        };
        assert_near(record("Known blocked 600").weight(r"Known\.monitor10_\[j\];java\.lang\.Object$"), 3e5, 0.2);
        assert_near(
            record("Events locks 600").weight(r"Events\.contend.*;java\.util\.concurrent\.locks\.ReentrantLock$"),
            1.5e6,
            0.2,
        );
    };
    std::thread::scope(|scope| {
        [8, 25].into_iter().filter(|_| has_root()).for_each(|jdk| _ = scope.spawn(move || check(jdk)))
    });
}

#[test]
fn allocated_bytes_are_counted_and_live_tells_a_leak_from_garbage() {
    let _machine = shared();
    for jdk in [11, 17, 21, 25] {
        assert_near(
            Recording::launch("-e alloc", java(jdk, "Events alloc 0"))
                .stacks
                .weight(r"Events\.garbage_\[j\];byte\[\]$"),
            4096.0 * 1048576.0,
            0.1,
        );
        let live = Recording::launch("-e alloc --live -c 64k", java(jdk, "-Xmn8m Events leak 0")).stacks;
        assert_near(live.weight(r"Events\.leak_\[j\];long\[\]$"), 128.0 * 1048576.0, 0.1);
        live.assert_share("garbage", ..1.0);
        Recording::launch("-e alloc --live -c 64k", java(jdk, "Events alloc 0")).stacks.assert_share("garbage", ..1.0);
    }
    let scratch = Scratch::default();
    scratch.refuses(&[stackweave("record -e alloc -o - --"), java(8, "Events alloc 0")].concat(), "needs JDK 11");
    scratch.refuses(&[stackweave("record -e lock -o - --"), node(22, "-v")].concat(), "need a JVM");
}

#[test]
fn faults_switches_and_tracepoints_carry_java_frames() {
    let _machine = shared();
    for jdk in [8, 25].into_iter().filter(|_| has_root()) {
        let scratch = Scratch::default();
        let jvm = scratch.ready(&java(jdk, "Events select 600"));
        let events = "-e context-switches -e syscalls:sys_enter_epoll_wait";
        scratch.run(&stackweave(&format!("record -p {} -d 1 {events} -o %e.folded -o all.pb.gz", jvm.pid())));
        for event in ["context-switches", "syscalls:sys_enter_epoll_wait"] {
            let stacks = Stacks(scratch.read(&format!("{event}.folded")));
            assert!(stacks.weight(r"Events\.main_\[j\];Events\.select.*epoll_wait") > 100.0, "{}", stacks.0);
            assert_eq!(scratch.run(&stackweave(&format!("convert all.pb.gz -e {event}"))).stdout(), stacks.0);
        }
        assert_eq!(
            Recording::attach(jvm.pid(), "-d 0.3 -e syscalls:sys_enter_epoll_wait --filter timeout>1000")
                .stacks
                .weight(""),
            0.0
        );
        scratch.refuses(&stackweave("record -e syscalls:sys_enter_read --filter colour>1 -- true"), "fd, buf, count");
        // It has to live until its samples are read, which takes long on a busy machine.
        let faulting = scratch.ready(&java(jdk, "Events faults 600"));
        let faults = Recording::of_work(&faulting, "-e page-faults", 0.5).stacks;
        assert!(faults.weight(r"Events\.main.*Events\.touch") > 1000.0, "{}", faults.0);
    }
}

#[test]
fn dump_agrees_with_jstack_and_works_on_a_stopped_jvm() {
    let _machine = shared();
    for jdk in all_jdks() {
        let scratch = Scratch::default();
        let mut jvm = scratch.ready(&java(jdk, if jdk == 17 { "Known threads 600" } else { "Known blocked 600" }));
        let dump = |jvm: &stackweave_tests::process::Running| {
            scratch.run(&stackweave(&format!("dump --lines -p {}", jvm.pid()))).stdout()
        };
        scratch.write("jstack", scratch.run(&stackweave(&format!("jcmd {} Thread.print", jvm.pid()))).stdout());
        let (ours, theirs) =
            (dump(&jvm), Stacks(scratch.run(&stackweave("convert --threads --lines jstack")).stdout()));
        for (thread, mark) in [
            ("parked-0", "parkForever"),
            ("Finalizer", "\"Finalizer\""),
            ("Reference Handler", "\"Reference Handler\""),
        ] {
            let block =
                ours.split("\n\n").find(|block| block.contains(mark)).unwrap_or_else(|| panic!("no {mark}: {ours}"));
            // jstack leaves out lambdas' classes, and the frame that only binds scoped values.
            let shown =
                block.lines().rev().map(str::trim).filter(|line| line.ends_with("_[j]") && !line.contains("$$Lambda"));
            let expected = theirs.only(&format!(r"\[{thread} tid")).0;
            let expected =
                expected.rsplit_once(' ').unwrap().0.split(';').skip(2).filter(|frame| !frame.contains("$$Lambda"));
            assert_eq!(shown.collect::<Vec<_>>(), expected.collect::<Vec<_>>(), "JDK {jdk}");
        }
        assert!(
            jdk != 17 || ours.contains("2000 threads:") && ours.split("\n\n").nth(1).unwrap().contains("Known.split"),
            "{ours:.3000}"
        );
        jvm.signal(nix::sys::signal::Signal::SIGSTOP);
        assert!(dump(&jvm).contains("Known.parkForever"));
    }
}

#[test]
fn stat_list_and_top_print_what_they_measure() {
    let _machine = shared();
    let scratch = Scratch::default();
    let stat = scratch.run(&stackweave(&format!("stat -- {} 0.3", workload("known")))).stderr();
    let count = |name: &str| {
        stat.lines()
            .find(|line| line.contains(name))
            .unwrap()
            .split_whitespace()
            .next()
            .unwrap()
            .parse::<f64>()
            .unwrap()
    };
    assert!(
        count("task-clock") > 30.0 && count("task-clock") <= 1010.0 * count("elapsed") && count("page-faults") > 50.0,
        "{stat}"
    );
    let hidden = scratch.run(&stackweave("stat -e context-switches:u -- true")).stderr();
    assert!(hidden.contains("<not supported>"), "{hidden}");
    let list = scratch.run(&stackweave("list")).stdout();
    assert!(
        list.contains("offcpu")
            && list.contains("  page-faults\n")
            && (!has_root() || list.contains("sched:sched_switch"))
    );
    let known = scratch.ready(&words(&format!("{} 600", workload("known"))));
    let top = scratch.run(&stackweave(&format!("top -p {} -d 1 --interval 0.4 -F 1000", known.pid()))).stdout();
    assert!(top.matches("shop::step").count() >= 2 && !top.contains('\x1b'), "{top}");
}
