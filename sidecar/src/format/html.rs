//! One self-contained page. The viewer's sources are in `viewer/`, and `viewer/model.js` describes the data.

use std::io::{self, Write};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use indexmap::{IndexMap, IndexSet};
use rustc_hash::{FxBuildHasher, FxHashMap};
use serde_json::json;

use super::Style;
use crate::core::profile::{Labeller, Owner, Pause, Profile, Timeline, View};
use crate::core::runtime::own_frames::self_index;

const PAGE: &str = include_str!("viewer/page.html");
const STYLES: &str = include_str!("viewer/styles.css");
const SCRIPTS: [&str; 11] = [
    include_str!("viewer/model.js"),
    include_str!("viewer/times.js"),
    include_str!("viewer/paths.js"),
    include_str!("viewer/search.js"),
    include_str!("viewer/text.js"),
    include_str!("viewer/flame.js"),
    include_str!("viewer/tables.js"),
    include_str!("viewer/charts.js"),
    include_str!("viewer/timeline.js"),
    include_str!("viewer/state.js"),
    include_str!("viewer/app.js"),
];
/// A title names so many processes.
const MAX_NAMED: usize = 3;

#[derive(Default)]
struct Numbers(Vec<u8>);

impl Numbers {
    fn push(&mut self, numbers: impl IntoIterator<Item = u64>) {
        for number in numbers {
            prost::encoding::encode_varint(number, &mut self.0);
        }
    }

    fn text(&self) -> String {
        BASE64_STANDARD.encode(&self.0)
    }
}

/// The modules become one script, since a page in a file cannot import.
fn script() -> String {
    let lines = SCRIPTS.iter().flat_map(|source| source.lines()).filter(|line| !line.starts_with("import "));
    lines.flat_map(|line| [line.strip_prefix("export ").unwrap_or(line), "\n"]).collect()
}

/// As in `cpu of java Shop`.
fn title(profile: &Profile, metric: Option<u16>, style: &Style) -> String {
    let (programs, mut weights) = (profile.programs(), IndexMap::<String, u64, FxBuildHasher>::default());
    let mut of_owner = vec![0u64; profile.owners.len()];
    for (key, weight) in &profile.weights {
        of_owner[key.owner as usize] = of_owner[key.owner as usize].saturating_add(*weight);
    }
    for ((owner, program), weight) in profile.owners.iter().zip(programs).zip(of_owner) {
        let sum = weights.entry(format!("{} {program}", owner.process).trim().into()).or_default();
        *sum = sum.saturating_add(weight);
    }
    weights.retain(|name, _| !name.is_empty());
    if style.title.is_some() || weights.is_empty() {
        return style.title(profile, metric);
    }
    weights.sort_by_cached_key(|_, weight| std::cmp::Reverse(*weight));
    let names: Vec<&str> = weights.keys().take(MAX_NAMED).map(String::as_str).collect();
    let others =
        if weights.len() > MAX_NAMED { format!(" and {} more", weights.len() - MAX_NAMED) } else { String::new() };
    let metrics = profile.chosen_metrics(metric);
    let events: Vec<&str> = metrics.map(|(metric, _)| metric.name.as_str()).collect();
    format!("{}{others}: {}", names.join(", "), events.join(", "))
}

/// `numbers` has the page's number for each row that it shows.
fn spans(profile: &Profile, numbers: &FxHashMap<u32, u64>) -> Numbers {
    let mut all: Vec<_> = profile.timeline.iter().flat_map(Timeline::spans).collect();
    all.sort_unstable();
    let (mut encoded, mut last) = (Numbers::default(), 0);
    for span in all {
        if let Some(row) = numbers.get(&span.row) {
            encoded.push([span.time - std::mem::replace(&mut last, span.time), span.length, *row, span.weight]);
        }
    }
    encoded
}

fn describe_pause(pause: &Pause) -> serde_json::Value {
    json!({
        "from": pause.start as f64 / 1e6,
        "length": pause.length as f64 / 1e6,
        "pid": pause.pid,
        "kind": pause.kind,
        "culprit": pause.culprit,
        "isStall": pause.is_stall,
        "isCollection": pause.is_collection,
    })
}

