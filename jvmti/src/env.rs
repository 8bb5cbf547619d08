//! The JVMTI functions.

use std::ffi::{CStr, c_char, c_void};
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::{fmt, mem, slice};

use jni::sys::{jint, jobject};

use crate::sys::{self, Capability, Event, Function};
use crate::{Jni, Local};

/// A `jvmtiError`, with the function that returned it.
#[derive(Clone, Copy, Debug)]
pub struct Error {
    pub function: Function,
    pub code: u32,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "JVMTI's {:?} gave error {}", self.function, self.code)
    }
}

impl std::error::Error for Error {}

pub type Result<T> = std::result::Result<T, Error>;

/// A method whose class stays loaded for `'a`. HotSpot has crashed on the ids of unloaded methods.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Method<'a>(usize, PhantomData<&'a ()>);

impl<'a> Method<'a> {
    /// # Safety
    /// `id` came from [`Jvmti::class_methods`] of `_class`.
    pub unsafe fn of_class(id: usize, _class: Local<'a>) -> Self {
        Self(id, PhantomData)
    }

    /// The `jmethodID`, which is opaque.
    pub fn id(self) -> usize {
        self.0
    }
}

/// A JVMTI environment.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Jvmti(*mut sys::Env);

// SAFETY: unlike JNI's, a JVMTI environment works across threads.
unsafe impl Send for Jvmti {}
// SAFETY: as above.
unsafe impl Sync for Jvmti {}

/// Calls a function of the table with arguments of the stated types, which must be those of `jvmti.h`.
macro_rules! call {
    ($env:expr, $function:ident $(, $argument:expr => $type:ty)*) => {{
        let entry = $env.entry(Function::$function);
        let function = mem::transmute::<*const c_void, unsafe extern "C" fn(*mut sys::Env $(, $type)*) -> u32>(entry);
        check(Function::$function, function($env.0 $(, $argument)*))
    }};
}

fn check(function: Function, code: u32) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(Error { function, code }) }
}

impl Jvmti {
    pub(crate) unsafe fn from_raw(raw: *mut sys::Env) -> Self {
        Self(raw)
    }

    unsafe fn entry(self, function: Function) -> *const c_void {
        // SAFETY: the caller asks only for functions that this VM's table has.
        unsafe { *(*self.0).add(function as usize - 1) }
    }

    /// Copies and frees an array that the VM allocated.
    unsafe fn take<T: Copy>(self, array: *mut T, count: jint) -> Vec<T> {
        if array.is_null() {
            return Vec::new();
        }
        // SAFETY: the caller passes an array and its length as the VM returned them.
        unsafe {
            let items = slice::from_raw_parts(array, count.max(0) as usize).to_vec();
            let _ = call!(self, Deallocate, array.cast() => *mut u8);
            items
        }
    }

    unsafe fn take_text(self, text: *mut c_char) -> String {
        if text.is_null() {
            return String::new();
        }
        // SAFETY: the caller passes a NUL-terminated string that the VM allocated.
        decode(&unsafe { self.take(text.cast::<u8>(), CStr::from_ptr(text).count_bytes() as jint) })
    }

    /// 1 up to JDK 8, and the JDK's own from then on.
    pub fn major_version(self) -> Result<u32> {
        let mut version = 0;
        // SAFETY: the types are those of `jvmti.h`.
        unsafe { call!(self, GetVersionNumber, &mut version => *mut jint) }.map(|()| version as u32 >> 16 & 0xfff)
    }

    pub fn add_capability(self, capability: Capability) -> Result<()> {
        // SAFETY: `jvmtiCapabilities` is 128 bits.
        unsafe { call!(self, AddCapabilities, &(1 << capability as u32) => &u128) }
    }

    pub fn relinquish_capability(self, capability: Capability) -> Result<()> {
        // SAFETY: `jvmtiCapabilities` is 128 bits.
        unsafe { call!(self, RelinquishCapabilities, &(1 << capability as u32) => &u128) }
    }

