//! Decodes what matters for unwinding, and of any other instruction which registers it writes. The groups are those of
//! the Arm Architecture Reference Manual's index by encoding (C4.1).

use super::{LINK, Register, STACK_POINTER, ZERO};
use crate::core::model::{Address, Memory};

/// Where a load or a store goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub base: Register,
    /// `None` if it is in a register.
    pub offset: Option<i32>,
    /// What is then added to the base.
    pub advance: i32,
    /// Whether it moves all 64 bits of general registers.
    pub is_of_words: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Instruction {
    /// A move adds 0.
    Add {
        to: Register,
        from: Register,
        amount: i32,
    },
    /// `to = from + scale * other`
    AddRegister {
        to: Register,
        from: Register,
        other: Register,
        scale: i32,
    },
    /// Rounds down to 16.
    Align {
        to: Register,
        from: Register,
    },
    /// `movk` of the lowest 16 bits.
    SetLowBits {
        to: Register,
        bits: u16,
    },
    /// `adr`
    AddressInCode {
        to: Register,
    },
    /// `adrp`
    Page {
        to: Register,
        address: Address,
    },
    /// Vector registers are left out.
    Load([Option<Register>; 2], Access),
    Store([Option<Register>; 2], Access),
    /// The target is `None` if it is in a register.
    Call(Option<Address>),
    Jump(Address),
    JumpThrough(Register),
    /// On a condition.
    Branch(Address),
    Return(Register),
    SystemCall,
    /// It does not run on.
    Trap,
    /// As `nop` and `bti`. Signing and checking a return address count as such, since signatures are ignored.
    Hint,
    /// Any other, with what it writes.
    Other([Option<Register>; 2]),
}

#[derive(Clone, Copy)]
struct Word(u32);

impl Word {
    fn bits(self, low: u32, count: u32) -> u32 {
        self.0 >> low & ((1 << count) - 1)
    }

    fn bit(self, index: u32) -> bool {
        self.bits(index, 1) == 1
    }

    fn signed(self, low: u32, count: u32) -> i32 {
        (self.0 << (32 - low - count)) as i32 >> (32 - count)
    }

    /// Where 31 is the stack pointer.
    fn base(self, low: u32) -> Register {
        self.bits(low, 5) as Register
    }

    /// Where 31 is zero.
    fn data(self, low: u32) -> Register {
        if self.base(low) == STACK_POINTER { ZERO } else { self.base(low) }
    }

    fn is_wide(self) -> bool {
        self.bit(31)
    }

    fn target(self, pc: Address, low: u32, count: u32) -> Address {
        pc.wrapping_add_signed(4 * i64::from(self.signed(low, count)))
    }
}

fn writes(register: Register) -> Instruction {
    Instruction::Other([Some(register), None])
}

const WRITES_NONE: Instruction = Instruction::Other([None; 2]);

fn with_immediate(word: Word, pc: Address) -> Instruction {
    /// N, immr and imms of -16.
    const SIXTEEN: u32 = 1 << 12 | 60 << 6 | 59;
    match word.bits(23, 3) {
        0 | 1 if word.bit(31) => {
            let pages = i64::from(word.signed(5, 19)) << 2 | i64::from(word.bits(29, 2));
            Instruction::Page { to: word.data(0), address: (pc & !0xfff).wrapping_add_signed(pages << 12) }
        }
        0 | 1 => Instruction::AddressInCode { to: word.data(0) },
        2 => {
            let to = if word.bit(29) { word.data(0) } else { word.base(0) };
            let size = (word.bits(10, 12) << (12 * word.bits(22, 1))) as i32;
            let amount = if word.bit(30) { -size } else { size };
            if word.is_wide() { Instruction::Add { to, from: word.base(5), amount } } else { writes(to) }
        }
        4 if word.bits(29, 2) == 3 => writes(word.data(0)),
        4 if word.bits(29, 3) == 4 && word.bits(10, 13) == SIXTEEN => {
            Instruction::Align { to: word.base(0), from: word.data(5) }
        }
        // `orr` of zero and a run of ones, by which assemblers make some constants.
        4 if word.bits(29, 3) == 5 && word.data(5) == ZERO && word.bit(22) && word.bits(10, 6) < 63 => {
            let value = ((2u64 << word.bits(10, 6)) - 1).rotate_right(word.bits(16, 6));
            constant(word.base(0), value as i64)
        }
        4 => writes(word.base(0)),
        5 => {
            let value = i64::from(word.bits(5, 16)) << (16 * word.bits(21, 2));
            match word.bits(29, 2) {
                0 if word.is_wide() => constant(word.data(0), !value),
                2 => constant(word.data(0), value),
                3 if word.bits(21, 2) == 0 => Instruction::SetLowBits { to: word.data(0), bits: value as u16 },
                _ => writes(word.data(0)),
            }
        }
        _ => writes(word.data(0)),
    }
}

