//! Writes a profile as one chunk, whose ticks are nanoseconds from its start.

use std::io::{self, Write};

use rustc_hash::FxHashMap;

use super::pools::{Pools, State};
use super::schema::{Encoder, Id, write_metadata};
use super::{COMPRESSED_INTEGERS, HEADER_SIZE, MAGIC};
use crate::core::format::Style;
use crate::core::format::samples::{self, Samples};
use crate::core::profile::{Kind, Labeller, Metric, OwnerId, Profile, StackId};

const VERSION: [u16; 2] = [2, 0];
const TICKS_IN_A_SECOND: u64 = 1_000_000_000;
/// The ids of the measures of `stackweave.Sample`s start here. Any other has the id of its type.
const FIRST_OWN_MEASURE: u64 = 1000;

/// The type that each metric's samples get. IntelliJ shows no `WallClockSample` (async-profiler issue 1751), so a time
/// gets that only where the type that all viewers know is taken.
fn types(metrics: &[&Metric]) -> Vec<Id> {
    let is_time = |metric: &Metric| metric.units_in_a_second().is_some() || metric.name == "wall";
    let has_count = metrics.iter().any(|metric| !is_time(metric) && metric.unit != "bytes");
    let mut types = Vec::new();
    for metric in metrics {
        let choices: &[Id] = match (metric.name.as_str(), metric.unit.as_str(), is_time(metric)) {
            ("nativemem", "bytes", _) => &[Id::Malloc],
            (_, "bytes", _) => &[Id::Allocation],
            ("lock", "microseconds", _) => &[Id::MonitorEnter],
            (.., true) if has_count => &[Id::WallClockSample],
            (.., true) => &[Id::ExecutionSample, Id::WallClockSample],
            (.., false) => &[Id::ExecutionSample],
        };
        types.push(choices.iter().copied().find(|choice| !types.contains(choice)).unwrap_or(Id::OwnSample));
    }
    types
}

/// The keys of a row's constants.
#[derive(Clone, Copy)]
struct Keys {
    thread: u64,
    stack: u64,
    class: u64,
    state: State,
}

struct Writer<'a> {
    profile: &'a Profile,
    labeller: Labeller<'a>,
    is_reversed: bool,
    pools: Pools,
    threads: FxHashMap<OwnerId, u64>,
    /// With whether the last frame is left out.
    stacks: FxHashMap<(StackId, bool), u64>,
    /// `None` for a row that the view hides.
    rows: FxHashMap<u32, Option<Keys>>,
    events: Encoder,
    /// Ticks.
    end: u64,
}

