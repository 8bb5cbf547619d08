//! A name in, the places to probe out.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::{Elf, SearchPaths, demangle, without_parameters};
use crate::core::advice::Advice;
use crate::core::model::Mapping;
use crate::core::process::{Process, Root};
use crate::core::source::FunctionProbe;
use crate::core::source::exact::Action;
use crate::core::source::function_probes::{Finder, Place, Site, cost};
use crate::core::text::nearest;

/// The files that are kept for the search for near names.
const MAX_SEARCHED: usize = 64;

/// A program or library that is open for probes.
pub struct Probed {
    file: Arc<File>,
    identity: (u64, u64),
    name: String,
    elf: Elf,
    debug: Option<Elf>,
}

impl Probed {
    pub fn new(file: File, path: &Path, root: Option<&Root>, search: &SearchPaths) -> Option<Self> {
        let (facts, elf) = (file.metadata().ok()?, Elf::open(file.try_clone().ok()?)?);
        let debug = elf.section(".symtab").is_none().then(|| search.separate(&elf, path, root)).flatten();
        let name = path.file_name().unwrap_or_default().display().to_string();
        Some(Self { file: Arc::new(file), identity: (facts.dev(), facts.ino()), name, elf, debug })
    }

    pub fn each_function(&self, mut visit: impl FnMut(&str, u64, bool)) {
        for table in [&self.elf].into_iter().chain(&self.debug) {
            table.each_function(&mut visit);
        }
    }

    /// `address` is one that it was linked for.
    pub fn site(&self, address: u64, action: Action) -> Option<Site> {
        let place = Place::File { identity: self.identity, offset: self.elf.offsets_from(address)?.start };
        Some(Site { place, file: Some(self.file.clone()), action })
    }
}

/// The sites in each file that processes have mapped. A file is looked at once.
pub struct SitesByFile {
    search: SearchPaths,
    known: FxHashMap<((u32, u32), u64), Vec<Site>>,
}

impl SitesByFile {
    pub fn new(search: SearchPaths) -> Self {
        Self { search, known: FxHashMap::default() }
    }

    pub fn of(&mut self, process: Process, mapping: &Mapping, find: impl FnOnce(Probed) -> Vec<Site>) -> &[Site] {
        self.known.entry((mapping.device, mapping.inode)).or_insert_with(|| {
            let root = process.root().ok();
            let file = mapping.open(process, root.as_ref());
            let probed = file.and_then(|file| Probed::new(file, mapping.original_path(), root.as_ref(), &self.search));
            probed.map(find).unwrap_or_default()
        })
    }
}

/// Whether a file has this name, with or without its `lib` and its ending, as `libc.so.6` has `libc` and `c`.
fn is_called(file_name: &str, wanted: &str) -> bool {
    let fits = |name: &str| name.strip_prefix(wanted).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
    fits(file_name) || file_name.strip_prefix("lib").is_some_and(fits)
}

fn readable(symbol: &str) -> String {
    without_parameters(&demangle(symbol)).into()
}

fn list(names: &[&str]) -> String {
    names.iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}

/// What has been looked for, and where in vain.
struct Search {
    function: String,
    searched: Vec<Probed>,
    has_chooser: bool,
}

impl Search {
    /// A name without its parameters stands for all overloads.
    fn sites_in(&mut self, file: Probed) -> Vec<Site> {
        let word = self.function.rsplit("::").next().unwrap_or_default();
        let word = word.split(|c: char| !c.is_alphanumeric() && c != '_').find(|word| !word.is_empty());
        let word = word.filter(|word| *word != "operator").unwrap_or_default();
        let (mut sites, mut has_chooser) = (Vec::new(), false);
        file.each_function(|symbol, address, is_chooser| {
            // A part that the compiler has split off is not called.
            let is_mangled = symbol.starts_with('_') && symbol.contains(word) && !symbol.contains(".cold");
            if symbol == self.function || is_mangled && readable(symbol) == self.function {
                has_chooser |= is_chooser;
                let action = Action { is_sampled: true, ..Action::default() };
                sites.extend(file.site(address, action));
            }
        });
        // A function of the same name beside it is an obsolete version, as glibc's `memcpy` has.
        if has_chooser {
            sites.clear();
            self.has_chooser = true;
        }
        if self.searched.len() < MAX_SEARCHED {
            self.searched.push(file);
        }
        sites
    }

