//! The samples of the JVM's agent: when to take its frames and when the walker's, and the stacks of waits for locks.

use rustc_hash::{FxHashMap, FxHashSet};
use stackweave_wire::control::MethodName;
use stackweave_wire::record::{FRAMES_CUT, TRUSTED, WHOLE_STACK};

use super::{MAX_CACHED, Named, Namer, Woven};
use crate::hotspot::{locks, names};
use crate::profile::FrameId;
use crate::record::causes::Unnamed;
use crate::record::tracked::Tracked;
use crate::runtime::Agreement;
use crate::sample::{AgentPart, Sample};
use crate::symbol::{Frame, Kind};
use crate::unwind::{RawFrame, Stop};

/// What is known of the methods of one JVM that has the agent.
#[derive(Default)]
pub struct AgentNames {
    /// By method id and bytecode index.
    pub(super) frames: FxHashMap<(u64, i32), Named>,
    /// The agent's names, and those from before it was last told to start anew.
    methods: [FxHashMap<u64, Option<MethodName>>; 2],
    /// The Java frames in which the walker has seen stacks end.
    roots: FxHashSet<String>,
    /// Whether some stacks are too deep for it to see their ends.
    has_unseen_roots: bool,
}

impl AgentNames {
    /// `None` makes the names so far void.
    pub fn learn(&mut self, names: Option<Vec<(u64, Option<MethodName>)>>) {
        let [methods, older] = &mut self.methods;
        match names {
            Some(names) => methods.extend(names),
            None => *older = std::mem::take(methods),
        }
    }
}

impl Namer {
    fn name_agent_frames(&mut self, tracked: &mut Tracked, part: &AgentPart, woven: &mut Woven) {
        let (AgentNames { frames: java, methods, .. }, lines) = (&mut tracked.names.agent, self.preferences.lines);
        for &(id, bci) in &part.frames {
            let key = (id, if lines { bci } else { 0 });
            if let Some(named) = java.get(&key) {
                woven.push(named);
                continue;
            }
            let method = methods.iter().find_map(|methods| methods.get(&id));
            let named = self.named(
                method.and_then(Option::as_ref).map(|method| names::from_agent(method, bci, lines)),
                Kind::Native,
                Unnamed::Gone,
            );
            woven.push(&named);
            java.extend(method.map(|_| (key, named)));
        }
        if part.flags & FRAMES_CUT != 0 {
            self.gap(Stop::TooDeep, woven);
        }
    }

    fn java_names<'a>(&'a self, frames: &'a [FrameId]) -> impl DoubleEndedIterator<Item = &'a str> {
        let frames = frames.iter().filter_map(|frame| self.profile.frames.get_index(*frame as usize));
        frames.filter(|frame| frame.kind == Kind::Java).map(|frame| frame.name.as_str())
    }

    pub(super) fn agent_sample(
        &mut self,
        tracked: &mut Tracked,
        sample: &Sample,
        part: &AgentPart,
        time: u64,
        woven: &mut Woven,
    ) {
        let (is_trusted, start) = (part.flags & TRUSTED != 0, woven.frames.len());
        if part.flags & WHOLE_STACK != 0 || part.frames.is_empty() && part.class.is_none() {
            self.unwind(tracked, sample, time, false);
            let (is_whole, is_walked) = (
                !self.raw.iter().any(|frame| matches!(frame, RawFrame::Gap(_))),
                tracked.runtime.as_ref().is_some_and(|runtime| runtime.is_ready()),
            );
            // Where there is no walker, AsyncGetCallTrace's word is all there is.
            if part.frames.is_empty() || is_walked && (is_whole || !is_trusted) {
                self.name_raw(tracked, time, woven);
                let (names, root) = (&mut tracked.names.agent, self.java_names(&woven.frames[start..]).next_back());
                names.has_unseen_roots |= root.is_some() && woven.stop == Some(Stop::CopyEnded);
                if let Some(root) =
                    root.filter(|root| is_whole && !names.roots.contains(*root) && names.roots.len() < MAX_CACHED)
                {
                    names.roots.insert(root.into());
                }
                if self.preferences.cross_check && is_whole && is_trusted {
                    let mut other = Woven::default();
                    self.name_agent_frames(tracked, part, &mut other);
                    let agree = self.java_names(&woven.frames[start..]).eq(self.java_names(&other.frames));
                    self.cross_check.add(Agreement {
                        compared: other.stop.is_none().into(),
                        agreed: (agree && other.stop.is_none()).into(),
                    });
                }
                return;
            }
        }
        match &part.class {
            Some(class) => woven.frames.push(self.profile.frame(Frame::new(names::descriptor(class), Kind::Marker))),
            None => {
                self.unwind(tracked, sample, time, true);
                self.name_raw(tracked, time, woven);
            }
        }
        self.name_agent_frames(tracked, part, woven);
        // AsyncGetCallTrace can stop short every time. The agent has the first stacks with each root walked.
        let (names, root) = (&tracked.names.agent, self.java_names(&woven.frames[start..]).next_back());
        if part.class.is_none()
            && !names.roots.is_empty()
            && !names.has_unseen_roots
            && root.is_some_and(|root| !names.roots.contains(root))
        {
            self.gap(Stop::Unwalkable, woven);
        }
    }

    /// The Java frames of a wait for a lock, with the lock's class as the leaf. `None` for any other wait.
    pub fn as_lock_wait(&mut self, frames: &[FrameId]) -> Option<Vec<FrameId>> {
        let innermost_first: Vec<FrameId> = frames.iter().rev().copied().collect();
        let class = locks::awaited(self.java_names(&innermost_first))?;
        let leaf = self.profile.frame(Frame::new(class, Kind::Marker));
        let is_kept = |frame: &FrameId| matches!(self.profile.frames[*frame as usize].kind, Kind::Java | Kind::Marker);
        Some(frames.iter().copied().filter(is_kept).chain([leaf]).collect())
    }
}
