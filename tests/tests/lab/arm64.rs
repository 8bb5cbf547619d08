//! Every runtime and every way of capture on aarch64, with signed return addresses.

use stackweave_tests::neighbours;
use stackweave_tests::process::{Running, Scratch, wait_for};
use stackweave_tests::recording::{Recording, Stacks};
use stackweave_tests::tools::{java, node, python, stackweave, words, workload};

use crate::{CPP_SPLIT, JAVA_SPLIT, SPLITTING_JVM, in_guest, program, start};

const ENGINES: [&str; 2] = ["--java vm", "--java asgct"];
const CAPTURES: [&str; 2] = ["--capture bpf", "--capture perf"];
const JDKS: [u32; 2] = [21, 25];

fn record(target: &Running, flags: &str, seconds: f64) -> Stacks {
    Recording::of_work(target, &format!("-F 499 {flags}"), seconds).stacks
}

/// Those of the main thread, by each engine on each JDK.
fn for_each_engine(arguments: &str, hertz: u32, seconds: f64, check: impl Fn(&Stacks)) {
    for (jdk, capture) in JDKS.into_iter().zip(CAPTURES) {
        let jvm = start(java(jdk, &format!("{arguments} 6000")));
        jvm.wait_for_work(5.0);
        for engine in ENGINES {
            let stacks = Recording::of_work(&jvm, &format!("-F {hertz} {engine} {capture} --threads"), seconds)
                .stacks
                .only(r"^java;\[main tid");
            println!("JDK {jdk}, {engine}: {:.2}% of {} are cut", stacks.share("truncated").abs(), stacks.weight(""));
            check(&stacks);
        }
    }
}

fn dump(flags: &str) -> String {
    Scratch::default().run(&stackweave(&format!("dump {flags}"))).stdout()
}

#[test]
fn java_has_its_shares() {
    for_each_engine(SPLITTING_JVM, 499, 8.0, |stacks| {
        stacks.assert_split(JAVA_SPLIT);
        stacks.only("sixty").assert_share(r"Known\.main_\[j\];.*Known\.split_\[j\];Known\.sixty", 99.0..);
    });
}

#[test]
fn java_and_the_kernel_are_in_one_stack() {
    for_each_engine("Known kernel", 499, 2.0, |stacks| {
        stacks.assert_share(r"Known\.main.*Known\.readZero_\[j\];.*readBytes;.*vfs_read_\[k\]", 15.0..);
    });
}

#[test]
fn a_function_of_the_kernel_that_has_no_frame_has_its_caller() {
    in_guest();
    let stacks = Recording::launch("-F 499", words("dd if=/dev/zero of=/dev/null bs=1M count=2000")).stacks;
    // Under a fault or an interrupt, the link register is no longer this function's.
    stacks.only(r"clear_user_\[k\]$").assert_share(r"vfs_read_\[k\];read_zero_\[k\];__arch_clear_user", 99.0..);
    stacks.assert_share(r"read_zero_\[k\];read_zero", ..=0.0);
}

#[test]
fn stubs_are_whole() {
    for_each_engine("Known stubs", 499, 6.0, |stacks| stacks.assert_share(r"Known\.main", 99.0..));
}

#[test]
fn intrinsics_that_the_interpreter_calls_have_their_callers() {
    for_each_engine("-Xint Known intrinsics", 499, 4.0, |stacks| {
        stacks.assert_share(r"Known\.main.*Known\.intrinsics", 98.0..);
    });
}

#[test]
fn javac_is_whole_and_the_engines_agree() {
    // Under emulation AsyncGetCallTrace takes milliseconds, and at a higher rate the agent would leave walks out.
    for_each_engine("Compile", 99, 60.0, |stacks| stacks.assert_share(r"Compile\.main", 99.0..));
    let jvm = start(java(21, "Compile 6000"));
    let recording = Recording::of_work(&jvm, "--java asgct -F 99 --cross-check", 90.0);
    let (compared, agreed) = (recording.count("cross_check/compared"), recording.count("cross_check/agreed"));
    println!("{agreed} of {compared} agree");
    assert!(compared > 500.0 && agreed >= 0.995 * compared, "{agreed} of {compared}");
}

