//! The crate as a library: its own API, and the Rust paths of 0.1.0.
#![allow(deprecated)]

use std::time::Duration;

use stackweave::format::{Format, Style};
use stackweave::profile::{Metric, Profile};
use stackweave::record::{Detail, Origin, Tap, Weaver};
use stackweave::sample::event::PerfEvent;
use stackweave::sample::{Controls, Mark, PerCpu, Pump, Rate, Request, Scope};
use stackweave::target::{MILLISECOND, Process, SECOND, now};
use stackweave_tests::process::Scratch;
use stackweave_tests::recording::Stacks;
use stackweave_tests::tools::java;

use crate::{JAVA_SPLIT, alone};

fn folded(profile: &Profile) -> Stacks {
    let mut text = Vec::new();
    Format::Folded.write(profile, None, &Style::default(), &mut text).unwrap();
    Stacks(String::from_utf8(text).unwrap())
}

#[test]
fn a_source_a_pump_and_a_weaver_make_a_profile() {
    let _machine = alone();
    let scratch = Scratch::default();
    let jvm = scratch.ready(&java(17, "Known split 600"));
    let event = PerfEvent { exclude_kernel: true, ..PerfEvent::clock() };
    let request = Request { side_band: true, ..Request::new(0, event, Rate::Period(MILLISECOND / 2)) };
    let source = PerCpu::open(request, Scope::Processes(vec![Process(jvm.pid())])).unwrap();
    let taps = vec![vec![Tap { metric: 0, times: 1, over: 1, only_locks: false }]];
    let mut weaver = Weaver::new(vec![Metric::new("cpu", "count")], taps, Detail::default(), Origin::Live, now());
    let pump = Pump::start(vec![Box::new(source)], Controls::default(), Some(now() + 3 * SECOND), None).unwrap();
    while let Some(batch) = pump.receive() {
        for timed in batch.events {
            weaver.take(timed);
        }
        weaver.end_batch(batch.time);
    }
    let (profile, summary) = weaver.cut(now(), Mark::End);
    folded(&profile).assert_split(JAVA_SPLIT);
    assert!(summary.headline().contains("engine vm"), "{}", summary.headline());
}

#[test]
fn a_recording_reads_back_from_its_file() {
    let _machine = alone();
    let scratch = Scratch::default();
    let jvm = scratch.ready(&java(17, "Known split 600"));
    let recording = stackweave::Recording::new([jvm.pid() as u32], Duration::from_secs(3)).frequency(2000);
    recording.run().unwrap().write(scratch.path("out.pb.gz")).unwrap();
    stackweave::Profile::read(scratch.path("out.pb.gz")).unwrap().write(scratch.path("out.folded")).unwrap();
    Stacks(scratch.read("out.folded")).assert_split(JAVA_SPLIT);
}
