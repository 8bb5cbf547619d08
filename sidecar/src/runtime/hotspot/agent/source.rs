//! The life of a connection to an agent. It never waits, since the other sources share its thread.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::Result;
use stackweave_wire::beacon::Beacon;
use stackweave_wire::control::{Notice, Purpose, Request, Settings, Supplement, VmHints};

use super::clock::{Clock, ClockPlan};
use super::link::{self, Link};
use super::records::{AgentProbes, Records, make_ring};
use super::trace::Manner;
use crate::core::advice::{Advice, refuse};
use crate::core::model::{Ask, Timestamp};
use crate::core::process::Process;
use crate::core::source::{Event, Pace, Signals, Source, Timed};

const CONNECT_WAIT: Duration = Duration::from_secs(3);
/// How long a sample waits for its record, and at the end for its methods' names.
const ANSWER_WAIT: Duration = Duration::from_secs(1);
/// The agent's thread may get little of a CPU, and is asked for thousands of names at first.
const NAME_WAIT: Duration = Duration::from_secs(10);
/// Finding the live objects takes a collection.
const LIVE_WAIT: Duration = Duration::from_secs(30);
const MAX_NOTICES: usize = 10_000;

/// Reads from outside what the handler needs to know of the VM. It is asked until it can.
pub type HintReader = Box<dyn FnMut() -> Option<VmHints> + Send>;

/// The same for what is to be copied with a stack. That is nothing for a JDK without virtual threads.
pub type AskReader = Box<dyn FnMut() -> Option<Ask> + Send>;

/// In the order in which they come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Recording,
    /// The agent has been told to stop, and has time for its last records.
    Stopping {
        deadline: Timestamp,
    },
    /// It has time for their names.
    Naming {
        deadline: Timestamp,
    },
    Closed,
}

pub struct AgentSource {
    process: Process,
    beacon: Beacon,
    phase: Phase,
    /// `None` once it is closed.
    link: Option<Link>,
    records: Records,
    clock: Clock,
    read_hints: HintReader,
    /// `None` once the ask has been sent.
    read_ask: Option<AskReader>,
    next_hints: Timestamp,
    /// What the agent has said.
    is_exiting: bool,
    has_stopped: bool,
}

impl AgentSource {
    pub fn connect(
        process: Process,
        beacon: Beacon,
        settings: Settings,
        probes: AgentProbes,
        read_hints: HintReader,
    ) -> Result<Self> {
        let (file, ring) = make_ring()?;
        let link = Link::connect(process, beacon, Purpose::Record(settings.clone()), &file, CONNECT_WAIT)?;
        log::info!("the agent in the JVM {} has taken {settings:?}", process.0);
        Ok(Self {
            process,
            beacon,
            phase: Phase::Recording,
            link: Some(link),
            records: Records::new(process, ring, settings, probes),
            clock: Clock::default(),
            read_hints,
            read_ask: None,
            next_hints: Timestamp::BOOT,
            is_exiting: false,
            has_stopped: false,
        })
    }

    pub fn set_manner(&mut self, manner: Manner) {
        self.records.jvm.set_manner(manner);
    }

    pub fn ask_by(&mut self, read_ask: AskReader) {
        self.read_ask = Some(read_ask);
        self.send_hints();
    }

    /// Starts perf's clock on the JVM.
    pub fn open_clock(&mut self, plan: ClockPlan) -> Result<()> {
        self.clock =
            Clock::open(ClockPlan { knowledge: self.records.jvm.clone(), ..plan }, self.records.ring.signal())?;
        Ok(())
    }

    /// Takes a clock that is open already. Nothing takes over from it.
    pub fn adopt_signals(&mut self, mut signals: Signals) {
        signals.use_signal(self.records.ring.signal());
        self.clock = Clock::of_signals(signals);
    }

    /// Makes a sample of the agent's own timers stand for this period.
    pub fn rely_on_timers(&mut self, wanted_period: Duration) -> Result<()> {
        if self.records.ring.signal().is_none() {
            refuse!(
                "the JVM's own code uses both SIGWINCH and SIGURG, and the agent's timers need one of them",
                "allow perf events, with which stacks are walked from outside; `stackweave doctor` tells how"
            );
        }
        self.records.wanted_period = Some(wanted_period);
        Ok(())
    }

    /// Lets a JVM that waits at its start go on.
    pub fn proceed(&self) {
        self.send(&Request::Proceed);
    }

