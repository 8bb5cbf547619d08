//! The fuzz targets. Whatever the bytes, none may panic or loop. The runtimes' walkers are fuzzed in the replay test.

use std::rc::Rc;

use stackweave::format::{Format, Style, input};
use stackweave::symbol::jit::{Jitdump, Parser, PerfMap, Store};
use stackweave::symbol::{AddressSpace, Elf, Module, Region, SpaceView};
use stackweave::target::{Mapping, Memory};
use stackweave::unwind::x86_64::{Registers, in_prologue, steady_run};
use stackweave::unwind::{Cursor, Stack, Surroundings, Untabled, Walk};
use stackweave_wire::{record, ring};

pub type Target = fn(&[u8]);

pub const TARGETS: [(&str, Target); 6] = [
    ("map", |bytes| names(PerfMap::default(), bytes)),
    ("jitdump", |bytes| names(Jitdump::default(), bytes)),
    ("ring", agent_ring),
    ("elf", elf),
    ("code", |bytes| walk(None, bytes)),
    ("input", profile),
];

fn names(mut parser: impl Parser, bytes: &[u8]) {
    let mut store = Store::default();
    bytes.chunks(1 + bytes.len() % 97).zip(0..).for_each(|(piece, time)| parser.push(piece, time, &mut store));
    for address in (0..64).map(|bit| 1 << bit) {
        store.name(address, 3).map(|name| stackweave::runtime::jit_frame(name));
    }
    String::from_utf8_lossy(bytes).lines().for_each(|name| _ = stackweave::runtime::jit_frame(name));
}

fn agent_ring(bytes: &[u8]) {
    let mut memory = memmap2::MmapMut::map_anon(3 * 4096).expect("memory");
    let (header, data) = bytes.split_at(bytes.len().min(136));
    memory[..header.len()].copy_from_slice(header);
    memory[ring::HEADER..].iter_mut().zip(data).for_each(|(to, from)| *to = *from);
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
        buffer.iter_mut().zip(self.0.iter().cycle().skip(start)).for_each(|(to, from)| *to = *from);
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
    let (around, mut untabled) =
        (Surroundings { code: &code, memory: &memory, time: 0, thread: 0 }, Untabled::default());
    for pc in (0..bytes.len().min(1024) as u64).step_by(67) {
        let within = pc..bytes.len() as u64;
        assert!(steady_run(&memory, within.clone()).is_none_or(|(run, _)| run.start == pc && !run.is_empty()));
        in_prologue(&memory, within, 32);
        let cursor =
            Cursor::interrupted(Registers::all(std::array::from_fn(|register| if register == 16 { pc } else { 8 })));
        Walk {
            cursor,
            stack: Stack { base: 8, bytes: &bytes[..bytes.len().min(256)] },
            around: &around,
            untabled: &mut untabled,
            frames: &mut Vec::new(),
        }
        .run(None, &[pc, 1, 2]);
    }
}

fn elf(bytes: &[u8]) {
    stackweave::symbol::demangle(&String::from_utf8_lossy(&bytes[..bytes.len().min(200)]));
    let Some(file) = Elf::from_bytes(bytes.to_vec()) else { return };
    file.addresses(["f"]);
    let module = Rc::new(Module::new(file, "/none/fuzzed".as_ref(), Rc::default(), None));
    module.file.sections.iter().take(32).for_each(|section| _ = module.frames(section.address.wrapping_add(1)));
    walk(Some(module), bytes);
}

fn profile(bytes: &[u8]) {
    if let Ok(input) = input::read_from(Box::new(bytes), "fuzzed", &input::Settings::default())
        && !input.profile.metrics.is_empty()
    {
        let (_, format) = Format::EXTENSIONS[bytes.len() % Format::EXTENSIONS.len()];
        let style = Style { min_width: bytes.len().is_multiple_of(3).then_some(10.0), ..Style::default() };
        format.write(&input.profile, None, &style, &mut std::io::sink()).expect("what was read can be written");
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_target_takes_every_fixture_whole_and_damaged() {
        let mut random = fastrand::Rng::with_seed(1);
        let fixtures: Vec<_> =
            std::fs::read_dir(crate::tools::checkout().join("tests/fixtures")).unwrap().flatten().collect();
        assert!(fixtures.len() >= 6);
        for mut bytes in fixtures.iter().map(|entry| std::fs::read(entry.path()).unwrap()) {
            for _ in 0..20 {
                super::TARGETS.iter().for_each(|(_, target)| target(&bytes));
                let at = random.usize(..bytes.len());
                bytes[at] = random.u8(..);
            }
        }
    }
}
