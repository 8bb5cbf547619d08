//! When each weight arose. It grows coarser rather than larger, so that memory does not follow the duration.

use std::ops::Range;
use std::time::Duration;

use crate::core::model::Pid;

const MAX_MOMENTS: usize = 1 << 19;
const MAX_PAUSES: usize = 20_000;
/// Microseconds by which two windows may disagree on when one pause began.
const SAME_START: u64 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment {
    /// Microseconds from the profile's start.
    pub time: u64,
    /// An index into the profile's weights.
    pub row: u32,
    pub weight: u64,
}

/// A moment whose weight is spread evenly over the microseconds from its time on, as a wait's is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Span {
    pub time: u64,
    pub row: u32,
    pub length: u64,
    pub weight: u64,
}

impl Span {
    fn end(&self) -> u64 {
        self.time.saturating_add(self.length)
    }

    fn weight_before(&self, time: u64) -> u64 {
        if time <= self.time {
            return 0;
        }
        if time >= self.end() {
            return self.weight;
        }
        let length = u128::from(self.length);
        ((u128::from(self.weight) * u128::from(time - self.time) + length / 2) / length) as u64
    }

    /// The part that lies in a period, if that has any weight.
    pub fn within(&self, period: Range<u64>) -> Option<Self> {
        let (time, weight) = (self.time.max(period.start), self.weight_before(period.end));
        let weight = weight.saturating_sub(self.weight_before(period.start));
        (weight > 0).then(|| Self { time, length: self.end().min(period.end).saturating_sub(time), weight, ..*self })
    }

    /// Its parts in each step of time. Their weights add up to its own.
    pub fn pieces(self, step: u64) -> impl Iterator<Item = Self> {
        let steps = self.time / step..=self.end() / step;
        steps.filter_map(move |index| self.within(index * step..(index * step).saturating_add(step)))
    }
}

/// A stretch of time in which a process, or a thread's event loop, did not get on with its work.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Pause {
    /// Microseconds from the profile's start, before which it may have begun.
    pub start: i64,
    pub length: u64,
    pub pid: Pid,
    /// 0 for the whole process.
    pub tid: Pid,
    pub kind: String,
    /// Empty if it is not known.
    pub culprit: String,
    /// Whether it has lasted for `--min-block`.
    pub is_stall: bool,
    pub is_collection: bool,
}

#[derive(Clone, Default)]
pub struct Timeline {
    pub moments: Vec<Moment>,
    /// Microseconds to which times have been rounded; 0 while they are exact.
    pub grain: u64,
    /// Of the first moments, each at its index. The others have none.
    lengths: Vec<u64>,
    pub(crate) pauses: Vec<Pause>,
    /// Microseconds from its start to its end, where that is not the profile's duration.
    pub(crate) extent: Option<u64>,
    next_squeeze: usize,
    /// By row, the index of a recent moment with no length. What falls in its grain is added to it.
    latest: Vec<usize>,
}

impl Timeline {
    fn with_grain(grain: u64) -> Self {
        Self { grain, ..Self::default() }
    }

    pub fn add(&mut self, time: Duration, row: u32, weight: u64) {
        self.add_span(Span { time: time.as_micros() as u64, row, length: 0, weight });
    }

    fn push(&mut self, Span { time, row, length, weight }: Span) {
        if length > 0 {
            self.lengths.resize(self.moments.len(), 0);
            self.lengths.push(length);
        }
        self.moments.push(Moment { time, row, weight });
    }

    /// One that is short for the grain becomes a moment in each grain that it touches.
    fn push_rounded(&mut self, span: Span) {
        let grain = self.grain;
        if grain == 0 || span.length > 2 * grain {
            return self.push(span);
        }
        if span.length == 0 {
            return self.push(Span { time: span.time - span.time % grain, ..span });
        }
        for piece in span.pieces(grain) {
            self.push(Span { time: piece.time - piece.time % grain, length: 0, ..piece });
        }
    }

    #[inline]
    pub(crate) fn add_span(&mut self, span: Span) {
        let latest = self.latest.get(span.row as usize).and_then(|index| self.moments.get_mut(*index));
        match latest {
            Some(moment)
                if span.length == 0 && moment.row == span.row && span.time.wrapping_sub(moment.time) < self.grain =>
            {
                moment.weight = moment.weight.saturating_add(span.weight);
            }
            _ => self.add_new_span(span),
        }
    }