#[test]
fn a_library_may_put_our_handler_back_without_its_flags() {
    in_guest();
    neighbours::launch(21, "--java asgct -F 499", "restored", 8.0).assert_says("walked from outside");
}

#[test]
fn native_frames_stand_between_java_s() {
    let stacks = record(&start(java(21, "Known jni 6000")), "--java vm", 4.0).only(r"Known\.callback");
    stacks
        .assert_share(r"Known\.main.*nativeOuter_\[j\];Java_Known_nativeOuter;native_middle;.*Known\.callback", 98.0..);
}

#[test]
fn a_jvm_that_signs_its_return_addresses_is_whole() {
    let jvm = start(java(25, "-XX:UseBranchProtection=pac-ret Known stubs 6000"));
    record(&jvm, "--java vm --threads", 8.0).only(r"^java;\[main tid").assert_share(r"Known\.main", 99.0..);
}

/// QEMU lets a load-acquire pass an earlier store-release (`trans_STLR` and `trans_LDAR` in its translate-a64.c), which
/// the architecture forbids. Across two of its CPUs, the scheduler of virtual threads then loses wake-ups for good.
fn start_on_one_cpu(jdk: u32, arguments: &str) -> Running {
    start([words("taskset 1"), java(jdk, &format!("-XX:ActiveProcessorCount=2 {arguments}"))].concat())
}

#[test]
fn virtual_threads_have_their_own_callers_mounted_or_not() {
    for (jdk, collector) in [(21, "G1"), (21, "Z"), (25, "Z"), (25, "Shenandoah")] {
        // A batch is cut at code that has taken the place of other code, and a batch is over 1% of these samples.
        let flags = format!("-XX:+Use{collector}GC -XX:-MethodFlushing -Xmx128m -Dknown.garbage=true");
        let jvm = start_on_one_cpu(jdk, &format!("{flags} Virtual thaw 6000"));
        jvm.wait_for_work(5.0);
        for engine in ENGINES {
            let [a, b] = ["A", "B"].map(|route| format!(r"(;Virtual\.route{route}_\[j\]){{61}};Virtual\.work{route}"));
            let whole = format!(r"ForkJoinWorkerThread\.run.*Continuation\.enter_.*lambda\$main[^;]*({a}|{b})");
            let Recording { stacks, run, .. } = Recording::of_work(&jvm, &format!("-F 199 {engine}"), 40.0);
            println!("JDK {jdk}, {collector}, {engine}");
            let threads = || dump(&format!("-p {}", jvm.pid()));
            assert!(stacks.weight(r"Virtual\.work") > 0.0, "{jvm}\n{run}{}\n{}", stacks.heaviest(), threads());
            stacks.only(r"Virtual\.work").assert_share(&whole, 99.0..);
            stacks.assert_share(r"(route|work)A.*(route|work)B|(route|work)B.*(route|work)A", ..=0.0);
            // As a stale link register would give at a safepoint's poll.
            stacks.assert_share(r"Virtual\.work.*Virtual\.route", ..=0.0);
        }
    }
    let jvm = start_on_one_cpu(25, "-Xmx128m Virtual still 6000");
    wait_for("the parked ones", || {
        dump(&format!("-p {}", jvm.pid())).contains("Virtual.descendToPark_[j]").then_some(())
    });
}

#[test]
fn node_has_its_shares_and_reaches_the_kernel() {
    let known = |case| node(20, &format!("{} {case} 6000", workload("known.js")));
    let script = start(known("split"));
    script.wait_for_work(2.0);
    for capture in CAPTURES {
        let stacks = record(&script, capture, 8.0);
        stacks.assert_split([";sixty <eval>", ";thirty <eval>", ";ten <eval>"]);
        stacks.only(";sixty ").assert_share(r"^node;_start;.*known\.js:\d+_\[j\];sixty", 99.0..);
        stacks.assert_share("truncated", ..1.0);
    }
    drop(script);
    let stacks = record(&start(known("kernel")), "", 3.0).only("vfs_read.*read_zero");
    stacks.assert_share(r"_start;.*readZero /.*;uv_fs_read;.*vfs_read_\[k\]", 90.0..);
}

