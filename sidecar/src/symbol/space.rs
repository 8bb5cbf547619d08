//! The executable memory of one process.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::Module;
use super::jit::Store;
use crate::core::model::{Mapping, Memory};
use crate::core::unwind::{Code, CodeMap};

#[derive(Clone)]
pub struct Region {
    /// As it was made. Later mappings may have covered parts of it.
    pub mapping: Rc<Mapping>,
    /// With what was added to its linked addresses. Anything but a readable ELF file counts as generated code.
    pub module: Option<(Rc<Module>, u64)>,
}

impl Region {
    pub fn new(mapping: Mapping, module: Option<Rc<Module>>) -> Self {
        let bias = module.as_ref().and_then(|module| module.file.bias(mapping.range.start, mapping.offset));
        Self { mapping: Rc::new(mapping), module: module.zip(bias) }
    }
}

/// The end and the region of each stretch, by its start.
#[derive(Clone, Default)]
pub struct AddressSpace(BTreeMap<u64, (u64, Region)>);

impl AddressSpace {
    pub fn at(&self, address: u64) -> Option<&Region> {
        self.0.range(..=address).next_back().filter(|(_, (end, _))| address < *end).map(|(_, (_, region))| region)
    }

    pub fn regions(&self) -> impl Iterator<Item = &Region> {
        self.0.values().map(|(_, region)| region)
    }

    /// Tells whether what was known of any address is now out of date.
    pub fn insert(&mut self, region: Region) -> bool {
        let (range, mut changed) = (region.mapping.range.clone(), false);
        if range.is_empty() {
            return false;
        }
        let identity = |region: &Region| region.module.as_ref().map(|(module, bias)| (Rc::as_ptr(module), *bias));
        while let Some((&start, _)) = self.0.range(..range.end).next_back().filter(|(_, (end, _))| *end > range.start) {
            let Some((end, old)) = self.0.remove(&start) else { break };
            changed |= identity(&old) != identity(&region);
            if end > range.end {
                self.0.insert(range.end, (end, old.clone()));
            }
            if start < range.start {
                self.0.insert(start, (range.start, old));
            }
        }
        self.0.insert(range.start, (range.end, region));
        changed
    }
}

/// An address space as the unwinder sees it at one time.
pub struct SpaceView<'a> {
    pub space: &'a AddressSpace,
    pub memory: &'a dyn Memory,
    pub jit: &'a Store,
    /// In nanoseconds, as the store counts.
    pub time: u64,
}

impl CodeMap for SpaceView<'_> {
    fn at(&self, address: u64) -> Option<Code> {
        Some(match &self.space.at(address)?.module {
            Some((module, bias)) => Code::File(module.rule(address.wrapping_sub(*bias))),
            None => Code::Generated,
        })
    }

    fn is_generated(&self, address: u64) -> bool {
        self.space.at(address).is_some_and(|region| region.module.is_none())
    }

    fn jit_name(&self, address: u64) -> Option<&str> {
        self.jit.name(address, self.time).map(Rc::as_ref)
    }

    fn is_jit_name_in_doubt(&self, address: u64) -> bool {
        self.jit.is_in_doubt(address, self.time)
    }

    fn bytes(&self) -> &dyn Memory {
        self
    }
}

impl Memory for SpaceView<'_> {
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        let Some(Region { mapping, module: Some((module, _)) }) = self.space.at(address) else {
            return self.memory.read(address, buffer);
        };
        let offset = mapping.offset.checked_add(address - mapping.range.start)?;
        buffer.copy_from_slice(&module.file.read(offset, buffer.len() as u64)?);
        Some(())
    }
}
