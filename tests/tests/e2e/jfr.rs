//! JFR files, checked against the JDK's parser, Mission Control's and async-profiler's.

use nix::sys::signal::Signal;
use stackweave_tests::process::{Running, Scratch, wait_for};
use stackweave_tests::recording::Stacks;
use stackweave_tests::tools::{all_jdks, java, stackweave, tool, words};

use crate::formats::{convert, gzip};
use crate::shared;

fn ours(scratch: &Scratch, file: &str, event: &str) -> Stacks {
    Stacks(convert(scratch, &format!("{file} -e {event}")))
}

fn of_converter(scratch: &Scratch, file: &str, flags: &str) -> Stacks {
    let converter = tool("jars/jfr-converter.jar");
    scratch.run(&java(
        21,
        &format!("-XX:TieredStopAtLevel=1 -jar {converter} {flags} -o collapsed {file} peer.collapsed"),
    ));
    Stacks(scratch.read("peer.collapsed"))
}

/// A line of what `Totals` has printed, or 0.
fn total(totals: &Running, key: &str) -> f64 {
    totals.stdout().lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok()).unwrap_or(0.0)
}

#[test]
fn every_reader_finds_our_totals_in_our_file() {
    let (_machine, scratch) = (shared(), Scratch::default());
    let record = stackweave("record -F 500 -e cpu,wall,alloc,lock,page-faults -o a.jfr -o a.pb.gz --");
    scratch.run(&[record, java(21, "Busy 0.7")].concat());
    for event in ["cpu", "alloc", "lock", "page-faults"] {
        let [written, recorded] =
            ["a.jfr", "a.pb.gz"].map(|file| ours(&scratch, &format!("{file} --threads"), event).0);
        assert!(written == recorded && !written.is_empty(), "{event}: {written:.2000}\n{recorded:.2000}");
    }
    let [cpu, wall, alloc, lock] = ["cpu", "wall", "alloc", "lock"].map(|event| ours(&scratch, "a.pb.gz", event));
    assert!((ours(&scratch, "a.jfr", "wall").weight("") - wall.weight("")).abs() <= 500.0);
    let late = ["a.jfr", "a.pb.gz"].map(|file| ours(&scratch, &format!("{file} --from 300ms"), "cpu").weight(""));
    assert_eq!(late[0], late[1]);

    for parser in ["jdk", "jmc"] {
        let found = scratch.run(&java(21, &format!("-XX:TieredStopAtLevel=1 Totals {parser} a.jfr")));
        let keys = ["ExecutionSample", "ObjectAllocationInNewTLAB:tlabSize", "JavaMonitorEnter:nanos"];
        let expected = [cpu.weight(""), alloc.weight(""), 1000.0 * lock.weight("")];
        assert_eq!(keys.map(|key| total(&found, &format!("a.jfr:jdk.{key}"))), expected, "{found}");
        assert_eq!(found.stderr(), "");
        assert!(
            parser == "jdk"
                || total(&found, "a.jfr:jdk.ExecutionSample:Known.spin") == cpu.weight(r"Known\.spin_\[j\]$")
        );
    }
    let jfr =
        |jdk, arguments| scratch.run(&words(&format!("{} {arguments} a.jfr", tool(&format!("jdk{jdk}/bin/jfr")))));
    let summary = words(&jfr(11, "summary").stdout());
    assert!(
        summary.windows(2).any(|pair| pair == ["jdk.ExecutionSample".into(), cpu.weight("").to_string()]),
        "{summary:?}"
    );
    let printed = jfr(25, "print --events ExecutionSample,ObjectAllocationInNewTLAB,JavaMonitorEnter").stdout();
    assert_eq!(printed.matches("jdk.ExecutionSample {").count() as f64, cpu.weight(""));
    assert!(["Known.sixty() line:", "objectClass = byte[]", "\"waiter\""].iter().all(|text| printed.contains(text)));

    scratch.run(&java(21, &format!("-jar {} -o heatmap a.jfr heat.html", tool("jars/jfr-converter.jar"))));
    let theirs = of_converter(&scratch, "a.jfr", "--cpu");
    assert_eq!([theirs.weight(""), theirs.weight("Known.sixty")], [cpu.weight(""), cpu.weight("Known.sixty")]);
    assert_eq!(of_converter(&scratch, "a.jfr", "--wall").weight(""), (wall.weight("") / 1000.0).round());
    assert_eq!(of_converter(&scratch, "a.jfr", "--alloc --total").weight(r"byte\[\]"), alloc.weight(r"byte\[\]"));
    assert_eq!(of_converter(&scratch, "a.jfr", "--lock --total").weight(""), 1000.0 * lock.weight(""));
}

#[test]
fn an_allocation_outside_any_method_reads_back_as_its_class_alone() {
    let (_machine, scratch) = (shared(), Scratch::default());
    // The `java` program copies each argument to the heap before `main`. These take far more than a sample's interval.
    scratch.write("arguments", format!("Known split 0.01{}", format!(" {}", "a".repeat(100_000)).repeat(200)));
    scratch.run(&[stackweave("record -e alloc -o a.jfr -o a.pb.gz --"), java(21, "@arguments")].concat());
    let [written, recorded] = ["a.jfr", "a.pb.gz"].map(|file| ours(&scratch, file, "alloc"));
    assert!(recorded.weight(r"^java;byte\[\]$") > 0.0, "{}", recorded.0);
    assert_eq!(written.0, recorded.0);
}

