//! `stackweave perfmap`.

use std::fs::{File, Permissions};
use std::io::{self, Read, Seek};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use stackweave_wire::control::Purpose;
use stackweave_wire::map_style::MapStyle;
use stackweave_wire::memfd;

use crate::core::advice::{Advice, Right, refuse};
use crate::core::process::{Process, Root, as_user, find};
use crate::core::runtime::hotspot::agent::link::Link;
use crate::core::runtime::hotspot::{Jvm, agent_of};
use crate::core::symbol::jit::Feed;

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_MAP: u64 = 2 << 30;

#[derive(clap::Args)]
pub struct Arguments {
    /// A pid, or a name that matches one process
    #[arg(required_unless_present = "all")]
    pid: Option<String>,
    /// Every JVM that can be seen
    #[arg(long, conflicts_with = "pid")]
    all: bool,
    /// perf-map-agent's options
    #[arg(long, value_name = "OPTION", value_delimiter = ',', value_parser = MapStyle::OPTIONS)]
    options: Vec<String>,
}

/// Replaces by renaming, so that no planted link is written through.
fn place(mut map: &File, dir: &Path, name: &Path) -> io::Result<()> {
    let mut file = tempfile::Builder::new().prefix(".stackweave-").tempfile_in(dir)?;
    map.rewind()?;
    io::copy(&mut map.take(MAX_MAP), &mut file)?;
    file.as_file().set_permissions(Permissions::from_mode(0o644))?;
    Ok(file.persist(dir.join(name.file_name().unwrap_or_default())).map(drop)?)
}

/// perf looks in a container's own /tmp under the inner pid, and older tools in ours under the outer one.
fn write_map(process: Process, style: MapStyle) -> Result<()> {
    let (map, status) = (memfd::create("stackweave-map")?, process.status()?);
    let link = Link::connect(process, agent_of(process)?, Purpose::PerfMap(style), &map, TIMEOUT)?;
    let (outer, inner) = (Feed::map_path(process.0), Feed::map_path(status.inner_tid));
    let their_tmp = process.root()?.resolve(Path::new("/tmp"))?;
    let identity = |facts: std::fs::Metadata| (facts.dev(), facts.ino());
    let is_shared = their_tmp.metadata().map(identity).ok() == std::fs::metadata("/tmp").map(identity).ok();
    // A map that the agent keeps current is better than a snapshot. In a shared /tmp, an inner pid is another's.
    if !is_shared
        && !link.keeps_map
        && let Err(error) = as_user(&status, || place(&map, &Root::path_of(&their_tmp), &inner))
    {
        Advice::fact(format!("cannot write {} inside the container: {}", inner.display(), error.kind()))
            .print("warning");
    }
    if !(is_shared && outer == inner && link.keeps_map) {
        place(&map, Path::new("/tmp"), &outer).with_context(|| format!("cannot write {}", outer.display()))?;
    }
    super::print(|out| writeln!(out, "{}", outer.display())).map(drop)
}

pub fn run(arguments: &Arguments) -> Result<u8> {
    let mut style = MapStyle::default();
    for option in &arguments.options {
        style.apply(option);
    }
    if let Some(word) = &arguments.pid {
        return write_map(find::process(word)?, style).map(|()| 0);
    }
    let jvms: Vec<Process> = Process::all().filter(|process| Jvm::is_in(*process)).collect();
    if jvms.is_empty() {
        let cure =
            Right::ReadProcesses.way().map(|way| format!("{way} to see those of other users")).unwrap_or_default();
        refuse!("no JVM is running that can be seen", "{cure}");
    }
    let failures = jvms
        .into_iter()
        .filter_map(|jvm| write_map(jvm, style).err())
        .inspect(|error| Advice::of(error).print("error"));
    Ok((failures.count() > 0).into())
}
