//! The control thread. It sleeps until a sidecar connects, and is a Java thread only while it serves one.

use std::fs::File;
use std::io::{self, IoSliceMut, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{self, AddressFamily, Backlog, ControlMessageOwned, MsgFlags, SockFlag, SockType, sockopt};
use nix::sys::time::TimeVal;
use stackweave_jvmti::Jni;
use stackweave_wire::beacon::Beacon;
use stackweave_wire::control::{Hello, MAX_MESSAGE, Notice, Purpose, Request, Supplement, decode, encode};
use stackweave_wire::map_style::MapStyle;
use stackweave_wire::memfd;

use crate::agent::{Agent, Arrival};
use crate::lock;
use crate::recording::Recording;

/// Milliseconds between the chores of a recording, or looks at a sidecar that is ending.
const TICK: u16 = 100;
const WALKER_WAIT: Duration = Duration::from_millis(300);

pub struct Connection(OwnedFd);

impl Connection {
    /// Waits for room, so only the control thread may call it.
    pub fn send(&self, notice: &Notice) {
        self.send_packet(&encode(notice));
    }

    pub fn send_packet(&self, packet: &[u8]) {
        while socket::send(self.0.as_raw_fd(), packet, MsgFlags::MSG_NOSIGNAL) == Err(nix::Error::EINTR) {}
    }

    /// Serves the next messages for as long as they need no names, since samples are being taken already.
    pub fn take_what_the_handler_needs(&self) {
        let mut buffer = [0; 4096];
        while let Ok(length @ 1..) =
            socket::recv(self.0.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_PEEK)
        {
            let packet = buffer.get(..length).unwrap_or_default();
            match (decode(packet), Supplement::decode(packet)) {
                (Some(Request::Hints(hints)), _) => crate::handler::set_hints(hints),
                (_, Some(Supplement::Ask(steps))) => crate::answers::set_ask(steps),
                _ => return,
            }
            let _ = socket::recv(self.0.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT);
        }
    }

    /// Waits for so many milliseconds at most, and tells whether the sidecar has hung up.
    pub fn is_closed_within(&self, timeout: u16) -> bool {
        readable([self.0.as_fd()], Some(timeout)) == [true]
    }

    /// Drops the notice if the sidecar is behind.
    pub fn try_send(&self, notice: &Notice) {
        let _ = socket::send(self.0.as_raw_fd(), &encode(notice), MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT);
    }
}

struct Server {
    agent: &'static Agent,
    listener: OwnedFd,
    secret: u64,
}

pub fn listen(agent: &'static Agent) -> io::Result<()> {
    let beacon = Beacon { version: stackweave_wire::VERSION, socket: random()?, secret: random()? };
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let listener = socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None)?;
    socket::bind(listener.as_raw_fd(), &socket::UnixAddr::new_abstract(beacon.socket_name().as_bytes())?)?;
    socket::listen(&listener, Backlog::new(16)?)?;
    let name = memfd::create(&beacon.to_string())?;
    let mapping = memmap2::MmapOptions::new().len(1).map_raw_read_only(&name)?;
    let server = Server { agent, listener, secret: beacon.secret };
    std::thread::Builder::new().name("stackweave".into()).spawn(move || {
        let _beacon = mapping;
        loop {
            let _ = catch_unwind(AssertUnwindSafe(|| server.serve_one()));
        }
    })?;
    Ok(())
}

fn random() -> io::Result<u64> {
    let mut bytes = [0; 8];
    // SAFETY: the buffer has the stated size. glibc 2.17 has no wrapper for this call.
    if unsafe { libc::syscall(libc::SYS_getrandom, bytes.as_mut_ptr(), bytes.len(), 0) } != 8 {
        File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    }
    Ok(u64::from_ne_bytes(bytes))
}

fn readable<const N: usize>(fds: [BorrowedFd<'_>; N], timeout: Option<u16>) -> [bool; N] {
    let mut fds = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
    let _ = poll(&mut fds, timeout);
    fds.map(|fd| fd.any() == Some(true))
}

/// Ends a recording however its loop was left.
struct Active<'a>(&'a Agent, Arc<Recording>);

impl Drop for Active<'_> {
    fn drop(&mut self) {
        self.1.stop_sampling();
        self.1.stop_java_events();
        self.0.maps.release(self.0.jvmti);
        *lock(&self.0.recording) = None;
        self.0.may_proceed.store(true, SeqCst);
    }
}

impl Server {
    fn serve_one(&self) {
        let timeout = (!self.agent.reap_sidecar()).then_some(TICK);
        if readable([self.listener.as_fd()], timeout) != [true] {
            return;
        }
        let Some((connection, purpose, file)) = self.accept() else { return };
        match purpose {
            Purpose::PerfMap(style) => {
                let write = |jni: Jni<'_>| self.write_map(jni, &connection, style, file);
                if !self.agent.vm_is_live.load(SeqCst) || self.agent.vm.attached(c"stackweave", write).is_none() {
                    connection.send(&Notice::Failed("the JVM is starting or exiting".into()));
                }
            }
            Purpose::Record(settings) => {
                let connection = Arc::new(connection);
                match Recording::start(self.agent.jvmti, connection.clone(), settings, &file) {
                    Ok(recording) => self.record(Active(self.agent, Arc::new(recording))),
                    Err(cause) => connection.send(&Notice::Failed(cause)),
                }
            }
        }
    }

