//! The thread that empties the sources' rings, so that slow work further on loses no sample.

mod queue;
mod schedule;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};

use self::queue::Queue;
pub use self::queue::{Batch, Mark};
pub use self::schedule::Timing;
use self::schedule::{Schedule, TICK};
use super::{Event, Pace, Source, Timed};
use crate::core::advice::Advice;
use crate::core::model::Timestamp;

/// Flags that a signal handler can set.
#[derive(Clone, Default)]
pub struct Controls {
    pub stop: Arc<AtomicBool>,
    pub snapshot: Arc<AtomicBool>,
}

/// What the two ends tell each other.
#[derive(Default)]
struct Flags {
    may_delay: AtomicBool,
    has_failed: AtomicBool,
}

enum Phase {
    Sampling,
    /// Sampling stopped at this time, and some sources have last events to wait for.
    Stopping(Timestamp),
    Ended,
}

/// The thread's end.
struct Worker {
    sources: Vec<Box<dyn Source>>,
    additions: Receiver<Box<dyn Source>>,
    queue: Queue,
    batches: Sender<Batch>,
    schedule: Schedule,
    controls: Controls,
    flags: Arc<Flags>,
}

impl Worker {
    fn run(mut self) {
        let mut phase = Phase::Sampling;
        loop {
            phase = match phase {
                Phase::Sampling => self.sample(),
                Phase::Stopping(end) => self.collect_last_events(end),
                Phase::Ended => return,
            };
        }
    }

    fn sample(&mut self) -> Phase {
        self.wait_until(self.schedule.next_wake());
        self.sources.extend(self.additions.try_iter());
        let now = Timestamp::now();
        let has_nothing_left = self.sources.is_empty() && self.flags.has_failed.load(SeqCst);
        if self.schedule.is_over(now) || self.controls.stop.load(SeqCst) || has_nothing_left {
            self.stop_sources();
            return Phase::Stopping(now);
        }
        let mark = if self.schedule.turn_window(now) {
            Some(Mark::Window)
        } else {
            self.controls.snapshot.swap(false, SeqCst).then_some(Mark::Snapshot)
        };
        self.drain_sources(mark);
        let allowed = if self.flags.may_delay.load(SeqCst) { self.pace().drain_interval } else { Duration::ZERO };
        let is_tick = self.schedule.tick(now, allowed);
        if mark.is_some() || is_tick && (!self.queue.events.is_empty() || self.schedule.wants_empty_batch(now)) {
            self.schedule.note_batch(now);
            if self.batches.send(self.queue.cut(now, mark)).is_err() {
                return Phase::Ended;
            }
        }
        Phase::Sampling
    }

    fn collect_last_events(&mut self, end: Timestamp) -> Phase {
        if self.sources.is_empty() {
            let _ = self.batches.send(self.queue.cut(end, Some(Mark::End)));
            return Phase::Ended;
        }
        self.drain_sources(None);
        if !self.sources.iter().all(|source| source.is_done()) {
            self.wait_until(Timestamp::now() + TICK);
            let _ = self.batches.send(Batch { time: end, ..self.queue.cut(Timestamp::now(), None) });
        }
        Phase::Stopping(end)
    }

    /// Keeps the sources for which `work` returns true. One that panics is dropped, and the others go on.
    fn visit(&mut self, mut work: impl FnMut(&mut dyn Source, &mut Vec<Timed>) -> bool) {
        let events = &mut self.queue.events;
        self.sources.retain_mut(|source| {
            catch_unwind(AssertUnwindSafe(|| work(&mut **source, events))).unwrap_or_else(|panic| {
                self.flags.has_failed.store(true, SeqCst);
                events.push(Event::Note(Advice::of_panic("a source of samples stopped early", &*panic)).now());
                false
            })
        });
    }

    fn drain_sources(&mut self, mark: Option<Mark>) {
        self.visit(|source, out| {
            if source.is_done() {
                source.finish(out);
                return false;
            }
            match mark {
                Some(_) => source.flush(out),
                None => source.drain(out),
            }
            true
        });
    }

    /// All stop at once. Those that are left have last events to wait for.
    fn stop_sources(&mut self) {
        self.visit(|source, out| {
            let takes_time = source.wind_down(out);
            if !takes_time {
                source.finish(out);
            }
            takes_time
        });
    }

    fn pace(&self) -> Pace {
        self.sources.iter().map(|source| source.pace()).fold(Pace::ANY, Pace::and)
    }