fn constant(to: Register, value: i64) -> Instruction {
    i32::try_from(value).map_or(writes(to), |amount| Instruction::Add { to, from: ZERO, amount })
}

fn branch_or_system(word: Word, pc: Address) -> Instruction {
    match word.0 >> 24 {
        0x14..=0x17 => Instruction::Jump(word.target(pc, 0, 26)),
        0x94..=0x97 => Instruction::Call(Some(word.target(pc, 0, 26))),
        0x54 | 0x34 | 0x35 | 0xb4 | 0xb5 => Instruction::Branch(word.target(pc, 5, 19)),
        0x36 | 0x37 | 0xb6 | 0xb7 => Instruction::Branch(word.target(pc, 5, 14)),
        0xd4 if word.0 & 0xe0_001f == 1 => Instruction::SystemCall,
        0xd5 if word.0 & 0xff_f01f == 0x03_201f => Instruction::Hint,
        0xd5 if word.bit(21) => writes(word.data(0)),
        0xd5 => WRITES_NONE,
        0xd6 | 0xd7 => match word.bits(21, 3) {
            0 => Instruction::JumpThrough(word.data(5)),
            1 => Instruction::Call(None),
            // `retaa` and `retab` name no register.
            2 => Instruction::Return(if word.bit(11) { LINK } else { word.data(5) }),
            _ => Instruction::Trap,
        },
        _ => Instruction::Trap,
    }
}

/// `indexing` is 1 for "post", 3 for "pre", and anything else for none.
fn transfer(
    word: Word,
    registers: [Option<Register>; 2],
    is_load: bool,
    size: i32,
    offset: Option<i32>,
    indexing: u32,
) -> Instruction {
    let is_vector = word.bit(26);
    let access = Access {
        base: word.base(5),
        offset: if indexing == 1 { Some(0) } else { offset },
        advance: if indexing & 1 == 1 { offset.unwrap_or(0) } else { 0 },
        is_of_words: size == 8 && !is_vector,
    };
    let registers = if is_vector { [None; 2] } else { registers };
    if is_load { Instruction::Load(registers, access) } else { Instruction::Store(registers, access) }
}

fn one_register(word: Word) -> Instruction {
    let (kind, is_vector) = (word.bits(22, 2), word.bit(26));
    let size = if is_vector && kind >= 2 { 16 } else { 1 << word.bits(30, 2) };
    let is_load = if is_vector { kind & 1 == 1 } else { kind != 0 };
    let is_prefetch = !is_vector && size == 8 && kind == 2;
    let registers = [(!is_prefetch).then(|| word.data(0)), None];
    match (word.bit(24), word.bit(21), word.bits(10, 2)) {
        (true, ..) => transfer(word, registers, is_load, size, Some(word.bits(10, 12) as i32 * size), 0),
        (false, false, indexing) => transfer(word, registers, is_load, size, Some(word.signed(12, 9)), indexing),
        (false, true, 2) => transfer(word, registers, is_load, size, None, 0),
        // The atomic ones.
        (false, true, _) => writes(word.data(0)),
    }
}

