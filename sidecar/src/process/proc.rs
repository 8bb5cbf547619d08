//! What `/proc` says of a process.

use std::fs::{self, File};
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use procfs_core::process::{self as parsed, Schedstat, Stat};
use procfs_core::{FromRead, ProcessCGroup, ProcessCGroups};

use super::Root;
use crate::core::model::{Mapping, Pid, clock_offset};

/// What the kernel tells of a process through one of its threads, and no longer through one that has ended.
const THROUGH_A_THREAD: [&str; 11] =
    ["maps", "map_files", "mem", "root", "cwd", "exe", "cmdline", "environ", "ns", "timens_offsets", "cgroup"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Process(pub Pid);

/// A thread's `status` file.
#[derive(Clone, Debug, Default)]
pub struct Status {
    pub state: char,
    pub pid: Pid,
    pub parent: Pid,
    /// The thread's id in its own pid namespace.
    pub inner_tid: Pid,
    pub uid: u32,
    pub gid: u32,
    pub caught_signals: u64,
    pub seccomp: bool,
}

impl Status {
    fn new(status: parsed::Status) -> Self {
        Self {
            state: status.state.chars().next().unwrap_or('?'),
            pid: status.tgid,
            parent: status.ppid,
            inner_tid: status.nspid.and_then(|mut ids| ids.pop()).unwrap_or(status.pid),
            uid: status.euid,
            gid: status.egid,
            caught_signals: status.sigcgt,
            seccomp: status.seccomp.is_some_and(|mode| mode != 0),
        }
    }

    pub(crate) fn catches(&self, signal: i32) -> bool {
        self.caught_signals >> (signal - 1) & 1 == 1
    }

    pub(crate) fn is_stopped(&self) -> bool {
        matches!(self.state, 'T' | 't')
    }
}

/// The scheduler's account of a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RunTime {
    pub on_cpu: Duration,
    /// How often it has got a CPU.
    pub turns: u64,
}

fn numbered_entries(dir: impl AsRef<std::path::Path>) -> Vec<Pid> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

impl Process {
    pub fn current() -> Self {
        Self(std::process::id() as Pid)
    }

    pub fn all() -> impl Iterator<Item = Self> {
        numbered_entries("/proc").into_iter().map(Self)
    }

    pub fn path(self, entry: &str) -> PathBuf {
        let needs_thread = entry.split('/').next().is_some_and(|first| THROUGH_A_THREAD.contains(&first));
        format!("/proc/{}/{entry}", if needs_thread { self.living_thread() } else { self.0 }).into()
    }

    /// The first thread, unless that has ended before the others. Any thread has a directory in `/proc` (proc(5)).
    pub(crate) fn living_thread(self) -> Pid {
        let has_memory = |tid: &Pid| fs::read_link(format!("/proc/{tid}/exe")).is_ok();
        if has_memory(&self.0) || !self.status().is_ok_and(|status| status.state == 'Z') {
            return self.0;
        }
        self.threads().into_iter().find(|tid| *tid != self.0).unwrap_or(self.0)
    }

    /// This process and all above it.
    pub(crate) fn lineage(self) -> impl Iterator<Item = Self> {
        let parent = |process: &Self| process.status().ok().map(|status| Self(status.parent)).filter(|up| up.0 > 0);
        std::iter::successors(Some(self), parent)
    }

    pub fn read(self, entry: &str) -> io::Result<String> {
        fs::read(self.path(entry)).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
    }

    /// It goes through [`Self::read`], since procfs-core refuses a name that is not UTF-8.
    fn parse<T: FromRead>(self, entry: &str) -> io::Result<T> {
        T::from_read(self.read(entry)?.as_bytes()).map_err(io::Error::other)
    }

    pub fn status(self) -> io::Result<Status> {
        self.parse("status").map(Status::new)
    }

    pub fn thread_status(self, tid: Pid) -> io::Result<Status> {
        self.parse(&format!("task/{tid}/status")).map(Status::new)
    }

    /// Whether it is in another pid namespace, and the kernel does not tell its pid there. It does from Linux 4.1 on.
    pub(crate) fn hides_inner_pid(self) -> bool {
        self.foreign_namespace("pid").is_some()
            && self.parse("status").is_ok_and(|status: parsed::Status| status.nspid.is_none())
    }

    /// A bit for each.
    pub(crate) fn permitted_capabilities(self) -> u64 {
        self.parse("status").map_or(0, |status: parsed::Status| status.capprm)
    }

    pub(crate) fn cgroups(self) -> Vec<ProcessCGroup> {
        self.parse("cgroup").map(|groups: ProcessCGroups| groups.0).unwrap_or_default()
    }

    /// The letter that `ps` shows.
    pub(crate) fn thread_state(self, tid: Pid) -> Option<char> {
        self.parse(&format!("task/{tid}/stat")).ok().map(|stat: Stat| stat.state)
    }

