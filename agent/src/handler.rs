//! The signal handler. It allocates nothing, takes no lock, touches no `thread_local!` and cannot panic.
#![deny(clippy::indexing_slicing, clippy::panic)]

use std::ffi::{c_int, c_void};
use std::ptr::{self, null_mut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, OnceLock};

use memmap2::MmapRaw;
use stackweave_jvmti::{AsyncGetCallTrace, CallFrame, Jni, Jvmti};
use stackweave_wire::control::{Settings, VmHints};
use stackweave_wire::record::{self, Header};
use stackweave_wire::ring::Ring;
use zerocopy::{FromZeros, IntoBytes};

use crate::answers::{MAX_ANSWERS, OwnMemory};
use crate::arch::{
    IP, SHORTEST_INSTRUCTION, SP, allow_misalignment, has_arguments, is_in_body, on_stack, registers, set_ip,
};
use crate::history::History;
use crate::stack_bounds::StackBounds;

/// Handlers that can run at once. A slot's memory is untouched until it is needed.
const SLOTS: usize = 128;
/// For a stack of unknown size: first the handler runs here, and then the copy goes here.
const SPARE_STACK: usize = ROOM_TO_WALK;
const MAX_STACK: usize = 256 * 1024;
/// The stack that a handler needs to copy the interrupted one, with a margin.
const ROOM_TO_COPY: usize = 2 * 1024;
/// And to call `AsyncGetCallTrace`, whose register maps take several KB each, with the VM's guard pages. Java code
/// always has more, since the VM keeps 80 KB free below it (`StackShadowPages`).
const ROOM_TO_WALK: usize = 64 * 1024;

/// How to get from a pthread to its `JNIEnv` without `GetEnv`, which can reach `malloc`.
struct JavaThreads {
    asgct: AsyncGetCallTrace,
    /// The pthread key under which HotSpot keeps its object for the thread.
    key: libc::pthread_key_t,
    /// The first word of a plain `JavaThread`. The collector's threads have smaller objects under the same key.
    vtable: usize,
    env_offset: usize,
    jni_functions: usize,
}

pub struct Sampler {
    ring: Arc<Ring>,
    max_frames: usize,
    always_copy: bool,
    bounds: StackBounds,
    memory: OwnMemory,
    scratch: MmapRaw,
    taken: [AtomicBool; SLOTS],
    history: History,
}

/// The memory of one handler.
struct Slot<'a> {
    frames: &'a mut [CallFrame],
    spare: &'a mut [u8],
    answers: &'a mut [u8],
}

static SAMPLER: AtomicPtr<Sampler> = AtomicPtr::new(null_mut());
/// Handlers that may be using the sampler.
static INSIDE: AtomicUsize = AtomicUsize::new(0);
static SILENCED: AtomicBool = AtomicBool::new(false);
static THREADS: OnceLock<JavaThreads> = OnceLock::new();
static HINTS: OnceLock<VmHints> = OnceLock::new();
static CONTINUATION_ENTRY: AtomicUsize = AtomicUsize::new(usize::MAX);
static LACKS_METHOD_IDS: AtomicBool = AtomicBool::new(false);

pub fn now() -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call is async-signal-safe, and `now` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    (now.tv_sec as u64).wrapping_mul(1_000_000_000).wrapping_add(now.tv_nsec as u64)
}

/// A record of this thread at this moment.
pub fn header(kind: u16) -> Header {
    // SAFETY: the call takes no arguments, and is async-signal-safe.
    let tid = unsafe { libc::syscall(libc::SYS_gettid) };
    Header { kind, tid: tid as u32, time: now(), weight: 1, ..Header::new_zeroed() }
}

pub fn set_hints(hints: VmHints) {
    let _ = HINTS.set(hints);
}

/// Whether the sidecar has said that it can walk this VM's stacks.
pub fn has_walker() -> bool {
    HINTS.get().is_some()
}

/// Until then it takes no Java frames.
pub fn knows_threads() -> bool {
    THREADS.get().is_some()
}

/// Leaves every stack to the walker, or not.
pub fn set_lacks_method_ids(lacks: bool) {
    LACKS_METHOD_IDS.store(lacks, SeqCst);
}

/// Names `Continuation.run`. `AsyncGetCallTrace` passes over a virtual thread's frozen frames in silence.
pub fn set_continuation_entry(method: usize) {
    CONTINUATION_ENTRY.store(method, Relaxed);
}

