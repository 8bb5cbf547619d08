//! What is known of one process: its code, its threads and its runtime.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::SystemTime;

use rustc_hash::FxHashMap;

use super::causes::cure_for_unmapped;
use super::naming::Names;
use super::{Origin, Summary};
use crate::advice::Advice;
use crate::bundle::{AGENT, AGENT_NAME};
use crate::profile::{Owner, OwnerId, Profile};
use crate::runtime::{Host, PLUGINS, Preferences, Runtime};
use crate::symbol::jit::Feed;
use crate::symbol::{AddressSpace, Modules, Region};
use crate::target::{MILLISECOND, Mapping, Memory, Pid, Process, ProcessMemory, Root, SECOND, now};
use crate::unwind::Untabled;

/// No sample comes later than this after its time.
const LATENESS: u64 = 3 * SECOND;
/// Some sources tell of no exits, so a thread that has been quiet for this long is looked for.
const QUIET: u64 = 60 * SECOND;
const MAX_THREAD_NAME_AGE: u64 = SECOND;
/// Past so many, the names of a perf map are evicted if the runtime can do without them.
const MAX_JIT_NAMES: usize = 1 << 15;

/// For a process that has ended, or that we may not read.
pub struct NoMemory;

impl Memory for NoMemory {
    fn read(&self, _: u64, _: &mut [u8]) -> Option<()> {
        None
    }
}

#[derive(Default)]
pub struct Thread {
    /// The kernel's name for it.
    pub name: Option<String>,
    /// Its runtime's name for it, which is whole.
    pub given_name: Option<String>,
    inner_tid: Option<Pid>,
    pub owner: Option<OwnerId>,
    pub next_naming: u64,
    pub last_seen: u64,
    pub has_ended: bool,
}

pub struct Tracked {
    pub process: Process,
    is_live: bool,
    pub name: String,
    root: Option<Rc<Root>>,
    pub memory: Option<ProcessMemory>,
    pub space: AddressSpace,
    pub untabled: Untabled,
    pub jit: Feed,
    pub runtime: Option<Box<dyn Runtime>>,
    pub threads: FxHashMap<Pid, Thread>,
    pub names: Names,
    /// Files that no runtime has looked at yet.
    unexamined: Vec<Region>,
    has_generated_code: bool,
    /// Once the process has been looked at: its map, and when it started.
    map: Option<(PathBuf, Option<SystemTime>)>,
    is_in_our_namespace: bool,
    skipped_lines: u64,
    /// The number of JIT names at which to evict some.
    next_eviction: usize,
    is_memory_refused: bool,
    next_remap: u64,
    /// The batch for which its map was last read.
    read_for: u64,
    pub last_seen: u64,
    pub panics: u32,
    has_first_thread_exited: bool,
}

impl Tracked {
    pub fn new(process: Process, name: String, origin: &Origin) -> Self {
        let is_live = matches!(origin, Origin::Live);
        Self {
            process,
            is_live,
            name,
            root: is_live.then(|| process.root().ok().map(Rc::new)).flatten(),
            memory: None,
            space: AddressSpace::default(),
            untabled: Untabled::default(),
            jit: Feed::default(),
            runtime: None,
            threads: FxHashMap::default(),
            names: Names::default(),
            unexamined: Vec::new(),
            has_generated_code: false,
            map: None,
            is_in_our_namespace: true,
            skipped_lines: 0,
            next_eviction: MAX_JIT_NAMES,
            is_memory_refused: false,
            next_remap: 0,
            read_for: 0,
            last_seen: 0,
            panics: 0,
            has_first_thread_exited: false,
        }
    }

    /// The same process, or its child, with another name and no code. It may have ended before we could open its root.
    pub fn successor(&self, process: Process, name: String, origin: &Origin) -> Self {
        let new = Self::new(process, name, origin);
        Self { root: new.root.clone().or(self.root.clone()), ..new }
    }

    pub fn forked(&self, child: Process, name: String, origin: &Origin) -> Self {
        Self {
            space: self.space.clone(),
            unexamined: self.space.regions().cloned().collect(),
            // A runtime that we read does not fork without an `exec`, and its names would be many to copy.
            jit: if self.runtime.is_none() { self.jit.forked() } else { Feed::default() },
            has_generated_code: self.has_generated_code,
            ..self.successor(child, name, origin)
        }
    }

