//! The last step: a stack's weight goes into the profile, and its flaws into the summary.

use std::time::{Duration, SystemTime};

use super::causes::{Truncation, Unnamed};
use super::named::Flaws;
use super::summary::Summary;
use crate::core::model::{Halt, Probe, Sample, Timestamp};
use crate::core::profile::{FrameId, Metric, OwnerId, Pause, Profile, Timeline};
use crate::core::runtime::WaitSelector;
use crate::core::source::HaltProbes;
use crate::core::source::perf_event::has_skid;

/// A way from a probe's samples to a metric. A weight is multiplied by `times`, and divided by `over`.
#[derive(Clone, Copy)]
pub struct Route {
    pub metric: u16,
    pub times: u64,
    pub over: u64,
    /// Only the waits that it picks take this way.
    pub selector: Option<&'static dyn WaitSelector>,
    /// Only the waits that have lasted so long.
    pub shortest: Duration,
}

impl Route {
    pub fn to(metric: u16) -> Self {
        Self { metric, times: 1, over: 1, selector: None, shortest: Duration::ZERO }
    }

    /// Rounding at random keeps the sum of many short waits right.
    fn scale(&self, weight: u64) -> u64 {
        weight.saturating_mul(self.times).saturating_add(fastrand::u64(..self.over)) / self.over
    }
}

#[derive(Clone, Default)]
pub struct Routes {
    pub metrics: Vec<Metric>,
    pub by_probe: Vec<Vec<Route>>,
    /// Each of its held samples counts in every profile that is cut before its release.
    pub live_allocations: Option<Probe>,
    pub halts: Option<HaltProbes>,
}

impl Routes {
    /// Each probe's weights go as they are to the metric of its own number.
    pub fn direct(metrics: Vec<Metric>) -> Self {
        Self {
            by_probe: (0..metrics.len() as u16).map(|metric| vec![Route::to(metric)]).collect(),
            metrics,
            live_allocations: None,
            halts: None,
        }
    }
}

/// All of a sample that is counted, but for its stack.
#[derive(Clone, Copy)]
pub struct Tally {
    pub probe: Probe,
    pub owner: OwnerId,
    pub weight: u64,
    /// A sample that is settled many times is one in the summary.
    pub is_in_summary: bool,
    /// When it was taken, if it has been held since.
    pub held_since: Option<Timestamp>,
}

pub struct Aggregator {
    pub profile: Profile,
    pub summary: Summary,
    routes: Vec<Vec<Route>>,
    /// By probe: whether its samples come after the instruction that they are due to.
    skids: Vec<bool>,
    start: Timestamp,
}

/// The stack that a selector makes of a wait, if it picks that one.
fn select(selector: &dyn WaitSelector, frames: &[FrameId], profile: &mut Profile) -> Option<Vec<FrameId>> {
    let awaited = selector.awaited(&mut frames.iter().rev().map(|frame| &profile.frames[*frame as usize]))?;
    let mut shown = frames.to_vec();
    shown.retain(|frame| selector.shows(&profile.frames[*frame as usize]));
    shown.push(profile.frame(awaited));
    Some(shown)
}

impl Aggregator {
    pub fn new(routes: Routes, has_timeline: bool, start: Timestamp, date: SystemTime) -> Self {
        let Routes { metrics, by_probe, .. } = routes;
        let skids = |route: &Route| metrics.get(usize::from(route.metric)).is_some_and(|metric| has_skid(&metric.name));
        let skids = by_probe.iter().map(|routes| routes.iter().any(skids)).collect();
        let timeline = has_timeline.then(Timeline::default);
        let profile = Profile { metrics, timeline, start: Some(date), ..Profile::default() };
        Self { profile, summary: Summary::default(), routes: by_probe, skids, start }
    }

    pub fn start_at(&mut self, time: Timestamp, date: SystemTime) {
        self.start = time;
        self.profile.start = Some(date);
    }

    pub fn extend_to(&mut self, time: Timestamp) {
        self.summary.duration = time - self.start;
    }

    /// Returns what there is so far.
    pub fn start_over(&mut self, time: Timestamp, date: SystemTime) -> (Profile, Summary) {
        let timeline = self.profile.timeline.is_some().then(Timeline::default);
        let empty = Profile { metrics: self.profile.metrics.clone(), timeline, ..Profile::default() };
        let profile = std::mem::replace(&mut self.profile, empty);
        self.start_at(time, date);
        (profile, std::mem::take(&mut self.summary))
    }

    /// A thread in the kernel stands at the instruction that took it there, and a waiting one has not run at all.
    pub fn has_skid(&self, sample: &Sample) -> bool {
        self.skids.get(usize::from(sample.probe)) == Some(&true) && !sample.is_in_kernel() && sample.token.is_none()
    }

    pub fn add_pause(&mut self, halt: Halt, culprit: String) {
        let Halt { pid, tid, period, kind, is_stall, is_collection, .. } = halt;
        let start = (period.start - self.start).as_micros() as i64 - (self.start - period.start).as_micros() as i64;
        let length = (period.end - period.start).as_micros() as u64;
        if let Some(timeline) = &mut self.profile.timeline {
            timeline.add_pause(Pause { start, length, pid, tid, kind, culprit, is_stall, is_collection });
        }
    }

    /// `frames` are root first.
    pub fn add(&mut self, tally: Tally, time: Timestamp, frames: &[FrameId], flaws: Flaws, unnamed: Option<&Unnamed>) {
        let mut samples = 0;
        for route in self.routes.get(usize::from(tally.probe)).into_iter().flatten() {
            let weight = route.scale(tally.weight);
            let waited = tally.held_since.map_or(Duration::MAX, |since| time - since);
            if weight == 0 || waited < route.shortest {
                continue;
            }
            let is_time = self.profile.metrics[usize::from(route.metric)].units_in_a_second().is_some();
            let period = match tally.held_since {
                Some(_) if is_time => time - Duration::from_nanos(tally.weight)..time,
                Some(taken) => taken..taken,
                None => time..time,
            };
            let period = Some(period.start - self.start..period.end - self.start);
            match route.selector {
                None => self.profile.add_lasting(route.metric, tally.owner, frames, weight, period),
                Some(selector) => {
                    let Some(selected) = select(selector, frames, &mut self.profile) else { continue };
                    self.profile.add_lasting(route.metric, tally.owner, &selected, weight, period)
                }
            };
            // A timer that has run over stands for several samples.
            let counts_samples = self.profile.metrics[usize::from(route.metric)].period.is_some();
            samples = samples.max(if counts_samples { weight } else { 1 });
        }
        if samples == 0 || tally.is_in_summary {
            return;
        }
        self.summary.samples += samples;
        if let Some(stop) = flaws.stop {
            *self.summary.truncated.entry(Truncation::of(stop, flaws.extent)).or_default() += samples;
        }
        if let Some(reason) = unnamed {
            *self.summary.unresolved.entry(reason.clone()).or_default() += samples;
        }
    }
}
