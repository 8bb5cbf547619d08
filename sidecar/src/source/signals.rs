//! A clock event on each thread of a process. An overflow leaves the kernel's stack in a small ring, and signals the thread.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use linux_perf_event_reader::{EventRecord, RawEventRecord, ReadFormat, RecordParseInfo};
use linux_raw_sys::general::{F_OWNER_TID, F_SETOWN_EX, F_SETSIG, f_owner_ex};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use perf_event::{Builder, Counter, SampleFlag};
use rustc_hash::{FxHashMap, FxHashSet};

use super::perf_event::PerfEvent;
use super::period::{out_of_step, samples_in};
use super::ring::PerfRing;
use super::{Event, HEADROOM, Timed, decode, perf};
use crate::core::advice::{Advice, Right};
use crate::core::arch::{IP, SP};
use crate::core::model::{Arch, Pid, Sample, Timestamp, nanos};
use crate::core::process::{Process, page_size};

/// The size of a sample with some frames of the kernel's.
const RECORD: usize = 256;
const SMALLEST_RING: usize = 8 << 10;
const ALL_RINGS: usize = 16 << 20;
/// A ring takes at least two pages, which may have 64 KB each.
const ALL_SMALLEST_RINGS: usize = 64 << 20;
/// A first period repeats until we have seen it end, so it is never shorter than this.
const SHORTEST_FIRST: Duration = Duration::from_micros(500);
/// A ring holds the samples of this long.
const SLACK: Duration = Duration::from_millis(100);
const SCAN_INTERVAL: Duration = Duration::from_secs(1);

struct Thread {
    counter: Counter,
    /// `None` past the limit on locked memory. The handler's records then stand alone.
    ring: Option<PerfRing>,
    /// Its first period while it is still on that. It is random, so that brief threads get their share.
    first: Option<Duration>,
    /// Its period after the first.
    period: Duration,
    /// Until then, samples are repeats of the first period.
    quiet_until: Timestamp,
}

pub struct Signals {
    process: Process,
    event: PerfEvent,
    period: Duration,
    /// `None` once no more threads are to be signalled.
    signal: Option<i32>,
    info: RecordParseInfo,
    threads: FxHashMap<Pid, Thread>,
    /// Wakes us once for each thread's first sample. Waking for all would double the cost.
    firsts: Epoll,
    next_scan: Timestamp,
    expected: usize,
    smallest_ring: usize,
    shortage: Option<Advice>,
}

fn builder<'a>(event: &PerfEvent) -> Builder<'a> {
    let mut builder = perf::builder(event);
    perf::for_records(&mut builder, true);
    builder
        .sample(SampleFlag::READ | SampleFlag::CALLCHAIN | SampleFlag::REGS_USER)
        .exclude_callchain_user(true)
        .wakeup_events(1);
    builder.sample_regs_user(Arch::HOST.perf_mask([SP, IP]));
    builder
}

/// The CPU time of a sample's thread since its event was opened. The count follows the id, the task and the time.
fn age(sample: &RawEventRecord<'_>) -> Duration {
    let bytes = sample.data.get(24..32).map(|count| count.as_slice().into_owned()).unwrap_or_default();
    Duration::from_nanos(bytes.try_into().map_or(0, u64::from_ne_bytes))
}

fn signal_on_overflow(counter: &Counter, tid: Pid, signal: i32) -> nix::Result<()> {
    let fd = counter.as_raw_fd();
    let owner = f_owner_ex { type_: F_OWNER_TID as i32, pid: tid };
    // SAFETY: `F_SETOWN_EX` reads an `f_owner_ex`, and the other calls take only numbers.
    unsafe {
        Errno::result(libc::fcntl(fd, F_SETSIG as i32, signal))?;
        Errno::result(libc::fcntl(fd, F_SETOWN_EX as i32, &owner))?;
        Errno::result(libc::fcntl(fd, libc::F_SETFL, libc::O_ASYNC)).map(drop)
    }
}

impl Signals {
    /// The signal's handler must be in place.
    pub fn open(process: Process, event: PerfEvent, period: Duration, signal: i32) -> anyhow::Result<Self> {
        let firsts = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let mut info = perf::parse_info(&builder(&event))?;
        // linux-perf-event-reader 0.10 has the layouts of one count and of a group's swapped (its src/sample.rs).
        info.read_format |= ReadFormat::GROUP;
        let mut this = Self {
            process,
            event,
            period,
            signal: Some(signal),
            info,
            threads: FxHashMap::default(),
            firsts,
            next_scan: Timestamp::BOOT,
            expected: 0,
            smallest_ring: usize::MAX,
            shortage: None,
        };
        this.scan();
        if this.threads.is_empty()
            && let Some(advice) = this.shortage
        {
            return Err(advice.into());
        }
        Ok(this)
    }

    /// Changes to the signal that the handler has taken.
    pub fn use_signal(&mut self, signal: Option<i32>) {
        self.signal = signal;
        for (tid, thread) in &mut self.threads {
            let _ = match signal {
                Some(signal) => signal_on_overflow(&thread.counter, *tid, signal).map_err(io::Error::from),
                None => thread.counter.disable(),
            };
        }
    }

