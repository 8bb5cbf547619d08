//! The programs that a command has started, and that have not brought their hooks.

use rustc_hash::FxHashMap;

use crate::core::advice::Advice;
use crate::core::model::{Pid, Timestamp};
use crate::core::source::{Event, PerCpu, Source, Timed};

const MAX_LISTED: usize = 5;

pub struct Absentees {
    side_band: PerCpu,
    /// Each with its name and the time of its `exec`.
    awaited: FxHashMap<Pid, (String, Timestamp)>,
}

impl Absentees {
    pub fn new(side_band: PerCpu) -> Self {
        Self { side_band, awaited: FxHashMap::default() }
    }

    /// The arrivals are known first, so that the `exec` of each is in the ring by now.
    pub fn observe(&mut self, arrivals: impl Iterator<Item = Pid>) {
        let mut events = Vec::new();
        self.side_band.drain(&mut events);
        for Timed { time, event } in events {
            if let Event::Exec { pid, name, .. } = event {
                self.awaited.insert(pid, (name, time));
            }
        }
        for pid in arrivals {
            self.awaited.remove(&pid);
        }
    }

    /// On those that were started by that time.
    pub fn note(&mut self, started_by: Timestamp) -> Option<Advice> {
        let absent = self.awaited.extract_if(|_, (_, start)| *start <= started_by);
        let mut names: Vec<String> = absent.map(|(_, (name, _))| format!("`{name}`")).collect();
        names.sort();
        names.dedup();
        names.truncate(MAX_LISTED);
        (!names.is_empty()).then(|| note_on(&names.join(", ")))
    }
}

pub fn note_on(who: &str) -> Advice {
    Advice::new(
        format!(
            "the native memory of {who} is missing: the hooks stay out of a process that is static or setuid, lacks \
             LD_PRELOAD, or has a network namespace, a seccomp filter or a `ulimit -f` of its own"
        ),
        "start it yourself, and as root run `stackweave record -e nativemem -p PID`",
    )
}
