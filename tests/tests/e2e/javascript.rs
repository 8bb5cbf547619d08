//! Node: launched, attached with a perf map, and attached with no flags at all.

use stackweave_tests::load::under_load;
use stackweave_tests::process::Scratch;
use stackweave_tests::recording::{OUTPUTS, Recording, Stacks};
use stackweave_tests::tools::{NODES, checkout, has_root, node, stackweave, tool, words, workload};

use crate::{alone, by_turns, shared};

const WITH_MAP: &str = "--perf-basic-prof --no-logfile-per-isolate --logfile=+";

/// One case in all three ways, each with whether there was a map.
fn recordings((version, capture): (u32, &str), case: &str, flags: &str, seconds: f64) -> [(Stacks, bool); 3] {
    let flags = &format!("{capture} {flags}");
    let line = |own: &str, seconds: f64| {
        node(version, &format!("--expose-gc {own} {} {case} {seconds}", workload("known.js")))
    };
    let attached = |own| Recording::of_work(&Scratch::default().ready(&line(own, 600.0)), flags, seconds).stacks;
    [
        (Recording::launch(flags, line("", seconds * 1.5)).stacks, true),
        (attached(WITH_MAP), true),
        (attached(""), false),
    ]
}

#[test]
fn each_function_is_one_tower_with_its_true_share() {
    let _machine = shared();
    for (stacks, _) in by_turns(NODES).flat_map(|turn| recordings(turn, "split", "-F 5000", 1.3)) {
        stacks.assert_split([r";sixty <eval>:1_\[j\]", r";thirty <eval>:1_\[j\]", r";ten <eval>:1_\[j\]"]);
        // Node's own start is left out, as its share depends on the machine. In time V8 inlines `split`.
        let work = stacks.only(";sixty ");
        work.assert_share(r"split /.*known\.js:15_\[j\];sixty", 20.0..);
        work.assert_share("InterpreterEntryTrampoline", ..0.5);
    }
}

#[test]
fn javascript_is_under_the_kernel_s_frames_in_workers_too() {
    let _machine = shared();
    for (version, capture) in by_turns(NODES).filter(|_| has_root()) {
        for (stacks, _) in recordings((version, capture), "kernel", "-F 1000", 0.4) {
            stacks
                .only("vfs_read.*read_zero")
                .assert_share(r"_start;.*readZero /.*node::fs::Read;.*uv_.*vfs_read_\[k\]", 90.0..);
        }
        let stacks =
            Recording::launch("-F 1000 --threads", node(version, &format!("{} workers 1", workload("known.js"))))
                .stacks;
        let thread = |frame| stacks.only(frame).0.split(';').nth(1).map(str::to_owned).unwrap();
        assert_ne!(thread("sixty"), thread("readZero"));
    }
}

#[test]
fn reused_addresses_get_the_name_of_their_time() {
    let _machine = alone();
    for (stacks, has_map) in by_turns(NODES).flat_map(|turn| recordings(turn, "churn", "-F 2000", 1.2)) {
        let coloured = stacks.only(r"call(Red|Blue) [^;]*;(red|blue|\[unknown\])");
        coloured.assert_share("callRed.*;blue|callBlue.*;red", ..=1.0);
        // A name that could be that of the code before or after is withheld.
        coloured.assert_share(r"\[unknown\]", ..=if has_map { 5.0 } else { 10.0 });
    }
}

#[test]
fn a_service_under_load_is_whole_and_named_and_memory_agrees_with_the_map() {
    let _machine = alone();
    let server = checkout().join("examples/server.js").display().to_string();
    for ((version, flags), capture) in
        by_turns([WITH_MAP, ""].into_iter().flat_map(|flags| NODES.map(|version| (version, flags))))
    {
        let service = Scratch::default().ready(&node(version, &format!("{flags} {server} 0")));
        let recording = under_load(&service, || {
            service.wait_for_work(1.0);
            Recording::of_work(&service, &format!("{capture} -F 2000 --cross-check"), 1.5)
        });
        recording
            .stacks
            .assert_share(if flags.is_empty() { r"\[truncated\]" } else { r"\[truncated\]|\[unknown\]" }, ..2.0);
        let (named, unnamed) = (recording.stacks.frames("_[j]"), recording.stacks.frames("[unknown]"));
        assert!(named >= 0.97 * (named + unnamed), "{unnamed} frames have no name, and {named} have");
        recording.stacks.assert_share(r";handle /[^;]*server\.js:\d+_\[j\]", 5.0..);
        let (compared, agreed) = (recording.count("cross_check/compared"), recording.count("cross_check/agreed"));
        assert!(flags.is_empty() || compared > 1000.0 && agreed >= 0.995 * compared, "{agreed} of {compared}");
    }
}

