//! How `report`, `convert` and `diff` read their files: merged, and cut to an event and a period.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use super::arguments::{Naming, duration};
use crate::core::advice::{Advice, refuse};
use crate::core::format::input::Input;
use crate::core::format::{Style, jstack};
use crate::core::pipeline::Detail;
use crate::core::profile::Profile;
use crate::core::runtime::matching::{Matcher, Purpose};
use crate::core::session::input::{self, Outcome};

/// As [`duration`], but it may be 0.
fn offset(text: &str) -> Result<Duration, String> {
    let is_zero = text.trim().trim_end_matches(char::is_alphabetic).parse() == Ok(0.0);
    if is_zero {
        Ok(Duration::ZERO)
    } else {
        duration(text).map_err(|_| "expected a time such as 0, 1.5s, 250ms or 2m".into())
    }
}

fn thread_state(text: &str) -> Result<String, String> {
    let state = text.trim().to_ascii_lowercase().replace('-', "_");
    jstack::STATES
        .contains(&state.as_str())
        .then_some(state)
        .ok_or_else(|| format!("expected one of {}", jstack::STATES.join(", ")))
}

#[derive(clap::Args)]
#[command(next_help_heading = "Reading")]
pub struct Reading {
    /// Of a file with several events, take this one
    #[arg(short, long, value_name = "NAME")]
    event: Option<String>,
    /// Weigh the samples of perf, .cpuprofile and JFR's wall clock by their periods, and not one each
    #[arg(long)]
    total: bool,
    /// From thread dumps, take only threads in these states, such as runnable,blocked
    #[arg(long, value_name = "STATE", value_delimiter = ',', value_parser = thread_state)]
    state: Vec<String>,
    /// Take only what came so long after the profile's start, or later
    #[arg(long, value_name = "TIME", value_parser = offset)]
    from: Option<Duration>,
    /// Take only what came before this time since its start
    #[arg(long, value_name = "TIME", value_parser = offset)]
    to: Option<Duration>,
    #[command(flatten)]
    naming: Naming,
}

fn other_rate(all: &Profile, next: &Profile) -> Option<Advice> {
    let pairs = all.metrics.iter().flat_map(|ours| next.metrics.iter().map(move |theirs| (ours, theirs)));
    let mut periods =
        pairs.filter(|(ours, theirs)| ours.is_like(theirs)).filter_map(|(ours, theirs)| ours.period.zip(theirs.period));
    let (ours, theirs) = periods.find(|(ours, theirs)| ours.abs_diff(*theirs) > ours / 50)?;
    Some(Advice::new(
        format!(
            "profiles with a sample every {ours} ns and every {theirs} ns are merged, and each sample counts the same"
        ),
        "merge recordings of one rate, or compare them with `diff`",
    ))
}

impl Reading {
    /// Merges the files. Folded text is spelt already, so its tiers are kept through `style`.
    pub fn read(&self, paths: &[impl AsRef<Path>], style: &mut Style) -> Result<Profile> {
        let settings = input::Settings {
            total: self.total,
            states: self.state.clone(),
            detail: Detail { timeline: true, ..self.naming.detail(true)? },
        };
        let (mut all, mut empty, mut has_warned) = (None::<Profile>, Vec::new(), false);
        let mut matcher = Matcher::default();
        for path in paths {
            // An idle window of a continuous recording is no reason to refuse the others.
            let input = match input::read(path.as_ref(), &settings)? {
                Outcome::Read(input) => *input,
                Outcome::Empty(error) => {
                    empty.push(error);
                    continue;
                }
            };
            style.view.tiers |= input.has_spelt_tiers();
            let Input { mut profile, warnings, .. } = input;
            if paths.len() > 1 {
                matcher.add(&profile);
            }
            if !has_warned && let Some(note) = all.as_ref().and_then(|all| other_rate(all, &profile)) {
                note.print("warning");
                has_warned = true;
            }
            for warning in &warnings {
                warning.print("warning");
            }
            match &mut all {
                Some(all) => {
                    all.scale_alike(&mut profile);
                    all.merge(&profile).map_err(anyhow::Error::msg)?;
                }
                None => all = Some(profile),
            }
        }
        if all.is_none() && !empty.is_empty() {
            return Err(empty.swap_remove(0));
        }
        for error in &empty {
            Advice::fact(format!("{error:#}, and is left out")).print("warning");
        }
        let profile = self.cut(matcher.renaming(Purpose::Merge).apply(all.unwrap_or_default()), paths)?;
        if let Some(note) = style.view.note_on_filters(&profile) {
            note.print("warning");
        }
        Ok(profile)
    }

    /// To the period of `--from` and `--to`.
    fn cut(&self, whole: Profile, paths: &[impl AsRef<Path>]) -> Result<Profile> {
        if self.from.is_none() && self.to.is_none() {
            return Ok(whole);
        }
        let (from, to, extent) = (self.from.unwrap_or_default(), self.to.unwrap_or(Duration::MAX), whole.extent());
        if to <= from {
            refuse!("--to {to:?} is not after --from {from:?}", "both count from the profile's start");
        }
        let name = if let [only] = paths { only.as_ref().display().to_string() } else { "the merged profile".into() };
        let Some(mut part) = whole.between(from..to) else {
            let merged = if paths.len() > 1 { "; in a merge, each file must be such a .pb.gz" } else { "" };
            refuse!(
                "{name} has no times, so --from and --to cannot choose from it",
                "a .pb.gz of a recording has them, as do perf.data and perf script's text{merged}"
            )
        };
        if from >= extent {
            refuse!(
                "--from {from:?} is outside {name}, which lasts {extent:.3?}",
                "give a time since its start, below that"
            );
        }
        part.comments.insert(0, format!("from {:.3}s to {:.3?} of {extent:.3?}", from.as_secs_f64(), to.min(extent)));
        Ok(part)
    }

    /// The metric of `--event`, if that was given.
    pub fn metric(&self, profile: &Profile) -> Result<Option<u16>> {
        let Some(event) = &self.event else { return Ok(None) };
        let names: Vec<&str> = profile.metrics.iter().map(|metric| metric.name.as_str()).collect();
        let with_modifiers = || names.iter().position(|name| name.split([':', '/']).next() == Some(event));
        match names.iter().position(|name| name == event).or_else(with_modifiers) {
            Some(index) => Ok(Some(index as u16)),
            None => {
                let names = names.join(", ");
                refuse!("the profile has no event `{event}`", "it has: {names}")
            }
        }
    }
}
