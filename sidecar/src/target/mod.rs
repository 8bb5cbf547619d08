//! Processes, their threads and namespaces, launching, and opening a file as the target sees it.

pub mod cgroup;
pub mod find;
mod identity;
pub mod launch;
mod maps;
mod memory;
mod process;
mod root;

pub use identity::{as_user, in_namespace};
pub use maps::Mapping;
pub use memory::{Memory, ProcessMemory};
pub use process::{Process, Status};
pub use root::Root;

pub type Pid = i32;

/// Nanoseconds of `CLOCK_MONOTONIC`, the clock of every sample.
pub fn now() -> u64 {
    let time = nix::time::clock_gettime(nix::time::ClockId::CLOCK_MONOTONIC);
    time.map_or(0, |time| std::time::Duration::from(time).as_nanos() as u64)
}

pub const MILLISECOND: u64 = 1_000_000;
pub const SECOND: u64 = 1_000_000_000;

/// A number under `/proc/sys/kernel`.
pub fn kernel_setting(name: &str) -> Option<i64> {
    std::fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok()
}

/// Raises the soft limit on descriptors to the hard one, and returns it.
pub fn raise_descriptor_limit() -> u64 {
    use nix::sys::resource::{Resource, getrlimit, setrlimit};
    let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) else { return 1024 };
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard)
}
