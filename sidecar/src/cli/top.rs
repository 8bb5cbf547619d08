//! `stackweave top`.

use std::io::Write;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::Result;

use super::arguments::{Naming, Showing, Targets, duration};
use super::record::Sampling;
use crate::core::advice::Advice;
use crate::core::format::Style;
use crate::core::format::report::{self, Layout, Table};
use crate::core::pipeline::Summary;
use crate::core::profile::Profile;
use crate::core::runtime::hotspot;
use crate::core::session::{self, Options, Plan, SignalHandling, Sink, ThisHost};
use crate::core::source::{Controls, Mark};

#[derive(clap::Args)]
pub struct Arguments {
    /// Between refreshes
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "1s")]
    interval: Duration,
    /// What the rows are
    #[arg(long, value_enum, value_name = "WHAT", default_value = "function")]
    by: Table,
    /// Order by total, and not by self
    #[arg(long)]
    total: bool,
    /// Rows [default: as many as fit, or 20]
    #[arg(short = 'n', long, value_name = "ROWS")]
    limit: Option<usize>,
    #[command(flatten)]
    targets: Targets,
    #[command(flatten)]
    sampling: Sampling,
    #[command(flatten)]
    showing: Showing,
    #[command(flatten)]
    naming: Naming,
}

struct Screen {
    style: Style,
    layout: Layout,
    limit: Option<usize>,
    controls: Controls,
    whole: Summary,
}

impl Sink for Screen {
    fn started(&mut self, _: i32, _: &[Advice], controls: &Controls) {
        self.controls = controls.clone();
    }

    fn deliver(&mut self, mut profile: Profile, summary: Summary, mark: Mark) -> Result<()> {
        let size = terminal_size::terminal_size_of(std::io::stdout())
            .map(|(width, height)| (usize::from(width.0), usize::from(height.0)));
        self.layout.limit = self
            .limit
            .or(size.map(|(_, height)| (height / profile.metrics.len()).saturating_sub(8).max(1)))
            .unwrap_or(20);
        profile.comments.truncate(1);
        let (mut text, is_first) = (Vec::new(), self.whole.duration.is_zero());
        report::write(&profile, None, &self.style, &self.layout, &mut text)?;
        let text = String::from_utf8_lossy(&text);
        let shown = match size {
            // The last moment is too short to tell anything.
            _ if mark == Mark::End && !is_first && summary.samples < 10 => String::new(),
            Some((width, _)) => format!(
                "\x1b[H{}\x1b[J",
                text.lines().map(|line| format!("{line:.0$}\x1b[K\n", width.saturating_sub(1))).collect::<String>()
            ),
            None => format!("{text}\n"),
        };
        self.controls.stop.fetch_or(std::io::stdout().write_all(shown.as_bytes()).is_err(), SeqCst);
        if mark != Mark::Snapshot {
            self.whole.add(summary);
        }
        if mark == Mark::End {
            for line in self.whole.lines() {
                super::say(line);
            }
        }
        Ok(())
    }
}

pub fn run(arguments: Arguments) -> Result<u8> {
    let style = arguments.showing.style();
    let window = Some(arguments.interval.max(Duration::from_millis(100)));
    let detail = arguments.naming.detail(style.view.lines)?;
    let mut options = Options { target: arguments.targets.target(), window, detail, ..arguments.sampling.options() };
    arguments.naming.apply(&mut options.runtimes);
    options.runtimes.change(|java: &mut hotspot::Settings| java.tiers = style.view.tiers);
    let layout = Layout { tables: vec![arguments.by], tree: false, by_total: arguments.total, limit: 0 };
    let mut screen =
        Screen { style, layout, limit: arguments.limit, controls: Controls::default(), whole: Summary::default() };
    session::run(&options, &Plan::new(&options, &ThisHost)?, SignalHandling::Install, &mut screen)
}
