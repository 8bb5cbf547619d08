//! `stackweave convert`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::Result;

use super::arguments::Showing;
use super::reading::Reading;
use crate::core::advice::Advice;
use crate::core::format::output::{self, Occasion, Output};
use crate::core::profile::Profile;

#[derive(clap::Args)]
pub struct Arguments {
    /// Profiles to merge, each recognised by its content; - is stdin
    #[arg(value_name = "IN", required = true)]
    inputs: Vec<PathBuf>,
    /// .html .svg .folded .collapsed .pb.gz .jfr .cpuprofile .speedscope.json .json .txt, or - for folded text (repeatable); %e becomes the event
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    output: Vec<String>,
    #[command(flatten)]
    reading: Reading,
    #[command(flatten)]
    showing: Showing,
}

pub fn run(arguments: &Arguments) -> Result<u8> {
    let outputs = arguments.output.iter().map(|template| Output::new(template, None)).collect::<Result<Vec<_>>>()?;
    let mut style = arguments.showing.style();
    let profile = arguments.reading.read(&arguments.inputs, &mut style)?;
    let chosen = arguments.reading.metric(&profile)?;
    for output in &outputs {
        write_files(output, &profile, chosen, |metric, out| output.format.write(&profile, metric, &style, out))?;
    }
    // Freeing a large profile piece by piece would only delay the exit.
    std::mem::forget(profile);
    Ok(0)
}

/// Writes each file that an output stands for, and says so if one cannot hold all the events.
pub(super) fn write_files(
    output: &Output,
    profile: &Profile,
    chosen: Option<u16>,
    content: impl Fn(Option<u16>, &mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    let occasion = Occasion {
        start: profile.start.unwrap_or_else(SystemTime::now),
        pid: profile.owners.first().map_or(0, |owner| owner.pid),
        number: 0,
    };
    let files = output.files(occasion, &profile.metrics).into_iter();
    for (path, metric) in files.filter(|(_, metric)| metric.zip(chosen).is_none_or(|(own, chosen)| own == chosen)) {
        let metric = metric.or(chosen);
        if let (None, [first, others @ ..]) = (metric, &profile.metrics[..])
            && !others.is_empty()
            && !output.format.holds_several_events()
        {
            let others: Vec<&str> = others.iter().map(|metric| metric.name.as_str()).collect();
            let cause = format!("{} gets only the event {}, and not {}", path.display(), first.name, others.join(", "));
            Advice::new(cause, "choose one with -e, or put %e in the name for one file each").print("note");
        }
        output::write(&path, |out| content(metric, out))?;
    }
    Ok(())
}
