//! A symbolic x86-64 that follows only what matters for unwinding: where words move, and sums with constants.

use iced_x86::{Instruction, InstructionInfoFactory, InstructionInfoOptions, Mnemonic, OpAccess, OpKind, Register};

use super::{CALLEE_SAVED, FP, SP};
use crate::core::arch::value::{Caller, Stores, Value};

#[derive(Clone)]
pub struct Machine {
    registers: [Value; 16],
    stores: Stores,
}

pub(super) fn number(register: Register) -> Option<u16> {
    const DWARF: [u16; 16] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];
    register.is_gpr64().then(|| DWARF[register.number() % 16])
}

impl Machine {
    pub(super) fn new() -> Self {
        Self { registers: std::array::from_fn(|number| Value::register(number as u16)), stores: Stores::default() }
    }

    pub fn get(&self, register: u16) -> Value {
        self.registers[usize::from(register)]
    }

    /// The word `offset` bytes above the stack pointer.
    pub fn top(&self, offset: i32) -> Value {
        self.stores.load(self.get(SP).plus(offset))
    }

    /// The caller, if the return address is now on top of the stack.
    pub fn returning(&self) -> Caller {
        Caller { pc: self.top(0), sp: self.get(SP).plus(8), fp: self.get(FP) }
    }

    /// The caller, if a frame of `size` bytes is now on top of the stack. See [`Caller::by_frame_size`].
    pub fn below_frame(&self, size: i32) -> Caller {
        Caller { pc: self.top(size.wrapping_sub(8)), sp: self.get(SP).plus(size), fp: self.top(size.wrapping_sub(16)) }
    }

    fn set(&mut self, register: u16, value: Value) {
        self.registers[usize::from(register)] = self.stores.distinct(value);
    }

    /// The address of the memory operand, if it is a register plus a constant.
    pub(super) fn address(&self, instruction: &Instruction) -> Option<Value> {
        if instruction.memory_index() != Register::None {
            return None;
        }
        let base = number(instruction.memory_base())?;
        Some(self.get(base).plus(instruction.memory_displacement64() as i32))
    }

    fn operand(&mut self, instruction: &Instruction, index: u32) -> Value {
        let value = match instruction.op_kind(index) {
            OpKind::Register => number(instruction.op_register(index)).map(|register| self.get(register)),
            OpKind::Memory if instruction.memory_size().size() == 8 => {
                self.address(instruction).map(|at| self.stores.load(at))
            }
            _ => None,
        };
        value.unwrap_or_else(|| self.stores.fresh())
    }

    /// Writes the first operand. A part of a register is not followed.
    fn assign(&mut self, instruction: &Instruction, value: Value) {
        if instruction.op0_kind() == OpKind::Memory {
            if let Some(address) = self.address(instruction) {
                self.stores.store(address, value);
            }
        } else if let Some(register) = number(instruction.op0_register().full_register()) {
            let value = if instruction.op0_register().is_gpr64() { value } else { self.stores.fresh() };
            self.set(register, value);
        }
    }

    fn push(&mut self, value: Value) {
        self.set(SP, self.get(SP).plus(-8));
        self.stores.store(self.get(SP), value);
    }

    pub(super) fn push_opaque(&mut self) {
        let value = self.stores.fresh();
        self.push(value);
    }

    fn pop(&mut self) -> Value {
        let value = self.top(0);
        self.set(SP, self.get(SP).plus(8));
        value
    }

    pub(super) fn call(&mut self) {
        for register in (0..16).filter(|register| (CALLEE_SAVED | 1 << SP) >> register & 1 == 0) {
            self.registers[register] = self.stores.fresh();
        }
    }

    pub(super) fn execute(&mut self, instruction: &Instruction, factory: &mut InstructionInfoFactory) {
        let constant = if instruction.op0_register().is_gpr64() { instruction.try_immediate(1).ok() } else { None };
        match (instruction.mnemonic(), constant) {
            (Mnemonic::Push | Mnemonic::Pushfq, _) => {
                let value =
                    if instruction.op_count() == 1 { self.operand(instruction, 0) } else { self.stores.fresh() };
                self.push(value);
            }
            (Mnemonic::Pop, _) => {
                let value = self.pop();
                self.assign(instruction, value);
            }
            (Mnemonic::Popfq, _) => self.set(SP, self.get(SP).plus(8)),
            (Mnemonic::Leave, _) => {
                self.set(SP, self.get(FP));
                let value = self.pop();
                self.set(FP, value);
            }
            (Mnemonic::Mov, _) => {
                let value = self.operand(instruction, 1);
                self.assign(instruction, value);
            }
            (Mnemonic::Lea, _) => {
                let value = self.address(instruction).unwrap_or_else(|| self.stores.fresh());
                self.assign(instruction, value);
            }
            (operation @ (Mnemonic::Add | Mnemonic::Sub), Some(constant)) => {
                let offset =
                    if operation == Mnemonic::Add { constant as i32 } else { (constant as i32).wrapping_neg() };
                let value = self.operand(instruction, 0).plus(offset);
                self.assign(instruction, value);
            }
            _ => {
                for used in factory.info_options(instruction, InstructionInfoOptions::NO_MEMORY_USAGE).used_registers()
                {
                    if !matches!(used.access(), OpAccess::Read | OpAccess::CondRead)
                        && let Some(register) = number(used.register().full_register())
                    {
                        self.registers[usize::from(register)] = self.stores.fresh();
                    }
                }
            }
        }
    }
}
