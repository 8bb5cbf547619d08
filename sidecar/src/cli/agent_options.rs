//! The agent's option string, which is async-profiler's (its src/arguments.cpp).

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use jiff::Zoned;
use regex::Regex;
use stackweave_wire::map_style::MapStyle;

use super::arguments::{duration, percent, period};
use crate::core::advice::Advice;
use crate::core::export;
use crate::core::format::output::Output;
use crate::core::format::{Format, Style};
use crate::core::runtime::hotspot;
use crate::core::session::{self, OWN_EVENTS, Options};
use crate::core::source::perf_event::PerfEvent;

/// They ask for what we do anyway, spell names otherwise, or tune what we do not have.
const WITHOUT_EFFECT: [&str; 25] = [
    "start",
    "resume",
    "sidecar",
    "nofree",
    "dot",
    "norm",
    "simple",
    "lib",
    "total",
    "samples",
    "cstack",
    "features",
    "signal",
    "clock",
    "fdtransfer",
    "mcache",
    "nobatch",
    "tlab",
    "chunksize",
    "chunktime",
    "memlimit",
    "log",
    "loglevel",
    "quiet",
    "inverted",
];
/// They would change what is in the profile. Each has what comes nearest.
const NOT_OFFERED: [(&[&str], &str); 9] = [
    (
        &["stop", "dump", "status", "metrics", "list", "version"],
        "SIGUSR1 to the sidecar writes its files, and SIGTERM ends it",
    ),
    (&["begin", "end", "nostop"], "`ttsp` gives the time to safepoints"),
    (&["trace"], "`include=*Class.method*` keeps the samples that are in a method"),
    (&["nativelock"], "`event=offcpu` has the waits for native locks"),
    (
        &["filter", "sched", "record-cpu", "target-cpu"],
        "`threads` tells threads apart, and `include=` chooses among them",
    ),
    (&["jfrsync"], "the JFR file has only our samples; `cat` joins it with the JDK's own"),
    (&["proc"], "`stackweave stat` counts what a process does"),
    (&["ratelimit"], "`interval=` lowers the rate"),
    (&["otlp"], "`push=otlp+http://HOST:4318` sends it"),
];
const NANOS: [(char, u64); 4] = [('n', 1), ('u', 1000), ('m', 1_000_000), ('s', 1_000_000_000)];
const SECONDS: [(char, u64); 4] = [('s', 1), ('m', 60), ('h', 3600), ('d', 86_400)];
const BYTES: [(char, u64); 4] = [('b', 1), ('k', 1 << 10), ('m', 1 << 20), ('g', 1 << 30)];
const SHORTEST_WINDOW: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Wishes {
    pub options: Options,
    pub java: hotspot::Settings,
    pub style: Style,
    pub summary: Option<PathBuf>,
    pub keep: Option<u64>,
    pub pushing: export::Settings,
    pub outputs: Vec<Output>,
    pub warnings: Vec<Advice>,
    /// Why nothing can be recorded, though the string is a good one.
    pub hindrance: Option<Advice>,
    files: Vec<String>,
    format: Option<Format>,
    wall_period: Option<u64>,
}

/// A name with `*` at either end. async-profiler's have slashes between packages.
fn pattern(text: &str) -> Result<Regex, String> {
    let core = regex::escape(text.trim_matches('*')).replace('/', "[/.]");
    let (start, end) = (if text.starts_with('*') { "" } else { "^" }, if text.ends_with('*') { "" } else { "$" });
    Regex::new(&format!("{start}{core}{end}")).map_err(|error| error.to_string())
}

/// As async-profiler reads a number: only a unit's first letter counts.
fn by_first_letter(text: &str, units: &[(char, u64)]) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let letter = unit.chars().next().map(|letter| letter.to_ascii_lowercase());
    let factor =
        letter.map_or(Some(1), |letter| units.iter().find(|(own, _)| *own == letter).map(|(_, factor)| *factor))?;
    number.parse::<u64>().ok()?.checked_mul(factor)
}

