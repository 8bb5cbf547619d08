use nix::errno::Errno;

use super::*;
use crate::core::model::State;
use crate::core::source::exact::Exact;
use crate::core::source::perf_event::PerfEvent;
use crate::core::source::{Coverage, FrameSize, SourcePlan, WaitFilter};

const FORBIDDEN: Access = Access::Forbidden(Errno::EPERM);

/// It has a PMU, and every event that needs no look at `/sys`.
struct Imagined(Access);

impl Host for Imagined {
    fn access(&self) -> Access {
        self.0
    }

    fn max_sample_rate(&self) -> Option<u64> {
        Some(10_000)
    }

    fn event(&self, name: &str, others: &[&str]) -> Result<PerfEvent> {
        PerfEvent::parse(name, others)
    }

    fn check(&self, _: &PerfEvent) -> Result<(), Advice> {
        Ok(())
    }

    fn exact_capture(&self, _: u64, _: u32, _: Programs) -> Result<Exact, Advice> {
        Err(Advice::new("there is no BPF", "imagine some"))
    }
}

fn events(list: &str) -> Options {
    Options { events: list.split_terminator(',').map(String::from).collect(), ..Options::default() }
}

/// Each source with its rate, and the metrics that it feeds.
fn sources(options: &Options, access: Access, coverage: Coverage) -> String {
    let plan = Plan::new(options, &Imagined(access)).unwrap();
    let describe = |source: SourcePlan| {
        let (kind, request) = match &source {
            SourcePlan::Samples(request) => (request.event.name.as_str(), request),
            SourcePlan::Waits(request, filter) => (if filter.wants_all() { "waits" } else { "some waits" }, request),
        };
        let routes = plan.routes.by_probe[usize::from(request.probe)].iter();
        let metrics: Vec<_> = routes.map(|route| &*plan.routes.metrics[usize::from(route.metric)].name).collect();
        let mode = if request.event.exclude_kernel { ":u" } else { "" };
        let side_band = if request.side_band { "*" } else { "" };
        format!("{side_band}{kind}{mode} {:?} > {}", request.rate, metrics.join(" "))
    };
    plan.probes.sources(coverage).into_iter().map(describe).collect::<Vec<_>>().join("; ")
}

#[test]
fn each_event_gets_its_sources_and_one_of_them_the_side_band() {
    let waits = WaitFilter { states: vec![State::Uninterruptible], ..WaitFilter::default() };
    let table = [
        (events(""), "*cpu Period(10101010) > cpu"),
        (Options { frequency: Some(1000), user_only: true, ..events("cpu,cpu") }, "*cpu:u Period(1000000) > cpu"),
        (Options { frequency: Some(50), ..events("offcpu") }, "*waits AtMost(50) > offcpu"),
        (Options { period: Some(7), ..events("offcpu") }, "*waits Period(7) > offcpu"),
        (events("cpu,wall,offcpu"), "*cpu Period(10101010) > cpu wall; waits AtMost(2000) > wall offcpu"),
        (Options { waits, ..events("offcpu,lock") }, "*waits AtMost(2000) > lock; some waits AtMost(2000) > offcpu"),
        (events("faults,cycles"), "*faults AtMost(2000) > faults; cycles Frequency(99) > cycles"),
        (events("alloc"), ""),
    ];
    for (options, expected) in table {
        assert_eq!(sources(&options, Access::Kernel, Coverage::All(FrameSize::Any)), expected);
    }
    let beside_runtime = Coverage::AllButCpu(FrameSize::Small);
    assert_eq!(sources(&events("cpu,lock"), Access::UserOnly, beside_runtime), "*waits:u AtMost(2000) > lock");
    assert_eq!(sources(&events("cpu,lock"), FORBIDDEN, beside_runtime), "");
    assert_eq!(sources(&events("cpu,lock"), Access::Kernel, Coverage::Standby), "*cpu Period(10101010) > cpu");
}

#[test]
fn a_period_is_in_bytes_unless_another_event_takes_it() {
    let plan = |list| Plan::new(&Options { period: Some(1 << 20), ..events(list) }, &Imagined(Access::Kernel)).unwrap();
    let probes = plan("alloc,nativemem,lock").probes;
    assert_eq!([probes.allocations.unwrap().interval, probes.native_memory.unwrap().interval], [1 << 20; 2]);
    assert!(matches!(probes.wait_rate, Rate::AtMost(DEFAULT_BUDGET)));
    let beside_clock = plan("cpu,alloc");
    assert_eq!(beside_clock.probes.allocations.unwrap().interval, 512 << 10);
    assert!(beside_clock.notes[0].cause.starts_with("-c is the period of the other events"));
}

#[test]
fn only_a_clock_on_its_own_may_signal() {
    let allows = |list| Plan::new(&events(list), &Imagined(Access::Kernel)).unwrap().probes.allow_signals();
    assert_eq!(["cpu", "cpu,alloc,lock"].map(allows), [true; 2]);
    assert_eq!(["wall", "cpu,offcpu,lock", "cpu,faults", "alloc"].map(allows), [false; 4]);
}

#[test]
fn what_cannot_work_is_refused_with_its_cause() {
    let table = [
        (Options { frequency: Some(20_000), ..events("") }, Access::Kernel, "the limit here is 10000 Hz"),
        (Options { live: true, ..events("cpu") }, Access::Kernel, "--live applies only to -e alloc"),
        (Options { tracepoint_filter: Some("a".into()), ..events("faults") }, Access::Kernel, "--filter applies"),
        (Options { period: Some(10), ..events("cycles") }, Access::Kernel, "no time to run"),
        (events("cs"), Access::UserOnly, "happens in the kernel"),
        (Options { capture: Capture::Bpf, ..events("") }, Access::Kernel, "cannot be had: there is no BPF"),
        (Options { capture: Capture::Bpf, ..events("") }, FORBIDDEN, "perf events are forbidden"),
        (Options { capture: Capture::Bpf, ..events("cycles:p") }, Access::Kernel, "only perf can copy"),
        (Options { stack_size: Some(1 << 17), ..events("") }, Access::Kernel, "no more than 64k"),
        (events("wall"), FORBIDDEN, "perf events are forbidden"),
    ];
    for (options, access, cause) in table {
        let error = Plan::new(&options, &Imagined(access)).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn only_a_capture_that_was_wanted_is_missed() {
    let is_missed = |options| Plan::new(&options, &Imagined(Access::Kernel)).unwrap().without_exact_capture.is_some();
    let table = [events("cpu"), events("alloc"), Options { capture: Capture::Perf, ..events("cpu") }];
    assert_eq!(table.map(is_missed), [true, false, false]);
}
