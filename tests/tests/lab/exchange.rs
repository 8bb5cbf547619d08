//! Either processor reads the other's perf.data and cores. These also run on the host, as they change nothing.

use std::path::PathBuf;

use stackweave_tests::process::Scratch;
use stackweave_tests::recording::Stacks;
use stackweave_tests::tools::{stackweave, words, workload};

use crate::CPP_SPLIT;

fn files_of(arch: &str) -> PathBuf {
    PathBuf::from(std::env::var("STACKWEAVE_EXCHANGE").unwrap()).join(arch)
}

#[test]
fn leave_own_files() {
    let (scratch, dir) = (Scratch::default(), files_of(std::env::consts::ARCH).display().to_string());
    let known = scratch.ready(&words(&format!("{} 6000", workload("known-static"))));
    let pid = known.pid();
    let script = format!(
        "rm -rf {dir}; mkdir -p {dir}; cp --parents $(readlink /proc/{pid}/exe) {dir}
         perf record -N -e cpu-clock:u -F 499 --call-graph dwarf,1024 -p {pid} -- sleep 10
         gdb -batch -p {pid} -ex 'gcore core'; cp perf.data core {dir}"
    );
    scratch.run(&["sh".into(), "-ec".into(), script]);
    assert!(std::fs::metadata(format!("{dir}/core")).unwrap().len() > 0);
}

#[test]
fn read_the_other_s() {
    let dir = files_of(if cfg!(target_arch = "aarch64") { "x86_64" } else { "aarch64" }).display().to_string();
    let scratch = Scratch::default();
    let stacks = Stacks(scratch.run(&stackweave(&format!("convert --symfs {dir} {dir}/perf.data"))).stdout());
    stacks.assert_split(CPP_SPLIT);
    stacks.assert_share("^known-static;_start;.*;main(;|$)", 98.0..);
    let dump = scratch.run(&stackweave(&format!("dump --symfs {dir} --core {dir}/core"))).stdout();
    assert!(dump.contains("\n    main\n") && dump.contains("\n    _start"), "{dump}");
}
