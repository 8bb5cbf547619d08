//! Why a sample is lost, cut or unnamed, and what would mend that in this very recording.

use std::collections::BTreeSet;

use crate::core::advice::{Advice, Right};
use crate::core::model::{Extent, Stop};
use crate::core::runtime::Remedies;
use crate::core::source::Loss;
use crate::core::symbol::Kernel;

const FEW: &str = "none is needed while they are few; otherwise please report it, with this summary";

/// Why a frame has no name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Unnamed {
    /// With the file's name.
    NoSymbol(String),
    Unreadable(String),
    /// With the cure that fits its process.
    Generated(String),
    Kernel,
    /// The runtime had let go of the function by the time it was asked.
    Gone,
}

/// Why a stack lacks frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Truncation {
    Walk(Stop),
    /// The walk has come to the end of an exact copy that was not whole.
    Copy(Extent),
}

impl Truncation {
    pub(super) fn of(stop: Stop, extent: Extent) -> Self {
        match (stop, extent) {
            (_, Extent::Fixed) => Self::Walk(stop),
            // No frame lies past the end of the stack, so the walk had gone astray.
            (Stop::CopyEnded, Extent::Whole) => Self::Walk(Stop::NoCaller),
            (Stop::CopyEnded, _) | (Stop::NoStack, Extent::RingFull) => Self::Copy(extent),
            (Stop::NoCaller | Stop::Unwalkable, Extent::Unreadable) => Self::Copy(extent),
            _ => Self::Walk(stop),
        }
    }
}

/// The facts of a recording on which its advice depends. The default is for one that was made by another tool.
#[derive(Clone, Debug, Default)]
pub struct Circumstances {
    pub is_ours: bool,
    /// `bpf` or `perf`. `None` where the kernel copies no stacks.
    pub capture: Option<&'static str>,
    /// Why it could not be had, if it was wanted.
    pub without_exact_capture: Option<Advice>,
    /// Whether the user has asked for less than that capture can copy.
    pub has_small_copy: bool,
    pub has_waits: bool,
    /// Whether only allocations that are still alive count.
    pub is_live_only: bool,
    pub has_command_failed: bool,
    /// Whether the target has such, that are not recorded.
    pub has_busy_children: bool,
    pub remedies: Remedies,
}

impl Circumstances {
    pub(super) fn of_loss(&self, loss: Loss) -> Advice {
        match loss {
            Loss::KernelRing if !self.is_ours => {
                Advice::new("the kernel's ring was full", "record with a lower -F, or a larger `perf record -m`")
            }
            Loss::KernelRing => Advice::new("the kernel's ring was full", "lower -F or --stack-size, or raise -c"),
            Loss::AgentRing => Advice::new("the agent's ring was full", "lower -F, or raise -c"),
            Loss::Throttled => Advice::new(
                "the kernel has throttled the event so many times, each for up to a tick",
                "lower -F, or raise `sysctl kernel.perf_event_max_sample_rate`, which the kernel lowers when samples are slow",
            ),
            Loss::Backlog => Advice::new("stackweave could not keep up", "lower -F, or give it more CPU"),
        }
    }

    fn cure_for_depth(&self, engines: &BTreeSet<&str>) -> String {
        let mut cures = Vec::new();
        if !self.is_ours {
            cures.push("record with `--call-graph dwarf,65528`, which is the most that the kernel copies");
        }
        if self.has_small_copy {
            cures.push("raise --stack-size");
        }
        let for_exact =
            self.without_exact_capture.as_ref().map(|refusal| format!("for copies of 1 MB, {}", refusal.cure));
        cures.extend(for_exact.as_deref());
        if self.capture == Some("perf") && for_exact.is_none() {
            cures.push("pass `--capture bpf`, which copies up to 1 MB");
        }
        cures.extend(self.remedies.cure(Stop::CopyEnded, engines));
        if cures.is_empty() {
            let excuse = self.remedies.excuse(Stop::CopyEnded, engines);
            cures.push(excuse.unwrap_or("none: the kernel copies no more, and past that follows only frame pointers"));
        }
        cures.join("; or ")
    }

