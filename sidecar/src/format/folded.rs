//! Folded text: `root;caller;leaf 42`. It reads ours, async-profiler's and bcc's.

use std::io::{self, BufRead, Write};

use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};

use super::encoding::text;
use super::lines::Lines;
use crate::core::advice::Advice;
use crate::core::profile::{Comparison, Frame, FrameId, Graph, Kind, Label, Metric, Owner, Profile, Tier, View};

pub fn write(graph: &Graph, out: &mut dyn Write) -> io::Result<()> {
    let (labels, mut line): (Vec<String>, _) = (graph.labels.iter().map(Label::text).collect(), Vec::new());
    graph.try_each(|stack, weight| {
        line.clear();
        for label in stack {
            line.extend_from_slice(labels[*label as usize].as_bytes());
            line.push(b';');
        }
        if line.pop().is_none() {
            line.extend(Frame::UNKNOWN.bytes());
        }
        writeln!(line, " {weight}")?;
        out.write_all(&line)
    })
}

#[derive(Clone, Copy)]
pub(super) struct Weight {
    whole: u64,
    fraction: f64,
}

/// The stack and its weight.
pub(super) fn split(line: &[u8]) -> Option<(&[u8], Weight)> {
    let at = line.iter().rposition(|byte| matches!(byte, b' ' | b'\t'))?;
    let number =
        std::str::from_utf8(&line[at + 1..]).ok().filter(|number| number.starts_with(|c: char| c.is_ascii_digit()))?;
    let fractional = || number.parse::<f64>().ok().filter(|number| *number < 1e19);
    let weight = match number.parse() {
        Ok(whole) => Weight { whole, fraction: 0.0 },
        Err(_) => fractional().map(|number| Weight { whole: number as u64, fraction: number.fract() })?,
    };
    Some((line[..at].trim_ascii(), weight)).filter(|(stack, _)| !stack.is_empty())
}

/// Multiplies all weights by the least power of ten at which rounding takes no stack away and moves no share.
fn add_fractions(profile: &mut Profile, fractions: &FxHashMap<u32, f64>) -> u64 {
    let total = profile.total(0) as f64 + fractions.values().sum::<f64>();
    let is_enough = |scale: f64| {
        let vanishes = |(row, fraction): (&u32, &f64)| profile.weights[*row as usize] == 0 && fraction * scale < 0.5;
        let error: f64 = fractions.values().map(|fraction| (fraction * scale - (fraction * scale).round()).abs()).sum();
        error <= total * scale / 10_000.0 && !fractions.iter().any(vanishes)
    };
    let mut scale = 1;
    while !is_enough(scale as f64) && total * (scale as f64) < 1e14 && scale < 10u64.pow(18) {
        scale *= 10;
    }
    profile.scale_weights_to(scale);
    for (row, fraction) in fractions {
        let weight = &mut profile.weights[*row as usize];
        *weight = weight.saturating_add((fraction * scale as f64).round() as u64);
    }
    scale
}

/// The kind of code that a name with `_[j]` after it is likely to be.
pub(super) fn generated_kind(name: &str) -> Kind {
    let has_place =
        name.rsplit_once(':').is_some_and(|(front, line)| front.contains(' ') && line.parse::<u32>().is_ok());
    match has_place {
        true if name.contains(".py:") || name.contains(" <frozen ") => Kind::Jit,
        true if !name.contains(".java:") && !name.contains(".kt:") && !name.contains(".scala:") => Kind::JavaScript,
        _ if name.contains('.') && !name.starts_with("py::") => Kind::Java,
        _ => Kind::Jit,
    }
}

pub(super) fn frame(spelt: &str) -> Frame {
    let marked = spelt.rsplit_once("_[").filter(|(name, _)| !name.is_empty());
    let (name, tier) = match marked {
        Some((name, "k]")) => return Frame::new(name, Kind::Kernel),
        Some((name, "j]")) => (name, Tier::Optimised),
        Some((name, "i]")) => (name, Tier::Inlined),
        Some((name, "0]")) => (name, Tier::Interpreted),
        Some((name, "1]")) => (name, Tier::Baseline),
        _ => {
            return Frame::new(
                spelt,
                if spelt == Frame::TRUNCATED || spelt.contains(" tid=") { Kind::Marker } else { Kind::Native },
            );
        }
    };
    Frame { tier, ..Frame::new(name, generated_kind(name)) }
}

/// The roots of the stacks in `head`. A line of words above them, such as `Sampling for 30`, is none of these.
fn roots(head: &[u8]) -> FxHashSet<&[u8]> {
    let lines =
        head.split(|byte| matches!(byte, b'\n' | b'\r')).map(<[u8]>::trim_ascii).filter(|line| !is_prompt(line));
    lines.filter_map(|line| Some(line[..memchr::memchr(b';', line)?].trim_ascii())).collect()
}

