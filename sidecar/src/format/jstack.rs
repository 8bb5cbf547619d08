//! Thread dumps of JVMs, as text or JSON. Each thread of each dump is one sample.

use std::io::BufRead;
use std::sync::LazyLock;

use anyhow::Result;
use regex::{Captures, Regex};
use serde::Deserialize;

use super::MAX_DEPTH;
use super::encoding::text;
use super::lines::Lines;
use crate::core::advice::refuse;
use crate::core::model::Task;
use crate::core::profile::{Frame, FrameId, Kind, Metric, Owner, Profile};
use crate::core::runtime::dumped_frame;
use crate::core::runtime::spelling::UNMOUNTED_ROOT;

pub const STATES: [&str; 6] = ["runnable", "blocked", "waiting", "timed_waiting", "new", "terminated"];
/// jhsdb's, and OpenJ9's.
const OTHER_STATES: [(&str, &str); 7] = [
    ("in_java", "runnable"),
    ("in_native", "runnable"),
    ("in_vm", "runnable"),
    ("state:r", "runnable"),
    ("state:b", "blocked"),
    ("state:cw", "waiting"),
    ("state:p", "waiting"),
];

/// The lines that start a thread.
static HEADERS: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    let patterns = [
        // jstack, `ThreadInfo`, VisualVM and most libraries; `Thread.dump_to_file`; and OpenJ9's javacore.
        r#"^(?:#(?<id>\d+) |3XMTHREADINFO\s+)?"(?<name>.*?)"(?<rest> .*)?$"#,
        // `jstack -F`, and Hadoop's servlet.
        r"^Thread \d+(?: \((?<name>.*)\))?:(?<rest> \(state = .*)?$",
        // JConsole.
        r"^Name: (?<name>.*)$",
        // `Thread.toString()`.
        r"^Thread\[(?:#\d+,)?(?<name>.*),\d+,[^,]*\](?<rest>.*)$",
    ];
    patterns.into_iter().map(|pattern| Regex::new(pattern).expect("it is constant")).collect()
});
/// jstack's first line for a thread, after what a log has put before each line.
static LOGGED_HEADER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"^([^"]+)".*" (?:#\d+ |daemon |os_)?.*prio=\d+ .*tid=0x"#).expect("it is constant"));
static FRAME: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"^(?:4XESTACKTRACE\s+)?(?:at (?<call>.*)|[-*] (?<compiled>\S+\(.*\)) @bci=\d+(?:, line=(?<line>\d+))?.*|(?<bare>[^\s(]+\.[^\s(]+\([^()]*\)))$";
    Regex::new(pattern).expect("it is constant")
});

fn state_in(text: &str) -> Option<String> {
    let text = text.to_ascii_lowercase();
    text.split([' ', ',', '=', ')', '\t']).find_map(|word| {
        let other = OTHER_STATES.iter().find(|(own, _)| *own == word).map(|(_, state)| *state);
        other.or(STATES.contains(&word).then_some(word)).map(str::to_owned)
    })
}

#[derive(Default)]
struct Thread {
    name: String,
    /// The operating system's.
    tid: i32,
    /// A virtual thread's id.
    task: Option<u64>,
    is_mounted: bool,
    state: String,
    /// Innermost first.
    stack: Vec<FrameId>,
    /// The frames of a virtual thread's carrier. They are printed first, though they are its callers.
    carrier: Vec<FrameId>,
}

impl Thread {
    fn of_header(line: &str) -> Option<Self> {
        let found = HEADERS.iter().find_map(|header| header.captures(line))?;
        let field = |name| found.name(name).map_or("", |field| field.as_str());
        let words = || field("rest").split(' ');
        let tid = words().find_map(|word| word.strip_prefix("nid=")).and_then(|nid| match nid.strip_prefix("0x") {
            Some(hex) => i32::from_str_radix(hex, 16).ok(),
            None => nid.parse().ok(),
        });
        Some(Self {
            name: field("name").into(),
            tid: tid.unwrap_or(0),
            task: field("id").parse().ok().filter(|_| words().any(|word| word == "virtual")),
            state: state_in(field("rest")).unwrap_or_default(),
            ..Self::default()
        })
    }

    /// Threads with no Java frames are left out. `states` is empty for all.
    fn add_to(mut self, profile: &mut Profile, states: &[String]) {
        self.stack.append(&mut self.carrier);
        if self.stack.is_empty() || !states.is_empty() && !states.contains(&self.state) {
            return;
        }
        let mut owner = Owner { process: "java".into(), ..Owner::default() };
        if let Some(id) = self.task {
            owner = owner.with_task(&Task { id, name: self.name });
            self.stack.extend((!self.is_mounted).then(|| profile.frame(Frame::new(UNMOUNTED_ROOT, Kind::Marker))));
        } else {
            owner.thread = self.name;
            owner.tid = self.tid;
        }
        self.stack.reverse();
        let owner = profile.owner(owner);
        profile.add(0, owner, &self.stack, 1, None);
    }
}

fn empty_profile() -> Profile {
    Profile { metrics: vec![Metric::unnamed()], ..Profile::default() }
}

pub(super) fn recognises(head: &str) -> bool {
    let mut lines_since_header = usize::MAX;
    for line in head.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty() && line.len() < 4096) {
        let is_near = lines_since_header < 12;
        if line.starts_with("Full thread dump")
            || line.contains(" tid=0x") && LOGGED_HEADER.is_match(line)
            || is_near && FRAME.is_match(line)
        {
            return true;
        }
        lines_since_header = if Thread::of_header(line).is_some() { 0 } else { lines_since_header.saturating_add(1) };
    }
    false
}

