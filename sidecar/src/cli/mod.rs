//! The command line, with one file for each command.

mod agent_options;
mod agent_path;
mod agent_sidecar;
mod arguments;
mod convert;
mod delivery;
mod diff;
mod doctor;
mod dump;
mod gate;
mod jcmd;
pub mod list;
mod logging;
mod manual;
mod perfmap;
mod reading;
mod record;
mod report;
mod stat;
mod top;

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::core::advice::Advice;

/// Shows Java, JavaScript, Python, Go, other JIT code, native code and the kernel in one stack.
#[derive(Parser)]
#[command(name = "stackweave", version, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Log what it does to stderr; -vv and -vvv tell more
    #[arg(short, long, global = true, action = clap::ArgAction::Count, help_heading = "Debugging")]
    verbose: u8,
}

#[derive(Subcommand)]
enum Command {
    /// Profile a command, running processes, a cgroup or the whole machine
    Record(Box<record::Arguments>),
    /// Show the busiest functions, live, until Ctrl-C
    Top(top::Arguments),
    /// Print every thread's state and stack now, with no safepoint, or from a core file
    Dump(dump::Arguments),
    /// Count events, as `perf stat` does
    Stat(stat::Arguments),
    /// Print a profile as tables and a call tree
    Report(report::Arguments),
    /// Merge and convert folded text, perf script text, perf.data, pprof, JFR, .cpuprofile and thread dumps
    Convert(convert::Arguments),
    /// Compare two profiles
    Diff(diff::Arguments),
    /// List the events that this machine has
    List(list::Arguments),
    /// Tell what works on this host and target, and what would mend the rest
    Doctor(doctor::Arguments),
    /// Write /tmp/perf-PID.map for running JVMs, for perf and bcc
    Perfmap(perfmap::Arguments),
    /// Send a diagnostic command to a JVM, with no JDK tools
    Jcmd(jcmd::Arguments),
    /// Unpack the JVM agent and print its path, for -agentpath:
    AgentPath(agent_path::Arguments),
    /// Print a shell's completions, or write the man pages
    Manual(manual::Arguments),
    #[command(hide = true)]
    AgentSidecar(agent_sidecar::Arguments),
}

/// Prints data. A reader that has gone is no failure.
fn print(content: impl FnOnce(&mut dyn Write) -> std::io::Result<()>) -> Result<u8> {
    crate::core::format::output::write(Path::new("-"), content).map(|()| 0)
}

/// Prints for people. Unlike `eprintln!`, it cannot panic.
fn say(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    logging::start(cli.verbose);
    let outcome = match cli.command {
        Command::Record(arguments) => record::run(*arguments),
        Command::Top(arguments) => top::run(arguments),
        Command::Dump(arguments) => dump::run(arguments),
        Command::Stat(arguments) => stat::run(&arguments),
        Command::Report(arguments) => report::run(arguments),
        Command::Convert(arguments) => convert::run(&arguments),
        Command::Diff(arguments) => diff::run(&arguments),
        Command::List(arguments) => list::run(&arguments),
        Command::Doctor(arguments) => doctor::run(&arguments),
        Command::Perfmap(arguments) => perfmap::run(&arguments),
        Command::Jcmd(arguments) => jcmd::run(&arguments),
        Command::AgentPath(arguments) => agent_path::run(&arguments),
        Command::Manual(arguments) => manual::run(&arguments),
        Command::AgentSidecar(arguments) => agent_sidecar::run(&arguments),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        Advice::of(&error).print("error");
        1
    }))
}
