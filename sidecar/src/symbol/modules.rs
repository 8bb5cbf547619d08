//! The programs and libraries of a recording. Each is opened once, however many processes map it.

use std::cell::OnceCell;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::{Elf, Module, SearchPaths};
use crate::core::model::{Mapping, Memory};
use crate::core::process::{FileOrigin, Process, ProcessMemory, ProcessView, Root};

/// Files that no process maps are let go once there are more than this, since each holds a descriptor.
const MAX_MODULES: usize = 400;

/// A file's length and time of change, by which a rewrite in place is noticed.
type Stamp = Option<(u64, i64, i64)>;

fn stamp(module: &Module) -> Stamp {
    let facts = module.file.file()?.metadata().ok()?;
    Some((facts.len(), facts.mtime(), facts.mtime_nsec()))
}

/// Whether a mapping has the same bytes as its part of `image`.
fn has_mapped(process: Process, mapping: &Mapping, image: &[u8]) -> bool {
    let Some(rest) = image.get(mapping.offset as usize..) else { return false };
    let part = rest.get(..(mapping.range.end - mapping.range.start) as usize).unwrap_or(rest);
    let mapped = ProcessMemory::open(process).ok().and_then(|memory| memory.bytes(mapping.range.start, part.len()));
    mapped.is_some_and(|mapped| mapped == part)
}

struct Known {
    module: Rc<Module>,
    stamp: Stamp,
}

pub struct Modules {
    search: Rc<SearchPaths>,
    /// By device and inode, which cannot pass to another file while we hold this one open.
    known: FxHashMap<((u32, u32), u64), Known>,
    /// Those of a recording that was made earlier, and the files that it lacks.
    by_path: FxHashMap<(PathBuf, Option<String>), Option<Rc<Module>>>,
    /// Of our own image.
    stand_in: Option<Rc<Module>>,
    vdso: OnceCell<Option<Rc<Module>>>,
}

impl Modules {
    pub fn new(search: SearchPaths) -> Self {
        Self {
            search: Rc::new(search),
            known: FxHashMap::default(),
            by_path: FxHashMap::default(),
            stand_in: None,
            vdso: OnceCell::new(),
        }
    }

    /// The file behind a mapping of a process. `own_image` is one that we have put there ourselves, and deleted.
    pub(crate) fn of(
        &mut self,
        mapping: &Mapping,
        view: &dyn ProcessView,
        own_image: Option<&[u8]>,
    ) -> Option<Rc<Module>> {
        if let Some(image) = view.file_image(mapping) {
            let file = Elf::from_image(image)?;
            return Some(Rc::new(Module::new(file, mapping.original_path(), self.search.clone(), None)));
        }
        let process = match view.file_origin(mapping)? {
            FileOrigin::Mapped(process) => process,
            FileOrigin::Recorded { build_id } => return self.at_path(mapping.original_path(), build_id),
        };
        if let Some(module) = self.get(mapping, process, view.root()) {
            return Some(module);
        }
        if !has_mapped(process, mapping, own_image?) {
            return None;
        }
        if self.stand_in.is_none() {
            self.stand_in = self.stand_in(own_image?, mapping, process);
        }
        self.stand_in.clone()
    }

    pub fn get(&mut self, mapping: &Mapping, process: Process, root: Option<&Rc<Root>>) -> Option<Rc<Module>> {
        if mapping.is_vdso() {
            return self.vdso();
        }
        let (key, path) = ((mapping.device, mapping.inode), mapping.original_path());
        if let Some(known) = self.known.get(&key).filter(|known| stamp(&known.module) == known.stamp) {
            return Some(known.module.clone());
        }
        let mapped = mapping.open(process, root.map(Rc::as_ref)).and_then(Elf::open);
        let module =
            Module::new(mapped.or_else(|| self.search.mirrored(path))?, path, self.search.clone(), root.cloned());
        if self.known.len() >= MAX_MODULES {
            self.release_unused();
        }
        let module = Rc::new(module);
        self.known.insert(key, Known { module: module.clone(), stamp: stamp(&module) });
        Some(module)
    }

    /// For a recording that was made earlier: the file at this path, unless its build id says that it is another.
    pub fn at_path(&mut self, path: &Path, build_id: Option<&str>) -> Option<Rc<Module>> {
        let key = (path.to_owned(), build_id.map(str::to_owned));
        if let Some(known) = self.by_path.get(&key) {
            return known.clone();
        }
        if self.by_path.len() >= MAX_MODULES {
            self.release_unused();
        }
        let module = self.open_at_path(path, build_id);
        self.by_path.entry(key).or_insert(module).clone()
    }

    fn open_at_path(&self, path: &Path, build_id: Option<&str>) -> Option<Rc<Module>> {
        let fits = |file: &Elf| build_id.is_none_or(|id| file.build_id().is_some_and(|own| id.starts_with(&own)));
        if path.as_os_str() == "[vdso]" {
            return self.vdso().filter(|vdso| fits(&vdso.file));
        }
        let open = |path: &Path| Elf::open(Root::open_own_file(path).ok()?).filter(fits);
        let cached = || {
            let (id, mut dirs) = (build_id.filter(|id| id.len() > 2)?, self.search.debug_dirs.clone());
            dirs.extend(std::env::home_dir().map(|home| home.join(".debug")));
            dirs.iter().find_map(|dir| {
                open(&dir.canonicalize().ok()?.join(".build-id").join(&id[..2]).join(&id[2..]).join("elf"))
            })
        };
        let file = self.search.mirrored(path).filter(fits).or_else(|| open(path)).or_else(cached)?;
        Some(Rc::new(Module::new(file, path, self.search.clone(), None)))
    }

    pub fn release_unused(&mut self) {
        self.known.retain(|_, known| Rc::strong_count(&known.module) > 1);
        self.by_path.retain(|_, module| module.as_ref().is_some_and(|module| Rc::strong_count(module) > 1));
    }

    /// For a file that is gone: `image`, if the process has the same bytes mapped.
    pub fn stand_in(&self, image: &[u8], mapping: &Mapping, process: Process) -> Option<Rc<Module>> {
        if !has_mapped(process, mapping, image) {
            return None;
        }
        Some(Rc::new(Module::new(Elf::from_bytes(image.to_vec())?, mapping.original_path(), self.search.clone(), None)))
    }

    /// Every 64-bit process has the same one as this.
    fn vdso(&self) -> Option<Rc<Module>> {
        let read = || {
            let own = Process::current().mappings().ok()?.into_iter().find(Mapping::is_vdso)?;
            let memory = ProcessMemory::open(Process::current()).ok()?;
            let file = Elf::from_bytes(memory.bytes(own.range.start, (own.range.end - own.range.start) as usize)?)?;
            Some(Rc::new(Module::new(file, &own.path, self.search.clone(), None)))
        };
        self.vdso.get_or_init(read).clone()
    }
}
