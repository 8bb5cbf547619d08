//! Registers and memory in, raw frames out. Nothing here touches a process, so recorded samples replay in tests.
//!
//! Each step asks whose code the pc is in: a [`RuntimeUnwinder`]'s, a file's with unwind tables, or code without
//! tables, whose own instructions are then read. No step scans the stack for things that look like return addresses.

mod cfi;
mod code;
mod untabled;
mod walk;

pub use cfi::{Rule, Tables};
pub use code::{Code, CodeMap, Surroundings};
pub use untabled::{Untabled, UntabledStep, frame_pointer_step};
pub use walk::{RuntimeUnwinder, Walk};

use crate::core::arch::Cursor;

/// Where a step has led.
pub enum Step {
    Caller(Cursor),
    Root,
}