    /// The table is cut to what the VM knows, so events of later JDKs may stand in it.
    pub(crate) unsafe fn set_callbacks(self, table: &[*const ()]) -> Result<()> {
        // SAFETY: the caller puts a callback of the right type, or null, in each slot.
        unsafe {
            call!(self, SetEventCallbacks, table.as_ptr() => *const *const (), size_of_val(table) as jint => jint)
        }
    }

    /// Turns an event on or off for all threads.
    pub fn notify(self, event: Event, on: bool) -> Result<()> {
        type Variadic = unsafe extern "C" fn(*mut sys::Env, jint, jint, jobject, ...) -> u32;
        let function = Function::SetEventNotificationMode;
        // SAFETY: the signature is that of jvmti.h, and a null thread means all.
        check(function, unsafe {
            mem::transmute::<*const c_void, Variadic>(self.entry(function))(
                self.0,
                on.into(),
                event as jint,
                null_mut(),
            )
        })
    }

    /// Replays an event, on this thread, for the code that already exists.
    pub fn generate_events(self, event: Event) -> Result<()> {
        // SAFETY: the signature is that of jvmti.h.
        unsafe { call!(self, GenerateEvents, event as jint => jint) }
    }

    /// Sets the mean number of bytes between allocation samples. It fails before JDK 11.
    pub fn start_heap_sampling(self, interval: i32) -> Result<()> {
        self.add_capability(Capability::SampledObjectAllocEvents)?;
        // SAFETY: a VM that grants the capability has this function.
        unsafe { call!(self, SetHeapSamplingInterval, interval => jint) }
    }

    pub fn force_garbage_collection(self) -> Result<()> {
        // SAFETY: the signature is that of jvmti.h.
        unsafe { call!(self, ForceGarbageCollection) }
    }

