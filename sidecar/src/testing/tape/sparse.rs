//! Some of the bytes of a memory or of a file.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Runs of bytes, by their starts. No two touch.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Sparse(BTreeMap<u64, Vec<u8>>);

impl Sparse {
    /// With the gaps of up to `max_gap` bytes filled with zeros.
    pub fn of(bytes: &BTreeMap<u64, u8>, max_gap: u64) -> Self {
        let mut runs: Vec<(u64, Vec<u8>)> = Vec::new();
        for (&at, &byte) in bytes {
            match runs.last_mut() {
                Some((start, run)) if at <= *start + run.len() as u64 + max_gap => {
                    run.resize((at - *start) as usize, 0);
                    run.push(byte);
                }
                _ => runs.push((at, vec![byte])),
            }
        }
        Self(runs.into_iter().collect())
    }

    /// `None` unless it has them all.
    pub fn read(&self, at: u64, buffer: &mut [u8]) -> Option<()> {
        if !buffer.is_empty() {
            let (start, run) = self.0.range(..=at).next_back()?;
            buffer.copy_from_slice(run.get((at - start) as usize..)?.get(..buffer.len())?);
        }
        Some(())
    }

    #[cfg(test)]
    pub fn runs_mut(&mut self) -> impl Iterator<Item = &mut Vec<u8>> {
        self.0.values_mut()
    }

    /// With zeros for those that it lacks.
    pub fn read_padded(&self, at: u64, buffer: &mut [u8]) {
        buffer.fill(0);
        let end = at + buffer.len() as u64;
        for (&start, run) in self.0.range(..end).rev().take_while(|(start, run)| *start + run.len() as u64 > at) {
            let (from, to) = (start.max(at), end.min(start + run.len() as u64));
            buffer[(from - at) as usize..(to - at) as usize]
                .copy_from_slice(&run[(from - start) as usize..(to - start) as usize]);
        }
    }
}
