//! What a trace of instructions knows of a word, and a rule for a caller in such terms.

use super::{Cursor, FP, SP};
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
    /// The offset is all of it.
    Zero,
    /// An address in the traced code, such as that of a switch's case.
    Code,
}

/// A value in terms of the state at which the trace began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value {
    origin: Origin,
    offset: i32,
}

impl Value {
    pub(super) const ZERO: Self = Self { origin: Origin::Zero, offset: 0 };
    pub(crate) const IN_CODE: Self = Self { origin: Origin::Code, offset: 0 };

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

    /// Rounded down to 16, if its origin is taken to be a multiple of that.
    pub(super) fn aligned(self) -> Self {
        Self { offset: self.offset & !15, ..self }
    }

    pub fn is_known(self) -> bool {
        !matches!(self.origin, Origin::Opaque(_) | Origin::Zero | Origin::Code)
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
            Origin::Opaque(_) | Origin::Zero | Origin::Code => return Err(Stop::NoCaller),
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

    /// The return address is on top of the stack, as x86-64 calls.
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
        Ok(cursor.at_return(self.pc.evaluate(cursor, stack)?, sp.evaluate(cursor, stack)?, fp))
    }
}

/// What a trace is to do at a point of interest.
pub enum Verdict {
    /// Carry on. After a return or a jump there is nowhere to go, and the next path is tried.
    Continue,
    Certain(Caller),
    /// End this path, and offer the caller if no path gives a certain one.
    Possible(Caller),
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Traced {
    pub certain: Option<Caller>,
    /// Empty unless every path was followed to its end.
    pub possible: Vec<Caller>,
}

impl Traced {
    pub(super) fn offer(&mut self, caller: Caller) {
        if self.possible.len() < 4 && !self.possible.contains(&caller) {
            self.possible.push(caller);
        }
    }
}

/// What a trace has stored in memory.
#[derive(Clone, Default)]
pub(super) struct Stores {
    /// Addresses and the words stored there.
    words: Vec<(Value, Value)>,
    opaque: u32,
}

impl Stores {
    pub fn load(&self, address: Value) -> Value {
        match (self.words.iter().find(|(place, _)| *place == address), address.origin) {
            (Some((_, value)), _) => *value,
            (None, Origin::Register(register)) => Value::memory(register, address.offset),
            (None, Origin::Memory(register, inner)) => {
                Value { origin: Origin::Indirect(register, inner, address.offset), offset: 0 }
            }
            (None, _) => Value { origin: Origin::Opaque(0), offset: 0 },
        }
    }

    pub fn store(&mut self, address: Value, value: Value) {
        self.words.retain(|(place, _)| *place != address);
        self.words.push((address, value));
    }

    /// A value that is equal to no other.
    pub fn fresh(&mut self) -> Value {
        self.opaque += 1;
        Value { origin: Origin::Opaque(self.opaque), offset: 0 }
    }

    /// What a register is to hold: all loads that were not followed look alike until then.
    pub fn distinct(&mut self, value: Value) -> Value {
        if value.origin == Origin::Opaque(0) { self.fresh() } else { value }
    }
}
