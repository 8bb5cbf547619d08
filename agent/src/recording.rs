//! One recording: what is turned on in the VM for it, and what its events write to the ring.

use std::fs::File;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use stackweave_jvmti::{Capability, Event, Jni, Jvmti, Local};
use stackweave_wire::control::{MAX_MESSAGE, Notice, Request, Settings, encode};
use stackweave_wire::record::{self, Frame, Header};
use stackweave_wire::ring::Ring;
use zerocopy::IntoBytes;

use crate::allocations::{self, Survivors, Watched};
use crate::classes::Classes;
use crate::control::Connection;
use crate::handler::{self, Sampler};
use crate::lock;
use crate::outbox::Outbox;
use crate::signal::Claim;
use crate::timers::Timers;

/// Tokens are never reused, so one that an earlier recording left with a thread settles nothing.
static NEXT_TOKEN: AtomicU64 = AtomicU64::new(1);

/// How long the last records may wait for room in the ring.
const FLUSH_WAIT: Duration = Duration::from_secs(5);

/// What takes CPU samples.
struct Sampling {
    /// They end before the signal is given back.
    timers: Option<Arc<Timers>>,
    claim: Claim,
}

pub struct Recording {
    jvmti: Jvmti,
    pub connection: Arc<Connection>,
    settings: Settings,
    ring: Arc<Ring>,
    pub classes: Classes,
    sampling: Mutex<Option<Sampling>>,
    outbox: Outbox,
    watched: Watched,
}

impl Recording {
    pub fn start(jvmti: Jvmti, connection: Arc<Connection>, settings: Settings, ring: &File) -> Result<Self, String> {
        let memory = memmap2::MmapRaw::map_raw(ring).map_err(|error| format!("cannot map the ring: {error}"))?;
        let ring = Arc::new(Ring::new(memory).ok_or("the ring has a wrong size")?);
        let classes = Classes::new(jvmti, settings.monitors || settings.alloc_interval.is_some());
        if settings.signals {
            handler::set_lacks_method_ids(false);
            handler::activate(Sampler::new(ring.clone(), &settings)?);
        }
        let (outbox, watched) = (Outbox::new(ring.clone()), Watched::default());
        let recording =
            Self { jvmti, connection, settings, ring, classes, sampling: Mutex::default(), outbox, watched };
        if recording.settings.signals {
            recording.claim_signal();
        }
        Ok(recording)
    }

    /// The sidecar learns from the ring whether there was one.
    fn claim_signal(&self) {
        let sampling = Claim::take().map(|claim| {
            let timers = self.settings.timer_period.map(|period| Arc::new(Timers::start(period, claim.signal())));
            Sampling { timers, claim }
        });
        self.ring.set_signal(sampling.as_ref().map(|sampling| sampling.claim.signal()));
        *lock(&self.sampling) = sampling;
    }

    fn timers(&self) -> Option<Arc<Timers>> {
        lock(&self.sampling).as_ref()?.timers.clone()
    }

    /// Lets go of a signal that has been taken over. Timers move to another, and a sidecar's events to the walker.
    fn check_signal(&self) {
        let Some(lost) = lock(&self.sampling).take_if(|sampling| !sampling.claim.holds()) else { return };
        match lost.timers {
            Some(timers) => {
                timers.stop();
                self.claim_signal();
            }
            None => self.ring.set_signal(None),
        }
    }

    /// Never waits.
    pub fn notify(&self, notice: &Notice) {
        self.connection.try_send(notice);
    }

