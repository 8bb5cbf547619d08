//! perf-map-agent's options, which say how a perf map names compiled methods.

use serde::{Deserialize, Serialize};

/// How to name the parts of a compiled method that belong to inlined ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Unfold {
    /// One entry for the whole method.
    #[default]
    No,
    /// `INNER in ROOT`
    InRoot,
    /// `INNER`
    Simple,
    /// `ROOT->MID->LEAF`
    All,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MapStyle {
    pub unfold: Unfold,
    pub descriptors: bool,
    pub source_positions: bool,
    pub dotted_classes: bool,
}

impl MapStyle {
    pub const OPTIONS: [&str; 6] = ["unfold", "unfoldsimple", "unfoldall", "msig", "sourcepos", "dottedclass"];

    /// Applies one of [`Self::OPTIONS`], and ignores any other word.
    pub fn apply(&mut self, option: &str) {
        match option {
            "unfold" => self.unfold = self.unfold.max(Unfold::InRoot),
            "unfoldsimple" => self.unfold = self.unfold.max(Unfold::Simple),
            "unfoldall" => self.unfold = Unfold::All,
            "msig" => self.descriptors = true,
            "sourcepos" => self.source_positions = true,
            "dottedclass" => self.dotted_classes = true,
            _ => {}
        }
    }
}
