//! The safepoints of a scope's JVMs as a source. Their memory is read at each tick of the pump, and nothing is loaded.

mod reader;
mod tracker;
mod watch;

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use rustc_hash::FxHashMap;

use self::reader::Reader;
use self::watch::Watch;
use super::{Jvm, LIBRARY};
use crate::core::advice::Advice;
use crate::core::model::Timestamp;
use crate::core::process::{Process, ProcessMemory};
use crate::core::source::{Event, HaltProbes, Pace, PerCpu, Request, Scope, Source, Timed};

const RETRY: Duration = Duration::from_millis(50);
const LONGEST_START: Duration = Duration::from_secs(30);

pub struct Safepoints {
    probes: HaltProbes,
    /// Tells of the JVMs that start.
    side_band: PerCpu,
    /// Each with when it was first seen.
    starting: FxHashMap<Process, Timestamp>,
    next_try: Timestamp,
    watches: FxHashMap<Process, Watch>,
    has_found: Arc<AtomicBool>,
}

fn unreadable(process: Process) -> Advice {
    let cause = format!(
        "the safepoints of process {} cannot be seen, as its memory cannot be read or is not understood",
        process.0
    );
    Advice::new(cause, ProcessMemory::cure_for_refusal())
}

impl Safepoints {
    pub fn open(probes: HaltProbes, scope: &Scope, has_found: Arc<AtomicBool>) -> Result<Self> {
        let side_band = PerCpu::open(Request::for_side_band(), scope.clone())?;
        let (mut starting, mut watches) = (FxHashMap::default(), FxHashMap::default());
        for process in scope.present().into_iter().filter(|process| Jvm::is_in(*process)) {
            has_found.store(true, Ordering::Relaxed);
            let is_named = matches!(scope, Scope::Processes(_));
            match Reader::open(process) {
                Some(Ok(reader)) => drop(watches.insert(process, Watch::new(process, probes, reader))),
                Some(Err(refusal)) if is_named => return Err(refusal.into()),
                None if is_named && ProcessMemory::open(process).is_err() => return Err(unreadable(process).into()),
                _ => drop(starting.insert(process, Timestamp::now())),
            }
        }
        Ok(Self { probes, side_band, starting, next_try: Timestamp::BOOT, watches, has_found })
    }

    fn find_new(&mut self, out: &mut Vec<Timed>) {
        let mut events = Vec::new();
        self.side_band.drain(&mut events);
        for Timed { time, event } in events {
            if let Event::Map { pid, mapping } = event
                && mapping.file_name() == LIBRARY
            {
                self.has_found.store(true, Ordering::Relaxed);
                self.starting.insert(Process(pid), time);
            }
        }
        if !self.next_try.has_come() {
            return;
        }
        self.next_try = Timestamp::now() + RETRY;
        self.starting.retain(|&process, since| {
            match Reader::open(process) {
                Some(Ok(reader)) => drop(self.watches.insert(process, Watch::new(process, self.probes, reader))),
                Some(Err(refusal)) => out.push(Event::Note(refusal).now()),
                None if since.elapsed() > LONGEST_START => out.push(Event::Note(unreadable(process)).now()),
                None => return process.is_alive(),
            }
            false
        });
    }

    fn look(&mut self, longest_untold: Duration, out: &mut Vec<Timed>) {
        self.find_new(out);
        let ended: Vec<_> = self.watches.extract_if(|_, watch| !watch.look(longest_untold, out)).collect();
        out.extend(ended.iter().flat_map(|(_, watch)| watch.notes()).map(|note| Event::Note(note).now()));
    }
}

impl Source for Safepoints {
    fn drain(&mut self, out: &mut Vec<Timed>) {
        self.look(HaltProbes::INTERVAL, out);
    }

    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        self.side_band.wakers()
    }

    fn pace(&self) -> Pace {
        if self.watches.is_empty() { Pace::POLLED } else { Pace::default() }
    }

    fn flush(&mut self, out: &mut Vec<Timed>) {
        self.look(Duration::ZERO, out);
    }

    fn finish(&mut self, out: &mut Vec<Timed>) {
        self.flush(out);
        out.extend(self.watches.values().flat_map(Watch::notes).map(|note| Event::Note(note).now()));
    }

    fn is_done(&self) -> bool {
        self.side_band.is_done()
    }
}
