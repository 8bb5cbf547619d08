//! The second half of reading: from samples and facts to a profile, one chunk at a time.

use std::io::{Read, Seek};
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use indexmap::IndexSet;
use rustc_hash::FxHashMap;

use super::chunk::Chunk;
use super::constants::Constants;
use super::decode::{Damage, Decoded, Fact, Identity, Sample, decode};
use super::events::Sampled;
use crate::core::advice::{Advice, refuse};
use crate::core::format;
use crate::core::model::Pid;
use crate::core::profile::{Frame, FrameId, Key, Kind, Metric, Owner, OwnerId, Pause, Profile, Span, Timeline};
use crate::core::runtime::LOCK_WAITS;

/// A small file can name a deep stack for many threads.
const MAX_FRAMES: usize = 1 << 30;
const MAX_TIME: i64 = format::MAX_TIME as i64;
/// Batches that may wait between the halves. With a chunk among them, the next one's constants are read meanwhile.
const QUEUE: usize = 8;
/// async-profiler's, in nanoseconds.
const USUAL_WALL_INTERVAL: u64 = 50_000_000;
const USUAL_CPU_INTERVAL: u64 = 10_000_000;

/// What the samples of one of our types count, and what each weighs.
struct Measure {
    metric: Metric,
    weight: u64,
}

/// async-profiler's settings and ours. They stand before the samples that they apply to.
#[derive(Default)]
struct Settings {
    event: Option<String>,
    interval: Option<u64>,
    wall_interval: Option<u64>,
    measures: FxHashMap<u64, Measure>,
    processes: FxHashMap<u64, (String, Pid)>,
}

#[derive(Clone, Copy)]
struct Row {
    index: u32,
    factor: u64,
}

struct Reader {
    profile: Profile,
    total: bool,
    /// By metric, the kind of event that it first came from.
    origins: Vec<Sampled>,
    pids: IndexSet<Pid>,
    /// Since the epoch: that of the first chunk.
    start: Option<Duration>,
    /// Microseconds from there to the end of the last chunk.
    extent: i64,
    frames_left: usize,
    /// Nanoseconds that have not made up a microsecond yet.
    remainder: u64,
    without_stack: u64,
}

struct Pass<'a> {
    reader: &'a mut Reader,
    chunk: Chunk,
    constants: Box<Constants>,
    is_whole: bool,
    /// Microseconds from the profile's start to the chunk's.
    offset: i64,
    settings: Settings,
    /// `None` for samples whose stack is lost.
    rows: FxHashMap<Identity, Option<Row>>,
    owners: FxHashMap<u64, OwnerId>,
    frames: Vec<FrameId>,
}

