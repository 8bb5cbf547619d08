//! Which engine takes a JVM's stacks. These are pure functions, and their tests are the table of cases.

use crate::core::runtime::hotspot::Engine;
use crate::core::runtime::hotspot::agent::BOTH_SIGNALS_USED;

const HAS_VIRTUAL_THREADS: &str = "the JVM runs virtual threads, whose switches any agent slows for good";

/// What the recording asks for, and what the host allows.
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    pub engine: Engine,
    pub has_perf: bool,
    /// `-e alloc` or `-e lock`.
    pub has_agent_events: bool,
    /// Whether the CPU is sampled, and nothing else that a signal would disturb.
    pub allows_signals: bool,
    pub is_started_by_agent: bool,
}

/// How much the recording wants the agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Demand {
    Unwanted,
    /// The walker stands in where the agent cannot be had.
    Preferred,
    Required,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Java,
    /// Such as a script, which may start JVMs.
    Unknown,
}

/// A JVM that is running already.
#[derive(Clone, Copy, Debug, Default)]
pub struct JvmFacts {
    pub has_agent: bool,
    pub catches_both_signals: bool,
    pub is_walkable: bool,
    pub has_virtual_threads: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    Agent,
    /// perf's copies, as for any other process.
    Walker,
    /// The walker, but with stacks of the agent's shape, for this reason.
    WalkerForAgent(&'static str),
}

impl Needs {
    pub fn wants_signals(&self) -> bool {
        self.allows_signals && self.engine != Engine::Vm
    }

    pub fn demand(&self) -> Demand {
        let has_no_other_way = self.wants_signals() && (self.engine == Engine::Asgct || !self.has_perf);
        if self.has_agent_events || self.is_started_by_agent || has_no_other_way {
            Demand::Required
        } else if self.wants_signals() {
            Demand::Preferred
        } else {
            Demand::Unwanted
        }
    }

    /// An unknown command's JVMs get the agent only if the user has asked for it.
    pub fn for_command(&self, command: Command) -> Choice {
        let is_asked_for = self.has_agent_events || self.engine == Engine::Asgct;
        match (self.demand(), command) {
            (Demand::Required | Demand::Preferred, Command::Java) => Choice::Agent,
            (Demand::Required, Command::Unknown) if is_asked_for => Choice::Agent,
            _ => Choice::Walker,
        }
    }

    /// `targets` counts all the processes that are recorded. `facts` is called only if they matter.
    pub fn for_running(&self, targets: usize, facts: impl FnOnce() -> JvmFacts) -> Choice {
        match self.demand() {
            Demand::Required => Choice::Agent,
            Demand::Preferred if targets == 1 => match facts() {
                JvmFacts { has_agent: true, .. } => Choice::Agent,
                JvmFacts { catches_both_signals: true, .. } => Choice::WalkerForAgent(BOTH_SIGNALS_USED),
                JvmFacts { is_walkable: true, has_virtual_threads: true, .. } => {
                    Choice::WalkerForAgent(HAS_VIRTUAL_THREADS)
                }
                _ => Choice::Agent,
            },
            Demand::Preferred | Demand::Unwanted => Choice::Walker,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Choice::{Agent, Walker, WalkerForAgent};
    use super::*;

    const CPU: Needs = Needs {
        engine: Engine::Auto,
        has_perf: true,
        has_agent_events: false,
        allows_signals: true,
        is_started_by_agent: false,
    };
    const OFF_CPU: Needs = Needs { allows_signals: false, ..CPU };

    #[test]
    fn each_recording_gets_its_engine() {
        // `java`, a script, one running JVM, and one among several processes.
        let table = [
            (CPU, [Agent, Walker, Agent, Walker]),
            (Needs { engine: Engine::Vm, ..CPU }, [Walker; 4]),
            (Needs { engine: Engine::Asgct, ..CPU }, [Agent; 4]),
            (Needs { has_perf: false, ..CPU }, [Agent, Walker, Agent, Agent]),
            (Needs { has_perf: false, engine: Engine::Vm, ..CPU }, [Walker; 4]),
            (OFF_CPU, [Walker; 4]),
            (Needs { engine: Engine::Asgct, ..OFF_CPU }, [Walker; 4]),
            (Needs { has_agent_events: true, ..OFF_CPU }, [Agent; 4]),
            (Needs { is_started_by_agent: true, engine: Engine::Vm, ..CPU }, [Agent, Walker, Agent, Agent]),
        ];
        for (needs, expected) in table {
            let chosen = [
                needs.for_command(Command::Java),
                needs.for_command(Command::Unknown),
                needs.for_running(1, JvmFacts::default),
                needs.for_running(2, JvmFacts::default),
            ];
            assert_eq!(chosen, expected, "{needs:?}");
        }
    }

    #[test]
    fn the_agent_stays_out_of_a_jvm_that_it_would_harm_unless_it_is_asked_for() {
        let virtual_threads = JvmFacts { has_virtual_threads: true, is_walkable: true, ..JvmFacts::default() };
        let table = [
            (virtual_threads, WalkerForAgent(HAS_VIRTUAL_THREADS)),
            (JvmFacts { is_walkable: false, ..virtual_threads }, Agent),
            (JvmFacts { has_agent: true, ..virtual_threads }, Agent),
            (JvmFacts { catches_both_signals: true, ..virtual_threads }, WalkerForAgent(BOTH_SIGNALS_USED)),
        ];
        for (facts, expected) in table {
            assert_eq!(CPU.for_running(1, || facts), expected, "{facts:?}");
            assert_eq!(Needs { engine: Engine::Asgct, ..CPU }.for_running(1, || facts), Agent);
        }
    }
}
