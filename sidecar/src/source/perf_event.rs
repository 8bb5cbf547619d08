//! perf events by perf's names.

use std::fs;

use anyhow::Result;
use linux_perf_event_reader::constants as perf;

use super::tracefs;
use crate::core::advice::{Right, refuse};
use crate::core::text::nearest;

pub const HARDWARE: u32 = perf::PERF_TYPE_HARDWARE;
pub const SOFTWARE: u32 = perf::PERF_TYPE_SOFTWARE;
pub const TRACEPOINT: u32 = perf::PERF_TYPE_TRACEPOINT;
const CACHE: u32 = perf::PERF_TYPE_HW_CACHE;
const RAW: u32 = perf::PERF_TYPE_RAW;

/// As an event, each of these is a uprobe on the function of that name.
pub const PROBED_BY_NAME: [&str; 8] =
    ["malloc", "calloc", "realloc", "free", "posix_memalign", "aligned_alloc", "mmap", "munmap"];

pub(super) const DEVICES: &str = "/sys/bus/event_source/devices";

/// Each by its number, with its other names after `|`.
const HARDWARE_NAMES: [&str; 10] = [
    "cycles|cpu-cycles",
    "instructions",
    "cache-references",
    "cache-misses",
    "branches|branch-instructions",
    "branch-misses",
    "bus-cycles",
    "stalled-cycles-frontend|idle-cycles-frontend",
    "stalled-cycles-backend|idle-cycles-backend",
    "ref-cycles",
];
const SOFTWARE_NAMES: [&str; 9] = [
    "cpu-clock",
    "task-clock",
    "page-faults|faults",
    "context-switches|cs",
    "cpu-migrations|migrations",
    "minor-faults",
    "major-faults",
    "alignment-faults",
    "emulation-faults",
];
const CACHES: [&str; 7] = ["L1-dcache", "L1-icache", "LLC", "dTLB", "iTLB", "branch", "node"];
const ACCESSES: [[&str; 2]; 3] =
    [["loads", "load-misses"], ["stores", "store-misses"], ["prefetches", "prefetch-misses"]];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PerfEvent {
    pub name: String,
    pub kind: u32,
    pub config: [u64; 3],
    pub exclude_user: bool,
    pub exclude_kernel: bool,
    pub precise: u8,
    pub filter: Option<String>,
}

fn fixed() -> impl Iterator<Item = (String, u32, u64)> {
    let numbered =
        |names: &'static [&str], kind| (0..).zip(names).map(move |(config, name)| (name.to_string(), kind, config));
    let of_cache = |(cache, name): (u64, &'static str)| {
        (0..6).map(move |index: u64| {
            let (access, result) = (index / 2, index % 2);
            (
                format!("{name}-{}", ACCESSES[access as usize][result as usize]),
                CACHE,
                cache | access << 8 | result << 16,
            )
        })
    };
    numbered(&SOFTWARE_NAMES, SOFTWARE)
        .chain(numbered(&HARDWARE_NAMES, HARDWARE))
        .chain((0..).zip(CACHES).flat_map(of_cache))
}

/// Whether the samples of an event, by perf's name or ours, come by an interrupt: after the instruction that they are
/// due to. A fault, a probe and a precise counter stop at that very instruction.
pub(crate) fn has_skid(name: &str) -> bool {
    let (event, modifiers) = name.split_once(':').unwrap_or((name, ""));
    let is_probe = ["nativemem", "uprobe", "kprobe"].contains(&event) || PROBED_BY_NAME.contains(&event);
    let is_exact =
        is_probe || event.contains("faults") || !modifiers.chars().all(|modifier| "ukhHG".contains(modifier));
    !is_exact
}

pub fn pmu_number(pmu: &str) -> Option<u32> {
    fs::read_to_string(format!("{DEVICES}/{pmu}/type")).ok()?.trim().parse().ok()
}

