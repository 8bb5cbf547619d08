//! `/tmp/perf-PID.map`, and snapshots of it for `stackweave perfmap`.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use stackweave_jvmti::{CompiledMethod, Event, Jvmti};
use stackweave_wire::map_style::MapStyle;

use crate::map_lines::{Namer, push_line};
use crate::{lock, warn};

/// The file is rewritten when the lines of unloaded code pass both this size and that of the live ones.
const MAX_DEAD_BYTES: u64 = 4 << 20;

const EVENTS: [Event; 3] = [Event::DynamicCodeGenerated, Event::CompiledMethodLoad, Event::CompiledMethodUnload];

struct MapFile {
    path: String,
    file: File,
    /// The offset and length of the lines for each address at which live code starts.
    live: BTreeMap<usize, (u64, u64)>,
    size: u64,
    dead: u64,
    /// The lines of a VM that is starting. It makes a thousand stubs, and a write for each would show in its start.
    early: Option<Vec<u8>>,
}

/// Anyone can plant a link or a FIFO in /tmp, so the file is checked before it is emptied.
fn open_own(path: &str) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.read(true).append(true).create(true).mode(0o644).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    let file = options.open(path).map_err(|error| match error.raw_os_error() {
        Some(libc::ELOOP) => io::Error::other("it is a symbolic link"),
        _ => error,
    })?;
    let facts = file.metadata()?;
    if !facts.is_file() || facts.nlink() != 1 || facts.uid() != nix::unistd::geteuid().as_raw() {
        return Err(io::Error::other("it is a link, a special file or another user's"));
    }
    // ext4 flushes a file that has been truncated when it is closed, which would delay the JVM's exit.
    if facts.len() > 0 {
        file.set_len(0)?;
    }
    Ok(file)
}

impl MapFile {
    fn create(path: String) -> Result<Self, String> {
        let file =
            open_own(&path).map_err(|error| format!("cannot write {path}: {error}; perf will lack Java names"))?;
        Ok(Self { path, file, live: BTreeMap::new(), size: 0, dead: 0, early: None })
    }

    fn write_early_lines(&mut self) -> io::Result<()> {
        self.early.take().map_or(Ok(()), |lines| self.file.write_all(&lines))
    }

    fn remove(&mut self, address: usize) {
        self.dead += self.live.remove(&address).map_or(0, |(_, length)| length);
    }

    fn add(&mut self, address: usize, lines: &str) -> io::Result<()> {
        self.remove(address);
        match &mut self.early {
            Some(early) => early.extend(lines.as_bytes()),
            None => self.file.write_all(lines.as_bytes())?,
        }
        self.live.insert(address, (self.size, lines.len() as u64));
        self.size += lines.len() as u64;
        if self.dead > MAX_DEAD_BYTES.max(self.size - self.dead) { self.compact() } else { Ok(()) }
    }

    fn compact(&mut self) -> io::Result<()> {
        self.write_early_lines()?;
        let fresh_path = format!("{}.new", self.path);
        let fresh = open_own(&fresh_path)?;
        let (mut writer, mut lines, mut size) = (BufWriter::new(&fresh), Vec::new(), 0);
        let copied = self.live.values_mut().try_for_each(|(offset, length)| {
            lines.resize(*length as usize, 0);
            self.file.read_exact_at(&mut lines, *offset)?;
            (*offset, size) = (size, size + *length);
            writer.write_all(&lines)
        });
        let replaced = copied.and_then(|()| writer.flush()).and_then(|()| fs::rename(&fresh_path, &self.path));
        drop(writer);
        replaced.inspect_err(|_| _ = fs::remove_file(&fresh_path))?;
        (self.file, self.size, self.dead) = (fresh, size, 0);
        Ok(())
    }
}

struct Snapshot {
    namer: Namer,
    file: Mutex<io::Result<File>>,
}

/// No lock here is held across a call into the VM, which could stop the caller for a safepoint.
pub struct Maps {
    namer: Mutex<Arc<Namer>>,
    current: Mutex<Option<MapFile>>,
    snapshot: Mutex<Option<Arc<Snapshot>>>,
    /// Whether the map is kept for the JVM's whole life, and not only during recordings.
    kept: AtomicBool,
    following: AtomicBool,
}

impl Maps {
    pub fn new(style: MapStyle) -> Self {
        Self {
            namer: Mutex::new(Arc::new(Namer::new(style))),
            current: Mutex::default(),
            snapshot: Mutex::default(),
            kept: AtomicBool::new(false),
            following: AtomicBool::new(false),
        }
    }

    pub fn is_kept(&self) -> bool {
        self.kept.load(SeqCst) && lock(&self.current).is_some()
    }

