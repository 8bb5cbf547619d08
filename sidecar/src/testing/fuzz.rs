//! The fuzz targets. Whatever the bytes, none may panic or loop. The runtimes' walkers are fuzzed on tapes.

use std::rc::Rc;

use stackweave_wire::{record, ring};

use crate::core::arch::Cursor;
use crate::core::arch::x86_64::{in_prologue, steady_run};
use crate::core::format::{Format, Style};
use crate::core::model::{Answers, Arch, Mapping, Memory, Pid, Reach, Registers, Stack, Timestamp};
use crate::core::runtime::{Instance, jit_frame};
use crate::core::session::dump_core;
use crate::core::session::input::{self, Outcome};
use crate::core::symbol::jit::{Jitdump, Parser, PerfMap, Store};
use crate::core::symbol::{AddressSpace, Elf, Module, Region, SpaceView, demangle};
use crate::core::unwind::{Surroundings, Untabled, Walk};

pub type Target = fn(&[u8]);

pub const TARGETS: [(&str, Target); 7] = [
    ("map", |bytes| drop(names(PerfMap::default(), bytes))),
    ("jitdump", |bytes| drop(names(Jitdump::default(), bytes))),
    ("ring", agent_ring),
    ("elf", |bytes| drop(elf(bytes))),
    ("code", |bytes| walk(None, bytes)),
    ("input", profile),
    ("core", |bytes| drop(core_threads(bytes))),
];

fn names(mut parser: impl Parser, bytes: &[u8]) -> Store {
    let mut store = Store::default();
    for (piece, time) in bytes.chunks(1 + bytes.len() % 97).zip(0..) {
        parser.push(piece, time, &mut store);
    }
    for address in (0..64).map(|bit| 1 << bit) {
        store.name(address, 3).map(|name| jit_frame(name));
    }
    for name in String::from_utf8_lossy(bytes).lines() {
        jit_frame(name);
    }
    store
}

fn agent_ring(bytes: &[u8]) {
    let mut memory = memmap2::MmapMut::map_anon(3 * 4096).expect("memory");
    let (header, data) = bytes.split_at(bytes.len().min(136));
    memory[..header.len()].copy_from_slice(header);
    for (to, from) in memory[ring::HEADER..].iter_mut().zip(data) {
        *to = *from;
    }
    let mut reader = ring::Reader::new(ring::Ring::new(memory.into()).expect("a power of two"));
    let mut payload = bytes.to_vec();
    for _ in 0..1000 {
        record::Record::parse(&payload).map(|record| record.frames().count());
        if reader.pop(&mut payload) != Ok(true) {
            break;
        }
    }
    stackweave_wire::control::decode::<stackweave_wire::control::Notice>(bytes);
}

/// The same bytes at every address.
struct Everywhere<'a>(&'a [u8]);

impl Memory for Everywhere<'_> {
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        let start = (address as usize).checked_rem(self.0.len())?;
        for (to, from) in buffer.iter_mut().zip(self.0.iter().cycle().skip(start)) {
            *to = *from;
        }
        Some(())
    }
}

/// The bytes serve as the code and as the stack.
fn walk(module: Option<Rc<Module>>, bytes: &[u8]) {
    let mut space = AddressSpace::default();
    space.insert(Region::new(
        Mapping { range: 0..u64::MAX, offset: 0, executable: true, device: (0, 0), inode: 0, path: "".into() },
        module,
    ));
    let (memory, jit) = (Everywhere(bytes), Store::default());
    let code = SpaceView { space: &space, memory: &memory, jit: &jit, time: 0 };
    let around = Surroundings {
        code: &code,
        memory: &memory,
        memory_time: Timestamp::BOOT,
        is_running: false,
        first_segment: Stack { base: 0, bytes: &[] },
        answers: &Answers::default(),
        time: Timestamp::BOOT,
        thread: 0,
        has_skid: false,
        is_blocked: false,
        is_in_kernel: false,
    };
    let mut untabled = Untabled::default();
    for pc in (0..bytes.len().min(1024) as u64).step_by(67) {
        let within = pc..bytes.len() as u64;
        assert!(steady_run(&memory, within.clone()).is_none_or(|(run, _)| run.start == pc && !run.is_empty()));
        in_prologue(&memory, within, 32);
        let arch = if pc % 2 == 0 { Arch::Aarch64 } else { Arch::X86_64 };
        let cursor = Cursor::interrupted(Registers::of(
            arch,
            std::array::from_fn(|register| if register == 16 { pc } else { 8 }),
        ));
        Walk {
            cursor,
            stack: Stack { base: 8, bytes: &bytes[..bytes.len().min(256)] },
            reach: Reach::Whole,
            around: &around,
            untabled: &mut untabled,
            frames: &mut Vec::new(),
        }
        .run::<dyn Instance>(&mut [], &[pc, 1, 2]);
    }
}

