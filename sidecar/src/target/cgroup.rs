//! Control groups, as perf events know them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::Result;
use nix::sys::statfs::{CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC, fstatfs};

use super::Process;
use crate::advice::refuse;

/// Where the `perf_event` controller is mounted, and whether that is the unified hierarchy.
pub fn hierarchy() -> Option<(PathBuf, bool)> {
    let mounts = fs::read_to_string("/proc/self/mounts").ok()?;
    let find = |wanted: &dyn Fn(&str, &str) -> bool| {
        mounts.lines().find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
            [_, place, kind, options, ..] if wanted(kind, options) => Some(PathBuf::from(place)),
            _ => None,
        })
    };
    let own = find(&|kind, options| kind == "cgroup" && options.split(',').any(|option| option == "perf_event"));
    own.map(|place| (place, false)).or_else(|| find(&|kind, _| kind == "cgroup2").map(|place| (place, true)))
}

pub fn of(process: Process) -> Option<PathBuf> {
    let (mount, unified) = hierarchy()?;
    process.read("cgroup").ok()?.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let ours =
            if unified { controllers.is_empty() } else { controllers.split(',').any(|name| name == "perf_event") };
        ours.then(|| mount.join(path.trim_start_matches('/')))
    })
}

/// Takes a directory, or as perf does a name below the hierarchy's root.
pub fn locate(name: &Path) -> Result<PathBuf> {
    let is_cgroup = |dir: &PathBuf| {
        let kind = File::open(dir).ok().and_then(|dir| fstatfs(&dir).ok()).map(|facts| facts.filesystem_type());
        dir.is_dir() && kind.is_some_and(|kind| kind == CGROUP_SUPER_MAGIC || kind == CGROUP2_SUPER_MAGIC)
    };
    let below = hierarchy().map(|(mount, _)| mount.join(name.strip_prefix("/").unwrap_or(name)));
    let Some(dir) = [Some(name.to_owned()), below].into_iter().flatten().find(is_cgroup) else {
        let name = name.display();
        refuse!("{name} is not a cgroup", "pass a directory under /sys/fs/cgroup; /proc/PID/cgroup names a process's")
    };
    Ok(dir)
}

/// The processes in a cgroup and below it.
pub fn members(dir: &Path) -> Vec<Process> {
    let own = fs::read_to_string(dir.join("cgroup.procs")).unwrap_or_default();
    let below = fs::read_dir(dir).into_iter().flatten().flatten().filter(|entry| entry.path().is_dir());
    own.lines().flat_map(str::parse).map(Process).chain(below.flat_map(|entry| members(&entry.path()))).collect()
}

/// The bytes that are left below the tightest memory limit on a process.
pub fn memory_room(process: Process) -> Option<u64> {
    let groups = process.read("cgroup").ok()?;
    let rooms =
        groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':')).flat_map(|(controllers, path)| {
            let (mount, limit, used) = match controllers {
                "memory" => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
                _ => ("/sys/fs/cgroup", "memory.max", "memory.current"),
            };
            let levels = Path::new(path.trim_start_matches('/'))
                .ancestors()
                .filter(move |_| matches!(controllers, "" | "memory"));
            levels.filter_map(move |level| {
                let read =
                    |file| fs::read_to_string(Path::new(mount).join(level).join(file)).ok()?.trim().parse::<u64>().ok();
                Some(read(limit)?.saturating_sub(read(used)?))
            })
        });
    rooms.min()
}
