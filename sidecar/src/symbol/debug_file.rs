//! Finds the symbols that were stripped from a file. What is found must match by build id or checksum.

use std::io::Write;
use std::path::{Path, PathBuf};

use super::debuginfod;
use super::elf::{Elf, c_string};
use crate::core::process::Root;

const MAX_MINI_DEBUG_INFO: usize = 64 << 20;

#[derive(Clone, Debug, Default)]
pub struct SearchPaths {
    /// A directory that mirrors the target's root.
    pub symfs: Option<PathBuf>,
    pub debug_dirs: Vec<PathBuf>,
}

fn below(dir: &Path, path: &Path) -> PathBuf {
    dir.join(path.strip_prefix("/").unwrap_or(path))
}

fn checksum(file: &Elf) -> Option<u32> {
    let mut sum = crc32fast::Hasher::new();
    for offset in (0..file.length().min(1 << 32)).step_by(1 << 20) {
        sum.update(&file.read(offset, (file.length() - offset).min(1 << 20))?);
    }
    Some(sum.finalize())
}

impl SearchPaths {
    /// The copy of a file under `--symfs`.
    pub fn mirrored(&self, path: &Path) -> Option<Elf> {
        Elf::open(Root::open(self.symfs.as_ref()?).ok()?.open_file(path).ok()?)
    }

    /// Looks where gdb does, in the target's root, under `--symfs` and in ours, in `--debug-dir`, and in debuginfod's cache.
    pub fn separate(&self, file: &Elf, path: &Path, root: Option<&Root>) -> Option<Elf> {
        let (build_id, link) = (file.build_id().filter(|id| id.len() > 2), file.contents(".gnu_debuglink"));
        let link_name = link.as_ref().map(|link| PathBuf::from(String::from_utf8_lossy(c_string(link, 0)).as_ref()));
        let dir = path.parent()?;
        let places = |debug: &Path| {
            let by_id = build_id.iter().map(|id| debug.join(".build-id").join(&id[..2]).join(&id[2..]));
            // The last two are the layout of perf's build id cache.
            let by_id = by_id.flat_map(|stem| [stem.with_extension("debug"), stem.join("debug"), stem.join("elf")]);
            let by_link = link_name.iter().flat_map(|name| [below(debug, dir).join(name), debug.join(name)]);
            by_id.chain(by_link).collect::<Vec<_>>()
        };
        let mut standard = places(Path::new("/usr/lib/debug"));
        standard.extend(link_name.iter().flat_map(|name| [dir.join(name), dir.join(".debug").join(name)]));
        let (host, symfs) =
            (Root::open(Path::new("/")).ok()?, self.symfs.as_ref().and_then(|dir| Root::open(dir).ok()));
        let roots = root.into_iter().chain(&symfs).chain([&host]);
        let opened = roots.flat_map(|root| standard.iter().filter_map(|place| root.open_file(place).ok()));
        let chosen = self
            .debug_dirs
            .iter()
            .filter_map(|dir| dir.canonicalize().ok())
            .flat_map(|debug| places(&debug).into_iter().chain(path.file_name().map(|name| debug.join(name))));
        let opened = opened.chain(chosen.filter_map(|place| host.open_file(&place).ok()));
        let cached = build_id.iter().filter_map(|id| debuginfod::cached(id));
        opened.filter_map(Elf::open).chain(self.mirrored(path)).chain(cached).find(|found| {
            let matches = || match (&build_id, link.as_ref().and_then(|link| link.last_chunk())) {
                (Some(_), _) => found.build_id() == build_id,
                (None, sum) => sum.is_some_and(|sum| checksum(found) == Some(u32::from_le_bytes(*sum))),
            };
            let adds = |name| found.section(name).is_some() && file.section(name).is_none();
            (adds(".debug_info") || adds(".symtab")) && matches()
        })
    }
}

struct Bounded(Vec<u8>);

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        if self.0.len() > MAX_MINI_DEBUG_INFO {
            Err(std::io::ErrorKind::FileTooLarge.into())
        } else {
            self.0.write(bytes)
        }
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// MiniDebugInfo: a compressed symbol table inside the file, as on Fedora and RHEL.
pub fn embedded(file: &Elf) -> Option<Elf> {
    let (packed, mut plain) = (file.contents(".gnu_debugdata")?, Bounded(Vec::new()));
    lzma_rs::xz_decompress(&mut packed.as_slice(), &mut plain).ok()?;
    Elf::from_bytes(plain.0)
}
