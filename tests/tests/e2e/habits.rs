//! JMH, a gate in CI, and async-profiler's spellings and option strings.

use stackweave_tests::process::Scratch;
use stackweave_tests::recording::Stacks;
use stackweave_tests::tools::{dist, java, stackweave, tool, words, workload};

use crate::formats::convert;
use crate::java::agent;
use crate::shared;

#[test]
fn jmh_gets_a_profile_for_each_benchmark_with_no_warm_up_in_it() {
    let (_machine, scratch) = (shared(), Scratch::default());
    let jar = dist().join("lib/stackweave/stackweave-jmh.jar");
    let classes = format!("{}:{}:{}", workload(""), tool("jmh/*"), jar.display());
    let jmh = format!("{} -Djmh.ignoreLock=true -cp {classes} org.openjdk.jmh.Main -foe true", tool("jdk17/bin/java"));
    let run = scratch
        .run(&words(&format!("{jmh} -wf 1 -f 2 -wi 1 -w 200ms -i 2 -r 150ms -prof stackweave:dir=.;output=html,jfr")));
    let profiles: Vec<String> = scratch.names().into_iter().filter(|name| name.ends_with(".pb.gz")).collect();
    assert_eq!((profiles.len(), scratch.names().len()), (2, 6), "{:?} {run}", scratch.names());
    for name in profiles {
        let stacks = Stacks(convert(&scratch, &name));
        stacks.only(r"Measured\.work").assert_share(r"Measured\.measure", 50.0..);
        assert_eq!(stacks.weight("warmUp"), 0.0);
        let forks = scratch.run(&stackweave(&format!("report {name} --by process"))).stdout();
        assert_eq!(forks.matches("[pid=").count(), 2, "{forks}");
    }
}

#[test]
fn the_gate_passes_equal_runs_and_fails_ten_more_points() {
    let (_machine, scratch) = (shared(), Scratch::default());
    for name in ["first", "second"] {
        scratch.run(&stackweave(&format!("record -F 5000 -o {name}.folded -- {} 1", workload("known"))));
    }
    scratch.run(&stackweave("diff first.folded second.folded --fail-above 3"));
    let second = scratch.read("second.folded");
    scratch.write("grown", format!("{second}known;planted {}\n", (Stacks(second.clone()).weight("") / 9.0).round()));
    let mut run = scratch.start(&stackweave("diff first.folded grown --fail-above 3 -o -"));
    assert!(run.wait().code() == Some(3) && run.stderr().contains("planted has grown by 10.0 points"), "{run}");
    scratch.write("bytes", "a 6300000\nb 4200000\nc 524288\n");
    scratch.write("more", "a 4200000\nb 6300000\nc 524288\n");
    scratch.run(&stackweave("diff bytes more --fail-above 3"));
    scratch.write("few", "a 6\nb 4\n");
    scratch.write("other", "a 4\nb 6\n");
    assert!(scratch.run(&stackweave("diff few other --fail-above 3")).stderr().contains("may pass for noise"));
}

#[test]
fn one_function_is_one_row_in_any_spelling_and_build() {
    let (_machine, scratch) = (shared(), Scratch::default());
    scratch.write(
        "theirs",
        "java/lang/Thread.run;a/Shop$1.run;read;vfs_read_[k] 5\njava/lang/Thread.run;price /a.js:3_[j] 5\n",
    );
    let ours =
        "java.lang.Thread.run_[j];a.Shop$2.run_[j];read;vfs_read_[k] 5\njava.lang.Thread.run_[j];price /a.js:7_[j] 5\n";
    scratch.write("ours", ours);
    scratch.write("rooted", ours.replace("java.lang", "java;java.lang"));
    assert!(scratch.run(&stackweave("diff theirs rooted")).stdout().ends_with("no changes\n"));
    scratch.write("classes", "a/Shop.buy_[j];byte[]_[i] 5\n");
    scratch.write("plain", "a.Shop.buy_[j];byte[] 5\n");
    assert!(scratch.run(&stackweave("diff classes plain")).stdout().ends_with("no changes\n"));
    assert_eq!(convert(&scratch, "theirs ours"), ours.replace(" 5", " 10").replace("$2", "$").replace(":7", ""));
}

#[test]
fn async_profiler_s_option_strings_work_as_typed() {
    let (_machine, scratch) = (shared(), Scratch::default());
    let run = |options: &str| scratch.run(&java(21, &format!("{}=start,{options} Busy 0.4", agent())));
    let said = run("cpu,file=x.out,jstackdepth=200/100,cstack=vm,timeout=1hour").stderr();
    assert!(scratch.read("x.out").contains("Known.sixty") && !said.contains("is unknown"), "{said}");
    run("event=cpu,wall=100ms,lock=1s,loop=00:00,file=a.jfr");
    let report = scratch.run(&stackweave("report a-0.jfr")).stdout();
    assert!(report.contains("# cpu") && report.contains("# wall") && !report.contains("# lock"), "{report}");
    run("lock=5ms,file=locks.collapsed");
    Stacks(scratch.read("locks.collapsed")).assert_share(r"Busy\.hold", 50.0..);
    let said = run("event=Known.split,file=none.html").stderr();
    assert!(said.contains("`event=Known.split` is not offered"), "{said}");
}
