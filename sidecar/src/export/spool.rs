//! Windows that wait to be sent. Each file is a line of JSON with the request's parameters, and then its body.

use std::collections::{HashSet, VecDeque};
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use flate2::read::GzDecoder;
use nix::fcntl::{Flock, FlockArg};
use serde::{Deserialize, Serialize};

use crate::core::advice::refuse;
use crate::core::format::pprof;
use crate::core::profile::Profile;

const EXTENSION: &str = "window";
/// What is kept in memory while the disk is full.
const MAX_UNWRITTEN: usize = 16 << 20;
/// Another recording may share the spool, and its files count towards the limit.
const LIST_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Window {
    pub name: String,
    /// Seconds since the epoch.
    pub from: u64,
    pub until: u64,
    #[serde(skip)]
    pub body: Vec<u8>,
}

impl Window {
    /// From a name such as `shop{host=a,pid=7}`.
    pub fn labels(&self) -> impl Iterator<Item = (&str, &str)> {
        let labels = self.name.split_once('{').map_or("", |(_, labels)| labels.trim_end_matches('}'));
        labels.split(',').filter_map(|label| label.split_once('='))
    }

    pub fn profile(&self) -> Result<Profile> {
        let mut bytes = Vec::new();
        GzDecoder::new(&self.body[..]).read_to_end(&mut bytes).context("its file in the spool is damaged")?;
        pprof::read(&bytes, false, &mut Vec::new())
    }
}

/// The right to send a window. Another recording may share the spool, so a file is locked meanwhile.
pub enum Claim {
    File(PathBuf, #[expect(dead_code, reason = "it holds the lock")] Flock<File>),
    Memory,
}

pub struct Spool {
    dir: PathBuf,
    limit: u64,
    unwritten: VecDeque<Window>,
    /// Oldest first, with their sizes. An outage can leave a hundred thousand, too many to list for each.
    queue: VecDeque<(PathBuf, u64)>,
    size: u64,
    listed_at: Instant,
    /// Those that have failed, and wait until each of the others has had its turn.
    passed_over: HashSet<PathBuf>,
    has_just_failed: bool,
}

/// `None` if the file is no window.
fn take(path: &Path) -> io::Result<Option<(Window, Claim)>> {
    let lock = Flock::lock(File::open(path)?, FlockArg::LockExclusiveNonblock).map_err(|(_, errno)| errno)?;
    let bytes = fs::read(path)?;
    let parse =
        |at: usize| Some(Window { body: bytes[at + 1..].to_vec(), ..serde_json::from_slice(&bytes[..at]).ok()? });
    Ok(memchr::memchr(b'\n', &bytes).and_then(parse).map(|window| (window, Claim::File(path.into(), lock))))
}

impl Spool {
    pub fn open(dir: &Path, limit: u64) -> Result<Self> {
        let shown = dir.display();
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(dir)
            .with_context(|| format!("cannot create the spool {shown}"))?;
        let facts = fs::metadata(dir)?;
        // What lies there is sent with our credentials.
        if facts.mode() & 0o002 != 0 || facts.uid() != nix::unistd::geteuid().as_raw() {
            refuse!(
                "the spool {shown} is another user's, or all can write to it",
                "pass --spool DIR with a directory of your own"
            );
        }
        crate::core::format::output::check(&dir.join(EXTENSION))?;
        let (unwritten, queue, passed_over) = Default::default();
        let mut spool = Self {
            dir: dir.into(),
            limit,
            unwritten,
            queue,
            size: 0,
            listed_at: Instant::now(),
            passed_over,
            has_just_failed: false,
        };
        spool.list();
        Ok(spool)
    }

    fn list(&mut self) {
        self.queue = self.files().into();
        self.size = self.queue.iter().map(|(_, size)| size).sum();
        self.listed_at = Instant::now();
    }

