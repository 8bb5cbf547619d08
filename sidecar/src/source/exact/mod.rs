//! Exact capture: a BPF program on our own events copies the part of the stack that is in use, in place of perf's
//! copy of a fixed size. A recording has one program and one ring, whatever the number of its sources and CPUs.

mod asks;
mod load;
mod probes;
mod records;
#[cfg(test)]
mod tests;

use std::fmt;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use aya::maps::{Array, MapData, RingBuf};
use perf_event::Counter;
use rustc_hash::FxHashMap;

use self::asks::AskTable;
pub use self::load::Programs;
pub use self::probes::Action;
use self::probes::ProbeProgram;
use self::records::Assembler;
pub use self::records::Captured;
use super::{Sleep, perf};
use crate::core::advice::Advice;
use crate::core::model::{Ask, Asks, Pid};

/// The most that is copied of a stack.
pub const MAX_STACK: u32 = 1 << 20;
/// As in capture.bpf.c.
const MAX_SOURCES: u16 = 1024;

const MIN_RING: u64 = 4 << 20;
const MAX_RING: u64 = 32 << 20;
/// The ring holds the samples of a tenth of a second, at this size each. A CPU quota can stop the reader for that long.
const USUAL_SAMPLE: u64 = 16 << 10;
/// The reader is woken when so many bytes wait, while they are still in the processor's caches.
const BACKLOG: u64 = 1 << 20;

/// One source's samples, which any source's drain may have taken from the ring.
#[derive(Default)]
struct Inbox {
    samples: Vec<Captured>,
    /// The program's count at the last look.
    lost: u64,
}

struct Reader {
    ring: RingBuf<MapData>,
    assembler: Assembler,
    inboxes: FxHashMap<u16, Inbox>,
    lost: Array<MapData, u64>,
    alarm: Array<MapData, [u64; 2]>,
    armed_for: Option<Sleep>,
}

impl Reader {
    fn lost_by(&self, source: u16) -> u64 {
        self.lost.get(&source.into(), 0).unwrap_or(0)
    }

    /// A program that fills the ring as fast as it is read must not keep the reader here.
    fn empty_ring(&mut self) {
        let mut bytes = 0;
        while bytes < MAX_RING as usize
            && let Some(record) = self.ring.next()
        {
            bytes += record.len();
            if let Some(captured) = self.assembler.take(&record)
                && let Some(inbox) = self.inboxes.get_mut(&captured.source)
            {
                inbox.samples.push(captured);
            }
        }
    }
}

struct Shared {
    program: OwnedFd,
    waker: OwnedFd,
    stack_limit: u32,
    reader: Mutex<Reader>,
    asks: Mutex<AskTable>,
    probes: Option<Mutex<ProbeProgram>>,
}

#[derive(Clone)]
pub struct Exact(Arc<Shared>);

impl fmt::Debug for Exact {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Exact({} bytes)", self.0.stack_limit)
    }
}

fn ring_size(samples_a_second: u64) -> u32 {
    (samples_a_second / 10).saturating_mul(USUAL_SAMPLE).clamp(MIN_RING, MAX_RING).next_power_of_two() as u32
}

impl Exact {
    pub fn load(samples_a_second: u64, stack_limit: u32) -> Result<Self, Advice> {
        Self::load_programs(samples_a_second, stack_limit, Programs::ForEvents)
    }

    /// `samples_a_second` is the most that all CPUs together are likely to give.
    pub fn load_programs(samples_a_second: u64, stack_limit: u32, programs: Programs) -> Result<Self, Advice> {
        let size = ring_size(samples_a_second);
        let load::Loaded { program, ring, lost, alarm, asks, probes } = load::load(size, programs)?;
        log::info!("loaded the BPF program, with a ring of {} MB", size >> 20);
        let copy_of = |fd: BorrowedFd<'_>| fd.try_clone_to_owned().map_err(|error| Advice::of(&error.into()));
        let (program, waker) = (copy_of(program.as_fd())?, copy_of(ring.as_fd())?);
        let reader = Reader {
            ring,
            assembler: Assembler::default(),
            inboxes: FxHashMap::default(),
            lost,
            alarm,
            armed_for: None,
        };
        let stack_limit = stack_limit.min(MAX_STACK);
        Ok(Self(Arc::new(Shared {
            program,
            waker,
            stack_limit,
            reader: reader.into(),
            asks: asks.into(),
            probes: probes.map(Mutex::new),
        })))
    }

