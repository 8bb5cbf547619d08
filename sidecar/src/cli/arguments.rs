//! The flags and values that several commands share.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use regex::Regex;

use crate::core::advice::refuse;
use crate::core::format::Style;
use crate::core::model::Preferences;
use crate::core::pipeline::Detail;
use crate::core::profile::View;
use crate::core::runtime::{Settings, hotspot};
use crate::core::session::Target;
use crate::core::symbol::SearchPaths;

fn number_and_unit(text: &str) -> Option<(f64, String)> {
    let (number, unit) = text
        .trim()
        .split_at(text.trim().find(|c: char| c.is_ascii_alphabetic() || c == 'µ').unwrap_or(text.trim().len()));
    Some((number.trim().parse().ok().filter(|number: &f64| *number > 0.0)?, unit.to_ascii_lowercase()))
}

fn seconds_in(unit: &str) -> Option<f64> {
    [
        ("ns", 1e-9),
        ("us", 1e-6),
        ("µs", 1e-6),
        ("ms", 1e-3),
        ("s", 1.0),
        ("m", 60.0),
        ("min", 60.0),
        ("h", 3600.0),
        ("d", 86400.0),
    ]
    .into_iter()
    .find_map(|(name, seconds)| (name == unit).then_some(seconds))
}

/// A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let seconds = number_and_unit(text)
        .and_then(|(number, unit)| Some(number * if unit.is_empty() { 1.0 } else { seconds_in(&unit)? }));
    let duration =
        seconds.filter(|seconds| *seconds < 1e9).map(Duration::from_secs_f64).filter(|duration| !duration.is_zero());
    duration.ok_or("expected a time above 0, such as 30, 1.5s, 250ms, 10m or 2h".into())
}

/// A count, a size, or a time as nanoseconds.
pub fn period(text: &str) -> Result<u64, String> {
    let factor = |unit: &str| match unit.trim_end_matches('b') {
        "" => Some(1.0),
        "k" => Some(1024.0),
        "m" => Some(1024.0 * 1024.0),
        "g" => Some(1024.0 * 1024.0 * 1024.0),
        unit => seconds_in(unit).map(|seconds| seconds * 1e9),
    };
    let period = number_and_unit(text).and_then(|(number, unit)| Some((number * factor(&unit)?).round() as u64));
    period.filter(|period| *period > 0).ok_or("expected a number above 0, such as 1000, 512k or 10ms".into())
}

pub fn percent(text: &str) -> Result<f64, String> {
    text.trim_end_matches('%')
        .parse()
        .ok()
        .filter(|percent| (0.0..=100.0).contains(percent))
        .ok_or("expected a percentage from 0 to 100".into())
}

#[derive(clap::Args)]
#[command(next_help_heading = "What to profile")]
#[group(required = true, multiple = false)]
pub struct Targets {
    /// Running processes: pids, or names that match one process each
    #[arg(short, long, value_name = "PID[,PID]", value_delimiter = ',')]
    pid: Vec<String>,
    /// Every process on the machine
    #[arg(short, long, alias = "all-cpus")]
    all: bool,
    /// Every process in a cgroup and below it
    #[arg(short = 'G', long, value_name = "DIR")]
    cgroup: Option<PathBuf>,
    /// A command to run, with all that it starts
    #[arg(trailing_var_arg = true)]
    command: Vec<std::ffi::OsString>,
}

impl Targets {
    pub fn target(&self) -> Target {
        match &self.cgroup {
            Some(dir) => Target::Cgroup(dir.clone()),
            None if self.all => Target::All,
            None if self.pid.is_empty() => Target::Command(self.command.clone()),
            None => Target::Processes(self.pid.iter().map(|word| word.trim().to_owned()).collect()),
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "How to show it")]
pub struct Showing {
    /// Tell threads apart
    #[arg(long)]
    threads: bool,
    /// Tell interpreted _[0], baseline _[1], optimised _[j] and inlined _[i] frames apart
    #[arg(long)]
    tiers: bool,
    /// Tell source lines apart
    #[arg(long)]
    lines: bool,
    /// Keep only stacks with a frame that matches (repeatable)
    #[arg(long, value_name = "REGEX", value_parser = Regex::new)]
    include: Vec<Regex>,
    /// Drop stacks with a frame that matches (repeatable)
    #[arg(long, value_name = "REGEX", value_parser = Regex::new)]
    exclude: Vec<Regex>,
    /// Merge stacks from their leaves
    #[arg(long)]
    reverse: bool,
    /// The heading of a graph or report
    #[arg(long, value_name = "TEXT")]
    title: Option<String>,
    /// Leave out frames with less than this percentage of the whole
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    min_width: Option<f64>,
}

impl Showing {
    pub fn style(&self) -> Style {
        let Self { threads, tiers, lines, reverse, .. } = *self;
        let view =
            View { threads, tiers, lines, reverse, include: self.include.clone(), exclude: self.exclude.clone() };
        Style { view, title: self.title.clone(), min_width: self.min_width }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Names")]
pub struct Naming {
    /// Look for the target's files below this directory too
    #[arg(long, value_name = "DIR")]
    symfs: Option<PathBuf>,
    /// Look for separate debug files here too, by build id or by name (repeatable)
    #[arg(long, value_name = "DIR", alias = "buildid-dir")]
    debug_dir: Vec<PathBuf>,
    /// Show JavaScript as it runs, and not as its source maps name it
    #[arg(long)]
    no_source_maps: bool,
    /// Name Java methods with the types of their parameters, which tells overloads apart
    #[arg(long)]
    signatures: bool,
}

impl Naming {
    pub fn apply(&self, settings: &mut Settings) {
        settings.change(|java: &mut hotspot::Settings| java.signatures = self.signatures);
    }

    pub fn detail(&self, lines: bool) -> Result<Detail> {
        if let Some(dir) = self.symfs.iter().chain(&self.debug_dir).find(|dir| !dir.is_dir()).map(|dir| dir.display()) {
            refuse!("{dir} is not a directory", "--symfs and --debug-dir take directories");
        }
        Ok(Detail {
            preferences: Preferences { lines, source_maps: !self.no_source_maps, cross_check: false },
            search: SearchPaths { symfs: self.symfs.clone(), debug_dirs: self.debug_dir.clone() },
            threads: true,
            timeline: false,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_take_units() {
        assert_eq!(["1.5", "250ms", "2m"].map(|text| duration(text).unwrap().as_millis()), [1500, 250, 120_000]);
        assert_eq!(["7", "512k", "10ms", "2m"].map(|text| period(text).unwrap()), [7, 512 << 10, 10_000_000, 2 << 20]);
        assert!(["", "0", "-1", "5x", "nan", "inf", "1e30"].iter().all(|text| duration(text).is_err()));
    }
}
