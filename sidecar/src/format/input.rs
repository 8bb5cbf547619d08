//! Opens a profile of any format, and recognises it by its content.

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read, Seek};
use std::path::Path;

use anyhow::Result;
use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use super::encoding::unmarked_utf16;
use super::lines::Lines;
use super::{folded, jfr, json, jstack, perf_script, pprof, stack_maps};
use crate::core::advice::{Advice, refuse};
use crate::core::profile::{Profile, Tier};

/// The format is told from this much.
const HEAD: u64 = 1 << 20;
const MAX_INFLATED: u64 = 1 << 30;
/// What must be held in memory whole: pprof, JSON, and perf.data from a pipe.
const MAX_BINARY: u64 = 512 << 20;
const GZIP: [u8; 2] = [0x1f, 0x8b];
pub const PERF_DATA_MAGIC: &[u8] = b"PERFILE2";
pub const EMPTY: &str = "it is empty";
/// A JFR file that cannot be read in place goes to a temporary file past this size.
const MAX_SPOOLED: usize = 16 << 20;
const EXPECTED: &str = "give folded stacks (`main;work 42`), pprof, JFR, .cpuprofile, .heapprofile, perf.data, thread dumps, or \
    the text of `perf script`, bpftrace or bcc";

pub struct Reading<'a> {
    /// For warnings.
    pub name: &'a str,
    /// Whether perf's samples weigh their periods.
    pub total: bool,
    /// The states of the threads to take from thread dumps, or none for all.
    pub states: &'a [String],
    /// The root below which scripts and their source maps are looked for.
    pub source_maps: Option<&'a Path>,
}

pub trait Seekable: Read + Seek {}

impl<T: Read + Seek> Seekable for T {}

pub enum Content {
    Profile(Box<Input>),
    /// Raw samples, which are still to be unwound and named.
    PerfData(Box<dyn Seekable>),
    /// Nothing but white space.
    Blank(Advice),
}

pub struct Input {
    pub profile: Profile,
    /// Whether its names are spelt already, tiers and all.
    pub is_folded: bool,
    pub warnings: Vec<Advice>,
}

impl Input {
    /// Whether it is folded text that tells tiers apart, which an output must then do too.
    pub(crate) fn has_spelt_tiers(&self) -> bool {
        self.is_folded && self.profile.frames.iter().any(|frame| frame.tier != Tier::Optimised)
    }
}

/// Fails past a limit, where `Take` would end in silence.
struct Limited<R>(io::Take<R>, &'static str, u64);

impl<R: Read> Read for Limited<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if self.0.limit() == 0 => {
                Err(io::Error::other(format!("it is larger than the limit of {} MB {}", self.2 >> 20, self.1)))
            }
            length => Ok(length),
        }
    }
}

fn limited<R: Read>(source: R, limit: u64, what: &'static str) -> Limited<R> {
    Limited(source.take(limit), what, limit)
}

type Source<'a> = Box<dyn Read + 'a>;

/// The start of a stream, and the stream with its start put back.
fn peek(mut source: Source<'_>) -> io::Result<(Vec<u8>, Source<'_>)> {
    let mut head = Vec::new();
    source.by_ref().take(HEAD).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(Cursor::new(head).chain(source))))
}

