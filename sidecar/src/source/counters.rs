//! An event that is only counted, on some processes and all that they start.

use perf_event::{Counter, ReadFormat};

use super::cpus::CoreKinds;
use super::perf;
use super::perf_event::PerfEvent;
use crate::core::advice::Advice;
use crate::core::process::Process;

#[derive(Clone, Copy, Debug)]
pub struct Reading {
    /// Scaled up to the whole time.
    pub count: u64,
    /// The share of the time for which it had a hardware counter.
    pub share: f64,
}

/// For each kind of core, one on each thread.
pub struct Counters(Vec<Vec<Counter>>);

fn open_on_threads(event: &PerfEvent, processes: &[Process], from_exec: bool) -> Result<Vec<Counter>, Advice> {
    let mut builder = perf::builder(event);
    builder
        .inherit(true)
        .enabled(!from_exec)
        .enable_on_exec(from_exec)
        .read_format(ReadFormat::TOTAL_TIME_ENABLED | ReadFormat::TOTAL_TIME_RUNNING);
    let opened = processes.iter().flat_map(|process| process.threads()).map(|tid| builder.observe_pid(tid).build());
    let of_living =
        opened.filter(|opened| !opened.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::ESRCH)));
    of_living.collect::<Result<_, _>>().map_err(|error| perf::explain(event, &error))
}

impl Counters {
    /// With `from_exec` it counts from each process's next `exec`.
    pub fn open(event: &PerfEvent, processes: &[Process], from_exec: bool) -> Result<Self, Advice> {
        let kinds = CoreKinds::here().all_of(event);
        kinds.iter().map(|event| open_on_threads(event, processes, from_exec)).collect::<Result<_, _>>().map(Self)
    }

    /// The counters of all kinds are enabled for the same time, and run only while a thread is on a core of their own.
    pub fn read(self) -> Reading {
        let (mut count, mut enabled, mut running) = (0, 0, 0);
        for mut kind in self.0 {
            let readings: Vec<_> = kind.iter_mut().filter_map(|counter| counter.read_count_and_time().ok()).collect();
            count += readings.iter().map(|reading| reading.count).sum::<u64>();
            running += readings.iter().map(|reading| reading.time_running).sum::<u64>();
            enabled = readings.iter().map(|reading| reading.time_enabled).sum::<u64>().max(enabled);
        }
        let share = if running == 0 || running >= enabled { 1.0 } else { running as f64 / enabled as f64 };
        Reading { count: (count as f64 / share) as u64, share }
    }
}
