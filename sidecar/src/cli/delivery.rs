//! Takes a recording's profiles to their files and their server, and tells the user how it goes.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};
use indicatif::ProgressBar;

use super::say;
use crate::core::advice::{Advice, refuse};
use crate::core::export::Push;
use crate::core::format::output::{self, Occasion, Output};
use crate::core::format::{Format, Style};
use crate::core::model::Pid;
use crate::core::pipeline::Summary;
use crate::core::profile::Profile;
use crate::core::runtime::hotspot;
use crate::core::session::{Options, Plan, Sink, Target};
use crate::core::source::{Controls, Mark};

const DEFAULT_OUTPUT: &str = "stackweave-%t.html";

pub struct Destinations {
    pub outputs: Vec<Output>,
    pub style: Style,
    pub summary: Option<PathBuf>,
    pub keep: Option<u64>,
    pub push: Option<Push>,
}

/// It has a thread of its own, so that a slow disk lets no sample go stale.
struct Writer {
    to: Destinations,
    pid: Pid,
    is_continuous: bool,
    /// Whether each profile is a new one, as a flight recorder's are, and not more of the last.
    is_flight_recorder: bool,
    /// Whether it writes by itself. Then no write takes the place of an earlier one.
    has_rules: bool,
    number: u64,
    last_start: SystemTime,
    /// Of the windows that have ended.
    total: Summary,
}

impl Writer {
    fn write_file(&self, path: &Path, format: Format, profile: &Profile, metric: Option<u16>) -> Result<()> {
        let write = |path: &Path| output::write(path, |out| format.write(profile, metric, &self.to.style, out));
        let error = match write(path) {
            Ok(()) if output::is_stdout(path) => return Ok(()),
            Ok(()) => {
                say(format_args!("wrote {}", path.display()));
                return Ok(());
            }
            Err(error) if self.is_continuous || output::is_stdout(path) => return Err(error),
            Err(error) => error,
        };
        // A recording cannot be made again, so it is saved wherever it can be.
        let name = format!("stackweave-{}-{}", std::process::id(), path.file_name().unwrap_or_default().display());
        let refuge = [std::env::temp_dir(), "/var/tmp".into(), "/dev/shm".into()]
            .into_iter()
            .map(|dir| dir.join(&name))
            .find(|refuge| write(refuge).is_ok());
        Err(Advice::new(
            format!("{error:#}"),
            refuge.map_or("make room, and record again".into(), |refuge| {
                format!("the profile is in {} instead", refuge.display())
            }),
        )
        .into())
    }

    /// Removes all but so many of the output's newest files, not counting `path`.
    fn prune(given: &Output, output: &Output, event: &str, path: &Path, kept: usize) {
        let mut old = output.existing(event);
        if output.template() != given.template() {
            old.splice(..0, given.existing(event));
        }
        old.retain(|old| old.file_name() != path.file_name());
        for old in old.iter().rev().skip(kept) {
            let _ = std::fs::remove_file(old);
        }
    }

    fn write_outputs(&self, profile: &Profile, occasion: Occasion, has_command_failed: bool) -> Vec<Result<()>> {
        let mut outcomes = Vec::new();
        let others_kept = self.to.keep.map(|keep| keep as usize - 1);
        for given in &self.to.outputs {
            let output = &if self.has_rules && self.number > 0 { given.numbered() } else { given.clone() };
            for (path, metric) in output.files(occasion, &profile.metrics) {
                if has_command_failed && profile.weights.is_empty() && !output.is_stream() && path.is_file() {
                    say(format_args!("kept {} as it was, since the command failed with no sample", path.display()));
                    continue;
                }
                let event = &profile.metrics[usize::from(metric.unwrap_or(0))].name;
                // The oldest go first, which makes room on a full disk. The last one goes only once it has a successor.
                if let Some(kept) = others_kept {
                    Self::prune(given, output, event, &path, kept.max(1));
                }
                let outcome = self.write_file(&path, output.format, profile, metric);
                if others_kept == Some(0) && outcome.is_ok() {
                    Self::prune(given, output, event, &path, 0);
                }
                outcomes.push(outcome);
            }
        }
        outcomes
    }

    /// `%t` has whole seconds, and no window may overwrite the one before.
    fn start_of(&self, profile: &Profile) -> SystemTime {
        let start = profile.start.unwrap_or_else(SystemTime::now);
        let seconds = |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
        if seconds(start) > seconds(self.last_start) { start } else { self.last_start + Duration::from_secs(1) }
    }

    /// Errors are printed, but for the last one at the end. A bug in a format's writer costs one profile.
    fn take(&mut self, parcel: Parcel) -> Result<()> {
        let is_end = parcel.mark == Mark::End;
        let mut errors = catch_unwind(AssertUnwindSafe(|| self.write(parcel)))
            .unwrap_or_else(|panic| vec![Advice::of_panic("a profile could not be written", &*panic).into()]);
        let last = if is_end { errors.pop() } else { None };
        for error in &errors {
            Advice::of(error).print(if is_end { "error" } else { "warning" });
        }
        last.map_or(Ok(()), Err)
    }

