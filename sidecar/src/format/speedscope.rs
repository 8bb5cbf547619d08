//! speedscope's own JSON (its file-format-spec.ts): a sampled profile for each event and thread.

use std::cmp::Reverse;
use std::io::{self, Write};

use indexmap::IndexMap;
use serde::Serialize;

use super::Style;
use super::samples::Samples;
use crate::core::profile::{Kind, Labeller, Owner, OwnerId, Profile};

/// Each sample spells its stack out. Past so many frames, they give up their order in time and are added up.
const MAX_FRAMES_IN_ORDER: usize = 20_000_000;

#[derive(Serialize)]
struct Frame<'a> {
    name: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<&'a str>,
}

#[derive(Serialize)]
struct Shared<'a> {
    frames: Vec<Frame<'a>>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Sampled<'a> {
    r#type: &'static str,
    name: String,
    unit: &'a str,
    start_value: u64,
    end_value: u64,
    samples: Vec<&'a [u32]>,
    weights: Vec<u64>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct File<'a> {
    #[serde(rename = "$schema")]
    schema: &'static str,
    exporter: &'static str,
    name: String,
    active_profile_index: usize,
    shared: Shared<'a>,
    profiles: Vec<Sampled<'a>>,
}

fn name_of(owner: &Owner, event: &str) -> String {
    let tid = (owner.tid != 0).then(|| format!("tid={}", owner.tid));
    let thread = owner.task().unwrap_or_else(|| owner.thread.clone());
    let parts = [format!("{event}:"), owner.process.clone(), thread].into_iter().chain(tid);
    parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join(" ").trim_end_matches(':').into()
}

/// `stacks` are by row, and `None` where the view hides one.
fn threads<'a>(profile: &'a Profile, metric: u16, stacks: &'a [Option<Vec<u32>>]) -> Vec<Sampled<'a>> {
    let measured = &profile.metrics[usize::from(metric)];
    let mut weights: Vec<(usize, u64)> =
        Samples::as_they_are(profile, metric).spans.iter().map(|span| (span.row as usize, span.weight)).collect();
    if weights.iter().map(|(row, _)| stacks[*row].as_ref().map_or(0, Vec::len)).sum::<usize>() > MAX_FRAMES_IN_ORDER {
        weights.sort_unstable();
    }
    let mut threads = IndexMap::<OwnerId, Sampled<'_>>::new();
    for (row, weight) in weights {
        let (Some(stack), Some((key, _))) = (&stacks[row], profile.weights.get_index(row)) else { continue };
        let thread = threads.entry(key.owner).or_insert_with(|| Sampled {
            r#type: "sampled",
            name: name_of(&profile.owners[key.owner as usize], &measured.name),
            unit: if measured.unit == "bytes" || measured.units_in_a_second().is_some() {
                &measured.unit
            } else {
                "none"
            },
            ..Sampled::default()
        });
        thread.end_value = thread.end_value.saturating_add(weight);
        match thread.weights.last_mut() {
            Some(last) if thread.samples.last() == Some(&&stack[..]) => *last = last.saturating_add(weight),
            _ => {
                thread.samples.push(stack);
                thread.weights.push(weight);
            }
        }
    }
    let mut threads: Vec<_> = threads.into_values().collect();
    threads.sort_by_key(|thread| Reverse(thread.end_value));
    threads
}

pub fn write(profile: &Profile, metric: Option<u16>, style: &Style, out: &mut dyn Write) -> io::Result<()> {
    let labeller = Labeller::new(profile, &style.view);
    // It tells frames apart by their indices, and colours them by their files.
    let mut frames: Vec<_> = labeller.labels.iter().map(|label| Frame { name: &label.name, file: None }).collect();
    for (frame, label) in profile.frames.iter().zip(&labeller.of_frame) {
        let library = frame.library.as_ref().map(|library| library.path.as_str());
        let file = Some(frame.file.as_str()).filter(|file| !file.is_empty()).or(library);
        frames[*label as usize].file = if frame.kind == Kind::Kernel { Some("[kernel]") } else { file };
    }
    let stack = |key| {
        let mut labels = Vec::new();
        labeller.stack(key, &mut labels).then_some(labels)
    };
    let stacks: Vec<_> = profile.weights.keys().map(stack).collect();
    let file = File {
        schema: "https://www.speedscope.app/file-format-schema.json",
        exporter: concat!("stackweave@", env!("CARGO_PKG_VERSION")),
        name: style.title(profile, metric),
        active_profile_index: 0,
        shared: Shared { frames },
        profiles: profile.chosen_metrics(metric).flat_map(|(_, metric)| threads(profile, metric, &stacks)).collect(),
    };
    Ok(serde_json::to_writer(out, &file)?)
}
