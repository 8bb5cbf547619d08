//! From perf's records to our events. It serves live rings and `perf.data` alike.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use linux_perf_event_reader::constants::{PERF_CONTEXT_KERNEL, PERF_CONTEXT_MAX, PERF_CONTEXT_USER};
use linux_perf_event_reader::{ContextSwitchRecord, CpuMode, EventRecord, Mmap2FileId, RawData, RawEventRecord};
use linux_perf_event_reader::{SampleRecord, TaskWasPreempted};

use super::{Event, Loss};
use crate::core::arch::SP;
use crate::core::model::{Address, Arch, KernelStack, Mapping, Sample, Snapshot, State, Timestamp, UserStack};

pub fn time(raw: &RawEventRecord<'_>) -> Timestamp {
    Timestamp::from_nanos(raw.timestamp().unwrap_or(0))
}

#[derive(Default)]
struct CallChain {
    kernel: Vec<Address>,
    user: Vec<Address>,
}

/// Each part of a call chain starts with a mark that tells whose it is.
fn call_chain(record: &SampleRecord<'_>) -> CallChain {
    let mut chain = CallChain::default();
    if let Some(entries) = &record.callchain {
        chain.user.reserve(entries.len());
        let mut context = 0;
        for entry in (0..entries.len()).filter_map(|index| entries.get(index)) {
            match context {
                _ if entry >= PERF_CONTEXT_MAX => context = entry,
                PERF_CONTEXT_KERNEL => chain.kernel.push(entry),
                PERF_CONTEXT_USER => chain.user.push(entry),
                _ => {}
            }
        }
    }
    if chain.kernel.is_empty() && chain.user.is_empty() {
        match record.cpu_mode {
            CpuMode::Kernel => chain.kernel.extend(record.ip),
            _ => chain.user.extend(record.ip),
        }
    }
    chain
}

/// One of this machine's.
pub fn sample(record: &SampleRecord<'_>) -> Sample {
    sample_of(Arch::HOST, record)
}

pub fn sample_of(arch: Arch, record: &SampleRecord<'_>) -> Sample {
    let chain = call_chain(record);
    let user = match &record.user_regs {
        Some(values) => {
            let registers = arch.registers_of_perf(|number| values.get(number));
            let used = record.user_stack.and_then(|(stack, size)| stack.get(0..stack.len().min(size as usize)));
            let stack = used.map(|copy| own_stack(arch, copy, registers.get(SP).unwrap_or(0))).unwrap_or_default();
            UserStack::Copied(Snapshot { chain: chain.user, ..Snapshot::new(registers, stack) })
        }
        None if chain.user.is_empty() => UserStack::None,
        None => UserStack::Chain(chain.user),
    };
    Sample {
        pid: record.pid.unwrap_or(0),
        tid: record.tid.unwrap_or(0),
        weight: 1,
        kernel: if chain.kernel.is_empty() { KernelStack::None } else { KernelStack::Addresses(chain.kernel) },
        user,
        ..Sample::default()
    }
}

/// A word of a tracepoint's record.
pub fn field(record: &SampleRecord<'_>, offset: usize) -> Option<u64> {
    Some(u64::from_ne_bytes(*record.raw?.as_slice().get(offset..)?.first_chunk()?))
}

pub fn call(record: &SampleRecord<'_>, argument: Option<u64>) -> Option<Event> {
    let values = record.user_regs.as_ref()?;
    let sp = Arch::HOST.registers_of_perf(|number| values.get(number)).get(SP)?;
    Some(Event::Call { pid: record.pid?, tid: record.tid?, sp, argument })
}

/// The copy without what lies past the end of the thread's stack.
fn own_stack(arch: Arch, copy: RawData<'_>, sp: Address) -> Vec<u8> {
    let (first, second) = match copy {
        RawData::Single(all) => (all, &[][..]),
        RawData::Split(first, second) => (first, second),
    };
    if let Some(length) = arch.below_descriptor(first, sp) {
        return first[..length].to_vec();
    }
    let length = arch.below_descriptor(second, sp.wrapping_add(first.len() as u64));
    [first, &second[..length.unwrap_or(second.len())]].concat()
}

fn code_mapping(start: Address, length: u64, offset: u64, path: RawData<'_>) -> Option<Box<Mapping>> {
    let range = start..start.checked_add(length)?;
    let path = OsStr::from_bytes(&path.as_slice()).into();
    Some(Box::new(Mapping { range, offset, executable: true, device: (0, 0), inode: 0, path }))
}

/// Any record but a sample.
pub fn side_band(raw: &RawEventRecord<'_>, record: EventRecord<'_>) -> Option<Event> {
    Some(match record {
        EventRecord::Mmap2(new) if new.protection & libc::PROT_EXEC as u32 != 0 => {
            let mut mapping = code_mapping(new.address, new.length, new.page_offset, new.path)?;
            if let Mmap2FileId::InodeAndVersion(file) = new.file_id {
                mapping.device = (file.major, file.minor);
                mapping.inode = file.inode;
            }
            Event::Map { pid: new.pid, mapping }
        }
        EventRecord::Mmap(new) if new.is_executable => {
            Event::Map { pid: new.pid, mapping: code_mapping(new.address, new.length, new.page_offset, new.path)? }
        }
        EventRecord::Comm(comm) => {
            let name = String::from_utf8_lossy(&comm.name.as_slice()).into_owned();
            if comm.is_execve {
                Event::Exec { pid: comm.pid, tid: comm.tid, name }
            } else {
                Event::Rename { pid: comm.pid, tid: comm.tid, name }
            }
        }
        EventRecord::Fork(task) => {
            Event::Fork { pid: task.pid, tid: task.tid, parent: task.ppid, parent_tid: task.ptid }
        }
        EventRecord::Exit(task) => Event::Exit { pid: task.pid, tid: task.tid },
        EventRecord::Lost(lost) => Event::Lost { loss: Loss::KernelRing, count: lost.count },
        EventRecord::Throttle(_) => Event::Lost { loss: Loss::Throttled, count: 1 },
        EventRecord::ContextSwitch(switch) => {
            let task = raw.common_data().ok()?;
            let (pid, tid) = (task.pid?, task.tid?);
            match switch {
                ContextSwitchRecord::In { .. } => Event::SwitchIn { pid, tid },
                ContextSwitchRecord::Out { preempted: TaskWasPreempted::Yes, .. } => {
                    Event::SwitchOut { pid, tid, state: State::Preempted }
                }
                ContextSwitchRecord::Out { .. } => Event::SwitchOut { pid, tid, state: State::Interruptible },
            }
        }
        _ => return None,
    })
}