/// `ld1` to `st4`, which may move their base on.
fn structures(word: Word) -> Instruction {
    let base = word.base(5);
    let count = match word.bits(12, 4) {
        0 | 2 => 4,
        4 | 6 => 3,
        8 | 10 => 2,
        _ => 1,
    };
    match word.data(16) {
        _ if !word.bit(23) => WRITES_NONE,
        ZERO if word.bit(24) => writes(base),
        ZERO => Instruction::Add { to: base, from: base, amount: count * if word.bit(30) { 16 } else { 8 } },
        other => Instruction::AddRegister { to: base, from: base, other, scale: 1 },
    }
}

fn load_or_store(word: Word) -> Instruction {
    let is_vector = word.bit(26);
    match word.bits(28, 2) {
        0 if is_vector => structures(word),
        // The exclusive and the ordered ones.
        0 => Instruction::Other([Some(word.data(16)), word.bit(22).then(|| word.data(0))]),
        1 if is_vector || word.bits(30, 2) == 3 && !word.bit(24) => WRITES_NONE,
        1 => writes(word.data(0)),
        2 => {
            let size = 4 << if is_vector { word.bits(30, 2) } else { word.bits(31, 1) };
            let registers = [Some(word.data(0)), Some(word.data(10))];
            transfer(word, registers, word.bit(22), size, Some(word.signed(15, 7) * size), word.bits(23, 2))
        }
        _ => one_register(word),
    }
}

fn with_registers(word: Word) -> Instruction {
    let scale = |shift: u32| if word.bit(30) { -1 << shift } else { 1 << shift };
    let other = word.data(16);
    match (word.bits(24, 5), word.bits(21, 3)) {
        _ if word.0 & 0xffe0_ffe0 == 0xaa00_03e0 => Instruction::Add { to: word.data(0), from: other, amount: 0 },
        (0b01011, 0) if word.is_wide() && word.bits(10, 6) < 8 => {
            Instruction::AddRegister { to: word.data(0), from: word.data(5), other, scale: scale(word.bits(10, 6)) }
        }
        (0b01011, 1) if !word.bit(29) && word.is_wide() => {
            Instruction::AddRegister { to: word.base(0), from: word.base(5), other, scale: scale(word.bits(10, 3)) }
        }
        // A conditional comparison has flags in the place of a register.
        (0b11010, 2) => WRITES_NONE,
        _ => writes(word.data(0)),
    }
}

fn with_vectors(word: Word) -> Instruction {
    let converts = word.bits(24, 7) & 0x5f == 0x1e && (!word.bit(21) || word.bits(10, 6) == 0);
    let converts_to_vector = matches!(word.bits(16, 3), 2 | 3 | 7);
    let is_smov_or_umov = word.0 & 0xbfe0_ec00 == 0x0e00_2c00;
    if converts && !converts_to_vector || is_smov_or_umov { writes(word.data(0)) } else { WRITES_NONE }
}

pub fn decode(word: u32, pc: Address) -> Instruction {
    let word = Word(word);
    match word.bits(25, 4) {
        8 | 9 => with_immediate(word, pc),
        10 | 11 => branch_or_system(word, pc),
        4 | 6 | 12 | 14 => load_or_store(word),
        5 | 13 => with_registers(word),
        7 | 15 => with_vectors(word),
        // Of the scalable vectors' instructions, `addvl` and `addpl` may move the stack pointer.
        2 if word.0 & 0xffa0_f800 == 0x0420_5000 => writes(word.base(0)),
        2 => WRITES_NONE,
        _ => Instruction::Trap,
    }
}

pub fn at(code: &dyn Memory, address: Address) -> Option<Instruction> {
    Some(decode(code.i32(address)? as u32, address))
}

