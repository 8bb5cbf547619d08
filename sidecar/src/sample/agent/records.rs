//! From the records in the agent's ring to samples, joined with the kernel's where there are two.

use stackweave_wire::record::{self, Record};

use super::{AgentSource, PATIENCE, RING_SIZE};
use crate::sample::period::samples_in;
use crate::sample::{AgentPart, Event, Loss, Sample, Timed};
use crate::target::now;
use crate::unwind::x86_64::Registers;

/// What one reading of the ring gave.
#[derive(Default)]
struct Records {
    ready: Vec<(u64, Sample)>,
    /// These count only with a sample of the kernel's.
    signalled: Vec<(u64, Sample)>,
    settlements: Vec<Timed>,
    /// Samples for which there was no token.
    unheld: u64,
}

impl AgentSource {
    fn sample(&mut self, record: &Record<'_>) -> Option<Sample> {
        let header = record.header;
        // The walker takes over a stack that was copied whole, and it needs no names from the agent.
        let is_walked = header.flags & record::WHOLE_STACK != 0 && self.hints.is_none() && !self.settings.always_copy;
        let frames = record.frames().filter(|_| !is_walked).map(|frame| (frame.method, frame.bci)).collect();
        let mut part = AgentPart { frames, flags: header.flags & !AgentPart::NO_AGENT, ..AgentPart::default() };
        let mut sample = Sample {
            pid: self.process.0,
            tid: self.tids.outer(header.tid).unwrap_or(0),
            weight: header.weight.min(1 << 40),
            ..Sample::default()
        };
        match header.kind {
            record::SIGNAL => {
                sample.probe = self.probes.cpu;
                sample.registers = Some(Registers::all(header.registers));
                sample.stack = record.bytes.to_vec();
                if let (Some(period), Some(wanted)) = (self.settings.timer_period, self.wanted_period) {
                    sample.weight = samples_in(sample.weight.saturating_mul(period), wanted);
                }
            }
            record::ALLOCATION if self.settings.alloc_interval.is_some() => sample.probe = self.probes.allocations,
            record::MONITOR if self.settings.monitors => sample.probe = self.probes.monitors,
            _ => return None,
        }
        if header.kind != record::SIGNAL {
            part.class = Some(String::from_utf8_lossy(&record.bytes[..record.bytes.len().min(1024)]).into_owned());
        }
        Some(Sample { agent: Some(part), ..sample })
    }

    /// Empties the ring, as far as its writers let it.
    fn read_ring(&mut self) -> Records {
        let (mut records, mut payload, mut read) = (Records::default(), Vec::new(), 0);
        while read < 2 * RING_SIZE && self.ring.pop(&mut payload) == Ok(true) {
            read += payload.len() + 16;
            let Some(record) = Record::parse(&payload) else { continue };
            let header = &record.header;
            let time = header.time.wrapping_add_signed(self.clock_offset.wrapping_neg()).clamp(self.started, now());
            if matches!(header.kind, record::SETTLED | record::RELEASED) {
                self.tokens.close(&record, time, &mut records.settlements);
                continue;
            }
            let Some(mut sample) = self.sample(&record) else { continue };
            if header.kind == record::SIGNAL {
                match &self.clock.signals {
                    Some(signals) if signals.is_twin(sample.tid) => records.signalled.push((time, sample)),
                    // A last signal from before the walker took over.
                    None if self.clock.goes_on_alone() => {}
                    _ => records.ready.push((time, sample)),
                }
                continue;
            }
            if header.token != 0 {
                sample.token = self.tokens.hold(header, sample.weight, time);
            }
            if header.token != 0 && sample.token.is_none() {
                records.unheld += 1;
            } else {
                records.ready.push((time, sample));
            }
        }
        self.pace.observe(read, now());
        records
    }

    fn read_signals(&mut self, out: &mut Vec<Timed>) {
        let Some(signals) = &mut self.clock.signals else { return };
        let first = out.len();
        signals.drain(out, |time, sample| self.join.add_sample(time, Sample { probe: self.probes.cpu, ..sample }));
        for timed in &out[first..] {
            match timed.event {
                Event::Fork { pid, .. } if pid != self.process.0 => self.clock.observe_child(),
                Event::Fork { tid, .. } => {
                    self.tids.learn(tid);
                    self.join.forget(tid);
                }
                _ => {}
            }
        }
    }

    fn count_drops(&mut self, out: &mut Vec<Timed>) {
        let dropped = self.ring.dropped().clamp(self.dropped, self.dropped + (1 << 20));
        if dropped == self.dropped {
            return;
        }
        self.join.excuse_until(now());
        // A signal's sample outlives its record.
        if self.clock.signals.is_none() || self.settings.monitors || self.settings.alloc_interval.is_some() {
            out.push(Event::Lost(Loss::AgentRing, dropped - self.dropped).now());
        }
        self.dropped = dropped;
    }

    /// Returns a time before which no record can still come, if the ring was emptied.
    pub(super) fn read_records(&mut self, out: &mut Vec<Timed>) -> Option<u64> {
        // Records are read first, so that the sample of each is in its ring by the time that is read.
        let start = now();
        let Records { mut ready, signalled, settlements, unheld } = self.read_ring();
        let is_emptied = self.ring.is_empty();
        self.read_signals(out);
        self.count_drops(out);
        for (time, record) in signalled {
            self.clock.observe(time, &record);
            self.join.add_record(time, record, &mut ready);
        }
        self.join.expire(if self.has_stopped { u64::MAX } else { start.saturating_sub(PATIENCE) }, &mut ready);
        for (time, sample) in ready {
            self.names.add_sample(Event::Sample(Box::new(sample)).at(time), out);
        }
        self.names.add_settlements(settlements, out);
        if unheld > 0 {
            out.push(Event::Lost(Loss::AgentRing, unheld).now());
        }
        is_emptied.then_some(start)
    }
}
