//! The Firefox Profiler's JSON, for timelines.

use std::io::{self, Write};
use std::time::SystemTime;

use fxprof_processed_profile as fx;
use rustc_hash::FxHashMap;

use super::Style;
use crate::core::profile::{Kind, Labeller, Moment, Profile};

pub fn write(profile: &Profile, metric: u16, style: &Style, out: &mut dyn Write) -> io::Result<()> {
    let (measured, labeller) = (&profile.metrics[usize::from(metric)], Labeller::new(profile, &style.view));
    let period = measured.period.unwrap_or(1_000_000);
    let start = profile.start.unwrap_or(SystemTime::UNIX_EPOCH);
    let mut new =
        fx::Profile::new(&style.title(profile, Some(metric)), start.into(), fx::SamplingInterval::from_nanos(period));
    new.set_symbolicated(true);
    let categories = [
        ("Native", fx::CategoryColor::Red),
        ("Kernel", fx::CategoryColor::Orange),
        ("Java", fx::CategoryColor::Green),
        ("JavaScript", fx::CategoryColor::Yellow),
        ("JIT", fx::CategoryColor::Purple),
        ("Marker", fx::CategoryColor::Gray),
    ];
    let categories = categories.map(|(name, colour)| new.add_category(name, colour));
    // Rows with no times follow one another.
    let untimed = || {
        profile
            .weights
            .values()
            .zip(0..)
            .map(|(weight, row)| Moment { time: u64::from(row) * (period / 1000), row, weight: *weight })
            .collect()
    };
    let mut moments: Vec<Moment> = profile.timeline.as_ref().map_or_else(untimed, |timeline| timeline.moments.clone());
    moments.sort_unstable();
    let (mut processes, mut threads, mut stacks, mut frames) =
        (FxHashMap::default(), FxHashMap::default(), FxHashMap::default(), Vec::new());
    let zero = fx::Timestamp::from_nanos_since_reference(0);
    let programs = profile.programs();
    for moment in moments {
        let Some((key, _)) = profile.weights.get_index(moment.row as usize).filter(|(key, _)| key.metric == metric)
        else {
            continue;
        };
        let place = stacks.entry(moment.row).or_insert_with(|| {
            labeller.frames(key, &mut frames).then_some(())?;
            let owner = &profile.owners[key.owner as usize];
            let process = *processes.entry((owner.pid, &owner.process)).or_insert_with(|| {
                let name = format!("{} {}", owner.process, programs[key.owner as usize]);
                new.add_process(name.trim_end(), owner.pid as u32, zero)
            });
            let thread = *threads
                .entry((owner.pid, &owner.process, owner.tid))
                .or_insert_with(|| new.add_thread(process, owner.tid as u32, zero, owner.tid == owner.pid));
            let is_unmounted = owner.tid == 0 && owner.task().is_some();
            new.set_thread_name(thread, if is_unmounted { "virtual threads" } else { &owner.thread });
            if style.view.reverse {
                frames.reverse();
            }
            let stack = frames.iter().fold(None, |caller, frame| {
                let label = labeller.of_frame[*frame as usize] as usize;
                let (name, kind) =
                    (fx::Frame::Label(new.intern_string(&labeller.labels[label].name)), labeller.kinds[label]);
                let flags = if matches!(kind, Kind::Java | Kind::JavaScript | Kind::Jit) {
                    fx::FrameFlags::IS_JS
                } else {
                    fx::FrameFlags::empty()
                };
                let frame = new.intern_frame(
                    thread,
                    fx::FrameInfo { frame: name, category_pair: categories[kind as usize].into(), flags },
                );
                Some(new.intern_stack(thread, caller, frame))
            });
            Some((thread, stack))
        });
        let Some((thread, stack)) = *place else { continue };
        let (time, cpu) = (
            fx::Timestamp::from_nanos_since_reference(moment.time.saturating_mul(1000)),
            measured.period.unwrap_or(0).saturating_mul(moment.weight),
        );
        // A weight has 31 bits there.
        let parts = moment.weight.div_ceil(i32::MAX as u64).min(1 << 12);
        for part in 0..parts {
            let weight = (moment.weight / parts + u64::from(part < moment.weight % parts)).min(i32::MAX as u64) as i32;
            new.add_sample(thread, time, stack, fx::CpuDelta::from_nanos(cpu / parts), weight);
        }
    }
    Ok(serde_json::to_writer(out, &new)?)
}
