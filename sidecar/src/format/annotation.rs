//! One function's source lines, each with its share.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::Result;
use indexmap::IndexMap;

use super::amounts;
use super::sources::SourceFiles;
use crate::core::advice::refuse;
use crate::core::profile::{Frame, Kind, Labeller, Metric, Profile, View};
use crate::core::text::{nearest, printable};

/// So many lines are shown around one that has samples.
const CONTEXT: u32 = 3;

#[derive(Clone, Copy, Default)]
struct Weights {
    /// With nothing on top of it.
    own: u64,
    total: u64,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Function {
    name: String,
    file: String,
    kind: Kind,
}

#[derive(Default)]
struct Lines {
    all: Weights,
    /// 0 is for the frames that have no line.
    by_number: BTreeMap<u32, Weights>,
}

pub struct Annotation {
    /// Heaviest first.
    functions: IndexMap<Function, Lines>,
    sum: u64,
    metric: Metric,
}

/// Folded text has a frame's file and line only at the end of its name.
fn place_of(frame: &Frame) -> (Function, u32) {
    let spelt = frame.name.rsplit_once(':').filter(|_| frame.line == 0 && frame.file.is_empty());
    let spelt = spelt.and_then(|(front, line)| Some((front.rsplit_once(' ')?, line.parse().ok()?)));
    let ((name, file), line) = spelt.unwrap_or(((&frame.name, &frame.file), frame.line));
    (Function { name: name.into(), file: file.into(), kind: frame.kind }, line)
}

impl Function {
    /// Without the place that some names end in, and without parameters.
    fn plain_name(&self) -> &str {
        let has_place = matches!(self.kind, Kind::JavaScript | Kind::Jit) && !self.file.is_empty();
        let place = self.name.find(&format!(" {}", self.file)).or(self.name.rfind(' ')).filter(|_| has_place);
        let name = &self.name[..place.unwrap_or(self.name.len())];
        if self.kind == Kind::Java { name.split('(').next().unwrap_or(name) } else { name }
    }

    /// Its package, class or namespace may be left out.
    fn is_called(&self, wanted: &str) -> bool {
        let front = self.plain_name().strip_suffix(wanted);
        self.name == wanted || front.is_some_and(|front| front.is_empty() || front.ends_with(['.', ':', '/', '$']))
    }
}

impl Weights {
    fn add(&mut self, weight: u64, is_own: bool, is_first: bool) {
        self.own = self.own.saturating_add(if is_own { weight } else { 0 });
        self.total = self.total.saturating_add(if is_first { weight } else { 0 });
    }
}

impl Annotation {
    pub fn new(profile: &Profile, metric: u16, view: &View, wanted: &str) -> Result<Self> {
        let wanted = wanted.trim().trim_end_matches("_[j]");
        let places: Vec<(Function, u32)> = profile.frames.iter().map(place_of).collect();
        let mut functions = IndexMap::<Function, Lines>::new();
        let mut index_of = |function: &Function| {
            let entry = functions.entry(function.clone());
            let index = entry.index();
            entry.or_default();
            index
        };
        let of_frame: Vec<Option<(usize, u32)>> = places
            .iter()
            .map(|(function, line)| function.is_called(wanted).then(|| (index_of(function), *line)))
            .collect();
        let (labeller, mut frames, mut sum) = (Labeller::new(profile, view), Vec::new(), 0u64);
        for (key, weight) in profile.weights.iter().filter(|(key, _)| key.metric == metric) {
            if !labeller.frames(key, &mut frames) {
                continue;
            }
            sum = sum.saturating_add(*weight);
            // A recursive function counts once in a stack, and so does each of its lines.
            let mut seen: Vec<(usize, u32)> = Vec::new();
            for (depth, frame) in frames.iter().rev().enumerate() {
                let Some((index, line)) = of_frame[*frame as usize].filter(|place| !seen.contains(place)) else {
                    continue;
                };
                let lines = &mut functions[index];
                lines.all.add(*weight, depth == 0, seen.iter().all(|(earlier, _)| *earlier != index));
                lines.by_number.entry(line).or_default().add(*weight, depth == 0, true);
                seen.push((index, line));
            }
        }
        functions.retain(|_, lines| lines.all.total > 0);
        functions.sort_by_cached_key(|_, lines| std::cmp::Reverse(lines.all.total));
        if functions.is_empty() {
            let near = nearest(wanted, places.iter().map(|(function, _)| function.plain_name())).join("`, `");
            let cure = if near.is_empty() {
                "`report` lists those that it has".into()
            } else {
                format!("the nearest are `{near}`")
            };
            refuse!("the profile has no samples in a function `{wanted}`", "{cure}");
        }
        if functions.values().all(|lines| lines.by_number.keys().all(|line| *line == 0)) {
            refuse!(
                "the profile has no lines for `{wanted}`",
                "record to a .pb.gz, or pass --lines for folded text; native code needs its debug information"
            );
        }
        Ok(Self { functions, sum, metric: profile.metrics[usize::from(metric)].clone() })
    }

