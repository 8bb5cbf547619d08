//! HotSpot's attach protocol.
//!
//! A JVM listens on `/tmp/.java_pidN` once it has been asked to: by a file `.attach_pidN`, and SIGQUIT. That signal
//! ends a process that does not catch it, and makes a JVM that will not attach print all its threads. So
//! [`check`] looks at everything first.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{getsockopt, sockopt};
use nix::sys::statvfs::{FsFlags, fstatvfs};

use super::Jvm;
use super::switches::Switches;
use crate::core::advice::{Right, refuse};
use crate::core::process::{Process, Release, Root, Status, as_user, cgroup};

const MAX_ARGUMENT: usize = 1024;
const LISTENER_WAIT: Duration = Duration::from_secs(4);
const START_WAIT: Duration = Duration::from_secs(2);
/// The agent, its ring and its tables take 6 MB for a small program, and more for each method and thread.
const AGENT_MEMORY: u64 = 32 << 20;
const OUTSIDE: &str = "`record --java vm` needs no attach";

/// A JVM that can be attached to without harm.
pub struct Target {
    pub process: Process,
    pub status: Status,
    pub root: Root,
    tmp: File,
}

fn catches_quit(status: &Status) -> bool {
    status.catches(libc::SIGQUIT)
}

fn wait_for<T>(limit: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        match look() {
            None if start.elapsed() < limit => std::thread::sleep(Duration::from_millis(1) + start.elapsed() / 20),
            found => return found,
        }
    }
}

/// Refuses a JVM that the agent's memory could push over its cgroup's limit.
pub(crate) fn check_memory(process: Process) -> Result<()> {
    if let Some(room @ ..AGENT_MEMORY) = cgroup::memory_room(process) {
        let (pid, room, needed) = (process.0, room >> 20, AGENT_MEMORY >> 20);
        refuse!(
            "the JVM {pid} is {room} MB below its memory limit, and the agent could get it killed",
            "raise the limit until {needed} MB are free; `record --java vm` takes none of the JVM's memory"
        );
    }
    Ok(())
}

/// Sends nothing. `loads_agent` adds what only the loading of an agent needs.
pub fn check(process: Process, loads_agent: bool) -> Result<Target> {
    let (pid, name) = (process.0, process.name().unwrap_or_default());
    let status = process.status().with_context(|| format!("process {pid} is gone"))?;
    if !Jvm::is_in(process) {
        refuse!(
            "process {pid} ({name}) is not a HotSpot JVM, or has not loaded one yet",
            "pass the pid of `java` itself"
        );
    }
    if status.is_stopped() {
        refuse!("the JVM {pid} is stopped, and cannot answer", "continue it with `kill -CONT {pid}`; {OUTSIDE}");
    }
    if process.hides_inner_pid() {
        let release = Release::running();
        refuse!(
            "{release} is too old to tell the pid of the JVM {pid} in its container",
            "use Linux 4.1 or later, or run stackweave in the container"
        );
    }
    let known = Switches::read(process);
    let switches = known.unwrap_or_default();
    if switches.refuses_attach {
        refuse!("the JVM {pid} runs with -XX:+DisableAttachMechanism", "restart it without that flag; {OUTSIDE}");
    }
    if loads_agent && switches.refuses_agents {
        refuse!(
            "the JVM {pid} runs with -XX:-EnableDynamicAgentLoading",
            "start it with -agentpath:$(stackweave agent-path), or without that flag; {OUTSIDE}"
        );
    }
    if loads_agent {
        check_memory(process)?;
    }
    let root = process.root().with_context(|| format!("cannot look into the root of process {pid}"))?;
    let Ok(tmp) = root.resolve(Path::new("/tmp")) else {
        refuse!("the JVM {pid} has no /tmp, which attach needs", "mount a tmpfs there; {OUTSIDE}")
    };
    let target = Target { process, status, root, tmp };
    if target.socket().is_some() {
        return Ok(target);
    }
    if fstatvfs(&target.tmp).is_ok_and(|facts| facts.flags().contains(FsFlags::ST_RDONLY)) {
        refuse!("the JVM {pid} has a read-only /tmp, where it cannot listen", "mount a tmpfs there; {OUTSIDE}");
    }
    if switches.ignores_signals {
        refuse!(
            "the JVM {pid} runs with -Xrs and its attach socket is gone, so SIGQUIT would end it",
            "restart it; {OUTSIDE}"
        );
    }
    // The handler comes a little before the thread that acts on the signal, and before the VM takes commands.
    let is_up = || {
        let dispatches = |tid: &i32| process.thread_name(*tid).is_some_and(|name| name.starts_with("Signal Dispatch"));
        let is_old = process.age() > Some(Duration::from_secs(1));
        (catches_quit(&process.status().ok()?) && (is_old || process.threads().iter().any(dispatches))).then_some(())
    };
    if wait_for(START_WAIT, is_up).is_none() {
        refuse!(
            "the JVM {pid} does not catch SIGQUIT, which would end it: it is still starting",
            "try again in a moment; {OUTSIDE}"
        );
    }
    // A VM that was starting had not read its arguments yet.
    if Switches::read(process) != known {
        return check(process, loads_agent);
    }
    if known.is_none() {
        let cure = Right::ReadProcesses.or(&["start it with -agentpath:$(stackweave agent-path)"]);
        refuse!("the flags of the JVM {pid} cannot be read, and SIGQUIT is safe only if it takes attach", "{cure}");
    }
    Ok(target)
}

