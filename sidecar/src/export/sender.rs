//! The thread that empties the spool, so that no server can hold a recording up.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, SyncSender, channel, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::server::{Outcome, Protocol, Server};
use super::spool::{Spool, Window};
use super::{labels, pieces};
use crate::core::advice::Advice;
use crate::core::format::{Format, Style};
use crate::core::profile::Profile;

const FIRST_DELAY: Duration = Duration::from_millis(250);
const LONGEST_DELAY: Duration = Duration::from_secs(60);
/// How long the end of a recording waits for the server to take one more window, and how long in all.
const LAST_WAIT: Duration = Duration::from_secs(5);
const LONGEST_LAST_WAIT: Duration = Duration::from_secs(25);

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Sending to a server")]
#[group(id = "pushing")]
pub struct Settings {
    /// Send each profile to Grafana Pyroscope, or with otlp+http://HOST:4318 to an OpenTelemetry receiver
    #[arg(long, value_name = "URL")]
    pub push: Option<String>,
    /// The service's name there [default: the process's name]
    #[arg(long, value_name = "NAME", requires = "push")]
    pub service: Option<String>,
    /// A label besides host, container, process and pid (repeatable)
    #[arg(long, value_name = "KEY=VALUE", requires = "push")]
    pub label: Vec<String>,
    /// The X-Scope-OrgID header
    #[arg(long, value_name = "ID", requires = "push")]
    pub tenant: Option<String>,
    /// A file with USER:PASSWORD or a token; or set STACKWEAVE_PUSH_TOKEN, or STACKWEAVE_PUSH_USER and _PASSWORD
    #[arg(long, value_name = "FILE", requires = "push")]
    pub credentials: Option<PathBuf>,
    /// Where profiles wait while the server is away [default: below ~/.local/state/stackweave]
    #[arg(long, value_name = "DIR", requires = "push")]
    pub spool: Option<PathBuf>,
    /// The spool's limit in MB, past which the oldest are dropped [default: 256]
    #[arg(long, value_name = "MB", requires = "push")]
    pub spool_size: Option<f64>,
}

pub struct Push {
    service: Option<String>,
    labels: Vec<(String, String)>,
    spool: Arc<Mutex<Spool>>,
    protocol: Protocol,
    server: Option<Server>,
    /// Rings for each new window; and the thread's news, which closes when it has ended.
    thread: Option<(Sender<()>, Receiver<()>)>,
    has_refused: Arc<AtomicBool>,
}

fn lock(spool: &Mutex<Spool>) -> MutexGuard<'_, Spool> {
    spool.lock().unwrap_or_else(PoisonError::into_inner)
}

fn add(spool: &Mutex<Spool>, window: Window) {
    let trouble = lock(spool).add(window);
    if let Some(trouble) = trouble {
        Advice::new(trouble, "make room, raise --spool-size, or mend the server").print("warning");
    }
}

/// `progress` rings for each window that is done with.
fn run(
    server: &Server,
    spool: &Mutex<Spool>,
    bell: &Receiver<()>,
    progress: &SyncSender<()>,
    has_refused: &AtomicBool,
) {
    let mut delay = FIRST_DELAY;
    let mut last_failure = None;
    let mut is_last = false;
    loop {
        let Some((window, claim)) = lock(spool).claim() else {
            if is_last {
                return;
            }
            is_last = bell.recv().is_err();
            continue;
        };
        // A damaged one is left for the server to judge.
        if let Ok(Some(pieces)) = pieces::of(&window) {
            for piece in pieces {
                add(spool, piece);
            }
            lock(spool).release(window, claim, true);
            let _ = progress.try_send(());
            continue;
        }
        log::debug!("sending {} bytes of {} to {}", window.body.len(), window.name, server.url);
        let outcome = server.send(&window);
        lock(spool).release(window, claim, !matches!(outcome, Outcome::Failed(..)));
        match outcome {
            Outcome::Taken => {
                delay = FIRST_DELAY;
                let _ = progress.try_send(());
                if !lock(spool).has_failed_window() && last_failure.take().is_some() {
                    Advice::fact(format!("{} takes profiles again", server.url)).print("note");
                }
            }
            Outcome::Refused(reason) => {
                has_refused.store(true, Relaxed);
                Advice::fact(format!("{} refused a profile, which is dropped: {reason}", server.url)).print("warning");
            }
            Outcome::Failed(reason, asked) => {
                if last_failure.replace(reason.clone()).as_ref() != Some(&reason) {
                    Advice::new(
                        format!("cannot push to {}: {reason}", server.url),
                        "profiles wait in the spool, and are tried again",
                    )
                    .print("warning");
                }
                let until = Instant::now()
                    + delay.mul_f64(0.75 + fastrand::f64() / 2.0).max(asked.unwrap_or_default().min(LONGEST_DELAY));
                delay = (delay * 2).min(LONGEST_DELAY);
                while let Some(left) = until.checked_duration_since(Instant::now()) {
                    if is_last {
                        std::thread::sleep(left);
                    } else if bell.recv_timeout(left) == Err(RecvTimeoutError::Disconnected) {
                        is_last = true;
                        delay = FIRST_DELAY;
                        break;
                    }
                }
            }
        }
    }
}

