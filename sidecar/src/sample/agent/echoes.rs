//! Tells the kernel's samples of our own signals from the target's time in the kernel.
//!
//! The clock that signals never lands in its own signal's delivery, and so counts that time as the target's. The
//! kernel's clock does land there, and would count it a second time, under frames that the target never caused.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::sample::{Event, Sample, Timed};
use crate::target::{MILLISECOND, Pid};
use crate::unwind::x86_64::{IP, Registers, SP};

/// A signal's delivery, its handler and its return lie within this time of the handler's start.
const REACH: u64 = MILLISECOND / 4;
/// Where a signal's frame has the interrupted sp and then the pc: from the handler's sp at its entry, and from the sp
/// at its `rt_sigreturn` (`struct rt_sigframe` in arch/x86/include/asm/sigframe.h).
const SAVED_AT: [usize; 2] = [168, 160];

#[derive(Default)]
pub struct Echoes {
    /// The interrupted registers of each thread's latest signals, with their times.
    signals: FxHashMap<Pid, VecDeque<(u64, Registers)>>,
    /// Events that a signal which is not known yet could have caused.
    held: Vec<Timed>,
}

/// A thread has the interrupted registers until its handler is set up, and again during its return. In between it
/// stands right at the signal's frame. A frame further up proves nothing, as old ones linger in unused buffers.
fn is_in_signal(sample: &Sample, interrupted: &Registers) -> Option<bool> {
    let (own, saved) = (sample.registers?, [interrupted.get(SP)?, interrupted.get(IP)?].map(u64::to_le_bytes));
    let is_at_frame =
        |offset: &usize| sample.stack.get(*offset..).is_some_and(|rest| rest.starts_with(saved.as_flattened()));
    Some((0..=IP).all(|register| own.get(register) == interrupted.get(register)) || SAVED_AT.iter().any(is_at_frame))
}

impl Echoes {
    pub fn add_signal(&mut self, tid: Pid, time: u64, interrupted: Registers) {
        self.signals.entry(tid).or_default().push_back((time, interrupted));
    }

    fn is_echo(&self, timed: &Timed) -> bool {
        let Event::Sample(sample) = &timed.event else { return false };
        let Some(signals) = self.signals.get(&sample.tid) else { return false };
        let near = signals.range(signals.partition_point(|(time, _)| time + REACH < timed.time)..);
        near.take_while(|(time, _)| *time <= timed.time + REACH)
            .any(|(_, interrupted)| is_in_signal(sample, interrupted) == Some(true))
    }

    /// Passes on what is no echo. All signals from before `known_until` have been added.
    pub fn filter(&mut self, mut events: Vec<Timed>, known_until: u64, out: &mut Vec<Timed>) {
        let decided_until = known_until.saturating_sub(2 * REACH);
        events.append(&mut self.held);
        for timed in events {
            if timed.time > decided_until {
                self.held.push(timed);
            } else if !self.is_echo(&timed) {
                out.push(timed);
            }
        }
        self.signals.retain(|_, signals| {
            signals.drain(..signals.partition_point(|(time, _)| time + REACH < decided_until));
            !signals.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::unwind::Cursor;

    #[test]
    fn only_a_sample_in_a_signal_s_way_is_dropped() {
        let at = |pc, sp| Cursor::caller(pc, sp, None).registers;
        let sample = |weight, time, registers, words: &[u64]| {
            let stack = words.iter().flat_map(|word| word.to_le_bytes()).collect();
            Event::Sample(Box::new(Sample { weight, registers: Some(registers), stack, ..Sample::default() })).at(time)
        };
        let (mut echoes, mut out, time) = (Echoes::default(), Vec::new(), 10 * MILLISECOND);
        let events = vec![
            sample(1, time - 9000, at(7, 4000), &[]),
            sample(2, time + 9000, at(8, 3000), &[&[0; 20][..], &[4000, 7]].concat()),
            sample(3, time + 9000, at(8, 3000), &[&[0; 500][..], &[4000, 7]].concat()),
            sample(4, time + MILLISECOND, at(7, 4000), &[]),
        ];
        echoes.filter(events, time - 1000, &mut out);
        echoes.add_signal(0, time, at(7, 4000));
        echoes.filter(Vec::new(), u64::MAX, &mut out);
        let kept = out
            .iter()
            .filter_map(|timed| if let Event::Sample(sample) = &timed.event { Some(sample.weight) } else { None });
        assert_eq!(kept.collect::<Vec<_>>(), [3, 4]);
    }
}