#[test]
fn the_flags_pass_through_npm_and_cluster_and_leave_no_trace() {
    let _machine = shared();
    for version in NODES {
        let scratch = Scratch::default();
        scratch.write("package.json", format!(r#"{{"scripts": {{"start": "node {}"}}}}"#, workload("family.js")));
        let path = format!("PATH={}:/usr/bin:/bin", tool(&format!("node{version}/bin")));
        let run = scratch.run(
            &[
                words(&format!("env {path}")),
                stackweave(&format!("record {OUTPUTS} -F 1000 -- npm --silent --no-update-notifier start")),
            ]
            .concat(),
        );
        assert_eq!(run.stdout(), "worker\nchild []\n");
        assert_eq!(scratch.names(), ["out.folded", "package.json", "summary.json"]);
        // Only a map names a regular expression.
        assert!(Recording::from(&scratch, run).stacks.weight("inChild .*RegExp:") > 0.0);
    }
}

#[test]
fn a_node_with_restricted_permissions_still_starts_below_a_script_or_another_node() {
    let _machine = shared();
    let scratch = Scratch::default();
    scratch.write("start.sh", "node --permission -p 6*7; node parent.js");
    scratch.write(
        "parent.js",
        "require('child_process').spawn(process.execPath, ['--permission', '-p', '6*9'], {stdio: 'inherit'})",
    );
    let path = words(&format!("env PATH={}:/usr/bin:/bin", tool("node24/bin")));
    assert_eq!(scratch.run(&[path, stackweave("record -o out.folded -- sh start.sh")].concat()).stdout(), "42\n54\n");
}

#[test]
fn a_minified_bundle_shows_its_typescript() {
    let _machine = shared();
    let scratch = Scratch::default();
    let original = r"serveCustomers /[^;]*shop\.ts:17_\[j\];.*Checkout [^;]*shop\.ts:12_\[j\];applyDiscount [^;]*shop\.ts:8_\[j\];priceBasket [^;]*shop\.ts:2_\[j\]";
    let bundle = |kind: &str| {
        let esbuild = tool("web/node_modules/@esbuild/linux-x64/bin/esbuild");
        scratch.run(&words(&format!(
            "{esbuild} {} --bundle --minify --format=iife --sourcemap={kind} --outfile=dist/shop.js",
            workload("shop.ts")
        )));
    };
    let record = |version, flags: &str| {
        Recording::of_work(
            &scratch.ready(&node(version, "--no-turbo-inlining --no-maglev dist/shop.js 600")),
            &format!("-F 1000 {flags}"),
            0.3,
        )
    };
    for (version, kind) in NODES.into_iter().zip(["linked", "inline", "linked"]) {
        bundle(kind);
        record(version, "").stacks.assert_share(original, 80.0..);
    }
    record(22, "--no-source-maps").stacks.assert_share(r"dist/shop\.js:1_\[j\]", 80.0..);
    scratch.write("dist/shop.js.map", "{ broken");
    let broken = record(22, "");
    broken.stacks.assert_share(r"dist/shop\.js:1_\[j\]", 80.0..);
    assert_eq!(broken.run.stderr().matches("cannot use the source map").count(), 1);
}

#[test]
fn deno_and_bun_get_their_flags_at_a_launch_and_a_hint_when_they_run_already() {
    let _machine = shared();
    let scratch = Scratch::default();
    let script = "function spin() { let x = 0; for (let i = 0; i < 1e6; i++) x = (x * 31 + i) % 1000003; return x; }
        console.log('ready'); for (const end = Date.now() + Number(process.argv[2]); Date.now() < end;) globalThis.x = spin();";
    scratch.write("spin.js", script);
    for (program, hint) in [("deno", "--v8-flags=--perf-basic-prof"), ("bun", "BUN_JSC_useJITDump=1")] {
        let environment = words("env DENO_NO_UPDATE_CHECK=1 DENO_DIR=cache DO_NOT_TRACK=1");
        let line = |millis: u32| words(&format!("{} run spin.js {millis}", tool(&format!("{program}/bin/{program}"))));
        let run = scratch
            .run(&[environment.clone(), stackweave(&format!("record {OUTPUTS} -F 200 --")), line(1200)].concat());
        let stacks = Recording::from(&scratch, run).stacks.only(&format!("^{program};"));
        stacks.only(r";spin( [^;]*)?_\[j\]").assert_share(&format!("^{program};_start;"), 99.0..);
        let running = scratch.ready(&[environment, line(600_000)].concat());
        Recording::of_work(&running, "-F 1000", 0.3).assert_says(hint);
    }
}
