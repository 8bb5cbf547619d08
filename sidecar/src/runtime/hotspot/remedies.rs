//! Why a Java stack is truncated, and what would mend that in this very recording.

use std::collections::BTreeSet;

use super::{AGENT_ENGINE, WALKER_ENGINE};
use crate::core::model::Stop;
use crate::core::runtime::Remedy;

#[derive(Clone, Copy, Debug)]
pub struct Remedies {
    /// Whether `--java asgct` would take stacks that are now copied.
    pub(super) agent_would_help: bool,
    pub(super) has_exact_capture: bool,
    pub(super) has_most_frames: bool,
}

impl Remedy for Remedies {
    fn cause(&self, stop: Stop, engines: &BTreeSet<&str>) -> Option<&'static str> {
        let has_only_java = engines.iter().all(|engine| [AGENT_ENGINE, WALKER_ENGINE].contains(engine));
        (stop == Stop::Unwalkable && has_only_java)
            .then_some("a Java frame was being replaced, or its code had changed or ended with the JVM")
    }

    fn cure(&self, stop: Stop, engines: &BTreeSet<&str>) -> Option<&'static str> {
        match stop {
            Stop::CopyEnded if self.agent_would_help && engines.contains(WALKER_ENGINE) => {
                Some("for Java pass `--java asgct`, which takes any depth")
            }
            Stop::Frozen if self.agent_would_help && !self.has_exact_capture && engines.contains(WALKER_ENGINE) => {
                Some("pass `--java asgct`, whose agent makes their switches slower")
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
        match stop {
            Stop::CopyEnded if has_only_agent => {
                Some("none is needed while they are few: the agent takes a deep thread over")
            }
            Stop::Frozen if has_only_agent => Some("none is needed while they are few"),
            _ => None,
        }
    }
}
