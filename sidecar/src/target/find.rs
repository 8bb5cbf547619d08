//! From what the user typed after `-p` to a process.

use std::io::ErrorKind;

use anyhow::Result;

use super::{Pid, Process};
use crate::advice::refuse;

/// Takes a pid, or a name that matches exactly one process, and checks that we may look at it.
pub fn process(word: &str) -> Result<Process> {
    let process = match word.parse::<Pid>() {
        Ok(pid) => Process(pid),
        Err(_) => by_name(word)?,
    };
    let pid = process.0;
    let Some(status) = process.status().ok().filter(|_| process.is_alive()) else {
        refuse!("there is no process {pid}", "it may have ended; from the host, use a container's process's host pid")
    };
    if status.pid != pid {
        let owner = status.pid;
        refuse!("{pid} is a thread of process {owner}", "pass {owner}, and --threads to tell its threads apart");
    }
    if process.mappings().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied) {
        let (theirs, ours) = (status.uid, nix::unistd::geteuid());
        refuse!(
            "no permission to look at process {pid}: it runs as uid {theirs}, and this is uid {ours}",
            "run as root (with CAP_SYS_PTRACE in a container), or as its user: `sudo -u '#{theirs}' stackweave ...`"
        );
    }
    Ok(process)
}

/// The processes with this name, or failing that with this program, main class, jar or script.
pub fn matching(name: &str) -> Vec<Process> {
    // Our own command line has the name in it, and so have those of sudo and the shells above us.
    let parent = |process: &Process| process.status().ok().map(|status| Process(status.parent)).filter(|up| up.0 > 0);
    let ancestors: Vec<Process> = std::iter::successors(Some(Process::current()), parent).collect();
    let others: Vec<Process> =
        Process::all().filter(|process| process.is_alive() && *process != ancestors[0]).collect();
    let named: Vec<Process> =
        others.iter().copied().filter(|process| process.name().as_deref() == Some(name)).collect();
    let mentions = |process: &Process| {
        let is_it = |argument: &String| {
            argument == name || argument.strip_suffix(name).is_some_and(|front| front.ends_with(['/', '.']))
        };
        !ancestors.contains(process)
            && process.name().as_deref() != Some("stackweave")
            && process.arguments().iter().any(is_it)
    };
    if named.is_empty() { others.into_iter().filter(mentions).collect() } else { named }
}

fn by_name(name: &str) -> Result<Process> {
    match matching(name)[..] {
        [] => refuse!("no process is named `{name}`", "pass a pid, or a process's name, main class, jar or script"),
        [one] => Ok(one),
        ref several => {
            let line = |process: &Process| format!("\n{:>7} {:.100}", process.0, process.arguments().join(" "));
            let (count, list) = (several.len(), several.iter().map(line).collect::<String>());
            refuse!("{count} processes match `{name}`:{list}", "pass one of these pids")
        }
    }
}
