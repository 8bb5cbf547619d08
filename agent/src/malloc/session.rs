//! One recording of the allocator: what a sampled call writes, and which sampled blocks have not been freed.

use std::cell::UnsafeCell;
use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize};
use std::time::Duration;

use stackweave_wire::ask::Step;
use stackweave_wire::malloc::{self, ADDRESS_MASK, BUCKETS, Channel, MAX_STEPS, Record, Settings, Shared};
use stackweave_wire::record::REGISTERS;
use stackweave_wire::ring::Ring;
use zerocopy::IntoBytes;

use super::countdown::{Countdown, GOLDEN_RATIO};
use super::{journal, unnoticed};
use crate::answers::{MAX_ANSWERS, answer_from};
use crate::arch::{SP, present_registers, thread_pointer};
use crate::handler::now;
use crate::stack_bounds::StackBounds;

const MAX_STACK: usize = 512 << 10;
/// Of a stack whose end is unknown.
const BLIND_COPY: usize = 64 << 10;
/// A sidecar that gives no sign for so many nanoseconds is taken for dead.
const SILENCE: u64 = 5_000_000_000;
/// The last samples point into the process, so its exit waits for so many nanoseconds at most.
const EXIT_WAIT: u64 = 2_000_000_000;
const FILTER_BITS: u32 = BUCKETS.ilog2() + 2;

pub struct Block {
    /// Its index in the table.
    pub function: u32,
    pub address: u64,
    pub size: u64,
    pub is_mapping: bool,
}

pub struct Session {
    channel: Channel,
    ring: Ring,
    settings: Settings,
    bounds: StackBounds,
    /// A child that was forked past the C library has the same mapping, and must keep out of it.
    pid: i32,
    /// Its start, which tells it from all others.
    epoch: u64,
    serial: AtomicU64,
    last_heartbeat: AtomicU64,
    heard_at: AtomicU64,
    has_told_exit: AtomicBool,
}

/// The memory of one sampled call. It is untouched until it is needed.
struct Room {
    steps: [Step; MAX_STEPS],
    answers: [u8; MAX_ANSWERS],
    stack: [u8; BLIND_COPY],
}

struct Guarded<T>(UnsafeCell<T>);

// SAFETY: each static of this type tells what guards it.
unsafe impl<T> Sync for Guarded<T> {}

/// It is read only while `IS_ACTIVE` and by those who count in `INSIDE`, and written only while neither holds.
static SESSION: Guarded<Option<Session>> = Guarded(UnsafeCell::new(None));
static IS_ACTIVE: AtomicBool = AtomicBool::new(false);
static INSIDE: AtomicUsize = AtomicUsize::new(0);
/// By a hash of their addresses, how many blocks are followed. Most frees look no further.
static FILTER: [AtomicU8; 1 << FILTER_BITS] = [const { AtomicU8::new(0) }; _];
static OWN_CODE: [AtomicU64; 2] = [const { AtomicU64::new(0) }; _];
/// Each belongs to whoever has set its flag.
// SAFETY: a room is made of integers.
static ROOMS: [(AtomicBool, Guarded<Room>); 16] = unsafe { std::mem::zeroed() };

#[inline(always)]
fn hash(address: u64) -> usize {
    (address.wrapping_mul(GOLDEN_RATIO) >> (64 - FILTER_BITS)) as usize
}

#[inline(always)]
fn filter(address: u64) -> &'static AtomicU8 {
    // SAFETY: the hash has only so many bits.
    unsafe { FILTER.get_unchecked(hash(address)) }
}

#[inline(always)]
pub fn may_follow(address: u64) -> bool {
    filter(address).load(Relaxed) != 0
}

pub fn set_own_code(range: std::ops::Range<usize>) {
    for (word, end) in OWN_CODE.iter().zip([range.start, range.end]) {
        word.store(end as u64, Relaxed);
    }
}

pub fn is_active() -> bool {
    IS_ACTIVE.load(SeqCst)
}

/// `None` if this process has no session.
pub fn with<T>(work: impl FnOnce(&Session) -> T) -> Option<T> {
    INSIDE.fetch_add(1, SeqCst);
    // SAFETY: see `SESSION`.
    let session = if is_active() { unsafe { (*SESSION.0.get()).as_ref() } } else { None };
    let result = session.and_then(|session| unnoticed(|| session.is_ours().then(|| work(session))));
    INSIDE.fetch_sub(1, SeqCst);
    result
}

/// Tells whether the last session is gone. One thread at a time begins and drops sessions.
pub fn try_drop() -> bool {
    IS_ACTIVE.store(false, SeqCst);
    let is_unused = INSIDE.load(SeqCst) == 0;
    if is_unused {
        // SAFETY: see `SESSION`.
        unsafe { *SESSION.0.get() = None };
    }
    is_unused
}