    fn reader(&self) -> MutexGuard<'_, Reader> {
        self.0.reader.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` if there are too many.
    pub fn channel(&self) -> Option<Channel> {
        let mut reader = self.reader();
        let source = (0..MAX_SOURCES).find(|source| !reader.inboxes.contains_key(source))?;
        let lost = reader.lost_by(source);
        reader.inboxes.insert(source, Inbox { lost, ..Inbox::default() });
        Some(Channel { exact: self.clone(), source })
    }
}

impl Asks for Exact {
    fn set(&mut self, pid: Pid, thread: Option<Pid>, asks: &[Ask]) -> bool {
        self.0.asks.lock().unwrap_or_else(PoisonError::into_inner).set(pid, thread, asks)
    }

    fn clear(&mut self, pid: Pid) {
        self.0.asks.lock().unwrap_or_else(PoisonError::into_inner).clear(pid);
    }
}

/// What one source has got since it last looked.
#[derive(Default)]
pub struct Delivery {
    pub samples: Vec<Captured>,
    pub lost: u64,
}

/// One source's share of the program and its ring.
pub struct Channel {
    exact: Exact,
    source: u16,
}

impl Channel {
    /// The `struct tag` for the source's events.
    pub fn tag(&self, wants_user_chain: bool) -> u64 {
        u64::from(self.source) | u64::from(wants_user_chain) << 16 | u64::from(self.exact.0.stack_limit) << 32
    }

    /// The threads and children that inherit the event get the program with it.
    pub fn attach(&self, counter: &Counter) -> io::Result<()> {
        perf::set_program(counter, self.exact.0.program.as_fd())
    }

    /// `None` unless the program for probes is loaded.
    pub fn probes(&self) -> Option<MutexGuard<'_, ProbeProgram>> {
        Some(self.exact.0.probes.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn source(&self) -> u16 {
        self.source
    }

    pub fn set_probe_period(&self, period: u64) {
        if let Some(mut probes) = self.probes() {
            probes.set_period(self.source, period, self.exact.0.stack_limit);
        }
    }

    pub fn receive(&self) -> Delivery {
        let mut reader = self.exact.reader();
        reader.empty_ring();
        let lost = reader.lost_by(self.source);
        let Some(inbox) = reader.inboxes.get_mut(&self.source) else { return Delivery::default() };
        let earlier = std::mem::replace(&mut inbox.lost, lost);
        Delivery { samples: std::mem::take(&mut inbox.samples), lost: lost.saturating_sub(earlier) }
    }

    /// Whether another source's drain has left samples for this one.
    pub fn has_mail(&self) -> bool {
        self.exact.reader().inboxes.get(&self.source).is_some_and(|inbox| !inbox.samples.is_empty())
    }

    /// It is readable while the ring holds anything, so no sample from just before [`Self::arm`] is slept through.
    pub fn waker(&self) -> BorrowedFd<'_> {
        self.exact.0.waker.as_fd()
    }

    /// Tells the program which samples are worth a wake-up.
    pub fn arm(&self, sleep: Sleep) {
        let mut reader = self.exact.reader();
        let alarm = match sleep {
            Sleep::Short => [BACKLOG, 0],
            Sleep::Long => [BACKLOG, 1],
            Sleep::Indefinite => [1, 1],
        };
        if reader.armed_for != Some(sleep) && reader.alarm.set(0, alarm, 0).is_ok() {
            reader.armed_for = Some(sleep);
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.exact.reader().inboxes.remove(&self.source);
    }
}
