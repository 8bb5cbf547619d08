//! What an allocation sample weighs, and which sampled objects are still alive.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use stackweave_jvmti::{Jni, Jvmti, Local, Weak};

use crate::lock;

/// Above this much used heap, a forced collection would stop the application for too long.
const MAX_HEAP_TO_COLLECT: u64 = 1 << 30;
/// Each watched object costs memory here and in the sidecar, and time in every collection. Past so many, only every
/// other one is watched, and weighs double.
const MAX_WATCHED: usize = 1 << 17;
/// They are also halved if so many come within so many nanoseconds: a full ring would lose them, and not evenly.
const FLOOD: (u64, u64) = (4096, 40_000_000);

static COLLECTIONS: AtomicU64 = AtomicU64::new(0);

pub fn count_collection() {
    COLLECTIONS.fetch_add(1, Relaxed);
}

/// HotSpot samples bytes as a Poisson process. An object's weight is its size over its chance of being hit.
pub fn weight(size: u64, interval: u32) -> u64 {
    let chance = -(-(size as f64) / f64::from(interval.max(1))).exp_m1();
    (size as f64 / chance).round() as u64
}

/// A sample's fate in the halvings, which is drawn at once.
pub struct Candidate {
    /// How many it survives for sure, since it is heavy: losing one huge array by chance would be a wrong answer.
    free_halvings: u32,
    /// How many it survives in all. Each one past the free ones is the toss of a coin.
    halvings: u32,
}

struct Object {
    reference: Weak,
    token: u64,
    collections_before: u64,
    candidate: Candidate,
}

/// The objects that are alive at the end.
pub struct Survivors {
    /// Each with the number of samples that it stands for.
    pub tokens: Vec<(u64, u64)>,
    /// If they could not be told exactly.
    pub caveat: Option<&'static str>,
}

#[derive(Default)]
pub struct Watched {
    objects: Mutex<Vec<Object>>,
    swept_at: AtomicU64,
    halvings: AtomicU32,
    admitted: AtomicU64,
    /// When `admitted` was last a multiple of the size of a flood.
    checked_at: AtomicU64,
}

impl Watched {
    /// `None` for a sample that the halvings so far have thinned out.
    pub fn admit(&self, weight: u64, interval: u32, time: u64) -> Option<Candidate> {
        let free_halvings = (weight / u64::from(interval.max(1))).max(1).ilog2();
        let halvings = free_halvings + fastrand::u64(..).trailing_zeros();
        if halvings < self.halvings.load(Relaxed) {
            return None;
        }
        let is_due = self.admitted.fetch_add(1, Relaxed).is_multiple_of(FLOOD.0);
        if is_due && time < self.checked_at.swap(time, Relaxed).saturating_add(FLOOD.1) {
            self.halvings.fetch_add(1, Relaxed);
        }
        Some(Candidate { free_halvings, halvings })
    }

    /// Tells whether the VM had room for a reference.
    pub fn add(&self, jni: Jni<'_>, object: Local<'_>, token: u64, candidate: Candidate) -> bool {
        let Some(reference) = jni.weak(object) else { return false };
        lock(&self.objects).push(Object { reference, token, collections_before: COLLECTIONS.load(Relaxed), candidate });
        true
    }

    /// Forgets the dead and the surplus, and returns their tokens.
    pub fn sweep(&self, jni: Jni<'_>) -> Vec<u64> {
        let collections = COLLECTIONS.load(Relaxed);
        if self.swept_at.swap(collections, Relaxed) == collections && lock(&self.objects).len() <= MAX_WATCHED {
            return Vec::new();
        }
        let mut objects = std::mem::take(&mut *lock(&self.objects));
        let mut gone: Vec<Object> = objects.extract_if(.., |object| !jni.is_alive(&object.reference)).collect();
        loop {
            let halvings = self.halvings.load(Relaxed);
            gone.extend(objects.extract_if(.., |object| object.candidate.halvings < halvings));
            if objects.len() <= MAX_WATCHED {
                break;
            }
            self.halvings.fetch_add(1, Relaxed);
        }
        lock(&self.objects).append(&mut objects);
        let mut tokens = Vec::with_capacity(gone.len());
        for object in gone {
            jni.release(object.reference);
            tokens.push(object.token);
        }
        tokens
    }

    pub fn survivors(&self, jvmti: Jvmti, jni: Jni<'_>) -> Survivors {
        let small = jni.in_frame(&(), |jni, ()| jni.heap_in_use()).is_some_and(|used| used <= MAX_HEAP_TO_COLLECT);
        let exact = small && jvmti.force_garbage_collection().is_ok();
        let (collections, halvings) = (COLLECTIONS.load(Relaxed), self.halvings.load(Relaxed));
        let mut tokens = Vec::new();
        // Out of the lock, which a thread that is still in its callback may want.
        let mut objects = std::mem::take(&mut *lock(&self.objects));
        for Object { reference, token, collections_before, candidate } in &objects {
            if (exact || *collections_before < collections) && candidate.halvings >= halvings && jni.is_alive(reference)
            {
                tokens.push((*token, 1 << halvings.saturating_sub(candidate.free_halvings).min(40)));
            }
        }
        lock(&self.objects).append(&mut objects);
        let caveat = "with over 1 GiB of heap in use no collection was forced, so --live shows the objects that have \
                      outlived one; `stackweave jcmd PID GC.run` just before the end makes it exact";
        Survivors { tokens, caveat: (!exact).then_some(caveat) }
    }

    pub fn clear(&self, jni: Jni<'_>) {
        let objects = std::mem::take(&mut *lock(&self.objects));
        for object in objects {
            jni.release(object.reference);
        }
    }
}
