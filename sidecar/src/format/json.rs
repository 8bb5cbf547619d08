//! Tells apart the profiles that are JSON.

use std::io::Read;

use anyhow::Result;
use serde::Deserialize;

use super::devtools::{self, CpuProfile, HeapNode};
use super::jstack::{self, DumpedThreads};
use crate::core::advice::{Advice, refuse};
use crate::core::profile::Profile;

/// A heap profile has two levels for each frame, and DevTools asks for 128 frames. The parser recurses.
const MAX_NESTING: usize = 1100;
/// Keys that no other JSON is likely to start with.
const FIRST_KEYS: [&str; 5] = ["nodes", "callFrame", "threadDump", "threadName", "timeDeltas"];

pub struct Wishes<'a> {
    pub total: bool,
    pub states: &'a [String],
    pub source_maps: Option<&'a std::path::Path>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Document {
    #[serde(default)]
    nodes: Vec<devtools::CpuNode>,
    #[serde(default)]
    start_time: f64,
    #[serde(default)]
    end_time: f64,
    #[serde(default)]
    samples: Vec<devtools::Sample>,
    #[serde(default)]
    time_deltas: Vec<f64>,
    head: Option<HeapNode>,
    /// The inspector's answer, saved as it came.
    profile: Option<Box<Document>>,
    thread_dump: Option<DumpedThreads>,
    /// Spring Boot's `/actuator/threaddump`.
    #[serde(default)]
    threads: Vec<jstack::JsonThread>,
}

pub(super) fn recognises(head: &str) -> bool {
    head.trim_start().starts_with('{') && FIRST_KEYS.iter().any(|key| head.contains(&format!("\"{key}\"")))
}

fn deepest_nesting(text: &str) -> usize {
    let (mut depth, mut deepest, mut is_in_string, mut bytes) = (0usize, 0, false, text.bytes());
    while let Some(byte) = bytes.next() {
        match (byte, is_in_string) {
            (b'"', _) => is_in_string = !is_in_string,
            (b'\\', true) => drop(bytes.next()),
            (b'{' | b'[', false) => depth += 1,
            (b'}' | b']', false) => depth = depth.saturating_sub(1),
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    deepest
}

/// Thread dumps may follow one another.
pub(super) fn read(mut source: impl Read, wishes: &Wishes<'_>, warnings: &mut Vec<Advice>) -> Result<Profile> {
    let mut bytes = Vec::new();
    source.read_to_end(&mut bytes)?;
    let text = super::encoding::text(&bytes);
    if deepest_nesting(&text) > MAX_NESTING {
        refuse!("its JSON is nested over {MAX_NESTING} deep", "record it with stacks of at most 500 frames");
    }
    let mut parser = serde_json::Deserializer::from_str(&text);
    parser.disable_recursion_limit();
    let mut all = None::<Profile>;
    for document in parser.into_iter::<Document>() {
        let mut document = match document {
            Ok(document) => document,
            Err(error) if all.is_some() => {
                warnings.push(Advice::fact(format!("the rest of its JSON is left out: {error}")));
                break;
            }
            Err(error) => refuse!("its JSON is damaged: {error}", "check that the file is whole"),
        };
        let Document { nodes, start_time, end_time, samples, time_deltas, head, thread_dump, threads, .. } =
            document.profile.take().map_or(document, |inner| *inner);
        let profile = if let Some(head) = head {
            devtools::read_heap(&head, wishes.source_maps, warnings)?
        } else if !nodes.is_empty() {
            let old = CpuProfile { nodes, start_time, end_time, samples, time_deltas };
            devtools::read_cpu(&old, wishes.total, wishes.source_maps, warnings)?
        } else {
            jstack::from_json(thread_dump, threads, wishes.states)?
        };
        match &mut all {
            Some(all) => all.merge(&profile).map_err(anyhow::Error::msg)?,
            None => all = Some(profile),
        }
    }
    Ok(all.unwrap_or_default())
}
