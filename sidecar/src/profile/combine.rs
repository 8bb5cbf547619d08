//! New profiles from old ones: merged, narrowed, and set side by side.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Frame, FrameId, Graph, Key, Kind, Labeller, Metric, Owner, Profile, View};

/// Starts the comment that tells how weights with fractions were made whole.
const SCALED: &str = "weights are multiplied by ";

impl Profile {
    /// What its file's weights have been multiplied by.
    fn weight_scale(&self) -> u64 {
        self.comments.iter().find_map(|line| line.strip_prefix(SCALED)?.parse().ok()).unwrap_or(1).max(1)
    }

    /// Does nothing if its scale is as great already.
    pub(crate) fn scale_weights_to(&mut self, scale: u64) {
        let factor @ 2.. = scale / self.weight_scale() else { return };
        let timed =
            self.timeline.iter_mut().flat_map(|timeline| &mut timeline.moments).map(|moment| &mut moment.weight);
        for weight in self.weights.values_mut().chain(timed) {
            *weight = weight.saturating_mul(factor);
        }
        self.comments.retain(|line| !line.starts_with(SCALED));
        self.comments.push(format!("{SCALED}{scale}"));
    }

    /// Brings both to the greater of their scales, so that their weights can be added or compared.
    pub(crate) fn scale_alike(&mut self, other: &mut Self) {
        self.scale_weights_to(other.weight_scale());
        other.scale_weights_to(self.weight_scale());
    }

    /// The same with other frames, of which those that have become equal are one.
    pub(crate) fn with_frames(&self, edit: impl Fn(Frame) -> Frame) -> Self {
        let (metrics, comments) = (self.metrics.clone(), self.comments.clone());
        let mut new = Self { metrics, comments, start: self.start, duration: self.duration, ..Self::default() };
        let rows = new.absorb_rows(self, Some, edit);
        new.timeline = self.timeline.as_ref().map(|old| old.with_rows(&rows));
        new
    }

    /// Adds another profile's rows. `metric` gives ours for each of its metrics, and `edit` may change each frame.
    pub fn absorb(&mut self, other: &Self, metric: impl Fn(u16) -> Option<u16>, edit: impl Fn(Frame) -> Frame) {
        self.absorb_rows(other, metric, edit);
    }

    /// Returns our row for each of its own.
    fn absorb_rows(
        &mut self,
        other: &Self,
        metric: impl Fn(u16) -> Option<u16>,
        edit: impl Fn(Frame) -> Frame,
    ) -> Vec<Option<u32>> {
        let mut rows = Vec::new();
        let frames: Vec<FrameId> = other.frames.iter().map(|frame| self.frame(edit(frame.clone()))).collect();
        let owners: Vec<_> = other.owners.iter().map(|owner| self.owner(owner.clone())).collect();
        let mut stack = Vec::new();
        for (key, weight) in &other.weights {
            let Some(metric) = metric(key.metric) else {
                rows.push(None);
                continue;
            };
            other.stacks.read(key.stack, &mut stack);
            for frame in &mut stack {
                *frame = frames[*frame as usize];
            }
            rows.push(Some(self.add_lasting(metric, owners[key.owner as usize], &stack, *weight, None)));
        }
        rows
    }

    /// Text that does not tell its unit is taken to count what the other profile counts.
    pub fn merge(&mut self, other: &Self) -> Result<(), String> {
        if self.metrics == [Metric::unnamed()] {
            self.metrics = other.metrics[..1].to_vec();
        }
        let metrics: Vec<u16> = match &other.metrics[..] {
            [only] if *only == Metric::unnamed() => vec![0],
            [only] if self.metrics.len() == 1 && only.noun() == "samples" && only.is_like(&self.metrics[0]) => {
                vec![0]
            }
            metrics if metrics.len() + self.metrics.len() > Self::MAX_METRICS => {
                return Err("there are too many events".into());
            }
            metrics => metrics.iter().map(|metric| self.metric(metric.clone())).collect(),
        };
        let rows = self.absorb_rows(other, |metric| Some(metrics[usize::from(metric)]), |frame| frame);
        self.timeline = self.joint_timeline(other, &rows);
        self.start = self.start.into_iter().chain(other.start).min();
        self.duration = self.duration.saturating_add(other.duration);
        self.comments.retain(|line| {
            [Self::HOST, SCALED].iter().any(|start| line.starts_with(start)) && other.comments.contains(line)
        });
        Ok(())
    }

