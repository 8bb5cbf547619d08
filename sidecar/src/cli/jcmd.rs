//! `stackweave jcmd`.

use std::io::{BufRead, BufReader, IsTerminal, Read};

use anyhow::Result;

use crate::core::advice::Advice;
use crate::core::process::find;
use crate::core::runtime::hotspot::attach;
use crate::core::text::printable;

#[derive(clap::Args)]
pub struct Arguments {
    /// A pid, or a name that matches one process
    pid: String,
    /// Such as Thread.print, GC.class_histogram or `GC.heap_dump FILE`; paths are the JVM's own
    #[arg(trailing_var_arg = true, allow_hyphen_values = true, default_value = "help")]
    command: Vec<String>,
}

pub fn run(arguments: &Arguments) -> Result<u8> {
    let target = attach::check(find::process(&arguments.pid)?, false)?;
    // The JVM splits the command at spaces, except in quotes.
    let quoted = |(index, word): (usize, &String)| match word.split_once('=') {
        _ if index == 0 || !word.contains(' ') || word.contains(['"', '\'']) => word.clone(),
        Some((key, value)) => format!("{key}=\"{value}\""),
        None => format!("\"{word}\""),
    };
    let command = arguments.command.iter().enumerate().map(quoted).collect::<Vec<_>>().join(" ");
    // A heap dump takes as long as it takes.
    let (status, reply) = target.send("jcmd", [command.as_bytes(), b"", b""], None)?;
    if status != 0 {
        let mut reason = Vec::new();
        reply.take(1 << 16).read_to_end(&mut reason)?;
        let cause = format!("the JVM refused the command: {}", String::from_utf8_lossy(&reason).trim());
        return Err(Advice::new(cause, format!("`stackweave jcmd {} help` lists its commands", arguments.pid)).into());
    }
    super::print(|out| match std::io::stdout().is_terminal() {
        true => BufReader::new(reply).split(b'\n').try_for_each(|line| {
            writeln!(out, "{}", printable(&String::from_utf8_lossy(&line?).replace('\t', "        ")))
        }),
        false => std::io::copy(&mut &reply, out).map(drop),
    })
}
