//! Where a profile goes: a file's name with its placeholders, checked before anything starts, and written whole.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::SystemTime;

use anyhow::{Context, Result};
use regex::{Captures, Regex};

use super::Format;
use crate::core::advice::{Advice, refuse};
use crate::core::profile::Metric;

static PLACEHOLDER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"%(?:n\{(\d+)\}|\{(\w+)\}|[tpne%])").expect("it is constant"));

/// What the placeholders stand for.
#[derive(Clone, Copy)]
pub struct Occasion {
    pub start: SystemTime,
    pub pid: i32,
    pub number: u64,
}

#[derive(Clone, Debug)]
pub struct Output {
    template: String,
    pub format: Format,
}

/// When clocks are set back an hour comes twice, and its second files must not replace its first.
fn stamp(time: &jiff::Zoned) -> String {
    let is_repeated = time.time_zone().to_ambiguous_zoned(time.datetime()).earlier().is_ok_and(|first| first < *time);
    format!("{}{}", time.strftime("%Y%m%d-%H%M%S"), if is_repeated { "b" } else { "" })
}

pub fn is_stdout(path: &Path) -> bool {
    path == Path::new("-")
}

fn directory(path: &Path) -> &Path {
    path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// A device, a pipe or one of our own descriptors is written to as it is. Anything else is replaced, links too.
fn is_stream(path: &Path) -> bool {
    let is_own_pipe = |facts: fs::Metadata| {
        std::os::unix::fs::FileTypeExt::is_fifo(&facts.file_type()) && facts.uid() == nix::unistd::geteuid().as_raw()
    };
    path.starts_with("/dev") && !path.starts_with("/dev/shm")
        || path.starts_with("/proc/self/fd")
        || fs::symlink_metadata(path).is_ok_and(is_own_pipe)
}

fn temporary(path: &Path) -> io::Result<tempfile::NamedTempFile> {
    let mode =
        fs::symlink_metadata(path).ok().filter(fs::Metadata::is_file).map_or(0o666, |facts| facts.mode() & 0o777);
    let made = tempfile::Builder::new()
        .prefix(".stackweave-")
        .permissions(Permissions::from_mode(mode))
        .tempfile_in(directory(path));
    // The crate's error names the temporary file, which would only confuse.
    made.map_err(|error| io::Error::new(error.kind(), error.to_string().split(" at path").next().unwrap_or_default()))
}

/// Tells whether a file could be written there.
pub fn check(path: &Path) -> Result<()> {
    let shown = path.display();
    if path.is_dir() {
        refuse!("cannot write {shown}: it is a directory", "give a file's name");
    }
    if !is_stdout(path) && !is_stream(path) {
        let cure =
            format!("check that the directory {} exists, and that you may write to it", directory(path).display());
        temporary(path).map_err(|error| Advice::new(format!("cannot write {shown}: {error}"), cure))?;
    }
    Ok(())
}

/// A file appears whole or not at all.
pub fn write(path: &Path, content: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let fill = |out: &mut dyn Write| {
        let mut out = BufWriter::with_capacity(1 << 16, out);
        content(&mut out).and_then(|()| out.flush())
    };
    let outcome = if is_stdout(path) {
        // A reader that has seen enough, such as `head`, is no failure.
        fill(&mut io::stdout().lock())
            .or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })
    } else if is_stream(path) {
        File::options().append(true).open(path).and_then(|mut file| fill(&mut file))
    } else {
        temporary(path).and_then(|mut file| {
            fill(file.as_file_mut()).and_then(|()| file.persist(path).map(drop).map_err(|error| error.error))
        })
    };
    outcome.with_context(|| format!("cannot write {}", path.display()))
}

impl Output {
    pub(crate) fn format_of(name: &str) -> Result<Format> {
        let lowercase = name.to_ascii_lowercase();
        if let Some((_, format)) = Format::EXTENSIONS.iter().find(|(end, _)| lowercase.ends_with(end)) {
            return Ok(*format);
        }
        if name == "-" || is_stream(Path::new(name)) {
            return Ok(Format::Folded);
        }
        let known = Format::EXTENSIONS.map(|(end, _)| end).join(" ");
        refuse!("cannot tell a format from the name `{name}`", "end it in one of {known}; `-` is folded text on stdout")
    }

    /// The format goes by the extension, unless it is given.
    pub fn new(template: &str, format: Option<Format>) -> Result<Self> {
        let format = format.map_or_else(|| Self::format_of(template), Ok)?;
        let output = Self { template: template.into(), format };
        if Path::new(template).parent().is_some_and(|dir| {
            PLACEHOLDER
                .find_iter(&dir.to_string_lossy())
                .any(|found| !found.as_str().starts_with("%{") && found.as_str() != "%%")
        }) {
            refuse!("`{template}` has a placeholder in its directory", "put %t, %p, %n and %e in the file's own name");
        }
        check(&output.path(Occasion { start: SystemTime::now(), pid: 0, number: 0 }, "cpu"))?;
        Ok(output)
    }