/// Returns the names that it has found.
fn elf(bytes: &[u8]) -> Vec<String> {
    demangle(&String::from_utf8_lossy(&bytes[..bytes.len().min(200)]));
    let Some(file) = Elf::from_bytes(bytes.to_vec()) else { return Vec::new() };
    file.addresses(["f"]);
    let module = Rc::new(Module::new(file, "/none/fuzzed".as_ref(), Rc::default(), None));
    let mut names = Vec::new();
    for section in module.file.sections.iter().take(32) {
        for address in [3, 17].map(|offset| section.address.wrapping_add(offset)) {
            module.rule(address);
            module.instruction_before(address);
            names.extend(module.frames(address).into_iter().map(|frame| frame.name));
        }
    }
    walk(Some(module), bytes);
    names
}

fn core_threads(bytes: &[u8]) -> Option<Vec<Pid>> {
    let file = tempfile::NamedTempFile::new().ok()?;
    std::fs::write(&file, bytes).ok()?;
    let dump = dump_core(file.path(), Default::default(), Default::default()).ok()?;
    Some(dump.threads.iter().map(|thread| thread.tid).collect())
}

fn profile(bytes: &[u8]) {
    if let Ok(Outcome::Read(input)) = input::read_from(Box::new(bytes), "fuzzed", &input::Settings::default())
        && !input.profile.metrics.is_empty()
    {
        let (_, format) = Format::EXTENSIONS[bytes.len() % Format::EXTENSIONS.len()];
        let style = Style { min_width: bytes.len().is_multiple_of(3).then_some(10.0), ..Style::default() };
        format.write(&input.profile, None, &style, &mut std::io::sink()).expect("what was read can be written");
    }
}

#[cfg(test)]
mod tests {
    use std::path::{Path, PathBuf};

    use super::*;

    fn fixtures() -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures")
    }

    #[test]
    fn the_binary_fixtures_get_past_their_magic_numbers() {
        let read = |name| std::fs::read(fixtures().join(name)).unwrap();
        let found = elf(&read("small.elf"));
        assert!(
            ["square", "cube", "elsewhere@plt"].iter().all(|name| found.iter().any(|own| own == name)),
            "{found:?}"
        );
        assert!(names(Jitdump::default(), &read("small.jitdump")).len() >= 3);
        assert_eq!(core_threads(&read("small.core")), Some(vec![7, 8]));
    }

    #[test]
    fn every_target_takes_every_fixture_whole_and_damaged() {
        let mut random = fastrand::Rng::with_seed(1);
        let files: Vec<_> = fixtures().read_dir().unwrap().flatten().map(|entry| entry.path()).collect();
        assert!(files.len() >= 10);
        for whole in files.iter().map(|file| std::fs::read(file).unwrap()) {
            // Damage adds up, so a binary file starts over before its header is ruined.
            let runs = if whole.len() < 8192 { 10 } else { 1 };
            for _ in 0..runs {
                let mut bytes = whole.clone();
                for _ in 0..20 {
                    for (_, target) in TARGETS {
                        target(&bytes);
                    }
                    let at = random.usize(..bytes.len());
                    bytes[at] = random.u8(..);
                }
            }
        }
    }
}
