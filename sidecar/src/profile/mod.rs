//! Interned frames and stacks with weights and labels. It knows no runtime and no format.

mod combine;
mod graph;
mod period;
mod stacks;
mod timeline;
mod view;

use std::ops::Range;
use std::time::{Duration, SystemTime};

pub use combine::Comparison;
pub use graph::{Block, Graph};
use indexmap::{IndexMap, IndexSet};
use rustc_hash::{FxBuildHasher, FxHashMap};
pub use stacks::{StackId, Stacks};
pub use timeline::{Moment, Timeline};
pub(crate) use timeline::{Pause, Span};
pub use view::{Label, Labeller, View};

use crate::core::model::Task;
pub use crate::core::model::{Frame, Kind, Library, Tier};

pub type FrameId = u32;
pub type OwnerId = u32;

/// What the weights count, in pprof's words.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Metric {
    pub name: String,
    pub unit: String,
    /// Nanoseconds of CPU time for each sample, where that is known.
    pub period: Option<u64>,
}

impl Metric {
    pub fn new(name: &str, unit: &str) -> Self {
        Self { name: name.into(), unit: unit.into(), period: None }
    }

    /// For text that does not tell what it counts.
    pub fn unnamed() -> Self {
        Self::new("samples", "count")
    }

    /// For an event of perf's, whose samples weigh their periods or else one each.
    pub fn of_perf(name: &str, periods: bool) -> Self {
        let is_clock = name.starts_with("cpu-clock") || name.starts_with("task-clock");
        Self::new(
            name,
            if !periods {
                "samples"
            } else if is_clock {
                "nanoseconds"
            } else {
                "count"
            },
        )
    }

    /// Whether their weights can be added or compared. Text that does not tell what it counts goes with any.
    pub fn is_like(&self, other: &Self) -> bool {
        fn event(metric: &Metric) -> &str {
            let is_flags = |flags: &str| flags.chars().all(|flag| "ukhHGpPDS".contains(flag));
            let name = metric
                .name
                .rsplit_once(':')
                .filter(|(_, flags)| is_flags(flags))
                .map_or(&*metric.name, |(name, _)| name);
            // A hybrid CPU's events are spelt as `cpu_core/cycles/`.
            match name.split('/').nth(1).unwrap_or(name) {
                "samples" | "cpu-clock" | "task-clock" | "cycles" | "cpu-cycles" | "ref-cycles" => "cpu",
                name => name,
            }
        }
        let is_unnamed = *self == Self::unnamed() || *other == Self::unnamed();
        let is_vague = self.name == "samples" || other.name == "samples";
        is_unnamed || self.noun() == other.noun() && (is_vague || event(self) == event(other))
    }

    /// How many of its units make a second, if it is a time.
    pub(crate) fn units_in_a_second(&self) -> Option<u64> {
        let units =
            [("nanoseconds", 1_000_000_000), ("microseconds", 1_000_000), ("milliseconds", 1000), ("seconds", 1)];
        units.into_iter().find_map(|(unit, count)| (unit == self.unit).then_some(count))
    }

    /// The word after a number of this metric.
    pub fn noun(&self) -> &str {
        match (self.unit.as_str(), self.name.as_str()) {
            ("count", "cpu" | "samples" | "cpu-clock" | "task-clock") => "samples",
            ("count", _) => "events",
            (unit, _) => unit,
        }
    }
}

/// The process and thread that a stack was seen in. Files that do not say leave these empty or 0.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Owner {
    pub process: String,
    pub pid: i32,
    pub thread: String,
    pub tid: i32,
    /// Any other labels, sorted.
    pub labels: Vec<(String, LabelValue)>,
}

const PROGRAM: &str = "program";
const TASK_NAME: &str = "virtual_thread";
const TASK_ID: &str = "virtual_thread_id";

impl Owner {
    fn label(&self, key: &str) -> Option<&LabelValue> {
        self.labels.iter().find(|(own, _)| own == key).map(|(_, value)| value)
    }

    fn text_label(&self, key: &str) -> Option<&str> {
        if let Some(LabelValue::Text(text)) = self.label(key) { Some(text) } else { None }
    }

    pub(crate) fn with_program(mut self, program: Option<&str>) -> Self {
        self.labels.extend(program.map(|program| (PROGRAM.into(), LabelValue::Text(program.into()))));
        self
    }

    /// pprof has no empty labels, so a task with no name gets one.
    pub(crate) fn with_task(mut self, task: &Task) -> Self {
        let name = if task.name.is_empty() { "virtual thread" } else { &task.name };
        self.labels.push((TASK_NAME.into(), LabelValue::Text(name.into())));
        if task.id != 0 {
            self.labels.push((TASK_ID.into(), LabelValue::Number(task.id as i64, String::new())));
        }
        self
    }

