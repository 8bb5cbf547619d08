//! Passes on to the hooks what the runtimes want copied with each stack.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use rustc_hash::FxHashMap;
use stackweave_wire::ask::Step;
use stackweave_wire::malloc::{Channel, MAX_STEPS};

use crate::core::model::{Ask, Asks, Pid};

/// Either may come first.
#[derive(Default)]
struct Entry {
    steps: Vec<Step>,
    channel: Weak<Channel>,
}

impl Entry {
    fn write(&self) {
        let Some(channel) = self.channel.upgrade() else { return };
        let shared = channel.shared();
        shared.ask_length.store(0, Release);
        for (step, words) in self.steps.iter().zip(&shared.ask) {
            let values: [u64; 2] = zerocopy::transmute!(*step);
            for (word, value) in words.iter().zip(values) {
                word.store(value, Relaxed);
            }
        }
        shared.ask_length.store(self.steps.len() as u64, Release);
    }
}

#[derive(Clone, Default)]
pub struct HookAsks(Arc<Mutex<FxHashMap<Pid, Entry>>>);

impl HookAsks {
    fn entries(&self) -> MutexGuard<'_, FxHashMap<Pid, Entry>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn connect(&self, pid: Pid, channel: &Arc<Channel>) {
        let mut entries = self.entries();
        entries.retain(|_, entry| entry.channel.strong_count() > 0 || !entry.steps.is_empty());
        let entry = entries.entry(pid).or_default();
        entry.channel = Arc::downgrade(channel);
        entry.write();
    }
}

impl Asks for HookAsks {
    fn set(&mut self, pid: Pid, thread: Option<Pid>, asks: &[Ask]) -> bool {
        let steps: Vec<Step> = asks.iter().flat_map(Ask::encode).collect();
        let has_room = thread.is_none() && steps.len() <= MAX_STEPS;
        if has_room {
            let mut entries = self.entries();
            let entry = entries.entry(pid).or_default();
            entry.steps = steps;
            entry.write();
        }
        has_room
    }

    fn clear(&mut self, pid: Pid) {
        self.set(pid, None, &[]);
    }
}