    fn explain_absence(&self) -> Advice {
        let (function, mut names) = (&self.function, Vec::new());
        for file in &self.searched {
            file.each_function(|symbol, _, is_chooser| {
                names.extend((!is_chooser && symbol != function).then(|| readable(symbol)))
            });
        }
        let near = nearest(function, names.iter().map(String::as_str));
        let place = if let [only] = &self.searched[..] { &only.name } else { "the target" };
        let cause = if self.has_chooser {
            format!("`{function}` in {place} only chooses among versions for each processor, and is not called")
        } else {
            format!("{place} has no function `{function}`")
        };
        if near.is_empty() {
            return Advice::new(cause, "it may be inlined or stripped: install its debug symbols, or pass --debug-dir");
        }
        Advice::new(cause, format!("the nearest are {}", list(&near)))
    }
}

/// Finds one function in the target's files.
pub struct UserFunction {
    file: Option<String>,
    search: Search,
    mapped: SitesByFile,
    /// Those of the files that are known before any process maps them.
    foreseen: Vec<Site>,
    /// The names of the mapped files, to suggest.
    others: Vec<String>,
}

impl UserFunction {
    /// `command` is the program that is about to be launched, if any.
    pub fn new(probe: &FunctionProbe, search: SearchPaths, command: Option<&Path>) -> Self {
        let mut this = Self {
            file: probe.file.clone(),
            search: Search { function: probe.function.clone(), searched: Vec::new(), has_chooser: false },
            mapped: SitesByFile::new(search.clone()),
            foreseen: Vec::new(),
            others: Vec::new(),
        };
        let mut paths: Vec<PathBuf> = command.into_iter().map(Path::to_owned).collect();
        if command.is_some() {
            // It is likely to have our own C library.
            let own = Process::current().mappings().unwrap_or_default().into_iter();
            let is_library = |mapping: &Mapping| mapping.executable && mapping.file_name().contains(".so");
            paths.extend(own.filter(is_library).map(|mapping| mapping.path));
            paths.retain(|path| this.is_wanted(path));
            paths.extend(this.file.iter().filter(|file| file.contains('/')).map(PathBuf::from));
        }
        for path in paths.iter().filter_map(|path| path.canonicalize().ok()) {
            if let Some(file) = Root::open_own_file(&path).ok().and_then(|file| Probed::new(file, &path, None, &search))
            {
                this.foreseen.extend(this.search.sites_in(file));
            }
        }
        this
    }

    fn is_wanted(&self, path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        self.file.as_ref().is_none_or(|wanted| is_called(&name, wanted))
    }

    /// A path is the process's own, and may be a link. Otherwise it is ours.
    fn inode_at(&self, process: Process) -> Option<u64> {
        let path = Path::new(self.file.as_ref().filter(|file| file.contains('/'))?);
        let inside = process.root().ok().filter(|_| path.is_absolute()).and_then(|root| root.open_file(path).ok());
        Some(inside.map_or_else(|| path.metadata(), |file| file.metadata()).ok()?.ino())
    }
}

