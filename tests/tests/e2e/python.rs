//! CPython, with no flags.

use stackweave_tests::process::{Running, Scratch, wait_for};
use stackweave_tests::recording::Recording;
use stackweave_tests::tools::{PYTHONS, has_root, python, stackweave, workload};

use crate::shared;

fn start(minor: u32, case: &str) -> Running {
    Scratch::default().ready(&python(minor, &format!("{} {case} 600", workload("frames.py"))))
}

/// Frames of the workload that follow each other.
fn calls(names: &str) -> String {
    names.split(' ').map(|name| format!(r";{name} /[^;]*frames\.py:\d+_\[j\]")).collect()
}

#[test]
fn each_version_has_its_shares_and_no_impossible_stack() {
    let _machine = shared();
    for minor in PYTHONS.into_iter().filter(|_| has_root()) {
        let stacks = Recording::of_work(&start(minor, "split"), "-F 5000", 1.0).stacks;
        let [sixty, thirty, ten] = ["sixty", "thirty", "ten"].map(|name| calls(&format!("<module> split {name} spin")));
        stacks.assert_split([&sixty, &thirty, &ten]);
        let [module, split, third, spin] = ["<module>", "split", "(sixty|thirty|ten)", "spin"].map(calls);
        let native = r"(;[^;]*([^\]]|\[k\]|[^j]\]))*";
        stacks.assert_share(&format!(r"^python;_start{native}{module}({split}({third}({spin})?)?)?{native}$"), 99.9..);
    }
}

#[test]
fn frames_stand_between_those_of_c_with_their_lines_and_at_any_usual_depth() {
    let _machine = shared();
    for minor in PYTHONS.into_iter().filter(|_| has_root()) {
        let record = |case, flags| Recording::of_work(&start(minor, case), &format!("-F 2000 {flags}"), 0.3).stacks;
        let [outer, key, generator, inner] =
            ["nested", r"nested\.<locals>\.<lambda>", "ranks", r"Größe\.__init__ spin"].map(calls);
        let order = format!(r"{outer};[^\[]*builtin_sorted[^\[]*{key};[^\[]*min_max[^\[]*{generator}[^\[]*{inner}");
        record("nested", "").only(";spin ").assert_share(&order, 99.0..);
        let lines = record("lines", "--lines").only(r";spin [^;]*:1[01]_");
        lines.assert_share(r";lines [^;]*:35_\[j\];spin", 15.0..=35.0);
        lines.assert_share(r";lines [^;]*:36_\[j\];spin", 65.0..=85.0);
        // At 2 kHz such stacks fill the ring in a few hundredths of a second, and a busy machine then has some cut.
        Recording::of_work(&start(minor, "deep"), "-F 300", 1.5)
            .stacks
            .only(";spin ")
            .assert_share(&format!("{}({}){{601}};spin", calls("deep"), calls("descend")), 99.0..);
    }
}

#[test]
fn a_freed_function_never_gets_the_name_of_the_next_in_its_place() {
    let _machine = shared();
    for minor in PYTHONS.into_iter().filter(|_| has_root()) {
        let stacks = Recording::of_work(&start(minor, "churn"), "-F 2000", 0.4).stacks.only("call_(red|blue) .*;spin ");
        stacks.assert_share("call_red .*;blue_one|call_blue .*;red_one", ..=0.0);
        stacks.assert_share(r"call_red [^;]*;(red_one|\[unknown\])|call_blue [^;]*;(blue_one|\[unknown\])", 100.0..);
    }
}

#[test]
fn a_launch_has_python_under_numpy_s_code_that_runs_without_the_gil() {
    let _machine = shared();
    if has_root() {
        let stacks = Recording::launch("-F 1000", python(13, &format!("{} multiply 1", workload("frames.py")))).stacks;
        let sorting = stacks.only("(?i)qsort|quicksort");
        sorting
            .assert_share(&format!(r"{};.*sort [^;]*numpy/[^;]*\.py:\d+_\[j\];", calls("<module> multiply")), 95.0..);
    }
}

#[test]
fn blocked_threads_are_read_from_memory_and_perf_s_copy_says_what_it_lacks() {
    let _machine = shared();
    for minor in PYTHONS {
        let (program, scratch) = (start(minor, "blocked"), Scratch::default());
        wait_for("both to sleep", || {
            let dump = scratch.run(&stackweave(&format!("dump -p {}", program.pid()))).stdout();
            (dump.matches("\n    rest /").count() == 2 && dump.contains("    Thread.run /")).then_some(())
        });
        let waits = Recording::attach(program.pid(), "--capture perf -e offcpu -d 0.1").stacks;
        waits.assert_share(&calls("<module> blocked rest"), 45.0..=55.0);
    }
    let recording = Recording::of_work(&start(12, "split"), "--capture perf", 0.2);
    recording.stacks.assert_share(r"_\[j\]", ..=0.0);
    recording.assert_says("-X perf");
}