    /// The name and the id of the task.
    pub(crate) fn task(&self) -> Option<String> {
        let name = self.text_label(TASK_NAME)?;
        match self.label(TASK_ID) {
            Some(LabelValue::Number(id, _)) => Some(format!("{name} #{id}")),
            _ => Some(name.into()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum LabelValue {
    Text(String),
    Number(i64, String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub metric: u16,
    pub owner: OwnerId,
    pub stack: StackId,
}

#[derive(Clone, Default)]
pub struct Profile {
    pub metrics: Vec<Metric>,
    pub frames: IndexSet<Frame, FxBuildHasher>,
    pub owners: IndexSet<Owner, FxBuildHasher>,
    pub stacks: Stacks,
    pub weights: IndexMap<Key, u64, FxBuildHasher>,
    /// When the weights arose, if that is known and wanted.
    pub timeline: Option<Timeline>,
    pub start: Option<SystemTime>,
    pub duration: Duration,
    /// The run's summary, a line each.
    pub comments: Vec<String>,
}

impl Profile {
    /// By owner, what its process runs, or nothing. A process's first samples can come before that is known.
    pub(crate) fn programs(&self) -> Vec<&str> {
        let known =
            self.owners.iter().filter_map(|owner| Some(((owner.pid, &owner.process), owner.text_label(PROGRAM)?)));
        let known: FxHashMap<_, _> = known.collect();
        self.owners.iter().map(|owner| known.get(&(owner.pid, &owner.process)).copied().unwrap_or_default()).collect()
    }

    /// Starts the comment that names its machine.
    pub(crate) const HOST: &str = "host: ";

    /// No reader takes more events from one file.
    pub const MAX_METRICS: usize = 200;

    pub fn frame(&mut self, frame: Frame) -> FrameId {
        self.frames.insert_full(frame).0 as FrameId
    }

    pub fn owner(&mut self, owner: Owner) -> OwnerId {
        self.owners.insert_full(owner).0 as OwnerId
    }

    pub fn metric(&mut self, metric: Metric) -> u16 {
        let known = self.metrics.iter().position(|known| (&known.name, &known.unit) == (&metric.name, &metric.unit));
        known.unwrap_or_else(|| {
            self.metrics.push(metric);
            self.metrics.len() - 1
        }) as u16
    }

    /// Adds a stack, root first. `time` counts from the profile's start.
    pub fn add(&mut self, metric: u16, owner: OwnerId, frames: &[FrameId], weight: u64, time: Option<Duration>) {
        self.add_lasting(metric, owner, frames, weight, time.map(|time| time..time));
    }

    /// The weight is spread over a period. Returns the stack's row.
    pub(crate) fn add_lasting(
        &mut self,
        metric: u16,
        owner: OwnerId,
        frames: &[FrameId],
        weight: u64,
        period: Option<Range<Duration>>,
    ) -> u32 {
        let entry = self.weights.entry(Key { metric, owner, stack: self.stacks.intern(frames) });
        let row = entry.index() as u32;
        if let (Some(timeline), Some(Range { start, end })) = (&mut self.timeline, period) {
            let [time, end] = [start, end].map(|time| time.as_micros() as u64);
            timeline.add_span(Span { time, row, length: end.saturating_sub(time), weight });
        }
        let total = entry.or_default();
        *total = total.saturating_add(weight);
        row
    }

    /// Adds to a row that [`Self::add_lasting`] has returned.
    #[inline]
    pub(crate) fn add_to_row(&mut self, span: Span) {
        let total = &mut self.weights[span.row as usize];
        *total = total.saturating_add(span.weight);
        if let Some(timeline) = &mut self.timeline {
            timeline.add_span(span);
        }
    }

    pub(crate) fn is_row_of(&self, row: u32, metric: u16) -> bool {
        self.weights.get_index(row as usize).is_some_and(|(key, _)| key.metric == metric)
    }

    /// That one, or else all, with their indices.
    pub(crate) fn chosen_metrics(&self, only: Option<u16>) -> impl Iterator<Item = (&Metric, u16)> {
        self.metrics.iter().zip(0..).filter(move |(_, index)| only.is_none_or(|only| only == *index))
    }

    pub(crate) fn start_since_epoch(&self) -> Option<Duration> {
        self.start?.duration_since(SystemTime::UNIX_EPOCH).ok()
    }

    /// The machine that it was recorded on.
    pub(crate) fn host(&self) -> Option<&str> {
        self.comments.iter().find_map(|line| line.strip_prefix(Self::HOST))
    }

    pub fn total(&self, metric: u16) -> u64 {
        self.weights
            .iter()
            .filter(|(key, _)| key.metric == metric)
            .fold(0, |sum, (_, weight)| sum.saturating_add(*weight))
    }
}
