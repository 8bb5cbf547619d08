//! The sidecar that an agent starts for its `start` option. The option string is async-profiler's.

use anyhow::{Context, Result, anyhow};
use regex::Regex;
use stackweave_wire::control::EXIT_REFUSED;
use stackweave_wire::map_style::MapStyle;

use super::arguments::{duration, percent, period};
use super::delivery::{Delivery, Destinations};
use crate::core::advice::{Advice, refuse};
use crate::core::export;
use crate::core::format::output::Output;
use crate::core::format::{Format, Style};
use crate::core::model::Pid;
use crate::core::process::{Process, cgroup};
use crate::core::runtime::{self, hotspot};
use crate::core::session::{self, OWN_EVENTS, Options, Plan, SignalHandling, Target, ThisHost};
use crate::core::source::perf_event::PerfEvent;

/// What a sidecar is expected to need.
const MEMORY_NEEDED: u64 = 100 << 20;

/// async-profiler's, which ask for what we do anyway or spell names otherwise.
const WITHOUT_EFFECT: [&str; 9] = ["start", "nofree", "sidecar", "dot", "norm", "total", "cstack", "simple", "lib"];

#[derive(clap::Args)]
pub struct Arguments {
    pid: Pid,
    options: String,
}

#[derive(Default)]
struct Wishes {
    options: Options,
    java: hotspot::Settings,
    style: Style,
    files: Vec<String>,
    format: Option<Format>,
    summary: Option<std::path::PathBuf>,
    keep: Option<u64>,
    pushing: export::Settings,
}

/// A name with `*` at either end. async-profiler's have slashes between packages.
fn pattern(text: &str) -> Result<Regex, String> {
    let core = regex::escape(text.trim_matches('*')).replace('/', "[/.]");
    let (start, end) = (if text.starts_with('*') { "" } else { "^" }, if text.ends_with('*') { "" } else { "$" });
    Regex::new(&format!("{start}{core}{end}")).map_err(|error| error.to_string())
}

impl Wishes {
    /// Tells whether the option is known.
    fn apply(&mut self, key: &str, value: Option<&str>) -> Result<bool, String> {
        let (options, view) = (&mut self.options, &mut self.style.view);
        let text = || value.filter(|value| !value.is_empty()).ok_or("it needs a value".to_owned());
        match key {
            "event" => options.events.push(text()?.into()),
            "nativemem" => {
                options.events.push(key.into());
                options.native_interval =
                    value.map(|value| if value == "0" { Ok(1) } else { period(value) }).transpose()?;
            }
            "alloc" | "lock" | "wall" => {
                options.events.push(key.into());
                match value.filter(|value| *value != "0").map(period).transpose()? {
                    interval if key == "alloc" => options.alloc_interval = interval,
                    interval if key == "wall" => options.period = options.period.or(interval),
                    _ => {}
                }
            }
            "interval" => options.period = Some(period(text()?)?),
            "timeout" => options.duration = Some(duration(text()?)?),
            "loop" => options.window = Some(duration(text()?)?.max(std::time::Duration::from_millis(100))),
            "jstackdepth" => self.java.max_depth = Some(period(text()?)?.min(u16::MAX.into()) as u16),
            "live" => options.live = true,
            "alluser" => options.user_only = true,
            "java" => {
                self.java.engine = clap::ValueEnum::from_str(text()?, true).map_err(|_| "expected auto, asgct or vm")?
            }
            "file" => self.files.push(text()?.into()),
            "collapsed" | "folded" => self.format = Some(Format::Folded),
            "flamegraph" => self.format = self.format.or(Some(Format::Html)),
            "flat" | "tree" | "traces" => self.format = Some(Format::Report),
            "summary" => self.summary = value.map(Into::into),
            "keep" => self.keep = Some(period(text()?)?),
            "threads" => view.threads = true,
            "ann" | "tiers" => view.tiers = true,
            "sig" => self.java.signatures = true,
            "lines" => view.lines = true,
            "reverse" => view.reverse = true,
            "include" => view.include.push(pattern(text()?)?),
            "exclude" => view.exclude.push(pattern(text()?)?),
            "title" => self.style.title = Some(text()?.into()),
            "minwidth" => self.style.min_width = Some(percent(text()?)?),
            "push" => self.pushing.push = Some(text()?.into()),
            "service" => self.pushing.service = Some(text()?.into()),
            "label" => self.pushing.label.push(text()?.into()),
            "tenant" => self.pushing.tenant = Some(text()?.into()),
            "spool" => self.pushing.spool = Some(text()?.into()),
            "credentials" => self.pushing.credentials = Some(text()?.into()),
            _ => return Ok(WITHOUT_EFFECT.contains(&key) || MapStyle::OPTIONS.contains(&key)),
        }
        Ok(true)
    }