/// Reads `cpu/event=0x3c,umask=1/` and `msr/tsc/` by the PMU's description of itself.
fn of_pmu(pmu: &str, terms: &str) -> Option<(u32, [u64; 3])> {
    let read = |file: String| Some(fs::read_to_string(format!("{DEVICES}/{pmu}/{file}")).ok()?.trim().to_owned());
    let terms: Vec<String> =
        terms.split(',').map(|term| read(format!("events/{term}")).unwrap_or(term.into())).collect();
    let mut config = [0; 3];
    for term in terms.iter().flat_map(|terms| terms.split(',')) {
        let (name, value) = term.split_once('=').unwrap_or((term, "1"));
        let mut value = value.strip_prefix("0x").map_or(value.parse(), |hex| u64::from_str_radix(hex, 16)).ok()?;
        let format = read(format!("format/{name}"))?;
        let (word, ranges) = format.split_once(':')?;
        let word = &mut config[["config", "config1", "config2"].iter().position(|name| *name == word)?];
        for (first, last) in ranges.split(',').map(|range| range.split_once('-').unwrap_or((range, range))) {
            for bit in first.parse::<u32>().ok()?..=last.parse().ok()? {
                *word |= (value & 1).checked_shl(bit)?;
                value >>= 1;
            }
        }
    }
    Some((pmu_number(pmu)?, config))
}

impl PerfEvent {
    fn new(name: &str, kind: u32, config: u64) -> Self {
        Self { name: name.into(), kind, config: [config, 0, 0], ..Self::default() }
    }

    pub fn clock() -> Self {
        Self::new("cpu", SOFTWARE, perf::PERF_COUNT_SW_CPU_CLOCK)
    }

    pub fn switches() -> Self {
        Self::new("context-switches", SOFTWARE, perf::PERF_COUNT_SW_CONTEXT_SWITCHES)
    }

    /// Counts nothing, and serves for the records that come with an event.
    pub fn dummy() -> Self {
        Self { exclude_kernel: true, ..Self::new("dummy", SOFTWARE, perf::PERF_COUNT_SW_DUMMY) }
    }

    pub fn is_clock(&self) -> bool {
        self.kind == SOFTWARE
            && matches!(self.config[0], perf::PERF_COUNT_SW_CPU_CLOCK | perf::PERF_COUNT_SW_TASK_CLOCK)
    }

    pub fn needs_pmu(&self) -> bool {
        !matches!(self.kind, SOFTWARE | TRACEPOINT)
    }

    pub(super) fn is_generic_hardware(&self) -> bool {
        matches!(self.kind, HARDWARE | CACHE)
    }

    /// Whether a BPF program can serve its samples. One on a tracepoint would run for every user of that tracepoint
    /// (`perf_event_attach_bpf_prog`), and a precise event's registers are not those that the program would find.
    pub(crate) fn takes_program(&self) -> bool {
        let is_dummy = self.kind == SOFTWARE && self.config[0] == perf::PERF_COUNT_SW_DUMMY;
        self.kind != TRACEPOINT && self.precise == 0 && !is_dummy
    }

    /// Whether it counts nothing with the kernel excluded.
    pub fn happens_in_kernel(&self) -> bool {
        self.kind == TRACEPOINT
            || self.kind == SOFTWARE
                && matches!(self.config[0], perf::PERF_COUNT_SW_CONTEXT_SWITCHES | perf::PERF_COUNT_SW_CPU_MIGRATIONS)
    }

    /// The kernel would open it, and count nothing.
    pub(crate) fn is_out_of_sight(&self) -> bool {
        self.exclude_kernel && self.happens_in_kernel()
    }

    fn find(name: &str) -> Option<Self> {
        let known = fixed().find(|(names, ..)| names.split('|').any(|known| known.eq_ignore_ascii_case(name)));
        let raw = || Some(Self::new(name, RAW, u64::from_str_radix(name.strip_prefix('r')?, 16).ok()?));
        let pmu = || {
            let (pmu, terms) = name.strip_suffix('/')?.split_once('/')?;
            if name.contains("..") { None } else { of_pmu(pmu, terms) }
        };
        (known.map(|(_, kind, config)| Self::new(name, kind, config)).or_else(raw))
            .or_else(|| pmu().map(|(kind, config)| Self { config, ..Self::new(name, kind, 0) }))
            .or_else(|| tracefs::id(name).map(|id| Self::new(name, TRACEPOINT, id)))
    }

