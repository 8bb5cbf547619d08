//! Reads the state of a VM's safepoints. The tables for debuggers lack it, so it takes the library's symbols.

use rustc_hash::FxHashMap;

use super::tracker::{Look, Phase, Stamps};
use crate::core::advice::Advice;
use crate::core::model::{Address, Memory, Pid, Timestamp};
use crate::core::process::Process;
use crate::core::runtime::hotspot::Jvm;
use crate::core::runtime::hotspot::agent::tids::Tids;
use crate::core::runtime::hotspot::threads::Threads;

const VARIABLES: [&str; 7] = [
    "_ZN20SafepointSynchronize6_stateE",
    "_ZN20SafepointSynchronize18_safepoint_counterE",
    "_ZN8VMThread17_cur_vm_operationE",
    "_ZN16SafepointTracing29_last_safepoint_begin_time_nsE",
    "_ZN16SafepointTracing28_last_safepoint_sync_time_nsE",
    "_ZN16SafepointTracing27_last_safepoint_end_time_nsE",
    "_ZN16SafepointTracing17_last_app_time_nsE",
];
/// `SynchronizeState` in safepoint.hpp.
const SYNCHRONIZING: i32 = 1;
const SYNCHRONIZED: i32 = 2;
/// An object points past the first two words of its class's table.
const VTABLE_HEADER: u64 = 16;
/// `VM_Operation::_calling_thread` is its first field.
const CALLING_THREAD: u64 = 8;

pub struct Reader {
    jvm: Jvm,
    threads: Threads,
    tids: Tids,
    state: Address,
    counter: Address,
    operation: Address,
    stamps: Option<[Address; 4]>,
    clock_offset: i64,
    /// By the table of each class of operations, its name.
    operations: FxHashMap<Address, String>,
}

impl Reader {
    /// `None` while the VM is starting.
    pub fn open(process: Process) -> Option<Result<Self, Advice>> {
        let jvm = Jvm::open(process)?;
        let (threads, (library, bias)) = (jvm.threads()?, Jvm::library(process)?);
        let [state, counter, operation, stamps @ ..] =
            library.addresses(VARIABLES).map(|linked| Some(linked?.wrapping_add(bias)));
        let (Some(state), Some(counter), Some(operation)) = (state, counter, operation) else {
            return Some(Err(Advice::new(
                format!("the safepoints of process {} cannot be seen, as its libjvm.so is stripped", process.0),
                "use a JDK that keeps its symbols, as Temurin's and Debian's do",
            )));
        };
        let name_of = |symbol: &str| {
            Some(symbol.strip_prefix("_ZTV")?.trim_start_matches(char::is_numeric).strip_prefix("VM_")?.into())
        };
        let tables = library.symbols_from("_ZTV").into_iter();
        Some(Ok(Self {
            jvm,
            threads,
            tids: Tids::new(process),
            state,
            counter,
            operation,
            stamps: stamps.into_iter().collect::<Option<Vec<_>>>().and_then(|all| all.try_into().ok()),
            clock_offset: process.clock_offset(),
            operations: tables
                .filter_map(|(symbol, linked)| {
                    Some((linked.wrapping_add(bias).wrapping_add(VTABLE_HEADER), name_of(&symbol)?))
                })
                .collect(),
        }))
    }

    /// Whether its times are the VM's own, and not those of the looks.
    pub fn is_exact(&self) -> bool {
        self.stamps.is_some()
    }

    /// `None` once the process has ended.
    pub fn look(&self) -> Option<Look> {
        let (memory, time) = (self.jvm.fresh(), Timestamp::now());
        // It is odd from some time in a safepoint to its end.
        let counter = memory.i32(self.counter)? as u32;
        let Some(places) = self.stamps else {
            let phase = match memory.i32(self.state)? {
                SYNCHRONIZING => Phase::Stopping,
                SYNCHRONIZED if counter % 2 == 1 => Phase::Stopped,
                _ => Phase::Running,
            };
            return Some(Look { time, phase, count: counter / 2, stamps: None });
        };
        let [begin, reached, end, since_last] = places.map(|place| memory.u64(place));
        let (begin, now) = (begin?, Timestamp::now());
        let ours = |nanos: u64| Timestamp::from_nanos(nanos.saturating_add_signed(-self.clock_offset)).min(now);
        let [reached, end] = [reached?, end?].map(|nanos| (nanos >= begin).then(|| ours(nanos)));
        let phase = match (reached, end) {
            (_, Some(_)) => Phase::Running,
            (Some(_), None) => Phase::Stopped,
            (None, None) => Phase::Stopping,
        };
        let stamps = Stamps { begin: ours(begin), reached, end, end_before: ours(begin.saturating_sub(since_last?)) };
        Some(Look { time, phase, count: counter / 2, stamps: Some(stamps) })
    }

    fn outer(&mut self, thread: Address) -> Option<Pid> {
        let inner = self.threads.tid(thread, self.jvm.fresh())?;
        self.tids.allow_search();
        self.tids.outer(inner as u32).filter(|tid| self.jvm.process.has_thread(*tid))
    }

    /// The name of the present operation, and the thread that has asked for it.
    pub fn operation(&mut self) -> Option<(String, Option<Pid>)> {
        let memory = self.jvm.fresh();
        let operation = memory.u64(self.operation)?;
        let name = self.operations.get(&memory.u64(operation)?)?.clone();
        Some((name, memory.word(operation, CALLING_THREAD).and_then(|thread| self.outer(thread))))
    }

    /// The threads that have yet to stop.
    pub fn laggards(&mut self) -> Vec<Pid> {
        let running = self.threads.in_java_or_vm(self.jvm.fresh());
        running.into_iter().filter_map(|thread| self.outer(thread)).collect()
    }
}