/// Those of `code`, which starts at `start`, each with its address.
pub fn all(code: &[u8], start: Address) -> impl Iterator<Item = (Address, Instruction)> {
    let address = move |index: usize| start.wrapping_add(4 * index as u64);
    let words = code.as_chunks().0.iter().enumerate();
    words.map(move |(index, word)| (address(index), decode(u32::from_le_bytes(*word), address(index))))
}

#[cfg(test)]
mod tests {
    use super::Instruction::*;
    use super::*;

    #[test]
    fn each_group_is_decoded_as_the_assembler_meant_it() {
        let on_stack = |offset, advance| Access { base: 31, offset: Some(offset), advance, is_of_words: true };
        let record = [Some(29), Some(30)];
        let table = [
            (0xa9bd_7bfd, "stp x29, x30, [sp, #-48]!", Store(record, on_stack(-48, -48))),
            (0xa8c3_7bfd, "ldp x29, x30, [sp], #48", Load(record, on_stack(0, 48))),
            (0xf940_87fe, "ldr x30, [sp, #264]", Load([Some(30), None], on_stack(264, 0))),
            (0xf81f_83ff, "stur xzr, [sp, #-8]", Store([Some(ZERO), None], on_stack(-8, 0))),
            (
                0xadbe_07e0,
                "stp q0, q1, [sp, #-64]!",
                Store([None; 2], Access { is_of_words: false, ..on_stack(-64, -64) }),
            ),
            (
                0xf869_5aa9,
                "ldr x9, [x21, w9, uxtw #3]",
                Load([Some(9), None], Access { base: 21, offset: None, ..on_stack(0, 0) }),
            ),
            (0x0cdf_2fe0, "ld1 {v0.1d-v3.1d}, [sp], #32", Add { to: 31, from: 31, amount: 32 }),
            (0xd140_07ff, "sub sp, sp, #1, lsl #12", Add { to: 31, from: 31, amount: -4096 }),
            (0xf100_43ff, "cmp sp, #16", Add { to: ZERO, from: 31, amount: -16 }),
            (0xaa08_03f3, "mov x19, x8", Add { to: 19, from: 8, amount: 0 }),
            (0x9280_03e9, "mov x9, #-32", Add { to: 9, from: ZERO, amount: -32 }),
            (0xb278_13e9, "orr x9, xzr, #0x1f00", Add { to: 9, from: ZERO, amount: 0x1f00 }),
            (0xcb29_63ff, "sub sp, sp, x9", AddRegister { to: 31, from: 31, other: 9, scale: -1 }),
            (0x927c_ed1f, "and sp, x8, #-16", Align { to: 31, from: 8 }),
            (0x9000_0010, "adrp x16, .", Page { to: 16, address: 0x10_0000 }),
            (0x97ff_fffe, "bl .-8", Call(Some(0xf_fff8))),
            (0xd63f_0100, "blr x8", Call(None)),
            (0x3618_0060, "tbz w0, #3, .+12", Branch(0x10_000c)),
            (0xd61f_0220, "br x17", JumpThrough(17)),
            (0xd65f_0bff, "retaa", Return(30)),
            (0xd503_233f, "paciasp", Hint),
            (0xd400_0001, "svc #0", SystemCall),
            (0xd420_0020, "brk #1", Trap),
            (0x0000_0000, "udf #0", Trap),
            (0xfa41_100c, "ccmp x0, x1, #12, ne", WRITES_NONE),
            (0x9e66_001e, "fmov x30, d0", writes(30)),
            (0x9e67_001e, "fmov d30, x0", WRITES_NONE),
            (0x1e61_281d, "fadd d29, d0, d1", WRITES_NONE),
            (0x0e0c_3c1d, "umov w29, v0.s[1]", writes(29)),
            (0xf8e1_001e, "ldaddal x1, x30, [x0]", writes(30)),
            (0xd53b_d05e, "mrs x30, tpidr_el0", writes(30)),
        ];
        for (word, text, instruction) in table {
            assert_eq!(decode(word, 0x10_0000), instruction, "{text}");
        }
    }
}
