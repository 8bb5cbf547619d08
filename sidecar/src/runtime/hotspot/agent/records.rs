//! From the records in the agent's ring to samples, joined with the kernel's where there are two.

use std::fs::File;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use stackweave_wire::control::Settings;
use stackweave_wire::memfd;
use stackweave_wire::record::{self, Record};
use stackweave_wire::ring::{self, Reader, Ring};

use super::clock::Clock;
use super::fill_rate::FillRate;
use super::join::Join;
use super::naming::Naming;
use super::tids::Tids;
use super::tokens::Tokens;
use super::trace::{AgentSample, AgentTrace, Provenance, SharedKnowledge};
use crate::core::model::{Arch, Probe, Registers, Sample, Snapshot, Timestamp, TracedFrame, UserStack};
use crate::core::process::Process;
use crate::core::source::period::samples_in;
use crate::core::source::{Event, Loss, Timed};

const RING_SIZE: usize = 4 << 20;
const MAX_CLASS_NAME: usize = 1024;

#[derive(Clone, Copy, Debug, Default)]
pub struct AgentProbes {
    pub cpu: Probe,
    pub allocations: Probe,
    pub monitors: Probe,
}

/// What one reading of the ring gave.
#[derive(Default)]
struct Reading {
    ready: Vec<AgentSample>,
    /// These count only with a sample of the kernel's.
    signalled: Vec<AgentSample>,
    settlements: Vec<Timed>,
    /// Samples for which there was no token.
    unheld: u64,
}

pub struct Records {
    process: Process,
    pub jvm: SharedKnowledge,
    pub settings: Settings,
    probes: AgentProbes,
    pub ring: Reader,
    pub started: Timestamp,
    /// Nanoseconds by which the JVM's clock is ahead of ours.
    clock_offset: i64,
    /// What the samples of the agent's own timers are to stand for, where that is not the timers' period.
    pub wanted_period: Option<Duration>,
    /// Whether the walker is known to take over each stack that was copied whole. Those need no names from the agent.
    pub has_walker: bool,
    pub tids: Tids,
    pub join: Join,
    pub naming: Naming,
    tokens: Tokens,
    dropped: u64,
    pub fill_rate: FillRate,
}

/// The JVM cannot shrink it under our mapping.
pub fn make_ring() -> Result<(File, Reader)> {
    let file = memfd::create("stackweave-ring")?;
    file.set_len((ring::HEADER + RING_SIZE) as u64)?;
    fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL))?;
    let ring = Ring::new(memmap2::MmapRaw::map_raw(&file)?).context("the ring has a wrong size")?;
    Ok((file, Reader::new(ring)))
}

impl Records {
    pub fn new(process: Process, ring: Reader, settings: Settings, probes: AgentProbes) -> Self {
        let jvm = SharedKnowledge::default();
        Self {
            process,
            has_walker: !settings.signals,
            settings,
            probes,
            ring,
            started: Timestamp::now(),
            clock_offset: process.clock_offset(),
            wanted_period: None,
            tids: Tids::new(process),
            join: Join::new(jvm.clone()),
            naming: Naming::new(jvm.clone()),
            jvm,
            tokens: Tokens::default(),
            dropped: 0,
            fill_rate: FillRate::new(RING_SIZE, Timestamp::now()),
        }
    }

    /// Whether the agent samples anything that no signal causes.
    pub fn has_own_events(&self) -> bool {
        self.settings.monitors || self.settings.alloc_interval.is_some()
    }

    fn sample(&mut self, record: &Record<'_>, time: Timestamp) -> Option<AgentSample> {
        let header = record.header;
        let probe = match header.kind {
            record::SIGNAL => self.probes.cpu,
            record::ALLOCATION if self.settings.alloc_interval.is_some() => self.probes.allocations,
            record::MONITOR if self.settings.monitors => self.probes.monitors,
            _ => return None,
        };
        let tid = self.tids.outer(header.tid).unwrap_or(0);
        let weight = header.weight.min(1 << 40);
        let mut sample = Sample { probe, pid: self.process.0, tid, weight, ..Sample::default() };
        let mut trace = AgentTrace { flags: header.flags, ..AgentTrace::empty(&self.jvm, Provenance::Agent) };
        // Frames that are trusted stay, in case the walker fails.
        let is_only_copy = header.flags & (record::WHOLE_STACK | record::TRUSTED) == record::WHOLE_STACK;
        let is_for_walker = is_only_copy && self.has_walker && !self.settings.always_copy;
        if !is_for_walker {
            trace
                .frames
                .extend(record.frames().map(|frame| TracedFrame { function: frame.method, position: frame.bci }));
        }
        if header.kind == record::SIGNAL {
            let asked = if header.flags & record::HAS_ANSWERS != 0 { header.token as usize } else { 0 };
            let (answers, stack) = record.bytes.split_at_checked(asked)?;
            let mut snapshot = Snapshot::new(Registers::of(Arch::HOST, header.registers), stack.to_vec());
            snapshot.answers.extend(answers);
            sample.user = UserStack::Copied(snapshot);
            if let (Some(period), Some(wanted)) = (self.settings.timer_period, self.wanted_period) {
                sample.weight = samples_in(Duration::from_nanos(weight.saturating_mul(period)), wanted);
            }
        } else {
            let class = &record.bytes[..record.bytes.len().min(MAX_CLASS_NAME)];
            trace.is_wait = header.kind == record::MONITOR;
            trace.class = Some(String::from_utf8_lossy(class).into_owned());
        }
        Some(AgentSample { time, sample, trace })
    }

