//! `make soak ARGS=SAMPLES`: hostile JVMs under each collector, JVMs whose native code has signal habits of its own, JVMs
//! that only start and end, and then every runtime under every event, until there are so many samples. A second argument
//! picks the last part's programs by a text of their command, and leaves the other parts out.

use std::sync::Mutex;

use stackweave_tests::neighbours;
use stackweave_tests::recording::Recording;
use stackweave_tests::soak::hostile::{COLLECTORS, has_collector, hook_rounds, round};
use stackweave_tests::soak::subjects;
use stackweave_tests::soak::tally::Tally;
use stackweave_tests::tools::{all_jdks, java};

/// Both engines at 5 kHz, on a core or more.
const HOSTILE_SAMPLES_A_SECOND: f64 = 12_000.0;
/// Of a subject's CPU time.
const SUBJECT_SAMPLES_A_SECOND: f64 = 20_000.0;
const SUBJECTS_AT_ONCE: usize = 2;
/// For each JDK. At 20 kHz a signal meets a given microsecond of a start in one of fifty.
const STARTS: usize = 100;

fn hostile_jvms(goal: u64) -> Tally {
    let pairs = all_jdks().flat_map(|jdk| COLLECTORS.map(|collector| (jdk, collector)));
    let pairs: Vec<_> = pairs.filter(|(jdk, collector)| has_collector(*jdk, collector)).collect();
    let seconds = (goal as f64 / pairs.len() as f64 / HOSTILE_SAMPLES_A_SECOND).min(120.0);
    let mut tally = Tally::default();
    for (jdk, collector) in pairs {
        tally.merge(round(jdk, collector, seconds));
        hook_rounds(jdk, collector, 12);
        println!("JDK {jdk}, {collector}: {} samples so far", tally.samples());
    }
    tally
}

fn neighbours() {
    for jdk in all_jdks() {
        for case in neighbours::cases() {
            for hertz in [99, 999, 5000] {
                neighbours::launch(jdk, &format!("--capture perf -F {hertz}"), &case, 2.0);
            }
        }
        println!("JDK {jdk}, with neighbours");
    }
}

fn starts() {
    for jdk in all_jdks() {
        for _ in 0..STARTS {
            Recording::launch("--java asgct -F 20000", java(jdk, "Known split 0.001"));
        }
        println!("JDK {jdk}, {STARTS} starts");
    }
}

/// Each subject has a round, and more until the tally has reached the goal.
fn runtimes(tally: Tally, goal: u64, text: &str) -> Tally {
    let all: Vec<_> = subjects::all().into_iter().filter(|subject| subject.is(text)).collect();
    assert!(!all.is_empty(), "no program's command has `{text}`");
    let seconds = goal.saturating_sub(tally.samples()) as f64 / all.len() as f64 / SUBJECT_SAMPLES_A_SECOND;
    let (tally, rounds) = (Mutex::new(tally), Mutex::new(all.iter().cycle().enumerate()));
    let work = || {
        loop {
            let (number, subject) = rounds.lock().unwrap().next().expect("a cycle");
            if number >= all.len() && tally.lock().unwrap().samples() >= goal {
                return;
            }
            let more = subject.round(seconds.clamp(1.0, 120.0));
            let mut tally = tally.lock().unwrap();
            tally.merge(more);
            println!("round {number}: {} samples so far", tally.samples());
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..SUBJECTS_AT_ONCE {
            scope.spawn(work);
        }
    });
    tally.into_inner().unwrap()
}

fn main() {
    let goal: u64 = std::env::args().nth(1).map_or(50_000_000, |goal| goal.parse().expect("a number of samples"));
    let tally = match std::env::args().nth(2) {
        Some(text) => runtimes(Tally::default(), goal, &text),
        None => {
            let tally = hostile_jvms(goal / 10);
            neighbours();
            starts();
            runtimes(tally, goal, "")
        }
    };
    println!("{tally}\nno crash, hang or panic in {} samples", tally.samples());
    tally.assert_bounds();
}
