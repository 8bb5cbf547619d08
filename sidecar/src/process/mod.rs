//! Processes: finding and launching them, and a view of each, live or recorded, for the later stages.

pub mod cgroup;
pub mod core_file;
pub mod find;
mod identity;
mod kernel;
pub mod launch;
mod live;
mod maps;
mod memory;
mod proc;
mod recorded;
mod root;
mod view;

pub use identity::{as_user, in_namespace};
pub use kernel::{Release, kernel_setting, page_size};
pub use live::{LiveProcess, ThisMachine};
pub use memory::ProcessMemory;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
pub use proc::{Process, Status};
pub use recorded::RecordedMachine;
pub use root::Root;
pub use view::{FileOrigin, Jitdump, Machine, PerfMap, ProcessView, perf_map_path};

/// Raises the soft limit on descriptors to the hard one, and returns it.
pub fn raise_descriptor_limit() -> u64 {
    let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) else { return 1024 };
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard)
}
