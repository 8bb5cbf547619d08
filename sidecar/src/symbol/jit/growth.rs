//! When a file grew. A perf map's lines carry no times, and whoever reads them may be busy as they arrive.

use std::fs::File;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::time::Duration;

use crate::core::model::Timestamp;

const INTERVAL: Duration = Duration::from_millis(4);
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
    steps: Vec<Step>,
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
        let time = Timestamp::now();
        let length = self.file.metadata().map_or(0, |facts| facts.len());
        if length > log.length && log.steps.len() < MAX_STEPS {
            let after = log.last_look;
            log.steps.push(Step { length, after });
        }
        log.length = length;
        log.last_look = time;
    }

    /// The steps since the last call.
    pub fn steps(&self) -> Vec<Step> {
        self.look();
        std::mem::take(&mut self.log.lock().unwrap_or_else(PoisonError::into_inner).steps)
    }
}
