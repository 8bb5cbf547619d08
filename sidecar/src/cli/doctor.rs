//! `stackweave doctor`. It only looks: it sends no signal and loads nothing into a target.

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit};

use crate::core::advice::{Advice, Right};
use crate::core::process::{Process, ProcessMemory, find, kernel_setting, raise_descriptor_limit};
use crate::core::runtime::bundle::Bundle;
use crate::core::runtime::hotspot::agent::link;
use crate::core::runtime::hotspot::{Jvm, attach};
use crate::core::session::runtimes_of;
use crate::core::source::MAX_TASK_EVENTS;
use crate::core::source::exact::{Exact, MAX_STACK};
use crate::core::source::perf::{self, Access};
use crate::core::source::perf_event::PerfEvent;
use crate::core::symbol::Kernel;
use crate::core::text::printable;

const LOCKED_MEMORY: u64 = 8 << 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// Look at this target too: a pid, or a name that matches one process
    #[arg(short, long, value_name = "PID")]
    pid: Option<String>,
}

/// What was looked at, and how it stands.
type Check = (&'static str, Result<String, Advice>);

fn holds(
    condition: bool,
    good: impl Into<String>,
    cause: impl Into<String>,
    cure: impl Into<String>,
) -> Result<String, Advice> {
    if condition { Ok(good.into()) } else { Err(Advice::new(cause, cure)) }
}

fn of_host(access: Access) -> Vec<Check> {
    let level = kernel_setting("perf_event_paranoid").unwrap_or(2);
    let cycles = PerfEvent::parse("cycles:u", &[])
        .map_err(|error| Advice::of(&error))
        .and_then(|event| perf::check(&event, true));
    let locked = getrlimit(Resource::RLIMIT_MEMLOCK).map_or(0, |(soft, _)| soft);
    let is_privileged = access == Access::Kernel && (Right::Sample.way().is_none() || level <= 0);
    let exact = access.require().and_then(|()| Exact::load(0, MAX_STACK)).map_err(|Advice { cause, cure }| {
        Advice::new(format!("{cause}, so perf copies a fixed 64 KB of each stack"), cure)
    });
    let scope = kernel_setting("yama/ptrace_scope").unwrap_or(0);
    let may_read = scope == 0 || scope < 3 && Right::ReadProcesses.way().is_none();
    let unread =
        format!("kernel.yama.ptrace_scope is {scope}, so -p cannot name generated code or read a thread that waits");
    vec![
        ("perf events", access.advice().map_or(Ok("the user's and the kernel's frames".into()), Err)),
        ("exact capture", exact.map(|_| "a BPF program copies stacks of up to 1 MB".into())),
        (
            "kernel names",
            holds(
                !Kernel::running().is_hidden(),
                "/proc/kallsyms",
                "/proc/kallsyms hides its addresses",
                Kernel::cure_for_hidden_names(),
            ),
        ),
        (
            "-a and --cgroup",
            holds(
                is_privileged,
                "allowed",
                format!("they need a privilege: kernel.perf_event_paranoid is {level}"),
                Right::Sample.or(&["`sysctl kernel.perf_event_paranoid=0`"]),
            ),
        ),
        ("other processes", holds(may_read, "their memory can be read", unread, ProcessMemory::cure_for_refusal())),
        ("hardware events", cycles.map(|()| "there is a PMU".into())),
        (
            "tracepoints",
            holds(
                PerfEvent::tracepoints().is_some(),
                "tracefs can be read",
                "tracefs cannot be read",
                Right::Mount.or(&["have a tracefs that you can read at /sys/kernel/tracing"]),
            ),
        ),
        (
            "locked memory",
            holds(
                Right::LockMemory.way().is_none() || locked >= LOCKED_MEMORY,
                "enough for the rings of `-e cpu` at the default rate",
                format!("the limit is {} KB, so rings are small", locked >> 10),
                Right::LockMemory.or(&["`ulimit -l 65536`"]),
            ),
        ),
        (
            "agent",
            Bundle::standard()
                .map(|bundle| format!("it can be unpacked into {}", bundle.path().display()))
                .map_err(|error| Advice::of(&error)),
        ),
    ]
}

fn of_jvm(process: Process) -> Vec<Check> {
    let jvm = Jvm::open(process);
    let walker = match jvm.as_ref().map(|jvm| (jvm.version(), jvm.is_walkable())) {
        Some((Some(version), Ok(()))) => Ok(format!("JDK {version}, whose layout is known")),
        Some((_, Err(missing))) => {
            Err(Advice::new(format!("the JVM's layout is unknown: it has no {missing}"), "use `--java asgct`"))
        }
        _ => Err(Advice::new("the JVM's tables cannot be read", Right::ReadProcesses.or(&["use `--java asgct`"]))),
    };
    let agent = match link::beacon(process).map(|beacon| beacon.version) {
        Some(version) if link::SERVED_VERSIONS.contains(&version) => Ok("the agent is loaded".into()),
        Some(version) => Err(Advice::new(
            format!("it has an agent of wire version {version}"),
            "use the stackweave that came with that agent, or `--java vm`",
        )),
        None => attach::check(process, true)
            .map(|_| "the JVM can be attached to".into())
            .map_err(|error| Advice::of(&error)),
    };
    let flag = jvm.as_ref().and_then(Jvm::describes_every_pc);
    let is_precise = flag == Some(true) || crate::core::runtime::hotspot::launch::began_with_agent(process);
    let cure = "start the JVM with -XX:+UnlockDiagnosticVMOptions -XX:+DebugNonSafepoints";
    let precision = holds(
        is_precise,
        "described at every pc",
        if flag.is_some() {
            "code from before any agent came is described only at safepoints, so time can show in a neighbouring method"
        } else {
            "the JVM's flags cannot be read, so its code may be described only at safepoints"
        },
        cure,
    );
    let version = jvm.and_then(|jvm| jvm.version());
    let allocations = holds(
        version.is_none_or(|version| version >= 11),
        "the JVM can sample its heap",
        "it needs JDK 11 or later",
        "use -e page-faults",
    );
    vec![("--java vm", walker), ("--java asgct", agent), ("inlined methods", precision), ("-e alloc", allocations)]
}

fn of_target(process: Process, access: Access) -> Vec<Check> {
    let status = process.status().unwrap_or_default();
    let place = if process.foreign_namespace("mnt").is_some() {
        format!(", in a container as pid {}", status.inner_tid)
    } else {
        String::new()
    };
    let (threads, limit) = (process.threads().len() as u64, raise_descriptor_limit());
    let needed = (threads * perf::online_cpus().len() as u64).min(MAX_TASK_EVENTS as u64) + 400;
    let event = PerfEvent { exclude_kernel: access != Access::Kernel, ..PerfEvent::clock() };
    let opened = perf::builder(&event)
        .observe_pid(process.living_thread())
        .build()
        .map(|_| "it can be sampled".into())
        .map_err(|error| perf::explain(&event, &error));
    let mut checks = vec![
        (
            "target",
            Ok(format!(
                "{} ({}), uid {}, {threads} threads{place}",
                process.0,
                process.name().unwrap_or_default(),
                status.uid
            )),
        ),
        ("its events", opened),
        (
            "its memory",
            holds(
                ProcessMemory::open(process).is_ok(),
                "it can be read",
                "it cannot be read, so generated code lacks names",
                ProcessMemory::cure_for_refusal(),
            ),
        ),
        (
            "descriptors",
            holds(
                limit >= needed,
                format!("{limit} are allowed"),
                format!("{limit} are allowed, and up to {needed} are needed"),
                format!("start it under `ulimit -n {needed}`, which takes CAP_SYS_RESOURCE"),
            ),
        ),
    ];
    if Jvm::is_in(process) {
        checks.extend(of_jvm(process));
    } else if let (runtimes, notes) = runtimes_of(process)
        && let Some(runtime) = runtimes.first()
    {
        let verdict =
            notes.into_iter().next().map_or(Ok(format!("{}, whose frames can be named", runtime.engine)), Err);
        checks.push(("its runtime", verdict));
    }
    checks
}

pub fn run(arguments: &Arguments) -> Result<u8> {
    let (access, target) = (Access::probe(), arguments.pid.as_deref().map(find::process));
    let mut checks = of_host(access);
    checks.extend(target.iter().flatten().flat_map(|process| of_target(*process, access)));
    super::print(|out| {
        checks.iter().try_for_each(|(subject, verdict)| match verdict {
            Ok(detail) => writeln!(out, "ok       {subject}: {}", printable(detail)),
            Err(advice) => {
                writeln!(out, "{}", advice.render(&format!("missing  {subject}")).replace("\n  ", "\n         "))
            }
        })
    })?;
    target.transpose().map(|_| 0)
}
