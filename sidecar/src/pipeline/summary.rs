//! What a recording got, what it lost, why, and what would mend it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde_json::{Value, json};

use super::causes::{Circumstances, Truncation, Unnamed, of_unnamed};
use crate::core::advice::Advice;
use crate::core::runtime::Agreement;
use crate::core::source::Loss;

const MAX_NOTES: usize = 20;
const MAX_CAUSES: usize = 4;

#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub duration: Duration,
    pub samples: u64,
    pub lost: BTreeMap<Loss, u64>,
    pub truncated: BTreeMap<Truncation, u64>,
    /// Samples with any unnamed frame, by the innermost.
    pub unresolved: BTreeMap<Unnamed, u64>,
    /// The kernel's samples that looked for a runtime's own record, and those that found one.
    pub join: Agreement,
    pub cross_check: Agreement,
    pub engines: BTreeSet<&'static str>,
    pub notes: Vec<Advice>,
    pub circumstances: Circumstances,
}

struct Cause {
    count: u64,
    advice: Advice,
}

/// One way in which samples fall short.
struct Flaw {
    name: &'static str,
    /// Greatest first.
    causes: Vec<Cause>,
}

impl Flaw {
    fn new<K>(name: &'static str, counts: &BTreeMap<K, u64>, advice: impl Fn(&K) -> Advice) -> Self {
        let mut causes: Vec<_> =
            counts.iter().map(|(key, count)| Cause { count: *count, advice: advice(key) }).collect();
        causes.sort_by_key(|cause| std::cmp::Reverse(cause.count));
        Self { name, causes }
    }
}

fn add_counts<K: Ord>(ours: &mut BTreeMap<K, u64>, theirs: BTreeMap<K, u64>) {
    for (key, count) in theirs {
        *ours.entry(key).or_default() += count;
    }
}

impl Summary {
    /// Of too many notes, the first and the newest are kept.
    pub fn note(&mut self, note: Advice) {
        if self.notes.contains(&note) {
            return;
        }
        if self.notes.len() == MAX_NOTES {
            let gap = Advice::fact("the notes between these first ones and the newest are left out");
            self.notes.splice(MAX_NOTES / 2..MAX_NOTES / 2 + 2, [gap]);
        }
        self.notes.push(note);
    }

    fn flaws(&self) -> [Flaw; 3] {
        [
            Flaw::new("lost", &self.lost, |loss| self.circumstances.of_loss(*loss)),
            Flaw::new("truncated", &self.truncated, |why| self.circumstances.of_truncation(*why, &self.engines)),
            Flaw::new("unresolved", &self.unresolved, of_unnamed),
        ]
    }

    pub fn headline(&self) -> String {
        let lost: u64 = self.lost.values().sum();
        let truncated: u64 = self.truncated.values().sum();
        let unresolved: u64 = self.unresolved.values().sum();
        let flaws = format!("{lost} lost, {truncated} truncated, {unresolved} unresolved");
        let engines = self.engines.iter().map(|engine| format!(", engine {engine}")).collect::<String>();
        format!("{} samples in {:.1} s: {flaws}{engines}", self.samples, self.duration.as_secs_f64())
    }

    /// The greatest causes of each flaw, each after its count and share.
    fn shown_causes(&self) -> Vec<(String, Advice)> {
        let all = self.samples + self.lost.values().sum::<u64>();
        let mut shown = Vec::new();
        for Flaw { name, causes } in self.flaws() {
            for Cause { count, advice } in causes.into_iter().take(MAX_CAUSES) {
                let share = 100.0 * count as f64 / all.max(1) as f64;
                shown.push((format!("{count} {name} ({share:.1}%)"), advice));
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
        let Circumstances { has_command_failed, has_busy_children, is_live_only, .. } = self.circumstances;
        if self.samples == 0 && self.lost.is_empty() && !has_command_failed && !has_busy_children {
            let advice = if is_live_only {
                Advice::new(
                    "none of the allocations that were sampled is still alive",
                    "a slow leak takes a longer recording or a lower -c; without --live it shows all allocations",
                )
            } else {
                Advice::new("there was nothing to sample", "record for longer, or while there is work")
            };
            text.push(advice.render("note"));
        }
        if let Some(refusal) = &self.circumstances.without_exact_capture {
            text.push(format!("capture: perf's fixed copy, as {}", refusal.cause));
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
            "capture": self.circumstances.capture,
            "joined": self.join.agreed,
            "unjoined": self.join.compared - self.join.agreed,
            "cross_check": self.cross_check,
            "notes": self.notes,
        });
        for Flaw { name, causes } in self.flaws() {
            all[name] = causes.iter().map(|cause| cause.count).sum::<u64>().into();
            let spell = |Cause { count, advice }| json!({"count": count, "cause": advice.cause, "cure": advice.cure});
            all["causes"][name] = causes.into_iter().map(spell).collect();
        }
        all
    }

    /// Adds a later window.
    pub fn add(&mut self, later: Self) {
        self.duration += later.duration;
        self.samples += later.samples;
        add_counts(&mut self.lost, later.lost);
        add_counts(&mut self.truncated, later.truncated);
        add_counts(&mut self.unresolved, later.unresolved);
        self.join.add(later.join);
        self.cross_check.add(later.cross_check);
        self.engines.extend(later.engines);
        self.circumstances = later.circumstances;
        for note in later.notes {
            self.note(note);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_survivor_is_a_finding_and_no_failure() {
        let mut summary = Summary::default();
        assert!(summary.lines()[1].contains("nothing to sample"));
        summary.circumstances.is_live_only = true;
        assert!(summary.lines()[1].contains("is still alive"));
    }

    #[test]
    fn the_newest_note_is_kept_and_the_loss_of_others_is_told() {
        let mut summary = Summary::default();
        for number in 0..50 {
            summary.note(Advice::fact(number.to_string()));
        }
        let causes: Vec<_> = summary.notes.iter().map(|note| &*note.cause).collect();
        assert_eq!([causes[9], causes[11], causes[MAX_NOTES - 1]], ["9", "41", "49"]);
        assert!(causes.len() == MAX_NOTES && causes[10].contains("left out"));
    }
}
