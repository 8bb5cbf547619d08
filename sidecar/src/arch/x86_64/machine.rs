//! A symbolic x86-64 that follows only what matters for unwinding: where words move, and sums with constants.

use iced_x86::{Instruction, InstructionInfoFactory, InstructionInfoOptions, Mnemonic, OpAccess, OpKind, Register};

use super::{CALLEE_SAVED, FP, SP};
use crate::core::arch::Cursor;
use crate::core::model::{Stack, Stop};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Origin {
    /// What the register held at the start.
    Register(u16),
    /// What memory held at the start, at a register plus an offset.
    Memory(u16, i32),
    /// What memory held at the start, at such a word plus an offset. Code saves and restores stack addresses too.
    Indirect(u16, i32, i32),
    /// Something that was not followed. The number tells such values apart.
    Opaque(u32),
}

/// A value in terms of the state at which the trace began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value {
    origin: Origin,
    offset: i32,
}

impl Value {
    pub const fn register(register: u16) -> Self {
        Self { origin: Origin::Register(register), offset: 0 }
    }

    pub const fn memory(register: u16, offset: i32) -> Self {
        Self { origin: Origin::Memory(register, offset), offset: 0 }
    }

    pub const fn plus(self, offset: i32) -> Self {
        Self { origin: self.origin, offset: self.offset.wrapping_add(offset) }
    }

    /// `self - other`, if that is a constant.
    pub fn above(self, other: Self) -> Option<i32> {
        (self.origin == other.origin).then(|| self.offset.wrapping_sub(other.offset))
    }

    pub fn is_known(self) -> bool {
        !matches!(self.origin, Origin::Opaque(_))
    }

    pub fn is_loaded_through(self, register: u16) -> bool {
        matches!(self.origin, Origin::Memory(base, _) | Origin::Indirect(base, ..) if base == register)
    }

    pub fn evaluate(self, cursor: &Cursor, stack: &Stack<'_>) -> Result<u64, Stop> {
        let register = |register| cursor.registers.get(register).ok_or(Stop::NoCaller);
        let base = match self.origin {
            Origin::Register(number) => register(number)?,
            Origin::Memory(number, offset) => stack.word(register(number)?.wrapping_add_signed(offset.into()))?,
            Origin::Indirect(number, inner, outer) => {
                stack.word(Self::memory(number, inner).plus(outer).evaluate(cursor, stack)?)?
            }
            Origin::Opaque(_) => return Err(Stop::NoCaller),
        };
        Ok(base.wrapping_add_signed(self.offset.into()))
    }
}

/// A rule for the caller of one pc.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caller {
    pub pc: Value,
    pub sp: Value,
    pub fp: Value,
}

impl Caller {
    /// ```text
    /// | return address | fp + 8
    /// | caller's fp    | fp
    /// ```
    pub const BY_FRAME_POINTER: Self =
        Self { pc: Value::memory(FP, 8), sp: Value::register(FP).plus(16), fp: Value::memory(FP, 0) };

    /// The return address is on top of the stack.
    pub const FRAMELESS: Self =
        Self { pc: Value::memory(SP, 0), sp: Value::register(SP).plus(8), fp: Value::register(FP) };

    /// A frame of `size` bytes that ends with the caller's fp and the return address.
    pub const fn by_frame_size(size: i32) -> Self {
        let sp = Value::register(SP).plus(size);
        Self { pc: Value::memory(SP, size.wrapping_sub(8)), sp, fp: Value::memory(SP, size.wrapping_sub(16)) }
    }

    pub fn apply(&self, cursor: &Cursor, stack: &Stack<'_>) -> Result<Cursor, Stop> {
        // Code that drops a variable number of arguments leaves the sp unknown. Its callers go by their fp.
        let sp = match (self.sp.is_known(), self.pc.origin) {
            (true, _) => self.sp,
            (false, Origin::Memory(register, offset)) => Value::register(register).plus(offset).plus(8),
            (false, _) => Value::register(SP),
        };
        let fp = self.fp.evaluate(cursor, stack).ok();
        Ok(Cursor::caller(self.pc.evaluate(cursor, stack)?, sp.evaluate(cursor, stack)?, fp))
    }
}

