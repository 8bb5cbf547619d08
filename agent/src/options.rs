//! The few options that the agent reads itself. The sidecar gets the whole string and checks the rest.

use std::path::PathBuf;

use stackweave_wire::map_style::MapStyle;

#[derive(Default)]
pub struct Options {
    pub start: bool,
    pub sidecar: Option<PathBuf>,
    /// The pid of a `stackweave record` whose command this JVM is, or is part of.
    pub launcher: Option<i32>,
    /// Where the launcher wants to hear of it.
    pub lobby: Option<String>,
    /// Whether the launcher wants the JVMs that this one starts, too.
    pub children: bool,
    pub style: MapStyle,
    /// Options that mean nothing without `start`.
    pub others: Vec<String>,
}

impl Options {
    pub fn parse(text: &str) -> Self {
        let mut options = Self::default();
        for option in text.split(',').map(str::trim).filter(|option| !option.is_empty()) {
            match option.split_once('=') {
                Some(("sidecar", path)) => options.sidecar = Some(path.into()),
                Some(("launcher", pid)) => options.launcher = pid.parse().ok(),
                Some(("lobby", id)) => options.lobby = Some(id.into()),
                None if option == "start" || option == "resume" => options.start = true,
                None if option == "lobbychildren" => options.children = true,
                None if MapStyle::OPTIONS.contains(&option) => options.style.apply(option),
                _ => options.others.push(option.to_owned()),
            }
        }
        options
    }
}