    fn add_new_span(&mut self, span: Span) {
        self.push_rounded(span);
        if self.grain > 0 && span.length == 0 && span.row < MAX_MOMENTS as u32 {
            self.latest.resize(self.latest.len().max(span.row as usize + 1), usize::MAX);
            self.latest[span.row as usize] = self.moments.len() - 1;
        }
        if self.moments.len() >= self.next_squeeze.max(MAX_MOMENTS) {
            // Past a hundredth of the run a coarser grain would leave no timeline worth the name.
            self.squeeze(self.grain.saturating_mul(4).max(10_000).min((span.end() / 100).max(self.grain).max(1)));
        }
    }

    fn squeeze(&mut self, grain: u64) {
        let mut rounded = Self::with_grain(grain);
        for span in self.spans() {
            rounded.push_rounded(span);
        }
        let mut spans: Vec<Span> = rounded.stored_spans().collect();
        spans.sort_unstable();
        spans.dedup_by(|later, kept| {
            let is_same = (later.time, later.row, later.length) == (kept.time, kept.row, kept.length);
            kept.weight = kept.weight.saturating_add(if is_same { later.weight } else { 0 });
            is_same
        });
        self.grain = grain;
        self.moments.clear();
        self.lengths.clear();
        self.latest.clear();
        for span in spans {
            self.push(span);
        }
        self.next_squeeze = self.moments.len() * 3 / 2;
    }

    fn stored_spans(&self) -> impl Iterator<Item = Span> {
        let lengths = self.lengths.iter().copied().chain(std::iter::repeat(0));
        self.moments.iter().zip(lengths).map(|(&Moment { time, row, weight }, length)| Span {
            time,
            row,
            length,
            weight,
        })
    }

    /// A moment that has been rounded stands for all of its grain.
    pub(crate) fn spans(&self) -> impl Iterator<Item = Span> {
        self.stored_spans().map(|span| Span { length: span.length.max(self.grain), ..span })
    }

    /// A pause that goes on is told again, with its greater length. Past the limit, the shorter half is dropped.
    pub(crate) fn add_pause(&mut self, pause: Pause) {
        let last_of_thread =
            self.pauses.iter_mut().rev().take(256).find(|own| (own.pid, own.tid) == (pause.pid, pause.tid));
        if let Some(earlier) = last_of_thread
            && earlier.is_stall
            && earlier.start.abs_diff(pause.start) < SAME_START.min(earlier.length)
        {
            earlier.length = earlier.length.max(pause.length);
            if !pause.culprit.is_empty() {
                earlier.culprit = pause.culprit;
            }
            return;
        }
        self.pauses.push(pause);
        if self.pauses.len() > MAX_PAUSES {
            self.pauses.sort_by_key(|pause| std::cmp::Reverse(pause.length));
            self.pauses.truncate(MAX_PAUSES / 2);
            self.pauses.sort_by_key(|pause| pause.start);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_wait_is_spread_over_its_time_even_when_the_grain_grows() {
        let mut timeline = Timeline::default();
        for index in 0..400 {
            timeline.add_span(Span { time: 250_000 * index, row: 0, length: 250_000, weight: 250_000 });
        }
        for grain in [10_000, 160_000, 640_000] {
            timeline.squeeze(grain);
            let within = timeline.spans().filter_map(|span| span.within(3_100_000..3_300_000));
            assert_eq!(within.map(|span| span.weight).sum::<u64>(), 200_000);
        }
        assert_eq!(timeline.moments.len(), 157);
    }

    #[test]
    fn a_pause_that_goes_on_stays_one() {
        let mut timeline = Timeline::default();
        for (start, length) in [(5000, 60_000), (5003, 90_000), (200_000, 70_000)] {
            timeline.add_pause(Pause { start, length, is_stall: true, ..Pause::default() });
        }
        assert_eq!(Vec::from_iter(timeline.pauses.iter().map(|pause| pause.length)), [90_000, 70_000]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn pieces_add_up(time in 0..5000u64, length in 0..5000u64, weight in 1..u64::MAX, step in 1..700u64) {
            let pieces = Span { time, row: 0, length, weight }.pieces(step);
            prop_assert_eq!(pieces.map(|piece| piece.weight).sum::<u64>(), weight);
        }
    }
}