    fn wait_until(&self, time: Timestamp) {
        let wakers = self.sources.iter().flat_map(|source| source.wakers());
        let mut wakers: Vec<PollFd<'_>> = wakers.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let mut wait = time - Timestamp::now();
        if self.pace().is_adapting {
            wait = wait.min(TICK);
        }
        // A signal only ends the wait early.
        let _ = ppoll(&mut wakers, Some(wait.into()), None);
    }
}

pub struct Pump {
    batches: Receiver<Batch>,
    additions: Sender<Box<dyn Source>>,
    backlog: Arc<AtomicUsize>,
    flags: Arc<Flags>,
}

impl Pump {
    pub fn start(sources: Vec<Box<dyn Source>>, controls: Controls, timing: Timing) -> std::io::Result<Self> {
        let (sender, batches) = channel();
        let (additions, added) = channel();
        let worker = Worker {
            sources,
            additions: added,
            queue: Queue::default(),
            batches: sender,
            schedule: Schedule::new(timing, Timestamp::now()),
            controls,
            flags: Arc::default(),
        };
        let pump = Self { batches, additions, backlog: worker.queue.backlog.clone(), flags: worker.flags.clone() };
        std::thread::Builder::new().name("pump".into()).spawn(move || worker.run())?;
        Ok(pump)
    }

    /// Tells whether what samples point to keeps for a while, so that they may come in fewer batches.
    pub fn allow_delay(&self, may_delay: bool) {
        self.flags.may_delay.store(may_delay, SeqCst);
    }

    pub fn add(&self, source: Box<dyn Source>) {
        // After the end it is only dropped.
        let _ = self.additions.send(source);
    }

    /// Whether a source has panicked, and has been dropped.
    pub fn has_failed(&self) -> bool {
        self.flags.has_failed.load(SeqCst)
    }

    /// `None` after the batch with [`Mark::End`].
    pub fn receive(&self) -> Option<Batch> {
        let batch = self.batches.recv().ok()?;
        self.backlog.fetch_sub(batch.bytes, SeqCst);
        Some(batch)
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::BorrowedFd;

    use super::*;

    /// It gives a sample at each drain, and after so many it panics, or lets the pump end.
    struct Scripted {
        probe: u8,
        drains_left: u32,
        panics: bool,
        is_stopped: bool,
    }

    impl Source for Scripted {
        fn drain(&mut self, out: &mut Vec<Timed>) {
            assert!(self.drains_left > 0 || !self.panics, "a planted bug");
            self.drains_left = self.drains_left.saturating_sub(1);
            out.push(Event::from(crate::core::model::Sample { probe: self.probe, ..Default::default() }).now());
        }

        fn wakers(&self) -> Vec<BorrowedFd<'_>> {
            Vec::new()
        }

        fn wind_down(&mut self, _: &mut Vec<Timed>) -> bool {
            self.is_stopped = true;
            self.drains_left > 0
        }

        fn finish(&mut self, out: &mut Vec<Timed>) {
            out.push(Event::Exit { pid: self.probe.into(), tid: 0 }.now());
        }

        fn is_done(&self) -> bool {
            self.is_stopped && self.drains_left == 0
        }
    }

    fn all_events(sources: Vec<Scripted>, deadline: Option<Timestamp>) -> (Pump, Vec<Event>) {
        let sources = sources.into_iter().map(|source| Box::new(source) as Box<dyn Source>).collect();
        let pump = Pump::start(sources, Controls::default(), Timing { deadline, window: None }).unwrap();
        let batches: Vec<Batch> = std::iter::from_fn(|| pump.receive()).collect();
        assert_eq!(batches.last().unwrap().mark, Some(Mark::End));
        (pump, batches.into_iter().flat_map(|batch| batch.events).map(|timed| timed.event).collect())
    }

    #[test]
    fn a_source_that_panics_leaves_its_samples_and_a_note() {
        let (pump, events) =
            all_events(vec![Scripted { probe: 0, drains_left: 2, panics: true, is_stopped: false }], None);
        assert!(
            matches!(&events[..], [Event::Sample(_), Event::Sample(_), Event::Note(note)] if note.cause.contains("a planted bug"))
        );
        assert!(pump.has_failed());
    }

    #[test]
    fn a_source_that_is_slow_to_end_holds_no_other_up() {
        let source = |probe, drains_left| Scripted { probe, drains_left, panics: false, is_stopped: false };
        let (_, events) = all_events(vec![source(0, 2), source(1, 0)], Some(Timestamp::BOOT));
        let is_in_order = matches!(
            events[..],
            [Event::Exit { pid: 1, .. }, Event::Sample(_), Event::Sample(_), Event::Exit { pid: 0, .. }]
        );
        assert!(is_in_order);
    }
}
