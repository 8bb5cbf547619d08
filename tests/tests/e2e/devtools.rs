//! .cpuprofile, .heapprofile and speedscope's JSON.

use serde_json::{Value, json};
use stackweave_tests::process::Scratch;
use stackweave_tests::recording::Stacks;
use stackweave_tests::tools::{in_browser, node, stackweave, tool, words, workload};

use crate::formats::convert;
use crate::shared;

#[test]
fn node_s_own_profile_has_the_known_split() {
    let (_machine, scratch) = (shared(), Scratch::default());
    let flags = "--cpu-prof --cpu-prof-interval 200 --cpu-prof-name a.cpuprofile";
    scratch.run(&node(24, &format!("{flags} {} split 2", workload("known.js"))));
    let stacks = Stacks(convert(&scratch, "a.cpuprofile"));
    stacks.assert_split([r"split /\S*known.js:15_\[j\];sixty <eval>:1_", "thirty <eval>:1_", "ten <eval>:1_"]);
    let file: Value = serde_json::from_str(&scratch.read("a.cpuprofile")).unwrap();
    let idle = file["nodes"].as_array().unwrap().iter().find(|node| node["callFrame"]["functionName"] == "(idle)");
    let busy = file["samples"].as_array().unwrap().iter().filter(|id| idle.is_none_or(|idle| idle["id"] != **id));
    assert_eq!(stacks.weight(""), busy.count() as f64);
    assert!(Stacks(convert(&scratch, "a.cpuprofile --from 1s")).weight("") < stacks.weight(""));
    convert(&scratch, "a.cpuprofile -o b.cpuprofile");
    assert_eq!(convert(&scratch, "b.cpuprofile"), stacks.0);
}

#[test]
fn source_maps_name_a_bundle_s_functions_and_a_heap_profile_has_its_bytes() {
    let (_machine, scratch) = (shared(), Scratch::default());
    let esbuild = tool("web/node_modules/@esbuild/linux-x64/bin/esbuild");
    scratch.run(&words(&format!("{esbuild} {} --bundle --minify --sourcemap --outfile=shop.js", workload("shop.ts"))));
    scratch.run(&node(22, "--no-turbo-inlining --cpu-prof --cpu-prof-name a.cpuprofile shop.js 0.3"));
    let original = r"applyDiscount [^;]*shop\.ts:8_\[j\];priceBasket [^;]*shop\.ts:2_\[j\]";
    Stacks(convert(&scratch, "a.cpuprofile")).assert_share(original, 30.0..);
    assert!(!convert(&scratch, "a.cpuprofile --no-source-maps").contains("shop.ts"));

    scratch.write("keep.js", "function keep(depth) { return depth ? [keep(depth - 1)] : Array(1e6).fill(0.5); }\nglobalThis.kept = keep(200);");
    // At V8's own interval, Node's start has under ten samples, and so any share.
    scratch.run(&node(22, "--heap-prof --heap-prof-interval 16384 --heap-prof-name a.heapprofile keep.js"));
    let sizes = regex::Regex::new(r#""selfSize":(\d+)"#).unwrap();
    let all: f64 =
        sizes.captures_iter(&scratch.read("a.heapprofile")).map(|found| found[1].parse::<f64>().unwrap()).sum();
    let stacks = Stacks(convert(&scratch, "a.heapprofile -e alloc"));
    assert_eq!(stacks.weight(""), all);
    stacks.assert_share(r"(keep \S*keep\.js:1_\[j\];){100}", 60.0..);
}

#[test]
fn speedscope_itself_reads_both_of_our_files() {
    let (_machine, scratch) = (shared(), Scratch::default());
    scratch.write("input", "main;price /a.js:3_[j];vfs_read_[k] 600\nmain;\"</b>\\ 300\nmain 100\n");
    convert(&scratch, "input -o a.speedscope.json -o a.cpuprofile");
    assert_eq!(convert(&scratch, "a.cpuprofile"), convert(&scratch, "input"));
    for (file, rows) in [
        ("a.speedscope.json", ["600 (60%) 600 (60%) vfs_read", "300 (30%) 300 (30%) \"</b>\\"]),
        ("a.cpuprofile", ["(60%) vfs_read_[k]", "(30%) \"</b>\\"]),
    ] {
        let table = scratch.run(&in_browser(&format!("speedscope.js {file}"))).stdout();
        assert!(rows.iter().all(|row| table.contains(row)), "{file}: {table}");
    }
}

#[test]
fn damaged_json_is_refused_with_its_fault() {
    let (_machine, scratch) = (shared(), Scratch::default());
    let node = |id, child| json!({"id": id, "callFrame": {"functionName": "f"}, "children": [child]});
    for (content, cause) in [
        (json!({"nodes": [node(1, 2), node(2, 1)], "samples": [1]}).to_string(), "form a loop"),
        (json!({"nodes": [node(1, 2)], "samples": [7]}).to_string(), "names no node"),
        (r#"{"nodes": [{"id": 1"#.into(), "its JSON is damaged"),
        (format!(r#"{{"head": {}"#, r#"{"callFrame": {}, "children": ["#.repeat(100_000)), "nested over 1100 deep"),
        (r#"{"name": "package"}"#.into(), "no format that can be read"),
    ] {
        scratch.write("input", content);
        scratch.refuses(&stackweave("convert input"), cause);
    }
}
