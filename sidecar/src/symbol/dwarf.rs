//! Inlined functions and source lines, from DWARF.

use std::cell::OnceCell;
use std::ops::{Deref, Range};
use std::sync::Arc;

use gimli::{CloneStableDeref, EndianReader, LittleEndian, Section, SectionId, StableDeref};

use super::{Elf, demangle};
use crate::core::model::{Frame, Kind, Tier};

const MAX_INLINED: usize = 256;

/// Making an `Arc<[u8]>` would copy the section.
#[derive(Clone, Debug)]
struct Contents(Arc<Vec<u8>>);

impl Deref for Contents {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

// SAFETY: the bytes are never changed, and stay where they are for as long as any clone lives.
unsafe impl StableDeref for Contents {}
// SAFETY: a clone shares them.
unsafe impl CloneStableDeref for Contents {}

type Bytes = EndianReader<LittleEndian, Contents>;
type Context = addr2line::Context<Bytes>;

/// The units of a file in which none refers to another, and `.debug_aranges` tells the code of each. A context takes
/// about 10 KB for each of its units, and a profile meets few, so each gets its own when it is first needed.
struct Units {
    sections: Box<gimli::Dwarf<Bytes>>,
    /// In order, each with an index into `units`.
    code: Vec<(Range<u64>, usize)>,
    units: Vec<Unit>,
}

struct Unit {
    /// In `.debug_info`.
    place: Range<usize>,
    context: OnceCell<Option<Box<Context>>>,
}

enum Index {
    Whole(Context),
    ByUnit(Units),
}

pub struct Dwarf(Index);

/// Link-time optimisation and `dwz` make a unit refer to others.
fn stands_alone(sections: &gimli::Dwarf<Bytes>, unit: &gimli::UnitHeader<Bytes>) -> Option<bool> {
    let abbreviations = sections.abbreviations(unit).ok()?;
    // Compilers number them from 1 with no gap.
    let all = (1..).map_while(|code| abbreviations.get(code));
    let mut forms = all.flat_map(|abbreviation| abbreviation.attributes()).map(|attribute| attribute.form());
    Some(abbreviations.get(1).is_some() && !forms.any(|form| form == gimli::DW_FORM_ref_addr))
}

impl Units {
    fn index(sections: &gimli::Dwarf<Bytes>) -> Option<Self> {
        let (mut code, mut units) = (Vec::new(), Vec::new());
        let mut tables = sections.debug_aranges.headers();
        let mut headers = sections.units();
        while let Some(unit) = headers.next().ok()? {
            let (table, start) = (tables.next().ok()??, unit.offset().as_debug_info_offset()?);
            if table.debug_info_offset() != start || !stands_alone(sections, &unit)? {
                return None;
            }
            let mut entries = table.entries();
            while let Some(entry) = entries.next().ok()? {
                // The linker leaves the code that it has dropped at 0.
                if entry.address() != 0 && entry.length() != 0 {
                    code.push((entry.range().begin..entry.range().end, units.len()));
                }
            }
            units.push(Unit { place: start.0..start.0 + unit.length_including_self(), context: OnceCell::new() });
        }
        code.sort_by_key(|(range, _)| (range.start, range.end));
        let overlap = |pair: &[(Range<u64>, usize)]| pair[0].0.end > pair[1].0.start && pair[0].0 != pair[1].0;
        (!code.windows(2).any(overlap)).then(|| Self { sections: Box::new(share(sections)), code, units })
    }

    fn context(&self, address: u64) -> Option<&Context> {
        let (range, index) = self.code.get(self.code.partition_point(|(range, _)| range.end <= address))?;
        if !range.contains(&address) {
            return None;
        }
        let Unit { place, context } = &self.units[*index];
        let read = || {
            let mut sections = share(&self.sections);
            let all = sections.debug_info.reader().clone();
            sections.debug_info = all.range(place.clone()).into();
            sections.debug_aranges = all.range(0..0).into();
            Context::from_dwarf(sections).ok().map(Box::new)
        };
        context.get_or_init(read).as_deref()
    }
}

fn share(sections: &gimli::Dwarf<Bytes>) -> gimli::Dwarf<Bytes> {
    #[expect(deprecated, reason = "its successor is only for sections that are not yet readers")]
    sections.borrow(Bytes::clone)
}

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
            Ok::<_, ()>(Bytes::new(Contents(Arc::new(bytes.unwrap_or_default())), LittleEndian))
        };
        let sections = gimli::Dwarf::load(section).ok()?;
        Some(Self(match Units::index(&sections) {
            Some(units) => Index::ByUnit(units),
            None => Index::Whole(Context::from_dwarf(sections).ok()?),
        }))
    }

    /// Innermost first. A name is empty where DWARF has none.
    pub fn frames(&self, address: u64) -> Vec<Frame> {
        let context = match &self.0 {
            Index::Whole(context) => Some(context),
            Index::ByUnit(units) => units.context(address),
        };
        let Some(Ok(mut found)) = context.map(|context| context.find_frames(address).skip_all_loads()) else {
            return Vec::new();
        };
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