    pub fn map(&mut self, mapping: Mapping, modules: &mut Modules, origin: &Origin) {
        let is_file = mapping.inode != 0 || mapping.path.is_absolute() && !mapping.path.starts_with("//anon");
        let module = match origin {
            _ if Feed::is_jitdump(&mapping) => {
                let offline = || Root::open(Path::new("/")).ok()?.open_file(mapping.original_path()).ok();
                let file = if self.is_live { mapping.open(self.process, self.root.as_deref()) } else { offline() };
                return file.into_iter().for_each(|file| self.jit.add_jitdump(file, self.process.clock_offset()));
            }
            _ if !is_file && !mapping.is_vdso() => None,
            Origin::Live => modules.get(&mapping, self.process, self.root.as_ref()).or_else(|| {
                // An attach deletes the agent's file, and only root can still open it.
                let is_agent = mapping.original_path().ends_with(AGENT_NAME);
                is_agent.then(|| modules.stand_in(AGENT, &mapping, self.process))?
            }),
            Origin::File { build_ids, .. } => {
                modules.at_path(mapping.original_path(), build_ids.get(&mapping.path).map(String::as_str))
            }
        };
        self.has_generated_code |=
            module.is_none() && !mapping.path.as_os_str().as_encoded_bytes().starts_with(b"[vsyscall");
        let region = Region::new(mapping, module);
        if self.runtime.is_none() && region.module.is_some() && self.unexamined.len() < 1 << 12 {
            self.unexamined.push(region.clone());
        }
        if self.space.insert(region) {
            self.untabled.forget();
            self.names.forget_code();
        }
    }

    /// Reads the mappings as they are now: at first sight, and when a sample shows that a record was missed.
    /// Only what has no mapping yet is added, and the result tells whether there was any.
    pub fn remap(&mut self, modules: &mut Modules) -> bool {
        let (start, mut has_grown) = (now(), false);
        if self.is_live && start >= self.next_remap {
            for mapping in self.process.mappings().into_iter().flatten() {
                let is_known =
                    [mapping.range.start, mapping.range.end - 1].iter().all(|end| self.space.at(*end).is_some());
                if !is_known && (mapping.executable || Feed::is_jitdump(&mapping)) {
                    has_grown |= !Feed::is_jitdump(&mapping);
                    self.map(mapping, modules, &Origin::Live);
                }
            }
            self.next_remap = now() + if has_grown { MILLISECOND } else { (200 * (now() - start)).min(SECOND) };
        }
        has_grown
    }

    fn look_at_process(&mut self, summary: &mut Summary) {
        let inner =
            self.process.status().ok().filter(|_| self.is_live).map_or(self.process.0, |status| status.inner_tid);
        self.is_in_our_namespace = inner == self.process.0;
        self.map = Some((Feed::map_path(inner), self.is_live.then(|| self.process.start_time()).flatten()));
        if !self.is_live {
            let file = Root::open(Path::new("/")).and_then(|root| root.open_file(&Feed::map_path(inner)));
            file.into_iter().for_each(|file| self.jit.set_map(file));
            return self.jit.read_to_end();
        }
        // It may have changed its root since its `exec`.
        self.root = self.process.root().ok().map(Rc::new).or(self.root.take());
        match ProcessMemory::open(self.process) {
            Ok(memory) => self.memory = Some(memory),
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied && self.has_generated_code => {
                let cause = format!(
                    "no permission to read the memory of `{}`, so its generated code may lack names and callers",
                    self.name
                );
                summary.note(Advice::new(cause, ProcessMemory::cure_for_refusal()));
                self.is_memory_refused = true;
            }
            Err(_) => {}
        }
    }

    /// Brings all up to date for a sample at `time`.
    pub fn prepare(&mut self, time: u64, batch: u64, preferences: Preferences, summary: &mut Summary) {
        if self.map.is_none() {
            self.look_at_process(summary);
        }
        for Region { module, .. } in std::mem::take(&mut self.unexamined) {
            let Some((module, bias)) = module.filter(|_| self.runtime.is_none() && self.memory.is_some()) else {
                continue;
            };
            let host = Host { process: self.process, root: self.root.as_ref(), module: &module, bias, preferences };
            self.runtime = PLUGINS.iter().find_map(|plugin| (plugin.detect)(&host));
        }
        self.memory.iter().for_each(|memory| memory.refresh(time));
        let wants_map = self.has_generated_code && self.runtime.as_ref().is_none_or(|runtime| runtime.needs_perf_map());
        if wants_map && self.is_live && std::mem::replace(&mut self.read_for, batch) != batch {
            if let (Some(root), Some((path, started))) = (&self.root, &self.map) {
                self.jit.look_for_map(self.process, root, path, *started);
            }
            self.jit.store.forget_before(time.saturating_sub(LATENESS));
            self.jit.read();
            self.bound_jit_names(time);
        }
    }

    /// A program that keeps making functions would grow its map, and our copy of it, without end.
    fn bound_jit_names(&mut self, time: u64) {
        let Some(runtime) = &self.runtime else { return };
        if self.jit.store.len() >= self.next_eviction {
            self.jit.store.evict(time.saturating_sub(SECOND / 4), |name| runtime.can_name(name));
            self.next_eviction = self.jit.store.len() + MAX_JIT_NAMES.max(self.jit.store.len() / 2);
        }
        if runtime.has_our_map() {
            self.jit.trim_map();
        }
    }

