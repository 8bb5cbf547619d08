//! The Firefox Profiler's JSON, for timelines.

use std::io::{self, Write};
use std::time::SystemTime;

use fxprof_processed_profile as fx;
use rustc_hash::FxHashMap;

use super::Style;
use crate::core::profile::{Kind, Labeller, Moment, Profile, Span};

/// A wait gets a sample for each step of so many microseconds, or of more where that would make too many.
const STEP: u64 = 10_000;
const MAX_STEPS: u64 = 1 << 19;

struct PauseMarker {
    name: fx::StringHandle,
    fields: [fx::StringHandle; 2],
}

const fn text_field(key: &'static str, label: &'static str) -> fx::StaticSchemaMarkerField {
    fx::StaticSchemaMarkerField {
        key,
        label,
        format: fx::MarkerFieldFormat::String,
        flags: fx::MarkerFieldFlags::SEARCHABLE,
    }
}

impl fx::StaticSchemaMarker for PauseMarker {
    const UNIQUE_MARKER_TYPE_NAME: &str = "Pause";
    const LOCATIONS: fx::MarkerLocations = fx::MarkerLocations::MARKER_CHART
        .union(fx::MarkerLocations::MARKER_TABLE)
        .union(fx::MarkerLocations::TIMELINE_OVERVIEW);
    const CHART_LABEL: Option<&str> = Some("{marker.data.kind}");
    const TABLE_LABEL: Option<&str> = Some("{marker.data.kind} {marker.data.culprit}");
    const FIELDS: &[fx::StaticSchemaMarkerField] = &[text_field("kind", "Kind"), text_field("culprit", "Culprit")];

    fn name(&self, _: &mut fx::Profile) -> fx::StringHandle {
        self.name
    }

    fn category(&self, _: &mut fx::Profile) -> fx::CategoryHandle {
        fx::CategoryHandle::OTHER
    }

    fn string_field_value(&self, index: u32) -> fx::StringHandle {
        self.fields[index as usize]
    }

    fn number_field_value(&self, _: u32) -> f64 {
        0.0
    }
}

/// In the order of time, and in one of the three units that the format has.
fn samples(profile: &Profile, metric: u16) -> (fx::WeightType, Vec<Moment>) {
    let measured = &profile.metrics[usize::from(metric)];
    // Rows with no times follow one another.
    let period = measured.period.map_or(1000, |nanos| nanos / 1000);
    let untimed = |(weight, row): (&u64, u32)| Span {
        time: u64::from(row).saturating_mul(period),
        row,
        length: 0,
        weight: *weight,
    };
    let mut spans: Vec<Span> = match &profile.timeline {
        Some(timeline) => timeline.spans().collect(),
        None => profile.weights.values().zip(0..).map(untimed).collect(),
    };
    spans.retain(|span| profile.is_row_of(span.row, metric));
    let step = STEP.max(spans.iter().map(|span| span.length).fold(0, u64::saturating_add) / MAX_STEPS);
    let pieces = spans.into_iter().flat_map(|span| span.pieces(step));
    let mut moments: Vec<_> = pieces.map(|Span { time, row, weight, .. }| Moment { time, row, weight }).collect();
    moments.sort_unstable();
    let Some(in_a_second) = measured.units_in_a_second() else {
        return (if measured.unit == "bytes" { fx::WeightType::Bytes } else { fx::WeightType::Samples }, moments);
    };
    // Weights are whole milliseconds, so each stack carries its remainder to its next sample.
    let (in_a_second, mut remainders) = (u128::from(in_a_second), FxHashMap::default());
    for moment in &mut moments {
        let remainder = remainders.entry(moment.row).or_insert(in_a_second / 2);
        let sum = *remainder + 1000 * u128::from(moment.weight);
        *remainder = sum % in_a_second;
        moment.weight = (sum / in_a_second).try_into().unwrap_or(u64::MAX);
    }
    (fx::WeightType::TracingMs, moments)
}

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
    let (weight_type, samples) = samples(profile, metric);
    let (mut processes, mut threads, mut stacks, mut frames) =
        (FxHashMap::default(), FxHashMap::default(), FxHashMap::default(), Vec::new());
    let zero = fx::Timestamp::from_nanos_since_reference(0);
    let programs = profile.programs();
    for moment in samples {
        let Some((key, _)) = profile.weights.get_index(moment.row as usize) else { continue };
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
            new.set_thread_samples_weight_type(thread, weight_type.clone());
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
            measured
                .period
                .filter(|_| measured.units_in_a_second().is_none())
                .unwrap_or(0)
                .saturating_mul(moment.weight),
        );
        // A weight has 31 bits there.
        let parts = moment.weight.div_ceil(i32::MAX as u64).min(1 << 12);
        for part in 0..parts {
            let weight = (moment.weight / parts + u64::from(part < moment.weight % parts)).min(i32::MAX as u64) as i32;
            new.add_sample(thread, time, stack, fx::CpuDelta::from_nanos(cpu / parts), weight);
        }
    }
    for pause in profile.timeline.iter().flat_map(|timeline| &timeline.pauses) {
        // That of a whole process goes to its first thread.
        let of_process = threads.iter().filter(|((pid, ..), _)| *pid == pause.pid);
        let Some((_, thread)) = of_process.min_by_key(|((.., tid), _)| (*tid != pause.tid, *tid == 0, *tid)) else {
            continue;
        };
        let [start, end] = [pause.start, pause.start.saturating_add_unsigned(pause.length)]
            .map(|micros| fx::Timestamp::from_millis_since_reference(micros.max(0) as f64 / 1000.0));
        let name = new.intern_string(if pause.is_stall { "Stall" } else { "Pause" });
        let marker = PauseMarker { name, fields: [&pause.kind, &pause.culprit].map(|text| new.intern_string(text)) };
        new.add_marker(*thread, fx::MarkerTiming::Interval(start, end), marker);
        new.set_thread_show_markers_in_timeline(*thread, true);
    }
    Ok(serde_json::to_writer(out, &new)?)
}
