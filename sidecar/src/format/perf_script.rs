//! The text of `perf script`: a line for each sample, and under it a line for each frame. `-F` can leave out any field
//! of the first, and so all of it. Without call chains, a sample's one frame ends its line.

use std::io::BufRead;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::Result;
use regex::{Captures, Regex};
use rustc_hash::FxHashMap;

use super::encoding::text;
use super::lines::Lines;
use crate::core::profile::{Frame, FrameId, Kind, Library, Metric, Owner, Profile, Tier, Timeline};
use crate::core::runtime::jit_frame;
use crate::core::symbol::{demangle, without_parameters};

const EXPECTED: &str = "a sample or a frame of `perf script`";

/// `comm pid/tid [cpu] misc time: period event: rest`. The stricter forms come first, as a name may end in a number:
/// `Worker 3 4711 12.5: cycles:`.
static HEADERS: LazyLock<[Regex; 5]> = LazyLock::new(|| {
    let (comm, ids) = (r"(?<comm>\S.*?)\s+", r"(?:(?<pid>-?\d+)/)?(?<tid>-?\d+)\s+");
    let context = r"(?:\[\d+\]\s+)?(?:[KUHGgMESp]{1,3}\s+)?(?:\d{4}-\d\d-\d\d [\d:.]+\s+)?";
    let (time, period, event) = (r"(?<time>\d+\.\d+):\s+", r"(?:(?<period>\d+)\s+)?", r"(?<event>[A-Za-z]\S*):\s+");
    [
        format!("(?:{comm})??{ids}{context}{time}{period}(?:{event})?(?<rest>.*)"),
        format!("(?:{comm})??{context}{time}{period}(?:{event})?(?<rest>.*)"),
        format!("(?:{comm})??(?:{ids})?{context}{period}{event}(?<rest>.*)"),
        format!("(?:{comm})??{ids}{context}{period}"),
        format!("(?:{comm})??{context}"),
    ]
    .map(|fields| Regex::new(&format!("^{fields}$")).expect("it is constant"))
});
/// An address is padded to 16 columns, after a space. By that it is told from a number or a name before it.
static PADDED_ADDRESS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\s*\b[0-9a-f]{1,16}\b").expect("it is constant"));
/// The fields that follow a sample's last frame.
static AFTER_FRAME: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?:^|\s+)(?:insn|ilen|ABI|IPC):").expect("it is constant"));
/// What `-F +srcline` puts under a frame. Code in assembly may have `:0`.
static SOURCE_LINE: LazyLock<Regex> = LazyLock::new(|| {
    let place = r"^(?:(?<file>\S.*)?:(?:(?<line>\d+)|\?)|\S+\[[0-9a-f]+\]|\S+\+\d+)(?: \(discriminator \d+\))?(?<inlined> \(inlined\))?$";
    Regex::new(place).expect("it is constant")
});

#[derive(Default)]
struct Header {
    owner: Owner,
    time: Option<f64>,
    period: Option<u64>,
    event: String,
    rest: String,
}

impl Header {
    /// Any text at all is a `comm`.
    fn parse(line: &str) -> Self {
        let line = format!("{} ", line.trim());
        let Some(found) = HEADERS.iter().find_map(|header| header.captures(&line)) else { return Self::default() };
        let field = |name| found.name(name).map_or("", |field| field.as_str());
        let [pid, tid] = ["pid", "tid"].map(|name| field(name).parse().unwrap_or(0));
        Self {
            owner: Owner { process: field("comm").into(), pid, thread: field("comm").into(), tid, labels: Vec::new() },
            time: field("time").parse().ok(),
            period: field("period").parse().ok(),
            event: field("event").into(),
            rest: field("rest").trim_end().into(),
        }
    }

    /// Whether it could hardly be a line of a log, even with no frame.
    fn is_certain(&self) -> bool {
        self.time.is_some() && (!self.event.is_empty() || self.owner.tid != 0)
    }
}

/// The address, and the symbol with its file.
fn frame_line(line: &str) -> Option<(u64, &str)> {
    let (address, rest) = line.trim_start().split_once([' ', '\t']).unwrap_or((line.trim_start(), ""));
    Some((u64::from_str_radix(address, 16).ok()?, rest.trim_start()))
}

