//! A position in a stack.

use super::{FP, IP, SP};
use crate::core::model::{Address, Arch, FrameAddress, Registers};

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

    /// A caller on x86-64 of which only these three are known.
    pub fn caller(pc: Address, sp: Address, fp: Option<Address>) -> Self {
        Self::caller_on(Arch::X86_64, pc, sp, fp)
    }

    pub(crate) fn caller_on(arch: Arch, return_address: Address, sp: Address, fp: Option<Address>) -> Self {
        let mut registers = Registers::unknown(arch);
        registers.set(IP, Some(arch.without_signature(return_address)));
        registers.set(SP, Some(sp));
        registers.set(FP, fp);
        Self { registers, interrupted: false }
    }

    /// A caller further up the same stack.
    pub(crate) fn at_return(&self, return_address: Address, sp: Address, fp: Option<Address>) -> Self {
        Self::caller_on(self.arch(), return_address, sp, fp)
    }

    pub(crate) fn arch(&self) -> Arch {
        self.registers.arch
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
