//! What the hooks on a process's allocator and the sidecar have in common. Each process has one file in memory:
//!
//! ```text
//! | Shared: flags, the ask, and the sampled blocks that have not been freed | ring of Records |
//! ```
//!
//! A free only clears its block's slot, and the sidecar looks at that. So no free is lost to a full ring or a crash.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;

use memmap2::{MmapOptions, MmapRaw};
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::record::REGISTERS;
use crate::ring::{self, Ring};

/// For a launched command: the sidecar's socket, a [`Greeting`]'s numbers and [`seccomp_filters`], with `:` between them.
pub const VARIABLE: &str = "STACKWEAVE_NATIVEMEM";
/// A runtime passes this to `dlopen` when the program has ended, before it frees all that the program has kept.
pub const ENDING: &std::ffi::CStr = c"/stackweave/ending";

pub const MAX_STEPS: usize = 256;
pub const BUCKETS: usize = 1 << 15;
pub const SLOTS_IN_A_BUCKET: usize = 8;
/// A slot has a block's address in these bits, and a serial number above.
pub const ADDRESS_MASK: u64 = (1 << 48) - 1;

const RING_SIZE: usize = 4 << 20;
const SHARED_SIZE: usize = size_of::<Shared>().next_multiple_of(64 << 10);
const FILE_SIZE: usize = SHARED_SIZE + ring::HEADER + RING_SIZE;
const SEALS: i32 = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;

/// What a function does with its arguments, which are counted from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// It returns a block whose size is the argument `size`, times the argument `count` if there is one.
    Allocate {
        size: usize,
        count: Option<usize>,
    },
    /// The same, in the place of the block in its first argument.
    Resize {
        size: usize,
        count: Option<usize>,
    },
    /// As `posix_memalign`.
    Store,
    Free,
    Map,
    Remap,
    Unmap,
}

impl Effect {
    pub fn is_on_mappings(self) -> bool {
        matches!(self, Self::Map | Self::Remap | Self::Unmap)
    }
}

pub struct Function {
    pub symbol: &'static std::ffi::CStr,
    pub effect: Effect,
    /// Whether glibc's or libstdc++'s own calls another function of this table. Then only an allocator's is hooked.
    pub is_wrapper: bool,
}

const fn plain(symbol: &'static std::ffi::CStr, effect: Effect) -> Function {
    Function { symbol, effect, is_wrapper: false }
}

const fn wrapper(symbol: &'static std::ffi::CStr, effect: Effect) -> Function {
    Function { symbol, effect, is_wrapper: true }
}

const OF_FIRST: Effect = Effect::Allocate { size: 0, count: None };
const OF_SECOND: Effect = Effect::Allocate { size: 1, count: None };
const RESIZE: Effect = Effect::Resize { size: 1, count: None };

/// `malloc` is the first.
pub const FUNCTIONS: [Function; 41] = [
    plain(c"malloc", OF_FIRST),
    plain(c"calloc", Effect::Allocate { size: 1, count: Some(0) }),
    plain(c"realloc", RESIZE),
    plain(c"free", Effect::Free),
    plain(c"posix_memalign", Effect::Store),
    plain(c"aligned_alloc", OF_SECOND),
    plain(c"memalign", OF_SECOND),
    plain(c"valloc", OF_FIRST),
    plain(c"pvalloc", OF_FIRST),
    plain(c"mmap", Effect::Map),
    plain(c"mmap64", Effect::Map),
    plain(c"mremap", Effect::Remap),
    plain(c"munmap", Effect::Unmap),
    plain(c"free_sized", Effect::Free),
    plain(c"free_aligned_sized", Effect::Free),
    wrapper(c"reallocarray", Effect::Resize { size: 2, count: Some(1) }),
    wrapper(c"mallocx", OF_FIRST),
    wrapper(c"rallocx", RESIZE),
    wrapper(c"dallocx", Effect::Free),
    wrapper(c"sdallocx", Effect::Free),
    wrapper(c"tc_free", Effect::Free),
    wrapper(c"_Znwm", OF_FIRST),
    wrapper(c"_Znam", OF_FIRST),
    wrapper(c"_ZnwmRKSt9nothrow_t", OF_FIRST),
    wrapper(c"_ZnamRKSt9nothrow_t", OF_FIRST),
    wrapper(c"_ZnwmSt11align_val_t", OF_FIRST),
    wrapper(c"_ZnamSt11align_val_t", OF_FIRST),
    wrapper(c"_ZnwmSt11align_val_tRKSt9nothrow_t", OF_FIRST),
    wrapper(c"_ZnamSt11align_val_tRKSt9nothrow_t", OF_FIRST),
    wrapper(c"_ZdlPv", Effect::Free),
    wrapper(c"_ZdaPv", Effect::Free),
    wrapper(c"_ZdlPvm", Effect::Free),
    wrapper(c"_ZdaPvm", Effect::Free),
    wrapper(c"_ZdlPvRKSt9nothrow_t", Effect::Free),
    wrapper(c"_ZdaPvRKSt9nothrow_t", Effect::Free),
    wrapper(c"_ZdlPvSt11align_val_t", Effect::Free),
    wrapper(c"_ZdaPvSt11align_val_t", Effect::Free),
    wrapper(c"_ZdlPvmSt11align_val_t", Effect::Free),
    wrapper(c"_ZdaPvmSt11align_val_t", Effect::Free),
    wrapper(c"_ZdlPvSt11align_val_tRKSt9nothrow_t", Effect::Free),
    wrapper(c"_ZdaPvSt11align_val_tRKSt9nothrow_t", Effect::Free),
];

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Settings {
    /// The mean number of bytes between samples.
    pub interval: u64,
    /// A busy thread's interval may grow to this.
    pub longest_interval: u64,
    /// Not 0 if frees are followed.
    pub follows_frees: u64,
}

