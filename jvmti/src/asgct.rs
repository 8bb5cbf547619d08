//! `AsyncGetCallTrace`, HotSpot's unofficial way to take a Java stack in a signal handler.

use std::ffi::c_void;

use libloading::os::unix::{Library, RTLD_LAZY};

/// One frame, as HotSpot's `forte.cpp` lays it out.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CallFrame {
    /// The bytecode index, or [`CallFrame::NATIVE`].
    pub bci: i32,
    pub padding: u32,
    /// The `jmethodID`; 0 for a method that has none yet.
    pub method: usize,
}

impl CallFrame {
    pub const NATIVE: i32 = -3;
}

#[repr(C)]
struct CallTrace {
    env: usize,
    count: i32,
    frames: *mut CallFrame,
}

#[derive(Clone, Copy)]
pub struct AsyncGetCallTrace(unsafe extern "C" fn(*mut CallTrace, i32, *mut c_void));

impl AsyncGetCallTrace {
    /// Finds the function in the loaded VM, even if its launcher kept libjvm's symbols local.
    pub fn find() -> Option<Self> {
        const RTLD_NOLOAD: i32 = 4;
        // SAFETY: RTLD_NOLOAD runs no initialiser, the symbol has this signature, and libjvm is never unloaded.
        unsafe {
            let jvm = Library::open(Some("libjvm.so"), RTLD_LAZY | RTLD_NOLOAD).unwrap_or_else(|_| Library::this());
            jvm.get(b"AsyncGetCallTrace\0").ok().map(|symbol| Self(*symbol))
        }
    }

    /// Fills `frames`, innermost first, and returns their number or a negative failure code.
    ///
    /// # Safety
    /// `env` is the current thread's `JNIEnv` and `context` the `ucontext_t` of the signal being handled.
    pub unsafe fn call(self, env: usize, context: *mut c_void, frames: &mut [CallFrame]) -> i32 {
        let mut trace = CallTrace { env, count: 0, frames: frames.as_mut_ptr() };
        // SAFETY: by the caller's promise; the VM writes at most the given number of frames.
        unsafe { (self.0)(&mut trace, frames.len() as i32, context) };
        trace.count
    }
}
