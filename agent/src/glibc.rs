//! Functions that only glibc has. They are looked up when they are needed, so that musl loads the agent too.

use std::ffi::{CStr, c_char, c_int, c_ulong, c_void};

type ForkHandler = Option<unsafe extern "C" fn()>;

/// # Safety
/// `F` is the function's type.
unsafe fn find<F>(name: &CStr) -> Option<F> {
    // SAFETY: the name is a C string, and by the caller's promise `F` is a pointer to a function.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        if address.is_null() {
            // The program would take the error for its own.
            libc::dlerror();
            return None;
        }
        Some(std::mem::transmute_copy(&address))
    }
}

/// The linker sends the standard library's call here. Without a version that starts a process by `fork`.
#[unsafe(no_mangle)]
extern "C" fn __wrap_gnu_get_libc_version() -> *const c_char {
    // SAFETY: that is its type.
    unsafe { find::<extern "C" fn() -> *const c_char>(c"gnu_get_libc_version") }.map_or(c"".as_ptr(), |own| own())
}

/// On aarch64 the compiler's runtime asks by this name for the atomic instructions (`init_have_lse_atomics`).
#[unsafe(no_mangle)]
extern "C" fn __wrap___getauxval(key: c_ulong) -> c_ulong {
    // SAFETY: the call takes a number.
    unsafe { libc::getauxval(key) }
}

/// If not, the C library is musl.
pub fn is_present() -> bool {
    // SAFETY: it is never called.
    unsafe { find::<extern "C" fn()>(c"gnu_get_libc_version") }.is_some()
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
