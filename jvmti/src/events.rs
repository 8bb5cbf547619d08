//! JVMTI's callbacks as a trait. A panic in one is caught: unwinding into the VM would abort it.

use std::ffi::{CStr, c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::{ptr, slice};

use jni::sys::{jint, jlong};

use crate::sys::{self, Event};
use crate::{Jni, Jvmti, Local, Method, Result};

/// Code that a compiler has installed.
pub struct CompiledMethod<'a> {
    pub method: Method<'a>,
    pub address: usize,
    pub size: usize,
    info: *const sys::RecordHeader,
}

/// The inlined methods of the code that ends at `pc`, innermost first, with their bytecode indices.
pub struct InlineSite<'a> {
    pub pc: usize,
    pub methods: &'a [Method<'a>],
    pub bcis: &'a [i32],
}

impl<'a> CompiledMethod<'a> {
    /// The sites in address order.
    pub fn inline_sites(&self) -> Vec<InlineSite<'a>> {
        let mut record = self.info;
        // SAFETY: the VM keeps the records of jvmticmlr.h, and the methods in them, valid during the callback.
        unsafe {
            while !record.is_null() && (*record).kind != sys::INLINE_INFO {
                record = (*record).next;
            }
            let Some(record) = record.cast::<sys::InlineRecord>().as_ref() else { return Vec::new() };
            let site = |info: &sys::PcStackInfo| InlineSite {
                pc: info.pc,
                methods: array(info.methods.cast(), info.numstackframes),
                bcis: array(info.bcis, info.numstackframes),
            };
            array(record.pcinfo, record.numpcs).iter().map(site).collect()
        }
    }
}

unsafe fn array<'a, T>(start: *const T, count: jint) -> &'a [T] {
    // SAFETY: the caller passes an array of the VM's with its length.
    if start.is_null() || count <= 0 { &[] } else { unsafe { slice::from_raw_parts(start, count as usize) } }
}

/// Receives the events that [`Jvmti::notify`] has turned on.
pub trait Handler: Sync {
    fn vm_init(&self);
    fn vm_death(&self);
    fn thread_start(&self, thread: Local<'_>);
    fn class_prepare(&self, jni: Jni<'_>, class: Local<'_>);
    fn compiled_method_load(&self, code: &CompiledMethod<'_>);
    fn compiled_method_unload(&self, address: usize);
    fn dynamic_code_generated(&self, name: &str, address: usize, size: usize);
    fn monitor_contended_enter(&self, jni: Jni<'_>, monitor: Local<'_>);
    fn monitor_contended_entered(&self);
    /// The VM is stopped: no JNI or JVMTI function may be called.
    fn garbage_collection_finish(&self);
    fn sampled_object_alloc(&self, jni: Jni<'_>, object: Local<'_>, class: Local<'_>, size: u64);
}

static HANDLER: OnceLock<&'static dyn Handler> = OnceLock::new();

fn deliver(event: impl FnOnce(&dyn Handler)) {
    if let Some(handler) = HANDLER.get() {
        let _ = catch_unwind(AssertUnwindSafe(|| event(*handler)));
    }
}

extern "C" fn vm_init(_: Jvmti, _: Jni<'_>, _: Local<'_>) {
    deliver(|handler| handler.vm_init());
}

extern "C" fn vm_death(_: Jvmti, _: Jni<'_>) {
    deliver(|handler| handler.vm_death());
}

extern "C" fn thread_start(_: Jvmti, _: Jni<'_>, thread: Local<'_>) {
    deliver(|handler| handler.thread_start(thread));
}

/// `AsyncGetCallTrace` refuses to work unless this event has a callback and is on.
extern "C" fn class_load(_: Jvmti, _: Jni<'_>, _: Local<'_>, _: Local<'_>) {}

extern "C" fn class_prepare(_: Jvmti, jni: Jni<'_>, _: Local<'_>, class: Local<'_>) {
    deliver(|handler| handler.class_prepare(jni, class));
}

extern "C" fn compiled_method_load(
    _: Jvmti,
    method: Method<'_>,
    size: jint,
    address: usize,
    _map_length: jint,
    _map: *const c_void,
    info: *const sys::RecordHeader,
) {
    deliver(|handler| handler.compiled_method_load(&CompiledMethod { method, address, size: size as usize, info }));
}

extern "C" fn compiled_method_unload(_: Jvmti, _method: usize, address: usize) {
    deliver(|handler| handler.compiled_method_unload(address));
}

extern "C" fn dynamic_code_generated(_: Jvmti, name: *const c_char, address: usize, size: jint) {
    if !name.is_null() {
        // SAFETY: the VM passes a NUL-terminated name that lasts for the callback.
        let name = unsafe { CStr::from_ptr(name) }.to_bytes();
        deliver(|handler| handler.dynamic_code_generated(&crate::env::decode(name), address, size as usize));
    }
}

extern "C" fn monitor_contended_enter(_: Jvmti, jni: Jni<'_>, _: Local<'_>, monitor: Local<'_>) {
    deliver(|handler| handler.monitor_contended_enter(jni, monitor));
}

extern "C" fn monitor_contended_entered(_: Jvmti, _: Jni<'_>, _: Local<'_>, _: Local<'_>) {
    deliver(|handler| handler.monitor_contended_entered());
}

extern "C" fn garbage_collection_finish(_: Jvmti) {
    deliver(|handler| handler.garbage_collection_finish());
}

extern "C" fn object_alloc(_: Jvmti, jni: Jni<'_>, _: Local<'_>, object: Local<'_>, class: Local<'_>, size: jlong) {
    deliver(|handler| handler.sampled_object_alloc(jni, object, class, size as u64));
}

impl Jvmti {
    /// Routes events to `handler`. A library has one handler: the first that was set.
    pub fn set_handler(self, handler: &'static dyn Handler) -> Result<()> {
        HANDLER.get_or_init(|| handler);
        let mut table = [ptr::null(); Event::SampledObjectAlloc as usize - sys::FIRST_EVENT + 1];
        for &(event, _) in Event::ALL {
            table[event as usize - sys::FIRST_EVENT] = match event {
                Event::VmInit => vm_init as *const (),
                Event::VmDeath => vm_death as *const (),
                Event::ThreadStart => thread_start as *const (),
                Event::ClassLoad => class_load as *const (),
                Event::ClassPrepare => class_prepare as *const (),
                Event::CompiledMethodLoad => compiled_method_load as *const (),
                Event::CompiledMethodUnload => compiled_method_unload as *const (),
                Event::DynamicCodeGenerated => dynamic_code_generated as *const (),
                Event::MonitorContendedEnter => monitor_contended_enter as *const (),
                Event::MonitorContendedEntered => monitor_contended_entered as *const (),
                Event::GarbageCollectionFinish => garbage_collection_finish as *const (),
                Event::SampledObjectAlloc => object_alloc as *const (),
            };
        }
        // SAFETY: each function above has the signature that jvmti.h gives its event.
        unsafe { self.set_callbacks(&table) }
    }
}
