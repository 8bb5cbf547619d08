//! All that a plan needs to know of the machine.

use anyhow::Result;

use crate::core::advice::Advice;
use crate::core::process::kernel_setting;
use crate::core::source::exact::{Exact, Programs};
use crate::core::source::function_probes;
use crate::core::source::perf::{self, Access};
use crate::core::source::perf_event::PerfEvent;

pub trait Host {
    fn access(&self) -> Access;

    /// In samples a second.
    fn max_sample_rate(&self) -> Option<u64>;

    /// `others` are further names to suggest for one that is unknown.
    fn event(&self, name: &str, others: &[&str]) -> Result<PerfEvent>;

    /// Refuses an event that the kernel would not sample.
    fn check(&self, event: &PerfEvent) -> Result<(), Advice>;

    /// Refuses a host that has no uprobes, or no kprobes.
    fn check_probes(&self, is_in_kernel: bool) -> Result<(), Advice> {
        function_probes::check(is_in_kernel)
    }

    /// For so many samples a second on each CPU.
    fn exact_capture(&self, hertz: u64, stack_limit: u32, programs: Programs) -> Result<Exact, Advice>;
}

pub struct ThisHost;

impl Host for ThisHost {
    fn access(&self) -> Access {
        Access::probe()
    }

    fn max_sample_rate(&self) -> Option<u64> {
        kernel_setting("perf_event_max_sample_rate").map(|most| most.max(1) as u64)
    }

    fn event(&self, name: &str, others: &[&str]) -> Result<PerfEvent> {
        PerfEvent::parse(name, others)
    }

    fn check(&self, event: &PerfEvent) -> Result<(), Advice> {
        perf::check(event, true)
    }

    fn exact_capture(&self, hertz: u64, stack_limit: u32, programs: Programs) -> Result<Exact, Advice> {
        Exact::load_programs(hertz.saturating_mul(perf::online_cpus().len() as u64), stack_limit, programs)
    }
}
