//! Debug files by build id, from the servers of `DEBUGINFOD_URLS` and from the cache that elfutils' client keeps.
//!
//! The variables and the cache's layout are those of debuginfod-client-config(7).

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use nix::fcntl::{AT_FDCWD, AtFlags};

use super::Elf;
use crate::core::http;
use crate::core::process::Root;

const FILE_NAME: &str = "debuginfo";
const USUAL_TIMEOUT: u64 = 90;
const USUAL_MAX_SIZE: u64 = 4 << 30;
/// An empty file in the cache says for so long that no server had it.
const MISS_LIFETIME: Duration = Duration::from_secs(600);
/// The end of a recording waits so long for the next bytes, and so long in all.
const LAST_WAIT: Duration = Duration::from_secs(5);
const LONGEST_LAST_WAIT: Duration = Duration::from_secs(60);

struct Downloads {
    running: usize,
    /// It changes with any progress.
    steps: u64,
}

static DOWNLOADS: Mutex<Downloads> = Mutex::new(Downloads { running: 0, steps: 0 });
static CHANGED: Condvar = Condvar::new();

fn change(edit: impl FnOnce(&mut usize)) {
    let mut downloads = DOWNLOADS.lock().unwrap_or_else(PoisonError::into_inner);
    edit(&mut downloads.running);
    downloads.steps += 1;
    CHANGED.notify_all();
}

/// Gives the downloads that are under way a moment, for as long as they get on.
pub fn wait_for_downloads() {
    let (mut downloads, start) = (DOWNLOADS.lock().unwrap_or_else(PoisonError::into_inner), Instant::now());
    while downloads.running > 0 && start.elapsed() < LONGEST_LAST_WAIT {
        let seen = downloads.steps;
        let waited = CHANGED.wait_timeout_while(downloads, LAST_WAIT, |downloads| downloads.steps == seen);
        (downloads, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if downloads.steps == seen {
            return;
        }
    }
}

fn number(variable: &str) -> Option<u64> {
    std::env::var(variable).ok()?.parse().ok().filter(|number| *number > 0)
}

fn place_in_cache(build_id: &str) -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let old = || Some(std::env::home_dir()?.join(".debuginfod_client_cache")).filter(|dir| dir.is_dir());
    let caches = || variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let cache = variable("DEBUGINFOD_CACHE_PATH").or_else(old).or_else(|| Some(caches()?.join("debuginfod_client")))?;
    std::path::absolute(cache.join(build_id).join(FILE_NAME)).ok()
}

fn matching(file: File, build_id: &str) -> Option<Elf> {
    Elf::open(file).filter(|found| found.build_id().as_deref() == Some(build_id))
}

pub fn cached(build_id: &str) -> Option<Elf> {
    matching(Root::open_own_file(&place_in_cache(build_id)?).ok()?, build_id)
}

/// `false` if the server does not have it.
fn download(server: &str, build_id: &str, file: &mut File) -> Result<bool> {
    let uri: ureq::http::Uri = format!("{}/buildid/{build_id}/{FILE_NAME}", server.trim_end_matches('/')).parse()?;
    let timeout = Some(Duration::from_secs(number("DEBUGINFOD_TIMEOUT").unwrap_or(USUAL_TIMEOUT)));
    let client = http::client_for(&uri)?.timeout_connect(timeout).timeout_recv_response(timeout);
    let response = ureq::Agent::from(client.build()).get(uri).call()?;
    match response.status().as_u16() {
        200 => {}
        404 => return Ok(false),
        _ => bail!("it answers {}", response.status()),
    }
    let (mut body, mut size) = (response.into_body().into_reader(), 0);
    let most = number("DEBUGINFOD_MAXSIZE").unwrap_or(USUAL_MAX_SIZE);
    while let count @ 1.. = io::copy(&mut body.by_ref().take(64 << 10), file)? {
        size += count;
        if size > most {
            bail!("the file is larger than DEBUGINFOD_MAXSIZE, {most} bytes");
        }
        change(|_| {});
    }
    Ok(true)
}

/// The file has no name until it is whole, so an exit leaves nothing behind.
fn keep(file: &File, place: &Path) -> io::Result<()> {
    let _ = fs::remove_file(place);
    Ok(nix::unistd::linkat(AT_FDCWD, &Root::path_of(file), AT_FDCWD, place, AtFlags::AT_SYMLINK_FOLLOW)?)
}

fn fetch(servers: &str, build_id: &str) -> Result<Option<Elf>> {
    let place =
        place_in_cache(build_id).filter(|place| place.parent().is_some_and(|dir| fs::create_dir_all(dir).is_ok()));
    let is_recent_miss = |facts: fs::Metadata| {
        facts.len() == 0 && facts.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age < MISS_LIFETIME))
    };
    if place.as_ref().is_some_and(|place| fs::metadata(place).is_ok_and(is_recent_miss)) {
        return Ok(None);
    }
    let new_file = || {
        place.as_ref().and_then(|place| tempfile::tempfile_in(place.parent()?).ok()).map_or_else(tempfile::tempfile, Ok)
    };
    let mut failure = None;
    for server in servers.split_whitespace().filter(|server| server.starts_with("http")) {
        let mut file = new_file()?;
        match download(server, build_id, &mut file) {
            Ok(true) => match matching(file.try_clone()?, build_id) {
                Some(found) => {
                    // Without a cache it is only fetched again.
                    let _ = place.as_ref().map(|place| keep(&file, place));
                    return Ok(Some(found));
                }
                None => failure = Some(anyhow::anyhow!("it has sent a file with another build id")),
            },
            Ok(false) => {}
            Err(error) => failure = Some(error),
        }
    }
    if let Some(error) = failure {
        return Err(error);
    }
    let _ = place.as_ref().map(|place| keep(&new_file()?, place));
    Ok(None)
}

/// A download on a thread of its own, with what is then read from the file.
pub struct Fetch<T>(Receiver<Result<Option<T>>>);

impl<T: Send + 'static> Fetch<T> {
    /// `None` if there is no server.
    pub fn start(build_id: &str, read: impl FnOnce(Elf) -> T + Send + 'static) -> Option<Self> {
        let servers =
            std::env::var("DEBUGINFOD_URLS").ok().filter(|servers| servers.contains("http") && !build_id.is_empty())?;
        let ((sender, outcome), build_id) = (channel(), build_id.to_owned());
        change(|running| *running += 1);
        let thread = std::thread::Builder::new().name("debuginfod".into()).spawn(move || {
            let _ = sender.send(fetch(&servers, &build_id).map(|file| file.map(read)));
            change(|running| *running -= 1);
        });
        thread.inspect_err(|_| change(|running| *running -= 1)).ok().map(|_| Self(outcome))
    }

    /// `None` while it runs.
    pub fn take(&self) -> Option<Result<Option<T>>> {
        self.0.try_recv().ok()
    }
}