    /// Takes perf's modifiers `:u`, `:k` and `:p` too. `others` are further names to suggest.
    pub fn parse(text: &str, others: &[&str]) -> Result<Self> {
        let split = text
            .rsplit_once(':')
            .filter(|(_, flags)| !flags.is_empty() && flags.chars().all(|flag| "ukp".contains(flag)));
        let (name, flags) = split.unwrap_or((text, ""));
        if let Some(event) = Self::find(name) {
            let (user, kernel, precise) =
                (flags.contains('u'), flags.contains('k'), flags.matches('p').count().min(3) as u8);
            return Ok(Self {
                name: text.into(),
                exclude_user: kernel && !user,
                exclude_kernel: user && !kernel,
                precise,
                ..event
            });
        }
        let tracepoints = tracefs::names();
        if name.contains(':') && tracepoints.is_none() {
            let cure = Right::Mount.or(&["use -e context-switches or -e page-faults"]);
            refuse!("cannot use the tracepoint `{name}`: tracefs cannot be read", "{cure}");
        }
        let names = Self::all().into_iter().map(|event| event.name).chain(tracepoints.unwrap_or_default());
        let all: Vec<String> = others.iter().chain(&PROBED_BY_NAME).map(|name| name.to_string()).chain(names).collect();
        let list = "`stackweave list` shows all that this machine has";
        let cure = match nearest(name, all.iter().map(String::as_str)).first() {
            Some(nearest) => format!("the nearest is `{nearest}`; {list}"),
            None if name.contains("::") || name.contains('_') && !name.contains(':') => {
                format!("for the calls of a function, pass uprobe:FILE:{name} or kprobe:{name}; {list}")
            }
            None => list.into(),
        };
        refuse!("there is no event `{name}`", "{cure}")
    }

    /// Those that have names, whether or not they work here. Tracepoints are not among them.
    pub fn all() -> Vec<Self> {
        let entries = |dir: String| {
            fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.file_name().display().to_string())
        };
        let of_pmu =
            |pmu: String| entries(format!("{DEVICES}/{pmu}/events")).map(move |event| format!("{pmu}/{event}/"));
        let of_pmus = entries(DEVICES.into())
            .flat_map(of_pmu)
            .filter(|name| !name.contains('.'))
            .filter_map(|name| Self::find(&name));
        fixed()
            .map(|(names, kind, config)| Self::new(names.split('|').next().unwrap_or_default(), kind, config))
            .chain(of_pmus)
            .collect()
    }

    pub fn tracepoints() -> Option<Vec<String>> {
        tracefs::names()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_interrupt_comes_late() {
        assert_eq!(["cpu", "wall", "cpu-clock:u", "cycles"].map(has_skid), [true; 4]);
        assert_eq!(["page-faults", "cycles:ppu", "cycles:P", "probe_libc:malloc"].map(has_skid), [false; 4]);
    }

    #[test]
    fn names_aliases_and_modifiers_are_perf_s() {
        let parse = |text| PerfEvent::parse(text, &[]).map(|event| (event.kind, event.config[0], event.exclude_kernel));
        assert_eq!(parse("faults:u").unwrap(), (SOFTWARE, 2, true));
        assert_eq!(parse("LLC-store-misses").unwrap(), (CACHE, 0x10102, false));
        assert_eq!(parse("r1a8").unwrap(), (RAW, 0x1a8, false));
        assert!(crate::core::advice::Advice::of(&parse("page-fualts").unwrap_err()).cure.contains("`page-faults`"));
        assert!(!crate::core::advice::Advice::of(&parse("heapdump").unwrap_err()).cure.contains("nearest"));
    }
}
