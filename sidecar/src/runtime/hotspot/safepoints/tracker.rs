//! From looks at a VM, a few milliseconds apart, to the times of its safepoints. It does no I/O.
//!
//! ```text
//! begin            reached                   end
//!   |-- threads stop --|-- the operation runs --|
//! ```

use crate::core::model::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Running,
    Stopping,
    Stopped,
}

/// What JDK 13 and later keep of the newest safepoint, and log (`SafepointTracing` in safepoint.cpp).
#[derive(Clone, Copy, Debug)]
pub struct Stamps {
    pub begin: Timestamp,
    pub reached: Option<Timestamp>,
    pub end: Option<Timestamp>,
    pub end_before: Timestamp,
}

#[derive(Clone, Copy, Debug)]
pub struct Look {
    pub time: Timestamp,
    pub phase: Phase,
    /// How many safepoints have ended.
    pub count: u32,
    pub stamps: Option<Stamps>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Safepoint {
    pub begin: Timestamp,
    pub reached: Option<Timestamp>,
    /// The number of looks that have found threads running.
    pub looks_while_stopping: u32,
    count: u32,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Ended {
    pub safepoint: Safepoint,
    pub end: Timestamp,
}

#[derive(Default)]
pub struct Tracker {
    last: Option<Look>,
    pub open: Option<Safepoint>,
}

fn middle(earlier: Timestamp, later: Timestamp) -> Timestamp {
    earlier + (later - earlier) / 2
}

impl Look {
    fn is_of(&self, safepoint: &Safepoint) -> bool {
        self.stamps.map_or(self.count == safepoint.count, |stamps| stamps.begin == safepoint.begin)
    }
}

impl Tracker {
    /// Ends the open safepoint, if the look is past it.
    fn close(&mut self, look: &Look, last: &Look) -> Option<Ended> {
        let mut safepoint = self.open.take_if(|open| !look.is_of(open) || look.phase == Phase::Running)?;
        let end = match look.stamps {
            Some(Stamps { reached, end: Some(end), .. }) if look.is_of(&safepoint) => {
                safepoint.reached = reached;
                end
            }
            Some(next) if look.count.wrapping_sub(safepoint.count) == 1 + u32::from(next.end.is_some()) => {
                next.end_before
            }
            Some(next) => middle(last.time, next.end_before),
            None => middle(last.time, look.time),
        };
        safepoint.reached.get_or_insert(end);
        Some(Ended { safepoint, end })
    }

    /// Returns the one that was open, and one that has come and gone since the last look.
    pub fn take(&mut self, look: Look) -> [Option<Ended>; 2] {
        let last = self.last.replace(look).unwrap_or(look);
        let (closed, change) = (self.close(&look, &last), middle(last.time, look.time));
        let begin = look.stamps.map_or(change, |stamps| stamps.begin);
        let reached = look.stamps.map_or((look.phase == Phase::Stopped).then_some(change), |stamps| stamps.reached);
        let new = Safepoint { begin, reached, looks_while_stopping: 0, count: look.count };
        if look.phase == Phase::Running {
            let is_new = last.stamps.is_some_and(|earlier| earlier.begin != begin);
            let end = look.stamps.and_then(|stamps| stamps.end).filter(|_| is_new);
            return [closed, end.map(|end| Ended { safepoint: new, end })];
        }
        let open = self.open.get_or_insert(new);
        open.reached = open.reached.or(reached);
        open.looks_while_stopping += u32::from(look.phase == Phase::Stopping);
        [closed, None]
    }
}

#[cfg(test)]
mod tests {
    use super::Phase::{Running, Stopped, Stopping};
    use super::*;

    fn ended(looks: impl IntoIterator<Item = Look>) -> Vec<[u64; 3]> {
        let mut tracker = Tracker::default();
        let all = looks.into_iter().flat_map(|look| tracker.take(look)).flatten();
        all.map(|Ended { safepoint, end }| [safepoint.begin, safepoint.reached.unwrap(), end].map(Timestamp::nanos))
            .collect()
    }

    #[test]
    fn an_old_vm_s_times_lie_between_the_looks() {
        let looks = [(0, Running, 7), (10, Stopping, 7), (20, Stopped, 7), (30, Stopped, 8), (40, Running, 9)];
        let looks =
            looks.map(|(time, phase, count)| Look { time: Timestamp::from_nanos(time), phase, count, stamps: None });
        assert_eq!(ended(looks), [[5, 15, 25], [25, 25, 35]]);
    }

    #[test]
    fn a_new_vm_s_are_its_own_though_the_next_has_begun_or_no_look_has_met_it() {
        let look = |time, phase, count, [begin, reached, end, end_before]: [u64; 4]| {
            let [time, begin, end_before] = [time, begin, end_before].map(Timestamp::from_nanos);
            let [reached, end] = [reached, end].map(|time| (time > 0).then(|| Timestamp::from_nanos(time)));
            Look { time, phase, count, stamps: Some(Stamps { begin, reached, end, end_before }) }
        };
        let looks = [
            look(10, Running, 1, [1, 2, 3, 0]),
            look(20, Stopping, 1, [12, 0, 0, 3]),
            look(30, Stopped, 1, [12, 27, 0, 3]),
            look(40, Running, 3, [34, 35, 36, 32]),
            look(50, Running, 3, [34, 35, 36, 32]),
        ];
        assert_eq!(ended(looks), [[12, 27, 32], [34, 35, 36]]);
    }
}
