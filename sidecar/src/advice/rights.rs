//! The cure for a missing privilege, which depends on who is asking: root cannot become root.

use std::fs;

use procfs_core::FromRead;
use procfs_core::process::Status;

/// By the number of the capability that grants it.
#[derive(Clone, Copy, Debug)]
pub enum Right {
    LockMemory = 14,
    ReadProcesses = 19,
    Mount = 21,
    RaiseLimits = 24,
    ReadKernelNames = 34,
    Sample = 38,
    LoadBpf = 39,
}

/// Who this process is.
#[derive(Clone, Copy)]
struct Standing {
    is_root: bool,
    capabilities: u64,
    /// Capabilities in any other user namespace count for nothing here.
    is_in_first_namespace: bool,
    /// Above 2, the kernels of Debian and Ubuntu open no perf event without CAP_SYS_ADMIN (their `perf_paranoid_any`).
    paranoia: i64,
}

impl Standing {
    fn own() -> Self {
        let read = |file: &str| fs::read_to_string(format!("/proc/self/{file}")).unwrap_or_default();
        Self {
            is_root: nix::unistd::geteuid().is_root(),
            capabilities: Status::from_read(read("status").as_bytes()).map_or(0, |status| status.capeff),
            is_in_first_namespace: read("uid_map").split_whitespace().nth(2).is_none_or(|count| count == "4294967295"),
            paranoia: fs::read_to_string("/proc/sys/kernel/perf_event_paranoid")
                .map_or(2, |text| text.trim().parse().unwrap_or(2)),
        }
    }

    fn way_to(self, right: Right) -> Option<String> {
        let has = |right: Right| self.capabilities >> right as u32 & 1 == 1;
        let name = if matches!(right, Right::Sample) && self.paranoia > 2 { Right::Mount } else { right }.capability();
        if !self.is_in_first_namespace {
            Some("run it on the host, outside this user namespace".into())
        } else if has(right) || matches!(right, Right::Sample | Right::LoadBpf) && has(Right::Mount) {
            None
        } else if self.is_root {
            Some(format!("give stackweave CAP_{name} (`docker run --cap-add {name}`)"))
        } else {
            Some("run as root".into())
        }
    }
}

impl Right {
    fn capability(self) -> &'static str {
        match self {
            Self::LockMemory => "IPC_LOCK",
            Self::ReadProcesses => "SYS_PTRACE",
            Self::Mount => "SYS_ADMIN",
            Self::RaiseLimits => "SYS_RESOURCE",
            Self::ReadKernelNames => "SYSLOG",
            Self::Sample => "PERFMON",
            Self::LoadBpf => "BPF",
        }
    }

    /// How to get it. `None` if this process has it already.
    pub fn way(self) -> Option<String> {
        Standing::own().way_to(self)
    }

    /// The way to get it, unless that would change nothing, and the other cures.
    pub fn or(self, others: &[&str]) -> String {
        self.way().iter().map(String::as_str).chain(others.iter().copied()).collect::<Vec<_>>().join(", or ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nobody_is_sent_for_what_they_have() {
        let way = |is_root, capabilities, is_in_first_namespace| {
            Standing { is_root, capabilities, is_in_first_namespace, paranoia: 2 }
                .way_to(Right::Sample)
                .unwrap_or_default()
        };
        assert_eq!(way(false, 0, true), "run as root");
        assert!(way(true, 0, true).contains("CAP_PERFMON") && way(true, u64::MAX, false).contains("on the host"));
        assert_eq!([way(true, u64::MAX, true), way(false, 1 << 38, true), way(true, 1 << 21, true)], ["", "", ""]);
    }
}
