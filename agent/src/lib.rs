//! `libstackweave_agent.so`, the part of stackweave that runs inside a JVM.
//!
//! It keeps a perf map, and while a sidecar is connected it copies stacks into that sidecar's ring. It parses,
//! unwinds and renders nothing, and no thread of the application ever waits for the sidecar, apart from a
//! bounded wait at the VM's start and at its exit. Its hooks on the allocator serve any program that preloads it.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::print_stderr, clippy::print_stdout))]

mod agent;
mod allocations;
mod answers;
mod arch;
mod classes;
mod control;
mod glibc;
mod handler;
mod history;
mod imports;
mod launcher;
mod malloc;
mod map_file;
mod map_lines;
mod masking;
mod options;
mod outbox;
mod recording;
mod sidecar;
mod signal;
mod stack_bounds;
mod timers;

use std::ffi::{CStr, c_char, c_void};
use std::io::Write;
use std::sync::{Mutex, MutexGuard, PoisonError};

use jni::sys::{JNI_ERR, JNI_OK, JavaVM, jint};
use stackweave_jvmti::Vm;

use crate::agent::Arrival;

/// Unlike `eprintln!`, this cannot panic when stderr is closed.
fn warn(message: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "stackweave: warning: {message}");
}

/// A panic under a lock is caught at the callback, and must not disable the agent for good.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

unsafe fn enter(vm: *mut JavaVM, options: *const c_char, arrival: Arrival) -> jint {
    // SAFETY: the VM passes itself, and null or a NUL-terminated string.
    let (vm, options) = unsafe { (Vm::from_raw(vm), if options.is_null() { c"" } else { CStr::from_ptr(options) }) };
    let load = std::panic::AssertUnwindSafe(|| agent::load(vm, &options.to_string_lossy(), arrival));
    match std::panic::catch_unwind(load) {
        Ok(Ok(())) => JNI_OK,
        Ok(Err(agent::Failure::Refused)) => JNI_ERR,
        failure => {
            if let Ok(Err(agent::Failure::Broken(cause))) = failure {
                warn(format_args!("the agent could not start: {cause}"));
            }
            // An error from Agent_OnLoad ends the JVM. One from Agent_OnAttach only goes to the caller.
            if arrival == Arrival::Startup { JNI_OK } else { JNI_ERR }
        }
    }
}

/// # Safety
/// Only the JVM calls this, for `-agentpath:`.
#[unsafe(no_mangle)]
pub unsafe extern "system" fn Agent_OnLoad(vm: *mut JavaVM, options: *const c_char, _: *mut c_void) -> jint {
    // SAFETY: the arguments are the VM's.
    unsafe { enter(vm, options, Arrival::Startup) }
}

/// # Safety
/// Only the JVM calls this, on its attach listener.
#[unsafe(no_mangle)]
pub unsafe extern "system" fn Agent_OnAttach(vm: *mut JavaVM, options: *const c_char, _: *mut c_void) -> jint {
    // SAFETY: the arguments are the VM's.
    unsafe { enter(vm, options, Arrival::Attach) }
}
