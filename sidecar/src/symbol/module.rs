//! A program or library, shared by all the processes that map it. Each part is read when it is first needed.

use std::cell::{OnceCell, RefCell};
use std::path::Path;
use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;

use object::elf::{SHT_DYNSYM, SHT_SYMTAB};
use stackweave_limits::{Budget, Lease};

use super::debuginfod::Fetch;
use super::dwarf::Dwarf;
use super::plt::{self, Callee};
use super::table::Table;
use super::{Elf, SearchPaths, debug_file, demangle};
use crate::core::advice::Advice;
use crate::core::model::{Frame, Kind, Library, Tier};
use crate::core::process::Root;
use crate::core::unwind::{Rule, Tables};

/// For the symbols and unwind tables of all files. They have their own, so that debug information cannot crowd them out.
static TABLES: Budget = Budget::new(512 << 20);
static DEBUG_INFO: Budget = Budget::new(1 << 30);

/// `_start` has made its call within this many bytes.
const START_SIZE: u64 = 0x2f;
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
    download: RefCell<Download>,
    /// They take the place of the others, whenever they come.
    fetched: OnceCell<Fetched>,
    account: Arc<Account>,
}

struct Fetched {
    debug: Elf,
    names: Names,
}

enum Download {
    NotAsked,
    Running(Fetch<Fetched>),
    Failed(String),
    Over,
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
            download: RefCell::new(Download::NotAsked),
            fetched: OnceCell::new(),
            account: Arc::default(),
        }
    }

    fn start_download(&self) -> Option<Fetch<Fetched>> {
        let has_debug_info =
            [Some(&self.file), self.debug()].into_iter().flatten().any(|file| file.section(".debug_info").is_some());
        let (file, account) = (self.file.try_clone().filter(|_| !has_debug_info)?, self.account.clone());
        Fetch::start(&self.library.build_id, move |debug| Fetched {
            names: Names::read(&file, Some(&debug), &account),
            debug,
        })
    }

    fn is_downloading(&self) -> bool {
        let mut download = self.download.borrow_mut();
        let Download::Running(fetch) = &*download else { return false };
        *download = match fetch.take() {
            None => return true,
            Some(Err(error)) => Download::Failed(format!("{error:#}")),
            Some(Ok(fetched)) => {
                if let Some(fetched) = fetched {
                    self.fetched.get_or_init(|| fetched);
                }
                Download::Over
            }
        };
        false
    }

    fn debug(&self) -> Option<&Elf> {
        if let Some(fetched) = self.fetched.get() {
            return Some(&fetched.debug);
        }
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

    /// Tells if a part of it was left unread for lack of memory, or has not come from its server.
    pub(crate) fn shortage(&self) -> Option<Advice> {
        if self.is_downloading() {
            let cause = format!("the debug file of {} has not come from debuginfod in time", self.library.name());
            return Some(Advice::new(cause, "record for longer, or fetch it with debuginfod-find"));
        }
        if let Download::Failed(reason) = &*self.download.borrow() {
            return Some(Advice::new(
                format!("debug files cannot be had from debuginfod: {reason}"),
                "check DEBUGINFOD_URLS",
            ));
        }
        let (name, tables, debug_info) = (self.library.name(), TABLES.megabytes(), DEBUG_INFO.megabytes());
        self.account.was_refused.load(Relaxed).then(|| {
            let cause = format!(
                "{name} lacks inlined functions, names or callers: all files together get {debug_info} MB for debug \
                 information, and {tables} MB for symbols and unwind tables"
            );
            Advice::new(cause, "record fewer programs at once, or build with -g1")
        })
    }

    /// It waits for what is being read, but for no download.
    fn names(&self) -> &Names {
        if !self.is_downloading()
            && let Some(fetched) = self.fetched.get()
        {
            return &fetched.names;
        }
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
            let callee = match plt::callee(&self.file, address)? {
                Callee::Named(name) => Some(name),
                Callee::Chosen(chooser) => self.symbol(chooser),
                Callee::Resolver => None,
            };
            Some(format!("{}@plt", demangle(callee.as_deref().unwrap_or("resolver"))))
        })
    }

    /// Whether [`Self::frames`] would be quick. If not, names are being read or fetched on another thread.
    pub fn is_ready(&self) -> bool {
        if matches!(*self.download.borrow(), Download::NotAsked) {
            self.download.replace(self.start_download().map_or(Download::Over, Download::Running));
        }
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
        let is_awaited = self.is_downloading() && self.names.get().is_none();
        !is_awaited && reader.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// The start of the function at an address, if all of it is known to have the same [`Self::frames`].
    pub fn plain_function(&self, address: u64) -> Option<u64> {
        self.names
            .get()
            .filter(|names| names.dwarf.is_none() && self.fetched.get().is_none())?
            .tables
            .first()?
            .0
            .start(address)
    }

    /// The instruction of the same function that runs just before the one at `address`, if that is known and matters.
    pub(crate) fn instruction_before(&self, address: u64) -> Option<u64> {
        let names = Some(self.names()).filter(|names| names.dwarf.is_some())?;
        let start = names.tables.iter().find_map(|(table, _)| table.start(address))?;
        let length = Some(address - start).filter(|length| *length <= MAX_DECODED)?;
        self.file.arch.last_instruction(&self.file.read(self.file.offsets_from(start)?.start, length)?, start)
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
        for frame in &mut frames {
            frame.library = Some(self.library.clone());
        }
        frames
    }
}
