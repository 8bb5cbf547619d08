//! One recording: what is turned on in the VM for it, and what its events write to the ring.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use stackweave_jvmti::{Capability, Event, Jni, Jvmti, Local};
use stackweave_wire::control::{MAX_MESSAGE, Notice, Request, Settings, encode};
use stackweave_wire::record::{self, Frame, Header};
use stackweave_wire::ring::Ring;
use zerocopy::IntoBytes;

use crate::allocations::{self, Watched};
use crate::classes::Classes;
use crate::control::Connection;
use crate::handler::{self, Sampler};
use crate::timers::Timers;

/// Tokens are never reused, so one that an earlier recording left with a thread settles nothing.
static NEXT_TOKEN: AtomicU64 = AtomicU64::new(1);

pub struct Recording {
    jvmti: Jvmti,
    pub connection: Arc<Connection>,
    settings: Settings,
    ring: Arc<Ring>,
    pub classes: Classes,
    timers: Option<Timers>,
    watched: Watched,
}

impl Recording {
    pub fn start(jvmti: Jvmti, connection: Arc<Connection>, settings: Settings, ring: &File) -> Result<Self, String> {
        let memory = memmap2::MmapRaw::map_raw(ring).map_err(|error| format!("cannot map the ring: {error}"))?;
        let ring = Arc::new(Ring::new(memory).ok_or("the ring has a wrong size")?);
        let classes = Classes::new(jvmti, settings.monitors || settings.alloc_interval.is_some());
        if settings.signals {
            handler::set_lacks_method_ids(false);
            handler::activate(Sampler::new(ring.clone(), &settings)?)?;
        }
        let timers = settings.timer_period.map(Timers::start);
        Ok(Self { jvmti, connection, settings, ring, classes, timers, watched: Watched::default() })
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
        self.classes.add_loaded(self.jvmti, jni);
    }

    pub fn stop_sampling(&self) {
        if let Some(timers) = &self.timers {
            timers.stop();
        }
        handler::deactivate();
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
        if let Some(cause) = self.timers.as_ref().and_then(Timers::rescan) {
            self.notify(&Notice::Warning(cause));
        }
        if let Some(jni) = jni {
            self.classes.sweep(jni);
            self.watched.sweep(jni);
        }
    }

    pub fn serve(&self, request: Request, jni: Option<Jni<'_>>) {
        match request {
            Request::Proceed => {}
            Request::Hints(hints) => handler::set_hints(hints),
            Request::Name(ids) => self.send_names(&ids, jni),
            Request::Stop => {
                self.stop_sampling();
                if let Some(jni) = jni.filter(|_| self.settings.live) {
                    let (tokens, caveat) = self.watched.survivors(self.jvmti, jni);
                    for batch in tokens.chunks(1024) {
                        self.ring.push([handler::header(record::SETTLED).as_bytes(), batch.as_bytes()]);
                    }
                    caveat.into_iter().for_each(|caveat| self.connection.send(&Notice::Warning(caveat.into())));
                }
                self.connection.send(&Notice::Stopped);
            }
        }
    }

    fn send_names(&self, ids: &[u64], jni: Option<Jni<'_>>) {
        let (mut batch, mut size) = (Vec::new(), 0);
        for &id in ids {
            let name = jni.and_then(|jni| self.classes.name(self.jvmti, jni, id as usize));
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
        if let Some(timers) = &self.timers {
            timers.add_current(tid);
        }
        let name = self.jvmti.thread_name(thread).unwrap_or_default().chars().take(256).collect();
        self.notify(&Notice::ThreadStart { tid: tid as u32, name });
    }

    /// Writes the current Java stack with a class as its leaf.
    fn push_java_event(&self, mut header: Header, class: Local<'_>) -> bool {
        if self.ring.is_full() {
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
        let token = if self.settings.live { NEXT_TOKEN.fetch_add(1, Relaxed) } else { 0 };
        let header =
            Header { weight: allocations::weight(size, interval), token, ..handler::header(record::ALLOCATION) };
        if self.push_java_event(header, class) && self.settings.live {
            self.watched.add(jni, object, token);
        }
    }

    /// The stack is taken before the wait, so that nothing is added to the time for which the monitor is held.
    pub fn monitor_wait(&self, class: Local<'_>) {
        let token = NEXT_TOKEN.fetch_add(1, Relaxed);
        let pushed = self.push_java_event(Header { token, ..handler::header(record::MONITOR) }, class);
        let _ = self.jvmti.set_thread_word(if pushed { token as usize } else { 0 });
    }

    pub fn monitor_entered(&self) {
        if let Ok(token @ 1..) = self.jvmti.thread_word() {
            self.ring.push([handler::header(record::SETTLED).as_bytes(), (token as u64).as_bytes()]);
        }
    }
}
