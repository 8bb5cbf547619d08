//! A symbolic aarch64 that follows only what matters for unwinding: where words move, and sums with constants.

use super::instruction::{Access, Instruction};
use super::{FRAME_POINTER, LINK, Register, STACK_POINTER, ZERO, slot};
use crate::core::arch::value::{Caller, Stores, Value};

const REGISTERS: usize = ZERO as usize + 1;
/// A call may change these, and the link register.
const SCRATCH: std::ops::RangeInclusive<Register> = 0..=18;

#[derive(Clone)]
pub struct Machine {
    registers: [Value; REGISTERS],
    stores: Stores,
}

impl Machine {
    pub(super) fn new() -> Self {
        let mut stores = Stores::default();
        let registers = std::array::from_fn(|register| match register as Register {
            ZERO => Value::ZERO,
            register => slot(register).map_or_else(|| stores.fresh(), Value::register),
        });
        Self { registers, stores }
    }

    pub fn get(&self, register: Register) -> Value {
        self.registers[usize::from(register)]
    }

    /// Whether it holds what it did at the start.
    pub fn is_unchanged(&self, register: Register) -> bool {
        slot(register).is_some_and(|slot| self.get(register) == Value::register(slot))
    }

    /// The caller, if the code has no frame now, and will return to the address in this register.
    pub fn returning_to(&self, register: Register) -> Caller {
        Caller { pc: self.get(register), sp: self.get(STACK_POINTER), fp: self.get(FRAME_POINTER) }
    }

    pub fn returning(&self) -> Caller {
        self.returning_to(LINK)
    }

    /// The caller of a frame that ends with the frame record at this address.
    pub fn above_record(&self, record: Value) -> Caller {
        Caller { pc: self.stores.load(record.plus(8)), sp: record.plus(16), fp: self.stores.load(record) }
    }

    /// The caller, if such a frame of `size` bytes is now on top of the stack.
    pub fn below_frame(&self, size: i32) -> Caller {
        self.above_record(self.get(STACK_POINTER).plus(size.wrapping_sub(16)))
    }

    fn set(&mut self, register: Register, value: Value) {
        if register != ZERO {
            self.registers[usize::from(register)] = self.stores.distinct(value);
        }
    }

    fn forget(&mut self, register: Register) {
        let value = self.stores.fresh();
        self.set(register, value);
    }

    /// The addresses of its two words, if it is followed. It moves the base on.
    fn access(&mut self, access: Access) -> Option<[Value; 2]> {
        let base = self.get(access.base);
        self.set(access.base, base.plus(access.advance));
        let first = base.plus(access.offset.filter(|_| access.is_of_words)?);
        Some([first, first.plus(8)])
    }

    pub(super) fn execute(&mut self, instruction: Instruction) {
        match instruction {
            Instruction::Add { to, from, amount } => self.set(to, self.get(from).plus(amount)),
            Instruction::AddRegister { to, from, .. } if self.get(from) == Value::IN_CODE => {
                self.set(to, Value::IN_CODE)
            }
            Instruction::AddRegister { to, from, other, scale } => match self.get(other).above(Value::ZERO) {
                Some(amount) => self.set(to, self.get(from).plus(amount.wrapping_mul(scale))),
                None => self.forget(to),
            },
            Instruction::Align { to, from } => self.set(to, self.get(from).aligned()),
            Instruction::AddressInCode { to } => self.set(to, Value::IN_CODE),
            Instruction::Page { to, .. } | Instruction::SetLowBits { to, .. } => self.forget(to),
            Instruction::Load(registers, access) => {
                let addresses = self.access(access);
                for (index, register) in registers.into_iter().flatten().enumerate() {
                    match addresses {
                        Some(addresses) => self.set(register, self.stores.load(addresses[index])),
                        None => self.forget(register),
                    }
                }
            }
            Instruction::Store(registers, access) => {
                let values = registers.map(|register| Some(self.get(register?)));
                for (address, value) in self.access(access).into_iter().flatten().zip(values.into_iter().flatten()) {
                    self.stores.store(address, value);
                }
            }
            Instruction::Call(_) => {
                for register in SCRATCH.chain([LINK]) {
                    self.forget(register);
                }
            }
            Instruction::Other(written) => {
                for register in written.into_iter().flatten() {
                    self.forget(register);
                }
            }
            _ => {}
        }
    }
}
