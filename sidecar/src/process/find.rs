//! From what the user typed after `-p` to a process.

use std::io::ErrorKind;

use anyhow::Result;

use super::{Process, Status};
use crate::core::advice::{Advice, Right, refuse};
use crate::core::model::Pid;

/// Takes a pid, or a name that matches exactly one process, and checks that we may look at it.
pub fn process(word: &str) -> Result<Process> {
    let process = match word.parse::<Pid>() {
        Ok(pid) => Process(pid),
        Err(_) => by_name(word)?,
    };
    let pid = process.0;
    let (Ok(status), true) = (process.status(), process.is_alive()) else {
        refuse!("there is no process {pid}", "it may have ended; from the host, use a container's process's host pid")
    };
    if status.pid != pid {
        let owner = status.pid;
        refuse!("{pid} is a thread of process {owner}", "pass {owner}, and --threads to tell its threads apart");
    }
    if process.mappings().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied) {
        return Err(refusal(process, &status).into());
    }
    Ok(process)
}

/// In the order of the kernel's own checks (`__ptrace_may_access` in kernel/ptrace.c, and `cap_ptrace_access_check`).
fn refusal(process: Process, status: &Status) -> Advice {
    let (uid, gid) = (nix::unistd::geteuid().as_raw(), nix::unistd::getegid().as_raw());
    let has_more = process.permitted_capabilities() & !Process::current().permitted_capabilities() != 0;
    let as_its_user = format!("run as its user: `sudo -u '#{}' -g '#{}' stackweave ...`", status.uid, status.gid);
    let (reason, others) = if status.uid != uid {
        (format!("it runs as uid {}, and this is uid {uid}", status.uid), vec![as_its_user.as_str()])
    } else if status.gid != gid {
        (format!("it runs as gid {}, and this is gid {gid}", status.gid), vec![as_its_user.as_str()])
    } else if has_more {
        ("it has capabilities that this process lacks".into(), Vec::new())
    } else {
        ("it is not dumpable, as after a setuid, or a security module guards it".into(), Vec::new())
    };
    let cure = match Right::ReadProcesses.way() {
        None => "look for a denial in the log of SELinux or AppArmor".into(),
        Some(_) => Right::ReadProcesses.or(if has_more { &[] } else { &others }),
    };
    Advice::new(format!("no permission to look at process {}: {reason}", process.0), cure)
}

/// The processes with this name, or failing that with this program, main class, jar or script.
pub fn matching(name: &str) -> Vec<Process> {
    // Our own command line has the name in it, and so have those of sudo and the shells above us.
    let ancestors: Vec<Process> = Process::current().lineage().collect();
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