    /// The events also make the compilers record which inlined method each instruction belongs to.
    fn follow(&self, jvmti: Jvmti, on: bool) -> Result<(), String> {
        self.following.store(on, SeqCst);
        EVENTS.into_iter().try_for_each(|event| jvmti.notify(event, on)).map_err(|error| error.to_string())
    }

    fn open(&self, jvmti: Jvmti) -> Result<(), String> {
        self.follow(jvmti, true)?;
        *lock(&self.current) = Some(MapFile::create(format!("/tmp/perf-{}.map", std::process::id()))?);
        Ok(())
    }

    fn replay(jvmti: Jvmti) -> Result<(), String> {
        let existing = [Event::DynamicCodeGenerated, Event::CompiledMethodLoad];
        existing.into_iter().try_for_each(|event| jvmti.generate_events(event)).map_err(|error| error.to_string())
    }

    /// Keeps the map from the VM's start to its end. The file is empty until [`Self::vm_is_live`].
    pub fn keep(&self, jvmti: Jvmti, style: MapStyle) -> Result<(), String> {
        if self.kept.swap(true, SeqCst) {
            return Ok(());
        }
        *lock(&self.namer) = Arc::new(Namer::new(style));
        self.open(jvmti)?;
        lock(&self.current).iter_mut().for_each(|map| map.early = Some(Vec::new()));
        Ok(())
    }

    pub fn vm_is_live(&self) {
        self.write(MapFile::write_early_lines);
    }

    fn write(&self, change: impl FnOnce(&mut MapFile) -> io::Result<()>) {
        let mut current = lock(&self.current);
        if let Some(map) = current.as_mut()
            && let Err(error) = change(map)
        {
            warn(format_args!("stopped writing {}: {error}", map.path));
            *current = None;
        }
    }

    /// Keeps the map of a running VM until [`Self::release`].
    pub fn borrow(&self, jvmti: Jvmti) -> Result<(), String> {
        if self.kept.load(SeqCst) { Ok(()) } else { self.open(jvmti).and_then(|()| Self::replay(jvmti)) }
    }

    pub fn release(&self, jvmti: Jvmti) {
        if !self.kept.load(SeqCst) {
            let _ = self.follow(jvmti, false);
            *lock(&self.current) = None;
        }
    }

    pub fn snapshot(&self, jvmti: Jvmti, style: MapStyle, file: File) -> Result<(), String> {
        let snapshot = Arc::new(Snapshot { namer: Namer::new(style), file: Mutex::new(Ok(file)) });
        let was_following = self.following.load(SeqCst);
        *lock(&self.snapshot) = Some(snapshot.clone());
        let replayed = self.follow(jvmti, true).and_then(|()| Self::replay(jvmti));
        *lock(&self.snapshot) = None;
        self.follow(jvmti, was_following).and(replayed)?;
        lock(&snapshot.file).as_ref().map(drop).map_err(|error| format!("cannot write the map: {error}"))
    }

    fn add(&self, address: usize, lines: impl Fn(&Namer) -> String) {
        let snapshot = lock(&self.snapshot).clone();
        if let Some(snapshot) = &snapshot {
            let lines = lines(&snapshot.namer);
            let mut file = lock(&snapshot.file);
            if let Ok(Err(error)) = file.as_mut().map(|file| file.write_all(lines.as_bytes())) {
                *file = Err(error);
            }
        }
        // A snapshot replays code that the map has already.
        if lock(&self.current).as_ref().is_none_or(|map| snapshot.is_some() && map.live.contains_key(&address)) {
            return;
        }
        let namer = lock(&self.namer).clone();
        let lines = lines(&namer);
        self.write(|map| map.add(address, &lines));
    }

    pub fn method_loaded(&self, jvmti: Jvmti, code: &CompiledMethod<'_>) {
        self.add(code.address, |namer| namer.lines(jvmti, code));
    }

    pub fn stub_generated(&self, name: &str, address: usize, size: usize) {
        self.add(address, |_| {
            let mut line = String::new();
            push_line(&mut line, address, size, name);
            line
        });
    }

    pub fn method_unloaded(&self, address: usize) {
        if let Some(map) = lock(&self.current).as_mut() {
            map.remove(address);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_follows_the_live_code_under_churn() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("map").to_str().unwrap().to_owned();
        let mut map = MapFile::create(path.clone()).unwrap();
        map.add(0x10, "10 8 lasting\n").unwrap();
        for round in 0..3000 {
            map.add(0x20, &format!("20 8 {round}{}\n", "x".repeat(4000))).unwrap();
        }
        let text = fs::read_to_string(path).unwrap();
        assert!(text.len() < 5 << 20, "{} bytes", text.len());
        assert!(text.starts_with("10 8 lasting\n"));
        assert!(text.lines().last().unwrap().starts_with("20 8 2999x"));
    }
}