/// Finds the way to a `JNIEnv` from the current thread's, which must be attached.
pub fn learn_threads(jvmti: Jvmti, jni: Jni<'_>) -> Result<(), &'static str> {
    if knows_threads() {
        return Ok(());
    }
    let asgct = AsyncGetCallTrace::find().ok_or("this JVM has no AsyncGetCallTrace")?;
    let unknown = "this JVM's thread layout is unknown, so AsyncGetCallTrace is not used";
    let thread = jni.in_frame(&jvmti, |jni, jvmti| jni.eetop(jvmti.current_thread(jni).ok()?)).ok_or(unknown)?;
    let env_offset = jni.address().checked_sub(thread).filter(|offset| *offset < 1 << 14).ok_or(unknown)?;
    // SAFETY: glibc answers null for a key that does not exist.
    let key = (0..1024).find(|key| unsafe { libc::pthread_getspecific(*key) } as usize == thread).ok_or(unknown)?;
    // SAFETY: both addresses lie in this thread's own live `JavaThread`.
    let (vtable, jni_functions) = unsafe { (word(thread), word(jni.address())) };
    let _ = THREADS.set(JavaThreads { asgct, key, vtable, env_offset, jni_functions });
    Ok(())
}

unsafe fn word(address: usize) -> usize {
    // SAFETY: the caller passes a readable, aligned address.
    unsafe { (address as *const usize).read_volatile() }
}

pub fn activate(sampler: Sampler) {
    SAMPLER.store(Box::into_raw(Box::new(sampler)), SeqCst);
}

pub fn deactivate() {
    let sampler = SAMPLER.swap(null_mut(), SeqCst);
    if !sampler.is_null() && wait_for_handlers() {
        // SAFETY: the pointer came from `Box::into_raw`, and no handler has it or can get it.
        drop(unsafe { Box::from_raw(sampler) });
    }
}

/// Keeps handlers out of a VM that is being torn down.
pub fn silence() {
    SILENCED.store(true, SeqCst);
    wait_for_handlers();
}

fn wait_for_handlers() -> bool {
    (0..1000).any(|_| {
        let idle = INSIDE.load(SeqCst) == 0;
        if !idle {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        idle
    })
}

/// The bytes that are left below the caller, if that is on its thread's alternate signal stack.
#[inline(always)]
fn room_on_alternate_stack(context: &libc::ucontext_t) -> Option<usize> {
    let (stack, marker) = (&context.uc_stack, 0u8);
    (&raw const marker as usize).checked_sub(stack.ss_sp as usize).filter(|room| *room < stack.ss_size)
}

/// It takes next to no stack until it knows that there is more.
pub extern "C" fn on_signal(_: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    allow_misalignment();
    // SAFETY: the call gives the address of this thread's own variable.
    let errno = unsafe { *libc::__errno_location() };
    // Until here another handler can jump out of this one, so there must be nothing to undo.
    crate::masking::hold_others();
    let mut mark = 0;
    let mark = &raw mut mark;
    // SAFETY: it is a local. By it the sidecar tells the kernel's samples of this handler from the target's.
    unsafe { mark.write_volatile(record::IN_HANDLER ^ mark as u64) };
    INSIDE.fetch_add(1, SeqCst);
    // SAFETY: what the kernel has passed is a valid siginfo and context. `INSIDE` keeps the sampler alive.
    unsafe {
        if let Some(sampler) = SAMPLER.load(SeqCst).as_ref()
            && !SILENCED.load(SeqCst)
            && has_arguments(info as usize, context as usize, mark as usize)
            && let Some(weight) = info.as_ref().and_then(periods)
            && let Some(context) = context.cast::<libc::ucontext_t>().as_ref()
            && room_on_alternate_stack(context).is_none_or(|room| room >= ROOM_TO_COPY)
        {
            sampler.sample(context, weight);
        }
        *libc::__errno_location() = errno;
        mark.write_volatile(0);
    }
    INSIDE.fetch_sub(1, SeqCst);
}

/// How many periods a signal stands for. `None` if it is not ours, as when a terminal is resized.
fn periods(info: &libc::siginfo_t) -> Option<u64> {
    const POLL_IN: c_int = 1;
    match info.si_code {
        POLL_IN => Some(1),
        // SAFETY: a timer's signal has a value, and its `si_overrun` lies where `kill` has `si_uid`.
        libc::SI_TIMER => unsafe {
            (info.si_value().sival_ptr as usize == crate::timers::MARK).then(|| u64::from(info.si_uid()) + 1)
        },
        _ => None,
    }
}

impl Sampler {
    pub fn new(ring: Arc<Ring>, settings: &Settings) -> Result<Self, String> {
        let max_frames = usize::from(settings.max_frames.max(1));
        let size = SLOTS * Self::slot_size(max_frames);
        let scratch = memmap2::MmapOptions::new().len(size).no_reserve_swap().map_anon();
        let scratch = scratch.map_err(|error| format!("no memory for stacks: {error}"))?;
        let _ = scratch.advise(memmap2::Advice::NoHugePage);
        Ok(Self {
            ring,
            max_frames,
            always_copy: settings.always_copy,
            bounds: StackBounds::discover(),
            memory: OwnMemory::open(),
            scratch: scratch.into(),
            taken: [const { AtomicBool::new(false) }; SLOTS],
            history: History::new(),
        })
    }

    fn slot_size(max_frames: usize) -> usize {
        max_frames * size_of::<CallFrame>() + SPARE_STACK + MAX_ANSWERS
    }

    /// # Safety
    /// `context` is that of the signal which is being handled.
    #[inline(never)]
    unsafe fn sample(&self, context: &libc::ucontext_t, weight: u64) {
        if self.ring.is_full() {
            return self.ring.count_drop();
        }
        let Some((slot, taken)) = self.taken.iter().enumerate().find(|(_, taken)| !taken.swap(true, Acquire)) else {
            return self.ring.count_drop();
        };
        // SAFETY: the slot lies in the mapping and is this handler's alone until `taken` is cleared.
        unsafe {
            let start = self.scratch.as_mut_ptr().add(slot * Self::slot_size(self.max_frames));
            let spare = std::slice::from_raw_parts_mut(start, SPARE_STACK);
            let answers = std::slice::from_raw_parts_mut(start.add(SPARE_STACK), MAX_ANSWERS);
            let frames = std::slice::from_raw_parts_mut(start.add(SPARE_STACK + MAX_ANSWERS).cast(), self.max_frames);
            self.write(context, weight, Slot { frames, spare, answers });
        }
        taken.store(false, Release);
    }

    unsafe fn write(&self, context: &libc::ucontext_t, weight: u64, slot: Slot<'_>) {
        let Slot { frames, spare, answers } = slot;
        let registers = registers(context);
        let (sp, ip) = (registers[SP] as usize, registers[IP]);
        let header = Header { weight, registers, ..header(record::SIGNAL) };
        let Some(past) = self.history.of(header.tid).filter(|past| !past.is_resting(header.time)) else {
            self.ring.push([header.as_bytes()]);
            return;
        };
        let (had_walker, mut count, mut native_bytes, stack_size) = (has_walker(), 0, None, self.bounds.used(sp));
        // The sidecar walks a copy at a tenth of what the walk of a deep stack costs the thread.
        let is_for_walker = !self.always_copy
            && had_walker
            && stack_size.is_some_and(|size| past.is_deep(size) && size <= MAX_STACK && self.ring.has_plenty(size));
        // An alternate stack cannot be left: the next signal would start at its top again, over this one's frame.
        let alternate_room = room_on_alternate_stack(context);
        let has_room = alternate_room.is_none_or(|room| room >= ROOM_TO_WALK);
        let may_walk = !is_for_walker && has_room;
        let mut is_in_doubt = false;
        if let Some((threads, thread)) =
            current_java_thread().filter(|(_, thread)| may_walk && is_worth_asking(*thread, ip))
        {
            // SAFETY: the environment is this thread's, and the context is the signal's.
            let mut walk = || count = unsafe { threads.walk(thread, context, frames) };
            if alternate_room.or(self.bounds.room(sp)).is_some_and(|room| room >= ROOM_TO_WALK) {
                walk();
            } else {
                // SAFETY: the spare stack has `ROOM_TO_WALK` bytes, and the walk cannot panic.
                unsafe { on_stack(spare, walk) };
            }
            native_bytes =
                frames.get(..count).filter(|_| had_walker).and_then(|frames| bytes_above_java(frames, thread, sp, ip));
            let root = frames.get(count.wrapping_sub(1)).filter(|_| count < self.max_frames);
            native_bytes = native_bytes.filter(|_| root.is_none_or(|root| past.has_usual_root(root.method)));
            is_in_doubt = root.is_some() && !past.is_root_settled();
            past.count_frames(count, stack_size.filter(|_| count < self.max_frames));
        }
        let whole = self.always_copy || is_in_doubt || native_bytes.is_none();
        let is_asked = whole && has_room && stack_size.is_some() && current_java_thread().is_some();
        let answers = if is_asked { self.memory.answer(&registers, answers) } else { &[] };
        let flags = [
            (!answers.is_empty(), record::HAS_ANSWERS),
            (count == self.max_frames, record::FRAMES_CUT),
            (whole, record::WHOLE_STACK),
            (native_bytes.is_some(), record::TRUSTED),
        ];
        let flags = flags.iter().filter(|(set, _)| *set).fold(0, |all, (_, flag)| all | flag);
        let header = Header { flags, frames: count as u64, token: answers.len() as u64, ..header };
        let wanted = native_bytes.filter(|_| !whole).unwrap_or(MAX_STACK).min(MAX_STACK);
        let frames =
            ptr::slice_from_raw_parts(frames.as_ptr().cast(), count.min(frames.len()) * size_of::<CallFrame>());
        // SAFETY: the header, the frames and the answers are ours, and `stack` returns only readable memory.
        unsafe { self.ring.push_raw(&[header.as_bytes(), frames, answers, self.bounds.stack(sp, wanted, spare)]) };
        past.count_walk(header.time, now());
    }
}

impl JavaThreads {
    /// Returns the number of frames.
    ///
    /// A timer interrupts after the instruction that took the time, so compiled code is looked up just before its pc.
    /// `AsyncGetCallTrace` itself takes the scope that follows (`find_initial_Java_frame` in forte.cpp).
    ///
    /// # Safety
    /// `thread` is the current one, and `context` is that of the signal which is being handled.
    #[inline(never)]
    unsafe fn walk(&self, thread: usize, context: &libc::ucontext_t, frames: &mut [CallFrame]) -> usize {
        // SAFETY: all-zero is a valid context. The kernel's is shorter than glibc's, so only its registers are read.
        let mut copy: libc::ucontext_t = unsafe { std::mem::zeroed() };
        copy.uc_mcontext = context.uc_mcontext;
        let ip = registers(context)[IP];
        if HINTS.get().is_some_and(|hints| hints.code_cache.contains(&ip)) {
            set_ip(&mut copy, ip - SHORTEST_INSTRUCTION);
        }
        // SAFETY: by the caller's promise. Where there are hints, `ip` is in the body of its code, and so is the instruction before.
        unsafe { self.asgct.call(thread + self.env_offset, (&raw mut copy).cast(), frames) }.max(0) as usize
    }
}

fn current_java_thread() -> Option<(&'static JavaThreads, usize)> {
    let threads = THREADS.get()?;
    // SAFETY: the key holds null or this thread's own live object, whose type is checked before its inside is read.
    unsafe {
        let thread = libc::pthread_getspecific(threads.key) as usize;
        let is_java = thread != 0 && word(thread) == threads.vtable;
        (is_java && word(thread + threads.env_offset) == threads.jni_functions).then_some((threads, thread))
    }
}

fn last_java_sp(thread: usize, hints: &VmHints) -> usize {
    // SAFETY: the offset comes from the VM's own description of a `JavaThread`.
    unsafe { word(thread + usize::from(hints.last_java_sp & !7)) }
}

/// `AsyncGetCallTrace` is right in the body of compiled code and under a native method. In an epilogue or the
/// interpreter it can follow a stale frame pointer and give no sign, so it is not called there if there is a walker.
fn is_worth_asking(thread: usize, ip: u64) -> bool {
    let Some(hints) = HINTS.get() else { return true };
    if LACKS_METHOD_IDS.load(Relaxed) {
        return false;
    }
    let has_left_java = last_java_sp(thread, hints) != 0;
    if !hints.code_cache.contains(&ip) {
        return has_left_java;
    }
    // SAFETY: the thread was running at `ip`.
    !has_left_java && !hints.interpreter.contains(&ip) && unsafe { is_in_body(ip) }
}

/// The size of the native frames on top of `frames`, if `frames` can be trusted. In a call into the VM,
/// `AsyncGetCallTrace` can pick a neighbouring inlining scope.
fn bytes_above_java(frames: &[CallFrame], thread: usize, sp: usize, ip: u64) -> Option<usize> {
    let (top, hints, continuation) = (frames.first()?, HINTS.get()?, CONTINUATION_ENTRY.load(Relaxed));
    if frames.iter().any(|frame| frame.method == 0 || frame.method == continuation) {
        return None;
    }
    if hints.code_cache.contains(&ip) {
        return Some(0);
    }
    // A coroutine's stack may lie anywhere. Its copy ends where it does.
    (top.bci == CallFrame::NATIVE).then(|| last_java_sp(thread, hints).wrapping_sub(sp))
}
