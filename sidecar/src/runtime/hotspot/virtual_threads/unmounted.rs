//! Reads the unmounted virtual threads of a running JVM. The JVM is not stopped, so each thread is
//! read twice, and all that was read across a collection is thrown away.

use super::chunk::Chunk;
use super::layout::VirtualLayout;
use super::registry::{FieldCache, Registry, Set};
use super::trace::FrozenStack;
use crate::core::model::{Address, Task};
use crate::core::process::ProcessMemory;
use crate::core::runtime::hotspot::heap::{Age, Moving, View};
use crate::core::runtime::hotspot::threads::Threads;

/// The states in which a thread lacks only a carrier. Their numbers differ between JDKs, and so do the names.
const RUNNABLE_STATES: [&str; 5] = ["STARTED", "RUNNABLE", "UNPARKED", "YIELDED", "UNBLOCKED"];
/// Those of a thread that the VM has frozen itself, for a monitor.
const PREEMPTED_STATES: [&str; 7] =
    ["BLOCKING", "BLOCKED", "UNBLOCKED", "WAITING", "WAIT", "TIMED_WAITING", "TIMED_WAIT"];
const READINGS: usize = 5;
/// Both are loaded with their first use. The first has the roots, and the second the threads of a scope.
const CONTAINERS: &str = "jdk/internal/vm/ThreadContainers";
const FLOCK: &str = "jdk/internal/misc/ThreadFlock";

/// What changes when a thread runs.
#[derive(PartialEq, Eq)]
enum Standing {
    /// Or it has ended.
    Mounted,
    Unmounted {
        state: i32,
        chunks: Option<Vec<Chunk>>,
    },
}

/// A thread that was unmounted at first sight.
struct Reading {
    thread: Address,
    task: Task,
    /// At first sight.
    state: i32,
    last: Standing,
    /// Whether the reading before the last was the same, and had its frames.
    is_confirmed: bool,
}

/// The numbers of those states in one JVM.
#[derive(Default)]
struct States {
    runnable: Vec<i32>,
    preempted: Vec<i32>,
}

/// What is kept from one look to the next.
#[derive(Default)]
pub struct Memo {
    fields: FieldCache,
    newest_class: Address,
    /// 0 until it is found.
    containers: Address,
    has_had_scopes: bool,
    states: States,
    moving: Moving,
}

/// One look at the heap, between two collections.
pub struct Look<'a> {
    registry: Registry<'a>,
    memory: &'a ProcessMemory,
    layout: &'a VirtualLayout,
    /// `None` while no thread can have a scope.
    threads: Option<&'a Threads>,
    epoch: (i32, Option<u64>),
    containers: Address,
    states: &'a States,
}

impl Memo {
    /// `None` during a collection.
    pub fn look<'a>(
        &'a mut self,
        memory: &'a ProcessMemory,
        layout: &'a VirtualLayout,
        threads: &'a Threads,
    ) -> Option<Look<'a>> {
        let classes = threads.classes(memory);
        for class in classes.loaded_since(&mut self.newest_class).unwrap_or_default() {
            match classes.name(class).as_deref() {
                Some(CONTAINERS) => self.containers = class,
                Some(FLOCK) => self.has_had_scopes = true,
                _ => {}
            }
        }
        memory.forget();
        self.moving = Moving::default();
        let (epoch, view) =
            (layout.objects.epoch(memory)?, View { objects: &layout.objects, memory, age: Age::Live(&self.moving) });
        let mut registry = Registry { classes, view, fields: &mut self.fields };
        if self.states.runnable.is_empty() {
            let mut number = |name| view.memory.i32(registry.place_of_static(layout.thread.class, name)?);
            let runnable = RUNNABLE_STATES.into_iter().filter_map(&mut number).collect();
            let states = States { runnable, preempted: PREEMPTED_STATES.into_iter().filter_map(&mut number).collect() };
            memory.forget();
            self.states = (layout.objects.epoch(memory)? == epoch).then_some(states)?;
        }
        let threads = self.has_had_scopes.then_some(threads);
        Some(Look { registry, memory, layout, threads, epoch, containers: self.containers, states: &self.states })
    }
}

