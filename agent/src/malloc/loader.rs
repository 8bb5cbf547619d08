//! Puts the hooks into the libraries that are loaded, and into those that come later. None of it runs inside the allocator.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use stackweave_wire::malloc::{ENDING, Effect, FUNCTIONS};

use super::calls::{HOOKS, ORIGINALS};
use super::journal::{self, Import, Journal};
use super::session;
use crate::arch::forwarder;
use crate::imports::{Binding, Library, Use, each_library, of_program};

/// They are numbered after [`FUNCTIONS`].
const OF_LINKER: [&CStr; 3] = [c"dlopen", c"dlsym", c"dlclose"];
/// These call `malloc` or `aligned_alloc` through musl's own table of imports, where that is hooked.
const WRAPPERS_OF_MUSL: [&CStr; 4] = [c"calloc", c"posix_memalign", c"memalign", c"valloc"];

static LINKER_ORIGINALS: [AtomicUsize; OF_LINKER.len()] = [const { AtomicUsize::new(0) }; _];
/// An address in an allocator that is not the C library's, or 0. Its own calls are its business.
static OTHER_ALLOCATOR: AtomicUsize = AtomicUsize::new(0);
/// An address in it.
static C_LIBRARY: AtomicUsize = AtomicUsize::new(0);
static IS_BUILT_IN: AtomicBool = AtomicBool::new(false);
/// The sum of the loads and unloads up to which the libraries are hooked.
static HOOKED_GENERATION: AtomicU64 = AtomicU64::new(0);
/// Whether a `dlopen` has been passed on in a way that does not return to us.
static HAS_UNSEEN_LOAD: AtomicBool = AtomicBool::new(false);

/// The start of the library at an address.
fn library_at(address: usize) -> Option<usize> {
    // SAFETY: all-zero is valid for it, and the call fills it in.
    unsafe {
        let mut info = std::mem::zeroed::<libc::Dl_info>();
        (libc::dladdr(address as *const _, &mut info) != 0).then_some(info.dli_fbase as usize)
    }
}

/// Whether an address is in the program, for a function that the program itself imports.
fn is_lent_stub(name: &CStr, address: usize) -> bool {
    let is_its_call =
        |(number, binding): (usize, Binding)| Some(number) == number_of(name) && matches!(binding.kind, Use::Call);
    of_program(|program| program.extent().contains(&address) && program.bindings(number_of).any(is_its_call))
}

/// The definition that calls are bound to, and the start of its library.
///
/// A program that is not position-independent exports a stub of its own for a function whose address it takes. That
/// jumps through its table of imports, and so would lead back to the hook. If we are preloaded, the next is the true one.
fn definition(name: &CStr, is_preloaded: bool) -> Option<(usize, usize)> {
    // SAFETY: the name is a C string.
    let find = |scope| unsafe { libc::dlsym(scope, name.as_ptr()) } as usize;
    let mut address = find(libc::RTLD_DEFAULT);
    if is_lent_stub(name, address) {
        address = if is_preloaded { find(libc::RTLD_NEXT) } else { 0 };
    }
    Some((address, library_at(address)?))
}

fn is_own(extent: &Range<usize>) -> bool {
    extent.contains(&(dlopen as *const () as usize))
}

/// Finds the functions to hook, once for the process.
pub fn find_originals(is_preloaded: bool) -> Result<(), &'static str> {
    if LINKER_ORIGINALS.iter().all(|original| original.load(SeqCst) != 0) {
        return Ok(());
    }
    // Another thread may be sampled as soon as the first hook is in.
    each_library(&mut |library| {
        let extent = library.extent();
        if is_own(&extent) {
            session::set_own_code(extent);
        }
        true
    });
    let unknown = "its program has stubs of its own for the allocator's functions";
    let (malloc, allocator) = definition(c"malloc", is_preloaded).ok_or(unknown)?;
    definition(c"free", is_preloaded).and(definition(c"realloc", is_preloaded)).ok_or(unknown)?;
    let c_library = definition(c"__libc_start_main", is_preloaded);
    C_LIBRARY.store(c_library.map_or(0, |(address, _)| address), SeqCst);
    let is_c_library = c_library.is_some_and(|(_, start)| start == allocator);
    let own_wrappers: &[&CStr] = if is_c_library && !crate::glibc::is_present() { &WRAPPERS_OF_MUSL } else { &[] };
    let is_built_in = of_program(|program| program.extent().contains(&malloc));
    IS_BUILT_IN.store(is_built_in, SeqCst);
    OTHER_ALLOCATOR.store(if is_c_library || is_built_in { 0 } else { malloc }, SeqCst);
    for (function, original) in FUNCTIONS.iter().zip(&ORIGINALS) {
        if let Some((address, library)) = definition(function.symbol, is_preloaded)
            && (!function.is_wrapper || library == allocator && !is_c_library)
            && !own_wrappers.contains(&function.symbol)
            // Its own frees would not be seen.
            && (!is_built_in || function.effect.is_on_mappings())
        {
            original.store(address, SeqCst);
        }
    }
    for (name, original) in OF_LINKER.iter().zip(&LINKER_ORIGINALS) {
        original.store(definition(name, is_preloaded).ok_or(unknown)?.0, SeqCst);
    }
    // SAFETY: the call takes nothing. It clears the error of the last search, which is not the program's.
    unsafe { libc::dlerror() };
    Ok(())
}

