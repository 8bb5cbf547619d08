//! One self-contained page. The viewer's sources are in `viewer/`, and `viewer/model.js` describes the data.

use std::io::{self, Write};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};
use serde_json::json;

use super::Style;
use crate::core::profile::{Labeller, Owner, Profile, View};

const PAGE: &str = include_str!("viewer/page.html");
const STYLES: &str = include_str!("viewer/styles.css");
const SCRIPTS: [&str; 6] = [
    include_str!("viewer/model.js"),
    include_str!("viewer/paths.js"),
    include_str!("viewer/flame.js"),
    include_str!("viewer/strip.js"),
    include_str!("viewer/tables.js"),
    include_str!("viewer/app.js"),
];
const SLICES: u64 = 400;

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
        stacks.push([
            if metric.is_some() { 0 } else { key.metric.into() },
            key.owner.into(),
            *weight,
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
    let (length, mut moments) = (profile.duration.as_micros() as u64, Numbers::default());
    // A slice with one sample or none would make the strip all noise.
    let finest = profile.metrics.iter().filter_map(|metric| metric.period).max().unwrap_or(0) / 1000 * 4;
    let slices =
        (length / finest.max(profile.timeline.as_ref().map_or(0, |timeline| timeline.grain)).max(1)).clamp(10, SLICES);
    for moment in profile.timeline.iter().flat_map(|timeline| &timeline.moments) {
        let slice = (u128::from(moment.time) * u128::from(slices) / u128::from(length.max(1)))
            .min(u128::from(slices) - 1) as u64;
        if let Some(row) = numbers.get(&moment.row) {
            moments.push([slice, *row, moment.weight]);
        }
    }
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
    let metrics = profile.metrics.iter().zip(0..).filter(|(_, index)| metric.is_none_or(|metric| metric == *index));
    let describe_owner = |(owner, program): (&Owner, &str)| match owner.task() {
        Some(task) => json!([owner.process, owner.pid, task, 0, program]),
        None => json!([owner.process, owner.pid, owner.thread, owner.tid, program]),
    };
    let data = json!({
        "title": style.title(profile, metric),
        "summary": profile.comments,
        "metrics": metrics.map(|(metric, _)| (&metric.name, metric.noun())).collect::<Vec<_>>(),
        "owners": profile.owners.iter().zip(profile.programs()).map(describe_owner).collect::<Vec<_>>(),
        "rowCount": numbers.len(),
        "frameCount": depth,
        "slices": slices,
        "seconds": profile.duration.as_secs_f64(),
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
            "title" => style.title(profile, metric).replace('&', "&amp;").replace('<', "&lt;"),
            "styles" => STYLES.into(),
            "facts" => safe(data.to_string()),
            "frames" => safe(serde_json::to_string(&frames)?),
            "rows" => stacks.text(),
            "moments" => moments.text(),
            _ => script(),
        };
        out.write_all(text.as_bytes())?;
    }
    Ok(())
}
