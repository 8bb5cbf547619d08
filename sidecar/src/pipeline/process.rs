//! What is known of one process: its code, its threads and its runtimes.

use std::io::ErrorKind;
use std::rc::Rc;
use std::time::Duration;

use super::jit_names::{JitNames, LATENESS};
use super::moved_code;
use super::named::NameCache;
use super::runtimes::Runtimes;
use super::summary::Summary;
use super::threads::Threads;
use crate::core::advice::Advice;
use crate::core::model::{Asks, Clock, Mapping, NoMemory, Pid, Preferences, Timestamp};
use crate::core::process::{PerfMap, ProcessMemory, ProcessView};
use crate::core::profile::{Owner, OwnerId, Profile};
use crate::core::runtime::{Durability, PerfMapUse, Runtime, Settings, cure_for_unmapped};
use crate::core::symbol::jit::Feed;
use crate::core::symbol::{AddressSpace, Modules, Region};
use crate::core::unwind::Untabled;

const MAX_THREAD_NAME_AGE: Duration = Duration::from_secs(1);
const MAX_UNEXAMINED: usize = 1 << 12;
/// After so many panics in its walks, its stacks are no longer walked.
const MAX_PANICS: u32 = 3;

/// What all processes have in common.
pub struct Shared {
    pub modules: Modules,
    pub runtimes: &'static [&'static dyn Runtime],
    pub clock: Rc<dyn Clock>,
    /// `None` unless the capture is exact.
    pub asks: Option<Box<dyn Asks>>,
    pub settings: Settings,
    pub preferences: Preferences,
    pub tells_threads_apart: bool,
    /// The number of the present batch.
    pub batch: u64,
}

