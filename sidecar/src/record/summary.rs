//! What a recording got, what it lost, why, and what would mend it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde_json::{Value, json};

use super::causes::{Circumstances, Unnamed, of_unnamed};
use crate::advice::Advice;
use crate::runtime::Agreement;
use crate::sample::Loss;
use crate::unwind::Stop;

const MAX_NOTES: usize = 20;
const MAX_CAUSES: usize = 4;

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

/// Each with its count, greatest first.
type Causes = Vec<(u64, Advice)>;

fn causes<K>(counts: &BTreeMap<K, u64>, advice: impl Fn(&K) -> Advice) -> Causes {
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

    fn flaws(&self, circumstances: Circumstances) -> [(&'static str, u64, Causes); 3] {
        let all = [
            ("lost", causes(&self.lost, |loss| circumstances.of_loss(loss))),
            ("truncated", causes(&self.truncated, |stop| circumstances.of_stop(stop, &self.engines))),
            ("unresolved", causes(&self.unresolved, of_unnamed)),
        ];
        all.map(|(name, causes)| (name, causes.iter().map(|(count, _)| count).sum(), causes))
    }

    pub fn headline(&self) -> String {
        let [lost, truncated, unresolved]: [u64; 3] =
            [self.lost.values().sum(), self.truncated.values().sum(), self.unresolved.values().sum()];
        let flaws = format!("{lost} lost, {truncated} truncated, {unresolved} unresolved");
        let engines = self.engines.iter().map(|engine| format!(", engine {engine}")).collect::<String>();
        format!("{} samples in {:.1} s: {flaws}{engines}", self.samples, self.duration.as_secs_f64())
    }

    /// The greatest causes of each flaw, each after its count and share.
    fn shown_causes(&self, circumstances: Circumstances) -> Vec<(String, Advice)> {
        let mut shown = Vec::new();
        for (name, _, causes) in self.flaws(circumstances) {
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
        self.shown_causes(Circumstances::default()).into_iter().map(warning).collect()
    }

    /// The headline, and each cause and note with its cure.
    pub fn lines(&self) -> Vec<String> {
        self.lines_in(Circumstances::default())
    }

    pub(crate) fn lines_in(&self, circumstances: Circumstances) -> Vec<String> {
        let mut text = vec![self.headline()];
        text.extend(self.shown_causes(circumstances).iter().map(|(count, advice)| advice.render(count)));
        if self.samples == 0 && self.lost.is_empty() && !circumstances.has_command_failed {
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
        self.json_in(Circumstances::default())
    }

    pub(crate) fn json_in(&self, circumstances: Circumstances) -> Value {
        let mut all = json!({
            "samples": self.samples,
            "seconds": self.duration.as_secs_f64(),
            "engines": self.engines,
            "joined": self.join.agreed,
            "unjoined": self.join.compared - self.join.agreed,
            "cross_check": self.cross_check,
            "notes": self.notes,
        });
        for (name, count, causes) in self.flaws(circumstances) {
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
