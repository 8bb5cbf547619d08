//! The flight recorder. It keeps the last windows of a recording, and passes them on as one profile: when it is asked
//! to, when a rule holds, and at the end.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::Result;

use super::options::Rule;
use super::sink::Sink;
use crate::core::advice::Advice;
use crate::core::model::{Pid, Timestamp};
use crate::core::pipeline::Summary;
use crate::core::profile::Profile;
use crate::core::source::{Batch, ClockProbe, Controls, Event, Mark, Timed};

const SLICES: u32 = 20;
const SHORTEST_SLICE: Duration = Duration::from_millis(100);
/// The CPU's use is judged over so long.
const CPU_SPAN: Duration = Duration::from_secs(1);
/// A spike is written this long after it was noticed, so that its course is in the profile too.
const AFTERMATH: Duration = Duration::from_secs(1);
const HEARTBEAT: Duration = Duration::from_millis(100);

/// The length of the windows of one that keeps so much.
pub fn slice(last: Duration) -> Duration {
    (last / SLICES).max(SHORTEST_SLICE)
}

/// Tells when a rule holds. It does no I/O.
struct Trigger {
    rules: Vec<Rule>,
    clock: Option<ClockProbe>,
    /// Two writes lie so far apart that no moment is in both.
    pause: Duration,
    /// The clock's samples within [`CPU_SPAN`], each with its weight, and the sum of those.
    recent: VecDeque<(Timestamp, u64)>,
    recent_weight: u64,
    /// When to write, and why.
    due: Option<(Timestamp, String)>,
    last_write: Option<Timestamp>,
}

impl Trigger {
    /// In percent of a core.
    fn cpu_with(&mut self, time: Timestamp, weight: u64, clock: ClockProbe) -> f64 {
        self.recent.push_back((time, weight));
        self.recent_weight += weight;
        while let Some(&(oldest, weight)) = self.recent.front()
            && oldest + CPU_SPAN <= time
        {
            self.recent_weight -= weight;
            self.recent.pop_front();
        }
        100.0 * self.recent_weight as f64 * clock.period.div_duration_f64(CPU_SPAN)
    }

    fn observe(&mut self, Timed { time, event }: &Timed) {
        let cpu = match (event, self.clock) {
            (Event::Sample(sample), Some(clock)) if sample.probe == clock.probe => {
                self.cpu_with(*time, sample.weight, clock)
            }
            _ => 0.0,
        };
        let reason = self.rules.iter().find_map(|rule| match (*rule, event) {
            _ if self.due.is_some() => None,
            (Rule::CpuAbove(limit), _) if cpu > limit => Some(format!("the CPU's use has passed {limit}%")),
            (Rule::StallAbove(limit), Event::Halt(halt)) if halt.period.end - halt.period.start > limit => {
                Some(format!("a stall has lasted for {:.0?}", halt.period.end - halt.period.start))
            }
            _ => None,
        });
        if let Some(reason) = reason {
            let due = *time + AFTERMATH.min(self.pause / 4);
            self.due = Some((self.last_write.map_or(due, |last| due.max(last + self.pause)), reason));
        }
    }

    fn take_due(&mut self, now: Timestamp) -> Option<String> {
        let (_, reason) = self.due.take_if(|(due, _)| now >= *due)?;
        self.last_write = Some(now);
        Some(reason)
    }
}

pub struct FlightRecorder<'a> {
    last: Duration,
    sink: &'a mut dyn Sink,
    /// Oldest first.
    windows: VecDeque<(Profile, Summary)>,
    /// Those of the start, which hold for all that follows.
    notes: Vec<Advice>,
    trigger: Trigger,
    controls: Controls,
    /// Why the profile has been asked for.
    reason: Option<String>,
}

impl<'a> FlightRecorder<'a> {
    pub fn new(last: Duration, rules: &[Rule], clock: Option<ClockProbe>, sink: &'a mut dyn Sink) -> Self {
        let trigger = Trigger {
            rules: rules.to_vec(),
            clock,
            pause: last,
            recent: VecDeque::new(),
            recent_weight: 0,
            due: None,
            last_write: None,
        };
        Self {
            last,
            sink,
            windows: VecDeque::new(),
            notes: Vec::new(),
            trigger,
            controls: Controls::default(),
            reason: None,
        }
    }