fn frame(found: &Captures<'_>) -> Option<Frame> {
    let call = ["call", "compiled", "bare"].iter().find_map(|name| found.name(name))?.as_str();
    let call = match call.split_once('(').filter(|_| found[0].starts_with("4XE")) {
        Some((method, place)) => format!("{}({}", method.replace('/', "."), place.replace("(Compiled Code)", "")),
        None => call.into(),
    };
    let line = found.name("line").and_then(|line| line.as_str().parse().ok());
    dumped_frame(&call).map(|frame| Frame { line: line.unwrap_or(frame.line), ..frame })
}

pub(super) fn read(whole: impl BufRead, lines: &mut Lines<'_>, states: &[String]) -> Result<Profile> {
    let (mut profile, mut open) = (empty_profile(), None::<Thread>);
    // The words that a log has put before each line.
    let mut margin = 0;
    lines.each(whole, |bytes, lines| {
        let whole_line = text(bytes.trim_ascii());
        if whole_line.contains(" tid=0x") {
            margin = LOGGED_HEADER.captures(&whole_line).map_or(0, |found| found[1].split_whitespace().count());
        }
        let after_word = |line, _| str::split_once(line, char::is_whitespace).map_or("", |(_, rest)| rest.trim_start());
        let line = (0..margin).fold(&*whole_line, after_word);
        if let Some(next) = Thread::of_header(line) {
            if let Some(thread) = open.replace(next) {
                thread.add_to(&mut profile, states);
            }
            return Ok(());
        }
        let Some(thread) = &mut open else { return Ok(()) };
        if let Some(found) = FRAME.captures(line) {
            match frame(&found) {
                Some(frame) => thread.stack.push(profile.frame(frame)),
                None => lines.skip(bytes, "a Java frame"),
            }
            return lines.check_depth(thread.stack.len());
        }
        // A note on a lock may stand among the frames.
        let is_within = line.is_empty()
            || ["-", "5XE", "| "].iter().any(|start| line.starts_with(start)) && !line.starts_with("--");
        if let Some(state) = ["java.lang.Thread.State:", "State:"].iter().find_map(|start| line.strip_prefix(start)) {
            thread.state = state_in(state).unwrap_or_default();
        } else if line.starts_with("Carrying virtual thread") {
            thread.state = "runnable".into();
        } else if line.starts_with("Mounted virtual thread") {
            thread.carrier = std::mem::take(&mut thread.stack);
        } else if line.starts_with("...") {
            // `ThreadInfo.toString()` stops after eight frames.
            thread.stack.push(profile.frame(Frame::new(Frame::TRUNCATED, Kind::Marker)));
        } else if line.starts_with('"') || line.starts_with("JNI global") || !thread.stack.is_empty() && !is_within {
            // What follows may be an exception in a log, or a report of a deadlock, which repeats stacks.
            if let Some(thread) = open.take() {
                thread.add_to(&mut profile, states);
            }
        }
        Ok(())
    })?;
    if let Some(thread) = open {
        thread.add_to(&mut profile, states);
    }
    Ok(profile)
}

/// The JDK's `Thread.dump_to_file -format=json`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct DumpedThreads {
    thread_containers: Vec<Container>,
}

#[derive(Deserialize)]
struct Container {
    threads: Vec<JsonThread>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct JsonThread {
    /// Java's, as a string or a number.
    tid: serde_json::Value,
    #[serde(alias = "threadName")]
    name: String,
    #[serde(alias = "threadState")]
    state: String,
    r#virtual: bool,
    carrier: Option<serde::de::IgnoredAny>,
    #[serde(alias = "stackTrace")]
    stack: Vec<JsonFrame>,
}

#[derive(Deserialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
enum JsonFrame {
    Call(String),
    Element { class_name: String, method_name: String, file_name: Option<String>, line_number: i64 },
}

pub(super) fn from_json(dump: Option<DumpedThreads>, others: Vec<JsonThread>, states: &[String]) -> Result<Profile> {
    let mut profile = empty_profile();
    let containers = dump.into_iter().flat_map(|dump| dump.thread_containers);
    for old in containers.flat_map(|container| container.threads).chain(others) {
        if old.stack.len() > MAX_DEPTH {
            refuse!("a stack has more than {MAX_DEPTH} frames", "cut the stacks shorter");
        }
        let mut thread =
            Thread { name: old.name, state: state_in(&old.state).unwrap_or_default(), ..Thread::default() };
        thread.is_mounted = old.carrier.is_some();
        for call in old.stack {
            let frame = dumped_frame(&match call {
                JsonFrame::Call(call) => call,
                JsonFrame::Element { class_name, method_name, file_name, line_number } => {
                    format!("{class_name}.{method_name}({}:{line_number})", file_name.unwrap_or_default())
                }
            });
            thread.stack.push(profile.frame(frame.unwrap_or_else(|| Frame::new(Frame::UNKNOWN, Kind::Java))));
        }
        // JDK 21 tells a virtual thread only by its first frame.
        if old.r#virtual
            || thread
                .stack
                .last()
                .is_some_and(|root| profile.frames[*root as usize].name == "java.lang.VirtualThread.run")
        {
            thread.task = old.tid.as_u64().or_else(|| old.tid.as_str()?.parse().ok()).or(Some(0));
        }
        thread.add_to(&mut profile, states);
    }
    Ok(profile)
}
