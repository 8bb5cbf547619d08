//! The VM, a thread's JNI environment, and references to Java objects.

use std::ffi::{CStr, c_void};
use std::marker::PhantomData;
use std::ptr::null_mut;

use jni::objects::JObject;
use jni::sys::{self, JNI_OK, JNI_VERSION_1_6, jobject};
use jni::{EnvUnowned, Outcome, jni_sig, jni_str};

use crate::Jvmti;

/// The process's Java VM.
#[derive(Clone, Copy)]
pub struct Vm(*mut sys::JavaVM);

// SAFETY: the invocation interface may be used from any thread.
unsafe impl Send for Vm {}
// SAFETY: as above.
unsafe impl Sync for Vm {}

impl Vm {
    /// # Safety
    /// `raw` is the pointer that the VM passed to `Agent_OnLoad` or `Agent_OnAttach`.
    pub unsafe fn from_raw(raw: *mut sys::JavaVM) -> Self {
        Self(raw)
    }

    /// Creates a JVMTI environment.
    pub fn jvmti(self) -> Option<Jvmti> {
        let mut env: *mut c_void = null_mut();
        // SAFETY: the VM is valid, and fills `env` with a jvmtiEnv when it answers JNI_OK.
        unsafe {
            let status = ((**self.0).v1_2.GetEnv)(self.0, &mut env, crate::sys::VERSION);
            (status == JNI_OK).then(|| Jvmti::from_raw(env.cast()))
        }
    }

    /// Runs `work` with this thread attached as a daemon, so that it never keeps the VM alive.
    pub fn attached<T>(self, name: &CStr, work: impl FnOnce(Jni<'_>) -> T) -> Option<T> {
        struct Detach(Vm);
        impl Drop for Detach {
            fn drop(&mut self) {
                // SAFETY: the thread is attached, and no `Jni` outlives `work`.
                unsafe { ((**self.0.0).v1_1.DetachCurrentThread)(self.0.0) };
            }
        }
        let mut env: *mut c_void = null_mut();
        let mut args =
            sys::JavaVMAttachArgs { version: JNI_VERSION_1_6, name: name.as_ptr().cast_mut(), group: null_mut() };
        // SAFETY: the VM is valid and only reads `args`.
        let status = unsafe { ((**self.0).v1_4.AttachCurrentThreadAsDaemon)(self.0, &mut env, (&raw mut args).cast()) };
        if status != JNI_OK {
            return None;
        }
        let _detach = Detach(self);
        Some(work(Jni(env.cast(), PhantomData)))
    }
}

/// The current thread's JNI environment.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Jni<'a>(*mut sys::JNIEnv, PhantomData<&'a ()>);

/// A local reference, valid until its callback or local frame ends.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Local<'a>(pub(crate) jobject, pub(crate) PhantomData<&'a ()>);

/// A reference that does not keep its object alive. It leaks unless given to [`Jni::release`].
pub struct Weak(jobject);

// SAFETY: weak global references are valid in every thread.
unsafe impl Send for Weak {}

impl<'a> Jni<'a> {
    pub fn address(self) -> usize {
        self.0 as usize
    }

    /// Runs `work`, then frees the local references that it made.
    ///
    /// The VM puts each new reference into the innermost frame, whichever handle asks for it. So `work` must not
    /// reach a handle of an outer frame, whose lifetime the reference would get. It can borrow only `context`, which
    /// holds no handle either.
    ///
    /// ```
    /// fn count(jvmti: stackweave_jvmti::Jvmti, jni: stackweave_jvmti::Jni<'_>) -> Option<usize> {
    ///     jni.in_frame(&jvmti, |inner, jvmti| jvmti.loaded_classes(inner).ok().map(|classes| classes.len()))
    /// }
    /// ```
    ///
    /// ```compile_fail,E0521
    /// fn escape(jni: stackweave_jvmti::Jni<'_>, weak: &stackweave_jvmti::Weak) {
    ///     let mut freed = None;
    ///     jni.in_frame(weak, move |_, weak| freed = jni.upgrade(weak));
    /// }
    /// ```
    pub fn in_frame<C: 'static, T>(self, context: &C, work: impl for<'b> FnOnce(Jni<'b>, &C) -> T + 'static) -> T {
        // SAFETY: the environment is this thread's, and no reference that `work` makes can outlive it.
        unsafe {
            let pushed = ((**self.0).v1_2.PushLocalFrame)(self.0, 16) == JNI_OK;
            let result = work(Jni(self.0, PhantomData), context);
            if pushed {
                ((**self.0).v1_2.PopLocalFrame)(self.0, null_mut());
            }
            result
        }
    }

