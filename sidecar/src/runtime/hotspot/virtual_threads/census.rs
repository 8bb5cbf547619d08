//! The time that virtual threads spend unmounted, as a source. The kernel knows nothing of their waits, so they are
//! counted at random moments, and each that is found stands for the time since the last count.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use super::draw::{Found, draw};
use super::reader::{Opening, Reader, sample, unknown_layout, untracked, what_is_missed};
use super::trace::FrozenStack;
use crate::core::advice::Advice;
use crate::core::model::{Probe, State, Timestamp};
use crate::core::process::Process;
use crate::core::source::{Event, Pace, Probes, Source, Timed, WaitFilter};

/// About so many threads are read in one count, and fewer where collections keep coming in its way.
const MOST_THREADS: f64 = 48.0;
const FEWEST_THREADS: f64 = 6.0;
/// The pause after a count is so many times as long as that has taken, within bounds.
const PAUSE_FACTOR: u32 = 50;
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// A VM that has not come to its first thread by then is not starting.
const LONGEST_START: Duration = Duration::from_secs(10);

pub struct Census {
    process: Process,
    probes: Vec<(Probe, WaitFilter)>,
    opening: Opening,
    wanted: f64,
    started: Timestamp,
    last_count: Timestamp,
    next_count: Timestamp,
    /// What has been said since the last profile was cut.
    notes: Vec<Advice>,
}

impl Census {
    pub fn new(process: Process, probes: &Probes) -> Self {
        let all = probes.all_waits.map(|probe| (probe, WaitFilter::default()));
        let chosen = probes.chosen_waits.map(|probe| (probe, probes.wait_filter.clone()));
        let (probes, now) = (Vec::from_iter(all.into_iter().chain(chosen)), Timestamp::now());
        let opening = Reader::open(process);
        Self {
            process,
            probes,
            opening,
            wanted: MOST_THREADS,
            started: now,
            last_count: Timestamp::NEVER,
            next_count: now,
            notes: Vec::new(),
        }
    }

    fn note(&mut self, note: Advice, out: &mut Vec<Timed>) {
        if self.notes.iter().all(|known| known.cause != note.cause) {
            self.notes.push(note.clone());
            out.push(Event::Note(note).now());
        }
    }

    fn try_to_open(&mut self, out: &mut Vec<Timed>) {
        self.opening = Reader::open(self.process);
        if matches!(self.opening, Opening::NotYet) && self.started.elapsed() > LONGEST_START {
            self.give_up(out);
        }
    }

    fn give_up(&mut self, out: &mut Vec<Timed>) {
        if let Some(note) = what_is_missed(self.process) {
            self.note(note, out);
        }
        self.opening = Opening::Needless;
    }

    fn pass_on(&mut self, found: Vec<Found>, length: Duration, out: &mut Vec<Timed>) {
        if found.iter().any(|found| found.weight > 1.0 && found.stack.task.id != 0) {
            let cause = "there are many virtual threads, so each look takes only some, at random, which stand for all";
            self.note(Advice::fact(cause), out);
        }
        if !found.is_empty() && self.probes.iter().any(|(_, filter)| !filter.shortest.is_zero()) {
            let cause =
                "--min-block leaves out all unmounted virtual threads, as the lengths of their waits are not known";
            self.note(Advice::new(cause, "leave it out to see them"), out);
        }
        for Found { stack, weight } in found {
            let state = if stack.is_runnable { State::Preempted } else { State::Interruptible };
            let (stack, nanoseconds) = (Arc::new(stack), (length.as_nanos() as f64 * weight) as u64);
            for (probe, filter) in &self.probes {
                if filter.wants(state) && filter.shortest.is_zero() {
                    out.push(sample(self.process, *probe, nanoseconds, stack.clone()));
                }
            }
        }
    }

    /// Returns the pause that is due after it.
    fn count(&mut self, out: &mut Vec<Timed>) -> Duration {
        let now = Timestamp::now();
        self.last_count = self.last_count.min(now);
        if matches!(self.opening, Opening::NotYet) {
            self.try_to_open(out);
        }
        let reader = match &mut self.opening {
            Opening::Ready(reader) if reader.has_had_threads() => reader,
            _ => {
                self.last_count = now;
                return LONGEST_PAUSE;
            }
        };
        // No thread runs during a collection, so the next count stands for that time too.
        let Some(mut look) = reader.look() else { return SHORTEST_PAUSE };
        let (is_known, untracked_threads) = (look.knows_registry(), look.untracked_threads());
        let mut found = draw(&mut look, self.wanted);
        if !look.is_valid() {
            self.wanted = FEWEST_THREADS.max(self.wanted / 2.0);
            return SHORTEST_PAUSE;
        }
        self.wanted = MOST_THREADS.min(self.wanted * 1.25);
        if !is_known {
            self.note(unknown_layout(self.process), out);
        }
        if untracked_threads > 0 {
            found.push(Found { stack: FrozenStack::unknown(), weight: untracked_threads as f64 });
            self.note(untracked(), out);
        }
        let length = now - std::mem::replace(&mut self.last_count, now);
        self.pass_on(found, length, out);
        (now.elapsed() * PAUSE_FACTOR).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
    }

    /// Before a profile is cut.
    fn settle(&mut self, out: &mut Vec<Timed>) {
        self.count(out);
        let uncounted = self.last_count.elapsed();
        if uncounted > 2 * LONGEST_PAUSE && self.process.is_alive() {
            let cause = format!(
                "the last {uncounted:.1?} of the unmounted virtual threads are missing, as the JVM kept collecting"
            );
            self.note(Advice::new(cause, "record for longer; or give its young generation more room"), out);
            self.last_count = Timestamp::now();
        }
    }
}

impl Source for Census {
    fn drain(&mut self, out: &mut Vec<Timed>) {
        if self.next_count.has_come() {
            let pause = self.count(out).mul_f64(0.5 + fastrand::f64());
            self.next_count = Timestamp::now() + pause;
        }
    }

    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    fn pace(&self) -> Pace {
        Pace { drain_interval: self.next_count - Timestamp::now(), ..Pace::ANY }
    }

    fn flush(&mut self, out: &mut Vec<Timed>) {
        self.settle(out);
        self.notes.clear();
    }

    fn finish(&mut self, out: &mut Vec<Timed>) {
        if matches!(self.opening, Opening::NotYet) {
            self.give_up(out);
        }
        self.settle(out);
    }

    fn is_done(&self) -> bool {
        matches!(self.opening, Opening::Needless) || !self.process.is_alive()
    }
}
