//! Control groups, as perf events know them.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use nix::sys::statfs::{CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC, fstatfs};
use procfs_core::{FromRead, MountEntry};

use super::Process;
use crate::core::advice::refuse;

fn mounts() -> Vec<MountEntry> {
    Vec::from_read(Process::current().read("mounts").unwrap_or_default().as_bytes()).unwrap_or_default()
}

/// Where the `perf_event` controller is mounted, and whether that is the unified hierarchy.
pub fn hierarchy() -> Option<(PathBuf, bool)> {
    let mounts = mounts();
    let is_own = |mount: &&MountEntry| mount.fs_vfstype == "cgroup" && mount.fs_mntops.contains_key("perf_event");
    if let Some(mount) = mounts.iter().find(is_own) {
        return Some((mount.fs_file.clone().into(), false));
    }
    let unified = mounts.into_iter().find(|mount| mount.fs_vfstype == "cgroup2")?;
    Some((unified.fs_file.into(), true))
}

/// The unified hierarchy has this number in `/proc/PID/cgroup`.
const UNIFIED: u32 = 0;

pub fn of(process: Process) -> Option<PathBuf> {
    let (mount, is_unified) = hierarchy()?;
    let group = process.cgroups().into_iter().find(|group| match is_unified {
        true => group.hierarchy == UNIFIED,
        false => group.controllers.iter().any(|name| name == "perf_event"),
    })?;
    Some(mount.join(group.pathname.trim_start_matches('/')))
}

/// Takes a directory, or as perf does a name below the hierarchy's root. Under cgroup v1 systemd has its units only in a
/// hierarchy of its own (its CGROUP_DELEGATION.md).
pub fn locate(name: &Path) -> Result<PathBuf> {
    let is_cgroup = |dir: &PathBuf| {
        let kind = File::open(dir).ok().and_then(|dir| fstatfs(&dir).ok()).map(|facts| facts.filesystem_type());
        dir.is_dir() && kind.is_some_and(|kind| kind == CGROUP_SUPER_MAGIC || kind == CGROUP2_SUPER_MAGIC)
    };
    let mut others: Vec<_> = mounts().into_iter().filter(|mount| mount.fs_vfstype.starts_with("cgroup")).collect();
    others.sort_by_key(|mount| mount.fs_mntops.get("name") != Some(&Some("systemd".into())));
    let roots =
        hierarchy().map(|(mount, _)| mount).into_iter().chain(others.into_iter().map(|mount| mount.fs_file.into()));
    let below = roots.map(|root| root.join(name.strip_prefix("/").unwrap_or(name)));
    let Some(dir) = [name.to_owned()].into_iter().chain(below).find(is_cgroup) else {
        let name = name.display();
        refuse!("{name} is not a cgroup", "pass a directory under /sys/fs/cgroup; /proc/PID/cgroup names a process's")
    };
    Ok(dir)
}

/// Whether an event can be opened on it.
pub(crate) fn takes_events(dir: &Path) -> bool {
    let device = |dir: &Path| fs::metadata(dir).ok().map(|facts| facts.dev());
    hierarchy().is_none_or(|(mount, _)| device(&mount) == device(dir))
}

/// Tells a cgroup from a later one of the same name. `None` if there is none.
pub(crate) fn identity(dir: &Path) -> Option<u64> {
    fs::metadata(dir).ok().map(|facts| facts.ino())
}

/// The processes in a cgroup and below it.
pub fn members(dir: &Path) -> Vec<Process> {
    let own = fs::read_to_string(dir.join("cgroup.procs")).unwrap_or_default();
    let below = fs::read_dir(dir).into_iter().flatten().flatten().filter(|entry| entry.path().is_dir());
    own.lines().flat_map(str::parse).map(Process).chain(below.flat_map(|entry| members(&entry.path()))).collect()
}

/// The names of a memory controller's files.
struct Controller {
    mount: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// The lines of `memory.stat` for the page cache, and for the parts of it that are in use or not yet on disk.
    cache: [&'static str; 2],
    needed_cache: [&'static str; 3],
}

const MEMORY_V1: Controller = Controller {
    mount: "/sys/fs/cgroup/memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    cache: ["total_active_file", "total_inactive_file"],
    needed_cache: ["total_mapped_file", "total_dirty", "total_writeback"],
};
const MEMORY_V2: Controller = Controller {
    mount: "/sys/fs/cgroup",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    cache: ["active_file", "inactive_file"],
    needed_cache: ["file_mapped", "file_dirty", "file_writeback"],
};

impl Controller {
    /// The page cache fills any limit in time, so what the kernel can drop of it counts as room.
    fn room(&self, dir: &Path) -> Option<u64> {
        let number = |file: &str| fs::read_to_string(dir.join(file)).ok()?.trim().parse::<u64>().ok();
        let limit = self.limits.iter().filter_map(|file| number(file)).min()?;
        let stat = fs::read_to_string(dir.join("memory.stat")).unwrap_or_default();
        let sum = |keys: &[&str]| -> u64 {
            let pairs = stat.lines().filter_map(|line| line.split_once(' '));
            pairs.filter(|(key, _)| keys.contains(key)).filter_map(|(_, bytes)| bytes.parse::<u64>().ok()).sum()
        };
        let droppable = sum(&self.cache).saturating_sub(sum(&self.needed_cache));
        Some(limit.saturating_sub(number(self.usage)?.saturating_sub(droppable)))
    }
}

/// The bytes that are left below the tightest memory limit on a process.
pub fn memory_room(process: Process) -> Option<u64> {
    let mut rooms = Vec::new();
    for group in process.cgroups() {
        let controller = if group.hierarchy == UNIFIED {
            MEMORY_V2
        } else if group.controllers.iter().any(|name| name == "memory") {
            MEMORY_V1
        } else {
            continue;
        };
        for level in Path::new(group.pathname.trim_start_matches('/')).ancestors() {
            rooms.extend(controller.room(&Path::new(controller.mount).join(level)));
        }
    }
    rooms.into_iter().min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clean_page_cache_is_room_and_no_limit_is_none() {
        let dir = tempfile::tempdir().unwrap();
        let write = |file, text: &str| fs::write(dir.path().join(file), text).unwrap();
        write("memory.max", "max\n");
        write("memory.current", "990\n");
        write("memory.stat", "anon 500\nfile_mapped 70\nfile_dirty 30\ninactive_file 300\nactive_file 100\n");
        assert_eq!(MEMORY_V2.room(dir.path()), None);
        write("memory.max", "1000\n");
        assert_eq!(MEMORY_V2.room(dir.path()), Some(310));
    }
}
