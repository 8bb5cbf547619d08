//! Writes a .cpuprofile. It has room for one thread, so the others follow the heaviest.

use std::cmp::Reverse;
use std::io::{self, Write};

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};
use serde::Serialize;

use super::{CallFrame, IDLE, ROOT};
use crate::core::format::Style;
use crate::core::format::samples::{self, Samples, USUAL_LENGTH};
use crate::core::profile::{Frame, Label, Labeller, Profile};
use crate::core::runtime::spelling::script_function;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Node<'a> {
    id: usize,
    call_frame: &'a CallFrame,
    hit_count: u64,
    children: Vec<usize>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct CpuProfile<'a> {
    nodes: Vec<Node<'a>>,
    start_time: u64,
    end_time: u64,
    samples: Vec<usize>,
    time_deltas: Vec<u64>,
}

/// A node's id is one more than its index.
const ROOT_ID: usize = 1;
const IDLE_ID: usize = 2;

impl<'a> CpuProfile<'a> {
    fn node(&mut self, parent: Option<usize>, call_frame: &'a CallFrame) -> usize {
        let id = self.nodes.len() + 1;
        self.nodes.push(Node { id, call_frame, hit_count: 0, children: Vec::new() });
        if let Some(parent) = parent {
            self.nodes[parent - 1].children.push(id);
        }
        id
    }
}

/// A sample lasts until the next one.
#[derive(Default)]
struct Clock {
    last_sample: u64,
    now: u64,
}

impl Clock {
    fn sample(&mut self, id: usize, length: u64, new: &mut CpuProfile<'_>) {
        new.nodes[id - 1].hit_count += 1;
        new.samples.push(id);
        new.time_deltas.push(self.now - self.last_sample);
        self.last_sample = self.now;
        self.now = self.now.saturating_add(length);
    }
}

/// Any frame but JavaScript's keeps its suffix, by which its kind is read back.
fn call_frames(profile: &Profile, labeller: &Labeller<'_>) -> Vec<CallFrame> {
    let mut scripts = IndexSet::<String, FxBuildHasher>::default();
    let frames: FxHashMap<u32, &Frame> = labeller.of_frame.iter().copied().zip(&profile.frames).collect();
    let call_frame = |(label, index): (&Label, u32)| {
        let Some(function) = frames.get(&index).and_then(|frame| script_function(frame)) else {
            return CallFrame::named(&label.text());
        };
        CallFrame {
            script_id: (scripts.insert_full(function.file.clone()).0 + 1).to_string(),
            url: if function.file.starts_with('/') { format!("file://{}", function.file) } else { function.file },
            line_number: i64::from(function.line) - 1,
            ..CallFrame::named(&function.name)
        }
    };
    labeller.labels.iter().zip(0..).map(call_frame).collect()
}

pub fn write(profile: &Profile, metric: u16, style: &Style, out: &mut dyn Write) -> io::Result<()> {
    let labeller = Labeller::new(profile, &style.view);
    let (calls, [root, idle]) = (call_frames(profile, &labeller), [ROOT, IDLE].map(CallFrame::named));
    let mut new =
        CpuProfile { nodes: Vec::new(), start_time: 0, end_time: 0, samples: Vec::new(), time_deltas: Vec::new() };
    new.node(None, &root);
    new.node(Some(ROOT_ID), &idle);
    let (mut children, mut leaves, mut of_owner, mut labels) =
        (FxHashMap::default(), Vec::new(), vec![0u64; profile.owners.len()], Vec::new());
    for (key, weight) in &profile.weights {
        let is_shown = key.metric == metric && labeller.stack(key, &mut labels);
        let mut id = ROOT_ID;
        for label in labels.iter().filter(|_| is_shown) {
            id = *children.entry((id, *label)).or_insert_with(|| new.node(Some(id), &calls[*label as usize]));
        }
        if is_shown {
            of_owner[key.owner as usize] = of_owner[key.owner as usize].saturating_add(*weight);
        }
        leaves.push(is_shown.then_some((key.owner, id)));
    }
    let Samples { step, spans } = Samples::in_steps(profile, metric);
    let mut spans: Vec<_> = spans.into_iter().filter_map(|span| Some((leaves[span.row as usize]?, span))).collect();
    spans.sort_by_key(|((owner, _), _)| (Reverse(of_owner[*owner as usize]), *owner));
    let nanos = samples::nanos(&profile.metrics[usize::from(metric)], step);
    let (length, mut clock) = (nanos.map_or(USUAL_LENGTH, |nanos| nanos.div_ceil(1000)), Clock::default());
    let heaviest = spans.first().map(|((owner, _), _)| *owner).filter(|_| profile.timeline.is_some());
    for ((owner, id), span) in spans {
        let gap = span.time.saturating_sub(clock.now);
        if Some(owner) == heaviest && gap > length {
            clock.sample(IDLE_ID, gap, &mut new);
        }
        for _ in 0..span.weight {
            clock.sample(id, length, &mut new);
        }
    }
    new.end_time = clock.now;
    Ok(serde_json::to_writer(out, &new)?)
}
