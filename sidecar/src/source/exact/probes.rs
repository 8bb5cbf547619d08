//! The program for uprobes and kprobes, as probe.h has it.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use aya::maps::{Array, HashMap, MapData, PerCpuArray};
use aya::programs::ProgramFd;
use rustc_hash::FxHashSet;

use crate::core::model::{Pid, Timestamp};

const BPF_LINK_CREATE: i64 = 28;
const BPF_PERF_EVENT: u32 = 41;

/// What the program does at a probe. Arguments are counted from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Action {
    pub is_sampled: bool,
    /// A call weighs the product of these two, or with neither 1.
    pub size: Option<u8>,
    pub count: Option<u8>,
    /// The first argument is a block that ends.
    pub frees: bool,
    /// The first argument is where the function puts the block that it has made.
    pub stores: bool,
    /// With a first argument of 0, it leaves the work to another function that is probed.
    pub skips_null: bool,
    /// The blocks of its samples are followed, by a probe on its return.
    pub follows: bool,
    pub is_return: bool,
    pub is_in_kernel: bool,
}

impl Action {
    fn cookie(self, pid: Pid, source: u16) -> u64 {
        let argument = |index: Option<u8>| index.map_or(0, |index| u64::from(index) + 1);
        let flags = [
            self.is_sampled,
            self.frees,
            self.stores,
            self.skips_null,
            self.follows,
            self.is_return,
            self.is_in_kernel,
        ];
        let flags = flags.iter().rev().fold(0, |all, flag| all << 1 | u64::from(*flag));
        pid as u64 | u64::from(source) << 22 | argument(self.size) << 32 | argument(self.count) << 34 | flags << 36
    }
}

pub struct ProbeProgram {
    pub program: ProgramFd,
    /// `struct settings`, `struct tally` and `struct block`.
    pub settings: Array<MapData, [u64; 2]>,
    pub tallies: PerCpuArray<MapData, [u64; 2]>,
    pub blocks: HashMap<MapData, [u64; 2], u64>,
}

/// The start of `link_create` in `union bpf_attr`.
#[repr(C)]
struct LinkRequest {
    program: i32,
    event: i32,
    kind: u32,
    flags: u32,
    cookie: u64,
}

impl ProbeProgram {
    /// The program runs for as long as the result is kept. aya would open the event itself, by a path.
    pub fn attach(&self, event: BorrowedFd<'_>, action: Action, pid: Pid, source: u16) -> io::Result<OwnedFd> {
        let request = LinkRequest {
            program: self.program.as_fd().as_raw_fd(),
            event: event.as_raw_fd(),
            kind: BPF_PERF_EVENT,
            flags: 0,
            cookie: action.cookie(pid, source),
        };
        // SAFETY: the request has the stated size, and a result that is not negative is a new descriptor.
        unsafe {
            match libc::syscall(libc::SYS_bpf, BPF_LINK_CREATE, &request, size_of::<LinkRequest>()) {
                ..0 => Err(io::Error::last_os_error()),
                link => Ok(OwnedFd::from_raw_fd(link as i32)),
            }
        }
    }

    pub fn set_period(&mut self, source: u16, period: u64, stack_limit: u32) {
        let namespace = std::fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino());
        // It fails only for an index past the end.
        let _ = self.settings.set(source.into(), [period, namespace | u64::from(stack_limit) << 32], 0);
    }

    /// It never goes back.
    pub fn calls(&self, source: u16) -> u64 {
        self.tallies.get(&source.into(), 0).map_or(0, |by_cpu| by_cpu.iter().map(|[calls, _]| calls).sum())
    }

    /// Those since each CPU's last sample. They go to its next one, if there is any.
    pub fn unsampled_calls(&self, source: u16) -> u64 {
        self.tallies.get(&source.into(), 0).map_or(0, |by_cpu| by_cpu.iter().map(|[_, unsampled]| unsampled).sum())
    }

    /// The processes and times of the samples whose blocks have not been freed. `None` if frees keep disturbing the
    /// search: the kernel starts it anew when its last key has gone (`htab_map_get_next_key`).
    pub fn live_samples(&self) -> Option<FxHashSet<(Pid, Timestamp)>> {
        const MAX_STEPS: usize = 1 << 18;
        let mut live = FxHashSet::default();
        for (step, ([pid, _], time)) in self.blocks.iter().flatten().enumerate() {
            live.insert((pid as Pid, Timestamp::from_nanos(time)));
            if step == MAX_STEPS {
                return None;
            }
        }
        Some(live)
    }

    /// Makes room, once a process's blocks are of no more interest.
    pub fn forget(&mut self, pid: Pid) {
        let own: Vec<[u64; 2]> = self.blocks.keys().flatten().filter(|[owner, _]| *owner == pid as u64).collect();
        for key in own {
            // It fails only for a key that is not there.
            let _ = self.blocks.remove(&key);
        }
    }
}
