//! All that is particular to HotSpot.
//!
//! HotSpot runs Java in an interpreter that it generates at its start, and in methods that two compilers, C1 and C2,
//! add to its *code cache*. None of that code has unwind tables or keeps a frame pointer throughout. But the VM
//! describes its own structures in exported tables ([`structs`]), so that from outside one can find the *blob* of
//! code at an address, its frame's size, and which methods are inlined at each pc ([`code`]). [`walker`] walks a
//! stack with that. The other way in is the [`agent`], which [`attach`] and [`deliver`] bring into a running VM.
//! [`driver`] chooses between the two.

pub mod agent;
pub mod attach;
mod blob;
mod calls;
mod classes;
mod code;
mod counters;
pub mod deliver;
mod driver;
mod expiry;
mod flags;
mod frame;
mod heap;
mod instance;
pub mod launch;
mod layout;
pub mod locks;
mod methods;
pub mod names;
mod places;
mod remedies;
mod safepoints;
mod settings;
mod shapes;
mod stream;
mod structs;
mod switches;
mod symbols;
mod threads;
pub(super) mod virtual_threads;
mod vm;
mod walker;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;

pub use self::driver::agent_of;
pub use self::instance::HotSpotInstance;
pub use self::remedies::Remedies;
pub use self::settings::{Engine, Settings};
pub use self::vm::Jvm;
use super::bundle::{AGENT, AGENT_NAME};
use super::{Driver, Host, Instance, Runtime};
use crate::core::model::{Frame, Mapping, Preferences};
use crate::core::process::Process;
use crate::core::process::core_file::CoreProcess;
use crate::core::process::launch::Launch;
use crate::core::source::{HaltProbes, Probes, Scope, Source, Timed};

const LIBRARY: &str = "libjvm.so";
/// The engines, as the summary calls them.
const WALKER_ENGINE: &str = "vm";
const AGENT_ENGINE: &str = "asgct";

pub struct HotSpot;

impl Runtime for HotSpot {
    fn name(&self) -> &'static str {
        "Java"
    }

    fn detect(&self, host: &Host<'_>) -> Option<Box<dyn Instance>> {
        host.process.memory()?;
        Some(Box::new(HotSpotInstance::detect(host)?))
    }

    fn is_command(&self, command: &Launch) -> bool {
        launch::is_java(command)
    }

    fn prepare(&self, command: &mut Launch) -> Result<()> {
        launch::for_walker(command)
    }

    fn parse_jit_name(&self, name: &str) -> Option<Frame> {
        names::from_perf_map(name)
    }

    /// An attach deletes the agent's file, and only root can still open it.
    fn own_library(&self, mapping: &Mapping) -> Option<&'static [u8]> {
        mapping.original_path().ends_with(AGENT_NAME).then_some(AGENT)
    }

    fn dump_tasks(&self, process: Process, take: &mut dyn FnMut(Timed)) {
        virtual_threads::dump(process, take);
    }

    fn dump_tasks_of_core(&self, core: &CoreProcess, take: &mut dyn FnMut(Timed)) {
        virtual_threads::dump_core(core, take);
    }

    fn has_halts(&self, process: Process, _: &HaltProbes) -> bool {
        Jvm::is_in(process)
    }

    fn watch_halts(
        &self,
        probes: HaltProbes,
        scope: &Scope,
        has_found: &Arc<AtomicBool>,
    ) -> Result<Option<Box<dyn Source>>> {
        Ok(Some(Box::new(safepoints::Safepoints::open(probes, scope, has_found.clone())?)))
    }

    fn collectors(&self) -> &'static [&'static str] {
        &[
            "VM_G1",
            "VM_Parallel",
            "VM_Serial",
            "VM_GenCollect",
            "G1EvacuateRegions",
            "G1ParTask",
            "G1FullGC",
            "G1BatchedTask",
            "GCTaskThread::run",
            "ScavengeRootsTask",
            "MarkFromRootsTask",
            "PSParallelCompact",
            "ParNewGenTask",
        ]
    }

    fn driver(&self, probes: &Probes, settings: &super::Settings, preferences: Preferences) -> Option<Box<dyn Driver>> {
        Some(Box::new(driver::JvmDriver::new(probes.clone(), settings.get(), preferences)))
    }
}
