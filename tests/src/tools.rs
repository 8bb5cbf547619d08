//! Where `make test` has put the runtimes, the workloads and the binary.

use std::path::{Path, PathBuf};

pub const JDKS: [u32; 5] = [8, 11, 17, 21, 25];
/// Not every machine can get these. The tests of the walker's and the agent's accuracy add them.
pub const NEWEST_JDKS: [u32; 2] = [26, 27];
pub const NODES: [u32; 4] = [20, 22, 24, 26];
/// The tests of what is read from its memory add it.
pub const OLDEST_NODE: u32 = 18;
/// The minor versions of Python 3.
pub const PYTHONS: [u32; 4] = [11, 12, 13, 14];

/// A program and its arguments.
pub type Line = Vec<String>;

/// Splits at spaces.
pub fn words(text: &str) -> Line {
    text.split_whitespace().map(str::to_owned).collect()
}

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run this through `make`"))
}

pub fn tool(path: &str) -> String {
    format!("{}/{path}", variable("STACKWEAVE_TOOLS"))
}

pub fn workload(name: &str) -> String {
    tool(&format!("workloads/{name}"))
}

pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the crate is in a workspace")
}

/// The tree that `make dist` has packed.
pub fn dist() -> PathBuf {
    Path::new(&variable("STACKWEAVE_DIST")).join(format!(
        "stackweave-{}-linux-{}",
        env!("CARGO_PKG_VERSION"),
        std::env::consts::ARCH
    ))
}

pub fn stackweave(arguments: &str) -> Line {
    [vec![dist().join("bin/stackweave").display().to_string()], words(arguments)].concat()
}

/// `arguments` are flags, a class and its arguments.
pub fn java(version: u32, arguments: &str) -> Line {
    let (java, classes) = (tool(&format!("jdk{version}/bin/java")), workload(""));
    let libraries = [
        ("Service", "jars/*"),
        ("groovy", "jars/*"),
        ("Store", "tomcat/*"),
        ("Totals", "jmc/*"),
        ("Troubles", "zstd/*"),
        ("ShelfKt", "kotlin/kotlin-stdlib.jar"),
    ];
    let jars = libraries.iter().find(|(user, _)| arguments.contains(user)).map(|(_, jars)| format!(":{}", tool(jars)));
    let jars = jars.unwrap_or_default();
    words(&format!("{java} -XX:-UsePerfData -cp {classes}{jars} -Dknown.lib={classes}libknown.so {arguments}"))
}

/// Runs a script of tests/browser.
pub fn in_browser(arguments: &str) -> Line {
    let script = format!("{}/tests/browser/{arguments}", checkout().display());
    [words(&format!("env NODE_PATH={}", tool("web/node_modules"))), node(22, &script)].concat()
}

pub fn node(version: u32, arguments: &str) -> Line {
    words(&format!("{} {arguments}", tool(&format!("node{version}/bin/node"))))
}

/// Only 3.13 has numpy and wasmtime.
pub fn python(minor: u32, arguments: &str) -> Line {
    let name = if minor == 13 { "python".into() } else { format!("python3.{minor}") };
    words(&format!("{} {arguments}", tool(&format!("{name}/bin/python"))))
}

pub fn as_nobody(line: Line) -> Line {
    [words("setpriv --reuid=65534 --regid=65534 --clear-groups env HOME=/nonexistent"), line].concat()
}

/// Tells whether a test can run, and says why if not. In CI that is a failure.
pub fn can_run(condition: bool, need: &str) -> bool {
    use std::io::Write;
    assert!(condition || std::env::var_os("STACKWEAVE_NO_SKIPS").is_none(), "this test needs {need}");
    if !condition {
        // The test harness would swallow `eprintln!`.
        let _ = writeln!(
            std::io::stderr(),
            "skipped {}: it needs {need}",
            std::thread::current().name().unwrap_or_default()
        );
    }
    condition
}

pub fn has_root() -> bool {
    can_run(nix::unistd::geteuid().is_root(), "root")
}

pub fn has_jdk(version: u32) -> bool {
    can_run(Path::new(&tool(&format!("jdk{version}"))).exists(), &format!("JDK {version}"))
}

/// [`JDKS`], and the newest.
pub fn all_jdks() -> impl Iterator<Item = u32> {
    JDKS.into_iter().chain(NEWEST_JDKS).filter(|version| has_jdk(*version))
}
