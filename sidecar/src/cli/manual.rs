//! `stackweave manual`: shell completions and man pages.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::CommandFactory;

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Arguments {
    /// Print the completions for this shell
    #[arg(long, value_name = "SHELL")]
    completions: Option<clap_complete::Shell>,
    /// Write the man pages into this directory
    #[arg(long, value_name = "DIR")]
    man: Option<PathBuf>,
}

pub fn run(arguments: &Arguments) -> Result<u8> {
    let (mut command, mut script) = (super::Cli::command(), Vec::new());
    if let Some(shell) = arguments.completions {
        clap_complete::generate(shell, &mut command, "stackweave", &mut script);
    }
    if let Some(dir) = &arguments.man {
        std::fs::create_dir_all(dir)
            .and_then(|()| clap_mangen::generate_to(command, dir))
            .with_context(|| format!("cannot write to {}", dir.display()))?;
    }
    super::print(|out| out.write_all(&script))
}
