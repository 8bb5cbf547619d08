//! The samples of the last moments, which are held in case a halt turns out to be theirs.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::named::{Entry, NamedStack};
use crate::core::model::{Blame, Halt, Pid, Sample, Timestamp, Token, nanos};
use crate::core::profile::{FrameId, Profile};
use crate::core::runtime::own_frames::rank;
use crate::core::source::HaltProbes;

const MAX_SUSPECTS: usize = 1 << 20;
/// So many of the program's own frames name a culprit.
const CULPRIT_FRAMES: usize = 3;

struct Suspect {
    time: Timestamp,
    pid: Pid,
    tid: Pid,
    /// The nanoseconds that it stands for.
    weight: u64,
    is_blocked: bool,
    token: Token,
}

pub struct Suspects {
    pub probes: HaltProbes,
    /// Oldest first.
    recent: VecDeque<Suspect>,
}

/// A part of a blame's period, and the held sample that gets it.
#[derive(Debug, PartialEq, Eq)]
pub struct Share {
    pub token: Token,
    pub length: Duration,
    pub end: Timestamp,
}

impl Suspects {
    pub fn new(probes: HaltProbes) -> Self {
        Self { probes, recent: VecDeque::new() }
    }

    /// Returns the token under which the sample is to be held, if it is.
    pub fn add(&mut self, sample: &Sample, time: Timestamp) -> Option<Token> {
        let (is_blocked, clock) = (sample.probe == self.probes.blocked, self.probes.clock);
        if !is_blocked && sample.probe != clock.probe {
            return None;
        }
        let weight = if is_blocked { sample.weight } else { sample.weight.saturating_mul(nanos(clock.period)) };
        let token = Token::fresh();
        self.recent.push_back(Suspect { time, pid: sample.pid, tid: sample.tid, weight, is_blocked, token });
        Some(token)
    }

    /// One that is too old for any halt that is yet to be told.
    pub fn take_stale(&mut self, now: Timestamp) -> Option<Token> {
        let oldest = now - self.probes.shortest - 2 * HaltProbes::INTERVAL;
        let is_stale = self.recent.front()?.time < oldest || self.recent.len() > MAX_SUSPECTS;
        is_stale.then(|| self.recent.pop_front())?.map(|suspect| suspect.token)
    }

    /// They add up to the period, unless there is none.
    pub fn shares(&self, halt: &Halt, blame: &Blame) -> Vec<Share> {
        let since_start = self.recent.iter().rev().take_while(|suspect| suspect.time >= halt.period.start);
        let of_threads = since_start.filter(|suspect| suspect.pid == halt.pid && blame.threads.contains(&suspect.tid));
        let mut chosen: Vec<&Suspect> =
            of_threads.clone().filter(|suspect| blame.period.contains(&suspect.time)).collect();
        // The last moment of a long halt may have no sample of its own, and a thread that stands still has few.
        if chosen.is_empty() {
            let in_halt = of_threads.filter(|suspect| suspect.time < halt.period.end);
            chosen.extend(in_halt.filter(|suspect| suspect.is_blocked || blame.leaf.is_none()).take(1));
        }
        let (all, length) = (
            chosen.iter().map(|suspect| suspect.weight.max(1) as f64).sum::<f64>(),
            blame.period.end - blame.period.start,
        );
        let (mut shares, mut so_far, mut start) = (Vec::new(), 0.0, blame.period.start);
        for suspect in chosen.into_iter().rev() {
            so_far += suspect.weight.max(1) as f64;
            let end = blame.period.start + length.mul_f64(so_far / all);
            shares.push(Share { token: suspect.token, length: end - start, end });
            start = end;
        }
        shares
    }
}

/// Finds the program's own frames that have the most of a halt.
#[derive(Default)]
pub struct Culprits(FxHashMap<Vec<String>, Duration>);

impl Culprits {
    pub fn add(&mut self, stack: &NamedStack, length: Duration, profile: &Profile) {
        let known = |entry: &Entry| if let Entry::Frame(frame) = entry { Some(*frame) } else { None };
        let frames = stack.entries.iter().filter_map(known).map(|frame: FrameId| &profile.frames[frame as usize]);
        let best = frames.clone().map(rank).max().filter(|best| *best > 0);
        let own = frames.filter(|frame| Some(rank(frame)) == best).take(CULPRIT_FRAMES);
        *self.0.entry(own.map(|frame| without_directories(&frame.name)).collect()).or_default() += length;
    }

    /// Innermost first.
    pub fn greatest(self) -> String {
        self.0.into_iter().max_by_key(|(_, length)| *length).map(|(names, _)| names.join(" < ")).unwrap_or_default()
    }
}

/// `run /srv/app.js:3` becomes `run app.js:3`.
fn without_directories(name: &str) -> String {
    match name.split_once(' ').zip(name.rsplit_once('/')) {
        Some(((function, _), (_, file))) if !function.contains('/') => format!("{function} {file}"),
        _ => name.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::source::ClockProbe;

    #[test]
    fn a_halt_is_shared_among_its_own_threads_samples_by_what_they_stand_for() {
        let [ten, shortest] = [10, 50].map(Duration::from_millis);
        let at = |milliseconds| Timestamp::BOOT + Duration::from_millis(milliseconds);
        let clock = ClockProbe { probe: 0, period: ten };
        let mut suspects = Suspects::new(HaltProbes { stalls: Some(2), safepoints: None, clock, blocked: 1, shortest });
        let samples = [(90, 0, 7, 1), (110, 0, 7, 1), (120, 0, 8, 1), (150, 1, 7, 30_000_000), (210, 0, 7, 1)];
        let tokens = samples.map(|(time, probe, tid, weight)| {
            suspects.add(&Sample { probe, pid: 7, tid, weight, ..Sample::default() }, at(time)).unwrap()
        });
        let (period, kind) = (at(100)..at(200), String::new());
        let blame = Blame { probe: 2, period: period.clone(), threads: vec![7], leaf: None };
        let halt = Halt { pid: 7, tid: 7, period, kind, is_stall: true, is_collection: false, blames: Vec::new() };
        let share = |index: usize, length, end| Share {
            token: tokens[index],
            length: Duration::from_millis(length),
            end: at(end),
        };
        assert_eq!(suspects.shares(&halt, &blame), [share(1, 25, 125), share(3, 75, 200)]);
        assert_eq!([2150, 2150].map(|now| suspects.take_stale(at(now))), [Some(tokens[0]), None]);
    }
}
