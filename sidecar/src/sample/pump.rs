//! The thread that empties the sources' rings, so that slow work further on loses no sample.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};

use super::{Event, Loss, Source, Timed};
use crate::advice::Advice;
use crate::target::{MILLISECOND, now};

/// Runtimes' data goes stale, so samples are passed on this often.
const TICK: u64 = 5 * MILLISECOND;
/// Each batch starts with cold caches, so where nothing is in a hurry there are fewer.
const SLOWEST_TICK: u64 = 30 * MILLISECOND;
/// A process that ends takes the names of its last tick along, so a tick is at most this part of the time so far.
const FEWEST_TICKS: u64 = 100;
/// With nothing to pass on, the next stage is still woken this often, to look after its targets.
const IDLE_TICK: u64 = 25 * MILLISECOND;
/// Bytes of samples that may wait for the next stage.
const MAX_BACKLOG: usize = 48 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    /// The profile so far is wanted.
    Snapshot,
    /// A window of a continuous recording ends.
    Window,
    End,
}

/// In time order, but for the agent's samples, which may come a batch late.
pub struct Batch {
    pub events: Vec<Timed>,
    pub mark: Option<Mark>,
    /// When it was cut.
    pub time: u64,
    bytes: usize,
}

/// Flags that a signal handler can set.
#[derive(Clone, Default)]
pub struct Controls {
    pub stop: Arc<AtomicBool>,
    pub snapshot: Arc<AtomicBool>,
}

pub struct Pump {
    batches: Receiver<Batch>,
    additions: Sender<Box<dyn Source>>,
    backlog: Arc<AtomicUsize>,
    is_relaxed: Arc<AtomicBool>,
    has_failed: Arc<AtomicBool>,
}

struct State {
    sources: Vec<Box<dyn Source>>,
    events: Vec<Timed>,
    backlog: Arc<AtomicUsize>,
    has_failed: Arc<AtomicBool>,
}

impl State {
    /// Keeps the sources for which `work` returns true. One that panics is dropped, and the others go on.
    fn visit(&mut self, mut work: impl FnMut(&mut dyn Source, &mut Vec<Timed>) -> bool) {
        self.sources.retain_mut(|source| {
            catch_unwind(AssertUnwindSafe(|| work(&mut **source, &mut self.events))).unwrap_or_else(|panic| {
                self.has_failed.store(true, SeqCst);
                self.events.push(Event::Note(Advice::of_panic("a source of samples stopped early", &*panic)).now());
                false
            })
        });
    }

    fn read(&mut self, mark: Option<Mark>) {
        self.visit(|source, out| {
            let is_done = source.is_done();
            match mark {
                _ if is_done => source.finish(out),
                Some(_) => source.flush(out),
                None => source.drain(out),
            }
            !is_done
        });
    }

    /// All stop at once. Those that are left have last events to wait for.
    fn stop(&mut self) {
        self.visit(|source, out| {
            let takes_time = source.wind_down(out);
            if !takes_time {
                source.finish(out);
            }
            takes_time
        });
    }

    fn wait_until(&self, time: u64) {
        let wakers = self.sources.iter().flat_map(|source| source.wakers());
        let mut wakers: Vec<PollFd<'_>> = wakers.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let longest = if self.sources.iter().any(|source| source.is_watchful()) { TICK } else { u64::MAX };
        let _ = ppoll(&mut wakers, Some(Duration::from_nanos(time.saturating_sub(now()).min(longest)).into()), None);
    }

    /// A ring that was read first may get records that are earlier than another's, so those after `time` are kept.
    fn cut(&mut self, time: u64, mark: Option<Mark>) -> Batch {
        self.events.sort_by_key(|timed| timed.time);
        let kept = self.events.split_off(self.events.partition_point(|timed| timed.time <= time || mark.is_some()));
        let mut events = std::mem::replace(&mut self.events, kept);
        let (room, mut bytes, count) = (MAX_BACKLOG.saturating_sub(self.backlog.load(SeqCst)), 0, events.len());
        events.retain(|timed| {
            let Event::Sample(sample) = &timed.event else { return true };
            let size = size_of_val(&**sample)
                + sample.stack.len()
                + sample.agent.as_ref().map_or(0, |part| size_of_val(&*part.frames));
            let fits = bytes + size <= room;
            bytes += if fits { size } else { 0 };
            fits
        });
        events
            .extend((events.len() < count).then(|| Event::Lost(Loss::Backlog, (count - events.len()) as u64).at(time)));
        self.backlog.fetch_add(bytes, SeqCst);
        Batch { events, mark, time, bytes }
    }

