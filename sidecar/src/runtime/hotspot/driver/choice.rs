//! Which engine takes a JVM's stacks. These are pure functions, and their tests are the table of cases.

use crate::core::runtime::hotspot::Engine;
use crate::core::runtime::hotspot::agent::BOTH_SIGNALS_USED;

const HAS_VIRTUAL_THREADS: &str = "the JVM runs virtual threads, whose switches any agent slows for good";
const IS_EMBEDDED: &str =
    "a program embeds the JVM or ld.so has started it, and the agent's signals could divert its own to other threads";

/// What the recording asks for, and what the host allows.
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    pub engine: Engine,
    pub has_perf: bool,
    /// Whether the capture is exact, and no option of the agent's own has been given.
    pub prefers_walker: bool,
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
    /// `java` of a JDK that the walker is made for, as far as one can tell before it runs.
    Java,
    /// `java` of a later JDK, or of another VM.
    ForeignJava,
    /// Such as a script, which may start JVMs.
    Unknown,
}

/// A JVM that is running already.
#[derive(Clone, Copy, Debug, Default)]
pub struct JvmFacts {
    pub has_agent: bool,
    pub catches_both_signals: bool,
    pub is_walkable: bool,
    /// Whether the process's first thread may be at work. The JDK's launchers leave it asleep.
    pub is_embedded: bool,
    pub has_virtual_threads: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    Agent,
    /// perf's copies, as for any other process.
    Walker,
    /// The walker, but with stacks of the agent's shape. A reason is given where the agent would have been better.
    WalkerForAgent(Option<&'static str>),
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
            (Demand::Preferred, Command::Java) if self.prefers_walker => Choice::WalkerForAgent(None),
            (Demand::Required | Demand::Preferred, Command::Java | Command::ForeignJava) => Choice::Agent,
            (Demand::Required, Command::Unknown) if is_asked_for => Choice::Agent,
            _ => Choice::Walker,
        }
    }

    /// `targets` counts all the processes that are recorded. `facts` is called only if they matter.
    pub fn for_running(&self, targets: usize, facts: impl FnOnce() -> JvmFacts) -> Choice {
        match self.demand() {
            Demand::Required => Choice::Agent,
            Demand::Preferred if targets == 1 => match facts() {
                JvmFacts { is_walkable: true, .. } if self.prefers_walker => Choice::WalkerForAgent(None),
                JvmFacts { is_walkable: true, is_embedded: true, .. } => Choice::WalkerForAgent(Some(IS_EMBEDDED)),
                JvmFacts { has_agent: true, .. } => Choice::Agent,
                JvmFacts { catches_both_signals: true, .. } => Choice::WalkerForAgent(Some(BOTH_SIGNALS_USED)),
                JvmFacts { is_walkable: true, has_virtual_threads: true, .. } => {
                    Choice::WalkerForAgent(Some(HAS_VIRTUAL_THREADS))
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
        prefers_walker: false,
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
    fn under_exact_capture_the_agent_is_only_for_those_who_need_it() {
        let exact = Needs { prefers_walker: true, ..CPU };
        let known = || JvmFacts { is_walkable: true, has_agent: true, ..JvmFacts::default() };
        assert_eq!([exact.for_command(Command::Java), exact.for_running(1, known)], [WalkerForAgent(None); 2]);
        assert_eq!([exact.for_command(Command::ForeignJava), exact.for_running(1, JvmFacts::default)], [Agent; 2]);
        for needs in [Needs { engine: Engine::Asgct, ..exact }, Needs { has_agent_events: true, ..exact }] {
            assert_eq!([needs.for_command(Command::Java), needs.for_running(1, known)], [Agent; 2]);
        }
    }

    #[test]
    fn the_agent_stays_out_of_a_jvm_that_it_would_harm_unless_it_is_asked_for() {
        let virtual_threads = JvmFacts { has_virtual_threads: true, is_walkable: true, ..JvmFacts::default() };
        let table = [
            (virtual_threads, WalkerForAgent(Some(HAS_VIRTUAL_THREADS))),
            (JvmFacts { is_walkable: false, ..virtual_threads }, Agent),
            (JvmFacts { has_agent: true, ..virtual_threads }, Agent),
            (JvmFacts { has_agent: true, is_embedded: true, ..virtual_threads }, WalkerForAgent(Some(IS_EMBEDDED))),
            (JvmFacts { catches_both_signals: true, ..virtual_threads }, WalkerForAgent(Some(BOTH_SIGNALS_USED))),
        ];
        for (facts, expected) in table {
            assert_eq!(CPU.for_running(1, || facts), expected, "{facts:?}");
            assert_eq!(Needs { engine: Engine::Asgct, ..CPU }.for_running(1, || facts), Agent);
        }
    }
}
