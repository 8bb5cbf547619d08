//! Opening a perf event, and telling why the kernel would not.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use linux_perf_event_reader::{Endianness, PerfEventAttr, RecordParseInfo};
use nix::errno::Errno;
use perf_event::events::Software;
use perf_event::{Builder, Clock, Counter, SampleFlag};
use perf_event_open_sys::bindings;

pub use super::cpus::online_cpus;
use super::perf_event::PerfEvent;
use super::tracefs;
use crate::core::advice::{Advice, Right};
use crate::core::process::{Process, Release, kernel_setting};

/// For `use_clockid`.
const OLDEST_KERNEL: [u32; 2] = [4, 1];

/// What the kernel lets this process sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Kernel,
    UserOnly,
    Forbidden(Errno),
}

impl Access {
    pub fn probe() -> Self {
        let opens = |exclude_kernel| builder(&PerfEvent { exclude_kernel, ..PerfEvent::clock() }).build().map(drop);
        match opens(false).map(|()| Self::Kernel).or_else(|_| opens(true).map(|()| Self::UserOnly)) {
            Ok(access) => access,
            Err(error) => Self::Forbidden(Errno::from_raw(error.raw_os_error().unwrap_or(0))),
        }
    }

    /// Refuses a host that has no perf events for us at all.
    pub(crate) fn require(self) -> Result<(), Advice> {
        match self {
            Self::Forbidden(_) => self.advice().map_or(Ok(()), Err),
            Self::Kernel | Self::UserOnly => Ok(()),
        }
    }

    /// What is missing, and what would mend it.
    pub fn advice(self) -> Option<Advice> {
        let level = kernel_setting("perf_event_paranoid").unwrap_or(2);
        match self {
            Self::Kernel => None,
            Self::UserOnly => Some(Advice::new(
                format!(
                    "the kernel's frames and the time spent there are missing: kernel.perf_event_paranoid is {level}"
                ),
                Right::Sample.or(&["`sysctl kernel.perf_event_paranoid=1`", "pass --user-only"]),
            )),
            Self::Forbidden(errno) => {
                let is_filtered = Process::current().status().is_ok_and(|status| status.seccomp);
                Some(Refusal { errno, level, is_filtered, release: Release::running() }.advice())
            }
        }
    }
}

/// The kernel's refusal of the plainest event.
struct Refusal {
    errno: Errno,
    /// `kernel.perf_event_paranoid`
    level: i64,
    is_filtered: bool,
    release: Release,
}

impl Refusal {
    /// The setting answers EACCES, and the seccomp profiles of container runtimes and of systemd EPERM or ENOSYS.
    fn advice(&self) -> Advice {
        let Self { errno, level, is_filtered, release } = self;
        let capability = if *level > 2 || release.is_before([5, 8]) { "SYS_ADMIN" } else { "PERFMON" };
        let for_container = format!(
            "profile from the host, or give the container CAP_{capability} (`docker run --cap-add {capability}`)"
        );
        match errno {
            Errno::EINVAL | Errno::E2BIG if release.is_before(OLDEST_KERNEL) => Advice::new(
                format!("{release} is too old: its perf events have no monotonic clock"),
                "use Linux 4.1 or later",
            ),
            Errno::EACCES if *level > 2 => Advice::new(
                format!("perf events are forbidden: kernel.perf_event_paranoid is {level}, which takes CAP_SYS_ADMIN"),
                Right::Mount.or(&["`sysctl kernel.perf_event_paranoid=1`"]),
            ),
            Errno::ENOSYS if !is_filtered => Advice::new(
                "perf events are forbidden: this kernel or sandbox has none",
                "use a kernel that is built with CONFIG_PERF_EVENTS",
            ),
            _ if *is_filtered => {
                Advice::new(format!("perf events are forbidden ({errno}) by a seccomp profile"), for_container)
            }
            _ => Advice::new(format!("perf events are forbidden ({errno})"), for_container),
        }
    }
}

/// Whether events of a whole CPU can be opened. The one that is tried counts nothing, and is never enabled.
pub fn may_sample_cpus() -> bool {
    builder(&PerfEvent::dummy()).any_pid().one_cpu(online_cpus()[0]).build().is_ok()
}

