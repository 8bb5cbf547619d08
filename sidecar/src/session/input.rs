//! Reads a profile from a file of any format. A `perf.data` holds raw samples, which go through the pipeline.

use std::io::{Read, Seek};
use std::path::Path;

use anyhow::{Context, Result};

use crate::core::advice::Advice;
use crate::core::format::input::{self, Content, Input, Reading};
use crate::core::model::Timestamp;
use crate::core::pipeline::{Circumstances, Detail, Pipeline, Routes, World};
use crate::core::process::{RecordedMachine, raise_descriptor_limit};
use crate::core::profile::{Metric, Profile};
use crate::core::source::perf_data::{self, Next, PerfData, RecordedKernel, Weighing};
use crate::core::source::{Event, Mark};
use crate::core::symbol::{Kernel, KernelNames};

pub const NO_SAMPLES: &str = "has no samples";

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Whether perf's samples weigh their periods.
    pub total: bool,
    /// The states of the threads to take from thread dumps, or none for all.
    pub states: Vec<String>,
    pub detail: Detail,
}

impl Settings {
    fn reading<'a>(&'a self, name: &'a str) -> Reading<'a> {
        let root = self.detail.search.symfs.as_deref().unwrap_or(Path::new("/"));
        Reading {
            name,
            total: self.total,
            states: &self.states,
            source_maps: self.detail.preferences.source_maps.then_some(root),
        }
    }
}

pub enum Outcome {
    Read(Box<Input>),
    /// All that is wrong with the file is that it has nothing in it, as an idle window's has not.
    Empty(anyhow::Error),
}

impl Outcome {
    pub fn or_error(self) -> Result<Input> {
        match self {
            Self::Read(input) => Ok(*input),
            Self::Empty(error) => Err(error),
        }
    }
}

fn kernel_names(recorded: &RecordedKernel) -> KernelNames {
    if !recorded.is_running() {
        return KernelNames::none();
    }
    let kernel = Kernel::running();
    let slide = match &recorded.anchor {
        Some((symbol, then @ 1..)) => kernel.address_of(symbol).map_or(0, |now| now.wrapping_sub(*then)),
        _ => 0,
    };
    KernelNames::known(kernel, slide)
}

fn replay(source: impl Read + Seek, settings: &Settings) -> Result<Input> {
    raise_descriptor_limit();
    let weighing = if settings.total { Weighing::ByPeriod } else { Weighing::OneEach };
    let mut file = PerfData::open(source, weighing, Profile::MAX_METRICS)?;
    // The profile starts with the first sample, and only by then is it known where the kernel was.
    let mut first_events = Vec::new();
    let start = loop {
        let timed = match file.next_event()? {
            Next::Event(timed) => timed,
            Next::End => return Ok(Input { profile: Profile::default(), is_folded: false, warnings: Vec::new() }),
            Next::Damaged(cause) => return Err(perf_data::damaged(cause)),
        };
        let (time, is_sample) = (timed.time, matches!(timed.event, Event::Sample(_)));
        first_events.push(timed);
        if is_sample {
            break time;
        }
    };
    let metrics = file.events.iter().map(|event| Metric::of_perf(&event.name, settings.total)).collect();
    let world = World::of(RecordedMachine::new(file.build_ids()), kernel_names(&file.kernel()));
    let mut pipeline = Pipeline::new(Routes::direct(metrics), settings.detail.clone(), world, start);
    let mut end = Timestamp::BOOT;
    for timed in first_events {
        end = end.max(timed.time);
        pipeline.take(timed);
    }
    let mut warnings = Vec::new();
    loop {
        match file.next_event()? {
            Next::Event(timed) => {
                let time = timed.time;
                end = end.max(time);
                pipeline.take(timed);
                pipeline.end_batch(time);
            }
            Next::End => break,
            Next::Damaged(cause) => {
                warnings.push(Advice::fact(format!("only the start of a damaged perf.data was read: {cause}")));
                break;
            }
        }
    }
    let (profile, summary) = pipeline.cut(end, Mark::End, Circumstances::default());
    warnings.extend(summary.causes());
    Ok(Input { profile: Profile { start: None, ..profile }, is_folded: false, warnings })
}

fn finish(content: Content, settings: &Settings) -> Result<Outcome> {
    Ok(match content {
        Content::Profile(input) => Outcome::Read(input),
        Content::PerfData(source) => Outcome::Read(Box::new(replay(source, settings)?)),
        Content::Blank(advice) => Outcome::Empty(advice.into()),
    })
}

/// `name` is for warnings.
pub fn read_from(source: Box<dyn Read + '_>, name: &str, settings: &Settings) -> Result<Outcome> {
    finish(input::from_stream(source, &settings.reading(name))?, settings)
}

/// `-` is stdin.
pub fn read(path: &Path, settings: &Settings) -> Result<Outcome> {
    let is_stdin = path == Path::new("-");
    let name = if is_stdin { "stdin".into() } else { path.display().to_string() };
    let reading = settings.reading(&name);
    let content = match is_stdin {
        true => input::from_stream(Box::new(std::io::stdin().lock()), &reading),
        false => input::from_file(path, &reading),
    };
    let context = format!("cannot read {name}");
    let input = match content.and_then(|content| finish(content, settings)).context(context.clone())? {
        Outcome::Read(input) => input,
        Outcome::Empty(error) => return Ok(Outcome::Empty(error.context(context))),
    };
    let profile = &input.profile;
    if profile.metrics.is_empty() || profile.weights.is_empty() && profile.start.is_none() {
        let cure = if settings.states.is_empty() {
            "record for longer, or while the program is busy"
        } else {
            "no thread is in the states of --state"
        };
        return Ok(Outcome::Empty(Advice::new(format!("{name} {NO_SAMPLES}"), cure).into()));
    }
    Ok(Outcome::Read(input))
}
