//! The text of `perf script`: a line for each sample, and under it a line for each frame.

use std::io::BufRead;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::Result;
use regex::Regex;
use rustc_hash::FxHashMap;

use super::encoding::text;
use super::lines::Lines;
use crate::core::profile::{Frame, FrameId, Kind, Library, Metric, Owner, OwnerId, Profile, Tier, Timeline};
use crate::core::runtime::jit_frame;
use crate::core::symbol::{demangle, without_parameters};

/// `comm pid/tid [cpu] time: period event: rest`, of which `-F` can leave out most.
static HEADER: LazyLock<Regex> = LazyLock::new(|| {
    let fields = r"(?:\s+\[\d+\])?(?:\s+(?<time>\d+\.\d+):)?(?:\s+(?<period>\d+))?(?:\s+(?<event>[A-Za-z]\S*):)?";
    Regex::new(&format!(r"^\s*(?<comm>\S.*?)\s+(?:(?<pid>-?\d+)/)?(?<tid>-?\d+){fields}(?:\s+(?<rest>\S.*))?$"))
        .expect("it is constant")
});
/// Tried first, as a name may end in a number: `Worker 3 4711 12.5: cycles:`.
static TIMED_HEADER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(&HEADER.as_str().replace(r"(?:\s+(?<time>\d+\.\d+):)?", r"\s+(?<time>\d+\.\d+):"))
        .expect("it is constant")
});

struct Header<'a> {
    owner: Owner,
    time: Option<f64>,
    period: u64,
    event: &'a str,
    rest: &'a str,
}

fn header(line: &str) -> Option<Header<'_>> {
    let found = TIMED_HEADER.captures(line).or_else(|| HEADER.captures(line))?;
    let field = |name| found.name(name).map_or("", |field| field.as_str());
    let (comm, tid) = (field("comm"), field("tid").parse().ok()?);
    (!field("time").is_empty() || !field("event").is_empty() || field("rest").is_empty() && !comm.contains(';')).then(
        || Header {
            owner: Owner {
                process: comm.into(),
                pid: field("pid").parse().unwrap_or(0),
                thread: comm.into(),
                tid,
                labels: Vec::new(),
            },
            time: field("time").parse().ok(),
            period: field("period").parse().unwrap_or(1),
            event: field("event"),
            rest: field("rest"),
        },
    )
}

/// The address, and the symbol with its file.
fn frame_line(line: &str) -> Option<(u64, &str)> {
    let (address, rest) = line.trim_start().split_once([' ', '\t'])?;
    Some((u64::from_str_radix(address, 16).ok()?, rest.trim_start()))
}

pub(super) fn recognises(head: &str) -> bool {
    let mut lines = head
        .split(['\n', '\r'])
        .map(str::trim_end)
        .filter(|line| !line.is_empty() && line.len() < 4096)
        .take(2000)
        .peekable();
    while let Some(line) = lines.next() {
        let has_frame = lines.peek().is_some_and(|next| {
            next.starts_with([' ', '\t']) && frame_line(next).is_some() && !next.ends_with(|c: char| c.is_ascii_digit())
        });
        if header(line).is_some_and(|header| has_frame || header.time.is_some() && !header.event.is_empty()) {
            return true;
        }
    }
    false
}

fn frame(place: &str, is_high: bool) -> Frame {
    let place = place.strip_suffix(" (deleted))").map_or(place.into(), |front| format!("{front})"));
    let split = place.strip_suffix(')').and_then(|place| {
        [" (/", " ([", " (inlined", " ("]
            .iter()
            .find_map(|start| place.rfind(start))
            .map(|at| (&place[..at], &place[at + 2..]))
    });
    let (symbol, path) = split.unwrap_or((&place, ""));
    let symbol = symbol
        .rsplit_once("+0x")
        .filter(|(_, offset)| u64::from_str_radix(offset, 16).is_ok())
        .map_or(symbol, |(name, _)| name)
        .trim();
    let library = Library { path: path.into(), build_id: String::new() };
    let name = library.name();
    let is_kernel = is_high || name.starts_with("[kernel") || name.starts_with("vmlinux") || name.contains(".ko");
    let is_jit =
        name.starts_with("perf-") && name.ends_with(".map") || name.starts_with("jitted-") || name.starts_with("[JIT]");
    let frame = match symbol {
        "" | Frame::UNKNOWN if is_kernel => Frame::new(Frame::UNKNOWN, Kind::Kernel),
        "" | Frame::UNKNOWN if is_jit || name.is_empty() || name.starts_with("anon") => {
            return Frame::new(Frame::UNKNOWN, Kind::Native);
        }
        "" | Frame::UNKNOWN => Frame::new(format!("[{}]", name.trim_matches(['[', ']'])), Kind::Native),
        _ if is_jit => return jit_frame(symbol),
        _ => Frame::new(
            demangle(without_parameters(symbol.split("@@").next().unwrap_or(symbol))),
            if is_kernel { Kind::Kernel } else { Kind::Native },
        ),
    };
    match path {
        "inlined" => Frame { tier: Tier::Inlined, ..frame },
        _ => Frame { library: (!path.is_empty()).then(|| Arc::new(library.clone())), ..frame },
    }
}

