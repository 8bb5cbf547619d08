//! The agent as a source: its ring and its messages, from the connection to the last name.

mod clock;
mod echoes;
mod names;
mod outside;
mod records;
#[cfg(test)]
mod tests;
mod tokens;

use std::fs::File;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use stackweave_wire::beacon::Beacon;
use stackweave_wire::control::{Notice, Purpose, Request, Settings, VmHints};
use stackweave_wire::memfd;
use stackweave_wire::ring::{self, Reader, Ring};

use self::clock::Clock;
pub(crate) use self::clock::{ClockPlan, walker_note};
use self::names::Names;
pub(crate) use self::outside::Share;
use self::tokens::Tokens;
use super::join::Join;
use super::link::{self, Link};
use super::pace::Pace;
use super::tids::Tids;
use super::{Event, Probe, Signals, Source, Timed};
use crate::advice::{Advice, refuse};
use crate::target::{MILLISECOND, Process, SECOND, now};

const RING_SIZE: usize = 4 << 20;
const CONNECT_WAIT: Duration = Duration::from_secs(3);
/// How long a sample waits for its record, or for its methods' names.
const PATIENCE: u64 = SECOND;
/// Finding the live objects takes a collection.
const LIVE_PATIENCE: u64 = 30 * SECOND;

#[derive(Clone, Copy, Debug, Default)]
pub struct AgentProbes {
    pub cpu: Probe,
    pub allocations: Probe,
    pub monitors: Probe,
}

/// Reads from outside what the handler needs to know of the VM. It is asked until it can.
type Hints = Box<dyn FnMut() -> Option<VmHints> + Send>;

/// In the order in which they come. None waits, since the other sources share its thread.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Recording,
    /// The agent has been told to stop, and has until the deadline for its last records.
    Stopping(u64),
    /// It has until the deadline for their names.
    Naming(u64),
    Closed,
}

pub struct AgentSource {
    process: Process,
    beacon: Beacon,
    stage: Stage,
    /// `None` once it is closed.
    link: Option<Link>,
    ring: Reader,
    settings: Settings,
    probes: AgentProbes,
    clock: Clock,
    /// What the samples of the agent's own timers are to stand for, where that is not the timers' period.
    wanted_period: Option<u64>,
    hints: Option<(Hints, u64)>,
    started: u64,
    clock_offset: i64,
    tids: Tids,
    join: Join,
    names: Names,
    tokens: Tokens,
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
            beacon,
            stage: Stage::Recording,
            link: Some(Link::connect(process, beacon, Purpose::Record(settings.clone()), &file, CONNECT_WAIT)?),
            ring,
            hints: settings.signals.then_some((hints, 0)),
            settings,
            probes,
            clock: Clock::default(),
            wanted_period: None,
            started: now(),
            clock_offset: process.clock_offset() - Process::current().clock_offset(),
            tids: Tids::new(process),
            join: Join::default(),
            names: Names::default(),
            tokens: Tokens::default(),
            dropped: 0,
            pace: Pace::new(RING_SIZE, now()),
            is_exiting: false,
            has_stopped: false,
        })
    }

    /// Starts perf's clock on the JVM.
    pub(crate) fn open_clock(&mut self, plan: ClockPlan) -> Result<()> {
        self.clock = Clock::open(plan, self.ring.signal())?;
        Ok(())
    }

    /// Makes a sample of the agent's own timers stand for this period.
    pub(crate) fn rely_on_timers(&mut self, wanted_period: u64) -> Result<()> {
        if self.ring.signal().is_none() {
            refuse!(
                "the JVM's own code uses both SIGWINCH and SIGURG, and the agent's timers need one of them",
                "allow perf events, with which stacks are walked from outside; `stackweave doctor` tells how"
            );
        }
        self.wanted_period = Some(wanted_period);
        Ok(())
    }

    /// Lets a JVM that waits at its start go on. Without `signals`, the agent's records stand alone.
    pub fn proceed(&mut self, signals: Option<Signals>) {
        if let Some(mut signals) = signals {
            signals.use_signal(self.ring.signal());
            self.clock = Clock::of_signals(Some(signals));
        }
        self.send(&Request::Proceed);
    }

    /// Tells whether there was room.
    fn send(&self, request: &Request) -> bool {
        self.link.as_ref().is_some_and(|link| link.send(request))
    }

    fn is_cut_off(&self) -> bool {
        self.link.as_ref().is_none_or(|link| link.is_closed)
    }

    fn read_notices(&mut self, out: &mut Vec<Timed>) {
        let pid = self.process.0;
        for _ in 0..10_000 {
            match self.link.as_mut().and_then(Link::receive) {
                None => break,
                Some(Notice::ThreadStart { tid, name }) => {
                    let Some(tid) = self.tids.outer(tid) else { continue };
                    if let Some(signals) = &mut self.clock.signals {
                        signals.add(tid);
                    }
                    out.push(Event::ThreadName { pid, tid, name }.now());
                }
                Some(Notice::Methods(names)) => self.names.learn(pid, names, out),
                Some(Notice::Warning(cause) | Notice::Failed(cause)) => {
                    out.push(Event::Note(Advice::fact(format!("the agent says: {cause}"))).now())
                }
                Some(Notice::Exiting) => self.is_exiting = true,
                Some(Notice::Stopped) => self.has_stopped = true,
                Some(Notice::Accepted { .. } | Notice::Busy) => {}
            }
        }
    }

    /// Returns what [`Self::read_records`] does.
    fn pass(&mut self, out: &mut Vec<Timed>) -> Option<u64> {
        self.tids.allow_search();
        self.read_notices(out);
        self.tids.allow_search();
        let complete_until = self.read_records(out);
        if let Some(link) = &self.link {
            self.names.ask(link);
        }
        let overdue = if self.is_cut_off() { u64::MAX } else { now().saturating_sub(PATIENCE) };
        self.names.release(self.process.0, overdue, out);
        complete_until
    }

    fn send_hints(&mut self) {
        let Some((read, next_try)) = self.hints.as_mut().filter(|(_, next_try)| now() >= *next_try) else { return };
        *next_try = now() + (now() - self.started).max(MILLISECOND);
        if read().is_some_and(|hints| self.send(&Request::Hints(hints))) {
            self.hints = None;
        }
    }

    fn watch_signal(&mut self, complete_until: Option<u64>, out: &mut Vec<Timed>) {
        if self.ring.signal().is_none() {
            if self.wanted_period.take().is_some() {
                let cause = "sampling stopped, since the JVM's own code took over both SIGWINCH and SIGURG";
                out.push(Event::Note(Advice::new(cause, "allow perf events; `stackweave doctor` tells how")).now());
            }
            return self.clock.leave_to_walker("the JVM's own code took over the agent's signal", out);
        }
        if complete_until.is_some_and(|time| self.join.most_unanswered(time) >= self.clock.max_unanswered()) {
            self.clock
                .leave_to_walker("the agent's signal was blocked or taken over, or found no room on a stack", out);
        } else {
            self.clock.watch_threads(out);
        }
    }

    /// The connection has closed with no word of an exit.
    fn outlive_agent(&mut self, out: &mut Vec<Timed>) {
        if !self.process.mappings().is_ok_and(|mappings| !mappings.is_empty()) {
            return self.clock.stop(out);
        }
        let reason = if link::beacon(self.process) == Some(self.beacon) {
            self.clock.leave_to_walker("the agent's connection was closed", out);
            "closed its agent's connection"
        } else {
            self.clock.follow_exec(out);
            "called exec"
        };
        if self.wanted_period.is_some() || self.settings.monitors || self.settings.alloc_interval.is_some() {
            let cause = format!("the JVM {} {reason}, which ended the agent's samples", self.process.0);
            out.push(Event::Note(Advice::fact(cause)).now());
        }
    }

    fn begin_stop(&mut self) {
        if self.stage == Stage::Recording {
            self.send(&Request::Stop);
            self.stage = Stage::Stopping(now() + if self.settings.live { LIVE_PATIENCE } else { PATIENCE });
        }
    }

    fn count_waits(&mut self, out: &mut Vec<Timed>) {
        // Otherwise some may have ended long ago.
        if !self.ring.has_unsent() {
            let mut settlements = Vec::new();
            self.tokens.count_waits(now(), &mut settlements);
            self.names.add_settlements(settlements, out);
        }
    }

    fn close(&mut self, out: &mut Vec<Timed>) {
        self.names.release(self.process.0, u64::MAX, out);
        self.tokens.release_all(out);
        self.clock.signals = None;
        if let Some(link) = self.link.take().filter(|link| self.is_exiting || !link.is_closed) {
            out.push(Event::Keep(Box::new(link)).now());
        }
        self.stage = Stage::Closed;
    }
}

