//! The thread that empties the sources' rings, so that slow work further on loses no sample.

mod bell;
mod queue;
mod schedule;

use std::os::fd::{AsFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};

use nix::poll::{PollFd, PollFlags, ppoll};

pub use self::bell::Bell;
use self::queue::Queue;
pub use self::queue::{Batch, Mark};
pub use self::schedule::{Demands, Timing};
use self::schedule::{Schedule, TICK};
use super::{Event, Pace, Sleep, Source, Timed};
use crate::core::advice::Advice;
use crate::core::model::Timestamp;

/// Flags that a signal handler can set.
#[derive(Clone, Default)]
pub struct Controls {
    pub stop: Arc<AtomicBool>,
    pub snapshot: Arc<AtomicBool>,
}

/// What the next stage tells the thread.
enum Message {
    Add(Box<dyn Source>),
    Watch(OwnedFd),
    Demand(Demands),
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
    messages: Receiver<Message>,
    bell: Bell,
    /// Each acts as the bell, once.
    watched: Vec<OwnedFd>,
    queue: Queue,
    batches: Sender<Batch>,
    schedule: Schedule,
    controls: Controls,
    has_failed: Arc<AtomicBool>,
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
        let has_rung = self.wait_until(self.schedule.next_wake(), self.schedule.sleep());
        for message in self.messages.try_iter() {
            match message {
                Message::Add(source) => self.sources.push(source),
                Message::Watch(descriptor) => self.watched.push(descriptor),
                Message::Demand(demands) => self.schedule.demands = demands,
            }
        }
        let now = Timestamp::now();
        let has_nothing_left = self.sources.is_empty() && self.has_failed.load(SeqCst);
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
        let has_events = !self.queue.events.is_empty();
        let pace = self.pace();
        let is_tick = self.schedule.tick(now, pace, has_events);
        let is_due = is_tick && has_events || self.queue.is_full();
        if mark.is_some() || has_rung || is_due || self.schedule.wants_heartbeat(now) {
            self.schedule.note_batch(now);
            if self.batches.send(Batch { has_rung, ..self.queue.cut(now, mark) }).is_err() {
                return Phase::Ended;
            }
        }
        if pace.is_urgent && !self.queue.events.is_empty() {
            self.schedule.hurry(now);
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
            self.wait_until(Timestamp::now() + TICK, Sleep::Short);
            let _ = self.batches.send(Batch { time: end, ..self.queue.cut(Timestamp::now(), None) });
        }
        Phase::Stopping(end)
    }

    /// Keeps the sources for which `work` returns true. One that panics is dropped, and the others go on.
    fn visit(&mut self, mut work: impl FnMut(&mut dyn Source, &mut Vec<Timed>) -> bool) {
        let events = &mut self.queue.events;
        self.sources.retain_mut(|source| {
            catch_unwind(AssertUnwindSafe(|| work(&mut **source, events))).unwrap_or_else(|panic| {
                self.has_failed.store(true, SeqCst);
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

    /// Tells whether the bell has rung.
    fn wait_until(&mut self, time: Timestamp, sleep: Sleep) -> bool {
        for source in &mut self.sources {
            source.arm(sleep);
        }
        let own = self.watched.iter().map(AsFd::as_fd).chain([self.bell.waker()]);
        let all = own.chain(self.sources.iter().flat_map(|source| source.wakers()));
        let mut wakers: Vec<PollFd<'_>> = all.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let timeout = (time != Timestamp::NEVER).then(|| (time - Timestamp::now()).into());
        // A signal only ends the wait early.
        let _ = ppoll(&mut wakers, timeout, None);
        let is_ready: Vec<bool> = wakers[..=self.watched.len()].iter().map(|waker| waker.any() == Some(true)).collect();
        if !is_ready.contains(&true) {
            return false;
        }
        let mut is_ready = is_ready.into_iter();
        self.watched.retain(|_| is_ready.next() == Some(false));
        self.bell.silence();
        true
    }
}

pub struct Pump {
    batches: Receiver<Batch>,
    messages: Sender<Message>,
    bell: Bell,
    demands: Mutex<Demands>,
    backlog: Arc<AtomicUsize>,
    has_failed: Arc<AtomicBool>,
}

impl Pump {
    pub fn start(sources: Vec<Box<dyn Source>>, controls: Controls, timing: Timing) -> std::io::Result<Self> {
        let (sender, batches) = channel();
        let (messages, received) = channel();
        let worker = Worker {
            sources,
            messages: received,
            bell: Bell::new()?,
            watched: Vec::new(),
            queue: Queue::default(),
            batches: sender,
            schedule: Schedule::new(timing, Timestamp::now()),
            controls,
            has_failed: Arc::default(),
        };
        let pump = Self {
            batches,
            messages,
            bell: worker.bell.clone(),
            demands: Mutex::default(),
            backlog: worker.queue.backlog.clone(),
            has_failed: worker.has_failed.clone(),
        };
        std::thread::Builder::new().name("pump".into()).spawn(move || worker.run())?;
        Ok(pump)
    }

    fn tell(&self, message: Message) {
        // After the end it is only dropped.
        let _ = self.messages.send(message);
        self.bell.ring();
    }

    /// Without a heartbeat, whoever sets a control must ring the bell.
    pub fn demand(&self, demands: Demands) {
        let earlier = std::mem::replace(&mut *self.demands.lock().unwrap_or_else(PoisonError::into_inner), demands);
        if earlier != demands {
            self.tell(Message::Demand(demands));
        }
    }

    pub fn add(&self, source: Box<dyn Source>) {
        self.tell(Message::Add(source));
    }

    /// Rings the bell once the descriptor is readable.
    pub fn watch(&self, descriptor: OwnedFd) {
        self.tell(Message::Watch(descriptor));
    }

    pub fn bell(&self) -> &Bell {
        &self.bell
    }

    /// Whether a source has panicked, and has been dropped.
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(SeqCst)
    }

    /// `None` after the batch with [`Mark::End`].
    pub fn receive(&self) -> Option<Batch> {
        let batch = self.batches.recv().ok()?;
        self.backlog.fetch_sub(batch.bytes, SeqCst);
        Some(batch)
    }
}

impl Drop for Pump {
    /// The thread ends when it finds that nobody takes its batch.
    fn drop(&mut self) {
        drop(std::mem::replace(&mut self.batches, channel().1));
        self.bell.ring();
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
        let pump = Pump::start(sources, Controls::default(), Timing { deadline, ..Timing::default() }).unwrap();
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
