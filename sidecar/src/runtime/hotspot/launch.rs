//! The flags for a JVM that we start.

use std::ffi::OsString;

use anyhow::Result;

use crate::core::process::launch::Launch;
use crate::core::process::{LiveProcess, Process, ProcessView};
use crate::core::runtime::bundle::{AGENT_NAME, Bundle};

/// Without them the compilers describe only safepoints, and an inlined method's time shows in a neighbour.
const PRECISION: [&str; 2] = ["-XX:+UnlockDiagnosticVMOptions", "-XX:+DebugNonSafepoints"];
const NEWEST_KNOWN_JDK: u32 = 27;
const VARIABLE: &str = "JAVA_TOOL_OPTIONS";

pub fn is_java(launch: &Launch) -> bool {
    launch.is_binary_named(&["java"])
}

/// Whether a JDK's `release` file tells of another VM than HotSpot, or of a version that the walker has never met.
fn is_foreign_release(text: &str) -> bool {
    let version = text.lines().find_map(|line| line.strip_prefix("JAVA_VERSION=\""));
    let major = version.and_then(|version| version.split(['.', '"', '-']).next()?.parse::<u32>().ok());
    major > Some(NEWEST_KNOWN_JDK) || text.to_ascii_lowercase().contains("openj9")
}

/// `java` is `bin/java` of its JDK, or up to JDK 8 `jre/bin/java`.
pub(super) fn is_foreign_jdk(launch: &Launch) -> bool {
    let java = launch.program.canonicalize().unwrap_or_default();
    let release = java.ancestors().skip(2).take(2).find_map(|home| std::fs::read_to_string(home.join("release")).ok());
    release.is_some_and(|text| is_foreign_release(&text))
}

/// The variable makes each JVM print a line on stderr, so it is used only where there are no arguments to add to.
fn add(launch: &mut Launch, flags: Vec<OsString>) {
    if is_java(launch) {
        launch.insert_flags(flags);
    } else {
        let earlier = std::env::var_os(VARIABLE).filter(|options| !options.is_empty());
        let options: Vec<OsString> = earlier.into_iter().chain(flags).collect();
        launch.environment.push((VARIABLE, options.join(" ".as_ref())));
    }
}

pub fn for_walker(launch: &mut Launch) -> Result<()> {
    add(launch, PRECISION.map(Into::into).into());
    Ok(())
}

/// Makes `java` load the agent, and wait at its start until we have connected.
pub fn with_agent(launch: &mut Launch) -> Result<()> {
    with_agent_options(launch, "")
}

/// Which JVMs of a `java` command get the agent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Jvms {
    First,
    /// Also those that the first one starts.
    All,
}

/// Makes each JVM announce itself in a lobby.
pub(super) fn with_lobby(launch: &mut Launch, lobby: &str, jvms: Jvms) -> Result<()> {
    let children = if jvms == Jvms::All && is_java(launch) { ",lobbychildren" } else { "" };
    with_agent_options(launch, &format!(",lobby={lobby}{children}"))
}

fn with_agent_options(launch: &mut Launch, options: &str) -> Result<()> {
    let mut flag = OsString::from("-agentpath:");
    flag.push(Bundle::standard()?.agent()?);
    flag.push(format!("=launcher={}{options}", std::process::id()));
    add(launch, PRECISION.map(Into::into).into_iter().chain([flag]).collect());
    Ok(())
}

/// The agent turns `DebugNonSafepoints` on without changing the flag.
pub fn began_with_agent(process: Process) -> bool {
    has_agent_flag(&LiveProcess::new(process, None))
}

pub(super) fn has_agent_flag(process: &dyn ProcessView) -> bool {
    let loads_agent = |word: &String| word.contains("-agentpath:") && word.contains(AGENT_NAME);
    process.arguments().iter().any(loads_agent) || process.environment().iter().any(loads_agent)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_jdk_and_another_vm_are_foreign() {
        let is_foreign = |version: &str, rest: &str| is_foreign_release(&format!("JAVA_VERSION=\"{version}\"\n{rest}"));
        assert_eq!(
            ["1.8.0_452", "17.0.9", "27", "99-ea"].map(|version| is_foreign(version, "")),
            [false, false, false, true]
        );
        assert!(is_foreign("21.0.5", "JVM_VARIANT=\"Openj9\""));
    }
}