#[test]
fn each_jdk_s_recording_has_its_own_totals() {
    let (_machine, scratch) = (shared(), Scratch::default());
    let files: Vec<String> = all_jdks().filter(|jdk| *jdk >= 11).map(|jdk| format!("{jdk}.jfr")).collect();
    for file in &files {
        let jdk = file[..2].parse().unwrap();
        scratch.run(&java(jdk, &format!("-XX:StartFlightRecording=filename={file},settings=profile Busy 0.5")));
    }
    let found = scratch.run(&java(25, &format!("-XX:TieredStopAtLevel=1 Totals jdk {}", files.join(" "))));
    for file in &files {
        let theirs = |key: &str| total(&found, &format!("{file}:jdk.{key}"));
        let [cpu, lock] = ["cpu", "lock"].map(|event| ours(&scratch, file, event));
        assert_eq!(cpu.weight(""), theirs("ExecutionSample"), "{file}");
        assert!(cpu.weight(r"^java;Busy\.main_\[j\];Known\.split_\[j\]") > 0.0, "{file}: {}", cpu.0);
        assert!(
            lock.weight(r"Busy\$\$Lambda\.run_\[j\];.*Busy\.hold_\[j\];java\.lang\.Object$") > 0.0,
            "{file}: {}",
            lock.0
        );
        assert!((lock.only("hold").weight("") * 1000.0) <= theirs("JavaMonitorEnter:nanos") + 1e4, "{file}");
        assert!((lock.weight("") * 1000.0) >= theirs("JavaMonitorEnter:nanos") - 1e4, "{file}");
        assert!(
            file == "11.jfr" || ours(&scratch, file, "alloc").weight("") == theirs("ObjectAllocationSample:weight"),
            "{file}"
        );
    }
    let joined: Vec<u8> = files.iter().flat_map(|file| std::fs::read(scratch.path(file)).unwrap()).collect();
    let all: f64 = files.iter().map(|file| total(&found, &format!("{file}:jdk.ExecutionSample"))).sum();
    scratch.write("joined", gzip(&joined));
    assert_eq!(ours(&scratch, "joined", "cpu").weight(""), all);
    let last = std::fs::metadata(scratch.path(files.last().unwrap())).unwrap().len() as usize;
    scratch.write("cut", &joined[..joined.len() - last + 100]);
    let cut = scratch.run(&stackweave("convert cut -e cpu"));
    assert_eq!(Stacks(cut.stdout()).weight(""), all - ours(&scratch, files.last().unwrap(), "cpu").weight(""));
    assert!(cut.stderr().contains("chunks are cut off or damaged"), "{cut}");
    scratch.write("cut", &joined[..100]);
    scratch.refuses(&stackweave("convert cut"), "cut off before any stack was written");
}

#[test]
fn a_killed_jvm_s_last_chunk_has_what_was_flushed() {
    let (_machine, scratch) = (shared(), Scratch::default());
    let mut jvm = scratch.ready(&java(21, "-XX:StartFlightRecording -XX:FlightRecorderOptions=repository=. Busy 600"));
    let only = |dir: &std::path::Path| dir.read_dir().unwrap().next().unwrap().unwrap().path();
    let chunk = only(&only(scratch.dir())).display().to_string();
    let flushed = wait_for("a flush", || {
        let mut run = scratch.start(&stackweave(&format!("convert {chunk} -e cpu")));
        run.wait();
        Some(Stacks(run.stdout()).weight("Known.split")).filter(|samples| *samples > 0.0)
    });
    jvm.signal(Signal::SIGKILL);
    jvm.wait();
    assert!(ours(&scratch, &chunk, "cpu").weight("Known.split") >= flushed);
}

#[test]
fn async_profiler_s_recording_has_its_converter_s_totals_and_its_names_match_ours() {
    let (_machine, scratch) = (shared(), Scratch::default());
    let library = "linux-x64/libasyncProfiler.so";
    scratch.run(&words(&format!("{} xf {} {library}", tool("jdk21/bin/jar"), tool("jars/async-profiler.jar"))));
    let options = "start,event=cpu,interval=2ms,wall=5ms,alloc=64k,lock=0,file=a.jfr";
    scratch.run(&java(21, &format!("-agentpath:./{library}={options} Busy 0.7")));
    for (event, flags, factor) in [
        ("wall", "--wall", 1.0),
        ("alloc", "--alloc --total", 1.0),
        ("lock", "--lock --total", 1e-3),
        ("cpu", "--cpu", 1.0),
    ] {
        let (found, expected) =
            (ours(&scratch, "a.jfr", event).weight(""), of_converter(&scratch, "a.jfr", flags).weight("") * factor);
        assert!(expected > 0.0 && (found - expected).abs() < 1.0, "{event}: {found}, not {expected}");
    }
    assert_eq!(ours(&scratch, "a.jfr --total", "wall").weight(""), 5000.0 * ours(&scratch, "a.jfr", "wall").weight(""));
    convert(&scratch, "a.jfr -o b.jfr");
    assert_eq!(ours(&scratch, "b.jfr", "wall").0, ours(&scratch, "a.jfr", "wall").0);
    let changes = scratch.run(&stackweave("diff peer.collapsed a.jfr -e cpu --fail-above 0")).stdout();
    assert!(!changes.contains("Known.") && !changes.contains("java.lang"), "{changes}");
}
