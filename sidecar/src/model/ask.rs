//! What a runtime asks to have copied in the same instant as a sample's stack, and what it gets.
//!
//! An ask is a short program that the kernel runs for each sample. It can only compute addresses, load words and copy
//! bytes of the sampled process. For example, the first 64 bytes of each node of a list:
//!
//! ```text
//! 0  Set      length  64
//! 1  Set      node    ThreadPointer - 16
//! 2  Load64   node    node                  otherwise 6
//! 3  Copy     length  node                  otherwise 6
//! 4  Add      node    8
//! 5  IfEqual  node    node                  then 2
//! ```

use std::cell::{Cell, OnceCell};
use std::ops::Range;

use stackweave_wire::ask as wire;

use super::{Address, Memory, Pid};

/// One of an ask's eleven. What it holds before it is set is not defined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variable(pub u8);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    Variable(Variable),
    Zero,
    StackPointer,
    FramePointer,
    /// The register in which a runtime with tasks of its own keeps the present one.
    Task,
    /// What the thread's local storage is reached by.
    ThreadPointer,
}

impl From<Variable> for Base {
    fn from(variable: Variable) -> Self {
        Self::Variable(variable)
    }
}

/// What a step does with its subject and its operand. A number is that of a step, and one past the last ends the ask.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Set,
    Add,
    Subtract,
    Multiply,
    And,
    Xor,
    ShiftLeft,
    ShiftRight,
    /// Sets the subject to the word at the operand.
    Load32 {
        otherwise: usize,
    },
    Load64 {
        otherwise: usize,
    },
    /// Copies as many bytes as the subject says, from the operand on.
    Copy {
        otherwise: usize,
    },
    IfEqual {
        then: usize,
    },
    /// If the subject is below the operand, both without sign.
    IfBelow {
        then: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AskStep {
    pub operation: Operation,
    pub subject: Variable,
    /// The operand is their sum.
    pub base: Base,
    pub offset: i64,
}

#[cfg(test)]
impl AskStep {
    pub fn new(operation: Operation, subject: Variable, base: impl Into<Base>, offset: i64) -> Self {
        Self { operation, subject, base: base.into(), offset }
    }
}

impl Operation {
    /// As capture.bpf.c has it.
    fn number(self) -> u8 {
        match self {
            Self::Set => 0,
            Self::Add => 1,
            Self::Subtract => 2,
            Self::And => 3,
            Self::ShiftLeft => 4,
            Self::Load32 { .. } => 5,
            Self::Load64 { .. } => 6,
            Self::Copy { .. } => 7,
            Self::IfEqual { .. } => 8,
            Self::IfBelow { .. } => 9,
            Self::ShiftRight => 10,
            Self::Xor => 11,
            Self::Multiply => 12,
        }
    }

    fn target(&mut self) -> Option<&mut usize> {
        match self {
            Self::Load32 { otherwise } | Self::Load64 { otherwise } | Self::Copy { otherwise } => Some(otherwise),
            Self::IfEqual { then } | Self::IfBelow { then } => Some(then),
            _ => None,
        }
    }
}

/// For each sample it runs for at most 8,192 steps, and copies at most 256 KB.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ask(pub Vec<AskStep>);

impl Ask {
    /// Jumps count from their own step, so the end of one ask can be the start of the next.
    pub fn encode(&self) -> Vec<wire::Step> {
        let mut steps = Vec::new();
        for (index, mut step) in self.0.iter().copied().enumerate() {
            let base = match step.base {
                Base::Variable(variable) => variable.0,
                Base::Zero => 11,
                Base::StackPointer => 12,
                Base::FramePointer => 13,
                Base::Task => 14,
                Base::ThreadPointer => 15,
            };
            let jump = step.operation.target().map_or(0, |target| target.wrapping_sub(index) as i32);
            steps.push(wire::Step::new(step.operation.number(), step.subject.0, base, jump, step.offset as u64));
        }
        steps
    }

    /// Runs it here and now, which is as good for a thread that has stood still. `thread` is its sp, fp, task and thread
    /// pointer.
    pub fn run(&self, thread: [u64; 4], memory: &dyn Memory, answers: &mut Answers) {
        let mut copies = vec![0; MAX_COPIED];
        let length = wire::run(&self.encode(), thread, &|at, bytes| memory.read(at, bytes).is_some(), &mut copies);
        answers.extend(&copies[..length]);
    }
}

/// Writes an ask whose steps go to labels, and not to the numbers of steps.
#[derive(Default)]
pub struct AskBuilder {
    steps: Vec<AskStep>,
    /// By label.
    places: Vec<usize>,
}

impl AskBuilder {
    /// One that is yet to be placed.
    pub fn label(&mut self) -> usize {
        self.places.push(usize::MAX);
        self.places.len() - 1
    }

    /// Before the next step.
    pub fn place(&mut self, label: usize) {
        self.places[label] = self.steps.len();
    }

    pub fn label_here(&mut self) -> usize {
        let label = self.label();
        self.place(label);
        label
    }

    pub fn step(&mut self, operation: Operation, subject: Variable, base: impl Into<Base>, offset: u64) {
        self.steps.push(AskStep { operation, subject, base: base.into(), offset: offset as i64 });
    }

    pub fn jump(&mut self, to: usize) {
        self.step(Operation::IfEqual { then: to }, Variable(0), Variable(0), 0);
    }

    pub fn finish(mut self) -> Ask {
        for label in self.steps.iter_mut().filter_map(|step| step.operation.target()) {
            *label = self.places[*label];
        }
        Ask(self.steps)
    }
}

/// Takes the asks of a recording to where its samples are taken.
pub trait Asks {
    /// They serve one thread, or with `None` all, in place of earlier ones. Tells whether there was room: for 256 steps
    /// in all, and for 1,024 threads or processes.
    fn set(&mut self, pid: Pid, thread: Option<Pid>, asks: &[Ask]) -> bool;

    /// Ends those of a process and of its threads.
    fn clear(&mut self, pid: Pid);
}

const MAX_COPIED: usize = 256 << 10;
const USUAL_COPIES: usize = 32;
/// Up to so many copies, of two that have an address the one is read that comes next in order. They can differ, as a
/// collector runs on while they are made. More are the frames of a deep stack, and are found by their addresses.
const MAX_SEARCHED_IN_ORDER: usize = 512;

/// The memory that asks have copied for one sample.
#[derive(Clone, Debug, Default)]
pub struct Answers {
    /// Each copy's address, and its place in `bytes`.
    copies: Vec<(Address, Range<usize>)>,
    bytes: Vec<u8>,
    /// The copy that was read last. A walk wants them in about the order in which they were made.
    last_read: Cell<usize>,
    /// Each start in ascending order, and of the copies that start there or below, the one that reaches furthest.
    by_address: OnceCell<Vec<(Address, usize)>>,
}

impl Answers {
    pub fn push(&mut self, address: Address, bytes: &[u8]) {
        if self.copies.is_empty() {
            self.copies.reserve(USUAL_COPIES);
            self.bytes.reserve(USUAL_COPIES * bytes.len().min(64));
        }
        self.by_address.take();
        let start = self.bytes.len();
        self.bytes.extend_from_slice(bytes);
        match self.copies.last_mut() {
            // A long copy comes in pieces.
            Some((last, place)) if last.wrapping_add(place.len() as u64) == address => place.end = self.bytes.len(),
            _ => self.copies.push((address, start..self.bytes.len())),
        }
    }

    /// Takes what [`wire::run`] has written.
    pub fn extend(&mut self, copies: &[u8]) {
        for (address, bytes) in wire::copies(copies) {
            self.push(address, bytes);
        }
    }

    /// Where each copy starts, in the order in which they were made.
    pub fn starts(&self) -> impl Iterator<Item = Address> {
        self.copies.iter().map(|(address, _)| *address)
    }

    /// The starts of the copies that were made after the one at `mark`. An ask can begin with such a one, to find its own
    /// among those of others. `None` if there is no such copy.
    pub fn starts_after(&self, mark: Address) -> Option<impl Iterator<Item = Address>> {
        let mut starts = self.starts();
        starts.find(|start| *start == mark).map(|_| starts)
    }

    /// The longest run of bytes that has been copied from an address on.
    pub fn rest_at(&self, address: Address) -> Option<&[u8]> {
        let rest = |(first, place): &(Address, Range<usize>)| {
            self.bytes[place.clone()].get(address.wrapping_sub(*first) as usize..)
        };
        self.copies.iter().filter_map(rest).max_by_key(|rest| rest.len())
    }

    pub fn is_empty(&self) -> bool {
        self.copies.is_empty()
    }

    pub fn size(&self) -> usize {
        self.bytes.len() + size_of_val(&*self.copies)
    }

    fn sort_by_address(&self) -> Vec<(Address, usize)> {
        let mut sorted: Vec<(Address, usize)> = self.starts().zip(0..).collect();
        sorted.sort_unstable();
        let (mut end, mut furthest) = (0, 0);
        for (start, index) in &mut sorted {
            let own_end = start.saturating_add(self.copies[*index].1.len() as u64);
            if own_end >= end {
                end = own_end;
                furthest = *index;
            }
            *index = furthest;
        }
        sorted
    }

    fn read_copy(&self, index: usize, address: Address, buffer: &mut [u8]) -> Option<()> {
        let (first, place) = &self.copies[index];
        let rest = self.bytes[place.clone()].get(address.wrapping_sub(*first) as usize..)?;
        buffer.copy_from_slice(rest.get(..buffer.len())?);
        self.last_read.set(index);
        Some(())
    }
}

impl Memory for Answers {
    fn read(&self, address: Address, buffer: &mut [u8]) -> Option<()> {
        if self.copies.len() <= MAX_SEARCHED_IN_ORDER {
            let mut nearest_first = (self.last_read.get()..self.copies.len()).chain((0..self.last_read.get()).rev());
            return nearest_first.find_map(|index| self.read_copy(index, address, buffer));
        }
        let sorted = self.by_address.get_or_init(|| self.sort_by_address());
        let below = sorted.partition_point(|(start, _)| *start <= address).checked_sub(1)?;
        self.read_copy(sorted[below].1, address, buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ask_with_labels_runs_here_along_a_list_to_its_bad_pointer() {
        use Operation::{Copy, Load64, Set, ShiftRight};
        let ([node, length], mut ask) = ([0, 1].map(Variable), AskBuilder::default());
        let end = ask.label();
        ask.step(Set, length, Base::Zero, 16);
        ask.step(Set, node, Base::ThreadPointer, 0x10);
        let next = ask.label_here();
        ask.step(Copy { otherwise: end }, length, node, 0);
        ask.step(Load64 { otherwise: end }, node, node, 8);
        ask.step(ShiftRight, node, Base::Zero, 4);
        ask.jump(next);
        ask.place(end);
        let (mut memory, mut answers) = (Answers::default(), Answers::default());
        memory.push(0x100, [0u64, 0, 7, 0x1400, 0, 0, 0, 0, 8, 0x9990].map(u64::to_le_bytes).as_flattened());
        ask.finish().run([0, 0, 0, 0x100], &memory, &mut answers);
        assert_eq!([0x110, 0x120, 0x140].map(|address| answers.u64(address)), [Some(7), None, Some(8)]);
        assert_eq!(Vec::from_iter(answers.starts()), [0x110, 0x140]);
    }

    #[test]
    fn among_many_copies_a_read_finds_the_one_that_holds_it_all() {
        let mut answers = Answers::default();
        for number in (0..1000).rev() {
            answers.push(0x100 + 16 * number, &[1; 2]);
        }
        assert_eq!([0xff, 0x110, 0x111].map(|address| answers.u16(address)), [None, Some(0x101), None]);
        answers.push(0x108, &[1; 32]);
        assert_eq!([0x111, 0x126, 0x127].map(|address| answers.u16(address)), [Some(0x101), Some(0x101), None]);
    }

    #[test]
    fn a_read_spans_the_pieces_of_one_copy_and_no_gap() {
        let mut answers = Answers::default();
        for (address, bytes) in [(0x50, &[9, 9][..]), (0x10, &[1, 2, 3]), (0x13, &[4]), (0x14, &[5]), (0x16, &[7, 8])] {
            answers.push(address, bytes);
        }
        assert_eq!(answers.bytes(0x11, 4).unwrap(), [2, 3, 4, 5]);
        assert_eq!([answers.u16(0x14), answers.u16(0x16), answers.u16(0xf)], [None, Some(0x807), None]);
    }
}
