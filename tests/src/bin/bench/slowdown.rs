//! What each profiler costs its target. They take turns on one warm JVM, since no two JVMs compile alike.

use std::time::{Duration, Instant};

use stackweave::target::now;
use stackweave_tests::process::{Running, Scratch, megabytes};
use stackweave_tests::tools::{java, words};

use crate::profilers::{PROFILERS, Profiler};
use crate::table::{cell, compare, interleave, median};

pub const JDK: u32 = 21;
/// perf needs the first, and the others make all of the code as a profiler would have it compiled.
const FLAGS: &str =
    "-XX:+PreserveFramePointer -XX:+UnlockDiagnosticVMOptions -XX:+DebugNonSafepoints -Dknown.progress=true";
const OWN_CPU: &str = "profiler's own µs a sample";
pub const WARM_UP: Duration = Duration::from_millis(800);
/// A machine's speed drifts, so many short turns tell more than a few long ones.
const TURN: Duration = Duration::from_secs(1);
pub const TURNS_IN_A_ROUND: usize = 3;

/// Each turn is compared with the turn without a profiler that is next to it. The speed is the first column.
fn print_slowdowns<const N: usize>(profilers: &[(&str, Profiler)], results: &[Vec<[f64; N]>]) {
    let slowdowns =
        |index: usize| results[index].iter().zip(&results[0]).map(|(with, none)| 100.0 * (1.0 - with[0] / none[0]));
    println!("\n| | slowdown, % | of async-profiler's |\n|---|---|---|");
    for (index, (name, _)) in profilers.iter().enumerate().skip(1) {
        println!("| {name} | {} | {:.2} |", cell(slowdowns(index)), median(slowdowns(index)) / median(slowdowns(1)));
    }
}

/// Rounds a second, by the workload's own reports.
pub fn speed(jvm: &Running) -> f64 {
    let start = now() as f64;
    std::thread::sleep(TURN);
    let report = |line: &str| {
        let (time, rounds) = line.strip_prefix("at ")?.split_once(' ')?;
        Some([time.parse::<f64>().ok()?, rounds.parse().ok()?])
    };
    let text = jvm.stdout();
    let whole_lines = text[..text.rfind('\n').unwrap_or(0)].lines();
    let reports: Vec<_> = whole_lines.rev().map_while(report).take_while(|[time, _]| *time >= start).collect();
    let [last, .., first] = reports[..] else { panic!("a round takes longer than half a turn") };
    1e9 * (last[1] - first[1]) / (last[0] - first[0])
}

pub fn workloads(rounds: usize) {
    let scratch = Scratch::default();
    for (case, warm_up, rates) in [
        ("Known split", 2.0, &[5000, 99][..]),
        ("Known deep", 2.0, &[5000]),
        ("-Dknown.units=3 Compile", 45.0, &[5000, 99]),
    ] {
        let jvm = scratch.ready(&java(JDK, &format!("{FLAGS} {case} 36000")));
        jvm.wait_for_work(warm_up);
        for hertz in rates {
            let (title, turns) =
                (format!("{} at {hertz} Hz", case.trim_start_matches("-Dknown.units=3 ")), rounds * TURNS_IN_A_ROUND);
            print_slowdowns(
                &PROFILERS,
                &interleave(&title, ["rounds a second", OWN_CPU], &PROFILERS, turns, |profiler| {
                    let (speed, own) =
                        profiler.during(&scratch, &jvm, *hertz, || std::thread::sleep(WARM_UP), || speed(&jvm));
                    [speed, own.microseconds_a_sample]
                }),
            );
        }
    }
}

pub fn service(rounds: usize) {
    let scratch = Scratch::default();
    let service = scratch.ready(&java(JDK, &format!("{FLAGS} Service")));
    let port = service.number_after("ready");
    let load =
        |seconds: u64| scratch.run(&words(&format!("wrk -t1 -c8 -d{seconds}s --latency http://127.0.0.1:{port}/")));
    let milliseconds = |line: &str| {
        let text = line.trim().strip_prefix("99%")?.trim();
        let mut units = [("us", 1e-3), ("ms", 1.0), ("s", 1e3)].into_iter();
        units.find_map(|(unit, factor)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * factor))
    };
    load(15);
    for hertz in [5000, 99] {
        let (title, columns) = (format!("Netty under wrk at {hertz} Hz"), ["requests a second", "p99 ms", OWN_CPU]);
        print_slowdowns(
            &PROFILERS,
            &interleave(&title, columns, &PROFILERS, rounds * TURNS_IN_A_ROUND, |profiler| {
                let (measured, own) =
                    profiler.during(&scratch, &service, hertz, || drop(load(1)), || load(TURN.as_secs()));
                let latency = measured.stdout().lines().find_map(milliseconds).expect("wrk prints its percentiles");
                [measured.number_after("Requests/sec:"), latency, own.microseconds_a_sample]
            }),
        );
    }
}

/// One wrk runs all the while, as each start of one gives it and the service other cores, and so another speed.
pub struct SteadyLoad(Running);

impl SteadyLoad {
    pub fn start(scratch: &Scratch, service: &Running) -> Self {
        Self(scratch.start(&words(&format!("wrk -t1 -c8 -d10h http://127.0.0.1:{}/", service.number_after("ready")))))
    }

    /// It writes each request with one system call.
    fn requests(&self) -> f64 {
        let counts = std::fs::read_to_string(format!("/proc/{}/io", self.0.pid())).expect("wrk runs");
        counts.lines().find_map(|line| line.strip_prefix("syscw: ")?.parse().ok()).expect("a count")
    }

    /// Requests a second, over one turn.
    pub fn speed(&self) -> f64 {
        let (start, before) = (Instant::now(), self.requests());
        std::thread::sleep(TURN);
        (self.requests() - before) / start.elapsed().as_secs_f64()
    }
}

pub fn steady_service(rounds: usize) {
    let scratch = Scratch::default();
    let service = scratch.ready(&java(JDK, &format!("{FLAGS} Service")));
    let load = SteadyLoad::start(&scratch, &service);
    service.wait_for_work(15.0);
    let (profilers, columns) = ([PROFILERS[0], PROFILERS[1], PROFILERS[3]], ["requests a second", OWN_CPU]);
    let turns = interleave(
        "Netty under steady load at 5000 Hz",
        columns,
        &profilers,
        3 * rounds * TURNS_IN_A_ROUND,
        |profiler| {
            let (speed, own) =
                profiler.during(&scratch, &service, 5000, || std::thread::sleep(WARM_UP), || load.speed());
            [speed, own.microseconds_a_sample]
        },
    );
    print_slowdowns(&profilers, &turns);
}

/// Each profiler gets a JVM of its own, as agents stay loaded.
pub fn memory(rounds: usize) {
    let scratch = Scratch::default();
    compare("Known split at 5000 Hz", ["MB added to the JVM"], &PROFILERS, rounds, |profiler| {
        let jvm = scratch.ready(&java(JDK, "Known split 600"));
        jvm.wait_for_work(0.3);
        let resident = || megabytes(jvm.pid(), "VmRSS").expect("the JVM runs");
        let before = resident();
        // By then the agent's ring has been written all round.
        [profiler.during(&scratch, &jvm, 5000, || jvm.wait_for_work(3.0), resident).0 - before]
    });
}
