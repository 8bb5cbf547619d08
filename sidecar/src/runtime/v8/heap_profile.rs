//! One profile of V8's sampling heap profiler, as allocations.cjs writes it, made into samples.

use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;
use serde::Deserialize;
use stackweave_node::Function;

use super::names;
use super::sources::Sources;
use crate::core::model::{Frame, Kind, Preferences, RawFrame, Stop, Tier, Trace, TraceReport, TracedFrame, Walker};
use crate::core::process::Root;

/// The inspector has V8 keep so many of a stack's innermost frames (v8-heap-profiler-agent-impl.cc).
const MAX_DEPTH: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reason {
    Asked,
    Due,
    Ending,
}

/// A node of the tree of calls. The first is its root, which is no function.
#[derive(Deserialize)]
struct Row {
    parent: i64,
    name: String,
    file: String,
    line: u32,
    column: u32,
    bytes: u64,
    /// By a map that only Node has, or 0.
    source_line: u32,
}

#[derive(Deserialize)]
pub struct HeapProfile {
    pub reason: Reason,
    /// For how long it has held the thread.
    pub millis: u64,
    rows: Vec<Row>,
}

struct Node {
    /// It stands earlier. `None` for an outermost frame.
    caller: Option<usize>,
    frame: Frame,
    id: TracedFrame,
}

struct Allocation {
    tree: Arc<[Node]>,
    leaf: usize,
}

impl Allocation {
    fn innermost_first(&self) -> impl Iterator<Item = &Node> {
        std::iter::successors(self.tree.get(self.leaf), |node| self.tree.get(node.caller?)).take(MAX_DEPTH)
    }
}

impl Trace for Allocation {
    fn size(&self) -> usize {
        size_of::<Self>() + size_of::<Node>()
    }

    fn unwind(&self, _: &mut dyn Walker, _: Preferences, frames: &mut Vec<RawFrame>) -> TraceReport {
        frames.extend(self.innermost_first().map(|node| RawFrame::Traced(node.id)));
        if frames.len() >= MAX_DEPTH {
            frames.push(RawFrame::Gap(Stop::TooDeep));
        }
        TraceReport { engine: Some("v8"), ..TraceReport::default() }
    }

    fn name(&self, frame: TracedFrame, _: Preferences) -> Option<Frame> {
        self.innermost_first().find(|node| node.id == frame).map(|node| node.frame.clone())
    }
}

impl HeapProfile {
    /// If not, V8 had none to give.
    pub fn has_tree(&self) -> bool {
        !self.rows.is_empty()
    }

    /// Each stack with its bytes.
    pub fn stacks(self, sources: &mut Sources, root: Option<&Root>) -> Vec<(Arc<dyn Trace>, u64)> {
        let (mut tree, mut weights) = (Vec::new(), Vec::new());
        for (index, Row { parent, name, file, line, column, bytes, source_line }) in self.rows.into_iter().enumerate() {
            let function = Function { name, file, line, column };
            // A builtin, or one of V8's own states, such as `(PARSER)`.
            let frame = match line {
                0 => Frame::new(function.name, Kind::Native),
                _ => {
                    let line = if source_line > 0 && root.is_some() { source_line } else { line };
                    let original = sources.original(&function, root).unwrap_or(Function { line, ..function });
                    names::frame(&original, Tier::Optimised)
                }
            };
            let id = TracedFrame { function: FxBuildHasher.hash_one(&frame), position: 0 };
            tree.push(Node {
                caller: usize::try_from(parent).ok().filter(|parent| (1..index).contains(parent)),
                frame,
                id,
            });
            weights.push(bytes);
        }
        let tree: Arc<[Node]> = tree.into();
        let stack = |(leaf, bytes)| (Arc::new(Allocation { tree: tree.clone(), leaf }) as Arc<dyn Trace>, bytes);
        weights.into_iter().enumerate().filter(|(_, bytes)| *bytes > 0).map(stack).collect()
    }
}