/// In a forked child, which has none of the other threads.
pub fn drop_parent_s() {
    INSIDE.store(0, SeqCst);
    for (is_taken, _) in ROOMS.iter().filter(|(is_taken, _)| is_taken.load(Relaxed)) {
        is_taken.store(false, Relaxed);
    }
    try_drop();
}

/// It allocates nothing.
pub fn begin(file: &File, settings: Settings, bounds: StackBounds) -> io::Result<()> {
    if !try_drop() {
        return Err(io::ErrorKind::ResourceBusy.into());
    }
    let (channel, ring) = Channel::map(file)?;
    let epoch = now();
    let session = Session {
        channel,
        ring,
        settings: Settings { interval: settings.interval.max(1), ..settings },
        bounds,
        pid: nix::unistd::getpid().as_raw(),
        epoch,
        serial: AtomicU64::new(0),
        last_heartbeat: AtomicU64::new(0),
        heard_at: AtomicU64::new(epoch),
        has_told_exit: AtomicBool::new(false),
    };
    // SAFETY: see `SESSION`.
    unsafe { *SESSION.0.get() = Some(session) };
    IS_ACTIVE.store(true, SeqCst);
    Ok(())
}

/// For a process that has had a session before, and may have many more.
pub fn forget_earlier() {
    for count in FILTER.iter().filter(|count| count.load(Relaxed) != 0) {
        count.store(0, Relaxed);
    }
}

#[inline(never)]
pub fn allocate(block: Block) {
    let countdown = Countdown::own();
    if with(|session| session.sample(&block, countdown)) != Some(true) {
        countdown.idle();
        if !is_active() {
            unnoticed(journal::try_restore);
        }
    }
}

pub fn free(address: u64) {
    if !may_follow(address) {
        return;
    }
    INSIDE.fetch_add(1, SeqCst);
    // SAFETY: see `SESSION`.
    if let Some(session) = if is_active() { unsafe { (*SESSION.0.get()).as_ref() } } else { None }
        && let Some((_, slot)) = session.find(address)
        && session.is_ours()
    {
        slot.store(0, Release);
        filter(address).fetch_sub(1, Relaxed);
    }
    INSIDE.fetch_sub(1, SeqCst);
}

pub fn unmap(address: u64, size: u64) {
    with(|session| {
        if session.follows_frees() && !session.tell(Record { kind: malloc::UNMAPPED, address, size, ..record() }) {
            session.shared().lost_unmaps.fetch_add(1, SeqCst);
        }
    });
}

fn record() -> Record {
    Record { tid: nix::unistd::gettid().as_raw() as u32, time: now(), ..Record::default() }
}

/// Carries out an ask. A stale pointer must not fault, so the kernel reads. The calls are raw since a preloaded
/// `open` may allocate, and the descriptor is not kept since a program may close all that it does not know.
fn answer(steps: &[Step], registers: &[u64; REGISTERS], room: &mut [u8]) -> usize {
    let flags = libc::O_RDONLY | libc::O_CLOEXEC;
    // SAFETY: the path is a C string, and the descriptor is ours.
    unsafe {
        let memory = libc::syscall(libc::SYS_openat, libc::AT_FDCWD, c"/proc/self/mem".as_ptr(), flags);
        if memory < 0 {
            return 0;
        }
        let length = answer_from(memory as i32, steps, registers, room);
        libc::syscall(libc::SYS_close, memory);
        length
    }
}

impl Session {
    pub fn shared(&self) -> &Shared {
        self.channel.shared()
    }

    pub fn follows_frees(&self) -> bool {
        self.settings.follows_frees != 0
    }

    fn is_ours(&self) -> bool {
        nix::unistd::getpid().as_raw() == self.pid
    }

    fn tell(&self, record: Record) -> bool {
        self.ring.offer([record.as_bytes()])
    }

    pub fn tell_of_unloading(&self) {
        self.tell(Record { kind: malloc::UNLOADED, ..record() });
    }

    pub fn is_wanted(&self, time: u64) -> bool {
        let heartbeat = self.shared().heartbeat.load(Relaxed);
        if self.last_heartbeat.swap(heartbeat, Relaxed) != heartbeat {
            self.heard_at.store(time, Relaxed);
        }
        self.shared().is_over.load(Relaxed) == 0 && time < self.heard_at.load(Relaxed).saturating_add(SILENCE)
    }

    pub fn quit(&self) {
        self.shared().has_quit.store(1, SeqCst);
        IS_ACTIVE.store(false, SeqCst);
    }

