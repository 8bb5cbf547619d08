//! Tails the perf map and the jitdump files of one process.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::growth::{Growth, Step};
use super::trim::trim;
use super::{Jitdump, Parser, PerfMap, Store};
use crate::core::advice::Advice;
use crate::core::model::{Mapping, Timestamp};
use crate::core::process::{Process, Root, perf_map_path};

/// Between looks at the map's path, for a map that has appeared or been replaced.
const LOOK_INTERVAL: Duration = Duration::from_millis(10);
/// One file gets no longer than this at a time, so that a huge one cannot hold a recording up for good.
const READ_TIME: Duration = Duration::from_secs(30);
/// Code is not replaced this soon after it has run, since a collection lies in between.
const TURNOVER: Duration = Duration::from_millis(6);
const FINGERPRINT: u64 = 256;

struct Tail {
    file: File,
    parser: Box<dyn Parser>,
    /// Whether its entries carry their own.
    has_times: bool,
    position: u64,
    /// The size and the time of change at the last read.
    stamp: (u64, i64, i64),
    /// The bytes before `position`, by which a rewrite in place is noticed.
    last_bytes: Vec<u8>,
}

impl Tail {
    fn new(file: File, parser: impl Parser + 'static) -> Self {
        Self { file, parser: Box::new(parser), has_times: false, position: 0, stamp: (0, 0, 0), last_bytes: Vec::new() }
    }

    fn bytes_before(&self, position: u64) -> Vec<u8> {
        let mut bytes = vec![0; position.min(FINGERPRINT) as usize];
        let read = self.file.read_exact_at(&mut bytes, position - position.min(FINGERPRINT));
        read.map_or(Vec::new(), |()| bytes)
    }

    /// Returns false if the file was rewritten, and must be read anew.
    /// New bytes count from their step's time, and past the last step from `time`.
    fn read(&mut self, time: Timestamp, steps: &[Step], store: &mut Store) -> bool {
        let Ok(facts) = self.file.metadata() else { return true };
        let stamp = (facts.len(), facts.mtime(), facts.mtime_nsec());
        if stamp == self.stamp && self.position >= stamp.0 {
            // A last line without its line break is complete once its writer has been quiet for a while.
            if facts.modified().ok().and_then(|time| time.elapsed().ok()) > Some(Duration::from_secs(5)) {
                self.parser.finish(time.nanos(), store);
            }
            return true;
        }
        let touched_only = stamp.0 == self.stamp.0 && stamp != self.stamp && self.position > 0;
        if touched_only || self.bytes_before(self.position) != self.last_bytes {
            return false;
        }
        self.stamp = stamp;
        let mut buffer = vec![0; (stamp.0.saturating_sub(self.position)).min(1 << 18) as usize];
        let deadline = Timestamp::now() + READ_TIME;
        while self.position < stamp.0 && !deadline.has_come() {
            let data = nix::unistd::lseek(&self.file, self.position as i64, nix::unistd::Whence::SeekData);
            self.position = data.map_or(self.position, |data| data as u64);
            let step = steps.iter().find(|step| step.length > self.position).cloned();
            let step = step.unwrap_or_else(|| Step { length: stamp.0, during: time..Timestamp::now(), after: time });
            let doubt = step.during.start..step.during.end - TURNOVER;
            store.set_written((!self.has_times).then_some(doubt.start.nanos()..doubt.end.nanos()));
            let since = step.after.min(doubt.end.max(doubt.start));
            let wanted = step.length.saturating_sub(self.position).min(buffer.len() as u64) as usize;
            let Ok(length @ 1..) = self.file.read_at(&mut buffer[..wanted], self.position) else { break };
            self.parser.push(&buffer[..length], since.nanos(), store);
            self.position += length as u64;
        }
        self.last_bytes = self.bytes_before(self.position);
        true
    }
}

#[derive(Default)]
pub struct Feed {
    pub store: Store,
    map: Option<Tail>,
    growth: Option<Arc<Growth>>,
    dumps: Vec<Tail>,
    next_look: Timestamp,
    last_read: Timestamp,
    skipped_earlier: u64,
    pub refusal: Option<Advice>,
}

fn inode(file: &File) -> Option<u64> {
    file.metadata().ok().map(|facts| facts.ino())
}

impl Feed {
    /// A forked child starts with its parent's code, and writes only what is new.
    pub fn forked(&self) -> Self {
        Self { store: self.store.clone(), ..Self::default() }
    }

    /// A runtime announces its jitdump file by mapping it. Bun's name ends in random letters.
    pub fn is_jitdump(mapping: &Mapping) -> bool {
        let name = mapping.file_name();
        let has_id = |rest: &str| rest.starts_with(|c: char| c.is_ascii_digit()) && !rest.contains('.');
        name.strip_prefix("jit-").is_some_and(|rest| rest.ends_with(".dump") || has_id(rest))
    }

    pub fn add_jitdump(&mut self, file: File, clock_offset: i64) {
        if self.dumps.len() < 16 && self.dumps.iter().all(|known| inode(&known.file) != inode(&file)) {
            self.dumps.push(Tail { has_times: true, ..Tail::new(file, Jitdump::new(clock_offset)) });
        }
    }

