//! The stacks that bpftrace and bcc print, innermost frame first, each with its count.
//!
//! ```text
//! @reads[bash,                vfs_read
//!     vfs_read+1              --
//! ,                           read
//!     read+16                 -          bash (41)
//! ]: 30                           30
//! ```

use std::io::BufRead;
use std::sync::LazyLock;

use anyhow::Result;
use indexmap::IndexSet;
use regex::Regex;

use super::encoding::text;
use super::lines::Lines;
use super::perf_script;
use crate::core::profile::{Frame, FrameId, Kind, Metric, Owner, Profile};

/// Neither tool tells whose a stack is, but the kernel's begin in one of these.
const KERNEL_ENTRIES: [&str; 17] = [
    "entry_SYS",
    "entry_INT80",
    "do_syscall_64",
    "asm_exc_",
    "asm_sysvec_",
    "asm_common_interrupt",
    "ret_from_fork",
    "secondary_startup_64",
    "common_startup_64",
    "system_call_fastpath",
    "apic_timer_interrupt",
    "async_page_fault",
    "el0t_",
    "el0_",
    "el1h_",
    "__secondary_switched",
    "__primary_switched",
];
const EXPECTED: &str = "a part of a stack with a count";

static MAP_START: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^@(\w*)\[(.*)$").expect("it is constant"));
/// The value is a count or a sum, or what `stats()` prints.
static MAP_END: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^(.*)\]:(?:\s*(\d+)|.*\btotal[ =]+(\d+)[ }]*|)$").expect("it is constant"));
/// `- bash (41)` from profile and offcputime, `bash [41]` from stackcount, and offwaketime's two threads.
static THREAD: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^(?:-\s+(.*) \((\d+)\)|(.*) \[(\d+)\]|(?:target|waker):\s+(.*) (\d+))$").expect("it is constant")
});

fn is_count(line: &str) -> bool {
    line.starts_with([' ', '\t']) && line.trim().parse::<u64>().is_ok()
}

pub(super) fn is_bpftrace(head: &str) -> bool {
    let lines = || head.split(['\n', '\r']).map(str::trim);
    lines().take(2000).any(|line| MAP_START.is_match(line)) && lines().any(|line| MAP_END.is_match(line))
}

pub(super) fn is_bcc(head: &str) -> bool {
    let lines: Vec<&str> = head.split(['\n', '\r']).filter(|line| !line.trim().is_empty()).take(2000).collect();
    let ends_stack = |[before, line]: [&str; 2]| {
        let is_frame = before.starts_with([' ', '\t']) && !before.trim().contains([' ', ';']) && !is_count(before);
        is_frame && is_count(line) || THREAD.is_match(before.trim()) && line.trim().parse::<u64>().is_ok()
    };
    lines.windows(2).any(|pair| ends_stack([pair[0], pair[1]]))
}

/// Python 3 prints some of bcc's names as `b'name'`.
fn unquoted(name: &str) -> &str {
    name.strip_prefix("b'").and_then(|name| name.strip_suffix('\'')).unwrap_or(name)
}

/// From `name+18`, `name+0x12 [libc.so.6]`, `0x7f12`, or `7f12 name+18 (/lib/libc.so.6)`.
fn frame(line: &str) -> Frame {
    let address = |word: &str| u64::from_str_radix(word.trim_start_matches("0x"), 16).ok();
    let (first, rest) = line.split_once(' ').unwrap_or((line, ""));
    let is_address = first.starts_with("0x") || first.len() >= 4 && first.contains(|c: char| c.is_ascii_digit());
    let (is_high, place) = match address(first).filter(|_| is_address) {
        Some(address) => (address >> 48 == 0xffff, rest.trim()),
        None => (false, line),
    };
    let place =
        unquoted(place.strip_suffix(']').and_then(|place| place.rsplit_once(" [")).map_or(place, |(name, _)| name));
    let (symbol, file) = place.rfind(" (/").map_or((place, ""), |at| place.split_at(at));
    let is_offset = |offset: &str| address(offset).is_some();
    let symbol = symbol.rsplit_once('+').filter(|(_, offset)| is_offset(offset)).map_or(symbol, |(name, _)| name);
    perf_script::frame(&format!("{}{file}", if symbol.starts_with("0x") { "" } else { symbol }), is_high)
}

/// Marks the frames from the kernel's entry on. `stack` is innermost first.
fn mark_kernel(stack: &mut [Frame]) {
    let is_entry = |frame: &Frame| KERNEL_ENTRIES.iter().any(|entry| frame.name.starts_with(entry));
    let count = stack.iter().rposition(is_entry).map_or(0, |at| at + 1);
    for frame in &mut stack[..count] {
        frame.kind = Kind::Kernel;
    }
}

#[derive(Default)]
struct Entry {
    map: String,
    /// The keys that are no stacks, such as a name or a pid.
    scalars: Vec<Frame>,
    stacks: Vec<Vec<Frame>>,
    lines: u64,
}

impl Entry {
    fn add_scalars(&mut self, text: &str) {
        let scalars = text.split(',').map(str::trim).filter(|scalar| !scalar.is_empty());
        self.scalars.extend(scalars.map(|scalar| Frame::new(scalar, Kind::Marker)));
        self.stacks.push(Vec::new());
    }

