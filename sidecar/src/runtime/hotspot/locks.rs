//! Tells a wait for a `java.util.concurrent` lock from other reasons to park, by its stack.

use crate::core::model::{Frame, Kind};
use crate::core::runtime::WaitSelector;

const PACKAGE: &str = "java.util.concurrent.locks.";

/// Takes Java frames, innermost first, and gives the lock's class if the thread is parked to take a lock.
pub fn awaited<'a>(frames: impl Iterator<Item = &'a str>) -> Option<String> {
    let parks = |name: &str| name.ends_with("Unsafe.park") || name.starts_with("java.lang.VirtualThread.park");
    let is_inside_park =
        |name: &str| parks(name) || name.starts_with("java.lang.") || name.starts_with("jdk.internal.");
    let without_parameters = frames.map(|name| name.split_once('(').map_or(name, |(name, _)| name));
    let callers = without_parameters.skip_while(|name| !parks(name)).skip_while(|name| is_inside_park(name));
    let mut acquires = false;
    for name in callers.take_while(|name| name.starts_with("java.util.concurrent.")) {
        let (class, method) = name.rsplit_once('.')?;
        acquires |= method.to_ascii_lowercase().contains("acquire");
        if class.contains("AbstractQueued") || class.ends_with("LockSupport") || class.ends_with("Sync") {
            continue;
        }
        // A thread that awaits a condition or a latch wants an event, and contends for nothing.
        let is_lock = class.starts_with(PACKAGE) || class == "java.util.concurrent.Semaphore";
        return (acquires && is_lock || class.ends_with("StampedLock")).then(|| class.to_owned());
    }
    None
}

/// Gives such waits the shape of the agent's waits for monitors: Java frames, with the lock's class on top.
pub struct ParksForLocks;

impl WaitSelector for ParksForLocks {
    fn awaited(&self, innermost_first: &mut dyn Iterator<Item = &Frame>) -> Option<Frame> {
        let names = innermost_first.filter(|frame| frame.kind == Kind::Java).map(|frame| frame.name.as_str());
        Some(Frame::new(awaited(names)?, Kind::Marker))
    }

    fn shows(&self, frame: &Frame) -> bool {
        matches!(frame.kind, Kind::Java | Kind::Marker)
    }

    fn loss_without_waits(&self) -> &'static str {
        "only monitors are counted, and no java.util.concurrent locks"
    }
}

#[cfg(test)]
mod tests {
    fn awaited(callers: &[&str]) -> Option<String> {
        let callers = callers.iter().map(|name| format!("java.util.concurrent.{name}"));
        let frames: Vec<String> =
            ["sun.misc.Unsafe.park".into()].into_iter().chain(callers).chain(["App.run".into()]).collect();
        super::awaited(frames.iter().map(String::as_str))
    }

    #[test]
    fn only_taking_a_lock_counts() {
        let (park, acquire) = ("locks.LockSupport.park", "locks.AbstractQueuedSynchronizer.acquire");
        let lock = awaited(&[park, acquire, "locks.ReentrantLock$NonfairSync.lock", "locks.ReentrantLock.lock"]);
        assert_eq!(lock.unwrap(), "java.util.concurrent.locks.ReentrantLock");
        assert_eq!(awaited(&[park]), None);
        let of_virtual_thread = [
            "jdk.internal.vm.Continuation.yield0(a.B)",
            "java.lang.VirtualThread.park()",
            "java.lang.System$2.parkVirtualThread()",
            "java.util.concurrent.locks.LockSupport.park(java.lang.Object)",
            "java.util.concurrent.Semaphore.acquire()",
        ];
        assert_eq!(super::awaited(of_virtual_thread.into_iter()).unwrap(), "java.util.concurrent.Semaphore");
        assert_eq!(awaited(&[park, acquire, "CountDownLatch.await"]), None);
        assert_eq!(awaited(&[park, "locks.AbstractQueuedSynchronizer$ConditionObject.await", "DelayQueue.take"]), None);
    }
}
