//! When a file grew. A perf map's lines carry no times, and whoever reads them may be busy as they arrive.

use std::ffi::OsStr;
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};

use crate::core::model::Timestamp;
use crate::core::process::{Process, Root, perf_map_path};

/// Between looks at files that keep growing.
const INTERVAL: Duration = Duration::from_millis(4);
/// After so long without a write, the next one has woken the watcher, and is the first that it sees.
const QUIET: Duration = Duration::from_millis(50);
const EARLY_TIME: Duration = Duration::from_secs(10);
const EARLY_LOOKS: usize = 25;
const MAX_EARLY: usize = 64;
const MAX_STEPS: usize = 1 << 12;

/// The file has grown to `length`.
#[derive(Clone)]
pub struct Step {
    pub length: u64,
    /// Between two looks.
    pub during: Range<Timestamp>,
    /// The likeliest time for its first new byte.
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
    early: Mutex<Early>,
}

/// The maps that a command makes at its start, when the pipeline is too busy with its files to open them at once.
#[derive(Default)]
struct Early {
    directory: Option<WatchDescriptor>,
    until: Timestamp,
    /// No reader has taken these over yet.
    maps: Vec<Arc<Growth>>,
}

/// Without it, a file's steps are only as fine as its reader's looks.
static WATCHER: LazyLock<Option<Arc<Watcher>>> = LazyLock::new(|| {
    let watcher = Arc::new(Watcher {
        changes: Inotify::init(InitFlags::IN_CLOEXEC).ok()?,
        files: Mutex::default(),
        early: Mutex::default(),
    });
    let own = watcher.clone();
    std::thread::Builder::new().name("maps".into()).spawn(move || own.run()).ok()?;
    Some(watcher)
});

impl Watcher {
    fn files(&self) -> MutexGuard<'_, Vec<(WatchDescriptor, Weak<Growth>)>> {
        self.files.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn early(&self) -> MutexGuard<'_, Early> {
        self.early.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self) {
        loop {
            match self.changes.read_events() {
                Ok(events) => self.open_early(events.iter().filter_map(|event| event.name.as_deref())),
                Err(Errno::EINTR) => {}
                Err(_) => return,
            }
            // The closer the looks before a write, the less is in doubt. That counts most before the heap is copied.
            let is_early = self.early().directory.is_some() && !self.files().is_empty();
            for _ in 0..if is_early { EARLY_LOOKS } else { 1 } {
                for growth in self.files().iter().filter_map(|(_, growth)| growth.upgrade()) {
                    growth.look();
                }
                std::thread::sleep(INTERVAL);
            }
        }
    }

    fn open_early<'a>(&self, created: impl Iterator<Item = &'a OsStr>) {
        let mut early = self.early();
        if early.until.has_come() {
            early.maps.clear();
            if let Some(watch) = early.directory.take() {
                let _ = self.changes.rm_watch(watch);
            }
            return;
        }
        for name in created.filter(|name| name.as_encoded_bytes().ends_with(b".map")) {
            let mut paths = Process::current().family().into_iter().map(|member| perf_map_path(member.0));
            if early.maps.len() < MAX_EARLY
                && let Some(path) = paths.find(|path| path.file_name() == Some(name))
                && let Ok(file) = Root::open_own_file(&path)
            {
                let growth = Arc::new(Growth { file, log: Mutex::default() });
                self.add(&growth);
                early.maps.push(growth);
            }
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

/// For a while, follows the maps of the processes that we start from the moment at which they are made.
pub fn expect_maps() {
    let (Some(watcher), Some(directory)) = (&*WATCHER, perf_map_path(0).parent().map(Path::to_owned)) else { return };
    let mut early = watcher.early();
    early.until = Timestamp::now() + EARLY_TIME;
    early.directory = watcher.changes.add_watch(&directory, AddWatchFlags::IN_CREATE).ok();
}

fn identity(file: &File) -> Option<(u64, u64)> {
    file.metadata().ok().map(|facts| (facts.dev(), facts.ino()))
}

impl Growth {
    pub fn watch(file: &File) -> Option<Arc<Self>> {
        if let Some(watcher) = &*WATCHER
            && let Some(early) = watcher.early().maps.extract_if(.., |map| identity(&map.file) == identity(file)).next()
        {
            return Some(early);
        }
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
            // What the first look finds is as old as the file.
            let during = log.last_look..Timestamp::now();
            log.steps.push(Step { length: facts.len(), during, after });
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
        let [step] = &growth.steps()[..] else { panic!("one step") };
        assert!(step.after > before - QUIET && step.after < Timestamp::now());
    }
}
