//! The signals that end a recording or ask for its profile so far.

use std::io;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::core::model::Timestamp;
use crate::core::process::launch::Child;
use crate::core::runtime::RUNTIMES;
use crate::core::source::{Bell, Controls};

/// What the handlers share with the recording.
#[derive(Default)]
struct Mailbox {
    /// A signal that is to be passed on to the command, or 0.
    pending: AtomicI32,
    bell: OnceLock<Bell>,
}

impl Mailbox {
    fn ring(&self) {
        if let Some(bell) = self.bell.get() {
            bell.ring();
        }
    }
}

#[derive(Clone, Default)]
pub struct Relay(Arc<Mailbox>);

fn is_ignored(signal: i32) -> bool {
    // SAFETY: all-zero is a valid `sigaction`, and with a null action the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

impl Relay {
    pub fn install(controls: &Controls, has_command: bool) -> io::Result<Self> {
        let relay = Self::default();
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT] {
            // Under nohup a hang-up is no reason to end. Ctrl-\ asks some runtimes for a thread dump, and ends nothing.
            if signal == libc::SIGHUP && is_ignored(signal) || signal == libc::SIGQUIT && !has_command {
                continue;
            }
            let (stop, mailbox) = (controls.stop.clone(), relay.0.clone());
            let action = move |info: &libc::siginfo_t| {
                // What the terminal sends has reached the command too.
                if info.si_code != libc::SI_KERNEL {
                    mailbox.pending.store(signal, SeqCst);
                }
                stop.fetch_or(signal != libc::SIGQUIT, SeqCst);
                mailbox.ring();
            };
            // SAFETY: the action only uses atomics and `write`.
            unsafe { signal_hook_registry::register_sigaction(signal, action) }?;
        }
        let (snapshot, mailbox) = (controls.snapshot.clone(), relay.0.clone());
        let action = move || {
            snapshot.store(true, SeqCst);
            mailbox.ring();
        };
        // SAFETY: the action only uses atomics and `write`.
        unsafe { signal_hook_registry::register(libc::SIGUSR1, action) }?;
        // Past a limit on the size of files, a write is to fail like any other.
        // SAFETY: the action does nothing.
        unsafe { signal_hook_registry::register(libc::SIGXFSZ, || ()) }?;
        Ok(relay)
    }

    /// From now on a signal wakes the pump, and so does one that has come already.
    pub(super) fn ring_for_signals(&self, bell: &Bell) {
        self.0.bell.get_or_init(|| bell.clone()).ring();
    }

    /// Returns the command's status.
    pub fn wait_for(&self, mut child: Child) -> u8 {
        let mut next_tending = Timestamp::BOOT;
        loop {
            self.pass_on(&child);
            if next_tending.has_come() {
                for runtime in RUNTIMES {
                    runtime.tend(child.process());
                }
                next_tending = Timestamp::now() + Duration::from_secs(1);
            }
            match child.status() {
                Some(status) => return status,
                None => std::thread::sleep(Duration::from_millis(10)),
            }
        }
    }

    pub fn pass_on(&self, child: &Child) {
        if let Ok(signal) = Signal::try_from(self.0.pending.swap(0, SeqCst)) {
            child.signal(signal);
        }
    }
}
