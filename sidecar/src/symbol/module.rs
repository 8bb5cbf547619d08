//! A program or library, shared by all the processes that map it. Each part is read when it is first needed.

use std::cell::{OnceCell, RefCell};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;

use object::elf::{SHT_DYNSYM, SHT_SYMTAB};
use rustc_hash::FxHashMap;

use super::budget::{Budget, DEBUG_INFO, Lease, TABLES};
use super::dwarf::Dwarf;
use super::table::Table;
use super::x86_64::{Callee, last_instruction, linkage_entry};
use super::{Elf, Frame, Kind, Library, SearchPaths, debug_file, demangle};
use crate::advice::Advice;
use crate::target::{Mapping, Memory, Process, ProcessMemory, Root};
use crate::unwind::{Rule, Tables, Tier};

/// Files that no process maps are let go once there are more than this, since each holds a descriptor.
const MAX_MODULES: usize = 400;

/// `_start` has made its call within this many bytes.
const START_SIZE: u64 = 0x22;
/// A function is decoded no further than this to find an instruction.
const MAX_DECODED: u64 = 64 << 10;

pub struct Module {
    pub file: Elf,
    pub library: Arc<Library>,
    search: Rc<SearchPaths>,
    root: Option<Rc<Root>>,
    debug: OnceCell<Option<Elf>>,
    eh_frame: OnceCell<Option<Tables>>,
    debug_frame: OnceCell<Option<Tables>>,
    names: OnceCell<Names>,
    reader: RefCell<Option<JoinHandle<Names>>>,
    account: Arc<Account>,
}

/// What one file has taken of the budgets.
#[derive(Default)]
struct Account {
    leases: Mutex<Vec<Lease>>,
    was_refused: AtomicBool,
}

impl Account {
    /// Runs `read` if there is room for so many bytes.
    fn spend<T>(&self, budget: &'static Budget, bytes: u64, read: impl FnOnce() -> Option<T>) -> Option<T> {
        let Some(lease) = budget.take(bytes) else {
            self.was_refused.store(true, Relaxed);
            return None;
        };
        read().inspect(|_| self.leases.lock().unwrap_or_else(PoisonError::into_inner).push(lease))
    }
}

struct Names {
    /// Best first, each with whether it is the debug file's.
    tables: Vec<(Table, bool)>,
    dwarf: Option<Dwarf>,
}

impl Names {
    fn read(file: &Elf, debug: Option<&Elf>, account: &Account) -> Self {
        let table = |file: &Elf, kind| account.spend(&TABLES, file.size_of_symbols(), || Table::read(file, kind));
        let dwarf = |file: &Elf| account.spend(&DEBUG_INFO, Dwarf::size(file), || Dwarf::read(file));
        let tables = match table(file, SHT_SYMTAB) {
            Some(table) => vec![(table, false)],
            None => {
                let stripped = debug.and_then(|debug| table(debug, SHT_SYMTAB)).map(|table| (table, true));
                table(file, SHT_DYNSYM).map(|table| (table, false)).into_iter().chain(stripped).collect()
            }
        };
        Self { tables, dwarf: dwarf(file).or_else(|| dwarf(debug?)) }
    }
}

impl Module {
    pub fn new(file: Elf, path: &Path, search: Rc<SearchPaths>, root: Option<Rc<Root>>) -> Self {
        let library =
            Library { path: path.to_string_lossy().into_owned(), build_id: file.build_id().unwrap_or_default() };
        Self {
            file,
            library: Arc::new(library),
            search,
            root,
            debug: OnceCell::new(),
            eh_frame: OnceCell::new(),
            debug_frame: OnceCell::new(),
            names: OnceCell::new(),
            reader: RefCell::new(None),
            account: Arc::default(),
        }
    }

