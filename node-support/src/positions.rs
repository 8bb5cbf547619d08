//! V8's tables from code to source (source-position-table.cc), and from baseline code to bytecode
//! (bytecode-offset-iterator.cc).

/// The prefixes `Wide` and `ExtraWide` are the first bytecodes. Their forms for a breakpoint follow.
const PREFIXES: u8 = 4;

/// How a table tells the distance from one entry's code to the next's.
#[derive(Clone, Copy)]
pub enum Distances {
    /// With a sign that tells statements from expressions.
    Signed,
    /// Above two flags, from V8 14 on.
    Shifted,
}

/// A `SourcePosition`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position(pub u64);

impl Position {
    /// In the script. `None` if it is not known, or is one of V8's own files.
    pub fn offset(self) -> Option<u32> {
        ((self.0 >> 1) as u32 & 0x3fff_ffff).checked_sub(1).filter(|_| self.0 & 1 == 0)
    }

    /// Which inlined call it lies in.
    pub fn inlining(self) -> Option<usize> {
        usize::from((self.0 >> 31) as u16).checked_sub(1)
    }
}

/// The number that has seven bits in each of `pieces`, the lowest first.
pub(crate) fn varint(pieces: &[u8]) -> u64 {
    pieces.iter().rev().fold(0, |number, piece| number << 7 | u64::from(piece & 0x7f))
}

fn varints(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.split_inclusive(|byte| *byte < 0x80).map(varint)
}

/// For each offset in the code from which another position holds, that position.
#[derive(Default)]
pub struct Positions(Vec<(u32, Position)>);

impl Positions {
    pub fn decode(table: &[u8], distances: Distances) -> Self {
        let (mut numbers, mut entries) = (varints(table), Vec::new());
        let (mut offset, mut position) = (0u32, 0u64);
        while let (Some(distance), Some(change)) = (numbers.next(), numbers.next()) {
            let flags = match distances {
                Distances::Signed => 1,
                Distances::Shifted => 2,
            };
            offset = offset.saturating_add((distance >> flags) as u32);
            position = position.wrapping_add(change >> 1 ^ (change & 1).wrapping_neg());
            // The table counts from -1, which stands for the function's entry (`kFunctionEntryBytecodeOffset`).
            entries.push((offset.saturating_sub(1), Position(position)));
        }
        Self(entries)
    }

    pub fn at(&self, offset: u32) -> Option<Position> {
        self.0[..self.0.partition_point(|(start, _)| *start <= offset)].last().map(|(_, position)| *position)
    }

    /// For a function's baseline code, where these are its bytecode's. `lengths` has the code's length for its prologue, and
    /// then for each bytecode. `sizes` has the size of each kind of bytecode, for each of the three widths of operands.
    pub fn for_baseline(&self, lengths: &[u8], bytecode: &[u8], sizes: &[u8]) -> Option<Self> {
        let (mut lengths, mut entries, kinds) = (varints(lengths), Vec::new(), sizes.len() / 3);
        let (mut start, mut at) = (lengths.next()? as u32, 0);
        for length in lengths {
            let position = self.at(at as u32).unwrap_or_default();
            if entries.last().is_none_or(|(_, last)| *last != position) {
                entries.push((start, position));
            }
            start = start.saturating_add(length as u32);
            let mut width = 0;
            if let prefix @ ..PREFIXES = *bytecode.get(at)? {
                width = 1 + usize::from(prefix & 1);
                at += 1;
            }
            let kind = Some(usize::from(*bytecode.get(at)?)).filter(|kind| *kind < kinds)?;
            at += usize::from(sizes[width * kinds + kind]);
        }
        (at == bytecode.len()).then_some(Self(entries))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_of_one_table_give_the_same_positions() {
        // From Node 24 and 25, for one function.
        let signed = Positions::decode(&[1, 0xf0, 4, 2, 0x38, 5, 8, 8, 0x3c, 6, 0x10], Distances::Signed);
        let shifted = Positions::decode(&[2, 0xf0, 4, 7, 0x38, 0xa, 8, 0x13, 0x3c, 0xf, 0x10], Distances::Shifted);
        assert_eq!(signed.0, shifted.0);
        assert_eq!(
            [0, 1, 2, 6, 99].map(|offset| signed.at(offset).unwrap().offset().unwrap()),
            [169, 169, 171, 186, 190]
        );
    }

    #[test]
    fn baseline_code_follows_bytecodes_of_each_width_or_is_refused() {
        let of_bytecode = Positions(vec![(0, Position(2)), (2, Position(4)), (6, Position(6))]);
        let sizes = [1, 1, 1, 1, 2, 1, 1, 1, 1, 3, 1, 1, 1, 1, 5];
        let bytecode = [4, 9, 0, 4, 9, 9, 1, 4, 9, 9, 9, 9];
        let baseline = of_bytecode.for_baseline(&[20, 5, 7, 3], &bytecode, &sizes).unwrap();
        assert_eq!(baseline.0, [(20, Position(2)), (25, Position(4)), (32, Position(6))]);
        assert!(of_bytecode.for_baseline(&[20, 5, 7], &bytecode, &sizes).is_none());
    }
}
