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

use std::cell::Cell;
use std::ops::Range;

use super::{Address, Memory, Pid};

/// One of an ask's eight. What it holds before it is set is not defined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variable(pub u8);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(test), expect(dead_code, reason = "no runtime starts from all of them"))]
pub enum Base {
    Variable(Variable),
    Zero,
    StackPointer,
    FramePointer,
    ProgramCounter,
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
#[cfg_attr(not(test), expect(dead_code, reason = "no runtime needs all of them"))]
pub enum Operation {
    Set,
    Add,
    Subtract,
    And,
    ShiftLeft,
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

impl AskStep {
    pub fn new(operation: Operation, subject: Variable, base: impl Into<Base>, offset: i64) -> Self {
        Self { operation, subject, base: base.into(), offset }
    }
}

/// For each sample it runs for at most 2,048 steps, and copies at most 256 KB.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ask(pub Vec<AskStep>);

/// Takes the asks of a recording to where its samples are taken.
pub trait Asks {
    /// They serve one thread, or with `None` all, in place of earlier ones. Tells whether there was room: for 48 steps
    /// in all, and for 1,024 threads or processes.
    fn set(&mut self, pid: Pid, thread: Option<Pid>, asks: &[Ask]) -> bool;

    /// Ends those of a process and of its threads.
    fn clear(&mut self, pid: Pid);
}

const USUAL_COPIES: usize = 32;

/// The memory that asks have copied for one sample.
#[derive(Clone, Debug, Default)]
pub struct Answers {
    /// Each copy's address, and its place in `bytes`.
    copies: Vec<(Address, Range<usize>)>,
    bytes: Vec<u8>,
    /// The copy that was read last. A walk wants them in about the order in which they were made.
    last_read: Cell<usize>,
}

impl Answers {
    pub fn push(&mut self, address: Address, bytes: &[u8]) {
        if self.copies.is_empty() {
            self.copies.reserve(USUAL_COPIES);
            self.bytes.reserve(USUAL_COPIES * bytes.len().min(64));
        }
        let start = self.bytes.len();
        self.bytes.extend_from_slice(bytes);
        match self.copies.last_mut() {
            // A long copy comes in pieces.
            Some((last, place)) if last.wrapping_add(place.len() as u64) == address => place.end = self.bytes.len(),
            _ => self.copies.push((address, start..self.bytes.len())),
        }
    }

    pub fn size(&self) -> usize {
        self.bytes.len() + size_of_val(&*self.copies)
    }
}

impl Memory for Answers {
    fn read(&self, address: Address, buffer: &mut [u8]) -> Option<()> {
        for index in (self.last_read.get()..self.copies.len()).chain((0..self.last_read.get()).rev()) {
            let (first, place) = &self.copies[index];
            if let Some(rest) = self.bytes[place.clone()].get(address.wrapping_sub(*first) as usize..)
                && let Some(wanted) = rest.get(..buffer.len())
            {
                buffer.copy_from_slice(wanted);
                self.last_read.set(index);
                return Some(());
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
