//! Large inputs: a perf map of millions of lines, and 200 MB of folded text and of JFR.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::time::Instant;

use stackweave_tests::process::Scratch;
use stackweave_tests::recording::OUTPUTS;
use stackweave_tests::tools::{in_browser, java, stackweave, tool, words, workload};

use crate::costs::watch;
use crate::profilers::tell_peer;
use crate::slowdown::JDK;
use crate::table::compare;

pub fn large_map(rounds: usize) {
    let scratch = Scratch::default();
    let variants = [("500,000 lines", 500_000), ("5,000,000 lines", 5_000_000)];
    compare("A map with 50,000 live entries", ["CPU s", "MB"], &variants, rounds, |lines| {
        let target =
            scratch.ready(&words(&format!("{} -X perf {} plain 600", tool("python/bin/python"), workload("known.py"))));
        let (mut map, mut random) = (
            BufWriter::new(File::create(format!("/tmp/perf-{}.map", target.pid())).expect("a writable /tmp")),
            fastrand::Rng::with_seed(1),
        );
        for line in 0..*lines {
            writeln!(
                map,
                "{:x} {:x} JS:*function{line} /srv/app/lib/module.js:{line}:1",
                (1 << 40) + 512 * random.u64(..50_000),
                random.u64(64..512)
            )
            .expect("room");
        }
        drop(map);
        let (cpu, peak) =
            watch(&mut scratch.start(&stackweave(&format!("record {OUTPUTS} -d 0.3 -p {}", target.pid()))));
        [cpu, peak]
    });
}

/// 200,000 distinct stacks in no order, which branch like a call tree over 20,000 functions.
fn write_folded(scratch: &Scratch) {
    let (mut file, mut random) =
        (BufWriter::new(File::create(scratch.path("large.folded")).expect("room")), fastrand::Rng::with_seed(1));
    for _ in 0..200_000 {
        let mut function = 0u64;
        write!(file, "java").expect("room");
        for _ in 0..random.usize(14..30) {
            function = (function * 31 + 1 + u64::from(random.u8(1..).leading_zeros())) % 20_000;
            write!(file, ";com.example.shop.Service{}.handle{function}_[j]", function / 20).expect("room");
        }
        writeln!(file, " {}", random.u32(1..100)).expect("room");
    }
}

pub fn large_profile(rounds: usize) {
    let scratch = Scratch::default();
    write_folded(&scratch);
    let variants = [
        ("to HTML", stackweave("convert large.folded -o large.html")),
        ("to SVG", stackweave("convert large.folded -o large.svg")),
        (
            "async-profiler's converter",
            java(JDK, &format!("-jar {} large.folded peer.html", tool("jars/jfr-converter.jar"))),
        ),
    ];
    let size = std::fs::metadata(scratch.path("large.folded")).expect("it was written").len() / 1_000_000;
    compare(&format!("{size} MB of folded text"), ["s", "MB"], &variants, rounds, |line| {
        let start = Instant::now();
        let (_, peak) = watch(&mut scratch.start(line));
        [start.elapsed().as_secs_f64(), peak]
    });
    let browser = in_browser("main.js large.html");
    compare("Its page", ["s to draw", "s to zoom"], &[("Chromium", browser)], rounds, |line| {
        let run = scratch.run(line);
        [run.number_after("draw"), run.number_after("zoom")]
    });
}

/// Joins copies of a recording until they are so large. Each is made to start where the last has ended.
fn repeat_chunks(scratch: &Scratch, name: &str, size: usize) {
    let one = std::fs::read(scratch.path(name)).expect("it was recorded");
    let word = |bytes: &[u8], at: usize| u64::from_be_bytes(bytes[at..at + 8].try_into().expect("a header"));
    let mut all = Vec::new();
    for copy in 0..size.div_ceil(one.len()) as u64 {
        let mut rest = &one[..];
        while let Some((chunk, others)) = rest.get(8..16).and_then(|_| rest.split_at_checked(word(rest, 8) as usize)) {
            let start = word(chunk, 32) + copy * 30_000_000_000;
            all.extend([&chunk[..32], &start.to_be_bytes(), &chunk[40..]].concat());
            rest = others;
        }
    }
    scratch.write(name, all);
}

/// javac has many deep stacks, and the other many samples of few.
pub fn large_recording(rounds: usize) {
    let scratch = Scratch::default();
    for (name, workload, options) in
        [("javac", "Compile 600", "interval=500us"), ("split", "Busy 600", "interval=50us,alloc=1k")]
    {
        let jvm = scratch.ready(&java(JDK, workload));
        tell_peer(&scratch, &jvm, &format!("start,event=cpu,{options},file={}", scratch.path("large.jfr").display()));
        jvm.wait_for_work(15.0);
        tell_peer(&scratch, &jvm, "stop");
        drop(jvm);
        repeat_chunks(&scratch, "large.jfr", 200_000_000);
        let peer = java(JDK, &format!("-jar {} large.jfr peer.html", tool("jars/jfr-converter.jar")));
        let variants =
            [("to HTML", stackweave("convert large.jfr -e cpu -o large.html")), ("async-profiler's converter", peer)];
        compare(&format!("200 MB of JFR: {name}"), ["s", "MB"], &variants, rounds, |line| {
            let start = Instant::now();
            let (_, peak) = watch(&mut scratch.start(line));
            [start.elapsed().as_secs_f64(), peak]
        });
    }
}
