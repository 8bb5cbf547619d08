//! A ring for each CPU, as large as its events need and as the limit on locked memory allows.

use std::io;
use std::ops::Range;

use anyhow::Result;
use perf_event::Counter;

use super::event::PerfEvent;
use super::ring::PerfRing;
use super::{Rate, Request, perf};
use crate::advice::{Advice, Right};
use crate::target::{MILLISECOND, SECOND};

/// A ring holds the samples of this long, so that a late drain loses none.
const SLACK: u64 = 50 * MILLISECOND;
const RING_SIZES: Range<usize> = 1 << 17..32 << 20;
const ALL_RINGS: usize = 128 << 20;

/// Each CPU, with an idle event that owns its ring.
pub type CpuRings = Vec<(usize, Counter, PerfRing)>;

fn map_sized(cpus: &[usize], size: usize) -> io::Result<CpuRings> {
    let map = |&cpu: &usize| {
        let owner = perf::builder(&PerfEvent::dummy()).one_cpu(cpu).wakeup_watermark(size / 4).build()?;
        PerfRing::map(&owner, size).map(|ring| (cpu, owner, ring))
    };
    cpus.iter().map(map).collect()
}

/// Locked memory that is kept from earlier sources for a later one, until it is dropped.
pub struct Reservation(#[expect(dead_code, reason = "it holds the memory")] Option<CpuRings>);

impl Reservation {
    pub fn for_one_source() -> Self {
        Self(map_sized(&perf::online_cpus(), RING_SIZES.start).ok())
    }
}

/// With a note if they are much smaller than they should be.
pub fn map(request: &Request) -> Result<(CpuRings, Option<Advice>)> {
    let cpus = perf::online_cpus();
    let hertz = match request.rate {
        _ if request.is_spare && Right::LockMemory.way().is_some() => 500,
        _ if request.is_spare => 1000,
        Rate::Period(period) if request.event.is_clock() => (SECOND / period).max(1000),
        Rate::Frequency(hertz) => hertz.max(1000),
        // Counted events come in bursts.
        _ => 10_000,
    };
    let bytes = (hertz * SLACK / SECOND) as usize * (request.stack_size as usize + 8);
    let wanted = 1 << (bytes * 3 / 2).min(ALL_RINGS / cpus.len()).clamp(RING_SIZES.start * 8, RING_SIZES.end).ilog2();
    let cure = || Right::LockMemory.or(&["raise the limit on locked memory (`ulimit -l`)"]);
    let mut size = wanted;
    let rings = loop {
        match map_sized(&cpus, size) {
            Ok(rings) => break rings,
            Err(error) if !matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOMEM)) => {
                Err(perf::explain(&request.event, &error))?
            }
            Err(_) if size > RING_SIZES.start => size /= 2,
            Err(error) => Err(Advice::new(format!("cannot map a ring for samples: {error}"), cure()))?,
        }
    };
    let cause = format!("the limit on locked memory allows rings of only {} KB, so samples may be lost", size >> 10);
    Ok((rings, (size * 8 < wanted).then(|| Advice::new(cause, cure()))))
}