fn number_of(name: &CStr) -> Option<usize> {
    FUNCTIONS.iter().map(|function| function.symbol).chain(OF_LINKER).position(|symbol| symbol == name)
}

/// A function's original and its hook, if it is one to hook.
fn replacement(number: usize) -> Option<(usize, usize)> {
    let original = ORIGINALS.iter().chain(&LINKER_ORIGINALS).nth(number)?.load(Relaxed);
    let of_linker = [dlopen as *const (), dlsym as *const (), dlclose as *const ()];
    let hook = HOOKS.iter().map(|hook| *hook as *const ()).chain(of_linker).nth(number)?;
    (original != 0).then_some((original, hook as usize))
}

/// Where two files lie.
#[derive(Default)]
struct Landmarks {
    program: Range<usize>,
    c_library: Range<usize>,
}

impl Landmarks {
    fn find(_: &Journal) -> Self {
        let mut this = Self::default();
        each_library(&mut |library| {
            let extent = library.extent();
            if this.program.is_empty() {
                this.program = extent;
            } else if extent.contains(&C_LIBRARY.load(Relaxed)) {
                this.c_library = extent;
            }
            this.c_library.is_empty()
        });
        this
    }
}

/// Whether a library's `malloc` or `free` is another than the process's. To give it a half of ours would be its end.
fn is_foreign(library: &Library<'_>, Landmarks { program, c_library }: &Landmarks) -> bool {
    let is_of_blocks = |number: usize| FUNCTIONS.get(number).is_some_and(|function| !function.effect.is_on_mappings());
    library.bindings(number_of).any(|(number, binding)| {
        let is_other = |(original, hook)| binding.value != original && binding.value != hook;
        // A pointer may lead to the program's stub. One in data may have been changed, as to a library's own wrapper.
        let tells = match binding.kind {
            Use::Call => !binding.is_lazy,
            Use::Address => !program.contains(&binding.value),
            Use::Data => OTHER_ALLOCATOR.load(Relaxed) != 0 && c_library.contains(&binding.value),
        };
        tells && is_of_blocks(number) && replacement(number).is_some_and(is_other)
    })
}

/// Tells whether all of its imports are hooked.
fn hook_library(library: &Library<'_>, follows_frees: bool, journal: &Journal) -> bool {
    for (number, binding) in library.bindings(number_of) {
        let Some((original, hook)) = replacement(number) else { continue };
        if !binding.is_lazy && binding.value != original && binding.value != hook {
            continue;
        }
        let effect = FUNCTIONS.get(number).map(|function| function.effect);
        let is_needed = follows_frees || !matches!(effect, Some(Effect::Free | Effect::Unmap | Effect::Remap));
        let import = Import { place: binding.place, is_protected: binding.is_protected, original, hook };
        if is_needed && !journal.add(import) {
            return false;
        }
        // One that is needless is bound all the same, so that it goes to the allocator that the others go to.
        let value = if is_needed { hook } else { original };
        if binding.value != value {
            // SAFETY: it cannot be unloaded during the visit, and `hook_all` has waited for its relocation.
            unsafe { import.set(value, journal) };
        }
    }
    true
}

/// A fork waits for the journal, and so its child does not inherit the dynamic linker's lock from here.
fn generation() -> Option<u64> {
    let _journal = Journal::hold()?;
    Some(of_program(|program| program.generation.iter().sum()))
}

