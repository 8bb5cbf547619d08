//! Functions that only glibc has. They are looked up when they are needed, so that musl loads the agent too.

use std::ffi::{CStr, c_char, c_int, c_void};

type ForkHandler = Option<unsafe extern "C" fn()>;

/// # Safety
/// `F` is the function's type.
unsafe fn find<F>(name: &CStr) -> Option<F> {
    // SAFETY: the name is a C string, and by the caller's promise `F` is a pointer to a function.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

/// The linker sends the standard library's call here. Without a version that starts a process by `fork`.
#[unsafe(no_mangle)]
extern "C" fn __wrap_gnu_get_libc_version() -> *const c_char {
    // SAFETY: that is its type.
    unsafe { find::<extern "C" fn() -> *const c_char>(c"gnu_get_libc_version") }.map_or(c"".as_ptr(), |own| own())
}

/// Whether the symbol at an address is a stub that a program lends to another's function.
pub fn is_lent_stub(address: usize) -> bool {
    type Describe = unsafe extern "C" fn(usize, *mut libc::Dl_info, *mut *const libc::Elf64_Sym, c_int) -> c_int;
    const RTLD_DL_SYMENT: c_int = 1;
    // SAFETY: the calls fill in what they are given, and a symbol lies in a library that is never unloaded.
    unsafe {
        let (mut info, mut symbol) = (std::mem::zeroed::<libc::Dl_info>(), std::ptr::null());
        match find::<Describe>(c"dladdr1") {
            Some(describe) => {
                describe(address, &mut info, &mut symbol, RTLD_DL_SYMENT) != 0
                    && symbol.as_ref().is_some_and(|symbol| symbol.st_shndx == 0)
            }
            // musl's `dlsym` passes over such stubs.
            None => false,
        }
    }
}

/// As `pthread_atfork`, which in glibc is only a static wrapper.
///
/// # Safety
/// The handlers are safe around a fork.
pub unsafe fn at_fork(before: ForkHandler, in_parent: ForkHandler, in_child: ForkHandler) {
    // musl's ignores the last argument, which in glibc names a library that may be unloaded.
    type Register = unsafe extern "C" fn(ForkHandler, ForkHandler, ForkHandler, *mut c_void) -> c_int;
    // SAFETY: that is their type, and the handlers are safe by the caller's promise.
    unsafe {
        if let Some(register) = find::<Register>(c"__register_atfork").or_else(|| find(c"pthread_atfork")) {
            register(before, in_parent, in_child, std::ptr::null_mut());
        }
    }
}
