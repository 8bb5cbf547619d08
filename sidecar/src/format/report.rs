//! Text for people: tables of self and total weights, a call tree, and the greatest changes between two profiles.

use std::io::{self, Write};

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use super::{Style, amounts};
use crate::core::profile::{Block, Comparison, Frame, Graph, Kind, Labeller, Metric, Profile, View};
use crate::core::runtime::own_frames::self_index;
use crate::core::text::printable;

const TREE_MIN_WIDTH: f64 = 0.5;
const MAX_INDENT: usize = 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Table {
    Function,
    Library,
    Thread,
    Process,
}

#[derive(Clone, Debug)]
pub struct Layout {
    pub tables: Vec<Table>,
    pub tree: bool,
    pub by_total: bool,
    /// Rows of a table.
    pub limit: usize,
}

impl Default for Layout {
    fn default() -> Self {
        Self { tables: vec![Table::Function, Table::Library, Table::Thread], tree: true, by_total: false, limit: 30 }
    }
}

fn library(frame: &Frame) -> String {
    let of_kind = match frame.kind {
        Kind::Kernel => "[kernel]",
        Kind::Java => "[java]",
        Kind::JavaScript => "[javascript]",
        Kind::Jit => "[jit]",
        Kind::Native | Kind::Marker => "[unknown]",
    };
    frame.library.as_ref().map_or(of_kind, |library| library.name()).to_owned()
}

#[derive(Clone, Copy)]
struct Row {
    own: u64,
    total: u64,
    /// The fewest frames that a stack has above it.
    below_leaf: usize,
}

impl Row {
    const EMPTY: Self = Self { own: 0, total: 0, below_leaf: usize::MAX };
}

type Rows = IndexMap<String, Row, FxBuildHasher>;

/// With the sum of all.
fn tally(profile: &Profile, metric: u16, view: &View, table: Table) -> (Rows, u64) {
    let (labeller, mut rows) = (Labeller::new(profile, view), Rows::default());
    let names: Vec<String> = match table {
        Table::Function => labeller.of_frame.iter().map(|label| labeller.labels[*label as usize].text()).collect(),
        Table::Library => profile.frames.iter().map(library).collect(),
        Table::Thread => profile
            .owners
            .iter()
            .map(|owner| match owner.task() {
                Some(task) => format!("{} [{task}]", owner.process),
                None => format!("{} [{} tid={}]", owner.process, owner.thread, owner.tid).replace(" [ tid=0]", ""),
            })
            .collect(),
        Table::Process => profile
            .owners
            .iter()
            .zip(profile.programs())
            .map(|(owner, program)| format!("{} [pid={}] {program}", owner.process, owner.pid))
            .map(|name| name.trim_end().replace(" [pid=0]", ""))
            .collect(),
    };
    let of_item: Vec<usize> = names.into_iter().map(|name| rows.insert_full(name, Row::EMPTY).0).collect();
    let measured = &profile.metrics[usize::from(metric)];
    let (mut sum, mut items, mut seen_in) = (0u64, Vec::new(), vec![usize::MAX; rows.len()]);
    for (number, (key, weight)) in profile.weights.iter().enumerate().filter(|(_, (key, _))| key.metric == metric) {
        if !labeller.frames(key, &mut items) {
            continue;
        }
        sum = sum.saturating_add(*weight);
        if matches!(table, Table::Thread | Table::Process) {
            items = vec![key.owner];
        }
        let own = match table {
            Table::Thread | Table::Process => Some(0),
            Table::Function | Table::Library => {
                self_index(items.iter().map(|frame| &profile.frames[*frame as usize]), measured)
            }
        };
        if let Some(own) = own {
            let row = &mut rows[of_item[items[own] as usize]];
            row.own = row.own.saturating_add(*weight);
        }
        for (below_leaf, item) in items.iter().rev().enumerate() {
            let index = of_item[*item as usize];
            // A recursive function counts once in a stack.
            if std::mem::replace(&mut seen_in[index], number) != number {
                let row = &mut rows[index];
                row.total = row.total.saturating_add(*weight);
                row.below_leaf = row.below_leaf.min(below_leaf);
            }
        }
    }
    rows.retain(|name, row| row.total > 0 && !name.is_empty());
    (rows, sum)
}

fn percent(weight: u64, sum: u64) -> f64 {
    100.0 * weight as f64 / sum.max(1) as f64
}