/// `None` for no value, and for 0.
fn amount(value: Option<&str>, units: &[(char, u64)]) -> Result<Option<u64>, String> {
    let Some(text) = value else { return Ok(None) };
    Ok(Some(by_first_letter(text, units).map_or_else(|| period(text), Ok)?).filter(|amount| *amount > 0))
}

/// When a timeout or a window ends.
#[derive(Debug, PartialEq, Eq)]
struct Recurrence {
    first: Duration,
    every: Duration,
}

/// A length, or a time of day `hh:mm:ss` in which a part that is no number, or is left out, is that of `now`.
fn recurrence(text: &str, now: &Zoned) -> Result<Option<Recurrence>, String> {
    if !text.contains(':') {
        let length =
            duration(text).or_else(|error| by_first_letter(text, &SECONDS).map(Duration::from_secs).ok_or(error))?;
        return Ok((!length.is_zero()).then_some(Recurrence { first: length, every: length }));
    }
    let mut parts = text.split(':').map(|part| part.parse::<i8>().ok());
    let [hour, minute, second] = [(); 3].map(|()| parts.next().flatten());
    let every = Duration::from_secs(if hour.is_some() {
        86_400
    } else if minute.is_some() {
        3600
    } else {
        60
    });
    let then = now.with().hour(hour.unwrap_or(now.hour())).minute(minute.unwrap_or(now.minute()));
    let then =
        then.second(second.unwrap_or(now.second())).build().map_err(|_| "expected a time of day, such as 23:30:00")?;
    let ahead = now.duration_until(&then);
    let first = if ahead.is_positive() { ahead.unsigned_abs() } else { every.saturating_sub(ahead.unsigned_abs()) };
    Ok(Some(Recurrence { first, every }))
}

/// As in `event=java.util.HashMap.put`.
fn is_java_method(event: &str) -> bool {
    let has_class = |(class, _): (&str, &str)| {
        class.rsplit(['.', '/']).next().is_some_and(|name| name.starts_with(char::is_uppercase))
    };
    !event.contains(':') && event.split('(').next().and_then(|method| method.rsplit_once('.')).is_some_and(has_class)
}

impl Wishes {
    /// Tells whether it is an option that chooses an event, or how often.
    fn apply_to_events(&mut self, key: &str, value: Option<&str>, text: Result<&str, String>) -> Result<bool, String> {
        let options = &mut self.options;
        match key {
            "event" => options.events.push(text?.into()),
            "all" => options.events.extend(["cpu", "wall", "alloc", "lock"].map(str::to_owned)),
            "cpu" | "ttsp" => {}
            "alloc" => options.alloc_interval = amount(value, &BYTES)?,
            "nativemem" => options.native_interval = amount(value, &BYTES)?.or(value.map(|_| 1)),
            "wall" => self.wall_period = amount(value, &NANOS)?,
            "lock" => options.shortest_lock_wait = Duration::from_nanos(amount(value, &NANOS)?.unwrap_or(0)),
            "interval" => {
                let text = text?;
                let of_peer = || by_first_letter(text, &[NANOS, BYTES].concat()).filter(|period| *period > 0);
                options.period = Some(period(text).or_else(|error| of_peer().ok_or(error))?);
            }
            "live" => options.live = true,
            _ => return Ok(false),
        }
        if OWN_EVENTS.contains(&key) {
            options.events.push(key.into());
        }
        Ok(true)
    }