    /// Only the stacks that the view shows, in its direction, each cut at its first frame that has less than
    /// `min_share` of the whole.
    pub fn narrowed(&self, view: &View, min_share: f64) -> Self {
        let (labeller, mut rows) = (Labeller::new(self, view), Vec::new());
        let mut new = Self { stacks: Default::default(), weights: Default::default(), timeline: None, ..self.clone() };
        let wide_of = |metric| {
            let graph = Graph::new(self, metric, view);
            let (mut wide, mut path) = (FxHashMap::default(), vec![0]);
            for (block, number) in graph.blocks((graph.total as f64 * min_share).ceil() as u64).into_iter().zip(1u32..)
            {
                path.truncate(block.depth as usize + 1);
                wide.insert((path[block.depth as usize], block.label), number);
                path.push(number);
            }
            wide
        };
        let wide: Vec<_> =
            (0..self.metrics.len() as u16).map(|metric| (min_share > 0.0).then(|| wide_of(metric))).collect();
        let (mut frames, mut labels) = (Vec::new(), Vec::new());
        let gap = (view.reverse && min_share > 0.0).then(|| new.frame(Frame::new(Frame::TRUNCATED, Kind::Marker)));
        for (key, weight) in &self.weights {
            if !labeller.frames(key, &mut frames) {
                rows.push(None);
                continue;
            }
            if let Some(wide) = &wide[usize::from(key.metric)] {
                labeller.stack(key, &mut labels);
                let kept =
                    labels.iter().scan(0, |node, label| wide.get(&(*node, *label)).map(|next| *node = *next)).count();
                // The process and the thread are no frames of the stack, and one frame always stays.
                let keep = kept
                    .saturating_sub(if view.reverse { 0 } else { labels.len() - frames.len() })
                    .max(1)
                    .min(frames.len());
                let cut = if view.reverse { 0..frames.len() - keep } else { keep..frames.len() };
                if !cut.is_empty() {
                    frames.splice(cut, gap);
                }
            }
            let entry = new.weights.entry(Key { stack: new.stacks.intern(&frames), ..*key });
            rows.push(Some(entry.index() as u32));
            entry.and_modify(|sum| *sum = sum.saturating_add(*weight)).or_insert(*weight);
        }
        new.timeline = self.timeline.as_ref().map(|old| old.with_rows(&rows));
        new
    }
}

/// Two profiles as the metrics 0 and 1 of one, with nothing left in their names that differs from run to run.
pub struct Comparison {
    pub profile: Profile,
    /// What the weights before are multiplied by.
    pub scale: f64,
}

impl Comparison {
    /// `steady` removes addresses from a name.
    pub fn new(sides: [(&Profile, u16); 2], view: &View, normalise: bool, steady: impl Fn(&str) -> String) -> Self {
        let metric = |name: &str| Metric {
            name: name.into(),
            unit: sides[1].0.metrics[usize::from(sides[1].1)].noun().into(),
            period: None,
        };
        let mut profile = Profile { metrics: vec![metric("before"), metric("after")], ..Profile::default() };
        for ((side, chosen), index) in sides.into_iter().zip(0..) {
            // Labels are compared, so that a folded file matches the pprof file that it was made from.
            let labeller = Labeller::new(side, view);
            let frame = |(label, kind): (&super::Label, &Kind)| {
                let kind = if *kind == Kind::Marker { Kind::Native } else { *kind };
                profile.frame(Frame { tier: label.tier(), ..Frame::new(steady(&label.name), kind) })
            };
            let frames: Vec<FrameId> = labeller.labels.iter().zip(&labeller.kinds).map(frame).collect();
            let (owner, mut stack) = (profile.owner(Owner::default()), Vec::new());
            for (key, weight) in side.weights.iter().filter(|(key, _)| key.metric == chosen) {
                if labeller.stack(key, &mut stack) {
                    for label in &mut stack {
                        *label = frames[*label as usize];
                    }
                    profile.add(index, owner, &stack, *weight, None);
                }
            }
        }
        // What is singled out keeps its share of the whole, or it could never be seen to change.
        let whole = View { include: Vec::new(), ..view.clone() };
        let total = |index: u16| match sides[usize::from(index)] {
            _ if view.include.is_empty() => profile.total(index),
            (side, chosen) => Graph::new(side, chosen, &whole).total,
        };
        let [before, after] = [0, 1].map(|index| total(index) as f64);
        Self { scale: if normalise && before > 0.0 && after > 0.0 { after / before } else { 1.0 }, profile }
    }

    /// A file that names its process at the root matches one that does not.
    pub(crate) fn drop_unmatched_root(&mut self) {
        let (profile, mut stack) = (&mut self.profile, Vec::new());
        let [mut roots, mut seconds, mut frames] = <[[FxHashSet<FrameId>; 2]; 3]>::default();
        for key in profile.weights.keys() {
            let side = usize::from(key.metric);
            profile.stacks.read(key.stack, &mut stack);
            roots[side].extend(stack.first());
            seconds[side].extend(stack.get(1));
            frames[side].extend(&stack);
        }
        let has_extra_root = |side: usize| {
            let is_one_name = roots[side].len() == 1
                && roots[side].iter().all(|root| profile.frames[*root as usize].kind == Kind::Native);
            is_one_name && roots[side].is_disjoint(&frames[1 - side]) && !seconds[side].is_disjoint(&roots[1 - side])
        };
        let Some(side) = (0..2).find(|side| has_extra_root(*side)) else { return };
        for (key, weight) in std::mem::take(&mut profile.weights) {
            profile.stacks.read(key.stack, &mut stack);
            let dropped = usize::from(usize::from(key.metric) == side && stack.len() > 1);
            profile.add(key.metric, key.owner, &stack[dropped..], weight, None);
        }
    }

    /// Each stack of labels with its weight before, scaled, and after. They come in the order of a flame graph.
    pub fn each(&self, view: &View, mut visit: impl FnMut(&Graph, &[u32], [u64; 2])) {
        let mut both = self.profile.clone();
        both.absorb(&self.profile, |metric| (metric == 0).then_some(1), |frame| frame);
        let (mut before, all) = (FxHashMap::default(), Graph::new(&both, 1, view));
        Graph::new(&self.profile, 0, view).each(|stack, weight| {
            before.insert(stack.to_vec(), weight);
        });
        all.each(|stack, sum| {
            let before = before.get(stack).copied().unwrap_or(0);
            visit(&all, stack, [(before as f64 * self.scale).round() as u64, sum.saturating_sub(before)]);
        });
    }
}
