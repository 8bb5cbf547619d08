//! V8, as Node embeds it. What needs nothing of the sidecar's stands in the crate `node-support`.

mod ask;
mod detect;
mod instance;
mod launch;
mod names;
mod sources;

use anyhow::Result;

pub use self::instance::V8Instance;
use super::{Host, Instance, Runtime};
use crate::core::model::Frame;
use crate::core::process::Process;
use crate::core::process::launch::Launch;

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

    fn parse_jit_name(&self, name: &str) -> Option<Frame> {
        names::from_perf_map(name, |_| None)
    }
}
