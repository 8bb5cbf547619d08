//! Makes a tape of a running workload whose stacks are known.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use regex::Regex;

use super::player::{Code, Copied, Player, StillProcess};
use super::sparse::Sparse;
use super::{SparseFile, Tape, prune};
use crate::core::arch::IP;
use crate::core::model::{Address, Arch, FileImage, Memory, Pid, Timestamp};
use crate::core::pipeline::{Detail, Pipeline, Routes, World};
use crate::core::process::{Process, ProcessMemory};
use crate::core::source::exact::{Exact, MAX_STACK};
use crate::core::source::perf_event::PerfEvent;
use crate::core::source::{Event, PerCpu, Rate, Request, Scope, Source};
use crate::core::symbol::Elf;

const SAMPLES: usize = 20_000;
const PERIOD: u64 = 200_000;
/// So many words on top of a stack are all kept: stale return addresses there are what misleads a walker.
const DECOYS: usize = 16;
/// A longer one is a part of a stack, and is left out if it makes no difference.
const LONG_ANSWER: usize = 512;

/// A sample to put on a tape.
pub struct Wanted {
    /// The kind of frame that it stands for.
    pub kind: &'static str,
    /// The first sample is taken whose folded stack ends in a match of this, and whose pc is at these bytes.
    pub leaf: String,
    pub instruction: &'static [u8],
    /// What all of that stack must match, by the workload's source.
    pub shape: String,
}

/// Passes reads on, and keeps the bytes.
struct Logged<T> {
    inner: T,
    bytes: Mutex<BTreeMap<u64, u8>>,
}

impl<T> Logged<T> {
    fn new(inner: T) -> Self {
        Self { inner, bytes: Mutex::default() }
    }

    fn log(&self, bytes: impl Iterator<Item = (u64, u8)>) {
        self.bytes.lock().expect("no reader panics").extend(bytes);
    }

    fn sparse(&self, max_gap: u64) -> Sparse {
        Sparse::of(&self.bytes.lock().expect("no reader panics"), max_gap)
    }
}

impl Memory for Logged<ProcessMemory> {
    fn read(&self, address: Address, buffer: &mut [u8]) -> Option<()> {
        self.inner.read(address, buffer)?;
        self.log((address..).zip(buffer.iter().copied()));
        Some(())
    }
}

