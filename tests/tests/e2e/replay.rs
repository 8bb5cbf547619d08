//! The walkers as pure functions: samples are captured with the memory that they read, replayed once the runtime is
//! gone, and then replayed with that memory damaged. It is written against the API of 0.1.0, and so tests that too.
#![allow(deprecated)]

use std::cell::RefCell;
use std::collections::HashMap;

use stackweave::runtime::{Host, PLUGINS, Preferences};
use stackweave::sample::event::PerfEvent;
use stackweave::sample::{Event, PerCpu, Rate, Request, Sample, Scope, Source};
use stackweave::symbol::jit::Store;
use stackweave::symbol::{AddressSpace, Modules, Region, SearchPaths, SpaceView};
use stackweave::target::{Memory, Process, ProcessMemory};
use stackweave::unwind::{Cursor, RawFrame, Stack, Surroundings, Untabled, Walk};
use stackweave_tests::process::{Running, Scratch, wait_for};
use stackweave_tests::tools::{JDKS, NODES, java, node, workload};

use crate::shared;

/// By address and length.
type Reads = HashMap<(u64, usize), Option<Vec<u8>>>;

/// Reads each place once from the process, and from then on from here.
struct Tape {
    live: Option<ProcessMemory>,
    reads: RefCell<Reads>,
    /// One read in so many is damaged.
    damage: Option<(usize, RefCell<fastrand::Rng>)>,
}

impl Memory for Tape {
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        let mut reads = self.reads.borrow_mut();
        let bytes =
            reads.entry((address, buffer.len())).or_insert_with(|| self.live.as_ref()?.bytes(address, buffer.len()));
        buffer.copy_from_slice(bytes.as_ref()?);
        if let Some((rarity, random)) = &self.damage {
            damage(buffer, *rarity, &mut random.borrow_mut());
        }
        Some(())
    }
}

fn damage(bytes: &mut [u8], rarity: usize, random: &mut fastrand::Rng) {
    if !bytes.is_empty() && random.usize(..rarity) == 0 {
        match random.u8(..4) {
            0 => bytes.fill(0xff),
            1 => bytes.fill(0),
            2 => random.fill(bytes),
            _ => bytes[random.usize(..bytes.len())] ^= 1 << random.u8(..8),
        }
    }
}

fn capture(target: &Running) -> (AddressSpace, Vec<Sample>) {
    let (process, mut modules, mut space) =
        (Process(target.pid()), Modules::new(SearchPaths::default()), AddressSpace::default());
    let event = PerfEvent { exclude_kernel: true, ..PerfEvent::clock() };
    let request = Request::new(0, event, Rate::Period(2_000_000));
    let (mut source, mut events) = (PerCpu::open(request, Scope::Processes(vec![process])).unwrap(), Vec::new());
    wait_for("samples", || {
        source.drain(&mut events);
        (events.len() >= 150).then_some(())
    });
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(process.0), nix::sys::signal::Signal::SIGSTOP).unwrap();
    for mapping in process.mappings().unwrap().into_iter().filter(|mapping| mapping.executable) {
        let module = (mapping.inode != 0 || mapping.is_vdso()).then(|| modules.get(&mapping, process, None)).flatten();
        space.insert(Region::new(mapping, module));
    }
    (
        space,
        events
            .into_iter()
            .filter_map(|timed| if let Event::Sample(sample) = timed.event { Some(*sample) } else { None })
            .collect(),
    )
}

/// The names of each sample's runtime frames. Memory is damaged once the runtime has read its layout.
fn walk_all(space: &AddressSpace, samples: &[Sample], tape: &mut Tape, seed: Option<u64>) -> Vec<Vec<String>> {
    let preferences = Preferences { lines: true, ..Preferences::default() };
    let detect = |(module, bias): &(_, u64)| {
        PLUGINS.iter().find_map(|plugin| {
            (plugin.detect)(&Host { process: Process(0), root: None, module, bias: *bias, preferences })
        })
    };
    let mut runtime = space.regions().filter_map(|region| region.module.as_ref()).find_map(detect).expect("a runtime");
    let (jit, mut untabled, mut random) =
        (Store::default(), Untabled::default(), fastrand::Rng::with_seed(seed.unwrap_or(0)));
    tape.damage = None;
    let rounds = if seed.is_some() { 12 } else { 1 };
    let walk = |(index, sample): (usize, &Sample)| {
        let (time, mut bytes, mut frames) = (1 + (index / 50) as u64 * 1_000_000_000, sample.stack.clone(), Vec::new());
        if seed.is_some() && index > 0 {
            tape.damage = Some((10 << random.u8(..8), RefCell::new(random.fork())));
            bytes.chunks_mut(8).take(400).for_each(|word| damage(word, 300, &mut random));
        }
        let (code, cursor) =
            (SpaceView { space, memory: &*tape, jit: &jit, time }, Cursor::interrupted(sample.registers.unwrap()));
        let around = Surroundings { code: &code, memory: &*tape, time, thread: sample.tid };
        Walk {
            cursor,
            stack: Stack { base: cursor.sp(), bytes: &bytes },
            around: &around,
            untabled: &mut untabled,
            frames: &mut frames,
        }
        .run(Some(&mut *runtime), &sample.chain);
        let names = frames.iter().filter_map(|frame| {
            if let RawFrame::Runtime(frame) = frame { Some(runtime.frame(*frame)?.name) } else { None }
        });
        names.collect::<Vec<_>>().into_iter().chain(runtime.thread_name(sample.tid, &*tape)).collect()
    };
    samples.iter().cycle().take(samples.len() * rounds).enumerate().map(walk).collect()
}

#[test]
fn captured_samples_replay_and_no_damage_makes_a_walker_panic_or_loop() {
    let _machine = shared();
    let rounds: u64 = std::env::var("STACKWEAVE_REPLAY_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap());
    let jvms = JDKS.map(|jdk| (java(jdk, "Compile 600"), "Compile.main"));
    let nodes = NODES.map(|version| (node(version, &format!("{} kernel 600", workload("known.js"))), "readZero "));
    for (line, root) in jvms.into_iter().chain(nodes) {
        let target = Scratch::default().ready(&line);
        let (space, samples) = capture(&target);
        let mut tape =
            Tape { live: ProcessMemory::open(Process(target.pid())).ok(), reads: RefCell::default(), damage: None };
        let live = walk_all(&space, &samples, &mut tape, None);
        assert!(
            live.iter().filter(|names| names.iter().any(|name| name.starts_with(root))).count() >= 10,
            "{line:?}: {:?}",
            live[0]
        );
        drop(target);
        tape.live = None;
        assert_eq!(walk_all(&space, &samples, &mut tape, None), live);
        for seed in 0..rounds {
            assert!(walk_all(&space, &samples, &mut tape, Some(seed)).iter().all(|names| names.len() <= 1 << 17));
        }
    }
}
