//! When each weight arose. It grows coarser rather than larger, so that memory does not follow the duration.

use std::time::Duration;

const MAX_MOMENTS: usize = 1 << 19;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment {
    /// Microseconds from the profile's start.
    pub time: u64,
    /// An index into the profile's weights.
    pub row: u32,
    pub weight: u64,
}

#[derive(Clone, Default)]
pub struct Timeline {
    pub moments: Vec<Moment>,
    /// Microseconds to which times have been rounded; 0 while they are exact.
    pub grain: u64,
    next_squeeze: usize,
}

impl Timeline {
    pub fn add(&mut self, time: Duration, row: u32, weight: u64) {
        let time = time.as_micros() as u64;
        self.moments.push(Moment { time: time - time % self.grain.max(1), row, weight });
        if self.moments.len() >= self.next_squeeze.max(MAX_MOMENTS) {
            // Past a hundredth of the run a coarser grain would leave no timeline worth the name.
            self.grain = (self.grain * 4).max(10_000).min((time / 100).max(self.grain).max(1));
            for moment in &mut self.moments {
                moment.time -= moment.time % self.grain;
            }
            self.moments.sort_unstable();
            self.moments.dedup_by(|later, kept| {
                let same = (later.time, later.row) == (kept.time, kept.row);
                kept.weight = kept.weight.saturating_add(if same { later.weight } else { 0 });
                same
            });
            self.next_squeeze = self.moments.len() * 3 / 2;
        }
    }
}