/// A frame of a call chain. perf starts it with a tab, but a paste may have lost that, and `dd` is an address too.
fn chain_line(line: &str) -> Option<(u64, &str)> {
    let (address, rest) = frame_line(line)?;
    if line.starts_with('\t') {
        return Some((address, rest));
    }
    let is_header = rest.starts_with(|c: char| c.is_ascii_digit())
        || rest.is_empty() && !line.contains(|c: char| c.is_ascii_alphabetic())
        || rest.is_empty() && !line.contains(|c: char| c.is_ascii_digit())
        || rest.ends_with(':')
        || rest.starts_with('[') && rest[1..].starts_with(|c: char| c.is_ascii_digit())
        || rest.contains(": ") && Header::parse(line).time.is_some();
    (!is_header).then_some((address, rest))
}

/// A sample with no call chain: its other fields, and its frame.
fn flat_line(line: &str) -> Option<(&str, (u64, &str))> {
    let is_address = |found: &regex::Match<'_>| {
        let rest = &line[found.end()..];
        // A name is padded too, and may be `dd`.
        let is_name = found.start() == 0 && !found.as_str().contains(|c: char| c.is_ascii_digit());
        found.len() >= 16
            && !is_name
            && (rest.is_empty() || rest.starts_with(' '))
            && !rest.trim_start().starts_with(|c: char| c.is_ascii_digit())
    };
    let found = PADDED_ADDRESS.find_iter(line).filter(is_address).last()?;
    Some((&line[..found.start()], frame_line(&line[found.start()..])?))
}

fn first_lines(head: &str) -> Vec<&str> {
    let ends = if head.contains('\n') { '\n' } else { '\r' };
    head.split(ends).map(str::trim_end).filter(|line| line.len() < 4096 && !line.starts_with('#')).take(2000).collect()
}

fn is_padded_frame(line: &str) -> bool {
    line.strip_prefix('\t')
        .and_then(|line| line.get(..16))
        .is_some_and(|address| u64::from_str_radix(address.trim_start(), 16).is_ok())
}

/// Whether frames stand on lines of their own.
fn has_chains(lines: &[&str]) -> bool {
    let is_frame = |line: &str| {
        let is_counted = |rest: &str| rest.rsplit_once(' ').is_some_and(|(_, last)| last.parse::<f64>().is_ok());
        let is_prose = |rest: &str| !rest.contains(['(', ':', '<']) && rest.split(' ').count() > 3;
        chain_line(line).is_some_and(|(_, rest)| {
            (line.starts_with('\t') || !rest.is_empty() && !is_counted(rest)) && !is_prose(rest)
        })
    };
    let is_header = |line: &str| {
        let header = Header::parse(line);
        chain_line(line).is_none()
            && flat_line(line).is_none()
            && (header.time.is_some() || header.owner.tid != 0 || !header.event.is_empty())
    };
    let (frames, all) =
        (lines.iter().filter(|line| is_frame(line)).count(), lines.iter().filter(|line| !line.is_empty()).count());
    let has_tabs = lines.iter().copied().any(is_padded_frame);
    let has_blocks = 2 * frames >= all
        && lines.windows(3).any(|three| is_frame(three[0]) && three[1].is_empty() && !three[2].is_empty());
    has_tabs || has_blocks || lines.windows(2).any(|pair| is_frame(pair[1]) && is_header(pair[0]))
}

/// Whether it has call chains as perf itself prints them, whatever else its lines look like.
pub(super) fn has_frames_under_tabs(head: &str) -> bool {
    first_lines(head).into_iter().any(is_padded_frame)
}

pub(super) fn recognises(head: &str) -> bool {
    let lines = first_lines(head);
    let is_flat =
        |line: &&&str| flat_line(line).is_some_and(|(_, (_, rest))| super::folded::split(rest.as_bytes()).is_none());
    let filled = lines.iter().filter(|line| !line.is_empty());
    has_chains(&lines)
        || filled.clone().any(|line| line.contains(':') && Header::parse(line).is_certain())
        || 3 * filled.clone().filter(is_flat).filter(|line| !line.contains(';')).count() > filled.count()
}

pub(super) fn frame(place: &str, is_high: bool) -> Frame {
    let place = AFTER_FRAME.find(place).map_or(place, |found| &place[..found.start()]);
    // With `-F ip,dso` there is no symbol.
    let place = if place.starts_with("(/") || place.starts_with("([") { &format!(" {place}") } else { place };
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
    total: bool,
    known: [FxHashMap<String, FrameId>; 2],
    open: Option<Open>,
    stack: Vec<FrameId>,
    first_time: Option<f64>,
}

/// The sample being read.
struct Open {
    header: Header,
    /// Its line and that line's number, to be told as skipped if no frame follows.
    doubtful: Option<(u64, Vec<u8>)>,
}