impl<T: FileImage> FileImage for Logged<T> {
    fn length(&self) -> u64 {
        self.inner.length()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Option<()> {
        self.inner.read_at(offset, buffer)?;
        self.log((offset..).zip(buffer.iter().copied()).filter(|(_, byte)| *byte != 0));
        Some(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Capture {
    Perf,
    /// With what the runtime asks for.
    Exact,
}

/// One that the process's runtimes have given their asks to.
fn exact_capture(process: Process) -> Result<Exact> {
    let exact = Exact::load(5000, MAX_STACK)?;
    let world = World { asks: Some(Box::new(exact.clone())), ..World::live() };
    Pipeline::new(Routes::direct(Vec::new()), Detail::default(), world, Timestamp::now()).warm_up(process.0);
    Ok(exact)
}

/// Leaves the process stopped.
fn sample(process: Process, capture: Capture) -> Result<Vec<Copied>> {
    let exact = if capture == Capture::Exact { Some(exact_capture(process)?) } else { None };
    // Under emulation a sample takes longer than that period.
    let slowness = std::env::var("STACKWEAVE_SLOWNESS").map_or(Ok(1), |factor| factor.parse())?;
    let rate = Rate::Period(PERIOD * slowness);
    let request = Request { exact, ..Request::new(0, PerfEvent { exclude_kernel: true, ..PerfEvent::clock() }, rate) };
    let mut source = PerCpu::open(request, Scope::Processes(vec![process]))?;
    let mut samples = Vec::new();
    while samples.len() < if capture == Capture::Exact { SAMPLES / 8 } else { SAMPLES } {
        ensure!(process.is_alive(), "the workload has ended");
        std::thread::sleep(Duration::from_millis(5));
        let mut events = Vec::new();
        source.drain(&mut events);
        for timed in events {
            if let Event::Sample(sample) = timed.event
                && let Some(snapshot) = sample.snapshot()
            {
                let registers = std::array::from_fn(|register| snapshot.registers.get(register as u16).unwrap_or(0));
                let copy = |start| Some((start, snapshot.answers.rest_at(start)?.to_vec()));
                let answers = snapshot.answers.starts().filter_map(copy).collect();
                samples.push(Copied { registers, stack: snapshot.stack.clone(), answers });
            }
        }
    }
    kill(nix::unistd::Pid::from_raw(process.0), Signal::SIGSTOP)?;
    Ok(samples)
}

/// The code of a process, with each file whole, but for its debug information.
struct Original {
    code: Vec<Code>,
    files: BTreeMap<String, Arc<Vec<u8>>>,
}

impl Original {
    fn read(process: Process) -> Result<Self> {
        let mut original = Self { code: Vec::new(), files: BTreeMap::new() };
        for mapping in process.mappings()?.into_iter().filter(|mapping| mapping.executable) {
            let mut file = None;
            if mapping.is_ordinary_file() {
                let mut bytes = Vec::new();
                mapping.open(process, None).context("a mapped file cannot be opened")?.read_to_end(&mut bytes)?;
                let parsed = Elf::from_bytes(bytes.clone()).context("a mapped file is not ELF")?;
                prune::hide_debug_info(&mut bytes, &parsed);
                original.files.insert(file.insert(mapping.file_name()).clone(), Arc::new(bytes));
            }
            original.code.push(Code {
                start: mapping.range.start,
                end: mapping.range.end,
                offset: mapping.offset,
                file,
            });
        }
        Ok(original)
    }

    /// `None` if none of the addresses is in the file.
    fn pruned(&self, name: &str, addresses: &[Address]) -> Option<Vec<u8>> {
        let file = Elf::from_image(self.files[name].clone())?;
        let mut linked = Vec::new();
        for code in self.code.iter().filter(|code| code.file.as_deref() == Some(name)) {
            let bias = file.bias(code.start, code.offset)?;
            let inside = addresses.iter().filter(|address| (code.start..code.end).contains(address));
            linked.extend(inside.flat_map(|address| [address - bias, address - bias - 1]));
        }
        linked.first()?;
        let mut bytes = self.files[name].to_vec();
        prune::prune(&mut bytes, &file, &linked);
        Some(bytes)
    }
}

fn images<T: FileImage + 'static>(files: &BTreeMap<String, Arc<T>>) -> BTreeMap<String, Arc<dyn FileImage>> {
    files.iter().map(|(name, image)| (name.clone(), image.clone() as Arc<dyn FileImage>)).collect()
}

/// Blanks each word that makes no difference. That also takes out the environment, above the first thread's stack.
fn blank_unread(sample: &mut Copied, stack: &str, player: &mut Player) {
    for at in (8 * DECOYS..sample.stack.len() & !7).step_by(8) {
        let word = sample.stack[at..at + 8].to_vec();
        sample.stack[at..at + 8].fill(0);
        if word != [0; 8] && player.play(sample) != stack {
            sample.stack[at..at + 8].copy_from_slice(&word);
        }
    }
    for index in
        (0..sample.answers.len()).rev().filter(|index| sample.answers[*index].1.len() > LONG_ANSWER).collect::<Vec<_>>()
    {
        let answer = sample.answers.remove(index);
        if player.play(sample) != stack {
            sample.answers.insert(index, answer);
        }
    }
}

/// Samples that are played only as far as they are needed, which under emulation saves minutes.
struct Candidates {
    played: Vec<(Copied, String)>,
    rest: std::vec::IntoIter<Copied>,
}

impl Candidates {
    fn choose(&mut self, wanted: &Wanted, player: &mut Player, memory: &dyn Memory) -> Result<(Copied, String)> {
        let leaf = Regex::new(&format!("(^|;)(?:{})$", wanted.leaf))?;
        let is_wanted = |(sample, stack): &(Copied, String)| {
            let instruction = || memory.bytes(sample.registers[usize::from(IP)], wanted.instruction.len());
            leaf.is_match(stack) && instruction().as_deref() == Some(wanted.instruction)
        };
        let mut found = self.played.iter().find(|played| is_wanted(played)).cloned();
        while found.is_none()
            && let Some(sample) = self.rest.next()
        {
            let stack = player.play(&sample);
            self.played.push((sample, stack));
            found = self.played.last().filter(|played| is_wanted(played)).cloned();
        }
        let Some((sample, stack)) = found else {
            let leaves: BTreeSet<_> = self.played.iter().filter_map(|(_, stack)| stack.rsplit(';').next()).collect();
            bail!("no sample has ended in {}, only in {leaves:?}", wanted.leaf)
        };
        ensure!(Regex::new(&format!("^(?:{})$", wanted.shape))?.is_match(&stack), "{stack}\nis not\n{}", wanted.shape);
        Ok((sample, stack))
    }
}

/// Returns the tape and its stacks, in the order of `wanted`. The process is left stopped.
pub fn record(pid: Pid, capture: Capture, wanted: &[Wanted]) -> Result<(Tape, Vec<String>)> {
    let process = Process(pid);
    let samples = sample(process, capture)?;
    let original = Original::read(process)?;
    let memory = Rc::new(ProcessMemory::open(process)?);
    let whole = StillProcess { code: original.code.clone(), files: images(&original.files), memory: memory.clone() };
    let mut player = Player::new(whole);
    let mut candidates = Candidates { played: Vec::new(), rest: samples.into_iter() };
    let (mut samples, mut stacks, mut addresses) = (Vec::new(), Vec::new(), Vec::new());
    for wanted in wanted {
        let (mut sample, stack) = candidates.choose(wanted, &mut player, &*memory).context(wanted.kind)?;
        blank_unread(&mut sample, &stack, &mut player);
        for bytes in sample.answers.iter().map(|(_, bytes)| bytes).chain([&sample.stack]) {
            addresses
                .extend(bytes.as_chunks().0.iter().map(|word| Arch::HOST.without_signature(u64::from_le_bytes(*word))));
        }
        addresses.extend(sample.registers.map(|word| Arch::HOST.without_signature(word)));
        samples.push(sample);
        stacks.push(stack);
    }

    // Each sample is played by a player of its own, so that none depends on what another has left in a cache.
    let logged = |name: &String| Some((name.clone(), Arc::new(Logged::new(original.pruned(name, &addresses)?))));
    let files: BTreeMap<_, _> = original.files.keys().filter_map(logged).collect();
    let mut code = original.code;
    code.retain(|code| code.file.as_ref().is_none_or(|name| files.contains_key(name)));
    let memory = Rc::new(Logged::new(ProcessMemory::open(process)?));
    let pruned = StillProcess { code: code.clone(), files: images(&files), memory: memory.clone() };
    let mut warm = Player::new(pruned.clone());
    for sample in &samples {
        Player::new(pruned.clone()).play(sample);
        warm.play(sample);
    }
    let sparse = |(name, file): (String, Arc<Logged<Vec<u8>>>)| {
        (name, SparseFile { length: file.length(), bytes: file.sparse(16) })
    };
    let tape = Tape { code, files: files.into_iter().map(sparse).collect(), memory: memory.sparse(0), samples };
    ensure!(tape.play() == stacks, "the tape gives\n{}\nand not\n{}", tape.play().join("\n"), stacks.join("\n"));
    Ok((tape, stacks))
}
