//! The signals that end a recording or ask for its profile so far.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::core::model::Timestamp;
use crate::core::process::launch::Child;
use crate::core::runtime::RUNTIMES;
use crate::core::source::Controls;

/// Holds a signal that is to be passed on to the command.
#[derive(Clone, Default)]
pub struct Relay(Arc<AtomicI32>);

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
            let (stop, pending) = (controls.stop.clone(), relay.0.clone());
            let action = move |info: &libc::siginfo_t| {
                // What the terminal sends has reached the command too.
                if info.si_code != libc::SI_KERNEL {
                    pending.store(signal, SeqCst);
                }
                stop.fetch_or(signal != libc::SIGQUIT, SeqCst);
            };
            // SAFETY: the action only stores to atomics.
            unsafe { signal_hook_registry::register_sigaction(signal, action) }?;
        }
        let snapshot = controls.snapshot.clone();
        // SAFETY: the action only stores to an atomic.
        unsafe { signal_hook_registry::register(libc::SIGUSR1, move || snapshot.store(true, SeqCst)) }?;
        // Past a limit on the size of files, a write is to fail like any other.
        // SAFETY: the action does nothing.
        unsafe { signal_hook_registry::register(libc::SIGXFSZ, || ()) }?;
        Ok(relay)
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
        if let Ok(signal) = Signal::try_from(self.0.swap(0, SeqCst)) {
            child.signal(signal);
        }
    }
}