#[derive(Default)]
struct Reader {
    profile: Profile,
    known: [FxHashMap<String, FrameId>; 2],
    /// The sample being read: its metric, owner, weight and time.
    open: Option<(u16, OwnerId, u64, Option<Duration>)>,
    stack: Vec<FrameId>,
    /// A sample without a call chain has its one frame on its own line.
    own_frame: Option<FrameId>,
    first_time: Option<f64>,
}

impl Reader {
    fn frame(&mut self, (address, place): (u64, &str)) -> FrameId {
        let is_high = address >> 48 == 0xffff;
        let known = &mut self.known[usize::from(is_high)];
        known
            .get(place)
            .copied()
            .unwrap_or_else(|| *known.entry(place.into()).or_insert(self.profile.frame(frame(place, is_high))))
    }

    fn close(&mut self) {
        if let Some((metric, owner, weight, time)) = self.open.take() {
            if self.stack.is_empty() {
                self.stack.extend(self.own_frame);
            }
            self.stack.reverse();
            self.profile.add(metric, owner, &self.stack, weight, time);
            self.profile.duration = self.profile.duration.max(time.unwrap_or_default());
        }
        self.stack.clear();
    }

    fn begin(&mut self, header: Header<'_>, total: bool) {
        self.close();
        let name = if header.event.is_empty() { "samples" } else { header.event };
        let metric = self.profile.metric(Metric::of_perf(name, total));
        let time = header.time.and_then(|time| {
            Duration::try_from_secs_f64((time - *self.first_time.get_or_insert(time)).clamp(0.0, 1e9)).ok()
        });
        let own_line = if header.rest.ends_with(')') { frame_line(header.rest) } else { None };
        self.own_frame = own_line.map(|line| self.frame(line));
        self.open = Some((metric, self.profile.owner(header.owner), if total { header.period } else { 1 }, time));
    }
}

/// With `total`, a sample weighs its period.
pub(super) fn read(whole: impl BufRead, lines: &mut Lines<'_>, total: bool) -> Result<Profile> {
    let mut reader = Reader::default();
    reader.profile.timeline = Some(Timeline::default());
    lines.each(whole, |bytes, lines| {
        let line = text(bytes);
        // A name such as `dd` reads as an address too, but no frame has a time after it.
        let as_frame = frame_line(&line).filter(|(_, rest)| {
            reader.open.is_some() && line.starts_with([' ', '\t']) && !rest.starts_with(|c: char| c.is_ascii_digit())
        });
        if let Some(frame) = as_frame.filter(|(_, rest)| !rest.contains(": ") || !TIMED_HEADER.is_match(&line)) {
            let frame = reader.frame(frame);
            reader.stack.push(frame);
            return lines.check_depth(reader.stack.len());
        }
        match header(&line) {
            _ if line.is_empty() || line.starts_with('#') => {}
            Some(header) if header.event.starts_with("PERF_RECORD") || header.rest.starts_with("PERF_RECORD") => {
                reader.close()
            }
            Some(header) if reader.profile.metrics.len() < Profile::MAX_METRICS => {
                // A line of words that ends in a number is a sample only if frames follow.
                if reader.stack.is_empty()
                    && reader.open.is_some_and(|(metric, _, _, time)| {
                        time.is_none() && reader.profile.metrics[usize::from(metric)].name == "samples"
                    })
                {
                    reader.open = None;
                    reader.profile.metrics.truncate(if reader.profile.weights.is_empty() { 0 } else { usize::MAX });
                }
                reader.begin(header, total);
            }
            // `-F +srcline` puts a frame's source line under it.
            _ if !reader.stack.is_empty() && line.starts_with("  ") && !line.trim().contains(' ') => {}
            _ => lines.skip(bytes, "a sample or a frame of `perf script`"),
        }
        Ok(())
    })?;
    reader.close();
    reader.profile.timeline.take_if(|timeline| timeline.moments.is_empty());
    Ok(reader.profile)
}