/// A private method of JavaScript's starts with `#` too.
fn is_comment(line: &[u8]) -> bool {
    let is_stack =
        |(stack, _): (&[u8], Weight)| !stack.starts_with(b"# ") && (stack.contains(&b';') || stack.ends_with(b"]"));
    line.starts_with(b"#") && !split(line).is_some_and(is_stack)
}

fn is_prompt(line: &[u8]) -> bool {
    let front = &line[..memchr::memchr(b';', line).unwrap_or(line.len())];
    is_comment(line)
        || line.starts_with(b"PS ")
        || ["$ ", "# ", "% "].iter().any(|mark| {
            memchr::memmem::find(front, mark.as_bytes()).is_some_and(|at| at == 0 || front[..at].contains(&b'@'))
        })
}

/// The frames by a 128-bit digest of their spelling. Comparing the spellings would miss the cache for each frame.
#[derive(Default)]
struct Spellings(FxHashMap<[u64; 2], FrameId>);

impl Spellings {
    fn frame(&mut self, spelt: &[u8], make: impl FnOnce() -> FrameId) -> FrameId {
        let digest = twox_hash::XxHash3_128::oneshot(spelt);
        *self.0.entry([digest as u64, (digest >> 64) as u64]).or_insert_with(make)
    }
}

/// `head` is the start of the text.
pub(super) fn read(head: &[u8], whole: impl BufRead, lines: &mut Lines<'_>) -> Result<Profile> {
    let mut profile = Profile { metrics: vec![Metric::unnamed()], ..Profile::default() };
    let (owner, roots) = (profile.owner(Owner::default()), roots(head));
    let mut known = Spellings::default();
    // Neighbouring lines mostly share their roots, so the last stack is kept with where each frame ended.
    let (mut last, mut stack, mut ends) = (Vec::new(), Vec::new(), Vec::new());
    let (mut fractions, mut has_two_counts) = (FxHashMap::default(), true);
    lines.each(whole, |line, lines| {
        let is_preamble = profile.weights.is_empty();
        if line.is_empty() || is_comment(line) || is_preamble && is_prompt(line.trim_ascii()) {
            return Ok(());
        }
        let is_sentence = |stack: &[u8]| {
            stack.contains(&b' ')
                && !stack.contains(&b';')
                && !stack.ends_with(b"]")
                && !roots.is_empty()
                && !roots.contains(stack)
        };
        let Some((spelt, weight)) =
            split(line).filter(|(stack, _)| !(is_preamble || stack.ends_with(b":")) || !is_sentence(stack))
        else {
            lines.skip(line, "frames with `;` between them, a space and a count");
            return Ok(());
        };
        has_two_counts = has_two_counts && split(spelt).is_some();
        let words =
            spelt.as_chunks::<16>().0.iter().zip(last.as_chunks::<16>().0).take_while(|(new, old)| new == old).count();
        let shared = ends.partition_point(|end| *end < words * 16);
        stack.truncate(shared);
        ends.truncate(shared);
        let (from, mut start) = (ends.last().map_or(0, |end| end + 1), ends.last().map_or(0, |end| end + 1));
        for end in memchr::memchr_iter(b';', &spelt[from..]).map(|at| from + at).chain([spelt.len()]) {
            let name = spelt[std::mem::replace(&mut start, end + 1)..end].trim_ascii();
            // bcc puts a dash between the user's frames and the kernel's.
            if !name.is_empty() && name != b"-" {
                stack.push(known.frame(name, || profile.frame(frame(&text(name)))));
                ends.push(end);
                lines.check_depth(stack.len())?;
            }
        }
        spelt.clone_into(&mut last);
        let row = profile.add_lasting(0, owner, &stack, weight.whole, None);
        if weight.fraction > 0.0 {
            *fractions.entry(row).or_default() += weight.fraction;
        }
        Ok(())
    })?;
    if let scale @ 2.. = add_fractions(&mut profile, &fractions) {
        lines.warnings.push(Advice::fact(format!("weights have fractions, so all are multiplied by {scale}")));
    }
    if has_two_counts && profile.weights.len() > 1 {
        let cause = "every stack has two counts, as in a difference; the first is taken for a part of the last name";
        lines.warnings.push(Advice::new(cause, "give `stackweave diff` the two profiles themselves"));
    }
    Ok(profile)
}

/// Each stack with its weight before and after, as difffolded.pl writes it.
pub fn write_comparison(comparison: &Comparison, view: &View, out: &mut dyn Write) -> io::Result<()> {
    let mut outcome = Ok(());
    comparison.each(view, |graph, stack, [before, after]| {
        if outcome.is_ok() {
            outcome = writeln!(out, "{} {before} {after}", graph.spell(stack.iter().copied()));
        }
    });
    outcome
}
