//! Finds the JVMs that a command starts, each once.
//!
//! One that has loaded the agent connects to our socket before it runs any Java, and waits until we hang up. The others
//! are found by a look at the command's processes now and then.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use nix::sys::socket::{getsockopt, sockopt};
use rustc_hash::{FxHashMap, FxHashSet};
use stackweave_wire::beacon::Beacon;
use stackweave_wire::control::lobby_socket;

use crate::hotspot::Jvm;
use crate::hotspot::launch::began_with_agent;
use crate::sample::link;
use crate::target::{MILLISECOND, Process, now};

const CENSUS_INTERVAL: u64 = 100 * MILLISECOND;
/// A younger JVM is not ready for an attach.
const YOUTH: std::time::Duration = std::time::Duration::from_millis(500);

pub struct Arrival {
    pub jvm: Process,
    /// `None` if it has no agent, as when its parent has cleared its environment.
    pub beacon: Option<Beacon>,
    pub time: u64,
    /// The JVM goes on when this is dropped.
    _waiting: Option<UnixStream>,
}

pub struct Lobby {
    id: String,
    listener: UnixListener,
    /// By their sockets. A JVM that calls `exec` can come again with another, and its child has its own until then.
    agents: FxHashMap<u64, Process>,
    agentless: FxHashSet<Process>,
    next_census: u64,
}

impl Lobby {
    pub fn open() -> io::Result<Self> {
        let id = format!("{:016x}", fastrand::u64(..));
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(lobby_socket(&id))?)?;
        listener.set_nonblocking(true)?;
        Ok(Self { id, listener, agents: FxHashMap::default(), agentless: FxHashSet::default(), next_census: 0 })
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    /// Anyone can see the socket's name, so a caller must be of our user or of the command.
    fn caller(stream: &UnixStream, command: Process) -> Option<Process> {
        let peer = getsockopt(stream, sockopt::PeerCredentials).ok()?;
        let process = Process(peer.pid());
        (peer.uid() == nix::unistd::geteuid().as_raw() || process.lineage().any(|up| up == command)).then_some(process)
    }

    fn arrive(&mut self, jvm: Process, waiting: Option<UnixStream>) -> Option<Arrival> {
        let beacon = link::beacon(jvm);
        let is_grown = || jvm.start_time().and_then(|start| start.elapsed().ok()) > Some(YOUTH);
        let lacks_agent = || is_grown() && Jvm::is_in(jvm) && !began_with_agent(jvm);
        let is_new = match beacon {
            Some(beacon) => !self.agents.contains_key(&beacon.socket),
            None => !self.agentless.contains(&jvm) && lacks_agent() && self.agentless.insert(jvm),
        };
        if let Some(beacon) = beacon.filter(|_| is_new) {
            self.remember(jvm, beacon);
        }
        is_new.then(|| Arrival { jvm, beacon, time: now(), _waiting: waiting })
    }

    /// Keeps a JVM to which we have attached from arriving again.
    pub fn remember(&mut self, jvm: Process, beacon: Beacon) {
        self.agents.insert(beacon.socket, jvm);
    }

    /// It does not wait.
    pub fn arrivals(&mut self, command: Process) -> Vec<Arrival> {
        let mut arrivals = Vec::new();
        while let Ok((stream, _)) = self.listener.accept() {
            arrivals.extend(Self::caller(&stream, command).and_then(|jvm| self.arrive(jvm, Some(stream))));
        }
        let start = now();
        if start >= self.next_census {
            self.agents.retain(|_, jvm| jvm.is_alive());
            self.agentless.retain(|jvm| jvm.is_alive());
            for member in command.family() {
                arrivals.extend(self.arrive(member, None));
            }
            self.next_census = now() + CENSUS_INTERVAL.max(100 * (now() - start));
        }
        arrivals
    }
}
