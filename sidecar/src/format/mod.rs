//! The files that a profile is read from and written to, one module for each.

mod amounts;
pub mod annotation;
mod devtools;
mod encoding;
pub mod firefox;
pub mod folded;
pub mod html;
pub mod input;
mod jfr;
mod json;
pub mod jstack;
mod lines;
pub mod output;
pub mod perf_script;
pub mod pprof;
pub mod report;
mod samples;
pub mod sources;
mod speedscope;
mod stack_maps;
pub mod svg;

use std::io::{self, Write};

use crate::core::profile::{Graph, Profile, View};

/// No reader takes a deeper stack.
pub const MAX_DEPTH: usize = 100_000;
/// In all of a profile's distinct stacks. A small file can name a deep one many times over.
const MAX_FRAMES: usize = 1 << 28;
/// No reader takes a later time. Microseconds, and about nine years.
const MAX_TIME: u64 = 1 << 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Folded,
    Svg,
    Html,
    Pprof,
    Firefox,
    Report,
    Jfr,
    CpuProfile,
    Speedscope,
}

/// How a profile is shown, in any format.
#[derive(Clone, Debug, Default)]
pub struct Style {
    pub view: View,
    pub title: Option<String>,
    /// Frames with less than this percentage of the whole are left out.
    pub min_width: Option<f64>,
}

impl Style {
    /// For a profile that has been narrowed already.
    pub fn unfiltered(&self) -> Self {
        Self { view: View { include: Vec::new(), exclude: Vec::new(), ..self.view.clone() }, ..self.clone() }
    }

    fn title(&self, profile: &Profile, metric: Option<u16>) -> String {
        let metrics = profile.chosen_metrics(metric);
        let names: Vec<&str> =
            metrics.map(|(metric, _)| metric.name.as_str()).filter(|name| *name != "samples").collect();
        self.title.clone().unwrap_or_else(|| {
            if names.is_empty() { "Profile".into() } else { format!("Profile of {}", names.join(", ")) }
        })
    }
}

impl Format {
    /// The first that fits counts.
    pub const EXTENSIONS: [(&str, Self); 11] = [
        (".folded", Self::Folded),
        (".collapsed", Self::Folded),
        (".svg", Self::Svg),
        (".html", Self::Html),
        (".pb.gz", Self::Pprof),
        (".pprof", Self::Pprof),
        (".jfr", Self::Jfr),
        (".cpuprofile", Self::CpuProfile),
        (".speedscope.json", Self::Speedscope),
        (".json", Self::Firefox),
        (".txt", Self::Report),
    ];

    pub fn holds_several_events(self) -> bool {
        matches!(self, Self::Html | Self::Pprof | Self::Report | Self::Jfr | Self::Speedscope)
    }

    pub fn keeps_lines(self) -> bool {
        matches!(self, Self::Pprof | Self::Jfr)
    }

    pub fn shows_threads(self) -> bool {
        !matches!(self, Self::Folded | Self::Svg)
    }

    pub fn shows_time(self) -> bool {
        !matches!(self, Self::Folded | Self::Svg | Self::Report)
    }

    /// With no `metric` it writes all, or the first if it holds only one.
    pub fn write(self, profile: &Profile, metric: Option<u16>, style: &Style, out: &mut dyn Write) -> io::Result<()> {
        let narrows_itself = matches!(self, Self::Svg | Self::Html | Self::Report);
        let min_share = if narrows_itself { 0.0 } else { style.min_width.unwrap_or(0.0) / 100.0 };
        let narrowed = (min_share > 0.0).then(|| profile.narrowed(&style.view, min_share));
        let filtered = style.unfiltered();
        let (profile, style) = narrowed.as_ref().map_or((profile, style), |narrowed| (narrowed, &filtered));
        let one = metric.unwrap_or(0);
        match self {
            Self::Folded => folded::write(&Graph::new(profile, one, &style.view), out),
            Self::Svg => svg::write(profile, one, style, out),
            Self::Html => html::write(profile, metric, None, style, out),
            Self::Pprof => pprof::write(profile, metric, style, out),
            Self::Firefox => firefox::write(profile, one, style, out),
            Self::Jfr => jfr::write(profile, metric, style, out),
            Self::CpuProfile => devtools::write(profile, one, style, out),
            Self::Speedscope => speedscope::write(profile, metric, style, out),
            Self::Report => report::write(profile, metric, style, &report::Layout::default(), out),
        }
    }
}