    /// Keeps as many windows as come nearest to its length, together with one that lasts for `newest`.
    fn drop_oldest(&mut self, newest: Duration) {
        let mut length = self.windows.iter().map(|(profile, _)| profile.duration).sum::<Duration>() + newest;
        while let Some((oldest, _)) = self.windows.front()
            && length - oldest.duration / 2 > self.last
        {
            length -= oldest.duration;
            self.windows.pop_front();
        }
    }

    fn merged_with(&mut self, newest: (Profile, Summary)) -> Result<(Profile, Summary)> {
        let mut all = self.windows.iter().chain([&newest]);
        let (mut profile, mut summary) = all.next().cloned().unwrap_or_default();
        // The date may have been set meanwhile, and the windows follow one another whatever it says.
        let kept: Duration = self.windows.iter().map(|(window, _)| window.duration).sum();
        profile.start = newest.0.start.map(|start| start - kept);
        for (window, more) in all {
            let start = profile.start.map(|start| start + profile.duration);
            profile.merge(&Profile { start, ..window.clone() }).map_err(anyhow::Error::msg)?;
            summary.add(more.clone());
        }
        let reason = self.reason.take().map(|reason| Advice::fact(format!("it was written as {reason}")));
        for note in reason.into_iter().chain(self.notes.iter().cloned()) {
            summary.note(note);
        }
        profile.comments = summary.lines();
        profile.comments.extend(newest.0.host().map(|host| format!("{}{host}", Profile::HOST)));
        Ok((profile, summary))
    }
}

impl Sink for FlightRecorder<'_> {
    fn started(&mut self, pid: Pid, notes: &[Advice], controls: &Controls) {
        self.notes = notes.to_vec();
        self.controls = controls.clone();
        self.sink.started(pid, notes, controls);
    }

    fn heartbeat(&self) -> Option<Duration> {
        let is_busy = self.trigger.due.is_some() || self.reason.is_some();
        is_busy.then_some(HEARTBEAT).or(self.sink.heartbeat())
    }

    fn observe(&mut self, batch: &Batch) {
        for timed in &batch.events {
            self.trigger.observe(timed);
        }
        if let Some(reason) = self.trigger.take_due(batch.time) {
            self.reason = Some(reason);
            self.controls.snapshot.store(true, SeqCst);
        }
    }

    fn deliver(&mut self, profile: Profile, summary: Summary, mark: Mark) -> Result<()> {
        self.drop_oldest(profile.duration);
        if mark == Mark::Window {
            self.windows.push_back((profile, summary));
            return Ok(());
        }
        let (profile, summary) = self.merged_with((profile, summary))?;
        self.sink.deliver(profile, summary, mark)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::model::Sample;

    /// The ticks of 10 ms at which a profile is written, if two cores are busy at some of them and one at the others.
    fn writes(is_spike: impl Fn(u64) -> bool) -> Vec<u64> {
        struct Nowhere;
        impl Sink for Nowhere {
            fn deliver(&mut self, _: Profile, _: Summary, _: Mark) -> Result<()> {
                Ok(())
            }
        }
        let clock = Some(ClockProbe { probe: 0, period: Duration::from_millis(10) });
        let mut trigger =
            FlightRecorder::new(Duration::from_secs(8), &[Rule::CpuAbove(150.0)], clock, &mut Nowhere).trigger;
        let mut writes = Vec::new();
        for tick in 0..1500 {
            let now = Timestamp::BOOT + Duration::from_millis(10 * tick);
            trigger.observe(
                &Event::from(Sample { weight: if is_spike(tick) { 2 } else { 1 }, ..Sample::default() }).at(now),
            );
            writes.extend(trigger.take_due(now).map(|_| tick));
        }
        writes
    }

    #[test]
    fn a_rule_fires_after_its_aftermath_and_then_pauses() {
        assert_eq!(writes(|tick| tick >= 200), [350, 1150]);
    }

    #[test]
    fn a_spike_in_the_pause_is_written_after_it() {
        assert_eq!(writes(|tick| (200..280).contains(&tick) || (500..580).contains(&tick)), [350, 1150]);
    }
}
