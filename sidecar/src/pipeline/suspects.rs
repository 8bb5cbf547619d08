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
    /// By process, thread and start, with when each was last told. A long halt is told in parts.
    culprits: FxHashMap<(Pid, Pid, Timestamp), (Timestamp, Culprits)>,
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
        Self { probes, recent: VecDeque::new(), culprits: FxHashMap::default() }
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

    /// The culprit of all of a halt so far, given those of its newest part.
    pub fn culprit(&mut self, halt: &Halt, newest: Culprits) -> String {
        self.culprits.retain(|_, (told, _)| halt.period.end - *told < 3 * HaltProbes::INTERVAL);
        if !halt.is_stall {
            return newest.greatest();
        }
        let key = (halt.pid, halt.tid, halt.period.start);
        let (told, all) = self.culprits.entry(key).or_insert_with(|| (halt.period.end, Culprits::default()));
        *told = halt.period.end;
        for (culprit, length) in newest.0 {
            *all.0.entry(culprit).or_default() += length;
        }
        all.greatest()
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
pub struct Culprits(FxHashMap<Culprit, Duration>);

#[derive(PartialEq, Eq, Hash)]
struct Culprit {
    rank: Option<u8>,
    names: Vec<String>,
}

impl Culprits {
    pub fn add(&mut self, stack: &NamedStack, length: Duration, profile: &Profile) {
        let known = |entry: &Entry| if let Entry::Frame(frame) = entry { Some(*frame) } else { None };
        let frames = stack.entries.iter().filter_map(known).map(|frame: FrameId| &profile.frames[frame as usize]);
        let best = frames.clone().map(rank).max().filter(|best| *best > 0);
        let own = frames.filter(|frame| Some(rank(frame)) == best).take(CULPRIT_FRAMES);
        let names = own.map(|frame| without_directories(&frame.name)).collect();
        *self.0.entry(Culprit { rank: best, names }).or_default() += length;
    }

    /// Innermost first. A stack that is cut off before the program's frames yields to any fair part that has them.
    fn greatest(&self) -> String {
        let fair = self.0.values().sum::<Duration>() / 10;
        let greatest =
            self.0.iter().max_by_key(|(culprit, length)| (culprit.rank.filter(|_| **length >= fair), **length));
        greatest.map(|(culprit, _)| culprit.names.join(" < ")).unwrap_or_default()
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
    fn a_long_halt_s_culprit_is_the_heaviest_of_all_its_parts_that_is_the_program_s_own() {
        let (second, clock) = (Duration::from_secs(1), ClockProbe { probe: 0, period: Duration::from_millis(10) });
        let mut suspects =
            Suspects::new(HaltProbes { stalls: Some(2), safepoints: None, clock, blocked: 1, shortest: second });
        let parts = [("first", 4), ("second", 4), ("second", 4), ("sha", 2), ("sha", 2), ("sha", 2)];
        let mut told = Vec::new();
        for ((name, rank), count) in parts.into_iter().zip(1..) {
            let (period, kind) = (Timestamp::BOOT..Timestamp::BOOT + second * count, String::new());
            let halt = Halt { pid: 7, tid: 7, period, kind, is_stall: true, is_collection: false, blames: Vec::new() };
            let part = [(Culprit { rank: Some(rank), names: vec![name.into()] }, second)];
            told.push(suspects.culprit(&halt, Culprits(part.into_iter().collect())));
        }
        assert_eq!([&told[0], &told[2], &told[5]], ["first", "second", "second"]);
    }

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
