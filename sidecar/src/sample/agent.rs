//! The agent as a source: its ring, its names, and the events that signal it.

use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use rustc_hash::{FxHashMap, FxHashSet};
use stackweave_wire::beacon::Beacon;
use stackweave_wire::control::{Notice, Purpose, Request, Settings, VmHints};
use stackweave_wire::memfd;
use stackweave_wire::record::{self, Record};
use stackweave_wire::ring::{self, Reader, Ring};

use super::join::Join;
use super::link::Link;
use super::pace::Pace;
use super::tids::Tids;
use super::{AgentPart, Event, Loss, Probe, Sample, Signals, Source, Timed, Token};
use crate::advice::Advice;
use crate::target::{MILLISECOND, Process, SECOND, now};
use crate::unwind::x86_64::Registers;

const RING_SIZE: usize = 4 << 20;
const CONNECT_WAIT: Duration = Duration::from_secs(3);
/// How long a sample waits for its record, or for its methods' names.
const PATIENCE: u64 = SECOND;
const IDS_IN_A_REQUEST: usize = 2000;
const MAX_NAMED: usize = 200_000;
const MAX_WAITING: usize = 20_000;
const MAX_TOKENS: usize = 4 << 20;

#[derive(Clone, Copy, Debug, Default)]
pub struct AgentProbes {
    pub cpu: Probe,
    pub allocations: Probe,
    pub monitors: Probe,
}

/// Reads from outside what the handler needs to know of the VM. It is asked until it can.
type Hints = Box<dyn FnMut() -> Option<VmHints> + Send>;

pub struct AgentSource {
    process: Process,
    /// `None` once it has finished.
    link: Option<Link>,
    ring: Reader,
    settings: Settings,
    probes: AgentProbes,
    signals: Option<Signals>,
    hints: Option<(Hints, u64)>,
    started: u64,
    clock_offset: i64,
    tids: Tids,
    join: Join,
    /// Samples whose methods are being named, and what settles any sample after those. The oldest is first.
    waiting: VecDeque<Timed>,
    named: FxHashSet<u64>,
    asked: FxHashSet<u64>,
    to_ask: Vec<u64>,
    /// By the agent's number: ours, and for a monitor the time up to which its wait has been counted.
    tokens: FxHashMap<u64, (Token, Option<u64>)>,
    dropped: u64,
    pace: Pace,
    is_exiting: bool,
    has_stopped: bool,
}

/// The JVM cannot shrink it under our mapping.
fn make_ring() -> Result<(File, Reader)> {
    let file = memfd::create("stackweave-ring")?;
    file.set_len((ring::HEADER + RING_SIZE) as u64)?;
    fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL))?;
    let ring = Ring::new(memmap2::MmapRaw::map_raw(&file)?).context("the ring has a wrong size")?;
    Ok((file, Reader::new(ring)))
}

impl AgentSource {
    pub fn connect(
        process: Process,
        beacon: Beacon,
        settings: Settings,
        probes: AgentProbes,
        hints: Hints,
    ) -> Result<Self> {
        let (file, ring) = make_ring()?;
        Ok(Self {
            process,
            link: Some(Link::connect(process, beacon, Purpose::Record(settings.clone()), &file, CONNECT_WAIT)?),
            ring,
            hints: settings.signals.then_some((hints, 0)),
            settings,
            probes,
            signals: None,
            started: now(),
            clock_offset: process.clock_offset() - Process::current().clock_offset(),
            tids: Tids::new(process),
            join: Join::default(),
            waiting: VecDeque::new(),
            named: FxHashSet::default(),
            asked: FxHashSet::default(),
            to_ask: Vec::new(),
            tokens: FxHashMap::default(),
            dropped: 0,
            pace: Pace::new(RING_SIZE, now()),
            is_exiting: false,
            has_stopped: false,
        })
    }

    /// Lets a JVM that waits at its start go on. Without `signals`, the agent's records stand alone.
    pub fn proceed(&mut self, signals: Option<Signals>) {
        self.signals = signals;
        self.link.iter().for_each(|link| _ = link.send(&Request::Proceed));
    }

