//! What the user can ask of the recording of a JVM.

use anyhow::Result;

use crate::core::advice::refuse;
use crate::core::runtime::OwnSettings;
use crate::core::source::Probes;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Engine {
    /// vm under exact capture; otherwise asgct for one JVM, and vm for the rest or where the agent cannot be had
    #[default]
    Auto,
    /// The agent calls AsyncGetCallTrace: any depth, and works without perf events
    Asgct,
    /// Stacks are walked from outside: nothing is loaded, and it costs the least
    Vm,
}

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub engine: Engine,
    /// The Java frames that the agent takes.
    pub max_depth: Option<u16>,
    /// Whether the tiers of frames are wanted, which `AsyncGetCallTrace` does not tell.
    pub tiers: bool,
    /// Whether methods are named with the types of their parameters.
    pub signatures: bool,
    /// Whether the target's own agent has started us. It waits for a connection, at its start and at its exit.
    pub is_started_by_agent: bool,
}

impl OwnSettings for Settings {
    fn boxed(&self) -> Box<dyn OwnSettings> {
        Box::new(self.clone())
    }

    fn check(&self, probes: &Probes) -> Result<()> {
        if probes.need_runtime() && self.engine == Engine::Vm {
            refuse!(
                "-e alloc and -e lock need the agent, which `--java vm` rules out",
                "leave --java out; or use -e offcpu or -e page-faults"
            );
        }
        Ok(())
    }
}
