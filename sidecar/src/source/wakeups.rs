//! Who wakes a thread, from the tracepoint `sched:sched_waking`, which fires in the waker.
//!
//! The kernel gives that sample to the events of the woken thread too (`__perf_task` in include/trace/events/sched.h).
//! So the target's own events would see the wake-ups that come from interrupts and from other processes. But where
//! `perf_swevent_event` in kernel/events/core.c passes over events that are not active, it drops those. There the
//! timeout that a thread has set, from `timer:hrtimer_start`, still tells which waits a timer has ended.

use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use linux_perf_event_reader::SampleRecord;

use super::perf_event::PerfEvent;
use super::request::Tracing;
use super::{Event, Rate, Request, StackCopy, decode, tracefs};
use crate::core::advice::refuse;
use crate::core::model::{Interrupt, Timestamp, UserStack, Wakeup};
use crate::core::process::Process;

const TRACEPOINT: &str = "sched:sched_waking";
const TIMER_TRACEPOINT: &str = "timer:hrtimer_start";
/// Of all timers, those that end a wait. Linux before 6.3 refuses this filter.
const TIMER_FILTER: &str = "function.function == hrtimer_wakeup";
/// A later expiry is a date, since no machine has been up for so long.
const LONGEST_UPTIME: Duration = Duration::from_secs(30 * 365 * 86_400);
/// `common_flags` of every tracepoint's record, and two of its bits (`enum trace_flag_type`).
const FLAGS_FIELD: usize = 2;
const IN_HARD_INTERRUPT: u8 = 0x08;
const IN_SOFT_INTERRUPT: u8 = 0x10;
/// `PROC_PID_INIT_INO`.
const FIRST_PID_NAMESPACE: u64 = 0xefff_fffc;
/// A wake-up within the target gives two samples, and is of use only if its wait has had one.
const SAMPLES_FOR_A_WAIT: u64 = 4;

/// Refuses a host on which wakers cannot be had.
pub fn event() -> Result<PerfEvent> {
    if std::fs::metadata("/proc/self/ns/pid").is_ok_and(|namespace| namespace.ino() != FIRST_PID_NAMESPACE) {
        refuse!(
            "--wakers cannot tell who is woken: the kernel gives the host's thread ids, and this is a pid namespace",
            "run it on the host, or with `docker run --pid host`"
        );
    }
    PerfEvent::parse(TRACEPOINT, &[])
}

fn rate(waits: &Request) -> Rate {
    match waits.rate {
        Rate::AtMost(per_second) => Rate::AtMost(SAMPLES_FOR_A_WAIT * per_second),
        _ => Rate::Period(1),
    }
}

/// For the wakers of the waits that `waits` samples.
pub fn request(waits: &Request) -> Result<Request> {
    let tracing = tracefs::offset(TRACEPOINT, "pid").map(|woken| Tracing::Waking { woken });
    Ok(Request { copy: waits.copy, tracing, ..Request::new(waits.probe, event()?, rate(waits)) })
}

/// For their timeouts.
pub fn timer_request(waits: &Request) -> Option<Request> {
    let event = PerfEvent { filter: Some(TIMER_FILTER.into()), ..PerfEvent::parse(TIMER_TRACEPOINT, &[]).ok()? };
    let tracing = Some(Tracing::Timer { expiry: tracefs::offset(TIMER_TRACEPOINT, "softexpires")? });
    Some(Request { copy: StackCopy::NONE, tracing, ..Request::new(waits.probe, event, rate(waits)) })
}

pub fn timeout(record: &SampleRecord<'_>, expiry_field: usize) -> Option<Event> {
    let on_its_clock = Duration::from_nanos(decode::field(record, expiry_field)?);
    let expiry = if on_its_clock < LONGEST_UPTIME {
        Timestamp::BOOT + on_its_clock
    } else {
        Timestamp::now() + on_its_clock - SystemTime::UNIX_EPOCH.elapsed().ok()?
    };
    Some(Event::Timeout { tid: record.tid?, expiry })
}

pub fn wakeup(record: &SampleRecord<'_>, woken_field: usize) -> Option<Event> {
    let fields = record.raw?.as_slice();
    let interrupt = match fields.get(FLAGS_FIELD)? {
        flags if flags & IN_HARD_INTERRUPT != 0 => Interrupt::Hard,
        flags if flags & IN_SOFT_INTERRUPT != 0 => Interrupt::Soft,
        _ => Interrupt::None,
    };
    let woken = i32::from_ne_bytes(*fields.get(woken_field..)?.first_chunk()?);
    let mut sample = decode::sample(record);
    if interrupt == Interrupt::Hard {
        sample.user = UserStack::None;
    }
    Some(Event::Wakeup(Box::new(Wakeup { woken, sample, interrupt, outsider: None })))
}

/// Nothing is read of a process that is not being recorded, but its name.
pub fn leave_outside(wakeup: &mut Wakeup) {
    wakeup.sample.user = UserStack::None;
    let is_by_thread = wakeup.interrupt != Interrupt::Hard && wakeup.sample.pid > 0;
    wakeup.outsider = Some(is_by_thread.then(|| Process(wakeup.sample.pid).name()).flatten().unwrap_or_default());
}
