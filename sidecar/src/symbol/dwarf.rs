//! Inlined functions and source lines, from DWARF.

use std::sync::Arc;

use gimli::{EndianArcSlice, LittleEndian, SectionId};

use super::{Elf, demangle};
use crate::core::model::{Frame, Kind, Tier};

const MAX_INLINED: usize = 256;

pub struct Dwarf(addr2line::Context<EndianArcSlice<LittleEndian>>);

/// Those that tell functions and lines.
const SECTIONS: [SectionId; 10] = [
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];

impl Dwarf {
    /// The memory that [`Self::read`] would take.
    pub fn size(file: &Elf) -> u64 {
        SECTIONS.iter().fold(0, |sum, id| sum.saturating_add(file.size_of(id.name())))
    }

    pub fn read(file: &Elf) -> Option<Self> {
        file.section(".debug_info")?;
        let section = |id: SectionId| {
            let bytes = if SECTIONS.contains(&id) { file.contents(id.name()) } else { None };
            Ok::<_, ()>(EndianArcSlice::new(Arc::from(bytes.unwrap_or_default()), LittleEndian))
        };
        addr2line::Context::from_dwarf(gimli::Dwarf::load(section).ok()?).ok().map(Self)
    }

    /// Innermost first. A name is empty where DWARF has none.
    pub fn frames(&self, address: u64) -> Vec<Frame> {
        let Ok(mut found) = self.0.find_frames(address).skip_all_loads() else { return Vec::new() };
        let frame = |found: addr2line::Frame<'_, _>| Frame {
            name: found
                .function
                .and_then(|function| Some(demangle(function.raw_name().ok()?.trim_start_matches("__GI_"))))
                .unwrap_or_default(),
            kind: Kind::Native,
            tier: Tier::Inlined,
            file: found.location.as_ref().and_then(|place| place.file).unwrap_or_default().to_owned(),
            line: found.location.and_then(|place| place.line).unwrap_or(0),
            library: None,
        };
        std::iter::from_fn(|| found.next().ok()?).take(MAX_INLINED).map(frame).collect()
    }
}
