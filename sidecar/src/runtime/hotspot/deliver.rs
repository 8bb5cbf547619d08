//! Brings the agent into a running JVM, which may share no path with us, and leaves nothing behind.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use nix::fcntl::{OFlag, openat};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::stat::Mode;
use nix::sys::statvfs::{FsFlags, fstatvfs};
use stackweave_wire::memfd;

use super::Jvm;
use super::agent::link;
use super::attach::{self, Target};
use crate::core::advice::{Advice, Right, refuse};
use crate::core::process::{Process, Root, as_user, in_namespace};
use crate::core::runtime::bundle::{AGENT, AGENT_NAME};

const PLACES: [&str; 4] = ["/tmp", "/var/tmp", "/dev/shm", "/run"];
const YOUTH: Duration = Duration::from_secs(1);
const LOAD_WAIT: Duration = Duration::from_secs(5);

/// A directory that only the JVM's user can enter. All work in it is done as that user, through handles.
struct Parcel<'a> {
    target: &'a Target,
    parent: File,
    name: String,
    /// Whether a file system of our own lies over it.
    mounted: bool,
}

impl<'a> Parcel<'a> {
    fn make(target: &'a Target, place: &str) -> io::Result<Self> {
        let (parent, name) =
            (target.root.resolve(Path::new(place))?, format!(".stackweave-{:016x}", fastrand::u64(..)));
        as_user(&target.status, || DirBuilder::new().mode(0o700).create(Root::path_of(&parent).join(&name)))?;
        Ok(Self { target, parent, name, mounted: false })
    }

    fn open(&self) -> io::Result<File> {
        let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        Ok(openat(&self.parent, self.name.as_str(), flags, Mode::empty())?.into())
    }

    /// Runs `work` in the target's mount namespace, with the directory as the working one.
    fn inside(&self, work: impl FnOnce() -> nix::Result<()> + Send) -> io::Result<()> {
        let (namespace, dir) = (File::open(self.target.process.path("ns/mnt"))?, self.open()?);
        in_namespace(Some(&namespace), || Ok(nix::unistd::fchdir(&dir).and_then(|()| work())?))
    }

    /// For root, where every place that the JVM can write is `noexec`.
    fn make_executable(&mut self) -> io::Result<()> {
        let options = format!("size=16m,mode=0700,uid={},gid={}", self.target.status.uid, self.target.status.gid);
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
        self.inside(|| mount(Some("stackweave"), ".", Some("tmpfs"), flags, Some(options.as_str())))?;
        self.mounted = true;
        Ok(())
    }

    fn fill(&self) -> io::Result<()> {
        let dir = self.open()?;
        if fstatvfs(&dir)?.flags().contains(FsFlags::ST_NOEXEC) {
            return Err(io::Error::other("it is mounted noexec"));
        }
        let path = Root::path_of(&dir).join(AGENT_NAME);
        as_user(&self.target.status, || {
            File::options().write(true).create_new(true).mode(0o500).open(path)?.write_all(AGENT)
        })
    }
}

impl Drop for Parcel<'_> {
    fn drop(&mut self) {
        let status = &self.target.status;
        let _ = self.open().and_then(|dir| as_user(status, || fs::remove_file(Root::path_of(&dir).join(AGENT_NAME))));
        if self.mounted {
            let _ = self.inside(|| umount2(".", MntFlags::MNT_DETACH));
        }
        let _ = as_user(status, || fs::remove_dir(Root::path_of(&self.parent).join(&self.name)));
    }
}

/// A JVM of our own user and pid namespace can read our descriptors.
fn by_memfd(target: &Target) -> Option<(File, String)> {
    if target.status.uid != nix::unistd::geteuid().as_raw() || target.process.foreign_namespace("pid").is_some() {
        return None;
    }
    let mut file = memfd::create(AGENT_NAME).ok()?;
    file.write_all(AGENT).ok()?;
    let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
    Some((file, path))
}

/// A JVM takes commands a moment before it has JVMTI, so a young one gets more tries.
fn load_from(target: &Target, path: &str) -> Result<()> {
    log::info!("loading the agent into the JVM {} from {path}", target.process.0);
    loop {
        let is_young = target.process.age().is_some_and(|age| age < YOUTH);
        match try_load(target, path) {
            Err(_) if is_young && target.process.is_alive() => std::thread::sleep(YOUTH / 10),
            outcome => return outcome,
        }
    }
}

/// JDKs differ in their statuses, so the reply is judged by its text.
fn try_load(target: &Target, path: &str) -> Result<()> {
    let (status, reply) = target.send("load", [path.as_bytes(), b"true", b""], Some(LOAD_WAIT))?;
    let mut text = Vec::new();
    let _ = reply.take(4096).read_to_end(&mut text);
    let text = String::from_utf8_lossy(&text);
    if status != 0 || !matches!(text.trim(), "0" | "return code: 0") {
        let (pid, reason) = (target.process.0, text.split_whitespace().collect::<Vec<_>>().join(" "));
        refuse!(
            "the JVM {pid} could not load the agent (status {status}): {reason}",
            "the agent needs glibc, and the release build needs only 2.17; `record --java vm` needs no agent"
        );
    }
    Ok(())
}

/// `None` if the agent cannot be put there.
fn load_by_parcel(target: &Target, place: &str, prepare: fn(&mut Parcel<'_>) -> io::Result<()>) -> Option<Result<()>> {
    let mut parcel = Parcel::make(target, place).ok()?;
    prepare(&mut parcel).and_then(|()| parcel.fill()).ok()?;
    Some(load_from(target, &format!("{place}/{}/{AGENT_NAME}", parcel.name)))
}

/// What [`load`] will cost a JVM after the recording too. `None` if that is nothing, or if it has the agent already.
pub(crate) fn lasting_cost(process: Process) -> Option<Advice> {
    if link::beacon(process).is_some() || !Jvm::open(process)?.has_virtual_threads() {
        return None;
    }
    let pid = process.0;
    Some(Advice::new(
        format!("the JVM {pid} has got the agent, so each switch of its virtual threads now costs up to twice as much"),
        "restart it when you are done, if it switches very often",
    ))
}

pub fn load(process: Process) -> Result<()> {
    let target = attach::check(process, true)?;
    for place in PLACES {
        if let Some(outcome) = load_by_parcel(&target, place, |_| Ok(())) {
            return outcome;
        }
    }
    if let Some((_open, path)) = by_memfd(&target) {
        return load_from(&target, &path);
    }
    if let Some(outcome) = load_by_parcel(&target, "/tmp", |parcel| parcel.make_executable()) {
        return outcome;
    }
    let (pid, places) = (process.0, PLACES.join(", "));
    let cure = Right::Mount.or(&["pass `--java vm`, which needs no agent"]);
    refuse!("cannot bring the agent to the JVM {pid}: none of its {places} is both writable and executable", "{cure}")
}
