//! The shape of a frame that may be half built or half torn down, read from the code that lies ahead of its pc.

mod aarch64;
mod x86_64;

use std::ops::Range;

use super::blob::Blob;
use super::frame::Conventions;
use crate::core::arch::{Caller, Cursor};
use crate::core::model::{Address, Arch, Memory};

const METHOD_BUDGET: usize = 2000;
/// Some intrinsics are long and straight.
const STUB_BUDGET: usize = 30_000;
const INTERPRETER_BUDGET: usize = 1000;

struct StubKind {
    /// It replaces its caller's frame, so the code beyond its first call says nothing of the present one.
    replaces: bool,
    /// It is on the way to an exception's handler.
    unwinds: bool,
    is_adapter: bool,
}

impl StubKind {
    fn of(blob: &Blob) -> Self {
        let has = |words: &[&str]| words.iter().any(|word| blob.name.contains(word));
        Self {
            replaces: has(&["DeoptimizationBlob", "UncommonTrapBlob", "ExceptionBlob"]),
            unwinds: has(&["exception", "rethrow"]),
            is_adapter: has(&["I2C"]),
        }
    }
}

/// What the interpreter is doing at a pc.
#[derive(Clone, Copy)]
pub enum Activity {
    /// The method that it has in a register has no whole frame yet.
    Entering(Caller),
    /// The fp is the frame of the running method.
    Running,
    /// It is on its way to the caller, with no frame of its own.
    Leaving(Caller),
    /// It jumps through a table: on from a frameless entry if the rule gives a stack address, else to the next bytecode.
    Dispatching(Caller),
    /// It jumps through a register: within the method at the fp if the bytecode pointer is that one's, else by the rule.
    Jumping(Caller),
}

/// In the order in which to try them.
pub fn callers(frame: &Conventions, blob: &Blob, cursor: &Cursor, code: &dyn Memory) -> Vec<Caller> {
    match (frame.arch, &blob.compiled) {
        (Arch::X86_64, Some(compiled)) => x86_64::of_method(blob, compiled, cursor, code),
        (Arch::X86_64, None) => x86_64::of_stub(blob, cursor, code),
        (Arch::Aarch64, Some(compiled)) => aarch64::of_method(blob, compiled, cursor, code),
        (Arch::Aarch64, None) => aarch64::of_stub(frame, blob, cursor, code),
    }
}

pub fn activity(frame: &Conventions, pc: Address, interpreter: Range<Address>, code: &dyn Memory) -> Option<Activity> {
    match frame.arch {
        Arch::X86_64 => x86_64::activity(pc, interpreter, code),
        Arch::Aarch64 => aarch64::activity(frame, pc, interpreter, code),
    }
}