impl Look<'_> {
    /// Whether all that it has read so far holds.
    pub fn is_valid(&self) -> bool {
        self.memory.forget();
        !self.registry.view.has_lost_object() && self.layout.objects.epoch(self.memory) == Some(self.epoch)
    }

    /// For one that was found before the last [`Self::is_valid`].
    pub fn is_in_place(&self, set: Set) -> bool {
        self.registry.view.is_in_place(set.table, set.buckets)
    }

    /// Whether the JDK keeps its threads in a way that we know.
    pub fn knows_registry(&mut self) -> bool {
        self.registry.is_known(self.containers)
    }

    pub fn untracked_threads(&mut self) -> u64 {
        self.registry.untracked_threads(self.containers).unwrap_or(0)
    }

    pub fn root_threads(&mut self) -> Option<Set> {
        self.registry.root_threads(self.containers)
    }

    pub fn registered(&mut self) -> Option<Set> {
        self.registry.registered(self.containers)
    }

    pub fn threads_of_registered(&mut self, member: Address) -> Option<Set> {
        self.registry.threads_of_registered(member)
    }

    /// Each `JavaThread` that may have opened a scope.
    pub fn platform_threads(&self) -> Vec<Address> {
        self.threads.map(|threads| threads.list(self.memory)).unwrap_or_default()
    }

    pub fn object_of(&self, java_thread: Address) -> Option<Address> {
        let view = self.registry.view;
        view.follow_handle(view.memory.word(java_thread, self.layout.roots.platform_thread)?)
    }

    pub fn id(&self, thread: Address) -> Option<u64> {
        self.registry.view.memory.word(thread, self.layout.thread.id)
    }

    /// The threads of the scopes that a thread has open.
    pub fn scopes(&mut self, thread: Address) -> Vec<Set> {
        let newest = self.registry.view.follow(thread, self.layout.thread.scopes);
        newest.map(|scope| self.registry.threads_of_scopes(scope)).unwrap_or_default()
    }

    /// A set may have platform threads too, whose scopes are found in another way.
    pub fn scopes_of_virtual(&mut self, thread: Address) -> Vec<Set> {
        if self.layout.is_thread(thread, self.registry.view) { self.scopes(thread) } else { Vec::new() }
    }

    /// The buckets that have members.
    pub fn occupied(&self, set: Set) -> Vec<u64> {
        self.registry.view.occupied(set.table, set.buckets).unwrap_or_default()
    }

    pub fn members(&mut self, set: Set, bucket: u64) -> Vec<Address> {
        let mut members = Vec::new();
        // What is lost to a race with a writer is a thread that was just starting or ending.
        let _ = self.registry.members(set, bucket, &mut members);
        members
    }

    fn standing(&self, thread: Address) -> Option<Standing> {
        let (view, fields) = (self.registry.view, &self.layout.continuation);
        let continuation = view.follow(thread, self.layout.thread.continuation)?;
        if view.is_set(continuation, fields.is_mounted)? || view.is_set(continuation, fields.is_done)? {
            return Some(Standing::Mounted);
        }
        Some(Standing::Unmounted {
            state: view.memory.int(thread, self.layout.thread.state)?,
            chunks: Chunk::all_of(continuation, self.layout, view),
        })
    }

    /// `None` unless it is an unmounted virtual thread. That is decided by this reading alone, so that one which often
    /// runs is not passed over.
    fn first_reading(&self, thread: Address) -> Option<Reading> {
        if !self.layout.is_thread(thread, self.registry.view) {
            return None;
        }
        let last = self.standing(thread)?;
        let Standing::Unmounted { state, .. } = last else { return None };
        Some(Reading { thread, task: self.layout.task(thread, self.registry.view)?, state, last, is_confirmed: false })
    }

    fn read_again(&self, reading: &mut Reading) {
        let next = self.standing(reading.thread).unwrap_or(Standing::Mounted);
        reading.is_confirmed = next == reading.last && matches!(next, Standing::Unmounted { chunks: Some(_), .. });
        reading.last = next;
    }

    fn stack_of(&self, reading: Reading) -> FrozenStack {
        let (state, chunks) = match reading.last {
            Standing::Unmounted { state, chunks } if reading.is_confirmed => (state, chunks),
            _ => (reading.state, None),
        };
        FrozenStack {
            task: reading.task,
            is_runnable: self.states.runnable.contains(&state),
            is_preempted: self.states.preempted.contains(&state),
            chunks,
        }
    }

    /// The stacks of those that are unmounted virtual threads. Neighbours share their first two readings of a page.
    pub fn stacks(&self, threads: &[Address]) -> Vec<FrozenStack> {
        let mut readings: Vec<Reading> = threads.iter().filter_map(|thread| self.first_reading(*thread)).collect();
        if !readings.is_empty() {
            self.memory.forget();
        }
        for reading in &mut readings {
            self.read_again(reading);
        }
        for reading in &mut readings {
            for _ in 2..READINGS {
                if !reading.is_confirmed {
                    self.memory.forget();
                    self.read_again(reading);
                }
            }
        }
        readings.into_iter().map(|reading| self.stack_of(reading)).collect()
    }
}
