//! The log of `-v`, on stderr.

use std::io::Write;
use std::time::Instant;

use log::LevelFilter;

use crate::core::text::printable;

/// `verbosity` counts the flags. Only our own records are shown: those of the HTTP client would hold credentials.
pub fn start(verbosity: u8) {
    let level = match verbosity {
        0 => return,
        1 => LevelFilter::Info,
        2 => LevelFilter::Debug,
        _ => LevelFilter::Trace,
    };
    let start = Instant::now();
    let mut logger = env_logger::Builder::new();
    logger.filter_module(env!("CARGO_CRATE_NAME"), level).format(move |out, record| {
        let stage = record.target().split("::").nth(2).unwrap_or_default();
        // A record may hold the target's text.
        writeln!(out, "[{:8.3} {stage}] {}", start.elapsed().as_secs_f64(), printable(&record.args().to_string()))
    });
    // A program that calls `cli::main` may have a logger already.
    let _ = logger.try_init();
}