#[test]
fn go_has_its_shares_and_crosses_its_stacks() {
    const IN_MAIN: &str = r"^known-go[^;]*;runtime\.goexit;runtime\.main;main\.main";
    const INTO_C: &str = r"runtime\.cgocall;runtime\.asmcgocall";
    let stacks = record(&start(program("known-go", "split 6000")), "", 8.0);
    let in_c = format!(r"{IN_MAIN};main\.ten;main\._Cfunc_c_spin;{INTO_C};\[known-go\]");
    let [sixty, thirty] = ["sixty", "thirty"].map(|name| format!(r"{IN_MAIN};main\.{name};main\.spin"));
    stacks.assert_split([&sixty, &thirty, &in_c]);

    let stacks = record(&start(program("known-go-pie", "switches 6000")), "", 12.0);
    stacks.assert_share(r"\[truncated\]", ..1.0);
    let back = format!(
        r"main\._Cfunc_c_relay;{INTO_C};[^;]*;c_relay[^;]*;inCallback;crosscall2;runtime\.cgocallback;[^c]*(c[^_][^c]*)*main\.inCallback"
    );
    for (leaf, way) in [
        (r"main\.spin", format!(r"{IN_MAIN};[^;]*;{back};{back};main\.spin")),
        (";c_spin", format!(r"{IN_MAIN};[^;]*;{back};{back};main\._Cfunc_c_spin;{INTO_C};")),
        (r"runtime\.walltime", format!(r"{IN_MAIN}(;time\.Since|;main\.tellTime)?;time\.Now;")),
        (r"runtime\.copystack", r";runtime\.goexit;.*runtime\.morestack;runtime\.newstack".into()),
    ] {
        stacks.only(leaf).assert_share(&way, 95.0..);
    }
    let blocked = start(program("known-go", "blocked 6000"));
    wait_for("both to sleep", || {
        let dump = dump(&format!("-p {}", blocked.pid()));
        (dump.matches("main._Cfunc_sleep\n    main.sleepInC\n").count() == 2 && !dump.contains("truncated"))
            .then_some(())
    });
}

#[test]
fn python_has_its_shares_and_its_waits() {
    let known = |case| python(13, &format!("{} {case} 6000", workload("frames.py")));
    let way = |name| format!(r"^python;_start;.*;<module> [^;]*;split [^;]*;{name} [^;]*;spin ");
    let [sixty, thirty, ten] = ["sixty", "thirty", "ten"].map(way);
    let stacks = record(&start(known("split")), "", 8.0);
    stacks.assert_split([&sixty, &thirty, &ten]);
    stacks.assert_share("<module>", 99.0..);
    let blocked = start(known("blocked"));
    wait_for("both to sleep", || {
        (dump(&format!("-p {}", blocked.pid())).matches("\n    rest /").count() == 2).then_some(())
    });
}

#[test]
fn cpp_has_its_shares_by_the_clock_and_by_cycles() {
    let known = start(program("known", "6000"));
    for flags in CAPTURES.into_iter().chain(["-e cycles"]) {
        let stacks = record(&known, flags, 7.0);
        stacks.assert_share("^known;_start;.*;main(;|$)", 99.0..);
        stacks.assert_split(CPP_SPLIT);
    }
}

#[test]
fn signal_frames_and_plts_are_walked() {
    let stacks = record(&start(program("shapes", "")), "", 3.0);
    stacks.assert_share("^shapes;_start;[^;]*;[^;]*;main(;|$)", 99.0..);
    stacks
        .only("in_handler")
        .assert_share(r"main;(interrupted|sigprocmask.*);__kernel_rt_sigreturn;handler;in_handler", 99.0..);
    stacks.only("@plt").assert_share("main;caller;framed;labs@plt", 95.0..);
}

#[test]
fn a_signal_s_delivery_and_return_have_their_callers() {
    let target = start(program("stacks", "storm 0"));
    for capture in CAPTURES {
        let stacks = record(&target, capture, 20.0);
        stacks.assert_share(";main;storm", 99.0..);
        stacks.only("on_storm").assert_share(";storm;syscall;__kernel_rt_sigreturn;on_storm", 100.0..);
        stacks.assert_share("litter", ..=0.0);
    }
}

