//! Which event each sample is from, so that a thread with two is counted once.
//!
//! Old and new events overlap when the period changes. And a thread that starts while events are being opened may
//! both inherit one and get its own. Then the first that it is sampled by counts.

use std::ops::Range;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::open::{Opened, Role, SetKind};
use crate::core::model::{Pid, Timestamp};
use crate::core::source::Event;

/// An event's last samples have been read by this long after its end.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Origin {
    pub kind: SetKind,
    root: Pid,
    valid: Range<Timestamp>,
}

/// The event whose samples count for a thread.
struct Choice {
    root: Pid,
    set_start: Timestamp,
}

#[derive(PartialEq, Eq)]
pub enum Admission {
    /// It is the thread's first sample.
    First,
    Later,
    Duplicate,
}

#[derive(Default)]
pub struct Origins {
    by_id: FxHashMap<u64, Origin>,
    choices: FxHashMap<Pid, Choice>,
    /// The threads whose events others have inherited.
    parents: FxHashSet<Pid>,
}

impl Origins {
    pub fn add(&mut self, set: &[Opened], kind: SetKind, start: Timestamp) {
        for opened in set {
            self.by_id.insert(opened.counter.id(), Origin { kind, root: opened.root, valid: start..Timestamp::NEVER });
        }
    }

    /// No sample from after `time` counts, of any event so far.
    pub fn end_all(&mut self, time: Timestamp) {
        self.end_all_but(&FxHashSet::default(), time);
        self.parents.clear();
    }

    pub fn end_all_but(&mut self, roots: &FxHashSet<Pid>, time: Timestamp) {
        self.by_id.retain(|_, origin| origin.valid.end + LINGER > time);
        for origin in self.by_id.values_mut().filter(|origin| !roots.contains(&origin.root)) {
            origin.valid.end = origin.valid.end.min(time);
        }
    }

    pub fn end_bursts(&mut self) {
        self.by_id.retain(|_, origin| origin.kind.role == Role::Steady);
        self.choices.clear();
    }

    /// `None` if the event did not count at that time.
    pub fn get(&self, id: u64, time: Timestamp) -> Option<Origin> {
        self.by_id.get(&id).filter(|origin| origin.valid.contains(&time)).cloned()
    }

    pub fn admit(&mut self, tid: Pid, origin: &Origin) -> Admission {
        if origin.root != tid && origin.valid.end == Timestamp::NEVER {
            self.parents.insert(origin.root);
        }
        let own = Choice { root: origin.root, set_start: origin.valid.start };
        let Some(choice) = self.choices.get_mut(&tid) else {
            self.choices.insert(tid, own);
            return Admission::First;
        };
        if choice.set_start < own.set_start {
            *choice = own;
        } else if choice.set_start == own.set_start && choice.root != own.root {
            return Admission::Duplicate;
        }
        Admission::Later
    }

    pub fn observe(&mut self, event: &Event) {
        match event {
            Event::Fork { parent_tid, .. } => {
                self.parents.insert(*parent_tid);
            }
            Event::Exit { tid, .. } => {
                self.choices.remove(tid);
                self.parents.remove(tid);
            }
            _ => {}
        }
    }

    /// Whether the set that counts from `set_start` has an event that was opened on this very thread.
    pub fn has_own_event(&self, tid: Pid, set_start: Timestamp) -> bool {
        self.by_id.values().any(|origin| origin.root == tid && origin.valid.start == set_start)
    }

    pub fn has_heirs(&self, tid: Pid) -> bool {
        self.parents.contains(&tid)
    }
}
