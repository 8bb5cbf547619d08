//! The flags that decide whether a JVM may be attached to, also where its memory may not be read, as under Yama.

use super::{Jvm, counters};
use crate::core::process::Process;

const NAMES: [&str; 3] = ["DisableAttachMechanism", "EnableDynamicAgentLoading", "ReduceSignalUsage"];
/// Words that bring in flags from a file, which may have changed or gone since.
const INDIRECT: [&str; 4] = ["@", "-XX:Flags=", "-XX:VMOptionsFile=", "-XX:+ReadVMOptionsFile"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Switches {
    pub refuses_attach: bool,
    pub refuses_agents: bool,
    pub ignores_signals: bool,
}

impl Switches {
    /// `None` if they cannot be told.
    pub fn read(process: Process) -> Option<Self> {
        if let Some([Some(refuses_attach), loads_agents, Some(ignores_signals)]) =
            Jvm::open(process).map(|jvm| jvm.flags(NAMES))
        {
            return Some(Self { refuses_attach, refuses_agents: loads_agents == Some(false), ignores_signals });
        }
        let (words, takes_attach) = (words(process), counters::takes_attach(process));
        let is_plain =
            |words: &Vec<String>| !words.iter().any(|word| INDIRECT.iter().any(|start| word.starts_with(start)));
        let switches = Self::of_words(words.as_deref().unwrap_or_default());
        match takes_attach {
            Some(takes_attach) => Some(Self { refuses_attach: !takes_attach, ..switches }),
            None => words.filter(is_plain).map(|_| switches),
        }
    }

    /// A flag counts wherever it stands, since a wrong "no" only costs the agent.
    fn of_words(words: &[String]) -> Self {
        let has = |flag: &str| words.iter().any(|word| word.contains(flag));
        Self {
            refuses_attach: has("+DisableAttachMechanism"),
            refuses_agents: has("-EnableDynamicAgentLoading"),
            ignores_signals: has("+ReduceSignalUsage") || words.iter().any(|word| word == "-Xrs"),
        }
    }
}

/// What the `java` program has given the VM. `None` for another program, which may have given it anything.
fn words(process: Process) -> Option<Vec<String>> {
    let program = process.path("exe").read_link().ok()?;
    program.file_name()?.to_str().filter(|name| ["java", "java (deleted)"].contains(name))?;
    let mut words = process.arguments();
    for entry in process.environment().ok()? {
        if let Some(("JAVA_TOOL_OPTIONS" | "JDK_JAVA_OPTIONS" | "_JAVA_OPTIONS", value)) = entry.split_once('=') {
            words.extend(value.split_whitespace().map(|word| word.trim_matches(['"', '\'']).to_owned()));
        }
    }
    Some(words)
}
