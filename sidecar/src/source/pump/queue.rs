//! The events of all sources, sorted into batches, with a limit on the samples that wait for the next stage.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use crate::core::model::{Sample, Timestamp};
use crate::core::source::{Event, Loss, Timed};

/// Bytes of samples that may wait for the next stage.
const MAX_BACKLOG: usize = 48 << 20;
/// So many are passed on whatever the schedule, so that the next stage has room for those that follow.
const FULL_BATCH: usize = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    /// The profile so far is wanted.
    Snapshot,
    /// A window of a continuous recording ends.
    Window,
    End,
}

/// In time order, but for the samples of a source inside the target, which may come a batch late.
pub struct Batch {
    pub events: Vec<Timed>,
    pub mark: Option<Mark>,
    /// When it was cut.
    pub time: Timestamp,
    /// Whether the pump's bell has called for it.
    pub has_rung: bool,
    pub(super) bytes: usize,
}

#[derive(Default)]
pub struct Queue {
    pub events: Vec<Timed>,
    /// The bytes of the batches that have not been received yet.
    pub backlog: Arc<AtomicUsize>,
}

impl Queue {
    pub fn is_full(&self) -> bool {
        let size = |timed: &Timed| timed.event.sample().map_or(0, Sample::size);
        self.events.iter().map(size).sum::<usize>() >= FULL_BATCH
    }

    /// A ring that was read first may get records that are earlier than another's, so those after `time` are kept
    /// back, unless a profile is to be cut.
    pub fn cut(&mut self, time: Timestamp, mark: Option<Mark>) -> Batch {
        self.events.sort_by_key(|timed| timed.time);
        let later = self.events.split_off(self.events.partition_point(|timed| timed.time <= time || mark.is_some()));
        let mut events = std::mem::replace(&mut self.events, later);
        let room = MAX_BACKLOG.saturating_sub(self.backlog.load(SeqCst));
        let mut bytes = 0;
        let mut dropped = 0;
        events.retain(|timed| {
            let Some(sample) = timed.event.sample() else { return true };
            let fits = bytes + sample.size() <= room;
            if fits {
                bytes += sample.size();
            } else {
                dropped += 1;
            }
            fits
        });
        if dropped > 0 {
            events.push(Event::Lost { loss: Loss::Backlog, count: dropped }.at(time));
        }
        self.backlog.fetch_add(bytes, SeqCst);
        Batch { events, mark, time, has_rung: false, bytes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_is_in_order_and_a_full_backlog_drops_only_samples() {
        let at = Timestamp::from_nanos;
        let mut queue = Queue::default();
        let exit = |pid| Event::Exit { pid, tid: pid };
        queue.events = vec![exit(3).at(at(30)), exit(2).at(at(20)), Event::from(Sample::default()).at(at(10))];
        queue.backlog.store(MAX_BACKLOG, SeqCst);
        let events: Vec<Event> = queue.cut(at(25), None).events.into_iter().map(|timed| timed.event).collect();
        assert!(matches!(events[..], [Event::Exit { pid: 2, .. }, Event::Lost { loss: Loss::Backlog, count: 1 }]));
        assert_eq!(queue.cut(at(26), Some(Mark::End)).events.len(), 1);
    }
}
