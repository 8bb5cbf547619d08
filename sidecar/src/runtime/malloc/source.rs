//! The hooked processes of a recording as a source.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::absentees::{self, Absentees};
use super::asks::HookAsks;
use super::blocks::Blocks;
use super::client::Client;
use super::launch::Lobby;
use crate::core::advice::Advice;
use crate::core::model::Timestamp;
use crate::core::process::Process;
use crate::core::source::{Event, NativeMemoryProbe, Pace, Source, Timed};

/// Between looks for freed blocks and for processes that have ended.
const SWEEP_INTERVAL: Duration = Duration::from_millis(250);
/// From an `exec` to the hooks' greeting.
const LONGEST_START: Duration = Duration::from_secs(10);
/// Each takes two mappings, and memory of its own for its ring.
const MAX_CLIENTS: usize = 4096;

pub struct Hooks {
    probe: NativeMemoryProbe,
    asks: HookAsks,
    has_side_band: bool,
    lobby: Option<Lobby>,
    has_had_client: bool,
    pub absentees: Option<Absentees>,
    clients: Vec<Client>,
    /// What ended processes have never freed. It counts in one window, and is let go after that.
    orphans: Vec<Blocks>,
    counted_orphans: Vec<Blocks>,
    next_sweep: Timestamp,
}

impl Hooks {
    pub fn new(
        probe: NativeMemoryProbe,
        asks: HookAsks,
        has_side_band: bool,
        lobby: Option<Lobby>,
        clients: Vec<Client>,
    ) -> Self {
        Self {
            probe,
            asks,
            has_side_band,
            lobby,
            has_had_client: !clients.is_empty(),
            absentees: None,
            clients,
            orphans: Vec::new(),
            counted_orphans: Vec::new(),
            next_sweep: Timestamp::BOOT,
        }
    }

    /// Where perf does not tell what a process maps, this has its mappings read anew.
    fn start_over(&self, process: Process, time: Timestamp, out: &mut Vec<Timed>) {
        if let Some(name) = process.name().filter(|_| !self.has_side_band) {
            out.push(Event::Exec { pid: process.0, tid: process.0, name }.at(time));
        }
    }

    fn admit(&mut self, out: &mut Vec<Timed>) {
        let arrivals = self.lobby.as_mut().map(Lobby::arrivals).unwrap_or_default();
        if let Some(absentees) = &mut self.absentees {
            absentees.observe(arrivals.iter().map(|(process, _)| process.0));
        }
        for (process, file) in arrivals {
            self.has_had_client = true;
            // It has called `exec`, which frees all.
            if let Some(index) = self.clients.iter().position(|client| client.process == process) {
                let mut earlier = self.clients.swap_remove(index);
                earlier.read(out);
                earlier.blocks.release_all(out);
                self.start_over(process, Timestamp::now(), out);
            }
            match Client::new(process, &file, None, self.probe, &self.asks) {
                Ok(client) if self.clients.len() < MAX_CLIENTS => self.clients.push(client),
                _ => {
                    let cause = format!("native memory is followed in no more than {MAX_CLIENTS} processes at once");
                    out.push(Event::Note(Advice::fact(cause)).now());
                }
            }
        }
    }

    fn tell_of_absentees(&mut self, started_by: Timestamp, out: &mut Vec<Timed>) {
        let note = self.absentees.as_mut().and_then(|absentees| absentees.note(started_by));
        out.extend(note.map(|note| Event::Note(note).now()));
    }

    fn sweep(&mut self, out: &mut Vec<Timed>) {
        self.next_sweep = Timestamp::now() + SWEEP_INTERVAL;
        self.tell_of_absentees(Timestamp::now() - LONGEST_START, out);
        for mut client in self.clients.extract_if(.., |client| !client.process.is_alive()) {
            client.read(out);
            client.end(out);
            out.extend(client.notes().into_iter().map(|note| Event::Note(note).now()));
            if self.probe.is_continuous {
                self.orphans.push(std::mem::take(&mut client.blocks));
            }
        }
        for client in &mut self.clients {
            client.sweep(out);
        }
    }
}

impl Source for Hooks {
    fn drain(&mut self, out: &mut Vec<Timed>) {
        for mut blocks in self.counted_orphans.drain(..) {
            blocks.release_all(out);
        }
        self.admit(out);
        for index in 0..self.clients.len() {
            self.clients[index].read(out);
            if std::mem::take(&mut self.clients[index].has_unloaded) {
                self.start_over(self.clients[index].process, Timestamp::now(), out);
            }
        }
        if self.next_sweep.has_come() {
            self.sweep(out);
        }
    }

    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        self.lobby.iter().filter_map(Lobby::waker).collect()
    }

    fn pace(&self) -> Pace {
        Pace::every(Duration::from_millis(10))
    }

    fn flush(&mut self, out: &mut Vec<Timed>) {
        self.next_sweep = Timestamp::BOOT;
        self.drain(out);
        self.counted_orphans.append(&mut self.orphans);
        out.extend(self.clients.iter().flat_map(Client::notes).map(|note| Event::Note(note).now()));
    }

    fn finish(&mut self, out: &mut Vec<Timed>) {
        self.flush(out);
        self.tell_of_absentees(Timestamp::NEVER, out);
        if !self.has_had_client && self.absentees.is_none() {
            out.push(Event::Note(absentees::note_on("the command")).now());
        }
        self.clients.clear();
        self.lobby = None;
    }

    fn is_done(&self) -> bool {
        self.lobby.is_none() && self.clients.is_empty() && self.orphans.is_empty() && self.counted_orphans.is_empty()
    }
}
