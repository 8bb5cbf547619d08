use std::cell::Cell;
use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use super::*;
use crate::core::arch::Cursor;
use crate::core::format::{Format, Style};
use crate::core::model::{FileImage, Frame, Kind, Mapping, RawFrame, RuntimeFrame, RuntimeId, Snapshot, Tier};
use crate::core::process::{Jitdump, PerfMap, ProcessView};
use crate::core::profile::{Metric, View};
use crate::core::runtime::{Durability, Host, Instance, PerfMapUse};
use crate::core::unwind::{RuntimeUnwinder, Step, Surroundings, Walk};

const PID: Pid = 7;
/// `cube` has a frame of 16 bytes at its call, and the entry of the PLT has none.
const ELF: &[u8] = include_bytes!("../../../tests/fixtures/small.elf");
const IN_CUBE: u64 = 0x1281;
/// It is inlined into `cube`.
const IN_SQUARE: u64 = 0x1272;
const IN_PLT: u64 = 0x1261;
const GENERATED: u64 = 0x9000;

fn at(milliseconds: u64) -> Timestamp {
    Timestamp::BOOT + Duration::from_millis(milliseconds)
}

fn mapping(start: u64, path: &str) -> Mapping {
    Mapping { range: start..start + 0x1000, offset: 0, executable: true, device: (0, 0), inode: 0, path: path.into() }
}

/// A machine, its one kind of process, and its clock.
#[derive(Clone, Default)]
struct Imagined {
    now: Rc<Cell<Timestamp>>,
    /// What `/proc` would show.
    mappings: Rc<Cell<Vec<Mapping>>>,
    /// Whoever holds it keeps the symbols from being read.
    disk: Arc<Mutex<()>>,
    /// As the process of a `perf.data` has left it.
    finished_map: Option<PathBuf>,
}

struct SlowFile(Arc<Mutex<()>>);

impl FileImage for SlowFile {
    fn length(&self) -> u64 {
        ELF.len() as u64
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Option<()> {
        let _turn = (std::thread::current().name() == Some("names")).then(|| self.0.lock());
        ELF.to_vec().read_at(offset, buffer)
    }
}

impl Clock for Imagined {
    fn now(&self) -> Timestamp {
        self.now.get()
    }

    fn date(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + (self.now.get() - Timestamp::BOOT)
    }
}

impl Machine for Imagined {
    fn view(&self, _: Pid, _: Option<&dyn ProcessView>) -> Box<dyn ProcessView> {
        Box::new(self.clone())
    }
}

impl ProcessView for Imagined {
    fn mappings(&self) -> Vec<Mapping> {
        self.mappings.take()
    }

    fn file_image(&self, _: &Mapping) -> Option<Arc<dyn FileImage>> {
        Some(Arc::new(SlowFile(self.disk.clone())))
    }

    fn perf_map(&self) -> Option<PerfMap<'_>> {
        Some(PerfMap::Finished { path: self.finished_map.as_ref()? })
    }

    fn jitdump(&self, _: &Mapping) -> Option<Jitdump> {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/small.jitdump");
        Some(Jitdump { file: File::open(path).ok()?, clock_offset: 0 })
    }
}

/// The three ways in which a runtime can take part in a walk, and a bug.
#[derive(Clone, Copy, Debug)]
enum Imitation {
    /// Several frames for one of generated code.
    Inliner,
    /// Several frames in the place of a native one.
    Interpreter,
    /// Its own tables for a part of a file.
    Tabled,
    Broken,
}

impl Runtime for Imitation {
    fn name(&self) -> &'static str {
        "imitation"
    }

    fn detect(&self, host: &Host<'_>) -> Option<Box<dyn Instance>> {
        Some(Box::new((*self, host.id)))
    }
}

impl RuntimeUnwinder for (Imitation, RuntimeId) {
    fn claims(&self, cursor: &Cursor, around: &Surroundings<'_>) -> bool {
        match self.0 {
            Imitation::Inliner => around.code.is_generated(cursor.pc()),
            Imitation::Interpreter => cursor.pc() == IN_CUBE,
            Imitation::Tabled => cursor.pc() == IN_PLT,
            Imitation::Broken => true,
        }
    }

