//! How long a probe holds its caller. A uprobe takes two traps, whose cost differs tenfold between machines, so one is
//! tried on a function of our own.

use std::hint::black_box;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use super::site::{close_all, open_event};
use crate::core::process::Process;

/// It is a call from the function's first instruction, and no trap.
pub const OF_KPROBE: Duration = Duration::from_micros(1);
/// That of a virtual machine, for when the trial fails.
const ASSUMED: Duration = Duration::from_micros(20);
const TRIALS: usize = 101;

/// The kernel emulates a push or a jump, and has to step through the store that this begins with.
#[inline(never)]
extern "C" fn probed(value: usize) -> usize {
    black_box(value)
}

fn measure() -> Option<Duration> {
    let function: extern "C" fn(usize) -> usize = black_box(probed);
    let address = function as usize as u64;
    let code = Process::current().mappings().ok()?.into_iter().find(|mapping| mapping.range.contains(&address))?;
    let offset = address - code.range.start + code.offset;
    let mut event = open_event("/proc/self/exe", offset, Default::default(), 0).ok()?;
    event.enable().ok()?;
    let mut times = [Duration::ZERO; TRIALS];
    for time in &mut times {
        let start = Instant::now();
        function(0);
        *time = start.elapsed();
    }
    close_all([event]);
    times.sort();
    Some(times[TRIALS / 2].max(OF_KPROBE))
}

pub fn of_uprobe() -> Duration {
    static COST: OnceLock<Duration> = OnceLock::new();
    *COST.get_or_init(|| measure().unwrap_or(ASSUMED))
}
