//! V8, as Node embeds it. What needs nothing of the sidecar's stands in the crate `node-support`.

mod ages;
mod allocations;
mod ask;
mod detect;
mod event_loops;
mod heap_profile;
mod instance;
mod launch;
pub(super) mod names;
pub(super) mod sources;
mod turns;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;

pub use self::instance::V8Instance;
use super::{Host, Instance, Runtime};
use crate::core::model::{Frame, Preferences};
use crate::core::process::Process;
use crate::core::process::launch::Launch;
use crate::core::source::{AllocationProbe, HaltProbes, Scope, Source};

pub struct V8;

impl Runtime for V8 {
    fn name(&self) -> &'static str {
        "Node"
    }

    fn detect(&self, host: &Host<'_>) -> Option<Box<dyn Instance>> {
        host.process.memory()?;
        Some(Box::new(V8Instance::detect(host)?))
    }

    fn is_command(&self, command: &Launch) -> bool {
        launch::is_node(command)
    }

    fn prepare(&self, command: &mut Launch) -> Result<()> {
        launch::prepare(command)
    }

    fn tend(&self, command: Process) {
        for member in command.family() {
            launch::trim_our_map(member);
        }
    }

    fn samples_allocations_of(&self, command: &Launch) -> bool {
        launch::is_node(command) || launch::is_node_script(command)
    }

    fn open_allocations(
        &self,
        command: &mut Launch,
        probe: AllocationProbe,
        preferences: Preferences,
    ) -> Result<Option<Box<dyn Source>>> {
        Ok(Some(Box::new(allocations::Allocations::open(command, probe, preferences)?)))
    }

    fn cure_for_allocations(&self, process: Process) -> Option<&'static str> {
        launch::runs_node(process).then_some(
            "start it with `stackweave record -e alloc -- node ...`; or send it SIGUSR1, which opens its inspector, and use \
             the allocation sampling of Chrome's DevTools",
        )
    }

    fn has_halts(&self, process: Process, probes: &HaltProbes) -> bool {
        probes.stalls.is_some() && launch::runs_node(process)
    }

    fn watch_halts(
        &self,
        probes: HaltProbes,
        scope: &Scope,
        has_found: &Arc<AtomicBool>,
    ) -> Result<Option<Box<dyn Source>>> {
        let Some(stalls) = probes.stalls else { return Ok(None) };
        Ok(Some(Box::new(event_loops::EventLoops::open(probes, stalls, scope, has_found.clone())?)))
    }

    fn collectors(&self) -> &'static [&'static str] {
        &["v8::internal::Heap::CollectGarbage", "v8::internal::Heap::PerformGarbageCollection"]
    }

    fn parse_jit_name(&self, name: &str) -> Option<Frame> {
        names::from_perf_map(name, |_| None)
    }
}