    /// Needs a live VM and a Java thread. Calling it twice does no harm.
    pub fn start_java_events(&self) {
        let start = || {
            for event in [Event::ClassLoad, Event::ClassPrepare, Event::ThreadStart] {
                self.jvmti.notify(event, true)?;
            }
            if self.settings.monitors {
                self.jvmti.add_capability(Capability::MonitorEvents)?;
                self.jvmti.notify(Event::MonitorContendedEntered, true)?;
                self.jvmti.notify(Event::MonitorContendedEnter, true)?;
            }
            if self.settings.live {
                self.jvmti.add_capability(Capability::GarbageCollectionEvents)?;
                self.jvmti.notify(Event::GarbageCollectionFinish, true)?;
            }
            if let Some(interval) = self.settings.alloc_interval {
                self.jvmti.start_heap_sampling(interval as i32)?;
                self.jvmti.notify(Event::SampledObjectAlloc, true)?;
            }
            stackweave_jvmti::Result::Ok(())
        };
        if let Err(error) = start() {
            self.notify(&Notice::Failed(error.to_string()));
        }
    }

    /// Whether it is worth waiting to hear that the sidecar can walk stacks.
    pub fn awaits_walker(&self) -> bool {
        self.settings.signals && self.classes.is_limited() && !handler::has_walker() && !handler::knows_threads()
    }

    /// Does the slow part of the start on the control thread, in short calls that hold up no safepoint.
    pub fn learn_vm(&self, jni: Jni<'_>) {
        if self.settings.signals
            && let Err(cause) = handler::learn_threads(self.jvmti, jni)
        {
            self.notify(&Notice::Warning(cause.into()));
        }
        jni.in_frame(self, |jni, this| {
            for (index, class) in this.jvmti.loaded_classes(jni).unwrap_or_default().into_iter().enumerate() {
                // All of them take long in a large program.
                if index % 32 == 0 {
                    this.connection.take_what_the_handler_needs();
                }
                this.classes.add(this.jvmti, jni, class);
            }
        });
    }

    pub fn stop_sampling(&self) {
        if let Some(timers) = self.timers() {
            timers.stop();
        }
        handler::deactivate();
        lock(&self.sampling).take();
        for event in [Event::SampledObjectAlloc, Event::MonitorContendedEnter, Event::MonitorContendedEntered] {
            let _ = self.jvmti.notify(event, false);
        }
    }

    pub fn stop_java_events(&self) {
        for event in [Event::ClassLoad, Event::ClassPrepare, Event::ThreadStart, Event::GarbageCollectionFinish] {
            let _ = self.jvmti.notify(event, false);
        }
        // Only one agent at a time can sample the heap.
        let _ = self.jvmti.relinquish_capability(Capability::SampledObjectAllocEvents);
    }

    /// Frees the references that the recording holds in the VM.
    pub fn release(&self, jni: Jni<'_>) {
        self.classes.clear(jni);
        self.watched.clear(jni);
    }

    pub fn do_chores(&self, jni: Option<Jni<'_>>) {
        self.check_signal();
        if let Some(cause) = self.timers().and_then(|timers| timers.rescan()) {
            self.notify(&Notice::Warning(cause));
        }
        if let Some(jni) = jni {
            self.classes.sweep(jni);
            self.outbox.send(handler::header(record::RELEASED), &self.watched.sweep(jni));
        }
        self.outbox.flush();
    }

    pub fn serve(&self, request: Request, jni: Option<Jni<'_>>) {
        match request {
            Request::Proceed => {}
            Request::Hints(hints) => handler::set_hints(hints),
            Request::Name(ids) => self.send_names(&ids, jni),
            Request::Stop => self.stop(jni),
        }
    }

