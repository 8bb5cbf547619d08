//! Starting a command, held just before its `exec` until the events are open.

use std::ffi::{OsStr, OsString};
use std::io::{PipeReader, PipeWriter, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{AccessFlags, ForkResult, access, fork};

use super::Process;
use crate::core::advice::refuse;

/// A command, with what the runtimes have added to it.
pub struct Launch {
    pub program: PathBuf,
    /// With the program's name as it was typed.
    pub arguments: Vec<OsString>,
    pub environment: Vec<(&'static str, OsString)>,
}

/// Looks through PATH as a shell does.
pub fn which(name: &OsStr) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
    std::env::split_paths(&path).map(|dir| dir.join(name)).find(|file| is_runnable(file))
}

fn is_runnable(file: &Path) -> bool {
    file.is_file() && access(file, AccessFlags::X_OK).is_ok()
}

impl Launch {
    pub fn new(arguments: &[OsString]) -> Result<Self> {
        let name = arguments.first().map(Path::new).unwrap_or(Path::new(""));
        let shown = name.display();
        let program = if name.components().count() > 1 { Some(name.to_owned()) } else { which(name.as_os_str()) };
        let Some(program) = program else {
            refuse!("cannot run `{shown}`: command not found", "check the spelling and PATH, or give the whole path")
        };
        if !program.exists() {
            refuse!("cannot run `{shown}`: there is no such file", "check the spelling and the working directory")
        }
        if !is_runnable(&program) {
            refuse!(
                "cannot run `{shown}`: it is not an executable file",
                "`chmod +x {shown}`, or name its interpreter"
            );
        }
        Ok(Self { program, arguments: arguments.to_vec(), environment: Vec::new() })
    }

    /// Whether the program is a binary of one of these names, under any link, and no script that stands in for it.
    pub fn is_binary_named(&self, names: &[&str]) -> bool {
        let real = self.program.canonicalize().unwrap_or_default();
        let mut magic = [0; 4];
        real.file_name().is_some_and(|name| names.iter().any(|wanted| name == *wanted))
            && std::fs::File::open(real).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
            && magic == *b"\x7fELF"
    }

    pub fn insert_flags(&mut self, flags: impl IntoIterator<Item = impl Into<OsString>>) {
        self.arguments.splice(1..1, flags.into_iter().map(Into::into));
    }

    /// Must be called while this process has one thread, and before it changes its signals or limits.
    pub fn spawn_held(self) -> Result<Child> {
        let ((mut held, go), (outcome, mut report)) = (std::io::pipe()?, std::io::pipe()?);
        // SAFETY: the process has one thread, so the child may do anything.
        match unsafe { fork() }? {
            ForkResult::Parent { child } => {
                Ok(Child { pid: child, gate: Some((go, outcome)), status: None, killer: None })
            }
            ForkResult::Child => {
                drop(go);
                if held.read(&mut [0]).is_ok_and(|count| count == 1) {
                    let mut command = Command::new(&self.program);
                    command.arg0(&self.arguments[0]).args(&self.arguments[1..]).envs(self.environment);
                    let _ = write!(report, "cannot run `{}`: {}", self.program.display(), command.exec());
                }
                // SAFETY: ending without running the parent's destructors is the point.
                unsafe { libc::_exit(127) }
            }
        }
    }
}

/// If it is dropped before [`Child::release`], the command never starts.
pub struct Child {
    pid: nix::unistd::Pid,
    gate: Option<(PipeWriter, PipeReader)>,
    status: Option<u8>,
    killer: Option<Signal>,
}

impl Child {
    pub fn process(&self) -> Process {
        Process(self.pid.as_raw())
    }

    /// Lets the command start, and returns once its `exec` is done.
    pub fn release(&mut self) -> Result<()> {
        let Some((mut go, outcome)) = self.gate.take() else { return Ok(()) };
        go.write_all(&[1])?;
        let failure = std::io::read_to_string(outcome)?;
        if !failure.is_empty() {
            refuse!("{failure}", "for a script, check the interpreter on its first line");
        }
        Ok(())
    }

    pub fn signal(&self, signal: Signal) {
        if self.status.is_none() {
            let _ = kill(self.pid, signal);
        }
    }

    /// How the command has ended, if it has, and not well.
    pub(crate) fn failure(&mut self) -> Option<String> {
        match (self.status()?, self.killer) {
            (0, _) => None,
            (_, Some(signal)) => Some(format!("was killed by {signal}")),
            (status, None) => Some(format!("failed with status {status}")),
        }
    }

    /// The status as a shell gives it, once the command has ended.
    pub fn status(&mut self) -> Option<u8> {
        if self.status.is_none() {
            self.status = match waitpid(self.pid, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::Exited(_, code)) => Some(code as u8),
                Ok(WaitStatus::Signaled(_, signal, _)) => Some(128 + *self.killer.insert(signal) as u8),
                Ok(_) | Err(nix::Error::EINTR) => None,
                Err(_) => Some(1),
            };
        }
        self.status
    }
}
