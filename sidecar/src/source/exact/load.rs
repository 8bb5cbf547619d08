//! Loads the program, or tells why this host will not have it.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use aya::maps::{Array, Map, MapData, MapError, RingBuf};
use aya::programs::{PerfEvent, ProgramFd, UProbe};
use aya::{Ebpf, EbpfLoader, include_bytes_aligned};

use super::asks::AskTable;
use super::probes::ProbeProgram;
use crate::core::advice::{Advice, Right};
use crate::core::process::{Process, Release};

const KERNEL_TYPES: &str = "/sys/kernel/btf/vmlinux";
const LOCKDOWN: &str = "/sys/kernel/security/lockdown";
/// For `bpf_task_pt_regs`.
const OLDEST_KERNEL: [u32; 2] = [5, 15];

/// Nothing is pinned, so all of it goes from the kernel with our descriptors, however we end.
pub struct Loaded {
    pub program: ProgramFd,
    pub ring: RingBuf<MapData>,
    pub lost: Array<MapData, u64>,
    /// `struct alarm`.
    pub alarm: Array<MapData, [u64; 2]>,
    pub asks: AskTable,
    pub probes: Option<ProbeProgram>,
}

/// Which programs are loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Programs {
    ForEvents,
    ForProbesToo,
}

/// What a failure to load is explained by.
struct Conditions {
    release: Release,
    has_kernel_types: bool,
    /// As the kernel's file has it: all modes, with the present one in brackets.
    lockdown: String,
    is_filtered: bool,
}

impl Conditions {
    fn here() -> Self {
        Self {
            release: Release::running(),
            has_kernel_types: Path::new(KERNEL_TYPES).exists(),
            lockdown: fs::read_to_string(LOCKDOWN).unwrap_or_default(),
            is_filtered: Process::current().status().is_ok_and(|status| status.seccomp),
        }
    }

    fn explain(&self, error: &anyhow::Error) -> Advice {
        let system_error = error.chain().find_map(|cause| cause.downcast_ref::<std::io::Error>()?.raw_os_error());
        if self.release.is_before(OLDEST_KERNEL) {
            Advice::new(format!("{} is too old", self.release), "use Linux 5.15 or later")
        } else if !self.has_kernel_types {
            Advice::new(
                format!("the kernel has no BTF: {KERNEL_TYPES} is missing"),
                "mount /sys, or use a kernel that is built with CONFIG_DEBUG_INFO_BTF",
            )
        } else if self.lockdown.contains("[confidentiality]") {
            Advice::new("the kernel's lockdown forbids BPF to read its memory", "boot with lockdown=integrity")
        } else if self.is_filtered && matches!(system_error, Some(libc::EPERM | libc::ENOSYS)) {
            Advice::new("a seccomp profile forbids BPF", "allow the system call `bpf`, or profile from the host")
        } else {
            // The verifier's log is long, and its end says why.
            let text = format!("{error:#}");
            log::debug!("{text}");
            let is_statistic = |line: &str| {
                ["verification time", "stack depth", "processed"].iter().any(|start| line.starts_with(start))
            };
            let reason: Vec<&str> = text.lines().rev().filter(|line| !is_statistic(line)).take(2).collect();
            let reason = reason.into_iter().rev().collect::<Vec<_>>().join("; ");
            Advice::new(
                format!("the kernel refuses the BPF program: {reason}"),
                "look for a denial in the log of SELinux or AppArmor",
            )
        }
    }
}

fn take_map<T: TryFrom<Map, Error = MapError>>(object: &mut Ebpf, name: &str) -> Result<T> {
    Ok(object.take_map(name).with_context(|| format!("it has no map `{name}`"))?.try_into()?)
}

fn load_probes(object: &mut Ebpf) -> Result<ProbeProgram> {
    let program: &mut UProbe = object.program_mut("probe").context("it has no program for probes")?.try_into()?;
    program.load()?;
    Ok(ProbeProgram {
        program: program.fd()?.try_clone()?,
        settings: take_map(object, "settings")?,
        tallies: take_map(object, "tallies")?,
        blocks: take_map(object, "blocks")?,
    })
}

fn try_load(ring_size: u32, programs: Programs) -> Result<Loaded> {
    let mut loader = EbpfLoader::new();
    if programs == Programs::ForEvents {
        for name in ["tallies", "pending", "blocks"] {
            loader.map_max_entries(name, 1);
        }
    }
    let mut object = loader.map_max_entries("ring", ring_size).load(include_bytes_aligned!(concat!(
        "capture-",
        env!("STACKWEAVE_ARCH"),
        ".bpf.o"
    )))?;
    let probes = if programs == Programs::ForProbesToo { Some(load_probes(&mut object)?) } else { None };
    let program: &mut PerfEvent = object.program_mut("capture").context("it has no program")?.try_into()?;
    program.load()?;
    Ok(Loaded {
        program: program.fd()?.try_clone()?,
        ring: take_map(&mut object, "ring")?,
        lost: take_map(&mut object, "lost")?,
        alarm: take_map(&mut object, "alarm")?,
        asks: AskTable::new(take_map(&mut object, "asks")?),
        probes,
    })
}

/// `ring_size` is a power of two.
pub fn load(ring_size: u32, programs: Programs) -> Result<Loaded, Advice> {
    if let Some(way) = Right::LoadBpf.way().or_else(|| Right::Sample.way()) {
        let lacking = if Right::Sample.way().is_some() { "CAP_BPF and CAP_PERFMON" } else { "CAP_BPF" };
        return Err(Advice::new(format!("BPF takes {lacking}"), way));
    }
    let conditions = Conditions::here();
    // Without the kernel's types the loader would leave the program's offsets as they were compiled.
    let loaded =
        if conditions.has_kernel_types { try_load(ring_size, programs) } else { Err(anyhow::anyhow!("no BTF")) };
    // SAFETY: the call only gives free memory back. The kernel's types have taken several MB, in small pieces.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
    loaded.map_err(|error| conditions.explain(&error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_host_gets_its_own_cause() {
        let usual = || Conditions {
            release: Release("6.1.0-18-amd64".into()),
            has_kernel_types: true,
            lockdown: "none [integrity] confidentiality".into(),
            is_filtered: false,
        };
        let table = [
            (Conditions { release: Release("5.4.0-150-generic".into()), ..usual() }, "5.4.0-150-generic is too old"),
            (Conditions { has_kernel_types: false, ..usual() }, "no BTF"),
            (Conditions { lockdown: "none integrity [confidentiality]".into(), ..usual() }, "lockdown"),
            (Conditions { is_filtered: true, ..usual() }, "seccomp"),
            (usual(), "refuses the BPF program: Operation not permitted"),
        ];
        for (conditions, cause) in table {
            let advice = conditions.explain(&std::io::Error::from_raw_os_error(libc::EPERM).into());
            assert!(advice.cause.contains(cause), "{}", advice.cause);
        }
    }
}
