//! One overflow gives two records: the kernel's sample, and a little later the agent's from its signal handler.
//!
//! A sample belongs to its thread's first record that is not earlier, if the registers agree. Many samples in one
//! long system call share a record, so it is the samples that count.

use rustc_hash::FxHashMap;
use stackweave_limits::Cache;

use super::trace::{AgentSample, AgentTrace, Provenance, SharedKnowledge};
use crate::core::arch::{IP, SP};
use crate::core::model::{Pid, Sample, Timestamp};

/// The last sample of a thread that has ended stays unanswered, so the counts need a limit.
const MAX_THREADS: usize = 1 << 16;

struct Waiting {
    time: Timestamp,
    sample: Sample,
}

pub struct Join {
    jvm: SharedKnowledge,
    /// Each thread's samples, oldest first.
    waiting: FxHashMap<Pid, Vec<Waiting>>,
    /// How many of each thread's samples in user mode have expired since its last record.
    unanswered: Cache<Pid, u64, MAX_THREADS>,
    /// The sp and the pc of each thread's last record.
    last_places: Cache<Pid, [Option<u64>; 2], MAX_THREADS>,
    /// The records of earlier samples may have been dropped.
    excused_until: Timestamp,
}

impl Waiting {
    /// In user mode the handler runs at once. In the kernel it may be long in coming.
    fn is_due_at_once(&self) -> bool {
        !self.sample.is_in_kernel()
    }

    fn unjoined(self, jvm: &SharedKnowledge) -> AgentSample {
        AgentSample { time: self.time, sample: self.sample, trace: AgentTrace::empty(jvm, Provenance::Unjoined) }
    }

    fn joined(self, record: AgentSample) -> AgentSample {
        let sample = Sample { kernel: self.sample.kernel, weight: 1, ..record.sample };
        AgentSample { time: self.time, sample, trace: AgentTrace { provenance: Provenance::Joined, ..record.trace } }
    }

    fn agrees_with(&self, record: &Sample) -> bool {
        let (Some(ours), Some(theirs)) = (self.sample.registers(), record.registers()) else { return false };
        let (Some(our_pc), Some(their_pc)) = (ours.get(IP), theirs.get(IP)) else { return false };
        let is_restarted =
            self.sample.is_in_kernel() && our_pc.wrapping_sub(their_pc) == ours.arch.system_call_length();
        ours.get(SP) == theirs.get(SP) && (our_pc == their_pc || is_restarted)
    }
}

impl Join {
    pub fn new(jvm: SharedKnowledge) -> Self {
        Self {
            jvm,
            waiting: FxHashMap::default(),
            unanswered: Cache::default(),
            last_places: Cache::default(),
            excused_until: Timestamp::BOOT,
        }
    }

    pub fn add_sample(&mut self, time: Timestamp, sample: Sample) {
        self.waiting.entry(sample.tid).or_default().push(Waiting { time, sample });
    }

    pub fn add_record(&mut self, record: AgentSample, out: &mut Vec<AgentSample>) {
        self.unanswered.remove(&record.sample.tid);
        let place = [SP, IP].map(|register| record.sample.registers()?.get(register));
        // A signal that came while the handler ran is delivered as that returns. Its sample is of our time.
        let follows_handler = self.last_places.get(&record.sample.tid) == Some(&place);
        self.last_places.insert(record.sample.tid, place);
        let Some(waiting) = self.waiting.get_mut(&record.sample.tid) else { return };
        let mut due = waiting.drain(..waiting.partition_point(|sample| sample.time <= record.time)).peekable();
        while let Some(sample) = due.next() {
            if !sample.agrees_with(&record.sample) {
                let is_in_handler = follows_handler && sample.sample.registers().and_then(|own| own.get(SP)) < place[0];
                out.extend((!is_in_handler).then(|| sample.unjoined(&self.jvm)));
            } else if due.peek().is_some() {
                out.push(sample.joined(record.clone()));
            } else {
                return out.push(sample.joined(record));
            }
        }
    }

    /// Gives up on the samples from before `time`.
    pub fn expire(&mut self, time: Timestamp, out: &mut Vec<AgentSample>) {
        self.waiting.retain(|tid, waiting| {
            for sample in waiting.drain(..waiting.partition_point(|sample| sample.time < time)) {
                if sample.is_due_at_once() && sample.time > self.excused_until {
                    *self.unanswered.get_or_insert_with(*tid, || 0) += 1;
                }
                out.push(sample.unjoined(&self.jvm));
            }
            !waiting.is_empty()
        });
    }

    /// The most samples in a row, of one thread and from before `time`, to which the handler has not answered.
    pub fn most_unanswered(&self, time: Timestamp) -> u64 {
        let is_overdue =
            |sample: &&Waiting| (self.excused_until..time).contains(&sample.time) && sample.is_due_at_once();
        let mut most = 0;
        for (tid, waiting) in &self.waiting {
            let expired = self.unanswered.get(tid).copied().unwrap_or(0);
            most = most.max(expired + waiting.iter().filter(is_overdue).count() as u64);
        }
        most
    }

    pub fn excuse_until(&mut self, time: Timestamp) {
        self.excused_until = time;
    }

    /// The id is a new thread's.
    pub fn forget(&mut self, tid: Pid) {
        self.unanswered.remove(&tid);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::arch::Cursor;
    use crate::core::model::{KernelStack, Snapshot, UserStack};

    #[test]
    fn a_record_serves_the_earlier_samples_whose_registers_agree() {
        let at = |pc| {
            let snapshot = Snapshot { registers: Cursor::caller(pc, 64, None).registers, ..Snapshot::default() };
            Sample { user: UserStack::Copied(snapshot), ..Sample::default() }
        };
        let in_kernel = Sample { kernel: KernelStack::Addresses(vec![7]), ..at(12) };
        let jvm = SharedKnowledge::default();
        let (mut join, mut out) = (Join::new(jvm.clone()), Vec::new());
        for (time, sample) in [(1, at(50)), (2, in_kernel), (3, at(12)), (4, at(10)), (9, at(10))] {
            join.add_sample(Timestamp::from_nanos(time), sample);
        }
        let trace = AgentTrace::empty(&jvm, Provenance::Agent);
        join.add_record(AgentSample { time: Timestamp::from_nanos(5), sample: at(10), trace }, &mut out);
        join.expire(Timestamp::from_nanos(10), &mut out);
        let joined: Vec<_> =
            out.iter().map(|sample| (sample.time.nanos(), sample.trace.provenance == Provenance::Joined)).collect();
        assert_eq!(joined, [(1, false), (2, true), (3, false), (4, true), (9, false)]);
    }
}
