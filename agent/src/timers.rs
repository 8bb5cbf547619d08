//! A CPU timer for each thread, for hosts that forbid perf events. The kernel checks them once a tick.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{io, ptr};

use crate::lock;

/// The value that tells our timers' signals from the application's.
pub const MARK: usize = 0x7377_6561_7665;

const RESCAN: Duration = Duration::from_millis(100);

/// A timer by the kernel's id. glibc before 2.34 has the wrappers in a library of their own.
struct Timer(libc::c_int);

impl Timer {
    fn start(tid: i32, period: u64, signal: i32) -> io::Result<Self> {
        let time = |ns: u64| libc::timespec { tv_sec: (ns / 1_000_000_000) as _, tv_nsec: (ns % 1_000_000_000) as _ };
        // With a full first period, a thread that lives for less would never be sampled.
        let times = libc::itimerspec { it_interval: time(period), it_value: time(fastrand::u64(1..=period.max(1))) };
        // The kernel's MAKE_THREAD_CPUCLOCK(tid, CPUCLOCK_SCHED).
        let clock = !tid << 3 | 6;
        let mut id = 0;
        // SAFETY: all-zero is a valid `sigevent`, and every pointer is to a local of the type that the call takes.
        unsafe {
            let mut event: libc::sigevent = std::mem::zeroed();
            event.sigev_notify = libc::SIGEV_THREAD_ID;
            event.sigev_signo = signal;
            event.sigev_notify_thread_id = tid;
            event.sigev_value.sival_ptr = MARK as *mut _;
            if libc::syscall(libc::SYS_timer_create, clock, &event, &mut id) != 0 {
                return Err(io::Error::last_os_error());
            }
            libc::syscall(libc::SYS_timer_settime, id, 0, &times, ptr::null::<u8>());
        }
        Ok(Self(id))
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        // SAFETY: the id is of a timer that this value owns.
        unsafe { libc::syscall(libc::SYS_timer_delete, self.0) };
    }
}

struct State {
    /// `None` once stopped.
    timers: Option<HashMap<i32, Timer>>,
    next_scan: Instant,
    warned: bool,
}

pub struct Timers {
    period: u64,
    signal: i32,
    state: Mutex<State>,
}

impl Timers {
    pub fn start(period: u64, signal: i32) -> Self {
        let state = State { timers: Some(HashMap::new()), next_scan: Instant::now(), warned: false };
        Self { period, signal, state: Mutex::new(state) }
    }

    /// Replaces any timer under this tid, which may be that of a thread that has ended.
    pub fn add_current(&self, tid: i32) {
        if let (Ok(timer), Some(timers)) = (Timer::start(tid, self.period, self.signal), &mut lock(&self.state).timers)
        {
            timers.insert(tid, timer);
        }
    }

    /// Follows the VM's own threads, which JVMTI does not announce. Returns a warning at most once.
    pub fn rescan(&self) -> Option<String> {
        let known: HashSet<i32> = {
            let mut state = lock(&self.state);
            if Instant::now() < state.next_scan {
                return None;
            }
            let known: HashSet<i32> = state.timers.as_ref()?.keys().copied().collect();
            state.next_scan = Instant::now() + RESCAN * (1 + known.len() as u32 / 200);
            known
        };
        let entries = std::fs::read_dir("/proc/self/task").ok()?.flatten();
        let present: HashSet<i32> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        let mut failure = None;
        for &tid in present.symmetric_difference(&known) {
            match present.contains(&tid).then(|| Timer::start(tid, self.period, self.signal)) {
                Some(Ok(timer)) => _ = lock(&self.state).timers.as_mut()?.entry(tid).or_insert(timer),
                Some(Err(error)) if error.raw_os_error() != Some(libc::EINVAL) => failure = Some(error),
                _ => _ = lock(&self.state).timers.as_mut()?.remove(&tid),
            }
        }
        let failure = failure.filter(|_| !std::mem::replace(&mut lock(&self.state).warned, true))?;
        Some(format!("some threads have no CPU timer and are not sampled ({failure}); raise the JVM's `ulimit -i`"))
    }

    /// A warning if threads have kept their timers' signals waiting.
    pub fn blocked_threads(&self) -> Option<String> {
        let tids: Vec<i32> = lock(&self.state).timers.as_ref()?.keys().copied().collect();
        let is_kept_waiting = |tid: &&i32| {
            let status = std::fs::read_to_string(format!("/proc/self/task/{tid}/status")).unwrap_or_default();
            ["SigPnd:", "SigBlk:"].iter().all(|key| {
                let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix(key)?.trim(), 16).ok());
                mask.is_some_and(|mask| mask >> (self.signal - 1) & 1 == 1)
            })
        };
        let count = tids.iter().filter(is_kept_waiting).count();
        (count > 0).then(|| format!("{count} threads block the signal of their CPU timers, and are not sampled"))
    }

    pub fn stop(&self) {
        let timers = lock(&self.state).timers.take();
        drop(timers);
    }
}
