//! A short program that copies memory in the instant of a sample. The sidecar writes it, and either its BPF program
//! or [`run`] carries it out. capture.bpf.c has the same numbers.
#![deny(clippy::indexing_slicing, clippy::panic)]

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// For each sample.
const MAX_STEPS_RUN: usize = 8192;
const VARIABLES: usize = 11;
/// Before each copy: its address and its length.
const HEADER: usize = 16;
/// A load looks for its bytes in so many of the last copies before it reads.
const COPIES_SEARCHED: usize = 4;

/// Its operand is `offset` plus the register `base`: one of eleven variables, zero, or one of the thread's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Step {
    operation: u8,
    subject: u8,
    base: u8,
    unused: u8,
    /// Where to go on if a read fails or a condition holds, counted from this step.
    jump: i32,
    offset: u64,
}

impl Step {
    pub fn new(operation: u8, subject: u8, base: u8, jump: i32, offset: u64) -> Self {
        Self { operation, subject, base, unused: 0, jump, offset }
    }
}

/// The address and the bytes of each copy that [`run`] has made.
pub fn copies(mut bytes: &[u8]) -> impl Iterator<Item = (u64, &[u8])> {
    std::iter::from_fn(move || {
        let (address, rest) = bytes.split_first_chunk()?;
        let (length, rest) = rest.split_first_chunk()?;
        let (copy, rest) = rest.split_at_checked(u64::from_ne_bytes(*length).try_into().ok()?)?;
        bytes = rest;
        Some((u64::from_ne_bytes(*address), copy))
    })
}

struct Machine<'a> {
    read: &'a dyn Fn(u64, &mut [u8]) -> bool,
    out: &'a mut [u8],
    length: usize,
    /// Where the last copies start in `out`, oldest first.
    recent: [usize; COPIES_SEARCHED],
}

impl Machine<'_> {
    fn load(&self, address: u64, size: usize) -> Option<u64> {
        let mut word = [0; 8];
        let bytes = word.get_mut(..size)?;
        let [oldest, ..] = self.recent;
        let copied = copies(self.out.get(oldest..self.length)?)
            .find_map(|(start, copy)| copy.get(usize::try_from(address.checked_sub(start)?).ok()?..)?.get(..size));
        match copied {
            Some(copied) => bytes.copy_from_slice(copied),
            None => (self.read)(address, bytes).then_some(())?,
        }
        Some(u64::from_le_bytes(word))
    }

    fn copy(&mut self, address: u64, length: u64) -> Option<()> {
        let (header, rest) = self.out.get_mut(self.length..)?.split_first_chunk_mut::<HEADER>()?;
        let bytes = rest.get_mut(..usize::try_from(length).ok()?)?;
        (self.read)(address, bytes).then_some(())?;
        header.copy_from_slice([address, length].map(u64::to_ne_bytes).as_flattened());
        let [_, second, third, fourth] = self.recent;
        self.recent = [second, third, fourth, self.length];
        self.length += HEADER + bytes.len();
        Some(())
    }
}

/// Writes [`copies`] to `out`, and returns their length. `thread` is its sp, fp, task register and thread pointer, and `read`
/// tells whether it has filled its buffer. It allocates nothing and cannot panic, so a signal handler may call it.
pub fn run(steps: &[Step], thread: [u64; 4], read: &dyn Fn(u64, &mut [u8]) -> bool, out: &mut [u8]) -> usize {
    let mut machine = Machine { read, out, length: 0, recent: [0; COPIES_SEARCHED] };
    let (mut variables, mut index) = ([0u64; VARIABLES], 0);
    for _ in 0..MAX_STEPS_RUN {
        let Some(step) = steps.get(index) else { break };
        let base = usize::from(step.base);
        let base = variables.get(base).or_else(|| thread.get(base.wrapping_sub(VARIABLES + 1)));
        let operand = base.unwrap_or(&0).wrapping_add(step.offset);
        let Some(subject) = variables.get_mut(usize::from(step.subject)) else { break };
        let mut jumps = false;
        match step.operation {
            0 => *subject = operand,
            1 => *subject = subject.wrapping_add(operand),
            2 => *subject = subject.wrapping_sub(operand),
            3 => *subject &= operand,
            4 => *subject <<= operand % 64,
            5 | 6 => {
                let loaded = machine.load(operand, if step.operation == 5 { 4 } else { 8 });
                (*subject, jumps) = (loaded.unwrap_or(0), loaded.is_none());
            }
            7 => jumps = machine.copy(operand, *subject).is_none(),
            8 => jumps = *subject == operand,
            9 => jumps = *subject < operand,
            10 => *subject >>= operand % 64,
            11 => *subject ^= operand,
            12 => *subject = subject.wrapping_mul(operand),
            _ => break,
        }
        index = index.wrapping_add_signed(if jumps { step.jump as isize } else { 1 });
    }
    machine.length
}
