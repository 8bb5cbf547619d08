//! The agent's part of a sample: when to take its frames, and when the walker's.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::{FxHashMap, FxHashSet};
use stackweave_wire::control::MethodName;
use stackweave_wire::record::{FRAMES_CUT, TRUSTED, WHOLE_STACK};
use stackweave_wire::smap::InlinedLine;

use crate::core::model::{
    Frame, Kind, Preferences, RawFrame, Reach, Sample, Stop, Timestamp, Trace, TraceReport, TracedFrame, Walker,
};
use crate::core::runtime::hotspot::virtual_threads::{PINNED, ROOT};
use crate::core::runtime::hotspot::{AGENT_ENGINE, names};
use crate::core::source::{Event, Timed};

const MAX_ROOTS: usize = 1 << 18;

const VIRTUAL_THREAD_ROOTS: [&str; 2] = ["jdk.internal.vm.Continuation.enter", "java.lang.VirtualThread.run"];

/// What the frames of one JVM depend on, besides its agent's word.
#[derive(Clone, Copy, Default)]
pub struct Manner {
    pub with_signatures: bool,
    /// Before JDK 24 a virtual thread keeps its carrier while it waits for a monitor (JEP 491).
    pub pins_for_monitors: bool,
}

#[derive(Default)]
struct Details {
    parameters: String,
    inlined: Vec<InlinedLine>,
}

#[derive(Default)]
struct Generation {
    /// By method id. `None` for a method that has been unloaded.
    methods: FxHashMap<u64, Option<MethodName>>,
    /// Only of those that have any.
    details: FxHashMap<u64, Details>,
}

/// What is known of one JVM. The source enters names before it passes on a sample that needs them.
#[derive(Default)]
struct Knowledge {
    manner: Manner,
    newer: Generation,
    /// From before the source last started over, for the samples that are still on their way.
    older: Generation,
    /// The Java frames in which the walker has seen stacks end.
    roots: FxHashSet<String>,
    /// Whether some stacks are too deep for it to see their ends.
    has_unseen_roots: bool,
}

impl Knowledge {
    fn method(&self, id: u64) -> Option<&MethodName> {
        self.newer.methods.get(&id).or_else(|| self.older.methods.get(&id))?.as_ref()
    }

    fn details(&self, id: u64) -> Option<&Details> {
        self.newer.details.get(&id).or_else(|| self.older.details.get(&id))
    }

    fn name(&self, id: u64) -> Option<String> {
        Some(names::of_method(self.method(id)?) + self.details(id).map_or("", |details| &details.parameters))
    }
}

#[derive(Clone, Default)]
pub struct SharedKnowledge(Arc<Mutex<Knowledge>>);

