//! What only a machine of our own can show. `make lab` runs each guest's modules in it.

mod arm64;
mod debian11;
mod debian12;
mod exchange;
mod many_cpus;
mod overlay;
mod stepped;
mod unit;

use stackweave_tests::process::{Running, Scratch};
use stackweave_tests::tools::{Line, words, workload};

/// These tests change the kernel's settings and sample every process, so they refuse to run anywhere else.
fn in_guest() {
    let arguments = std::fs::read_to_string("/proc/cmdline").unwrap();
    assert!(arguments.contains("stackweave.lab="), "this test runs only in a guest: use `make lab`");
}

fn start(line: Line) -> Running {
    in_guest();
    Scratch::default().ready(&line)
}

fn program(name: &str, arguments: &str) -> Line {
    words(&format!("{} {arguments}", workload(name)))
}

fn shell(script: &str) -> String {
    in_guest();
    Scratch::default().run(&["sh".into(), "-ec".into(), script.into()]).stdout()
}

/// A file of the kernel's, with another content until this is dropped.
struct Setting {
    path: String,
    earlier: String,
}

impl Setting {
    fn new(path: &str, value: &str) -> Self {
        in_guest();
        let earlier = std::fs::read_to_string(path).unwrap();
        std::fs::write(path, value).unwrap();
        Self { path: path.into(), earlier }
    }

    fn of_kernel(name: &str, value: &str) -> Self {
        Self::new(&format!("/proc/sys/kernel/{name}"), value)
    }
}

impl Drop for Setting {
    fn drop(&mut self) {
        std::fs::write(&self.path, &self.earlier).unwrap();
    }
}

const CPP_SPLIT: [&str; 3] = ["main;shop::sixty;shop::spin<int>", "main;shop::thirty", "main;shop::ten"];
/// Copies of one loop can differ in speed by a quarter under QEMU, which links no jump from one page to another
/// (`translator_use_goto_tb`). So the three parts share one.
const SPLITTING_JVM: &str = "-XX:CompileCommand=quiet -XX:CompileCommand=dontinline,Known::spin Known split";
const JAVA_SPLIT: [&str; 3] = [r"Known\.sixty", r"Known\.thirty", r"Known\.ten"];
