//! A profile's times: a period out of one, and two set on one axis.

use std::ops::Range;
use std::time::Duration;

use super::{Pause, Profile, Span, Timeline};

fn micros(time: Duration) -> u64 {
    time.as_micros().try_into().unwrap_or(u64::MAX)
}

impl Profile {
    /// From its start to its end. For recordings that were made side by side, that is less than their durations' sum.
    pub(crate) fn extent(&self) -> Duration {
        self.timeline.as_ref().and_then(|timeline| timeline.extent).map_or(self.duration, Duration::from_micros)
    }

    /// `None` if it has no times. What comes at its very end belongs to a period that reaches there.
    pub(crate) fn between(&self, period: Range<Duration>) -> Option<Self> {
        let old = self.timeline.as_ref()?;
        let (from, to) = (micros(period.start), if period.end < self.extent() { micros(period.end) } else { u64::MAX });
        let mut timeline = Timeline::default();
        let mut new = Self { weights: Default::default(), timeline: None, ..self.clone() };
        for span in old.spans().filter_map(|span| span.within(from..to)) {
            let Some((key, _)) = self.weights.get_index(span.row as usize) else { continue };
            let entry = new.weights.entry(*key);
            timeline.add_span(Span { time: span.time - from, row: entry.index() as u32, ..span });
            let total = entry.or_default();
            *total = total.saturating_add(span.weight);
        }
        for pause in &old.pauses {
            let start = pause.start.saturating_sub_unsigned(from);
            if start.saturating_add_unsigned(pause.length) > 0 && i128::from(pause.start) < i128::from(to) {
                timeline.pauses.push(Pause { start, ..pause.clone() });
            }
        }
        new.timeline = Some(timeline);
        new.start = self.start.and_then(|start| start.checked_add(period.start));
        new.duration = period.end.min(self.extent()).saturating_sub(period.start);
        Some(new)
    }

    /// Takes our times out, and returns both sets by the earlier start. `rows` are ours for each of the other's.
    pub(super) fn joint_timeline(&mut self, other: &Self, rows: &[Option<u32>]) -> Option<Timeline> {
        let extents = [self.extent(), other.extent()];
        let (mut ours, theirs) = (self.timeline.take()?, other.timeline.as_ref()?);
        let first = self.start?.min(other.start?);
        let [our_delay, their_delay] =
            [self.start?, other.start?].map(|start| start.duration_since(first).unwrap_or_default());
        let extent = our_delay.saturating_add(extents[0]).max(their_delay.saturating_add(extents[1]));
        if !our_delay.is_zero() {
            let old = std::mem::take(&mut ours);
            ours.append(&old, micros(our_delay), Some);
        }
        ours.append(theirs, micros(their_delay), |row| *rows.get(row as usize)?);
        ours.pauses.sort_by_key(|pause| pause.start);
        ours.extent = Some(micros(extent));
        Some(ours)
    }
}

impl Timeline {
    /// `rows` are the new ones, by the old.
    pub(super) fn with_rows(&self, rows: &[Option<u32>]) -> Self {
        let mut new = Self::default();
        new.append(self, 0, |row| *rows.get(row as usize)?);
        new.extent = self.extent;
        new
    }

    /// Adds another's spans and pauses, so many microseconds later. `row` gives ours for each of its rows.
    pub(super) fn append(&mut self, other: &Self, delay: u64, row: impl Fn(u32) -> Option<u32>) {
        for span in other.spans() {
            if let Some(row) = row(span.row) {
                self.add_span(Span { time: span.time.saturating_add(delay), row, ..span });
            }
        }
        for pause in &other.pauses {
            self.add_pause(Pause { start: pause.start.saturating_add_unsigned(delay), ..pause.clone() });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;
    use crate::core::profile::{Frame, Kind, Metric, Owner};

    /// Ten seconds of one wait.
    fn window(start: u64, name: &str) -> Profile {
        let duration = Duration::from_secs(10);
        let mut profile = Profile {
            metrics: vec![Metric::new("wall", "microseconds")],
            timeline: Some(Timeline::default()),
            start: Some(SystemTime::UNIX_EPOCH + Duration::from_secs(start)),
            duration,
            ..Profile::default()
        };
        let (owner, frame) = (profile.owner(Owner::default()), profile.frame(Frame::new(name, Kind::Native)));
        profile.add_lasting(0, owner, &[frame], 10_000_000, Some(Duration::ZERO..duration));
        profile
    }

    #[test]
    fn windows_merge_in_any_order_and_a_period_has_its_part_of_each() {
        let mut all = window(110, "later");
        all.merge(&window(100, "earlier")).unwrap();
        let part = all.between(Duration::from_secs(9)..Duration::from_secs(12)).unwrap();
        assert_eq!(Vec::from_iter(part.weights.values().copied()), [2_000_000, 1_000_000]);
        assert_eq!(part.duration, Duration::from_secs(3));
        all.merge(&Profile { timeline: None, ..window(120, "untimed") }).unwrap();
        assert!(all.timeline.is_none());
    }
}