impl SharedKnowledge {
    fn lock(&self) -> MutexGuard<'_, Knowledge> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn learn(&self, names: Vec<(u64, Option<MethodName>)>) {
        self.lock().newer.methods.extend(names);
    }

    pub fn set_manner(&self, manner: Manner) {
        self.lock().manner = manner;
    }

    pub fn learn_details(&self, id: u64, descriptor: &str, inlined: Vec<InlinedLine>) {
        let mut known = self.lock();
        let parameters = if known.manner.with_signatures { names::parameters(descriptor) } else { String::new() };
        if !parameters.is_empty() || !inlined.is_empty() {
            known.newer.details.insert(id, Details { parameters, inlined });
        }
    }

    /// Bounds the names. Those so far last until the next call.
    pub fn start_over(&self) {
        let mut known = self.lock();
        known.older = std::mem::take(&mut known.newer);
    }

    pub fn method(&self, id: u64) -> Option<MethodName> {
        self.lock().method(id).cloned()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provenance {
    /// The agent's own record, for which the kernel has none.
    Agent,
    /// A sample of the kernel's, with all that the agent was to add.
    Joined,
    /// A sample of the kernel's that has found no record.
    Unjoined,
    /// The agent has no part in it. The sample only gets the shape of the agent's.
    Walker,
}

impl Provenance {
    /// `None` if there was nothing to join.
    pub fn is_joined(self) -> Option<bool> {
        match self {
            Self::Joined => Some(true),
            Self::Unjoined => Some(false),
            Self::Agent | Self::Walker => None,
        }
    }
}

#[derive(Clone)]
pub struct AgentTrace {
    pub jvm: SharedKnowledge,
    pub provenance: Provenance,
    /// Method ids and bytecode indices, innermost first.
    pub frames: Vec<TracedFrame>,
    /// Those of `stackweave_wire::record`.
    pub flags: u16,
    /// The descriptor of the class that was allocated or waited for.
    pub class: Option<String>,
    pub is_wait: bool,
}

/// A sample that is still inside the source.
#[derive(Clone)]
pub struct AgentSample {
    pub time: Timestamp,
    pub sample: Sample,
    pub trace: AgentTrace,
}

impl From<AgentSample> for Timed {
    fn from(AgentSample { time, sample, trace }: AgentSample) -> Self {
        Event::from(Sample { trace: Some(Arc::new(trace)), ..sample }).at(time)
    }
}

fn java_name(frame: &RawFrame, walker: &mut dyn Walker) -> Option<String> {
    let RawFrame::Runtime(frame) = frame else { return None };
    walker.name(*frame).filter(|frame| frame.kind == Kind::Java).map(|frame| frame.name)
}

impl AgentTrace {
    /// One with no frames, which leaves the stack to the walker.
    pub fn empty(jvm: &SharedKnowledge, provenance: Provenance) -> Self {
        Self { jvm: jvm.clone(), provenance, frames: Vec::new(), flags: 0, class: None, is_wait: false }
    }

    fn has(&self, flag: u16) -> bool {
        self.flags & flag != 0
    }

    fn learn_root(&self, walked: &[RawFrame], gap: Option<Stop>, walker: &mut dyn Walker) {
        let Some(root) = walked.iter().rev().find_map(|frame| java_name(frame, walker)) else { return };
        let mut known = self.jvm.lock();
        match gap {
            Some(Stop::CopyEnded) => known.has_unseen_roots = true,
            None if known.roots.len() < MAX_ROOTS => {
                known.roots.insert(root);
            }
            _ => {}
        }
    }

    /// AsyncGetCallTrace can stop short every time. So the agent has the first stacks with each root walked.
    fn ends_short(&self) -> bool {
        let known = self.jvm.lock();
        if known.roots.is_empty() || known.has_unseen_roots {
            return false;
        }
        let root = self.frames.iter().rev().find_map(|frame| known.name(frame.function));
        root.is_some_and(|root| !known.roots.contains(&root))
    }

    /// JVMTI gives a virtual thread's stack without its carrier's.
    fn roots_of_wait(&self) -> Vec<Frame> {
        let known = self.jvm.lock();
        let root = self.frames.last().and_then(|frame| known.method(frame.function)).map(names::of_method);
        let roots: &[&str] = match root {
            Some(root) if VIRTUAL_THREAD_ROOTS.contains(&&*root) && known.manner.pins_for_monitors => &[PINNED, ROOT],
            Some(root) if VIRTUAL_THREAD_ROOTS.contains(&&*root) => &[ROOT],
            _ => &[],
        };
        roots.iter().map(|name| Frame::new(*name, Kind::Marker)).collect()
    }

    fn agrees_with(&self, walked: &[RawFrame], walker: &mut dyn Walker) -> bool {
        let known = self.jvm.lock();
        let own = self.frames.iter().filter_map(|frame| known.name(frame.function));
        walked.iter().filter_map(|frame| java_name(frame, walker)).eq(own)
    }

    /// Appends the walker's frames if they are the better ones, and tells whether they were.
    fn try_walker(
        &self,
        walker: &mut dyn Walker,
        preferences: Preferences,
        frames: &mut Vec<RawFrame>,
        report: &mut TraceReport,
    ) -> bool {
        let start = frames.len();
        walker.walk(Reach::RuntimeFrames, frames);
        let walked = &frames[start..];
        let gap = walked.iter().find_map(|frame| if let RawFrame::Gap(stop) = frame { Some(*stop) } else { None });
        // A coroutine's stack has a proper end, but its Java callers are on the thread's own.
        let is_whole = gap.is_none() && walked.iter().any(|frame| matches!(frame, RawFrame::Runtime(_)));
        // Where there is no walker, AsyncGetCallTrace's word is all there is.
        let is_better = self.frames.is_empty() || walker.knows_runtime() && (is_whole || !self.has(TRUSTED));
        if !is_better {
            frames.truncate(start);
            return false;
        }
        self.learn_root(walked, gap, walker);
        if preferences.cross_check && gap.is_none() && self.has(TRUSTED) && !self.has(FRAMES_CUT) {
            report.agrees = Some(self.agrees_with(walked, walker));
        }
        true
    }
}

impl Trace for AgentTrace {
    fn size(&self) -> usize {
        size_of::<Self>() + size_of_val(&*self.frames)
    }

    fn unwind(&self, walker: &mut dyn Walker, preferences: Preferences, frames: &mut Vec<RawFrame>) -> TraceReport {
        let mut report = TraceReport {
            engine: (self.provenance != Provenance::Walker).then_some(AGENT_ENGINE),
            is_joined: self.provenance.is_joined(),
            ..TraceReport::default()
        };
        let is_for_walker = self.has(WHOLE_STACK) || self.frames.is_empty() && self.class.is_none();
        if is_for_walker && self.try_walker(walker, preferences, frames, &mut report) {
            return report;
        }
        match &self.class {
            Some(class) => report.leaf = Some(Frame::new(names::descriptor(class), Kind::Marker)),
            None => walker.walk(Reach::Top, frames),
        }
        if self.is_wait {
            report.roots = self.roots_of_wait();
        }
        // Without lines a position tells nothing, and leaving it out makes equal frames equal.
        let plain =
            |frame: &TracedFrame| if preferences.lines { *frame } else { TracedFrame { position: 0, ..*frame } };
        frames.extend(self.frames.iter().map(plain).map(RawFrame::Traced));
        if self.has(FRAMES_CUT) {
            frames.push(RawFrame::Gap(Stop::TooDeep));
        } else if self.class.is_none() && self.ends_short() {
            frames.push(RawFrame::Gap(Stop::Unwalkable));
        }
        report
    }

    fn name(&self, frame: TracedFrame, preferences: Preferences) -> Option<Frame> {
        let known = self.jvm.lock();
        let mut named = names::from_agent(known.method(frame.function)?, frame.position, preferences.lines);
        if let Some(details) = known.details(frame.function) {
            named.name += &details.parameters;
            (named.file, named.line) = names::true_place(&named.file, named.line, &details.inlined);
        }
        Some(named)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::model::{FrameAddress, RuntimeFrame, RuntimeId, Tier};

    const METHODS: [&str; 3] = ["main", "serve", "parse"];
    const NATIVE: RawFrame = RawFrame::Code(FrameAddress::Interrupted(7));

    /// It finds these frames, or only `NATIVE` on top.
    struct Scripted(Vec<RawFrame>);

    impl Walker for Scripted {
        fn walk(&mut self, reach: Reach, frames: &mut Vec<RawFrame>) {
            frames.extend(if reach == Reach::Top { &[NATIVE][..] } else { &self.0 });
        }

        fn walk_trace(&mut self, _: &dyn std::any::Any, _: &mut Vec<RawFrame>) -> bool {
            false
        }

        fn knows_runtime(&self) -> bool {
            true
        }

        fn name(&mut self, frame: RuntimeFrame) -> Option<Frame> {
            Some(Frame::new(format!("App.{}", METHODS[frame.function as usize]), Kind::Java))
        }
    }

    fn walked(function: u32) -> RawFrame {
        RawFrame::Runtime(RuntimeFrame { runtime: RuntimeId(0), function, position: 0, tier: Tier::Optimised })
    }

    fn traced(function: u64) -> TracedFrame {
        TracedFrame { function, position: 0 }
    }

    #[test]
    fn the_walker_wins_unless_it_fails_where_the_agent_is_sure_and_a_short_stack_is_marked() {
        let jvm = SharedKnowledge::default();
        let name = |name: &str| MethodName { class: "LApp;".into(), name: name.into(), file: "".into(), lines: vec![] };
        jvm.learn((0..).zip(METHODS.map(|method| Some(name(method)))).collect());
        let unwind = |ids: &[u64], flags, walker_finds: &[RawFrame]| {
            let frames = ids.iter().copied().map(traced).collect();
            let trace = AgentTrace { frames, flags, ..AgentTrace::empty(&jvm, Provenance::Joined) };
            let (mut frames, preferences) = (Vec::new(), Preferences { cross_check: true, ..Preferences::default() });
            let report = trace.unwind(&mut Scripted(walker_finds.to_vec()), preferences, &mut frames);
            (frames, report.agrees)
        };
        let (whole, broken) = ([walked(1), walked(0)], [walked(1), RawFrame::Gap(Stop::Unwalkable)]);
        let own = [NATIVE, RawFrame::Traced(traced(1)), RawFrame::Traced(traced(0))];
        assert_eq!(unwind(&[1, 0], WHOLE_STACK | TRUSTED, &whole), (whole.to_vec(), Some(true)));
        assert_eq!(unwind(&[2, 0], WHOLE_STACK | TRUSTED, &whole), (whole.to_vec(), Some(false)));
        assert_eq!(unwind(&[1, 0], WHOLE_STACK | TRUSTED, &broken), (own.to_vec(), None));
        assert_eq!(unwind(&[1, 0], WHOLE_STACK | TRUSTED, &[NATIVE]), (own.to_vec(), None));
        assert_eq!(unwind(&[1, 0], WHOLE_STACK, &broken), (broken.to_vec(), None));
        assert_eq!(unwind(&[2, 1], TRUSTED, &[]).0.last(), Some(&RawFrame::Gap(Stop::Unwalkable)));
    }
}
