//! The file in which HotSpot publishes its counters, unless it runs with -XX:-UsePerfData.

use std::io::Read;
use std::path::Path;

use crate::core::process::Process;

const MAX_SIZE: u64 = 2 << 20;

pub fn file(process: Process) -> Option<std::fs::File> {
    let is_counters = |path: &Path| {
        path.parent().and_then(Path::file_name).is_some_and(|dir| dir.as_encoded_bytes().starts_with(b"hsperfdata_"))
    };
    let mapping = process.mappings().ok()?.into_iter().find(|mapping| is_counters(&mapping.path))?;
    mapping.open(process, process.root().ok().as_ref())
}

/// The first digit of this counter, which the JDK's own tools go by (`RuntimeService::init` in runtimeService.cpp).
pub fn takes_attach(process: Process) -> Option<bool> {
    const NAME: &[u8] = b"sun.rt.jvmCapabilities\0";
    let mut bytes = Vec::new();
    file(process)?.take(MAX_SIZE).read_to_end(&mut bytes).ok()?;
    match bytes.get(memchr::memmem::find(&bytes, NAME)? + NAME.len())? {
        b'0' => Some(false),
        b'1' => Some(true),
        _ => None,
    }
}
