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
        AgentSource::connect(Process::current(), beacon, settings, AgentProbes::default(), Box::new(|| None)).unwrap();
    let (peer, mut events) = (agent.join().unwrap(), Vec::new());

    say(peer, Notice::Exiting);
    source.drain(&mut events);
    assert!(!source.is_done());
    say(peer, Notice::Stopped);
    source.drain(&mut events);
    assert!(source.is_done() && matches!(events[..], [Timed { event: Event::Keep(_), .. }]));
}
