//! `stackweave diff`.

use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::Result;
use regex::Regex;

use super::arguments::{Showing, percent};
use super::gate::{self, Gate};
use super::reading::Reading;
use crate::core::advice::refuse;
use crate::core::format::output::{self, Occasion, Output};
use crate::core::format::{Format, Style, html, report, svg};
use crate::core::profile::{Comparison, Graph, View};
use crate::core::runtime::hotspot::names::LAMBDA_PATTERN;
use crate::core::runtime::matching::{Matcher, Purpose};

#[derive(clap::Args)]
pub struct Arguments {
    before: PathBuf,
    after: PathBuf,
    /// A red and blue graph as .html or .svg, the table as .txt, or both counts as .folded or - (repeatable)
    #[arg(short, long, value_name = "FILE")]
    output: Vec<String>,
    /// Compare the weights as they are, without scaling the first profile to the second's total
    #[arg(long, alias = "no-normalise")]
    no_normalize: bool,
    /// Exit with 3 if a function's share has grown by more points than this, beyond sampling noise
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    fail_above: Option<f64>,
    /// Rows of the table
    #[arg(short = 'n', long, default_value_t = 25, value_name = "ROWS")]
    limit: usize,
    #[command(flatten)]
    reading: Reading,
    #[command(flatten)]
    showing: Showing,
}

fn compare(arguments: &Arguments, style: &mut Style) -> Result<(Comparison, Option<Gate>)> {
    let (mut of_before, mut of_after) = (style.clone(), style.clone());
    let mut before = arguments.reading.read(&[&arguments.before], &mut of_before)?;
    let mut after = arguments.reading.read(&[&arguments.after], &mut of_after)?;
    // Tiers that only one file spells would make each function two.
    style.view.tiers = of_before.view.tiers && of_after.view.tiers;
    before.scale_alike(&mut after);
    let mut matcher = Matcher::default();
    matcher.add(&before);
    matcher.add(&after);
    let renaming = matcher.renaming(Purpose::Comparison);
    let (before, after) = (renaming.apply(before), renaming.apply(after));
    let second = arguments.reading.metric(&after)?.unwrap_or(0);
    let wanted = &after.metrics[usize::from(second)];
    let same = before.metrics.iter().position(|metric| metric.name == wanted.name);
    let first = same.or_else(|| before.metrics.iter().position(|metric| metric.is_like(wanted))).unwrap_or(0);
    if !before.metrics[first].is_like(wanted) {
        let [old, new] = [&before.metrics[first], wanted].map(|metric| format!("{} of {}", metric.noun(), metric.name));
        refuse!(
            "the first profile counts {old}, and the second {new}",
            "compare two recordings of one event, or choose it with -e"
        );
    }
    // Addresses, the counters of lambdas, and the ids of threads.
    let passing = Regex::new(&[LAMBDA_PATTERN, r"[/.+]?0x[0-9a-fA-F]{4,}", r" tid=\d+"].join("|"))?;
    let steady = |name: &str| {
        Some(passing.replace_all(name, "$1").into_owned()).filter(|name| !name.is_empty()).unwrap_or("[unknown]".into())
    };
    let forward = View { reverse: false, ..style.view.clone() };
    let sides = [(&before, first as u16), (&after, second)];
    let mut comparison = Comparison::new(sides, &forward, !arguments.no_normalize, steady);
    comparison.drop_unmatched_root();
    let gate = arguments.fail_above.map(|limit| {
        let whole = Graph::new(&after, second, &View { include: Vec::new(), ..forward }).total;
        let shown = comparison.profile.total(1) as f64 / whole.max(1) as f64;
        Gate {
            limit,
            samples: sides.map(|(side, metric)| gate::samples(side, metric)),
            shown,
            is_normalised: !arguments.no_normalize,
        }
    });
    Ok((comparison, gate))
}

pub fn run(arguments: &Arguments) -> Result<u8> {
    let outputs = arguments.output.iter().map(|template| Output::new(template, None)).collect::<Result<Vec<_>>>()?;
    if let Some(name) = outputs
        .iter()
        .find(|output| !matches!(output.format, Format::Html | Format::Svg | Format::Report | Format::Folded))
        .map(Output::template)
    {
        refuse!("a difference cannot be written to `{name}`", "write .html, .svg, .txt or .folded");
    }
    let mut style = arguments.showing.style();
    let (mut comparison, gate) = compare(arguments, &mut style)?;
    style.view = View { tiers: style.view.tiers, reverse: style.view.reverse, ..View::default() };
    let sides = format!("Before: {}. After: {}", arguments.before.display(), arguments.after.display());
    match style.title {
        Some(_) => comparison.profile.comments.push(sides),
        None => style.title = Some(sides),
    }
    for output in &outputs {
        let (path, _) = output
            .files(Occasion { start: SystemTime::now(), pid: 0, number: 0 }, &comparison.profile.metrics)
            .remove(0);
        output::write(&path, |out| match output.format {
            Format::Html => html::write(&comparison.profile, None, Some(comparison.scale), &style, out),
            Format::Svg => svg::write_comparison(&comparison, &style, out),
            Format::Report => report::write_changes(&comparison, &style, arguments.limit, out),
            _ => crate::core::format::folded::write_comparison(&comparison, &style.view, out),
        })?;
    }
    if !outputs.iter().any(Output::is_stream) {
        super::print(|out| report::write_changes(&comparison, &style, arguments.limit, out))?;
    }
    gate.map_or(Ok(0), |gate| {
        gate.judge(&comparison, &View { tiers: arguments.showing.style().view.tiers, ..style.view })
    })
}
