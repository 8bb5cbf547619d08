//! Starts the sidecar for the `start` option.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::warn;

const PROGRAM: &str = "stackweave";

/// Tries the `sidecar=` option, the agent's own directory, then PATH.
pub fn spawn(chosen: Option<&Path>, options: &str) -> Option<Child> {
    let beside = own_path().map(|library| library.with_file_name(PROGRAM));
    for program in chosen.into_iter().chain(beside.as_deref()).chain([Path::new(PROGRAM)]) {
        let mut command = Command::new(program);
        command.args(["agent-sidecar", &std::process::id().to_string(), "--", options]).stdin(Stdio::null());
        // In a group of its own it outlives Ctrl-C, and records the JVM's shutdown too.
        match command.process_group(0).spawn() {
            Ok(child) => {
                // SAFETY: the call takes only numbers. Under Yama it lets the child read this process.
                unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::c_ulong::from(child.id()), 0, 0, 0) };
                return Some(child);
            }
            Err(error) if Some(program) == chosen => warn(format_args!("cannot run {}: {error}", program.display())),
            Err(_) => {}
        }
    }
    warn(format_args!(
        "found no `{PROGRAM}` program beside the agent or on PATH, so only the perf map is written; \
         name it with the agent option sidecar=PATH"
    ));
    None
}

/// An error means that the application has collected the child itself.
pub fn has_ended(child: &mut Child) -> bool {
    !matches!(child.try_wait(), Ok(None))
}

pub fn own_path() -> Option<PathBuf> {
    // SAFETY: all-zero is a valid `Dl_info`, and on success its name is a C string owned by the loader.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr(own_path as *const libc::c_void, &mut info) != 0 && !info.dli_fname.is_null();
        found.then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}
