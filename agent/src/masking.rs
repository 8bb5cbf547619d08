//! Which other signals wait while our handler runs.
//!
//! Their handlers could leave by `siglongjmp` with our record half written, or overflow the stack that they share with
//! ours. But the process's first thread gets the signals for the whole process unless it blocks them, and programs
//! rely on that (`complete_signal` in kernel/signal.c). The JDK's commands leave that thread asleep, so there the kernel
//! blocks them for us. In any other program the handler does so itself, on the other threads.

use std::ffi::c_int;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::imports::of_program;

/// These cannot wait: a thread that causes one while it is blocked is killed (sigprocmask(2)).
pub const FAULTS: [c_int; 7] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT, libc::SIGTRAP, libc::SIGSYS];
/// From here to `SIGRTMIN` they are the C library's, which sends them to single threads, as to cancel one. Its
/// functions for sets leave them out (signal(7)), so ours are words, as the kernel's are.
const FIRST_RESERVED: c_int = 32;

/// The id of the first thread if it may be at work, or else 0.
static WORKING_FIRST_THREAD: AtomicU32 = AtomicU32::new(0);

fn set_of(signals: impl IntoIterator<Item = c_int>) -> u64 {
    signals.into_iter().fold(0, |set, signal| set | 1 << (signal - 1))
}

/// A cancellation that unwinds into our handler aborts. The last reserved signal is left out: `setuid` and its kin wait
/// for every thread to take it (SIGSETXID in nptl(7), musl's SIGSYNCCALL), and `longjmp` would leave it blocked.
fn cancelling_signals() -> u64 {
    set_of(FIRST_RESERVED..libc::SIGRTMIN() - 1)
}

/// Divides the blocking between the kernel and `hold_others`. Returns the kernel's part, our handler's `sa_mask`.
pub fn arrange() -> libc::sigset_t {
    let is_embedded =
        of_program(|program| program.bindings(|name| (name == c"JLI_Launch").then_some(0)).next().is_none());
    WORKING_FIRST_THREAD.store(if is_embedded { std::process::id() } else { 0 }, Relaxed);
    let waiting = if is_embedded { cancelling_signals() } else { !set_of(FAULTS) };
    // SAFETY: a set is only bits, and the kernel's is its first word.
    unsafe {
        let mut set: libc::sigset_t = std::mem::zeroed();
        (&raw mut set).cast::<u64>().write(waiting);
        set
    }
}

/// Blocks what the kernel has not, until the handler returns.
#[inline(always)]
pub fn hold_others() {
    let first = WORKING_FIRST_THREAD.load(Relaxed);
    // SAFETY: the calls are async-signal-safe, and the kernel only reads the set.
    unsafe {
        if first != 0 && libc::syscall(libc::SYS_gettid) as u32 != first {
            let (waiting, no_old_set) = (!set_of(FAULTS), std::ptr::null::<u64>());
            libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_BLOCK, &waiting, no_old_set, size_of::<u64>());
        }
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// Held by each test that comes to `arrange`, whose result is the whole process's.
    pub static ARRANGING: std::sync::Mutex<()> = std::sync::Mutex::new(());

    fn has(set: &libc::sigset_t, signal: c_int) -> bool {
        // SAFETY: the call only reads the set.
        unsafe { libc::sigismember(set, signal) == 1 }
    }

    fn alarm_and_fault_wait() -> [bool; 2] {
        hold_others();
        // SAFETY: all-zero is a valid set, which the call fills in.
        let blocked = unsafe {
            let mut set = std::mem::zeroed();
            libc::pthread_sigmask(libc::SIG_BLOCK, std::ptr::null(), &mut set);
            set
        };
        [libc::SIGALRM, libc::SIGSEGV].map(|signal| has(&blocked, signal))
    }

    #[test]
    fn outside_the_jdk_s_commands_the_first_thread_keeps_the_process_s_signals() {
        let _alone = ARRANGING.lock();
        assert!(!has(&arrange(), libc::SIGALRM));
        assert_eq!(std::thread::spawn(alarm_and_fault_wait).join().unwrap(), [true, false]);
        let as_first = || {
            WORKING_FIRST_THREAD.store(nix::unistd::gettid().as_raw() as u32, Relaxed);
            alarm_and_fault_wait()
        };
        assert_eq!(std::thread::spawn(as_first).join().unwrap(), [false, false]);
    }
}