fn write_table(
    profile: &Profile,
    metric: u16,
    style: &Style,
    layout: &Layout,
    table: Table,
    out: &mut dyn Write,
) -> io::Result<()> {
    let (mut rows, sum) = tally(profile, metric, &style.view, table);
    rows.retain(|_, row| percent(row.total, sum) >= style.min_width.unwrap_or(0.0));
    // All callers of a leak have the same weights, and the innermost tell the most.
    rows.sort_by_cached_key(|name, &Row { own, total, below_leaf }| {
        (std::cmp::Reverse(if layout.by_total { [total, own] } else { [own, total] }), below_leaf, name.clone())
    });
    if layout.tables.len() > 1 && table != Table::Function && rows.keys().all(|name| name == "[unknown]") {
        return Ok(());
    }
    let measured = &profile.metrics[usize::from(metric)];
    writeln!(out, "\n{:>7} {:>7} {:>12} {:>12}  {table:?}", "Self", "Total", "self", "total")?;
    for (name, Row { own, total, .. }) in rows.iter().take(layout.limit) {
        writeln!(
            out,
            "{:>6.2}% {:>6.2}% {:>12} {:>12}  {}",
            percent(*own, sum),
            percent(*total, sum),
            amounts::short(*own, measured),
            amounts::short(*total, measured),
            printable(name)
        )?;
    }
    if rows.len() > layout.limit {
        writeln!(out, "{:43}and {} more", "", rows.len() - layout.limit)?;
    }
    Ok(())
}

/// Greatest first. A chain with no branches is not indented further, so that deep stacks stay on the page.
fn write_tree(graph: &Graph, metric: &Metric, min_width: f64, out: &mut dyn Write) -> io::Result<()> {
    let blocks = graph.blocks((graph.total as f64 * min_width / 100.0).ceil() as u64);
    let (mut children, mut path) = (vec![Vec::new(); blocks.len() + 1], vec![blocks.len()]);
    for (index, block) in blocks.iter().enumerate() {
        path.truncate(block.depth as usize + 1);
        children[path[block.depth as usize]].push(index);
        path.push(index);
    }
    for siblings in &mut children {
        siblings.sort_by_key(|index| (blocks[*index].weight, std::cmp::Reverse(*index)));
    }
    writeln!(out, "\n{:>7} {:>12}  Call tree (from {min_width}%)", "Total", "total")?;
    let mut open: Vec<(usize, usize, bool)> = children[blocks.len()].iter().map(|root| (*root, 0, true)).collect();
    while let Some((index, indent, is_branch)) = open.pop() {
        let Block { label, weight, .. } = blocks[index];
        let (pad, mark) = ("| ".repeat(indent.min(MAX_INDENT)), if is_branch { "+ " } else { "  " });
        writeln!(
            out,
            "{:>6.2}% {:>12}  {pad}{mark}{}",
            percent(weight, graph.total),
            amounts::short(weight, metric),
            graph.labels[label as usize].text()
        )?;
        let branches = children[index].len() > 1;
        open.extend(children[index].iter().map(|child| (*child, indent + usize::from(branches), branches)));
    }
    Ok(())
}

/// The longest, in the order of time.
fn write_stalls(profile: &Profile, limit: usize, out: &mut dyn Write) -> io::Result<()> {
    let pauses = profile.timeline.iter().flat_map(|timeline| &timeline.pauses);
    let mut stalls: Vec<_> = pauses.filter(|pause| pause.is_stall).collect();
    let count = stalls.len();
    if count == 0 {
        return Ok(());
    }
    stalls.sort_by_key(|stall| std::cmp::Reverse(stall.length));
    stalls.truncate(limit);
    stalls.sort_by_key(|stall| stall.start);
    let width = stalls.iter().map(|stall| stall.kind.len().min(60)).max().unwrap_or(0);
    writeln!(out, "\n# {count} {}", if count == 1 { "stall" } else { "stalls" })?;
    writeln!(out, "\n{:>10} {:>10} {:>8}  {:width$}  Culprit", "At", "Length", "Process", "Kind")?;
    for stall in &stalls {
        let (seconds, length) = (stall.start as f64 / 1e6, amounts::time(stall.length as f64));
        let (kind, culprit) = (printable(&stall.kind).to_string(), printable(&stall.culprit));
        writeln!(out, "{seconds:>8.3} s {length:>10} {:>8}  {kind:width$}  {culprit}", stall.pid)?;
    }
    if count > stalls.len() {
        writeln!(out, "{:32}and {} shorter ones", "", count - stalls.len())?;
    }
    Ok(())
}

