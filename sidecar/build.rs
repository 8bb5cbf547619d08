//! Builds the agent, so that the binary can embed it: `cargo install` installs nothing but binaries.

use std::path::PathBuf;
use std::process::Command;

fn main() {
    let var = |name: &str| std::env::var(name).unwrap_or_else(|_| panic!("cargo did not set {name}"));
    for source in ["../agent", "../jvmti"] {
        println!("cargo::rerun-if-changed={source}");
    }
    // A prebuilt agent spares repeated builds the nested one.
    println!("cargo::rerun-if-env-changed=STACKWEAVE_AGENT");
    let library = std::env::var_os("STACKWEAVE_AGENT").map(PathBuf::from).unwrap_or_else(|| {
        let (target, dir) = (var("TARGET"), PathBuf::from(var("OUT_DIR")).join("agent"));
        let mut cargo = Command::new(var("CARGO"));
        cargo.args(["build", "--locked", "--package=stackweave-agent", "--profile=agent", "--target", &target]);
        // Sharing a build directory with the outer cargo would deadlock on its lock.
        cargo.arg("--target-dir").arg(&dir).env("CARGO_BUILD_BUILD_DIR", &dir);
        for outer in ["RUSTFLAGS", "CARGO_ENCODED_RUSTFLAGS", "RUSTC_WORKSPACE_WRAPPER"] {
            cargo.env_remove(outer);
        }
        assert!(cargo.status().expect("cannot run cargo").success(), "the agent did not build");
        dir.join(target).join("agent/libstackweave_agent.so")
    });
    println!("cargo::rustc-env=STACKWEAVE_AGENT_LIBRARY={}", library.display());
    println!("cargo::rustc-env=STACKWEAVE_ARCH={}", var("CARGO_CFG_TARGET_ARCH"));
}
