//! A profile, and its files.

use std::fmt;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use super::Error;
use crate::core::advice::refuse;
use crate::core::format::output::{self, Output};
use crate::core::format::{Format, Style};
use crate::core::model::Preferences;
use crate::core::pipeline::Detail;
use crate::core::profile::{self as core, Key, View};
use crate::core::session::input::{self, Settings};

/// Stacks with their weights, of one event or several.
#[derive(Clone)]
pub struct Profile {
    inner: core::Profile,
    /// Folded text that tells tiers apart is written back with them.
    shows_tiers: bool,
}

/// A stack of one thread, with all that it weighs in one event.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stack<'a> {
    /// Such as `cpu`.
    pub event: &'a str,
    /// What `weight` counts, such as `samples` or `bytes`.
    pub unit: &'a str,
    /// In `unit`.
    pub weight: u64,
    /// The process's name. Empty if the file does not tell it.
    pub process: &'a str,
    /// The thread's name. Empty if the file does not tell it.
    pub thread: &'a str,
    /// Root first.
    pub frames: Vec<Frame<'a>>,
}

/// A function, or a mark such as `[truncated]`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Frame<'a> {
    /// Demangled, and without a suffix such as `_[j]`. It is the target's text, and may hold control characters.
    pub name: &'a str,
    /// The path of the program or library that holds it.
    pub library: Option<&'a str>,
    /// Its source file.
    pub file: Option<&'a str>,
    /// From 1.
    pub line: Option<u32>,
}

impl<'a> Frame<'a> {
    fn of(frame: &'a core::Frame) -> Self {
        Self {
            name: &frame.name,
            library: frame.library.as_ref().map(|library| library.path.as_str()),
            file: (!frame.file.is_empty()).then_some(&frame.file),
            line: (frame.line > 0).then_some(frame.line),
        }
    }
}

impl Profile {
    pub(super) fn recorded(inner: core::Profile) -> Self {
        Self { inner, shows_tiers: false }
    }

    /// Reads any format that `stackweave convert` does, which it recognises by the content.
    ///
    /// ```
    /// # let dir = tempfile::tempdir()?;
    /// # let file = dir.path().join("app.folded");
    /// std::fs::write(&file, "main;parse 3\nmain;render 5\n")?;
    /// let profile = stackweave::Profile::read(&file)?;
    /// assert_eq!(profile.stacks().map(|stack| stack.weight).sum::<u64>(), 8);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        let preferences = Preferences { lines: true, source_maps: true, ..Preferences::default() };
        let detail = Detail { preferences, threads: true, timeline: true, ..Detail::default() };
        let outcome = input::read(path.as_ref(), &Settings { detail, ..Settings::default() });
        let input = outcome.and_then(input::Outcome::or_error).map_err(Error::of)?;
        let shows_tiers = input.has_spelt_tiers();
        let mut inner = input.profile;
        inner.comments.extend(input.warnings.iter().map(|warning| warning.render("warning")));
        Ok(Self { inner, shows_tiers })
    }

    /// Writes the format that the name ends in: `.html`, `.svg`, `.folded`, `.pb.gz`, `.jfr`, `.cpuprofile`,
    /// `.speedscope.json`, `.json` or `.txt`. The file appears whole or not at all. `.svg`, `.folded`, `.cpuprofile` and
    /// Firefox's `.json` hold only one event.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.write_file(path.as_ref()).map_err(Error::of)
    }

    fn write_file(&self, path: &Path) -> Result<()> {
        let name = path.to_string_lossy();
        let format: Format = Output::format_of(&name)?;
        if self.inner.metrics.len() > 1 && !format.holds_several_events() {
            refuse!("`{name}` can hold only one event", "write .pb.gz or .html");
        }
        let style = Style { view: View { tiers: self.shows_tiers, ..View::default() }, ..Style::default() };
        output::check(path)?;
        output::write(path, |out| format.write(&self.inner, None, &style, out))
    }

    /// In no particular order.
    pub fn stacks(&self) -> impl Iterator<Item = Stack<'_>> {
        self.inner.weights.iter().map(|(key, weight)| self.stack(key, *weight))
    }

    fn stack(&self, key: &Key, weight: u64) -> Stack<'_> {
        let metric = &self.inner.metrics[usize::from(key.metric)];
        let owner = &self.inner.owners[key.owner as usize];
        let mut ids = Vec::new();
        self.inner.stacks.read(key.stack, &mut ids);
        let frames = ids.iter().map(|id| Frame::of(&self.inner.frames[*id as usize])).collect();
        Stack {
            event: &metric.name,
            unit: metric.noun(),
            weight,
            process: &owner.process,
            thread: &owner.thread,
            frames,
        }
    }

    /// How long it was recorded for. Zero if the file does not tell.
    pub fn duration(&self) -> Duration {
        self.inner.duration
    }

    /// What was lost, truncated, unresolved or skipped, and why, as text for people.
    pub fn summary(&self) -> String {
        self.inner.comments.join("\n")
    }
}

impl fmt::Debug for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Profile").field("stacks", &self.inner.weights.len()).finish_non_exhaustive()
    }
}
