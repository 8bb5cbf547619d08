//! Has a command preload the hooks, and meets each process that does.

use std::ffi::OsString;
use std::fs::File;
use std::io::IoSliceMut;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use anyhow::Result;
use nix::errno::Errno;
use nix::sys::socket::{
    self, AddressFamily, Backlog, ControlMessageOwned, MsgFlags, SockFlag, SockType, UnixAddr, sockopt,
};
use stackweave_wire::malloc::{Greeting, Settings, VARIABLE};
use zerocopy::{FromZeros, IntoBytes};

use crate::core::advice::refuse;
use crate::core::model::Timestamp;
use crate::core::process::Process;
use crate::core::process::launch::Launch;
use crate::core::runtime::bundle::{AGENT, Bundle};
use crate::core::symbol::Elf;

const LIBRARY: &str = "libstackweave_malloc.so";
const PRELOAD: &str = "LD_PRELOAD";
const SANITIZER: &str = "ASAN_OPTIONS";
/// Anyone can connect, so those who say nothing are let go.
const GREETING_WAIT: Duration = Duration::from_secs(2);
const MAX_WAITING: usize = 256;

/// The agent, with its entry points renamed. A preloaded library's symbols would take the place of any other agent's.
fn library() -> Vec<u8> {
    const ENTRY: &[u8] = b"\0Agent_On";
    let mut bytes = AGENT.to_vec();
    for at in memchr::memmem::find_iter(AGENT, ENTRY) {
        bytes[at..][..ENTRY.len()].copy_from_slice(b"\0Unused__");
    }
    bytes
}

fn check(command: &Launch) -> Result<()> {
    let file = File::open(&command.program)?;
    let facts = file.metadata()?;
    let Some(program) = Elf::open(file) else { return Ok(()) };
    let changes_user = facts.mode() & libc::S_ISUID != 0 && facts.uid() != nix::unistd::geteuid().as_raw();
    let reason = match program.interpreter() {
        None => "is linked statically",
        Some(_) if changes_user => "changes its user",
        Some(_) => return Ok(()),
    };
    let shown = command.program.display();
    refuse!(
        "`{shown}` {reason}, so its allocator cannot be hooked",
        "start it yourself, and as root run `stackweave record -e nativemem -p PID`, which takes uprobes; -e page-faults \
         shows where any program's memory grows"
    )
}

pub fn prepare(command: &mut Launch, settings: Settings) -> Result<Lobby> {
    check(command)?;
    let mut preloaded = OsString::from(Bundle::standard()?.put(LIBRARY, &library())?);
    if let Some(others) = std::env::var_os(PRELOAD).filter(|others| !others.is_empty()) {
        preloaded.extend([":".into(), others]);
    }
    let (name, secret) = (format!("stackweave-nativemem-{:016x}", fastrand::u64(..)), random_secret()?);
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let listener = socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None)?;
    socket::bind(listener.as_raw_fd(), &UnixAddr::new_abstract(name.as_bytes())?)?;
    socket::listen(&listener, Backlog::MAXCONN)?;
    let Settings { interval, longest_interval, follows_frees } = settings;
    command.environment.push((PRELOAD, preloaded));
    let filters = stackweave_wire::malloc::seccomp_filters().unwrap_or(0);
    let variable = format!("{name}:{secret}:{interval}:{longest_interval}:{follows_frees}:{filters}");
    command.environment.push((VARIABLE, variable.into()));
    // AddressSanitizer ends a program in which any library comes before its own.
    let mut sanitizer = OsString::from("verify_asan_link_order=0:");
    sanitizer.extend(std::env::var_os(SANITIZER));
    command.environment.push((SANITIZER, sanitizer));
    Ok(Lobby { listener, secret, waiting: Vec::new() })
}

/// The socket's name is public, and would give a secret of the same generator away.
fn random_secret() -> std::io::Result<u64> {
    let mut secret = 0u64;
    std::io::Read::read_exact(&mut File::open("/dev/urandom")?, secret.as_mut_bytes())?;
    Ok(secret)
}

pub struct Lobby {
    listener: OwnedFd,
    secret: u64,
    /// Those who have connected, each with its deadline.
    waiting: Vec<(OwnedFd, Timestamp)>,
}

fn read_greeting(peer: &OwnedFd, secret: u64) -> nix::Result<Option<(Process, File)>> {
    let (mut greeting, mut space) = (Greeting::new_zeroed(), nix::cmsg_space!([i32; 253]));
    let mut parts = [IoSliceMut::new(greeting.as_mut_bytes())];
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
    let mut files = Vec::new();
    for control in socket::recvmsg::<()>(peer.as_raw_fd(), &mut parts, Some(&mut space), flags)?.cmsgs()? {
        if let ControlMessageOwned::ScmRights(descriptors) = control {
            // SAFETY: the kernel has just installed these for us.
            files.extend(descriptors.into_iter().map(|descriptor| unsafe { File::from_raw_fd(descriptor) }));
        }
    }
    let process = Process(socket::getsockopt(peer, sockopt::PeerCredentials)?.pid());
    Ok(files.pop().filter(|_| greeting.secret == secret).map(|file| (process, file)))
}

impl Lobby {
    /// It does not wait.
    pub fn arrivals(&mut self) -> Vec<(Process, File)> {
        while self.waiting.len() < MAX_WAITING
            && let Ok(peer) = socket::accept4(self.listener.as_raw_fd(), SockFlag::SOCK_CLOEXEC)
        {
            // SAFETY: `accept4` has returned a new descriptor.
            self.waiting.push((unsafe { OwnedFd::from_raw_fd(peer) }, Timestamp::now() + GREETING_WAIT));
        }
        let mut arrivals = Vec::new();
        self.waiting.retain(|(peer, deadline)| match read_greeting(peer, self.secret) {
            Err(Errno::EAGAIN) => !deadline.has_come(),
            outcome => {
                arrivals.extend(outcome.ok().flatten());
                false
            }
        });
        arrivals
    }

    pub fn waker(&self) -> Option<BorrowedFd<'_>> {
        (self.waiting.len() < MAX_WAITING).then(|| self.listener.as_fd())
    }
}