#[test]
fn threads_that_are_blocked_without_a_frame_have_their_callers() {
    let jvm = start(java(21, "-Dknown.threads=20 Known threads 6000"));
    for capture in CAPTURES {
        let stacks = Recording::attach(jvm.pid(), &format!("-e wall -d 3 {capture}")).stacks;
        stacks.assert_share("truncated", ..2.0);
        stacks.assert_share(r"Thread\.run_.*Known\.parkForever_\[j\];.*Unsafe\.park_.*schedule_\[k\]", 40.0..);
    }
}

#[test]
fn leaks_are_found_by_hooks_and_by_uprobes() {
    let jvm = start(java(21, "Troubles leak 6000"));
    // Left to itself the interval grows under emulation, and the samples would be too few for these bounds.
    let own = Recording::attach(jvm.pid(), "-e nativemem --live -c 128k -d 10").stacks.only(r"Troubles\.main");
    own.assert_share("stackweave_agent", ..=0.0);
    own.assert_share(r"leakDirect.*Unsafe.*;malloc$", 40.0..=60.0);
    own.assert_share(r"leakDeflater.*Deflater\.init.*;[mc]alloc$", 40.0..=60.0);
    drop(jvm);
    let leaks =
        |arguments| [words(&format!("env LD_LIBRARY_PATH={}", workload(""))), program("leaks", arguments)].concat();
    let launched = Recording::launch("-e nativemem --live", leaks("leak 5")).stacks;
    let probed = Recording::attach(start(leaks("leak 6000")).pid(), "-e nativemem --live -d 8").stacks;
    for stacks in [launched, probed] {
        stacks.assert_share("_start;.*;main;leakMalloc;malloc$", 10.0..=45.0);
        stacks.assert_share("truncated", ..1.0);
    }
}

#[test]
fn probes_count_each_call_with_its_callers() {
    in_guest();
    let stacks = Recording::launch("-e uprobe:leaks:shop::counted", program("leaks", "calls 400")).stacks;
    assert_eq!(["often;shop::counted$", "main;rarely;shop::counted$"].map(|of| stacks.weight(of)), [300.0, 100.0]);
    let stacks = Recording::launch("-e kprobe:read_zero", words("dd if=/dev/zero of=/dev/null count=200")).stacks;
    assert_eq!(stacks.weight(r"__libc_start_main;.*;vfs_read_\[k\];read_zero_\[k\]$"), 200.0, "{}", stacks.0);
}

#[test]
fn the_agent_samples_allocations_and_by_its_own_timers() {
    in_guest();
    Recording::launch("-e alloc", java(25, "Known gc 3")).stacks.assert_share(r"Known\.churnHeap", 80.0..);
    let (scratch, agent) =
        (Scratch::default(), stackweave_tests::tools::dist().join("lib/stackweave/libstackweave_agent.so"));
    let options = format!("-agentpath:{}=start,event=cpu,file=own.folded", agent.display());
    let forbidden = [program("no_perf", ""), java(21, &format!("{options} Known split 8"))].concat();
    scratch.run(&forbidden);
    Stacks(scratch.read("own.folded")).only("Known").assert_share(r"Known\.main.*Known\.sixty", 40.0..);
}

#[test]
fn musl_finds_all_that_the_agent_imports() {
    let agent = stackweave_tests::tools::dist().join("lib/stackweave/libstackweave_agent.so");
    assert!(crate::shell(&format!("/lib/ld-musl-aarch64.so.1 --list {}", agent.display())).contains("libc.so.6"));
}

#[test]
fn a_regular_expression_that_cpp_has_entered_has_its_callers() {
    let script =
        "console.log('ready'); for (const text = 'ab_cd '.repeat(5000);;) text.replace(/[a-z]+_(\\w+)/g, (all) => all)";
    let target = start([node(20, "-e"), vec![script.into()]].concat());
    target.wait_for_work(3.0);
    record(&target, "", 4.0).only(r"Execute;\[regexp\]").assert_share("^node;_start;", 95.0..);
}
