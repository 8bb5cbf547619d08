//! A program may copy its code into anonymous or huge pages, and map those in the place of its file's. PHP's
//! `opcache.huge_code_pages` and many databases do. The file still tells its names and tables.

use crate::core::model::Mapping;
use crate::core::process::ProcessView;
use crate::core::symbol::{Modules, Region};

const PAGE: u64 = 4096;
const COMPARED_BYTES: u64 = 64;

/// Code that has no file gets the one between whose other mappings it lies, if that was linked to have something there.
/// `all` are the process's mappings in the order of their addresses.
pub fn region(moved: &Mapping, all: &[Mapping], view: &dyn ProcessView, modules: &mut Modules) -> Option<Region> {
    let (below, above) = all.split_at(all.partition_point(|other| other.range.start < moved.range.start));
    let is_other_file = |other: &&Mapping| other.is_ordinary_file() && other.inode != moved.inode;
    let next = above.iter().find(is_other_file)?;
    let first = below.iter().rfind(|other| other.inode == next.inode && other.offset == 0).unwrap_or(next);
    // It lies before all of that file.
    if std::ptr::eq(first, next) && next.offset == 0 {
        return None;
    }
    let module = modules.of(first, view, None)?;
    let bias = module.file.bias(first.range.start, first.offset)?;
    let probe = moved.range.start.checked_add(PAGE - COMPARED_BYTES)?;
    let offset = module.file.offsets_from(probe.wrapping_sub(bias))?.start;
    let in_memory = view.memory().and_then(|memory| memory.bytes(probe, COMPARED_BYTES as usize));
    if in_memory.is_some_and(|bytes| Some(bytes) != module.file.read(offset, COMPARED_BYTES)) {
        return None;
    }
    let mapping = Mapping {
        range: moved.range.clone(),
        offset: offset.checked_sub(PAGE - COMPARED_BYTES)?,
        executable: true,
        ..first.clone()
    };
    Some(Region { mapping: mapping.into(), module: Some((module, bias)) })
}
