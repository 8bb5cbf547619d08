//! Chooses the threads that get events, where not all can and whole CPUs may not be sampled.

use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::task::Task;
use crate::core::model::{Pid, Timestamp};
use crate::core::process::Process;

const INTERVAL: Duration = Duration::from_millis(500);
/// A thread that has run for less takes no other's place, as moving events is dear.
const IDLE: Duration = Duration::from_millis(5);

struct Account {
    on_cpu: Duration,
    /// Its CPU time of late. It halves at each look.
    recent: Duration,
}

#[derive(Default)]
pub struct Busiest {
    accounts: FxHashMap<Pid, Account>,
    pub chosen: Vec<Task>,
    pub next_look: Timestamp,
}

impl Busiest {
    pub fn look(&mut self, tasks: Vec<Task>, room: usize) {
        let start = Timestamp::now();
        self.choose(tasks, room, |task| Some(Process(task.pid).run_time(task.tid)?.on_cpu));
        // Looking takes no more than a twentieth of the time.
        self.next_look = start + INTERVAL.max(20 * start.elapsed());
    }

    fn choose(&mut self, mut tasks: Vec<Task>, room: usize, on_cpu: impl Fn(Task) -> Option<Duration>) {
        let earlier = std::mem::take(&mut self.accounts);
        for task in &tasks {
            let Some(on_cpu) = on_cpu(*task) else { continue };
            let recent =
                earlier.get(&task.tid).map_or(on_cpu, |old| old.recent / 2 + on_cpu.saturating_sub(old.on_cpu));
            self.accounts.insert(task.tid, Account { on_cpu, recent });
        }
        let has_events: FxHashSet<Pid> = self.chosen.iter().map(|task| task.tid).collect();
        let rank = |task: &Task| {
            let recent = self.accounts.get(&task.tid).map(|account| account.recent).filter(|recent| *recent >= IDLE);
            (recent, has_events.contains(&task.tid))
        };
        tasks.sort_by_key(|task| std::cmp::Reverse(rank(task)));
        tasks.truncate(room);
        self.chosen = tasks;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_wakes_up_takes_the_place_of_one_that_has_gone_to_rest() {
        let mut busiest = Busiest::default();
        let mut choose = |seconds: [u64; 3]| {
            let tasks = (0..3).map(|tid| Task { pid: 1, tid }).collect();
            busiest.choose(tasks, 1, |task| Some(Duration::from_secs(seconds[task.tid as usize])));
            busiest.chosen[0].tid
        };
        assert_eq!([[0, 4, 0], [0, 4, 1], [0, 4, 2]].map(&mut choose), [1, 1, 2]);
    }
}