    fn step(&mut self, walk: &mut Walk<'_>) -> Result<Step, Stop> {
        let frame = |function| RuntimeFrame { runtime: self.1, function, position: 0, tier: Tier::Optimised };
        walk.frames.extend([0, 1].map(frame).map(RawFrame::Runtime));
        let sp = walk.cursor.sp();
        match self.0 {
            Imitation::Inliner => Ok(Step::Caller(Cursor::caller(walk.stack.word(sp)?, sp + 8, None))),
            Imitation::Interpreter => walk.native_caller(),
            Imitation::Tabled => Ok(Step::Root),
            Imitation::Broken => panic!("a planted bug"),
        }
    }
}

impl Instance for (Imitation, RuntimeId) {
    fn status(&self) -> Status {
        let perf_map = PerfMapUse::Needless;
        Status {
            engine: "imitation",
            is_ready: true,
            generates_code: true,
            durability: Durability::Lasting,
            perf_map,
            cure_for_unnamed_code: None,
        }
    }

    fn frame(&mut self, frame: RuntimeFrame) -> Option<Frame> {
        Some(Frame::new(format!("{:?}{}", self.0, frame.function), Kind::Native))
    }
}

/// It has seen a process `app` start and map its code.
fn pipeline(machine: &Imagined, runtimes: &'static [&'static dyn Runtime]) -> Pipeline {
    let world = World { clock: Rc::new(machine.clone()), runtimes, ..World::of(machine.clone(), KernelNames::none()) };
    let detail = Detail { threads: true, ..Detail::default() };
    let mut pipeline = Pipeline::new(Routes::direct(vec![Metric::new("faults", "count")]), detail, world, at(0));
    pipeline.take(Event::Exec { pid: PID, tid: PID, name: "app".into() }.at(at(0)));
    for mapping in [mapping(0x1000, "/none/small.elf"), mapping(GENERATED, "//anon")] {
        pipeline.take(Event::Map { pid: PID, mapping: Box::new(mapping) }.at(at(0)));
    }
    pipeline
}

fn sample(pc: u64, words: &[u64]) -> Sample {
    let stack = words.iter().flat_map(|word| word.to_le_bytes()).collect();
    let snapshot = Snapshot::new(Cursor::caller(pc, 0x8000, None).registers, stack);
    Sample { pid: PID, tid: PID, weight: 1, user: UserStack::Copied(snapshot), ..Sample::default() }
}

fn in_cube() -> Sample {
    Sample { user: UserStack::Chain(vec![IN_CUBE]), ..sample(0, &[]) }
}

fn cut(pipeline: &mut Pipeline, milliseconds: u64, mark: Mark, view: View) -> (String, Summary) {
    let (profile, summary) = pipeline.cut(at(milliseconds), mark, Circumstances::default());
    let mut text = Vec::new();
    Format::Folded.write(&profile, None, &Style { view, ..Style::default() }, &mut text).unwrap();
    (String::from_utf8(text).unwrap(), summary)
}

fn end(mut pipeline: Pipeline) -> (String, Summary) {
    cut(&mut pipeline, 9000, Mark::End, View::default())
}

#[test]
fn three_runtimes_of_one_process_share_a_stack_and_keep_their_own_names() {
    let mut pipeline =
        pipeline(&Imagined::default(), &[&Imitation::Inliner, &Imitation::Interpreter, &Imitation::Tabled]);
    for time in [1, 2] {
        pipeline.take(Event::from(sample(GENERATED, &[IN_CUBE, 0, IN_PLT])).at(at(time)));
    }
    assert!(pipeline.allows_delay());
    assert_eq!(end(pipeline).0, "app;Tabled1;Tabled0;Interpreter1;Interpreter0;Inliner1;Inliner0 2\n");
}