    fn of_copy(&self, extent: Extent, engines: &BTreeSet<&str>) -> Advice {
        match extent {
            Extent::PastLimit if self.has_small_copy => {
                Advice::new("the stack is deeper than --stack-size", "raise --stack-size, up to 1m")
            }
            Extent::PastLimit => Advice::new(
                "the stack is deeper than the limit of 1 MB",
                self.remedies.cure(Stop::CopyEnded, engines).unwrap_or("none: its innermost frames are shown"),
            ),
            Extent::Unreadable => Advice::new(
                "a page of the stack was not in memory, and a sample cannot wait for it",
                "none is needed while they are few; otherwise it has a large buffer that is unused, or is being swapped out",
            ),
            Extent::RingFull => Advice::new("the ring had no room for all of the stack", "lower -F, or raise -c"),
            Extent::EndUnknown => Advice::new(
                "only 64 KB are copied of a stack whose end is unknown: a coroutine's, a forked thread's, or one past 8 MB",
                "none: its innermost frames are shown",
            ),
            Extent::Fixed | Extent::Whole => self.of_stop(Stop::CopyEnded, engines),
        }
    }

    pub(super) fn of_truncation(&self, truncation: Truncation, engines: &BTreeSet<&str>) -> Advice {
        match truncation {
            Truncation::Walk(stop) => self.of_stop(stop, engines),
            Truncation::Copy(extent) => self.of_copy(extent, engines),
        }
    }

    fn of_stop(&self, stop: Stop, engines: &BTreeSet<&str>) -> Advice {
        let cause = match stop {
            Stop::CopyEnded => return Advice::new("the stack is deeper than its copy", self.cure_for_depth(engines)),
            Stop::NoCaller => {
                "code had neither unwind tables nor a frame pointer, or was the first on a coroutine's or a signal's stack"
            }
            Stop::Unwalkable => {
                "a runtime's frame was being replaced, or its code had changed or ended with the process"
            }
            Stop::Frozen => {
                "a virtual thread's or a goroutine's frames in the heap were not copied, or were being moved"
            }
            Stop::TooDeep => "the stack has too many frames",
            Stop::NoStack => {
                "no stack was taken: a process was starting or ending, a wait had no sample, or the agent did not answer"
            }
        };
        if stop == Stop::NoStack
            && self.has_waits
            && let Some(way) = Right::Sample.way()
        {
            return Advice::new(cause, format!("for waits, {way}"));
        }
        if stop == Stop::Frozen && self.capture == Some("perf") && self.remedies.excuse(stop, engines).is_none() {
            let for_exact = self.without_exact_capture.as_ref().map_or("pass `--capture bpf`", |refusal| &refusal.cure);
            let cures: Vec<&str> = [Some(for_exact), self.remedies.cure(stop, engines)].into_iter().flatten().collect();
            return Advice::new(
                "a virtual thread's or a goroutine's older frames lay in the heap, which perf does not copy",
                cures.join("; or "),
            );
        }
        let cure = self.remedies.cure(stop, engines).unwrap_or(match stop {
            Stop::NoCaller => {
                "none is needed for such stacks, or while they are few; C and C++ get tables from -fasynchronous-unwind-tables"
            }
            Stop::TooDeep => "none: its innermost frames are shown, up to 65,535 or its runtime's own limit",
            Stop::NoStack => "none: a process has no stack during its exec and its exit",
            Stop::Unwalkable | Stop::CopyEnded | Stop::Frozen => FEW,
        });
        Advice::new(self.remedies.cause(stop, engines).unwrap_or(cause), cure)
    }
}

pub fn of_unnamed(reason: &Unnamed) -> Advice {
    match reason {
        Unnamed::NoSymbol(file) => Advice::new(
            format!("{file} has no symbol for the address"),
            "install its debug symbols, or pass --debug-dir",
        ),
        Unnamed::Unreadable(file) => {
            Advice::new(format!("{file} could not be read"), Right::Mount.or(&["pass --symfs with a copy of it"]))
        }
        Unnamed::Generated(cure) => Advice::new("generated code has no name", cure),
        Unnamed::Kernel => {
            Advice::new("the kernel's symbols are hidden or are another kernel's", Kernel::cure_for_hidden_names())
        }
        Unnamed::Gone => Advice::new("a function was unloaded or moved before it could be named", FEW),
    }
}
