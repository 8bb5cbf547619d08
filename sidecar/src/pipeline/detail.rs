//! How much is kept of each sample.

use crate::core::model::Preferences;
use crate::core::symbol::SearchPaths;

/// What no output shows is left out, so that equal stacks merge.
#[derive(Clone, Debug, Default)]
pub struct Detail {
    pub preferences: Preferences,
    pub search: SearchPaths,
    pub threads: bool,
    pub timeline: bool,
}