    pub fn current_thread<'a>(self, _frame: Jni<'a>) -> Result<Local<'a>> {
        let mut thread = null_mut();
        // SAFETY: the signature is that of jvmti.h.
        unsafe { call!(self, GetCurrentThread, &mut thread => &mut jobject) }?;
        Ok(Local(thread, PhantomData))
    }

    pub fn thread_name(self, thread: Local<'_>) -> Result<String> {
        // SAFETY: all-zero is a valid `ThreadInfo`, and the signature is that of jvmti.h.
        unsafe {
            let mut info: sys::ThreadInfo = mem::zeroed();
            call!(self, GetThreadInfo, thread.0 => jobject, &mut info => &mut sys::ThreadInfo)?;
            Ok(self.take_text(info.name))
        }
    }

    /// A word that belongs to the current Java thread, platform or virtual. It starts as 0.
    pub fn thread_word(self) -> Result<usize> {
        let mut word = 0;
        // SAFETY: the signature is that of jvmti.h, and a null thread means the current one.
        unsafe { call!(self, GetThreadLocalStorage, null_mut() => jobject, &mut word => &mut usize) }?;
        Ok(word)
    }

    pub fn set_thread_word(self, word: usize) -> Result<()> {
        // SAFETY: as in `thread_word`; the VM never follows the word.
        unsafe { call!(self, SetThreadLocalStorage, null_mut() => jobject, word => usize) }
    }

    /// The current thread's frames, innermost first.
    pub fn stack_trace(self, max_frames: u16) -> Result<Vec<sys::FrameInfo>> {
        let (mut frames, mut count) = (Vec::with_capacity(max_frames.into()), 0);
        // SAFETY: the VM initialises `count` frames, and at most `max_frames`.
        unsafe {
            call!(self, GetStackTrace, null_mut() => jobject, 0 => jint, max_frames.into() => jint,
                frames.as_mut_ptr() => *mut sys::FrameInfo, &mut count => &mut jint)?;
            frames.set_len(count as usize);
        }
        Ok(frames)
    }

    pub fn loaded_classes<'a>(self, _frame: Jni<'a>) -> Result<Vec<Local<'a>>> {
        let (mut count, mut classes) = (0, null_mut());
        // SAFETY: the signature is that of jvmti.h, and `Local` is a transparent `jclass`.
        unsafe {
            call!(self, GetLoadedClasses, &mut count => &mut jint, &mut classes => &mut *mut Local<'a>)?;
            Ok(self.take(classes, count))
        }
    }

    /// The methods of a prepared class. Asking creates their ids, which `AsyncGetCallTrace` cannot do.
    pub fn class_methods<'a>(self, class: Local<'a>) -> Result<Vec<Method<'a>>> {
        let (mut count, mut methods) = (0, null_mut());
        // SAFETY: the signature is that of jvmti.h, and `Method` is a transparent `jmethodID`.
        unsafe {
            call!(self, GetClassMethods, class.0 => jobject, &mut count => &mut jint,
                &mut methods => &mut *mut Method<'a>)?;
            Ok(self.take(methods, count))
        }
    }

    /// The class's descriptor, such as `Ljava/lang/String;` or `[B`.
    pub fn class_signature(self, class: Local<'_>) -> Result<String> {
        let mut text = null_mut();
        // SAFETY: the signature is that of jvmti.h, and the generic signature may be null.
        unsafe {
            call!(self, GetClassSignature, class.0 => jobject, &mut text => &mut *mut c_char, null_mut() => *mut u8)?;
            Ok(self.take_text(text))
        }
    }

    pub fn source_file(self, class: Local<'_>) -> Result<String> {
        let mut text = null_mut();
        // SAFETY: the signature is that of jvmti.h.
        unsafe {
            call!(self, GetSourceFileName, class.0 => jobject, &mut text => &mut *mut c_char)?;
            Ok(self.take_text(text))
        }
    }

    /// As a class file has it.
    pub fn constant_pool(self, class: Local<'_>) -> Option<Vec<u8>> {
        type Get = unsafe extern "C" fn(*mut sys::Env, jobject, &mut jint, &mut jint, &mut *mut u8) -> u32;
        let (mut entries, mut length, mut bytes) = (0, 0, null_mut());
        // SAFETY: the table has this function from JDK 6 on, with the signature of jvmti.h.
        unsafe {
            call!(self, AddCapabilities, &(1 << sys::CAN_GET_CONSTANT_POOL) => &u128).ok()?;
            let get = mem::transmute::<*const c_void, Get>(*(*self.0).add(sys::GET_CONSTANT_POOL - 1));
            (get(self.0, class.0, &mut entries, &mut length, &mut bytes) == 0).then(|| self.take(bytes, length))
        }
    }

    pub fn declaring_class<'a>(self, method: Method<'a>) -> Result<Local<'a>> {
        let mut class = null_mut();
        // SAFETY: the signature is that of jvmti.h, and the method is loaded.
        unsafe { call!(self, GetMethodDeclaringClass, method.0 => usize, &mut class => &mut jobject) }?;
        Ok(Local(class, PhantomData))
    }

    /// The method's name and descriptor.
    pub fn method_name(self, method: Method<'_>) -> Result<(String, String)> {
        let (mut name, mut descriptor) = (null_mut(), null_mut());
        // SAFETY: the signature is that of jvmti.h, and the method is loaded.
        unsafe {
            call!(self, GetMethodName, method.0 => usize, &mut name => &mut *mut c_char,
                &mut descriptor => &mut *mut c_char, null_mut() => *mut u8)?;
            Ok((self.take_text(name), self.take_text(descriptor)))
        }
    }

    /// Pairs of a bytecode index and the line that starts there.
    pub fn line_numbers(self, method: Method<'_>) -> Result<Vec<(u16, u16)>> {
        let (mut count, mut table) = (0, null_mut());
        // SAFETY: the signature is that of jvmti.h, and the method is loaded.
        let entries = unsafe {
            call!(self, GetLineNumberTable, method.0 => usize, &mut count => &mut jint,
                &mut table => &mut *mut sys::LineNumberEntry)?;
            self.take(table, count)
        };
        Ok(entries.iter().map(|entry| (entry.start_location as u16, entry.line_number as u16)).collect())
    }
}

/// JVMTI's text is modified UTF-8.
pub(crate) fn decode(bytes: &[u8]) -> String {
    cesu8::from_java_cesu8(bytes).unwrap_or_else(|_| String::from_utf8_lossy(bytes)).into_owned()
}