    /// Lets the sidecar deal with the samples so far, while what they point to is there.
    pub fn await_sidecar(&self) {
        let exiting = Record { kind: malloc::EXITING, ..record() };
        let has_samples = self.serial.load(Relaxed) > 0;
        if self.has_told_exit.swap(true, Relaxed) || !has_samples || !self.tell(exiting) {
            return;
        }
        while self.shared().may_exit.load(Acquire) == 0 && self.is_wanted(now()) && now() < exiting.time + EXIT_WAIT {
            std::thread::sleep(Duration::from_micros(500));
        }
    }

    /// Each with its index.
    fn slots_for(&self, address: u64) -> impl Iterator<Item = (u64, &AtomicU64)> {
        let bucket = hash(address) >> (FILTER_BITS - BUCKETS.ilog2());
        let first = (bucket * malloc::SLOTS_IN_A_BUCKET) as u64;
        (first..).zip(self.shared().buckets.get(bucket).into_iter().flat_map(|bucket| &bucket.0))
    }

    fn find(&self, address: u64) -> Option<(u64, &AtomicU64)> {
        self.slots_for(address).find(|(_, slot)| address != 0 && (slot.load(Relaxed) ^ address) & ADDRESS_MASK == 0)
    }

    /// Returns the index of its slot. Only the caller has the block yet, so nobody frees it meanwhile.
    fn follow(&self, address: u64, value: u64) -> Option<u64> {
        if let Some((index, slot)) = self.find(address) {
            self.shared().unseen_frees.fetch_add(1, Relaxed);
            slot.store(value, Release);
            return Some(index);
        }
        let take = |slot: &AtomicU64| slot.compare_exchange(0, value, Release, Relaxed).is_ok();
        let (index, _) = self.slots_for(address).find(|(_, slot)| take(slot))?;
        filter(address).fetch_add(1, Relaxed);
        Some(index)
    }

    /// Tells whether the session goes on.
    fn sample(&self, block: &Block, countdown: &Countdown) -> bool {
        let Some(weight) = countdown.weigh(block.size, self.epoch, thread_pointer(), &self.settings) else {
            return true;
        };
        let mut record = Record { kind: block.function, address: block.address, size: block.size, weight, ..record() };
        if !self.is_wanted(record.time) {
            self.quit();
            return false;
        }
        record.slot_value =
            block.address & ADDRESS_MASK | self.serial.fetch_add(1, Relaxed) << ADDRESS_MASK.count_ones();
        let slot = match self.ring.has_headroom() {
            true if self.follows_frees() && !block.is_mapping => self.follow(block.address, record.slot_value),
            true => Some(0),
            false => None,
        };
        match slot {
            Some(slot) => self.write(Record { slot, ..record }),
            None => self.ring.count_drop(),
        }
        let interval = countdown.rewind([record.time, now()], !self.ring.has_plenty(0), &self.settings);
        self.shared().longest_interval.fetch_max(interval, Relaxed);
        true
    }

    fn ask<'a>(&self, steps: &'a mut [Step]) -> &'a [Step] {
        let length = self.shared().ask_length.load(Acquire) as usize;
        for (step, words) in steps.iter_mut().zip(&self.shared().ask).take(length) {
            *step = zerocopy::transmute!(words.each_ref().map(|word| word.load(Relaxed)));
        }
        steps.get(..length).unwrap_or_default()
    }

    #[inline(never)]
    fn write(&self, mut record: Record) {
        record.registers = present_registers();
        let sp = record.registers[SP] as usize;
        let taken = ROOMS.iter().find(|(is_taken, _)| !is_taken.swap(true, Acquire));
        let (mut answers, mut spare): (&[u8], &mut [u8]) = (&[], &mut []);
        if let Some((_, room)) = taken {
            // SAFETY: see `ROOMS`.
            let room = unsafe { &mut *room.0.get() };
            let steps = self.ask(&mut room.steps);
            let length = if steps.is_empty() { 0 } else { answer(steps, &record.registers, &mut room.answers) };
            answers = room.answers.get(..length).unwrap_or_default();
            spare = &mut room.stack;
        }
        record.own_code = OWN_CODE.each_ref().map(|end| end.load(Relaxed));
        record.answers_length = answers.len() as u64;
        record.used_stack = self.bounds.used(sp).unwrap_or(0) as u64;
        // SAFETY: the record and the answers are ours, and `stack` returns only readable memory.
        unsafe { self.ring.push_raw(&[record.as_bytes(), answers, self.bounds.stack(sp, MAX_STACK, spare)]) };
        if let Some((is_taken, _)) = taken {
            is_taken.store(false, Release);
        }
    }
}
