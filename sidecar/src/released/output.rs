//! `Format` with its six variants, and the `Output` that has one.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;

use crate::core::advice::refuse;
use crate::core::format::output::{self, Occasion};
use crate::core::format::{self as core, Style};
use crate::core::profile::{Metric, Profile};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Folded,
    Svg,
    Html,
    Pprof,
    Firefox,
    Report,
}

impl Format {
    pub const EXTENSIONS: [(&str, Self); 8] = [
        (".folded", Self::Folded),
        (".collapsed", Self::Folded),
        (".svg", Self::Svg),
        (".html", Self::Html),
        (".pb.gz", Self::Pprof),
        (".pprof", Self::Pprof),
        (".json", Self::Firefox),
        (".txt", Self::Report),
    ];

    fn of_core(self) -> core::Format {
        match self {
            Self::Folded => core::Format::Folded,
            Self::Svg => core::Format::Svg,
            Self::Html => core::Format::Html,
            Self::Pprof => core::Format::Pprof,
            Self::Firefox => core::Format::Firefox,
            Self::Report => core::Format::Report,
        }
    }

    pub fn holds_several_events(self) -> bool {
        self.of_core().holds_several_events()
    }

    pub fn shows_threads(self) -> bool {
        self.of_core().shows_threads()
    }

    pub fn shows_time(self) -> bool {
        self.of_core().shows_time()
    }

    /// With no `metric` it writes all, or the first if it holds only one.
    pub fn write(self, profile: &Profile, metric: Option<u16>, style: &Style, out: &mut dyn Write) -> io::Result<()> {
        self.of_core().write(profile, metric, style, out)
    }
}

#[derive(Clone, Debug)]
pub struct Output {
    inner: output::Output,
    pub format: Format,
}

impl Output {
    /// The format goes by the extension, unless it is given.
    pub fn new(template: &str, format: Option<Format>) -> Result<Self> {
        let (inner, lowercase) =
            (output::Output::new(template, format.map(Format::of_core))?, template.to_ascii_lowercase());
        let by_name = Format::EXTENSIONS.iter().find(|(end, _)| lowercase.ends_with(end)).map(|(_, format)| *format);
        match format.or(by_name).or(inner.is_stream().then_some(Format::Folded)) {
            Some(format) => Ok(Self { inner, format }),
            None => refuse!("`Format` has no variant for `{template}`", "write it with `stackweave::Profile::write`"),
        }
    }

    pub fn has(&self, placeholder: &str) -> bool {
        self.inner.has(placeholder)
    }

    pub fn is_stream(&self) -> bool {
        self.inner.is_stream()
    }

    pub fn template(&self) -> &str {
        self.inner.template()
    }

    /// Each file with its metric: one for each through `%e`, or else one for all.
    pub fn files(&self, occasion: Occasion, metrics: &[Metric]) -> Vec<(PathBuf, Option<u16>)> {
        self.inner.files(occasion, metrics)
    }

    /// The windows that are on disk, this run's and earlier ones', oldest first.
    pub fn existing(&self, event: &str) -> Vec<PathBuf> {
        self.inner.existing(event)
    }
}
