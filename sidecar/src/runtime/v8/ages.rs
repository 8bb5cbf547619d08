//! Since when a script is known to exist. V8 numbers its scripts in order, so one that is seen vouches for all before it.

use std::collections::VecDeque;

use crate::core::model::Timestamp;

const MAX_SIGHTINGS: usize = 1 << 12;

/// Ids, each greater than the one before, with a time by which each had been given out.
#[derive(Default)]
pub struct ScriptAges(VecDeque<(u64, Timestamp)>);

impl ScriptAges {
    /// Notes that a script was there at `time`, and returns the earliest time of which that is known.
    pub fn see(&mut self, id: u64, time: Timestamp) -> Timestamp {
        let index = self.0.partition_point(|(seen, _)| *seen < id);
        match self.0.get_mut(index) {
            Some((seen, since)) if *seen == id => {
                *since = time.min(*since);
                *since
            }
            Some((_, since)) => time.min(*since),
            None => {
                if self.0.len() == MAX_SIGHTINGS {
                    self.0.pop_front();
                }
                self.0.push_back((id, time));
                time
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_script_vouches_for_the_earlier_ones_and_for_no_other() {
        let mut ages = ScriptAges::default();
        let since = [(50, 10), (40, 20), (60, 30), (55, 40), (60, 25)]
            .map(|(id, time)| ages.see(id, Timestamp::from_nanos(time)));
        assert_eq!(since.map(Timestamp::nanos), [10, 10, 30, 30, 25]);
    }
}
