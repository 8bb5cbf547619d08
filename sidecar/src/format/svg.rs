//! A flame graph in SVG, drawn by inferno.

use std::io::{self, Write};

use inferno::flamegraph::color::{BackgroundColor, Color, PaletteMap};
use inferno::flamegraph::{Direction, Options, from_lines};

use super::Style;
use crate::core::profile::{Comparison, Graph, Kind, Label, Profile, Tier};
use crate::core::text::printable;

/// A tenth of a pixel.
const DEFAULT_MIN_WIDTH: f64 = 0.01;

fn colour(label: &Label, kind: Kind) -> Color {
    let [r, g, b] = match kind {
        Kind::Java | Kind::JavaScript | Kind::Jit if label.tier() == Tier::Inlined => [104, 200, 204],
        Kind::Java => [112, 200, 116],
        Kind::JavaScript => [232, 204, 80],
        Kind::Jit => [184, 156, 224],
        Kind::Native => [228, 124, 116],
        Kind::Kernel => [232, 156, 68],
        Kind::Marker => [184, 188, 196],
    };
    let shade = (crc32fast::hash(label.name.as_bytes()) % 24) as u8;
    Color { r: r + shade, g: g + shade, b: b + shade }
}

fn draw(lines: &[String], mut options: Options<'_>, style: &Style, out: &mut dyn Write) -> io::Result<()> {
    options.title = printable(&options.title).into_owned();
    if lines.is_empty() {
        return writeln!(
            out,
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="400" height="40"><text x="10" y="24">No samples</text></svg>"#
        );
    }
    options.bgcolors = Some(BackgroundColor::Flat(Color { r: 250, g: 250, b: 250 }));
    options.direction = if style.view.reverse { Direction::Inverted } else { Direction::Straight };
    options.min_width = style.min_width.unwrap_or(DEFAULT_MIN_WIDTH);
    // As a flame chart the lines keep our order, though backwards.
    options.flame_chart = true;
    from_lines(&mut options, lines.iter().rev().map(String::as_str), out)
}

/// inferno takes a line that starts with `#` for a comment.
fn spell(graph: &Graph, stack: impl Iterator<Item = u32>) -> String {
    let line = graph.spell(stack);
    line.strip_prefix("# ").map_or_else(|| line.clone(), |rest| format!("#_{rest}"))
}

pub fn write(profile: &Profile, metric: u16, style: &Style, out: &mut dyn Write) -> io::Result<()> {
    let graph = Graph::new(profile, metric, &style.view);
    // Only what will be seen is spelt out, which for a large profile is a small part.
    let blocks =
        graph.blocks((graph.total as f64 * style.min_width.unwrap_or(DEFAULT_MIN_WIDTH) / 100.0).ceil() as u64);
    let (mut lines, mut palette, mut open, mut position) =
        (Vec::new(), PaletteMap::default(), Vec::<(u32, u64)>::new(), 0);
    let mut fill = |open: &[(u32, u64)], until: u64| {
        if let weight @ 1.. = until - std::mem::replace(&mut position, until) {
            let stack = if open.is_empty() {
                "[narrow frames]".into()
            } else {
                spell(&graph, open.iter().map(|(label, _)| *label))
            };
            lines.push(format!("{stack} {weight}"));
        }
    };
    for block in blocks.iter().map(Some).chain([None]) {
        while open.len() > block.map_or(0, |block| block.depth as usize) {
            fill(&open, open[open.len() - 1].1);
            open.pop();
        }
        fill(&open, block.map_or(graph.total, |block| block.start));
        if let Some(block) = block {
            let label = &graph.labels[block.label as usize];
            palette.insert(label.text(), colour(label, graph.kinds[block.label as usize]));
            open.push((block.label, block.start + block.weight));
        }
    }
    for name in ["", "[narrow frames]"] {
        palette.insert(name, Color { r: 200, g: 204, b: 210 });
    }
    let mut options = Options::default();
    options.title = style.title(profile, Some(metric));
    options.subtitle = profile.comments.first().map(|line| printable(line).into_owned());
    options.count_name = printable(profile.metrics[usize::from(metric)].noun()).into_owned();
    options.palette_map = Some(&mut palette);
    draw(&lines, options, style, out)
}

/// A stack is as wide as the greater of its weights, so that one that has vanished is there too.
pub fn write_comparison(comparison: &Comparison, style: &Style, out: &mut dyn Write) -> io::Result<()> {
    let mut lines = Vec::new();
    comparison.each(&style.view, |graph, stack, [before, after]| {
        let width = before.max(after);
        lines.extend((width > 0).then(|| {
            format!("{} {} {width}", spell(graph, stack.iter().copied()), (width - after).saturating_add(before))
        }));
    });
    let mut options = Options::default();
    options.title = style.title.clone().unwrap_or("Difference".into());
    options.subtitle = Some(
        "a frame's own weight has grown where red, and shrunk where blue; a width is the greater of before and after"
            .into(),
    );
    options.count_name = format!("{} wide", printable(comparison.profile.metrics[1].noun()));
    draw(&lines, options, style, out)
}