/// A disabled event on this thread, for the caller to aim.
pub fn builder<'a>(event: &PerfEvent) -> Builder<'a> {
    let mut builder = Builder::new(Software::DUMMY);
    builder.exclude_user(event.exclude_user).exclude_kernel(event.exclude_kernel).exclude_hv(event.exclude_kernel);
    builder.exclude_callchain_kernel(event.exclude_kernel).clockid(Clock::MONOTONIC);
    let attributes = builder.attrs_mut();
    attributes.type_ = event.kind;
    attributes.config = event.config[0];
    attributes.__bindgen_anon_3.config1 = event.config[1];
    attributes.__bindgen_anon_4.config2 = event.config[2];
    attributes.set_precise_ip(event.precise.into());
    builder
}

/// Adds what every record needs, and with `side_band` the records of mappings, names, forks and exits.
pub fn for_records(builder: &mut Builder<'_>, side_band: bool) {
    builder.sample(SampleFlag::IDENTIFIER | SampleFlag::TID | SampleFlag::TIME).sample_id_all(true);
    builder.mmap(side_band).mmap2(side_band).comm(side_band).comm_exec(side_band).task(side_band);
}

pub fn parse_info(builder: &Builder<'_>) -> io::Result<RecordParseInfo> {
    let attributes = builder.attrs();
    // SAFETY: the structure is plain data without padding, and is borrowed for as long as the slice is used.
    let bytes = unsafe { std::slice::from_raw_parts(std::ptr::from_ref(attributes).cast(), size_of_val(attributes)) };
    let (parsed, _) = PerfEventAttr::parse::<&[u8], byteorder::LittleEndian>(bytes)?;
    Ok(RecordParseInfo::new(&parsed, Endianness::LittleEndian))
}

pub fn descriptor(counter: &Counter) -> BorrowedFd<'_> {
    // SAFETY: the counter owns the descriptor, and outlives the borrow.
    unsafe { BorrowedFd::borrow_raw(counter.as_raw_fd()) }
}

pub fn set_period(counter: &Counter, period: u64) -> io::Result<()> {
    // The kernel wants a pointer, where `ioctls::PERIOD` of perf-event-open-sys2 5.0 passes the value.
    // SAFETY: the request reads one `u64`.
    Ok(Errno::result(unsafe { libc::ioctl(counter.as_raw_fd(), bindings::PERIOD as libc::Ioctl, &period) })
        .map(drop)?)
}

pub fn redirect(counter: &Counter, to: &Counter) -> io::Result<()> {
    redirect_to(counter, descriptor(to))
}

pub(super) fn redirect_to(counter: &Counter, to: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: the request takes a descriptor by value.
    Ok(Errno::result(unsafe { libc::ioctl(counter.as_raw_fd(), bindings::SET_OUTPUT as libc::Ioctl, to.as_raw_fd()) })
        .map(drop)?)
}

pub fn set_program(counter: &Counter, program: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: the request takes a descriptor by value.
    Ok(Errno::result(unsafe {
        libc::ioctl(counter.as_raw_fd(), bindings::SET_BPF as libc::Ioctl, program.as_raw_fd())
    })
    .map(drop)?)
}

/// Opens the event that `builder` was made for.
pub fn open(builder: &Builder<'_>, event: &PerfEvent) -> io::Result<Counter> {
    let counter = builder.build()?;
    if let Some(filter) = &event.filter {
        // SAFETY: the request reads a NUL-terminated string.
        Errno::result(unsafe {
            libc::ioctl(
                counter.as_raw_fd(),
                bindings::SET_FILTER as libc::Ioctl,
                CString::new(filter.as_str())?.as_ptr(),
            )
        })?;
    }
    Ok(counter)
}

