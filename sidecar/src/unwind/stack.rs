//! The copied stack, and a position in it.

use super::x86_64::{FP, IP, Registers, SP};
use super::{FrameAddress, Stop};

#[derive(Clone, Copy)]
pub struct Stack<'a> {
    /// The address of the first byte.
    pub base: u64,
    pub bytes: &'a [u8],
}

impl Stack<'_> {
    /// No frame is thought to be larger, so a pointer further past the copy is no stack address at all.
    const PLAUSIBLE: u64 = 16 << 20;

    pub fn word(&self, address: u64) -> Result<u64, Stop> {
        let offset = address.checked_sub(self.base).filter(|offset| *offset < Self::PLAUSIBLE).ok_or(Stop::NoCaller)?;
        let bytes = self.bytes.get(offset as usize..).and_then(|rest| rest.first_chunk()).ok_or(Stop::CopyEnded)?;
        Ok(u64::from_le_bytes(*bytes))
    }

    /// The word `slot` words above `address`.
    pub fn slot(&self, address: u64, slot: i64) -> Result<u64, Stop> {
        self.word(address.wrapping_add_signed(slot * 8))
    }
}

/// The registers of one frame, as far as they are known.
#[derive(Clone, Copy, Debug)]
pub struct Cursor {
    pub registers: Registers,
    /// Whether the pc is where the thread was interrupted, and not a return address.
    pub interrupted: bool,
}

impl Cursor {
    pub fn interrupted(registers: Registers) -> Self {
        Self { registers, interrupted: true }
    }

    /// A caller of which only these three are known.
    pub fn caller(pc: u64, sp: u64, fp: Option<u64>) -> Self {
        let mut registers = Registers::default();
        registers.set(IP, Some(pc));
        registers.set(SP, Some(sp));
        registers.set(FP, fp);
        Self { registers, interrupted: false }
    }

    pub fn pc(&self) -> u64 {
        self.registers.get(IP).unwrap_or(0)
    }

    pub fn sp(&self) -> u64 {
        self.registers.get(SP).unwrap_or(0)
    }

    pub fn fp(&self) -> Option<u64> {
        self.registers.get(FP)
    }

    pub fn address(&self) -> FrameAddress {
        if self.interrupted { FrameAddress::Interrupted(self.pc()) } else { FrameAddress::Return(self.pc()) }
    }
}