fn read_text(source: Source<'_>, encoding: Option<&'static Encoding>, reading: &Reading<'_>) -> Result<Content> {
    let decoded = DecodeReaderBytesBuilder::new().encoding(encoding).utf8_passthru(true).strip_bom(true).build(source);
    let (head, source) = peek(Box::new(decoded))?;
    let (text, whole, mut lines) =
        (String::from_utf8_lossy(&head), BufReader::with_capacity(1 << 18, source), Lines::new(reading.name));
    if text.trim().is_empty() && (head.len() as u64) < HEAD {
        return Ok(Content::Blank(Advice::new(EMPTY, EXPECTED)));
    }
    if json::recognises(&text) {
        let (wishes, mut warnings) = (
            json::Wishes { total: reading.total, states: reading.states, source_maps: reading.source_maps },
            Vec::new(),
        );
        let profile = json::read(limited(whole, MAX_BINARY, "for JSON"), &wishes, &mut warnings)?;
        return Ok(Content::Profile(Box::new(Input { profile, is_folded: false, warnings })));
    }
    // A stack may start with `<module>`.
    if ["<!", "<?", "<svg", "<html", "{\""].iter().any(|start| text.trim_start().starts_with(start))
        || text.trim_start().starts_with(['<', '{'])
            && text.lines().next().and_then(|line| folded::split(line.trim().as_bytes())).is_none()
        || memchr::memchr_iter(0, &head).count() > 8
    {
        refuse!(
            "it is in no format that can be read",
            "{EXPECTED}; HTML, SVG, and Firefox's and speedscope's JSON are only written"
        );
    }
    let mut is_folded = false;
    let profile = if jstack::recognises(&text) {
        jstack::read(whole, &mut lines, reading.states)?
    } else if stack_maps::is_bpftrace(&text) {
        stack_maps::read_bpftrace(whole, &mut lines)?
    } else if stack_maps::is_bcc(&text) && !perf_script::has_frames_under_tabs(&text) {
        stack_maps::read_bcc(whole, &mut lines)?
    } else if perf_script::recognises(&text) {
        perf_script::read(&text, whole, &mut lines, reading.total)?
    } else {
        is_folded = true;
        folded::read(&head, whole, &mut lines)?
    };
    // Prose has a line here and there that ends in a number.
    if lines.are_mostly_skipped() || is_folded && profile.weights.is_empty() {
        let first = lines.warnings.first().map(|warning| format!(" ({})", warning.cause)).unwrap_or_default();
        let part = if profile.weights.is_empty() { "it" } else { "most of it" };
        refuse!(
            "{part} is in no format that can be read{first}",
            "{EXPECTED}; and cut away what is no part of the profile"
        );
    }
    Ok(Content::Profile(Box::new(Input { profile, is_folded, warnings: lines.warnings })))
}

fn read_jfr(source: impl Read + Seek + Send, reading: &Reading<'_>) -> Result<Content> {
    let mut warnings = Vec::new();
    let profile = jfr::read(source, reading.name, reading.total, &mut warnings)?;
    Ok(Content::Profile(Box::new(Input { profile, is_folded: false, warnings })))
}

pub fn from_stream(source: Source<'_>, reading: &Reading<'_>) -> Result<Content> {
    let (mut head, mut source) = peek(source)?;
    // pprof is compressed already, and people compress it again.
    for _ in 0..2 {
        if head.starts_with(&GZIP) {
            (head, source) = peek(Box::new(limited(
                MultiGzDecoder::new(source),
                MAX_INFLATED,
                "when inflated; text of any size can be piped in with zcat",
            )))?;
        }
    }
    if head.starts_with(jfr::MAGIC) {
        let mut copy = tempfile::spooled_tempfile(MAX_SPOOLED);
        io::copy(&mut source, &mut copy)?;
        return read_jfr(copy, reading);
    }
    let is_perf_data = head.starts_with(PERF_DATA_MAGIC);
    let utf16 = unmarked_utf16(&head);
    if !is_perf_data && (utf16.is_some() || !pprof::recognises(&head)) {
        return read_text(source, utf16, reading);
    }
    let mut bytes = Vec::new();
    limited(source, MAX_BINARY, "for pprof, and for perf.data that is no plain file").read_to_end(&mut bytes)?;
    if is_perf_data {
        return Ok(Content::PerfData(Box::new(Cursor::new(bytes))));
    }
    let mut warnings = Vec::new();
    let profile = pprof::read(&bytes, reading.total, &mut warnings)?;
    Ok(Content::Profile(Box::new(Input { profile, is_folded: false, warnings })))
}

pub fn from_file(path: &Path, reading: &Reading<'_>) -> Result<Content> {
    let mut file = File::open(path)?;
    if file.metadata()?.is_file() {
        let mut magic = [0; PERF_DATA_MAGIC.len()];
        let is_perf_data = file.read_exact(&mut magic).is_ok() && magic == PERF_DATA_MAGIC;
        file.rewind()?;
        if is_perf_data {
            return Ok(Content::PerfData(Box::new(BufReader::new(file))));
        }
        if magic.starts_with(jfr::MAGIC) {
            return read_jfr(file, reading);
        }
    }
    from_stream(Box::new(file), reading)
}
