//! Where the JDK keeps its virtual threads: in concurrent sets, one for each `ThreadContainer` (ThreadContainers.java).
//!
//! The root container has those that were started by themselves. An executor's is in a registry of weak references.
//! That of a `StructuredTaskScope` hangs from the thread that has opened it.

use rustc_hash::FxHashMap;

use crate::core::model::Address;
use crate::core::runtime::hotspot::classes::Classes;
use crate::core::runtime::hotspot::heap::View;

/// The hashes of a `ConcurrentHashMap`'s special nodes.
const MOVED: i32 = -1;
const TREE: i32 = -2;
const MAX_BUCKETS: u64 = 1 << 26;
const MAX_IN_BUCKET: usize = 256;
const MAX_RESIZES: u32 = 4;
const MAX_CELLS: u64 = 1024;
const MAX_SCOPES: usize = 64;
const MAX_FIELDS: usize = 4096;

/// A `ConcurrentHashMap` that serves as a set.
#[derive(Clone, Copy)]
pub struct Set {
    pub table: Address,
    pub buckets: u64,
    pub count: u64,
}

/// By class and name. The classes are the JDK's own, which are never unloaded.
#[derive(Default)]
pub struct FieldCache(FxHashMap<(Address, &'static str), Option<u64>>);

pub struct Registry<'a> {
    pub classes: Classes<'a>,
    pub view: View<'a>,
    pub fields: &'a mut FieldCache,
}

impl Registry<'_> {
    fn offset_in(&mut self, class: Address, name: &'static str) -> Option<u64> {
        if self.fields.0.len() > MAX_FIELDS {
            self.fields.0.clear();
        }
        *self.fields.0.entry((class, name)).or_insert_with(|| self.classes.field(class, name))
    }

    fn offset(&mut self, object: Address, name: &'static str) -> Option<u64> {
        self.offset_in(self.view.class(object)?, name)
    }

    /// `None` if the object's class has no such field, or it is null.
    fn get(&mut self, object: Address, name: &'static str) -> Option<Address> {
        let offset = self.offset(object, name)?;
        self.view.follow(object, offset)
    }

    fn number(&mut self, object: Address, name: &'static str) -> Option<i64> {
        let offset = self.offset(object, name)?;
        Some(self.view.memory.word(object, offset)? as i64)
    }

    /// The address of a static field.
    pub fn place_of_static(&mut self, class: Address, name: &'static str) -> Option<Address> {
        Some(self.view.follow_handle(self.classes.mirror(class)?)?.wrapping_add(self.offset_in(class, name)?))
    }

    fn get_static(&mut self, class: Address, name: &'static str) -> Option<Address> {
        let place = self.place_of_static(class, name)?;
        self.view.follow(place, 0)
    }

    /// Of a `LongAdder`, or of a map, which counts in the same way.
    fn sum(&mut self, counter: Address, base: &'static str, cells: &'static str) -> Option<u64> {
        let mut sum = self.number(counter, base)?;
        if let Some(cells) = self.get(counter, cells) {
            for index in 0..self.view.length(cells)?.min(MAX_CELLS) {
                let cell = self.view.element(cells, index)?.address;
                if cell != 0 {
                    sum = sum.wrapping_add(self.number(cell, "value")?);
                }
            }
        }
        Some(sum.clamp(0, u32::MAX.into()) as u64)
    }

    /// `None` if it has never had a member.
    fn set(&mut self, keys: Address) -> Option<Set> {
        let map = self.get(keys, "map")?;
        let table = self.get(map, "table")?;
        let buckets = self.view.length(table).filter(|buckets| buckets.is_power_of_two() && *buckets <= MAX_BUCKETS)?;
        Some(Set { table, buckets, count: self.sum(map, "baseCount", "counterCells")? })
    }

    /// Whether the roots are as we know them.
    pub fn is_known(&mut self, containers: Address) -> bool {
        let root = self.get_static(containers, "ROOT_CONTAINER").and_then(|root| self.view.class(root));
        let has_root = root.is_some_and(|root| {
            self.get_static(root, "VTHREADS").or_else(|| self.get_static(root, "VTHREAD_COUNT")).is_some()
        });
        has_root && self.get_static(containers, "CONTAINER_REGISTRY").and_then(|keys| self.get(keys, "map")).is_some()
    }

    pub fn root_threads(&mut self, containers: Address) -> Option<Set> {
        let root = self.get_static(containers, "ROOT_CONTAINER")?;
        let keys = self.get_static(self.view.class(root)?, "VTHREADS")?;
        self.set(keys)
    }

    /// With `-Djdk.trackAllThreads=false` the root container only counts its threads.
    pub fn untracked_threads(&mut self, containers: Address) -> Option<u64> {
        let root = self.get_static(containers, "ROOT_CONTAINER")?;
        let counter = self.get_static(self.view.class(root)?, "VTHREAD_COUNT")?;
        self.sum(counter, "base", "cells")
    }

    /// Its members are for [`Self::threads_of_registered`].
    pub fn registered(&mut self, containers: Address) -> Option<Set> {
        let keys = self.get_static(containers, "CONTAINER_REGISTRY")?;
        self.set(keys)
    }

    pub fn threads_of_registered(&mut self, weak_reference: Address) -> Option<Set> {
        let container = self.get(weak_reference, "referent")?;
        let keys = self.get(container, "virtualThreads").or_else(|| self.get(container, "threads"))?;
        self.set(keys)
    }

    /// The threads that were forked in a scope, and in those that it is nested in.
    pub fn threads_of_scopes(&mut self, newest: Address) -> Vec<Set> {
        let (mut sets, mut scope) = (Vec::new(), Some(newest));
        for _ in 0..MAX_SCOPES {
            let Some(this) = scope else { break };
            let keys = self.get(this, "flock").and_then(|flock| self.get(flock, "threads"));
            sets.extend(keys.and_then(|keys| self.set(keys)));
            scope = self.get(this, "previous");
        }
        sets
    }

    /// Appends the members of one bucket. `None` if it could not be read to its end.
    pub fn members(&mut self, set: Set, bucket: u64, members: &mut Vec<Address>) -> Option<()> {
        self.members_in(set.table, bucket, MAX_RESIZES, members)
    }

    fn members_in(&mut self, table: Address, bucket: u64, resizes: u32, members: &mut Vec<Address>) -> Option<()> {
        let mut node = self.view.element(table, bucket)?.address;
        for _ in 0..MAX_IN_BUCKET {
            if node == 0 {
                return Some(());
            }
            let hash = self.offset(node, "hash")?;
            let next = match self.view.memory.int(node, hash)? {
                MOVED => {
                    // The next table is twice as long, and has this bucket's members in two.
                    let (larger, resizes) = (self.get(node, "nextTable")?, resizes.checked_sub(1)?);
                    self.members_in(larger, bucket, resizes, members)?;
                    return self.members_in(larger, bucket + self.view.length(table)?, resizes, members);
                }
                TREE => "first",
                _ => {
                    members.extend(self.get(node, "key"));
                    "next"
                }
            };
            node = self.get(node, next).unwrap_or(0);
        }
        None
    }
}