    fn read_notices(&mut self, out: &mut Vec<Timed>) {
        let pid = self.process.0;
        for _ in 0..10_000 {
            match self.link.as_mut().and_then(Link::receive) {
                None => break,
                Some(Notice::ThreadStart { tid, name }) => {
                    let Some(tid) = self.tids.outer(tid) else { continue };
                    self.signals.iter_mut().filter(|_| !self.has_stopped).for_each(|signals| signals.add(tid));
                    out.push(Event::ThreadName { pid, tid, name }.now());
                }
                Some(Notice::Methods(mut names)) => {
                    names.retain(|(id, _)| self.asked.remove(id));
                    self.named.extend(names.iter().map(|(id, _)| id));
                    // Before every sample that has waited for them.
                    out.push(Event::Methods { pid, names: Some(names) }.at(1));
                }
                Some(Notice::Warning(cause) | Notice::Failed(cause)) => {
                    out.push(Event::Note(Advice::fact(format!("the agent says: {cause}"))).now())
                }
                Some(Notice::Exiting) => self.is_exiting = true,
                Some(Notice::Stopped) => self.has_stopped = true,
                Some(Notice::Accepted { .. } | Notice::Busy) => {}
            }
        }
    }

    fn sample(&mut self, record: &Record<'_>, time: u64) -> Option<Sample> {
        let header = record.header;
        // The walker takes over a stack that was copied whole, and it needs no names from the agent.
        let is_walked = header.flags & record::WHOLE_STACK != 0 && self.hints.is_none() && !self.settings.always_copy;
        let frames = record.frames().filter(|_| !is_walked).map(|frame| (frame.method, frame.bci)).collect();
        let mut part = AgentPart { frames, flags: header.flags, ..AgentPart::default() };
        let mut sample = Sample {
            pid: self.process.0,
            tid: self.tids.outer(header.tid).unwrap_or(0),
            weight: header.weight.min(1 << 40),
            ..Sample::default()
        };
        match header.kind {
            record::SIGNAL => {
                (sample.probe, sample.registers, sample.stack) =
                    (self.probes.cpu, Some(Registers::all(header.registers)), record.bytes.to_vec())
            }
            record::ALLOCATION if self.settings.alloc_interval.is_some() => sample.probe = self.probes.allocations,
            record::MONITOR if self.settings.monitors => sample.probe = self.probes.monitors,
            _ => return None,
        }
        if header.kind != record::SIGNAL {
            part.class = Some(String::from_utf8_lossy(&record.bytes[..record.bytes.len().min(1024)]).into_owned());
            sample.token = (header.token != 0 && self.tokens.len() < MAX_TOKENS).then(Token::fresh);
            self.tokens.extend(
                sample.token.map(|token| (header.token, (token, (header.kind == record::MONITOR).then_some(time)))),
            );
        }
        Some(Sample { agent: Some(part), ..sample })
    }

    fn read_records(&mut self, out: &mut Vec<Timed>) {
        let (mut payload, mut signalled, mut ready, mut read) = (Vec::new(), Vec::new(), Vec::new(), 0);
        let mut settlements = Vec::new();
        // Records are read first, so that the sample of each is in its ring by the time that is read.
        while read < 2 * RING_SIZE && self.ring.pop(&mut payload) == Ok(true) {
            read += payload.len() + 16;
            let Some(record) = Record::parse(&payload) else { continue };
            let time =
                record.header.time.wrapping_add_signed(self.clock_offset.wrapping_neg()).clamp(self.started, now());
            if record.header.kind == record::SETTLED {
                for number in record.bytes.as_chunks().0 {
                    let Some((token, since)) = self.tokens.remove(&u64::from_ne_bytes(*number)) else { continue };
                    settlements.extend(
                        [Event::Settle(token, since.map(|since| time.saturating_sub(since))), Event::Release(token)]
                            .map(|event| event.at(time)),
                    );
                }
            } else if let Some(sample) = self.sample(&record, time) {
                let has_twin = sample.registers.is_some()
                    && self.signals.as_ref().is_some_and(|signals| signals.is_twin(sample.tid));
                if has_twin { &mut signalled } else { &mut ready }.push((time, sample));
            }
        }
        self.pace.observe(read, now());
        if let Some(signals) = &mut self.signals {
            let first = out.len();
            signals.drain(out, |time, sample| self.join.add_sample(time, Sample { probe: self.probes.cpu, ..sample }));
            for timed in &out[first..] {
                if let Event::Fork { tid, .. } = timed.event {
                    self.tids.learn(tid);
                }
            }
        }
        signalled.into_iter().for_each(|(time, record)| self.join.add_record(time, record, &mut ready));
        self.join.expire(if self.has_stopped { u64::MAX } else { now().saturating_sub(PATIENCE) }, &mut ready);
        for (time, sample) in ready {
            let (asked, mut is_named) = (&mut self.asked, true);
            for (id, _) in sample.agent.iter().flat_map(|part| &part.frames).filter(|(id, _)| !self.named.contains(id))
            {
                is_named = false;
                self.to_ask.extend((asked.len() < MAX_NAMED && asked.insert(*id)).then_some(id));
            }
            let timed = Event::Sample(Box::new(sample)).at(time);
            if is_named { out.push(timed) } else { self.waiting.push_back(timed) }
        }
        self.waiting.extend(settlements);
        let dropped = self.ring.dropped().clamp(self.dropped, self.dropped + (1 << 20));
        // A signal's sample outlives its record.
        let has_only_twins =
            self.signals.is_some() && !self.settings.monitors && self.settings.alloc_interval.is_none();
        if dropped > self.dropped && !has_only_twins {
            out.push(Event::Lost(Loss::AgentRing, dropped - self.dropped).now());
        }
        self.dropped = dropped;
    }

