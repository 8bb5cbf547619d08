//! Reads a tree of calls, with its samples or its sizes.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};
use serde::Deserialize;

use super::{CallFrame, IDLE, ROOT};
use crate::core::advice::{Advice, refuse};
use crate::core::format::{self, MAX_DEPTH, MAX_FRAMES, folded};
use crate::core::profile::{FrameId, Metric, Owner, Profile, Span, Timeline};
use crate::core::runtime::spelling::{ScriptFunction, script_frames};

const MAX_TIME: f64 = format::MAX_TIME as f64;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CpuNode {
    id: u64,
    call_frame: CallFrame,
    #[serde(default)]
    hit_count: u64,
    #[serde(default)]
    children: Vec<u64>,
    /// In the place of `children`, in a profile that was taken out of a trace.
    parent: Option<u64>,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Sample {
    Node(u64),
    /// A heap profile's are among its nodes' sizes already.
    Allocation(serde::de::IgnoredAny),
}

/// Its times are microseconds.
pub struct CpuProfile {
    pub nodes: Vec<CpuNode>,
    pub start_time: f64,
    pub end_time: f64,
    pub samples: Vec<Sample>,
    pub time_deltas: Vec<f64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HeapNode {
    call_frame: CallFrame,
    self_size: f64,
    #[serde(default)]
    children: Vec<HeapNode>,
}

struct Node<'a> {
    call_frame: &'a CallFrame,
    parent: Option<usize>,
}

struct Tree<'a> {
    nodes: Vec<Node<'a>>,
    /// By node.
    frames: Vec<FrameId>,
    frames_left: usize,
    profile: Profile,
}

fn script_function(call: &CallFrame) -> Option<ScriptFunction> {
    let from_one = |number: i64| number.saturating_add(1).try_into().unwrap_or(0);
    (call.line_number >= 0).then(|| ScriptFunction {
        name: call.function_name.clone(),
        file: call.url.clone(),
        line: from_one(call.line_number),
        column: from_one(call.column_number),
    })
}

impl<'a> Tree<'a> {
    fn new(nodes: Vec<Node<'a>>, metric: Metric, source_maps: Option<&Path>, warnings: &mut Vec<Advice>) -> Self {
        let mut profile = Profile { metrics: vec![metric], ..Profile::default() };
        profile.owner(Owner::default());
        let calls: IndexSet<&CallFrame, FxBuildHasher> = nodes.iter().map(|node| node.call_frame).collect();
        let functions: Vec<_> = calls.iter().filter_map(|call| script_function(call)).collect();
        let mut scripts = script_frames(&functions, source_maps, warnings).into_iter();
        let mut of_call = FxHashMap::default();
        for call in calls {
            let script = if call.line_number >= 0 { scripts.next() } else { None };
            of_call.insert(call, profile.frame(script.unwrap_or_else(|| folded::frame(&call.function_name))));
        }
        let frames = nodes.iter().map(|node| of_call[node.call_frame]).collect();
        Self { nodes, frames, frames_left: MAX_FRAMES, profile }
    }

    /// Returns the row of a node's stack.
    fn add(&mut self, leaf: usize, weight: u64) -> Result<u32> {
        let is_call =
            |node: &usize| self.nodes[*node].parent.is_some() || self.nodes[*node].call_frame.function_name != ROOT;
        let calls = std::iter::successors(Some(leaf), |node| self.nodes[*node].parent).filter(is_call);
        let mut stack: Vec<FrameId> = calls.take(MAX_DEPTH + 1).map(|node| self.frames[node]).collect();
        self.frames_left = self.frames_left.saturating_sub(stack.len());
        if stack.len() > MAX_DEPTH || self.frames_left == 0 {
            refuse!(
                "its nodes form a loop, a stack of over {MAX_DEPTH} frames, or over {MAX_FRAMES} frames in all",
                "check that the file is whole"
            );
        }
        stack.reverse();
        Ok(self.profile.add_lasting(0, 0, &stack, weight, None))
    }
}

