//! `make bench ARGS="ROUNDS SECTION..."`: stackweave beside async-profiler and perf. The variants of each comparison
//! take turns, so that a drift of the machine touches all alike.

mod allocator;
mod costs;
mod files;
mod idle;
mod profilers;
mod slowdown;
mod stalls;
mod switches;
mod table;
mod virtual_threads;
mod whole_cost;

type Section = fn(usize);

const SECTIONS: [(&str, Section); 15] = [
    ("default", whole_cost::default_rate),
    ("slowdown", slowdown::workloads),
    ("service", slowdown::service),
    ("steady", slowdown::steady_service),
    ("memory", slowdown::memory),
    ("idle", idle::idle_agent),
    ("offcpu", switches::off_cpu),
    ("nativemem", allocator::hooks),
    ("stall", stalls::services),
    ("virtual", virtual_threads::costs),
    ("sidecar", costs::sidecar),
    ("scaling", costs::scaling),
    ("map", files::large_map),
    ("convert", files::large_profile),
    ("jfr", files::large_recording),
];

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let rounds = arguments.iter().find_map(|word| word.parse().ok()).unwrap_or(5);
    let is_named = |name: &str| arguments.iter().any(|word| word == name);
    if is_named("gap") {
        return whole_cost::gap(rounds);
    }
    for (name, run) in SECTIONS {
        if is_named(name) || !SECTIONS.iter().any(|(name, _)| is_named(name)) {
            run(rounds);
        }
    }
}
