//! `stackweave report`.

use std::path::PathBuf;

use anyhow::Result;

use super::arguments::Showing;
use super::convert::write_files;
use super::reading::Reading;
use crate::core::advice::refuse;
use crate::core::format::Format;
use crate::core::format::annotation::Annotation;
use crate::core::format::output::{self, Output};
use crate::core::format::report::{self, Layout, Table};
use crate::core::format::sources::SourceFiles;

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
    /// In the place of all that, the source lines of this function, with their shares
    #[arg(long, value_name = "FUNCTION", conflicts_with_all = ["by", "tree"])]
    annotate: Option<String>,
    /// For --annotate, look for source files below this directory (repeatable) [default: the working one]
    #[arg(long, value_name = "DIR", requires = "annotate")]
    source_dir: Vec<PathBuf>,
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
    if let Some(function) = &arguments.annotate {
        if let Some(dir) = arguments.source_dir.iter().find(|dir| !dir.is_dir()).map(|dir| dir.display()) {
            refuse!("{dir} is not a directory", "--source-dir takes the directory that the sources lie below");
        }
        let annotation = Annotation::new(&profile, metric.unwrap_or(0), &style.view, function)?;
        let sources =
            SourceFiles::new(if arguments.source_dir.is_empty() { vec![".".into()] } else { arguments.source_dir });
        for name in &arguments.output {
            output::write(name.as_ref(), |out| annotation.write(&sources, out))?;
        }
        return Ok(0);
    }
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
