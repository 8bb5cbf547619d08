//! Borrows a signal that the process does not use, for the length of a recording.
//!
//! A signal is never shared: two pending ones merge into one, so a sample could swallow the other user's. Go, which
//! preempts with SIGURG, sends no second one (`signalPending` in its runtime/os_linux.go), and would hang.

use std::ffi::c_int;
use std::ptr;

use stackweave_wire::control::SIGNALS;

use crate::handler::on_signal;
use crate::masking::{self, FAULTS};

/// Dropping it gives the signal back as it was, and the kernel discards what is pending of it.
pub struct Claim {
    signal: c_int,
    earlier: libc::sigaction,
}

/// Returns the action that was in place.
fn exchange(signal: c_int, new: Option<&libc::sigaction>) -> libc::sigaction {
    // SAFETY: all-zero is a valid `sigaction`. A new one has `on_signal`, or is one that the kernel gave us.
    unsafe {
        let mut old = std::mem::zeroed();
        libc::sigaction(signal, new.map_or(ptr::null(), ptr::from_ref), &mut old);
        old
    }
}

fn is_ours(action: &libc::sigaction) -> bool {
    action.sa_sigaction == on_signal as *const () as usize
}

/// A program that takes a signal with `sigwait` or `signalfd` blocks it in all threads, and so in this one.
fn is_blocked(signal: c_int) -> bool {
    // SAFETY: all-zero is a valid set, and with no new set the call only reads.
    unsafe {
        let mut blocked = std::mem::zeroed();
        libc::pthread_sigmask(libc::SIG_BLOCK, ptr::null(), &mut blocked);
        libc::sigismember(&blocked, signal) == 1
    }
}

/// Whether some runtime keeps ordinary signals off its threads' stacks. Go's are too small for a signal's frame, so it
/// requires `SA_ONSTACK` of every handler (see its package os/signal), and adds that flag to those that it finds.
/// Elsewhere the flag is a danger, as an alternate stack can be too small for the kernel's frame, or freed.
/// The handlers of faults have it only to survive an overflow of the usual stack.
fn needs_alternate_stack() -> bool {
    (1..32).filter(|signal| !FAULTS.contains(signal)).any(|signal| {
        let action = exchange(signal, None);
        action.sa_sigaction > libc::SIG_IGN && action.sa_flags & libc::SA_ONSTACK != 0
    })
}

impl Claim {
    /// `None` if the process uses all the signals that would do.
    pub fn take() -> Option<Self> {
        SIGNALS.into_iter().find_map(Self::take_if_unused)
    }

    fn take_if_unused(signal: c_int) -> Option<Self> {
        let mut earlier = exchange(signal, None);
        // A library that took the signal over during an earlier recording has put our handler back.
        if is_ours(&earlier) {
            earlier.sa_sigaction = libc::SIG_DFL;
        }
        if earlier.sa_sigaction != libc::SIG_DFL || is_blocked(signal) {
            return None;
        }
        let mut action = earlier;
        action.sa_sigaction = on_signal as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
        action.sa_mask = masking::arrange();
        let replaced = exchange(signal, Some(&action));
        if replaced.sa_sigaction != libc::SIG_DFL && !is_ours(&replaced) {
            // Another thread was quicker.
            exchange(signal, Some(&replaced));
            return None;
        }
        // Looking only now leaves no moment in which Go could arrive unseen.
        if needs_alternate_stack() {
            action.sa_flags |= libc::SA_ONSTACK;
            exchange(signal, Some(&action));
        }
        Some(Self { signal, earlier })
    }

    pub fn signal(&self) -> c_int {
        self.signal
    }

    /// Whether nobody has taken the signal over. One who puts our handler back with `signal` has dropped its flags.
    pub fn holds(&self) -> bool {
        let action = exchange(self.signal, None);
        is_ours(&action) && action.sa_flags & libc::SA_SIGINFO != 0
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if is_ours(&exchange(self.signal, None)) {
            exchange(self.signal, Some(&self.earlier));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    extern "C" fn other(_: c_int) {}

    #[test]
    fn only_an_unused_signal_is_taken_and_each_is_left_as_its_owner_set_it() {
        let _alone = masking::tests::ARRANGING.lock();
        let [first, second] = SIGNALS;
        let theirs = libc::sigaction { sa_sigaction: other as *const () as usize, ..exchange(first, None) };
        let claim = Claim::take().unwrap();
        assert_eq!((claim.signal(), exchange(first, None).sa_flags & libc::SA_ONSTACK), (first, 0));
        drop(claim);
        assert_eq!(exchange(first, None).sa_sigaction, libc::SIG_DFL);

        let claim = Claim::take().unwrap();
        exchange(first, Some(&libc::sigaction { sa_flags: 0, ..exchange(first, None) }));
        assert!(!claim.holds());
        drop(claim);
        assert_eq!(exchange(first, None).sa_sigaction, libc::SIG_DFL);

        exchange(first, Some(&libc::sigaction { sa_flags: libc::SA_ONSTACK, ..theirs }));
        let claim = Claim::take().unwrap();
        assert_eq!((claim.signal(), exchange(second, None).sa_flags & libc::SA_ONSTACK), (second, libc::SA_ONSTACK));
        assert_eq!(exchange(first, None).sa_flags & libc::SA_RESTART, 0);

        exchange(second, Some(&theirs));
        assert!(!claim.holds());
        drop(claim);
        assert_eq!(exchange(second, None).sa_sigaction, theirs.sa_sigaction);
        assert!(Claim::take().is_none());
    }
}