pub fn write(
    profile: &Profile,
    metric: Option<u16>,
    style: &Style,
    layout: &Layout,
    out: &mut dyn Write,
) -> io::Result<()> {
    for line in [&style.title(profile, metric)].into_iter().chain(&profile.comments) {
        writeln!(out, "# {}", printable(line))?;
    }
    write_stalls(profile, layout.limit, out)?;
    for (measured, index) in profile.chosen_metrics(metric) {
        let graph = Graph::new(profile, index, &style.view);
        writeln!(out, "\n# {}: {}", printable(&measured.name), printable(&amounts::long(graph.total, measured)))?;
        for table in &layout.tables {
            write_table(profile, index, style, layout, *table, out)?;
        }
        if layout.tree {
            write_tree(&graph, measured, style.min_width.unwrap_or(TREE_MIN_WIDTH), out)?;
        }
    }
    Ok(())
}

/// A function's self and total shares, in percent of the whole after.
pub(crate) struct Change {
    pub name: String,
    pub before: [f64; 2],
    pub after: [f64; 2],
    /// The fewest frames that a stack has above it.
    pub below_leaf: usize,
}

impl Change {
    fn growth(&self) -> [f64; 2] {
        [self.after[0] - self.before[0], self.after[1] - self.before[1]]
    }

    fn size(&self) -> f64 {
        self.growth().map(f64::abs).into_iter().fold(0.0, f64::max)
    }
}

/// With the two sums.
pub(crate) fn changes(comparison: &Comparison, view: &View) -> (Vec<Change>, [u64; 2]) {
    let [(before, sum_before), (after, sum)] =
        [0, 1].map(|metric| tally(&comparison.profile, metric, view, Table::Function));
    let names = after.keys().chain(before.keys().filter(|name| !after.contains_key(*name)));
    let share = |weight: f64| 100.0 * weight / (if sum == 0 { sum_before } else { sum }).max(1) as f64;
    let change = |name: &String| {
        let below_leaf = after.get(name).or(before.get(name)).unwrap_or(&Row::EMPTY).below_leaf;
        let [before, after] = [(&before, comparison.scale), (&after, 1.0)].map(|(side, scale)| {
            let row = side.get(name).unwrap_or(&Row::EMPTY);
            [row.own, row.total].map(|weight| share(weight as f64 * scale))
        });
        Change { name: name.clone(), before, after, below_leaf }
    };
    (names.map(change).collect(), [sum_before, sum])
}

/// Changes are in percent of the whole after.
pub fn write_changes(comparison: &Comparison, style: &Style, limit: usize, out: &mut dyn Write) -> io::Result<()> {
    let (mut rows, [sum_before, sum]) = changes(comparison, &style.view);
    rows.retain(|change| change.size() >= style.min_width.unwrap_or(0.0).max(0.005));
    rows.sort_by(|a, b| {
        let by_self = b.growth()[0].abs().total_cmp(&a.growth()[0].abs());
        b.size().total_cmp(&a.size()).then(by_self).then(a.below_leaf.cmp(&b.below_leaf)).then(a.name.cmp(&b.name))
    });
    let scaled = if comparison.scale == 1.0 { "" } else { ", scaled to the same total" };
    writeln!(out, "# {sum_before} {} before, {sum} after{scaled}", printable(comparison.profile.metrics[1].noun()))?;
    writeln!(out, "{:>9} {:>9} {:>8} {:>8}  Function", "Total", "Self", "Before", "After")?;
    for change in rows.iter().take(limit) {
        let ([own, total], [before, after]) = (change.growth(), [change.before[1], change.after[1]]);
        let note = if after == 0.0 {
            "  (vanished)"
        } else if before == 0.0 {
            "  (new)"
        } else {
            ""
        };
        writeln!(out, "{total:>+8.2}% {own:>+8.2}% {before:>7.2}% {after:>7.2}%  {}{note}", printable(&change.name))?;
    }
    if rows.is_empty() { writeln!(out, "no changes") } else { Ok(()) }
}