    fn name_methods(&mut self, out: &mut Vec<Timed>) {
        let Some(link) = &self.link else { return };
        while let ids @ [_, ..] = &self.to_ask[..self.to_ask.len().min(IDS_IN_A_REQUEST)]
            && link.send(&Request::Name(ids.to_vec()))
        {
            self.to_ask.drain(..ids.len());
        }
        let overdue = if link.is_closed { u64::MAX } else { now().saturating_sub(PATIENCE) };
        while let Some(Timed { time, event }) = self.waiting.front() {
            let part = if let Event::Sample(sample) = event { sample.agent.as_ref() } else { None };
            let is_named = part.iter().flat_map(|part| &part.frames).all(|(id, _)| self.named.contains(id));
            if !is_named && *time > overdue && self.waiting.len() < MAX_WAITING {
                return;
            }
            out.extend(self.waiting.pop_front());
        }
        if self.named.len() > MAX_NAMED {
            self.named.clear();
            out.push(Event::Methods { pid: self.process.0, names: None }.now());
        }
    }

    fn pass(&mut self, out: &mut Vec<Timed>) {
        self.tids.allow_search();
        self.read_notices(out);
        self.tids.allow_search();
        self.read_records(out);
        self.name_methods(out);
    }

    fn pass_until(&mut self, limit: u64, out: &mut Vec<Timed>, done: impl Fn(&Self) -> bool) {
        let deadline = now() + limit;
        while !done(self) && now() < deadline && self.link.as_ref().is_some_and(|link| !link.is_closed) {
            self.link.iter().for_each(|link| _ = link.wait(Duration::from_millis(10)));
            self.pass(out);
        }
    }
}

impl Source for AgentSource {
    fn drain(&mut self, out: &mut Vec<Timed>) {
        let Some(link) = &self.link else { return };
        if let Some((read, next_try)) = self.hints.as_mut().filter(|(_, next_try)| now() >= *next_try) {
            *next_try = now() + (now() - self.started).max(MILLISECOND);
            if read().is_some_and(|hints| link.send(&Request::Hints(hints))) {
                self.hints = None;
            }
        }
        self.pass(out);
        if self.is_exiting || self.link.as_ref().is_some_and(|link| link.is_closed) {
            self.finish(out);
        }
    }

    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        self.link.iter().map(Link::waker).chain(self.signals.iter().map(Signals::waker)).collect()
    }

    fn patience(&self) -> u64 {
        self.pace.patience().min(self.signals.as_ref().map_or(u64::MAX, Signals::patience))
    }

    fn flush(&mut self, out: &mut Vec<Timed>) {
        self.drain(out);
        let time = now();
        for (token, since) in self.tokens.values_mut().filter_map(|(token, since)| Some((token, since.as_mut()?))) {
            let settle = Event::Settle(*token, Some(time.saturating_sub(std::mem::replace(since, time)))).at(time);
            if self.waiting.is_empty() { out.push(settle) } else { self.waiting.push_back(settle) }
        }
    }

    fn finish(&mut self, out: &mut Vec<Timed>) {
        let Some(link) = &self.link else { return };
        out.extend(self.signals.as_mut().and_then(Signals::disable).map(|note| Event::Note(note).now()));
        link.send(&Request::Stop);
        // Finding the live objects takes a collection.
        self.pass_until(if self.settings.live { 30 * SECOND } else { PATIENCE }, out, |this| this.has_stopped);
        self.has_stopped = true;
        self.pass(out);
        self.pass_until(PATIENCE, out, |this| this.waiting.is_empty());
        out.extend(self.waiting.drain(..));
        out.extend(self.link.take().map(|link| Event::Keep(Box::new(link)).now()));
        self.flush(out);
        out.extend(self.tokens.drain().map(|(_, (token, _))| Event::Release(token).now()));
        self.signals = None;
    }

    fn is_done(&self) -> bool {
        self.link.is_none()
    }
}
