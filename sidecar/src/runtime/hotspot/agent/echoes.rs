//! Tells the kernel's samples of our own signals from the target's time in the kernel.
//!
//! The clock that signals never lands in its own signal's delivery, and so counts that time as the target's. The
//! kernel's clock does land there, and would count it a second time, under frames that the target never caused.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;
use stackweave_wire::record::IN_HANDLER;

use crate::core::arch::{IP, SP, is_at_signal_frame};
use crate::core::model::{Pid, Registers, Snapshot, Timestamp};
use crate::core::source::{Event, Timed};

/// A signal's delivery and its return lie within this time of the handler's start.
const REACH: Duration = Duration::from_micros(250);
/// The most bytes of stack that the handler uses.
const HANDLER_FRAMES: usize = 32 << 10;

struct Signal {
    time: Timestamp,
    interrupted: Registers,
}

impl Signal {
    /// A thread has the interrupted registers until its handler is set up, and again during its return. In between it
    /// stands right at the signal's frame. A frame further up proves nothing, as old ones linger in unused buffers.
    fn has_caused(&self, snapshot: &Snapshot) -> bool {
        (0..=IP).all(|register| snapshot.registers.get(register) == self.interrupted.get(register))
            || is_at_signal_frame(&snapshot.stack, &self.interrupted)
    }
}

/// The handler itself enters the kernel, to read the heap and to touch new pages, and may be preempted for any time.
fn is_in_handler(snapshot: &Snapshot) -> bool {
    let addresses = (snapshot.registers.get(SP).unwrap_or(0)..=u64::MAX).step_by(8);
    let mut words = snapshot.stack.as_chunks().0.iter().zip(addresses).take(HANDLER_FRAMES / 8);
    words.any(|(word, address)| u64::from_le_bytes(*word) == IN_HANDLER ^ address)
}

#[derive(Default)]
pub struct Echoes {
    /// Each thread's latest.
    signals: FxHashMap<Pid, VecDeque<Signal>>,
    /// Events that a signal which is not known yet could have caused.
    held: Vec<Timed>,
}

impl Echoes {
    pub fn add_signal(&mut self, tid: Pid, time: Timestamp, interrupted: Registers) {
        self.signals.entry(tid).or_default().push_back(Signal { time, interrupted });
    }

    fn is_echo(&self, timed: &Timed) -> bool {
        let Event::Sample(sample) = &timed.event else { return false };
        let Some(snapshot) = sample.snapshot() else { return false };
        if is_in_handler(snapshot) {
            return true;
        }
        let Some(signals) = self.signals.get(&sample.tid) else { return false };
        let later = signals.range(signals.partition_point(|signal| signal.time + REACH < timed.time)..);
        later.take_while(|signal| signal.time <= timed.time + REACH).any(|signal| signal.has_caused(snapshot))
    }

    /// Passes on what is no echo. All signals from before `known_until` have been added.
    pub fn filter(&mut self, mut events: Vec<Timed>, known_until: Timestamp, out: &mut Vec<Timed>) {
        let decided_until = known_until - 2 * REACH;
        events.append(&mut self.held);
        for timed in events {
            if timed.time > decided_until {
                self.held.push(timed);
            } else if !self.is_echo(&timed) {
                out.push(timed);
            }
        }
        self.signals.retain(|_, signals| {
            signals.drain(..signals.partition_point(|signal| signal.time + REACH < decided_until));
            !signals.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::arch::Cursor;
    use crate::core::model::{Sample, UserStack};

    #[test]
    fn only_a_sample_in_a_signal_s_way_is_dropped() {
        let at = |pc, sp| Cursor::caller(pc, sp, None).registers;
        let time = |microseconds: u64| Timestamp::from_nanos(1000 * microseconds);
        let sample = |weight, microseconds, registers, words: &[u64]| {
            let stack = words.iter().flat_map(|word| word.to_le_bytes()).collect();
            let user = UserStack::Copied(Snapshot::new(registers, stack));
            Event::from(Sample { weight, user, ..Sample::default() }).at(time(microseconds))
        };
        let (mut echoes, mut out) = (Echoes::default(), Vec::new());
        let events = vec![
            sample(1, 9991, at(7, 4000), &[]),
            sample(2, 10_009, at(8, 3000), &[&[0; 20][..], &[4000, 7]].concat()),
            sample(3, 10_009, at(8, 3000), &[&[0; 500][..], &[4000, 7]].concat()),
            sample(4, 11_000, at(7, 4000), &[]),
            sample(5, 50_000, at(9, 2000), &[0, IN_HANDLER ^ 2008]),
        ];
        echoes.filter(events, time(9999), &mut out);
        echoes.add_signal(0, time(10_000), at(7, 4000));
        echoes.filter(Vec::new(), Timestamp::NEVER, &mut out);
        let kept = out
            .iter()
            .filter_map(|timed| if let Event::Sample(sample) = &timed.event { Some(sample.weight) } else { None });
        assert_eq!(kept.collect::<Vec<_>>(), [3, 4]);
    }
}
