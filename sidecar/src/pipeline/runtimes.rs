//! The runtimes that one process holds.

use crate::core::model::{Ask, Frame, Memory, Pid, Preferences, RuntimeFrame, RuntimeId, Timestamp};
use crate::core::process::ProcessView;
use crate::core::runtime::{self, Findings, Host, Instance, PerfMapUse, Runtime, Settings, Status};
use crate::core::symbol::Region;

/// In the order of their registration.
#[derive(Default)]
pub struct Runtimes {
    ids: Vec<RuntimeId>,
    instances: Vec<Box<dyn Instance>>,
}

impl Runtimes {
    /// Has each runtime that has not been found yet look at a mapped file.
    pub fn detect(
        &mut self,
        all: &[&dyn Runtime],
        process: &dyn ProcessView,
        region: &Region,
        settings: &Settings,
        preferences: Preferences,
        has_exact_capture: bool,
    ) {
        let Some((module, bias)) = &region.module else { return };
        for (runtime, id) in all.iter().zip((0..).map(RuntimeId)) {
            if let Err(position) = self.ids.binary_search(&id)
                && let Some(instance) =
                    runtime.detect(&Host { id, process, module, bias: *bias, settings, preferences, has_exact_capture })
            {
                log::info!("found {} in {}", runtime.name(), module.library.path);
                self.ids.insert(position, id);
                self.instances.insert(position, instance);
            }
        }
    }

    pub fn catch_up(&mut self, memory: &dyn Memory, time: Timestamp) {
        for instance in &mut self.instances {
            instance.catch_up(memory, time);
        }
    }

    pub fn program(&self) -> Option<&str> {
        self.instances.iter().find_map(|instance| instance.program())
    }

    pub fn any_generates_code(&self) -> bool {
        self.statuses().any(|status| status.generates_code)
    }

    pub fn iter(&self) -> impl Iterator<Item = &dyn Instance> {
        self.instances.iter().map(Box::as_ref)
    }

    pub fn instances(&mut self) -> &mut [Box<dyn Instance>] {
        &mut self.instances
    }

    pub fn statuses(&self) -> impl Iterator<Item = Status> {
        self.instances.iter().map(|instance| instance.status())
    }

    pub fn ready_engines(&self) -> impl Iterator<Item = &'static str> {
        self.statuses().filter(|status| status.is_ready).map(|status| status.engine)
    }

    pub fn asks(&self) -> impl Iterator<Item = &Ask> {
        self.instances.iter().filter_map(|instance| instance.ask())
    }

    pub fn perf_map_use(&self) -> PerfMapUse {
        if !self.any_generates_code() || self.statuses().any(|status| status.perf_map == PerfMapUse::Needed) {
            PerfMapUse::Needed
        } else if self.statuses().any(|status| status.perf_map == PerfMapUse::Ours) {
            PerfMapUse::Ours
        } else {
            PerfMapUse::Needless
        }
    }

    pub fn frame(&mut self, frame: RuntimeFrame) -> Option<Frame> {
        self.instances[self.ids.binary_search(&frame.runtime).ok()?].frame(frame)
    }

    pub fn jit_frame(&mut self, name: &str) -> Frame {
        let better = self.instances.iter_mut().find_map(|instance| instance.jit_frame(name));
        better.unwrap_or_else(|| runtime::jit_frame(name))
    }

    pub fn can_name(&self, jit_name: &str) -> bool {
        self.instances.iter().any(|instance| instance.can_name(jit_name))
    }

    pub fn thread_name(&mut self, tid: Pid, kernel_name: &str, memory: &dyn Memory) -> Option<String> {
        self.instances.iter_mut().find_map(|instance| instance.thread_name(tid, kernel_name, memory))
    }

    pub fn findings(&mut self) -> impl Iterator<Item = Findings> {
        self.instances.iter_mut().map(|instance| instance.findings())
    }

    pub fn evict(&mut self) {
        for instance in &mut self.instances {
            instance.evict();
        }
    }
}
