//! Hooks in a launched program, which has this library in `LD_PRELOAD`. It gets no thread and keeps no descriptor.
//! Forks and the exit are dealt with here for an attached one too.

use std::io::IoSlice;
use std::os::fd::AsRawFd;
use std::sync::OnceLock;

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr};
use stackweave_wire::malloc::{Channel, Greeting, Settings, VARIABLE, seccomp_filters};
use zerocopy::IntoBytes;

use super::journal::{self, Journal};
use super::{countdown, loader, session, unnoticed};
use crate::stack_bounds::StackBounds;

struct Launcher {
    address: UnixAddr,
    greeting: Greeting,
    /// The sidecar's. A process with more may be killed for the calls that it takes to connect.
    seccomp_filters: u64,
    bounds: StackBounds,
}

static LAUNCHER: OnceLock<Launcher> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = at_load;

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

/// A message's part that carries one descriptor.
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    descriptor: i32,
}

impl Launcher {
    fn parse(text: &str) -> Option<Self> {
        let mut fields = text.split(':');
        let address = UnixAddr::new_abstract(fields.next()?.as_bytes()).ok()?;
        let mut next = || fields.next()?.parse().ok();
        let secret = next()?;
        let settings = Settings { interval: next()?, longest_interval: next()?, follows_frees: next()? };
        Some(Self {
            address,
            greeting: Greeting { secret, settings },
            seccomp_filters: next()?,
            bounds: StackBounds::discover(),
        })
    }

    /// Begins a session, if the sidecar is still there. It neither waits nor allocates, so a forked child may call it.
    fn connect(&self) -> Option<()> {
        if seccomp_filters().is_some_and(|filters| filters > self.seccomp_filters) {
            return None;
        }
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let sidecar = socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None).ok()?;
        socket::connect(sidecar.as_raw_fd(), &self.address).ok()?;
        let file = Channel::create_file().ok()?;
        let mut part = IoSlice::new(self.greeting.as_bytes());
        // SAFETY: zero is a valid header, and all that the message points to outlives the call.
        let sent = unsafe {
            let mut rights = Rights { header: std::mem::zeroed(), descriptor: file.as_raw_fd() };
            rights.header.cmsg_len = libc::CMSG_LEN(size_of::<i32>() as u32) as _;
            rights.header.cmsg_level = libc::SOL_SOCKET;
            rights.header.cmsg_type = libc::SCM_RIGHTS;
            let mut message: libc::msghdr = std::mem::zeroed();
            message.msg_iov = (&raw mut part).cast();
            message.msg_iovlen = 1;
            message.msg_control = (&raw mut rights).cast();
            message.msg_controllen = size_of::<Rights>() as _;
            libc::sendmsg(sidecar.as_raw_fd(), &message, libc::MSG_NOSIGNAL)
        };
        (sent > 0).then(|| session::begin(&file, self.greeting.settings, self.bounds).ok())?
    }
}

/// Only the copy that is made for preloading heeds the variable, and not an agent that a JVM loads beside it.
fn is_preloaded() -> bool {
    let (Some(own), Some(list)) = (crate::sidecar::own_path(), std::env::var_os("LD_PRELOAD")) else { return false };
    std::env::split_paths(&list).any(|path| path.file_name() == std::path::Path::new(&own).file_name())
}

extern "C" fn at_load() {
    unnoticed(|| {
        let Some(text) = std::env::var(VARIABLE).ok().filter(|_| is_preloaded()) else { return };
        let Some(launcher) = Launcher::parse(&text) else { return };
        if loader::find_originals(true).is_ok() && LAUNCHER.get_or_init(|| launcher).connect().is_some() {
            follow_forks();
            loader::hook_all();
        }
    });
}

extern "C" fn at_exit() {
    if session::is_active() {
        session::with(session::Session::await_sidecar);
    }
}

/// A child would inherit the dynamic linker's lock, and a page that is writable for the moment.
extern "C" fn before_fork() {
    std::mem::forget(unnoticed(Journal::hold));
}

extern "C" fn in_child() {
    journal::release_after_fork();
    if !session::is_active() {
        return;
    }
    unnoticed(|| {
        session::drop_parent_s();
        // It connects at once, since it may be about to forbid itself the calls that this takes.
        if LAUNCHER.get().and_then(Launcher::connect).is_some() {
            countdown::Countdown::own().run_out();
        }
    });
}

extern "C" fn in_parent() {
    journal::release_after_fork();
}

pub fn follow_forks() {
    // SAFETY: the handlers are safe around a fork, and this library is never unloaded.
    unsafe { crate::glibc::at_fork(Some(before_fork), Some(in_parent), Some(in_child)) };
}
