//! Deno. Its V8 tells nothing of its layout, so its perf map gives the names.

use anyhow::Result;

use super::Runtime;
use super::instance::{Host, Instance};
use crate::core::process::launch::Launch;

const VARIABLE: &str = "DENO_V8_FLAGS";
const FLAGS: &str = "--perf-basic-prof,--interpreted-frames-native-stack,--no-logfile-per-isolate,--logfile=+";

pub struct Deno;

impl Runtime for Deno {
    fn name(&self) -> &'static str {
        "Deno"
    }

    fn detect(&self, _: &Host<'_>) -> Option<Box<dyn Instance>> {
        None
    }

    fn is_command(&self, command: &Launch) -> bool {
        command.is_binary_named(&["deno"])
    }

    /// The user's own flags come later, and so have the last word.
    fn prepare(&self, command: &mut Launch) -> Result<()> {
        if self.is_command(command) {
            let own = std::env::var_os(VARIABLE).filter(|own| !own.is_empty());
            command
                .environment
                .push((VARIABLE, [FLAGS.into()].into_iter().chain(own).collect::<Vec<_>>().join(",".as_ref())));
        }
        Ok(())
    }
}
