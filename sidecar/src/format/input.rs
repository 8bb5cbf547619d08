//! Opens a profile of any format, and recognises it by its content.

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read, Seek};
use std::path::Path;

use anyhow::{Context, Result};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use super::lines::Lines;
use super::{folded, jstack, perf_data, perf_script, pprof};
use crate::advice::{Advice, refuse};
use crate::profile::Profile;
use crate::record::Detail;

/// The format is told from this much.
const HEAD: u64 = 1 << 20;
const MAX_INFLATED: u64 = 1 << 30;
/// What must be held in memory whole: pprof, and perf.data from a pipe.
const MAX_BINARY: u64 = 512 << 20;
const GZIP: [u8; 2] = [0x1f, 0x8b];
const EMPTY: &str = "it is empty";
const NO_SAMPLES: &str = "has no samples";
const EXPECTED: &str = "give folded stacks (`main;work 42`), `perf script` text, perf.data, pprof or jstack dumps";

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Whether perf's samples weigh their periods.
    pub total: bool,
    /// The states of the threads to take from thread dumps, or none for all.
    pub states: Vec<String>,
    pub detail: Detail,
}

pub struct Input {
    pub profile: Profile,
    /// Whether its names are spelt already, tiers and all.
    pub is_folded: bool,
    pub warnings: Vec<Advice>,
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

/// The byte order mark of UTF-16 that has none.
fn missing_mark(head: &[u8]) -> &'static [u8] {
    let units = || head.as_chunks::<2>().0.iter().take(64);
    match [0, 1]
        .map(|half| units().filter(|unit| unit[half] == 0 && unit[1 - half] != 0).count() * 4 > units().count() * 3)
    {
        _ if head.starts_with(&[0xff, 0xfe]) || head.starts_with(&[0xfe, 0xff]) => &[],
        [false, true] => &[0xff, 0xfe],
        [true, false] => &[0xfe, 0xff],
        _ => &[],
    }
}

fn read_text(source: Source<'_>, name: &str, settings: &Settings) -> Result<Input> {
    let (head, source) =
        peek(Box::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source)))?;
    let (text, whole, mut lines) =
        (String::from_utf8_lossy(&head), BufReader::with_capacity(1 << 18, source), Lines::new(name));
    if text.trim().is_empty() && (head.len() as u64) < HEAD {
        refuse!("{EMPTY}", "{EXPECTED}");
    }
    // Python's stacks start with `<module>`.
    if ["<!", "<?", "<svg", "<html", "{\""].iter().any(|start| text.trim_start().starts_with(start))
        || text.trim_start().starts_with(['<', '{'])
            && text.lines().next().and_then(|line| folded::split(line.trim().as_bytes())).is_none()
        || memchr::memchr_iter(0, &head).count() > 8
    {
        refuse!("it is in no format that can be read", "{EXPECTED}; HTML, SVG and JSON are only written");
    }
    let is_folded = !jstack::recognises(&text) && !perf_script::recognises(&text);
    let profile = match jstack::recognises(&text) {
        _ if is_folded => folded::read(&head, whole, &mut lines)?,
        true => jstack::read(whole, &mut lines, &settings.states)?,
        false => perf_script::read(whole, &mut lines, settings.total)?,
    };
    // Prose has a line here and there that ends in a number.
    if is_folded
        && (profile.weights.is_empty() || lines.skipped > 10 * (lines.number - lines.skipped - lines.blank) + 10)
    {
        let first = lines.warnings.first().map(|warning| format!(" ({})", warning.cause)).unwrap_or_default();
        refuse!("it is in no format that can be read{first}", "{EXPECTED}");
    }
    Ok(Input { profile, is_folded, warnings: lines.warnings })
}

/// `name` is for warnings.
pub fn read_from(source: Source<'_>, name: &str, settings: &Settings) -> Result<Input> {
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
    let (is_perf_data, mark) = (head.starts_with(perf_data::MAGIC), missing_mark(&head));
    if !is_perf_data && (!mark.is_empty() || !pprof::recognises(&head)) {
        return read_text(Box::new(mark.chain(source)), name, settings);
    }
    let (mut bytes, mut warnings) = (Vec::new(), Vec::new());
    limited(source, MAX_BINARY, "for pprof, and for perf.data that is no plain file").read_to_end(&mut bytes)?;
    let profile = match is_perf_data {
        true => perf_data::read(Cursor::new(bytes), &settings.detail, settings.total, &mut warnings)?,
        false => pprof::read(&bytes, settings.total, &mut warnings)?,
    };
    Ok(Input { profile, is_folded: false, warnings })
}

/// Whether all that is wrong with a file is that it has nothing in it.
pub fn is_for_emptiness(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Advice>().is_some_and(|advice| advice.cause == EMPTY || advice.cause.ends_with(NO_SAMPLES))
}

/// `-` is stdin.
pub fn read(path: &Path, settings: &Settings) -> Result<Input> {
    let name = if path == Path::new("-") { "stdin".into() } else { path.display().to_string() };
    let open = || {
        if path == Path::new("-") {
            return read_from(Box::new(io::stdin().lock()), &name, settings);
        }
        let (mut file, mut magic, mut warnings) = (File::open(path)?, [0; 8], Vec::new());
        if file.metadata()?.is_file() {
            let is_perf_data = file.read_exact(&mut magic).is_ok() && magic == perf_data::MAGIC;
            file.rewind()?;
            if is_perf_data {
                let profile = perf_data::read(BufReader::new(file), &settings.detail, settings.total, &mut warnings)?;
                return Ok(Input { profile, is_folded: false, warnings });
            }
        }
        read_from(Box::new(file), &name, settings)
    };
    let input = open().with_context(|| format!("cannot read {name}"))?;
    if input.profile.metrics.is_empty() || input.profile.weights.is_empty() && input.profile.start.is_none() {
        let hint = if settings.states.is_empty() {
            "record for longer, or while the program is busy"
        } else {
            "no thread is in the states of --state"
        };
        refuse!("{name} {NO_SAMPLES}", "{hint}");
    }
    Ok(input)
}
