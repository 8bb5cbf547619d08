//! The places to probe in the allocator of a running process that has no way to take hooks in.

use stackweave_wire::malloc::{Effect, FUNCTIONS, Function};

use crate::core::advice::Advice;
use crate::core::model::Mapping;
use crate::core::process::Process;
use crate::core::source::exact::Action;
use crate::core::source::function_probes::{Finder, Site, cost};
use crate::core::symbol::SearchPaths;
use crate::core::symbol::functions::{Probed, SitesByFile};

pub fn note_on_cost(process: Process, follows_frees: bool) -> Advice {
    let missing = if follows_frees { "mmap and an allocator's own `operator new` are" } else { "mmap is" };
    // Its call, its return and its free.
    let traps = if follows_frees { 3 } else { 1 };
    let (pid, micros) = (process.0, (traps * cost::of_uprobe()).as_micros());
    Advice::new(
        format!(
            "process {pid} is followed by uprobes, which add up to {micros} µs to each allocation; {missing} left out"
        ),
        "start it with `stackweave record -e nativemem`, whose hooks add a few nanoseconds",
    )
}

pub struct Allocator {
    files: SitesByFile,
    follows_frees: bool,
}

/// What to do at a function's start, and at its return.
fn actions(function: &Function, is_glibc: bool, follows: bool) -> Vec<Action> {
    let argument = |index: usize| Some(index as u8);
    let sampled = Action { is_sampled: true, follows, ..Action::default() };
    let entry = match function.effect {
        // The allocator's own mappings would count beside their blocks.
        Effect::Map | Effect::Remap | Effect::Unmap => return Vec::new(),
        _ if function.is_wrapper && is_glibc => return Vec::new(),
        Effect::Free if follows => return vec![Action { frees: true, ..Action::default() }],
        Effect::Free => return Vec::new(),
        // An exception cannot pass a probe on a return.
        _ if follows && function.symbol.to_bytes().starts_with(b"_Z") => return Vec::new(),
        Effect::Allocate { size, count } => Action { size: argument(size), count: count.and_then(argument), ..sampled },
        Effect::Store => Action { size: argument(2), stores: true, ..sampled },
        Effect::Resize { size, count } => Action {
            size: argument(size),
            count: count.and_then(argument),
            frees: follows,
            skips_null: is_glibc,
            ..sampled
        },
    };
    [entry].into_iter().chain(follows.then_some(Action { is_return: true, ..Action::default() })).collect()
}

/// None unless the file has an allocator.
fn sites_in(file: &Probed, follows: bool) -> Vec<Site> {
    let (mut addresses, mut is_glibc) = ([None; FUNCTIONS.len()], false);
    file.each_function(|symbol, address, is_chooser| {
        is_glibc |= ["gnu_get_libc_version", "_int_malloc"].contains(&symbol);
        if let Some(index) = FUNCTIONS.iter().position(|function| function.symbol.to_bytes() == symbol.as_bytes()) {
            addresses[index] = (!is_chooser).then_some(address);
        }
    });
    let mut sites = Vec::new();
    for (index, function) in FUNCTIONS.iter().enumerate() {
        // Several names may be one function's.
        if let (Some(address), Some(_)) = (addresses[index], addresses[0])
            && !addresses[..index].contains(&Some(address))
        {
            sites.extend(
                actions(function, is_glibc, follows).into_iter().filter_map(|action| file.site(address, action)),
            );
        }
    }
    sites
}

impl Allocator {
    pub fn new(search: SearchPaths, follows_frees: bool) -> Self {
        Self { files: SitesByFile::new(search), follows_frees }
    }
}

/// The order in which the dynamic linker as a rule finds `malloc`. `None` for a file that is not looked at.
fn rank(mapping: &Mapping, process: Process) -> Option<u8> {
    let name = mapping.file_name();
    if !mapping.executable || !mapping.is_ordinary_file() {
        None
    } else if std::fs::read_link(process.path("exe")).is_ok_and(|program| program == mapping.path) {
        Some(0)
    } else if name.contains("alloc") {
        Some(1)
    } else {
        ["libc.so", "libc-", "ld-musl"].iter().any(|start| name.starts_with(start)).then_some(2)
    }
}

impl Finder for Allocator {
    fn sites(&mut self, process: Process) -> Vec<Site> {
        let mappings = process.mappings().unwrap_or_default();
        let mut ranked: Vec<_> =
            mappings.iter().filter_map(|mapping| Some((rank(mapping, process)?, mapping))).collect();
        ranked.sort_by_key(|(rank, _)| *rank);
        let mut all = ranked
            .into_iter()
            .map(|(_, mapping)| self.files.of(process, mapping, |file| sites_in(&file, self.follows_frees)).to_vec());
        all.find(|sites| !sites.is_empty()).unwrap_or_default()
    }

    fn cares_for(&self, mapping: &Mapping) -> bool {
        mapping.file_name().starts_with("libc")
    }

    fn explain_absence(&mut self) -> (Advice, bool) {
        let cure = "for a stripped program, pass --debug-dir; -e page-faults shows where any program's memory grows";
        (Advice::new("the target has no function `malloc`", cure), false)
    }
}
