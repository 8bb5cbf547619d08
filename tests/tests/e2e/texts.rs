//! The text of other tools, as people have it.

use stackweave_tests::process::Scratch;
use stackweave_tests::recording::Stacks;
use stackweave_tests::tools::{has_root, java, stackweave, words, workload};

use crate::formats::{convert, fixture};
use crate::shared;

/// As it is, and as a paste leaves it.
#[track_caller]
fn assert_reads(text: &str, flags: &str, expected: &str) {
    let scratch = Scratch::default();
    let pasted: String = text.lines().flat_map(|line| [line.trim(), "\r\n"]).collect();
    for text in [text, &pasted] {
        scratch.write("input", text);
        let run = scratch.run(&stackweave(&format!("convert input {flags}")));
        assert_eq!(run.stdout(), expected, "{text}");
        assert!(!run.stderr().contains("skipped"), "{text}{run}");
    }
}

#[test]
fn five_files_that_are_easily_misread() {
    let _machine = shared();
    let nap = "Shop.nap_[j];java.lang.Thread.sleep_[j];java.lang.Thread.sleep0_[j]";
    for (name, flags, expected) in [
        ("bpftrace.txt", "", "main;load_table;parse_row 30\nmain;write_row 10\n"),
        ("fractions.folded", "", "app;parse 40\napp;parse;lex 45\napp;read 20\napp;write 140\n"),
        ("srcline.txt", "--lines", "spin;main spin.c:11;heavy spin.c:3 1\nspin;main spin.c:11;heavy spin.c:4 1\n"),
        ("unindented.txt", "", "java;Shop.main_[j] 1\njava;Shop.main_[j];writeBytes;vfs_write_[k] 1\n"),
        ("thread-info.txt", "", &format!("java;[truncated];{}{nap} 1\n", "Shop.descend_[j];".repeat(5))),
    ] {
        assert_reads(&fixture(name), flags, expected);
    }
}

#[test]
fn a_stack_map_has_any_keys_in_any_order() {
    let _machine = shared();
    let (kernel, user) =
        ("\n    vfs_read+1\n    entry_SYSCALL_64_after_hwframe+118\n", "\n    read+16\n    add+4\n    0x7f12ab\n");
    let stack = "[unknown];add;read;entry_SYSCALL_64_after_hwframe_[k];vfs_read_[k]";
    for (text, expected) in [
        (format!("@[{kernel}, {user}]: 5\n"), format!("{stack} 5\n")),
        (format!("@reads[{user}, {kernel}, bash]: 5\n"), format!("bash;{stack} 5\n")),
        (
            format!("@[bash, 41, {kernel}, {user}]: count 2, average 3, total 6\n@[idle, 0, , ]: 7\n"),
            format!("bash;41;{stack} 6\nidle;0 7\n"),
        ),
        (format!("@start[41]: 98237498237498\n@usecs[{kernel}, {user}]: 5\n"), format!("{stack} 5\n")),
        ("@[\n\t55d0c0 shop::run(int)+12 (/bin/shop)\n]: 2\n".into(), "shop::run 2\n".into()),
        (
            format!(
                "Sampling at 49 Hertz. Hit Ctrl-C to end.\n^C{kernel}    --{user}    -                bash (41)\n        5\n"
            ),
            format!("bash;{stack} 5\n"),
        ),
        ("  b'read'\n  b'main'\n    b'bash' [41]\n    3\n\nDetaching...\n".into(), "bash;main;read 3\n".into()),
    ] {
        assert_reads(&text, "", &expected);
    }
}