#[test]
fn a_stack_waits_for_its_symbols_without_holding_the_next_one_up() {
    let machine = Imagined::default();
    let (mut pipeline, busy) = (pipeline(&machine, &[]), machine.disk.lock());
    pipeline.take(Event::from(sample(IN_PLT, &[IN_CUBE])).at(at(1)));
    pipeline.take(Event::from(Sample { user: UserStack::Missing, ..in_cube() }).at(at(2)));
    pipeline.end_batch(at(1000));
    assert_eq!(pipeline.summary().samples, 1);
    drop(busy);
    let (folded, summary) = end(pipeline);
    assert_eq!(folded, "app;[truncated] 1\napp;[truncated];cube;elsewhere@plt 1\n");
    assert_eq!(
        summary.truncated,
        [(Truncation::Walk(Stop::CopyEnded), 1), (Truncation::Walk(Stop::NoStack), 1)].into()
    );
}

#[test]
fn a_waker_s_inlined_frames_run_from_its_leaf_also_if_they_are_named_late() {
    use crate::core::model::{Interrupt, Waker, Wakeup};
    let (machine, token) = (Imagined::default(), Token::fresh());
    let (mut pipeline, busy) = (pipeline(&machine, &[]), machine.disk.lock());
    let in_square = || Sample { user: UserStack::Chain(vec![IN_SQUARE]), ..in_cube() };
    let wakeup = Wakeup { woken: PID, sample: in_square(), interrupt: Interrupt::None, outsider: None };
    pipeline.take(Event::from(Sample { token: Some(token), ..in_square() }).at(at(1)));
    pipeline.take(Event::Woken { token, waker: Waker::Seen(Box::new(wakeup)) }.at(at(2)));
    drop(busy);
    pipeline.take(Event::Settle { token, weight: 5 }.at(at(3)));
    assert_eq!(end(pipeline).0, "app;cube;square;--;square;cube;app 5\n");
}

#[test]
fn a_held_sample_counts_as_it_is_settled_in_each_window_until_it_is_released() {
    let (machine, token) = (Imagined::default(), Token::fresh());
    let mut pipeline = pipeline(&machine, &[]);
    pipeline.take(Event::from(Sample { token: Some(token), ..in_cube() }).at(at(1)));
    let mut window = |end: u64, events: Vec<Event>| {
        for event in events {
            pipeline.take(event.at(at(end - 1)));
        }
        machine.now.set(at(end));
        let (folded, summary) = cut(&mut pipeline, end, Mark::Window, View::default());
        (folded, summary.samples, summary.duration.as_millis())
    };
    let settle = |weight| Event::Settle { token, weight };
    assert_eq!(window(1000, vec![]), (String::new(), 0, 1000));
    assert_eq!(window(3000, vec![settle(5), settle(6)]), ("app;cube 11\n".into(), 1, 2000));
    assert_eq!(window(4000, vec![settle(2), Event::Release(token), settle(9)]), ("app;cube 2\n".into(), 1, 1000));
    let (last, _) = pipeline.cut(at(5000), Mark::End, Circumstances::default());
    assert_eq!(last.start, Some(SystemTime::UNIX_EPOCH + Duration::from_secs(4)));
}

#[test]
fn a_child_has_its_parent_s_code_until_its_exec_and_a_thread_the_name_of_its_time() {
    let mut pipeline = pipeline(&Imagined::default(), &[]);
    let events = [
        Event::Fork { pid: PID, tid: 8, parent: PID, parent_tid: PID },
        Event::ThreadName { pid: PID, tid: 8, name: "worker of the first pool".into() },
        Event::Rename { pid: PID, tid: 8, name: "worker of the f".into() },
        Sample { tid: 8, ..in_cube() }.into(),
        Event::Rename { pid: PID, tid: 8, name: "idle".into() },
        Sample { tid: 8, ..in_cube() }.into(),
        Event::Fork { pid: 9, tid: 9, parent: PID, parent_tid: PID },
        Sample { pid: 9, tid: 9, ..in_cube() }.into(),
        Event::Exec { pid: 9, tid: 9, name: "tool".into() },
        Sample { pid: 9, tid: 9, ..in_cube() }.into(),
    ];
    for (event, time) in events.into_iter().zip(1..) {
        pipeline.take(event.at(at(time)));
    }
    let (folded, _) = cut(&mut pipeline, 20, Mark::End, View { threads: true, ..View::default() });
    let expected = [
        "app;[app tid=9];cube 1",
        "app;[idle tid=8];cube 1",
        "app;[worker of the first pool tid=8];cube 1",
        "tool;[tool tid=9];[unknown] 1",
    ];
    assert_eq!(folded.lines().collect::<Vec<_>>(), expected);
}