impl Pass<'_> {
    fn micros(&self, ticks: u64) -> i64 {
        self.offset.saturating_add(self.chunk.micros_at(ticks)).clamp(-MAX_TIME, MAX_TIME)
    }

    fn measure(&self, identity: Identity) -> Measure {
        let Settings { event, interval, wall_interval, measures, .. } = &self.settings;
        if let Some(Measure { metric, weight }) = measures.get(&identity.measure) {
            return Measure { metric: metric.clone(), weight: *weight };
        }
        // Before version 3, async-profiler's states do not tell its two clocks apart.
        let is_wall = identity.sampled == Sampled::Execution && event.as_deref() == Some("wall");
        let sampled = if is_wall { Sampled::Wall } else { identity.sampled };
        let usual = sampled.metric();
        let metric = match (sampled, event.as_deref()) {
            (Sampled::Execution, Some("cpu" | "itimer" | "ctimer" | "cpu-clock")) => {
                Metric { period: Some(interval.unwrap_or(USUAL_CPU_INTERVAL)), ..usual }
            }
            (Sampled::Execution, Some(event)) => Metric::new(event, "samples"),
            (Sampled::Wall, _) if self.reader.total => {
                let own = interval.filter(|_| event.as_deref() == Some("wall"));
                let weight = wall_interval.or(own).unwrap_or(USUAL_WALL_INTERVAL) / 1000;
                return Measure { metric: Metric::new("wall", "microseconds"), weight };
            }
            (Sampled::Park, _) if self.is_wait_for_lock() => Sampled::Monitor.metric(),
            _ => usual,
        };
        Measure { metric, weight: 1 }
    }

    /// async-profiler records only such parks, and the JDK those of idle pools too.
    fn is_wait_for_lock(&self) -> bool {
        let mut frames = self.frames.iter().rev().map(|frame| &self.reader.profile.frames[*frame as usize]);
        self.constants.has_native_frames || LOCK_WAITS.awaited(&mut frames).is_some()
    }

    #[inline(never)]
    fn new_row(&mut self, identity: Identity) -> Result<Option<Row>> {
        let profile = &mut self.reader.profile;
        let has_stack = self.constants.frames(identity.stack, profile, &mut self.frames).is_some();
        if !has_stack {
            if !self.is_whole && identity.stack != 0 {
                return Ok(None);
            }
            self.frames.clear();
        }
        // What the `java` program allocates before `main` has an empty stack, and is shown by its class alone.
        let class = self.constants.class(identity.class);
        if !has_stack || self.frames.is_empty() && class.is_none() {
            self.frames.push(profile.frame(Frame::new(Frame::UNKNOWN, Kind::Native)));
        }
        let Measure { metric, weight } = self.measure(identity);
        let Reader { profile, origins, frames_left, .. } = &mut *self.reader;
        self.frames.extend(class.map(|class| profile.frame(class)));
        *frames_left = frames_left.saturating_sub(self.frames.len());
        if *frames_left == 0 || profile.metrics.len() >= Profile::MAX_METRICS {
            let most = Profile::MAX_METRICS;
            refuse!(
                "it has over {MAX_FRAMES} frames in its chunks' distinct stacks, or over {most} events",
                "split it with `jfr disassemble`"
            );
        }
        let owner = *self.owners.entry(identity.thread).or_insert_with(|| {
            let (process, pid) = self.settings.processes.get(&identity.thread).cloned().unwrap_or(("java".into(), 0));
            profile.owner(Owner { process, pid, ..self.constants.owner(identity.thread) })
        });
        let metric = profile.metric(metric);
        origins.resize(profile.metrics.len(), identity.sampled);
        Ok(Some(Row { index: profile.add_lasting(metric, owner, &self.frames, 0, None), factor: weight }))
    }

    #[inline(always)]
    fn sample(&mut self, Sample { identity, ticks, duration, weight }: Sample) -> Result<()> {
        let row = match self.rows.get(&identity) {
            Some(row) => *row,
            None => {
                let row = self.new_row(identity)?;
                *self.rows.entry(identity).or_insert(row)
            }
        };
        let Some(Row { index, factor }) = row else {
            self.reader.without_stack += 1;
            return Ok(());
        };
        let nanos = if duration > 0 { self.chunk.nanos(duration) } else { 0 };
        let weight = if identity.sampled.weighs_its_duration() {
            let all = nanos.saturating_add(self.reader.remainder);
            self.reader.remainder = all % 1000;
            all / 1000
        } else {
            weight.saturating_mul(factor)
        };
        let start = self.micros(ticks);
        let end = start.saturating_add_unsigned(nanos / 1000).clamp(0, MAX_TIME);
        let Reader { profile, extent, .. } = &mut *self.reader;
        if !self.chunk.is_whole {
            *extent = end.max(*extent);
        }
        let time = start.max(0) as u64;
        profile.add_to_row(Span { time, row: index, length: end as u64 - time, weight });
        Ok(())
    }

    fn fact(&mut self, fact: Fact) {
        let text = |text| self.constants.text(&text).unwrap_or_default().to_owned();
        match fact {
            Fact::Setting { name, value } => {
                let value = text(value);
                let nanos = value.parse().ok().filter(|nanos| *nanos > 0);
                match text(name).as_str() {
                    "event" if !value.is_empty() => self.settings.event = Some(value),
                    "interval" => self.settings.interval = nanos,
                    "wall" => self.settings.wall_interval = nanos,
                    _ => {}
                }
            }
            Fact::Pause { start, duration, name } => {
                let (start, length) = (self.micros(start), (self.chunk.nanos(duration) / 1000).min(MAX_TIME as u64));
                let pause = Pause { start, length, kind: text(name), is_collection: true, ..Pause::default() };
                if let Some(timeline) = &mut self.reader.profile.timeline {
                    timeline.add_pause(pause);
                }
            }
            Fact::Process { pid } => self.reader.pids.extend(Pid::try_from(pid)),
            Fact::Measure { id, weight, period, name, unit } => {
                let metric = Metric { period: (period > 0).then_some(period), ..Metric::new(&text(name), &text(unit)) };
                self.settings.measures.insert(id, Measure { metric, weight });
            }
            Fact::Thread { key, pid, process } => {
                self.settings.processes.insert(key, (text(process), pid as Pid));
            }
        }
    }

    /// Returns what starts the next chunk.
    fn run(mut self, queue: &Receiver<Decoded>) -> Result<Option<Decoded>> {
        for decoded in queue {
            match decoded {
                Decoded::Samples(samples) => samples.into_iter().try_for_each(|sample| self.sample(sample))?,
                Decoded::Fact(fact) => self.fact(fact),
                next @ Decoded::Chunk { .. } => return Ok(Some(next)),
            }
        }
        Ok(None)
    }
}