    fn output(&self, file: &str) -> Result<Output> {
        // async-profiler draws a flame graph into any file, but an .svg should hold SVG.
        let format = self.format.filter(|format| *format != Format::Html || !file.ends_with(".svg"));
        if file.ends_with(".jfr") {
            refuse!("JFR files are not written", "use file=NAME.pb.gz, which loses nothing, or .html");
        }
        Output::new(file, format)
    }
}

/// Its errors are the option string's, on any host.
fn understand(arguments: &Arguments) -> Result<(Wishes, Vec<Output>)> {
    let mut wishes = Wishes::default();
    for option in arguments.options.split(',').map(str::trim).filter(|option| !option.is_empty()) {
        let (key, value) = option.split_once('=').map_or((option, None), |(key, value)| (key, Some(value)));
        if !wishes
            .apply(key, value)
            .map_err(|reason| anyhow!(reason))
            .with_context(|| format!("bad agent option `{key}`"))?
        {
            Advice::fact(format!("the agent option `{key}` is unknown, and is ignored")).print("stackweave: warning");
        }
    }
    if wishes.files.is_empty()
        && wishes.pushing.push.is_none()
        && wishes.format.is_some_and(|format| format != Format::Html)
    {
        wishes.files.push("-".into());
    }
    // A tracepoint or a PMU's event may be there on one host and not on the next.
    for name in wishes.options.events.iter().filter(|name| !session::is_own_event(name) && !name.contains([':', '/'])) {
        PerfEvent::parse(name, &OWN_EVENTS)?;
    }
    let outputs = wishes.files.iter().map(|file| wishes.output(file)).collect::<Result<_>>()?;
    Ok((wishes, outputs))
}

fn prepare(arguments: &Arguments, wishes: Wishes, outputs: Vec<Output>) -> Result<(Options, Plan, Delivery)> {
    let mut options = Options { target: Target::Processes(vec![arguments.pid.to_string()]), ..wishes.options };
    options.runtimes = runtime::Settings::of(hotspot::Settings { is_started_by_agent: true, ..wishes.java });
    let plan = Plan::new(&options, &ThisHost)?;
    let keep = if options.window.is_some() { wishes.keep } else { None };
    let push = export::Push::new(&wishes.pushing)?;
    let delivery = Delivery::new(
        Destinations { outputs, style: wishes.style, summary: wishes.summary, keep, push },
        &mut options,
        &plan,
    )?;
    Ok((options, plan, delivery))
}

/// A JVM's files and sockets stay open across `exec`. Held here, they would never close.
fn close_inherited(options: &str) {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<i32> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for fd in open.into_iter().filter(|fd| *fd > 2 && !options.contains(&format!("/fd/{fd}"))) {
        // SAFETY: nothing in this process has opened a descriptor yet, so none of these has an owner.
        unsafe { libc::close(fd) };
    }
}

pub fn run(arguments: &Arguments) -> Result<u8> {
    close_inherited(&arguments.options);
    let (wishes, outputs) = match understand(arguments) {
        Ok(understood) => understood,
        Err(error) => {
            Advice::of(&error).print("stackweave: error");
            return Ok(EXIT_REFUSED as u8);
        }
    };
    let (options, mut plan, mut delivery) = match prepare(arguments, wishes, outputs) {
        Ok(prepared) => prepared,
        Err(error) => {
            Advice::of(&error.context("the JVM runs on without a profile")).print("stackweave: error");
            return Ok(1);
        }
    };
    delivery.be_quiet();
    delivery.warns_early = true;
    for note in &mut plan.notes {
        let how = if nix::unistd::geteuid().is_root() { "on the host" } else { "as root" };
        note.cure = format!(
            "load the agent with no options, and run `stackweave record -p PID` {how}; or pass the option alluser"
        );
    }
    if let Some(room) = cgroup::memory_room(Process::current()).filter(|room| *room < 2 * MEMORY_NEEDED) {
        let cause = format!(
            "the sidecar shares the JVM's memory limit, of which {} MB are left, and may need {} MB",
            room >> 20,
            MEMORY_NEEDED >> 20
        );
        plan.notes.push(Advice::new(cause, "raise the limit, or run `stackweave record -p PID` from the host"));
    }
    // If memory runs out, the kernel is to end us and not the JVM.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    session::run(&options, &plan, SignalHandling::Install, &mut delivery)
}
