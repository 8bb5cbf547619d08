//! Reads pprof, ours or anyone's.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use prost::Message;
use prost::encoding::decode_varint;
use rustc_hash::FxHashMap;

use super::{KINDS, TIERS, messages as pb};
use crate::core::advice::Advice;
use crate::core::format::{MAX_DEPTH, MAX_FRAMES, MAX_TIME};
use crate::core::profile::{
    Frame, FrameId, Kind, LabelValue, Library, Metric, Owner, Pause, Profile, Span, Tier, Timeline,
};

/// A small file can name a large frame many times over.
const MAX_NAME: usize = 1 << 14;

/// Whether the bytes start as fields of a profile. Text can too, but it has no low control characters.
pub fn recognises(head: &[u8]) -> bool {
    let mut rest = head;
    let mut field = || {
        let (key, value) = (decode_varint(&mut rest).ok()?, decode_varint(&mut rest).ok()?);
        match (key >> 3, key & 7) {
            (1..=6 | 11 | 13, 2) => rest = rest.get(value as usize..).unwrap_or_default(),
            (7..=10 | 12..=15, 0) => {}
            _ => return None,
        }
        Some(rest.is_empty())
    };
    (0..8).map(|_| field()).find(|is_last| *is_last != Some(false)) != Some(None)
        && head.iter().take(64).any(|byte| *byte < 9)
}

fn kind_and_tier(name: &str, system_name: &str) -> Option<(Kind, Tier)> {
    let marks = system_name.strip_prefix(name)?.strip_prefix(" [")?.strip_suffix(']')?;
    KINDS.iter().find_map(|(kind, word)| {
        Some((*kind, TIERS.iter().find(|(_, tier)| marks.strip_prefix(word) == Some(tier))?.0))
    })
}

fn timeline(old: &pb::Timeline, text: impl Fn(i64) -> Option<String>) -> Option<Timeline> {
    let mut new = Timeline::default();
    new.extent = old.extent.map(|extent| extent.min(MAX_TIME));
    for &pb::Pause { start, length, pid, tid, kind, culprit, is_stall, is_collection } in &old.pauses {
        let (kind, culprit) = (text(kind)?, text(culprit)?);
        let is_credible = start.unsigned_abs().max(length) <= MAX_TIME;
        new.add_pause(is_credible.then_some(Pause {
            start,
            length,
            pid,
            tid,
            kind,
            culprit,
            is_stall,
            is_collection,
        })?);
    }
    Some(new)
}

/// Returns the weight that they account for. A tool that has changed a value and kept its times has made them wrong.
fn add_times(timeline: &mut Timeline, times: &[u64], wanted: usize, row: u32) -> Option<u64> {
    let (mut time, mut sum) = (0u64, 0u64);
    for &[column, since_last, length, weight] in times.as_chunks().0 {
        time = time.checked_add(since_last).filter(|time| length.max(*time) <= MAX_TIME)?;
        if column == wanted as u64 {
            timeline.add_span(Span { time, row, length, weight });
            sum = sum.checked_add(weight)?;
        }
    }
    Some(sum)
}

