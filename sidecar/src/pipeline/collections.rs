//! Marks the garbage collections that a profile's samples have met. Their times are as coarse as the clock's period.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::core::profile::{Frame, Kind, Pause, Profile, Span};
use crate::core::runtime::Runtime;

const KIND: &str = "GC, from samples";

pub fn mark(profile: &mut Profile, runtimes: &[&dyn Runtime]) {
    let Some(timeline) = &mut profile.timeline else { return };
    let Some((period, metric)) =
        profile.metrics.iter().zip(0..).find_map(|(metric, index)| Some((metric.period? / 1000, index)))
    else {
        return;
    };
    let starts: Vec<&str> = runtimes.iter().flat_map(|runtime| runtime.collectors()).copied().collect();
    let collects =
        |frame: &Frame| frame.kind == Kind::Native && starts.iter().any(|start| frame.name.starts_with(start));
    let by_frame: Vec<bool> = profile.frames.iter().map(collects).collect();
    if !by_frame.contains(&true) {
        return;
    }
    // Those of a process whose pauses were watched are known better.
    let watched: FxHashSet<_> =
        timeline.pauses.iter().filter(|pause| pause.is_collection).map(|pause| pause.pid).collect();
    let (mut pid_of_row, mut stack) = (FxHashMap::default(), Vec::new());
    for (key, row) in profile.weights.keys().zip(0..).filter(|(key, _)| key.metric == metric) {
        profile.stacks.read(key.stack, &mut stack);
        let pid = profile.owners[key.owner as usize].pid;
        if stack.iter().any(|frame| by_frame[*frame as usize]) && !watched.contains(&pid) {
            pid_of_row.insert(row, pid);
        }
    }
    let mut samples: Vec<_> = timeline.spans().filter_map(|span| Some((*pid_of_row.get(&span.row)?, span))).collect();
    samples.sort_unstable();
    let is_same = |(pid, span): &(_, Span), (next_pid, next): &(_, Span)| {
        pid == next_pid && next.time <= span.time + span.length + 3 * period / 2
    };
    for run in samples.chunk_by(is_same) {
        let ((pid, first), (_, last)) = (run[0], run[run.len() - 1]);
        let (start, length) = (first.time as i64 - period as i64 / 2, last.time + last.length - first.time + period);
        timeline.add_pause(Pause { start, length, pid, kind: KIND.into(), is_collection: true, ..Pause::default() });
    }
    timeline.pauses.sort_by_key(|pause| pause.start);
}
