//! The pump for sources of the old shape. Their events pass through the core's unopened, so that nothing is lost.

use std::any::Any;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use super::events::{Event, Sample, Timed};
use crate::core::model::{self, Frame, Preferences, RawFrame, Timestamp, Trace, TraceReport, TracedFrame, Walker};
use crate::core::source::{self, Controls, Demands, Mark, Pace, Timing};

pub trait Source: Send {
    /// Appends what has happened since the last call, in any order. It does not wait.
    fn drain(&mut self, out: &mut Vec<Timed>);

    /// Descriptors that become readable when a drain should not wait for the next tick.
    fn wakers(&self) -> Vec<BorrowedFd<'_>>;

    /// The nanoseconds that it can go without a drain.
    fn patience(&self) -> u64 {
        0
    }

    /// Whether it must see its samples soon, however long they could wait to be passed on.
    fn is_watchful(&self) -> bool {
        false
    }

    /// Accounts for waits that are still going on.
    fn flush(&mut self, _out: &mut Vec<Timed>) {}

    /// Stops, and appends all that is left.
    fn finish(&mut self, out: &mut Vec<Timed>);

    /// Whether its targets have ended.
    fn is_done(&self) -> bool;
}

/// As a trace, a sample counts towards the backlog.
struct Packed(Box<Sample>);

impl Trace for Packed {
    fn size(&self) -> usize {
        self.0.stack.len() + self.0.agent.as_ref().map_or(0, |part| size_of_val(&*part.frames))
    }

    fn unwind(&self, _: &mut dyn Walker, _: Preferences, _: &mut Vec<RawFrame>) -> TraceReport {
        TraceReport::default()
    }

    fn name(&self, _: TracedFrame, _: Preferences) -> Option<Frame> {
        None
    }
}

fn pack(Timed { time, event }: Timed) -> source::Timed {
    let packed = match event {
        Event::Sample(sample) => model::Sample { trace: Some(Arc::new(Packed(sample))), ..Default::default() }.into(),
        event => source::Event::Retain(Box::new(event)),
    };
    packed.at(Timestamp::from_nanos(time))
}

fn unpack(source::Timed { time, event }: source::Timed) -> Option<Timed> {
    let event = match event {
        source::Event::Sample(sample) => {
            let packed: Arc<dyn Any + Send + Sync> = sample.trace?;
            Event::Sample(Arc::into_inner(packed.downcast::<Packed>().ok()?)?.0)
        }
        source::Event::Retain(event) => *event.downcast().ok()?,
        own => Event::of(own)?,
    };
    Some(event.at(time.nanos()))
}

struct Packing(Box<dyn Source>);

impl Packing {
    fn read(&mut self, out: &mut Vec<source::Timed>, read: impl FnOnce(&mut dyn Source, &mut Vec<Timed>)) {
        let mut events = Vec::new();
        read(&mut *self.0, &mut events);
        out.extend(events.into_iter().map(pack));
    }
}

impl source::Source for Packing {
    fn drain(&mut self, out: &mut Vec<source::Timed>) {
        self.read(out, |source, events| source.drain(events));
    }

    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        self.0.wakers()
    }

    fn pace(&self) -> Pace {
        Pace::every(if self.0.is_watchful() { Duration::ZERO } else { Duration::from_nanos(self.0.patience()) })
    }

    fn flush(&mut self, out: &mut Vec<source::Timed>) {
        self.read(out, |source, events| source.flush(events));
    }

    fn finish(&mut self, out: &mut Vec<source::Timed>) {
        self.read(out, |source, events| source.finish(events));
    }

    fn is_done(&self) -> bool {
        self.0.is_done()
    }
}

/// In time order, but for the agent's samples, which may come a batch late.
#[non_exhaustive]
pub struct Batch {
    pub events: Vec<Timed>,
    pub mark: Option<Mark>,
    /// When it was cut.
    pub time: u64,
}

pub struct Pump(source::Pump);

impl Pump {
    /// `deadline` is a time, and `window` a length.
    pub fn start(
        sources: Vec<Box<dyn Source>>,
        controls: Controls,
        deadline: Option<u64>,
        window: Option<u64>,
    ) -> std::io::Result<Self> {
        let sources = sources.into_iter().map(|source| Box::new(Packing(source)) as Box<dyn source::Source>).collect();
        let timing = Timing {
            deadline: deadline.map(Timestamp::from_nanos),
            window: window.map(Duration::from_nanos),
            ..Timing::default()
        };
        source::Pump::start(sources, controls, timing).map(Self)
    }

    /// Tells whether what samples point to keeps for a while.
    pub fn relax(&self, is_relaxed: bool) {
        self.0.demand(Demands { may_delay: is_relaxed, ..Demands::default() });
    }

    pub fn add(&self, source: Box<dyn Source>) {
        self.0.add(Box::new(Packing(source)));
    }

    /// `None` after the batch with [`Mark::End`].
    pub fn receive(&self) -> Option<Batch> {
        let batch = self.0.receive()?;
        let events = batch.events.into_iter().filter_map(unpack).collect();
        Some(Batch { events, mark: batch.mark, time: batch.time.nanos() })
    }
}
