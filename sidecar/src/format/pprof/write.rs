//! Writes pprof.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use indexmap::{IndexMap, IndexSet};
use prost::Message;
use rustc_hash::FxBuildHasher;

use super::{KINDS, TIERS, messages as pb};
use crate::core::format::Style;
use crate::core::profile::{Key, LabelValue, Labeller, Owner, Pause, Profile, Timeline};

#[derive(Default)]
struct Strings(IndexSet<String, FxBuildHasher>);

impl Strings {
    fn index(&mut self, text: &str) -> i64 {
        self.0.get_index_of(text).unwrap_or_else(|| self.0.insert_full(text.into()).0) as i64
    }

    fn value_type(&mut self, name: &str, unit: &str) -> pb::ValueType {
        pb::ValueType { name: self.index(name), unit: self.index(unit) }
    }

    fn timeline(&mut self, timeline: &Timeline) -> pb::Timeline {
        let pause = |pause: &Pause| {
            let Pause { start, length, pid, tid, is_stall, is_collection, .. } = *pause;
            let (kind, culprit) = (self.index(&pause.kind), self.index(&pause.culprit));
            pb::Pause { start, length, pid, tid, kind, culprit, is_stall, is_collection }
        };
        pb::Timeline { extent: timeline.extent, pauses: timeline.pauses.iter().map(pause).collect() }
    }

    fn labels(&mut self, owner: &Owner) -> Vec<pb::Label> {
        let texts =
            [("process", &owner.process), ("thread", &owner.thread)].into_iter().filter(|(_, text)| !text.is_empty());
        let numbers = [("pid", owner.pid), ("tid", owner.tid)].into_iter().filter(|(_, number)| *number != 0);
        let own = texts.map(|(key, text)| (key, LabelValue::Text(text.clone())));
        let own = own.chain(numbers.map(|(key, number)| (key, LabelValue::Number(number.into(), String::new()))));
        let label = |(key, value): (&str, LabelValue)| match value {
            LabelValue::Text(text) => pb::Label { key: self.index(key), text: self.index(&text), number: 0, unit: 0 },
            LabelValue::Number(number, unit) => {
                pb::Label { key: self.index(key), text: 0, number, unit: self.index(&unit) }
            }
        };
        own.chain(owner.labels.iter().map(|(key, value)| (key.as_str(), value.clone()))).map(label).collect()
    }
}

/// Each frame is a location, whose id is one more than the frame's.
fn describe_frames(profile: &Profile, used: &[bool], strings: &mut Strings, new: &mut pb::Profile) {
    let (mut libraries, mut functions) =
        (IndexSet::<_, FxBuildHasher>::default(), IndexSet::<_, FxBuildHasher>::default());
    for (frame, id) in profile.frames.iter().zip(1..).filter(|(_, id)| used[*id as usize - 1]) {
        let system_name = format!("{} [{}{}]", frame.name, KINDS[frame.kind as usize].1, TIERS[frame.tier as usize].1);
        let function = functions.insert_full([&frame.name, &system_name, &frame.file].map(|text| strings.index(text))).0
            as u64
            + 1;
        // Tools try to name a location that has no mapping all over again.
        let library = frame.library.as_ref().map_or(["", ""], |library| [&library.path, &library.build_id]);
        let mapping = libraries.insert_full(library.map(|text| strings.index(text))).0 as u64 + 1;
        new.locations.push(pb::Location { id, mapping, lines: vec![pb::Line { function, line: frame.line.into() }] });
    }
    new.functions = functions
        .into_iter()
        .zip(1..)
        .map(|([name, system_name, file], id)| pb::Function { id, name, system_name, file })
        .collect();
    let mapping = |([file, build_id], id): ([i64; 2], u64)| pb::Mapping {
        id,
        start: id << 32,
        limit: (id << 32) + 4096,
        file,
        build_id,
        has_functions: true,
    };
    new.mappings = libraries.into_iter().zip(1..).map(mapping).collect();
}