/// Tells whether no library has come or gone meanwhile.
fn try_to_hook_all(expected: u64, session: &session::Session) -> bool {
    // A library is listed before it is relocated. This takes the lock that `dlopen` holds until then.
    library_at(0);
    let Some(journal) = Journal::hold().filter(|_| session::is_active()) else { return true };
    let landmarks = Landmarks::find(&journal);
    let (mut is_settled, mut is_first, mut foreign) = (true, true, 0);
    each_library(&mut |library| {
        is_settled = library.generation.iter().sum::<u64>() == expected;
        if !is_settled {
            return false;
        }
        if std::mem::take(&mut is_first) {
            journal.clear();
        }
        let extent = library.extent();
        if !is_own(&extent) && !extent.contains(&OTHER_ALLOCATOR.load(Relaxed)) {
            let is_hooked =
                !is_foreign(library, &landmarks) && hook_library(library, session.follows_frees(), &journal);
            foreign += u64::from(!is_hooked);
        }
        true
    });
    session.shared().foreign_libraries.fetch_max(foreign, Relaxed);
    session.shared().has_builtin_allocator.store(IS_BUILT_IN.load(Relaxed).into(), Relaxed);
    is_settled
}

pub fn hook_all() {
    session::with(|session| {
        for _ in 0..8 {
            let Some(expected) = generation() else { return };
            if try_to_hook_all(expected, session) {
                return HOOKED_GENERATION.store(expected, SeqCst);
            }
        }
    });
}

pub fn hook_new_libraries() {
    session::with(|session| {
        session.shared().has_unhooked_load.store(0, Relaxed);
        if generation() != Some(HOOKED_GENERATION.load(SeqCst)) {
            hook_all();
        }
    });
}

fn linker_original(index: usize) -> usize {
    LINKER_ORIGINALS.get(index).map_or(0, |original| original.load(Relaxed))
}

forwarder!(dlopen, choose_dlopen);
forwarder!(dlsym, choose_dlsym);

/// A bare name is searched for in the caller's `DT_RUNPATH`, and in the `DT_RPATH` of it and of those that have loaded it
/// (`_dl_map_object`). The program's own `DT_RPATH` serves everyone.
fn has_own_search_path(caller: usize) -> bool {
    let Some(_journal) = Journal::hold() else { return true };
    let (mut is_program, mut has_path) = (true, false);
    each_library(&mut |library| {
        has_path =
            library.extent().contains(&caller) && library.has_run_path() || !is_program && library.has_inherited_path();
        is_program = false;
        !has_path
    });
    has_path
}

/// Where the result depends on who calls, as with `$ORIGIN`, the call cannot return to us. Such a library is hooked only
/// at the next `dlsym`, which as a rule comes before its first call.
extern "C" fn choose_dlopen(path: *const c_char, _flags: c_int, caller: usize) -> usize {
    if path.is_null() {
        return linker_original(0);
    }
    // SAFETY: the caller of `dlopen` passes a C string.
    let path = unsafe { CStr::from_ptr(path) };
    if path == ENDING {
        session::with(session::Session::await_sidecar);
    }
    let choose = |session: &session::Session| {
        let name = path.to_bytes();
        if !name.contains(&b'$') && (name.contains(&b'/') || !has_own_search_path(caller)) {
            return dlopen_and_hook as *const () as usize;
        }
        HAS_UNSEEN_LOAD.store(true, SeqCst);
        session.shared().has_unhooked_load.store(1, Relaxed);
        linker_original(0)
    };
    session::with(choose).unwrap_or_else(|| linker_original(0))
}

extern "C-unwind" fn dlopen_and_hook(path: *const c_char, flags: c_int) -> *mut c_void {
    type Open = extern "C-unwind" fn(*const c_char, c_int) -> *mut c_void;
    // SAFETY: it is `dlopen`.
    let handle = unsafe { std::mem::transmute::<usize, Open>(linker_original(0)) }(path, flags);
    hook_new_libraries();
    handle
}

extern "C" fn choose_dlsym() -> usize {
    if HAS_UNSEEN_LOAD.load(SeqCst) {
        hook_new_libraries();
    }
    linker_original(1)
}

extern "C-unwind" fn dlclose(handle: *mut c_void) -> c_int {
    // SAFETY: it is `dlclose`.
    let close = unsafe { std::mem::transmute::<usize, extern "C-unwind" fn(*mut c_void) -> c_int>(linker_original(2)) };
    let status = journal::while_unloading(|| close(handle));
    session::with(session::Session::tell_of_unloading);
    hook_new_libraries();
    status
}
