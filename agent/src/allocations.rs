//! What an allocation sample weighs, and which sampled objects are still alive.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use stackweave_jvmti::{Jni, Jvmti, Local, Weak};

use crate::lock;

/// Above this much used heap, a forced collection would stop the application for too long.
const MAX_HEAP_TO_COLLECT: u64 = 1 << 30;

static COLLECTIONS: AtomicU64 = AtomicU64::new(0);

pub fn count_collection() {
    COLLECTIONS.fetch_add(1, Relaxed);
}

/// HotSpot samples bytes as a Poisson process. An object's weight is its size over its chance of being hit.
pub fn weight(size: u64, interval: u32) -> u64 {
    let chance = -(-(size as f64) / f64::from(interval.max(1))).exp_m1();
    (size as f64 / chance).round() as u64
}

struct Object {
    reference: Weak,
    token: u64,
    collections_before: u64,
}

#[derive(Default)]
pub struct Watched {
    objects: Mutex<Vec<Object>>,
    swept_at: AtomicU64,
}

impl Watched {
    pub fn add(&self, jni: Jni<'_>, object: Local<'_>, token: u64) {
        if let Some(reference) = jni.weak(object) {
            lock(&self.objects).push(Object { reference, token, collections_before: COLLECTIONS.load(Relaxed) });
        }
    }

    /// Forgets the dead, if there has been a collection.
    pub fn sweep(&self, jni: Jni<'_>) {
        let collections = COLLECTIONS.load(Relaxed);
        if self.swept_at.swap(collections, Relaxed) != collections {
            let mut objects = std::mem::take(&mut *lock(&self.objects));
            objects
                .extract_if(.., |object| !jni.is_alive(&object.reference))
                .for_each(|dead| jni.release(dead.reference));
            lock(&self.objects).append(&mut objects);
        }
    }

    /// The tokens of the live objects, with a caveat if they could not be told exactly.
    pub fn survivors(&self, jvmti: Jvmti, jni: Jni<'_>) -> (Vec<u64>, Option<&'static str>) {
        let small = jni.frame(|jni| jni.heap_in_use()).is_some_and(|used| used <= MAX_HEAP_TO_COLLECT);
        let exact = small && jvmti.force_garbage_collection().is_ok();
        let collections = COLLECTIONS.load(Relaxed);
        let alive =
            |object: &&Object| (exact || object.collections_before < collections) && jni.is_alive(&object.reference);
        let tokens = lock(&self.objects).iter().filter(alive).map(|object| object.token).collect();
        let caveat = "with over 1 GiB of heap in use no collection was forced, so --live shows the objects that have \
                      outlived one; `stackweave jcmd PID GC.run` just before the end makes it exact";
        (tokens, (!exact).then_some(caveat))
    }

    pub fn clear(&self, jni: Jni<'_>) {
        std::mem::take(&mut *lock(&self.objects)).into_iter().for_each(|object| jni.release(object.reference));
    }
}
