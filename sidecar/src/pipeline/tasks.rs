//! The labels of the threads that a runtime schedules itself. A server may start one for each request, so only the
//! first are told apart.

use rustc_hash::FxHashMap;

use super::summary::Summary;
use crate::core::advice::Advice;
use crate::core::model::Task;
use crate::core::profile::{OwnerId, Profile};

/// A task counts once for each thread that has carried it.
const MAX_APART: usize = 2000;
const MAX_GROUPS: usize = 1000;

/// By the owner that the sample would have had without its task.
#[derive(Default)]
pub struct Tasks {
    apart: FxHashMap<(OwnerId, Task), OwnerId>,
    groups: FxHashMap<(OwnerId, String), OwnerId>,
    pub is_unbounded: bool,
}

/// With `*` for each number.
fn pattern(name: &str) -> String {
    let mut characters: Vec<char> = name.chars().map(|c| if c.is_ascii_digit() { '*' } else { c }).collect();
    characters.dedup_by(|next, last| *next == '*' && *last == '*');
    characters.into_iter().collect()
}

fn labelled(thread: OwnerId, task: &Task, profile: &mut Profile) -> OwnerId {
    let owner = profile.owners[thread as usize].clone().with_task(task);
    profile.owner(owner)
}

impl Tasks {
    pub fn owner(&mut self, thread: OwnerId, task: Task, profile: &mut Profile, summary: &mut Summary) -> OwnerId {
        if self.is_unbounded {
            return labelled(thread, &task, profile);
        }
        let key = (thread, task);
        if let Some(known) = self.apart.get(&key) {
            return *known;
        }
        if self.apart.len() < MAX_APART {
            let owner = labelled(thread, &key.1, profile);
            return *self.apart.entry(key).or_insert(owner);
        }
        if self.groups.is_empty() {
            let cause =
                format!("past the first {MAX_APART} labels, virtual threads are grouped by name, with * for a number");
            summary.note(Advice::fact(cause));
        }
        let mut group = (thread, pattern(&key.1.name));
        if self.groups.len() >= MAX_GROUPS && !self.groups.contains_key(&group) {
            group.1.clear();
        }
        *self
            .groups
            .entry(group)
            .or_insert_with_key(|(_, name)| labelled(thread, &Task { id: 0, name: name.clone() }, profile))
    }

    pub fn forget_profile(&mut self) {
        self.apart.clear();
        self.groups.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::profile::Owner;

    #[test]
    fn tasks_are_told_apart_then_grouped_by_name_and_then_all_alike() {
        let (mut tasks, mut profile, mut summary) = (Tasks::default(), Profile::default(), Summary::default());
        let thread = profile.owner(Owner::default());
        let mut label = |id: u64, name: String| {
            let owner = tasks.owner(thread, Task { id, name }, &mut profile, &mut summary);
            profile.owners[owner as usize].task().unwrap()
        };
        let handlers: Vec<String> = (1..9000).chain([7]).map(|id| label(id, format!("http-80-exec-{id}"))).collect();
        assert_eq!(handlers[6], "http-80-exec-7 #7");
        assert_eq!(handlers[8998..], ["http-*-exec-*", "http-80-exec-7 #7"]);
        let unlike = (1..9000).map(|id| label(id + 9000, "x".repeat(id as usize))).last();
        assert_eq!(unlike.unwrap(), "virtual thread");
        assert_eq!((profile.owners.len(), summary.notes.len()), (2 + MAX_APART + MAX_GROUPS, 1));
    }
}
