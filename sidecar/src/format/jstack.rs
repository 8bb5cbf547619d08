//! Thread dumps, from jstack, `jcmd Thread.print` or SIGQUIT. Each thread of each dump is one sample.

use std::io::BufRead;

use anyhow::Result;

use super::encoding::text;
use super::lines::Lines;
use crate::core::profile::{FrameId, Metric, Owner, Profile};
use crate::core::runtime::dumped_frame;

pub const STATES: [&str; 6] = ["runnable", "blocked", "waiting", "timed_waiting", "new", "terminated"];

/// A thread's name, and what follows it.
fn header(line: &str) -> Option<(&str, &str)> {
    let (name, rest) = line.strip_prefix('"')?.rsplit_once("\" ")?;
    ["tid=", "prio=", "Id="].iter().any(|field| rest.contains(field)).then_some((name, rest))
}

pub(super) fn recognises(head: &str) -> bool {
    head.split(['\n', '\r'])
        .any(|line| line.trim_start().starts_with("Full thread dump") || header(line.trim()).is_some())
}

struct Thread {
    owner: Owner,
    state: String,
    stack: Vec<FrameId>,
    /// The frames of a virtual thread's carrier. They are printed first, though they are its callers.
    carrier: Vec<FrameId>,
}

/// Threads with no Java frames are left out. `states` is empty for all.
pub(super) fn read(whole: impl BufRead, lines: &mut Lines<'_>, states: &[String]) -> Result<Profile> {
    let (mut profile, mut open) =
        (Profile { metrics: vec![Metric::new("samples", "count")], ..Profile::default() }, None);
    let close = |open: &mut Option<Thread>, profile: &mut Profile| {
        let wanted =
            |thread: &Thread| !thread.stack.is_empty() && (states.is_empty() || states.contains(&thread.state));
        if let Some(thread) = open {
            thread.stack.append(&mut thread.carrier);
        }
        if let Some(mut thread) = open.take().filter(wanted) {
            thread.stack.reverse();
            let owner = profile.owner(thread.owner);
            profile.add(0, owner, &thread.stack, 1, None);
        }
    };
    lines.each(whole, |bytes, lines| {
        let line = text(bytes.trim_ascii());
        if let Some((name, rest)) = header(&line) {
            close(&mut open, &mut profile);
            let nid = rest.split(' ').find_map(|word| word.strip_prefix("nid="));
            let tid = nid.and_then(|nid| {
                nid.strip_prefix("0x").map_or(nid.parse().ok(), |hex| i32::from_str_radix(hex, 16).ok())
            });
            let state = rest
                .split(' ')
                .map(str::to_ascii_lowercase)
                .rfind(|word| STATES.contains(&word.as_str()))
                .unwrap_or_default();
            open = Some(Thread {
                owner: Owner { process: "java".into(), thread: name.into(), tid: tid.unwrap_or(0), ..Owner::default() },
                state,
                stack: Vec::new(),
                carrier: Vec::new(),
            });
        } else if line.starts_with('"') || line.starts_with("Full thread dump") || line.starts_with("JNI global") {
            // A report of a deadlock repeats stacks, under names alone.
            close(&mut open, &mut profile);
        } else if let Some(thread) = &mut open {
            if let Some(state) = line.strip_prefix("java.lang.Thread.State:") {
                thread.state = state.split_whitespace().next().unwrap_or_default().to_ascii_lowercase();
            } else if line.starts_with("Carrying virtual thread") {
                thread.state = "runnable".into();
            } else if line.starts_with("Mounted virtual thread") {
                thread.carrier = std::mem::take(&mut thread.stack);
            } else if let Some(call) = line.strip_prefix("at ") {
                match dumped_frame(call) {
                    Some(frame) => thread.stack.push(profile.frame(frame)),
                    None => lines.skip(bytes, "a Java frame"),
                }
                lines.check_depth(thread.stack.len())?;
            }
        }
        Ok(())
    })?;
    close(&mut open, &mut profile);
    Ok(profile)
}
