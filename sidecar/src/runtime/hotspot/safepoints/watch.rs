//! One VM's safepoints, with the threads that are to blame for each.

use std::time::Duration;

use super::reader::Reader;
use super::tracker::{Ended, Safepoint, Tracker};
use crate::core::advice::Advice;
use crate::core::model::{Blame, Halt, KernelStack, Pid, Sample, State, Timestamp, nanos};
use crate::core::process::Process;
use crate::core::source::{Event, HaltProbes, Timed, blocked};

/// The names of the collectors' operations have one of these.
const OF_COLLECTORS: [&str; 8] = ["GC", "Collect", "G1", "CMS", "Shenandoah", "Mark", "Relocate", "Evac"];
/// The thread that has asked for an operation stands still, so its stack is read again only this often.
const REQUESTER_INTERVAL: Duration = Duration::from_millis(250);
const MAX_LAGGARDS: usize = 256;

/// What has been learnt of the open safepoint.
#[derive(Default)]
struct Evidence {
    operation: Option<String>,
    requester: Option<Pid>,
    next_look_at_requester: Timestamp,
    laggards: Vec<Pid>,
    /// The requester, once its stack was read while others had yet to stop.
    waiting_requester: Option<Pid>,
    last_look_at_laggards: Timestamp,
    stall_told_until: Timestamp,
    wait_told_until: Timestamp,
}

impl Evidence {
    /// The requester runs for a moment on its way to wait, where a look can meet it. The samples of that wait are the
    /// operation's, and would outweigh those of the threads that were late.
    fn late_threads(&self) -> Vec<Pid> {
        self.laggards.iter().copied().filter(|tid| Some(*tid) != self.waiting_requester).collect()
    }
}

pub struct Watch {
    process: Process,
    probes: HaltProbes,
    reader: Reader,
    tracker: Tracker,
    evidence: Evidence,
    /// Looks at all threads take no more than a tenth of the time.
    next_census: Timestamp,
    longest: Duration,
    /// The count at the first look and at the last.
    counts: Option<[u32; 2]>,
    /// The safepoints whose laggards are known.
    explained: u32,
}

impl Watch {
    pub fn new(process: Process, probes: HaltProbes, reader: Reader) -> Self {
        let (tracker, evidence, next_census) = (Tracker::default(), Evidence::default(), Timestamp::BOOT);
        Self {
            process,
            probes,
            reader,
            tracker,
            evidence,
            next_census,
            longest: Duration::ZERO,
            counts: None,
            explained: 0,
        }
    }

    fn read_stack(&self, tid: Pid, weight: Duration) -> Option<Sample> {
        blocked::capture(self.process, tid).map(|sample| Sample {
            probe: self.probes.blocked,
            weight: nanos(weight),
            ..sample
        })
    }

    /// One that runs has the clock's samples. One that sleeps has arrived, though JDK 8 and 11 do not say so yet
    /// (`SafepointSynchronize::block`), unless it waits for a disk.
    fn look_at_laggards(&mut self, begin: Timestamp, out: &mut Vec<Timed>) {
        let start = Timestamp::now();
        let weight = start - std::mem::replace(&mut self.evidence.last_look_at_laggards, start).max(begin);
        for tid in self.reader.laggards().into_iter().take(MAX_LAGGARDS) {
            let state = self.process.thread_state(tid);
            if state == Some('D') {
                let sample = self.read_stack(tid, weight).filter(|sample| sample.state == Some(State::Uninterruptible));
                out.extend(sample.map(|sample| Event::from(sample).now()));
            }
            if state != Some('S') && !self.evidence.laggards.contains(&tid) {
                self.evidence.laggards.push(tid);
            }
        }
        self.next_census = start + 10 * start.elapsed();
    }

    fn gather(&mut self, open: &Safepoint, out: &mut Vec<Timed>) {
        if self.evidence.operation.is_none()
            && let Some((name, requester)) = self.reader.operation()
        {
            self.evidence.operation = Some(name);
            self.evidence.requester = requester;
        }
        if open.reached.is_none() && self.next_census.has_come() {
            self.look_at_laggards(open.begin, out);
        }
        if self.probes.stalls.is_some()
            && open.begin.elapsed() >= self.probes.shortest / 4
            && self.evidence.next_look_at_requester.has_come()
            && let Some(sample) = self.evidence.requester.and_then(|tid| self.read_stack(tid, REQUESTER_INTERVAL))
        {
            self.evidence.next_look_at_requester = Timestamp::now() + REQUESTER_INTERVAL;
            if open.reached.is_none() {
                self.evidence.waiting_requester = self.evidence.requester;
            }
            out.push(Event::from(Sample { kernel: KernelStack::None, ..sample }).now());
        }
    }

