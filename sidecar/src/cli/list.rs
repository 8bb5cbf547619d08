//! `stackweave list`.

use anyhow::Result;

use crate::core::source::function_probes;
use crate::core::source::perf::{self, Access};
use crate::core::source::perf_event::PerfEvent;

pub const OWN_EVENTS: [(&str, &str); crate::core::session::OWN_EVENTS.len()] = [
    ("cpu", "samples on a CPU (the default)"),
    ("offcpu", "microseconds blocked or waiting for a CPU"),
    ("wall", "microseconds on and off the CPU together"),
    ("alloc", "bytes allocated (JDK 11 and later, and a Node that is launched)"),
    ("lock", "microseconds waiting for monitors and java.util.concurrent locks"),
    ("nativemem", "bytes from malloc, operator new and mmap"),
    ("stall", "microseconds of long turns of Node's event loop and of JVM pauses, by the stack that caused them"),
    ("ttsp", "microseconds for which a JVM's safepoints waited, by the stack of the thread that they waited for"),
];

const PROBES: [(&str, &str, bool); 2] = [
    ("uprobe:FILE:FUNCTION", "calls of a function of a program or library", false),
    ("kprobe:FUNCTION", "calls of a function of the kernel", true),
];

#[derive(clap::Args)]
pub struct Arguments {
    /// Only events with this in their names, such as syscalls: or fault
    pattern: Option<String>,
}

pub fn run(arguments: &Arguments) -> Result<u8> {
    let access = Access::probe();
    let works = |event: &PerfEvent| {
        let event = PerfEvent { exclude_kernel: access != Access::Kernel, ..event.clone() };
        !event.is_out_of_sight() && perf::check(&event, false).is_ok()
    };
    let (hardware, software): (Vec<_>, Vec<_>) =
        PerfEvent::all().into_iter().filter(works).partition(PerfEvent::needs_pmu);
    let names = |events: Vec<PerfEvent>| events.into_iter().map(|event| event.name).collect::<Vec<_>>();
    let probes = PROBES.iter().filter(|(.., is_in_kernel)| function_probes::check(*is_in_kernel).is_ok());
    let groups = [
        ("Events of stackweave", OWN_EVENTS.iter().map(|(name, what)| format!("{name:<9} {what}")).collect(), ""),
        (
            "Probes",
            probes.map(|(name, what, _)| format!("{name:<20} {what}")).collect(),
            "they need root, and a kernel that has them",
        ),
        ("Software events", names(software), "perf events are forbidden; see `stackweave doctor`"),
        ("Hardware events", names(hardware), "this machine has no PMU, or it is not ours to use"),
        (
            "Tracepoints",
            PerfEvent::tracepoints().unwrap_or_default(),
            "tracefs cannot be read; see `stackweave doctor`",
        ),
    ];
    let parts: Vec<&str> = arguments.pattern.iter().flat_map(|pattern| pattern.split('*')).collect();
    super::print(|out| {
        for (title, all, excuse) in groups {
            let shown: Vec<&String> = all.iter().filter(|name| parts.iter().all(|part| name.contains(part))).collect();
            if !shown.is_empty() || parts.is_empty() {
                writeln!(out, "{title}:{}", if all.is_empty() { format!(" none ({excuse})") } else { String::new() })?;
                for name in &shown {
                    writeln!(out, "  {name}")?;
                }
            }
        }
        Ok(())
    })
}