impl Reader {
    fn run(&mut self, queue: Receiver<Decoded>) -> Result<()> {
        let mut next = queue.recv().ok();
        while let Some(Decoded::Chunk { chunk, constants, is_whole }) = next {
            let first = *self.start.get_or_insert(chunk.start);
            // Recordings that were joined out of order have no one start to count from.
            self.profile.timeline.take_if(|_| chunk.start < first);
            let micros = |time: Duration| time.as_micros().min(MAX_TIME as u128) as i64;
            let offset = micros(chunk.start.saturating_sub(first));
            self.extent = self.extent.max(offset + micros(chunk.duration));
            let (settings, rows, owners, frames) = Default::default();
            next = Pass { reader: self, chunk, constants, is_whole, offset, settings, rows, owners, frames }
                .run(&queue)?;
        }
        Ok(())
    }

    fn finish(self) -> Profile {
        let mut profile = self.profile;
        profile.start = self.start.map(|start| UNIX_EPOCH + start);
        profile.duration = Duration::from_micros(self.extent as u64);
        if !profile.metrics.iter().any(|metric| metric.name == "alloc")
            && let Some(only) = profile.metrics.iter_mut().find(|metric| metric.name == "alloc-sample")
        {
            only.name = "alloc".into();
        }
        let mut order: Vec<usize> = (0..profile.metrics.len()).collect();
        order.sort_by_key(|metric| self.origins[*metric]);
        let mut places = vec![0; order.len()];
        for (metric, place) in order.iter().zip(0..) {
            places[*metric] = place;
        }
        profile.metrics = order.iter().map(|metric| profile.metrics[*metric].clone()).collect();
        let rows = std::mem::take(&mut profile.weights).into_iter();
        profile.weights =
            rows.map(|(key, weight)| (Key { metric: places[usize::from(key.metric)], ..key }, weight)).collect();
        if self.pids.len() == 1 && profile.owners.iter().all(|owner| owner.pid == 0) {
            let pid = self.pids[0];
            profile.owners = profile.owners.into_iter().map(|owner| Owner { pid, ..owner }).collect();
            for pause in profile.timeline.iter_mut().flat_map(|timeline| &mut timeline.pauses) {
                pause.pid = pid;
            }
        }
        profile
    }
}

/// With `total`, samples of the wall clock weigh their intervals.
pub fn read(source: impl Read + Seek + Send, name: &str, total: bool, warnings: &mut Vec<Advice>) -> Result<Profile> {
    let mut reader = Reader {
        profile: Profile { timeline: Some(Timeline::default()), ..Profile::default() },
        total,
        origins: Vec::new(),
        pids: IndexSet::new(),
        start: None,
        extent: 0,
        frames_left: MAX_FRAMES,
        remainder: 0,
        without_stack: 0,
    };
    let (sender, queue) = sync_channel(QUEUE);
    let Damage { chunks, damaged_chunks: damaged, unread_bytes: unread } = std::thread::scope(|scope| {
        let decoder = std::thread::Builder::new().name("jfr".into()).spawn_scoped(scope, || decode(source, sender))?;
        reader.run(queue)?;
        decoder.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })?;
    let lost = reader.without_stack;
    if damaged == 0 && unread == 0 {
        return Ok(reader.finish());
    }
    if reader.profile.weights.is_empty() {
        refuse!(
            "it is a JFR file that is damaged, or was cut off before any stack was written",
            "stop the recording before you copy it; stacks are written at the end of each chunk, so `chunktime` bounds the loss"
        );
    }
    let loss = format!(
        "{damaged} of its {chunks} chunks are cut off or damaged; {lost} samples with no stack and {unread} bytes are left out"
    );
    warnings.push(Advice::fact(format!("{name}: {loss}")));
    reader.profile.comments.push(loss);
    Ok(reader.finish())
}