    fn enter(&mut self, phase: Phase) {
        log::debug!("the agent in the JVM {} is now {phase:?}", self.process.0);
        self.phase = phase;
    }

    /// Tells whether there was room.
    fn send(&self, request: &Request) -> bool {
        self.link.as_ref().is_some_and(|link| link.send(request))
    }

    fn is_cut_off(&self) -> bool {
        self.link.as_ref().is_none_or(|link| link.is_closed)
    }

    fn read_notices(&mut self, out: &mut Vec<Timed>) {
        for _ in 0..MAX_NOTICES {
            let Some(link) = &mut self.link else { break };
            let notice = link.receive();
            for supplement in link.supplements.drain(..) {
                self.records.naming.learn_details(supplement);
            }
            let Some(notice) = notice else { break };
            match notice {
                Notice::ThreadStart { tid, name } => {
                    let Some(tid) = self.records.tids.outer(tid) else { continue };
                    if let Some(signals) = self.clock.signals_mut() {
                        signals.add(tid);
                    }
                    out.push(Event::ThreadName { pid: self.process.0, tid, name }.now());
                }
                Notice::Methods(names) => self.records.naming.learn(names),
                Notice::Warning(cause) | Notice::Failed(cause) => {
                    out.push(Event::Note(Advice::fact(format!("the agent says: {cause}"))).now());
                }
                Notice::Exiting => self.is_exiting = true,
                Notice::Stopped => self.has_stopped = true,
                Notice::Accepted { .. } | Notice::Busy => {}
            }
        }
    }

    /// Reads all that has come, and returns what [`Records::read`] does.
    fn read(&mut self, out: &mut Vec<Timed>) -> Option<Timestamp> {
        self.records.tids.allow_search();
        self.read_notices(out);
        self.records.tids.allow_search();
        let overdue = Timestamp::now() - ANSWER_WAIT;
        let expiry = if self.has_stopped { Timestamp::NEVER } else { overdue };
        let complete_until = self.records.read(&mut self.clock, expiry, out);
        if let Some(link) = &self.link {
            self.records.naming.ask(link);
        }
        self.records
            .naming
            .release(if self.is_cut_off() { Timestamp::NEVER } else { Timestamp::now() - NAME_WAIT }, out);
        complete_until
    }

    fn send_hints(&mut self) {
        if self.records.has_walker && self.read_ask.is_none() || !self.next_hints.has_come() {
            return;
        }
        self.next_hints = Timestamp::now() + self.records.started.elapsed().max(Duration::from_millis(1));
        if let (Some(link), Some(read_ask)) = (&self.link, &mut self.read_ask)
            && read_ask().is_some_and(|ask| link.supplement(&Supplement::Ask(ask.encode())))
        {
            self.read_ask = None;
        }
        if !self.records.has_walker
            && let Some(hints) = (self.read_hints)()
        {
            self.records.has_walker = self.send(&Request::Hints(hints));
        }
    }

    fn watch_signal(&mut self, complete_until: Option<Timestamp>, out: &mut Vec<Timed>) {
        let is_unanswered = |time| self.records.join.most_unanswered(time) >= self.clock.max_unanswered();
        if self.records.ring.signal().is_none() {
            if self.records.wanted_period.take().is_some() {
                let cause = "sampling stopped, since the JVM's own code took over both SIGWINCH and SIGURG";
                out.push(Event::Note(Advice::new(cause, "allow perf events; `stackweave doctor` tells how")).now());
            }
            self.clock.leave_to_walker("the JVM's own code took over the agent's signal", out);
        } else if complete_until.is_some_and(is_unanswered) {
            let reason = "the agent's signal was blocked or taken over, or found no room on a stack";
            self.clock.leave_to_walker(reason, out);
        } else {
            self.clock.watch_threads(out);
        }
    }

    /// The connection has closed with no word of an exit.
    fn outlive_agent(&mut self, out: &mut Vec<Timed>) {
        let mappings = self.process.mappings().unwrap_or_default();
        if mappings.is_empty() {
            return self.clock.stop(out);
        }
        let reason = if link::beacon_among(&mappings) == Some(self.beacon) {
            self.clock.leave_to_walker("the agent's connection was closed", out);
            "closed its agent's connection"
        } else {
            self.clock.follow_exec(out);
            "called exec"
        };
        if self.records.wanted_period.is_some() || self.records.has_own_events() {
            let cause = format!("the JVM {} {reason}, which ended the agent's samples", self.process.0);
            out.push(Event::Note(Advice::fact(cause)).now());
        }
    }

