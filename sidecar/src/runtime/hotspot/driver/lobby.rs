//! Finds the JVMs that a command starts, each once.
//!
//! One that has loaded the agent connects to our socket before it runs any Java, and waits until we hang up. The others
//! are found by a look at the command's processes now and then.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt};
use rustc_hash::{FxHashMap, FxHashSet};
use stackweave_wire::beacon::Beacon;
use stackweave_wire::control::lobby_socket;

use crate::core::model::{Pid, Timestamp};
use crate::core::process::Process;
use crate::core::runtime::hotspot::Jvm;
use crate::core::runtime::hotspot::agent::link;
use crate::core::runtime::hotspot::launch::began_with_agent;
use crate::core::source::{Batch, Event};

const CENSUS_INTERVAL: Duration = Duration::from_millis(100);
/// A younger JVM is not ready for an attach.
const YOUTH: Duration = Duration::from_millis(500);

pub struct Arrival {
    pub jvm: Process,
    /// `None` if it has no agent, as when its parent has cleared its environment.
    pub beacon: Option<Beacon>,
    time: Timestamp,
    /// The JVM goes on when this is dropped.
    _waiting: Option<UnixStream>,
}

pub struct Lobby {
    id: String,
    listener: UnixListener,
    /// By their sockets. A JVM that calls `exec` can come again with another, and its child has its own until then.
    agents: FxHashMap<u64, Process>,
    agentless: FxHashSet<Process>,
    next_census: Timestamp,
    /// The processes that have inherited perf events, as their own records have shown. A parent's id would not tell:
    /// a daemon has lost its own.
    heirs: FxHashSet<Pid>,
    observed_until: Timestamp,
    /// The JVMs that have come, until it is known whether they are heirs.
    unobserved: Vec<Arrival>,
}

/// Anyone can see the socket's name, so a caller must be of our user or of the command.
fn caller(stream: &UnixStream, command: Process) -> Option<Process> {
    let peer = getsockopt(stream, sockopt::PeerCredentials).ok()?;
    let process = Process(peer.pid());
    (peer.uid() == nix::unistd::geteuid().as_raw() || process.lineage().any(|up| up == command)).then_some(process)
}

impl Lobby {
    pub fn open() -> io::Result<Self> {
        let id = format!("{:016x}", fastrand::u64(..));
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(lobby_socket(&id))?)?;
        listener.set_nonblocking(true)?;
        Ok(Self {
            id,
            listener,
            agents: FxHashMap::default(),
            agentless: FxHashSet::default(),
            next_census: Timestamp::BOOT,
            heirs: FxHashSet::default(),
            observed_until: Timestamp::BOOT,
            unobserved: Vec::new(),
        })
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    fn arrive(&mut self, jvm: Process, waiting: Option<UnixStream>) -> Option<Arrival> {
        let mappings = jvm.mappings().ok()?;
        let beacon = link::beacon_among(&mappings);
        let is_new = match beacon {
            Some(beacon) if self.agents.contains_key(&beacon.socket) => false,
            Some(beacon) => {
                self.remember(jvm, beacon);
                true
            }
            None => {
                !self.agentless.contains(&jvm)
                    && jvm.age() > Some(YOUTH)
                    && Jvm::is_among(jvm, &mappings)
                    && !began_with_agent(jvm)
                    && self.agentless.insert(jvm)
            }
        };
        is_new.then(|| Arrival { jvm, beacon, time: Timestamp::now(), _waiting: waiting })
    }

    /// Keeps a JVM to which we have attached from arriving again.
    pub fn remember(&mut self, jvm: Process, beacon: Beacon) {
        self.agents.insert(beacon.socket, jvm);
    }

    /// It does not wait.
    pub fn arrivals(&mut self, command: Process) -> Vec<Arrival> {
        let mut arrivals = Vec::new();
        while let Ok((stream, _)) = self.listener.accept() {
            arrivals.extend(caller(&stream, command).and_then(|jvm| self.arrive(jvm, Some(stream))));
        }
        let start = Timestamp::now();
        if start >= self.next_census {
            self.agents.retain(|_, jvm| jvm.is_alive());
            self.agentless.retain(|jvm| jvm.is_alive());
            for member in command.family() {
                arrivals.extend(self.arrive(member, None));
            }
            // A census takes no more than a hundredth of the time.
            self.next_census = Timestamp::now() + CENSUS_INTERVAL.max(100 * start.elapsed());
        }
        arrivals
    }

    pub fn observe(&mut self, batch: &Batch) {
        for timed in &batch.events {
            if let Event::Exec { pid, .. } = timed.event {
                self.heirs.insert(pid);
            } else if let Event::Exit { pid, tid } = timed.event
                && pid == tid
            {
                self.heirs.remove(&pid);
            }
        }
        self.observed_until = batch.time;
    }

    /// The arrivals of which [`Self::has_inherited_events`] can tell by now.
    pub fn observed_arrivals(&mut self, command: Process) -> Vec<Arrival> {
        let new = self.arrivals(command);
        self.unobserved.extend(new);
        self.unobserved.extract_if(.., |arrival| arrival.time <= self.observed_until).collect()
    }

    pub fn has_inherited_events(&self, jvm: Process) -> bool {
        self.heirs.contains(&jvm.0)
    }
}