    pub fn has(&self, placeholder: &str) -> bool {
        PLACEHOLDER.find_iter(&self.template).any(|found| found.as_str().starts_with(placeholder))
    }

    pub fn is_stream(&self) -> bool {
        is_stdout(Path::new(&self.template)) || is_stream(Path::new(&self.template))
    }

    /// With `-%n` before its extension, unless each of its files has a name of its own already.
    pub(crate) fn numbered(&self) -> Self {
        let lowercase = self.template.to_ascii_lowercase();
        let stem = Format::EXTENSIONS.iter().find_map(|(end, _)| lowercase.strip_suffix(end));
        let stem = stem
            .or(lowercase.rsplit_once('.').filter(|(_, end)| !end.contains('/')).map(|(stem, _)| stem))
            .unwrap_or(&lowercase);
        let mut numbered = self.clone();
        if !self.has("%t") && !self.has("%n") && !self.is_stream() {
            numbered.template.insert_str(stem.len(), "-%n");
        }
        numbered
    }

    pub fn template(&self) -> &str {
        &self.template
    }

    fn path(&self, occasion: Occasion, event: &str) -> PathBuf {
        let expand = |found: &Captures<'_>| match (&found[0], found.get(1), found.get(2)) {
            (_, Some(limit), _) => {
                (occasion.number % limit.as_str().parse::<u64>().unwrap_or(u64::MAX).max(1)).to_string()
            }
            (_, _, Some(variable)) => std::env::var(variable.as_str()).unwrap_or_default(),
            ("%t", ..) => jiff::Zoned::try_from(occasion.start).map(|time| stamp(&time)).unwrap_or_default(),
            ("%p", ..) => occasion.pid.to_string(),
            ("%n", ..) => occasion.number.to_string(),
            ("%e", ..) => event.replace(|c: char| c == '/' || c.is_control(), "_"),
            _ => "%".into(),
        };
        PLACEHOLDER.replace_all(&self.template, expand).into_owned().into()
    }

    /// Each file with its metric: one for each through `%e`, or else one for all.
    pub fn files(&self, occasion: Occasion, metrics: &[Metric]) -> Vec<(PathBuf, Option<u16>)> {
        match self.has("%e") {
            true => metrics
                .iter()
                .zip(0..)
                .map(|(metric, index)| (self.path(occasion, &metric.name), Some(index)))
                .collect(),
            false => vec![(self.path(occasion, ""), None)],
        }
    }

    /// The windows that are on disk, this run's and earlier ones', oldest first.
    pub fn existing(&self, event: &str) -> Vec<PathBuf> {
        let sample = self.path(Occasion { start: SystemTime::now(), pid: 0, number: 0 }, event);
        let name = Path::new(&self.template).file_name().unwrap_or_default().to_string_lossy();
        let pattern = |found: regex::Match<'_>| match &found.as_str()[..2] {
            "%t" => r"\d{8}-\d{6}b?".into(),
            "%p" | "%n" => r"\d+".into(),
            _ => regex::escape(
                &Self { template: found.as_str().into(), format: self.format }
                    .path(Occasion { start: SystemTime::now(), pid: 0, number: 0 }, event)
                    .to_string_lossy(),
            ),
        };
        let patterns = PLACEHOLDER.find_iter(&name).map(pattern).chain([String::new()]);
        let whole: String =
            PLACEHOLDER.split(&name).zip(patterns).map(|(text, pattern)| regex::escape(text) + &pattern).collect();
        let Ok(whole) = Regex::new(&format!("^{whole}$")) else { return Vec::new() };
        let entries = fs::read_dir(directory(&sample))
            .into_iter()
            .flatten()
            .flatten()
            .filter(|entry| whole.is_match(&entry.file_name().to_string_lossy()));
        let mut files: Vec<_> = entries
            .filter_map(|entry| {
                Some((entry.metadata().ok().filter(fs::Metadata::is_file)?.modified().ok()?, entry.path()))
            })
            .collect();
        files.sort();
        files.into_iter().map(|(_, path)| path).collect()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_hour_that_comes_twice_has_two_names() {
        let zone = jiff::tz::TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let stamp = |utc: &str| super::stamp(&utc.parse::<jiff::Timestamp>().unwrap().to_zoned(zone.clone()));
        let names = ["2026-10-25T00:30:00Z", "2026-10-25T01:30:00Z", "2026-10-25T02:30:00Z"].map(stamp);
        assert_eq!(names, ["20261025-023000", "20261025-023000b", "20261025-033000"]);
    }
}
