//! The flags for a Node that we start, and the perf map that it then writes for us alone.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use stackweave_node::launch::{self, PRELOAD, PRELOAD_NAME};

use crate::core::model::Mapping;
use crate::core::process::launch::{Launch, which};
use crate::core::process::{LiveProcess, Process, ProcessView, perf_map_path};
use crate::core::runtime::bundle::Bundle;
use crate::core::symbol::jit::trim::trim;

pub const MAP_FLAG: &str = "--perf-basic-prof";
const MAX_FIRST_LINE: u64 = 256;

pub fn is_node(command: &Launch) -> bool {
    command.is_binary_named(&launch::PROGRAMS)
}

/// Such as `npm`, `npx` and `tsx`.
pub fn is_node_script(command: &Launch) -> bool {
    let mut start = Vec::new();
    let is_read =
        File::open(&command.program).and_then(|file| file.take(MAX_FIRST_LINE).read_to_end(&mut start)).is_ok();
    let text = String::from_utf8_lossy(&start);
    let interpreter = text.lines().next().and_then(|line| line.strip_prefix("#!")).unwrap_or_default();
    is_read && interpreter.split([' ', '/']).any(|word| launch::PROGRAMS.contains(&word))
}

pub fn runs_node(process: Process) -> bool {
    let is_node = |mapping: &Mapping| launch::PROGRAMS.contains(&mapping.file_name().as_str());
    process.mappings().is_ok_and(|mappings| mappings.iter().any(is_node))
}

/// Node takes `_` for `-` in its flags.
pub fn has_flag(word: &str, flag: &str) -> bool {
    word.replace('_', "-").contains(flag)
}

pub fn is_restricted(command: &Launch) -> bool {
    let restricts = |word: &OsString| word.to_string_lossy().contains(launch::RESTRICTING);
    command.arguments.iter().chain(&std::env::var_os("NODE_OPTIONS")).any(restricts)
}

/// Where the flags cannot be delivered, or Node would refuse to read the preload, its memory gives the names.
pub fn prepare(command: &mut Launch) -> Result<()> {
    if is_restricted(command) {
        return Ok(());
    }
    let is_on_path = which("node".as_ref()).is_some();
    let may_start_node = is_on_path && crate::core::runtime::of_command(command).is_none();
    if !is_node(command) && !may_start_node {
        return Ok(());
    }
    let Ok(bundle) = Bundle::standard().and_then(|bundle| bundle.subdirectory("node")) else { return Ok(()) };
    let preload = bundle.put(PRELOAD_NAME, PRELOAD.as_bytes())?.to_string_lossy().into_owned();
    if is_node(command) {
        command.insert_flags(launch::flags(&preload));
    }
    if is_on_path && let Some(path) = std::env::var_os("PATH") {
        bundle.put("node", launch::stand_in(&bundle.path().to_string_lossy(), &preload).as_bytes())?;
        command.environment.push(("PATH", [bundle.path().as_os_str(), &path].join(":".as_ref())));
    }
    Ok(())
}

/// Whether a Node has our flags, and did not ask for a map itself.
pub fn has_our_map(process: &dyn ProcessView) -> bool {
    let arguments = process.arguments();
    let is_preload = |word: &String| word.starts_with("--require=") && word.ends_with(&format!("/node/{PRELOAD_NAME}"));
    arguments.iter().any(is_preload)
        && arguments.iter().filter(|word| has_flag(word, MAP_FLAG)).count() == 1
        && !process.environment().iter().any(|entry| has_flag(entry, MAP_FLAG))
}

/// For a process whose map nobody reads any more.
pub fn trim_our_map(process: Process) {
    if has_our_map(&LiveProcess::new(process, None))
        && let Ok(status) = process.status()
        && let Ok(map) = process.root().and_then(|root| root.open_file(&perf_map_path(status.inner_tid)))
        && let Ok(facts) = map.metadata()
        && facts.uid() == status.uid
    {
        trim(&map, facts.len());
    }
}