    /// Only root and the JVM's own user get an answer. Hooks on the allocator get a thread of their own.
    fn accept(&self) -> Option<(Connection, Purpose, File)> {
        let Ok(fd) = socket::accept4(self.listener.as_raw_fd(), SockFlag::SOCK_CLOEXEC) else {
            // With no descriptor to spare the listener stays readable, and this thread must not spin.
            std::thread::sleep(Duration::from_millis(TICK.into()));
            return None;
        };
        // SAFETY: `accept4` returned a new descriptor.
        let peer = unsafe { OwnedFd::from_raw_fd(fd) };
        let uid = socket::getsockopt(&peer, sockopt::PeerCredentials).ok()?.uid();
        if uid != 0 && uid != nix::unistd::geteuid().as_raw() {
            return None;
        }
        socket::setsockopt(&peer, sockopt::ReceiveTimeout, &TimeVal::new(1, 0)).ok()?;
        let (mut packet, mut space) = ([0; 256], nix::cmsg_space!([i32; 253]));
        let mut parts = [IoSliceMut::new(&mut packet)];
        let message = socket::recvmsg::<()>(fd, &mut parts, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC).ok()?;
        let mut files = Vec::new();
        for control in message.cmsgs().ok()? {
            if let ControlMessageOwned::ScmRights(fds) = control {
                // SAFETY: the kernel has just installed these descriptors for us.
                files.extend(fds.into_iter().map(|fd| unsafe { File::from_raw_fd(fd) }));
            }
        }
        let length = message.bytes;
        let packet = packet.get(..length)?;
        if let Some(Supplement::HookAllocator { secret, settings }) = Supplement::decode(packet) {
            if secret == self.secret {
                crate::malloc::attached::serve(Connection(peer), settings, files.pop()?);
            }
            return None;
        }
        let hello: Hello = decode(packet)?;
        (hello.secret == self.secret).then_some((Connection(peer), hello.purpose, files.pop()?))
    }

    fn accepted(&self) -> Notice {
        Notice::Accepted { late: self.agent.arrival == Arrival::Attach, keeps_map: self.agent.maps.is_kept() }
    }

    fn write_map(&self, jni: Jni<'_>, connection: &Connection, style: MapStyle, file: File) {
        match jni.in_frame(self.agent, move |_, agent| agent.maps.snapshot(agent.jvmti, style, file)) {
            Ok(()) => connection.send(&self.accepted()),
            Err(cause) => connection.send(&Notice::Failed(cause)),
        }
    }

    fn record(&self, active: Active<'_>) {
        let recording = active.1.clone();
        *lock(&self.agent.recording) = Some(recording.clone());
        recording.connection.send(&self.accepted());
        let start = Instant::now();
        while !self.agent.vm_is_live.load(SeqCst) || recording.awaits_walker() && start.elapsed() < WALKER_WAIT {
            if !self.step(&recording, None) {
                return;
            }
        }
        self.agent.vm.attached(c"stackweave", |jni| {
            recording.start_java_events();
            recording.learn_vm(jni);
            if let Err(cause) = jni.in_frame(self.agent, |_, agent| agent.maps.borrow(agent.jvmti)) {
                recording.connection.send(&Notice::Warning(cause));
            }
            while self.step(&recording, Some(jni)) {}
            drop(active);
            recording.release(jni);
        });
    }

    /// Serves what is ready, and tells whether the sidecar is still there.
    fn step(&self, recording: &Recording, jni: Option<Jni<'_>>) -> bool {
        let peer = recording.connection.0.as_fd();
        let [request, caller, bell] = readable([peer, self.listener.as_fd(), self.agent.bell.as_fd()], Some(TICK));
        if bell {
            let _ = self.agent.bell.read();
        }
        recording.do_chores(jni);
        if request {
            let mut packet = vec![0; MAX_MESSAGE];
            match socket::recv(peer.as_raw_fd(), &mut packet, MsgFlags::MSG_DONTWAIT) {
                Err(nix::Error::EINTR | nix::Error::EAGAIN) => {}
                Ok(0) | Err(_) => return false,
                Ok(length) => match packet.get(..length).and_then(decode) {
                    Some(Request::Proceed) => self.agent.may_proceed.store(true, SeqCst),
                    Some(request) => recording.serve(request, jni),
                    None => match packet.get(..length).and_then(Supplement::decode) {
                        Some(Supplement::Ask(steps)) => crate::answers::set_ask(steps),
                        _ => return false,
                    },
                },
            }
        } else if caller && let Some((connection, purpose, file)) = self.accept() {
            match (purpose, jni) {
                (Purpose::PerfMap(style), Some(jni)) => self.write_map(jni, &connection, style, file),
                _ => connection.send(&Notice::Busy),
            }
        }
        true
    }
}
