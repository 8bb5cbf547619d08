//! The shapes of HotSpot's frames (frame_x86.hpp, frame_aarch64.hpp).
//!
//! ```text
//! compiled                            interpreted
//! | return address | sp + size - 8    | return address   | fp + 8
//! | caller's fp    | sp + size - 16   | caller's fp      | fp
//! | ...            | sp               | caller's own sp  | fp - 8
//!                                     | ...              |
//!                                     | Method*          | fp - 24
//! ```

use crate::core::arch::{Cursor, aarch64, x86_64};
use crate::core::model::{Address, Arch, Stack, Stop};

/// In words from an interpreted frame's fp.
pub const SENDER_SP_SLOT: i64 = -1;
pub const METHOD_SLOT: i64 = -3;

/// The bytes below a frame's sp, in which its callee keeps its pc and its fp.
pub const SAVED_BELOW_SP: u64 = 16;

/// What differs between processors and JDKs, and is not in VMStructs.
#[derive(Clone, Copy, Debug)]
pub struct Conventions {
    pub arch: Arch,
    /// In words from an interpreted frame's fp.
    pub locals_slot: i64,
    pub bytecode_slot: i64,
    /// In words from the fp of the call stub's frame.
    pub call_wrapper_slot: i64,
    /// The interpreter has these two in registers while it enters a method.
    pub method_register: u16,
    pub sender_sp_register: u16,
    /// And this one while it runs it.
    pub bytecode_register: u16,
}

impl Conventions {
    pub fn of(arch: Arch, version: u32) -> Self {
        let locals_slot = match (arch, version) {
            (_, ..=8) => -6,
            (Arch::X86_64, _) => -7,
            (Arch::Aarch64, _) => -8,
        };
        let (call_wrapper_slot, [method_register, sender_sp_register, bytecode_register]) = match arch {
            Arch::X86_64 => (-6, [x86_64::RBX, x86_64::R13, x86_64::R13]),
            // JDK-8288971 has moved the caller's sp.
            Arch::Aarch64 => {
                (-8, [12, if version < 20 { 13 } else { 19 }, 22].map(|number| aarch64::slot(number).unwrap_or(0)))
            }
        };
        let bytecode_slot = locals_slot - 1;
        Self {
            arch,
            locals_slot,
            bytecode_slot,
            call_wrapper_slot,
            method_register,
            sender_sp_register,
            bytecode_register,
        }
    }

    /// The return address below a frame that starts at `sp`.
    pub fn return_address(&self, stack: &Stack<'_>, sp: Address) -> Result<Address, Stop> {
        Ok(self.arch.without_signature(stack.slot(sp, -1)?))
    }

    /// The frame that starts at `sp`, as its compiled callee has saved it.
    pub fn caller_at(&self, stack: &Stack<'_>, sp: Address) -> Result<Cursor, Stop> {
        Ok(Cursor::caller_on(self.arch, stack.slot(sp, -1)?, sp, stack.slot(sp, -2).ok()))
    }

    /// The caller of a frame that keeps a frame pointer, and has been told the caller's `sp`.
    pub fn caller_above(&self, stack: &Stack<'_>, fp: Address, sp: Address) -> Result<Cursor, Stop> {
        Ok(Cursor::caller_on(self.arch, stack.slot(fp, 1)?, sp, stack.word(fp).ok()))
    }

    /// The native caller of the call stub.
    pub fn native_caller(&self, stack: &Stack<'_>, fp: Address) -> Result<Cursor, Stop> {
        self.caller_above(stack, fp, fp.wrapping_add(16))
    }
}
