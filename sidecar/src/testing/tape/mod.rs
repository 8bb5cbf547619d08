//! Tapes: samples of real processes, with just the bytes that their walks read. They replay without the runtime.

mod player;
mod prune;
mod record;
mod sparse;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use flate2::Compression;
use serde::{Deserialize, Serialize};

use self::player::{Code, Copied, Player, StillProcess};
pub use self::record::{Capture, Wanted, record};
use self::sparse::Sparse;
use crate::core::model::{Address, FileImage, Memory};

#[derive(Clone, Serialize, Deserialize)]
struct SparseFile {
    length: u64,
    /// All others are 0.
    bytes: Sparse,
}

impl FileImage for SparseFile {
    fn length(&self) -> u64 {
        self.length
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Option<()> {
        self.bytes.read_padded(offset, buffer);
        Some(())
    }
}

impl Memory for Sparse {
    fn read(&self, address: Address, buffer: &mut [u8]) -> Option<()> {
        Sparse::read(self, address, buffer)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Tape {
    code: Vec<Code>,
    /// By name.
    files: BTreeMap<String, SparseFile>,
    memory: Sparse,
    samples: Vec<Copied>,
}

impl Tape {
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut plain = Vec::new();
        flate2::read::GzDecoder::new(bytes).read_to_end(&mut plain)?;
        Ok(postcard::from_bytes(&plain)?)
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut packed = flate2::write::GzEncoder::new(Vec::new(), Compression::best());
        packed.write_all(&postcard::to_stdvec(self)?)?;
        Ok(packed.finish()?)
    }

    fn player(&self, memory: Rc<dyn Memory>) -> Player {
        let image = |(name, file): (&String, &SparseFile)| (name.clone(), Arc::new(file.clone()) as Arc<dyn FileImage>);
        Player::new(StillProcess { code: self.code.clone(), files: self.files.iter().map(image).collect(), memory })
    }

    /// Each sample's stack as folded text, with tiers.
    pub fn play(&self) -> Vec<String> {
        let mut player = self.player(Rc::new(self.memory.clone()));
        self.samples.iter().map(|sample| player.play(sample)).collect()
    }
}