    fn try_add(&mut self, tid: Pid, signal: i32, event: &PerfEvent) -> io::Result<()> {
        let first = Duration::from_nanos(fastrand::u64(1..=nanos(self.period))).max(SHORTEST_FIRST).min(self.period);
        let mut counter = builder(event).observe_pid(tid).sample_period(nanos(first)).build()?;
        let wanted = (RECORD as u64 * nanos(SLACK) / nanos(self.period)) as usize;
        let size =
            wanted.min(ALL_RINGS / self.expected.max(self.threads.len() + 1)).max(SMALLEST_RING).next_power_of_two();
        let has_room = self.threads.len() < ALL_SMALLEST_RINGS / (2 * page_size() as usize);
        let map = || PerfRing::map(&counter, size).or_else(|_| PerfRing::map(&counter, SMALLEST_RING)).ok();
        let ring = if has_room { map() } else { None };
        self.smallest_ring = ring.iter().map(PerfRing::size).fold(self.smallest_ring, usize::min);
        if ring.is_some() {
            self.firsts
                .add(perf::descriptor(&counter), EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLONESHOT, 0))?;
        } else {
            perf::set_period(&counter, nanos(self.period))?;
            self.shortage.get_or_insert(if has_room {
                let cause = "locked memory ran out, so some threads' samples lack the kernel's frames";
                Advice::new(cause, Right::LockMemory.or(&["raise `ulimit -l`"]))
            } else {
                Advice::new(
                    "the target has too many threads for a ring each, so some lack the kernel's frames",
                    "pass `--java vm`",
                )
            });
        }
        signal_on_overflow(&counter, tid, signal)?;
        counter.enable()?;
        self.threads.insert(
            tid,
            Thread {
                counter,
                ring,
                first: Some(first),
                period: out_of_step(self.period),
                quiet_until: Timestamp::BOOT,
            },
        );
        Ok(())
    }

    /// The id may be the target's word, so it is checked.
    pub fn add(&mut self, tid: Pid) {
        if let Some(signal) = self.signal
            && !self.threads.contains_key(&tid)
            && self.process.has_thread(tid)
            && let Err(error) = self.try_add(tid, signal, &self.event.clone())
            && error.raw_os_error() != Some(libc::ESRCH)
        {
            let advice = perf::explain(&self.event, &error);
            self.shortage = Some(Advice::new(format!("some threads are not sampled: {}", advice.cause), advice.cure));
        }
    }

    /// Has one thread signalled for its samples in the kernel too.
    pub fn include_kernel(&mut self, tid: Pid) -> io::Result<()> {
        match self.signal {
            Some(signal) if self.threads.contains_key(&tid) => {
                self.try_add(tid, signal, &PerfEvent { exclude_kernel: false, ..self.event.clone() })
            }
            _ => Ok(()),
        }
    }

    /// For threads whose start or end went unrecorded.
    fn scan(&mut self) {
        let present: FxHashSet<Pid> = self.process.threads().into_iter().collect();
        self.expected = present.len();
        self.threads.retain(|tid, _| present.contains(tid));
        for tid in present {
            self.add(tid);
        }
        self.next_scan = Timestamp::now() + SCAN_INTERVAL;
    }

    /// Whether the thread's signals have samples to go with them.
    pub fn has_samples(&self, tid: Pid) -> bool {
        self.threads.get(&tid).is_none_or(|thread| thread.ring.is_some())
    }

    pub fn drain(&mut self, out: &mut Vec<Timed>, mut sampled: impl FnMut(Timestamp, Sample)) {
        while self.firsts.wait(&mut [EpollEvent::empty(); 64], EpollTimeout::ZERO) == Ok(64) {}
        let first = out.len();
        for thread in self.threads.values_mut() {
            let Some(ring) = &mut thread.ring else { continue };
            ring.drain(self.info, |raw| match (raw.parse(), decode::time(raw)) {
                (Ok(EventRecord::Sample(record)), time) if time >= thread.quiet_until => {
                    let counts = match thread.first.take() {
                        Some(first) => {
                            let _ = perf::set_period(&thread.counter, nanos(thread.period));
                            let _ = self.firsts.delete(perf::descriptor(&thread.counter));
                            thread.quiet_until = Timestamp::now();
                            // An overflow in the kernel may have left no sample, and this one is then a repeat.
                            !(first * 3 / 2..self.period).contains(&age(raw))
                        }
                        None => samples_in(thread.period, self.period) > 0,
                    };
                    if counts {
                        sampled(time, decode::sample(&record));
                    }
                }
                (Ok(other), time) => out.extend(decode::side_band(raw, other).map(|event| event.at(time))),
                (Err(_), _) => {}
            });
        }
        out[first..].sort_by_key(|timed| timed.time);
        for timed in &out[first..] {
            match timed.event {
                Event::Fork { pid, tid, .. } if pid == self.process.0 => self.add(tid),
                Event::Exit { tid, .. } => {
                    self.threads.remove(&tid);
                }
                _ => {}
            }
        }
        if self.next_scan.has_come() {
            self.scan();
        }
    }

    /// How long the smallest ring may be left to a busy thread.
    pub fn drain_interval(&self) -> Duration {
        self.period.saturating_mul(u32::try_from(self.smallest_ring / RECORD / HEADROOM).unwrap_or(u32::MAX))
    }

    pub fn waker(&self) -> BorrowedFd<'_> {
        self.firsts.0.as_fd()
    }

    /// Returns what fell short, if anything did.
    pub fn disable(&mut self) -> Option<Advice> {
        self.next_scan = Timestamp::NEVER;
        self.use_signal(None);
        self.shortage.take()
    }
}