    pub fn cure_for_unnamed_code(&self) -> String {
        if !self.jit.store.is_empty() {
            return "none is needed while they are few: its map had no line for the code".into();
        }
        if self.is_memory_refused {
            return ProcessMemory::cure_for_refusal();
        }
        let of_runtime = self.runtime.as_ref().and_then(|runtime| runtime.cure_for_unnamed_code());
        of_runtime.unwrap_or_else(|| cure_for_unmapped(&self.name)).into()
    }

    /// Forgets all that its walks have learnt, which a panic may have left half changed.
    pub fn reset(&mut self) {
        self.runtime = None;
        self.unexamined = self.space.regions().cloned().collect();
        self.untabled = Untabled::default();
        self.names.forget_profile();
        self.panics += 1;
    }

    pub fn memory(memory: &Option<ProcessMemory>) -> &dyn Memory {
        memory.as_ref().map_or(&NoMemory, |memory| memory)
    }

    pub fn inner_tid(&mut self, tid: Pid) -> Pid {
        if self.is_in_our_namespace {
            return tid;
        }
        let read = || self.process.thread_status(tid).map_or(0, |status| status.inner_tid);
        *self.threads.entry(tid).or_default().inner_tid.get_or_insert_with(read)
    }

    /// The labels of a thread's samples at `time`. Without `threads`, they are the same for all of a program.
    pub fn owner(&mut self, tid: Pid, time: u64, threads: bool, profile: &mut Profile) -> OwnerId {
        let inner = self.inner_tid(tid);
        let thread = self.threads.entry(tid).or_default();
        thread.last_seen = time;
        if threads && time >= thread.next_naming && self.is_live {
            thread.name = thread.name.take().or_else(|| self.process.thread_name(tid));
            let given = self.runtime.as_mut().and_then(|runtime| {
                let name = runtime.thread_name(inner, Self::memory(&self.memory))?;
                runtime.is_credible_thread_name(&name, thread.name.as_deref().unwrap_or_default()).then_some(name)
            });
            // A runtime that is starting has no names yet.
            let is_early = given.is_none() && self.runtime.is_some() && thread.name.as_ref() == Some(&self.name);
            thread.next_naming = time + if is_early { MAX_THREAD_NAME_AGE / 100 } else { MAX_THREAD_NAME_AGE };
            (thread.given_name, thread.owner) = (given.or(thread.given_name.take()), None);
        }
        *thread.owner.get_or_insert_with(|| {
            let owner = Owner { process: self.name.clone(), ..Owner::default() };
            let name = thread.given_name.as_ref().or(thread.name.as_ref()).unwrap_or(&self.name).clone();
            profile.owner(if threads { Owner { pid: self.process.0, thread: name, tid, ..owner } } else { owner })
        })
    }

    pub fn exit(&mut self, tid: Pid, time: u64) {
        self.has_first_thread_exited |= tid == self.process.0;
        self.threads.get_mut(&tid).into_iter().for_each(|thread| (thread.has_ended, thread.last_seen) = (true, time));
    }

    /// Lets go of the threads that have ended, and tells whether the process may have more samples.
    pub fn sweep(&mut self, time: u64) -> bool {
        self.threads.retain(|tid, thread| {
            if self.is_live && !thread.has_ended && time >= thread.last_seen.saturating_add(QUIET) {
                (thread.has_ended, thread.last_seen) = (!self.process.path(&format!("task/{tid}")).exists(), time);
            }
            !thread.has_ended || time < thread.last_seen.saturating_add(LATENESS)
        });
        // Only the agent's samples come late.
        let patience = if self.runtime.is_some() { LATENESS } else { SECOND / 4 };
        let is_running = || match self.is_live {
            true => self.threads.get(&self.process.0).is_some_and(|first| !first.has_ended) || self.process.is_alive(),
            false => !self.has_first_thread_exited || self.threads.values().any(|thread| !thread.has_ended),
        };
        let stays = time < self.last_seen.saturating_add(patience) || is_running();
        self.last_seen = self.last_seen.max(time.saturating_sub(patience / 2));
        stays
    }

    /// Moves what there is to say into the summary.
    pub fn report(&mut self, summary: &mut Summary) {
        if let Some(findings) = self.runtime.as_mut().map(|runtime| runtime.findings()) {
            findings.notes.into_iter().for_each(|note| summary.note(note));
            summary.cross_check.add(findings.agreement);
        }
        for (module, _) in self.space.regions().filter_map(|region| region.module.as_ref()) {
            module.shortage().into_iter().for_each(|note| summary.note(note));
        }
        self.jit.refusal.take().into_iter().for_each(|note| summary.note(note));
        if let skipped @ 1.. = self.jit.skipped() - std::mem::replace(&mut self.skipped_lines, self.jit.skipped()) {
            summary.note(Advice::fact(format!(
                "{skipped} broken lines or records in the JIT map of `{}` were skipped",
                self.name
            )));
        }
    }
}
