//! Reading and writing profiles, checked against perf, Go's pprof and a browser.

use std::io::Write;

use stackweave_tests::process::{Scratch, wait_for};
use stackweave_tests::recording::Stacks;
use stackweave_tests::tools::{checkout, has_root, in_browser, java, node, stackweave, tool, words, workload};

use crate::shared;

pub fn convert(scratch: &Scratch, arguments: &str) -> String {
    scratch.run(&stackweave(&format!("convert {arguments}"))).stdout()
}

pub fn fixture(name: &str) -> String {
    std::fs::read_to_string(checkout().join("tests/fixtures").join(name)).unwrap()
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn go(arguments: &str) -> Vec<String> {
    vec![
        "sh".into(),
        "-c".into(),
        format!("PATH=$PATH:{} GOCACHE={} GOFLAGS=-mod=mod go {arguments}", tool("go/bin"), tool("go-cache")),
    ]
}

#[test]
fn files_as_people_save_them_read_like_clean_ones() {
    let _machine = shared();
    let scratch = Scratch::default();
    for name in ["stacks.folded", "perf-script.txt", "jstack.txt"] {
        let (clean, expected) = (fixture(name), fixture(&format!("{name}.expected")));
        let wide = |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect::<Vec<u8>>();
        let variants = [
            clean.clone().into_bytes(),
            clean.replace('\n', "\r").into_bytes(),
            format!("\u{feff}{}", clean.replace('\n', " \t\r\n")).into_bytes(),
            format!("\n\nme@host:~$ cat it; echo 1\n12:00 INFO sampling for 30\n{}", clean.trim_end()).into_bytes(),
            wide(&format!("\u{feff}{}", clean.replace('\n', "\r\n")), u16::to_le_bytes),
            wide(&clean, u16::to_be_bytes),
            gzip(clean.as_bytes()),
        ];
        for (index, variant) in variants.into_iter().enumerate() {
            scratch.write("input", variant);
            assert_eq!(convert(&scratch, "input"), expected, "{name}, variant {index}");
        }
        assert_eq!(
            scratch.run(&["sh".into(), "-c".into(), format!("cat input | {} convert -", stackweave("")[0])]).stdout(),
            expected
        );
    }
    assert_eq!(Stacks(convert(&scratch, "input --state blocked")).weight(""), 1.0);
    scratch.write("input", fixture("perf-script.txt"));
    assert_eq!(Stacks(convert(&scratch, "input input --total")).weight(""), 2.0 * 4.0 * 250_000.0);
}

#[test]
fn bad_input_is_told_with_its_line_or_refused_at_a_limit() {
    let _machine = shared();
    let scratch = Scratch::default();
    scratch.write("input", "a;b 1\nno count here\na;c 2\n");
    let run = scratch.run(&stackweave("convert input"));
    assert!(run.stdout() == "a;b 1\na;c 2\n" && run.stderr().contains("line 2"), "{run}");
    for (content, cause) in [
        (Vec::new(), "it is empty"),
        (b"Dear reader,\nthis is prose.\n".to_vec(), "no format that can be read"),
        (b"PERFILE2 and then no header".to_vec(), "damaged perf.data"),
        (gzip(b"a;b 1\n")[..15].to_vec(), "cannot read input"),
        (gzip(&vec![b'a'; 20 << 20]), "longer than 16 MB"),
        (format!("{}a 1", "a;".repeat(100_001)).into_bytes(), "more than 100000 frames"),
    ] {
        scratch.write("input", content);
        scratch.refuses(&stackweave("convert input -o kept.svg"), cause);
    }
    assert_eq!(scratch.names(), ["input"]);
}

#[test]
fn folded_text_keeps_its_weights_or_says_what_it_cannot() {
    let _machine = shared();
    let scratch = Scratch::default();
    let deep = format!("<module> (app.py:1);{}leaf 3\n", "f (app.py:2);".repeat(400));
    for (text, expected, warning) in [
        ("#secret a.js:3_[j];main 70\n", "#secret a.js:3_[j];main 70\n", ""),
        ("a;b 1\n# run 2\nElapsed seconds: 300\na;c 2\n", "a;b 1\na;c 2\n", "line 3 was skipped"),
        ("a;b 0.4\na;c 1.4\na;d 2\n", "a;b 4\na;c 14\na;d 20\n", "multiplied by 10"),
        ("a;b 30000.2\na;c 1e5\n", "a;b 30000\na;c 100000\n", ""),
        ("a;b 3e-7\na;c 1e-7\n", "a;b 3\na;c 1\n", "multiplied by 10000000"),
        ("a;b 1 2\na;c 3 4\n", "a;b_1 2\na;c_3 4\n", "two counts"),
        (&deep, &deep, ""),
    ] {
        scratch.write("input", text);
        let run = scratch.run(&stackweave("convert input"));
        assert_eq!(run.stdout(), expected);
        assert!(run.stderr().contains(warning) && run.stderr().is_empty() == warning.is_empty(), "{run}");
    }
    scratch.write("input", "main;x;lock 2\nmain;y;lock 2\nmain;z;lock 2\n");
    assert_eq!(convert(&scratch, "input --reverse --min-width 50"), "lock;[truncated] 6\n");
}

#[test]
fn only_like_events_are_merged_or_compared_and_an_idle_window_is_passed_over() {
    let _machine = shared();
    let scratch = Scratch::default();
    for event in ["cycles:u", "cpu-clock", "page-faults"] {
        scratch.write(event, format!("app 7 1.000001: 1 {event}: \n\t4005d0 work+0x10 (/bin/app)\n\n"));
    }
    scratch.write("idle", "");
    let merged = scratch.run(&stackweave("convert idle cycles:u cpu-clock page-faults"));
    assert_eq!(merged.stdout(), "app;work 2\n");
    assert!(merged.stderr().contains("and not page-faults") && merged.stderr().contains("idle: it is empty"));
    scratch.run(&stackweave("diff cycles:u cpu-clock"));
    scratch.refuses(&stackweave("diff cycles:u page-faults"), "compare two recordings of one event");
    scratch.run(&stackweave("report cycles:u page-faults -o r-%e.txt"));
    assert!(scratch.read("r-page-faults.txt").contains("work"));
    for hertz in [100, 1000] {
        scratch.run(&stackweave(&format!("record -F {hertz} -o {hertz}.pb.gz -- {} 0.1", workload("known"))));
    }
    assert!(scratch.run(&stackweave("convert 100.pb.gz 1000.pb.gz")).stderr().contains("recordings of one rate"));
}

#[test]
fn a_thread_dump_has_a_virtual_thread_above_its_carrier() {
    let _machine = shared();
    let scratch = Scratch::default();
    let jvm = scratch.ready(&java(25, "Events virtual 600"));
    let stacks = wait_for("a mounted thread", || {
        scratch.write("dump", scratch.run(&stackweave(&format!("jcmd {} Thread.print", jvm.pid()))).stdout());
        Some(Stacks(convert(&scratch, "dump")).only(r"Known\.spin")).filter(|stacks| stacks.weight("") > 0.0)
    });
    stacks.assert_share(r"ForkJoinWorkerThread\.run.*Continuation\.run.*VirtualThread\.run.*Known\.spin", 100.0..);
    assert!(convert(&scratch, "dump --state runnable").contains("Known.spin"));
}

#[test]
fn a_perf_data_with_wrong_sizes_is_refused() {
    let (_machine, scratch) = (shared(), Scratch::default());
    scratch.run(&words(&format!("perf record -N -e cpu-clock:u {} 0.1", workload("known"))));
    let whole = std::fs::read(scratch.path("perf.data")).unwrap();
    let word = |at: usize| u64::from_le_bytes(whole[at..at + 8].try_into().unwrap()) as usize;
    let features = word(40) + word(48);
    let descriptions = word(features + 16 * (word(72) & 0xfff).count_ones() as usize);
    // The size of the data, as perf leaves it when it is killed; of an attribute; of a feature; and the count of events.
    for (at, value) in [(48, 0), (16, 0), (features + 8, 1 << 60), (descriptions, u64::MAX)] {
        scratch.write("damaged", [&whole[..at], &u64::to_le_bytes(value), &whole[at + 8..]].concat());
        let mut run = scratch.start(&stackweave("convert damaged"));
        assert!(!run.wait().success() && run.stderr().contains("damaged perf.data: its header"), "{run}");
    }
}

#[test]
fn perf_data_of_many_processes_opens_each_library_once() {
    let _machine = shared();
    if has_root() {
        let (scratch, script) =
            (Scratch::default(), format!("for i in $(seq 40); do {} 0.01; done", workload("known")));
        scratch.run(&[words("perf record -N -e cpu-clock -F 1000 --call-graph dwarf -- sh -c"), vec![script]].concat());
        let run = scratch.run(&[words("prlimit --nofile=40"), stackweave("convert perf.data")].concat());
        Stacks(run.stdout()).only("^known;").assert_share("main;shop::", 60.0..);
    }
}

#[test]
fn filters_apply_to_every_output_and_names_stay_text() {
    let _machine = shared();
    let scratch = Scratch::default();
    scratch.write(
        "input",
        "main;keep;wide 96\nmain;keep;narrow 2\nmain;keep;drop 50\nother 9\nmain;keep;<b>&\"\x1b[2J 2\n",
    );
    let flags = "--include keep --exclude drop --min-width 5 --title <T>";
    convert(&scratch, &format!("input {flags} -o a.svg -o a.pb.gz -o a.txt -o a.json -o a.folded"));
    assert_eq!([scratch.read("a.folded"), convert(&scratch, "a.pb.gz")], ["main;keep 4\nmain;keep;wide 96\n"; 2]);
    assert!(
        ["a.svg", "a.txt", "a.json"]
            .iter()
            .map(|name| scratch.read(name))
            .all(|text| text.contains("wide") && !text.contains("narrow (") && !text.contains("drop"))
    );
    assert_eq!(convert(&scratch, "input --reverse --include wide"), "wide;keep;main 96\n");
    convert(&scratch, "input --title <T> -o a.svg -o a.txt -o a.json");
    scratch.run(&[
        tool("python/bin/python"),
        "-c".into(),
        "import json, xml.dom.minidom as x; x.parse('a.svg'); json.load(open('a.json'))".into(),
    ]);
    assert!(scratch.read("a.svg").contains("&lt;b&gt;&amp;") && !scratch.read("a.txt").contains('\x1b'));
}

#[test]
fn diff_normalises_ignores_addresses_and_shows_what_vanished() {
    let _machine = shared();
    let scratch = Scratch::default();
    scratch.write("before", "main;A$$Lambda$1/0x0000701.run 50\nmain;gone 50\n");
    scratch.write("after", "main;A$$Lambda$7/0x0000802.run 100\nmain;fresh 100\n");
    let table = scratch.run(&stackweave("diff before after -o d.svg -o d.folded")).stdout();
    assert_eq!(scratch.read("d.folded"), "main;A$$Lambda.run 100 100\nmain;fresh 0 100\nmain;gone 100 0\n");
    assert!(
        table.contains("-50.00%")
            && table.contains("gone  (vanished)")
            && !table.contains("Lambda")
            && scratch.read("d.svg").contains("gone"),
        "{table}"
    );
    scratch.write("grown", "main;gone 180\nmain;other 20\n");
    assert_eq!(scratch.run(&stackweave("diff before grown --include gone -o -")).stdout(), "main;gone 100 180\n");
    let report = scratch.run(&stackweave("report before")).stdout();
    assert!(report.contains("  0.00% 100.00%            0          100  main"), "{report}");
}

#[test]
fn pprof_loses_nothing_and_go_agrees_both_ways() {
    let _machine = shared();
    let scratch = Scratch::default();
    let view = "--threads --tiers --lines";
    scratch.run(
        &[stackweave(&format!("record -F 1000 {view} -o a.folded -o a.pb.gz --")), java(21, "Compile 0.1")].concat(),
    );
    let folded = Stacks(scratch.read("a.folded"));
    assert_eq!(convert(&scratch, &format!("a.pb.gz {view}")), folded.0);
    assert!(scratch.run(&go("tool pprof -top a.pb.gz")).stdout().contains(&format!("of {} total", folded.weight(""))));
    let raw = scratch.run(&go("tool pprof -raw a.pb.gz")).stdout();
    assert!(
        raw.contains("thread:[main]")
            && raw.contains("Compile.java:")
            && regex::Regex::new(r"libc\.so\.6 [0-9a-f]{40}").unwrap().is_match(&raw)
    );

    let program = "package main\nimport (\"os\"; \"runtime/pprof\")\nvar sink int\nfunc spin() { for i := 0; i < 3e8; i++ { sink += i } }\n\
        func main() { f, _ := os.Create(\"go.pprof\"); pprof.StartCPUProfile(f); spin(); pprof.StopCPUProfile() }";
    scratch.write("main.go", program);
    scratch.run(&go("run main.go"));
    let stacks = Stacks(convert(&scratch, "go.pprof"));
    stacks.assert_share("main.main;main.spin", 70.0..);
    assert!(
        scratch
            .run(&go("tool pprof -sample_index=samples -top go.pprof"))
            .stdout()
            .contains(&format!("of {} total", stacks.weight("")))
    );
    assert_eq!(Stacks(convert(&scratch, "go.pprof --total")).weight(""), stacks.weight("") * 1e7);
}

#[test]
fn what_the_first_release_wrote_still_opens_whole() {
    let _machine = shared();
    let file = checkout().join("tests/fixtures/0.1.0.pb.gz");
    assert_eq!(
        convert(&Scratch::default(), &format!("{} --threads --tiers --lines", file.display())),
        fixture("0.1.0.folded")
    );
}

#[test]
fn perf_s_own_files_convert_with_its_counts() {
    let _machine = shared();
    let js = node(22, &format!("--perf-basic-prof --logfile=+ {} split 0.5", workload("known.js"))).join(" ");
    let cases = [
        ("-g", js, "sixty <eval>:1_"),
        ("--call-graph dwarf", format!("{} 0.5", workload("known")), "main;shop::sixty;shop::spin"),
        ("", format!("{} 0.2", workload("known")), "shop::spin"),
    ];
    for (mode, command, frame) in cases.into_iter().filter(|_| has_root()) {
        let scratch = Scratch::default();
        scratch.run(&words(&format!("perf record -N -e cpu-clock -F 500 {mode} -- {command}")));
        let count = scratch.run(&words("perf script -G -F tid")).stdout().lines().count() as f64;
        scratch.write("script", scratch.run(&words("perf script --no-inline")).stdout());
        for stacks in ["perf.data", "script"].map(|file| Stacks(convert(&scratch, file))) {
            assert_eq!(stacks.weight(""), count);
            stacks.assert_share(frame, 15.0..);
        }
    }
}

#[test]
fn the_page_works_in_chromium_and_in_firefox() {
    let _machine = shared();
    let scratch = Scratch::default();
    let evil = "</script><img src=x onerror=alert(1)>";
    scratch.write("before", format!("main;alpha;leaf 60\nmain;beta;leaf;vfs_read_[k] 30\nmain;{evil} 10\n"));
    scratch.write("after", "main;alpha;leaf 60\nmain;gamma_[j] 40\n");
    scratch.write("little", "main;gamma_[j] 1\nmain;other 900\n");
    let calls: String = (0..200).map(|depth| format!("call{depth}_[j];")).collect();
    scratch.write(
        "deep",
        format!("{calls}List$2.next_[j] 5\n{calls}HashMap.get_[j] 3\ncall0_[j];HashMap.put_[j] 1\nrest_[j] 991\n"),
    );
    scratch.run(&[stackweave("convert before -o plain.html --title"), vec![evil.into()]].concat());
    for command in [
        "convert deep -o deep.html",
        "diff before after -o diff.html",
        "diff before little --include alpha --include gamma -o filtered.html",
    ] {
        scratch.run(&stackweave(command));
    }
    let script = format!("{} 0.6; {} switches 0.6", workload("known"), workload("waits"));
    scratch.run(&[stackweave("record -F 1000 -o timed.html -- sh -c"), vec![script]].concat());
    let line = stackweave("record -e wall,stall --min-block 10ms -o stalls.html --");
    scratch.run(&[line, java(21, "Troubles collect 0.4")].concat());
    scratch.run(&in_browser("main.js"));
}