    /// Runs `work`. Its local references last as long as `self`'s, since it could have made them through `self`.
    #[deprecated = "use `in_frame`, which frees the references"]
    pub fn frame<T>(self, work: impl for<'b> FnOnce(Jni<'b>) -> T) -> T {
        work(self)
    }

    pub fn weak(self, object: Local<'_>) -> Option<Weak> {
        // SAFETY: the environment is this thread's and the reference is live.
        let weak = unsafe { ((**self.0).v1_2.NewWeakGlobalRef)(self.0, object.0) };
        (!weak.is_null()).then_some(Weak(weak))
    }

    /// The object, kept alive, unless it has been collected.
    pub fn upgrade(self, weak: &Weak) -> Option<Local<'a>> {
        // SAFETY: a `Weak` is a weak global reference that has not been deleted.
        let local = unsafe { ((**self.0).v1_2.NewLocalRef)(self.0, weak.0) };
        (!local.is_null()).then_some(Local(local, PhantomData))
    }

    pub fn is_alive(self, weak: &Weak) -> bool {
        // SAFETY: as in `upgrade`.
        !unsafe { ((**self.0).v1_1.IsSameObject)(self.0, weak.0, null_mut()) }
    }

    pub fn release(self, weak: Weak) {
        // SAFETY: as in `upgrade`; taking `weak` by value ends its use.
        unsafe { ((**self.0).v1_2.DeleteWeakGlobalRef)(self.0, weak.0) }
    }

    pub fn class_of(self, object: Local<'_>) -> Local<'a> {
        // SAFETY: the environment is this thread's and the reference is live.
        Local(unsafe { ((**self.0).v1_1.GetObjectClass)(self.0, object.0) }, PhantomData)
    }

    /// `Thread.eetop`, in which HotSpot keeps the address of its own object for the thread.
    pub fn eetop(self, thread: Local<'_>) -> Option<usize> {
        self.call(|env| {
            // SAFETY: the reference is live, and `JObject` does not delete it.
            let thread = unsafe { JObject::from_raw(env, thread.0) };
            Ok(env.get_field(&thread, jni_str!("eetop"), jni_sig!("J"))?.j()? as usize)
        })
    }

    /// The bytes of Java heap in use, garbage included.
    pub fn heap_in_use(self) -> Option<u64> {
        self.call(|env| {
            let (class, getter) = (jni_str!("java/lang/Runtime"), jni_str!("getRuntime"));
            let runtime = env.call_static_method(class, getter, jni_sig!("()Ljava/lang/Runtime;"), &[])?.l()?;
            let total = env.call_method(&runtime, jni_str!("totalMemory"), jni_sig!("()J"), &[])?.j()?;
            let free = env.call_method(&runtime, jni_str!("freeMemory"), jni_sig!("()J"), &[])?.j()?;
            Ok(total.saturating_sub(free).max(0) as u64)
        })
    }

    fn call<T>(self, work: impl FnOnce(&mut jni::Env<'_>) -> jni::errors::Result<T>) -> Option<T> {
        // SAFETY: the environment is this thread's, and stays attached during the call.
        let mut unowned = unsafe { EnvUnowned::from_raw(self.0) };
        match unowned.with_env(|env| work(env).inspect_err(|_| env.exception_clear())).into_outcome() {
            Outcome::Ok(value) => Some(value),
            _ => None,
        }
    }
}
