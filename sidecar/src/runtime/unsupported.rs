//! The little that is known of the runtimes whose memory is not read.

/// Threads begin in these, which do not all say so in their unwind tables: the C library's, and Go's.
const FIRST_FUNCTIONS: [&str; 10] = [
    "_start",
    "_dl_start_user",
    "clone",
    "__clone",
    "clone3",
    "__clone3",
    "runtime.goexit.abi0",
    "runtime.mstart.abi0",
    "runtime.rt0_go.abi0",
    "runtime.goexit",
];

/// By the start of the program's name.
const PERF_MAP_SWITCHES: [(&str, &str); 8] = [
    ("python", "turn on the perf map of the JIT compiler that it has loaded"),
    (
        "deno",
        "start it through `stackweave record`, or with --v8-flags=--perf-basic-prof,--interpreted-frames-native-stack",
    ),
    ("bun", "start it through `stackweave record`, or with BUN_JSC_useJITDump=1 if its version has that"),
    ("dotnet", "start it with DOTNET_PerfMapEnabled=3"),
    ("beam", "start it with `+JPperf map`"),
    ("ruby", "start it with --yjit --yjit-perf"),
    ("php", "start it with opcache.jit_debug=0x10"),
    ("wasmtime", "start it with --profile=perfmap"),
];

pub fn starts_thread(function: &str) -> bool {
    FIRST_FUNCTIONS.contains(&function)
}

/// For generated code in a process that has no runtime of ours, and no map.
pub fn cure_for_unmapped(program: &str) -> &'static str {
    let known = PERF_MAP_SWITCHES.iter().find(|(name, _)| program.starts_with(name));
    known.map_or("have what generates the code write a perf map or a jitdump file", |(_, cure)| cure)
}
