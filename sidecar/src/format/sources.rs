//! Finds the source file that a frame names, which may have been elsewhere when it was built or run.

use std::cell::OnceCell;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::core::process::Root;

const MAX_SOURCE: u64 = 32 << 20;
/// A search looks at no more entries.
const MAX_ENTRIES: usize = 200_000;

pub struct SourceFiles {
    dirs: Vec<PathBuf>,
    /// All files below them.
    listing: OnceCell<Vec<PathBuf>>,
}

fn read(path: &Path) -> Option<String> {
    let file = Root::open_own_file(&path.canonicalize().ok()?).ok()?.take(MAX_SOURCE);
    let mut bytes = Vec::new();
    encoding_rs_io::DecodeReaderBytes::new(file).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').into())
}

/// How many of their last parts two paths have in common.
fn common_end(one: &Path, other: &Path) -> usize {
    one.iter().rev().zip(other.iter().rev()).take_while(|(one, other)| one == other).count()
}

impl SourceFiles {
    pub fn new(dirs: Vec<PathBuf>) -> Self {
        Self { dirs, listing: OnceCell::new() }
    }

    fn list(&self) -> Vec<PathBuf> {
        let (mut files, mut dirs, mut seen) = (Vec::new(), std::collections::VecDeque::from(self.dirs.clone()), 0);
        while let Some(dir) = dirs.pop_front().filter(|_| seen < MAX_ENTRIES) {
            for entry in dir.read_dir().into_iter().flatten().flatten().take(MAX_ENTRIES - seen) {
                seen += 1;
                match entry.file_type() {
                    _ if entry.file_name().as_encoded_bytes().starts_with(b".") => {}
                    Ok(kind) if kind.is_dir() => dirs.push_back(entry.path()),
                    _ => files.push(entry.path()),
                }
            }
        }
        files
    }

    /// Its path and its text. A method's file has no directory, so the package in `method` gives that.
    /// Of two files that fit as well, neither is taken.
    pub fn find(&self, file: &str, method: Option<&str>) -> Option<(PathBuf, String)> {
        let package = method.and_then(|method| method.rsplitn(3, '.').nth(2)).unwrap_or_default();
        let wanted = Path::new(&package.replace('.', "/")).join(file.trim_start_matches("file://"));
        if let Some(text) = Some(&wanted).filter(|path| path.is_absolute()).and_then(|path| read(path)) {
            return Some((wanted, text));
        }
        let listing = self.listing.get_or_init(|| self.list());
        let best = listing.iter().map(|path| common_end(path, &wanted)).max().filter(|parts| *parts > 0)?;
        let mut fitting = listing.iter().filter(|path| common_end(path, &wanted) == best);
        let path = fitting.next()?;
        let text = read(path)?;
        fitting.all(|other| read(other).as_ref() == Some(&text)).then(|| (path.clone(), text))
    }
}
