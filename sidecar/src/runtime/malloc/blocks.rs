//! The samples of one process that are held until their memory is given back. It does no I/O.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::core::model::{Address, Timestamp, Token};
use crate::core::process::page_size;
use crate::core::source::{Event, Timed};

const MAX_PIECES: usize = 1 << 16;

struct Block {
    token: Token,
    slot_value: u64,
    weight: u64,
}

/// A mapping can be given back piece by piece.
struct Mapped {
    size: u64,
    weight: u64,
    bytes_left: u64,
}

#[derive(Default)]
pub struct Blocks {
    by_slot: FxHashMap<u64, Block>,
    mappings: FxHashMap<Token, Mapped>,
    /// By its start, the end and the mapping of each piece that is left.
    pieces: BTreeMap<Address, (Address, Token)>,
}

/// The kernel rounds a length up to whole pages.
fn pages(address: Address, size: u64) -> Range<Address> {
    address..address.saturating_add(size).saturating_add(page_size() - 1) & !(page_size() - 1)
}

impl Blocks {
    pub fn add_block(&mut self, slot: u64, slot_value: u64, weight: u64, out: &mut Vec<Timed>) -> Token {
        let token = Token::fresh();
        let earlier = self.by_slot.insert(slot, Block { token, slot_value, weight });
        out.extend(earlier.map(|block| Event::Release(block.token).now()));
        token
    }

    /// `None` if there are too many.
    pub fn add_mapping(&mut self, address: Address, size: u64, weight: u64, out: &mut Vec<Timed>) -> Option<Token> {
        self.unmap(address, size, out);
        let range = Some(pages(address, size)).filter(|range| !range.is_empty() && self.pieces.len() < MAX_PIECES)?;
        let (token, size) = (Token::fresh(), range.end - range.start);
        self.mappings.insert(token, Mapped { size, weight, bytes_left: size });
        self.pieces.insert(range.start, (range.end, token));
        Some(token)
    }

    pub fn unmap(&mut self, address: Address, size: u64, out: &mut Vec<Timed>) {
        let gone = pages(address, size);
        while let Some((&start, &(end, token))) = self.pieces.range(..gone.end).next_back()
            && end > gone.start
            && !gone.is_empty()
        {
            self.pieces.remove(&start);
            let Some(mapped) = self.mappings.get_mut(&token) else { continue };
            mapped.bytes_left -= end - start;
            for rest in [start..gone.start, gone.end..end] {
                if !rest.is_empty() && self.pieces.len() < MAX_PIECES {
                    mapped.bytes_left += rest.end - rest.start;
                    self.pieces.insert(rest.start, (rest.end, token));
                }
            }
            if mapped.bytes_left == 0 {
                self.mappings.remove(&token);
                out.push(Event::Release(token).now());
            } else {
                let weight = u128::from(mapped.weight) * u128::from(mapped.bytes_left) / u128::from(mapped.size);
                out.push(Event::Settle { token, weight: weight as u64 }.now());
            }
        }
    }

    /// Releases the blocks whose slots have changed, and returns their bytes.
    pub fn sweep(&mut self, value_of: impl Fn(u64) -> Option<u64>, out: &mut Vec<Timed>) -> u64 {
        let (time, mut bytes) = (Timestamp::now(), 0u64);
        for (_, block) in self.by_slot.extract_if(|slot, block| value_of(*slot) != Some(block.slot_value)) {
            bytes = bytes.saturating_add(block.weight);
            out.push(Event::Release(block.token).at(time));
        }
        bytes
    }

    /// Of the blocks.
    pub fn bytes(&self) -> u64 {
        self.by_slot.values().fold(0, |sum, block| sum.saturating_add(block.weight))
    }

    pub fn release_mappings(&mut self, out: &mut Vec<Timed>) {
        self.pieces.clear();
        out.extend(self.mappings.drain().map(|(token, _)| Event::Release(token).now()));
    }

    pub fn release_all(&mut self, out: &mut Vec<Timed>) {
        self.sweep(|_| None, out);
        self.release_mappings(out);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapping_weighs_what_is_left_of_it() {
        let (mut blocks, mut out) = (Blocks::default(), Vec::new());
        blocks.add_mapping(10 * page_size(), 10 * page_size() - 1, 1000, &mut out).unwrap();
        for (page, count) in [(12, 2), (0, 11), (30, 1), (11, 20)] {
            blocks.unmap(page * page_size(), count * page_size(), &mut out);
        }
        let weight = |timed: &Timed| if let Event::Settle { weight, .. } = timed.event { weight } else { 0 };
        assert_eq!(out.iter().map(weight).collect::<Vec<_>>(), [800, 700, 100, 0]);
        assert!(blocks.pieces.is_empty() && blocks.mappings.is_empty());
    }
}
