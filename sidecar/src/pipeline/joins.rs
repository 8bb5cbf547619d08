//! What later events make of held samples: a wait gets its waker, and a halt its culprits.

use super::aggregate::{Aggregator, Tally};
use super::named::{Entry, NamedStack};
use super::suspects::{Culprits, Share};
use super::wakers::{self, Cause};
use super::{IfPending, Pipeline};
use crate::core::model::{Frame, Halt, KernelStack, Kind, Sample, Timestamp, Token, Waker, Wakeup, nanos};

/// Stands for a thread that was waiting for a CPU all along, or whose halt was shorter than the clock's period.
const NO_SAMPLE: &str = "[no sample]";

impl Pipeline {
    /// Fills `stack` with a wake-up's frames, and returns the name of who has caused it.
    fn name_waker(&mut self, wakeup: Wakeup, time: Timestamp, stack: &mut NamedStack) -> String {
        let Wakeup { mut sample, interrupt, outsider, .. } = wakeup;
        let names = self.symbolizer.kernel_names(&sample.kernel);
        let cause = wakers::cause(interrupt, &names);
        if let KernelStack::Addresses(addresses) = &mut sample.kernel {
            if let Cause::Interrupt { frames, .. } = cause {
                addresses.truncate(frames);
            }
            addresses.drain(..wakers::tracing_frames(&names));
        }
        let Aggregator { profile, summary, .. } = &mut self.aggregator;
        let name = match (cause, outsider) {
            (Cause::Interrupt { name, .. }, _) => name.into(),
            (Cause::Thread, Some(name)) => format!("[process {name}]").replace(" ]", "]"),
            (Cause::Thread, None) => {
                let (process, _) = self.processes.prepare(&sample, time, summary);
                let unwound = self.unwinder.unwind(process, &sample, time, false);
                self.symbolizer.symbolize(&unwound, process, profile, stack);
                return process.thread_name(sample.tid, time);
            }
        };
        self.symbolizer.kernel_stack(&sample, profile, stack);
        name
    }

    pub(super) fn add_waker(&mut self, token: Token, waker: Waker, time: Timestamp) {
        let Some(tally) = self.hold.get(token, &mut self.stack) else { return };
        let mut stack = NamedStack::default();
        let name = match waker {
            Waker::Seen(wakeup) => self.name_waker(*wakeup, time, &mut stack),
            Waker::NotSampled => "[waker not sampled]".into(),
            Waker::Timer => wakers::TIMER.into(),
            Waker::Outside => "[interrupt or other process]".into(),
            Waker::Needless => "[preempted]".into(),
            Waker::NotYet => "[still waiting]".into(),
        };
        wakers::join(&mut self.stack, &stack, &name, &mut self.aggregator.profile);
        self.hold.until_settled(token, tally, &self.stack);
    }

    /// Gives the time of a halt to the stacks that have caused it.
    pub(super) fn blame(&mut self, halt: Halt, time: Timestamp) {
        let mut culprits = Culprits::default();
        for blame in &halt.blames {
            let Some(suspects) = &self.suspects else { return };
            let leaf = blame.leaf.as_ref().map(|leaf| self.aggregator.profile.frame(Frame::new(leaf, Kind::Marker)));
            let shares = suspects.shares(&halt, blame);
            if shares.is_empty() {
                let mark = leaf.unwrap_or_else(|| self.aggregator.profile.frame(Frame::new(NO_SAMPLE, Kind::Marker)));
                let sample =
                    Sample { pid: halt.pid, tid: blame.threads.first().copied().unwrap_or(0), ..Sample::default() };
                let (process, shared) = self.processes.prepare(&sample, time, &mut self.aggregator.summary);
                let owner = process.owner(sample.tid, time, shared, &mut self.aggregator.profile);
                let weight = nanos(blame.period.end - blame.period.start);
                let tally = Tally { probe: blame.probe, owner, weight, is_in_summary: false, held_since: Some(time) };
                self.aggregator.add(tally, blame.period.end, &[mark], Default::default(), None);
            }
            for Share { token, length, end } in shares {
                let Some(tally) = self.hold.settle(token, nanos(length), &mut self.stack) else { continue };
                culprits.add(&self.stack, length, &self.aggregator.profile);
                self.stack.entries.splice(..0, leaf.map(Entry::Frame));
                self.count(Tally { probe: blame.probe, ..tally }, end, IfPending::Hold);
            }
        }
        let culprit = self.suspects.as_mut().map(|suspects| suspects.culprit(&halt, culprits));
        self.aggregator.add_pause(halt, culprit.unwrap_or_default());
    }
}
