//! Bun, whose JavaScriptCore can write a jitdump file. That names what it has compiled, and not what it interprets.

use anyhow::Result;

use super::Runtime;
use super::instance::{Host, Instance};
use crate::core::model::{Frame, Kind, Tier};
use crate::core::process::launch::Launch;
use crate::core::symbol::Elf;

const VARIABLE: &str = "BUN_JSC_useJITDump";
const TIERS: [(&str, Tier); 3] =
    [("JSC-Baseline: ", Tier::Baseline), ("JSC-DFG: ", Tier::Optimised), ("JSC-FTL: ", Tier::Optimised)];

pub struct Bun;

/// A Bun that does not know an option refuses to start.
fn knows_variable(command: &Launch) -> Option<bool> {
    let constants = Elf::open(std::fs::File::open(&command.program).ok()?)?.contents(".rodata")?;
    Some(memchr::memmem::find(&constants, VARIABLE.strip_prefix("BUN_")?.as_bytes()).is_some())
}

impl Runtime for Bun {
    fn name(&self) -> &'static str {
        "Bun"
    }

    fn detect(&self, _: &Host<'_>) -> Option<Box<dyn Instance>> {
        None
    }

    fn is_command(&self, command: &Launch) -> bool {
        command.is_binary_named(&["bun", "bun.exe"])
    }

    fn prepare(&self, command: &mut Launch) -> Result<()> {
        if self.is_command(command) && std::env::var_os(VARIABLE).is_none() && knows_variable(command) == Some(true) {
            command.environment.push((VARIABLE, "1".into()));
        }
        Ok(())
    }

    /// A name ends in `#` and a hash of its function's text, which is all that sets an anonymous one apart.
    fn parse_jit_name(&self, name: &str) -> Option<Frame> {
        let (function, tier) = TIERS.iter().find_map(|(mark, tier)| Some((name.strip_prefix(mark)?, *tier)))?;
        let name = match function.rsplit_once('#') {
            Some(("", hash)) => format!("<anonymous>#{hash}"),
            Some((name, _)) => name.into(),
            None => function.into(),
        };
        Some(Frame { tier, ..Frame::new(name, Kind::Jit) })
    }
}
