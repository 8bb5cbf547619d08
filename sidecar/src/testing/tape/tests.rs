use std::cell::RefCell;
use std::path::Path;

use super::*;

const JAVA: [&str; 8] = ["interpreter", "inlined", "prologue", "epilogue", "stub", "adapter", "deoptimised", "native"];
const NODE: [&str; 6] = ["interpreter", "baseline", "optimised", "prologue", "stub", "deoptimised"];
const GO: [&str; 5] = ["inlined", "callback", "C", "vDSO", "growth"];
const PYTHON: [&str; 2] = ["interpreter", "below C"];
const NATIVE: [&str; 3] = ["prologue", "signal frame", "PLT"];

struct Committed {
    name: String,
    tape: Tape,
    kinds: Vec<String>,
    stacks: Vec<String>,
}

fn committed() -> Vec<Committed> {
    let mut all = Vec::new();
    for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/tapes").read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_some_and(|end| end == "tape") {
            let text = std::fs::read_to_string(path.with_extension("txt")).unwrap();
            let lines = text.lines().map(|line| line.split_once(": ").unwrap());
            let (kinds, stacks) = lines.map(|(kind, stack)| (kind.to_owned(), stack.to_owned())).unzip();
            let tape = Tape::from_bytes(&std::fs::read(&path).unwrap()).unwrap();
            all.push(Committed { name: path.file_stem().unwrap().display().to_string(), tape, kinds, stacks });
        }
    }
    all
}

#[test]
fn each_runtime_has_a_tape_of_each_kind_of_frame() {
    let all = committed();
    let jdks =
        ["jdk8", "jdk11", "jdk17", "jdk21", "jdk25", "jdk21-aarch64", "jdk25-aarch64"].map(|name| (name, &JAVA[..]));
    let nodes = ["node20", "node22", "node24", "node26", "node20-aarch64"].map(|name| (name, &NODE[..]));
    let gos = ["go1_21", "go1_27", "go-aarch64"].map(|name| (name, &GO[..]));
    let pythons = ["python11", "python12", "python13", "python14", "python13-aarch64"].map(|name| (name, &PYTHON[..]));
    let natives = ["native", "native-aarch64"].map(|name| (name, &NATIVE[..]));
    for (name, kinds) in jdks.into_iter().chain(nodes).chain(gos).chain(pythons).chain(natives) {
        let own = &all.iter().find(|tape| tape.name == name).expect(name).kinds;
        assert!(kinds.iter().all(|kind| own.iter().any(|own| own == kind)), "{name} has only {own:?}");
    }
}

#[test]
fn each_sample_gives_its_stack_with_cold_caches_and_with_warm_ones() {
    for Committed { name, tape, kinds, stacks } in committed() {
        assert_eq!(tape.samples.len(), stacks.len());
        let new_player = || tape.player(Rc::new(tape.memory.clone()));
        let mut warm = new_player();
        for ((sample, kind), stack) in tape.samples.iter().zip(&kinds).zip(&stacks) {
            let mut played = [new_player().play(sample), warm.play(sample), warm.play(sample)];
            // V8's code is named in its prologue only once it has been seen with a frame.
            if kind == "prologue"
                && played[0].strip_suffix("[unknown]").is_some_and(|callers| stack.starts_with(callers))
            {
                played[0] = stack.clone();
            }
            assert_eq!(played.each_ref(), [stack; 3], "{name}, {kind}");
        }
    }
}

#[test]
fn a_stack_that_is_cut_anywhere_is_marked_and_has_no_wrong_frame() {
    let unnamed_root = regex::Regex::new(r"^;(\[(libnode[^;]*|unknown)]|Builtins_InterpreterEntryTrampoline)").unwrap();
    for Committed { name, tape, kinds, stacks } in committed() {
        let mut player = tape.player(Rc::new(tape.memory.clone()));
        for ((sample, kind), whole) in tape.samples.iter().zip(&kinds).zip(&stacks) {
            for length in (8..sample.stack.len().min(1024)).step_by(8) {
                let cut = player.play(&Copied { stack: sample.stack[..length].to_vec(), ..sample.clone() });
                // Without its slots, a JavaScript frame has no name, or only that of the interpreter.
                let top = cut.strip_prefix("[truncated]").map(|top| unnamed_root.replace(top, ""));
                let is_right = cut == *whole || top.is_some_and(|top| format!(";{whole}").ends_with(&*top));
                assert!(is_right, "{name}, {kind}, {length} bytes:\n{cut}\n{whole}");
            }
        }
    }
}

/// One read in `rarity` is damaged. With 0, none is.
struct Damaged {
    memory: Sparse,
    rarity: RefCell<usize>,
    random: RefCell<fastrand::Rng>,
}

impl Damaged {
    fn damage(&self, bytes: &mut [u8], rarity: usize) {
        let mut random = self.random.borrow_mut();
        if rarity > 0 && !bytes.is_empty() && random.usize(..rarity) == 0 {
            match random.u8(..4) {
                0 => bytes.fill(0xff),
                1 => bytes.fill(0),
                2 => random.fill(bytes),
                _ => bytes[random.usize(..bytes.len())] ^= 1 << random.u8(..8),
            }
        }
    }
}

impl Memory for Damaged {
    fn read(&self, address: Address, buffer: &mut [u8]) -> Option<()> {
        self.memory.read(address, buffer)?;
        self.damage(buffer, *self.rarity.borrow());
        Some(())
    }
}

#[test]
fn no_damage_makes_a_walker_panic() {
    for Committed { name, tape, stacks, .. } in committed() {
        let mut spoilt = 0;
        for seed in 0..8 {
            let random = RefCell::new(fastrand::Rng::with_seed(seed));
            let memory = Rc::new(Damaged { memory: tape.memory.clone(), rarity: RefCell::new(0), random });
            let mut player = tape.player(memory.clone());
            // The runtime reads its layout undamaged, or its walker would never run.
            player.play(&Copied { stack: Vec::new(), ..tape.samples[0].clone() });
            memory.rarity.replace(5 << seed);
            for (sample, stack) in tape.samples.iter().zip(&stacks).cycle().take(100) {
                let mut sample = sample.clone();
                let answers = sample.answers.iter_mut().flat_map(|(_, bytes)| bytes.chunks_mut(8));
                for word in sample.stack.chunks_mut(8).chain(answers) {
                    memory.damage(word, 50);
                }
                spoilt += usize::from(player.play(&sample) != *stack);
            }
        }
        assert!(spoilt > 20, "the damage has not reached the walker of {name}");
    }
}

#[test]
fn no_damage_to_a_runtime_s_file_makes_its_reader_panic() {
    for Committed { tape, .. } in committed().into_iter().filter(|committed| !committed.name.starts_with("jdk")) {
        for seed in 0..12 {
            let (mut random, mut files) = (fastrand::Rng::with_seed(seed), tape.files.clone());
            for run in files.values_mut().flat_map(|file| file.bytes.runs_mut()) {
                for _ in 0..(run.len() + random.usize(..64 << seed)) / (64 << seed) {
                    let at = random.usize(..run.len());
                    run[at] = [0, 0xff, random.u8(..)][random.usize(..3)];
                }
            }
            let (code, memory, samples) = (tape.code.clone(), tape.memory.clone(), tape.samples.clone());
            assert_eq!(Tape { code, files, memory, samples }.play().len(), tape.samples.len());
        }
    }
}
