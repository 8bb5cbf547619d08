//! The third step: it keeps the samples whose weight, or whose names, are not known yet.

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::aggregate::Tally;
use super::named::{Entry, Flaws, NamedStack};
use crate::core::model::{Probe, Timestamp, Token};
use crate::core::profile::{StackId, Stacks};

#[derive(Clone, Copy)]
pub struct Held {
    pub tally: Tally,
    stack: StackId,
    flaws: Flaws,
}

#[derive(Default)]
pub struct Hold {
    by_token: FxHashMap<Token, Held>,
    unnamed: Vec<(Timestamp, Held)>,
    /// Of indices into `entries`. A million live objects have few stacks.
    stacks: Stacks,
    entries: IndexSet<Entry, FxBuildHasher>,
    indices: Vec<u32>,
}

impl Hold {
    fn keep(&mut self, tally: Tally, stack: &NamedStack) -> Held {
        self.indices.clear();
        self.indices.extend(stack.entries.iter().rev().map(|entry| self.entries.insert_full(*entry).0 as u32));
        Held { tally, stack: self.stacks.intern(&self.indices), flaws: stack.flaws }
    }

    /// Replaces the contents of `stack`.
    pub fn read(&mut self, held: &Held, stack: &mut NamedStack) {
        self.stacks.read(held.stack, &mut self.indices);
        stack.entries.clear();
        stack.entries.extend(self.indices.iter().rev().map(|index| self.entries[*index as usize]));
        stack.flaws = held.flaws;
        stack.has_pending = stack.entries.iter().any(|entry| entry.pending().is_some());
    }

    pub fn until_settled(&mut self, token: Token, tally: Tally, stack: &NamedStack) {
        let held = self.keep(tally, stack);
        self.by_token.insert(token, held);
    }

    /// Reads a held sample into `stack`, to be counted with this weight. It stays held.
    pub fn settle(&mut self, token: Token, weight: u64, stack: &mut NamedStack) -> Option<Tally> {
        let kept = self.by_token.get_mut(&token)?;
        let held = *kept;
        kept.tally.is_in_summary = true;
        self.read(&held, stack);
        Some(Tally { weight, ..held.tally })
    }

    /// Reads a held sample into `stack`.
    pub fn get(&mut self, token: Token, stack: &mut NamedStack) -> Option<Tally> {
        let held = *self.by_token.get(&token)?;
        self.read(&held, stack);
        Some(held.tally)
    }

    /// Gives a held sample of this probe a new weight, and tells whether it was one.
    pub fn reweigh(&mut self, token: Token, probe: Probe, weight: u64) -> bool {
        let Some(held) = self.by_token.get_mut(&token).filter(|held| held.tally.probe == probe) else { return false };
        held.tally.weight = weight;
        true
    }

    pub fn all_of(&self, probe: Probe) -> Vec<Held> {
        self.by_token.values().filter(|held| held.tally.probe == probe).copied().collect()
    }

    pub fn release(&mut self, token: Token) {
        self.by_token.remove(&token);
    }

    pub fn take_unreleased(&mut self) -> FxHashMap<Token, Held> {
        std::mem::take(&mut self.by_token)
    }

    pub fn until_named(&mut self, tally: Tally, time: Timestamp, stack: &NamedStack) {
        let held = self.keep(tally, stack);
        self.unnamed.push((time, held));
    }

    pub fn take_unnamed(&mut self) -> Vec<(Timestamp, Held)> {
        std::mem::take(&mut self.unnamed)
    }
}
