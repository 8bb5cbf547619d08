//! The source for `-e alloc` on a Node that we start. Each of its threads connects to a socket of ours, and reports there
//! now and then, when it is asked, and when it ends.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::socket::{getsockopt, sockopt};
use stackweave_node::launch::{ALLOCATIONS, ALLOCATIONS_NAME, ALLOCATIONS_VARIABLE};
use tempfile::TempDir;

use super::heap_profile::{HeapProfile, Reason};
use super::launch;
use super::sources::Sources;
use crate::core::advice::{Advice, refuse};
use crate::core::model::{Preferences, Sample, Timestamp};
use crate::core::process::launch::Launch;
use crate::core::process::{Process, Root};
use crate::core::runtime::bundle::Bundle;
use crate::core::source::{AllocationProbe, Event, Pace, Source, Timed};

const MAX_THREADS: usize = 512;
const NOTABLE_PAUSE_MILLIS: u64 = 100;
const MAX_REPORT: u64 = 64 << 20;
/// An answer takes a turn of the event loop, and a full collection.
const LONGEST_ANSWER: Duration = Duration::from_secs(10);

struct Thread {
    socket: UnixStream,
    process: Process,
    /// `None` if source maps are not wanted.
    root: Option<Root>,
    /// Of a report that is on its way.
    unread: Vec<u8>,
    /// What was alive at its last report. It counts at the end.
    live: Option<HeapProfile>,
    /// Whether it has been asked, and has yet to answer.
    is_awaited: bool,
    /// Whether its last report was made at its end, or at the recording's.
    has_ended_well: bool,
    /// Or its start.
    last_report: Timestamp,
}

pub struct Allocations {
    probe: AllocationProbe,
    wants_source_maps: bool,
    listener: UnixListener,
    _directory: TempDir,
    threads: Vec<Thread>,
    has_met_any: bool,
    sources: Sources,
    /// When the last answers will no longer be waited for.
    deadline: Option<Timestamp>,
}

fn note_on(profile: &HeapProfile) -> Option<Advice> {
    if !profile.has_tree() {
        let cause =
            "the program has used V8's one heap sampler itself, so its allocations since our last report are missing";
        return Some(Advice::new(cause, "turn its own heap profiling off"));
    }
    let cause = format!(
        "a report of allocations has held Node for over {NOTABLE_PAUSE_MILLIS} ms, as it takes a full collection"
    );
    (profile.millis > NOTABLE_PAUSE_MILLIS).then(|| Advice::fact(cause))
}

impl Allocations {
    pub fn open(command: &mut Launch, probe: AllocationProbe, preferences: Preferences) -> Result<Self> {
        if launch::is_restricted(command) {
            refuse!("a Node with restricted permissions cannot sample its allocations", "leave its --permission out");
        }
        Bundle::standard()?.subdirectory("node")?.put(ALLOCATIONS_NAME, ALLOCATIONS.as_bytes())?;
        let directory =
            tempfile::Builder::new().prefix("stackweave-").tempdir().context("cannot make a directory for a socket")?;
        let path = directory.path().join("allocations");
        let listener = UnixListener::bind(&path).with_context(|| format!("cannot listen at {}", path.display()))?;
        listener.set_nonblocking(true)?;
        let which = if probe.is_live_only { "live" } else { "all" };
        command
            .environment
            .push((ALLOCATIONS_VARIABLE, format!("{},{which},{}", probe.interval, path.display()).into()));
        Ok(Self {
            probe,
            wants_source_maps: preferences.source_maps,
            listener,
            _directory: directory,
            threads: Vec::new(),
            has_met_any: false,
            sources: Sources::default(),
            deadline: None,
        })
    }

    fn accept(&mut self, out: &mut Vec<Timed>) {
        while let Ok((socket, _)) = self.listener.accept() {
            let Ok(peer) =
                socket.set_nonblocking(true).and_then(|()| Ok(getsockopt(&socket, sockopt::PeerCredentials)?))
            else {
                continue;
            };
            if self.threads.len() >= MAX_THREADS {
                let cause = format!("the allocations of only {MAX_THREADS} of Node's threads are sampled at a time");
                out.push(Event::Note(Advice::fact(cause)).now());
                continue;
            }
            let (process, pid) = (Process(peer.pid()), peer.pid());
            out.push(Event::Rename { pid, tid: pid, name: "node".into() }.now());
            let root = process.root().ok().filter(|_| self.wants_source_maps);
            self.has_met_any = true;
            self.threads.push(Thread {
                socket,
                process,
                root,
                unread: Vec::new(),
                live: None,
                is_awaited: false,
                has_ended_well: false,
                last_report: Timestamp::now(),
            });
        }
    }

