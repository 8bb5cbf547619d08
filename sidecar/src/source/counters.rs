//! An event that is only counted, on some processes and all that they start.

use perf_event::{Counter, ReadFormat};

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

pub struct Counters(Vec<Counter>);

impl Counters {
    /// With `from_exec` it counts from each process's next `exec`.
    pub fn open(event: &PerfEvent, processes: &[Process], from_exec: bool) -> Result<Self, Advice> {
        let mut builder = perf::builder(event);
        builder
            .inherit(true)
            .enabled(!from_exec)
            .enable_on_exec(from_exec)
            .read_format(ReadFormat::TOTAL_TIME_ENABLED | ReadFormat::TOTAL_TIME_RUNNING);
        let opened = processes.iter().flat_map(|process| process.threads()).map(|tid| builder.observe_pid(tid).build());
        let of_living =
            opened.filter(|opened| !opened.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::ESRCH)));
        of_living.collect::<Result<_, _>>().map(Self).map_err(|error| perf::explain(event, &error))
    }

    pub fn read(mut self) -> Reading {
        let read = self.0.iter_mut().filter_map(|counter| counter.read_count_and_time().ok());
        let [count, enabled, running] = read
            .fold([0; 3], |sums, one| [sums[0] + one.count, sums[1] + one.time_enabled, sums[2] + one.time_running]);
        let share = if running == 0 || running >= enabled { 1.0 } else { running as f64 / enabled as f64 };
        Reading { count: (count as f64 / share) as u64, share }
    }
}
