//! From perf's records to our events. It serves live rings and `perf.data` alike.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use linux_perf_event_reader::{ContextSwitchRecord, CpuMode, EventRecord, Mmap2FileId, RawData, RawEventRecord};
use linux_perf_event_reader::{SampleRecord, TaskWasPreempted};

use super::x86_64::below_descriptor;
use super::{Event, Loss, Sample, State};
use crate::target::Mapping;
use crate::unwind::x86_64::{PERF_NUMBERS, Registers, SP};

/// A call chain has these marks before its parts. Others lie between them and the top.
const CONTEXT_KERNEL: u64 = -128i64 as u64;
const CONTEXT_USER: u64 = -512i64 as u64;
const FIRST_CONTEXT: u64 = -4095i64 as u64;

pub fn sample(record: &SampleRecord<'_>) -> Sample {
    let mut sample =
        Sample { pid: record.pid.unwrap_or(0), tid: record.tid.unwrap_or(0), weight: 1, ..Sample::default() };
    sample.chain.reserve(record.callchain.as_ref().map_or(0, |chain| chain.len()));
    let mut context = 0;
    for address in record.callchain.iter().flat_map(|chain| (0..chain.len()).filter_map(|index| chain.get(index))) {
        match context {
            _ if address >= FIRST_CONTEXT => context = address,
            CONTEXT_KERNEL => sample.kernel.push(address),
            CONTEXT_USER => sample.chain.push(address),
            _ => {}
        }
    }
    if sample.kernel.is_empty() && sample.chain.is_empty() {
        if record.cpu_mode == CpuMode::Kernel { &mut sample.kernel } else { &mut sample.chain }.extend(record.ip);
    }
    sample.registers = record.user_regs.as_ref().map(|values| {
        let mut registers = Registers::default();
        (0..).zip(PERF_NUMBERS).for_each(|(ours, theirs)| registers.set(ours, values.get(theirs)));
        registers
    });
    let used = record.user_stack.and_then(|(stack, size)| stack.get(0..stack.len().min(size as usize)));
    let sp = sample.registers.and_then(|registers| registers.get(SP)).unwrap_or(0);
    sample.stack = used.map(|stack| own_stack(stack, sp)).unwrap_or_default();
    sample
}

fn own_stack(copy: RawData<'_>, sp: u64) -> Vec<u8> {
    let (first, second) = match copy {
        RawData::Single(all) => (all, &[][..]),
        RawData::Split(first, second) => (first, second),
    };
    if let Some(length) = below_descriptor(first, sp) {
        return first[..length].to_vec();
    }
    let length = below_descriptor(second, sp.wrapping_add(first.len() as u64));
    [first, &second[..length.unwrap_or(second.len())]].concat()
}

/// Any record but a sample.
pub fn side_band(raw: &RawEventRecord<'_>, record: EventRecord<'_>) -> Option<Event> {
    let map = |pid, start: u64, length, offset, path: RawData<'_>, (device, inode)| {
        let (range, path) = (start..start.checked_add(length)?, OsStr::from_bytes(&path.as_slice()).into());
        Some(Event::Map { pid, mapping: Box::new(Mapping { range, offset, executable: true, device, inode, path }) })
    };
    match record {
        EventRecord::Mmap2(new) if new.protection & libc::PROT_EXEC as u32 != 0 => {
            let file = match new.file_id {
                Mmap2FileId::InodeAndVersion(file) => ((file.major, file.minor), file.inode),
                Mmap2FileId::BuildId(_) => ((0, 0), 0),
            };
            map(new.pid, new.address, new.length, new.page_offset, new.path, file)
        }
        EventRecord::Mmap(new) if new.is_executable => {
            map(new.pid, new.address, new.length, new.page_offset, new.path, ((0, 0), 0))
        }
        EventRecord::Comm(comm) => {
            let name = String::from_utf8_lossy(&comm.name.as_slice()).into_owned();
            Some(Event::Name { pid: comm.pid, tid: comm.tid, name, exec: comm.is_execve })
        }
        EventRecord::Fork(task) => {
            Some(Event::Fork { pid: task.pid, tid: task.tid, parent: task.ppid, parent_tid: task.ptid })
        }
        EventRecord::Exit(task) => Some(Event::Exit { pid: task.pid, tid: task.tid }),
        EventRecord::Lost(lost) => Some(Event::Lost(Loss::KernelRing, lost.count)),
        EventRecord::ContextSwitch(switch) => {
            let out = match switch {
                ContextSwitchRecord::In { .. } => None,
                ContextSwitchRecord::Out { preempted: TaskWasPreempted::Yes, .. } => Some(State::Preempted),
                ContextSwitchRecord::Out { .. } => Some(State::Interruptible),
            };
            let task = raw.common_data().ok()?;
            Some(Event::Switch { pid: task.pid?, tid: task.tid?, out })
        }
        _ => None,
    }
}
