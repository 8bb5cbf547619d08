//! What `/proc` says of a process.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use super::{Mapping, Pid, Root};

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
    fn parse(text: &str) -> Self {
        let mut status = Self::default();
        for (key, value) in text.lines().filter_map(|line| line.split_once(':')) {
            let word = |index: usize| value.split_whitespace().nth(index).unwrap_or_default();
            match key {
                "State" => status.state = word(0).chars().next().unwrap_or('?'),
                "Tgid" => status.pid = word(0).parse().unwrap_or(0),
                "PPid" => status.parent = word(0).parse().unwrap_or(0),
                "Pid" | "NSpid" => status.inner_tid = value.split_whitespace().flat_map(str::parse).last().unwrap_or(0),
                "Uid" => status.uid = word(1).parse().unwrap_or(u32::MAX),
                "Gid" => status.gid = word(1).parse().unwrap_or(u32::MAX),
                "SigCgt" => status.caught_signals = u64::from_str_radix(word(0), 16).unwrap_or(0),
                "Seccomp" => status.seccomp = word(0) != "0",
                _ => {}
            }
        }
        status
    }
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

    pub fn status(self) -> io::Result<Status> {
        self.read("status").map(|text| Status::parse(&text))
    }

    pub fn thread_status(self, tid: Pid) -> io::Result<Status> {
        self.read(&format!("task/{tid}/status")).map(|text| Status::parse(&text))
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

    /// A process whose first thread has ended looks like a zombie while the others run.
    pub fn is_alive(self) -> bool {
        self.status().is_ok_and(|status| !matches!(status.state, 'Z' | 'X') || self.threads().len() > 1)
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
        let text = self.read("timens_offsets").unwrap_or_default();
        let mut numbers =
            text.lines().next().unwrap_or_default().split_whitespace().skip(1).flat_map(str::parse::<i64>);
        numbers.next().unwrap_or(0).saturating_mul(1_000_000_000).saturating_add(numbers.next().unwrap_or(0))
    }

    /// When it started, to the kernel's tick.
    pub fn start_time(self) -> Option<SystemTime> {
        const TICKS_A_SECOND: u64 = 100;
        let stat = self.read("stat").ok()?;
        let ticks: u64 = stat.rsplit_once(')')?.1.split_whitespace().nth(19)?.parse().ok()?;
        let uptime = Duration::from(nix::time::clock_gettime(nix::time::ClockId::CLOCK_BOOTTIME).ok()?);
        SystemTime::now().checked_sub(uptime.saturating_sub(Duration::from_millis(ticks * 1000 / TICKS_A_SECOND)))
    }
}
