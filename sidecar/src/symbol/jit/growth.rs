//! When a file grew. A perf map's lines carry no times, and whoever reads them may be busy as they arrive.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};

use crate::core::model::Timestamp;

/// Between looks at files that keep growing.
const INTERVAL: Duration = Duration::from_millis(4);
/// After so long without a write, the next one has woken the watcher, and is the first that it sees.
const QUIET: Duration = Duration::from_millis(50);
const MAX_STEPS: usize = 1 << 12;

/// The file had grown to `length` by some time after `after`.
#[derive(Clone, Copy)]
pub struct Step {
    pub length: u64,
    pub after: Timestamp,
}

#[derive(Default)]
struct Log {
    length: u64,
    last_look: Timestamp,
    last_growth: Timestamp,
    is_watched: bool,
    steps: Vec<Step>,
}

pub struct Growth {
    file: File,
    log: Mutex<Log>,
}

/// One thread looks at all files, and sleeps while none is written to.
struct Watcher {
    changes: Inotify,
    files: Mutex<Vec<(WatchDescriptor, Weak<Growth>)>>,
}

/// Without it, a file's steps are only as fine as its reader's looks.
static WATCHER: LazyLock<Option<Arc<Watcher>>> = LazyLock::new(|| {
    let watcher = Arc::new(Watcher { changes: Inotify::init(InitFlags::IN_CLOEXEC).ok()?, files: Mutex::default() });
    let own = watcher.clone();
    std::thread::Builder::new().name("maps".into()).spawn(move || own.run()).ok()?;
    Some(watcher)
});

impl Watcher {
    fn files(&self) -> MutexGuard<'_, Vec<(WatchDescriptor, Weak<Growth>)>> {
        self.files.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self) {
        while let Ok(_) | Err(Errno::EINTR) = self.changes.read_events() {
            for growth in self.files().iter().filter_map(|(_, growth)| growth.upgrade()) {
                growth.look();
            }
            std::thread::sleep(INTERVAL);
        }
    }

    fn add(&self, growth: &Arc<Growth>) {
        let mut files = self.files();
        let ended: Vec<_> = files.extract_if(.., |(_, growth)| growth.strong_count() == 0).collect();
        // One file has one watch, however many read it.
        for (watch, _) in ended.iter().filter(|(watch, _)| files.iter().all(|(other, _)| other != watch)) {
            let _ = self.changes.rm_watch(*watch);
        }
        let path = format!("/proc/self/fd/{}", growth.file.as_raw_fd());
        if let Ok(watch) = self.changes.add_watch(path.as_str(), AddWatchFlags::IN_MODIFY) {
            files.push((watch, Arc::downgrade(growth)));
            growth.log().is_watched = true;
        }
    }
}

impl Growth {
    pub fn watch(file: &File) -> Option<Arc<Self>> {
        let growth = Arc::new(Self { file: file.try_clone().ok()?, log: Mutex::default() });
        if let Some(watcher) = &*WATCHER {
            watcher.add(&growth);
        }
        growth.look();
        Some(growth)
    }

    fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn look(&self) {
        let mut log = self.log();
        let time = Timestamp::now();
        let Ok(facts) = self.file.metadata() else { return };
        if facts.len() > log.length && log.steps.len() < MAX_STEPS {
            // The last look may lie far back, and until this write the old code at its addresses may have run.
            let was_quiet = log.is_watched && log.length > 0 && time - log.last_growth > QUIET;
            let age = facts.modified().ok().and_then(|written| written.elapsed().ok()).filter(|_| was_quiet);
            let after = age.map_or(log.last_look, |age| log.last_look.max(time - age - INTERVAL / 2));
            log.steps.push(Step { length: facts.len(), after });
            log.last_growth = time;
        }
        log.length = facts.len();
        log.last_look = time;
    }

    /// The steps since the last call.
    pub fn steps(&self) -> Vec<Step> {
        self.look();
        std::mem::take(&mut self.log().steps)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn what_is_written_after_a_quiet_time_does_not_count_from_its_start() {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(b"old").unwrap();
        let growth = Growth::watch(file.as_file()).unwrap();
        growth.steps();
        let long_ago = Timestamp::now() - Duration::from_secs(5);
        let mut log = growth.log();
        log.last_look = long_ago;
        log.last_growth = long_ago;
        drop(log);
        let before = Timestamp::now();
        file.write_all(b"new").unwrap();
        let [step] = growth.steps()[..] else { panic!("one step") };
        assert!(step.after > before - QUIET && step.after < Timestamp::now());
    }
}