    pub fn set_map(&mut self, file: File) {
        self.skipped_earlier +=
            self.map.replace(Tail::new(file, PerfMap::default())).map_or(0, |old| old.parser.skipped());
    }

    pub(crate) fn has_map(&self) -> bool {
        self.map.is_some()
    }

    pub fn map_path(inner_pid: i32) -> PathBuf {
        perf_map_path(inner_pid)
    }

    /// Opens the process's map if there is a new one that can be believed.
    pub fn look_for_map(&mut self, process: Process, root: &Root, path: &Path, started: Option<SystemTime>) {
        if !self.next_look.has_come() {
            return;
        }
        self.next_look = Timestamp::now() + if self.map.is_some() { Duration::from_secs(1) } else { LOOK_INTERVAL };
        let shown = path.display();
        let (file, facts) = match root.open_file(path).and_then(|file| file.metadata().map(|facts| (file, facts))) {
            Ok(found) => found,
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return,
            Err(error) => {
                return self.refusal = Some(Advice::new(format!("cannot read {shown}: {error}"), "remove it"));
            }
        };
        if self.map.as_ref().is_some_and(|map| inode(&map.file) == Some(facts.ino())) {
            return;
        }
        // File times and start times are both rounded to a tick.
        let written = facts.modified().ok().map(|time| time + Duration::from_millis(30));
        self.refusal = if written.zip(started).is_some_and(|(written, started)| written < started) {
            Some(Advice::new(format!("{shown} is older than its process, and was not used"), "remove it"))
        } else if facts.uid() != 0 && process.status().is_ok_and(|status| status.uid != facts.uid()) {
            Some(Advice::new(
                format!("{shown} belongs to another user than its process, and was not used"),
                "remove it",
            ))
        } else {
            self.growth = Growth::watch(&file);
            self.set_map(file);
            None
        };
    }

    pub fn read(&mut self) {
        let time = std::mem::replace(&mut self.last_read, Timestamp::now());
        let steps = self.growth.as_ref().map(|growth| growth.steps()).unwrap_or_default();
        if let Some(mut map) = self.map.take() {
            if !map.read(steps.last().map_or(time, |_| self.last_read), &steps, &mut self.store) {
                map = Tail::new(map.file, PerfMap::default());
                map.read(time, &[], &mut self.store);
            }
            self.map = Some(map);
        }
        for dump in &mut self.dumps {
            // A jitdump's writer may map and extend it before it writes. It is never rewritten.
            dump.stamp = (0, 0, 0);
            dump.read(time, &[], &mut self.store);
        }
    }

    /// Gives the disk back what has been read of the map. It is for a map that is written for us alone.
    pub(crate) fn trim_map(&mut self) {
        let Some(map) = &mut self.map else { return };
        if trim(&map.file, map.position) {
            // Otherwise the new time of change would look like a rewrite.
            map.stamp = (0, 0, 0);
        }
    }

    /// For files that nobody writes to any more.
    pub fn read_to_end(&mut self) {
        self.read();
        if let Some(map) = &mut self.map {
            map.parser.finish(0, &mut self.store);
        }
    }

    pub fn skipped(&self) -> u64 {
        self.skipped_earlier + self.map.iter().chain(&self.dumps).map(|tail| tail.parser.skipped()).sum::<u64>()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;

    use super::*;

    fn name(feed: &mut Feed, root: &Root, started: Option<SystemTime>) -> Option<String> {
        feed.next_look = Timestamp::BOOT;
        feed.look_for_map(Process::current(), root, Path::new("/map"), started);
        feed.read();
        feed.store.name(0x10, Timestamp::now().nanos()).map(|name| name.to_string())
    }

    #[test]
    fn appends_rewrites_and_replacements_are_followed() {
        let dir = tempfile::tempdir().unwrap();
        let (path, root, mut feed) = (dir.path().join("map"), Root::open(dir.path()).unwrap(), Feed::default());
        fs::write(&path, "10 4 ha").unwrap();
        assert_eq!(name(&mut feed, &root, None), None);
        fs::OpenOptions::new().append(true).open(&path).unwrap().write_all(b"lf\n").unwrap();
        assert_eq!(name(&mut feed, &root, None).unwrap(), "half");
        fs::write(&path, "10 4 rewritten\n").unwrap();
        assert_eq!(name(&mut feed, &root, None).unwrap(), "rewritten");
        fs::remove_file(&path).unwrap();
        fs::write(&path, "10 4 replaced\n").unwrap();
        assert_eq!(name(&mut feed, &root, None).unwrap(), "replaced");
    }

    #[test]
    fn a_stale_map_and_a_fifo_are_refused_with_a_reason() {
        let dir = tempfile::tempdir().unwrap();
        let (path, root, mut feed) = (dir.path().join("map"), Root::open(dir.path()).unwrap(), Feed::default());
        fs::write(&path, "10 4 stale\n").unwrap();
        assert_eq!(name(&mut feed, &root, Some(SystemTime::now() + Duration::from_secs(1))), None);
        assert!(feed.refusal.take().unwrap().cause.contains("older"));
        fs::remove_file(&path).unwrap();
        nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
        assert_eq!(name(&mut feed, &root, None), None);
        assert!(feed.refusal.unwrap().cause.contains("not a regular file"));
    }
}