impl Source for AgentSource {
    fn drain(&mut self, out: &mut Vec<Timed>) {
        let start = now();
        if self.stage == Stage::Recording {
            self.send_hints();
            let complete_until = self.pass(out);
            if self.is_exiting {
                self.wind_down(out);
            } else if self.is_cut_off() {
                self.outlive_agent(out);
                self.begin_stop();
            } else {
                self.watch_signal(complete_until, out);
            }
        }
        if let Stage::Stopping(deadline) = self.stage {
            self.pass(out);
            if self.has_stopped || self.is_cut_off() || now() >= deadline {
                self.has_stopped = true;
                self.pass(out);
                self.count_waits(out);
                self.stage = Stage::Naming(now() + PATIENCE);
            }
        }
        if let Stage::Naming(deadline) = self.stage {
            self.pass(out);
            if self.names.is_empty() || now() >= deadline {
                self.close(out);
            }
        }
        self.clock.drain(start, out);
    }

    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        self.link.iter().map(Link::waker).chain(self.clock.wakers()).collect()
    }

    fn patience(&self) -> u64 {
        self.pace.patience().min(self.clock.patience())
    }

    fn is_watchful(&self) -> bool {
        self.clock.is_watchful()
    }

    fn flush(&mut self, out: &mut Vec<Timed>) {
        self.drain(out);
        if self.stage == Stage::Recording {
            self.count_waits(out);
        }
    }

    fn wind_down(&mut self, out: &mut Vec<Timed>) -> bool {
        if self.stage == Stage::Recording {
            self.pass(out);
        }
        self.clock.stop(out);
        self.begin_stop();
        self.stage != Stage::Closed
    }

    fn finish(&mut self, out: &mut Vec<Timed>) {
        while self.wind_down(out) {
            self.drain(out);
            if let Some(link) = &self.link {
                link.wait(Duration::from_millis(10));
            }
        }
    }

    fn is_done(&self) -> bool {
        self.stage == Stage::Closed && !self.clock.goes_on_alone()
    }
}