/// A file that is removed again however the attach ends.
struct Trigger(PathBuf);

impl Drop for Trigger {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

impl Target {
    /// Another process may have left or planted the socket, so its peer is checked.
    fn socket(&self) -> Option<UnixStream> {
        let handle = self.root.resolve(Path::new(&format!("/tmp/.java_pid{}", self.status.inner_tid))).ok()?;
        handle.metadata().ok().filter(|facts| facts.file_type().is_socket() && facts.uid() == self.status.uid)?;
        let stream = as_user(&self.status, || UnixStream::connect(Root::path_of(&handle))).ok()?;
        (getsockopt(&stream, sockopt::PeerCredentials).ok()?.pid() == self.process.0).then_some(stream)
    }

    fn trigger(&self, dir: &File) -> io::Result<Trigger> {
        let path = Root::path_of(dir).join(format!(".attach_pid{}", self.status.inner_tid));
        as_user(&self.status, || {
            let _ = fs::remove_file(&path);
            File::options().write(true).create_new(true).mode(0o600).open(&path)
        })?;
        Ok(Trigger(path))
    }

    fn connect(&self) -> Result<UnixStream> {
        let pid = self.process.0;
        if let Some(stream) = self.socket() {
            return Ok(stream);
        }
        let _trigger = match self.trigger(&self.tmp) {
            Ok(trigger) => trigger,
            Err(error) => {
                refuse!("the JVM {pid} cannot write to its /tmp, where it would listen: {error}", "{OUTSIDE}")
            }
        };
        if !self.process.status().is_ok_and(|status| catches_quit(&status)) || !Jvm::is_in(self.process) {
            refuse!("the JVM {pid} is ending", "");
        }
        log::info!("asking the JVM {pid} to listen, by SIGQUIT");
        kill(nix::unistd::Pid::from_raw(pid), Signal::SIGQUIT)
            .with_context(|| format!("cannot signal the JVM {pid}"))?;
        match wait_for(LISTENER_WAIT, || self.socket()) {
            Some(stream) => Ok(stream),
            None => refuse!(
                "the JVM {pid} did not start to listen: it is hung, or its socket in /tmp was deleted",
                "{OUTSIDE}"
            ),
        }
    }

    /// Sends a command, and returns its status and the rest of its reply.
    pub fn send(&self, command: &str, arguments: [&[u8]; 3], limit: Option<Duration>) -> Result<(i32, UnixStream)> {
        let pid = self.process.0;
        if arguments.iter().any(|argument| argument.len() > MAX_ARGUMENT) {
            refuse!("the command is too long", "a JVM takes at most {MAX_ARGUMENT} bytes");
        }
        let mut stream = self.connect()?;
        stream.set_read_timeout(limit)?;
        stream.write_all(&[b"1", command.as_bytes(), arguments[0], arguments[1], arguments[2], b""].join(&0))?;
        #[expect(clippy::unbuffered_bytes, reason = "the bytes after the first line are the caller's")]
        let line =
            (&stream).bytes().take(16).take_while(|byte| !matches!(byte, Ok(b'\n'))).collect::<io::Result<Vec<u8>>>();
        match line.ok().and_then(|line| String::from_utf8(line).ok()?.parse().ok()) {
            Some(status) => Ok((status, stream)),
            None => refuse!("the JVM {pid} did not answer: it is hung, busy with another tool, or ending", "{OUTSIDE}"),
        }
    }
}
