//! Who wakes a thread, from the tracepoint `sched:sched_waking`, which fires in the waker.
//!
//! The kernel gives that sample to the events of the woken thread too (`__perf_task` in include/trace/events/sched.h).
//! So the target's own events see the wake-ups that come from interrupts and from other processes.

use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use linux_perf_event_reader::SampleRecord;

use super::perf_event::PerfEvent;
use super::{Rate, Request, decode, tracefs};
use crate::core::advice::refuse;
use crate::core::model::{Interrupt, UserStack, Wakeup};
use crate::core::process::Process;

const TRACEPOINT: &str = "sched:sched_waking";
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

/// For the wakers of the waits that `waits` samples.
pub fn request(waits: &Request) -> Result<Request> {
    let rate = match waits.rate {
        Rate::AtMost(per_second) => Rate::AtMost(SAMPLES_FOR_A_WAIT * per_second),
        _ => Rate::Period(1),
    };
    let field = tracefs::fields(TRACEPOINT).into_iter().find(|(name, _)| name == "pid");
    let woken_field = field.map(|(_, offset)| offset);
    Ok(Request { copy: waits.copy, woken_field, ..Request::new(waits.probe, event()?, rate) })
}

pub fn decode(record: &SampleRecord<'_>, woken_field: usize) -> Option<Wakeup> {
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
    Some(Wakeup { woken, sample, interrupt, outsider: None })
}

/// Nothing is read of a process that is not being recorded, but its name.
pub fn leave_outside(wakeup: &mut Wakeup) {
    wakeup.sample.user = UserStack::None;
    let is_by_thread = wakeup.interrupt != Interrupt::Hard && wakeup.sample.pid > 0;
    wakeup.outsider = Some(is_by_thread.then(|| Process(wakeup.sample.pid).name()).flatten().unwrap_or_default());
}
