//! When a file grew. A perf map's lines carry no times, and whoever reads them may be busy as they arrive.

use std::fs::File;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::time::Duration;

use crate::target::now;

const INTERVAL: Duration = Duration::from_millis(4);
const MAX_STEPS: usize = 1 << 12;

#[derive(Default)]
struct Log {
    /// The length and the time of the last look.
    last: (u64, u64),
    /// Lengths, each with the last time at which the file was shorter.
    steps: Vec<(u64, u64)>,
}

pub struct Growth {
    file: File,
    log: Mutex<Log>,
}

/// One thread looks at all files, and sleeps while there are none.
fn start_watching() -> Sender<Weak<Growth>> {
    let (sender, added) = channel::<Weak<Growth>>();
    let _ = std::thread::Builder::new().name("maps".into()).spawn(move || {
        let mut watched = Vec::new();
        loop {
            watched.extend(added.iter().take(watched.is_empty().into()).chain(added.try_iter()));
            watched.retain(|growth| growth.upgrade().map(|growth| growth.look()).is_some());
            std::thread::sleep(INTERVAL);
        }
    });
    sender
}

impl Growth {
    pub fn watch(file: &File) -> Option<Arc<Self>> {
        static WATCHER: OnceLock<Sender<Weak<Growth>>> = OnceLock::new();
        let growth = Arc::new(Self { file: file.try_clone().ok()?, log: Mutex::default() });
        growth.look();
        WATCHER.get_or_init(start_watching).send(Arc::downgrade(&growth)).ok().map(|()| growth)
    }

    fn look(&self) {
        let mut log = self.log.lock().unwrap_or_else(PoisonError::into_inner);
        let (time, length) = (now(), self.file.metadata().map_or(0, |facts| facts.len()));
        let (earlier, then) = std::mem::replace(&mut log.last, (length, time));
        if length > earlier && log.steps.len() < MAX_STEPS {
            log.steps.push((length, then));
        }
    }

    /// The steps since the last call.
    pub fn steps(&self) -> Vec<(u64, u64)> {
        self.look();
        std::mem::take(&mut self.log.lock().unwrap_or_else(PoisonError::into_inner).steps)
    }
}