/// `scale` makes it a comparison of the metrics 0 and 1, and multiplies the former.
pub fn write(
    profile: &Profile,
    metric: Option<u16>,
    scale: Option<f64>,
    style: &Style,
    out: &mut dyn Write,
) -> io::Result<()> {
    let labeller = Labeller::new(profile, &style.view);
    let mut rows: Vec<_> = profile
        .weights
        .keys()
        .enumerate()
        .filter(|(_, key)| metric.is_none_or(|metric| metric == key.metric))
        .map(|(row, key)| (key.stack, row))
        .collect();
    profile.stacks.sort(&mut rows, &(0..profile.frames.len() as u32).collect::<Vec<_>>());
    let (mut stacks, mut numbers, mut depth) = (Numbers::default(), FxHashMap::default(), 0);
    let (mut stack, mut last, mut used) = (Vec::new(), Vec::new(), IndexSet::<u32, FxBuildHasher>::default());
    let mut renumbered = vec![u64::MAX; profile.frames.len()];
    for (_, row) in rows {
        let Some((key, weight)) = profile.weights.get_index(row).filter(|(key, _)| labeller.frames(key, &mut stack))
        else {
            continue;
        };
        let shared = stack.iter().zip(&last).take_while(|(new, old)| new == old).count();
        let frames = stack.iter().map(|frame| &profile.frames[*frame as usize]);
        let own = self_index(frames, &profile.metrics[usize::from(key.metric)]);
        stacks.push([
            if metric.is_some() { 0 } else { key.metric.into() },
            key.owner.into(),
            *weight,
            own.map_or(0, |own| stack.len() - 1 - own) as u64,
            shared as u64,
            (stack.len() - shared) as u64,
        ]);
        for frame in &stack[shared..] {
            let number = &mut renumbered[*frame as usize];
            if *number == u64::MAX {
                *number = used.insert_full(*frame).0 as u64;
            }
            stacks.push([*number]);
        }
        numbers.insert(row as u32, numbers.len() as u64);
        depth += stack.len();
        std::mem::swap(&mut stack, &mut last);
    }
    let title = title(profile, metric, style);
    let plain = View { lines: style.view.lines, tiers: style.view.tiers, ..View::default() };
    let frames = used.iter().map(|frame| &profile.frames[*frame as usize]);
    let frames: Vec<_> = frames
        .map(|frame| {
            (
                plain.label(frame).name,
                frame.kind as u8,
                frame.tier as u8,
                frame.library.as_ref().map_or("", |library| library.name()),
            )
        })
        .collect();
    let metrics = profile.chosen_metrics(metric);
    let describe_owner = |(owner, program): (&Owner, &str)| match owner.task() {
        Some(task) => json!([owner.process, owner.pid, task, 0, program]),
        None => json!([owner.process, owner.pid, owner.thread, owner.tid, program]),
    };
    let data = json!({
        "title": title,
        "host": profile.host(),
        "start": profile.start_since_epoch().map(|since| since.as_secs_f64()),
        "summary": profile.comments,
        "metrics": metrics.map(|(metric, _)| (&metric.name, metric.noun())).collect::<Vec<_>>(),
        "owners": profile.owners.iter().zip(profile.programs()).map(describe_owner).collect::<Vec<_>>(),
        "rowCount": numbers.len(),
        "frameCount": depth,
        "seconds": profile.extent().as_secs_f64(),
        "period": profile.metrics.iter().filter_map(|metric| metric.period).max().unwrap_or(0) as f64 / 1e9,
        "pauses": profile.timeline.iter().flat_map(|timeline| &timeline.pauses).map(describe_pause).collect::<Vec<_>>(),
        "scale": scale,
        "threads": style.view.threads,
        "tiers": style.view.tiers,
        "reverse": style.view.reverse,
        "minWidth": style.min_width.unwrap_or(0.0),
    });
    // Inside a script element only `<` can end the text early.
    let safe = |json: String| json.replace('<', "\\u003c");
    for (index, part) in PAGE.split("@@").enumerate() {
        let text = match part {
            _ if index % 2 == 0 => part.into(),
            "title" => title.replace('&', "&amp;").replace('<', "&lt;"),
            "styles" => STYLES.into(),
            "facts" => safe(data.to_string()),
            "frames" => safe(serde_json::to_string(&frames)?),
            "rows" => stacks.text(),
            "spans" => spans(profile, &numbers).text(),
            _ => script(),
        };
        out.write_all(text.as_bytes())?;
    }
    Ok(())
}