    fn take(&mut self, record: &Record<'_>, clock: &Clock, reading: &mut Reading) {
        let header = &record.header;
        let time = Timestamp::from_nanos(header.time.wrapping_add_signed(self.clock_offset.wrapping_neg()));
        let time = time.clamp(self.started, Timestamp::now());
        if matches!(header.kind, record::SETTLED | record::RELEASED) {
            return self.tokens.close(record, time, &mut reading.settlements);
        }
        let Some(mut taken) = self.sample(record, time) else { return };
        if header.kind == record::SIGNAL {
            if clock.samples_thread(taken.sample.tid) {
                return reading.signalled.push(taken);
            }
            if clock.goes_on_alone() {
                // A last signal from before the walker took over.
                return;
            }
        } else if header.token != 0 {
            taken.sample.token = self.tokens.hold(header, taken.sample.weight, time);
            if taken.sample.token.is_none() {
                reading.unheld += 1;
                return;
            }
        }
        reading.ready.push(taken);
    }

    /// Empties the ring, as far as its writers let it.
    fn read_ring(&mut self, clock: &Clock) -> Reading {
        let mut reading = Reading::default();
        let mut payload = Vec::new();
        let mut bytes = 0;
        while bytes < 2 * RING_SIZE && self.ring.pop(&mut payload) == Ok(true) {
            bytes += payload.len() + 16;
            if let Some(record) = Record::parse(&payload) {
                self.take(&record, clock, &mut reading);
            }
        }
        self.fill_rate.observe(bytes, Timestamp::now());
        reading
    }

    fn read_signals(&mut self, clock: &mut Clock, out: &mut Vec<Timed>) {
        let Some(signals) = clock.signals_mut() else { return };
        let first = out.len();
        signals.drain(out, |time, sample| self.join.add_sample(time, Sample { probe: self.probes.cpu, ..sample }));
        for timed in &out[first..] {
            match timed.event {
                Event::Fork { pid, .. } if pid != self.process.0 => clock.observe_child(),
                Event::Fork { tid, .. } => {
                    self.tids.learn(tid);
                    self.join.forget(tid);
                }
                _ => {}
            }
        }
    }

    fn count_drops(&mut self, has_signals: bool, out: &mut Vec<Timed>) {
        let dropped = self.ring.dropped().clamp(self.dropped, self.dropped + (1 << 20));
        if dropped == self.dropped {
            return;
        }
        self.join.excuse_until(Timestamp::now());
        // A signal's sample outlives its record.
        if !has_signals || self.has_own_events() {
            out.push(Event::Lost { loss: Loss::AgentRing, count: dropped - self.dropped }.now());
        }
        self.dropped = dropped;
    }

    /// Samples from before `expiry` wait for their records no longer. Returns a time before which no record can still
    /// come, if the ring was emptied.
    pub fn read(&mut self, clock: &mut Clock, expiry: Timestamp, out: &mut Vec<Timed>) -> Option<Timestamp> {
        // Records are read first, so that the sample of each is in its ring by the time that is read.
        let start = Timestamp::now();
        let Reading { mut ready, signalled, settlements, unheld } = self.read_ring(clock);
        let is_emptied = self.ring.is_empty();
        self.read_signals(clock, out);
        self.count_drops(clock.signals_mut().is_some(), out);
        for record in signalled {
            clock.observe_signal(record.time, &record.sample);
            self.join.add_record(record, &mut ready);
        }
        self.join.expire(expiry, &mut ready);
        for sample in ready {
            self.naming.add_sample(sample, out);
        }
        self.naming.add_settlements(settlements, out);
        if unheld > 0 {
            out.push(Event::Lost { loss: Loss::AgentRing, count: unheld }.now());
        }
        is_emptied.then_some(start)
    }

    /// Counts the waits for monitors that are still going on.
    pub fn count_waits(&mut self, out: &mut Vec<Timed>) {
        // Otherwise some may have ended long ago.
        if !self.ring.has_unsent() {
            let mut settlements = Vec::new();
            self.tokens.count_waits(Timestamp::now(), &mut settlements);
            self.naming.add_settlements(settlements, out);
        }
    }

    pub fn close(&mut self, out: &mut Vec<Timed>) {
        self.naming.release(Timestamp::NEVER, out);
        self.tokens.release_all(out);
    }
}