    pub(crate) fn run_time(self, tid: Pid) -> Option<RunTime> {
        let stat: Schedstat = self.parse(&format!("task/{tid}/schedstat")).ok()?;
        Some(RunTime { on_cpu: Duration::from_nanos(stat.sum_exec_runtime), turns: stat.pcount })
    }

    pub(crate) fn has_thread(self, tid: Pid) -> bool {
        self.path(&format!("task/{tid}")).exists()
    }

    pub fn threads(self) -> Vec<Pid> {
        numbered_entries(self.path("task"))
    }

    /// This process and all below it.
    pub fn family(self) -> Vec<Self> {
        let lists = self.threads().into_iter().filter_map(|tid| self.read(&format!("task/{tid}/children")).ok());
        let children: Vec<Pid> = lists.collect::<String>().split_whitespace().flat_map(str::parse).collect();
        [self].into_iter().chain(children.into_iter().flat_map(|child| Self(child).family())).collect()
    }

    pub fn thread_name(self, tid: Pid) -> Option<String> {
        let name = self.read(&format!("task/{tid}/comm")).ok()?;
        Some(name.strip_suffix('\n').unwrap_or(&name).to_owned())
    }

    pub fn name(self) -> Option<String> {
        self.thread_name(self.0)
    }

    pub fn arguments(self) -> Vec<String> {
        self.read("cmdline").unwrap_or_default().split_terminator('\0').map(str::to_owned).collect()
    }

    /// Each as `NAME=VALUE`.
    pub(crate) fn environment(self) -> io::Result<Vec<String>> {
        Ok(self.read("environ")?.split_terminator('\0').map(str::to_owned).collect())
    }

    /// A process whose first thread has ended looks like a zombie while the others run.
    pub fn is_alive(self) -> bool {
        self.status().is_ok_and(|status| !matches!(status.state, 'Z' | 'X') || self.threads().len() > 1)
    }

    /// A descriptor that becomes readable when the process ends. It takes Linux 5.3.
    pub(crate) fn end_notice(self) -> io::Result<OwnedFd> {
        // SAFETY: the call takes only numbers.
        let descriptor = nix::errno::Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, self.0, 0) })?;
        // SAFETY: the descriptor is new, and has no other owner.
        Ok(unsafe { OwnedFd::from_raw_fd(descriptor as i32) })
    }

    pub fn mappings(self) -> io::Result<Vec<Mapping>> {
        Ok(fs::read(self.path("maps"))?.split(|byte| *byte == b'\n').filter_map(Mapping::parse).collect())
    }

    pub fn root(self) -> io::Result<Root> {
        Root::open(&self.path("root"))
    }

    /// The namespace of this kind, if it is not ours.
    pub fn foreign_namespace(self, kind: &str) -> Option<File> {
        let theirs = File::open(self.path(&format!("ns/{kind}"))).ok()?;
        let ours = fs::metadata(format!("/proc/self/ns/{kind}")).ok()?;
        (theirs.metadata().ok()?.ino() != ours.ino()).then_some(theirs)
    }

    /// Nanoseconds by which its monotonic clock is ahead of the kernel's, in a time namespace.
    pub fn clock_offset(self) -> i64 {
        clock_offset(&self.read("timens_offsets").unwrap_or_default())
    }

    /// To the kernel's tick.
    pub(crate) fn age(self) -> Option<Duration> {
        const TICK: Duration = Duration::from_millis(10);
        let stat: Stat = self.parse("stat").ok()?;
        let uptime = Duration::from(nix::time::clock_gettime(nix::time::ClockId::CLOCK_BOOTTIME).ok()?);
        Some(uptime.saturating_sub(TICK.mul_f64(stat.starttime as f64)))
    }

    /// The CPU time of all its threads, ended ones too.
    pub(crate) fn cpu_time(self) -> Option<Duration> {
        let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(self.0)).ok()?;
        nix::time::clock_gettime(clock).ok().map(Duration::from)
    }

    /// Its parent, if it has been forked and still runs that one's program.
    pub(crate) fn forked_from(self) -> Option<Self> {
        let stat: Stat = self.parse("stat").ok()?;
        let parent: Stat = Self(stat.ppid).parse("stat").ok()?;
        // An `exec` lays the stack out anew, and so would another parent that has adopted it.
        (stat.startstack != 0 && stat.startstack == parent.startstack).then_some(Self(stat.ppid))
    }

    /// When it started, to the kernel's tick.
    pub fn start_time(self) -> Option<SystemTime> {
        SystemTime::now().checked_sub(self.age()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_s_name_cannot_spoil_its_status() {
        let look = || {
            nix::sys::prctl::set_name(c"a) R\nPid:\t1\xff").unwrap();
            let (process, tid) = (Process::current(), nix::unistd::gettid().as_raw());
            let status = process.thread_status(tid).unwrap();
            assert_eq!((status.pid, status.inner_tid, process.thread_state(tid)), (process.0, tid, Some('R')));
        };
        std::thread::spawn(look).join().unwrap();
    }
}
