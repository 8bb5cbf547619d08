use super::*;
use crate::runtime::{Findings, Runtime};
use crate::symbol::Frame;
use crate::unwind::{Cursor, RuntimeFrame, RuntimeUnwinder, Step, Surroundings, Walk};

struct Broken;

impl RuntimeUnwinder for Broken {
    fn owns(&self, _: &Cursor, _: &Surroundings<'_>) -> bool {
        true
    }

    fn step(&mut self, _: &mut Walk<'_>) -> Result<Step, Stop> {
        panic!("a planted bug")
    }
}

impl Runtime for Broken {
    fn engine(&self) -> &'static str {
        "broken"
    }

    fn is_ready(&self) -> bool {
        true
    }

    fn frame(&mut self, _: RuntimeFrame) -> Option<Frame> {
        None
    }

    fn findings(&mut self) -> Findings {
        Findings::default()
    }

    fn shed(&mut self) {}
}

#[test]
fn a_walker_that_panics_costs_only_its_stack() {
    let taps = vec![vec![Tap { metric: 0, times: 1, over: 1, only_locks: false }]];
    let kernel = Some(KernelNames::known(crate::symbol::Kernel::parse(std::io::empty()), 0));
    let origin = Origin::File { build_ids: FxHashMap::default(), kernel };
    let mut weaver = Weaver::new(vec![Metric::unnamed()], taps, Detail::default(), origin, 0);
    let registers = Some(Cursor::caller(1, 8, None).registers);
    let sample = |pid| Event::Sample(Box::new(Sample { pid, weight: 1, registers, ..Sample::default() })).at(1);
    weaver.take(sample(-7));
    for _ in 0..10 {
        weaver.processes.get_mut(&-7).unwrap().runtime = Some(Box::new(Broken));
        weaver.take(sample(-7));
    }
    assert_eq!(weaver.processes[&-7].panics, MAX_PANICS);
    let (profile, summary) = weaver.cut(2, Mark::End);
    assert_eq!((profile.weights.values().sum::<u64>(), summary.samples), (11, 11));
    assert!(summary.notes[0].cause.contains("a planted bug"));
}