/// Tries an event on ourselves, so that a bad one is refused before anything starts.
pub fn check(event: &PerfEvent, sampling: bool) -> Result<(), Advice> {
    let mut builder = builder(event);
    builder.sample_period(if sampling { 1 << 30 } else { 0 });
    builder.build().map_err(|error| explain(event, &error))?;
    open(&builder, event).map(drop).map_err(|_| {
        let (name, filter) = (&event.name, event.filter.as_deref().unwrap_or_default());
        let fields: Vec<String> = tracefs::fields(name).into_iter().map(|(field, _)| field).collect();
        Advice::new(
            format!("the kernel refuses the filter `{filter}` for {name}"),
            format!("compare its fields, as in `a == 1 && b > 2`: {}", fields.join(", ")),
        )
    })
}

fn can_only_be_counted(event: &PerfEvent) -> bool {
    builder(event).build().is_ok() && builder(event).sample_period(1 << 30).build().is_err()
}

/// Refuses a kernel that has no records of switches.
pub(super) fn check_switches() -> Result<(), Advice> {
    let release = Release::running();
    if release.is_before([4, 3]) && builder(&PerfEvent::dummy()).context_switch(true).build().is_err() {
        return Err(Advice::new(
            format!("{release} is too old for waits"),
            "use Linux 4.3 or later, or -e context-switches",
        ));
    }
    Ok(())
}

pub fn explain(event: &PerfEvent, error: &io::Error) -> Advice {
    let name = &event.name;
    match Errno::from_raw(error.raw_os_error().unwrap_or(0)) {
        Errno::EOPNOTSUPP | Errno::EINVAL if event.needs_pmu() && can_only_be_counted(event) => Advice::new(
            format!("`{name}` can be counted here, but not sampled"),
            format!("use `stackweave stat -e {name}`, or -e cpu"),
        ),
        Errno::ENOENT | Errno::EOPNOTSUPP | Errno::ENODEV | Errno::EINVAL if event.needs_pmu() => Advice::new(
            format!(
                "`{name}` needs a hardware counter that this machine lacks, or cannot sample; virtual machines often have no PMU"
            ),
            "use -e cpu; `stackweave list` shows what this machine has",
        ),
        Errno::EMFILE | Errno::ENFILE => Advice::new(
            format!("cannot open `{name}` on every thread: there are too few descriptors"),
            Right::RaiseLimits.or(&["raise the hard limit (`ulimit -Hn`)"]),
        ),
        Errno::EACCES | Errno::EPERM | Errno::ENOSYS => match Access::probe() {
            access @ Access::Forbidden(_) => access.advice().unwrap_or(Advice::fact("perf events are forbidden")),
            _ => {
                let level = kernel_setting("perf_event_paranoid").unwrap_or(2);
                Advice::new(
                    format!("no permission to open `{name}` on this target: kernel.perf_event_paranoid is {level}"),
                    match Right::Sample.way() {
                        Some(way) => format!(
                            "{way}; or `sysctl kernel.perf_event_paranoid=1` for your own processes, and 0 for -a and --cgroup"
                        ),
                        None => Right::ReadProcesses.or(&["look for a denial in the log of SELinux or AppArmor"]),
                    },
                )
            }
        },
        _ => Advice::new(format!("cannot open `{name}`: {error}"), "`stackweave doctor` tells what works here"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_refusal_gets_its_own_cause_and_cure() {
        let table = [
            (Errno::EINVAL, 2, false, "3.10.0-327.el7", "Linux 3.10.0-327.el7 is too old"),
            (Errno::EACCES, 3, true, "6.1.0", "paranoid is 3"),
            (
                Errno::EPERM,
                4,
                true,
                "6.8.0",
                "seccomp profile profile from the host, or give the container CAP_SYS_ADMIN",
            ),
            (Errno::EPERM, 2, true, "5.4.0", "CAP_SYS_ADMIN"),
            (Errno::EPERM, 2, true, "5.10.0", "CAP_PERFMON"),
            (Errno::ENOSYS, 2, false, "4.4.0", "has none"),
        ];
        for (errno, level, is_filtered, release, text) in table {
            let Advice { cause, cure } =
                Refusal { errno, level, is_filtered, release: Release(release.into()) }.advice();
            assert!(format!("{cause} {cure}").contains(text), "{cause} {cure}");
        }
    }
}
