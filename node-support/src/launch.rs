//! How a Node that we start, and those that it starts, come to write perf maps.
//!
//! `NODE_OPTIONS` cannot carry the last two flags, and without them V8 leaves a log in the working directory. So
//! the flags go into the arguments: directly, or through a script that stands in for `node` on PATH.

pub const PROGRAMS: [&str; 2] = ["node", "nodejs"];

const FLAGS: [&str; 4] =
    ["--perf-basic-prof", "--interpreted-frames-native-stack", "--no-logfile-per-isolate", "--logfile=+"];

/// A Node with this in a flag has restricted permissions, and would refuse to read the preload.
pub const RESTRICTING: &str = "-permission";

pub const PRELOAD_NAME: &str = "preload.cjs";
pub const PRELOAD: &str = include_str!("preload.cjs");

/// The module that samples allocations. [`PRELOAD`] loads it from its own directory, if the variable is set.
pub const ALLOCATIONS_NAME: &str = "allocations.cjs";
/// Its text.
pub const ALLOCATIONS: &str = include_str!("allocations.cjs");
/// It holds `INTERVAL,live,SOCKET` or `INTERVAL,all,SOCKET`.
pub const ALLOCATIONS_VARIABLE: &str = "STACKWEAVE_NODE_ALLOCATIONS";

/// `preload` is the path at which [`PRELOAD`] has been put.
pub fn flags(preload: &str) -> Vec<String> {
    FLAGS.map(String::from).into_iter().chain([format!("--require={preload}")]).collect()
}

/// A script that runs the first other `node` on PATH. It lies in `dir`.
pub fn stand_in(dir: &str, preload: &str) -> String {
    let quoted = |word: &str| format!("'{}'", word.replace('\'', "'\\''"));
    let flags: Vec<String> = flags(preload).iter().map(|flag| quoted(flag)).collect();
    format!(
        "#!/bin/sh\n\
         set -f; IFS=:; path=\n\
         for dir in $PATH; do [ \"$dir\" = {dir} ] || path=$path${{path:+:}}$dir; done\n\
         node=$(PATH=$path; command -v node) || {{ echo 'node: command not found' >&2; exit 127; }}\n\
         # A version manager's own script looks for `node` again.\n\
         case $(head -c 2 \"$node\" 2>/dev/null) in '#!') PATH=$path;; esac\n\
         case \"$* $NODE_OPTIONS\" in *{RESTRICTING}*) exec \"$node\" \"$@\";; esac\n\
         exec \"$node\" {flags} \"$@\"\n",
        dir = quoted(dir),
        flags = flags.join(" "),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_preload_knows_the_same_flags() {
        assert!(PRELOAD.contains(&format!("FLAG_COUNT = {};", flags("").len())));
        assert!([ALLOCATIONS_NAME, ALLOCATIONS_VARIABLE].iter().all(|name| PRELOAD.contains(name)));
        assert!(PRELOAD.contains(&format!("includes('{RESTRICTING}')")));
    }
}
