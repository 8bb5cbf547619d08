//! Acting as the target's user or inside one of its namespaces. Each runs on a thread that is then thrown away.

use std::fs::File;
use std::io;

use nix::errno::Errno;
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::{getegid, geteuid};

use super::Status;

fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    std::thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Runs `work` with the target's effective user and group, so that it can do no more than the target could.
pub fn as_user<T: Send>(target: &Status, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    let same_user = geteuid().as_raw() == target.uid;
    if same_user && (getegid().as_raw() == target.gid || !geteuid().is_root()) {
        return work();
    }
    on_own_thread(|| {
        // SAFETY: the calls take only numbers. Unlike glibc's wrappers, they change this thread alone.
        unsafe {
            libc::syscall(libc::SYS_setgroups, 0, 0);
            Errno::result(libc::syscall(libc::SYS_setresgid, -1, target.gid, -1))?;
            Errno::result(libc::syscall(libc::SYS_setresuid, -1, target.uid, -1))?;
        }
        work()
    })
}

/// Runs `work` in a network or mount namespace, or where we are if there is none.
pub fn in_namespace<T: Send>(namespace: Option<&File>, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    let Some(namespace) = namespace else { return work() };
    on_own_thread(|| {
        // A thread that shares its root and working directory cannot enter a mount namespace.
        unshare(CloneFlags::CLONE_FS)?;
        setns(namespace, CloneFlags::empty())?;
        work()
    })
}
