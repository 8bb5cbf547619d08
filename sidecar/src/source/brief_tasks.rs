//! Notices tasks that live too briefly for a clock to see them. A new task starts with a full sample period, so one
//! that lives for less is never sampled.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::Event;
use crate::core::model::{Pid, Timestamp};

/// A task is brief if it lives for less than so many sample periods.
const BRIEF_PERIODS: u32 = 5;
/// So many brief tasks, each within a second of the last, are a run.
const RUN: u32 = 3;
/// A thread that lives for less is gone before a clock of its own could be opened.
const FLEETING: Duration = Duration::from_millis(1);
/// A crowd is so many brief tasks within so long, that have had less CPU time each than this.
const CROWD_TASKS: u32 = 10;
const CROWD_WINDOW: Duration = Duration::from_millis(250);
const CROWD_CPU_EACH: Duration = Duration::from_millis(8);
/// A run or a crowd is over after this long without one.
const CALM: Duration = Duration::from_secs(3);

/// Brief tasks that have ended one after the other, and the CPU time that was sampled meanwhile.
#[derive(Default)]
struct Crowd {
    since: Timestamp,
    tasks: u32,
    cpu_time: Duration,
}

pub struct BriefTasks {
    /// The lifetime below which a task is brief.
    limit: Duration,
    births: FxHashMap<Pid, Timestamp>,
    run: u32,
    last_brief: Timestamp,
    crowd: Crowd,
    last_crowd: Option<Timestamp>,
    fleeting_threads: u64,
}

impl BriefTasks {
    pub fn new(sample_period: Duration) -> Self {
        Self {
            limit: sample_period.saturating_mul(BRIEF_PERIODS),
            births: FxHashMap::default(),
            run: 0,
            last_brief: Timestamp::BOOT,
            crowd: Crowd::default(),
            last_crowd: None,
            fleeting_threads: 0,
        }
    }

    pub fn observe(&mut self, event: &Event, time: Timestamp) {
        match *event {
            Event::Fork { tid, .. } => {
                self.births.insert(tid, time);
            }
            // Events that wait for an `exec` have not seen the fork.
            Event::Exec { tid, .. } => {
                self.births.entry(tid).or_insert(time);
            }
            Event::Exit { pid, tid } => {
                let Some(birth) = self.births.remove(&tid) else { return };
                if pid != tid && time - birth < FLEETING {
                    self.fleeting_threads += 1;
                }
                if time - birth < self.limit {
                    self.count_brief(time);
                }
            }
            _ => {}
        }
    }

    fn count_brief(&mut self, time: Timestamp) {
        self.run = if time < self.last_brief + Duration::from_secs(1) { self.run + 1 } else { 1 };
        self.last_brief = time;
        if time > self.crowd.since + CROWD_WINDOW {
            self.crowd = Crowd { since: time, ..Crowd::default() };
        }
        self.crowd.tasks += 1;
        if self.crowd.tasks >= CROWD_TASKS && self.crowd.cpu_time < CROWD_CPU_EACH * self.crowd.tasks {
            self.last_crowd = Some(time);
        }
    }

    pub fn add_cpu_time(&mut self, sampled: Duration) {
        self.crowd.cpu_time = self.crowd.cpu_time.saturating_add(sampled);
    }

    pub fn forget_long_lived(&mut self, now: Timestamp) {
        self.births.retain(|_, birth| now < *birth + self.limit + Duration::from_millis(100));
    }

    /// Whether brief tasks come and go.
    pub fn has_run(&self, now: Timestamp) -> bool {
        self.run >= RUN && now < self.last_brief + CALM
    }

    /// Whether they do so quickly, and use so little CPU, that even a clock of 1 kHz misses much of them.
    pub fn has_crowd(&self, now: Timestamp) -> bool {
        self.last_crowd.is_some_and(|time| now < time + CALM)
    }

    /// How many threads have ended within a millisecond of their start.
    pub fn fleeting_threads(&self) -> u64 {
        self.fleeting_threads
    }
}
