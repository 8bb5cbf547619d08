//! Why a Java stack is truncated, and what would mend that in this very recording.

use std::collections::BTreeSet;

use super::{AGENT_ENGINE, WALKER_ENGINE};
use crate::core::model::Stop;
use crate::core::runtime::Remedy;

#[derive(Clone, Copy, Debug)]
pub struct Remedies {
    /// Whether `--java asgct` would take stacks that are now copied.
    pub(super) agent_would_help: bool,
    pub(super) has_most_frames: bool,
}

impl Remedy for Remedies {
    fn cause(&self, stop: Stop) -> Option<&'static str> {
        (stop == Stop::Unwalkable).then_some("a Java frame was being replaced, or its code had changed")
    }

    fn cure(&self, stop: Stop, engines: &BTreeSet<&str>) -> Option<&'static str> {
        match stop {
            Stop::CopyEnded if self.agent_would_help && engines.contains(WALKER_ENGINE) => {
                Some("for Java pass `--java asgct`, which takes any depth")
            }
            Stop::TooDeep if engines.contains(AGENT_ENGINE) && !self.has_most_frames => {
                Some("raise --max-depth (the agent's jstackdepth=)")
            }
            Stop::NoStack if engines.contains(AGENT_ENGINE) => Some("if they are many, lower -F"),
            _ => None,
        }
    }

    fn excuse(&self, stop: Stop, engines: &BTreeSet<&str>) -> Option<&'static str> {
        let has_only_agent = engines.contains(AGENT_ENGINE) && !engines.contains(WALKER_ENGINE);
        (stop == Stop::CopyEnded && has_only_agent)
            .then_some("none is needed while they are few: the agent takes a deep thread over")
    }
}
