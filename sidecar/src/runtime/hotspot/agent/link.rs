//! The connection to an agent. All that comes over it is the target's word.

use std::fs::File;
use std::io::{self, IoSlice};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{self, AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr, sockopt};
use stackweave_wire::beacon::Beacon;
use stackweave_wire::control::{Hello, MAX_MESSAGE, Notice, Purpose, Request, Supplement, decode, encode};

use crate::core::advice::{Advice, refuse};
use crate::core::model::Mapping;
use crate::core::process::{Process, as_user, in_namespace};

/// An agent stays in its JVM, so one of an earlier release is served too. It only knows no [`Supplement`].
pub const SERVED_VERSIONS: RangeInclusive<u32> = 2..=stackweave_wire::VERSION;

const MAX_SUPPLEMENTS: usize = 4096;

pub struct Link {
    socket: OwnedFd,
    buffer: Vec<u8>,
    /// Whether the agent came by attach.
    pub is_late: bool,
    /// Whether the agent keeps the perf map current.
    pub keeps_map: bool,
    pub is_closed: bool,
    takes_supplements: bool,
    /// Those that have come, until they are taken.
    pub(super) supplements: Vec<Supplement>,
}

/// The beacon of the agent in a process, if it has one. Ours is preferred to one of another version.
pub fn beacon(process: Process) -> Option<Beacon> {
    beacon_among(&process.mappings().ok()?)
}

pub fn beacon_among(mappings: &[Mapping]) -> Option<Beacon> {
    let beacons = mappings.iter().filter_map(|mapping| Beacon::parse(mapping.path.to_str()?));
    beacons.max_by_key(|beacon| (SERVED_VERSIONS.contains(&beacon.version), beacon.version))
}

impl Link {
    /// Hands over `file`, and waits up to `timeout` for the agent to accept.
    pub fn connect(process: Process, beacon: Beacon, purpose: Purpose, file: &File, timeout: Duration) -> Result<Self> {
        Self::greet(process, beacon, &encode(&Hello { secret: beacon.secret, purpose }), file, timeout)
    }

    /// The hooks stay for as long as the link does.
    pub(crate) fn hook_allocator(
        process: Process,
        beacon: Beacon,
        settings: stackweave_wire::malloc::Settings,
        file: &File,
        timeout: Duration,
    ) -> Result<Self> {
        let hello = Supplement::HookAllocator { secret: beacon.secret, settings }.encode();
        Self::greet(process, beacon, &hello, file, timeout)
            .map_err(|error| Advice::new(Advice::of(&error).cause, "`record -e page-faults` needs no agent").into())
    }

    fn greet(process: Process, beacon: Beacon, hello: &[u8], file: &File, timeout: Duration) -> Result<Self> {
        let (pid, theirs, ours) = (process.0, beacon.version, stackweave_wire::VERSION);
        if !SERVED_VERSIONS.contains(&theirs) {
            refuse!(
                "the JVM {pid} has an agent of wire version {theirs}, and this stackweave has wire version {ours}",
                "use the stackweave that came with that agent, or restart the JVM; `record --java vm` needs no agent"
            );
        }
        let status = process.status()?;
        if status.is_stopped() {
            refuse!(
                "the JVM {pid} is stopped, and cannot answer",
                "continue it with `kill -CONT {pid}`; `record --java vm` needs no agent"
            );
        }
        let connect = || -> io::Result<OwnedFd> {
            let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
            let socket = in_namespace(process.foreign_namespace("net").as_ref(), || {
                Ok(socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None)?)
            })?;
            let address = UnixAddr::new_abstract(beacon.socket_name().as_bytes())?;
            as_user(&status, || Ok(socket::connect(socket.as_raw_fd(), &address)?))?;
            if socket::getsockopt(&socket, sockopt::PeerCredentials)?.pid() != pid {
                return Err(io::Error::other("another process has its socket"));
            }
            let files = [file.as_raw_fd()];
            socket::sendmsg::<()>(
                socket.as_raw_fd(),
                &[IoSlice::new(hello)],
                &[ControlMessage::ScmRights(&files)],
                MsgFlags::MSG_NOSIGNAL,
                None,
            )?;
            Ok(socket)
        };
        let socket = connect().with_context(|| format!("cannot reach the agent in the JVM {pid}"))?;
        let mut link = Self {
            socket,
            buffer: vec![0; MAX_MESSAGE],
            is_late: false,
            keeps_map: false,
            is_closed: false,
            takes_supplements: theirs > 2,
            supplements: Vec::new(),
        };
        let start = std::time::Instant::now();
        while link.wait(timeout.saturating_sub(start.elapsed())) && start.elapsed() < timeout {
            match link.receive() {
                Some(Notice::Accepted { late, keeps_map }) => return Ok(Self { is_late: late, keeps_map, ..link }),
                Some(Notice::Busy) => {
                    refuse!(
                        "the JVM {pid} is being recorded already",
                        "wait for that recording to end; `record --java vm` works beside it"
                    )
                }
                Some(Notice::Failed(cause)) => {
                    refuse!("the agent in the JVM {pid} failed: {cause}", "`record --java vm` needs no agent")
                }
                _ => {}
            }
        }
        refuse!(
            "the agent in the JVM {pid} did not answer",
            "the JVM may be hung or ending; `record --java vm` needs no agent"
        )
    }

    /// Tells whether something has come in time.
    pub fn wait(&self, limit: Duration) -> bool {
        let limit = PollTimeout::try_from(limit).unwrap_or(PollTimeout::MAX);
        !self.is_closed && poll(&mut [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)], limit) != Ok(0)
    }

    /// Does not wait.
    pub fn receive(&mut self) -> Option<Notice> {
        while self.supplements.len() < MAX_SUPPLEMENTS {
            let packet = match socket::recv(self.socket.as_raw_fd(), &mut self.buffer, MsgFlags::MSG_DONTWAIT) {
                Err(Errno::EAGAIN | Errno::EINTR) => break,
                Ok(length @ 1..) => &self.buffer[..length],
                _ => {
                    self.is_closed = true;
                    break;
                }
            };
            match Supplement::decode(packet) {
                Some(supplement) => self.supplements.push(supplement),
                None => return decode(packet),
            }
        }
        None
    }

    /// Does not wait, and tells whether it is done with: sent, or of no use to this agent.
    pub(super) fn supplement(&self, supplement: &Supplement) -> bool {
        !self.takes_supplements || self.send_packet(&supplement.encode())
    }

    fn send_packet(&self, packet: &[u8]) -> bool {
        socket::send(self.socket.as_raw_fd(), packet, MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL).is_ok()
    }

    /// Does not wait, and tells whether there was room.
    pub fn send(&self, request: &Request) -> bool {
        self.send_packet(&encode(request))
    }

    pub fn waker(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