/// Where a row's weight stands in the file.
#[derive(Clone, Copy)]
struct Place {
    sample: usize,
    column: usize,
}

/// For each sample, its `times`. `places` are by row.
fn times(profile: &Profile, places: &[Option<Place>], samples: usize) -> Vec<Vec<u64>> {
    let (mut times, mut last) = (vec![Vec::new(); samples], vec![0; samples]);
    let mut spans: Vec<_> = profile.timeline.iter().flat_map(Timeline::spans).collect();
    spans.sort_unstable();
    for span in spans {
        if let Some(&Some(Place { sample, column })) = places.get(span.row as usize) {
            let since_last = span.time - std::mem::replace(&mut last[sample], span.time);
            times[sample].extend([column as u64, since_last, span.length, span.weight]);
        }
    }
    times
}

pub fn write(profile: &Profile, metric: Option<u16>, style: &Style, out: &mut dyn Write) -> io::Result<()> {
    let (labeller, mut strings, mut new) =
        (Labeller::new(profile, &style.view), Strings::default(), pb::Profile::default());
    strings.index("");
    let chosen: Vec<u16> = profile.chosen_metrics(metric).map(|(_, index)| index).collect();
    let metrics = || chosen.iter().map(|index| &profile.metrics[usize::from(*index)]);
    new.sample_types = metrics().map(|metric| strings.value_type(&metric.name, &metric.unit)).collect();
    new.default_sample_type = new.sample_types.first().map_or(0, |first| first.name);
    let (period_type, period) = match metrics().find_map(|metric| metric.period) {
        Some(period) => (Some(strings.value_type("cpu", "nanoseconds")), period as i64),
        None => (new.sample_types.first().copied(), 1),
    };
    new.period_type = period_type;
    new.period = period;
    new.duration_nanos = profile.duration.as_nanos() as i64;
    new.time_nanos = profile.start_since_epoch().map_or(0, |since| since.as_nanos() as i64);
    new.comments = style.title.iter().chain(&profile.comments).map(|line| strings.index(line)).collect();
    let (mut rows, mut places) = (IndexMap::<_, Vec<i64>, FxBuildHasher>::default(), Vec::new());
    for (key, weight) in &profile.weights {
        let column = chosen.iter().position(|index| *index == key.metric);
        places.push(column.map(|column| {
            let entry = rows.entry(Key { metric: 0, ..*key });
            let sample = entry.index();
            entry.or_insert_with(|| vec![0; chosen.len()])[column] = (*weight).min(i64::MAX as u64) as i64;
            Place { sample, column }
        }));
    }
    let times = times(profile, &places, rows.len());
    let labels: Vec<_> = profile.owners.iter().map(|owner| strings.labels(owner)).collect();
    // Messages that follow one another merge, so the samples need not be held all at once.
    let (mut out, mut used, mut frames) =
        (GzEncoder::new(out, Compression::fast()), vec![false; profile.frames.len()], Vec::new());
    out.write_all(&std::mem::take(&mut new).encode_to_vec())?;
    for ((key, values), times) in rows.into_iter().zip(times) {
        if labeller.frames(&key, &mut frames) {
            if !style.view.reverse {
                frames.reverse();
            }
            for frame in &frames {
                used[*frame as usize] = true;
            }
            let locations = frames.iter().map(|frame| u64::from(*frame) + 1).collect();
            new.samples.push(pb::Sample { locations, values, labels: labels[key.owner as usize].clone(), times });
        }
        if new.samples.len() >= 256 {
            out.write_all(&std::mem::take(&mut new).encode_to_vec())?;
        }
    }
    describe_frames(profile, &used, &mut strings, &mut new);
    // It comes last, since a file is recognised by its first fields.
    new.timeline = profile.timeline.as_ref().map(|timeline| strings.timeline(timeline));
    new.strings = strings.0.into_iter().map(String::into_bytes).collect();
    out.write_all(&new.encode_to_vec())?;
    out.finish().map(drop)
}