impl Shared {
    pub fn end_asks(&mut self, pid: Pid) {
        if let Some(table) = &mut self.asks {
            table.clear(pid);
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    /// It has had no sample yet.
    Untried,
    Tried,
    MemoryRefused,
}

pub struct ProcessState {
    pid: Pid,
    pub name: String,
    pub view: Box<dyn ProcessView>,
    access: Access,
    pub space: AddressSpace,
    has_generated_code: bool,
    next_remap: Timestamp,
    pub untabled: Untabled,
    pub jit: JitNames,
    pub runtimes: Runtimes,
    /// Files that no runtime has looked at yet.
    unexamined: Vec<Region>,
    /// How many of their asks have been passed on.
    asks_set: usize,
    pub threads: Threads,
    has_first_thread_exited: bool,
    pub names: NameCache,
    pub last_seen: Timestamp,
    panics: u32,
}

impl ProcessState {
    pub fn new(pid: Pid, name: String, view: Box<dyn ProcessView>) -> Self {
        Self {
            pid,
            name,
            view,
            access: Access::Untried,
            space: AddressSpace::default(),
            has_generated_code: false,
            next_remap: Timestamp::BOOT,
            untabled: Untabled::default(),
            jit: JitNames::default(),
            runtimes: Runtimes::default(),
            unexamined: Vec::new(),
            asks_set: 0,
            threads: Threads::default(),
            has_first_thread_exited: false,
            names: NameCache::default(),
            last_seen: Timestamp::BOOT,
            panics: 0,
        }
    }

    pub fn forked(&self, pid: Pid, name: String, view: Box<dyn ProcessView>) -> Self {
        Self {
            space: self.space.clone(),
            unexamined: self.space.regions().cloned().collect(),
            // A compiler that we read does not fork without an `exec`, and its names would be many to copy.
            jit: if self.runtimes.any_generates_code() { JitNames::default() } else { self.jit.forked() },
            has_generated_code: self.has_generated_code,
            ..Self::new(pid, name, view)
        }
    }

    pub fn map(&mut self, mapping: Mapping, shared: &mut Shared) {
        let covers_file = self.space.at(mapping.range.start).is_some_and(|region| region.module.is_some());
        let all = if covers_file && !mapping.is_ordinary_file() { self.view.mappings() } else { Vec::new() };
        self.map_among(mapping, &all, shared);
    }

    /// `all` are the process's mappings, or none where they cannot matter.
    fn map_among(&mut self, mapping: Mapping, all: &[Mapping], shared: &mut Shared) {
        if Feed::is_jitdump(&mapping) {
            if let Some(dump) = self.view.jitdump(&mapping) {
                self.jit.add_jitdump(dump);
            }
            return;
        }
        let mut module = None;
        if mapping.may_be_elf() {
            let own_library = shared.runtimes.iter().find_map(|runtime| runtime.own_library(&mapping));
            module = shared.modules.of(&mapping, &*self.view, own_library);
        }
        log::trace!("process {} maps {:x?} from {:?}", self.pid, mapping.range, mapping.path);
        let moved =
            if module.is_none() { moved_code::region(&mapping, all, &*self.view, &mut shared.modules) } else { None };
        self.has_generated_code |= module.is_none() && moved.is_none() && !mapping.is_vsyscall();
        let region = moved.unwrap_or_else(|| Region::new(mapping, module));
        if region.module.is_some() && self.unexamined.len() < MAX_UNEXAMINED {
            self.unexamined.push(region.clone());
        }
        if self.space.insert(region) {
            self.untabled = Untabled::default();
            self.names.forget_code();
        }
    }

    /// Reads the mappings as they are now: at first sight, and when a sample shows that a record was missed.
    /// Only what has no mapping yet is added, and the result tells whether there was any.
    pub fn remap(&mut self, shared: &mut Shared) -> bool {
        let start = shared.clock.now();
        if start < self.next_remap {
            return false;
        }
        let mut has_grown = false;
        let all = self.view.mappings();
        for mapping in &all {
            let is_known = [mapping.range.start, mapping.range.end - 1].iter().all(|end| self.space.at(*end).is_some());
            if !is_known && (mapping.executable || Feed::is_jitdump(mapping)) {
                has_grown |= !Feed::is_jitdump(mapping);
                self.map_among(mapping.clone(), &all, shared);
            }
        }
        // Fruitless readings take no more than a two-hundredth of the time.
        let end = shared.clock.now();
        let pause = if has_grown { Duration::from_millis(1) } else { 200 * (end - start) };
        self.next_remap = end + pause.min(Duration::from_secs(1));
        has_grown
    }

    fn open(&mut self, summary: &mut Summary) {
        self.access = Access::Tried;
        let Err(error) = self.view.open() else { return };
        log::debug!("cannot read the memory of process {}: {error}", self.pid);
        if error.kind() == ErrorKind::PermissionDenied && self.has_generated_code {
            self.access = Access::MemoryRefused;
            let name = &self.name;
            let cause = format!(
                "no permission to read the memory of `{name}`, so its generated code may lack names and callers"
            );
            summary.note(Advice::new(cause, ProcessMemory::cure_for_refusal()));
        }
    }

    /// Brings all up to date for a sample at `time`.
    pub fn prepare(&mut self, time: Timestamp, shared: &mut Shared, summary: &mut Summary) {
        if self.access == Access::Untried {
            self.open(summary);
        }
        for region in self.unexamined.drain(..) {
            let Shared { runtimes, settings, preferences, asks, .. } = shared;
            self.runtimes.detect(runtimes, &*self.view, &region, settings, *preferences, asks.is_some());
        }
        self.view.refresh(time);
        self.runtimes.catch_up(self.view.memory().unwrap_or(&NoMemory), time);
        if let Some(table) = &mut shared.asks
            && self.runtimes.asks().count() != self.asks_set
        {
            let asks: Vec<_> = self.runtimes.asks().cloned().collect();
            self.asks_set = asks.len();
            if !table.set(self.pid, None, &asks) {
                log::debug!("there is no room for what process {} asks for", self.pid);
            }
        }
        // A stripped runtime names its builtins in its map too, and one that is finished is read only once.
        if self.has_generated_code || matches!(self.view.perf_map(), Some(PerfMap::Finished { .. })) {
            self.jit.update(&*self.view, &self.runtimes, time, shared.batch);
        }
    }

    /// Reads the unwind tables of a runtime, which is the largest file.
    pub fn warm_up(&self) {
        let modules = self.space.regions().filter_map(|region| region.module.as_ref());
        if self.runtimes.any_generates_code()
            && let Some((largest, _)) = modules.max_by_key(|(module, _)| module.file.length())
        {
            largest.rule(largest.file.section(".text").map_or(0, |text| text.address));
        }
    }

    pub fn cure_for_unnamed_code(&self) -> String {
        if !self.jit.store().is_empty() {
            return "none is needed while they are few: its map had no line for the code".into();
        }
        if self.access == Access::MemoryRefused {
            return ProcessMemory::cure_for_refusal();
        }
        let of_runtime = self.runtimes.statuses().find_map(|status| status.cure_for_unnamed_code);
        of_runtime.unwrap_or_else(|| cure_for_unmapped(&self.name)).into()
    }

    /// Generated code of no known runtime may be replaced at any time. A process with neither may become anything,
    /// which only exact capture tells at once.
    pub fn durability(&self) -> Durability {
        // A map's lines get their times only from when it has been opened.
        let awaits_map = self.runtimes.perf_map_use() == PerfMapUse::Ours && !self.jit.has_map();
        if awaits_map || self.has_generated_code && !self.runtimes.any_generates_code() {
            return Durability::Fleeting;
        }
        self.runtimes.statuses().map(|status| status.durability).min().unwrap_or(Durability::WithAnswers)
    }

    pub fn may_walk(&self) -> bool {
        self.panics < MAX_PANICS
    }

    /// Forgets all that its walks have learnt, which a panic may have left half changed.
    pub fn recover_from_panic(&mut self) {
        self.runtimes = Runtimes::default();
        self.unexamined = self.space.regions().cloned().collect();
        self.untabled = Untabled::default();
        self.names = NameCache::default();
        self.panics += 1;
    }

    pub fn forget_profile(&mut self) {
        self.names = NameCache::default();
        self.threads.forget_owners();
        self.runtimes.evict();
    }

    fn update_thread_name(&mut self, tid: Pid, time: Timestamp) {
        let inner_tid = self.threads.inner_tid(tid, &*self.view);
        let thread = self.threads.seen(tid, time);
        if thread.name.is_none() {
            thread.name = self.view.thread_name(tid);
        }
        let kernel_name = thread.name.as_deref().unwrap_or_default();
        let given = self.runtimes.thread_name(inner_tid, kernel_name, self.view.memory().unwrap_or(&NoMemory));
        // A runtime that is starting has no names yet.
        let is_early =
            given.is_none() && self.runtimes.any_generates_code() && thread.name.as_ref() == Some(&self.name);
        thread.next_naming = time + if is_early { MAX_THREAD_NAME_AGE / 100 } else { MAX_THREAD_NAME_AGE };
        if given.is_some() {
            thread.given_name = given;
        }
        thread.owner = None;
    }

    /// The labels of a thread's samples at `time`. Unless threads are told apart, they are the same for all of a program.
    /// A `tid` of 0 is no thread, but in the kernel's own process.
    pub fn owner(&mut self, tid: Pid, time: Timestamp, shared: &Shared, profile: &mut Profile) -> OwnerId {
        let is_thread = tid != 0 || self.pid == 0;
        if is_thread && shared.tells_threads_apart && time >= self.threads.seen(tid, time).next_naming {
            self.update_thread_name(tid, time);
        }
        let thread = self.threads.seen(tid, time);
        *thread.owner.get_or_insert_with(|| {
            let better = self.runtimes.iter().find_map(|instance| instance.process_name(&self.name));
            let mut owner = Owner { process: better.unwrap_or(&self.name).into(), ..Owner::default() };
            if shared.tells_threads_apart {
                let name = thread.given_name.as_ref().or(thread.name.as_ref()).unwrap_or(&self.name);
                let name = if is_thread { name.clone() } else { String::new() };
                owner = Owner { pid: self.pid, thread: name, tid, ..owner }.with_program(self.runtimes.program());
            }
            profile.owner(owner)
        })
    }

    pub fn thread_name(&mut self, tid: Pid, time: Timestamp) -> String {
        if time >= self.threads.seen(tid, time).next_naming {
            self.update_thread_name(tid, time);
        }
        let thread = self.threads.seen(tid, time);
        thread.given_name.as_ref().or(thread.name.as_ref()).unwrap_or(&self.name).clone()
    }

    pub fn rename(&mut self, tid: Pid, name: String, time: Timestamp) {
        if tid == self.pid {
            self.name = name.clone();
            self.threads.forget_owners();
        }
        self.threads.rename(tid, name, time);
    }

    pub fn exit(&mut self, tid: Pid, time: Timestamp) {
        self.has_first_thread_exited |= tid == self.pid;
        self.threads.end(tid, time);
    }

    fn is_running(&self) -> bool {
        let by_events = || !self.has_first_thread_exited || self.threads.any_is_running();
        self.threads.is_running(self.pid) || self.view.is_alive().unwrap_or_else(by_events)
    }

    /// Lets go of the threads that have ended, and tells whether the process may have more samples.
    pub fn sweep(&mut self, time: Timestamp) -> bool {
        self.threads.sweep(&*self.view, time);
        // Only the samples of a runtime's own source come late.
        let grace = if self.runtimes.any_generates_code() { LATENESS } else { Duration::from_millis(250) };
        if time < self.last_seen + grace {
            return true;
        }
        if !self.is_running() {
            return false;
        }
        self.last_seen = time - grace / 2;
        true
    }

    /// Moves what there is to say into the summary.
    pub fn report(&mut self, summary: &mut Summary) {
        for findings in self.runtimes.findings() {
            for note in findings.notes {
                summary.note(note);
            }
            summary.cross_check.add(findings.agreement);
        }
        for shortage in self.space.regions().filter_map(|region| region.module.as_ref()?.0.shortage()) {
            summary.note(shortage);
        }
        self.jit.report(&self.name, summary);
    }
}
