//! What a recording got, what it lost, why, and what would mend it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde_json::{Value, json};

use crate::advice::Advice;
use crate::runtime::Agreement;
use crate::sample::Loss;
use crate::unwind::Stop;

const MAX_NOTES: usize = 20;
const MAX_CAUSES: usize = 4;

/// Why a frame has no name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Unnamed {
    /// With the file's name.
    NoSymbol(String),
    Unreadable(String),
    Generated,
    Kernel,
    /// The runtime had let go of the function by the time it was asked.
    Gone,
}

#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub duration: Duration,
    pub samples: u64,
    pub lost: BTreeMap<Loss, u64>,
    pub truncated: BTreeMap<Stop, u64>,
    /// Samples with any unnamed frame, by the innermost.
    pub unresolved: BTreeMap<Unnamed, u64>,
    /// The kernel's samples that looked for a record of the agent's, and those that found one.
    pub join: Agreement,
    pub cross_check: Agreement,
    pub engines: BTreeSet<&'static str>,
    pub notes: Vec<Advice>,
}

fn of_loss(loss: &Loss) -> Advice {
    match loss {
        Loss::KernelRing => Advice::new("the kernel's ring was full", "lower -F or --stack-size, or raise -c"),
        Loss::AgentRing => Advice::new("the agent's ring was full", "lower -F, or raise -c"),
        Loss::Backlog => Advice::new("stackweave could not keep up", "lower -F, or give it more CPU"),
    }
}

fn of_stop(stop: &Stop) -> Advice {
    match stop {
        Stop::CopyEnded => Advice::new(
            "the stack is deeper than its copy",
            "for Java use `--java asgct`; else raise --stack-size, or build with frame pointers",
        ),
        Stop::NoCaller => Advice::new(
            "code had neither unwind tables nor a frame pointer",
            "build it with -fasynchronous-unwind-tables or frame pointers",
        ),
        Stop::Unwalkable => {
            Advice::new("a Java frame was being replaced, or its code had changed", "none is needed while they are few")
        }
        Stop::Frozen => Advice::new(
            "a virtual thread's older frames lay in the heap",
            "none: its newer frames and its carrier's are shown",
        ),
        Stop::TooDeep => Advice::new("the stack has too many frames", "raise --max-depth (the agent's jstackdepth=)"),
        Stop::NoStack => Advice::new(
            "no stack was taken: a process was starting or ending, a wait had no sample, or the agent was too slow",
            "if they are many, lower -F; for waits, run as root",
        ),
    }
}

fn of_unnamed(reason: &Unnamed) -> Advice {
    match reason {
        Unnamed::NoSymbol(file) => Advice::new(
            format!("{file} has no symbol for the address"),
            "install its debug symbols, or pass --debug-dir",
        ),
        Unnamed::Unreadable(file) => Advice::new(format!("{file} could not be read"), "run as root, or pass --symfs"),
        Unnamed::Generated => Advice::new(
            "generated code has no name",
            "turn on the runtime's perf map or jitdump; for Node, --perf-basic-prof",
        ),
        Unnamed::Kernel => Advice::new(
            "the kernel's symbols are hidden or are another kernel's",
            "run as root, or `sysctl kernel.kptr_restrict=0`",
        ),
        Unnamed::Gone => Advice::new(
            "a function was unloaded or moved before it could be named",
            "none is needed while they are few",
        ),
    }
}

/// Each with its count, greatest first.
type Causes = Vec<(u64, Advice)>;

fn causes<K>(counts: &BTreeMap<K, u64>, advice: fn(&K) -> Advice) -> Causes {
    let mut causes: Vec<_> = counts.iter().map(|(key, count)| (*count, advice(key))).collect();
    causes.sort_by_key(|(count, _)| std::cmp::Reverse(*count));
    causes
}

impl Summary {
    pub fn note(&mut self, note: Advice) {
        if self.notes.len() < MAX_NOTES && !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    fn flaws(&self) -> [(&'static str, u64, Causes); 3] {
        let all = [
            ("lost", causes(&self.lost, of_loss)),
            ("truncated", causes(&self.truncated, of_stop)),
            ("unresolved", causes(&self.unresolved, of_unnamed)),
        ];
        all.map(|(name, causes)| (name, causes.iter().map(|(count, _)| count).sum(), causes))
    }

    pub fn headline(&self) -> String {
        let flaws = self.flaws().map(|(name, count, _)| format!("{count} {name}")).join(", ");
        let engines = self.engines.iter().map(|engine| format!(", engine {engine}")).collect::<String>();
        format!("{} samples in {:.1} s: {flaws}{engines}", self.samples, self.duration.as_secs_f64())
    }

    /// The greatest causes of each flaw, each after its count and share.
    fn shown_causes(&self) -> Vec<(String, Advice)> {
        let mut shown = Vec::new();
        for (name, _, causes) in self.flaws() {
            for (count, advice) in causes.iter().take(MAX_CAUSES) {
                let share = 100.0 * *count as f64 / (self.samples + self.lost.values().sum::<u64>()).max(1) as f64;
                shown.push((format!("{count} {name} ({share:.1}%)"), advice.clone()));
            }
        }
        shown
    }

    /// What was lost, truncated or unresolved, as warnings.
    pub fn causes(&self) -> Vec<Advice> {
        let warning =
            |(count, advice): (String, Advice)| Advice::new(format!("{count}: {}", advice.cause), advice.cure);
        self.shown_causes().into_iter().map(warning).collect()
    }

    /// The headline, and each cause and note with its cure.
    pub fn lines(&self) -> Vec<String> {
        let mut text = vec![self.headline()];
        text.extend(self.shown_causes().iter().map(|(count, advice)| advice.render(count)));
        if self.samples == 0 && self.lost.is_empty() {
            text.push(
                Advice::new("there was nothing to sample", "record for longer, or while there is work").render("note"),
            );
        }
        if self.cross_check.compared > 0 {
            text.push(format!("cross-check: {} of {} agree", self.cross_check.agreed, self.cross_check.compared));
        }
        text.extend(self.notes.iter().map(|note| note.render("note")));
        text.iter().flat_map(|text| text.lines()).map(str::to_owned).collect()
    }

    pub fn json(&self) -> Value {
        let mut all = json!({
            "samples": self.samples,
            "seconds": self.duration.as_secs_f64(),
            "engines": self.engines,
            "joined": self.join.agreed,
            "unjoined": self.join.compared - self.join.agreed,
            "cross_check": self.cross_check,
            "notes": self.notes,
        });
        for (name, count, causes) in self.flaws() {
            all[name] = count.into();
            all["causes"][name] = causes
                .iter()
                .map(|(count, advice)| json!({"count": count, "cause": advice.cause, "cure": advice.cure}))
                .collect();
        }
        all
    }

    /// Adds a later window.
    pub fn add(&mut self, other: Self) {
        fn sum<K: Ord>(ours: &mut BTreeMap<K, u64>, theirs: BTreeMap<K, u64>) {
            theirs.into_iter().for_each(|(key, count)| *ours.entry(key).or_default() += count);
        }
        (self.duration, self.samples) = (self.duration + other.duration, self.samples + other.samples);
        sum(&mut self.lost, other.lost);
        sum(&mut self.truncated, other.truncated);
        sum(&mut self.unresolved, other.unresolved);
        self.join.add(other.join);
        self.cross_check.add(other.cross_check);
        self.engines.extend(other.engines);
        other.notes.into_iter().for_each(|note| self.note(note));
    }
}
