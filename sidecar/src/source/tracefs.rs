//! The kernel's tracepoints, from tracefs.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::OnceLock;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

use crate::core::process::Root;

const PLACES: [&str; 2] = ["/sys/kernel/tracing", "/sys/kernel/debug/tracing"];

/// Mounts it in a namespace that ends with the thread. The open directory keeps the mount alive, unseen by others.
fn mount_privately() -> Option<File> {
    let work = || {
        unshare(CloneFlags::CLONE_FS | CloneFlags::CLONE_NEWNS).ok()?;
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>).ok()?;
        mount(Some("tracefs"), PLACES[0], Some("tracefs"), MsFlags::empty(), None::<&str>).ok()?;
        File::open(format!("{}/events", PLACES[0])).ok()
    };
    std::thread::spawn(work).join().ok()?
}

/// The `events` directory, if we may read it.
fn events() -> Option<PathBuf> {
    static DIR: OnceLock<Option<File>> = OnceLock::new();
    let open = || PLACES.iter().find_map(|place| File::open(format!("{place}/events")).ok()).or_else(mount_privately);
    DIR.get_or_init(open).as_ref().map(Root::path_of)
}

fn read(name: &str, file: &str) -> Option<String> {
    if name.contains(['/', '.']) {
        return None;
    }
    let (system, event) = name.split_once(':')?;
    fs::read_to_string(events()?.join(system).join(event).join(file)).ok()
}

pub fn id(name: &str) -> Option<u64> {
    read(name, "id")?.trim().parse().ok()
}

/// Each field of a tracepoint's record, with its offset.
pub fn fields(name: &str) -> Vec<(String, usize)> {
    let field = |line: &str| {
        let (declaration, rest) = line.trim().strip_prefix("field:")?.split_once(';')?;
        let offset = rest.trim().strip_prefix("offset:")?.split(';').next()?.parse().ok()?;
        Some((declaration.rsplit([' ', '*']).next()?.split('[').next()?.to_owned(), offset))
    };
    read(name, "format")
        .unwrap_or_default()
        .lines()
        .filter_map(field)
        .filter(|(name, _)| !name.starts_with("common_"))
        .collect()
}

pub fn offset(name: &str, field: &str) -> Option<usize> {
    fields(name).into_iter().find(|(own, _)| own == field).map(|(_, offset)| offset)
}

/// `None` if tracefs cannot be read.
pub fn names() -> Option<Vec<String>> {
    let entries =
        |dir: PathBuf| fs::read_dir(dir).into_iter().flatten().flatten().filter(|entry| entry.path().is_dir());
    let of_system = |system: fs::DirEntry| {
        entries(system.path())
            .map(move |event| format!("{}:{}", system.file_name().display(), event.file_name().display()))
    };
    let mut names: Vec<String> = entries(events()?).flat_map(of_system).collect();
    names.sort();
    Some(names)
}
