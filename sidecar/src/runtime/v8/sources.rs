//! A process's source maps, which are read inside its root.

use std::io::{self, Read};
use std::path::Path;

use stackweave_node::Function;
use stackweave_node::source_map::SourceMaps;

use crate::core::advice::Advice;
use crate::core::process::Root;

const MAX_SOURCE_FILE: u64 = 128 << 20;

fn read_source(root: &Root, path: &Path) -> io::Result<Vec<u8>> {
    let file = root.open_file(path)?;
    if file.metadata()?.len() > MAX_SOURCE_FILE {
        return Err(io::Error::other(format!("it is larger than {} MB", MAX_SOURCE_FILE >> 20)));
    }
    let mut bytes = Vec::new();
    file.take(MAX_SOURCE_FILE).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Without a root, which is also how they are turned off, there are none.
#[derive(Default)]
pub struct Sources(SourceMaps);

impl Sources {
    pub fn original(&mut self, function: &Function, root: Option<&Root>) -> Option<Function> {
        let root = root?;
        self.0.original(function, &|path| read_source(root, path))
    }

    pub fn set_text(&mut self, file: &str, text: &str, root: Option<&Root>) {
        if let Some(root) = root {
            self.0.set_text(file, text, &|path| read_source(root, path));
        }
    }

    pub fn follows_another(&self, function: &Function) -> bool {
        self.0.follows_another(function)
    }

    /// On the maps that could not be used since it was last asked.
    pub fn note(&mut self) -> Option<Advice> {
        let failures = std::mem::take(&mut self.0.failures);
        let ((file, reason), others) = failures.split_first()?;
        let more =
            if others.is_empty() { String::new() } else { format!(", nor those of {} other files", others.len()) };
        let cause = format!("cannot use the source map of {file} ({reason}){more}, so generated names are shown");
        let cure = if reason.contains(" MB") {
            "none is needed if the generated names will do; --no-source-maps saves the memory"
        } else {
            "deploy the map beside the file, or pass --no-source-maps"
        };
        Some(Advice::new(cause, cure))
    }
}