    fn debug(&self) -> Option<&Elf> {
        let find = || {
            let path = Path::new(&self.library.path);
            self.search.separate(&self.file, path, self.root.as_deref()).or_else(|| {
                let embedded = debug_file::embedded(&self.file)?;
                self.account.spend(&TABLES, embedded.length(), || Some(embedded))
            })
        };
        self.debug.get_or_init(|| self.file.section(".debug_info").is_none().then(find)?).as_ref()
    }

    /// Addresses here are those that the file was linked for.
    pub fn rule(&self, address: u64) -> Option<Rc<Rule>> {
        let eh_frame = || self.account.spend(&TABLES, self.file.size_of_eh_frame(), || self.file.eh_frame());
        let debug_frame = || {
            const NAME: &str = ".debug_frame";
            let file = if self.file.section(NAME).is_some() { &self.file } else { self.debug()? };
            self.account.spend(&TABLES, file.size_of(NAME), || file.contents(NAME).map(Tables::from_debug_frame))
        };
        let usual = self.eh_frame.get_or_init(eh_frame).as_ref().and_then(|tables| tables.rule(address));
        usual.or_else(|| self.debug_frame.get_or_init(debug_frame).as_ref()?.rule(address))
    }

    /// Tells if a part of it was left unread for lack of memory.
    pub(crate) fn shortage(&self) -> Option<Advice> {
        let (name, tables, debug_info) = (self.library.name(), TABLES.limit >> 20, DEBUG_INFO.limit >> 20);
        self.account.was_refused.load(Relaxed).then(|| {
            let cause = format!(
                "{name} lacks inlined functions, names or callers: all files together get {debug_info} MB for debug \
                 information, and {tables} MB for symbols and unwind tables"
            );
            Advice::new(cause, "record fewer programs at once, or build with -g1")
        })
    }

    fn names(&self) -> &Names {
        let read = || self.reader.take().and_then(|reader| reader.join().ok());
        self.names.get_or_init(|| read().unwrap_or_else(|| Names::read(&self.file, self.debug(), &self.account)))
    }

    fn symbol(&self, address: u64) -> Option<String> {
        let mut tables = self.names().tables.iter();
        tables.find_map(|(table, apart)| table.name(if *apart { self.debug()? } else { &self.file }, address))
    }

    fn function(&self, address: u64) -> Option<String> {
        // A stripped file's first function is still known by its place, and tells that a stack is whole.
        let start =
            || (self.file.entry != 0 && address.wrapping_sub(self.file.entry) < START_SIZE).then(|| "_start".into());
        self.symbol(address).map(|symbol| demangle(&symbol)).or_else(start).or_else(|| {
            let callee = match linkage_entry(&self.file, address)? {
                Callee::Named(name) => Some(name),
                Callee::Chosen(chooser) => self.symbol(chooser),
                Callee::Resolver => None,
            };
            Some(format!("{}@plt", demangle(callee.as_deref().unwrap_or("resolver"))))
        })
    }

