//! A metric's weights in the order of time, for the formats that list their samples one by one.

use crate::core::profile::{Metric, Profile, Span};

/// Past so many, a sample stands for several.
const MAX_COUNTED: u64 = 1 << 24;
/// A time or a size is cut into no more steps than this.
const MAX_STEPS: u64 = 1 << 19;
/// Microseconds for a sample whose length nothing tells.
pub const USUAL_LENGTH: u64 = 1000;

pub struct Samples {
    /// What a weight of 1 stands for, in the metric's unit.
    pub step: u64,
    pub spans: Vec<Span>,
}

/// The time that a weight stands for, if that is known.
pub fn nanos(metric: &Metric, weight: u64) -> Option<u64> {
    let of_one = metric.units_in_a_second().map(|count| 1_000_000_000 / count).or(metric.period)?;
    Some(of_one.saturating_mul(weight))
}

impl Samples {
    /// Rows with no times follow one another.
    pub fn as_they_are(profile: &Profile, metric: u16) -> Self {
        let mut spans = Vec::new();
        if let Some(timeline) = &profile.timeline {
            spans.extend(timeline.spans().filter(|span| profile.is_row_of(span.row, metric)));
            spans.sort_unstable();
        } else {
            let (measured, mut time) = (&profile.metrics[usize::from(metric)], 0u64);
            for (&weight, row) in profile.weights.values().zip(0..).filter(|(_, row)| profile.is_row_of(*row, metric)) {
                let usual = USUAL_LENGTH * if measured.unit == "bytes" { 1 } else { weight.min(MAX_COUNTED) };
                let length = nanos(measured, weight).map_or(usual, |nanos| nanos / 1000);
                spans.push(Span { time, row, length, weight });
                time = time.saturating_add(length);
            }
        }
        spans.retain(|span| span.weight > 0);
        Self { step: 1, spans }
    }

    /// For a format whose samples have no weight. What is left over from one span goes to the next, so the total holds.
    pub fn in_steps(profile: &Profile, metric: u16) -> Self {
        let (measured, total) = (&profile.metrics[usize::from(metric)], profile.total(metric));
        let (least, most) = match measured.units_in_a_second() {
            Some(count) => (count.div_ceil(1000), MAX_STEPS),
            None if measured.unit == "bytes" => (1, MAX_STEPS),
            None => (1, MAX_COUNTED),
        };
        let step = total.div_ceil(most).div_ceil(least).max(1).saturating_mul(least);
        let (mut spans, mut remainder, mut left) = (Self::as_they_are(profile, metric).spans, step / 2, most + 1);
        for span in &mut spans {
            let all = span.weight.saturating_add(remainder);
            remainder = all % step;
            // The total may have overflowed.
            span.weight = (all / step).min(left);
            left -= span.weight;
        }
        spans.retain(|span| span.weight > 0);
        Self { step, spans }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_keep_the_total_of_many_short_waits_and_of_one_great_count() {
        for (unit, weights, expected) in
            [("microseconds", vec![300; 1000], (1000, 300)), ("count", vec![1 << 30], (64, 1 << 24))]
        {
            let mut profile = Profile { metrics: vec![Metric::new("m", unit)], ..Profile::default() };
            for (weight, frame) in weights.into_iter().zip(0..) {
                profile.add(0, 0, &[frame], weight, None);
            }
            let Samples { step, spans } = Samples::in_steps(&profile, 0);
            assert_eq!((step, spans.iter().map(|span| span.weight).sum::<u64>()), expected);
        }
    }
}
