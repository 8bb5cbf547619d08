//! `stackweave agent-path`.

use std::path::PathBuf;

use anyhow::Result;

use crate::core::runtime::bundle::Bundle;

#[derive(clap::Args)]
pub struct Arguments {
    /// Unpack into this directory [default: one below /var/tmp that all can read]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
}

pub fn run(arguments: &Arguments) -> Result<u8> {
    let bundle = arguments.dir.as_deref().map_or_else(Bundle::standard, Bundle::at)?;
    bundle.sidecar()?;
    let agent = bundle.agent()?;
    super::print(|out| writeln!(out, "{}", agent.display()))
}
