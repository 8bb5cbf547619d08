//! Interned stacks, as a tree whose edges hold up to 15 frames.
//!
//! Stacks with a common root share it, and interning a deep one takes a few look-ups, not one for each frame.

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

const WIDTH: usize = 15;
const NONE: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StackId(u32);

#[derive(Clone, PartialEq, Eq, Hash)]
struct Edge {
    parent: u32,
    /// Padded with `NONE`. Only a full edge has children.
    frames: [u32; WIDTH],
}

impl Edge {
    fn frames(&self) -> &[u32] {
        &self.frames[..self.frames.iter().position(|frame| *frame == NONE).unwrap_or(WIDTH)]
    }
}

#[derive(Clone, Default)]
pub struct Stacks(IndexSet<Edge, FxBuildHasher>);

impl Stacks {
    pub fn intern(&mut self, frames: &[u32]) -> StackId {
        StackId(frames.chunks(WIDTH).fold(NONE, |parent, piece| {
            let mut frames = [NONE; WIDTH];
            frames[..piece.len()].copy_from_slice(piece);
            self.0.insert_full(Edge { parent, frames }).0 as u32
        }))
    }

    /// Replaces the contents of `frames` with the stack, root first.
    pub fn read(&self, stack: StackId, frames: &mut Vec<u32>) {
        frames.clear();
        let mut at = stack.0;
        while let Some(edge) = self.0.get_index(at as usize) {
            frames.extend(edge.frames().iter().rev());
            at = edge.parent;
        }
        frames.reverse();
    }

    /// Sorts rows as if by their frames' ranks, root first, without spelling any stack out.
    pub fn sort<T>(&self, rows: &mut [(StackId, T)], ranks: &[u32]) {
        let edge = |index: u32| &self.0[index as usize];
        let ranked = |index: u32| edge(index).frames().iter().map(|frame| ranks[*frame as usize]);
        let mut edges: Vec<(u32, u32)> = self.0.iter().zip(0..).map(|(edge, index)| (edge.parent, index)).collect();
        edges.sort_unstable_by(|a, b| a.0.cmp(&b.0).then_with(|| ranked(a.1).cmp(ranked(b.1))));
        let mut first_child = vec![NONE; edges.len()];
        for (position, (parent, _)) in edges.iter().enumerate().rev().filter(|(_, (parent, _))| *parent != NONE) {
            first_child[*parent as usize] = position as u32;
        }
        let (mut order, mut next) = (vec![0u32; edges.len()], 0);
        let mut path = vec![(NONE, edges.partition_point(|(parent, _)| *parent != NONE))];
        while let Some((parent, position)) = path.pop() {
            if let Some(&(_, index)) = edges.get(position).filter(|(above, _)| *above == parent) {
                next += 1;
                order[index as usize] = next;
                path.extend([(parent, position + 1), (index, first_child[index as usize] as usize)]);
            }
        }
        rows.sort_unstable_by_key(|(stack, _)| order.get(stack.0 as usize).copied().unwrap_or(0));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn stacks_read_back_and_sort_like_vectors(
            cuts in prop::collection::vec((0..50usize, prop::collection::vec(0..3u32, 0..20)), 0..40)
        ) {
            let mut plain: Vec<Vec<u32>> = cuts.into_iter().map(|(shared, tail)| [vec![1; shared], tail].concat()).collect();
            let mut stacks = Stacks::default();
            let mut rows: Vec<_> = plain.iter().map(|frames| (stacks.intern(frames), ())).collect();
            stacks.sort(&mut rows, &[0, 1, 2]);
            plain.sort();
            let mut frames = Vec::new();
            for ((stack, ()), expected) in rows.iter().zip(&plain) {
                stacks.read(*stack, &mut frames);
                prop_assert_eq!(&frames, expected);
            }
        }
    }
}