    /// The scalars are the root, and the kernel's stack is the top in whichever order the keys stand. Returns its metric.
    fn add_to(mut self, profile: &mut Profile, owner: Owner, weight: u64) -> u16 {
        for stack in &mut self.stacks {
            mark_kernel(stack);
        }
        self.stacks.sort_by_key(|stack| stack.first().is_none_or(|frame| frame.kind != Kind::Kernel));
        let frames = self.scalars.into_iter().chain(self.stacks.into_iter().flatten().rev());
        let frames: Vec<FrameId> = frames.map(|frame| profile.frame(frame)).collect();
        let metric =
            profile.metric(if self.map.is_empty() { Metric::unnamed() } else { Metric::new(&self.map, "samples") });
        let owner = profile.owner(owner);
        profile.add(metric, owner, &frames, weight, None);
        metric
    }

    fn push(&mut self, line: &str, lines: &Lines<'_>) -> Result<()> {
        if let Some(stack) = self.stacks.last_mut() {
            stack.push(frame(line));
        }
        lines.check_depth(self.lines as usize)
    }
}

/// Each map is an event. One with no stacks is a script's own variable, such as the start of each call.
pub(super) fn read_bpftrace(whole: impl BufRead, lines: &mut Lines<'_>) -> Result<Profile> {
    let (mut profile, mut open) = (Profile::default(), None::<Entry>);
    let mut with_stacks = IndexSet::<u16>::new();
    lines.each(whole, |bytes, lines| {
        let line = text(bytes.trim_ascii());
        let (mut rest, mut has_scalars) = (&*line, line.starts_with(','));
        if let Some(start) = MAP_START.captures(&line) {
            lines.skip_unfinished(
                open.replace(Entry { map: start[1].into(), ..Entry::default() }).map_or(0, |entry| entry.lines),
            );
            (rest, has_scalars) = (start.get(2).map_or("", |rest| rest.as_str()), true);
        }
        let Some(entry) = &mut open else {
            let is_greeting = line.starts_with("Attach") || line == "^C";
            if !line.is_empty() && !is_greeting {
                lines.skip(bytes, EXPECTED);
            }
            return Ok(());
        };
        entry.lines += 1;
        if let Some(end) = MAP_END.captures(rest) {
            entry.add_scalars(&end[1]);
            let weight = end.get(2).or(end.get(3)).and_then(|weight| weight.as_str().parse().ok());
            match open.take().zip(weight).filter(|_| profile.metrics.len() < Profile::MAX_METRICS) {
                Some((entry, weight)) => {
                    let has_stack = entry.stacks.iter().any(|stack| !stack.is_empty());
                    let metric = entry.add_to(&mut profile, Owner::default(), weight);
                    with_stacks.extend(has_stack.then_some(metric));
                }
                None => lines.skip(bytes, "the end of a stack with a count, a sum or stats()"),
            }
        } else if has_scalars {
            entry.add_scalars(rest);
            lines.check_depth(entry.scalars.len())?;
        } else if !line.is_empty() {
            entry.push(&line, lines)?;
        }
        Ok(())
    })?;
    lines.skip_unfinished(open.map_or(0, |entry| entry.lines));
    if with_stacks.is_empty() {
        return Ok(profile);
    }
    let metrics = with_stacks.iter().map(|metric| profile.metrics[usize::from(*metric)].clone()).collect();
    let mut chosen = Profile { metrics, ..Profile::default() };
    chosen.absorb(&profile, |metric| with_stacks.get_index_of(&metric).map(|index| index as u16), |frame| frame);
    Ok(chosen)
}

pub(super) fn read_bcc(whole: impl BufRead, lines: &mut Lines<'_>) -> Result<Profile> {
    let new_entry = || Entry { stacks: vec![Vec::new()], ..Entry::default() };
    let (mut profile, mut entry, mut owner) = (Profile::default(), new_entry(), Owner::default());
    lines.each(whole, |bytes, lines| {
        let line = text(bytes.trim_ascii());
        // A paste may have lost its indentation, but no sentence is a frame.
        let is_sentence =
            !bytes.starts_with(b" ") && !bytes.starts_with(b"\t") && line.contains(' ') && !line.contains('(');
        if let Ok(weight) = line.parse() {
            std::mem::replace(&mut entry, new_entry()).add_to(&mut profile, std::mem::take(&mut owner), weight);
        } else if let Some(thread) = THREAD.captures(&line) {
            let mut parts = thread.iter().skip(1).flatten().map(|part| part.as_str());
            let (name, pid) =
                (unquoted(parts.next().unwrap_or_default().trim()), parts.next().and_then(|pid| pid.parse().ok()));
            match line.starts_with("waker:") {
                true => entry.stacks[0].push(Frame::new(name, Kind::Marker)),
                false => owner = Owner { process: name.into(), pid: pid.unwrap_or(0), ..Owner::default() },
            }
        } else if line.is_empty()
            || ["^C", "--", "Detaching..."].iter().any(|own| line.starts_with(own))
            || line.contains("Ctrl-C")
        {
            return Ok(());
        } else if is_sentence {
            lines.skip(bytes, EXPECTED);
        } else {
            entry.lines += 1;
            entry.push(&line, lines)?;
        }
        Ok(())
    })?;
    lines.skip_unfinished(entry.lines);
    Ok(profile)
}