impl Push {
    /// `None` without a URL. Nothing is sent, and no thread runs, before [`Self::start`].
    pub fn new(settings: &Settings) -> Result<Option<Self>> {
        let Some(address) = &settings.push else { return Ok(None) };
        let server = Server::new(address, settings.tenant.clone(), settings.credentials.as_deref())?;
        let labels = settings.label.iter().map(|label| labels::parse(label, server.protocol)).collect::<Result<_>>()?;
        let usual = || {
            let state = ["STATE_DIRECTORY", "XDG_STATE_HOME"].iter().find_map(std::env::var_os).map(PathBuf::from);
            let state = state.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?;
            let place = crc32fast::hash(format!("{} {:?}", server.url, server.tenant).as_bytes());
            Some(state.join(format!("stackweave/spool-{place:08x}")))
        };
        let dir = settings
            .spool
            .clone()
            .or_else(usual)
            .context(Advice::new("there is no home for the spool", "pass --spool DIR"))?;
        let spool = Spool::open(&dir, (settings.spool_size.unwrap_or(256.0) * f64::from(1 << 20)) as u64)?;
        Ok(Some(Self {
            service: settings.service.clone(),
            labels,
            spool: Arc::new(Mutex::new(spool)),
            protocol: server.protocol,
            server: Some(server),
            thread: None,
            has_refused: Arc::default(),
        }))
    }

    /// Begins with what an earlier run has left.
    pub fn start(&mut self) {
        let ((bell, rung), (progress, news)) = (channel(), sync_channel(1));
        let (spool, has_refused) = (self.spool.clone(), self.has_refused.clone());
        if let Some(server) = self.server.take() {
            std::thread::spawn(move || run(&server, &spool, &rung, &progress, &has_refused));
            self.thread = Some((bell, news));
        }
    }

    pub fn add(&self, profile: &Profile, style: &Style) -> Result<()> {
        let start = profile.start_since_epoch().unwrap_or_default();
        let (from, until) = (start.as_secs(), (start + profile.duration).as_secs().max(start.as_secs() + 1));
        // A series has no process and no thread for the filters to match.
        let (profile, style) = (&profile.narrowed(&style.view, 0.0), &style.unfiltered());
        for series in labels::split(profile, self.service.as_deref(), &self.labels, self.protocol) {
            let mut body = Vec::new();
            Format::Pprof.write(&series.profile, None, style, &mut body)?;
            add(&self.spool, Window { name: series.name, from, until, body });
        }
        if let Some((bell, _)) = &self.thread {
            // A thread that has ended has nothing to send.
            let _ = bell.send(());
        }
        Ok(())
    }

    /// Gives the server a last moment. It is an error if it has not taken everything.
    pub fn finish(mut self) -> Result<()> {
        let (mut has_ended, start) = (false, Instant::now());
        if let Some((bell, news)) = self.thread.take() {
            drop(bell);
            while start.elapsed() < LONGEST_LAST_WAIT {
                if let Err(error) = news.recv_timeout(LAST_WAIT) {
                    has_ended = error == RecvTimeoutError::Disconnected;
                    break;
                }
            }
        }
        let spool = lock(&self.spool);
        match spool.waiting() {
            _ if self.has_refused.load(Relaxed) => {
                Err(Advice::new("the server refused profiles", "its reasons are above").into())
            }
            waiting @ 1.. if !has_ended => {
                let cause = format!("{waiting} profiles are not sent yet, and wait in {}", spool.dir().display());
                Advice::new(cause, "the next recording with this --push sends them").print("warning");
                Ok(())
            }
            _ => Ok(()),
        }
    }
}