fn usual_interval(deltas: &[f64]) -> Option<u64> {
    let mut sorted = deltas.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get(sorted.len() / 2).map(|micros| (micros * 1000.0) as u64).filter(|nanos| *nanos > 0)
}

/// With `total`, a sample weighs the time until the next, as in DevTools.
pub fn read_cpu(
    old: &CpuProfile,
    total: bool,
    source_maps: Option<&Path>,
    warnings: &mut Vec<Advice>,
) -> Result<Profile> {
    let indices: FxHashMap<u64, usize> = old.nodes.iter().map(|node| node.id).zip(0..).collect();
    let parent = |node: &CpuNode| indices.get(&node.parent?).copied();
    let mut nodes: Vec<_> =
        old.nodes.iter().map(|node| Node { call_frame: &node.call_frame, parent: parent(node) }).collect();
    for (index, node) in old.nodes.iter().enumerate() {
        for child in node.children.iter().filter_map(|id| indices.get(id)) {
            nodes[*child].parent = Some(index);
        }
    }
    let has_times = !old.samples.is_empty() && old.samples.len() == old.time_deltas.len();
    let metric = match total && has_times {
        true => Metric::new("cpu", "microseconds"),
        false => Metric { period: usual_interval(&old.time_deltas), ..Metric::new("cpu", "count") },
    };
    let mut tree = Tree::new(nodes, metric, source_maps, warnings);
    let mut hits: Vec<(usize, u64)> = Vec::new();
    for sample in &old.samples {
        let Some(&index) = (if let Sample::Node(id) = sample { indices.get(id) } else { None }) else {
            refuse!("one of its samples names no node", "check that the file is whole")
        };
        hits.push((index, 1));
    }
    if old.samples.is_empty() {
        hits.extend(old.nodes.iter().map(|node| node.hit_count).enumerate().filter(|(_, count)| *count > 0));
    }
    let length = (old.end_time - old.start_time).clamp(0.0, MAX_TIME);
    tree.profile.timeline = has_times.then(Timeline::default);
    let (mut rows, mut time, mut idle) = (FxHashMap::default(), 0.0, 0u64);
    for (number, (index, count)) in hits.into_iter().enumerate() {
        time = (time + old.time_deltas.get(number).unwrap_or(&0.0)).clamp(0.0, MAX_TIME);
        if old.nodes[index].call_frame.function_name == IDLE {
            idle = idle.saturating_add(count);
            continue;
        }
        let until_next = old.time_deltas.get(number + 1).copied().unwrap_or(length - time);
        let weight = if total && has_times { until_next.clamp(0.0, MAX_TIME).round() as u64 } else { count };
        let row = match rows.get(&index) {
            Some(row) => *row,
            None => *rows.entry(index).or_insert(tree.add(index, 0)?),
        };
        tree.profile.add_to_row(Span { time: time as u64, row, length: 0, weight });
    }
    let mut profile = tree.profile;
    profile.duration = Duration::from_micros(length.max(time) as u64);
    profile.comments.extend((idle > 0).then(|| format!("{idle} samples of an idle thread are left out")));
    Ok(profile)
}

pub fn read_heap(head: &HeapNode, source_maps: Option<&Path>, warnings: &mut Vec<Advice>) -> Result<Profile> {
    let (mut nodes, mut sizes, mut open) = (Vec::new(), Vec::new(), vec![(head, None)]);
    while let Some((node, parent)) = open.pop() {
        open.extend(node.children.iter().map(|child| (child, Some(nodes.len()))));
        nodes.push(Node { call_frame: &node.call_frame, parent });
        sizes.push(node.self_size as u64);
    }
    let mut tree = Tree::new(nodes, Metric::new("alloc", "bytes"), source_maps, warnings);
    for (index, size) in sizes.into_iter().enumerate().filter(|(_, size)| *size > 0) {
        tree.add(index, size)?;
    }
    Ok(tree.profile)
}
