//! The agent's state, its start, and the routing of JVMTI's events.

use std::process::Child;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use nix::sys::eventfd::{EfdFlags, EventFd};
use stackweave_jvmti::{Capability, CompiledMethod, Event, Handler, Jni, Jvmti, Local, Vm};
use stackweave_wire::control::{EXIT_REFUSED, Notice};

use crate::map_file::Maps;
use crate::options::Options;
use crate::recording::Recording;
use crate::{control, launcher, lock, sidecar, warn};

/// How long the VM's start may wait for the first sample to be possible.
const START_WAIT: Duration = Duration::from_secs(5);
/// How long its exit may wait for a sidecar to ask for the last names.
const NAMES_WAIT: Duration = Duration::from_secs(2);
/// How long its exit may wait for the agent's own sidecar to write the file.
const FILE_WAIT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arrival {
    Startup,
    Attach,
}

pub enum Failure {
    /// The sidecar tells why: the options are wrong, or it has attached to a VM that is still starting.
    Refused,
    Broken(String),
}

impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Broken(error.to_string())
    }
}

pub struct Agent {
    pub vm: Vm,
    pub jvmti: Jvmti,
    pub arrival: Arrival,
    /// Whether threads can attach to the VM.
    pub vm_is_live: AtomicBool,
    /// Wakes the control thread when the VM becomes live.
    pub bell: EventFd,
    pub may_proceed: AtomicBool,
    pub maps: Maps,
    pub recording: Mutex<Option<Arc<Recording>>>,
    own_sidecar: Mutex<Option<Child>>,
}

static AGENT: OnceLock<Agent> = OnceLock::new();

pub fn load(vm: Vm, text: &str, arrival: Arrival) -> Result<(), Failure> {
    let options = Options::parse(text);
    // Programs copy their own arguments to the JVMs that they start, which are not the launcher's own command.
    let launched = options.launcher.filter(|launcher| *launcher == nix::unistd::getppid().as_raw());
    if let (Some(launcher), Some(lobby)) = (launched, &options.lobby)
        && options.children
    {
        // SAFETY: this is the `java` program's start. Its only other thread is waiting for this one to end.
        unsafe { launcher::pass_on(launcher, lobby) };
    }
    let agent = match AGENT.get() {
        Some(agent) => agent,
        None => create(vm, &options, arrival)?,
    };
    if arrival == Arrival::Startup && options.launcher == launched {
        agent.maps.keep(agent.jvmti, options.style).unwrap_or_else(warn);
    }
    if options.start {
        agent.start_sidecar(&options, text)?;
    } else if options.launcher.is_some() {
        let is_announced = options.lobby.is_some_and(|lobby| launcher::announce(&lobby, START_WAIT).is_ok());
        // From another network namespace the lobby is out of reach, but the launcher looks for its own command.
        if !is_announced && launched.is_some() {
            wait_until(START_WAIT, || agent.may_proceed.load(SeqCst));
        }
    } else if !options.others.is_empty() {
        warn(format_args!("without `start`, these agent options do nothing: {}", options.others.join(",")));
    }
    Ok(())
}

fn create(vm: Vm, options: &Options, arrival: Arrival) -> Result<&'static Agent, Failure> {
    let jvmti = vm.jvmti().ok_or_else(|| match arrival {
        Arrival::Startup => Failure::Broken("this JVM has no JVMTI".into()),
        Arrival::Attach => Failure::Refused,
    })?;
    for capability in [Capability::SourceFileName, Capability::LineNumbers, Capability::CompiledMethodLoadEvents] {
        jvmti.add_capability(capability)?;
    }
    let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
    let agent = AGENT.get_or_init(|| Agent {
        vm,
        jvmti,
        arrival,
        vm_is_live: AtomicBool::new(arrival == Arrival::Attach),
        bell,
        may_proceed: AtomicBool::new(false),
        maps: Maps::new(options.style),
        recording: Mutex::default(),
        own_sidecar: Mutex::default(),
    });
    jvmti.set_handler(agent)?;
    jvmti.notify(Event::VmInit, true)?;
    jvmti.notify(Event::VmDeath, true)?;
    control::listen(agent)?;
    Ok(agent)
}

fn wait_until(limit: Duration, mut done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !done() {
        if start.elapsed() > limit {
            return false;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    true
}

impl Agent {
    fn start_sidecar(&self, options: &Options, text: &str) -> Result<(), Failure> {
        let Some(mut child) = sidecar::spawn(options.sidecar.as_deref(), text) else { return Ok(()) };
        if self.arrival == Arrival::Startup {
            wait_until(START_WAIT, || self.may_proceed.load(SeqCst) || sidecar::has_ended(&mut child));
            if matches!(child.try_wait(), Ok(Some(status)) if status.code() == Some(EXIT_REFUSED)) {
                return Err(Failure::Refused);
            }
        }
        *lock(&self.own_sidecar) = Some(child);
        Ok(())
    }

    /// Collects the agent's own sidecar if it has ended, and tells whether none is running.
    pub fn reap_sidecar(&self) -> bool {
        let mut child = lock(&self.own_sidecar);
        child.take_if(sidecar::has_ended);
        child.is_none()
    }

    fn with_recording(&self, work: impl FnOnce(&Recording)) {
        let recording = lock(&self.recording).clone();
        if let Some(recording) = recording {
            work(&recording);
        }
    }
}

impl Handler for Agent {
    fn vm_init(&self) {
        self.maps.vm_is_live();
        self.vm_is_live.store(true, SeqCst);
        let _ = self.bell.write(1);
        self.with_recording(Recording::start_java_events);
    }

    fn vm_death(&self) {
        self.with_recording(|recording| recording.notify(&Notice::Exiting));
        let patience = if self.reap_sidecar() { NAMES_WAIT } else { START_WAIT };
        // A sidecar that does not even close the connection is stalled, and no file is worth waiting for.
        let answered = wait_until(patience, || lock(&self.recording).is_none());
        crate::handler::silence();
        if answered && !wait_until(FILE_WAIT, || self.reap_sidecar()) {
            warn("the sidecar is still writing the profile");
        }
    }

    fn thread_start(&self, thread: Local<'_>) {
        self.with_recording(|recording| recording.thread_start(thread));
    }

    fn class_prepare(&self, jni: Jni<'_>, class: Local<'_>) {
        self.with_recording(|recording| recording.classes.add(self.jvmti, jni, class));
    }

    fn compiled_method_load(&self, code: &CompiledMethod<'_>) {
        self.maps.method_loaded(self.jvmti, code);
    }

    fn compiled_method_unload(&self, address: usize) {
        self.maps.method_unloaded(address);
    }

    fn dynamic_code_generated(&self, name: &str, address: usize, size: usize) {
        self.maps.stub_generated(name, address, size);
    }

    fn monitor_contended_enter(&self, jni: Jni<'_>, monitor: Local<'_>) {
        self.with_recording(|recording| recording.monitor_wait(jni.class_of(monitor)));
    }

    fn monitor_contended_entered(&self) {
        self.with_recording(Recording::monitor_entered);
    }

    fn garbage_collection_finish(&self) {
        crate::allocations::count_collection();
    }

    fn sampled_object_alloc(&self, jni: Jni<'_>, object: Local<'_>, class: Local<'_>, size: u64) {
        self.with_recording(|recording| recording.allocation(jni, object, class, size));
    }
}