    fn stop(&self, jni: Option<Jni<'_>>) {
        if let Some(warning) = self.timers().and_then(|timers| timers.blocked_threads()) {
            self.connection.send(&Notice::Warning(warning));
        }
        self.stop_sampling();
        if let Some(jni) = jni.filter(|_| self.settings.live) {
            self.settle_survivors(jni);
        }
        let start = Instant::now();
        while !self.outbox.flush() && start.elapsed() < FLUSH_WAIT {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.connection.send(&Notice::Stopped);
    }

    fn settle_survivors(&self, jni: Jni<'_>) {
        let Survivors { mut tokens, caveat } = self.watched.survivors(self.jvmti, jni);
        tokens.sort_unstable_by_key(|(_, samples)| *samples);
        for alike in tokens.chunk_by(|(_, a), (_, b)| a == b) {
            let Some(&(_, weight)) = alike.first() else { continue };
            let tokens: Vec<u64> = alike.iter().map(|(token, _)| *token).collect();
            self.outbox.send(Header { weight, ..handler::header(record::SETTLED) }, &tokens);
        }
        if let Some(caveat) = caveat {
            self.connection.send(&Notice::Warning(caveat.into()));
        }
    }

    fn send_names(&self, ids: &[u64], jni: Option<Jni<'_>>) {
        let (mut batch, mut size) = (Vec::new(), 0);
        for &id in ids {
            let (name, details) = jni.and_then(|jni| self.classes.name(self.jvmti, jni, id as usize)).unzip();
            if let Some(details) = details {
                self.connection.send_packet(&details.encode());
            }
            size += encode(&name).len() + 10;
            batch.push((id, name));
            if size > MAX_MESSAGE / 2 {
                self.connection.send(&Notice::Methods(std::mem::take(&mut batch)));
                size = 0;
            }
        }
        self.connection.send(&Notice::Methods(batch));
    }

    pub fn thread_start(&self, thread: Local<'_>) {
        let tid = nix::unistd::gettid().as_raw();
        if let Some(timers) = self.timers() {
            timers.add_current(tid);
        }
        let name = self.jvmti.thread_name(thread).unwrap_or_default().chars().take(256).collect();
        self.notify(&Notice::ThreadStart { tid: tid as u32, name });
    }

    /// Writes the current Java stack with a class as its leaf.
    fn push_java_event(&self, mut header: Header, class: Local<'_>) -> bool {
        if !self.ring.has_headroom() {
            self.ring.count_drop();
            return false;
        }
        let stack = self.jvmti.stack_trace(self.settings.max_frames).unwrap_or_default();
        let frame = |info: &stackweave_jvmti::sys::FrameInfo| Frame {
            bci: info.location as i32,
            padding: 0,
            method: info.method as u64,
        };
        let frames: Vec<Frame> = stack.iter().map(frame).collect();
        header.frames = frames.len() as u64;
        header.flags =
            record::TRUSTED | if frames.len() == self.settings.max_frames.into() { record::FRAMES_CUT } else { 0 };
        let class = self.jvmti.class_signature(class).unwrap_or_default();
        self.ring.push([header.as_bytes(), frames.as_bytes(), class.as_bytes()])
    }

    pub fn allocation(&self, jni: Jni<'_>, object: Local<'_>, class: Local<'_>, size: u64) {
        let Some(interval) = self.settings.alloc_interval else { return };
        let header = Header { weight: allocations::weight(size, interval), ..handler::header(record::ALLOCATION) };
        if !self.settings.live {
            self.push_java_event(header, class);
        } else if let Some(candidate) = self.watched.admit(header.weight, interval, header.time) {
            let token = NEXT_TOKEN.fetch_add(1, Relaxed);
            if self.push_java_event(Header { token, ..header }, class)
                && !self.watched.add(jni, object, token, candidate)
            {
                self.outbox.send(handler::header(record::RELEASED), &[token]);
            }
        }
    }

    /// The stack is taken before the wait, so that nothing is added to the time for which the monitor is held.
    pub fn monitor_wait(&self, class: Local<'_>) {
        let token = NEXT_TOKEN.fetch_add(1, Relaxed);
        let pushed = self.push_java_event(Header { token, ..handler::header(record::MONITOR) }, class);
        let is_remembered = self.jvmti.set_thread_word(if pushed { token as usize } else { 0 }).is_ok();
        if pushed && !is_remembered {
            self.outbox.send(handler::header(record::RELEASED), &[token]);
        }
    }

    pub fn monitor_entered(&self) {
        if let Ok(token @ 1..) = self.jvmti.thread_word() {
            self.outbox.send(handler::header(record::SETTLED), &[token as u64]);
        }
    }
}
