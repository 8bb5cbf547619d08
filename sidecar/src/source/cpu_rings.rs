//! A ring for each CPU, as large as its events need and as the limit on locked memory allows.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::Result;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::Pid;
use perf_event::Counter;

use super::cpus::{CoreKinds, present_cpus};
use super::perf_event::PerfEvent;
use super::ring::PerfRing;
use super::{Rate, Request, StackCopy, perf};
use crate::core::advice::{Advice, Right};

/// A ring holds the samples of this long, so that a late drain loses none.
const SLACK: Duration = Duration::from_millis(50);
const RING_SIZES: Range<usize> = 1 << 17..32 << 20;
/// The most for all of a scope's rings. Where a few CPUs have to take all bursts, each source gets more.
const ALL_RINGS: usize = 32 << 20;
const ALL_OF_FEW_RINGS: usize = 64 << 20;
const FEW_CPUS: usize = 4;
/// It leaves half of what a user may lock for each CPU beyond `ulimit -l` (`perf_event_mlock_kb`) to other recordings.
const MODEST_RING: usize = 256 << 10;
/// Under exact capture a ring holds only the records of mappings, forks and exits, and perhaps of switches.
const SIDE_BAND_RING: usize = 512 << 10;
const SWITCH_RING: usize = 2 << 20;
/// With more CPUs, they share the memory of so many.
const CPUS_WITH_FULL_RINGS: usize = 8;
const SMALLEST_EXACT_RING: usize = 32 << 10;
/// A real-time task can keep a CPU to itself for good.
const WAIT_FOR_CPU: Duration = Duration::from_millis(500);

pub struct CpuRing {
    pub cpu: usize,
    /// That of the source's event on this kind of core.
    pub config: u64,
    /// An idle event, to whose ring the others write.
    pub owner: Counter,
    pub ring: PerfRing,
}

impl CpuRing {
    /// The kernel tells of lost records only with the next one that fits (`__perf_output_begin`), and none comes once the target
    /// has left the CPU. So a thread of ours takes a new name there, and has that recorded.
    pub fn elicit_loss(&self) -> io::Result<()> {
        let (cpu, owner) = (self.cpu, perf::descriptor(&self.owner).try_clone_to_owned()?);
        let (done, outcome) = mpsc::channel();
        std::thread::Builder::new().spawn(move || done.send(rename_on(cpu, owner.as_fd())))?;
        outcome.recv_timeout(WAIT_FOR_CPU).unwrap_or(Err(io::ErrorKind::TimedOut.into()))
    }
}

fn rename_on(cpu: usize, ring_owner: BorrowedFd<'_>) -> io::Result<()> {
    let mut builder = perf::builder(&PerfEvent::dummy());
    perf::for_records(&mut builder, false);
    let event = builder.comm(true).one_cpu(cpu).enabled(true).build()?;
    perf::redirect_to(&event, ring_owner)?;
    let mut cpus = CpuSet::new();
    cpus.set(cpu)?;
    sched_setaffinity(Pid::from_raw(0), &cpus)?;
    Ok(prctl::set_name(c"losses")?)
}

/// A ring wakes its reader each time that `watermark` bytes have come.
fn map_sized(cpus: &[usize], size: usize, watermark: usize) -> io::Result<Vec<CpuRing>> {
    let mut rings = Vec::new();
    for &cpu in cpus {
        let owner = perf::builder(&PerfEvent::dummy()).one_cpu(cpu).wakeup_watermark(watermark).build()?;
        rings.push(CpuRing { cpu, config: 0, ring: PerfRing::map(&owner, size)?, owner });
    }
    Ok(rings)
}

/// Locked memory that is kept from earlier sources for a later one, until it is dropped.
pub struct Reservation(#[expect(dead_code, reason = "it holds the memory")] Option<Vec<CpuRing>>);

impl Reservation {
    pub fn for_one_source() -> Self {
        Self(map_sized(&present_cpus(), RING_SIZES.start, RING_SIZES.start).ok())
    }
}

fn exact_size(full: usize, cpus: usize) -> usize {
    1 << (full * CPUS_WITH_FULL_RINGS / cpus).clamp(SMALLEST_EXACT_RING, full).ilog2()
}

fn wanted_size(request: &Request, cpus: usize) -> usize {
    if request.exact.is_some() || request.copy == StackCopy::NONE {
        return exact_size(if request.switches { SWITCH_RING } else { SIDE_BAND_RING }, cpus);
    }
    let hertz = match request.rate {
        _ if request.is_standby && Right::LockMemory.way().is_some() => 500,
        _ if request.is_standby => 1000,
        Rate::Period(period) if request.event.is_clock() => (1_000_000_000 / period).max(1000),
        Rate::Frequency(hertz) => hertz.max(1000),
        // Counted events come in bursts.
        _ => 10_000,
    };
    let bytes = (hertz * SLACK.as_millis() as u64 / 1000) as usize * (request.copy.size as usize + 8);
    let all = if cpus <= FEW_CPUS { ALL_OF_FEW_RINGS } else { ALL_RINGS / request.sharers };
    1 << (bytes * 3 / 2).max(RING_SIZES.start * 8).min(all / cpus).clamp(MODEST_RING, RING_SIZES.end).ilog2()
}

/// With a note if they are much smaller than they should be.
pub fn map(request: &Request) -> Result<(Vec<CpuRing>, Option<Advice>)> {
    let cpus = present_cpus();
    let wanted = wanted_size(request, cpus.len());
    let cure = || Right::LockMemory.or(&["raise the limit on locked memory (`ulimit -l`)"]);
    let own_limit = getrlimit(Resource::RLIMIT_MEMLOCK).map_or(0, |(soft, _)| soft);
    let shares_allowance = Right::LockMemory.way().is_some() && own_limit < (cpus.len() * MODEST_RING) as u64;
    let modest = if request.sharers > 1 { RING_SIZES.start } else { MODEST_RING };
    let mut size = if shares_allowance { wanted.min(modest) } else { wanted };
    let mut rings = loop {
        match map_sized(&cpus, size, if request.wakes_for_each_record() { 1 } else { size / 4 }) {
            Ok(rings) => break rings,
            Err(error) if !matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOMEM)) => {
                Err(perf::explain(&request.event, &error))?
            }
            Err(_) if size > RING_SIZES.start => size /= 2,
            Err(error) => {
                let cure = format!("{}, or end this user's other recordings", cure());
                Err(Advice::new(format!("cannot map a ring for samples: {error}"), cure))?
            }
        }
    };
    let kinds = CoreKinds::here();
    for ring in &mut rings {
        ring.config = kinds.on_cpu(&request.event, ring.cpu).config[0];
    }
    log::debug!("mapped {} rings of {} KB for `{}`", cpus.len(), size >> 10, request.event.name);
    let cause = format!("the limit on locked memory allows rings of only {} KB, so samples may be lost", size >> 10);
    Ok((rings, (size * 8 < wanted).then(|| Advice::new(cause, cure()))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_cpus_share_the_memory_for_records() {
        let total = |cpus| exact_size(SIDE_BAND_RING, cpus) * cpus;
        assert_eq!([2, 16, 96, 256].map(|cpus| total(cpus) >> 20), [1, 4, 3, 8]);
    }
}