fn build(old: &pb::Profile, total: bool) -> Option<Profile> {
    let text = |index: i64| {
        let bytes = old.strings.get(usize::try_from(index).ok()?)?;
        Some(String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_NAME)]).into_owned())
    };
    let mut new = Profile {
        start: (old.time_nanos > 0).then(|| UNIX_EPOCH + Duration::from_nanos(old.time_nanos as u64)),
        duration: Duration::from_nanos(old.duration_nanos.max(0) as u64),
        comments: old.comments.iter().take(1000).filter_map(|line| text(*line)).collect(),
        timeline: old.timeline.as_ref().and_then(|old| timeline(old, text)),
        ..Profile::default()
    };
    // The metric that is shown by default comes first. Go's CPU profiles have samples, and then their periods.
    let mut columns: Vec<usize> = (0..old.sample_types.len()).collect();
    let named =
        old.sample_types.iter().position(|kind| old.default_sample_type != 0 && kind.name == old.default_sample_type);
    let counts_samples =
        text(old.sample_types.first().filter(|_| columns.len() <= Profile::MAX_METRICS)?.name)? == "samples";
    let first = named.unwrap_or(if counts_samples && !total { 0 } else { columns.len() - 1 });
    columns[..=first].rotate_right(1);
    let is_timed =
        old.period_type.is_some_and(|kind| text(kind.unit).as_deref() == Some("nanoseconds")) && old.period > 0;
    for kind in columns.iter().map(|column| old.sample_types[*column]) {
        let metric = Metric::new(&text(kind.name)?, &text(kind.unit)?);
        let is_of_cpu = metric.noun() == "samples" || metric == Metric::new("cpu", "nanoseconds") && columns.len() == 1;
        new.metrics.push(Metric { period: (is_timed && is_of_cpu).then_some(old.period as u64), ..metric });
    }
    let library = |mapping: &pb::Mapping| {
        Some((mapping.id, Arc::new(Library { path: text(mapping.file)?, build_id: text(mapping.build_id)? })))
    };
    let libraries: FxHashMap<u64, Arc<Library>> = old.mappings.iter().map(library).collect::<Option<_>>()?;
    let functions: FxHashMap<u64, &pb::Function> =
        old.functions.iter().map(|function| (function.id, function)).collect();
    let mut locations = FxHashMap::<u64, Vec<FrameId>>::default();
    for location in &old.locations {
        let library = libraries.get(&location.mapping).filter(|library| !library.path.is_empty()).cloned();
        let usual = if library.as_ref().is_some_and(|library| library.path.starts_with("[kernel")) {
            Kind::Kernel
        } else {
            Kind::Native
        };
        let mut frames = Vec::new();
        for (index, line) in location.lines.iter().enumerate() {
            let function = functions.get(&line.function)?;
            let (name, system_name) = (text(function.name)?, text(function.system_name)?);
            let (kind, tier) = kind_and_tier(&name, &system_name)
                .unwrap_or((usual, if index + 1 < location.lines.len() { Tier::Inlined } else { Tier::Optimised }));
            let name = if name.is_empty() { system_name } else { name };
            frames.push(new.frame(Frame {
                name,
                kind,
                tier,
                file: text(function.file)?,
                line: line.line.try_into().unwrap_or(0),
                library: library.clone(),
            }));
        }
        if frames.is_empty() {
            let name = library
                .as_ref()
                .map_or(Frame::UNKNOWN.into(), |library| format!("[{}]", library.name().trim_matches(['[', ']'])));
            frames.push(new.frame(Frame { library, ..Frame::new(name, usual) }));
        }
        locations.insert(location.id, frames);
    }
    let (mut stack, mut budget) = (Vec::new(), MAX_FRAMES);
    for sample in &old.samples {
        stack.clear();
        for location in &sample.locations {
            stack.extend(locations.get(location).filter(|_| stack.len() <= MAX_DEPTH)?);
        }
        stack.reverse();
        budget = budget.checked_sub(stack.len())?;
        let mut owner = Owner::default();
        for label in &sample.labels {
            match (text(label.key)?, label.text) {
                (key, 1..) if key == "process" && owner.process.is_empty() => owner.process = text(label.text)?,
                (key, 1..) if key == "thread" && owner.thread.is_empty() => owner.thread = text(label.text)?,
                (key, 0) if key == "pid" && i32::try_from(label.number).is_ok() => owner.pid = label.number as i32,
                (key, 0) if key == "tid" && i32::try_from(label.number).is_ok() => owner.tid = label.number as i32,
                (key, 0) => owner.labels.push((key, LabelValue::Number(label.number, text(label.unit)?))),
                (key, _) => owner.labels.push((key, LabelValue::Text(text(label.text)?))),
            }
        }
        owner.labels.sort();
        let owner = new.owner(owner);
        for (column, metric) in columns.iter().zip(0..) {
            if let weight @ 1.. = *sample.values.get(*column)? {
                let row = new.add_lasting(metric, owner, &stack, weight as u64, None);
                new.timeline
                    .take_if(|timeline| add_times(timeline, &sample.times, *column, row) != Some(weight as u64));
            }
        }
    }
    Some(new)
}

/// With `total`, a CPU profile's time comes before its samples.
pub fn read(bytes: &[u8], total: bool, warnings: &mut Vec<Advice>) -> Result<Profile> {
    let damaged = || {
        Advice::new(
            "it is a damaged pprof file",
            format!("check that the file is whole, and has no stack of over {MAX_DEPTH} frames"),
        )
    };
    let old = pb::Profile::decode(bytes).with_context(damaged)?;
    if let negative @ 1.. = old.samples.iter().flat_map(|sample| &sample.values).filter(|value| **value < 0).count() {
        let cause = format!("{negative} negative values, as a difference of two profiles has, are left out");
        warnings.push(Advice::new(cause, "give `stackweave diff` the two profiles themselves"));
    }
    build(&old, total).with_context(damaged)
}
