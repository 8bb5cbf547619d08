//! The machine's CPUs, and their kinds.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use super::perf_event::{DEVICES, PerfEvent};

/// Reads `0-3,8`.
fn listed(file: impl AsRef<Path>) -> BTreeSet<usize> {
    let range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    fs::read_to_string(file).unwrap_or_default().trim().split(',').filter_map(range).flatten().collect()
}

/// lxcfs numbers a container's CPUs from 0, whichever they are (lxc/lxcfs issue 731). An affinity has their true numbers.
fn with_affinities(mut cpus: BTreeSet<usize>) -> Vec<usize> {
    for allowed in [0, 1].into_iter().filter_map(|pid| sched_getaffinity(Pid::from_raw(pid)).ok()) {
        cpus.extend((0..CpuSet::count()).filter(|cpu| allowed.is_set(*cpu) == Ok(true)));
    }
    cpus.into_iter().collect()
}

pub fn online_cpus() -> Vec<usize> {
    with_affinities(listed("/sys/devices/system/cpu/online"))
}

/// Also those that may come online. A task's event can be opened for those, but not one of a whole CPU.
pub fn present_cpus() -> Vec<usize> {
    with_affinities(listed("/sys/devices/system/cpu/present").into_iter().chain(online_cpus()).collect())
}

/// A PMU for each kind of core, where there are several, as on Intel's hybrid processors.
pub struct CoreKinds(Vec<CoreKind>);

struct CoreKind {
    pmu: u32,
    cpus: BTreeSet<usize>,
}

impl CoreKinds {
    pub fn here() -> Self {
        Self::in_directory(Path::new(DEVICES))
    }

    fn in_directory(devices: &Path) -> Self {
        let mut kinds = Vec::new();
        for device in fs::read_dir(devices).into_iter().flatten().flatten().map(|entry| entry.path()) {
            let pmu = fs::read_to_string(device.join("type")).ok().and_then(|text| text.trim().parse().ok());
            let cpus = listed(device.join("cpus"));
            kinds.extend(pmu.filter(|_| !cpus.is_empty()).map(|pmu| CoreKind { pmu, cpus }));
        }
        Self(if kinds.len() > 1 { kinds } else { Vec::new() })
    }

    /// A generic event is that of the first kind alone, unless it names a PMU (`PERF_PMU_TYPE_SHIFT` in perf_event.h).
    fn of_kind(event: &PerfEvent, kind: &CoreKind) -> PerfEvent {
        let [config, first, second] = event.config;
        PerfEvent { config: [config | u64::from(kind.pmu) << 32, first, second], ..event.clone() }
    }

    /// The events that together count on every CPU.
    pub fn all_of(&self, event: &PerfEvent) -> Vec<PerfEvent> {
        if self.0.is_empty() || !event.is_generic_hardware() {
            return vec![event.clone()];
        }
        self.0.iter().map(|kind| Self::of_kind(event, kind)).collect()
    }

    pub fn on_cpu(&self, event: &PerfEvent, cpu: usize) -> PerfEvent {
        match self.0.iter().find(|kind| kind.cpus.contains(&cpu)) {
            Some(kind) if event.is_generic_hardware() => Self::of_kind(event, kind),
            _ => event.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hybrid_processor_has_a_generic_event_for_each_kind_of_core() {
        let devices = tempfile::tempdir().unwrap();
        let add = |name, files: &[(&str, &str)]| {
            fs::create_dir(devices.path().join(name)).unwrap();
            for (file, text) in files {
                fs::write(devices.path().join(name).join(file), text).unwrap();
            }
        };
        let instructions = PerfEvent::parse("instructions", &[]).unwrap();
        let configs = |event| {
            CoreKinds::in_directory(devices.path())
                .all_of(event)
                .iter()
                .map(|own| own.config[0])
                .collect::<BTreeSet<_>>()
        };
        add("software", &[("type", "1\n")]);
        add("cpu_core", &[("type", "4\n"), ("cpus", "0-11\n")]);
        assert_eq!(configs(&instructions), [1].into());
        add("cpu_atom", &[("type", "10\n"), ("cpus", "12-15,18\n")]);
        assert_eq!(configs(&instructions), [4 << 32 | 1, 10 << 32 | 1].into());
        assert_eq!(configs(&PerfEvent::switches()), [3].into());
        assert_eq!(CoreKinds::in_directory(devices.path()).on_cpu(&instructions, 18).config[0], 10 << 32 | 1);
    }
}