/// The one message of a launched process. It comes with the descriptor of its [`Channel`].
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Greeting {
    pub secret: u64,
    pub settings: Settings,
}

/// Either side may write anything to it.
#[repr(C)]
pub struct Shared {
    /// The sidecar keeps changing it. Hooks that find it still for long take themselves out.
    pub heartbeat: AtomicU64,
    /// From the sidecar: the recording has ended.
    pub is_over: AtomicU64,
    /// From the sidecar: it has dealt with all up to [`EXITING`].
    pub may_exit: AtomicU64,
    /// From the hooks: they have taken themselves out, so frees are no longer seen.
    pub has_quit: AtomicU64,
    /// Sampled blocks whose addresses the allocator has given out again, with no free in between.
    pub unseen_frees: AtomicU64,
    /// [`UNMAPPED`] records for which the ring had no room.
    pub lost_unmaps: AtomicU64,
    /// Libraries that call another allocator than the process's, or whose calls another tool has hooked.
    pub foreign_libraries: AtomicU64,
    /// Not 0 if the allocator is a part of the program, whose calls of it cannot be hooked.
    pub has_builtin_allocator: AtomicU64,
    /// Not 0 after a `dlopen` whose library has yet to be hooked.
    pub has_unhooked_load: AtomicU64,
    pub longest_interval: AtomicU64,
    pub ask_length: AtomicU64,
    /// Each is a [`Step`](crate::ask::Step).
    pub ask: [[AtomicU64; 2]; MAX_STEPS],
    pub buckets: [Bucket; BUCKETS],
}

#[repr(C, align(64))]
pub struct Bucket(pub [AtomicU64; SLOTS_IN_A_BUCKET]);

/// The kinds of records. A lower number is the index in [`FUNCTIONS`] of a call that was sampled.
pub const UNMAPPED: u32 = 100;
/// The process waits for [`Shared::may_exit`].
pub const EXITING: u32 = 101;
/// A library has been unloaded.
pub const UNLOADED: u32 = 102;

/// It is followed by the answers to the ask, and then by the stack from its pointer up.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Record {
    pub kind: u32,
    /// In the process's pid namespace.
    pub tid: u32,
    /// Nanoseconds of `CLOCK_MONOTONIC`.
    pub time: u64,
    pub address: u64,
    pub size: u64,
    /// The bytes that it stands for.
    pub weight: u64,
    /// The block lives while the slot of this index, counted through all buckets, has `slot_value`.
    pub slot: u64,
    pub slot_value: u64,
    /// The start and the end of the hooks' own library.
    pub own_code: [u64; 2],
    pub answers_length: u64,
    /// The bytes from the stack pointer to the stack's end, or 0 if that is unknown.
    pub used_stack: u64,
    /// Only those that a call preserves are right, with the stack pointer and the pc.
    pub registers: [u64; REGISTERS],
}

/// How many seccomp filters this process has. Before Linux 5.9, only whether it has any. It allocates nothing.
pub fn seccomp_filters() -> Option<u64> {
    let mut status = [0; 4096];
    let length = io::Read::read(&mut File::open("/proc/self/status").ok()?, &mut status).ok()?;
    let mut lines = status.get(..length)?.rsplit(|byte| *byte == b'\n');
    let line = lines.find(|line| line.starts_with(b"Seccomp"))?;
    str::from_utf8(line).ok()?.rsplit('\t').next()?.parse().ok()
}

/// The mapping of a process's file, but for its ring. Nothing here allocates.
pub struct Channel(MmapRaw);

impl Channel {
    /// Neither side can shrink it under the other's mapping.
    pub fn create_file() -> io::Result<File> {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // To grow a file past this limit would raise SIGXFSZ.
        // SAFETY: the call fills the structure in.
        if unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) } != 0 || limit.rlim_cur < FILE_SIZE as u64 {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let file = crate::memfd::named(c"stackweave-nativemem")?;
        file.set_len(FILE_SIZE as u64)?;
        // SAFETY: the call takes only numbers.
        if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, SEALS) } != 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(file)
    }

    pub fn map(file: &File) -> io::Result<(Self, Ring)> {
        // SAFETY: the call takes only numbers.
        let seals = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GET_SEALS) };
        if seals < 0 || seals & SEALS != SEALS || file.metadata()?.len() != FILE_SIZE as u64 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let shared = MmapOptions::new().len(SHARED_SIZE).map_raw(file)?;
        let ring = MmapOptions::new().offset(SHARED_SIZE as u64).len(FILE_SIZE - SHARED_SIZE).map_raw(file)?;
        Ok((Self(shared), Ring::new(ring).ok_or(io::ErrorKind::InvalidData)?))
    }

    pub fn shared(&self) -> &Shared {
        // SAFETY: the mapping is aligned, large enough and cannot shrink, and any bytes are valid atomics.
        unsafe { &*self.0.as_ptr().cast() }
    }
}

impl Shared {
    pub fn slot(&self, index: u64) -> Option<&AtomicU64> {
        let index = usize::try_from(index).ok()?;
        self.buckets.get(index / SLOTS_IN_A_BUCKET)?.0.get(index % SLOTS_IN_A_BUCKET)
    }
}
