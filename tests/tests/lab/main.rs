//! What only a machine of our own can show. Each module is for the guest of its name; see tests/lab/run.

mod arm64;

/// These tests change the kernel's settings and sample every process, so they refuse to run anywhere else.
fn in_guest() {
    let arguments = std::fs::read_to_string("/proc/cmdline").unwrap();
    assert!(arguments.contains("stackweave.lab="), "this test runs only in a guest: use `make lab`");
}

const JAVA_SPLIT: [&str; 3] = [r"Known\.sixty", r"Known\.thirty", r"Known\.ten"];