    pub fn write(&self, sources: &SourceFiles, out: &mut dyn Write) -> io::Result<()> {
        let percent = |weight: u64, of: u64| 100.0 * weight as f64 / of.max(1) as f64;
        for (index, (function, Lines { all, by_number })) in self.functions.iter().enumerate() {
            let (name, share) = (printable(&function.name), percent(all.total, self.sum));
            let amount = amounts::long(all.total, &self.metric);
            let gap = if index > 0 { "\n" } else { "" };
            writeln!(out, "{gap}# {name}: {}, {share:.2}% of all; the shares below are of that", printable(&amount))?;
            let source = sources.find(&function.file, (function.kind == Kind::Java).then(|| function.plain_name()));
            match &source {
                Some((path, _)) => writeln!(out, "# {}", printable(&path.display().to_string()))?,
                None => writeln!(out, "# {} was not found; pass --source-dir", printable(&function.file))?,
            }
            let text: Vec<&str> = source.iter().flat_map(|(_, text)| text.lines()).collect();
            let mut shown = BTreeMap::new();
            for (&line, weights) in by_number {
                shown.insert(line, Some(weights));
                for near in line.saturating_sub(CONTEXT).max(1)..=line.saturating_add(CONTEXT).min(text.len() as u32) {
                    if line > 0 {
                        shown.entry(near).or_insert(None);
                    }
                }
            }
            writeln!(out, "{:>7} {:>7} {:>6}", "Self", "Total", "Line")?;
            let mut last = None;
            for (line, weights) in shown {
                if !text.is_empty() && last.replace(line).is_some_and(|last| last > 0 && line - last > 1) {
                    writeln!(out, "{:>22}", "...")?;
                }
                let shares = weights.map(|Weights { own, total }| {
                    format!("{:>6.2}% {:>6.2}%", percent(*own, all.total), percent(*total, all.total))
                });
                let code =
                    (line as usize).checked_sub(1).and_then(|index| text.get(index)).copied().unwrap_or_default();
                let code: String = code.replace('\t', "    ").chars().take(200).collect();
                let number = if line == 0 { "?".into() } else { line.to_string() };
                let row = format!("{:15} {number:>6}  {}", shares.unwrap_or_default(), printable(&code));
                writeln!(out, "{}", row.trim_end())?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::profile::{Metric, Owner};

    #[test]
    fn a_recursive_function_s_lines_count_once_and_have_their_text() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(dir.path().join("src/shop")).unwrap();
        std::fs::write(dir.path().join("src/shop/Cart.java"), "\u{feff}one\r\n\ttwo\r\nthree\r\n").unwrap();
        let mut profile = Profile { metrics: vec![Metric::unnamed()], ..Profile::default() };
        let mut at =
            |line| profile.frame(Frame { file: "Cart.java".into(), line, ..Frame::new("shop.Cart.sum", Kind::Java) });
        let (call, work) = (at(1), at(2));
        let owner = profile.owner(Owner::default());
        profile.add(0, owner, &[call, call, work], 3, None);
        profile.add(0, owner, &[work], 1, None);
        let mut text = Vec::new();
        let sources = SourceFiles::new(vec![dir.path().into()]);
        Annotation::new(&profile, 0, &View::default(), "sum").unwrap().write(&sources, &mut text).unwrap();
        let rows: Vec<String> = String::from_utf8(text).unwrap().lines().skip(3).map(|row| row.trim().into()).collect();
        assert_eq!(rows, ["0.00%  75.00%      1  one", "100.00% 100.00%      2      two", "3  three"]);
        assert!(Annotation::new(&profile, 0, &View::default(), "um").is_err());
    }
}
