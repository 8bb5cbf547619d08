//! Native programs, other JIT compilers, and the command's manners.

use stackweave_tests::process::Scratch;
use stackweave_tests::recording::{OUTPUTS, Recording};
use stackweave_tests::tools::{stackweave, tool, words, workload};

use crate::{CAPTURES, shared};

#[test]
fn cpp_without_frame_pointers_reaches_main() {
    let _machine = shared();
    for capture in CAPTURES {
        let stacks =
            Recording::launch(&format!("{capture} -F 5000"), words(&format!("{} 2", workload("known")))).stacks;
        stacks.assert_share("^known;_start;.*;main(;|$)", 99.0..);
        stacks.assert_split(["main;shop::sixty;shop::spin<int>", "main;shop::thirty", "main;shop::ten"]);
        stacks.assert_share("shop::spin<int>;shop::step$", 50.0..);
    }
    Recording::launch("-F 1000 --lines", words(&format!("{} 0.3", workload("known"))))
        .stacks
        .assert_share(r"shop::step known\.cpp:1[123]$", 50.0..);
}

#[test]
fn a_walk_passes_musl_s_signal_frame_and_a_frame_that_goes_by_a_scratch_register() {
    let _machine = shared();
    let mut table = vec![("stacks-musl", "signal", ";main;.*;in_handler;descend;grind")];
    if cfg!(target_arch = "x86_64") {
        table.push(("stacks", "scratch", "^stacks;_start;.*;main;by_scratch_register;own_leaf"));
    }
    for (program, case, stack) in table {
        let target = Scratch::default().ready(&words(&format!("{} {case} 0", workload(program))));
        Recording::of_work(&target, "-F 500", 0.2).stacks.assert_share(stack, 100.0..);
    }
}

#[test]
fn a_signal_s_delivery_and_return_have_their_callers() {
    let _machine = shared();
    // A shared C library may have been stripped.
    for (program, signal_return) in [("stacks", "[^;]*"), ("stacks-static", "__restore_rt")] {
        let target = Scratch::default().ready(&words(&format!("{} storm 0", workload(program))));
        let stacks = Recording::of_work(&target, "-F 5000", 1.0).stacks;
        stacks.assert_share(";main;storm", 99.0..);
        stacks.assert_share("litter|;storm;on_storm", ..=0.0);
        stacks.only("on_storm").assert_share(&format!(";storm;syscall;{signal_return};on_storm"), 99.0..);
        stacks.assert_share(&format!(r";storm;syscall;{signal_return};entry_SYSCALL.*rt_sigreturn_\[k\]"), 1.0..);
    }
}

#[test]
fn stripped_symbols_are_found_wherever_they_are_kept() {
    let _machine = shared();
    let scratch = Scratch::default();
    let script = format!(
        "set -e; objcopy --only-keep-debug {0} known.debug; objcopy -S {0} bare; objcopy --add-gnu-debuglink=known.debug bare linked
         id=$(readelf -n bare | sed -n 's/.*Build ID: //p'); mkdir -p ids/.build-id/${{id:0:2}} mirror$PWD; cp known.debug ids/.build-id/${{id:0:2}}/${{id:2}}.debug
         objcopy -g known.debug mini; xz mini; objcopy --add-section .gnu_debugdata=mini.xz bare embedded; cp {0} mirror$PWD/bare; cp {0} deleted",
        workload("known")
    );
    scratch.run(&["bash".into(), "-c".into(), script]);
    for (program, flags, leaf) in [
        ("linked", "", "shop::step"),
        ("bare", "--debug-dir ids", "shop::step"),
        ("bare", "--symfs mirror", "shop::step"),
        ("embedded", "", "shop::spin<int>"),
        ("bare", "", r"\[bare\]"),
    ] {
        let run = scratch.run(&stackweave(&format!("record {OUTPUTS} -F 1000 {flags} -- ./{program} 0.3")));
        Recording::from(&scratch, run).stacks.assert_share(&format!("_start;.*;{leaf}$"), 50.0..);
    }
    let running = scratch.ready(&words(&format!("{} 600", scratch.path("deleted").display())));
    std::fs::rename(scratch.path("bare"), scratch.path("deleted")).unwrap();
    Recording::of_work(&running, "-F 1000", 0.3).stacks.assert_share("main;shop::sixty", 40.0..);
}

