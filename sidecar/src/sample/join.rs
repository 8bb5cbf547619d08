//! One overflow gives two records: the kernel's sample, and a little later the agent's from its signal handler.
//!
//! A sample belongs to its thread's first record that is not earlier, if the registers agree. Many samples in one
//! long system call share a record, so it is the samples that count.

use rustc_hash::FxHashMap;

use super::{AgentPart, Sample};
use crate::target::Pid;
use crate::unwind::x86_64::{IP, SP, SYSCALL_LENGTH};

const MAX_THREADS: usize = 1 << 16;

#[derive(Default)]
pub struct Join {
    /// Each thread's samples with their times, oldest first.
    waiting: FxHashMap<Pid, Vec<(u64, Sample)>>,
    /// How many of each thread's samples in user mode have expired since its last record.
    unanswered: FxHashMap<Pid, u64>,
    /// The records of earlier samples may have been dropped.
    excused_until: u64,
}

/// In user mode the handler runs at once. In the kernel it may be long in coming.
fn is_due_at_once(sample: &Sample) -> bool {
    sample.kernel.is_empty()
}

fn alone((time, sample): (u64, Sample)) -> (u64, Sample) {
    (time, Sample { agent: Some(AgentPart { joined: Some(false), ..AgentPart::default() }), ..sample })
}

fn agrees(sample: &Sample, record: &Sample) -> Option<bool> {
    let (ours, theirs) = (sample.registers?, record.registers?);
    let back = ours.get(IP)?.wrapping_sub(theirs.get(IP)?);
    Some(ours.get(SP) == theirs.get(SP) && (back == 0 || back == SYSCALL_LENGTH && !sample.kernel.is_empty()))
}

impl Join {
    pub fn add_sample(&mut self, time: u64, sample: Sample) {
        self.waiting.entry(sample.tid).or_default().push((time, sample));
    }

    pub fn add_record(&mut self, time: u64, mut record: Sample, out: &mut Vec<(u64, Sample)>) {
        self.unanswered.remove(&record.tid);
        let Some(waiting) = self.waiting.get_mut(&record.tid) else { return };
        record.agent.iter_mut().for_each(|part| part.joined = Some(true));
        let mut due = waiting.drain(..waiting.partition_point(|(taken, _)| *taken <= time)).peekable();
        while let Some((time, sample)) = due.next() {
            if agrees(&sample, &record) != Some(true) {
                out.push(alone((time, sample)));
                continue;
            }
            let record = if due.peek().is_some() { record.clone() } else { std::mem::take(&mut record) };
            out.push((time, Sample { kernel: sample.kernel, weight: 1, ..record }));
        }
    }

    /// Gives up on the samples from before `time`.
    pub fn expire(&mut self, time: u64, out: &mut Vec<(u64, Sample)>) {
        self.waiting.retain(|tid, waiting| {
            for (taken, sample) in waiting.drain(..waiting.partition_point(|(taken, _)| *taken < time)) {
                if is_due_at_once(&sample) && taken > self.excused_until {
                    *self.unanswered.entry(*tid).or_default() += 1;
                }
                out.push(alone((taken, sample)));
            }
            !waiting.is_empty()
        });
        // The last sample of a thread that has ended stays unanswered.
        if self.unanswered.len() > MAX_THREADS {
            self.unanswered.clear();
        }
    }

    /// The most samples in a row, of one thread and from before `time`, to which the handler has not answered.
    pub fn most_unanswered(&self, time: u64) -> u64 {
        let of_thread = |(tid, waiting): (&Pid, &Vec<(u64, Sample)>)| {
            let is_overdue =
                |(taken, sample): &&(u64, Sample)| (self.excused_until..time).contains(taken) && is_due_at_once(sample);
            waiting.iter().filter(is_overdue).count() as u64 + self.unanswered.get(tid).unwrap_or(&0)
        };
        self.waiting.iter().map(of_thread).max().unwrap_or(0)
    }

    pub fn excuse_until(&mut self, time: u64) {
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
    use crate::unwind::Cursor;

    #[test]
    fn a_record_serves_the_earlier_samples_whose_registers_agree() {
        let at = |pc, kernel: &[u64]| Sample {
            registers: Some(Cursor::caller(pc, 64, None).registers),
            kernel: kernel.into(),
            ..Sample::default()
        };
        let (mut join, mut out) = (Join::default(), Vec::new());
        for (time, sample) in
            [(1, at(50, &[])), (2, at(12, &[7])), (3, at(12, &[])), (4, at(10, &[])), (9, at(10, &[]))]
        {
            join.add_sample(time, sample);
        }
        join.add_record(5, Sample { agent: Some(AgentPart::default()), ..at(10, &[]) }, &mut out);
        join.expire(10, &mut out);
        let joined: Vec<_> =
            out.iter().map(|(time, sample)| (*time, sample.agent.as_ref().unwrap().joined.unwrap())).collect();
        assert_eq!(joined, [(1, false), (2, true), (3, false), (4, true), (9, false)]);
    }
}