    /// Tells whether the file was still there.
    fn remove(&mut self, index: usize) -> bool {
        let Some((path, size)) = self.queue.remove(index) else { return false };
        self.size -= size;
        self.passed_over.remove(&path);
        fs::remove_file(path).is_ok()
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Oldest first, with their sizes.
    fn files(&self) -> Vec<(PathBuf, u64)> {
        let entries = fs::read_dir(&self.dir)
            .into_iter()
            .flatten()
            .flatten()
            .filter(|entry| entry.path().extension().is_some_and(|end| end == EXTENSION));
        let mut files: Vec<_> = entries
            .filter_map(|entry| Some((entry.path(), entry.metadata().ok().filter(fs::Metadata::is_file)?.len())))
            .collect();
        files.sort();
        files
    }

    pub fn waiting(&self) -> usize {
        self.files().len() + self.unwritten.len()
    }

    fn write(&self, window: &Window) -> io::Result<(PathBuf, u64)> {
        let mut file = tempfile::NamedTempFile::new_in(&self.dir)?;
        file.write_all(&[&serde_json::to_vec(window)?, &b"\n"[..], &window.body].concat())?;
        let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        let path = self.dir.join(format!("{time:020}-{}.{EXTENSION}", std::process::id()));
        let size = file.persist(&path)?.metadata()?.len();
        Ok((path, size))
    }

    /// Returns what went wrong, if anything did.
    pub fn add(&mut self, window: Window) -> Option<String> {
        self.unwritten.push_back(window);
        let (mut failure, mut dropped) = (None, 0);
        while failure.is_none()
            && let Some(window) = self.unwritten.back()
        {
            match self.write(window) {
                Ok((path, size)) => {
                    self.unwritten.pop_back();
                    self.queue.push_back((path, size));
                    self.size += size;
                }
                Err(error) => {
                    failure = Some(format!(
                        "cannot write to the spool {}: {}; windows wait in memory",
                        self.dir.display(),
                        error.kind()
                    ))
                }
            }
        }
        while self.unwritten.iter().map(|window| window.body.len()).sum::<usize>() > MAX_UNWRITTEN {
            dropped += usize::from(self.unwritten.pop_front().is_some());
        }
        if self.listed_at.elapsed() > LIST_INTERVAL {
            self.list();
        }
        while self.size > self.limit && self.queue.len() > 1 {
            dropped += usize::from(self.remove(0));
        }
        if dropped > 0 {
            Some(format!("the spool is full, and its {dropped} oldest windows were dropped"))
        } else {
            failure
        }
    }

    /// A file that is no window is removed.
    fn claim_file(&mut self) -> Option<(Window, Claim)> {
        let mut passed = 0;
        while passed < self.queue.len() {
            let index = if self.has_just_failed { self.queue.len() - 1 - passed } else { passed };
            let (path, _) = &self.queue[index];
            if self.passed_over.contains(path) {
                passed += 1;
                continue;
            }
            match take(path) {
                Ok(Some(claimed)) => return Some(claimed),
                Err(error) if error.kind() != io::ErrorKind::NotFound => passed += 1,
                _ => drop(self.remove(index)),
            }
        }
        None
    }

    /// The oldest window; but after a failure the newest, so that no number of bad ones holds it up.
    pub fn claim(&mut self) -> Option<(Window, Claim)> {
        if self.queue.is_empty() {
            self.list();
        }
        self.claim_file().or_else(|| {
            self.passed_over.clear();
            self.has_just_failed = false;
            self.unwritten.pop_front().map(|window| (window, Claim::Memory)).or_else(|| self.claim_file())
        })
    }

    /// Whether a window that has failed is yet to be tried again.
    pub fn has_failed_window(&self) -> bool {
        !self.passed_over.is_empty()
    }

    /// Ends a claim. A window that is not done with waits again.
    pub fn release(&mut self, window: Window, claim: Claim, is_done: bool) {
        self.has_just_failed = !is_done;
        match claim {
            Claim::File(path, _) if is_done => {
                if let Some(index) = self.queue.iter().position(|(known, _)| *known == path) {
                    self.remove(index);
                } else {
                    // If it stays, it is only sent twice.
                    let _ = fs::remove_file(path);
                }
            }
            Claim::File(path, _) => drop(self.passed_over.insert(path)),
            Claim::Memory if !is_done => self.unwritten.push_back(window),
            Claim::Memory => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn window(from: u64) -> Window {
        Window { name: "shop{}".into(), from, until: from + 1, body: vec![b'\n'; 1000] }
    }

    #[test]
    fn a_full_spool_drops_its_oldest_and_the_next_run_sends_the_rest_past_one_that_fails() {
        let dir = tempfile::tempdir().unwrap();
        let mut spool = Spool::open(dir.path(), 2500).unwrap();
        assert_eq!([1, 2, 3].map(|from| spool.add(window(from)).is_some()), [false, false, true]);
        let mut next_run = Spool::open(dir.path(), 2500).unwrap();
        let mut send = |is_taken| {
            let (window, claim) = next_run.claim()?;
            let seen = (window.from, window.body.len());
            next_run.release(window, claim, is_taken);
            Some(seen)
        };
        assert_eq!([false, true, true, true].map(&mut send), [Some((2, 1000)), Some((3, 1000)), Some((2, 1000)), None]);
    }

    #[test]
    fn a_window_that_another_run_is_sending_is_passed_over() {
        let dir = tempfile::tempdir().unwrap();
        let mut spool = Spool::open(dir.path(), u64::MAX).unwrap();
        assert_eq!([spool.add(window(1)), spool.add(window(2))], [None, None]);
        let _being_sent = spool.claim().unwrap();
        assert_eq!(Spool::open(dir.path(), u64::MAX).unwrap().claim().unwrap().0.from, 2);
    }
}
