//! Under exact capture, how soon what a source has read must be passed on, and what may wake the pump.
//!
//! A sample at a place that has been seen lately can wait, since its names are known. A novel one cannot, nor can the
//! news that a thread has ended, which may be the first sign that its process is about to.

use std::time::Duration;

use crate::core::model::Timestamp;
use crate::core::source::{Attention, Event, Timed};

/// A process that keeps starting threads or mapping files gets no more wake-ups for that in a second.
const SIDE_BAND_WAKES: u32 = 10;

#[derive(Default)]
pub struct Alertness {
    pub attention: Attention,
    /// The drains with side-band records, in the second that ends then.
    wakes: u32,
    second_ends: Timestamp,
}

impl Alertness {
    /// Whether a record of a mapping, a fork or an exit is to wake the pump.
    pub fn heeds_side_band(&self) -> bool {
        self.wakes < SIDE_BAND_WAKES
    }

    /// Takes what one drain has read.
    pub fn observe(&mut self, events: &[Timed], has_novel_sample: bool, now: Timestamp) {
        if now >= self.second_ends {
            self.second_ends = now + Duration::from_secs(1);
            self.wakes = 0;
        }
        let ends_code = |timed: &Timed| matches!(timed.event, Event::Exit { .. } | Event::Exec { .. });
        let is_side_band = |timed: &Timed| {
            ends_code(timed) || matches!(timed.event, Event::Map { .. } | Event::Fork { .. } | Event::Rename { .. })
        };
        let has_side_band = events.iter().any(is_side_band);
        self.attention = if self.heeds_side_band() && events.iter().any(ends_code) {
            Attention::Urgent
        } else if has_novel_sample || has_side_band || !self.heeds_side_band() {
            Attention::Polled
        } else {
            Attention::Alarmed
        };
        self.wakes += u32::from(has_side_band);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exits_are_urgent_until_they_are_many() {
        let mut alertness = Alertness::default();
        let mut after = |milliseconds, exits, is_novel| {
            let now = Timestamp::BOOT + Duration::from_millis(milliseconds);
            let events: Vec<Timed> = (0..exits).map(|tid| Event::Exit { pid: 1, tid }.at(now)).collect();
            alertness.observe(&events, is_novel, now);
            alertness.attention
        };
        assert_eq!([after(0, 0, false), after(1, 0, true)], [Attention::Alarmed, Attention::Polled]);
        assert_eq!((2..30).filter(|time| after(*time, 1, false) == Attention::Urgent).count(), 10);
        assert_eq!([after(900, 0, false), after(1000, 0, false)], [Attention::Polled, Attention::Alarmed]);
    }
}