#[test]
fn rust_the_vdso_the_plt_and_late_libraries_are_named() {
    let _machine = shared();
    let scratch = Scratch::default();
    // Some CPUs never take an interrupt at a PLT's jump. A page fault there gives it time on all.
    let late = r#"#include <stdlib.h>
        #include <sys/mman.h>
        #include <time.h>
        __attribute__((aligned(4096))) void late(void) {
            struct timespec time;
            unsigned long entry;
            __asm__("lea labs@PLT(%%rip), %0" : "=r"(entry));
            for (int i = 0; i < 4000000; i++) {
                clock_gettime(CLOCK_MONOTONIC, &time);
                if (i % 100 == 0) madvise((void *) (entry & -4096), 4096, MADV_DONTNEED), time.tv_sec = labs(i);
            }
        }"#;
    scratch.write("late.c", late);
    let main = r#"unsafe extern "C" { fn dlopen(_: *const i8, _: i32) -> usize; fn dlsym(_: usize, _: *const i8) -> extern "C" fn(); }
        #[inline(never)] fn load() { unsafe { dlsym(dlopen(c"./late.so".as_ptr(), 1), c"late".as_ptr())() } } fn main() { load() }"#;
    scratch.write("app.rs", main);
    scratch.run(&words("cc -O1 -fno-builtin -shared -fPIC late.c -o late.so"));
    scratch.run(&words("rustc --edition 2024 app.rs"));
    let stacks =
        Recording::from(&scratch, scratch.run(&stackweave(&format!("record {OUTPUTS} -F 5000 -- ./app")))).stacks;
    stacks.assert_share("app::main;app::load;late", 90.0..);
    assert!(
        stacks.weight("late;labs@plt") > 0.0 && stacks.weight(r"late;clock_gettime;(\[vdso\]|.*clock_gettime)") > 0.0,
        "{}",
        stacks.0
    );
}

#[test]
fn python_s_trampolines_and_wasmtime_s_jitdump_need_no_code_of_their_own() {
    let _machine = shared();
    let run = |arguments: &str| {
        Recording::launch("-F 1000", words(&format!("{} {arguments}", tool("python/bin/python")))).stacks
    };
    let python = run(&format!("-X perf {} plain 1.5", workload("known.py")));
    python.assert_share(r"^python;_start;.*py::outer:[^;]*_\[j\];.*py::inner:", 80.0..);
    python.assert_share(r"\[truncated\]", ..10.0);
    run(&format!("{} wasm 1", workload("known.py")))
        .only("spin")
        .assert_share(r"^python;_start;.*outer[^;]*_\[j\];[^;]*spin[^;]*_\[j\]", 90.0..);
}

#[test]
fn what_cannot_work_is_refused_before_the_command_runs() {
    let _machine = shared();
    let scratch = Scratch::default();
    for (flags, cause) in [
        ("-o missing/a.svg", "cannot write missing/a.svg"),
        ("-o a.png", "cannot tell a format"),
        ("--summary .", "it is a directory"),
        ("-e page-fualts", "the nearest is `page-faults`"),
        ("-F 900000", "the limit here is"),
        ("-d soon", "expected a time"),
        ("--live", "applies only to -e alloc"),
        ("-e cpu -e offcpu -o a.folded", "can hold only one event"),
        ("--every 1 -o a.svg", "would overwrite"),
        ("--include (", "regex parse error"),
        ("--push localhost", "takes an http or https URL"),
    ] {
        scratch.refuses(&stackweave(&format!("record {flags} -- touch ran")), cause);
    }
    scratch.refuses(&stackweave("record -- no-such-command"), "command not found");
    scratch.refuses(&stackweave("record -- ./no-such-command"), "no such file");
    assert_eq!(scratch.names(), Vec::<String>::new());
    let mut run = scratch.start(&[stackweave("record -- sh -c"), vec!["echo out; exit 7".into()]].concat());
    assert_eq!((run.wait().code(), run.stdout().as_str()), (Some(7), "out\n"));
    assert!(matches!(&scratch.names()[..], [only] if only.starts_with("stackweave-") && only.ends_with(".html")));
}

#[test]
fn code_that_has_been_moved_into_anonymous_pages_keeps_its_names() {
    let _machine = shared();
    let (scratch, line) = (Scratch::default(), words(&format!("{} pages 600", workload("moved"))));
    let attached = Recording::of_work(&scratch.ready(&line), "-F 1000", 0.2);
    let mut launch = scratch.ready(&[stackweave(&format!("record {OUTPUTS} -F 1000 --")), line].concat());
    launch.wait_for_work(0.2);
    launch.signal(nix::sys::signal::Signal::SIGTERM);
    launch.wait();
    for recording in [attached, Recording::from(&scratch, launch)] {
        recording.stacks.assert_share("^moved;_start;.*;main;move_and_spin;in_moved_page", 90.0..);
    }
}