#[test]
fn every_maker_s_thread_dump_has_the_same_stack() {
    let _machine = shared();
    let frames = |start: &str| format!("{start}a.Shop.nap(Shop.java:2)\n{start}a.Shop.main(Shop.java:9)\n");
    let element =
        |method| format!(r#"{{"className":"a.Shop","methodName":"{method}","fileName":null,"lineNumber":2}}"#);
    let jstack = format!(
        "\"main\" #1 prio=5 os_prio=0 tid=0x7f nid=0x2a waiting on condition\n   java.lang.Thread.State: WAITING\n{}",
        frames("\tat ")
    );
    for text in [
        format!("{jstack}\n12:00 ERROR java.io.IOException\n\tat a.Other.fail(Other.java:1)\n"),
        jstack.lines().map(|line| format!("2026-03-01T10:00:00.5Z stdout F {line}\n")).collect(),
        format!("\"main\" - Thread t@1\n   java.lang.Thread.State: WAITING\n{}", frames("\tat ")),
        format!("\"main\" Id=1 WAITING on a.Lock@1 owned by \"new\" Id=2\n{}", frames("\tat ")),
        format!("\"main\" id=1 state=WAITING\n{}", frames("    at ")),
        format!("Name: main\nState: WAITING on a.Lock@1\nTotal blocked: 0  Total waited: 1\n\nStack trace: \n{}", frames("")),
        format!("Thread 1 (main):\n  State: WAITING\n  Blocked count: 0\n  Stack:\n{}", frames("    ")),
        "\"main\" #1 prio=5 tid=0x7f nid=0x2a\n   java.lang.Thread.State: WAITING\n   JavaThread state: _thread_blocked\n \
         - a.Shop.nap(long) @bci=0, line=2 (Compiled frame)\n - a.Shop.main(java.lang.String[]) @bci=3 (Interpreted frame)\n".into(),
        "3XMTHREADINFO      \"main\" J9VMThread:0x1, state:CW, prio=5\n3XMTHREADINFO3           Java callstack:\n\
         4XESTACKTRACE                at a/Shop.nap(Shop.java:2(Compiled Code))\n5XESTACKTRACE                   (entered lock: a/Lock@0x1)\n\
         4XESTACKTRACE                at a/Shop.main(Shop.java:9)\n".into(),
        format!(r#"{{"threads":[{{"threadName":"main","threadState":"WAITING","stackTrace":[{},{}]}}]}}"#, element("nap"), element("main")),
    ] {
        assert_reads(&text, "--state waiting", "java;a.Shop.main_[j];a.Shop.nap_[j] 1\n");
    }
}

#[test]
fn the_jdk_s_dumps_to_a_file_have_its_virtual_threads() {
    let _machine = shared();
    for jdk in [21, 25] {
        let scratch = Scratch::default();
        let jvm = scratch.ready(&java(jdk, "Virtual pool 600"));
        for format in ["plain", "json"] {
            let file = scratch.path(format).display().to_string();
            scratch.run(&stackweave(&format!("jcmd {} Thread.dump_to_file -format={format} {file}", jvm.pid())));
            let run = scratch.run(&stackweave(&format!("convert {format} --threads")));
            let (stacks, text) = (Stacks(run.stdout()), scratch.read(format));
            assert_eq!(stacks.weight(r"^java;\[main\];Virtual\.main_\[j\]"), 1.0, "{run}");
            let virtual_threads = text.matches("VirtualThread.run(").count() as f64;
            assert_eq!(
                stacks.weight(r"^java;\[[^;]* #\d+\];(\[virtual threads\];)?java.lang.VirtualThread.run_"),
                virtual_threads,
                "{run}"
            );
            assert!(virtual_threads > 0.0 && run.stderr().is_empty(), "{run}");
        }
    }
}

#[test]
fn perf_script_is_read_with_any_fields() {
    let _machine = shared();
    for mode in ["-g", ""].into_iter().filter(|_| has_root()) {
        let scratch = Scratch::default();
        scratch.run(&words(&format!(
            "perf record -N -e cpu-clock -F 500 --sample-cpu {mode} -- {} 0.2",
            workload("known")
        )));
        let count = scratch.run(&words("perf script -G -F tid")).stdout().lines().count() as f64;
        for fields in [
            "ip,sym",
            "comm,ip,sym",
            "tid,ip,sym,dso",
            "pid,tid,cpu,ip,sym,symoff",
            "time,ip,sym",
            "event,ip,sym",
            "period,ip,sym",
            "comm,time,event,ip,sym",
            "comm,pid,misc,time,period,ip,sym,dso",
            "comm,tid,ip,sym,srcline",
            "ip",
            "comm,ip,dso",
        ] {
            scratch.write("script", scratch.run(&words(&format!("perf script --no-inline -F {fields}"))).stdout());
            let run = scratch.run(&stackweave("convert script"));
            let stacks = Stacks(run.stdout());
            assert_eq!(
                (stacks.weight(""), run.stderr()),
                (count, String::new()),
                "{mode} {fields}: {:.600}",
                scratch.read("script")
            );
            assert!(!fields.contains("sym") || stacks.share("shop::spin[^;]*$") > 50.0, "{mode} {fields}: {run}");
            assert_eq!(stacks.share("^known;") > 90.0, fields.contains("comm"), "{mode} {fields}: {run}");
        }
    }
}

#[test]
fn a_name_that_reads_as_an_address_and_fields_after_a_frame_are_no_frames() {
    let _machine = shared();
    let sample = |rest| format!("              dd 18113 [000]  3061.403999: {rest}\n");
    assert_reads(&sample("syscalls:sys_enter_read: fd: 0x00000000, count: 0x00000200").repeat(2), "", "dd 2\n");
    assert_reads(&sample("cpu-clock:      7f12ab34cd56 read+0x10 (/lib/libc.so.6) insn: 0f 05"), "", "dd;read 1\n");
}

#[test]
fn a_source_line_with_no_file_is_no_sample() {
    let _machine = shared();
    let sample = "known 7 \n\t            e3aa dl_main\n  rtld.c:2356\n\t           1ab78 _dl_start_user\n  :0\n\n";
    assert_reads(&sample.repeat(2), "", "known;_dl_start_user;dl_main 2\n");
}

#[test]
fn a_file_that_is_mostly_something_else_is_refused() {
    let (_machine, scratch) = (shared(), Scratch::default());
    let noise = "this line is no part of any profile\n".repeat(40);
    for name in ["fractions.folded", "bpftrace.txt", "srcline.txt"] {
        scratch.write("input", fixture(name) + &noise);
        scratch.refuses(&stackweave("convert input"), "most of it is in no format that can be read");
    }
    scratch.write("input", "[11:16:33] Top 10 stacks with outstanding allocations:\n\t640 bytes in 5 allocations from stack\n\t\tmain+0x1f [leak]\n");
    scratch.refuses(&stackweave("convert input"), "no format that can be read");
    scratch.write("tenths", "a;b 0.5\n");
    scratch.write("whole", "a;c 2\n");
    assert_eq!(convert(&scratch, "whole tenths whole"), "a;b 5\na;c 40\n");
}