    /// Whether [`Self::frames`] would be quick. If not, names are being read on another thread, which can take seconds.
    pub fn is_ready(&self) -> bool {
        let mut reader = self.reader.borrow_mut();
        if self.names.get().is_none() && reader.is_none() {
            *reader = self.file.try_clone().and_then(|file| {
                let (debug, account) = (self.debug().and_then(Elf::try_clone), self.account.clone());
                std::thread::Builder::new()
                    .name("names".into())
                    .spawn(move || Names::read(&file, debug.as_ref(), &account))
                    .ok()
            });
        }
        reader.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// The start of the function at an address, if all of it is known to have the same [`Self::frames`].
    pub fn plain_function(&self, address: u64) -> Option<u64> {
        self.names.get().filter(|names| names.dwarf.is_none())?.tables.first()?.0.start(address)
    }

    /// The instruction of the same function that runs just before the one at `address`, if that is known and matters.
    pub(crate) fn instruction_before(&self, address: u64) -> Option<u64> {
        let names = Some(self.names()).filter(|names| names.dwarf.is_some())?;
        let start = names.tables.iter().find_map(|(table, _)| table.start(address))?;
        let length = Some(address - start).filter(|length| *length <= MAX_DECODED)?;
        last_instruction(&self.file.read(self.file.offsets_from(start)?.start, length)?, start)
    }

    /// The function at an address, after those that are inlined there. Empty if it has no name.
    pub fn frames(&self, address: u64) -> Vec<Frame> {
        let mut frames = self.names().dwarf.as_ref().map(|dwarf| dwarf.frames(address)).unwrap_or_default();
        let outer = frames.pop().unwrap_or_else(|| Frame::new("", Kind::Native));
        let name = self.function(address).unwrap_or_else(|| outer.name.clone());
        // A function that the compiler has split and put together again seems to be inlined into its own alias.
        let outer = frames.pop_if(|inner| inner.name == outer.name && inner.name != name).unwrap_or(outer);
        frames.push(Frame { name, tier: Tier::Optimised, ..outer });
        if frames.last().is_some_and(|outer| outer.name.is_empty()) {
            return Vec::new();
        }
        frames.retain(|frame| !frame.name.is_empty());
        frames.iter_mut().for_each(|frame| frame.library = Some(self.library.clone()));
        frames
    }

    fn stamp(&self) -> Option<(u64, i64, i64)> {
        self.file.file()?.metadata().ok().map(|facts| (facts.len(), facts.mtime(), facts.mtime_nsec()))
    }
}

type Known = (Rc<Module>, Option<(u64, i64, i64)>);

pub struct Modules {
    search: Rc<SearchPaths>,
    /// By device and inode, which cannot pass to another file while we hold this one open.
    known: FxHashMap<((u32, u32), u64), Known>,
    /// Those of a recording that was made earlier, and the files that it lacks.
    by_path: FxHashMap<(PathBuf, Option<String>), Option<Rc<Module>>>,
    vdso: OnceCell<Option<Rc<Module>>>,
}

impl Modules {
    pub fn new(search: SearchPaths) -> Self {
        Self {
            search: Rc::new(search),
            known: FxHashMap::default(),
            by_path: FxHashMap::default(),
            vdso: OnceCell::new(),
        }
    }

    pub fn get(&mut self, mapping: &Mapping, process: Process, root: Option<&Rc<Root>>) -> Option<Rc<Module>> {
        if mapping.is_vdso() {
            return self.vdso();
        }
        let (key, path) = ((mapping.device, mapping.inode), mapping.original_path());
        if let Some((module, _)) = self.known.get(&key).filter(|(module, stamp)| module.stamp() == *stamp) {
            return Some(module.clone());
        }
        let mapped = mapping.open(process, root.map(Rc::as_ref)).and_then(Elf::open);
        let module =
            Module::new(mapped.or_else(|| self.search.mirrored(path))?, path, self.search.clone(), root.cloned());
        if self.known.len() >= MAX_MODULES {
            self.release_unused();
        }
        let (stamp, module) = (module.stamp(), Rc::new(module));
        self.known.insert(key, (module.clone(), stamp));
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
        let open = |path: &Path| Elf::open(Root::open(Path::new("/")).ok()?.open_file(path).ok()?).filter(fits);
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
        self.known.retain(|_, (module, _)| Rc::strong_count(module) > 1);
        self.by_path.retain(|_, module| module.as_ref().is_some_and(|module| Rc::strong_count(module) > 1));
    }

    /// For a file that is gone: `image`, if the process has the same bytes mapped.
    pub fn stand_in(&self, image: &[u8], mapping: &Mapping, process: Process) -> Option<Rc<Module>> {
        let (own, size) = (image.get(mapping.offset as usize..)?, mapping.range.end - mapping.range.start);
        let own = own.get(..size as usize).unwrap_or(own);
        ProcessMemory::open(process).ok()?.bytes(mapping.range.start, own.len()).filter(|mapped| mapped == own)?;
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