impl Reader {
    fn push(&mut self, (address, place): (u64, &str)) {
        let is_high = address >> 48 == 0xffff;
        let known = &mut self.known[usize::from(is_high)];
        let frame = known
            .get(place)
            .copied()
            .unwrap_or_else(|| *known.entry(place.into()).or_insert(self.profile.frame(frame(place, is_high))));
        self.stack.push(frame);
    }

    fn add_source_line(&mut self, place: &Captures<'_>) {
        let Some(last) = self.stack.last_mut() else { return };
        let mut frame = self.profile.frames[*last as usize].clone();
        if let Some(line @ 1..) = place.name("line").and_then(|line| line.as_str().parse().ok())
            && let Some(file) = place.name("file")
        {
            frame.file = file.as_str().into();
            frame.line = line;
        }
        if place.name("inlined").is_some() {
            frame.tier = Tier::Inlined;
        }
        *last = self.profile.frame(frame);
    }

    fn close(&mut self, lines: &mut Lines<'_>) {
        let Some(Open { header, doubtful }) = self.open.take() else { return };
        if self.stack.is_empty() {
            if let Some((number, line)) = doubtful {
                return lines.skip_earlier(number, &line, EXPECTED);
            }
            if let Some(own) = frame_line(&header.rest).filter(|_| header.rest.ends_with(')')) {
                self.push(own);
            }
        }
        let is_record = header.event.starts_with("PERF_RECORD") || header.rest.starts_with("PERF_RECORD");
        if !is_record && self.profile.metrics.len() < Profile::MAX_METRICS {
            let name = if header.event.is_empty() { "samples" } else { &header.event };
            let metric = self.profile.metric(Metric::of_perf(name, self.total));
            let time = header.time.and_then(|time| {
                Duration::try_from_secs_f64((time - *self.first_time.get_or_insert(time)).clamp(0.0, 1e9)).ok()
            });
            let (owner, weight) = (self.profile.owner(header.owner), header.period.filter(|_| self.total).unwrap_or(1));
            self.stack.reverse();
            self.profile.add(metric, owner, &self.stack, weight, time);
            self.profile.duration = self.profile.duration.max(time.unwrap_or_default());
        }
        self.stack.clear();
    }

    fn begin(&mut self, header: Header, line: &[u8], lines: &mut Lines<'_>) {
        self.close(lines);
        let is_sample = header.is_certain() || header.owner.tid != 0 && !header.event.is_empty();
        self.open = Some(Open { header, doubtful: (!is_sample).then(|| (lines.number, line.into())) });
    }
}

/// `head` is the start of the text. With `total`, a sample weighs its period.
pub(super) fn read(head: &str, whole: impl BufRead, lines: &mut Lines<'_>, total: bool) -> Result<Profile> {
    let first = first_lines(head);
    let has_chains = has_chains(&first);
    // Then only blank lines set samples apart.
    let has_no_headers = has_chains
        && first.iter().all(|line| line.is_empty() || chain_line(line).is_some() || SOURCE_LINE.is_match(line.trim()));
    let mut reader = Reader { total, ..Reader::default() };
    reader.profile.timeline = Some(Timeline::default());
    lines.each(whole, |bytes, lines| {
        let line = text(bytes);
        let is_after_frame = !reader.stack.is_empty();
        if line.is_empty()
            || line.starts_with('#')
            || line.starts_with(' ') && AFTER_FRAME.find(&line).is_some_and(|found| found.start() == 0)
        {
            if has_no_headers {
                reader.close(lines);
            }
        } else if has_chains && let Some(frame) = chain_line(&line) {
            if has_no_headers && reader.open.is_none() {
                reader.begin(Header::default(), bytes, lines);
            }
            match reader.open {
                Some(_) => reader.push(frame),
                None => lines.skip(bytes, "below a sample's first line"),
            }
        } else if !has_chains && let Some((fields, frame)) = flat_line(&line) {
            reader.begin(Header::parse(fields), bytes, lines);
            reader.push(frame);
        } else if is_after_frame
            && (line.starts_with(' ') || !line.contains(' ') && line.contains(['.', '?']) || line.starts_with(':'))
            && let Some(place) = SOURCE_LINE.captures(line.trim())
        {
            reader.add_source_line(&place);
        } else {
            reader.begin(Header::parse(&line), bytes, lines);
        }
        lines.check_depth(reader.stack.len())
    })?;
    reader.close(lines);
    reader.profile.timeline.take_if(|timeline| timeline.moments.is_empty());
    Ok(reader.profile)
}