    /// Tells whether the option is known.
    fn apply(&mut self, key: &str, value: Option<&str>) -> Result<bool, String> {
        let text = || value.filter(|value| !value.is_empty()).ok_or("it needs a value".to_owned());
        if self.apply_to_events(key, value, text())? {
            return Ok(true);
        }
        let (options, view) = (&mut self.options, &mut self.style.view);
        match key {
            "timeout" => options.duration = recurrence(text()?, &Zoned::now())?.map(|when| when.first),
            "loop" => {
                let when = recurrence(text()?, &Zoned::now())?;
                options.window = when.as_ref().map(|when| when.every.max(SHORTEST_WINDOW));
                options.first_window = when.map(|when| when.first.max(SHORTEST_WINDOW));
            }
            // After a slash stands the depth that a deeper stack is cut back to.
            "jstackdepth" => {
                let depth = period(text()?.split('/').next().unwrap_or_default())?;
                self.java.max_depth = Some(depth.min(u16::MAX.into()) as u16);
            }
            "alluser" => options.user_only = true,
            "java" => {
                self.java.engine = clap::ValueEnum::from_str(text()?, true).map_err(|_| "expected auto, asgct or vm")?
            }
            "file" => self.files.push(text()?.into()),
            "collapsed" | "folded" => self.format = Some(Format::Folded),
            "flamegraph" => self.format = self.format.or(Some(Format::Html)),
            "flat" | "tree" | "traces" => self.format = Some(Format::Report),
            "jfr" | "jfropts" | "jfrsync" => self.format = Some(Format::Jfr),
            "summary" => self.summary = value.map(Into::into),
            "keep" => self.keep = Some(period(text()?)?),
            "threads" => view.threads = true,
            "ann" | "tiers" => view.tiers = true,
            "sig" => self.java.signatures = true,
            "lines" => view.lines = true,
            "reverse" => view.reverse = true,
            "include" => view.include.push(pattern(text()?)?),
            "exclude" => view.exclude.push(pattern(text()?)?),
            "title" => self.style.title = text().ok().map(Into::into),
            "minwidth" => self.style.min_width = text().ok().map(percent).transpose()?,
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
        let by_name = Output::format_of(file).ok();
        let format = match (self.format, by_name) {
            // async-profiler draws a flame graph into any file, and its tree is a page.
            (Some(Format::Html), Some(Format::Svg)) => Format::Svg,
            (Some(Format::Report), Some(Format::Html)) => Format::Html,
            (chosen, by_name) => chosen.or(by_name).unwrap_or(Format::Report),
        };
        let output = Output::new(file, Some(format))?;
        Ok(if self.options.window.is_some() { output.numbered() } else { output })
    }

    fn check_events(&mut self) -> Result<()> {
        let options = &mut self.options;
        let has = |events: &[&str]| options.events.iter().any(|event| events.contains(&event.as_str()));
        options.live &= has(&["alloc", "nativemem"]);
        // Our wall clock counts each wait whole, and takes its time on the CPU from the CPU's samples.
        if !has(&["cpu", "itimer", "ctimer", "cpu-clock"]) {
            options.period = options.period.or(self.wall_period);
        }
        if let Some(method) = options.events.iter().find(|event| is_java_method(event) || *event == "nativelock") {
            let cause =
                format!("`event={method}` is not offered: no Java method is instrumented, and no native lock hooked");
            let cure = "use `event=cpu` or `event=wall` with `include=*Class.method*`, or `event=offcpu` for locks";
            self.hindrance = Some(Advice::new(cause, cure));
            return Ok(());
        }
        for name in options.events.iter_mut().filter(|name| !session::is_own_event(name)) {
            // A tracepoint or a PMU's event may be there on one host and not on the next.
            if name.replace("::", "").contains([':', '/']) {
                continue;
            }
            // async-profiler takes any other name for a native function's. We do unless it may be a slip.
            match PerfEvent::parse(name, &OWN_EVENTS) {
                Err(_) if name.contains(['_', ':']) => name.insert_str(0, "uprobe:"),
                outcome => drop(outcome?),
            }
        }
        Ok(())
    }

    /// Its errors are the option string's, on any host.
    pub fn parse(text: &str) -> Result<Self> {
        let mut wishes = Self::default();
        for option in text.split(',').map(str::trim).filter(|option| !option.is_empty()) {
            let (key, value) = option.split_once('=').map_or((option, None), |(key, value)| (key, Some(value)));
            let is_known = wishes
                .apply(key, value)
                .map_err(|reason| anyhow!(reason))
                .with_context(|| format!("bad agent option `{key}`"))?;
            if let Some((_, nearest)) = NOT_OFFERED.iter().find(|(keys, _)| keys.contains(&key)) {
                wishes.warnings.push(Advice::new(format!("the agent option `{key}` is not offered"), *nearest));
            } else if !is_known {
                wishes.warnings.push(Advice::fact(format!("the agent option `{key}` is unknown, and is ignored")));
            }
        }
        if wishes.files.is_empty() && wishes.pushing.push.is_none() {
            match wishes.format {
                Some(Format::Jfr) => wishes.files.push("stackweave-%t.jfr".into()),
                Some(Format::Folded | Format::Report) => wishes.files.push("-".into()),
                _ => {}
            }
        }
        wishes.check_events()?;
        wishes.outputs = wishes.files.iter().map(|file| wishes.output(file)).collect::<Result<_>>()?;
        Ok(wishes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_option_of_async_profiler_s_is_known() {
        let all = "start,resume,stop,dump,status,metrics,list,version,collapsed,flamegraph,tree,jfr,jfropts=mem,jfrsync=profile,\
            traces=5,flat=5,otlp,samples,total,ratelimit=cpu:5,chunksize=10m,chunktime=1h,event=itimer,timeout=2hours,loop=0,\
            memlimit=1g,alloc=2MB,tlab,nativemem=0,nofree,trace=a.B.c,lock=5us,nativelock,wall=20m,proc,cpu,all,interval=500u,\
            jstackdepth=200/100,signal=7/8,features=vtable,file=-,log=x,loglevel=warn,quiet,fdtransfer=p,filter,include=a/*,\
            exclude=*b,threads,sched,record-cpu,live,nobatch,alluser,cstack=vmx,clock=tsc,target-cpu=1,simple,dot,norm,sig,ann,lib,\
            mcache,begin=a,end=b,nostop,ttsp,title=,minwidth=0.5,reverse,inverted";
        let Wishes { warnings, options, java, .. } = Wishes::parse(all).unwrap();
        assert!(warnings.iter().all(|warning| warning.cause.ends_with("not offered")), "{warnings:?}");
        assert_eq!((options.period, options.alloc_interval, java.max_depth), (Some(500_000), Some(2 << 20), Some(200)));
        assert_eq!((options.duration, options.window), (Some(Duration::from_secs(7200)), None));
        assert_eq!(options.shortest_lock_wait, Duration::from_micros(5));
    }

    #[test]
    fn the_wall_clock_s_interval_leaves_the_cpu_s_rate_alone() {
        let periods = ["event=cpu,wall=100ms", "wall=100ms"].map(|text| Wishes::parse(text).unwrap().options.period);
        assert_eq!(periods, [None, Some(100_000_000)]);
    }

    #[test]
    fn a_time_of_day_is_the_next_such() {
        let now = "2026-03-01T22:30:15Z".parse::<jiff::Timestamp>().unwrap().to_zoned(jiff::tz::TimeZone::UTC);
        let seconds =
            |text| recurrence(text, &now).unwrap().map(|when| [when.first, when.every].map(|time| time.as_secs()));
        let found = ["00:00", "23:00:00", "*:10:00", "*:*:15", "90", "0"].map(seconds);
        assert_eq!(
            found,
            [Some([5400, 86_400]), Some([1785, 86_400]), Some([2385, 3600]), Some([60, 60]), Some([90, 90]), None]
        );
        assert!(recurrence("25:00", &now).is_err());
    }

    #[test]
    fn only_a_java_method_is_taken_for_one() {
        let events = ["a.B.c", "B.<init>(I)V", "a/B.*", "cycles", "br_misp_retired.all", "uprobe:libA.so:f"];
        assert_eq!(events.map(is_java_method), [true, true, true, false, false, false]);
    }
}
