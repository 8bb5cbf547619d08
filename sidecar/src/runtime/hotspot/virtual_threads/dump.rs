//! Reads every unmounted thread once. A collection voids all addresses, so the search then starts from the roots again,
//! and goes on in each set where it had left off.

use std::sync::Arc;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::reader::{Opening, Reader, sample, unknown_layout, untracked, what_is_missed};
use super::registry::Set;
use super::trace::FrozenStack;
use super::unmounted::Look;
use crate::core::advice::Advice;
use crate::core::model::{Address, Timestamp};
use crate::core::process::Process;
use crate::core::process::core_file::CoreProcess;
use crate::core::runtime::hotspot::vm::Jvm;
use crate::core::source::{Event, Timed};

const LONGEST_DUMP: Duration = Duration::from_secs(30);
/// What has been read is checked and passed on after so many buckets.
const BUCKETS_AT_A_TIME: usize = 128;
const MAX_NESTING: usize = 64;

/// What a set is known by, wherever it is moved to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Place {
    Root,
    Registry,
    Registered { bucket: u64, index: usize },
    Scope { owner: u64, index: usize },
}

struct Dump<'a> {
    process: Process,
    take: &'a mut dyn FnMut(Timed),
    deadline: Timestamp,
    /// A set that grows meanwhile moves some of its threads to buckets that are still to come.
    seen: FxHashSet<u64>,
    next_buckets: FxHashMap<Place, u64>,
    /// Those whose buckets are being read, outermost first.
    open_sets: Vec<Set>,
    /// What has been found since the last check.
    unchecked_threads: Vec<Address>,
    unchecked_buckets: Vec<(Place, u64)>,
}

impl<'a> Dump<'a> {
    fn new(process: Process, take: &'a mut dyn FnMut(Timed)) -> Self {
        Self {
            process,
            take,
            deadline: Timestamp::now() + LONGEST_DUMP,
            seen: FxHashSet::default(),
            next_buckets: FxHashMap::default(),
            open_sets: Vec::new(),
            unchecked_threads: Vec::new(),
            unchecked_buckets: Vec::new(),
        }
    }
}

/// Each method gives `None` if the look has become void.
impl Dump<'_> {
    fn check(&mut self, look: &Look<'_>) -> Option<()> {
        let stacks = look.stacks(&std::mem::take(&mut self.unchecked_threads));
        let buckets = std::mem::take(&mut self.unchecked_buckets);
        if !look.is_valid() || !self.open_sets.iter().all(|set| look.is_in_place(*set)) || self.deadline.has_come() {
            return None;
        }
        self.next_buckets.extend(buckets);
        // With one time for all, what is read to name the first serves the others.
        let time = Timestamp::now();
        for stack in stacks {
            if self.seen.insert(stack.task.id) {
                (self.take)(Timed { time, ..sample(self.process, 0, 1, Arc::new(stack)) });
            }
        }
        Some(())
    }

    fn scopes(&mut self, look: &mut Look<'_>, owner: Address, scopes: Vec<Set>, nesting: usize) -> Option<()> {
        for (index, set) in scopes.into_iter().enumerate().filter(|_| nesting < MAX_NESTING) {
            self.set(look, Place::Scope { owner: look.id(owner)?, index }, set, nesting + 1)?;
        }
        Some(())
    }

    fn set(&mut self, look: &mut Look<'_>, place: Place, set: Set, nesting: usize) -> Option<()> {
        self.open_sets.push(set);
        for bucket in self.next_buckets.get(&place).copied().unwrap_or(0)..set.buckets {
            for (index, member) in look.members(set, bucket).into_iter().enumerate() {
                if place != Place::Registry {
                    let scopes = look.scopes_of_virtual(member);
                    self.unchecked_threads.push(member);
                    self.scopes(look, member, scopes, nesting)?;
                } else if let Some(threads) = look.threads_of_registered(member) {
                    self.set(look, Place::Registered { bucket, index }, threads, nesting)?;
                }
            }
            self.unchecked_buckets.push((place, bucket + 1));
            if self.unchecked_buckets.len() >= BUCKETS_AT_A_TIME {
                self.check(look)?;
            }
        }
        self.open_sets.pop();
        Some(())
    }

    fn all(&mut self, look: &mut Look<'_>) -> Option<()> {
        for (place, set) in [(Place::Root, look.root_threads()), (Place::Registry, look.registered())] {
            if let Some(set) = set {
                self.set(look, place, set, 0)?;
            }
        }
        for thread in look.platform_threads() {
            if let Some(owner) = look.object_of(thread) {
                let scopes = look.scopes(owner);
                self.scopes(look, owner, scopes, 0)?;
            }
        }
        let (is_known, untracked_threads) = (look.knows_registry(), look.untracked_threads());
        self.check(look)?;
        if untracked_threads > 0 {
            (self.take)(sample(self.process, 0, untracked_threads, Arc::new(FrozenStack::unknown())));
            (self.take)(Event::Note(untracked()).now());
        }
        if !is_known {
            (self.take)(Event::Note(unknown_layout(self.process)).now());
        }
        Some(())
    }
}

/// Gives a sample for each unmounted thread, and a note on what is missing.
pub fn dump(process: Process, take: &mut dyn FnMut(Timed)) {
    let mut reader = match Reader::open(process) {
        Opening::Ready(reader) if reader.has_had_threads() => reader,
        Opening::NotYet => {
            if let Some(note) = what_is_missed(process) {
                take(Event::Note(note).now());
            }
            return;
        }
        _ => return,
    };
    reader.expect_all_threads();
    let mut dump = Dump::new(process, take);
    // A JVM that is stopped during a collection stays in it.
    while !dump.deadline.has_come() && process.is_alive() {
        match reader.look().map(|mut look| dump.all(&mut look).is_some()) {
            Some(true) => return,
            None if process.status().is_ok_and(|status| status.is_stopped()) => break,
            _ => std::thread::sleep(Duration::from_millis(1)),
        }
        dump.open_sets.clear();
        dump.unchecked_threads.clear();
        dump.unchecked_buckets.clear();
    }
    let cause = format!(
        "only {} unmounted virtual threads were read, as the JVM kept collecting or has ended",
        dump.seen.len()
    );
    (dump.take)(Event::Note(Advice::new(cause, "try again")).now());
}

pub fn dump_core(core: &CoreProcess, take: &mut dyn FnMut(Timed)) {
    let Some(Opening::Ready(mut reader)) = Jvm::of_core(core).map(Reader::of) else { return };
    reader.expect_all_threads();
    let mut dump = Dump::new(Process(core.0.pid), take);
    if reader.has_had_threads() && reader.look().and_then(|mut look| dump.all(&mut look)).is_none() {
        let cause = "unmounted virtual threads are missing: the core was made during a collection, or is cut short";
        (dump.take)(Event::Note(Advice::fact(cause)).now());
    }
}
