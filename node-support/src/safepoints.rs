//! The table of the calls of optimised code, which follows its last instruction (safepoint-table.h and
//! maglev-safepoint-table.h).

use crate::heap::Read;

const MAX_SAFEPOINTS: usize = 1 << 12;

/// How the tables of the compilers and their versions differ.
#[derive(Clone, Copy)]
pub struct Format {
    header_size: usize,
    /// Where the header has the count of the entries, and then the widths of their fields.
    count_at: usize,
    /// The width of an entry's count of spilled slots.
    spills: usize,
}

impl Format {
    pub const TURBOFAN_BEFORE_13: Self = Self { header_size: 8, count_at: 0, spills: 0 };
    pub const TURBOFAN: Self = Self { header_size: 12, count_at: 4, spills: 0 };
    pub const MAGLEV: Self = Self { header_size: 16, count_at: 4, spills: 1 };
}

/// A call that can be deoptimised.
#[derive(Debug, PartialEq, Eq)]
pub struct Safepoint {
    /// The offset in the code to which it returns.
    pub returns_to: u32,
    /// The offset to which it returns instead once the code is deoptimised.
    pub trampoline: u32,
    /// Its index among the points of the deoptimisation data.
    pub point: u32,
}

/// Where a code's safepoints are.
#[derive(Clone, Copy)]
pub struct Table {
    pub address: u64,
    pub format: Format,
}

fn little_endian(bytes: &[u8]) -> u32 {
    bytes.iter().rev().fold(0, |number, byte| number << 8 | u32::from(*byte))
}

impl Table {
    pub fn read(self, read: Read<'_>) -> Option<Vec<Safepoint>> {
        let mut header = vec![0; self.format.header_size];
        read(self.address, &mut header)?;
        let word = |at: usize| little_endian(&header[at..at + 4]) as usize;
        let (count, widths) = (word(self.format.count_at), word(self.format.count_at + 4));
        let can_deoptimise = widths & 1 == 1;
        let (registers, pc, point) = (widths >> 1 & 7, widths >> 4 & 7, widths >> 7 & 7);
        if !can_deoptimise || pc == 0 {
            return Some(Vec::new());
        }
        let size = pc + point + pc + self.format.spills + registers;
        let mut entries = vec![0; size * count.min(MAX_SAFEPOINTS)];
        read(self.address.checked_add(header.len() as u64)?, &mut entries)?;
        let mut safepoints = Vec::new();
        for entry in entries.chunks_exact(size) {
            let field = |at: usize, width: usize| little_endian(&entry[at..at + width]);
            // Both count from 1.
            if let Some(trampoline) = field(pc + point, pc).checked_sub(1)
                && let Some(point) = field(pc, point).checked_sub(1)
            {
                safepoints.push(Safepoint { returns_to: field(0, pc), trampoline, point });
            }
        }
        Some(safepoints)
    }
}

/// The end of a code, by which it leaves for the interpreter. Deoptimisation points the return address of each of the code's
/// frames to a trampoline there (`ActivationsFinder` in deoptimizer.cc), for which no position holds.
pub struct Exits {
    start: u32,
    table: Table,
    /// Read when a frame first returns to an exit.
    safepoints: Option<Vec<Safepoint>>,
}

impl Exits {
    pub fn new(start: u32, table: Table) -> Self {
        Self { start, table, safepoints: None }
    }

    /// The offset to which a frame would have returned without deoptimisation. `None` for an exit of no call.
    pub fn original_return(&mut self, read: Read<'_>, offset: u32) -> Option<u32> {
        if offset < self.start {
            return Some(offset);
        }
        let safepoints = self.safepoints.get_or_insert_with(|| self.table.read(read).unwrap_or_default());
        safepoints.iter().find(|safepoint| safepoint.trampoline == offset).map(|safepoint| safepoint.returns_to)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WIDTHS: u32 = 1 | 1 << 1 | 2 << 4 | 1 << 7;

    /// Three calls, of which the second cannot be deoptimised.
    fn memory(header: &[u32], spills: &[u8]) -> impl Fn(u64, &mut [u8]) -> Option<()> + use<> {
        let mut table: Vec<u8> = header.iter().flat_map(|word| word.to_le_bytes()).collect();
        for entry in [[0x1c, 0, 1, 0x9f, 2], [0x40, 0, 0, 0, 0], [0x10, 1, 3, 0xa3, 2]] {
            table.extend([&entry, spills, &[9]].concat());
        }
        move |address, buffer| {
            table.get(address as usize..address as usize + buffer.len()).map(|bytes| buffer.copy_from_slice(bytes))
        }
    }

    #[test]
    fn only_calls_that_can_be_deoptimised_are_safepoints() {
        for (format, read) in [
            (Format::TURBOFAN_BEFORE_13, memory(&[3, WIDTHS], &[])),
            (Format::TURBOFAN, memory(&[5, 3, WIDTHS], &[])),
            (Format::MAGLEV, memory(&[5, 3, WIDTHS, 0], &[1])),
        ] {
            assert_eq!(
                Table { address: 0, format }.read(&read).unwrap(),
                [
                    Safepoint { returns_to: 0x1c, trampoline: 0x29e, point: 0 },
                    Safepoint { returns_to: 0x110, trampoline: 0x2a2, point: 2 }
                ]
            );
        }
    }

    #[test]
    fn a_trampoline_leads_back_to_its_call_and_another_exit_to_none() {
        let read = memory(&[5, 3, WIDTHS], &[]);
        let mut exits = Exits::new(0x296, Table { address: 0, format: Format::TURBOFAN });
        assert_eq!(
            [0x40, 0x29a, 0x29e, 0x2a2, 0x2a6].map(|offset| exits.original_return(&read, offset)),
            [Some(0x40), None, Some(0x1c), Some(0x110), None]
        );
    }
}
