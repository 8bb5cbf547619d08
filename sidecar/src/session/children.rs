//! The descendants that a running process has already. No event is inherited by those.

use std::time::Duration;

use rustc_hash::FxHashSet;

use crate::core::advice::Advice;
use crate::core::process::Process;

/// Less than this is not worth a word.
const BUSY: Duration = Duration::from_millis(20);

/// Each of them once, without the targets themselves, and without us, who may run in a target's shell.
pub fn descendants(targets: &[Process]) -> Vec<Process> {
    let mut seen: FxHashSet<Process> = targets.iter().copied().chain([Process::current()]).collect();
    targets
        .iter()
        .flat_map(|target| target.family())
        .filter(|member| seen.insert(*member) && member.is_alive())
        .collect()
}

/// Those that are not recorded, each with its CPU time when that was last looked at.
#[derive(Default)]
pub struct LeftOut(Vec<(Process, Duration)>);

impl LeftOut {
    pub fn add(&mut self, processes: Vec<Process>) {
        self.0.extend(processes.into_iter().filter_map(|process| Some((process, process.cpu_time()?))));
    }

    /// If they have worked since the last call.
    pub fn note(&mut self) -> Option<Advice> {
        let (mut used, mut busy) = (Duration::ZERO, 0);
        self.0.retain_mut(|(process, before)| {
            let Some(now) = process.cpu_time() else { return false };
            let own = now.saturating_sub(std::mem::replace(before, now));
            used += own;
            busy += usize::from(!own.is_zero());
            true
        });
        let who = if busy == 1 { "1 process".into() } else { format!("{busy} processes") };
        let cause =
            format!("the target's children are busy and are left out: {who} used {:.2} s of CPU", used.as_secs_f64());
        (used >= BUSY).then(|| Advice::new(cause, "pass --children"))
    }
}
