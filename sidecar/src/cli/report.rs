//! `stackweave report`.

use std::path::PathBuf;

use anyhow::Result;

use super::arguments::{Reading, Showing};
use super::convert::write_files;
use crate::core::format::Format;
use crate::core::format::output::Output;
use crate::core::format::report::{self, Layout, Table};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Order {
    #[value(name = "self")]
    Own,
    Total,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// Profiles to merge, each recognised by its content; - is stdin
    #[arg(value_name = "IN", required = true)]
    inputs: Vec<PathBuf>,
    /// Only these tables [default: function, library and thread, and the call tree]
    #[arg(long, value_enum, value_delimiter = ',', value_name = "WHAT")]
    by: Vec<Table>,
    /// Only the call tree, or with --by that too
    #[arg(long)]
    tree: bool,
    /// The order of a table
    #[arg(long, value_enum, default_value = "self", value_name = "COLUMN")]
    sort: Order,
    /// Rows of a table; 0 for all
    #[arg(short = 'n', long, default_value_t = 30, value_name = "ROWS")]
    limit: usize,
    /// Write the text here (repeatable)
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    output: Vec<String>,
    #[command(flatten)]
    reading: Reading,
    #[command(flatten)]
    showing: Showing,
}

pub fn run(arguments: Arguments) -> Result<u8> {
    let open = |name: &String| match Output::new(name, None) {
        Ok(output) if !output.is_stream() => Ok(output),
        _ => Output::new(name, Some(Format::Report)),
    };
    let outputs = arguments.output.iter().map(open).collect::<Result<Vec<_>>>()?;
    let mut style = arguments.showing.style();
    let profile = arguments.reading.read(&arguments.inputs, &mut style)?;
    let metric = arguments.reading.metric(&profile)?;
    let mut layout = Layout {
        by_total: arguments.sort == Order::Total,
        limit: arguments.limit.checked_sub(1).map_or(usize::MAX, |limit| limit + 1),
        ..Layout::default()
    };
    if arguments.tree || !arguments.by.is_empty() {
        layout.tables = arguments.by;
        layout.tree = arguments.tree;
    }
    for output in &outputs {
        write_files(output, &profile, metric, |metric, out| match output.format {
            Format::Report => report::write(&profile, metric, &style, &layout, out),
            format => format.write(&profile, metric, &style, out),
        })?;
    }
    Ok(0)
}
