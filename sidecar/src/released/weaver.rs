//! The pipeline for events of the old shape, and its summary.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use rustc_hash::FxHashMap;
use serde_json::Value;

use super::events::Loss;
use super::events::{Event, Timed};
use crate::core::advice::Advice;
use crate::core::model::{Pid, Stop, Timestamp, Token};
use crate::core::pipeline::{self, Circumstances, Detail, Pipeline, Route, Routes, Truncation, Unnamed, World};
use crate::core::process::{Process, RecordedMachine};
use crate::core::profile::{Metric, Profile};
use crate::core::runtime::hotspot::agent::SharedKnowledge;
use crate::core::runtime::{Agreement, LOCK_WAITS};
use crate::core::source::{self, Mark};
use crate::core::symbol::KernelNames;

#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub duration: Duration,
    pub samples: u64,
    pub lost: BTreeMap<Loss, u64>,
    pub truncated: BTreeMap<Stop, u64>,
    /// Samples with any unnamed frame, by the innermost.
    pub unresolved: BTreeMap<Unnamed, u64>,
    /// The kernel's samples that looked for a record of the agent's, and those that found one.
    pub join: Agreement,
    pub cross_check: Agreement,
    pub engines: BTreeSet<&'static str>,
    pub notes: Vec<Advice>,
}

impl Summary {
    pub(super) fn of(summary: pipeline::Summary) -> Self {
        let pipeline::Summary {
            duration, samples, lost, truncated, unresolved, join, cross_check, engines, notes, ..
        } = summary;
        let mut by_stop = BTreeMap::new();
        for (truncation, count) in truncated {
            let stop = if let Truncation::Walk(stop) = truncation { stop } else { Stop::CopyEnded };
            *by_stop.entry(stop).or_default() += count;
        }
        let truncated = by_stop;
        let (by_cause, mut lost) = (lost, BTreeMap::new());
        for (loss, count) in by_cause {
            *lost.entry(Loss::of(loss)).or_default() += count;
        }
        Self { duration, samples, lost, truncated, unresolved, join, cross_check, engines, notes }
    }

    fn to_core(&self) -> pipeline::Summary {
        let Self { duration, samples, lost, truncated, unresolved, join, cross_check, engines, notes } = self.clone();
        let circumstances = Circumstances::default();
        pipeline::Summary {
            duration,
            samples,
            lost: lost.into_iter().map(|(loss, count)| (loss.in_core(), count)).collect(),
            truncated: truncated.into_iter().map(|(stop, count)| (Truncation::Walk(stop), count)).collect(),
            unresolved,
            join,
            cross_check,
            engines,
            notes,
            circumstances,
        }
    }

    fn change(&mut self, change: impl FnOnce(&mut pipeline::Summary)) {
        let mut summary = self.to_core();
        change(&mut summary);
        *self = Self::of(summary);
    }

    pub fn note(&mut self, note: Advice) {
        self.change(|summary| summary.note(note));
    }

    pub fn headline(&self) -> String {
        self.to_core().headline()
    }

    /// What was lost, truncated or unresolved, as warnings.
    pub fn causes(&self) -> Vec<Advice> {
        self.to_core().causes()
    }

    /// The headline, and each cause and note with its cure.
    pub fn lines(&self) -> Vec<String> {
        self.to_core().lines()
    }

    pub fn json(&self) -> Value {
        self.to_core().json()
    }

    /// Adds a later window.
    pub fn add(&mut self, other: Self) {
        self.change(|summary| summary.add(other.to_core()));
    }
}

/// Where a probe's weights go.
#[derive(Clone, Copy, Debug)]
pub struct Tap {
    pub metric: u16,
    pub times: u64,
    pub over: u64,
    pub only_locks: bool,
}

pub(super) fn routes_of(metrics: Vec<Metric>, taps: &[Vec<Tap>]) -> Routes {
    let route = |&Tap { metric, times, over, only_locks }: &Tap| Route {
        metric,
        times,
        over,
        selector: only_locks.then_some(LOCK_WAITS),
        ..Route::to(metric)
    };
    Routes {
        metrics,
        live_allocations: None,
        halts: None,
        by_probe: taps.iter().map(|taps| taps.iter().map(route).collect()).collect(),
    }
}

pub(super) fn taps_of(routes: &Routes) -> Vec<Vec<Tap>> {
    let tap = |&Route { metric, times, over, selector, .. }: &Route| Tap {
        metric,
        times,
        over,
        only_locks: selector.is_some(),
    };
    routes.by_probe.iter().map(|routes| routes.iter().map(tap).collect()).collect()
}

