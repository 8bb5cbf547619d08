//! The way to the caller of a function that keeps its return address in the link register, when that is not known. The
//! kernel tells only the pc and the sp of a blocked thread, and many a wrapper of a system call has no frame.
//!
//! The caller has stored its own return address. The call before that names the caller, and the caller's code must have
//! a call of the function.

use std::ops::Range;

use super::instruction::{self, Instruction};
use super::{INSTRUCTION, plt};
use crate::core::model::{Address, Memory};

const MAX_FUNCTION: u64 = 64 << 10;
const MAX_TAIL_CALLS: usize = 8;

pub struct Search<'a> {
    pub code: &'a dyn Memory,
    /// For the global offset tables.
    pub memory: &'a dyn Memory,
    /// The function that has an address.
    pub function_at: &'a dyn Fn(Address) -> Option<Range<Address>>,
}

impl Search<'_> {
    fn past_plt(&self, target: Address) -> Address {
        plt::slot_of_entry(self.code, target).and_then(|slot| self.memory.u64(slot)).unwrap_or(target)
    }

    fn instructions(&self, function: &Range<Address>) -> Vec<(Address, Instruction)> {
        let length = function.end.wrapping_sub(function.start).min(MAX_FUNCTION) as usize;
        instruction::all(&self.code.bytes(function.start, length).unwrap_or_default(), function.start).collect()
    }

    /// The function that a call of `target` starts, and those that may take its place by tail calls.
    fn functions_from(&self, target: Address) -> Vec<Range<Address>> {
        let mut functions = Vec::from_iter((self.function_at)(self.past_plt(target)));
        let mut next = 0;
        while let Some(function) = functions.get(next).cloned() {
            for (_, instruction) in self.instructions(&function) {
                if let Instruction::Jump(target) = instruction
                    && !function.contains(&target)
                    && functions.len() < MAX_TAIL_CALLS
                    && let Some(other) = (self.function_at)(self.past_plt(target))
                    && !functions.contains(&other)
                {
                    functions.push(other);
                }
            }
            next += 1;
        }
        functions
    }

    /// The return addresses of the calls of the function with this `pc`, in the one that will return to `above`.
    pub fn return_addresses(&self, pc: Address, above: Address) -> Vec<Address> {
        let Some(Instruction::Call(Some(caller))) = instruction::at(self.code, above.wrapping_sub(INSTRUCTION)) else {
            return Vec::new();
        };
        let mut found = Vec::new();
        for (address, instruction) in
            self.functions_from(caller).iter().flat_map(|function| self.instructions(function))
        {
            if let Instruction::Call(Some(target)) = instruction
                && self.functions_from(target).iter().any(|function| function.contains(&pc))
            {
                found.push(address.wrapping_add(INSTRUCTION));
            }
        }
        found
    }

    /// The first of these return addresses, unless they are in several functions. Then any could be the caller.
    pub fn unambiguous(&self, candidates: &[Address]) -> Option<Address> {
        let function_of = |address: Address| (self.function_at)(address.wrapping_sub(INSTRUCTION));
        let (first, others) = candidates.split_first()?;
        others.iter().all(|other| function_of(*other) == function_of(*first)).then_some(*first)
    }
}