    fn end(&mut self, time: u64, sender: &Sender<Batch>) {
        self.stop();
        while !self.sources.is_empty() {
            self.read(None);
            if !self.sources.iter().all(|source| source.is_done()) {
                self.wait_until(now() + TICK);
                let _ = sender.send(Batch { time, ..self.cut(now(), None) });
            }
        }
        let _ = sender.send(self.cut(time, Some(Mark::End)));
    }
}

impl Pump {
    /// `deadline` is a time, and `window` a length.
    pub fn start(
        sources: Vec<Box<dyn Source>>,
        controls: Controls,
        deadline: Option<u64>,
        window: Option<u64>,
    ) -> std::io::Result<Self> {
        let ((sender, batches), (additions, added), backlog) = (channel(), channel(), Arc::<AtomicUsize>::default());
        let has_failed = Arc::<AtomicBool>::default();
        let mut state = State { sources, events: Vec::new(), backlog: backlog.clone(), has_failed: has_failed.clone() };
        let (deadline, window) = (deadline.unwrap_or(u64::MAX), window.unwrap_or(u64::MAX));
        let start = now();
        let (mut next_tick, mut last_sent, mut next_window) = (start, 0, start.saturating_add(window));
        let is_relaxed = Arc::<AtomicBool>::default();
        let may_relax = is_relaxed.clone();
        let run = move || loop {
            state.wait_until(next_tick.min(deadline).min(next_window));
            state.sources.extend(added.try_iter());
            let time = now();
            let has_nothing_left = state.sources.is_empty() && state.has_failed.load(SeqCst);
            if time >= deadline || controls.stop.load(SeqCst) || has_nothing_left {
                return state.end(time, &sender);
            }
            // A last window of a moment is no use to anyone.
            let mark = if time >= next_window {
                next_window = next_window.saturating_add(window).max(time + 1);
                (time + TICK < deadline).then_some(Mark::Window)
            } else {
                controls.snapshot.swap(false, SeqCst).then_some(Mark::Snapshot)
            };
            state.read(mark);
            let is_due = time >= next_tick && (!state.events.is_empty() || time >= last_sent + IDLE_TICK);
            if time >= next_tick {
                let longest = if may_relax.load(SeqCst) { (time - start) / FEWEST_TICKS } else { 0 };
                let patience = state.sources.iter().map(|source| source.patience()).fold(longest, u64::min);
                next_tick = time + patience.clamp(TICK, SLOWEST_TICK);
            }
            if is_due || mark.is_some() {
                last_sent = time;
                if sender.send(state.cut(time, mark)).is_err() {
                    return;
                }
            }
        };
        std::thread::Builder::new().name("pump".into()).spawn(run)?;
        Ok(Self { batches, additions, backlog, is_relaxed, has_failed })
    }

    /// Tells whether what samples point to keeps for a while.
    pub fn relax(&self, is_relaxed: bool) {
        self.is_relaxed.store(is_relaxed, SeqCst);
    }

    pub fn add(&self, source: Box<dyn Source>) {
        let _ = self.additions.send(source);
    }

    /// Whether a source has panicked, and has been dropped.
    pub(crate) fn has_failed(&self) -> bool {
        self.has_failed.load(SeqCst)
    }

    /// `None` after the batch with [`Mark::End`].
    pub fn receive(&self) -> Option<Batch> {
        self.batches.recv().ok().inspect(|batch| _ = self.backlog.fetch_sub(batch.bytes, SeqCst))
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
            out.push(Event::Sample(Box::new(crate::sample::Sample { probe: self.probe, ..Default::default() })).now());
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

    fn all_events(sources: Vec<Scripted>, deadline: Option<u64>) -> (Pump, Vec<Event>) {
        let sources = sources.into_iter().map(|source| Box::new(source) as Box<dyn Source>).collect();
        let pump = Pump::start(sources, Controls::default(), deadline, None).unwrap();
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
        let (_, events) = all_events(vec![source(0, 2), source(1, 0)], Some(0));
        let is_in_order = matches!(
            events[..],
            [Event::Exit { pid: 1, .. }, Event::Sample(_), Event::Sample(_), Event::Exit { pid: 0, .. }]
        );
        assert!(is_in_order);
    }
}