impl Writer<'_> {
    fn new_keys(&mut self, row: u32, kind: Id) -> Option<Keys> {
        let (profile, mut frames) = (self.profile, Vec::new());
        let (key, _) =
            profile.weights.get_index(row as usize).filter(|(key, _)| self.labeller.frames(key, &mut frames))?;
        let frame = |id: &u32| &profile.frames[*id as usize];
        let is_class = |leaf: &mut u32| frame(leaf).kind == Kind::Marker && !frame(leaf).name.starts_with('[');
        let class = frames.pop_if(|leaf| matches!(kind, Id::Allocation | Id::MonitorEnter) && is_class(leaf));
        let metric = &profile.metrics[usize::from(key.metric)];
        let is_asleep = frames.iter().map(frame).any(|frame| frame.kind == Kind::Kernel && frame.name == "schedule");
        let state = match metric.name.as_str() {
            "wall" if is_asleep => State::Sleeping,
            "offcpu" => State::Sleeping,
            _ if metric.name == "wall" || kind == Id::WallClockSample => State::Runnable,
            _ => State::Default,
        };
        if self.is_reversed {
            frames.reverse();
        }
        let thread = *self.threads.entry(key.owner).or_insert_with(|| {
            let owner = &profile.owners[key.owner as usize];
            let thread = self.pools.thread(owner);
            self.events.event(Id::OwnThread, &[0, thread, owner.pid as u64], &[&owner.process]);
            thread
        });
        let stack =
            *self.stacks.entry((key.stack, class.is_some())).or_insert_with(|| self.pools.stack(&frames, profile));
        Some(Keys { thread, stack, class: class.map_or(0, |class| self.pools.class_named(&frame(&class).name)), state })
    }

    /// For our own reader, Mission Control, and async-profiler's converter, whose heat map throws without `wall`.
    fn describe(&mut self, metric: &Metric, kind: Id, measure: u64, weight: u64) {
        let numbers = [0, measure, weight, metric.period.unwrap_or(0)];
        self.events.event(Id::OwnMeasure, &numbers, &[&metric.name, &metric.unit]);
        let nanos = samples::nanos(metric, weight).unwrap_or(0).to_string();
        let interval = match kind {
            Id::ExecutionSample => "interval",
            Id::WallClockSample => "wall",
            _ => return,
        };
        for setting in [["enabled", "true"], ["period", &format!("{nanos} ns")], [interval, &nanos]] {
            self.events.event(Id::Setting, &[0, kind as u64], &setting);
        }
    }

    fn metric(&mut self, index: u16, kind: Id) {
        let metric = &self.profile.metrics[usize::from(index)];
        let Samples { step, spans } = match kind {
            Id::ExecutionSample | Id::WallClockSample => Samples::in_steps(self.profile, index),
            _ => Samples::as_they_are(self.profile, index),
        };
        let measure = if kind == Id::OwnSample { FIRST_OWN_MEASURE + u64::from(index) } else { kind as u64 };
        self.describe(metric, kind, measure, step);
        for span in spans {
            let keys = self.rows.get(&span.row).copied().unwrap_or_else(|| self.new_keys(span.row, kind));
            self.rows.insert(span.row, keys);
            let Some(Keys { thread, stack, class, state }) = keys else { continue };
            let [time, length] = [span.time, span.length].map(|micros| micros.saturating_mul(1000));
            let (weight, state) = (span.weight.min(i64::MAX as u64), state as u64);
            self.end = self.end.max(time.saturating_add(length));
            match kind {
                Id::ExecutionSample => {
                    for count in 0..weight {
                        self.events.event(
                            kind,
                            &[time.saturating_add(length / weight * count), thread, stack, state],
                            &[],
                        );
                    }
                }
                Id::WallClockSample => self.events.event(kind, &[time, thread, stack, state, weight, length], &[]),
                Id::Allocation => self.events.event(kind, &[time, thread, stack, class, weight, weight], &[]),
                Id::MonitorEnter => {
                    // Mission Control tells monitors apart by their addresses, which we do not have.
                    let (duration, owner, address) = (weight.saturating_mul(1000), 0, class);
                    self.events.event(kind, &[time, duration, thread, stack, class, owner, address], &[]);
                }
                Id::Malloc => self.events.event(kind, &[time, thread, stack, 0, weight], &[]),
                _ => self.events.event(kind, &[time, length, thread, stack, measure, weight], &[]),
            }
        }
    }
}

pub fn write(profile: &Profile, metric: Option<u16>, style: &Style, out: &mut dyn Write) -> io::Result<()> {
    let mut writer = Writer {
        profile,
        labeller: Labeller::new(profile, &style.view),
        is_reversed: style.view.reverse,
        pools: Pools::default(),
        threads: FxHashMap::default(),
        stacks: FxHashMap::default(),
        rows: FxHashMap::default(),
        events: Encoder::default(),
        end: profile.extent().as_nanos() as u64,
    };
    let metadata_at = HEADER_SIZE;
    write_metadata(&mut writer.events);
    let (metrics, chosen): (Vec<&Metric>, Vec<u16>) = profile.chosen_metrics(metric).unzip();
    for (index, kind) in chosen.into_iter().zip(types(&metrics)) {
        writer.metric(index, kind);
    }
    let Writer { mut events, pools, end, .. } = writer;
    let checkpoint_at = HEADER_SIZE + events.0.len() as u64;
    pools.write_checkpoint(&mut events);
    let start = profile.start_since_epoch().unwrap_or_default();
    let (size, start_ticks) = (HEADER_SIZE + events.0.len() as u64, 0);
    let words = [size, checkpoint_at, metadata_at, start.as_nanos() as u64, end, start_ticks, TICKS_IN_A_SECOND];
    out.write_all(MAGIC)?;
    out.write_all(VERSION.map(u16::to_be_bytes).as_flattened())?;
    out.write_all(words.map(u64::to_be_bytes).as_flattened())?;
    out.write_all(&COMPRESSED_INTEGERS.to_be_bytes())?;
    out.write_all(&events.0)
}