    fn pass_on(&mut self, profile: HeapProfile, thread: &Thread, out: &mut Vec<Timed>) {
        let (pid, probe) = (thread.process.0, self.probe.probe);
        out.push(Event::Rename { pid, tid: pid, name: "node".into() }.now());
        for (trace, weight) in profile.stacks(&mut self.sources, thread.root.as_ref()) {
            out.push(
                Event::from(Sample { probe, pid, tid: pid, weight, trace: Some(trace), ..Sample::default() }).now(),
            );
        }
        out.extend(self.sources.note().map(|note| Event::Note(note).now()));
    }

    /// Tells whether more may come.
    fn read(&mut self, thread: &mut Thread, out: &mut Vec<Timed>) -> bool {
        let room = MAX_REPORT.saturating_sub(thread.unread.len() as u64);
        let is_open = (&thread.socket)
            .take(room)
            .read_to_end(&mut thread.unread)
            .is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        while let Some(end) = memchr::memchr(b'\n', &thread.unread) {
            let parsed = serde_json::from_slice::<HeapProfile>(thread.unread.drain(..=end).as_slice());
            let Ok(profile) = parsed else { return false };
            thread.is_awaited &= profile.reason != Reason::Asked;
            thread.has_ended_well |=
                profile.reason == Reason::Ending || profile.reason == Reason::Asked && self.deadline.is_some();
            thread.last_report = Timestamp::now();
            out.extend(note_on(&profile).map(|note| Event::Note(note).now()));
            if !profile.has_tree() {
                thread.has_ended_well = true;
            } else if self.probe.is_live_only {
                thread.live = Some(profile);
            } else {
                self.pass_on(profile, thread, out);
            }
        }
        is_open
    }

    fn close(&mut self, mut thread: Thread, out: &mut Vec<Timed>) {
        if let Some(profile) = thread.live.take() {
            self.pass_on(profile, &thread, out);
        }
        if !thread.has_ended_well {
            let cause = format!(
                "the last {:.1} s of a thread of Node {} are missing, as it was ended from outside or its event loop was busy",
                thread.last_report.elapsed().as_secs_f64(),
                thread.process.0
            );
            out.push(Event::Note(Advice::new(cause, "end the recording first, with -d")).now());
        }
    }

    fn ask_all(&mut self) {
        for thread in &mut self.threads {
            thread.is_awaited = thread.socket.write(b"?").is_ok();
        }
    }
}

impl Source for Allocations {
    fn drain(&mut self, out: &mut Vec<Timed>) {
        self.accept(out);
        for mut thread in std::mem::take(&mut self.threads) {
            if self.read(&mut thread, out) {
                self.threads.push(thread);
            } else {
                self.close(thread, out);
            }
        }
    }

    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        self.threads.iter().map(|thread| thread.socket.as_fd()).chain([self.listener.as_fd()]).collect()
    }

    fn pace(&self) -> Pace {
        Pace::POLLED
    }

    /// No source may wait, so the answers count in the next profile.
    fn flush(&mut self, out: &mut Vec<Timed>) {
        self.drain(out);
        if !self.probe.is_live_only {
            self.ask_all();
        }
    }

    fn wind_down(&mut self, out: &mut Vec<Timed>) -> bool {
        self.drain(out);
        self.ask_all();
        self.deadline = Some(Timestamp::now() + LONGEST_ANSWER);
        !self.is_done()
    }

    fn finish(&mut self, out: &mut Vec<Timed>) {
        self.drain(out);
        for thread in std::mem::take(&mut self.threads) {
            self.close(thread, out);
        }
        if !self.has_met_any {
            let cause = "no Node has sampled its allocations: none has started with our flags, or it has no inspector";
            out.push(Event::Note(Advice::new(cause, "launch `node` itself")).now());
        }
    }

    fn is_done(&self) -> bool {
        self.deadline
            .is_some_and(|deadline| deadline.has_come() || self.threads.iter().all(|thread| !thread.is_awaited))
    }
}