impl Finder for UserFunction {
    fn sites(&mut self, process: Process) -> Vec<Site> {
        let (mut sites, inode) = (self.foreseen.clone(), self.inode_at(process));
        let mappings = process.mappings().unwrap_or_default();
        let own_program = std::env::current_exe().unwrap_or_default();
        // A command is still a copy of us.
        if mappings.iter().any(|mapping| mapping.path == own_program) {
            return sites;
        }
        for mapping in mappings.iter().filter(|mapping| mapping.executable && mapping.is_ordinary_file()) {
            let path = mapping.original_path();
            if self.is_wanted(path) || Some(mapping.inode) == inode || self.file.as_deref() == path.to_str() {
                sites.extend_from_slice(self.mapped.of(process, mapping, |file| self.search.sites_in(file)));
            } else if self.others.len() < 16 * MAX_SEARCHED {
                self.others.push(mapping.file_name());
            }
        }
        sites
    }

    fn cares_for(&self, mapping: &Mapping) -> bool {
        let is_path = self.file.as_ref().is_some_and(|file| file.contains('/'));
        mapping.is_ordinary_file() && (is_path || self.is_wanted(mapping.original_path()))
    }

    fn explain_absence(&mut self) -> (Advice, bool) {
        let Some(file) = self.file.as_ref().filter(|_| self.search.searched.is_empty()) else {
            return (self.search.explain_absence(), self.file.is_none());
        };
        let name = file.rsplit('/').next().unwrap_or_default();
        // A library is known by less than its file's whole version.
        let stem = |name: &str| name.find(".so").map_or(name.len(), |at| at + ".so".len());
        let near = nearest(&name[..stem(name)], self.others.iter().map(|other| &other[..stem(other)]));
        let cure = match near[..] {
            [] => "give a path, or the name of a file in /proc/PID/maps".into(),
            _ => format!("the nearest are {}", list(&near)),
        };
        (Advice::new(format!("the target has mapped no program or library `{file}`"), cure), !file.contains('/'))
    }
}

pub struct KernelFunction(String);

impl KernelFunction {
    /// `symbols` is the text of `/proc/kallsyms`.
    pub fn new(function: &str, symbols: &str) -> Result<Self, Advice> {
        fn name_of_code(line: &str) -> Option<&str> {
            let mut fields = line.split_whitespace().skip(1);
            fields.next().filter(|kind| ["t", "T", "w", "W"].contains(kind)).and(fields.next())
        }
        let names = || symbols.lines().filter_map(name_of_code).filter(|name| !name.starts_with("__pfx_"));
        if symbols.is_empty() || names().any(|name| name == function) {
            return Ok(Self(function.into()));
        }
        let cure = match nearest(function, names())[..] {
            [] => "it may be inlined, or in a module that is not loaded; /proc/kallsyms lists all".into(),
            ref near => format!("the nearest are {}", list(near)),
        };
        Err(Advice::new(format!("the kernel has no function `{function}`"), cure))
    }
}

impl Finder for KernelFunction {
    fn sites(&mut self, _: Process) -> Vec<Site> {
        let action = Action { is_sampled: true, is_in_kernel: true, ..Action::default() };
        vec![Site { place: Place::Kernel(self.0.clone()), file: None, action }]
    }

    fn cost(&self) -> Duration {
        cost::OF_KPROBE
    }

    fn cares_for(&self, _: &Mapping) -> bool {
        false
    }

    fn explain_absence(&mut self) -> (Advice, bool) {
        (Advice::fact("there was no process to probe"), true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_goes_by_its_short_names_and_a_missing_function_has_its_neighbours() {
        assert!(["libc.so.6", "libc.so", "libc", "c"].iter().all(|name| is_called("libc.so.6", name)));
        assert!(!is_called("libcrypto.so.3", "libc"));
        let symbols = "0 T vfs_read\n0 t __pfx_vfs_read\n0 D vfs_reed\n0 t vfs_readv\t[x]\n0 T schedule\n";
        assert!(KernelFunction::new("vfs_readv", symbols).is_ok());
        let refusal = KernelFunction::new("vfs_reed", symbols).err().unwrap();
        assert_eq!(refusal.cure, "the nearest are `vfs_read`, `vfs_readv`");
    }
}
