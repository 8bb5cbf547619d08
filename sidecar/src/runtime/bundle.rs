//! The agent that this binary carries, and the directory into which it is unpacked.

use std::fs::{self, DirBuilder, Permissions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::geteuid;

use crate::core::advice::refuse;

pub const AGENT: &[u8] = include_bytes!(env!("STACKWEAVE_AGENT_LIBRARY"));
pub const AGENT_NAME: &str = "libstackweave_agent.so";

/// A directory that all can read and that no other user can change or replace.
pub struct Bundle(PathBuf);

impl Bundle {
    pub fn at(dir: &Path) -> Result<Self> {
        let shown = dir.display();
        let missing: Vec<_> = dir.ancestors().take_while(|dir| !dir.as_os_str().is_empty() && !dir.exists()).collect();
        for dir in missing.into_iter().rev() {
            // The mode is set again because the umask may have narrowed it.
            match DirBuilder::new().mode(0o755).create(dir) {
                Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => Ok(()),
                made => made.and_then(|()| fs::set_permissions(dir, Permissions::from_mode(0o755))),
            }
            .with_context(|| format!("cannot create {shown}"))?;
        }
        let dir = dir.canonicalize().with_context(|| format!("cannot use {shown}"))?;
        let root_uid = fs::metadata("/")?.uid();
        for ancestor in dir.ancestors() {
            let facts = fs::metadata(ancestor)?;
            let sticky_parent = facts.mode() & 0o1000 != 0 && ancestor != dir;
            let owned = [0, root_uid, geteuid().as_raw()].contains(&facts.uid());
            let shared = facts.mode() & 0o002 != 0 || facts.mode() & 0o020 != 0 && facts.gid() != facts.uid();
            if !owned || shared && !sticky_parent {
                let ancestor = ancestor.display();
                refuse!(
                    "will not keep the agent in {shown}: another user can write to {ancestor}",
                    "pass `agent-path --dir DIR` with a directory of your own"
                );
            }
        }
        if statvfs(&dir)?.flags().contains(FsFlags::ST_NOEXEC) {
            refuse!("{shown} is mounted noexec, so no JVM could load the agent", "pass `agent-path --dir DIR`");
        }
        Ok(Self(dir))
    }

    /// A place that JVMs of other users can read too, if there is one. Each build has a directory of its own.
    pub fn standard() -> Result<Self> {
        let build = format!("{}-{:08x}", env!("CARGO_PKG_VERSION"), crc32fast::hash(AGENT));
        let own = format!("stackweave-{}", geteuid());
        let cache = std::env::home_dir().map(|home| home.join(".cache"));
        let places = [Some("/var/tmp".into()), Some(std::env::temp_dir()), cache, Some("/dev/shm".into())];
        let mut tries = places.into_iter().flatten().map(|place: PathBuf| Self::at(&place.join(&own).join(&build)));
        let first = tries.next().context("no place for the agent")?;
        first.or_else(|error| tries.find_map(Result::ok).ok_or(error))
    }

    /// Replaces a file by renaming, since a running JVM may have the old one mapped.
    pub fn put(&self, name: &str, content: &[u8]) -> Result<PathBuf> {
        let path = self.0.join(name);
        let safe = fs::symlink_metadata(&path).is_ok_and(|facts| facts.is_file() && facts.mode() & 0o777 == 0o755);
        if !safe || !fs::read(&path).is_ok_and(|present| present == content) {
            let write = || {
                let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
                file.write_all(content)?;
                file.as_file().set_permissions(Permissions::from_mode(0o755))?;
                anyhow::Ok(file.into_temp_path().persist(&path)?)
            };
            write().with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(path)
    }

    pub fn subdirectory(&self, name: &str) -> Result<Self> {
        Self::at(&self.0.join(name))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn agent(&self) -> Result<PathBuf> {
        self.put(AGENT_NAME, AGENT)
    }

    /// Puts this program beside the agent, where the agent's `start` looks for it.
    pub fn sidecar(&self) -> Result<PathBuf> {
        self.put("stackweave", &fs::read("/proc/self/exe").context("cannot read this program")?)
    }
}
