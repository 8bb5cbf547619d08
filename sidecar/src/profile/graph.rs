//! One metric of a profile as a view shows it: equal stacks merged, in the order of a flame graph.

use rustc_hash::FxHashMap;

use super::{Kind, Label, Labeller, Profile, StackId, Stacks, View};

pub struct Graph {
    pub labels: Vec<Label>,
    pub kinds: Vec<Kind>,
    pub total: u64,
    stacks: Stacks,
    rows: Vec<(StackId, u64)>,
}

/// A box of a flame graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    pub depth: u32,
    pub label: u32,
    /// The weight to its left.
    pub start: u64,
    pub weight: u64,
}

impl Graph {
    pub fn new(profile: &Profile, metric: u16, view: &View) -> Self {
        let labeller = Labeller::new(profile, view);
        let (mut stacks, mut merged, mut stack) = (Stacks::default(), FxHashMap::<StackId, u64>::default(), Vec::new());
        for (key, weight) in profile.weights.iter().filter(|(key, weight)| key.metric == metric && **weight > 0) {
            if labeller.stack(key, &mut stack) {
                let sum = merged.entry(stacks.intern(&stack)).or_default();
                *sum = sum.saturating_add(*weight);
            }
        }
        let labels: Vec<Label> = labeller.labels.into_iter().collect();
        let mut by_name: Vec<usize> = (0..labels.len()).collect();
        by_name.sort_unstable_by_key(|index| (&labels[*index].name, labels[*index].suffix));
        let mut ranks = vec![0; labels.len()];
        for (index, rank) in by_name.into_iter().zip(0..) {
            ranks[index] = rank;
        }
        let mut rows: Vec<_> = merged.into_iter().collect();
        stacks.sort(&mut rows, &ranks);
        let total = rows.iter().fold(0u64, |sum, (_, weight)| sum.saturating_add(*weight));
        Self { labels, kinds: labeller.kinds, total, stacks, rows }
    }

    /// A stack as folded text.
    pub fn spell(&self, stack: impl Iterator<Item = u32>) -> String {
        stack.map(|label| self.labels[label as usize].text()).collect::<Vec<_>>().join(";")
    }

    pub fn try_each<E>(&self, mut visit: impl FnMut(&[u32], u64) -> Result<(), E>) -> Result<(), E> {
        let mut stack = Vec::new();
        self.rows.iter().try_for_each(|(id, weight)| {
            self.stacks.read(*id, &mut stack);
            visit(&stack, *weight)
        })
    }

    pub fn each(&self, mut visit: impl FnMut(&[u32], u64)) {
        let Ok(()) = self.try_each(|stack, weight| {
            visit(stack, weight);
            Ok::<(), std::convert::Infallible>(())
        });
    }

    /// The boxes of at least `min_weight`, each before its children.
    pub fn blocks(&self, min_weight: u64) -> Vec<Block> {
        let (mut blocks, mut open, mut position) = (Vec::new(), Vec::<(u32, u64)>::new(), 0u64);
        let mut advance = |stack: &[u32], weight: u64| {
            let shared = open.iter().zip(stack).take_while(|((open, _), label)| open == *label).count();
            for (depth, (label, start)) in (shared as u32..).zip(open.drain(shared..)) {
                let block = Block { depth, label, start, weight: position - start };
                blocks.extend((block.weight >= min_weight).then_some(block));
            }
            open.extend(stack[shared..].iter().map(|label| (*label, position)));
            position = position.saturating_add(weight);
        };
        self.each(&mut advance);
        advance(&[], 0);
        blocks.sort_unstable_by_key(|block| (block.start, block.depth));
        blocks
    }
}