pub enum Origin {
    Live,
    /// A recording that was made earlier, whose pids mean nothing now.
    File {
        build_ids: FxHashMap<PathBuf, String>,
        /// `None` for the running kernel's, as they are.
        kernel: Option<KernelNames>,
    },
}

/// Takes events in time order, and makes profiles of them.
pub struct Weaver {
    pipeline: Pipeline,
    jvms: FxHashMap<Pid, SharedKnowledge>,
    /// The own weights of the samples that are held.
    weights: FxHashMap<Token, u64>,
    /// The pipeline's in the old shape, until that changes.
    summary: OnceCell<Summary>,
}

impl Weaver {
    pub fn new(metrics: Vec<Metric>, taps: Vec<Vec<Tap>>, detail: Detail, origin: Origin, start: u64) -> Self {
        let world = match origin {
            Origin::Live => World::live(),
            Origin::File { build_ids, kernel } => {
                World::of(RecordedMachine::new(build_ids), kernel.unwrap_or_else(KernelNames::start_reading))
            }
        };
        let pipeline = Pipeline::new(routes_of(metrics, &taps), detail, world, Timestamp::from_nanos(start));
        Self { pipeline, jvms: FxHashMap::default(), weights: FxHashMap::default(), summary: OnceCell::new() }
    }

    fn pipeline(&mut self) -> &mut Pipeline {
        self.summary.take();
        &mut self.pipeline
    }

    /// Looks at a process now, in case it ends before its first sample comes.
    pub fn meet(&mut self, process: Process) {
        self.pipeline().meet(process.0);
    }

    /// Does the slow part of a process's first sample ahead of it, since what samples point to goes stale.
    pub fn warm_up(&mut self, process: Process) {
        self.pipeline().warm_up(process.0);
    }

    /// The profile starts now.
    pub fn start_at(&mut self, time: u64) {
        self.pipeline().start_at(Timestamp::from_nanos(time));
    }

    /// `None` for an event that the pipeline has no use for.
    fn translate(&mut self, event: Event) -> Option<source::Event> {
        use source::Event as Core;
        Some(match event {
            Event::Sample(sample) => {
                self.weights.extend(sample.token.map(|token| (token, sample.weight)));
                let pid = sample.pid;
                sample.into_core(|| self.jvms.entry(pid).or_default().clone()).into()
            }
            Event::Settle(token, weight) => {
                Core::Settle { token, weight: weight.or(self.weights.get(&token).copied())? }
            }
            Event::Release(token) => {
                self.weights.remove(&token);
                Core::Release(token)
            }
            Event::Map { pid, mapping } => Core::Map { pid, mapping },
            Event::Fork { pid, tid, parent, parent_tid } => {
                if pid != parent {
                    self.jvms.remove(&pid);
                }
                Core::Fork { pid, tid, parent, parent_tid }
            }
            Event::Exit { pid, tid } => Core::Exit { pid, tid },
            Event::Name { pid, tid, name, exec: true } => {
                self.jvms.remove(&pid);
                Core::Exec { pid, tid, name }
            }
            Event::Name { pid, tid, name, exec: false } => Core::Rename { pid, tid, name },
            Event::ThreadName { pid, tid, name } => Core::ThreadName { pid, tid, name },
            Event::Methods { pid, names } => {
                let jvm = self.jvms.entry(pid).or_default();
                match names {
                    Some(names) => jvm.learn(names),
                    None => jvm.start_over(),
                }
                return None;
            }
            Event::Lost(loss, count) => Core::Lost { loss: loss.in_core(), count },
            Event::Note(note) => Core::Note(note),
            Event::Switch { .. } | Event::Keep(_) => return None,
        })
    }

    pub fn take(&mut self, Timed { time, event }: Timed) {
        if let Some(event) = self.translate(event) {
            self.pipeline().take(event.at(Timestamp::from_nanos(time)));
        }
    }

    /// Lets go of the processes and threads that have ended.
    pub fn end_batch(&mut self, time: u64) {
        self.pipeline().end_batch(Timestamp::from_nanos(time));
    }

    /// Whether no process needs its samples unwound at once.
    pub fn is_patient(&self) -> bool {
        self.pipeline.allows_delay()
    }

    pub fn summary(&self) -> &Summary {
        self.summary.get_or_init(|| Summary::of(self.pipeline.summary().clone()))
    }

    /// The profile up to `time`. After a window, the next one starts empty.
    pub fn cut(&mut self, time: u64, mark: Mark) -> (Profile, Summary) {
        let (profile, summary) = self.pipeline().cut(Timestamp::from_nanos(time), mark, Circumstances::default());
        (profile, Summary::of(summary))
    }
}