#[derive(Clone)]
pub struct Machine {
    registers: [Value; 16],
    /// Addresses and the words stored there.
    stores: Vec<(Value, Value)>,
    opaque: u32,
}

pub(super) fn number(register: Register) -> Option<u16> {
    const DWARF: [u16; 16] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];
    register.is_gpr64().then(|| DWARF[register.number() % 16])
}

impl Machine {
    pub(super) fn new() -> Self {
        Self { registers: std::array::from_fn(|number| Value::register(number as u16)), stores: Vec::new(), opaque: 0 }
    }

    pub fn get(&self, register: u16) -> Value {
        self.registers[usize::from(register)]
    }

    /// The word `offset` bytes above the stack pointer.
    pub fn top(&self, offset: i32) -> Value {
        self.load(self.get(SP).plus(offset))
    }

    /// The caller, if the return address is now on top of the stack.
    pub fn returning(&self) -> Caller {
        Caller { pc: self.top(0), sp: self.get(SP).plus(8), fp: self.get(FP) }
    }

    /// The caller, if a frame of `size` bytes is now on top of the stack. See [`Caller::by_frame_size`].
    pub fn below_frame(&self, size: i32) -> Caller {
        Caller { pc: self.top(size.wrapping_sub(8)), sp: self.get(SP).plus(size), fp: self.top(size.wrapping_sub(16)) }
    }

    fn load(&self, address: Value) -> Value {
        match (self.stores.iter().find(|(place, _)| *place == address), address.origin) {
            (Some((_, value)), _) => *value,
            (None, Origin::Register(register)) => Value::memory(register, address.offset),
            (None, Origin::Memory(register, inner)) => {
                Value { origin: Origin::Indirect(register, inner, address.offset), offset: 0 }
            }
            (None, _) => Value { origin: Origin::Opaque(0), offset: 0 },
        }
    }

    fn store(&mut self, address: Value, value: Value) {
        self.stores.retain(|(place, _)| *place != address);
        self.stores.push((address, value));
    }

    fn fresh(&mut self) -> Value {
        self.opaque += 1;
        Value { origin: Origin::Opaque(self.opaque), offset: 0 }
    }

    fn set(&mut self, register: u16, value: Value) {
        let value = if value.origin == Origin::Opaque(0) { self.fresh() } else { value };
        self.registers[usize::from(register)] = value;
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
                self.address(instruction).map(|at| self.load(at))
            }
            _ => None,
        };
        value.unwrap_or_else(|| self.fresh())
    }

    /// Writes the first operand. A part of a register is not followed.
    fn assign(&mut self, instruction: &Instruction, value: Value) {
        if instruction.op0_kind() == OpKind::Memory {
            if let Some(address) = self.address(instruction) {
                self.store(address, value);
            }
        } else if let Some(register) = number(instruction.op0_register().full_register()) {
            let value = if instruction.op0_register().is_gpr64() { value } else { self.fresh() };
            self.set(register, value);
        }
    }

    fn push(&mut self, value: Value) {
        self.set(SP, self.get(SP).plus(-8));
        self.store(self.get(SP), value);
    }

    pub(super) fn push_opaque(&mut self) {
        let value = self.fresh();
        self.push(value);
    }

    fn pop(&mut self) -> Value {
        let value = self.top(0);
        self.set(SP, self.get(SP).plus(8));
        value
    }

    pub(super) fn call(&mut self) {
        for register in (0..16).filter(|register| (CALLEE_SAVED | 1 << SP) >> register & 1 == 0) {
            self.registers[register] = self.fresh();
        }
    }

    pub(super) fn execute(&mut self, instruction: &Instruction, factory: &mut InstructionInfoFactory) {
        let constant = if instruction.op0_register().is_gpr64() { instruction.try_immediate(1).ok() } else { None };
        match (instruction.mnemonic(), constant) {
            (Mnemonic::Push | Mnemonic::Pushfq, _) => {
                let value = if instruction.op_count() == 1 { self.operand(instruction, 0) } else { self.fresh() };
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
                let value = self.address(instruction).unwrap_or_else(|| self.fresh());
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
                        self.registers[usize::from(register)] = self.fresh();
                    }
                }
            }
        }
    }
}
