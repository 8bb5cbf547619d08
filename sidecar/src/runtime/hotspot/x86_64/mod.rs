//! The shapes of HotSpot's frames on x86-64 (frame_x86.hpp).
//!
//! ```text
//! compiled                            interpreted
//! | return address | sp + size - 8    | return address   | fp + 8
//! | caller's fp    | sp + size - 16   | caller's fp      | fp
//! | ...            | sp               | caller's own sp  | fp - 8
//!                                     | ...              |
//!                                     | Method*          | fp - 24
//! ```

pub mod shapes;

use crate::core::arch::Cursor;
use crate::core::arch::x86_64::{R13, RBX};
use crate::core::model::{Address, Stack, Stop};

/// In words from an interpreted frame's fp.
pub const SENDER_SP_SLOT: i64 = -1;
pub const METHOD_SLOT: i64 = -3;
/// From JDK 9 on.
pub const LOCALS_SLOT: i64 = -7;
/// In words from the fp of the call stub's frame.
pub const CALL_WRAPPER_SLOT: i64 = -6;

/// The bytes below a frame's sp, in which its callee keeps its pc and its fp.
pub const SAVED_BELOW_SP: u64 = 16;

/// The interpreter has these two in registers while it enters a method.
pub const METHOD_REGISTER: u16 = RBX;
pub const SENDER_SP_REGISTER: u16 = R13;
/// And this one while it runs it.
pub const BYTECODE_REGISTER: u16 = R13;

/// The return address below a frame that starts at `sp`.
pub fn return_address(stack: &Stack<'_>, sp: Address) -> Result<Address, Stop> {
    stack.slot(sp, -1)
}

/// The frame that starts at `sp`, as its compiled callee has saved it.
pub fn caller_at(stack: &Stack<'_>, sp: Address) -> Result<Cursor, Stop> {
    Ok(Cursor::caller(return_address(stack, sp)?, sp, stack.slot(sp, -2).ok()))
}

/// The caller of a frame that keeps a frame pointer, and has been told the caller's `sp`.
pub fn caller_above(stack: &Stack<'_>, fp: Address, sp: Address) -> Result<Cursor, Stop> {
    Ok(Cursor::caller(stack.slot(fp, 1)?, sp, stack.word(fp).ok()))
}

/// The native caller of the call stub.
pub fn native_caller(stack: &Stack<'_>, fp: Address) -> Result<Cursor, Stop> {
    caller_above(stack, fp, fp.wrapping_add(16))
}