    /// Tells what is new of a safepoint up to `until`.
    fn tell(&mut self, safepoint: &Safepoint, until: Timestamp, out: &mut Vec<Timed>) {
        let (begin, reached, evidence) =
            (safepoint.begin, safepoint.reached.unwrap_or(until).min(until), &mut self.evidence);
        self.longest = self.longest.max(until - begin);
        let late = evidence.late_threads();
        // A single look tells nothing of how long an old VM has waited, nor which samples lie in that time.
        let knows_laggards = !late.is_empty() && (self.reader.is_exact() || safepoint.looks_while_stopping > 1);
        let (name, mut blames) = (evidence.operation.as_deref().unwrap_or("unknown operation"), Vec::new());
        let on_laggards = |probe, period| Blame { probe, period, threads: late.clone(), leaf: None };
        if let Some(probe) = self.probes.safepoints.filter(|_| knows_laggards) {
            self.explained += u32::from(evidence.wait_told_until < begin);
            blames.push(on_laggards(probe, evidence.wait_told_until.max(begin)..reached));
            evidence.wait_told_until = reached;
        }
        let is_stall = until - begin >= self.probes.shortest;
        if let Some(probe) = self.probes.stalls.filter(|_| is_stall) {
            let from = evidence.stall_told_until.max(begin);
            let start = if knows_laggards { reached.max(from) } else { from };
            blames.push(on_laggards(probe, from..start));
            let (threads, leaf) = (Vec::from_iter(evidence.requester), Some(format!("[safepoint {name}]")));
            blames.push(Blame { probe, period: start..until, threads, leaf });
            evidence.stall_told_until = until;
        }
        blames.retain(|blame| !blame.period.is_empty());
        let is_collection = OF_COLLECTORS.iter().any(|part| name.contains(part));
        let kind = if reached - begin > until - reached {
            format!("time to safepoint, for {name}")
        } else {
            format!("{} {name}", if is_collection { "GC" } else { "safepoint" })
        };
        let halt = Halt { pid: self.process.0, tid: 0, period: begin..until, kind, is_stall, is_collection, blames };
        out.push(Event::Halt(Box::new(halt)).now());
    }

    /// A stall that has been untold for so long is told now. Tells whether the process is still there.
    pub fn look(&mut self, longest_untold: Duration, out: &mut Vec<Timed>) -> bool {
        let Some(look) = self.reader.look() else {
            if let Some(open) = self.tracker.open.take() {
                self.tell(&open, Timestamp::now(), out);
            }
            return false;
        };
        self.counts.get_or_insert([look.count; 2])[1] = look.count;
        let [seen, unseen] = self.tracker.take(look);
        if let Some(Ended { safepoint, end }) = seen {
            self.tell(&safepoint, end, out);
            self.evidence = Evidence::default();
        }
        if let Some(Ended { safepoint, end }) = unseen {
            self.longest = self.longest.max(end - safepoint.begin);
            if end - safepoint.begin >= self.probes.shortest {
                self.tell(&safepoint, end, out);
                self.evidence = Evidence::default();
            }
        }
        if let Some(open) = self.tracker.open {
            self.gather(&open, out);
            let told_until = self.evidence.stall_told_until.max(self.evidence.wait_told_until).max(open.begin);
            if look.time - open.begin >= self.probes.shortest && look.time - told_until >= longest_untold {
                self.tell(&open, look.time, out);
            }
        }
        true
    }

    pub fn notes(&self) -> Vec<Advice> {
        let (pid, mut notes) = (self.process.0, Vec::new());
        let count = self.counts.map_or(0, |[first, last]| last.wrapping_sub(first));
        if self.probes.stalls.is_some() && self.longest < self.probes.shortest {
            let longest = self.longest;
            let cause = format!(
                "the JVM {pid} had no stall: of {count} safepoints, the longest that was seen took {longest:.1?}"
            );
            notes.push(Advice::new(cause, "lower --min-block to see it"));
        }
        if self.probes.safepoints.is_some() && count > self.explained {
            let cause = format!(
                "{} of the {count} safepoints of the JVM {pid} were reached within a few milliseconds, and are left out",
                count - self.explained
            );
            notes.push(Advice::fact(cause));
        }
        notes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_requester_that_waits_for_the_others_is_not_late() {
        let met = Evidence { requester: Some(7), laggards: vec![7, 8], ..Evidence::default() };
        assert_eq!(met.late_threads(), [7, 8]);
        assert_eq!(Evidence { waiting_requester: Some(7), ..met }.late_threads(), [8]);
    }
}