    fn record(&mut self, out: &mut Vec<Timed>) {
        self.send_hints();
        let complete_until = self.read(out);
        if self.is_exiting {
            self.wind_down(out);
        } else if self.is_cut_off() {
            self.outlive_agent(out);
            self.begin_stop();
        } else {
            self.watch_signal(complete_until, out);
        }
    }

    fn begin_stop(&mut self) {
        if self.phase == Phase::Recording {
            self.send(&Request::Stop);
            let wait = if self.records.settings.live { LIVE_WAIT } else { ANSWER_WAIT };
            self.enter(Phase::Stopping { deadline: Timestamp::now() + wait });
        }
    }

    fn await_last_records(&mut self, deadline: Timestamp, out: &mut Vec<Timed>) {
        self.read(out);
        if self.has_stopped || self.is_cut_off() || deadline.has_come() {
            self.has_stopped = true;
            self.read(out);
            self.records.count_waits(out);
            self.enter(Phase::Naming { deadline: Timestamp::now() + ANSWER_WAIT });
        }
    }

    fn await_last_names(&mut self, deadline: Timestamp, out: &mut Vec<Timed>) {
        self.read(out);
        if !self.records.naming.is_empty() && !deadline.has_come() {
            return;
        }
        self.records.close(out);
        self.clock.close_signals();
        if self.is_exiting {
            out.push(Event::Exiting.now());
        }
        // Its last samples point into its memory.
        if let Some(link) = self.link.take().filter(|link| self.is_exiting || !link.is_closed) {
            out.push(Event::Retain(Box::new(link)).now());
        }
        self.enter(Phase::Closed);
    }
}

impl Source for AgentSource {
    /// One drain may pass through several phases.
    fn drain(&mut self, out: &mut Vec<Timed>) {
        let start = Timestamp::now();
        if self.phase == Phase::Recording {
            self.record(out);
        }
        if let Phase::Stopping { deadline } = self.phase {
            self.await_last_records(deadline, out);
        }
        if let Phase::Naming { deadline } = self.phase {
            self.await_last_names(deadline, out);
        }
        self.clock.drain(start, out);
    }

    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        self.link.iter().map(Link::waker).chain(self.clock.wakers()).collect()
    }

    fn pace(&self) -> Pace {
        Pace::every(self.records.fill_rate.drain_interval()).and(self.clock.pace())
    }

    fn flush(&mut self, out: &mut Vec<Timed>) {
        self.drain(out);
        if self.phase == Phase::Recording {
            self.records.count_waits(out);
        }
    }

    fn wind_down(&mut self, out: &mut Vec<Timed>) -> bool {
        if self.phase == Phase::Recording {
            self.read(out);
        }
        self.clock.stop(out);
        self.begin_stop();
        self.phase != Phase::Closed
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
        self.phase == Phase::Closed && !self.clock.goes_on_alone()
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use nix::sys::socket::{self, AddressFamily, Backlog, MsgFlags, SockFlag, SockType, UnixAddr};
    use stackweave_wire::control::encode;

    use super::*;

    #[test]
    fn a_drain_does_not_wait_for_an_exiting_agent() {
        let beacon = Beacon { version: stackweave_wire::VERSION, socket: fastrand::u64(..), secret: 0 };
        let listener = socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None).unwrap();
        socket::bind(listener.as_raw_fd(), &UnixAddr::new_abstract(beacon.socket_name().as_bytes()).unwrap()).unwrap();
        socket::listen(&listener, Backlog::new(1).unwrap()).unwrap();
        let say = |peer, notice| socket::send(peer, &encode(&notice), MsgFlags::empty()).unwrap();
        let agent = std::thread::spawn(move || {
            let peer = socket::accept(listener.as_raw_fd()).unwrap();
            say(peer, Notice::Accepted { late: false, keeps_map: false });
            peer
        });
        let settings = Settings { live: true, ..Settings::default() };
        let mut source =
            AgentSource::connect(Process::current(), beacon, settings, AgentProbes::default(), Box::new(|| None))
                .unwrap();
        let (peer, mut events) = (agent.join().unwrap(), Vec::new());

        say(peer, Notice::Exiting);
        source.drain(&mut events);
        assert!(!source.is_done());
        say(peer, Notice::Stopped);
        source.drain(&mut events);
        assert!(
            source.is_done()
                && matches!(events[..], [Timed { event: Event::Exiting, .. }, Timed { event: Event::Retain(_), .. }])
        );
    }
}
