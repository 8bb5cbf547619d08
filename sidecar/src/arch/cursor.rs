//! A position in a stack.

use super::{FP, IP, SP};
use crate::core::model::{Address, FrameAddress, Registers};

impl Registers {
    /// `value_of` takes perf's number for a register.
    pub(crate) fn from_perf(value_of: impl Fn(u64) -> Option<u64>) -> Self {
        let mut registers = Self::default();
        for (register, perf_number) in (0..).zip(super::x86_64::PERF_NUMBERS) {
            registers.set(register, value_of(perf_number));
        }
        registers
    }

    pub(crate) fn from_saved(saved: &super::SavedRegisters) -> Self {
        Self::all(super::x86_64::SAVED_INDICES.map(|index| saved[index]))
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
    pub fn caller(pc: Address, sp: Address, fp: Option<Address>) -> Self {
        let mut registers = Registers::default();
        registers.set(IP, Some(pc));
        registers.set(SP, Some(sp));
        registers.set(FP, fp);
        Self { registers, interrupted: false }
    }

    pub fn pc(&self) -> Address {
        self.registers.get(IP).unwrap_or(0)
    }

    pub fn sp(&self) -> Address {
        self.registers.get(SP).unwrap_or(0)
    }

    pub fn fp(&self) -> Option<Address> {
        self.registers.get(FP)
    }

    pub fn address(&self) -> FrameAddress {
        if self.interrupted { FrameAddress::Interrupted(self.pc()) } else { FrameAddress::Return(self.pc()) }
    }
}
