//! What the runtimes can add to the advice on truncated stacks.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::sync::Arc;

use crate::core::model::Stop;

/// One runtime's, for one recording. `engines` are those that have taken stacks.
pub trait Remedy: Debug + Send + Sync {
    /// A more telling cause than the unwinder's.
    fn cause(&self, stop: Stop, engines: &BTreeSet<&str>) -> Option<&'static str>;

    /// Something that the user can do.
    fn cure(&self, stop: Stop, engines: &BTreeSet<&str>) -> Option<&'static str>;

    /// Why nothing needs to be done, for where there is no cure.
    fn excuse(&self, stop: Stop, engines: &BTreeSet<&str>) -> Option<&'static str>;
}

/// The first that has something to say is heard.
#[derive(Clone, Debug, Default)]
pub struct Remedies(pub Vec<Arc<dyn Remedy>>);

impl Remedies {
    pub fn cause(&self, stop: Stop, engines: &BTreeSet<&str>) -> Option<&'static str> {
        self.0.iter().find_map(|remedy| remedy.cause(stop, engines))
    }

    pub fn cure(&self, stop: Stop, engines: &BTreeSet<&str>) -> Option<&'static str> {
        self.0.iter().find_map(|remedy| remedy.cure(stop, engines))
    }

    pub fn excuse(&self, stop: Stop, engines: &BTreeSet<&str>) -> Option<&'static str> {
        self.0.iter().find_map(|remedy| remedy.excuse(stop, engines))
    }
}