    fn write(&mut self, Parcel { profile, mut summary, mark }: Parcel) -> Vec<anyhow::Error> {
        let profile = &profile;
        let start = self.start_of(profile);
        let is_window = self.is_continuous && mark != Mark::Snapshot;
        if is_window {
            say(summary.headline());
        }
        if let Some(note) = self.to.style.view.note_on_filters(profile) {
            // It may not hold for the next profile of this recording.
            if mark == Mark::End && !is_window { summary.note(note) } else { note.print("note") }
        }
        let mut whole = self.total.clone();
        whole.add(summary);
        if mark == Mark::End && !is_window || self.is_flight_recorder {
            say(whole.lines().join("\n"));
        }
        let occasion = Occasion { start, pid: self.pid, number: self.number };
        let mut outcomes = self.write_outputs(profile, occasion, whole.circumstances.has_command_failed);
        if mark == Mark::End && is_window {
            say(whole.lines().join("\n"));
        }
        outcomes
            .extend(self.to.summary.iter().map(|path| output::write(path, |out| writeln!(out, "{:#}", whole.json()))));
        if mark != Mark::Snapshot {
            outcomes.extend(self.to.push.iter().map(|push| push.add(profile, &self.to.style)));
            self.total = whole;
        }
        if mark != Mark::Snapshot || self.is_flight_recorder {
            self.number += 1;
            self.last_start = start;
        }
        outcomes.extend(self.to.push.take_if(|_| mark == Mark::End).map(Push::finish));
        outcomes.into_iter().filter_map(Result::err).collect()
    }
}

struct Parcel {
    profile: Profile,
    summary: Summary,
    mark: Mark,
}

pub struct Delivery {
    writer: Option<Writer>,
    thread: Option<(SyncSender<Parcel>, JoinHandle<Result<()>>)>,
    /// What to say at the start. A command has the terminal to itself, and gets neither this nor a progress line.
    greeting: Option<String>,
    progress: Option<ProgressBar>,
    /// Whether to give notes at the start, since the end may be days away.
    pub warns_early: bool,
}

impl Delivery {
    /// Checks the destinations, and sets the detail that they need.
    pub fn new(mut to: Destinations, options: &mut Options, plan: &Plan) -> Result<Self> {
        if to.outputs.is_empty() && to.push.is_none() {
            to.outputs.push(Output::new(DEFAULT_OUTPUT, None)?);
        }
        for output in &to.outputs {
            let name = output.template();
            if plan.routes.metrics.len() > 1 && !output.format.holds_several_events() && !output.has("%e") {
                refuse!(
                    "`{name}` can hold only one event",
                    "put %e in its name for one file each, or write .pb.gz, .html or .jfr"
                );
            }
            if options.window.is_some() && !output.has("%t") && !output.has("%n") && !output.is_stream() {
                refuse!("each window would overwrite `{name}`", "put %t or %n in its name");
            }
        }
        if let Some(path) = &to.summary {
            output::check(path)?;
        }
        let (view, any) =
            (&to.style.view, |wants: fn(Format) -> bool| to.outputs.iter().any(|output| wants(output.format)));
        options.runtimes.change(|java: &mut hotspot::Settings| java.tiers = view.tiers);
        options.detail.preferences.lines = view.lines || to.push.is_some() || any(Format::keeps_lines);
        options.detail.threads = view.threads || to.push.is_some() || any(Format::shows_threads);
        options.detail.timeline = any(Format::shows_time) || plan.probes.halts.is_some();
        let events = plan.routes.metrics.iter().map(|metric| metric.name.as_str()).collect::<Vec<_>>().join(", ");
        let length = options.duration.map_or("until Ctrl-C".into(), |duration| format!("for {duration:?}"));
        Ok(Self {
            writer: Some(Writer {
                to,
                pid: 0,
                is_continuous: options.window.is_some(),
                is_flight_recorder: options.last.is_some(),
                has_rules: !options.rules.is_empty(),
                number: 0,
                last_start: SystemTime::UNIX_EPOCH,
                total: Summary::default(),
            }),
            thread: None,
            greeting: (!matches!(options.target, Target::Command(_))).then(|| format!("recording {events} {length}")),
            progress: None,
            warns_early: options.window.or(options.last).is_some(),
        })
    }

    /// For a recording that shares the terminal of a program.
    pub fn be_quiet(&mut self) {
        self.greeting = None;
    }
}

/// The line on a terminal shows the time.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

impl Sink for Delivery {
    fn started(&mut self, pid: Pid, notes: &[Advice], _: &Controls) {
        if self.warns_early {
            for note in notes {
                note.print("note");
            }
        }
        self.progress = self.greeting.take().map(|greeting| {
            say(greeting);
            ProgressBar::new_spinner()
        });
        let (Some(mut writer), (sender, parcels)) = (self.writer.take(), sync_channel::<Parcel>(2)) else { return };
        writer.pid = pid;
        if let Some(push) = &mut writer.to.push {
            push.start();
        }
        let write_all = move || parcels.into_iter().try_for_each(|parcel| writer.take(parcel));
        self.thread = Some((sender, std::thread::spawn(write_all)));
    }

    fn heartbeat(&self) -> Option<Duration> {
        self.progress.as_ref().filter(|bar| !bar.is_hidden()).map(|_| PROGRESS_INTERVAL)
    }

    fn progress(&mut self, summary: &Summary) {
        if let Some(bar) = &self.progress
            && !bar.is_hidden()
        {
            bar.set_message(summary.headline());
        }
    }

    fn deliver(&mut self, profile: Profile, summary: Summary, mark: Mark) -> Result<()> {
        // The line would mingle with those of the writer.
        if let Some(bar) = self.progress.take() {
            bar.finish_and_clear();
        }
        if let Some((sender, _)) = &self.thread {
            let _ = sender.send(Parcel { profile, summary, mark });
        }
        let Some((sender, thread)) = self.thread.take_if(|_| mark == Mark::End) else { return Ok(()) };
        drop(sender);
        thread.join().map_err(|_| anyhow!("the profile could not be written"))?
    }
}