#[test]
fn a_mapping_whose_record_was_lost_is_looked_up_but_not_for_every_sample() {
    let machine = Imagined::default();
    let mut pipeline = pipeline(&machine, &[]);
    for (now, start) in
        [(Duration::ZERO, 0x2000), (Duration::from_micros(500), 0x3000), (Duration::from_secs(1), 0x4000)]
    {
        machine.now.set(Timestamp::BOOT + now);
        machine.mappings.set(vec![mapping(start, "/none/late.elf")]);
        pipeline.take(Event::from(sample(start + 0x281, &[0])).at(at(1)));
    }
    assert_eq!(end(pipeline).0, "app;[truncated];[unknown] 1\napp;[truncated];cube 2\n");
}

#[test]
fn a_recorded_process_is_named_by_its_map_though_it_has_only_files_and_by_a_jitdump_that_comes_later() {
    const IN_JITDUMP: u64 = 0x7f1a_4edc_e410;
    let map = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&map, "3000 10 builtin\n").unwrap();
    let mut pipeline = pipeline(&Imagined { finished_map: Some(map.path().into()), ..Imagined::default() }, &[]);
    let mapped = |start, path| Event::Map { pid: PID, mapping: Box::new(mapping(start, path)) };
    let sampled = |pc| Event::from(Sample { user: UserStack::Chain(vec![pc]), ..in_cube() });
    let events = [
        Event::Exec { pid: PID, tid: PID, name: "app".into() },
        mapped(0x1000, "/none/small.elf"),
        sampled(0x3008),
        mapped(0x5000, "/none/jit-7.dump"),
        mapped(IN_JITDUMP & !0xfff, "//anon"),
        sampled(IN_JITDUMP),
    ];
    for (event, time) in events.into_iter().zip(20_000_000..) {
        pipeline.take(event.at(at(time)));
    }
    let (folded, _) = cut(&mut pipeline, 20_000_100, Mark::End, View::default());
    assert_eq!(folded, "app;<anonymous> [eval]:1_[j] 1\napp;builtin_[j] 1\n");
}

#[test]
fn a_map_names_what_a_file_s_symbols_do_not_also_while_those_are_being_read() {
    let map = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&map, "1000 400 builtin\n").unwrap();
    let machine = Imagined { finished_map: Some(map.path().into()), ..Imagined::default() };
    let mut pipeline = pipeline(&machine, &[]);
    let disk = machine.disk.lock();
    for pc in [0x1008, IN_CUBE] {
        pipeline.take(Event::from(Sample { user: UserStack::Chain(vec![pc]), ..in_cube() }).at(at(1)));
    }
    drop(disk);
    assert_eq!(end(pipeline).0, "app;builtin_[j] 1\napp;cube 1\n");
}

#[test]
fn a_process_that_has_ended_is_let_go_once_no_sample_can_come() {
    let mut pipeline = pipeline(&Imagined::default(), &[&Imitation::Inliner]);
    pipeline.take(Event::from(in_cube()).at(at(1)));
    pipeline.take(Event::Exit { pid: PID, tid: PID }.at(at(2)));
    let mut is_known_at = |time| {
        pipeline.end_batch(at(time));
        !pipeline.runtimes_of(PID).is_empty()
    };
    let first_unknown = (250..10_000).step_by(250).find(|time| !is_known_at(*time));
    assert_eq!(first_unknown, Some(3250));
}

#[test]
fn a_walker_that_panics_costs_only_its_stack_and_is_soon_left_out() {
    let mut pipeline = pipeline(&Imagined::default(), &[&Imitation::Broken]);
    for time in 0..10 {
        assert_eq!(pipeline.processes.may_walk(PID), time < 3);
        pipeline.take(Event::from(sample(IN_CUBE, &[0])).at(at(time)));
    }
    let (folded, summary) = end(pipeline);
    assert_eq!((&*folded, summary.samples), ("app;[truncated] 10\n", 10));
    assert!(summary.notes[0].cause.contains("a planted bug"));
}
